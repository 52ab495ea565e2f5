"""Sample a tree by passing the streams of ``arrivals`` from the root down to the leaves.

A node's *stream* has one waiting time for each column at or below it. Each of its own leaves takes
one of them as its t. Each child takes a *run* of as many as it has columns, and maps that across
its edge to get its own stream.
"""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.layout import Outline, Stack, plan
from numpyro_nac.kernel.row_blocks import in_blocks
from numpyro_nac.kernel.shapes import LeafValues
from numpyro_nac.sampling.arrivals import Restarts, Stream, log_exponentials, through_edge
from numpyro_nac.tree import Tree, sizes

# In the loop over nodes, each is padded to at most this many times its size.
_MOST_PADDING = 4


@partial(jax.jit, static_argnums=3)
def draw(key: Array, tree: Tree, generators: NodeGenerators, num_rows: int) -> Array:
    """Draw log t for every cell, as (rows, columns), for a tree that ``arrivals.can_draw``.

    ``generators`` has one batch axis, of length 1 or ``num_rows``.
    """

    def block(rows: Array, own: NodeGenerators) -> Array:
        return _Descent(tree, own.by_node(), jax.random.fold_in(key, rows[0])).draw(len(rows)).T

    # A block has about 2^14 cells.
    return in_blocks(block, 2**14 // tree.dim + 1, (jnp.arange(num_rows), generators))


class _Descent:
    """The sampler for one block of rows, with each leaf's and child's offset in its stream."""

    def __init__(self, tree: Tree, generators: NodeGenerators, key: Array) -> None:
        self.tree, self.generators, self.keys = tree, generators, _keys(key)
        self.sizes = np.asarray(sizes(tree))
        # Each column and each child has an offset in the stream of the node that owns it.
        self.owners = np.array([*tree.column_nodes, *tree.parents[1:]])
        self.offsets, used = np.zeros_like(self.owners), np.zeros_like(self.sizes)
        for item, length in enumerate([1] * tree.dim + self.sizes[1:].tolist()):
            self.offsets[item] = used[self.owners[item]]
            used[self.owners[item]] += length
        self.node_offsets = np.append(0, self.offsets[tree.dim :])

    def draw(self, num_rows: int) -> LeafValues:
        """Draw the root's stream, pass it down the tree, and return log t as (columns, rows)."""
        root = plan(Outline.of(self.tree.parents, self.tree.column_nodes), self.generators.group_of)
        source = log_exponentials(next(self.keys), (root.degree, 1, num_rows))
        stream = self._enter(root, None, source)
        # Each stack is compiled separately, and a ragged or deep tree has one for every few nodes.
        # One loop over the nodes then compiles faster.
        num_stacks = len(list(root.walk()))
        if self.generators.have_one_formula and num_stacks > max(4, self.tree.num_nodes / 8):
            return self._node_by_node(stream[:, 0])
        columns, values = zip(*self._stack_by_stack(root, stream), strict=True)
        return jnp.concatenate(values)[np.argsort(np.concatenate(columns))]

    def _stack_by_stack(
        self, stack: Stack, stream: Stream
    ) -> Iterator[tuple[np.ndarray, LeafValues]]:
        """Yield (columns, their log t) for a stack and each one below it, given its stream."""
        columns, owners = np.nonzero(np.equal.outer(self.tree.column_nodes, stack.nodes))
        yield columns, stream[self.offsets[columns], owners]
        for child in stack.children:
            run = np.minimum(np.arange(child.degree)[:, None], child.sizes - 1)
            owners = child.siblings.owners
            source = stream[self.node_offsets[child.nodes] + run, owners]
            parent = self.generators.pick(stack.nodes[owners])
            yield from self._stack_by_stack(child, self._enter(child, parent, source))

    def _enter(self, stack: Stack, parent: Generator | None, source: Stream) -> Stream:
        """Return the stream of a stack's nodes, given ``source``, their runs of their parents'."""
        restarts = self._restarts(stack.nodes, stack.degree)
        return through_edge(self.keys, parent, self.generators.pick(stack.nodes), source, restarts)

    def _node_by_node(self, stream: Annotated[Array, "arrivals rows"]) -> LeafValues:
        """Return every column's log t, given the root's stream, by one loop over the other nodes.

        Each node in turn replaces its run of the stream with its own waiting times. The nodes must
        all be of one kind, and each is padded to one of a few lengths.
        """
        tree, generators = self.tree, self.generators.as_one_group()
        nodes, starts = np.arange(1, tree.num_nodes), self.node_offsets.copy()
        for node in nodes:
            starts[node] += starts[tree.parents[node]]
        lengths: list[int] = []
        for size in sorted(self.sizes[nodes], reverse=True):
            if not lengths or _MOST_PADDING * max(size, 2) < lengths[0]:
                lengths.insert(0, int(size))

        def replace_run(length: int, stream: Array, step: tuple) -> Array:
            """Map one node's run, padded to ``length``, across its edge, and write it back."""
            key, start, size, restarts, ends = step
            parent, child = jax.tree.map(lambda x: x[None], ends)
            run = jnp.arange(length)
            source = stream[start + jnp.minimum(run, size - 1), None]
            own = through_edge(_keys(key), parent, child, source, restarts[:length, None])
            return stream.at[jnp.where(run < size, start + run, tree.dim)].set(
                own[:, 0], mode="drop"
            )

        def advance(stream: Array, step: tuple) -> tuple[Array, None]:
            branches = [partial(replace_run, length) for length in lengths]
            return lax.switch(step[0], branches, stream, step[1]), None

        steps = (
            jax.random.split(next(self.keys), len(nodes)),
            starts[nodes],
            self.sizes[nodes],
            self._restarts(nodes, lengths[-1]).T,
            (generators.pick(np.array(tree.parents[1:])), generators.pick(nodes)),
        )
        stream, _ = lax.scan(advance, stream, (np.searchsorted(lengths, self.sizes[nodes]), steps))
        return stream[(starts[self.owners] + self.offsets)[: tree.dim]]

    def _restarts(self, nodes: np.ndarray, length: int) -> Restarts:
        """Mark the positions in these nodes' streams at which a leaf's or a child's run starts."""
        return np.array([np.isin(range(length), self.offsets[self.owners == n]) for n in nodes]).T


def _keys(key: Array) -> Iterator[Array]:
    """Return an endless iterator of independent random keys that are derived from ``key``."""
    return (jax.random.fold_in(key, i) for i in count())
