"""The mass of a box with any number of two-sided cells, as an integral over the nodes' frailties.

Given its frailty V, a node's cells and children are independent. The likelihood of all the cells
below the node, as a function of V, is the node's *message*. From the leaves up, each node:

1. multiplies the messages of its cells and its children (``messages``);
2. writes that product as a sum of terms of the form polynomial(V) exp(-x V) (``panels``), by a
   quadrature ``rule``, over the ``ranges`` of x that matter;
3. takes each term's mean given the parent's frailty, which is exact by the generator's own series
   (``crossing``). At the root, this mean is the box's mass.

The method never needs the distribution of a frailty, so it serves every generator.

In this module, ``root`` is the quadrature rule of the root, and ``below`` that of all other nodes.
``error_scale`` is an array of zeros that multiplies each estimated error on its way into the
result. So the result is unchanged, and its derivative in ``error_scale`` is the errors' effect.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.censoring.boxes import Boxes
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.polynomial import resize
from numpyro_nac.kernel.row_blocks import map_rows_with_aux, map_rows_with_slope, rows_first
from numpyro_nac.kernel.shapes import RowValues
from numpyro_nac.kernel.variable_loop import Scaled
from numpyro_nac.likelihood.copula import may_cancel
from numpyro_nac.likelihood.intervals.frailties.crossing import (
    Grids,
    log_mean_at_root,
    send_to_parent,
)
from numpyro_nac.likelihood.intervals.frailties.edge_loop import Edges, root_generator
from numpyro_nac.likelihood.intervals.frailties.messages import (
    Cells,
    Message,
    add_logs,
    multiply_series,
)
from numpyro_nac.likelihood.intervals.frailties.panels import Node
from numpyro_nac.likelihood.intervals.frailties.ranges import (
    Ranges,
    drop_distant_ends,
    find_ranges,
    follow_parameters,
)
from numpyro_nac.likelihood.intervals.frailties.rule import Rule, design_rule
from numpyro_nac.numerics.rounding import error_from_drift
from numpyro_nac.tree import Tree, sizes

# The rows of a block share their loops, so each pays for the longest range among them. We therefore
# sort the rows of each batch by their ranges, before cutting the batch into blocks.
_BLOCK_SIZE, _BATCH_SIZE = 8, 512
# The most error that Gauss's formula adds at one node. benchmarks/interval_accuracy.py tests this
# bound.
_ERROR_OF_A_NODE = 3e-7


@jax.jit
def log_box_mass(tree: Tree, generators: NodeGenerators, boxes: Boxes) -> tuple[Array, Array]:
    """Return each row's log mass, and an estimate of that log's absolute error.

    The boxes have the shape (rows, columns), and the generators have one axis of rows.
    """
    generators = jax.tree.map(lambda x: x.astype(boxes.log_t.dtype), generators)
    boxes = drop_distant_ends(tree, generators, boxes)
    return map_rows_with_aux(partial(_of_batch, tree), _BATCH_SIZE, generators, boxes)


def _of_batch(tree: Tree, generators: NodeGenerators, boxes: Boxes) -> tuple[RowValues, RowValues]:
    """Return the log masses and errors of one batch of rows, which lie on the arrays' last axis.

    This finds the range that each row needs, sorts the rows so that similar ranges share a block,
    integrates block by block, and adds up the sources of error.
    """
    eps = float(jnp.finfo(boxes.log_t.dtype).eps)
    root = below = design_rule(tree.dim, tree.num_nodes > 1, eps)
    if tree.num_nodes > 1:  # one loop serves all the other nodes, so they share a rule
        below = design_rule(int(sizes(tree)[1:].max()), any(tree.parents[1:]), eps)
    ranges = find_ranges(tree, generators.by_node(), rows_first(boxes), root, below)
    ranges = follow_parameters(tree, generators.by_node(), ranges)
    # Unequal weights keep together the rows whose long ranges are at the same nodes.
    order = jnp.argsort(1 / np.arange(1, tree.num_nodes + 1, dtype=np.float32) @ ranges.num_panels)
    arguments = jax.tree.map(partial(_in_order, order), rows_first((ranges, generators, boxes)))
    error_scale = jnp.zeros_like(ranges.log_top[0])
    found = map_rows_with_slope(
        partial(_of_block, tree, root, below), _BLOCK_SIZE, *arguments, error_scale
    )
    log_mass, (estimated, drift) = jax.tree.map(partial(_in_order, jnp.argsort(order)), found)

    # Each product V t comes from the sum of two logs, and has their rounding.
    error = 16 * eps * (jnp.abs(log_mass) + root.order * jnp.abs(ranges.log_top).max(axis=0))
    error += _ERROR_OF_A_NODE * jnp.isfinite(ranges.log_width).sum(axis=0)
    error += jnp.abs(estimated) + error_from_drift(drift)
    return log_mass, lax.stop_gradient(jnp.where(jnp.isnan(error), jnp.inf, error))


def _in_order(order: Array, rows: Array) -> Array:
    """Return ``rows[order]`` for a permutation, with hints that spare XLA the checks of indices."""
    return rows.at[order].get(
        unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _of_block(
    tree: Tree,
    root: Rule,
    below: Rule,
    ranges: Ranges,
    generators: NodeGenerators,
    boxes: Boxes,
    error_scale: RowValues,
) -> tuple[RowValues, RowValues]:
    """Return the log masses of one block of rows, and how far added noise moves each of them.

    The rows lie on the arrays' last axis. The second result reveals rounding error in generators
    whose series may cancel. For other generators it is 0, and the integral is taken only once.
    """
    generators, boxes = generators.by_node(), rows_first(boxes)
    integrate = partial(_integrate, tree, root, below, ranges)
    log_mass = integrate(generators, boxes, error_scale)
    if not may_cancel(tree, generators):
        return log_mass, jnp.zeros_like(log_mass)
    noisy = integrate(*lax.stop_gradient((generators.with_noise(), boxes, error_scale)))
    return log_mass, lax.stop_gradient(noisy - log_mass)


def _integrate(
    tree: Tree,
    root: Rule,
    below: Rule,
    ranges: Ranges,
    generators: NodeGenerators,
    boxes: Boxes,
    error_scale: RowValues,
) -> RowValues:
    """Return each row's log mass, by passing messages up the tree and taking the root's mean."""
    at_root = jax.tree.map(lambda x: x[0], ranges)
    cells = Cells.of(jax.tree.map(lambda x: x[0], _by_node(tree, [0], boxes)), at_root.log_top)
    sent, log_factor = None, cells.log_factor
    if tree.num_nodes > 1:
        sent, log_factors = _pass_messages_up(
            tree, root, below, ranges, generators, boxes, error_scale
        )
        log_factor += log_factors.sum(axis=0)
    node = _assemble_node(root, at_root, cells, sent, error_scale)
    return log_mean_at_root(node, root_generator(generators)) + log_factor


def _by_node(tree: Tree, nodes: list[int], boxes: Boxes) -> Boxes:
    """Regroup the cells by the node that they hang from, in arrays of shape (nodes, cells, rows).

    Only the listed nodes are returned. A node with fewer cells is padded with missing ones.
    """
    is_own = np.equal.outer(nodes, tree.column_nodes)
    most = max(int(is_own.sum(axis=-1).max()), 1)
    columns = np.argsort(~is_own, axis=-1, kind="stable")[:, :most]
    is_cell = np.take_along_axis(is_own, columns, axis=-1)[..., None]
    missing = Boxes(-np.inf, 0.0, False, False)  # type: ignore[arg-type]
    return jax.tree.map(lambda x, no: jnp.where(is_cell, x.T[columns], no), boxes, missing)


def _assemble_node(
    rule: Rule, ranges: Ranges, cells: Cells, sent: Message | None, error_scale: RowValues
) -> Node:
    """Combine a node's own cells with its children's messages, ready to be written as terms.

    ``sent`` is the product of the children's messages, or None if the node can have no children.
    """
    series = cells.series(rule.order)
    if sent is None:
        return Node(rule, ranges, cells, cells.log_near, series, None, error_scale)
    theirs = Scaled(resize(sent.series.value, rule.order), sent.series.log_scale)
    log_near = add_logs(cells.log_near, sent.log_near)
    return Node(
        rule, ranges, cells, log_near, multiply_series(series, theirs), sent.grid, error_scale
    )


def _pass_messages_up(
    tree: Tree,
    root: Rule,
    below: Rule,
    ranges: Ranges,
    generators: NodeGenerators,
    boxes: Boxes,
    error_scale: RowValues,
) -> tuple[Message, Array]:
    """Send each node's message to its parent, from the leaves up, in one loop over the nodes.

    Returns:
        The product of the messages that reach the root, and for each node below the root, the log
        of the constant factor that was taken out of its message.
    """
    nodes, parents = list(range(1, tree.num_nodes)), np.unique(tree.parents[1:])
    is_deep = len(parents) > 1
    grids = Grids.of([root, below] if is_deep else [root], below.order, error_scale.dtype)
    # Each parent has a slot in the inbox, for the product of the messages that it has been sent. In
    # a deep tree, the nodes without children read one more slot, which stays 1.
    slots = np.full(tree.num_nodes, len(parents))
    slots[parents] = np.arange(len(parents))
    one = Message.one(jnp.zeros_like(error_scale), grids.num_points, grids.order)
    inbox = jax.tree.map(lambda x: jnp.stack([x] * (len(parents) + is_deep)), one)

    def send(inbox: Message, step: tuple[Array, Edges, Boxes, Ranges]) -> tuple[Message, Array]:
        """Compute one node's message, and multiply it into its parent's slot of the inbox."""
        slot, edge, own_boxes, own_ranges = step
        cells = Cells.of(own_boxes, own_ranges.log_top)
        sent = jax.tree.map(lambda x: x[slot], inbox) if is_deep else None
        node = _assemble_node(below, own_ranges, cells, sent, error_scale)
        message = send_to_parent(node, edge, jax.tree.map(lambda x: x[edge.parent], ranges), grids)
        above = jnp.asarray(slots)[edge.parent] if is_deep else 0
        message = message.times(jax.tree.map(lambda x: x[above], inbox))
        return jax.tree.map(lambda x, y: x.at[above].set(y), inbox, message), cells.log_factor

    lower = jax.tree.map(lambda x: x[1:], ranges)
    steps = jnp.asarray(slots[1:]), Edges.of(tree, generators), _by_node(tree, nodes, boxes), lower
    # In pre-order a child follows its parent. So in reverse order, a node has heard from all its
    # children before its own turn comes.
    inbox, log_factors = lax.scan(send, inbox, steps, reverse=True)
    return jax.tree.map(lambda x: x[0], inbox), log_factors
