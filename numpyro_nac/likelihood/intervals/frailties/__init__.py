"""The mass of a box with any number of two-sided cells, as an integral over the frailties.

From the leaves up, each node multiplies the messages of its cells and children (``messages``), and
writes the product as a sum of terms (``panels``, by the ``rule``, over the ``ranges``). Each term
crosses the node's edge exactly, by the generator's own series (``crossing``). So the method never
needs a frailty's distribution, and it serves every generator.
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

# The rows of a block share their loops, so each pays for the longest range among them. So the
# rows of a batch are sorted into blocks.
_BLOCK_SIZE, _BATCH_SIZE = 8, 512
# The most that Gauss's formula adds to the error at one node. benchmarks/interval_accuracy.py
# tests it.
_ERROR_OF_A_NODE = 3e-7


@jax.jit
def log_box_mass(tree: Tree, generators: NodeGenerators, boxes: Boxes) -> tuple[Array, Array]:
    """Return each row's log mass, and an estimate of that log's absolute error."""
    generators = jax.tree.map(lambda x: x.astype(boxes.log_t.dtype), generators)
    boxes = drop_distant_ends(tree, generators, boxes)
    return map_rows_with_aux(partial(_of_batch, tree), _BATCH_SIZE, generators, boxes)


def _of_batch(tree: Tree, generators: NodeGenerators, boxes: Boxes) -> tuple[RowValues, RowValues]:
    """Do the same for a batch whose rows are last, in blocks of rows that need alike ranges."""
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
    """Return the log masses of a block whose rows are last, and how far noise moves them."""
    generators, boxes = generators.by_node(), rows_first(boxes)
    integrate = partial(_integrate, tree, root, below, ranges)
    log_mass = integrate(generators, boxes, error_scale)
    if not may_cancel(tree, generators):
        return log_mass, jnp.zeros_like(log_mass)
    rough = integrate(*lax.stop_gradient((generators.with_noise(), boxes, error_scale)))
    return log_mass, lax.stop_gradient(rough - log_mass)


def _integrate(
    tree: Tree,
    root: Rule,
    below: Rule,
    ranges: Ranges,
    generators: NodeGenerators,
    boxes: Boxes,
    error_scale: RowValues,
) -> RowValues:
    at_root = jax.tree.map(lambda x: x[0], ranges)
    cells = Cells.of(jax.tree.map(lambda x: x[0], _by_node(tree, [0], boxes)), at_root.log_top)
    sent, log_factor = None, cells.log_factor
    if tree.num_nodes > 1:
        sent, log_factors = _climb(tree, root, below, ranges, generators, boxes, error_scale)
        log_factor += log_factors.sum(axis=0)
    node = _gather(root, at_root, cells, sent, error_scale)
    return log_mean_at_root(node, root_generator(generators)) + log_factor


def _by_node(tree: Tree, nodes: list[int], boxes: Boxes) -> Boxes:
    """Return each of these nodes' own cells as (nodes, cells, rows), padded with missing cells."""
    is_own = np.equal.outer(nodes, tree.column_nodes)
    most = max(int(is_own.sum(axis=-1).max()), 1)
    columns = np.argsort(~is_own, axis=-1, kind="stable")[:, :most]
    is_cell = np.take_along_axis(is_own, columns, axis=-1)[..., None]
    missing = Boxes(-np.inf, 0.0, False, False)  # type: ignore[arg-type]
    return jax.tree.map(lambda x, no: jnp.where(is_cell, x.T[columns], no), boxes, missing)


def _gather(
    rule: Rule, ranges: Ranges, cells: Cells, sent: Message | None, error_scale: RowValues
) -> Node:
    """Join a node's own cells to what its children have sent, if it can have children."""
    series = cells.series(rule.order)
    if sent is None:
        return Node(rule, ranges, cells, cells.log_near, series, None, error_scale)
    theirs = Scaled(resize(sent.series.value, rule.order), sent.series.log_scale)
    log_near = add_logs(cells.log_near, sent.log_near)
    return Node(
        rule, ranges, cells, log_near, multiply_series(series, theirs), sent.grid, error_scale
    )


def _climb(
    tree: Tree,
    root: Rule,
    below: Rule,
    ranges: Ranges,
    generators: NodeGenerators,
    boxes: Boxes,
    error_scale: RowValues,
) -> tuple[Message, Array]:
    """Return the product of the messages of the root's children, and each node's log factor."""
    nodes, parents = list(range(1, tree.num_nodes)), np.unique(tree.parents[1:])
    is_deep = len(parents) > 1
    grids = Grids.of([root, below] if is_deep else [root], below.order, error_scale.dtype)
    # Each parent has a slot for the product of what it has been sent. The last slot stays 1.
    slots = np.full(tree.num_nodes, len(parents))
    slots[parents] = np.arange(len(parents))
    one = Message.one(jnp.zeros_like(error_scale), grids.num_points, grids.order)
    inbox = jax.tree.map(lambda x: jnp.stack([x] * (len(parents) + is_deep)), one)

    def send(inbox: Message, step: tuple[Array, Edges, Boxes, Ranges]) -> tuple[Message, Array]:
        slot, edge, own_boxes, own_ranges = step
        cells = Cells.of(own_boxes, own_ranges.log_top)
        sent = jax.tree.map(lambda x: x[slot], inbox) if is_deep else None
        node = _gather(below, own_ranges, cells, sent, error_scale)
        message = send_to_parent(node, edge, jax.tree.map(lambda x: x[edge.parent], ranges), grids)
        above = jnp.asarray(slots)[edge.parent] if is_deep else 0
        message = message.times(jax.tree.map(lambda x: x[above], inbox))
        return jax.tree.map(lambda x, y: x.at[above].set(y), inbox, message), cells.log_factor

    lower = jax.tree.map(lambda x: x[1:], ranges)
    steps = jnp.asarray(slots[1:]), Edges.of(tree, generators), _by_node(tree, nodes, boxes), lower
    # In pre-order a child follows its parent, so in reverse its message is whole when it is read.
    inbox, log_factors = lax.scan(send, inbox, steps, reverse=True)
    return jax.tree.map(lambda x: x[0], inbox), log_factors
