"""A tree's edges as the steps of one loop, so that a program's size does not grow with the tree."""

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
    """Arrays have the nodes below the root on their first axis, until a loop takes one."""

    parent: Array
    kind: Array
    ends: list[tuple[Generator, Generator]]
    """For each kind of edge, the parent's and the child's generator; stand-ins at other kinds."""

    @classmethod
    def of(cls, tree: Tree, generators: NodeGenerators) -> "Edges":
        """``generators`` has the nodes on its first axis."""
        generators = generators.as_one_group() if generators.have_one_formula else generators
        below, above = np.arange(1, tree.num_nodes), np.array(tree.parents[1:])
        pairs = np.take(generators.group_of, np.stack([above, below], axis=1))
        _, firsts, kinds = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        kinds = kinds.ravel()
        picks = [np.where(kinds == kinds[first], below - 1, first) for first in firsts]
        ends = [(generators.pick(above[p]), generators.pick(below[p])) for p in picks]
        return cls(jnp.asarray(above), jnp.asarray(kinds), ends)

    def apply(self, function: Callable[[Generator, Generator], T]) -> T:
        """Call ``function`` with the parent's and the child's generator of one edge."""
        return lax.switch(self.kind, [partial(function, *ends) for ends in self.ends])


def root_generator(generators: NodeGenerators) -> Generator:
    """Return the root's generator, with one value of each parameter for each row."""
    return jax.tree.map(lambda x: x[0], generators.pick(np.array([0])))


def expand(parent: Generator | None, child: Generator, log_t: TermValues, order: int) -> Expansion:
    """Expand the edge from ``parent`` at several points a row, or psi if there is no parent."""

    def for_terms(x: Array) -> Array:
        return jnp.broadcast_to(x[:, None], log_t.shape + x.shape[1:])

    parent, child = jax.tree.map(for_terms, (parent, child))
    if parent is None:
        return child.expand_root(log_t, order)
    return edges.expand_edge(parent, child, log_t, order)
