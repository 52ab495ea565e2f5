"""The nested copula and its mixed derivatives: leaves, then edges, then the root."""

import math
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nac.generators import edges
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel import contraction, tree_circuit
from numpyro_nac.kernel.layout import Outline, Segments, pick
from numpyro_nac.kernel.row_blocks import as_rows, map_rows
from numpyro_nac.kernel.shapes import Batched, CellValues, LeafValues, RowValues
from numpyro_nac.kernel.tree_circuit import Batch
from numpyro_nac.likelihood import upward_pass
from numpyro_nac.likelihood.design import Design, choose
from numpyro_nac.likelihood.upward_pass import Leaves
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.numerics.rounding import most_drift
from numpyro_nac.tree import Tree

Scale = Literal["log u", "loglog u", "log t"]
"""What the cells hold. A cell is left out by u = 1, which is t = 0."""


def log_copula_derivative(
    tree: Tree, generators: NodeGenerators, levels: CellValues, observed: CellValues, scale: Scale
) -> Batched:
    """The log of the copula at u, differentiated once in each observed cell.

    log u spares a logarithm and an exponential, if 1 - u cannot underflow. Leading axes broadcast.
    """
    return _log_derivative(tree, generators, levels, observed, scale)


def log_argument_derivative(
    tree: Tree, generators: NodeGenerators, log_t: CellValues, observed: CellValues
) -> Batched:
    """The same for cells given as log t, and differentiated in -t, where t = psi^-1(u)."""
    return _log_derivative(tree, generators, log_t, observed, "log t")


def may_cancel(tree: Tree, generators: NodeGenerators) -> bool:
    """Whether any series comes from a formula or from a subtraction, and so needs a check."""
    pairs = generators.pairs(tree)
    return not (generators.are_exact and all(edges.has_closed_form(*pair) for pair in pairs))


def has_cancelled(result: Batched, log_jacobian: Batched, hazard: Batched) -> Batched:
    """Whether the leaves' log |dt/du|, which grows with theta, has swamped the result.

    The row's hazard, -log u, sets the scale too, since the margins' log density is that large.
    """
    scale = jnp.maximum(jnp.maximum(jnp.abs(result), hazard), 1.0)
    # The sum keeps the Jacobian's rounding, eps times its size; 8 is a safety factor.
    return 8 * jnp.finfo(result.dtype).eps * jnp.abs(log_jacobian) > most_drift(result) * scale


@jax.jit
def leaf_arguments(
    tree: Tree, generators: NodeGenerators, loglog_u: CellValues
) -> tuple[CellValues, CellValues]:
    """log t and log |dt/du| of each cell. A cell that is left out has t = 0."""
    present = loglog_u != -jnp.inf
    log_t, log_slope = generators.map_columns(
        tree,
        lambda generator, cells: generator.invert_level(Level.from_loglog(cells)),
        jnp.where(present, loglog_u, -1.0),
    )
    return jnp.where(present, log_t, -jnp.inf), log_slope


@partial(jax.jit, static_argnames="scale")
def _log_derivative(
    tree: Tree,
    generators: NodeGenerators,
    cells: CellValues,
    observed: CellValues,
    scale: Scale,
) -> Batched:
    shape = jnp.broadcast_shapes(generators.batch_shape, cells.shape[:-1], observed.shape[:-1])
    if math.prod(shape) == 0:
        return jnp.zeros(shape, cells.dtype)
    design = choose(tree, generators, math.prod(shape))
    return map_rows(
        partial(_block, tree, design, math.prod(generators.batch_shape) == 1, scale),
        design.block_size,
        jax.tree.map(lambda x: x.astype(cells.dtype), generators.as_rows(shape)),
        as_rows(cells, shape),
        as_rows(observed, shape),
    ).reshape(shape)


class _Sums(NamedTuple):
    """All that a row's cells hand to the nodes."""

    leaves: dict[int, Leaves]
    """By group."""
    log_jacobian: RowValues


