"""Interpret the weights that a model gives its rows by ``handlers.scale``, for a check of the fit.

A weight can mean two things. A row with the *count* w stands for w independent rows, so a check
repeats it w times. A row with a *sampling weight* stays one row, and enters each statistic with
that weight. Both meanings give the same statistic of the data, but counts give it a much narrower
band.
"""

from __future__ import annotations

import numpy as np

from numpyro_nac.inference.model.weights import WeightKind, check_weight_kind, weighting_of
from numpyro_nac.inference.reading.joints import FittedJoint

# To repeat rows, we simulate every row as often as the largest count. These limit the cells of one
# such table. The first saves time when the user did not ask for counts, and the second bounds the
# memory when they did.
_MOST_CELLS_BY_DEFAULT, _MOST_CELLS = 1_000_000, 50_000_000
_SMALL_COUNT = 20  # up to this count, the work is in proportion to the data however large they are


def interpret_weights(fitted: FittedJoint, kind: str | None) -> dict[WeightKind, FittedJoint]:
    """Return the rows to check, under each meaning that their weights may have.

    The result maps "counts" or "sampling" to a view of the fit whose rows are repeated or weighted.
    It has one entry if the user has given ``kind``, or if only one meaning is possible. Integer
    weights other than 1 could have either meaning, so they give both entries, with the counts
    first. In that case the counts are left out if they are too large to simulate in a reasonable
    time.
    """
    check_weight_kind(kind)
    weights = fitted.model_weights
    if weights is None:
        return {"counts": fitted}
    are_integers, largest = weighting_of(weights) != "fractional", weights.max()
    cells = largest * np.prod(fitted.row_shape) * fitted.tree.dim
    if kind == "counts" and not are_integers:
        raise ValueError(
            "weights is 'counts', but the model's handlers.scale has fractions, which cannot count "
            "repeated rows. Pass weights='sampling'."
        )
    if kind == "counts" and largest > _SMALL_COUNT and cells > _MOST_CELLS:
        raise ValueError(
            f"Counts of up to {largest:,.0f} need {cells:,.0f} cells in each simulated table, and "
            f"the limit is {_MOST_CELLS:,}. Check the fit on a random sample of the counted rows."
        )
    is_affordable = largest <= _SMALL_COUNT or cells <= _MOST_CELLS_BY_DEFAULT
    found: dict[WeightKind, FittedJoint] = {}
    if kind == "counts" or (kind is None and are_integers and is_affordable):
        found["counts"] = fitted.repeat_rows(weights.astype(int))
    if kind == "sampling" or (kind is None and not (are_integers and largest == 1)):
        found["sampling"] = fitted.weight_rows(weights)
    return found
