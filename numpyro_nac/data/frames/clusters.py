"""Lay out a table whose rows are the members of clusters, which may lie within larger clusters.

Each outermost cluster becomes one row of the result, and the root of its tree. The clusters of the
second level take the nodes at depth 1, and so on. ``cluster_shapes`` defines the shape of a
cluster, and finds the envelope, which is the common shape to which all clusters are padded.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numpyro_nac.data.frames.cluster_shapes import (
    Shape,
    match,
    matched_envelope,
    rank,
    size,
    sorted_envelope,
)
from numpyro_nac.data.frames.table import Table, fold, listed, warn
from numpyro_nac.data.frames.table_layout import (
    Layout,
    Outcomes,
    Source,
    is_by_outcome,
    refuse_unlabelled,
)
from numpyro_nac.data.frames.typed_columns import identifiers
from numpyro_nac.likelihood.limits import MOST_COLUMNS, MOST_DEPTH, most_in_a_group
from numpyro_nac.tree import Tree, depths


class _Nest(NamedTuple):
    """A cluster of the table, or the room that a tree has for one.

    Attributes:
        shape: Its shape.
        parts: The nests within it, in the order of ``shape``. In an innermost nest they are
            positions instead: of the members' rows in the table, or of the tree's columns.
    """

    shape: Shape
    parts: list[Any]

    @classmethod
    def around(cls, parts: list[_Nest]) -> _Nest:
        """Return the nest that holds these nests. Those of one shape keep their order."""
        parts = sorted(parts, key=lambda part: rank(part.shape), reverse=True)
        return cls(tuple(part.shape for part in parts), parts)


def cluster_layout(
    table: Table,
    names: list[str],
    columns: Outcomes | None,
    tree: Tree | None,
    sources: Sequence[Source],
) -> Layout:
    """Return the layout of a table with one row for each member of a cluster.

    The outermost clusters are sorted by id. Sub-clusters go from the largest to the smallest where
    they fit so, and the members of an innermost cluster keep the table's order.

    Args:
        table: The table.
        names: The columns of cluster ids, outermost first.
        columns: The result's columns, if the user has fixed them.
        tree: The tree of those columns, if the user gave one.
        sources: The columns of times, events and so on.
    """
    _refuse_bad_arguments(names, sources)
    ids = [identifiers(table, name) for name in names]
    codes = np.array([level.codes for level in ids])
    is_unlabelled = codes.min(axis=0) < 0
    refuse_unlabelled(table, is_unlabelled, names, [*names, *map(str, sources)])
    clusters = _read_clusters(codes, np.flatnonzero(~is_unlabelled))
    if columns is None:
        envelope = _smallest_envelope(clusters, names, ids[0].levels)
        tree = _tree_of(envelope, names)
        for message in _idle_levels(envelope, names) if len(clusters) > 1 else ():
            warn(message)
    if len(names) == 1:
        members = tuple(range(envelope)) if columns is None else columns
        room = _flat_room(members, clusters, ids[0].levels)
    elif tree is None:
        raise ValueError(
            "With several levels of clusters, a list of columns does not say which of them belong "
            "together. Leave columns out, or pass a Tree, such as an earlier result's tree."
        )
    else:
        members, room = tree.columns, _room_in(tree, names)

    rows = np.full((len(clusters), len(members)), -1)
    for row, cluster, label in zip(rows, clusters, ids[0].levels, strict=True):
        if len(names) > 1 and match(cluster.shape, room.shape)[1] < size(cluster.shape):
            raise ValueError(
                f"The {size(cluster.shape):,} members of {names[0]} {label!r} do not fit in the "
                f"groups of the tree, which has {len(members):,} columns. Leave columns out, and "
                "use the result's tree."
            )
        lines, places = zip(*_place(cluster, room), strict=True)
        row[list(places)] = lines
    return Layout(
        table,
        ids[0].level_array(),
        members,
        rows,
        tuple(names),
        is_clustered=True,
        tree=tree,
        inner_ids={x.name: np.append(x.by_row(x.levels, None), [None])[rows] for x in ids[1:]},
    )


def _refuse_bad_arguments(names: list[str], sources: Sequence[Source]) -> None:
    """Raise if the names of the levels, or those of the members' columns, cannot be meant."""
    if not names:
        raise ValueError("cluster is empty. Name the columns of cluster ids, outermost first.")
    if len(set(map(fold, names))) < len(names):
        raise ValueError(f"cluster is {names}, which repeats a column. Name each level once.")
    if len(names) > MOST_DEPTH + 1:
        raise ValueError(
            f"cluster has {len(names)} levels, so its tree would be {len(names) - 1} edges deep, "
            f"and the limit is {MOST_DEPTH}. Leave some levels out."
        )
    for source in filter(is_by_outcome, sources):
        raise ValueError(
            f"{source!r:.80} names a column for each outcome, as in a wide table, but with cluster "
            "each row is one member. Pass one column's name."
        )


def _read_clusters(codes: np.ndarray, lines: np.ndarray) -> list[_Nest]:
    """Group the table's rows ``lines`` into outermost clusters, in the order of their ids.

    ``codes`` is shaped (levels, rows of the table), and has each row's id at each level.
    """
    lines = lines[np.lexsort(codes[::-1, lines])]
    # A cluster ends where its own id or any outer id changes, so inner ids may be reused.
    is_first = np.logical_or.accumulate(np.diff(codes[:, lines], prepend=-1) != 0)
    items: list[Any] = lines.tolist()
    starts = np.arange(len(lines))
    for level, marks in enumerate(is_first[::-1]):
        bounds = [*np.flatnonzero(marks[starts]).tolist(), len(items)]
        groups = (items[start:stop] for start, stop in itertools.pairwise(bounds))
        items = [_Nest.around(parts) if level else _Nest(len(parts), parts) for parts in groups]
        starts = np.flatnonzero(marks)
    return items


