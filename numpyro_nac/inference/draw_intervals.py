"""Summarise posterior draws or simulated tables, which lie on a first axis, by 95% intervals."""

from typing import Literal, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

LEVEL = 0.95


class Interval(NamedTuple):
    """The lower and the upper ends of one interval for each entry of an array."""

    low: np.ndarray
    high: np.ndarray


def central_interval(draws: np.ndarray, weights: np.ndarray | None = None) -> Interval:
    """Return the interval that holds the middle 95% of the draws, or of their weight."""
    return Interval(*quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], weights))


def quantile(values: np.ndarray, levels: ArrayLike, weights: np.ndarray | None) -> np.ndarray:
    """Return quantiles along the first axis. NumPy interpolates only if there are no weights."""
    method: Literal["linear", "inverted_cdf"] = "linear" if weights is None else "inverted_cdf"
    return np.quantile(values, np.asarray(levels, float), axis=0, weights=weights, method=method)


def prediction_interval(draws: np.ndarray) -> Interval:
    """Return the interval in which one more draw lies with probability 95%.

    A new draw falls below the k-th smallest of n with probability k / (n + 1), so with few draws
    this is wider than ``central_interval``.
    """
    levels = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
    return Interval(*np.quantile(draws, levels, axis=0, method="weibull"))


def prediction_half_width(draws: np.ndarray) -> np.ndarray:
    """Return how far one more draw may lie from the mean of these, with probability 95%.

    This assumes that the draws are normal, and it ignores those that are NaN. The distance divided
    by s sqrt(1 + 1/n) then has Student's distribution, with n - 1 degrees of freedom.
    """
    counts = np.isfinite(draws).sum(axis=0)
    factor = scipy.stats.t.ppf((1 + LEVEL) / 2, counts - 1) * np.sqrt(1 + 1 / counts)
    return factor * np.nanstd(draws, axis=0, ddof=1)
