"""Read a table's covariates as arrays, with one entry for each id or one for each cell.

A covariate holds floats with NaN for a blank, or labels with None. *Padding* is a cell of the
result for which the table has no row.
"""

from collections.abc import Sequence

import numpy as np

from numpyro_nac.data.frames.ordered import in_order
from numpyro_nac.data.frames.table import listed, warn
from numpyro_nac.data.frames.table_layout import Layout
from numpyro_nac.data.frames.typed_columns import covariate, label_order


def read_covariates(
    layout: Layout, by_id: Sequence[str], by_outcome: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return the covariates by name, and warn of blanks and padding that the user must fill.

    A cluster's padding needs no warning, since it is filled with the value of one of its members.

    Args:
        layout: The table's layout.
        by_id: The columns to return as (n,) arrays.
        by_outcome: The columns, or patterns such as "{}_dose", to return as (n, d) arrays.
    """
    found = {name: _by_id(layout, name) for name in by_id}
    sources = {name: name for name in by_id}
    for source in by_outcome:
        name = source.replace("{}", "").strip("_.- ") if "{}" in source else source
        if name in found:
            raise ValueError(f"Two covariates would be named {name!r}. Drop or rename one.")
        found[name], sources[name] = _cells(layout, source), source
    is_padding = layout.rows < 0
    for name, values in found.items():
        is_blank = _is_blank(values) if values.ndim == 1 else _is_blank(values) & ~is_padding
        if is_blank.any():
            warn(
                f"The covariate {name!r} is blank for {_some_ids(layout, is_blank)}. Fill it in "
                "before it enters a parameter, even for cells that are missing."
            )
    padded = [name for name, values in found.items() if values.ndim == 2]
    if layout.is_clustered:  # a member's value is valid wherever the covariate may enter
        for name in padded:
            found[name] = np.where(is_padding, _first_filled(found[name])[:, None], found[name])
    elif padded and is_padding.any():
        warn(
            f"The table lacks a row for some outcome of {_some_ids(layout, is_padding)}. Those "
            f"cells are missing, and padded with NaN or None in {listed(padded)}. Replace the "
            "padding before it enters a parameter, as with np.nan_to_num; any valid value will do."
        )
    return {name: _with_order(layout, sources[name], values) for name, values in found.items()}


def _with_order(layout: Layout, source: str, values: np.ndarray) -> np.ndarray:
    """Return ``values`` as ``OrderedLabels`` if the source's columns are ordered categoricals."""
    names = list(dict.fromkeys(layout.names(source)))
    order, *others = {label_order(layout.table, name) for name in names}
    if others:
        raise ValueError(
            f"The columns {listed(names)} make one covariate, but they do not have the same "
            "ordered categories. Give them all one type."
        )
    return values if order is None else in_order(values, order)


def _some_ids(layout: Layout, is_marked: np.ndarray) -> str:
    """Return a phrase for a message: how many ids have a marked cell, and the first few."""
    ids = layout.id[is_marked.reshape(len(layout.id), -1).any(axis=1)]
    return f"{len(ids):,} of the {layout.noun}s, such as {listed(ids[:3].tolist())}"


def _is_blank(cells: np.ndarray) -> np.ndarray:
    """Mark the blank cells, which are None among labels and NaN among numbers."""
    return cells == None if cells.dtype == object else np.isnan(cells)  # noqa: E711


def _first_filled(cells: np.ndarray) -> np.ndarray:
    """Return each row's first cell that is not blank, or a blank if it has none."""
    return cells[np.arange(len(cells)), _is_blank(cells).argmin(axis=1)]


def _cells(layout: Layout, source: str) -> np.ndarray:
    """Return a covariate as (n, d) cells, in which padding is blank."""
    cells = layout.gather(source, lambda name: covariate(layout.table, name))
    if cells.dtype == object:
        cells[cells != cells] = None
    return cells


def _by_id(layout: Layout, name: str) -> np.ndarray:
    """Return a covariate with one entry for each id, and raise if it varies within an id.

    It is enough that the entry is written on one of the id's rows, with the others blank.
    """
    if "{}" in name:
        raise ValueError(
            f"{name!r} names a column for each outcome: pass it in outcome_covariates."
        )
    cells = _cells(layout, name)
    is_filled, first = ~_is_blank(cells), _first_filled(cells)
    varies = (is_filled & (cells != first[:, None])).any(axis=1)
    if varies.any():
        one = varies.argmax()
        other = np.argmax(is_filled[one] & (cells[one] != first[one]))
        layout.table.refuse(
            layout.rows[one, [is_filled[one].argmax(), other]],
            [*layout.keys, name],
            f"The covariate {name!r} varies within {varies.sum():,} of the {layout.noun}s",
            "Correct it, or pass it in outcome_covariates if each "
            f"{'member' if layout.is_clustered else 'outcome'} has its own.",
        )
    return first
