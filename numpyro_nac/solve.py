"""Invert an increasing function, element by element."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_nac.logspace import once

_MOST_STEPS = 200


class _Search(NamedTuple):
    steps: Array
    x: Array
    low: Array
    high: Array
    last_good: Array
    last_step: Array
    is_blind: Array
    """By end of the bracket: whether it is only a point at which the function was NaN."""
    is_done: Array


def solve_increasing(
    residual: Callable[[Array], Array],
    start: Array,
    low: ArrayLike = -jnp.inf,
    high: ArrayLike = jnp.inf,
    unit: float = 1.0,
) -> Array:
    """The zero of ``residual``, as by ``find_zero``, with implicit derivatives."""
    start, low, high = lax.stop_gradient(tuple(jnp.broadcast_arrays(start, low, high)))

    def search(function: Callable[[Array], Array], start: Array) -> Array:
        ones = jnp.ones_like(start)
        return find_zero(lambda x: jax.jvp(function, (x,), (ones,)), start, low, high, unit)

    return lax.custom_root(residual, start, search, lambda linear, y: y / linear(jnp.ones_like(y)))


def halley_slope(value: Array, slope: Array, bend: Array) -> Array:
    """The slope that makes Newton's step Halley's, for bend = f'' / f'. It is damped far out."""
    return jnp.clip(slope - value * bend / 2, slope / 2, 2 * slope)


def find_zero(
    value_and_slope: Callable[[Array], tuple[Array, Array]],
    start: Array,
    low: ArrayLike = -jnp.inf,
    high: ArrayLike = jnp.inf,
    unit: float = 1.0,
    noise: ArrayLike = 0.0,
) -> Array:
    """The zero of an increasing function, to full precision relative to max(|x|, unit).

    It takes Newton steps while they stay in the bracket and shrink. Otherwise it bisects, or
    doubles its stride if the bracket is still open. A value within ``noise`` counts as zero. The
    loop is bounded, and an element that does not converge is NaN.
    """
    eps = float(jnp.finfo(start.dtype).eps)

    def improve(state: _Search) -> _Search:
        x = state.x
        value, slope = once(value_and_slope(x))
        is_nan = jnp.isnan(value)
        is_above = jnp.where(is_nan, x > state.last_good, value > 0)
        low, high = jnp.where(is_above, state.low, x), jnp.where(is_above, x, state.high)
        is_blind = jnp.where(jnp.stack([~is_above, is_above]), is_nan, state.is_blind)

        is_open, stride = jnp.isinf(high - low), 4 + 2 * jnp.abs(x - start)
        newton = x - value / slope
        size = jnp.abs(newton - x)
        is_good = (low <= newton) & (newton <= high) & jnp.isfinite(slope)
        is_good &= size <= jnp.where(is_open, stride, state.last_step)
        fallback = jnp.where(is_open, jnp.where(is_above, x - stride, x + stride), (low + high) / 2)
        is_zero = jnp.abs(value) <= noise
        proposal = jnp.where(is_good, newton, jnp.where(is_zero, x, fallback))

        # Newton's next step would be about the square of this one.
        step, scale = jnp.abs(proposal - x), jnp.maximum(jnp.abs(x), unit)
        is_close = step <= jnp.where(is_good, jnp.minimum(scale, 1) * eps**0.5 / 8, 0.0)
        is_squeezed = step <= 4 * eps * scale
        proposal = jnp.where(is_squeezed & ~is_good & ~is_zero & is_blind.any(0), jnp.nan, proposal)
        return _Search(
            state.steps + 1,
            jnp.where(state.is_done, x, proposal),
            low,
            high,
            jnp.where(is_nan, state.last_good, x),
            jnp.where(is_open, jnp.inf, jnp.where(is_good, 0.7, 1.0) * step),
            is_blind,
            state.is_done | is_zero | is_close | is_squeezed | jnp.isnan(proposal),
        )

    low, high, far = (jnp.full_like(start, end) for end in (low, high, jnp.inf))
    unset = jnp.zeros((2, *start.shape), bool)
    first = _Search(jnp.array(0), start, low, high, jnp.zeros_like(start), far, unset, unset[0])
    last = lax.while_loop(lambda s: (s.steps < _MOST_STEPS) & ~s.is_done.all(), improve, first)
    return jnp.where(last.is_done, last.x, jnp.nan)
