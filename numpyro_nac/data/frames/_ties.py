"""Warn of ties, which a continuous copula takes for dependence."""

import numpy as np

from numpyro_nac.data.frames._layout import Layout
from numpyro_nac.data.frames._table import listed, warn

# Ties are heavy past these shares, of at least so many events.
_TIED_IN_ROW, _TIED_IN_COLUMN, _FEWEST_TIED = 0.1, 0.05, 10


def warn_of_ties(layout: Layout, exact: np.ndarray) -> None:
    """``exact`` holds NaN in all but the cells that were observed exactly."""
    fix = (
        "The model is continuous, and reads ties as dependence. If the values are rounded, or "
        "were found at one visit, give each its interval, with upper."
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
        return
    coarse = [name for name, x in zip(layout.outcomes, exact.T, strict=True) if _is_coarse(x)]
    if coarse:
        warn(
            f"Ties are heavy in {listed(coarse)}: over {_TIED_IN_COLUMN:.0%} of the pairs of exact "
            f"values are equal. {fix}"
        )


def _is_coarse(column: np.ndarray) -> bool:
    counts = np.unique(column[~np.isnan(column)], return_counts=True)[1]
    tied_pairs, pairs = np.sum(counts * (counts - 1)), counts.sum() * (counts.sum() - 1)
    return bool(counts[counts > 1].sum() >= _FEWEST_TIED and tied_pairs > _TIED_IN_COLUMN * pairs)
