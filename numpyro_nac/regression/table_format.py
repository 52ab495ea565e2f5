"""How the fitted table was laid out and coded, so that new tables are read in the same way."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numpyro_nac.data.frames import FrameData, from_frame
from numpyro_nac.data.frames import censoring_columns as censoring
from numpyro_nac.data.frames.clusters import cluster_layout
from numpyro_nac.data.frames.table import Table, fold, listed
from numpyro_nac.data.frames.table_layout import Layout, Source, long_layout, wide_layout
from numpyro_nac.data.frames.typed_columns import Factor, label_order
from numpyro_nac.tree import Column, Tree, suggest_name

Masks = dict[str, Any]  # arrays, under the names of NestedArchimedean's keywords


@dataclass(frozen=True)
class TableFormat:
    """The keywords of ``from_frame``, with what the fitted table showed about its codes.

    Attributes:
        cluster: The columns of cluster ids, outermost first. It is empty without clusters.
        main: The source of the times or the values.
        is_time: Whether ``main`` was given as ``time``.
        event_label: What every event code of the fitted table means. A few new rows may not show
            enough codes to tell.
        orders: For each outcome column that holds ordered labels, those labels.
    """

    id: str | None
    outcome: str | None
    cluster: tuple[str, ...]
    main: Source
    is_time: bool
    event: Source | None
    event_label: Any
    upper: Source | None
    entry: Source | None
    unit: str | None
    orders: dict[str, list[str]]

    @property
    def sources(self) -> list[Source]:
        """The sources of all that is known of the cells: times, events, bounds and entries."""
        return [x for x in (self.main, self.event, self.upper, self.entry) if x is not None]

    def lay_out(self, table: Table, tree: Tree | None) -> Layout:
        """Find each cell's row in a new table, which may lack the times.

        Args:
            table: The new table.
            tree: The fitted tree, or None if new clusters may have any size.
        """
        columns = tree.columns if tree else None
        if self.cluster:
            with warnings.catch_warnings(action="ignore"):  # of clusters too small for a fit
                return cluster_layout(table, list(self.cluster), columns, tree, [])
        if self.id is not None and self.outcome is not None and _has(table, [self.outcome]):
            return long_layout(table, self.id, self.outcome, columns, [])
        times = [str(x) for x in (self.main, self.event, self.upper) if x is not None]
        if self.outcome is not None and _has(table, times):
            table[self.outcome]  # which raises, since a time must say whose it is
        if self.id is not None:
            is_blank = Factor(table, self.id).codes < 0
            table.refuse(is_blank, [self.id], "A row has no id", "Fill it in, or drop the row.")
        return wide_layout(table, self.id, columns, ["{}"], [])

    def read_history(self, layout: Layout) -> tuple[np.ndarray, Masks]:
        """Return the values and masks of a new table. Without times, every cell is missing.

        The masks have no ``entry``: given a row, an entry is only a lower bound on its cell, so it
        is folded into the others.
        """
        table, shape = layout.table, layout.rows.shape

        def is_given(*sources: Source | None) -> bool:
            return _has(table, [x for each in sources if each for x in layout.names(each)])

        def read(source: Source) -> np.ndarray:
            return censoring.read_numbers(layout, source, self.unit, self.is_time)

        value, masks = np.full(shape, np.nan), {"missing": np.ones(shape, bool)}
        if is_given(self.main, self.event, self.upper):
            self._refuse_other_orders(table)
            value = read(self.main)
            if self.upper is None:
                arguments = self.main, self.event, self.event_label
                masks = censoring.masks_from_events(layout, value, *arguments)
            else:
                bounds = value, read(self.upper), [self.main, self.upper], self.is_time
                with warnings.catch_warnings(action="ignore"):  # that no cell has had its event
                    value, masks = censoring.masks_from_bounds(layout, *bounds)
            value = np.where(masks["missing"], np.nan, value)
        if self.entry is None or not is_given(self.entry):
            return value, masks
        entry = censoring.checked_entry(layout, read(self.entry), value, masks, self.sources)
        has_entry, none = entry > (0 if self.is_time else -np.inf), np.zeros(shape, bool)
        is_waiting = has_entry & masks["missing"]
        is_bounded = has_entry & masks.get("left_censored", none)
        return np.where(is_waiting | is_bounded, entry, value), {
            "missing": masks["missing"] & ~is_waiting,
            "right_censored": masks.get("right_censored", none) | is_waiting,
            "left_censored": masks.get("left_censored", none) & ~is_bounded,
            "interval_censored": masks.get("interval_censored", none) | is_bounded,
            "upper": np.where(is_bounded, value, masks.get("upper", np.inf)),
        }

    def _refuse_other_orders(self, table: Table) -> None:
        """Raise if ordered labels, which are read as positions, differ from the fitted ones."""
        for name, fitted in self.orders.items():
            if list(map(str, label_order(table, name) or ())) != fitted:
                raise ValueError(
                    f"Column {name!r} must have the ordered categories that it had in the fit, "
                    f"which are {listed(fitted)}. Give it the fitted column's type."
                )


def read_fitted_table(
    frame: Any, tree: Tree | None, covariates: Sequence[str], keywords: Mapping[str, Any]
) -> tuple[FrameData, Layout, TableFormat]:
    """Read the table to be fitted with ``from_frame``, and note how that was done.

    Args:
        frame: The table.
        tree: The tree that fixes the outcomes' order, if the user gave one.
        covariates: The columns that the model uses otherwise, which a pattern must not take for
            outcomes.
        keywords: The user's keywords for ``from_frame``.
    """
    known = list(inspect.signature(from_frame).parameters)[1:]
    for name in [name for name in keywords if name not in known]:
        raise TypeError(
            f"Neither Regression nor from_frame has an argument {name!r}. "
            f"{suggest_name(name, known)}"
        )
    given = dict.fromkeys(known) | dict(keywords)
    if tree is not None and given["columns"] is not None:
        raise ValueError("Pass a Tree as tree, or columns, but not both.")
    table, columns = Table(frame), tree or given["columns"]
    has_times = any(given[x] is not None for x in ("time", "event", "upper", "entry", "unit"))
    cluster = () if given["cluster"] is None else np.atleast_1d(given["cluster"])
    form = TableFormat(
        id=_text(given["id"]),
        outcome=_text(given["outcome"]),
        cluster=tuple(map(str, cluster)),
        main=_text(next(x for x in (given["time"], given["value"], "{}") if x is not None)),
        is_time=has_times and given["value"] is None,
        event=_text(given["event"]),
        event_label=given["event_label"],
        upper=_text(given["upper"]),
        entry=_text(given["entry"]),
        unit=given["unit"],
        orders={},
    )
    if columns is None and not form.cluster and form.outcome is None:
        others = [*covariates, *(given["covariates"] or ()), *(given["outcome_covariates"] or ())]
        columns = wide_layout(table, form.id, None, form.sources, others).outcomes
    with warnings.catch_warnings():
        # Ties matter only under a continuous margin, so the caller looks for them itself.
        warnings.filterwarnings("ignore", "Ties are heavy|.* with many ties")
        data = from_frame(frame, columns, **{k: x for k, x in keywords.items() if k != "columns"})
    keys = form.cluster or tuple(x for x in (form.id, form.outcome) if x is not None)
    layout = Layout(
        table, data.id, data.columns, np.asarray(data.table_rows), keys, bool(form.cluster)
    )
    orders = {name: label_order(table, name) for name in layout.names(form.main)}
    labelled = {
        name: list(map(str, order))
        for name, order in orders.items()
        if order and any(isinstance(label, str) for label in order)
    }
    return data, layout, replace(form, event_label=_codes(form, layout, data), orders=labelled)


def _codes(form: TableFormat, layout: Layout, data: FrameData) -> dict[Hashable, Any] | None:
    """Return a mapping from every event code to its meaning, if ``event_label`` names a code."""
    if form.event is None or form.event_label is None:
        return None
    if isinstance(form.event_label, Mapping):
        return dict(form.event_label)
    names, is_censored = layout.names(form.event), np.asarray(data.masks["right_censored"])
    factors = {name: Factor(layout.table, name) for name in names}
    meanings: dict[Hashable, Any] = {form.event_label: True}
    for column, name in enumerate(names):
        codes = factors[name].codes[layout.rows[is_censored[:, column], column]]
        meanings |= {factors[name].levels[code]: False for code in np.unique(codes)}
    return meanings


def _text(source: Any) -> Any:
    """Return a column's name as text, or a mapping of them as a dict. None stays None."""
    if isinstance(source, Mapping):
        columns: dict[Column, str] = {key: str(name) for key, name in source.items()}
        return columns
    return None if source is None else str(source)


def _has(table: Table, names: Iterable[str]) -> bool:
    """Return whether the table has any of these columns, whatever their case and spaces."""
    return not set(map(fold, names)).isdisjoint(map(fold, table.names))
