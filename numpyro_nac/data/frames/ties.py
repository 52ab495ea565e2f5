"""Warn of heavy ties, which a copula with continuous margins mistakes for dependence."""

import numpy as np

from numpyro_nac.arrays.categories import ordered_categories
from numpyro_nac.data.frames.table import listed, warn
from numpyro_nac.data.frames.table_layout import Layout, Source

# Ties are heavy if these fractions are passed: of the values that equal another in their row, or of
# a column's pairs that are equal. At least _FEWEST_TIED values must be tied.
_TIED_IN_ROW, _TIED_IN_COLUMN, _FEWEST_TIED = 0.1, 0.05, 10


def warn_of_ties(layout: Layout, source: Source, exact: np.ndarray, is_time: bool) -> None:
    """Warn if many exact values are equal, within the rows or within a column.

    Args:
        layout: The table's layout.
        source: The column or columns that the values came from.
        exact: The (n, d) values, with NaN in the cells that are censored or missing.
        is_time: False for measurements. Ties are then expected in binary and ordinal outcomes, and
            tied integers get advice on discrete margins.
    """
    if not is_time:
        # Ties are to be expected in a yes-or-no outcome, and in ordered categories.
        is_ordinal = [ordered_categories(layout.table[n]) is not None for n in layout.names(source)]
        is_binary = (np.isnan(exact) | (exact == 0) | (exact == 1)).all(axis=0)
        exact = np.where(is_binary | is_ordinal, np.nan, exact)
        is_integer = (np.isnan(exact) | (exact == np.floor(exact))).all(axis=0)
        if integers := _coarse_outcomes(layout, np.where(is_integer, exact, np.nan)):
            warn(
                f"The values of {listed(integers)} are whole numbers with many ties. If they are "
                "counts or categories, such as Likert items, give them a discrete margin, such as "
                "Poisson or OrderedLogistic, and the ties do no harm. If they are rounded "
                "measurements, give each its interval, with upper."
            )
            exact = np.where(is_integer, np.nan, exact)
    fix = (
        "With continuous margins, a model reads ties as dependence. If the values are rounded, or "
        "were found at one visit, give each its interval, with upper. If they are counts or "
        "categories, give them a discrete margin."
    )
    # In a sorted row, a value is tied if the gap on either side of it is 0.
    is_tie = np.pad(np.diff(np.sort(exact, axis=1), axis=1) == 0, ((0, 0), (1, 1)))
    tied, total = np.sum(is_tie[:, 1:] | is_tie[:, :-1]), np.sum(~np.isnan(exact))
    if tied >= _FEWEST_TIED and tied > _TIED_IN_ROW * total:
        first = layout.id[is_tie.any(axis=1)][:3].tolist()
        warn(
            f"Ties are heavy: {tied / total:.0%} of the exact values equal another of the same "
            f"{layout.noun}, as for {listed(first)}. {fix}"
        )
    elif coarse := _coarse_outcomes(layout, exact):
        warn(
            f"Ties are heavy in {listed(coarse)}: over {_TIED_IN_COLUMN:.0%} of the pairs of exact "
            f"values are equal. {fix}"
        )


def _coarse_outcomes(layout: Layout, exact: np.ndarray) -> list[object]:
    """Return the names of the outcomes whose exact values are heavily tied."""
    return [name for name, x in zip(layout.outcomes, exact.T, strict=True) if _is_coarse(x)]


def _is_coarse(column: np.ndarray) -> bool:
    """Whether too large a fraction of the pairs of a column's values are equal, ignoring NaN."""
    counts = np.unique(column[~np.isnan(column)], return_counts=True)[1]
    tied_pairs, pairs = np.sum(counts * (counts - 1)), counts.sum() * (counts.sum() - 1)
    return bool(counts[counts > 1].sum() >= _FEWEST_TIED and tied_pairs > _TIED_IN_COLUMN * pairs)
