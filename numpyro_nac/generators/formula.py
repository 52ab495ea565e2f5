"""What the likelihood needs of a generator, from its formula for psi alone.

A formula works on t itself, not on logs, so far into a tail it runs out of digits or of range.
Whatever is found here is checked, and is NaN rather than wrong.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.generators import taylor
from numpyro_nac.kernel.polynomial import times
from numpyro_nac.kernel.series import Series, derivative, reach
from numpyro_nac.logspace import Level
from numpyro_nac.solve import solve_increasing


def evaluate(generator: Any, method: str, x: Array) -> Array:
    """A method that is written for a scalar and one node's parameters, over a whole batch."""
    shape, flat, (x,) = _flatten(generator, x)
    result = _vectorise(method)(x, flat)
    return result.reshape(shape + result.shape[1:])


def invert(generator: Any, level: Level, has_inverse: bool) -> tuple[Array, Array]:
    """log t and log |dt/du|, by the user's inverse or by Newton's method on log(-log psi)."""
    eps = float(jnp.finfo(level.loglog.dtype).eps)
    shape = jnp.broadcast_shapes(generator.batch_shape, level.loglog.shape)
    loglog_u = jnp.broadcast_to(jnp.maximum(level.loglog, math.log(8 * eps)), shape)

    def residual(log_t: Array) -> Array:
        log_psi = jnp.log(_expand(generator, log_t, log_t, 0)[0])
        return jnp.log(jnp.where(log_psi > 0, 0.0, -log_psi)) - loglog_u

    if has_inverse:
        log_t = jnp.log(evaluate(generator, "psi_inverse", jnp.exp(-jnp.exp(loglog_u))))
    else:
        log_t = solve_increasing(residual, loglog_u)
    psi, fall, bend = _expand(generator, log_t, log_t, 2)
    miss = jnp.abs(jnp.log(psi) + jnp.exp(loglog_u))
    # An error in psi leaves t uncertain, and psi' with it; that matters only to an observed cell.
    is_sharp = jnp.abs(2 * jnp.maximum(miss, eps) * (psi / fall) * (bend / fall)) < eps**0.4
    log_t = jnp.where(miss < eps**0.45, log_t, jnp.nan)
    return log_t, jnp.where(is_sharp, log_t - jnp.log(fall), jnp.nan)


def expand_root(generator: Any, log_t: Array, order: int) -> tuple[Array, Series]:
    """log psi, and the series of -psi'."""
    log_step = log_t = jnp.broadcast_to(
        log_t, jnp.broadcast_shapes(generator.batch_shape, log_t.shape)
    )
    tiny = float(jnp.finfo(log_t.dtype).tiny)
    if order > 1:
        # A step of t cannot overflow, as psi is analytic that far. One of psi'/psi'' cannot
        # underflow, as the derivatives are log-convex. Stay as near the first as the second allows.
        _, fall, bend = _expand(*lax.stop_gradient((generator, log_t, log_t)), 2)
        longest = log_t + jnp.log(jnp.abs(fall / (2 * bend)) * reach(order))
        log_step = jnp.clip(log_t, longest + 0.4 * math.log(tiny) / order, longest)
    log_step = lax.stop_gradient(log_step)
    terms = _expand(generator, log_t, log_step, order + 1)
    slope = derivative(terms)
    is_in_range = (jnp.abs(slope[-1]) > tiny**0.95) | (slope[-1] == 0) & (slope[0] > tiny**0.3)
    log_slope = jnp.where(is_in_range, jnp.log(slope[0]) - log_step, jnp.nan)
    slope *= lax.stop_gradient(1 / slope[0])  # or the derivative of 1 / slope[0] would overflow
    return jnp.log(terms[0]), Series(log_slope, log_step, times(1 / slope[0], slope))


def refuse_unsupported(generator: Any) -> None:
    """Raise if psi is not a scalar formula in operations that have Taylor rules."""
    family, one = type(generator).__name__, jnp.ones(())
    try:
        shape = jax.eval_shape(lambda g: evaluate(g, "psi", one), generator).shape
        if shape == generator.batch_shape:
            jax.eval_shape(lambda g: _expand(g, one, one, 2), generator)
            return
    except taylor.UnsupportedOperationError as error:
        raise NotImplementedError(
            f"{family}.psi applies the operation '{error}' to t, and it has no Taylor rule. "
            "docs/custom-generators.md lists those that have; parameters alone may go through any."
        ) from None
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            f"{family}.psi cannot be traced by JAX. Write it with jax.numpy in place of math or "
            "numpy, and with jnp.where in place of if."
        ) from error
    raise ValueError(f"{family}.psi must return one number for one t. Sum over any vector in it.")


@jax.jit
def has_right_ends(generator: Any) -> tuple[Array, Array]:
    """Whether psi(0) = 1, and whether psi falls to 0."""
    info = jnp.finfo(jnp.result_type(float))
    points = jnp.array([0.0, info.tiny**0.9, 1.0, 30.0, info.max**0.2, info.max**0.4, jnp.inf])
    points = points.reshape(-1, *(1,) * len(generator.batch_shape))
    zero, near_zero, one, *far, end = evaluate(lax.stop_gradient(generator), "psi", points)
    starts_at_one = jnp.abs(jnp.where(jnp.isnan(zero), near_zero, zero) - 1) < info.eps**0.5
    # A formula may be inf / inf at infinity itself. Then it must have all but got there.
    lowest = jnp.nanmin(jnp.abs(jnp.stack(far)), axis=0)
    ends_at_zero = jnp.where(jnp.isnan(end), lowest < 1e-3, jnp.abs(end) < info.eps**0.75)
    return starts_at_one, ends_at_zero & (one >= 0) & (one <= 1)


@jax.jit
def has_right_inverse(generator: Any) -> Array:
    """False where the user's inverse misses at every level, as rounding alone would not."""
    u = jnp.array([0.1, 0.5, 0.9]).reshape(-1, *(1,) * len(generator.batch_shape))
    t = evaluate(generator, "psi_inverse", u)
    misses = (jnp.abs(evaluate(generator, "psi", t) - u) > 1e-4) & (t != 0) & jnp.isfinite(t)
    return ~misses.all(axis=0)


def _expand(generator: Any, log_t: Array, log_step: Array, order: int) -> Array:
    """The coefficients of psi(t - step * x)."""
    shape, flat, (t, step) = _flatten(generator, jnp.exp(log_t), jnp.exp(log_step))
    return taylor.expand(_vectorise("psi"), t, -step, order, flat).reshape(order + 1, *shape)


def _vectorise(method: str) -> Callable[[Array, Any], Array]:
    return jax.vmap(lambda x, one: jnp.asarray(getattr(one, method)(x), x.dtype))


def _flatten(generator: Any, *arrays: Array) -> tuple[tuple[int, ...], Any, list[Array]]:
    """The common batch shape, and the generator and the arrays with that as one axis."""
    shape = jnp.broadcast_shapes(generator.batch_shape, *map(jnp.shape, arrays))

    def flatten(x: Array, event_dim: int = 0) -> Array:
        event = jnp.shape(x)[jnp.ndim(x) - event_dim :]
        return jnp.broadcast_to(x, shape + event).reshape(math.prod(shape), *event)

    return shape, generator._map(flatten), list(map(flatten, arrays))
