"""Covariates, with one entry an id or one a cell."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numpyro_nac.workflow.frames._columns import covariate
from numpyro_nac.workflow.frames._layout import Layout
from numpyro_nac.workflow.frames._table import listed, warn


def read_covariates(
    layout: Layout, by_id: Sequence[str], by_outcome: Sequence[str]
) -> dict[str, np.ndarray]:
    found = {name: _by_id(layout, name) for name in by_id}
    for source in by_outcome:
        name = source.replace("{}", "").strip("_.- ") if "{}" in source else source
        if name in found:
            raise ValueError(f"Two covariates would be named {name!r}. Drop or rename one.")
        found[name] = _cells(layout, source)
    for name, values in found.items():
        is_blank = _is_blank(values).reshape(len(values), -1).any(axis=1)
        if is_blank.any():
            warn(
                f"The covariate {name!r} is blank for {is_blank.sum():,} of the ids, such as "
                f"{listed(layout.id[is_blank][:3].tolist())}. Fill it in before it enters a "
                "parameter, even for cells that are missing."
            )
    return found


def _is_blank(cells: np.ndarray) -> np.ndarray:
    return cells == None if cells.dtype == object else np.isnan(cells)  # noqa: E711


def _cells(layout: Layout, source: str) -> np.ndarray:
    cells = layout.gather(source, lambda name: covariate(layout.table, name), np.nan)
    if cells.dtype == object:
        cells[cells != cells] = None
    return cells


def _by_id(layout: Layout, name: str) -> np.ndarray:
    """The one entry that an id's rows have, which may be written on only some of them."""
    if "{}" in name:
        raise ValueError(
            f"{name!r} names a column for each outcome: pass it in outcome_covariates."
        )
    cells = _cells(layout, name)
    is_filled = ~_is_blank(cells)
    first = cells[np.arange(len(cells)), is_filled.argmax(axis=1)]
    varies = (is_filled & (cells != first[:, None])).any(axis=1)
    if varies.any():
        one = varies.argmax()
        other = np.argmax(is_filled[one] & (cells[one] != first[one]))
        rows = layout.rows[one, [is_filled[one].argmax(), other]]
        raise ValueError(
            f"The covariate {name!r} varies within {varies.sum():,} of the ids, as in "
            f"{layout.table.describe(rows, [*layout.keys, name])}. Correct it, or pass it in "
            "outcome_covariates if each outcome has its own."
        )
    return first
