"""A statistic of the data, and of tables that are simulated from the fit and censored alike."""

from __future__ import annotations

from collections.abc import Callable
from itertools import cycle, islice
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.checks.censored_tables import Table
from numpyro_nac.checks.follow_up import FollowUp
from numpyro_nac.distributions.any_joint import AnyJoint
from numpyro_nac.inference.reading.joints import FittedJoint, refuse_nan

# A function of a table and of its rows' sampling weights, which may be None.
Statistic = Callable[[Table, np.ndarray | None], np.ndarray]

_IMPUTATIONS = 5  # few, since each is a conditional draw of the whole table


class Comparison(NamedTuple):
    """A statistic of the data, and the values that it might have had under the fit."""

    observed: np.ndarray
    simulated: np.ndarray
    """The statistic of each simulated table, on a first axis."""
    bootstrap_errors: np.ndarray | None
    """Under sampling weights, how far each bootstrap sample of the data moves the statistic.

    A simulated row keeps its weight but not its outcome. If the weights depend on the outcomes, as
    in a case-cohort study, the simulated tables can therefore vary less than the data do.
    """


def compare(
    fitted: FittedJoint,
    follow_up: FollowUp,
    statistic: Statistic,
    count: int,
    is_by_column: bool = False,
) -> Comparison:
    """Compute a statistic of the data, and of ``count`` simulated tables.

    If some cells must be imputed, the data's statistic is a mean over several imputations. A
    statistic that ``is_by_column`` takes each column alone, so it needs only the margins.
    """
    weights, data = fitted.weights, _impute(fitted, follow_up)
    observed = [statistic(table, weights) for table in data]
    tables = fitted.tables(count, is_by_column and not follow_up.needs_whole_rows)
    simulated = np.array([statistic(follow_up.censor(x).finite(), weights) for x in tables])
    if weights is None:
        return Comparison(np.mean(observed, axis=0), simulated, None)
    # Exponential multipliers (the Bayesian bootstrap) drop no row, so the statistic stays defined.
    errors = [
        statistic(table, weights * fitted.rng.exponential(size=len(weights))) - own
        for table, own in islice(cycle(zip(data, observed, strict=True)), count)
    ]
    return Comparison(np.mean(observed, axis=0), simulated, np.array(errors))


def _impute(fitted: FittedJoint, follow_up: FollowUp) -> list[Table]:
    """Return the data's table, or several in which the fit has drawn the cells to impute."""
    if not follow_up.to_impute.any():
        return [follow_up.observed.finite()]
    are_all_latent = not (follow_up.to_impute & ~fitted.latent_cells).any()

    def fill(joint: AnyJoint, value: Array, key: Array) -> Array:
        filled = value if are_all_latent else joint.sample_conditional(key, value)
        return jnp.broadcast_to(filled, (*fitted.row_shape, fitted.tree.dim))

    tables = []
    for filled in fitted.draw_rows(fill, _IMPUTATIONS):
        value = np.where(follow_up.to_impute, filled, follow_up.observed.value)
        refuse_nan(value[follow_up.to_impute], "A censored cell's value")
        tables.append(follow_up.observed._replace(value=value).finite())
    return tables
