"""The Taylor series of a user's psi and of its hazard, scaled to stay in floating-point range.

Each series is in t - step * x, and the step is chosen so that no coefficient overflows or
underflows. ``tiny`` is the smallest normal float, so a power such as tiny^0.4 marks a fraction of
the range of exponents. Those fractions are empirical, and leave room for the products that follow.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.generators.batching import GeneratorBatch
from numpyro_nac.generators.custom.evaluation import hazard_near, hazard_terms, psi_terms
from numpyro_nac.kernel import series
from numpyro_nac.kernel.polynomial import degrees, times
from numpyro_nac.kernel.series import Series, derivative, factorial_scale

# Up to this order, a step that is chosen from psi's first two derivatives keeps the series in
# range. Past it, the step is tuned on trial expansions.
_MOST_UNPROBED = 24


def expand_root(generator: GeneratorBatch, log_t: Array, order: int) -> tuple[Array, Series]:
    """Return log psi(t) and the series of -psi', with NaN where the formula has underflowed."""
    tiny = float(jnp.finfo(log_t.dtype).tiny)
    log_step = _choose_step(generator, log_t, order)
    slope = derivative(psi_terms(generator, log_t, log_step, order + 1))
    # The last term must be clear of underflow. An exact 0 is believed only if the first term is far
    # from underflow.
    is_in_range = (jnp.abs(slope[-1]) > tiny**0.95) | (slope[-1] == 0) & (slope[0] > tiny**0.3)
    log_slope = jnp.where(is_in_range, jnp.log(slope[0]) - log_step, jnp.nan)
    log_psi = -hazard_near(generator, log_t, 0)[0]
    # A psi that reaches 0 at a moderate t is genuine, but this far out an exponential has
    # underflowed.
    log_psi = jnp.where(
        (log_psi == -jnp.inf) & (log_t > math.log(-math.log(tiny) / 2)), jnp.nan, log_psi
    )
    return log_psi, Series(log_slope, log_step, _divide_by_first(slope))


def expand_hazard(generator: GeneratorBatch, log_t: Array, order: int) -> tuple[Array, Series]:
    """Return the log of the hazard -log psi at t, and the series of the hazard's derivative."""
    log_step = _choose_step(generator, log_t, order)
    if order == 0:
        terms = jnp.stack(hazard_near(generator, log_t, 1))
    else:
        terms = hazard_terms(generator, log_t, log_step, order + 1)
    slope = -derivative(terms)
    # Near t = 0 the hazard may round to either side of 0. The run with added noise shows whether
    # that matters.
    log_hazard = jnp.log(jnp.abs(terms[0]) + jnp.finfo(terms.dtype).tiny)
    return log_hazard, Series(jnp.log(slope[0]) - log_step, log_step, _divide_by_first(slope))


def expand_small_gap(
    middle: GeneratorBatch, gap: GeneratorBatch, log_t: Array, log_step: Array, order: int
) -> tuple[Array, Array]:
    """Expand the edge h between two members of a family whose parameters are nearly equal.

    ``gap`` holds the child's parameters minus the parent's, and ``middle`` their mean. With the
    hazard L at the middle, and g = gap * (dL / d parameters) / (dL / dt), the edge is h = t + g + g
    g' / 2 to second order in the gap. No two nearly equal hazards are subtracted.

    The results are (h(t) - t) / step, and the coefficients of h'(t - step * x).
    """
    hazard, change = jax.jvp(
        lambda g: hazard_terms(g, log_t, log_step, order + 3), (middle,), (gap,)
    )
    slope = -derivative(hazard)
    velocity = series.divide(times(1 / slope[0], change[:-1]), _divide_by_first(slope))
    shift = velocity[:-1] - series.multiply(velocity[:-1], derivative(velocity)) / 2
    return shift[0], (degrees(order + 1, log_t) == 0) - derivative(shift)


def _choose_step(generator: GeneratorBatch, log_t: Array, order: int) -> Array:
    """Return the log of a step at which psi's coefficients neither overflow nor underflow."""
    generator, log_t = lax.stop_gradient((generator.with_noise(False), log_t))
    log_t = jnp.broadcast_to(log_t, jnp.broadcast_shapes(generator.batch_shape, log_t.shape))
    if order == 0:
        return log_t
    # A step of t cannot overflow, because psi is analytic that far. A step of psi' / psi'' cannot
    # underflow, because the derivatives are log-convex in their order. So stay as near to the first
    # step as the second allows.
    _, linear, quadratic = hazard_near(generator, log_t, 2)
    longest = (
        log_t + math.log(factorial_scale(order)) - jnp.log(jnp.abs(2 * quadratic / linear - linear))
    )
    log_tiny = math.log(jnp.finfo(log_t.dtype).tiny)
    if order <= _MOST_UNPROBED:
        # The last term then loses at most a factor of tiny^0.4.
        return jnp.clip(log_t, longest + 0.4 * log_tiny / order, longest)

    def lengthen(_: Array, log_step: Array) -> Array:
        """Rescale the step so that the last term clear of underflow is as large as the first."""
        sizes = jnp.log(jnp.abs(psi_terms(generator, log_t, log_step, order + 1)[1:]))
        last = jnp.where(sizes > 0.9 * log_tiny, degrees(order + 1, log_t), 0).max(axis=0)
        size = jnp.take_along_axis(sizes, last.astype(int)[None], axis=0)[0]
        return jnp.clip(
            log_step - jnp.where(last > 0, (size - sizes[0]) / last, 0.0), shortest, longest
        )

    shortest = jnp.clip(log_t, longest + 0.2 * log_tiny, longest)
    return lax.fori_loop(0, 2, lengthen, shortest)


def _divide_by_first(terms: Array) -> Array:
    """Divide a series by its first term, so that it starts at 1 as a ``Series`` must."""
    # Scale by a constant first, or the derivative of 1 / terms[0] would overflow.
    terms *= lax.stop_gradient(1 / terms[0])
    return times(1 / terms[0], terms)
