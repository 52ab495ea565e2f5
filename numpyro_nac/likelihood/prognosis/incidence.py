"""The cumulative incidence of one event when others compete with it, given all that the row says.

It is the integral up to t of the *sub-density*: the density that the column is s while every
terminal column is above s. If the column is observed, there is nothing to integrate, and the
incidence steps up at that value, to the chance that every terminal column is above it.

Under strong dependence a conditional density can be a spike that falls between all the nodes of a
panel. So the column's own density is integrated beside the sub-density, and a panel is accepted
only if that gives the panel's probability, which is known exactly from the survival function.
"""

import jax.numpy as jnp
from jax import Array

from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.likelihood.prognosis.adaptive_integral import (
    Estimate,
    Panel,
    integral,
    integrate,
    interpolation_error,
    tolerance,
)
from numpyro_nac.likelihood.prognosis.conditioned_rows import ConditionedRows


@eager_jit(2, 3)
def cumulative_incidence(
    rows: ConditionedRows, times: Array, column: int, terminal: tuple[int, ...]
) -> tuple[Array, Array]:
    """Return P(X[column] <= t, and before every terminal column), and the rows' log-likelihood.

    ``times`` and the first result are shaped ``(times, *rows)``. A row is NaN if the integral did
    not reach its accuracy. This is a step for ``ConditionedRows.predict``.
    """
    bottom, top = rows.value_range(column)
    is_observed, breakpoints = rows.is_observed(column), [rows.kinks(column)]
    is_point = is_observed
    for other in terminal:
        earliest, latest = rows.value_range(other)
        is_point &= bottom < latest
        top = jnp.where(latest < top, latest, top)
        breakpoints += [earliest[None], rows.kinks(other)]

    def integrand(panel: Panel) -> Estimate:
        nodes, slopes = panel.nodes()
        at_nodes = rows.observing(column, nodes, panel.is_used & ~is_observed)
        first_at_nodes = rows.exceeding(
            terminal, jnp.where(panel.is_used, nodes, -jnp.inf), at_nodes
        )
        ends = jnp.where(panel.is_used, jnp.stack([panel.left, panel.right]), -jnp.inf)
        log_likelihood, ratios = rows.log_ratios(
            at_nodes, first_at_nodes, rows.exceeding([column], ends), rows.cured(column)
        )
        density, sub_density, (above_left, above_right), (cured,) = map(jnp.exp, ratios)
        chance_of_first = sub_density[0]  # in a row where the column is observed
        density, sub_density = density * slopes, sub_density * slopes

        mass, found_mass = above_left - above_right, integral(density)
        is_negligible = ~is_observed & (mass < tolerance() / 1000)
        # Scaling to the exact mass also supplies the derivative of a jump in the density that moves
        # with the parameters, and that is not among the breakpoints.
        is_scaled = ~is_negligible & (found_mass > mass / 2) & ~is_observed
        correction = jnp.where(is_scaled, mass, 1.0) / jnp.where(is_scaled, found_mass, 1.0)
        integrals = jnp.where(
            is_negligible, 0.0, correction * panel.integral_to(times, sub_density)
        )
        error = interpolation_error(sub_density) + jnp.abs(found_mass - mass)
        error = jnp.where(is_negligible, jnp.abs(mass), error)
        return Estimate(
            integrals=jnp.where(is_observed, chance_of_first * (times >= bottom), integrals),
            error=jnp.where(is_observed, 0 * chance_of_first, error),
            is_negligible=is_negligible,
            error_below=1 - above_left,
            error_above=above_right - cured,
            scale=jnp.ones_like(mass),
            guessed_scale=jnp.ones_like(mass),
            log_likelihood=log_likelihood,
            mass_at_infinity=cured,
        )

    origin = rows.support(column)[0]
    found = integrate(
        integrand, times, (bottom, top), jnp.concatenate(breakpoints), origin, is_point
    )
    # Within the tolerance, the polynomials may stray outside the range of a probability.
    values = jnp.select([found.values < 0, found.values > 1], [0.0, 1.0], found.values)
    return values, found.log_likelihood
