"""Refuse labelled tables whose rows or columns are in the wrong order.

The package pairs values, masks and the tree's columns by position. If a data frame's labels show
that its positions are not the expected ones, that would silently give a wrong result.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import combinations
from typing import Any

import jax

from numpyro_nac.arrays.containers import is_null

Labels = dict[str, tuple[Hashable, ...]]
"""A table's labels by what they name: "columns", "rows", an outer axis, or "dimensions"."""

_SHOWN = 4


def read_labels(table: object) -> Labels:
    """Return the labels of a frame, a series or an xarray, for ``refuse_misaligned`` to compare.

    A null label becomes None, so that it equals itself. A plain array has no labels.
    """
    return {
        axis: tuple(None if is_null(label) else label for label in labels)
        for axis, labels in _axes(table).items()
    }


def _axes(table: Any) -> dict[str, Any]:
    """Return a table's own index objects, under the names that ``Labels`` uses for its axes.

    It knows xarray, pandas, Polars and pyarrow by their attributes, so it imports none of them.
    """
    if hasattr(table, "dims") and hasattr(table, "indexes"):
        axes = [table.indexes.get(dim) for dim in reversed(table.dims)]
        names = ["columns", "rows", *(f"entries of axis -{n}" for n in range(3, len(axes) + 1))]
        found = dict(zip(names, axes, strict=False)) | {"dimensions": table.dims}
    elif hasattr(table, "iloc") and table.ndim == 1:  # one row of a frame
        found = {"columns": table.index}
    elif hasattr(table, "column_names"):  # pyarrow, whose ``columns`` are the data
        found = {"columns": table.column_names}
    else:
        found = {"columns": getattr(table, "columns", None), "rows": getattr(table, "index", None)}
    return {axis: x for axis, x in found.items() if x is not None and not callable(x)}


def refuse_reordered_table(table: object, columns: tuple[int | str, ...], argument: str) -> None:
    """Raise a ValueError if a table's labels put any of the tree's ``columns`` in another position.

    ``table`` may also be a list of tables. ``argument`` is its name in the message.
    """
    for part in jax.tree.leaves(table) if isinstance(table, list | tuple) else [table]:
        names = () if isinstance(part, int | float) else tuple(_axes(part).get("columns", ()))
        if _is_reordered(names, columns) or _has_moved_name(names, columns):
            raise ValueError(
                f"{argument} has the columns {list(names)}, but the tree expects "
                f"{list(columns)}. Reorder the table and its masks, as in "
                "frame[list(tree.columns)] or from_frame(frame, tree)."
            )


def refuse_misaligned(tables: Mapping[str, Labels]) -> None:
    """Raise a ValueError if two tables have the same labels on an axis, but in different orders.

    ``tables`` maps each argument's name to its labels. Tables with different sets of labels pass,
    since those say nothing about the order.
    """
    for (first, ours), (second, theirs) in combinations(tables.items(), 2):
        for axis, labels in ours.items():
            if _is_reordered(labels, others := theirs.get(axis, ())):
                at = next(i for i, label in enumerate(labels) if label != others[i])
                raise ValueError(
                    f"{first} and {second} have the same {axis} in another order: from position "
                    f"{at}, {list(labels[at : at + _SHOWN])} and {list(others[at : at + _SHOWN])}. "
                    "Cells are paired by position, so give both one order, as with reindex_like "
                    "or transpose. If the labels mean nothing, pass plain arrays."
                )


def _has_moved_name(names: tuple[Hashable, ...], columns: tuple[int | str, ...]) -> bool:
    """Return whether any of a table's ``names`` is that of a tree's column in another position.

    Case and surrounding spaces are ignored. This catches a table in which only some names match.
    """
    if len(names) != len(columns) or names == columns:
        return False
    given, wanted = (
        [label.strip().casefold() if isinstance(label, str) else None for label in labels]
        for labels in (names, columns)
    )
    known = set(wanted) - {None}
    return any(name in known and name != own for name, own in zip(given, wanted, strict=True))


def _is_reordered(labels: tuple[Hashable, ...], others: tuple[Hashable, ...]) -> bool:
    """Return whether two sequences hold exactly the same labels, but in different orders."""
    return len(labels) == len(others) and labels != others and Counter(labels) == Counter(others)
