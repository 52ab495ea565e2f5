"""Check the data that are passed to a distribution against its tree, masks and margins.

A fault in concrete data gets an error or a warning that names the cell. Data that JAX is tracing
cannot be read, so there a fault only marks its row as impossible.
"""

import warnings
from typing import Any

import numpy as np
from numpyro.util import find_stack_level

from numpyro_nac.arrays.labels import refuse_reordered_table
from numpyro_nac.censoring.masks import Censoring, find_cell
from numpyro_nac.censoring.point_masses import row_cells
from numpyro_nac.jax_utils.concrete import (
    AnyArray,
    Mask,
    as_float_array,
    is_concrete,
    keep_concrete,
)
from numpyro_nac.margins.columns import Margins
from numpyro_nac.tree import Tree

UNMARKED_NAN = (
    "value is NaN in {cell}, which is not marked missing. Pass missing=np.isnan(value), "
    "or, if from_frame read the table, all its masks: **data.masks."
)


def as_rows_of(value: Any, tree: Tree, batch_shape: tuple[int, ...], name: str = "value") -> Any:
    """Convert the user's data to a float array whose last axis runs over the tree's columns.

    This raises a ValueError if a table has its columns in another order than the tree, if the last
    axis has the wrong length, or if the rows do not broadcast against the distribution's
    ``batch_shape``. The messages call the argument ``name``.
    """
    refuse_reordered_table(value, tree.columns, name)
    value = keep_concrete(as_float_array(value, name))
    if value.shape[-1:] != (tree.dim,):
        raise ValueError(
            f"{name} has the shape {value.shape}, but its last axis must run over the tree's "
            f"{tree.dim} columns. Pass an array of shape (rows, {tree.dim})."
        )
    try:
        np.broadcast_shapes(value.shape[:-1], batch_shape)
    except ValueError:
        raise ValueError(
            f"{name} has the shape {value.shape}, but the masks and parameters are for rows of "
            f"shape {batch_shape}. Give them the same rows; under a subsampling plate, pass each "
            "through numpyro.subsample(..., event_dim=1)."
        ) from None
    return value


def read_uniforms(u: Any, tree: Tree, batch_shape: tuple[int, ...]) -> Any:
    """Convert the input of the inverse Rosenblatt transform to an array of probabilities.

    This raises a ValueError if the shape does not fit, or a concrete value is outside [0, 1].
    """
    u = as_rows_of(u, tree, batch_shape, "u")
    if cell := find_cell(tree, ~((u >= 0) & (u <= 1)), u):
        raise ValueError(f"u is {cell.values[0]} in {cell}. Pass probabilities, from 0 to 1.")
    return u


def find_bad_cells(
    value: AnyArray, tree: Tree, margins: Margins, censoring: Censoring, report: bool
) -> Any:
    """Return a boolean array that marks each cell whose data make its row impossible.

    The faults are an unmarked NaN, an event at time 0, a fraction in a discrete column, an empty
    interval, a value before its entry, a range outside the margin's support, and a faulty mask.

    If ``report`` is true and the data are concrete, the first five raise a ValueError that names
    the cell. A range outside the support gives a warning, as it does in NumPyro.
    """
    is_present, is_interval = ~censoring.mask("missing"), censoring.mask("interval_censored")
    cells = row_cells(censoring, value, margins)
    low, high = map(keep_concrete, margins.bounds())
    errors: list[tuple[Mask, tuple[AnyArray, ...], str]] = [
        (is_present & (value != value), (), UNMARKED_NAN),
        (
            cells.observed & (value == 0) & (low == 0) & (high == np.inf),
            (low,),
            "There is an event at time 0 in {cell}, where a continuous time has no density. Mark "
            "the cell left_censored at a small positive time, or missing, or drop the row. If the "
            "column holds counts or categories, give it a discrete margin.",
        ),
    ]
    if (is_discrete := margins.are_discrete).any():
        message = (
            "value is {} in {cell}, but that column's margin is discrete, so it must be a whole "
            "number. Correct the value, or give the column a continuous margin."
        )
        is_point = is_discrete & censoring.cells(value).observed
        errors.append((is_point & (value > cells.upper), (value,), message))
    if censoring.upper is not None:
        upper = keep_concrete(censoring.upper)
        message = (
            "The interval in {cell} is ({}, {}], which is empty. upper must be above value; "
            "for an exact time, clear interval_censored."
        )
        errors.append((is_interval & ~(upper > value), (value, upper), message))
    if censoring.entry is not None:
        entry, is_above = censoring.floor(), censoring.mask("right_censored") | is_interval
        is_late = (value > entry) | (value == entry) & is_above
        message = (
            "value is {} in {cell}, but its entry is {}. A row is only seen if every time comes "
            "after its entry, so correct the entry or drop the row."
        )
        is_early = is_present & ~is_late
        if not is_concrete(is_early) or np.any(is_early):
            # If an entry and a lower bound both lie below the support, neither restricts the value.
            # So it is no fault if they are in the wrong order.
            errors.append((is_early & is_above & (entry > low), (value, entry), message))
        errors.append(((is_early & ~is_above) | (entry != entry), (value, entry), message))
    # One bound may lie beyond the support, where it merely restricts nothing. A cell is impossible
    # only if no part of its range is inside the support.
    is_outside = (cells.lower >= high) | (cells.upper <= low)
    if is_discrete.any():
        is_outside = is_outside | is_discrete & (cells.lower >= cells.upper)

    is_bad = is_outside | censoring.has_bad_masks()
    for is_faulty, arrays, message in errors:
        is_bad = is_bad | is_faulty
        if report and (cell := find_cell(tree, is_faulty, *arrays)):
            raise ValueError(message.format(*cell.values, cell=cell))
    ends = cells.lower, cells.upper, low, high
    if report and (cell := find_cell(tree, is_outside, *ends, is_discrete)):
        lower, upper, start, stop, is_integer = cell.values
        found = upper if upper == lower + is_integer else f"censored to ({lower}, {upper}]"
        fault = f"is not strictly between {start} and {stop}"
        fix = "For ranks, divide by n + 1." if margins.are_uniform else "Check it and the margin."
        if is_integer:
            if start == -1 and upper == stop + 1:
                fix = "Categories are numbered from 0, so subtract 1 from items that start at 1."
            found = "censored to no whole number" if lower == upper < np.inf else found
            fault = f"takes the whole numbers from {start + 1:g} to {stop:g}"
        warnings.warn(
            f"Out-of-support values provided to log prob method: value is {found} in {cell}, "
            f"which {fault}, so its row gets -inf. {fix}",
            stacklevel=find_stack_level() + 2,
        )
    return is_bad
