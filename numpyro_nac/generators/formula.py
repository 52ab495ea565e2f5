"""What the likelihood needs of a generator, from its formula for psi alone.

A formula works on t itself, not on logs, so far into a tail it runs out of digits or of range.
Whatever is found here is checked against a roughened run, and is NaN rather than wrong.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.generators import taylor
from numpyro_nac.kernel import series
from numpyro_nac.kernel.polynomial import degrees, times
from numpyro_nac.kernel.series import Series, derivative, reach
from numpyro_nac.logspace import Level
from numpyro_nac.rounding import most_drift
from numpyro_nac.solve import find_zero, halley_slope

# Up to this order, a step that is chosen from psi's first two derivatives stays in range.
_MOST_UNPROBED = 24
# A user's inverse that misses log u by more than this is wrong, and not just rounded.
_MOST_MISS = 1e-4


def evaluate(generator: Any, method: str, x: Array) -> Array:
    """A method that is written for a scalar and one node's parameters, over a whole batch."""
    shape, flat, (x,) = _flatten(generator, x)
    result = _vectorise(method)(x, flat)
    return result.reshape(shape + result.shape[1:])


@jax.jit
def least_loglog(generator: Any) -> Array:
    """The log(-log u) below which the formula cannot tell u from 1."""
    generator, tiny = lax.stop_gradient(generator), jnp.finfo(jnp.result_type(float)).tiny
    log_t = jnp.asarray(0.9 * math.log(tiny), tiny.dtype)
    plain, rough = (_hazard_near(generator._roughened(r), log_t, 0)[0] for r in (False, True))
    least = 2 * jnp.maximum(jnp.abs(plain), jnp.abs(rough))
    return jnp.log(jnp.where(least > 0, least, 8 * jnp.finfo(tiny.dtype).eps))


def invert(generator: Any, level: Level, least: Array) -> tuple[Array, Array]:
    """log t and log |dt/du|, where ``least`` is from ``least_loglog``."""
    plain, rough = invert_twice(generator._roughened(False), level, least)
    return rough if generator._is_rough else plain


def expand_root(generator: Any, log_t: Array, order: int) -> tuple[Array, Series]:
    """log psi, and the series of -psi'."""
    tiny = float(jnp.finfo(log_t.dtype).tiny)
    log_step = _choose_step(generator, log_t, order)
    slope = derivative(_psi(generator, log_t, log_step, order + 1))
    is_in_range = (jnp.abs(slope[-1]) > tiny**0.95) | (slope[-1] == 0) & (slope[0] > tiny**0.3)
    log_slope = jnp.where(is_in_range, jnp.log(slope[0]) - log_step, jnp.nan)
    log_psi = -_hazard_near(generator, log_t, 0)[0]
    # A psi of 0 is true for a bounded support, but this far out an exponential has underflowed.
    log_psi = jnp.where(
        (log_psi == -jnp.inf) & (log_t > math.log(-math.log(tiny) / 2)), jnp.nan, log_psi
    )
    return log_psi, Series(log_slope, log_step, _from_one(slope))


def expand_hazard(generator: Any, log_t: Array, order: int) -> tuple[Array, Series]:
    """The log of the hazard -log psi, and the series of its slope."""
    log_step = _choose_step(generator, log_t, order)
    if order == 0:
        terms = jnp.stack(_hazard_near(generator, log_t, 1))
    else:
        terms = _hazard(generator, log_t, log_step, order + 1)
    slope = -derivative(terms)
    # Near t = 0 the hazard may be rounded to either side of 0. A roughened run then tells.
    log_hazard = jnp.log(jnp.abs(terms[0]) + jnp.finfo(terms.dtype).tiny)
    return log_hazard, Series(jnp.log(slope[0]) - log_step, log_step, _from_one(slope))


def expand_flow(
    middle: Any, gap: Any, log_t: Array, log_step: Array, order: int
) -> tuple[Array, Array]:
    """(h - t) / step and the terms of h', for an edge across a small gap in the parameters.

    With the hazard L at the middle of the gap, and g = gap * (dL / d parameters) / (dL / dt),
    h = t + g + g g' / 2 to second order in the gap.
    """
    hazard, change = jax.jvp(lambda g: _hazard(g, log_t, log_step, order + 3), (middle,), (gap,))
    fall = -derivative(hazard)
    drift = series.divide(times(1 / fall[0], change[:-1]), _from_one(fall))
    shift = drift[:-1] - series.multiply(drift[:-1], derivative(drift)) / 2
    return shift[0], (degrees(order + 1, log_t) == 0) - derivative(shift)


