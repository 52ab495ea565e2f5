"""Check a row of data against its masks and its margins' support."""

import warnings
from typing import Any

import numpy as np
from numpyro.util import find_stack_level

from numpyro_nac.censoring import Censoring, find_cell, refuse_reordered_table
from numpyro_nac.concrete import as_float_array, is_concrete, keep_concrete
from numpyro_nac.margins.columns import Margins
from numpyro_nac.tree import Tree

UNMARKED_NAN = (
    "value is NaN in {cell}, which is not marked missing. Pass missing=np.isnan(value), "
    "or, if from_frame read the table, all its masks: **data.masks."
)


def as_rows_of(value: Any, tree: Tree, batch_shape: tuple[int, ...]) -> Any:
    """``value`` as an array, if its shape fits."""
    refuse_reordered_table(value, tree, "value")
    value = keep_concrete(as_float_array(value, "value"))
    if value.shape[-1:] != (tree.dim,):
        raise ValueError(
            f"value has the shape {value.shape}, but its last axis must run over the tree's "
            f"{tree.dim} columns. Pass an array of shape (rows, {tree.dim})."
        )
    try:
        np.broadcast_shapes(value.shape[:-1], batch_shape)
    except ValueError:
        raise ValueError(
            f"value has the shape {value.shape}, but the masks and parameters are for rows of "
            f"shape {batch_shape}. Give them the same rows; under a subsampling plate, pass each "
            "through numpyro.subsample(..., event_dim=1)."
        ) from None
    return value


def find_bad_cells(
    value: Any, tree: Tree, margins: Margins, censoring: Censoring, complain: bool
) -> Any:
    """The cells that make their row impossible. With ``complain``, concrete ones are reported."""
    is_present, is_interval = ~censoring.mask("missing"), censoring.mask("interval_censored")
    cells = censoring.cells(value)
    low, high = map(keep_concrete, margins.bounds())
    start, stop = map(keep_concrete, margins.declared_bounds())
    errors: list[tuple[Any, tuple[Any, ...], str]] = [
        (is_present & (value != value), (), UNMARKED_NAN),
        (
            cells.observed & (value == 0) & (low == 0) & (high == np.inf),
            (),
            "There is an event at time 0 in {cell}, where a continuous time has no density. Mark "
            "the cell left_censored at a small positive time, or missing, or drop the row.",
        ),
    ]
    if censoring.upper is not None:
        upper = keep_concrete(censoring.upper)
        message = (
            "The interval in {cell} is ({}, {}], which is empty. upper must be above value; "
            "for an exact time, clear interval_censored."
        )
        errors.append((is_interval & ~(upper > value), (value, upper), message))
    if censoring.entry is not None:
        entry = censoring.floor()
        is_late = (value > entry) | (value == entry) & (
            censoring.mask("right_censored") | is_interval
        )
        message = (
            "value is {} in {cell}, but its entry is {}. A row is only seen if every time comes "
            "after its entry, so correct the entry or drop the row."
        )
        errors.append(((is_present & ~is_late) | (entry != entry), (value, entry), message))
    is_outside = (is_present & ((value < start) | (value > stop))) | (
        (cells.lower >= high) | (cells.upper <= low)
    )

    is_bad = is_outside | censoring.has_bad_masks()
    for is_faulty, arrays, message in errors:
        is_bad = is_bad | is_faulty
        if complain and is_concrete(is_faulty) and (cell := find_cell(tree, is_faulty, *arrays)):
            raise ValueError(message.format(*cell.values, cell=cell))
    should_warn = complain and is_concrete(is_outside)
    if should_warn and (cell := find_cell(tree, is_outside, value, low, high)):
        mend = "For ranks, divide by n + 1." if margins.are_uniform else "Check it and the margin."
        warnings.warn(
            "Out-of-support values provided to log prob method: value is {} in {cell}, which "
            "is not strictly between {} and {}, so its row gets -inf. {mend}".format(
                *cell.values, cell=cell, mend=mend
            ),
            stacklevel=find_stack_level() + 2,
        )
    return is_bad
