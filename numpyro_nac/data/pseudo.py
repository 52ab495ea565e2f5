"""Pseudo-observations: data ranked to a uniform scale, so that a copula can be fitted alone."""

from __future__ import annotations

import numpy as np
import scipy  # loads its slow stats module only on first use
from jax.typing import ArrayLike

from numpyro_nac.censoring.masks import find_cell
from numpyro_nac.data.cells import read_array


def pseudo_observations(
    value: ArrayLike,
    *,
    right_censored: ArrayLike | None = None,
    left_censored: ArrayLike | None = None,
    interval_censored: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    missing: ArrayLike | None = None,
    entry: ArrayLike | None = None,
) -> np.ndarray:
    """Replace each cell by its column's estimated CDF there, strictly between 0 and 1.

    A complete column gives rank / (n + 1), with the mean rank for ties. A column censored on one
    side gives the same from its Kaplan-Meier estimate. The result rises with ``value``, so pass it
    with the same masks to a ``NestedArchimedean`` that has no margins, whatever its ``survival``.

    Args:
        value: The data, shaped ``(rows, dim)``.
        right_censored: True where X > value.
        left_censored: True where X <= value.
        interval_censored: It is accepted so that ``**data.masks`` works, but must mark no cell.
        upper: It goes with ``interval_censored``, and is not used.
        missing: True where nothing is known of the cell.
        entry: It must be None. It is here so that delayed entry gets a clear error.

    Returns:
        An array shaped like ``value``. Missing cells are NaN, and do not count in n.

    Raises:
        ValueError: For intervals, a column censored on both sides, or delayed entry, since
            Kaplan-Meier does not estimate those margins; or if a value is not finite and not marked
            missing.

    Example:
        >>> import numpyro_nac as nac
        >>> nac.pseudo_observations([[3.0, 10.0], [1.0, 30.0], [2.0, 20.0]]).tolist()
        [[0.75, 0.25], [0.25, 0.75], [0.5, 0.5]]
    """
    arguments = {
        "right_censored": right_censored,
        "left_censored": left_censored,
        "interval_censored": interval_censored,
        "upper": upper,
        "missing": missing,
        "entry": entry,
    }
    tree, value, censoring = read_array(value, None, arguments)
    right, left, interval, absent = (
        np.broadcast_to(censoring.mask(name), value.shape)
        for name in ("right_censored", "left_censored", "interval_censored", "missing")
    )

    fix = "Give NestedArchimedean parametric margins, and fit them with the copula."
    if entry is not None:
        raise ValueError(
            "With entry, a row is selected on all its columns at once, so Kaplan-Meier on one "
            f"column is biased if they are dependent. {fix}"
        )
    if cell := find_cell(tree, interval):
        raise ValueError(f"There is an interval in {cell}, which Kaplan-Meier cannot use. {fix}")
    if cell := find_cell(tree, right.any(axis=0) & left.any(axis=0)):
        raise ValueError(
            f"There are left- and right-censored cells in {cell}, but Kaplan-Meier takes one "
            f"side. {fix}"
        )
    if cell := find_cell(tree, ~np.isfinite(value) & ~absent, value):
        raise ValueError(
            f"value is {cell.values[0]} in {cell}, which is not marked missing. Correct it, or "
            "pass missing=~np.isfinite(value)."
        )

    result = np.full(value.shape, np.nan)
    for column in np.flatnonzero(~absent.all(axis=0)):
        cells = ~absent[:, column], column
        result[cells] = _rank_column(value[cells], right[cells], left[cells])
    return result


def _rank_column(value: np.ndarray, right: np.ndarray, left: np.ndarray) -> np.ndarray:
    """Return the pseudo-observations of one column's known cells, given its censoring masks."""
    # X > value and X <= value both put the bound just above the events that tie with it.
    position = scipy.stats.rankdata(value, method="dense") + 0.5 * (right | left)
    cdf = 1 - _middle_of_step(-position, left) if left.any() else _middle_of_step(position, right)
    # Without censoring the CDF is (rank - 1/2) / n, so this is rank / (n + 1).
    return (len(value) * cdf + 0.5) / (len(value) + 1)


def _middle_of_step(position: np.ndarray, is_censored: np.ndarray) -> np.ndarray:
    """Return the Kaplan-Meier CDF at each position, taken halfway up its step at an event.

    Distinct positions must be at least 0.5 apart, as ranks and half ranks are.
    """
    cdf = scipy.stats.ecdf(scipy.stats.CensoredData.right_censored(position, is_censored)).cdf
    return (cdf.evaluate(position - 0.25) + cdf.evaluate(position)) / 2
