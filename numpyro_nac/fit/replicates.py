"""A statistic of the data, and of tables that are simulated from the fit and censored alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.distribution import NestedArchimedean
from numpyro_nac.fit.fitted import Fitted, refuse_nan
from numpyro_nac.fit.follow_up import Table, Watch
from numpyro_nac.sampling.arrivals import log_exponentials

_MOST_IMPUTATIONS = 5


def of_data(fitted: Fitted, watch: Watch, statistic: Callable[[Table], np.ndarray]) -> np.ndarray:
    """Where cells are vague, this is a mean over tables in which the fit has filled them in."""
    if not watch.is_vague.any():
        return statistic(watch.observed)
    results = []
    for filled in fitted.each(lambda d, x, key: d.sample_conditional(key, x), _MOST_IMPUTATIONS):
        value = np.where(watch.is_vague, fitted.rows(filled), watch.observed.value)
        refuse_nan(value[watch.is_vague], "A censored cell's value")
        results.append(statistic(watch.observed._replace(value=value)))
    return np.mean(results, axis=0)


def of_replicates(
    fitted: Fitted,
    watch: Watch,
    statistic: Callable[[Table], np.ndarray],
    count: int,
    is_by_column: bool = False,
) -> np.ndarray:
    """One result a table. A statistic that takes each column alone needs only the margins."""
    shape = (*fitted.row_shape, fitted.tree.dim)

    def of_margins(one: NestedArchimedean, _: Any, key: Array, rows: tuple[int, ...]) -> Array:
        return one._margins.quantile(log_exponentials(key, (*rows, one.tree.dim)), one.survival)

    def simulate(joint: NestedArchimedean, _: Array, key: Array) -> Array:
        key = jax.random.fold_in(key, 1)  # not the key that filled the data in
        method = of_margins if is_by_column and watch.entry is None else NestedArchimedean._sample
        return joint._draw(method, key, jnp.zeros(shape), ())

    tables = (refuse_nan(fitted.rows(x), "A simulated row") for x in fitted.each(simulate, count))
    return np.array([statistic(watch.censor(table)) for table in tables])


def require_several(num_samples: int, least: int) -> None:
    if num_samples < least:
        raise ValueError(
            f"num_samples is {num_samples}, too few for a 95% interval. Pass {least} or more."
        )


def note(watch: Watch) -> str:
    """What an axis's label must add."""
    return "\n(left- and interval-censored cells drawn from the fit)" * bool(watch.is_vague.any())
