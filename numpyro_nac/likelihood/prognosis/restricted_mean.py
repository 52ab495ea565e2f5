"""The mean of min(X, horizon) for one column, given all that the row says.

If the column is surely above c, that mean is min(c, horizon) plus the integral of the conditional
survival function from c to the horizon. The survival function is continuous and falls steadily, so
its values at the ends of a panel bound it, and no feature can hide between the nodes.
"""

import jax.numpy as jnp
from jax import Array

from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.likelihood.prognosis.adaptive_integral import (
    Estimate,
    Panel,
    integrate,
    interpolation_error,
    tolerance,
)
from numpyro_nac.likelihood.prognosis.conditioned_rows import ConditionedRows
from numpyro_nac.margins.atoms import largest_time


@eager_jit(2)
def restricted_mean(rows: ConditionedRows, horizons: Array, column: int) -> tuple[Array, Array]:
    """Return the mean of min(X[column], horizon), and the rows' log-likelihood.

    ``horizons`` and the first result are shaped ``(horizons, *rows)``. A row is NaN if the integral
    did not reach its accuracy. This is a step for ``ConditionedRows.predict``.
    """
    bottom, top = rows.value_range(column)
    eps = jnp.finfo(horizons.dtype).eps

    def integrand(panel: Panel) -> Estimate:
        nodes, slopes = panel.nodes()
        above_nodes = rows.exceeding([column], jnp.where(panel.is_used, nodes, -jnp.inf))
        log_likelihood, ratios = rows.log_ratios(above_nodes, rows.cured(column))
        survival, (cured,) = map(jnp.exp, ratios)

        # By Markov's inequality, the mean of |X| exceeds |x| times the chance of lying beyond x.
        scale = jnp.nanmax(jnp.abs(nodes) * jnp.where(nodes > 0, survival, 1 - survival), axis=0)
        # A panel far in the upper tail shows nothing of that size, and need not be resolved.
        guessed_scale = 1e-6 * jnp.abs(panel.left)
        most = survival[0] * (panel.right - panel.left)
        is_negligible = most <= tolerance() * guessed_scale
        # An endless tail is judged by the probability in it, times its distance from 0. The eps
        # keeps a heavy lower tail from seeming to end where 1 - survival has rounded to 0.
        depth = jnp.where(bottom > -jnp.inf, panel.left - bottom, jnp.abs(panel.left) + scale)
        return Estimate(
            integrals=jnp.where(is_negligible, 0.0, panel.integral_to(horizons, survival * slopes)),
            error=jnp.where(is_negligible, most, interpolation_error(survival * slopes)),
            is_negligible=is_negligible,
            error_below=(jnp.abs(1 - survival[0]) + 4 * eps) * depth,
            error_above=jnp.where(cured > 0, 0.0, survival[-1] * (jnp.abs(panel.right) + scale)),
            scale=scale,
            guessed_scale=guessed_scale,
            log_likelihood=log_likelihood,
            mass_at_infinity=cured,
        )

    origin, never = rows.support(column)[0], jnp.zeros(rows.shape, bool)
    found = integrate(integrand, horizons, (bottom, top), rows.kinks(column), origin, never)
    means = jnp.where(horizons <= found.start, horizons, found.start) + found.values
    may_be_cured = (bottom >= largest_time()) | ~rows.is_observed(column) & (
        found.mass_at_infinity > 0
    )
    return jnp.where((horizons == jnp.inf) & may_be_cured, jnp.inf, means), found.log_likelihood
