"""Read the columns that a formula names, in the same way for the fitted table and for new ones."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from numpyro_nac.arrays.categories import is_categorical
from numpyro_nac.data.frames.table import listed
from numpyro_nac.data.frames.table_layout import Layout
from numpyro_nac.data.frames.typed_columns import (
    Factor,
    as_number,
    categories,
    covariate,
    declared_labels,
    label_order,
    numbers,
)

Label = str | int | float


class Records:
    """The distinct sets of covariates that some cells of a layout have.

    A record is a row of the table. If a variable is a pattern such as ``{}_dose``, which names a
    column for each outcome of a wide table, it is a row and an outcome.

    Args:
        layout: Where each cell lies in the table.
        is_used: Which cells to read. It broadcasts to (ids, outcomes).
        names: The variables that will be read.

    Attributes:
        index: The record of each cell, or -1 for a cell that is not used or has no row.
        rows: Each record's row of the table.
    """

    def __init__(self, layout: Layout, is_used: np.ndarray, names: Iterable[str]) -> None:
        self.layout = layout
        dim, is_used = len(layout.outcomes), is_used & (layout.rows >= 0)
        keys = layout.rows * dim + np.arange(dim) * any("{}" in name for name in names)
        distinct, inverse = np.unique(keys[is_used], return_inverse=True)
        self.rows, self._outcomes = np.divmod(distinct, dim)
        self.index = np.full(keys.shape, -1)
        self.index[is_used] = inverse

    def sources(self, name: str) -> list[tuple[str, np.ndarray]]:
        """Return each column of the table that a variable reads, with a mask of its records."""
        columns = self.layout.names(name)
        return [(columns[k], self._outcomes == k) for k in np.unique(self._outcomes).tolist()]

    def refuse(self, is_bad: np.ndarray, names: Sequence[str], cause: str, fix: str) -> None:
        """Raise an error that shows the first bad records' rows, if there are any."""
        if is_bad.any():
            outcome = self._outcomes[is_bad.argmax()]
            columns = [*self.layout.keys, *(self.layout.names(name)[outcome] for name in names)]
            rows = self.rows[is_bad & (self._outcomes == outcome)]
            self.layout.table.refuse(rows, columns, cause, fix)


@dataclass(frozen=True)
class Variable:
    """How a column of the fitted table was read.

    Attributes:
        name: Its name in the formula.
        kind: Its type, which formulaic's names follow: ``C(x)[T.1]`` or ``C(x)[T.1.0]``.
        levels: For labels, those that the fit saw. The first is the usual reference.
        is_per_id: Whether it never varied within an id, so that any of an id's rows gives it.
    """

    name: str
    kind: Literal["float", "int", "bool", "labels", "ordered"]
    levels: tuple[Label, ...] = ()
    is_per_id: bool = False

    def read(self, records: Records) -> np.ndarray | pd.Categorical:
        """Return the variable for each record. A blank or an unknown label raises an error."""
        table, values = records.layout.table, np.full(len(records.rows), np.nan)
        position = {str(level): code for code, level in enumerate(self.levels)}
        for column, is_own in records.sources(self.name):
            if self.levels:
                factor = categories(table, column)
                by_row = factor.by_row((position.get(str(x), -1) for x in factor.levels), np.nan)
            elif (by_row := covariate(table, column)).dtype == object:
                by_row = numbers(table, column, None)
            values[is_own] = by_row[records.rows[is_own]]
        records.refuse(
            ~np.isfinite(values),
            [self.name],
            f"The covariate {self.name!r} is {'infinite' if np.isinf(values).any() else 'blank'}",
            "Fill it in, or drop those rows yourself.",
        )
        if self.levels:
            cause = f"The covariate {self.name!r} has a level that the fit never saw"
            records.refuse(values < 0, [self.name], cause, f"It saw {listed(self.levels)}.")
            return pd.Categorical.from_codes(
                values.astype(int), self.levels, self.kind == "ordered"
            )
        with np.errstate(invalid="ignore"):  # for a number beyond the integers' range
            typed = values.astype(self.kind)
        return typed if (typed == values).all() else values


def describe_variable(records: Records, name: str, is_marked_as_labels: bool) -> Variable:
    """Decide from the fitted table how a variable is to be read.

    Args:
        records: The cells whose formulas use the variable.
        name: Its name in the formula.
        is_marked_as_labels: Whether the formula leaves no doubt that text in it means labels.
    """
    layout, table = records.layout, records.layout.table
    levels: dict[Any, None] = {}
    kinds = set()
    for column, is_own in records.sources(name):
        series, values = table[column], covariate(table, column)
        if values.dtype != object:
            is_truth = not series.dtype.is_numeric() and np.isin(values, (0, 1)).all()
            kinds.add("bool" if is_truth else "int" if series.dtype.is_integer() else "float")
            continue
        factor = categories(table, column)
        factor.refuse(
            lambda x: isinstance(x, datetime.date | datetime.timedelta | np.generic),
            "dates or durations, which have no unit for a coefficient",
            "Convert them to numbers, such as years since a fixed date.",
        )
        if not (is_marked_as_labels or is_categorical(series)):
            _refuse_numbers_as_text(factor, name)
        seen = np.unique(factor.codes[records.rows[is_own]])
        own = dict.fromkeys(factor.levels[code] for code in seen[seen >= 0])
        # Listing a Categorical's categories is how pandas users choose the reference level.
        levels |= dict.fromkeys(x for x in declared_labels(table, column) if x in own) | own
        kinds.add("labels" if label_order(table, column) is None else "ordered")
    if len(kinds) > 1 and levels:
        raise ValueError(f"The columns of {name!r} do not have the same type. Give them one.")
    kind: Any = kinds.pop() if len(kinds) == 1 else "float"
    labels = tuple(x if isinstance(x, Label) else str(x) for x in levels)
    return Variable(name, kind, labels, "{}" not in name and _is_per_id(layout, name))


def _refuse_numbers_as_text(column: Factor, name: str) -> None:
    """Raise for text that is mostly numbers, of which formulaic would make one term each."""
    words = {level for level in column.levels if as_number(level) is None}
    if len(words) < len(column.levels) / 2:
        column.refuse(
            lambda level: level in words or not words,
            "text that is mostly numbers, so it may be a measurement or labels",
            f"Convert it, as with pandas.to_numeric, or write C({name}) for labels.",
        )


def _is_per_id(layout: Layout, name: str) -> bool:
    """Return whether all the rows of each id agree on a column."""
    values, rows = covariate(layout.table, name), layout.rows
    return bool(((values[rows] == values[rows.max(axis=1, keepdims=True)]) | (rows < 0)).all())
