"""A statistic of the data, and of tables that are simulated from the fit and censored alike."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from numpyro_nac.distribution import NestedArchimedean, sample_table
from numpyro_nac.fit.follow_up import FollowUp, Table
from numpyro_nac.fit.joints import FittedJoint, refuse_nan

Statistic = Callable[[Table], np.ndarray]

_IMPUTATIONS = 5  # few, since each is a conditional draw of the whole table


def of_data(fitted: FittedJoint, follow_up: FollowUp, statistic: Statistic) -> np.ndarray:
    """If some cells must be imputed, this is a mean over tables in which the fit has done so."""
    if not follow_up.to_impute.any():
        return statistic(follow_up.observed)
    results = []
    for filled in fitted.each(lambda d, x, key: d.sample_conditional(key, x), _IMPUTATIONS):
        value = np.where(follow_up.to_impute, fitted.rows(filled), follow_up.observed.value)
        refuse_nan(value[follow_up.to_impute], "A censored cell's value")
        results.append(statistic(follow_up.observed._replace(value=value)))
    return np.mean(results, axis=0)


def of_replicates(
    fitted: FittedJoint,
    follow_up: FollowUp,
    statistic: Statistic,
    count: int,
    is_by_column: bool = False,
) -> np.ndarray:
    """One result a table. A statistic that takes each column alone needs only the margins."""
    margins_only = is_by_column and follow_up.entry is None  # who is seen depends on the copula

    def simulate(joint: NestedArchimedean, _: Array, key: Array) -> Array:
        key = jax.random.fold_in(key, 1)  # not the key that filled the data in
        return sample_table(joint, key, fitted.row_shape, margins_only)

    tables = (refuse_nan(fitted.rows(x), "A simulated row") for x in fitted.each(simulate, count))
    return np.array([statistic(follow_up.censor(table)) for table in tables])
