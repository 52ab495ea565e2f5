"""The nested copula, differentiated once in each observed cell: steps 3 to 7 of docs/algorithm.md.

This module takes the rows in blocks. For each block it turns the cells into t and sums them by
node, calls ``upward_pass`` for every node's t and series, and hands those to the kernel, which
combines them into the derivative. It then checks that the result has kept its accuracy.

A cell that is not observed stands for the event U <= u. So u = 1, which is t = 0, says nothing, and
that is how a missing cell is *left out*.
"""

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
"""The form in which cells are given: as log u, as log(-log u), or as log t for t = psi^-1(u)."""


def log_copula_derivative(
    tree: Tree, generators: NodeGenerators, levels: CellValues, observed: CellValues, scale: Scale
) -> Batched:
    """Return the log of the copula's CDF, differentiated once in each observed cell.

    This is the copula's log density if every cell is observed, and its log CDF if none is.

    Args:
        tree: The grouping of the columns.
        generators: The nodes' generators.
        levels: Each cell's u, in the form that ``scale`` names. The columns are on the last axis,
            and the other axes broadcast against ``observed`` and the generators.
        observed: The cells in which to differentiate.
        scale: "loglog u" is safe for any u. "log u" saves a logarithm and an exponential, and suits
            callers who know that 1 - u cannot underflow.

    Returns:
        One number for each row. It is -inf if the derivative is negative, which means that the
        model is invalid, and NaN if it could not be computed accurately.
    """
    return _log_derivative(tree, generators, levels, observed, scale)


def log_argument_derivative(
    tree: Tree, generators: NodeGenerators, log_t: CellValues, observed: CellValues
) -> Batched:
    """Return the log of the copula's CDF, differentiated in -t in each observed cell.

    This is ``log_copula_derivative`` for cells that are given as log t, where t = psi^-1(u), and
    without the factors |dt/du|. It serves code that works in t, such as sums over corners.
    """
    return _log_derivative(tree, generators, log_t, observed, "log t")


def may_cancel(tree: Tree, generators: NodeGenerators) -> bool:
    """Return whether this tree's series may lose digits, so that a result must be checked.

    That is so if any generator is a user's formula, or if any edge has no closed form. The check is
    to compute the result again with added noise, and see how far it moves.
    """
    pairs = generators.pairs(tree)
    return not (generators.are_exact and all(edges.has_closed_form(*pair) for pair in pairs))


def has_cancelled(result: Batched, log_jacobian: Batched, hazard: Batched) -> Batched:
    """Mark the rows whose log-likelihood has been swamped by the rounding of its log Jacobian.

    The log Jacobian, the sum of log |dt/du|, grows with theta and cancels against the root's term.
    Its rounding is compared with the size of ``result``, or with the row's hazard -log u if that is
    larger, since the margins' log density is then that large too.
    """
    scale = jnp.maximum(jnp.maximum(jnp.abs(result), hazard), 1.0)
    # The sum inherits the Jacobian's rounding error, which is eps times its size. The 8 is a safety
    # factor.
    return 8 * jnp.finfo(result.dtype).eps * jnp.abs(log_jacobian) > most_drift(result) * scale


@jax.jit
def leaf_arguments(
    tree: Tree, generators: NodeGenerators, loglog_u: CellValues
) -> tuple[CellValues, CellValues]:
    """Return log t and log |dt/du| for each cell, where t = psi^-1(u) under the cell's own node.

    The cells are given as log(-log u). One that is left out gets log t = -inf, and a finite but
    meaningless slope.
    """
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
    """Flatten the rows, and compute the log of the copula's derivative for them block by block.

    This is the compiled body of ``log_copula_derivative`` and ``log_argument_derivative``.
    """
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
    """The sums over a block's cells, which are all that the rest of the computation needs."""

    leaves: dict[int, Leaves]
    """The leaves' sums for each node, by the number of the nodes' group in ``NodeGenerators``."""
    log_jacobian: RowValues
    """Each row's sum of log |dt/du| over its observed cells, with t in the nodes' own units."""


