"""Group a tree's nodes into stacks, so that compile time follows its depth and not its width.

A *stack* is a set of similar nodes that are computed as one array, each padded to the size of the
largest. ``plan`` chooses the stacks, and ``Segments`` moves values between a stack's nodes and
their leaves or children. All the indices here are NumPy arrays, fixed when a program is traced.
"""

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
    """An assignment of items, such as leaves or children, to the nodes that own them.

    Item i, on an array's first axis, belongs to node ``owners[i]``. The methods reduce items to
    their nodes, or copy nodes' values to their items.
    """

    owners: np.ndarray
    num_nodes: int

    def spread(
        self, values: Annotated[Array, "nodes ..."], axis: int = 0
    ) -> Annotated[Array, "items ..."]:
        """Copy each node's value to every item that it owns."""
        # Without the barrier, XLA computes a node's value anew for each of its items.
        return pick(materialize(values), self.owners, axis)

    def sum(self, items: _Items) -> NodeValues:
        """Return the sum of each node's items."""
        return materialize(self._reduce(jnp.sum, jax.ops.segment_sum, items))

    def max(self, items: _Items) -> NodeValues:
        """Return each node's largest item, with no derivative; -inf if the node has none."""
        return self._reduce(jnp.max, jax.ops.segment_max, lax.stop_gradient(items))

    def log_sum(self, terms: _Items) -> NodeValues:
        """Return the log of each node's sum of exp(terms). Any or all of the terms may be -inf."""
        if self._has_one_each:
            return terms
        top, _, log_total = self.log_sum_parts(terms)
        return top + log_total

    def log_sum_parts(self, terms: _Items) -> tuple[NodeValues, _Items, NodeValues]:
        """Return the pieces of each node's log-sum-exp, for callers that must not add them up.

        They are each node's largest term, each term minus its node's largest, and the log-sum-exp
        of those differences.
        """
        top = self.max(terms)
        is_empty = top == -jnp.inf
        offsets = terms - self.spread(jnp.where(is_empty, 0.0, top))
        return top, offsets, jnp.log(jnp.where(is_empty, 1.0, self.sum(jnp.exp(offsets))))

    def log_shares(self, terms: _Items) -> tuple[NodeValues, _Items]:
        """Return ``log_sum(terms)``, and the log of each term's fraction of its node's sum.

        A term of -inf gets 0 in the second result, which keeps later arithmetic finite.
        """
        if self._has_one_each:
            return terms, jnp.zeros_like(terms)
        top, offsets, log_total = self.log_sum_parts(terms)
        return top + log_total, jnp.where(terms == -jnp.inf, 0.0, offsets - self.spread(log_total))

    @property
    def _has_one_each(self) -> bool:
        """Whether node i owns item i and no other, so that a reduction changes nothing."""
        return np.array_equal(self.owners, np.arange(self.num_nodes))

    @property
    def sizes(self) -> np.ndarray:
        """The number of items that each node owns."""
        return np.bincount(self.owners, minlength=self.num_nodes)

    def table(self) -> np.ndarray:
        """Return a matrix whose column n lists the positions of node n's items, padded with -1."""
        table = np.full((self.sizes.max(), self.num_nodes), -1)
        for node in range(self.num_nodes):
            items = np.flatnonzero(self.owners == node)
            table[: len(items), node] = items
        return table

    def _reduce(
        self, over_all: Callable[..., Array], by_segment: Callable[..., Array], items: _Items
    ) -> NodeValues:
        """Reduce each node's items by ``by_segment``, or by ``over_all`` if there is one node."""
        if self.num_nodes == 1:
            return over_all(items, axis=0, keepdims=True)
        return by_segment(
            items, self.owners.astype(np.int32), self.num_nodes, mode="promise_in_bounds"
        )


class Outline(NamedTuple):
    """The shape of a tree, without its names or its order of columns. Nodes are in pre-order."""

    parents: tuple[int, ...]
    """The position of each node's parent; -1 for the root."""
    leaves: tuple[int, ...]
    """The number of leaves that hang directly from each node."""

    @classmethod
    def of(cls, parents: Sequence[int], column_nodes: Sequence[int]) -> "Outline":
        """Build the outline from each node's parent and the node of each column."""
        leaves = np.bincount(column_nodes, minlength=len(parents))
        return cls(tuple(parents), tuple(leaves.tolist()))

    @property
    def sizes(self) -> np.ndarray:
        """The number of leaves at or below each node."""
        sizes = np.array(self.leaves)
        for node in range(len(sizes) - 1, 0, -1):
            sizes[self.parents[node]] += sizes[node]
        return sizes


class Stack(NamedTuple):
    """Nodes that are computed as one array, the largest first, and their children's stacks."""

    nodes: np.ndarray
    """The nodes' positions in the tree."""
    sizes: np.ndarray
    """The number of leaves at or below each node."""
    most_leaves: int
    """The largest number of leaves that hang directly from one of the nodes."""
    siblings: Segments
    """For each node, the position of its parent in the stack above."""
    children: tuple["Stack", ...]

    @property
    def degree(self) -> int:
        """The size of the largest node, to which the others' polynomials are padded."""
        return int(self.sizes[0])

    def walk(self) -> Iterator["Stack"]:
        """Yield this stack and then every stack below it."""
        yield self
        for child in self.children:
            yield from child.walk()


def plan(outline: Outline, kinds: Sequence[Hashable]) -> Stack:
    """Group the tree's nodes into stacks, and return the root's stack, which holds all the others.

    Nodes go in one stack if their parents are in one stack, their entries in ``kinds`` are equal,
    they have the same height above the leaves, and their sizes are similar.
    """
    parents, own, sizes = outline.parents, np.array(outline.leaves), outline.sizes
    children: list[list[int]] = [[] for _ in parents]
    heights = [0] * len(parents)
    for node in range(len(parents) - 1, 0, -1):
        parent = parents[node]
        children[parent].append(node)
        heights[parent] = max(heights[parent], heights[node] + 1)

    def build(nodes: list[int], siblings: Segments) -> Stack:
        """Return the stack of these nodes, with their children sorted into stacks below it."""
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
    """Return ``values`` at a fixed NumPy index along ``axis``, as ``jnp.take`` would.

    A consecutive or constant index becomes a slice or a broadcast, which is cheaper than a gather.
    """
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
    """Apply a function to each group of columns that have the same label, and merge the results.

    For each label it calls ``function(positions, *arrays)``, with the arrays cut down to those
    positions of their last axis. The results, which may be pytrees, are joined on the last axis in
    the columns' original order.
    """
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    if len(groups) == 1:
        return function(groups[0], *arrays)
    order = np.argsort(np.concatenate(groups))

    def join(*parts: Array) -> Array:
        shape = jnp.broadcast_shapes(*(jnp.shape(part)[:-1] for part in parts))
        full = [jnp.broadcast_to(p, (*shape, len(g))) for p, g in zip(parts, groups, strict=True)]
        return jnp.concatenate(full, axis=-1)[..., order]

    return jax.tree.map(join, *(function(g, *(a[..., g] for a in arrays)) for g in groups))
