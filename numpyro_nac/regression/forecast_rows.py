"""Read the table that ``predict`` is given: which cells to predict, and what is known of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numpyro_nac.data.frames.table import Table, fold, listed
from numpyro_nac.data.frames.table_layout import Layout
from numpyro_nac.regression.building import dependence_design, refuse_unsuitable
from numpyro_nac.regression.design_matrix import Design, Predictors, add_to_design
from numpyro_nac.regression.margin_kinds import Bounds
from numpyro_nac.regression.specification import Rows, Specification, centres
from numpyro_nac.regression.variables import Records
from numpyro_nac.tree import is_ordered, suggest_name


class Request(NamedTuple):
    """The cells to predict, and the rows that they are conditioned on.

    Attributes:
        layout: Where each cell lies in the new table.
        rows: The table's history and covariates, coded as the fitted ones were.
        ids: For each cell to predict, in the table's order, its row of ``rows``.
        columns: The same for its column.
        places: The same for the position of its label among the layout's outcomes. That is its
            column, except in clusters within clusters, whose members count in the table's order.
        terminal: The columns whose events end the risk of the others.
        needs_copula: Whether other outcomes matter. If not, each margin gives its own prediction.
    """

    layout: Layout
    rows: Rows
    ids: np.ndarray
    columns: np.ndarray
    places: np.ndarray
    terminal: list[int]
    needs_copula: bool


def read_request(spec: Specification, frame: Any, outcome: Any, terminal: Any) -> Request:
    """Read a new table as the fitted one was read, for ``predict`` with these arguments."""
    is_free = spec.has_exchangeable_members
    layout = spec.table.lay_out(Table(frame), None if is_free else spec.tree)
    shape, has_row = layout.rows.shape, layout.rows >= 0
    value, masks = spec.table.read_history(layout)
    _refuse_impossible(spec, layout, Bounds.of(value, masks))

    ends = _positions(terminal, layout, "terminal")
    if ends and is_free:
        raise ValueError(
            "terminal names outcomes, but the members of a cluster all have the same outcome. For "
            "competing risks, fit a table with id and outcome."
        )
    in_order = np.where(has_row, layout.rows, layout.table.num_rows)
    places = np.broadcast_to(np.arange(shape[1]), shape)
    if len(spec.table.cluster) > 1:  # whose columns are sorted by size, and tell the user nothing
        places = in_order.argsort(axis=1).argsort(axis=1)
    is_wanted = has_row
    if outcome is not None:
        is_wanted = np.isin(places, _positions(outcome, layout, "outcome"))
        is_wanted = is_wanted & (has_row | (not layout.is_clustered))
    if not is_wanted.any():
        raise ValueError(f"outcome is {outcome!r:.80}, which leaves nothing to predict.")
    is_needed = is_wanted | ~masks["missing"] | np.isin(np.arange(shape[1]), ends)

    # An outcome for which an id has no row takes its covariates from the id's first row.
    first = in_order.min(axis=1, keepdims=True)
    filled = replace(layout, rows=np.where(has_row, layout.rows, first))
    design: Design = {}
    for coding, outcomes in spec.codings:
        is_used = is_needed & (is_free | np.isin(np.arange(shape[1]), outcomes))
        for name in [variable.name for variable in coding.variables if not variable.is_per_id]:
            filled.refuse(
                is_used & ~has_row,
                [name],
                f"An id lacks the row of a needed outcome, and {name!r} differs by outcome",
                "Add that row, with a blank time if nothing is known of it.",
            )
        records = Records(filled, is_used, coding.names)
        add_to_design(design, coding.columns, coding.apply(records), records)

    needs_copula = bool(ends) or not masks["missing"].all()
    strength: Design = {}
    if needs_copula:
        records = Records(layout, has_row, spec.dependence.names)
        strength = dependence_design(spec.dependence, spec.dependence.apply(records), records)
    rows = Rows(
        *spec.coded(value, masks),
        Predictors.pack(design, centres(spec.effects), shape),
        Predictors.pack(
            strength, centres(spec.dependence_effects if strength else ()), (shape[0], 1)
        ),
    )
    ids, columns = np.nonzero(is_wanted)
    order = np.argsort(filled.rows[ids, columns], kind="stable")
    ids, columns = ids[order], columns[order]
    return Request(layout, rows, ids, columns, places[ids, columns], ends, needs_copula)


def _refuse_impossible(spec: Specification, layout: Layout, cells: Bounds) -> None:
    """Raise for a value in the history that the fitted margins cannot have."""
    baselines = [spec.baseline(column) for column in range(len(layout.outcomes))]
    refuse_unsuitable(layout, spec.table, [baseline.margin for baseline in baselines], cells)
    for column, baseline in enumerate(baselines):
        if baseline.margin == "ordinal":
            is_unseen = (cells.lower == cells.upper) & ~np.isin(cells.lower, baseline.points)
            layout.refuse(
                is_unseen & (np.arange(len(baselines)) == column),
                [spec.table.main],
                "An ordinal outcome has a level that the fit never saw",
                f"It saw {listed(baseline.points.astype(int).tolist())}.",
            )


def _positions(given: Any, layout: Layout, argument: str) -> list[int]:
    """Return the columns of one outcome or of a list of them. None gives an empty list."""
    if given is None:
        return []
    names: Sequence[Any] = [given] if isinstance(given, str) or not is_ordered(given) else given
    known: list[Any] = list(layout.outcomes)
    position = {fold(outcome): index for index, outcome in enumerate(known)}
    for name in [name for name in names if fold(name) not in position]:
        raise ValueError(
            f"{argument} has {name!r:.80}, which is not an outcome of the fit. "
            f"{suggest_name(name, known)}"
        )
    return list(dict.fromkeys(position[fold(name)] for name in names))
