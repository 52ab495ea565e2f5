"""Rearrange a cluster so that any chosen member is in column 0.

The column to predict is fixed when a program is compiled. Members are exchangeable, so moving each
in turn to column 0 lets one program serve them all, where there would otherwise be one for each.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from numpyro_nac.tree import Tree, depths


def member_first(tree: Tree, depth: int) -> tuple[Tree, np.ndarray]:
    """Return a tree in which column 0 can stand for any member, and where the others then go.

    A flat tree only needs two columns swapped. In a nested one, the member's whole sub-cluster
    moves to a new first child of the root, which has room for any sub-cluster in any order.

    Args:
        tree: The tree of the new clusters.
        depth: The depth of the fitted tree, which the result has too.

    Returns:
        The new tree, and an array whose row j gives, for member j, the old column that each new
        column holds, or -1 for padding.
    """
    if depth == 0:
        sources = np.tile(np.arange(tree.dim), (tree.dim, 1))
        sources[:, 0] = np.arange(tree.dim)
        sources[np.arange(1, tree.dim), np.arange(1, tree.dim)] = 0
        return Tree(range(tree.dim)), sources
    if depths(tree).max() > depth:
        raise ValueError(
            "The new rows share an innermost cluster, but no fitted rows did, so the fit says "
            "nothing of their dependence."
        )
    # The nested lists of columns. A column that hangs above the innermost depth is a sub-cluster
    # with one member.
    contents: list[list[Any]] = [[] for _ in tree.parents]
    for column, node in enumerate(tree.column_nodes):
        item: Any = column
        for _ in range(depth - depths(tree)[node]):
            item = [item]
        contents[node].append(item)
    for node in range(1, tree.num_nodes):
        contents[tree.parents[node]].append(contents[node])
    groups, room, level = contents[0], [], contents[0]
    for _ in range(depth):
        room.append(max(map(len, level)))
        level = [part for nest in level for part in nest]

    size = int(np.prod(room))
    sources = np.full((tree.dim, size + tree.dim), -1)
    for group in groups:
        members = _columns(group)
        others = np.where(np.isin(np.arange(tree.dim), members), -1, np.arange(tree.dim))
        for member in members:
            _fill(sources[member, :size].reshape(room), group, member)
            sources[member, size:] = others
    first = np.arange(size).reshape(room).tolist()
    return Tree([first, *(_shifted(group, size) for group in groups)]), sources


def _columns(nest: Any) -> list[int]:
    """Return all the columns in some nested lists."""
    return list(itertools.chain(*map(_columns, nest))) if isinstance(nest, list) else [nest]


def _shifted(nest: Any, offset: int) -> Any:
    """Return nested lists of columns with ``offset`` added. A single column gets no node."""
    if len(columns := _columns(nest)) == 1:
        return columns[0] + offset
    return [_shifted(part, offset) for part in nest]


def _fill(room: np.ndarray, nest: list[Any], member: int) -> None:
    """Write nested lists into an array of as many axes, with ``member`` first along each."""
    for index, part in enumerate(sorted(nest, key=lambda part: member not in _columns(part))):
        if room.ndim == 1:
            room[index] = part
        else:
            _fill(room[index], part, member)
