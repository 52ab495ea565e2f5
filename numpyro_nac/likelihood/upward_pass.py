"""From the leaves' sums to the root: each node's t, and the slopes of its edge there.

Like nodes are expanded together, as one array. ``by_stacks`` does that level by level, so its
program grows with the tree's depth and variety. ``by_node_loop`` finds every t in one loop over the
nodes, and then expands them all.

A term's *share* is the term over its node's t. With ``uses_relative_t``, each node's variable is t
over its own value, so the huge logs of a large theta never meet in a subtraction.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators import edges
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.contraction import Node
from numpyro_nac.kernel.layout import Outline, Segments, Stack, pick
from numpyro_nac.kernel.series import Slopes
from numpyro_nac.kernel.shapes import NodeValues, RootValues, RowValues
from numpyro_nac.kernel.tree_circuit import Batch
from numpyro_nac.numerics.logspace import materialize

# Series up to this degree are short enough to share the longest one's order.
_SHORT = 16

_Each = TypeVar("_Each")

# The generators at the upper and at the lower end of each edge.
_Ends = tuple[Generator, Generator]


class Leaves(NamedTuple):
    """For each node of a group: the log of its leaves' total t, and how many are observed."""

    log_t: NodeValues
    num_observed: NodeValues


def by_stacks(
    root: Stack, generators: NodeGenerators, leaves: dict[int, Leaves]
) -> tuple[RootValues, Node, RowValues | float]:
    """log psi at the root, the root's node, and the log of the observed leaves' shares, or 0."""

    def climb(stack: Stack, parent: Generator | None) -> tuple[Array, Node, Array | float]:
        terms, owners, children, count = [], [], [], None
        log_shares: Array | float = 0.0
        if stack.most_leaves:
            own = leaves[generators.group_of[stack.nodes[0]]]
            log_t, count = (pick(values, generators.locate(stack.nodes)[1]) for values in own)
            terms.append(log_t)
            owners.append(np.arange(len(stack.nodes)))
        for child in stack.children:
            log_h, node, below = climb(child, generators.pick(stack.nodes[child.siblings.owners]))
            terms.append(log_h)
            owners.append(child.siblings.owners)
            children.append(node)
            log_shares += below

        segments = Segments(np.concatenate(owners), len(stack.nodes))
        log_t, shares = segments.log_shares(jnp.concatenate(terms))
        if generators.use_relative_t:
            parts = jnp.split(shares, np.cumsum([len(term) for term in terms[:-1]]))
            log_shares += 0.0 if count is None else jnp.sum(count * parts.pop(0), axis=0)
            children = [
                node._replace(slopes=_rescale(node.slopes, part))
                for node, part in zip(children, parts, strict=True)
            ]
        generator, in_shares = generators.pick(stack.nodes), generators.use_relative_t
        log_value, slopes = _expand(parent, generator, log_t, stack.degree - 1, in_shares)
        return log_value, Node(stack, count, slopes, tuple(children)), log_shares

    return climb(root, None)


def by_node_loop(
    outline: Outline, generators: NodeGenerators, leaves: Leaves
) -> tuple[RootValues, list[Batch], RowValues | float]:
    """The same, with batches in place of the root's node. ``leaves`` has every node's."""
    parents, sizes = np.array(outline.parents), outline.sizes
    alike, in_shares = generators.as_one_group(), generators.use_relative_t
    root, below = np.split(np.arange(len(parents)), [1])
    ends = alike.pick(parents[below]), alike.pick(below)
    log_t = _sum_upwards(outline, in_shares, leaves.log_t, ends)

    log_psi, slopes = _expand(None, generators.pick(root), log_t[:1], sizes[0] - 1, in_shares)
    batches, degree = [Batch(root, int(sizes[0]), slopes)], int(sizes[below].max())
    if in_shares:
        log_h, slopes = _expand(*ends, log_t[1:], degree - 1, in_shares)
        own_shares, shares = _log_shares(outline, leaves.log_t, log_h, log_t)
        batches.append(Batch(below, degree, _rescale(slopes, shares)))
        return log_psi, batches, jnp.sum(leaves.num_observed * own_shares, axis=0)

    # A series costs the square of its order, so the many small nodes get a lower one.
    is_small = (4 * sizes[below] <= degree) & (degree > _SHORT)
    for nodes in filter(len, (below[~is_small], below[is_small])):
        ends, degree = (alike.pick(parents[nodes]), alike.pick(nodes)), int(sizes[nodes].max())
        _, slopes = _expand(*ends, pick(log_t, nodes), degree - 1, in_shares)
        batches.append(Batch(nodes, degree, slopes))
    return log_psi, batches, 0.0


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sum_upwards(outline: Outline, in_shares: bool, own: NodeValues, ends: _Ends) -> NodeValues:
    """Each node's log t, where t is its own leaves' sum plus its children's h(t)."""

    def add_edge(above: Array, log_t: Array, ends: _Ends) -> Array:
        return jnp.logaddexp(above, _log_edge(in_shares, log_t, ends))

    return _children_first(outline, add_edge, own, ends)


