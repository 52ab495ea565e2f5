"""Invert an increasing function, element by element."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

_MOST_STEPS = 200


def solve_increasing(residual: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The zero of ``residual`` between ``low`` and ``high``, with implicit derivatives.

    It takes Newton steps while they stay in the bracket and shrink, and bisects otherwise. An
    element that does not converge is NaN.
    """

    def search(function: Callable[[Array], Array], start: Array) -> Array:
        tolerance = 4 * jnp.finfo(start.dtype).eps

        def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, x, low, high, last_step, is_done = state
            value, slope = jax.jvp(function, (x,), (jnp.ones_like(x),))
            low, high = jnp.where(value < 0, x, low), jnp.where(value > 0, x, high)
            newton = jnp.where(value == 0, x, x - value / slope)
            is_good = (low <= newton) & (newton <= high) & (jnp.abs(newton - x) <= last_step / 2)
            proposal = jnp.where(is_good, newton, low + (high - low) / 2)
            proposal = jnp.where(jnp.isnan(value), jnp.nan, proposal)
            step = jnp.abs(proposal - x)
            x = jnp.where(is_done, x, proposal)
            return count + 1, x, low, high, step, is_done | ~(step > tolerance * jnp.abs(x))

        state = (jnp.array(0), start, low, high, 2 * (high - low), jnp.zeros(start.shape, bool))
        _, x, *_, is_done = lax.while_loop(
            lambda state: (state[0] < _MOST_STEPS) & ~state[-1].all(), improve, state
        )
        return jnp.where(is_done, x, jnp.nan)

    low, high = lax.stop_gradient(tuple(jnp.broadcast_arrays(low, high)))
    return lax.custom_root(
        residual, (low + high) / 2, search, lambda linear, y: y / linear(jnp.ones_like(y))
    )
