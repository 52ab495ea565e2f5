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
Expand = Callable[[TermValues, int], Expansion]
"""From log t and an order to an edge's expansion there, or the root's."""


class Edges(NamedTuple):
    """Arrays have the nodes below the root on their first axis, until a loop takes one."""

    parent: Array
    kind: Array
    ends: list[tuple[Generator, Generator]]
    """For each kind of edge, the parent's and the child's generator; stand-ins at other kinds."""

    @classmethod
    def of(cls, tree: Tree, generators: NodeGenerators) -> "Edges":
        """``generators`` has the nodes on its first axis."""
        generators = generators.as_one_group() if generators.are_alike else generators
        below, above = np.arange(1, tree.num_nodes), np.array(tree.parents[1:])
        pairs = np.take(generators.group_of, np.stack([above, below], axis=1))
        _, firsts, kinds = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        kinds = kinds.ravel()
        picks = [np.where(kinds == kinds[first], below - 1, first) for first in firsts]
        ends = [(generators.pick(above[p]), generators.pick(below[p])) for p in picks]
        return cls(jnp.asarray(above), jnp.asarray(kinds), ends)

    def apply(self, function: Callable[[Expand], T]) -> T:
        """``function`` of one edge's expansion."""
        branches = [partial(function, partial(_expand_edge, *ends)) for ends in self.ends]
        return lax.switch(self.kind, branches)


def root_expansion(generators: NodeGenerators) -> Expand:
    root = jax.tree.map(lambda x: x[0], generators.pick(np.array([0])))
    return lambda log_t, order: _for_terms(root, log_t).expand_root(log_t, order)


def _expand_edge(parent: Generator, child: Generator, log_t: TermValues, order: int) -> Expansion:
    return edges.expand_edge(_for_terms(parent, log_t), _for_terms(child, log_t), log_t, order)


def _for_terms(generator: Generator, like: TermValues) -> Generator:
    return jax.tree.map(lambda x: jnp.broadcast_to(x[:, None], like.shape + x.shape[1:]), generator)