def refuse_unsupported(generator: Any) -> None:
    """Raise if psi is not a scalar formula in operations that have Taylor rules."""
    family, one = type(generator).__name__, jnp.ones(())
    # Shapes alone, since a sharded parameter would bring its mesh into these traces.
    generator = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), generator)
    try:
        shape = jax.eval_shape(lambda g: evaluate(g, "psi", one), generator).shape
        if shape == generator.batch_shape:
            jax.eval_shape(lambda g: _psi(g, one, one, 2), generator)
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
    # Run as it is written, a formula may lose digits at 0 that the likelihood keeps.
    kept = jnp.exp(-_hazard_near(lax.stop_gradient(generator), jnp.array(-jnp.inf), 0)[0])
    starts = jnp.stack([jnp.where(jnp.isnan(zero), near_zero, zero), kept])
    starts_at_one = jnp.any(jnp.abs(starts - 1) < info.eps**0.5, axis=0)
    # A formula may be inf / inf at infinity itself. Then it must have all but got there.
    lowest = jnp.nanmin(jnp.abs(jnp.stack(far)), axis=0)
    ends_at_zero = jnp.where(jnp.isnan(end), lowest < 1e-3, jnp.abs(end) < info.eps**0.75)
    return starts_at_one, ends_at_zero & (one >= 0) & (one <= 1)


@jax.jit
def has_right_inverse(generator: Any) -> Array:
    """False where the user's inverse misses at every level, as rounding alone would not."""
    u = jnp.array([0.1, 0.5, 0.9]).reshape(-1, *(1,) * len(generator.batch_shape))
    t = evaluate(generator, "psi_inverse", u)
    misses = (jnp.abs(evaluate(generator, "psi", t) - u) > _MOST_MISS) & (t != 0) & jnp.isfinite(t)
    return ~misses.all(axis=0)


@jax.jit
def invert_twice(generator: Any, level: Level, least: Array) -> tuple[tuple[Array, Array], ...]:
    """``invert``, and what it would give if the formula were roughened."""
    shape = jnp.broadcast_shapes(generator.batch_shape, level.loglog.shape)
    target = jnp.broadcast_to(jnp.maximum(level.loglog, least), shape)
    log_t, log_fall = _solve(generator, target)
    log_slope = log_t - log_fall - level.log

    rough, at, log_u = lax.stop_gradient((generator._roughened(), log_t, level.log))
    hazard, fall, bend = _hazard_near(rough, at, 2)
    shift = (hazard + log_u) / fall  # one Newton step, in log t
    rough_slope = at - jnp.log(-fall) - log_u + 2 * bend / fall * shift
    is_found = jnp.abs(hazard + log_u) < most_drift(at) * jnp.maximum(-log_u, 1.0)
    # An error in psi leaves psi' uncertain, which matters only to an observed cell.
    is_sharp = is_found & (jnp.abs(rough_slope - log_slope) < most_drift(at))
    plain = jnp.where(is_found, log_t, jnp.nan), jnp.where(is_sharp, log_slope, jnp.nan)
    return plain, (at + shift, rough_slope)


@jax.custom_jvp
def _solve(generator: Any, target: Array) -> tuple[Array, Array]:
    """The log t at which the hazard's log is ``target``, and log(t * hazard') there."""
    log_t = _search(generator, target)
    return log_t, jnp.log(-_hazard_near(generator, log_t, 1)[1])


@_solve.defjvp
def _solve_jvp(primals: tuple[Any, Array], tangents: tuple[Any, Array]) -> tuple[Any, Any]:
    # Both implicit derivatives come from one evaluation of the formula.
    (generator, target), (d_generator, d_target) = primals, tangents
    log_t, log_fall = _solve(generator, target)
    _, fall, bend = _hazard_near(generator, log_t, 2)
    _, (d_hazard, d_fall) = jax.jvp(
        lambda g: _hazard_near(g, log_t, 1), (generator,), (d_generator,)
    )
    d_log_t = d_hazard / fall + jnp.exp(target - log_fall) * d_target
    return (log_t, log_fall), (d_log_t, d_fall / fall + (1 - 2 * bend / fall) * d_log_t)


