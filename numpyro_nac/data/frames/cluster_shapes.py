"""Find one small shape that holds every cluster of a table, and each cluster's place in it.

All rows of a ``NestedArchimedean`` have one tree, so clusters of unequal shapes are padded to a
common one, called the envelope. The likelihood does not depend on the order of a cluster's
sub-clusters, so they may be arranged in whichever way makes the envelope smallest.

The shape of an innermost cluster is its number of members. The shape of any other cluster is the
tuple of its sub-clusters' shapes, largest first: ``(3, 1)`` is a centre with one patient of three
members and one patient of one. Each member takes one cell.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
from scipy.optimize import linear_sum_assignment

Shape: TypeAlias = Any
"""An int, or a tuple of shapes that are all nested equally deep."""


def size(shape: Shape) -> int:
    """Return the number of cells in a shape."""
    return shape if isinstance(shape, int) else sum(map(size, shape))


def rank(shape: Shape) -> tuple[int, Shape]:
    """Return the key that sorts sibling shapes: by size, and by their contents where sizes tie."""
    return size(shape), shape


def sorted_envelope(shapes: Iterable[Shape]) -> Shape:
    """Return the envelope in which every cluster's k-th largest sub-cluster takes the k-th place.

    With one or two levels of clusters no envelope is smaller, since the k-th largest place must
    hold as many members as any cluster's k-th largest sub-cluster has.
    """
    shapes = [shape for shape in shapes if shape is not None]
    if isinstance(shapes[0], int):
        return max(shapes)
    return _in_order(map(sorted_envelope, zip_longest(*shapes)))


def matched_envelope(shapes: Iterable[Shape]) -> Shape:
    """Return an envelope that may be smaller than the sorted one, for three levels or more.

    There, sorting by size may pair sub-clusters of unlike shapes, such as (4,) and (1, 1, 1, 1).
    This envelope starts as the largest cluster, and takes in each other one where that adds the
    fewest cells. That is optimal for two clusters, and seldom more than a cell off for a few more.
    """
    return functools.reduce(lambda envelope, shape: _union(shape, envelope), _in_order(shapes))


def match(shape: tuple[Shape, ...], envelope: tuple[Shape, ...]) -> tuple[dict[int, int], int]:
    """Give a cluster's sub-clusters places in an envelope, so that as many cells as possible fit.

    Returns:
        Each sub-cluster's place, both by position, and the number of cells that fit. If there are
        too few places, some sub-clusters have none.
    """
    fitting = sum(map(_overlap, shape, envelope))
    if isinstance(shape[0], int) or fitting == size(shape):
        return {index: index for index in range(min(len(shape), len(envelope)))}, fitting
    (own, own_codes), (places, place_codes) = _distinct(shape), _distinct(envelope)
    overlaps = np.array([[_overlap(part, place) for place in places] for part in own])
    overlaps = overlaps[np.ix_(own_codes, place_codes)]
    rows, columns = linear_sum_assignment(overlaps, maximize=True)
    pairs = dict(zip(rows.tolist(), columns.tolist(), strict=True))
    return pairs, int(overlaps[rows, columns].sum())


def _overlap(shape: Shape, envelope: Shape) -> int:
    """Return how many of a shape's cells fit in an envelope, in the best arrangement."""
    if isinstance(shape, int):
        return min(shape, envelope)
    if isinstance(shape[0], int):  # as match would find, but this is the innermost loop
        return sum(map(min, shape, envelope))
    return match(shape, envelope)[1]


def _union(shape: Shape, envelope: Shape) -> Shape:
    """Return the smallest shape that holds both a shape and an envelope."""
    if isinstance(shape, int):
        return max(shape, envelope)
    (places, fitting), parts = match(shape, envelope), list(envelope)
    if fitting == size(shape):
        return envelope
    for index, part in enumerate(shape):
        if index in places:
            parts[places[index]] = _union(part, parts[places[index]])
        else:
            parts.append(part)
    return _in_order(parts)


def _in_order(shapes: Iterable[Shape]) -> tuple[Shape, ...]:
    """Return sibling shapes with the largest first."""
    return tuple(sorted(shapes, key=rank, reverse=True))


def _distinct(shapes: tuple[Shape, ...]) -> tuple[list[Shape], list[int]]:
    """Return the distinct shapes among these, and each shape's position among the distinct ones."""
    codes: dict[Shape, int] = {}
    positions = [codes.setdefault(shape, len(codes)) for shape in shapes]
    return list(codes), positions
