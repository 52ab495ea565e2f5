"""Intervals over draws or simulated tables, which are on the first axis."""

from typing import Literal, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

LEVEL = 0.95


class Interval(NamedTuple):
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
