"""A statistic of the data, and of tables that are simulated from the fit and censored alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jax import Array

from numpyro_nac.fit.any_joint import AnyJoint
from numpyro_nac.fit.follow_up import FollowUp
from numpyro_nac.fit.joints import FittedJoint, refuse_nan
from numpyro_nac.fit.tables import Table

Statistic = Callable[[Table], np.ndarray]

_IMPUTATIONS = 5  # few, since each is a conditional draw of the whole table


def of_data(fitted: FittedJoint, follow_up: FollowUp, statistic: Statistic) -> np.ndarray:
    """If some cells must be imputed, this is a mean over tables in which the fit has done so."""
    if not follow_up.to_impute.any():
        return statistic(follow_up.observed.finite())
    are_all_latent = not (follow_up.to_impute & ~fitted.latent_cells).any()

    def fill(joint: AnyJoint, value: Array, key: Array) -> Array:
        return value if are_all_latent else joint.sample_conditional(key, value)

    results = []
    for filled in fitted.each(fill, _IMPUTATIONS):
        value = np.where(follow_up.to_impute, fitted.rows(filled), follow_up.observed.value)
        refuse_nan(value[follow_up.to_impute], "A censored cell's value")
        results.append(statistic(follow_up.observed._replace(value=value).finite()))
    return np.mean(results, axis=0)


def of_replicates(
    fitted: FittedJoint,
    follow_up: FollowUp,
    statistic: Statistic,
    count: int,
    is_by_column: bool = False,
) -> np.ndarray:
    """One result a table. A statistic that takes each column alone needs only the margins."""
    tables = fitted.tables(count, is_by_column and not follow_up.needs_whole_rows)
    return np.array([statistic(follow_up.censor(table).finite()) for table in tables])
