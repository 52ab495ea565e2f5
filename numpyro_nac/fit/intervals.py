"""Intervals over draws or simulated tables, which are on the first axis."""

from typing import NamedTuple

import numpy as np
import scipy

LEVEL = 0.95


class Interval(NamedTuple):
    low: np.ndarray
    high: np.ndarray


def central_interval(draws: np.ndarray) -> Interval:
    return Interval(*np.quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0))


def prediction_interval(draws: np.ndarray) -> Interval:
    """Where one more draw may lie. It falls below the k-th of n with probability k / (n + 1)."""
    levels = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
    return Interval(*np.quantile(draws, levels, axis=0, method="weibull"))


def prediction_half_width(draws: np.ndarray) -> np.ndarray:
    """How far one more draw may lie from the mean of these, if all are normal. NaN is left out.

    That distance over s sqrt(1 + 1/n) has Student's distribution, with n - 1 degrees of freedom.
    """
    counts = np.isfinite(draws).sum(axis=0)
    factor = scipy.stats.t.ppf((1 + LEVEL) / 2, counts - 1) * np.sqrt(1 + 1 / counts)
    return factor * np.nanstd(draws, axis=0, ddof=1)