@_sum_upwards.defjvp
def _sum_upwards_jvp(
    outline: Outline, in_shares: bool, primals: tuple[Array, _Ends], tangents: tuple[Array, _Ends]
) -> tuple[Array, Array]:
    # Every edge is differentiated at once, which leaves only products and sums for the loop.
    (own, ends), (d_own, d_ends) = primals, tangents
    log_t = _sum_upwards(outline, in_shares, own, ends)
    log_h, pull_back = jax.vjp(partial(_log_edge, in_shares), log_t[1:], ends)
    elasticity, slopes = pull_back(jnp.ones_like(log_h))
    moves = jax.tree.map(lambda a, b: jnp.sum(a * b, axis=range(2, a.ndim)), slopes, d_ends)
    own_shares, shares = (
        jnp.where(terms == -jnp.inf, 0.0, jnp.exp(log_share))
        for terms, log_share in zip(
            (own, log_h), _log_shares(outline, own, log_h, log_t), strict=True
        )
    )
    direct = shares * sum(jax.tree.leaves(moves), jnp.zeros_like(log_h))
    sources = own_shares * d_own + _siblings(outline).sum(direct)
    gains = shares * elasticity
    return log_t, _children_first(outline, lambda above, d, gain: above + gain * d, sources, gains)


def _log_edge(in_shares: bool, log_t: NodeValues, ends: _Ends) -> NodeValues:
    return _expand(*ends, log_t, 0, in_shares)[0]


def _children_first(
    outline: Outline,
    update: Callable[[Array, Array, _Each], Array],
    values: NodeValues,
    each: _Each,
) -> NodeValues:
    """values[parent] = update(values[parent], values[node], each[node - 1]), from the last node."""

    def advance(values: Array, step: tuple[Array, Array, _Each]) -> tuple[Array, None]:
        node, parent, own = step
        above, below = (lax.dynamic_index_in_dim(values, index) for index in (parent, node))
        updated = materialize(update(above, below, jax.tree.map(lambda x: x[None], own)))
        return lax.dynamic_update_index_in_dim(values, updated, parent, 0), None

    # In pre-order a child follows its parent, so in reverse its value is complete when it is read.
    nodes, parents = np.array([*enumerate(outline.parents)][1:], np.uint32).T
    return lax.scan(advance, values, (nodes, parents, each), reverse=True)[0]


def _siblings(outline: Outline) -> Segments:
    return Segments(np.array(outline.parents[1:]), len(outline.parents))


def _log_shares(
    outline: Outline, own: NodeValues, log_h: NodeValues, log_t: NodeValues
) -> tuple[NodeValues, NodeValues]:
    """The own leaves' and each edge's log share of their node's t; 0 for a term of -inf.

    A huge log t has lost its last digits, so the shares are scaled to add up to one.
    """
    siblings, is_empty = _siblings(outline), log_t == -jnp.inf
    top = jnp.where(is_empty, 0.0, lax.stop_gradient(log_t))
    own_offset, offset = own - top, log_h - pick(top, siblings.owners)
    log_total = jnp.log(
        jnp.where(is_empty, 1.0, jnp.exp(own_offset) + siblings.sum(jnp.exp(offset)))
    )
    return (
        jnp.where(own == -jnp.inf, 0.0, own_offset - log_total),
        jnp.where(log_h == -jnp.inf, 0.0, offset - pick(log_total, siblings.owners)),
    )


def _expand(
    parent: Generator | None, generator: Any, log_t: NodeValues, order: int, in_shares: bool
) -> Expansion:
    """The edge from ``parent``, or psi if there is none."""
    is_empty = log_t == -jnp.inf  # all the node's cells are left out
    # Any finite stand-in will do, since its value is replaced and no derivative is taken in it.
    log_t, order = jnp.where(is_empty, -3.0, log_t), int(order)
    if in_shares:
        log_value, slopes = generator.expand_relative(parent, log_t, order)
    elif parent is None:
        log_value, slopes = generator.expand_root(log_t, order)
    else:
        log_value, slopes = edges.expand_edge(parent, generator, log_t, order)
    return jnp.where(is_empty, 0.0 if parent is None else -jnp.inf, log_value), slopes


def _rescale(slopes: Slopes, log_share: NodeValues) -> Slopes:
    """Turn t h' / h into t h' over the parent's t, given h's share of that."""
    (slope,) = slopes
    return (slope._replace(log_value=slope.log_value + log_share),)
