"""Choose a method for each row that has two-sided cells, and compute the row's mass by it.

With k such cells, a sum over the corners costs as much as 2^k fully observed rows. An integral over
the frailties costs several hundred, whatever k is. So a row with few such cells is summed, and any
other is integrated. Independent cells need neither method, since their masses multiply.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.censoring.boxes import Boxes
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.jax_utils.eager import is_staged
from numpyro_nac.kernel.row_blocks import map_rows_with_aux, rows_first
from numpyro_nac.likelihood.intervals import corners, frailties
from numpyro_nac.likelihood.limits import MOST_COLUMNS_FOR_FRAILTIES
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.tree import Tree

# Up to this many two-sided cells, corners are the cheaper method.
_FEW = 8
# The corners of all rows are held in memory together if they have at most _MOST_CELLS_AT_ONCE cells
# in all. Otherwise that is done only for rows with at most _VERY_FEW two-sided cells.
_VERY_FEW, _MOST_CELLS_AT_ONCE = 3, 2**21
# The other rows that go by corners are summed this many at a time.
_BLOCK_SIZE = 8


def log_box_mass(
    tree: Tree, generators: NodeGenerators, boxes: Boxes, counts: np.ndarray
) -> tuple[Array, Array]:
    """Return the log of the copula's mass on each row's box, and an estimate of that log's error.

    The mass is a density in t in the observed cells, so the caller must add their log |dt/du|.
    ``generators`` has one axis of rows, whose length is 1 if all rows have the same parameters.
    ``counts`` has each row's number of two-sided cells, or a bound on it.
    """
    if generators.are_independent:
        return _log_product(boxes)
    is_integrated = (counts > _FEW) & (tree.dim <= MOST_COLUMNS_FOR_FRAILTIES)
    # Compiling a second method doubles the wait. If most rows must be integrated, it is cheaper to
    # integrate them all.
    if np.mean(is_integrated) > 0.5:
        return frailties.log_box_mass(tree, generators, boxes)
    is_at_once = counts <= _FEW
    if np.sum(2.0 ** counts[is_at_once]) * tree.dim > _MOST_CELLS_AT_ONCE:
        is_at_once &= counts <= _VERY_FEW
    if is_at_once.all():
        return corners.log_box_mass(tree, generators, boxes, counts)

    def log_mass_of(rows: np.ndarray) -> tuple[Array, Array]:
        """Return the log masses and errors of these rows, which all take the same method."""
        own = _take(generators, boxes, rows) if np.ptp(counts) else (generators, boxes)
        if is_at_once[rows[0]]:
            return corners.log_box_mass(tree, *own, counts[rows])
        if is_integrated[rows[0]]:
            return frailties.log_box_mass(tree, *own)
        return _corners_in_blocks(tree, int(counts[rows].max()), *own)

    by_count = np.argsort(counts, kind="stable")
    masks = is_at_once, is_integrated, ~is_at_once & ~is_integrated
    groups = [by_count[mask[by_count]] for mask in masks if mask.any()]
    if not np.ptp(counts):  # the rows stay in place, so that sharded rows stay on their devices
        return log_mass_of(by_count)
    if not is_staged():  # round sizes, so that other masks seldom need another program
        groups = [np.resize(rows, _round_up(len(rows))) for rows in groups]
    order = np.unique(np.concatenate(groups), return_index=True)[1]
    results = zip(*map(log_mass_of, groups), strict=True)
    log_mass, error = (jnp.concatenate(parts)[order] for parts in results)
    return log_mass, error


@jax.jit
def _log_product(boxes: Boxes) -> tuple[Array, Array]:
    """Return each box's log mass when all columns are independent, and an error of 0.

    Under independence psi(t) is e^-t, so a two-sided cell has the mass e^-t (1 - e^-width), and any
    other cell contributes e^-t.
    """
    log_inside = Level.from_loglog(jnp.where(boxes.two_sided, boxes.log_width, 0.0)).log_complement
    log_mass = jnp.sum(jnp.where(boxes.two_sided, log_inside, 0.0) - jnp.exp(boxes.log_t), axis=-1)
    return log_mass, jnp.zeros_like(log_mass)


def _round_up(count: int) -> int:
    """Round a number of rows up to the next of 1, 2, 3, 4, 6, 8, 12, 16 and so on.

    Groups that are padded to these few sizes can reuse each other's compiled programs.
    """
    step = 2 ** max(count.bit_length() - 2, 0)
    return -(-count // step) * step


def _take(
    generators: NodeGenerators, boxes: Boxes, rows: np.ndarray
) -> tuple[NodeGenerators, Boxes]:
    """Return the generators and the boxes of the chosen rows. Shared parameters stay shared."""
    by_row = jax.tree.map(lambda x: x if len(x) == 1 else x[rows], generators)
    return by_row, Boxes(*(array[rows] for array in boxes))


@partial(jax.jit, static_argnums=1)
def _corners_in_blocks(
    tree: Tree, most: int, generators: NodeGenerators, boxes: Boxes
) -> tuple[Array, Array]:
    """Return the rows' log masses and errors by summing their corners, a few rows at a time.

    This keeps the memory small when there are too many corners to hold together. ``most`` bounds
    each row's number of two-sided cells.
    """

    def of_block(*block: Any) -> tuple[Array, Array]:
        generators, boxes = rows_first(block)
        return corners.log_box_mass_in_chunks(tree, generators, boxes, most)

    generators = jax.tree.map(lambda x: x.astype(boxes.log_t.dtype), generators)
    return map_rows_with_aux(of_block, _BLOCK_SIZE, generators, boxes)
