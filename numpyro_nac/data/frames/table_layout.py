"""Decide which row of a table each cell of ``from_frame``'s result comes from.

The result has a row for each id and a column for each outcome. A *long* table has a row for each
such cell, and a *wide* table has a row for each id. ``clusters`` lays out the third kind of table.

A *source* says where one quantity, such as the time, is found. It is a column's name, or in a wide
table a pattern such as "{}_time" or a mapping from outcome to column.
"""

import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numpyro_nac.data.frames.table import Table, fold, is_unnamed, listed
from numpyro_nac.data.frames.typed_columns import Factor, identifiers
from numpyro_nac.tree import Tree

Source = str | Mapping[Any, str]
Outcomes = tuple[Hashable, ...]


@dataclass(frozen=True)
class Layout:
    """The map from the cells of the result to the rows of a table.

    Attributes:
        table: The table.
        id: The id or the outermost cluster of each row of the result.
        outcomes: The name of each column of the result.
        rows: For each cell, the position of its row in the table, or -1 if there is none.
        keys: The table's columns that identify a row, which messages quote.
        is_clustered: Whether the ids are clusters, and the outcomes are places for their members.
        tree: The clusters' tree, if there is one.
        inner_ids: By name, each cell's id at the inner levels of clusters.
    """

    table: Table
    id: np.ndarray
    outcomes: Outcomes
    rows: np.ndarray
    keys: tuple[str, ...]
    is_clustered: bool = False
    tree: Tree | None = None
    inner_ids: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def noun(self) -> str:
        """The word that messages use for a row of the result."""
        return "cluster" if self.is_clustered else "id"

    def names(self, source: Source) -> list[str]:
        """Return the name of the table's column that holds a source for each outcome."""
        return column_names(source, self.outcomes)

    def gather(self, source: Source, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """Return a source's cells as an (n, d) array, with NaN where the table has no row.

        ``read`` takes a column's name, and returns one entry for each row of the table.
        """
        padded = functools.cache(lambda name: np.append(read(name), np.nan))
        pairs = zip(self.names(source), self.rows.T, strict=True)
        return np.column_stack([padded(name)[rows] for name, rows in pairs])

    def describe(self, cells: np.ndarray, *sources: Source) -> str:
        """Return text that quotes the table's rows for the first of the marked cells.

        In a wide table they are those of the first outcome with any, and the rest are counted.
        """
        by_outcome = list(zip(*map(self.names, sources), strict=True))
        names = by_outcome[cells.any(axis=0).argmax()]
        is_shown = np.array([other == names for other in by_outcome])
        text = self.table.describe(np.unique(self.rows[cells & is_shown]), [*self.keys, *names])
        others = np.sum(cells & ~is_shown)
        return f"{text}, and {others:,} in other columns" if others else text

    def refuse(self, cells: np.ndarray, sources: Sequence[Source], cause: str, fix: str) -> None:
        """Raise a ValueError if any cell is marked, and quote those cells' ``sources`` in it."""
        if cells.any():
            raise ValueError(f"{cause}: {self.describe(cells, *sources)}. {fix}")


def column_names(source: Source, outcomes: Sequence[Hashable]) -> list[str]:
    """Return the name of the table's column that holds a source for each of these outcomes."""
    if not isinstance(source, Mapping):
        return [str(source).replace("{}", str(outcome)) for outcome in outcomes]
    if lacking := [outcome for outcome in outcomes if outcome not in source]:
        raise ValueError(f"The mapping {source!r:.80} gives no column for {listed(lacking)}.")
    return [str(source[outcome]) for outcome in outcomes]


def long_layout(
    table: Table, id: str, outcome: str, columns: Outcomes | None, sources: Sequence[Source]
) -> Layout:
    """Return the layout of a table with a row for each id and outcome.

    The ids are sorted, so the order of the table's rows does not matter. ``columns`` has the
    outcomes in the order wanted, or is None to take all, sorted.
    """
    for source in sources:
        if is_by_outcome(source):
            raise ValueError(
                f"{source!r:.80} names a column for each outcome, as in a wide table, but outcome "
                "was given, as for a long one. Pass one column's name, or leave outcome out."
            )
    ids, labels = identifiers(table, id), identifiers(table, outcome)
    is_used = (ids.codes >= 0) & (labels.codes >= 0)
    refuse_unlabelled(table, ~is_used, [id, outcome], [id, outcome, *map(str, sources)])
    outcomes = tuple(labels.levels) if columns is None else columns
    cells = np.where(is_used, ids.codes * len(outcomes) + _positions(labels, outcomes), -1)
    fix = "Keep one row for each, such as the first event."
    table.refuse(_repeats(cells), [id, outcome], "An id has more than one row for an outcome", fix)
    rows = np.full((len(ids.levels), len(outcomes)), -1)
    rows.flat[cells[is_used]] = np.flatnonzero(is_used)
    return Layout(table, ids.level_array(), outcomes, rows, (id, outcome))


def wide_layout(
    table: Table, id: str | None, columns: Outcomes | None, sources: list[Source], others: list[str]
) -> Layout:
    """Return the layout of a table with a row for each id, which keeps the table's order.

    If ``columns`` is None, the outcomes are found from the sources' patterns. ``others`` names the
    covariates, so that their columns are not taken for outcomes.
    """
    outcomes = columns or _wide_outcomes(table, id, sources, others)
    if not any(map(is_by_outcome, sources)):
        raise ValueError(
            f"Every outcome would be read from the same column, {sources[0]!r}. For a long table, "
            "pass id and outcome. For a wide one, pass a pattern, as in time='{}_time'. For one "
            "row a member of a cluster, pass cluster. For a single outcome, name it, as in "
            f"time={{'death': {sources[0]!r}}}."
        )
    rows = row_ids = np.arange(table.num_rows)
    if id is not None:
        ids = identifiers(table, id)
        used = [name for source in sources for name in column_names(source, outcomes)]
        refuse_unlabelled(table, ids.codes < 0, [id], used)
        fix = "A wide table has one row for each. If this is a long table, pass outcome."
        fix += " If its rows are the members of clusters, pass cluster in place of id."
        table.refuse(_repeats(ids.codes), [id], "An id has more than one row", fix)
        rows = np.flatnonzero(ids.codes >= 0)
        row_ids = ids.level_array()[ids.codes[rows]]
    cells = np.broadcast_to(rows[:, None], (len(rows), len(outcomes)))
    return Layout(table, row_ids, outcomes, cells, () if id is None else (id,))


def _wide_outcomes(
    table: Table, id: str | None, sources: Sequence[Source], covariates: Sequence[str]
) -> Outcomes:
    """Find a wide table's outcomes, when the user has not listed them.

    They come from the first source that varies by outcome: a mapping's keys, or what stands for
    "{}" in the columns that fit a pattern. Columns that are used for something else do not count.
    """
    main = next(filter(is_by_outcome, sources), sources[0])
    others = [source for source in sources if source is not main] + list(covariates)
    if isinstance(main, Mapping):
        if not main:
            raise ValueError("A mapping from outcome to column is empty. Name each one's column.")
        return tuple(main)
    if not is_by_outcome(main := str(main)):
        return (main,)
    pattern = re.compile("(.*)".join(map(re.escape, main.split("{}"))), re.IGNORECASE)
    matches = {name: pattern.fullmatch(name.strip()) for name in table.names}
    found = {name: match[1] for name, match in matches.items() if match}
    used = [] if id is None else [id]
    for source in others:
        outcomes = list(source if isinstance(source, Mapping) else found.values())
        used += column_names(source, outcomes)
    spellings = set(map(fold, used))
    taken = {name for name in table.names if fold(name) in spellings}  # these have another use
    # A near miss of the pattern would otherwise drop an outcome in silence.
    loose = re.compile("(.+)".join(re.escape(fold(part)) for part in main.split("{}")))
    for name in table.names:
        if name not in found and name not in taken and loose.fullmatch(fold(name)):
            raise ValueError(
                f"Column {name!r} would fit the pattern {main!r} but for stray spaces or marks. "
                "Rename it, or name the outcomes in columns."
            )
    # A separator at the end of each line gives an empty column with no header.
    taken.update(name for name in found if is_unnamed(name) and not Factor(table, name).levels)
    found = {name: outcome for name, outcome in found.items() if name not in taken}
    if not found:
        raise ValueError(f"No column of the table fits {main!r}. {table.contents()}")
    for name in found:
        _refuse_unlikely_outcome(table, name)
    # A header that is a number stays one, so that it can match a tree's numbered columns.
    return tuple(
        table.names[name] if outcome == name else outcome for name, outcome in found.items()
    )


def _refuse_unlikely_outcome(table: Table, name: str) -> None:
    """Raise if a column that would be read as an outcome has no header, or is named as an id."""
    if is_unnamed(name):
        raise ValueError(
            f"Column {name!r} had no header, so it may not be an outcome. Drop it, or name the "
            f"outcomes in columns. {table.contents()}"
        )
    if re.fullmatch(r"(.*[_. ])?id", name.strip().lower()):
        raise ValueError(
            f"Column {name!r} would be read as an outcome. Pass id={name!r}, or name the outcomes "
            "in columns."
        )


def is_by_outcome(source: Source) -> bool:
    """Whether a source names a column for each outcome, as a pattern or a mapping does."""
    return isinstance(source, Mapping) or "{}" in str(source)


def _positions(labels: Factor, outcomes: Outcomes) -> np.ndarray:
    """Return, for each row of a long table, its outcome's position in ``outcomes``.

    It is -1 for a blank. An outcome that is not listed is an error.
    """
    position = {fold(outcome): index for index, outcome in enumerate(outcomes)}
    unknown = [level for level in labels.levels if fold(level) not in position]
    labels.refuse(
        lambda level: fold(level) not in position,
        f"{listed(unknown)}, but the columns are {listed(outcomes)}",
        "Correct those rows or filter them out, or add them to columns.",
    )
    return labels.by_row([position[fold(level)] for level in labels.levels], -1)


def refuse_unlabelled(
    table: Table, is_unlabelled: np.ndarray, keys: list[str], used: list[str]
) -> None:
    """Raise if a row lacks one of its ``keys`` but has an entry in a ``used`` column.

    Rows that are empty throughout, as a spreadsheet's last ones often are, are allowed.
    """
    if is_unlabelled.all():
        raise ValueError(f"No row has an entry in {' and '.join(map(repr, keys))}.")
    for name in dict.fromkeys(used) if is_unlabelled.any() else ():
        table.refuse(
            is_unlabelled & (Factor(table, name).codes >= 0),
            [*keys, name],
            f"A row is not empty, but has no {' or no '.join(map(repr, keys))}",
            "Fill that in, or drop the row. pandas reads a label such as 'NA' as blank, unless "
            "keep_default_na=False.",
        )


def _repeats(codes: np.ndarray) -> np.ndarray:
    """Return the positions of the rows whose code occurs more than once, grouped by code."""
    rows = np.flatnonzero((codes >= 0) & (np.bincount(codes + 1)[codes + 1] > 1))
    return rows[np.argsort(codes[rows], kind="stable")]