def _block(
    tree: Tree,
    design: Design,
    shared: bool,
    scale: Scale,
    generators: NodeGenerators,
    cells: LeafValues,
    observed: LeafValues,
) -> RowValues:
    """The log derivative of each row of a block: -inf if it is negative, NaN if digits are lost.

    ``shared`` says that all rows have the same parameters.
    """
    generators = generators.by_node()
    at_leaves = generators.as_one_group() if design.loops_over_nodes else generators
    sums, rough_sums = _sum_leaves(tree, scale, at_leaves, cells, observed)
    result, is_negative, log_cdf = _from_leaves(design, shared, generators, sums)
    is_kept = jnp.ones_like(is_negative)
    if may_cancel(tree, generators) and not generators.are_noisy:
        rough = generators.with_noise(), lax.stop_gradient(rough_sums)
        again, is_negative_again, _ = _from_leaves(design, shared, *rough)
        is_kept = jnp.abs(again - result) < most_drift(result) * jnp.maximum(jnp.abs(result), 1.0)
        is_kept = (is_kept | (again == result)) & (is_negative == is_negative_again)
    if scale != "log t":
        # In shares only the gradient cancels, and it is kept while it has three digits: in float64,
        # the factor moves the limit to where eps times the size is about 1e-3.
        size = 5e-5 * _log_units(sums.leaves[0]) if generators.use_relative_t else sums.log_jacobian
        is_kept &= ~has_cancelled(result, size, -log_cdf)
    # Added, and not selected, or XLA would repeat these tests all through the gradient.
    return result + jnp.where(is_kept, jnp.where(is_negative, -jnp.inf, 0.0), jnp.nan)


def _sum_leaves(
    tree: Tree,
    scale: Scale,
    generators: NodeGenerators,
    cells: LeafValues,
    observed: LeafValues,
) -> list[_Sums]:
    """The leaves' sums by node: once as they are, and once roughened."""
    column_nodes, sums = np.array(tree.column_nodes), [_Sums({}, jnp.zeros_like(cells[0]))] * 2
    are_levels = scale != "log t"
    for group in np.unique(np.take(generators.group_of, column_nodes)).tolist():
        columns = np.flatnonzero(np.take(generators.group_of, column_nodes) == group)
        generator, owners = generators.locate(column_nodes[columns])
        segments = Segments(owners, len(generators.members(group)))
        own, seen = pick(cells, columns), pick(observed, columns)
        count = segments.sum(seen.astype(cells.dtype))
        if are_levels:
            both = generator.sum_leaves_twice(segments, _as_level(own, scale), seen, count)
        else:
            both = [(segments.log_sum(own), jnp.zeros_like(cells[0]))] * 2
        # The Jacobian must be in the units that the nodes work in.
        to_units = int(are_levels and generator.uses_relative_t) - int(generators.use_relative_t)
        for run, (log_t, log_slopes) in enumerate(both):
            leaves = Leaves(log_t, count)
            log_slopes += to_units * _log_units(leaves) if to_units else 0.0
            sums[run] = _Sums(
                sums[run].leaves | {group: leaves}, sums[run].log_jacobian + log_slopes
            )
    return sums


def _as_level(cells: LeafValues, scale: Scale) -> Level:
    if scale == "loglog u":
        return Level.from_loglog(cells)
    # The inner ``where`` keeps the gradient of a cell that is left out finite.
    loglog_u = jnp.log(jnp.where(cells == 0, 1.0, -cells))
    return Level(cells, jnp.where(cells == 0, -jnp.inf, loglog_u))


def _log_units(leaves: Leaves) -> RowValues:
    """The log of the product, over the observed leaves, of their node's sum of t."""
    log_t, count = leaves
    return jnp.sum(count * jnp.where(count > 0, log_t, 0.0), axis=0)


def _from_leaves(
    design: Design, shared: bool, generators: NodeGenerators, sums: _Sums
) -> tuple[RowValues, RowValues, RowValues]:
    """The log of the derivative's size, whether it is negative, and the log of the copula."""
    if design.loops_over_nodes:
        leaves = sums.leaves[0]  # one group, with every node
        log_psi, batches, log_shares = upward_pass.by_node_loop(design.outline, generators, leaves)
    else:
        log_psi, node, log_shares = upward_pass.by_stacks(design.root, generators, sums.leaves)
        batches = [Batch(n.stack.nodes, n.stack.degree, n.slopes) for n in node.walk()]
        leaves = _for_every_node(design.outline, generators, sums.leaves)
    if design.uses_circuit:
        counts = leaves.num_observed
        result, is_negative = tree_circuit.log_mixed_derivative(
            design.outline, batches, counts, log_psi
        )
    else:
        result, is_negative = contraction.log_mixed_derivative(node, log_psi, shared)
    return result + log_shares + sums.log_jacobian, is_negative, log_psi[0]


def _for_every_node(
    outline: Outline, generators: NodeGenerators, leaves: dict[int, Leaves]
) -> Leaves:
    """The groups' sums in node order."""
    positions = np.zeros(len(outline.parents), int)
    members = np.concatenate([generators.members(group) for group in leaves])
    positions[members] = np.arange(len(members))
    has_leaves = np.array(outline.leaves)[:, None] > 0
    log_t, count = (pick(jnp.concatenate(a), positions) for a in zip(*leaves.values(), strict=True))
    return Leaves(jnp.where(has_leaves, log_t, -jnp.inf), jnp.where(has_leaves, count, 0.0))
