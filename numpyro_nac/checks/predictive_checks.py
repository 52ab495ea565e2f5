"""Posterior predictive checks of Kaplan-Meier curves and of Kendall's tau.

Each ``check_`` function simulates ``num_samples`` tables from the fit, censors them as ``window``
says the data were censored, and returns the numbers that one plot draws: the data's statistic, and
a 95% interval in which it should lie if the model is right.

In each result, ``has_imputed`` says that some cells of the data, such as intervals, had to be drawn
from the fit. The data then look more like the model than they may be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numpyro_nac.checks import replicates
from numpyro_nac.checks.censored_tables import Table, pooled_taus, product_limit
from numpyro_nac.checks.follow_up import FollowUp
from numpyro_nac.checks.windows import Window
from numpyro_nac.inference.draw_intervals import (
    Interval,
    prediction_half_width,
    prediction_interval,
    quantile,
)
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.tree import common_nodes

NO_TAU = "No two columns have rows that can be put in order, so there is no tau."
# A curve is evaluated at this many even steps, and at as many of its event times.
_STEPS = 200
# The landmark times, each given as the fraction of a column's events that have happened by then.
LANDMARKS = np.array([0.0, 0.15, 0.3, 0.45])


class SurvivalCheck(NamedTuple):
    """The data's Kaplan-Meier curves and their predictive bands, as (groups of columns, times)."""

    times: np.ndarray
    observed: np.ndarray
    band: Interval
    has_left_censored: bool
    """Whether left-censored cells count as events, so that the curves lie above the true survival.
    """
    has_imputed: bool

    def misfit(self) -> np.ndarray:
        """Return each curve's mean distance from the middle of its band, in widths of the band.

        A plot that has no room for every curve uses this to show the worst.
        """
        low, high = self.band
        width = (high - low + 1e-12).mean(axis=1)  # a band with no events has no width
        return np.abs(self.observed - (low + high) / 2).mean(axis=1) / width


class TauCheck(NamedTuple):
    """The data's Kendall's taus and their predictive intervals, one for each pool of pairs.

    ``first`` and ``second`` are the columns of one pair from each pool, by which to label it. The
    interval is ``mean`` plus or minus ``half_width``. Pools that have no tau are left out.
    """

    first: np.ndarray
    second: np.ndarray
    observed: np.ndarray
    mean: np.ndarray
    half_width: np.ndarray
    has_imputed: bool
    num_left_out: int
    """How many pools have no tau, in the data or in most of the simulated tables."""

    @property
    def band(self) -> Interval:
        """The 95% predictive interval of each tau, kept within [-1, 1]."""
        return _tau_interval(self.mean, self.half_width)

    def misfit(self) -> np.ndarray:
        """Return each tau's distance from its predicted mean, or 0 if it is inside its interval."""
        distance = np.abs(self.observed - self.mean)
        return distance * (distance > self.half_width)


class LandmarkCheck(NamedTuple):
    """Kendall's taus among the rows that are still free of events at each landmark time.

    The arrays have the shape (pools of pairs, landmarks), and are NaN where too few rows are left.
    ``names`` labels the pools, and the interval is ``mean`` plus or minus ``half_width``.
    """

    names: list[str]
    observed: np.ndarray
    mean: np.ndarray
    half_width: np.ndarray
    has_imputed: bool

    @property
    def band(self) -> Interval:
        """The 95% predictive interval of each tau, kept within [-1, 1]."""
        return _tau_interval(self.mean, self.half_width)


def check_survival(
    fitted: FittedJoint, groups: Sequence[list[int]], window: Window | None, num_samples: int
) -> SurvivalCheck:
    """Compare the data's Kaplan-Meier curves with those of tables simulated from the fit.

    ``groups`` lists the positions of the columns that are pooled into each curve. The bands are
    pointwise. Under sampling weights they are widened to at least the bootstrap's width.
    """
    _require_several(num_samples, 40)  # one table for each tail of 2.5%
    follow_up = FollowUp(fitted, window)
    entries = follow_up.entry
    grids = np.array([_grid(follow_up.observed, group) for group in groups])

    def statistic(table: Table, weights: np.ndarray | None) -> np.ndarray:
        """Return each group's Kaplan-Meier curve on that group's grid of times."""
        curves = []
        for group, grid in zip(groups, grids, strict=True):
            value, right, _, missing = (cells[:, group] for cells in table)
            entry = None if entries is None else entries[:, group][~missing]
            own = None if weights is None else weights[np.nonzero(~missing)[0]]
            times, survival = product_limit(value[~missing], ~right[~missing], entry, own)
            curves.append(survival[np.searchsorted(times, grid, side="right")])
        return np.array(curves)

    is_by_column = max(map(len, groups)) == 1
    found = replicates.compare(fitted, follow_up, statistic, num_samples, is_by_column)
    band = prediction_interval(found.simulated)
    if found.bootstrap_errors is not None:
        other = prediction_interval(found.simulated.mean(axis=0) + found.bootstrap_errors)
        low, high = np.clip(other, 0, 1)  # the range of a survival curve
        band = Interval(np.minimum(band.low, low), np.maximum(band.high, high))
    has_left, has_imputed = follow_up.observed.left_censored.any(), follow_up.to_impute.any()
    return SurvivalCheck(grids, found.observed, band, bool(has_left), bool(has_imputed))


