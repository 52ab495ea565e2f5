"""Where each cell of the result lies in a long or a wide table."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numpyro_nac.workflow.frames._columns import Labels, composed, identifiers, labels
from numpyro_nac.workflow.frames._table import Table, fold, is_unnamed, listed

# A column's name; or, in a wide table, a pattern such as "{}_time" or a mapping by outcome.
Source = str | Mapping[Any, str]


@dataclass(frozen=True)
class Layout:
    """``rows[i, j]`` is the table's row for ``id[i]`` and ``outcomes[j]``, or -1 if it has none."""

    table: Table
    id: np.ndarray
    outcomes: tuple[Any, ...]
    rows: np.ndarray
    keys: tuple[str, ...]  # the columns that say whose row it is

    def names(self, source: Source) -> list[str]:
        return column_names(source, self.outcomes)

    def gather(self, source: Source, read: Callable[[str], np.ndarray], absent: Any) -> np.ndarray:
        """A source's cells as an ``(n, d)`` array."""
        padded = functools.cache(lambda name: np.append(read(name), absent))
        pairs = zip(self.names(source), self.rows.T, strict=True)
        return np.column_stack([padded(name)[rows] for name, rows in pairs])

    def describe(self, cells: np.ndarray, *sources: Source) -> str:
        """The first rows of the marked cells; in a wide table, of the first outcome with any."""
        by_outcome = list(zip(*map(self.names, sources), strict=True))
        names = by_outcome[cells.any(axis=0).argmax()]
        is_shown = np.array([other == names for other in by_outcome])
        text = self.table.describe(np.unique(self.rows[cells & is_shown]), [*self.keys, *names])
        others = np.sum(cells & ~is_shown)
        return f"{text}, and {others:,} in other columns" if others else text

    def refuse(self, cells: np.ndarray, sources: Sequence[Source], cause: str, mend: str) -> None:
        if cells.any():
            raise ValueError(f"{cause}: {self.describe(cells, *sources)}. {mend}")


def column_names(source: Source, outcomes: Sequence[Any]) -> list[str]:
    """The table's column for each outcome."""
    if not isinstance(source, Mapping):
        return [str(source).replace("{}", str(outcome)) for outcome in outcomes]
    if lacking := [outcome for outcome in outcomes if outcome not in source]:
        raise ValueError(f"The mapping {source!r:.80} gives no column for {listed(lacking)}.")
    return [str(source[outcome]) for outcome in outcomes]


def long_layout(
    table: Table, id: str, outcome: str, columns: tuple[Any, ...] | None, sources: Sequence[Source]
) -> Layout:
    """One row an id and outcome. Ids are sorted, so the table's order does not matter."""
    for source in sources:
        if _is_by_outcome(source):
            raise ValueError(
                f"{source!r:.80} names a column for each outcome, as in a wide table, but outcome "
                "was given, as for a long one. Pass one column's name, or leave outcome out."
            )
    ids, kinds = identifiers(table, id), identifiers(table, outcome)
    is_used = (ids.codes >= 0) & (kinds.codes >= 0)
    _refuse_unlabelled(table, ~is_used, [id, outcome], [id, outcome, *map(str, sources)])
    outcomes = tuple(kinds.levels) if columns is None else columns
    places = _places(table, outcome, kinds, outcomes)
    cells = np.where(is_used, ids.codes * len(outcomes) + places, -1)
    _refuse_repeats(
        table,
        cells,
        [id, outcome],
        "An id has more than one row for an outcome",
        "Keep one row for each, such as the first event.",
    )
    rows = np.full((len(ids.levels), len(outcomes)), -1)
    rows.flat[cells[is_used]] = np.flatnonzero(is_used)
    return Layout(table, ids.level_array(), outcomes, rows, (id, outcome))


def wide_layout(
    table: Table, id: str | None, outcomes: tuple[Any, ...], sources: Sequence[Source]
) -> Layout:
    """One row an id, in the table's order."""
    if not any(map(_is_by_outcome, sources)):
        raise ValueError(
            f"Every outcome would be read from the same column, {sources[0]!r}. For a long table, "
            "pass id and outcome. For a wide one, pass a pattern, as in time='{}_time'."
        )
    rows = found = np.arange(table.num_rows)
    if id is not None:
        ids = identifiers(table, id)
        used = [name for source in sources for name in column_names(source, outcomes)]
        _refuse_unlabelled(table, ids.codes < 0, [id], used)
        mend = "A wide table has one row for each. If this is a long table, pass outcome."
        _refuse_repeats(table, ids.codes, [id], "An id has more than one row", mend)
        rows = np.flatnonzero(ids.codes >= 0)
        found = ids.level_array()[ids.codes[rows]]
    cells = np.broadcast_to(rows[:, None], (len(rows), len(outcomes)))
    return Layout(table, found, outcomes, cells, () if id is None else (id,))


