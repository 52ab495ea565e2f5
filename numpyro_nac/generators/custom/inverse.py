"""t = psi^-1(u) and its slope, from a formula for psi."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.generators.batching import GeneratorBatch
from numpyro_nac.generators.custom.evaluation import evaluate, hazard_near
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.numerics.rounding import most_drift
from numpyro_nac.numerics.solve import find_zero

# A user's inverse that misses log u by more than this is wrong, and not just rounded.
INVERSE_TOLERANCE = 1e-4


@jax.jit
def least_loglog(generator: GeneratorBatch) -> Array:
    """The log(-log u) below which the formula cannot tell u from 1."""
    generator, tiny = lax.stop_gradient(generator), jnp.finfo(jnp.result_type(float)).tiny
    # The hazard at about the least t that a formula can take, or its noise there if that is more.
    log_t = jnp.asarray(0.9 * math.log(tiny), tiny.dtype)
    plain, noisy = (hazard_near(generator.with_noise(r), log_t, 0)[0] for r in (False, True))
    least = 2 * jnp.maximum(jnp.abs(plain), jnp.abs(noisy))
    return jnp.log(jnp.where(least > 0, least, 8 * jnp.finfo(tiny.dtype).eps))


def invert(generator: GeneratorBatch, level: Level, least: Array) -> tuple[Array, Array]:
    """log t and log |dt/du|, where ``least`` is from ``least_loglog``."""
    plain, noisy = invert_twice(generator.with_noise(False), level, least)
    return noisy if generator.is_noisy else plain


@jax.jit
def invert_twice(
    generator: GeneratorBatch, level: Level, least: Array
) -> tuple[tuple[Array, Array], ...]:
    """``invert``, and what it would give if the formula were roughened."""
    shape = jnp.broadcast_shapes(generator.batch_shape, level.loglog.shape)
    target = jnp.broadcast_to(jnp.maximum(level.loglog, least), shape)
    log_t, log_linear = _solve(generator, target)
    log_slope = log_t - log_linear - level.log

    noisy, at, log_u = lax.stop_gradient((generator.with_noise(), log_t, level.log))
    hazard, linear, quadratic = hazard_near(noisy, at, 2)
    shift = (hazard + log_u) / linear  # one Newton step, in log t
    noisy_slope = at - jnp.log(-linear) - log_u + 2 * quadratic / linear * shift
    is_found = jnp.abs(hazard + log_u) < most_drift(at) * jnp.maximum(-log_u, 1.0)
    # An error in psi leaves psi' uncertain, which matters only to an observed cell.
    has_slope = is_found & (jnp.abs(noisy_slope - log_slope) < most_drift(at))
    plain = jnp.where(is_found, log_t, jnp.nan), jnp.where(has_slope, log_slope, jnp.nan)
    return plain, (at + shift, noisy_slope)


def invert_unchecked(generator: GeneratorBatch, loglog_u: Array) -> Array:
    """log t alone, by Newton's method, which compiles to far less than ``invert`` does.

    The result has no derivative, and the caller must check that psi(t) is u.
    """

    def value_and_slope(log_t: Array) -> tuple[Array, Array]:
        hazard, linear = hazard_near(generator, log_t, 1)
        return jnp.log(jnp.where(hazard < 0, 0.0, hazard)) - loglog_u, -linear / hazard

    return find_zero(value_and_slope, loglog_u)


@jax.custom_jvp
def _solve(generator: GeneratorBatch, target: Array) -> tuple[Array, Array]:
    """The log t at which the hazard's log is ``target``, and log(t * hazard') there."""
    log_t = _search(generator, target)
    return log_t, jnp.log(-hazard_near(generator, log_t, 1)[1])


@_solve.defjvp
def _solve_jvp(
    primals: tuple[GeneratorBatch, Array], tangents: tuple[GeneratorBatch, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # Both implicit derivatives come from one evaluation of the formula.
    (generator, target), (d_generator, d_target) = primals, tangents
    log_t, log_linear = _solve(generator, target)
    _, linear, quadratic = hazard_near(generator, log_t, 2)
    _, (d_hazard, d_linear) = jax.jvp(
        lambda g: hazard_near(g, log_t, 1), (generator,), (d_generator,)
    )
    d_log_t = d_hazard / linear + jnp.exp(target - log_linear) * d_target
    return (log_t, log_linear), (
        d_log_t,
        d_linear / linear + (1 - 2 * quadratic / linear) * d_log_t,
    )


def _search(generator: GeneratorBatch, target: Array) -> Array:
    """log t by Halley's method on log(-log psi), from the user's inverse if there is one."""

    def value_and_slope(log_t: Array) -> tuple[Array, Array, Array]:
        hazard, linear, quadratic = hazard_near(generator, log_t, 2)
        miss, elasticity = jnp.log(jnp.where(hazard < 0, 0.0, hazard)) - target, -linear / hazard
        # The slope and the curvature of log L, in log t.
        return miss, elasticity, 1 - 2 * quadratic / linear - elasticity

    if not generator.has_inverse:
        return find_zero(value_and_slope, target)
    given = jnp.log(evaluate(generator, "psi_inverse", jnp.exp(-jnp.exp(target))))
    miss = jnp.abs(hazard_near(generator, given, 0)[0] - jnp.exp(target))
    log_t = find_zero(value_and_slope, jnp.where(jnp.isfinite(given), given, target))
    return jnp.where(jnp.isfinite(given) & (miss > INVERSE_TOLERANCE), jnp.nan, log_t)