def check_taus(
    fitted: FittedJoint, groups: Sequence[list[int]], window: Window | None, num_samples: int
) -> TauCheck:
    """Compare the data's Kendall's taus with those of tables simulated from the fit.

    ``groups`` must hold each column's position once. The pairs of columns within a group are pooled
    into one tau, and so are the pairs between any two groups. The intervals assume a normal
    distribution, since quantiles would need many more tables.
    """
    pairs, follow_up = _pairs(fitted, num_samples), FollowUp(fitted, window)
    group_of = np.empty(fitted.tree.dim, int)
    for index, group in enumerate(groups):
        group_of[group] = index
    low, high = np.sort(group_of[pairs], axis=0)
    _, examples, pools = np.unique(low * len(groups) + high, return_index=True, return_inverse=True)

    def statistic(table: Table, weights: np.ndarray | None) -> np.ndarray:
        return pooled_taus(table, pools, weights)

    found = _summarise_taus(replicates.compare(fitted, follow_up, statistic, num_samples))
    is_kept = np.isfinite(found[0])
    first, second = pairs[:, examples[is_kept]]
    observed, mean, half_width = found[:, is_kept]
    has_imputed, num_left_out = bool(follow_up.to_impute.any()), int(np.sum(~is_kept))
    return TauCheck(first, second, observed, mean, half_width, has_imputed, num_left_out)


def check_landmarks(fitted: FittedJoint, window: Window | None, num_samples: int) -> LandmarkCheck:
    """Check how the dependence changes over time, by Kendall's tau at several landmark times.

    At each landmark, a pair of columns uses only the rows that are past the landmark in both. The
    pairs are pooled by the node at which they meet. Families that have the same overall tau differ
    in how it changes, so this check can tell them apart.
    """
    (first, second), follow_up = _pairs(fitted, num_samples), FollowUp(fitted, window)
    sides = np.broadcast_to(fitted.components[0].survival, fitted.tree.dim)
    nodes = common_nodes(fitted.tree)[first, second] * fitted.has_one_tree
    # Two columns whose ``survival`` differs have minus their node's tau, so such pairs are pooled
    # apart.
    kinds, pools = np.unique(2 * nodes + (sides[first] != sides[second]), return_inverse=True)
    labels = fitted.tree.node_names if fitted.has_one_tree else ["pairs"]
    names = [labels[kind // 2] + ", opposite columns" * (kind % 2) for kind in kinds.tolist()]

    value, right, _, missing = follow_up.observed.finite()
    cuts = np.full((len(LANDMARKS), fitted.tree.dim), -np.inf)
    for column, is_event in enumerate((~right & ~missing).T):
        if is_event.any():
            weights = None if fitted.weights is None else fitted.weights[is_event]
            cuts[1:, column] = quantile(value[is_event, column], LANDMARKS[1:], weights)

    def statistic(table: Table, weights: np.ndarray | None) -> np.ndarray:
        """Return the pooled taus at each landmark, treating earlier cells as missing."""
        value, right, left, missing = table
        gone = (missing | (value <= cut) for cut in cuts)
        return np.transpose(
            [pooled_taus(Table(value, right & ~x, left & ~x, x), pools, weights) for x in gone]
        )

    found = _summarise_taus(replicates.compare(fitted, follow_up, statistic, num_samples))
    return LandmarkCheck(names, found[0], found[1], found[2], bool(follow_up.to_impute.any()))


def _summarise_taus(comparison: replicates.Comparison) -> np.ndarray:
    """Stack the observed taus, the simulated means and the intervals' half-widths on a new axis.

    All three are NaN for a tau that the data lack, or that most simulated tables lack.
    """
    observed, simulated, errors = comparison
    is_kept = np.isfinite(observed) & (np.isfinite(simulated).mean(axis=0) > 0.5)
    half_width = prediction_half_width(simulated[:, is_kept])
    if errors is not None:
        half_width = np.maximum(half_width, prediction_half_width(errors[:, is_kept]))
    found = np.full((3, *observed.shape), np.nan)
    found[:, is_kept] = observed[is_kept], np.nanmean(simulated[:, is_kept], axis=0), half_width
    return found


def _tau_interval(mean: np.ndarray, half_width: np.ndarray) -> Interval:
    """Return mean plus or minus ``half_width`` as an interval, cut off at -1 and 1.

    No tau lies beyond those limits, so the cut loses no coverage.
    """
    return Interval(np.maximum(mean - half_width, -1.0), np.minimum(mean + half_width, 1.0))


def _pairs(fitted: FittedJoint, num_samples: int) -> np.ndarray:
    """Return the positions of all pairs of columns, as (2, pairs), for a check of taus.

    This raises a ValueError if there is no pair, or if ``num_samples`` is too small.
    """
    _require_several(num_samples, 5)
    if fitted.tree.dim < 2:
        raise ValueError(NO_TAU)
    return np.array(np.triu_indices(fitted.tree.dim, 1))


def _require_several(num_samples: int, least: int) -> None:
    """Raise a ValueError if there are fewer than ``least`` simulated tables to form an interval."""
    if num_samples < least:
        raise ValueError(
            f"num_samples is {num_samples}, too few for a 95% interval. Pass {least} or more."
        )


def _grid(table: Table, group: list[int]) -> np.ndarray:
    """Return the sorted times at which to evaluate the Kaplan-Meier curve of a group of columns.

    There are ``_STEPS`` even steps over the columns' range, and ``_STEPS`` of their event times,
    spread evenly by rank. So every event is included unless there are more than that.
    """
    value, right, _, missing = (cells[:, group] for cells in table.finite())
    is_finite = ~missing & np.isfinite(value)
    first, last = value[is_finite].min(), value[is_finite].max()
    events = np.sort(value[is_finite & ~right])
    events = events if len(events) else np.array([last])
    picks = np.linspace(0, len(events) - 1, _STEPS).round().astype(int)
    # Begin just before the first value, where the curve is 1; or at 0, if that is near.
    start = 0.0 if 0 < first < 0.1 * last else np.nextafter(first, -np.inf)
    return np.sort(np.append(np.linspace(start, last, _STEPS), events[picks]))