def _block(
    tree: Tree,
    design: Design,
    shared: bool,
    scale: Scale,
    generators: NodeGenerators,
    cells: LeafValues,
    observed: LeafValues,
) -> RowValues:
    """Return the log of the copula's derivative for one block of rows, which are on the last axis.

    A row gets -inf if its derivative is negative, and NaN if a check finds that it has lost its
    accuracy. ``shared`` says whether all the rows have the same parameters.
    """
    generators = generators.by_node()
    at_leaves = generators.as_one_group() if design.loops_over_nodes else generators
    sums, noisy_sums = _sum_leaves(tree, scale, at_leaves, cells, observed)
    result, is_negative, log_cdf = _from_leaves(design, shared, generators, sums)
    is_kept = jnp.ones_like(is_negative)
    if may_cancel(tree, generators) and not generators.are_noisy:
        noisy = generators.with_noise(), lax.stop_gradient(noisy_sums)
        again, is_negative_again, _ = _from_leaves(design, shared, *noisy)
        is_kept = jnp.abs(again - result) < most_drift(result) * jnp.maximum(jnp.abs(result), 1.0)
        is_kept = (is_kept | (again == result)) & (is_negative == is_negative_again)
    if scale != "log t":
        # In relative t the value does not cancel, but the gradient does. We keep the row while its
        # gradient has three digits: in float64, the factor of 5e-5 moves the limit to where eps
        # times the size is about 1e-3.
        size = 5e-5 * _log_units(sums.leaves[0]) if generators.use_relative_t else sums.log_jacobian
        is_kept &= ~has_cancelled(result, size, -log_cdf)
    # The marker is added to the result. With a ``where`` around the result, XLA would repeat these
    # tests all through the gradient.
    return result + jnp.where(is_kept, jnp.where(is_negative, -jnp.inf, 0.0), jnp.nan)


def _sum_leaves(
    tree: Tree,
    scale: Scale,
    generators: NodeGenerators,
    cells: LeafValues,
    observed: LeafValues,
) -> list[_Sums]:
    """Turn each cell into its t, and sum the t and count the observed cells of each node.

    The result is a list of two such sums. The second is computed with added noise, for the check of
    accuracy. Under a built-in family the two are the same.
    """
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
        # A family may give its Jacobian in relative t. Convert it to the units that this tree uses.
        to_units = int(are_levels and generator.uses_relative_t) - int(generators.use_relative_t)
        for run, (log_t, log_slopes) in enumerate(both):
            leaves = Leaves(log_t, count)
            log_slopes += to_units * _log_units(leaves) if to_units else 0.0
            sums[run] = _Sums(
                sums[run].leaves | {group: leaves}, sums[run].log_jacobian + log_slopes
            )
    return sums


def _as_level(cells: LeafValues, scale: Scale) -> Level:
    """Return cells that hold log u or log(-log u) as a ``Level``, which has both."""
    if scale == "loglog u":
        return Level.from_loglog(cells)
    # The inner ``where`` keeps the gradient of a cell that is left out finite.
    loglog_u = jnp.log(jnp.where(cells == 0, 1.0, -cells))
    return Level(cells, jnp.where(cells == 0, -jnp.inf, loglog_u))


def _log_units(leaves: Leaves) -> RowValues:
    """Return the log of the factor that converts a row's Jacobian from relative t to plain t.

    The factor is the product, over the observed leaves, of the sum of t over their node's leaves.
    """
    log_t, count = leaves
    return jnp.sum(count * jnp.where(count > 0, log_t, 0.0), axis=0)


def _from_leaves(
    design: Design, shared: bool, generators: NodeGenerators, sums: _Sums
) -> tuple[RowValues, RowValues, RowValues]:
    """Go from the leaves' sums up to the root, and return the copula's derivative in each row.

    Returns:
        The log of the derivative's absolute value, with its Jacobian; whether the derivative is
        negative; and the log of the copula itself.
    """
    if design.loops_over_nodes:
        leaves = sums.leaves[0]  # one group, with every node
        log_psi, batches, log_fractions = upward_pass.by_node_loop(
            design.outline, generators, leaves
        )
    else:
        log_psi, node, log_fractions = upward_pass.by_stacks(design.root, generators, sums.leaves)
        batches = [Batch(n.stack.nodes, n.stack.degree, n.slopes) for n in node.walk()]
        leaves = _for_every_node(design.outline, generators, sums.leaves)
    if design.uses_circuit:
        counts = leaves.num_observed
        result, is_negative = tree_circuit.log_mixed_derivative(
            design.outline, batches, counts, log_psi
        )
    else:
        result, is_negative = contraction.log_mixed_derivative(node, log_psi, shared)
    return result + log_fractions + sums.log_jacobian, is_negative, log_psi[0]


def _for_every_node(
    outline: Outline, generators: NodeGenerators, leaves: dict[int, Leaves]
) -> Leaves:
    """Merge the groups' sums into one ``Leaves`` that has every node of the tree, in node order.

    A node with no leaves of its own gets t = 0 and a count of 0.
    """
    positions = np.zeros(len(outline.parents), int)
    members = np.concatenate([generators.members(group) for group in leaves])
    positions[members] = np.arange(len(members))
    has_leaves = np.array(outline.leaves)[:, None] > 0
    log_t, count = (pick(jnp.concatenate(a), positions) for a in zip(*leaves.values(), strict=True))
    return Leaves(jnp.where(has_leaves, log_t, -jnp.inf), jnp.where(has_leaves, count, 0.0))
