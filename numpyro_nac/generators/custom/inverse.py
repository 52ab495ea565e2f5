"""Solve psi(t) = u for a user's formula, and find the derivative dt/du.

The search is for log t, and works on the log of the hazard L = -log psi, whose target is log(-log
u). The names ``linear`` and ``quadratic`` stand for -t L' and t^2 L'' / 2, as returned by
``hazard_near``.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.generators.batching import GeneratorBatch
from numpyro_nac.generators.custom.evaluation import evaluate, hazard_near
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.numerics.rounding import most_drift
from numpyro_nac.numerics.solve import find_zero

# If a user's psi_inverse misses its level by more than this, it is wrong and not merely rounded.
INVERSE_TOLERANCE = 1e-4


@jax.jit
def least_loglog(generator: GeneratorBatch) -> Array:
    """Return the smallest log(-log u) at which the formula can still tell u from 1.

    The inversion raises any level that is nearer to 1 to this floor.
    """
    generator, tiny = lax.stop_gradient(generator), jnp.finfo(jnp.result_type(float)).tiny
    # Take the hazard at about the smallest t that a formula can handle, or the noise in it there if
    # that is larger.
    log_t = jnp.asarray(0.9 * math.log(tiny), tiny.dtype)
    plain, noisy = (hazard_near(generator.with_noise(r), log_t, 0)[0] for r in (False, True))
    least = 2 * jnp.maximum(jnp.abs(plain), jnp.abs(noisy))
    return jnp.log(jnp.where(least > 0, least, 8 * jnp.finfo(tiny.dtype).eps))


def invert(generator: GeneratorBatch, level: Level, least: Array) -> tuple[Array, Array]:
    """Return log t and log |dt/du| for t = psi^-1(u), with noise if the generator is noisy.

    ``least`` is the floor on the levels, from ``least_loglog``.
    """
    plain, noisy = invert_twice(generator.with_noise(False), level, least)
    return noisy if generator.is_noisy else plain


@jax.jit
def invert_twice(
    generator: GeneratorBatch, level: Level, least: Array
) -> tuple[tuple[Array, Array], ...]:
    """Return the pair (log t, log |dt/du|) twice: as computed, and as added noise would move it.

    Only one search is run, and the noisy result is one Newton step from its solution. The plain
    results are NaN where the noisy formula disagrees with them too much. ``least`` is the floor on
    the levels, from ``least_loglog``.
    """
    shape = jnp.broadcast_shapes(generator.batch_shape, level.loglog.shape)
    target = jnp.broadcast_to(jnp.maximum(level.loglog, least), shape)
    log_t, log_linear = _solve(generator, target)
    log_slope = log_t - log_linear - level.log

    noisy, at, log_u = lax.stop_gradient((generator.with_noise(), log_t, level.log))
    hazard, linear, quadratic = hazard_near(noisy, at, 2)
    shift = (hazard + log_u) / linear  # one Newton step, in log t
    noisy_slope = at - jnp.log(-linear) - log_u + 2 * quadratic / linear * shift
    is_found = jnp.abs(hazard + log_u) < most_drift(at) * jnp.maximum(-log_u, 1.0)
    # If only the derivative is unreliable, t is kept: only an observed cell needs the derivative.
    has_slope = is_found & (jnp.abs(noisy_slope - log_slope) < most_drift(at))
    plain = jnp.where(is_found, log_t, jnp.nan), jnp.where(has_slope, log_slope, jnp.nan)
    return plain, (at + shift, noisy_slope)


def invert_unchecked(generator: GeneratorBatch, loglog_u: Array) -> Array:
    """Return log t for t = psi^-1(u), by a plain Newton search that is cheap to compile.

    The test of signs uses this in place of ``invert``. The result has no derivative, and the caller
    must check that psi(t) is u.
    """

    def value_and_slope(log_t: Array) -> tuple[Array, Array]:
        """Return log L minus its target, and the derivative of that in log t."""
        hazard, linear = hazard_near(generator, log_t, 1)
        return jnp.log(jnp.where(hazard < 0, 0.0, hazard)) - loglog_u, -linear / hazard

    return find_zero(value_and_slope, loglog_u)


@jax.custom_jvp
def _solve(generator: GeneratorBatch, target: Array) -> tuple[Array, Array]:
    """Find the log t at which log L equals ``target``, and return it with log(t L') there.

    This wraps ``_search`` so that the solution can be differentiated implicitly.
    """
    log_t = _search(generator, target)
    return log_t, jnp.log(-hazard_near(generator, log_t, 1)[1])


@_solve.defjvp
def _solve_jvp(
    primals: tuple[GeneratorBatch, Array], tangents: tuple[GeneratorBatch, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Differentiate ``_solve`` by the implicit function theorem, and not through its search."""
    # The derivatives of both results come from the same evaluation of the formula.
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
    """Return the log t at which log L equals ``target``, by Halley's method.

    If the user wrote ``psi_inverse``, the search starts from its value, and the result is NaN where
    that value is plainly wrong.
    """

    def value_and_slope(log_t: Array) -> tuple[Array, Array, Array]:
        """Return log L minus its target, its slope in log t, and its curvature over that slope."""
        hazard, linear, quadratic = hazard_near(generator, log_t, 2)
        miss, elasticity = jnp.log(jnp.where(hazard < 0, 0.0, hazard)) - target, -linear / hazard
        return miss, elasticity, 1 - 2 * quadratic / linear - elasticity

    if not generator.has_inverse:
        return find_zero(value_and_slope, target)
    given = jnp.log(evaluate(generator, "psi_inverse", jnp.exp(-jnp.exp(target))))
    miss = jnp.abs(hazard_near(generator, given, 0)[0] - jnp.exp(target))
    log_t = find_zero(value_and_slope, jnp.where(jnp.isfinite(given), given, target))
    return jnp.where(jnp.isfinite(given) & (miss > INVERSE_TOLERANCE), jnp.nan, log_t)