def _search(generator: Any, target: Array) -> Array:
    """log t by Halley's method on log(-log psi), from the user's inverse if there is one."""

    def value_and_slope(log_t: Array) -> tuple[Array, Array]:
        hazard, fall, bend = _hazard_near(generator, log_t, 2)
        miss, elasticity = jnp.log(jnp.where(hazard < 0, 0.0, hazard)) - target, -fall / hazard
        return miss, halley_slope(miss, elasticity, 1 - 2 * bend / fall - elasticity)

    if not generator._has_inverse:
        return find_zero(value_and_slope, target)
    given = jnp.log(evaluate(generator, "psi_inverse", jnp.exp(-jnp.exp(target))))
    miss = jnp.abs(_hazard_near(generator, given, 0)[0] - jnp.exp(target))
    log_t = find_zero(value_and_slope, jnp.where(jnp.isfinite(given), given, target))
    return jnp.where(jnp.isfinite(given) & (miss > _MOST_MISS), jnp.nan, log_t)


def _choose_step(generator: Any, log_t: Array, order: int) -> Array:
    """A log step at which the coefficients neither overflow nor underflow."""
    generator, log_t = lax.stop_gradient((generator._roughened(False), log_t))
    log_t = jnp.broadcast_to(log_t, jnp.broadcast_shapes(generator.batch_shape, log_t.shape))
    if order == 0:
        return log_t
    # A step of t cannot overflow, as psi is analytic that far. One of psi'/psi'' cannot
    # underflow, as the derivatives are log-convex. Stay as near the first as the second allows.
    _, fall, bend = _hazard_near(generator, log_t, 2)
    longest = log_t + math.log(reach(order)) - jnp.log(jnp.abs(2 * bend / fall - fall))
    log_tiny = math.log(jnp.finfo(log_t.dtype).tiny)
    if order <= _MOST_UNPROBED:
        return jnp.clip(log_t, longest + 0.4 * log_tiny / order, longest)

    def lengthen(_: Array, log_step: Array) -> Array:
        """Make the last term that has not underflowed as large as the first."""
        sizes = jnp.log(jnp.abs(_psi(generator, log_t, log_step, order + 1)[1:]))
        last = jnp.where(sizes > 0.9 * log_tiny, degrees(order + 1, log_t), 0).max(axis=0)
        size = jnp.take_along_axis(sizes, last.astype(int)[None], axis=0)[0]
        return jnp.clip(
            log_step - jnp.where(last > 0, (size - sizes[0]) / last, 0.0), shortest, longest
        )

    shortest = jnp.clip(log_t, longest + 0.2 * log_tiny, longest)
    return lax.fori_loop(0, 2, lengthen, shortest)


def _from_one(terms: Array) -> Array:
    terms *= lax.stop_gradient(1 / terms[0])  # or the derivative of 1 / terms[0] would overflow
    return times(1 / terms[0], terms)


def _psi(generator: Any, log_t: Array, log_step: Array, order: int) -> Array:
    """The coefficients of psi(t - step * x)."""
    return _expand(taylor.expand, generator, log_t, log_step, order)


def _hazard(generator: Any, log_t: Array, log_step: Array, order: int) -> Array:
    """The coefficients of -log psi(t - step * x)."""
    return -_expand(taylor.expand_log, generator, log_t, log_step, order)


def _hazard_near(generator: Any, log_t: Array, order: int) -> list[Array]:
    """The first few coefficients of -log psi(t - t * x)."""
    return [-term for term in _expand(taylor.differentiate_log, generator, log_t, log_t, order)]


@partial(jax.jit, static_argnums=(0, 4))
def _expand(expand: Any, generator: Any, log_t: Array, log_step: Array, order: int) -> Any:
    shape, flat, (t, step) = _flatten(generator, jnp.exp(log_t), jnp.exp(log_step))
    terms = expand(_vectorise("psi"), t, -step, order, flat, is_rough=generator._is_rough)
    return jax.tree.map(lambda x: x.reshape(*x.shape[:-1], *shape), terms)


def _vectorise(method: str) -> Callable[[Array, Any], Array]:
    return jax.vmap(lambda x, one: jnp.asarray(getattr(one, method)(x), x.dtype))


def _flatten(generator: Any, *arrays: Array) -> tuple[tuple[int, ...], Any, list[Array]]:
    """The common batch shape, and the generator and the arrays with that as one axis."""
    shape = jnp.broadcast_shapes(generator.batch_shape, *map(jnp.shape, arrays))

    def flatten(x: Array, event_dim: int = 0) -> Array:
        event = jnp.shape(x)[jnp.ndim(x) - event_dim :]
        return jnp.broadcast_to(x, shape + event).reshape(math.prod(shape), *event)

    return shape, generator._map(flatten), list(map(flatten, arrays))