def wide_outcomes(
    table: Table, id: str | None, sources: Sequence[Source], covariates: Sequence[str]
) -> tuple[Any, ...]:
    """The outcomes whose columns fit the first pattern, and are not there for something else."""
    main = next(filter(_is_by_outcome, sources), sources[0])
    others = [source for source in sources if source is not main] + list(covariates)
    if isinstance(main, Mapping):
        if not main:
            raise ValueError("A mapping from outcome to column is empty. Name each one's column.")
        return tuple(main)
    if not _is_by_outcome(main := str(main)):
        return (main,)
    pattern = re.compile("(.*)".join(map(re.escape, main.split("{}"))))
    found = {name: match[1] for name in table.names if (match := pattern.fullmatch(name))}
    taken = {id}
    for source in others:
        outcomes = list(source if isinstance(source, Mapping) else found.values())
        taken.update(column_names(source, outcomes))
    loose = re.compile("(.+)".join(re.escape(fold(part)) for part in main.split("{}")))
    for name in table.names:
        if name not in found and name not in taken and loose.fullmatch(fold(name)):
            raise ValueError(
                f"Column {name!r} would fit the pattern {main!r} but for its case or spaces. "
                "Rename it, or name the outcomes in columns."
            )
    taken.update(name for name in found if is_unnamed(name) and not labels(table, name).levels)
    found = {name: outcome for name, outcome in found.items() if name not in taken}
    if not found:
        raise ValueError(f"No column of the table fits {main!r}. {table.contents()}")
    for name in found:
        _refuse_unlikely_outcome(table, name)
    return tuple(table.names[name] if main == "{}" else found[name] for name in found)


def _refuse_unlikely_outcome(table: Table, name: str) -> None:
    if is_unnamed(name):
        raise ValueError(
            f"Column {name!r} had no header, so it may not be an outcome. Drop it, or name the "
            f"outcomes in columns. {table.contents()}"
        )
    if name != name.strip():
        raise ValueError(
            f"The name of column {name!r} has spaces around it. Rename it, or read the file with "
            "skipinitialspace=True in pandas."
        )
    if re.fullmatch(r"(.*[_. ])?id", name.lower()):
        raise ValueError(
            f"Column {name!r} would be read as an outcome. Pass id={name!r}, or name the outcomes "
            "in columns."
        )


def _is_by_outcome(source: Source) -> bool:
    return isinstance(source, Mapping) or "{}" in str(source)


def _places(table: Table, name: str, kinds: Labels, outcomes: tuple[Any, ...]) -> np.ndarray:
    """Each row's position among the outcomes."""
    place = {composed(outcome): index for index, outcome in enumerate(outcomes)}
    unknown = [level for level in kinds.levels if str(level) not in place]
    is_near = set(map(fold, unknown)) & set(map(fold, outcomes))
    table.refuse(
        kinds.rows_where(str(level) not in place for level in kinds.levels),
        [name],
        f"Column {name!r} holds {listed(unknown)}, but the columns are {listed(outcomes)}",
        "Some differ only in case or spaces. Use one spelling."
        if is_near
        else "Correct those rows or filter them out, or add them to columns.",
    )
    return kinds.spread([place[str(level)] for level in kinds.levels], -1)


def _refuse_unlabelled(
    table: Table, is_unlabelled: np.ndarray, keys: list[str], used: list[str]
) -> None:
    """Only a row that is empty, as a spreadsheet's often are, may lack its keys."""
    if is_unlabelled.all():
        raise ValueError(f"No row has an entry in {' and '.join(map(repr, keys))}.")
    for name in dict.fromkeys(used) if is_unlabelled.any() else ():
        table.refuse(
            is_unlabelled & (labels(table, name).codes >= 0),
            [*keys, name],
            f"A row is not empty, but has no {' or no '.join(map(repr, keys))}",
            "Fill that in, or drop the row. pandas reads a label such as 'NA' as blank, unless "
            "keep_default_na=False.",
        )


def _refuse_repeats(
    table: Table, codes: np.ndarray, keys: list[str], cause: str, mend: str
) -> None:
    rows = np.flatnonzero((codes >= 0) & (np.bincount(codes + 1)[codes + 1] > 1))
    if rows.size:
        together = rows[np.argsort(codes[rows], kind="stable")]
        raise ValueError(f"{cause}: {table.describe(together, keys)}. {mend}")
