"""Arrange a tree as stacks of like nodes, so that compile time follows its depth, not its width."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.kernel.polynomial import pad


class Stack(NamedTuple):
    """Nodes that are computed as one array. In ``leaves`` and ``slots``, -1 is padding."""

    nodes: np.ndarray
    """The nodes' numbers in the tree."""
    sizes: np.ndarray
    """How many leaves each has at or below it."""
    leaves: np.ndarray
    """(most leaves, nodes): each node's own columns."""
    owners: np.ndarray
    """Each node's parent, as a position in the parent stack."""
    slots: np.ndarray
    """(most siblings, parent stack's nodes): each parent's children, as positions in this stack."""
    children: tuple["Stack", ...]

    @property
    def degree(self) -> int:
        return int(self.sizes.max())

    def walk(self) -> Iterator["Stack"]:
        yield self
        for child in self.children:
            yield from child.walk()


def plan(parents: Sequence[int], column_nodes: Sequence[int], kinds: Sequence[Hashable]) -> Stack:
    """The root's stack. Nodes share a stack if they match in kind and height, and about in size."""
    leaves: list[list[int]] = [[] for _ in parents]
    for column, node in enumerate(column_nodes):
        leaves[node].append(column)
    children: list[list[int]] = [[] for _ in parents]
    sizes, heights = [len(own) for own in leaves], [0] * len(parents)
    for node in range(len(parents) - 1, 0, -1):
        parent = parents[node]
        children[parent].append(node)
        sizes[parent] += sizes[node]
        heights[parent] = max(heights[parent], heights[node] + 1)

    def build(nodes: list[int], above: list[int]) -> Stack:
        buckets: dict[Hashable, list[list[int]]] = {}
        for child in sorted((c for n in nodes for c in children[n]), key=lambda c: (-sizes[c], c)):
            similar = buckets.setdefault((kinds[child], heights[child]), [])
            # Padding a node to under twice its size costs less than another stack.
            if not similar or 2 * sizes[child] <= sizes[similar[-1][0]] > 4:
                similar.append([])
            similar[-1].append(child)
        positions = {node: position for position, node in enumerate(above)}
        owners = [positions[parents[node]] for node in nodes]
        slots: list[list[int]] = [[] for _ in above]
        for position, owner in enumerate(owners):
            slots[owner].append(position)
        return Stack(
            nodes=np.array(nodes),
            sizes=np.array([sizes[node] for node in nodes]),
            leaves=_padded([leaves[node] for node in nodes]),
            owners=np.array(owners),
            slots=_padded(slots),
            children=tuple(build(b, nodes) for similar in buckets.values() for b in similar),
        )

    return build([0], [-1])


def pick(values: Array, index: np.ndarray, fill: float = 0.0, axis: int = 0) -> Array:
    """``values`` at a fixed index along ``axis``, with ``fill`` where the index is -1."""
    shape = values.shape[:axis] + index.shape + values.shape[axis + 1 :]
    if np.array_equal(index.ravel(), np.arange(values.shape[axis])):
        return values.reshape(shape)
    if values.shape[axis] == 1 and not index.any():
        return jnp.broadcast_to(jnp.expand_dims(values, range(axis, axis + index.ndim - 1)), shape)
    if (index < 0).any():
        values = jnp.moveaxis(pad(jnp.moveaxis(values, axis, 0), 0, 1, fill), 0, axis)
    return jnp.take(values, index % values.shape[axis], axis=axis, mode="clip")


def map_groups(labels: np.ndarray, function: Callable[..., Any], *arrays: Any) -> Any:
    """``function(positions, *arrays[..., positions])`` for each label, put back in order."""
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    if len(groups) == 1:
        return function(groups[0], *arrays)
    order = np.argsort(np.concatenate(groups))

    def join(*parts: Array) -> Array:
        shape = jnp.broadcast_shapes(*(jnp.shape(part)[:-1] for part in parts))
        full = [jnp.broadcast_to(p, (*shape, len(g))) for p, g in zip(parts, groups, strict=True)]
        return jnp.concatenate(full, axis=-1)[..., order]

    return jax.tree.map(join, *(function(g, *(a[..., g] for a in arrays)) for g in groups))


def _padded(lists: list[list[int]]) -> np.ndarray:
    table = np.full((max(map(len, lists)), len(lists)), -1)
    for position, items in enumerate(lists):
        table[: len(items), position] = items
    return table
