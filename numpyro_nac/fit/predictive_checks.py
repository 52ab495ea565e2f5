"""Kaplan-Meier curves and Kendall's tau in the data, against those of tables from the fit."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numpyro_nac.data.concordance import empirical_tau
from numpyro_nac.fit import replicates
from numpyro_nac.fit.follow_up import FollowUp, Table, Window, product_limit
from numpyro_nac.fit.intervals import Interval, central_interval, prediction_half_width
from numpyro_nac.fit.joints import FittedJoint

_STEPS = 200


class SurvivalCheck(NamedTuple):
    """Curves as (columns, times)."""

    times: np.ndarray
    observed: np.ndarray
    band: Interval
    has_left_censored: bool
    """If so, those cells count as events, and the curves lie above the survival function."""
    has_imputed: bool

    def misfit(self) -> np.ndarray:
        """Each curve's mean distance from the middle of its band, in widths of the band."""
        low, high = self.band
        width = (high - low + 1e-12).mean(axis=1)  # a band with no events has no width
        return np.abs(self.observed - (low + high) / 2).mean(axis=1) / width


class TauCheck(NamedTuple):
    """An entry for each pair of columns, ``first`` and ``second``, that has a tau."""

    first: np.ndarray
    second: np.ndarray
    observed: np.ndarray
    mean: np.ndarray
    half_width: np.ndarray
    has_imputed: bool

    def misfit(self) -> np.ndarray:
        """Each pair's distance from the mean if it is outside its interval, and 0 if not."""
        distance = np.abs(self.observed - self.mean)
        return distance * (distance > self.half_width)


def check_survival(
    fitted: FittedJoint, columns: Sequence[int], window: Window | None, num_samples: int
) -> SurvivalCheck:
    """The Kaplan-Meier curves of the columns at these positions, with pointwise bands."""
    _require_several(num_samples, 40)  # one table for each tail of 2.5%
    follow_up = FollowUp(fitted, window)
    is_known, entries = ~follow_up.observed.missing, follow_up.entry
    grids = np.array([_grid(follow_up.observed, column) for column in columns])

    def statistic(table: Table) -> np.ndarray:
        curves = []
        for column, grid in zip(columns, grids, strict=True):
            cells = is_known[:, column], column
            entry = None if entries is None else entries[cells]
            times, survival = product_limit(table.value[cells], ~table.right_censored[cells], entry)
            curves.append(survival[np.searchsorted(times, grid, side="right")])
        return np.array(curves)

    observed = replicates.of_data(fitted, follow_up, statistic)
    simulated = replicates.of_replicates(
        fitted, follow_up, statistic, num_samples, is_by_column=True
    )
    has_left, has_imputed = follow_up.observed.left_censored.any(), follow_up.to_impute.any()
    return SurvivalCheck(
        grids, observed, central_interval(simulated), bool(has_left), bool(has_imputed)
    )


def check_taus(fitted: FittedJoint, window: Window | None, num_samples: int) -> TauCheck:
    """Each pair's ``empirical_tau``, with a normal interval: quantiles would need many tables."""
    _require_several(num_samples, 5)
    follow_up, pairs = FollowUp(fitted, window), np.triu_indices(fitted.tree.dim, 1)

    def statistic(table: Table) -> np.ndarray:
        return empirical_tau(**table._asdict())[pairs]

    observed = replicates.of_data(fitted, follow_up, statistic)
    simulated = replicates.of_replicates(fitted, follow_up, statistic, num_samples)
    counts = np.isfinite(simulated).sum(axis=0)
    is_kept = np.isfinite(observed) & (counts > num_samples / 2)
    if not is_kept.any():
        raise ValueError("No two columns have rows that can be put in order, so there is no tau.")
    if not is_kept.all():
        warnings.warn(
            f"{np.sum(~is_kept)} of {len(is_kept)} pairs of columns are left out, because no "
            "two of their rows can be put in order, in the data or in most simulated tables.",
            stacklevel=3,
        )
    first, second = (columns[is_kept] for columns in pairs)
    simulated, has_imputed = simulated[:, is_kept], bool(follow_up.to_impute.any())
    mean, half_width = np.nanmean(simulated, axis=0), prediction_half_width(simulated)
    return TauCheck(first, second, observed[is_kept], mean, half_width, has_imputed)


def _require_several(num_samples: int, least: int) -> None:
    if num_samples < least:
        raise ValueError(
            f"num_samples is {num_samples}, too few for a 95% interval. Pass {least} or more."
        )


def _grid(table: Table, column: int) -> np.ndarray:
    """Even steps over the column's range, and its events: all, or ``_STEPS`` of their quantiles."""
    value, right, _, missing = (cells[:, column] for cells in table)
    is_finite = ~missing & np.isfinite(value)
    first, last = value[is_finite].min(), value[is_finite].max()
    events = np.sort(value[is_finite & ~right])
    events = events if len(events) else np.array([last])
    picks = np.linspace(0, len(events) - 1, _STEPS).round().astype(int)
    # Begin just before the first value, where the curve is 1; or at 0, if that is near.
    start = 0.0 if 0 < first < 0.1 * last else np.nextafter(first, -np.inf)
    return np.sort(np.append(np.linspace(start, last, _STEPS), events[picks]))
