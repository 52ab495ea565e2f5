"""Run a predictive check: compute one statistic of the data, and of tables simulated from the fit.

Each simulated table has the same rows as the data, and is censored as the data were, so that any
bias that censoring gives the statistic is the same on both sides.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import cycle, islice
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.checks.censored_tables import Table
from numpyro_nac.checks.follow_up import FollowUp
from numpyro_nac.distributions.joint_distribution import JointDistribution
from numpyro_nac.inference.reading.joints import FittedJoint, refuse_nan

# A function of a table and of its rows' sampling weights, which may be None.
Statistic = Callable[[Table, np.ndarray | None], np.ndarray]

_IMPUTATIONS = 5  # few, since each is a conditional draw of the whole table


class Comparison(NamedTuple):
    """A statistic of the data, and the values that it might have had under the fit."""

    observed: np.ndarray
    """The statistic of the data."""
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
    """Compute a statistic of the data, and of ``count`` tables that are simulated from the fit.

    ``follow_up`` censors each simulated table. If some cells of the data must be imputed, the
    data's statistic is a mean over several imputations. Pass ``is_by_column=True`` if the statistic
    takes each column alone, since it may then be enough to simulate the margins.
    """
    weights, data = fitted.weights, _impute(fitted, follow_up)
    observed = [statistic(table, weights) for table in data]
    tables = fitted.tables(count, is_by_column and not follow_up.needs_joint_rows)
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
    """Return the data as a list of tables on which a statistic can be computed.

    Usually that is one table. If some cells, such as intervals, have a kind of censoring that
    simulated rows cannot be given, it is several tables. In each, those cells hold exact values
    that are drawn from the fit, given the rest of their row.
    """
    if not follow_up.to_impute.any():
        return [follow_up.observed.finite()]
    are_all_latent = not (follow_up.to_impute & ~fitted.latent_cells).any()

    def fill(joint: JointDistribution, value: Array, key: Array) -> Array:
        """Return the data with their inexact cells filled in, under one draw of the parameters."""
        filled = value if are_all_latent else joint.sample_conditional(key, value)
        return jnp.broadcast_to(filled, (*fitted.row_shape, fitted.tree.dim))

    tables = []
    for filled in fitted.draw_rows(fill, _IMPUTATIONS):
        value = np.where(follow_up.to_impute, filled, follow_up.observed.value)
        refuse_nan(value[follow_up.to_impute], "A censored cell's value")
        tables.append(follow_up.observed._replace(value=value).finite())
    return tables
