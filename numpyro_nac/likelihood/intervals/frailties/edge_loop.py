"""Arrange a tree's edges as the steps of one loop, so that the program does not grow with the tree.

A loop's body must be the same at every step, but edges may join different families. So the edges
are sorted into *kinds*, one for each pair of families, and the body switches on the kind.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators import edges
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.transfer import TermValues
from numpyro_nac.tree import Tree

T = TypeVar("T")


class Edges(NamedTuple):
    """The edges of a tree, in a form that ``lax.scan`` can loop over.

    The first axis of each array runs over the nodes below the root, each of which has one edge to
    its parent. Inside the loop that axis is gone, and the object describes a single edge.
    """

    parent: Array
    """The number of the node at the edge's upper end."""
    kind: Array
    """The edge's index into ``ends``."""
    ends: list[tuple[Generator, Generator]]
    """The parent's and the child's generator for each kind, with stand-ins at other kinds' edges.
    """

    @classmethod
    def of(cls, tree: Tree, generators: NodeGenerators) -> "Edges":
        """Collect a tree's edges, from generators that have the nodes on their first axis."""
        generators = generators.as_one_group() if generators.have_one_formula else generators
        below, above = np.arange(1, tree.num_nodes), np.array(tree.parents[1:])
        pairs = np.take(generators.group_of, np.stack([above, below], axis=1))
        _, firsts, kinds = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        kinds = kinds.ravel()
        picks = [np.where(kinds == kinds[first], below - 1, first) for first in firsts]
        ends = [(generators.pick(above[p]), generators.pick(below[p])) for p in picks]
        return cls(jnp.asarray(above), jnp.asarray(kinds), ends)

    def apply(self, function: Callable[[Generator, Generator], T]) -> T:
        """Inside the loop, return ``function(parent, child)`` for the current edge's generators."""
        return lax.switch(self.kind, [partial(function, *ends) for ends in self.ends])


def root_generator(generators: NodeGenerators) -> Generator:
    """Return the root's generator, with one value of each parameter for each row."""
    return jax.tree.map(lambda x: x[0], generators.pick(np.array([0])))


def expand(parent: Generator | None, child: Generator, log_t: TermValues, order: int) -> Expansion:
    """Return the log value and the slope's series of an edge, at several points in each row.

    The edge runs from ``parent`` to ``child``. If ``parent`` is None, the function that is expanded
    is the child's psi. ``log_t`` has the shape (rows, points), and the parameters vary by row.
    """

    def for_terms(x: Array) -> Array:
        return jnp.broadcast_to(x[:, None], log_t.shape + x.shape[1:])

    parent, child = jax.tree.map(for_terms, (parent, child))
    if parent is None:
        return child.expand_root(log_t, order)
    return edges.expand_edge(parent, child, log_t, order)
