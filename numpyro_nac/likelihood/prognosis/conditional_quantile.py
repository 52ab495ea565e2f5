"""The quantiles of one column, given all that the row says.

The quantile at q is the x at which the conditional cumulative hazard, -log P(X > x | row), reaches
-log(1 - q). Newton's method finds it, and the implicit function theorem gives its derivatives.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.likelihood.prognosis.conditioned_rows import ConditionedRows
from numpyro_nac.margins.atoms import largest_time
from numpyro_nac.numerics.solve import divide_by_slope, find_zero


@eager_jit(2)
def conditional_quantile(rows: ConditionedRows, q: Array, column: int) -> tuple[Array, Array]:
    """Return the column's quantiles at ``q``, and the rows' log-likelihood.

    ``q`` and the first result are shaped ``(levels, *rows)``. A quantile is NaN if q is outside
    [0, 1], if it is too small to resolve, or if the search failed. This is a step for
    ``ConditionedRows.predict``.
    """
    bottom, top = rows.value_range(column)
    log_likelihood, (log_cured,) = rows.log_ratios(rows.cured(column))
    is_known = rows.is_observed(column) | (bottom >= largest_time())
    is_inside = (q > 0) & (q < 1)
    target = -jnp.log1p(-jnp.where(is_inside, q, 0.5))
    is_cured = is_inside & (log_cured >= -target)
    is_searched = is_inside & ~is_known & ~is_cured & jnp.isfinite(log_likelihood)
    # The cumulative hazard is a difference of two log-likelihoods, so it has their rounding.
    eps = float(jnp.finfo(q.dtype).eps)
    rounding = lax.stop_gradient(eps * (1 + jnp.abs(log_likelihood)) / target)

    def excess(x: Array) -> Array:
        event = rows.exceeding([column], jnp.where(is_searched, x, -jnp.inf))
        return jnp.where(is_searched, -rows.log_ratios(event)[1][0] - target, x)

    def search(_: Callable[[Array], Array], start: Array) -> Array:
        def value_and_slope(z: Array) -> tuple[Array, Array]:
            x, dx = jax.jvp(lambda z: _from_real_line(z, bottom, top), (z,), (jnp.ones_like(z),))
            above = rows.exceeding([column], jnp.where(is_searched, x, -jnp.inf))
            at = rows.observing(column, x, is_searched)
            log_survival, log_density = rows.log_ratios(above, at)[1]
            # The log of the cumulative hazard is nearly linear in z, for most margins.
            log_hazard = jnp.log(jnp.maximum(-log_survival, 0.0))
            slope = jnp.exp(log_density - log_survival - log_hazard + jnp.log(dx))
            # Between logs this large the slope is noise, and a steep one would seem converged.
            slope = jnp.where(eps * jnp.abs(log_survival) < 0.01, slope, jnp.nan)
            value = log_hazard - jnp.log(target)
            return jnp.where(is_searched, value, 0.0), jnp.where(is_searched, slope, 1.0)

        root = find_zero(value_and_slope, start, noise=rounding)
        return jnp.where(is_searched, _from_real_line(root, bottom, top), 0.0)

    found = lax.custom_root(excess, jnp.zeros_like(q), search, divide_by_slope)
    # Beyond this, a few roundings could move the level by 1e-6 of itself, in float64.
    found = jnp.where(4 * rounding < 64 * eps**0.5, found, jnp.nan)
    least = jnp.where(bottom >= largest_time(), jnp.inf, bottom)
    cases = [(q < 0) | (q > 1), is_known | (q == 0), q == 1, is_cured]
    return jnp.select(cases, [jnp.nan, least, top, jnp.inf], found), log_likelihood


def _from_real_line(z: Array, bottom: Array, top: Array) -> Array:
    """Map any number into the range from ``bottom`` to ``top``, exponentially towards each end.

    A search in z then reaches any part of either tail in a few steps.
    """
    has_bottom, has_top = jnp.isfinite(bottom), jnp.isfinite(top)
    span = top - bottom
    between = jnp.where(z < 0, bottom + span * lax.logistic(z), top - span * lax.logistic(-z))
    choices = [between, bottom + jnp.exp(z), top - jnp.exp(-z)]
    return jnp.select([has_bottom & has_top, has_bottom, has_top], choices, jnp.sinh(z))
