"""Arrange a tree as stacks of like nodes, so that compile time follows its depth, not its width."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.kernel.shapes import NodeValues
from numpyro_nac.numerics.logspace import materialize

_Result = TypeVar("_Result")
_Items = Annotated[Array, "items rows"]

# A node is padded to at most this many times its size, or else starts another stack. It is an
# empirical trade of wasted work against compile time.
_MOST_PADDING = 5


class Segments(NamedTuple):
    """Leaves or children on an array's first axis, each owned by one of a stack's nodes."""

    owners: np.ndarray
    num_nodes: int

    def spread(
        self, values: Annotated[Array, "nodes ..."], axis: int = 0
    ) -> Annotated[Array, "items ..."]:
        """Give each item its owner's value."""
        # Without the barrier, XLA computes a node's value anew for each of its items.
        return pick(materialize(values), self.owners, axis)

    def sum(self, items: _Items) -> NodeValues:
        return materialize(self._reduce(jnp.sum, jax.ops.segment_sum, items))

    def max(self, items: _Items) -> NodeValues:
        """The largest of each node's items, as a constant; -inf if it has none."""
        return self._reduce(jnp.max, jax.ops.segment_max, lax.stop_gradient(items))

    def log_sum(self, terms: _Items) -> NodeValues:
        """The log of each node's sum of exp(terms), where any or all may be -inf."""
        if self._has_one_each:
            return terms
        top, _, log_total = self.log_sum_parts(terms)
        return top + log_total

    def log_sum_parts(self, terms: _Items) -> tuple[NodeValues, _Items, NodeValues]:
        """Log-sum-exp in parts: each node's top term, each term less that, and their log sum."""
        top = self.max(terms)
        is_empty = top == -jnp.inf
        offsets = terms - self.spread(jnp.where(is_empty, 0.0, top))
        return top, offsets, jnp.log(jnp.where(is_empty, 1.0, self.sum(jnp.exp(offsets))))

    def log_shares(self, terms: _Items) -> tuple[NodeValues, _Items]:
        """``log_sum``, and the log of each term over its node's sum; 0 for a term of -inf."""
        if self._has_one_each:
            return terms, jnp.zeros_like(terms)
        top, offsets, log_total = self.log_sum_parts(terms)
        return top + log_total, jnp.where(terms == -jnp.inf, 0.0, offsets - self.spread(log_total))

    @property
    def _has_one_each(self) -> bool:
        return np.array_equal(self.owners, np.arange(self.num_nodes))

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.owners, minlength=self.num_nodes)

    def table(self) -> np.ndarray:
        """(most items, nodes): each node's items, padded with -1."""
        table = np.full((self.sizes.max(), self.num_nodes), -1)
        for node in range(self.num_nodes):
            items = np.flatnonzero(self.owners == node)
            table[: len(items), node] = items
        return table

    def _reduce(
        self, whole: Callable[..., Array], each: Callable[..., Array], items: _Items
    ) -> NodeValues:
        if self.num_nodes == 1:
            return whole(items, axis=0, keepdims=True)
        return each(items, self.owners.astype(np.int32), self.num_nodes, mode="promise_in_bounds")


class Outline(NamedTuple):
    """A tree's shape, with its nodes in pre-order."""

    parents: tuple[int, ...]
    leaves: tuple[int, ...]
    """How many hang directly from each node."""

    @classmethod
    def of(cls, parents: Sequence[int], column_nodes: Sequence[int]) -> "Outline":
        leaves = np.bincount(column_nodes, minlength=len(parents))
        return cls(tuple(parents), tuple(leaves.tolist()))

    @property
    def sizes(self) -> np.ndarray:
        """How many leaves each node has at or below it."""
        sizes = np.array(self.leaves)
        for node in range(len(sizes) - 1, 0, -1):
            sizes[self.parents[node]] += sizes[node]
        return sizes


class Stack(NamedTuple):
    """Nodes that are computed as one array, the largest first."""

    nodes: np.ndarray
    """The nodes' numbers in the tree."""
    sizes: np.ndarray
    """How many leaves each has at or below it."""
    most_leaves: int
    """The most leaves that hang directly from one of them."""
    siblings: Segments
    """Which node of the parent stack owns each node."""
    children: tuple["Stack", ...]

    @property
    def degree(self) -> int:
        return int(self.sizes[0])

    def walk(self) -> Iterator["Stack"]:
        yield self
        for child in self.children:
            yield from child.walk()


def plan(outline: Outline, kinds: Sequence[Hashable]) -> Stack:
    """The root's stack. Nodes share a stack if they match in kind and height, and about in size."""
    parents, own, sizes = outline.parents, np.array(outline.leaves), outline.sizes
    children: list[list[int]] = [[] for _ in parents]
    heights = [0] * len(parents)
    for node in range(len(parents) - 1, 0, -1):
        parent = parents[node]
        children[parent].append(node)
        heights[parent] = max(heights[parent], heights[node] + 1)

    def build(nodes: list[int], siblings: Segments) -> Stack:
        positions = np.full(len(parents), -1)
        positions[nodes] = np.arange(len(nodes))
        buckets: dict[Hashable, list[list[int]]] = {}
        for child in sorted((c for n in nodes for c in children[n]), key=lambda c: (-sizes[c], c)):
            similar = buckets.setdefault((kinds[child], heights[child]), [])
            if not similar or _MOST_PADDING * max(sizes[child], 3) < sizes[similar[-1][0]]:
                similar.append([])
            similar[-1].append(child)
        below = tuple(
            build(bucket, Segments(positions[np.take(parents, bucket)], len(nodes)))
            for similar in buckets.values()
            for bucket in similar
        )
        return Stack(np.array(nodes), sizes[nodes], int(own[nodes].max()), siblings, below)

    return build([0], Segments(np.zeros(1, int), 1))


def pick(values: Array, index: np.ndarray, axis: int = 0) -> Array:
    """``values`` at a fixed index along ``axis``, without a gather where a slice will do."""
    shape = values.shape[:axis] + index.shape + values.shape[axis + 1 :]
    start, flat = int(index.flat[0]), index.ravel()
    if np.array_equal(flat, np.arange(start, start + index.size)):
        return lax.slice_in_dim(values, start, start + index.size, axis=axis).reshape(shape)
    if (flat == start).all():
        one = lax.index_in_dim(values, start, axis, keepdims=False)
        return jnp.broadcast_to(jnp.expand_dims(one, range(axis, axis + index.ndim)), shape)
    return values.at[(slice(None),) * axis + (index.astype(np.int32),)].get(
        mode="promise_in_bounds"
    )


def map_groups(labels: np.ndarray, function: Callable[..., _Result], *arrays: Any) -> _Result:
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
