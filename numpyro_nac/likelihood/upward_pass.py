"""The pass from the leaves up to the root, which finds each node's t and expands its edge there.

A node's t is the sum of its leaves' t and its children's h(t). At that point the kernel needs the
Taylor series of the slope of the node's edge, or of psi at the root. This is step 4 of
docs/algorithm.md, and there are two ways to do it:

- ``by_stacks`` takes one stack of similar nodes at a time. It runs fastest, but its program grows
  with the tree's depth and variety.
- ``by_node_loop`` finds every t in one loop over the nodes, and then expands them all together.

Some families work in *relative t*: each node's variable is its t divided by the present value of
that t. Each term of a node's sum then enters by its *fraction* of the sum, so that the huge logs of
a large theta never meet in a subtraction.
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

# If no node's series is longer than this, all are expanded to the order of the longest.
_SHORT = 16

_Each = TypeVar("_Each")

# The generators at the upper and at the lower end of each edge.
_Ends = tuple[Generator, Generator]


class Leaves(NamedTuple):
    """The sums over each node's own leaves, as arrays of (nodes, rows).

    Attributes:
        log_t: The log of the sum of the leaves' t.
        num_observed: The number of leaves that are observed.
    """

    log_t: NodeValues
    num_observed: NodeValues


def by_stacks(
    root: Stack, generators: NodeGenerators, leaves: dict[int, Leaves]
) -> tuple[RootValues, Node, RowValues | float]:
    """Find every node's t and series, taking one stack of similar nodes at a time.

    ``leaves`` holds the leaves' sums for each group of ``generators``.

    Returns:
        log psi at the root; the root's ``Node``, which holds the series of the whole tree; and a
        term to add to the log Jacobian. In relative t that term sums, over the observed leaves, the
        log of the fraction of their node's t that its leaves supply. Otherwise it is 0.
    """

    def visit(stack: Stack, parent: Generator | None) -> tuple[Array, Node, Array | float]:
        """Process a stack and all below it, and return its log h, its node and its Jacobian term.

        At the root ``parent`` is None, and log psi takes the place of log h.
        """
        terms, owners, children, count = [], [], [], None
        log_fractions: Array | float = 0.0
        if stack.most_leaves:
            own = leaves[generators.group_of[stack.nodes[0]]]
            log_t, count = (pick(values, generators.locate(stack.nodes)[1]) for values in own)
            terms.append(log_t)
            owners.append(np.arange(len(stack.nodes)))
        for child in stack.children:
            log_h, node, below = visit(child, generators.pick(stack.nodes[child.siblings.owners]))
            terms.append(log_h)
            owners.append(child.siblings.owners)
            children.append(node)
            log_fractions += below

        segments = Segments(np.concatenate(owners), len(stack.nodes))
        log_t, fractions = segments.log_shares(jnp.concatenate(terms))
        if generators.use_relative_t:
            parts = jnp.split(fractions, np.cumsum([len(term) for term in terms[:-1]]))
            log_fractions += 0.0 if count is None else jnp.sum(count * parts.pop(0), axis=0)
            children = [
                node._replace(slopes=_rescale(node.slopes, part))
                for node, part in zip(children, parts, strict=True)
            ]
        generator, is_relative = generators.pick(stack.nodes), generators.use_relative_t
        log_value, slopes = _expand(parent, generator, log_t, stack.degree - 1, is_relative)
        return log_value, Node(stack, count, slopes, tuple(children)), log_fractions

    return visit(root, None)


def by_node_loop(
    outline: Outline, generators: NodeGenerators, leaves: Leaves
) -> tuple[RootValues, list[Batch], RowValues | float]:
    """Find every node's t in one loop over the nodes, and then expand all the edges together.

    All the edges must have one formula, and ``leaves`` must have every node, in node order. The
    results are those of ``by_stacks``, except that the series come as a list of batches of nodes,
    which is the form that the circuit takes.
    """
    parents, sizes = np.array(outline.parents), outline.sizes
    alike, is_relative = generators.as_one_group(), generators.use_relative_t
    root, below = np.split(np.arange(len(parents)), [1])
    ends = alike.pick(parents[below]), alike.pick(below)
    log_t = _sum_upwards(outline, is_relative, leaves.log_t, ends)

    log_psi, slopes = _expand(None, generators.pick(root), log_t[:1], sizes[0] - 1, is_relative)
    batches, degree = [Batch(root, int(sizes[0]), slopes)], int(sizes[below].max())
    if is_relative:
        log_h, slopes = _expand(*ends, log_t[1:], degree - 1, is_relative)
        own_fractions, fractions = _log_fractions(outline, leaves.log_t, log_h, log_t)
        batches.append(Batch(below, degree, _rescale(slopes, fractions)))
        return log_psi, batches, jnp.sum(leaves.num_observed * own_fractions, axis=0)

    # A series costs the square of its order, so the many small nodes get a lower one.
    is_small = (4 * sizes[below] <= degree) & (degree > _SHORT)
    for nodes in filter(len, (below[~is_small], below[is_small])):
        ends, degree = (alike.pick(parents[nodes]), alike.pick(nodes)), int(sizes[nodes].max())
        _, slopes = _expand(*ends, pick(log_t, nodes), degree - 1, is_relative)
        batches.append(Batch(nodes, degree, slopes))
    return log_psi, batches, 0.0


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sum_upwards(outline: Outline, is_relative: bool, own: NodeValues, ends: _Ends) -> NodeValues:
    """Return each node's log t, where t is its own leaves' sum plus its children's h(t).

    ``own`` is the log of the leaves' sums, and ``ends`` has the generators at the ends of each
    edge.
    """

    def add_edge(above: Array, log_t: Array, ends: _Ends) -> Array:
        return jnp.logaddexp(above, _log_edge(is_relative, log_t, ends))

    return _children_first(outline, add_edge, own, ends)


@_sum_upwards.defjvp
def _sum_upwards_jvp(
    outline: Outline, is_relative: bool, primals: tuple[Array, _Ends], tangents: tuple[Array, _Ends]
) -> tuple[Array, Array]:
    """Return ``_sum_upwards`` and its derivative, without differentiating through the loop.

    The change in a node's log t is the change in the log of each of its terms, weighted by that
    term's fraction of t.
    """
    # All the edges are differentiated together, which leaves only products and sums for the loop.
    (own, ends), (d_own, d_ends) = primals, tangents
    log_t = _sum_upwards(outline, is_relative, own, ends)
    log_h, pull_back = jax.vjp(partial(_log_edge, is_relative), log_t[1:], ends)
    elasticity, slopes = pull_back(jnp.ones_like(log_h))
    moves = jax.tree.map(lambda a, b: jnp.sum(a * b, axis=range(2, a.ndim)), slopes, d_ends)
    own_fractions, fractions = (
        jnp.where(terms == -jnp.inf, 0.0, jnp.exp(log_fraction))
        for terms, log_fraction in zip(
            (own, log_h), _log_fractions(outline, own, log_h, log_t), strict=True
        )
    )
    direct = fractions * sum(jax.tree.leaves(moves), jnp.zeros_like(log_h))
    sources = own_fractions * d_own + _siblings(outline).sum(direct)
    gains = fractions * elasticity
    return log_t, _children_first(outline, lambda above, d, gain: above + gain * d, sources, gains)


def _log_edge(is_relative: bool, log_t: NodeValues, ends: _Ends) -> NodeValues:
    """Return log h(t) for edges that have these generators at their ends."""
    return _expand(*ends, log_t, 0, is_relative)[0]


def _children_first(
    outline: Outline,
    update: Callable[[Array, Array, _Each], Array],
    values: NodeValues,
    each: _Each,
) -> NodeValues:
    """Fold every node's value into its parent's, from the leaves up, and return all the values.

    For each node below the root, after all its children, one compiled loop runs

        values[parent] = update(values[parent], values[node], each[node - 1])
    """

    def advance(values: Array, step: tuple[Array, Array, _Each]) -> tuple[Array, None]:
        """Fold one node's value into its parent's."""
        node, parent, own = step
        above, below = (lax.dynamic_index_in_dim(values, index) for index in (parent, node))
        updated = materialize(update(above, below, jax.tree.map(lambda x: x[None], own)))
        return lax.dynamic_update_index_in_dim(values, updated, parent, 0), None

    # In pre-order a child follows its parent, so in reverse its value is complete when it is read.
    nodes, parents = np.array([*enumerate(outline.parents)][1:], np.uint32).T
    return lax.scan(advance, values, (nodes, parents, each), reverse=True)[0]


def _siblings(outline: Outline) -> Segments:
    """Return the nodes below the root grouped by their parents, for sums over siblings."""
    return Segments(np.array(outline.parents[1:]), len(outline.parents))


def _log_fractions(
    outline: Outline, own: NodeValues, log_h: NodeValues, log_t: NodeValues
) -> tuple[NodeValues, NodeValues]:
    """Return the log of the fraction of a node's t that each of its terms supplies.

    The first result is for each node's own leaves, and the second for each edge's h(t) in its
    parent's t. A term of 0 gets the placeholder 0. A huge log t has lost its last digits, so the
    fractions are rescaled to add up to exactly one.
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
    parent: Generator | None, generator: Any, log_t: NodeValues, order: int, is_relative: bool
) -> Expansion:
    """Return the log value of an edge at t, and the Taylor series of its slope up to ``order``.

    The edge runs from ``parent`` to ``generator``. If ``parent`` is None, the function that is
    expanded is the generator's psi. A node whose cells are all left out has t = 0, and gets h = 0
    or psi = 1.
    """
    is_empty = log_t == -jnp.inf  # all the node's cells are left out
    # Any finite stand-in will do, since its value is replaced and no derivative is taken in it.
    log_t, order = jnp.where(is_empty, -3.0, log_t), int(order)
    if is_relative:
        log_value, slopes = generator.expand_relative(parent, log_t, order)
    elif parent is None:
        log_value, slopes = generator.expand_root(log_t, order)
    else:
        log_value, slopes = edges.expand_edge(parent, generator, log_t, order)
    return jnp.where(is_empty, 0.0 if parent is None else -jnp.inf, log_value), slopes


def _rescale(slopes: Slopes, log_fraction: NodeValues) -> Slopes:
    """Convert an edge's slope in relative t from the unit of its own h to that of its parent's t.

    The slope arrives as t h' / h. Multiplying it by h's fraction of the parent's t gives t h' over
    the parent's t.
    """
    (slope,) = slopes
    return (slope._replace(log_value=slope.log_value + log_fraction),)