def _smallest_envelope(clusters: list[_Nest], names: list[str], labels: Sequence[object]) -> Shape:
    """Return the smallest envelope that is found, or raise if its tree passes a limit of size."""
    shapes = {cluster.shape for cluster in clusters}
    envelopes = [sorted_envelope(shapes)]
    # If a cluster is too large by itself, no arrangement helps, and the search would be slow.
    if len(names) > 2 and not any(_excess(shape, names) for shape in shapes):
        envelopes.append(matched_envelope(shapes))
    envelope = min(envelopes, key=lambda shape: (bool(_excess(shape, names)), size(shape)))
    if excess := _excess(envelope, names):
        counts = [size(cluster.shape) for cluster in clusters]
        raise ValueError(
            f"Padded to one shape, the clusters need a tree of {size(envelope):,} columns{excess}. "
            f"The largest {names[0]}, {labels[int(np.argmax(counts))]!r}, has {max(counts):,} "
            "members. Leave the outermost level out of cluster and make it a covariate, or split "
            "the largest clusters."
        )
    return envelope


def _excess(shape: Shape, names: list[str]) -> str:
    """Return a clause that names the limit which a tree of this shape passes; "" if there is none.

    These limits hold for every family. ``NestedArchimedean`` checks each family's own later.
    """
    columns = size(shape)
    if columns > MOST_COLUMNS:
        return f", and the limit is {MOST_COLUMNS:,}"
    if len(names) > 1 and size(shape[0]) > most_in_a_group(columns):
        return (
            f", with {size(shape[0]):,} of them in one {names[1]}, and the limit for a group in "
            f"such a tree is {most_in_a_group(columns)}"
        )
    return ""


def _tree_of(envelope: Shape, names: list[str]) -> Tree:
    """Return the tree of an envelope, with its columns numbered from 0 and a depth for each level.

    A place for a single cell gets no node, since the node's parameter would not enter the
    likelihood: the cell hangs from the node above. A node with a single child node does stay, so
    that the child's depth is that of its level.
    """
    columns, numbers = itertools.count(), [itertools.count() for _ in names]

    def spec(shape: Shape, depth: int) -> list[Any]:
        if isinstance(shape, int):
            return [next(columns) for _ in range(shape)]
        return [
            {f"{names[depth]}_{next(numbers[depth])}": spec(part, depth + 1)}
            if size(part) > 1
            else next(columns)
            for part in shape
        ]

    return Tree(spec(envelope, 1))


def _idle_levels(envelope: Shape, names: list[str]) -> Iterator[str]:
    """Yield a warning for each level that groups nothing, as when the names are in reverse."""
    shapes = [envelope]
    for outer, inner in itertools.pairwise(names):
        if all(len(shape) == 1 for shape in shapes):
            yield (
                f"Each {outer!r} holds only one {inner!r}, so the data cannot tell those two "
                "levels apart. List the outermost level first in cluster, or leave one out."
            )
        shapes = [part for shape in shapes for part in shape]
    if max(shapes) == 1:
        yield f"No two rows share their {names[-1]!r}, so each cluster has only one member."


def _flat_room(members: Outcomes, clusters: list[_Nest], labels: Sequence[object]) -> _Nest:
    """Return the room for one level of clusters, whose k-th member takes the column named k."""
    counts = [cluster.shape for cluster in clusters]
    if set(members) != set(range(len(members))):
        raise ValueError(
            f"The columns are {listed(members)}, but a cluster's members are numbered from 0, as "
            f"in Tree(range({max(counts)})). If a column of the table says which member is which, "
            "pass id and outcome in place of cluster."
        )
    if max(counts) > len(members):
        raise ValueError(
            f"Cluster {labels[int(np.argmax(counts))]!r} has {max(counts):,} members, but there "
            f"are only {len(members):,} columns. Leave columns out, and use the result's tree."
        )
    return _Nest(len(members), np.argsort(np.array(members, int)).tolist())


def _room_in(tree: Tree, names: list[str]) -> _Nest:
    """Return the room that a tree has for clusters of several levels: the inverse of ``_tree_of``.

    A column that hangs above the innermost level is room for a sub-cluster of one member.
    """
    depth_of, innermost = depths(tree), len(names) - 1
    if depth_of.max() > innermost:
        raise ValueError(
            f"The tree has {depth_of.max() + 1} levels of nodes, but cluster names {len(names)}. "
            "Leave columns out, and use the result's tree."
        )
    contents: list[list[Any]] = [[] for _ in tree.parents]
    for column, node in enumerate(tree.column_nodes):
        item: Any = column
        for level in range(innermost - depth_of[node]):
            item = _Nest.around([item]) if level else _Nest(1, [item])
        contents[node].append(item)
    for node in range(tree.num_nodes - 1, 0, -1):  # children come before their parents this way
        parts = contents[node]
        nest = _Nest(len(parts), parts) if depth_of[node] == innermost else _Nest.around(parts)
        contents[tree.parents[node]].insert(0, nest)
    return _Nest.around(contents[0])


def _place(cluster: _Nest, room: _Nest) -> Iterator[tuple[int, int]]:
    """Yield each member's row in the table and its column, for a cluster that fits in the room."""
    if isinstance(cluster.shape, int):
        yield from zip(cluster.parts, room.parts, strict=False)
        return
    for part, place in match(cluster.shape, room.shape)[0].items():
        yield from _place(cluster.parts[part], room.parts[place])
