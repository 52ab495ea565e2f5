"""The mass of rows that have two-sided cells: choose a method for each row.

Corners cost 2^k for k such cells, and cancel if many are narrow. Integrating over the frailties has
a cost that is polynomial, and fails only where the cells are very wide and the dependence is
extreme. So few cells go by corners and many by frailties, and corners are the last resort.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.arrays.eager import is_staged
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.rows import map_rows_with_notes, rows_first
from numpyro_nac.likelihood import corners, frailties
from numpyro_nac.likelihood.boxes import Boxes, most_error
from numpyro_nac.likelihood.limits import MOST_COLUMNS_FOR_FRAILTIES, MOST_FOR_CORNERS
from numpyro_nac.tree import Tree

# Up to this many two-sided cells, corners are the cheaper method.
_FEW = 8
# Rows are summed all at once if they have this few two-sided cells, or this few cells of corners.
_VERY_FEW, _MOST_CELLS_AT_ONCE = 3, 2**21
# Kernels for each node, over the square root of its order: with no ``num_points``, and at 256.
_FULL_DENSITY, _DENSITY_AT_256 = 11.0, 2.5
_BLOCK_SIZE = 8


class _Plan(NamedTuple):
    """What a block of rows may need."""

    few: int
    """Rows with up to this many two-sided cells go by corners; -1 if there are none."""
    density: float
    """For the other rows; 0 if there are none."""
    last_resort: int
    """Rows with up to this many go by corners if their error is too large; or -1."""
    states_error: bool


def log_box_mass(
    tree: Tree,
    generators: NodeGenerators,
    boxes: Boxes,
    counts: np.ndarray,
    num_points: int | None = None,
    states_error: bool = False,
    are_bounds: bool = True,
) -> tuple[Array, Array]:
    """Each row's log mass, and an estimate of its error.

    ``counts`` has each row's number of two-sided cells, or a bound on it. The error that
    ``num_points`` accepts is left out, unless ``states_error``.
    """
    most = int(counts.max())
    # Rows with up to this many two-sided cells must be exact.
    exact = min(int(math.log2(num_points or 2**most)), MOST_FOR_CORNERS, most)
    few = _FEW if tree.dim <= MOST_COLUMNS_FOR_FRAILTIES else MOST_FOR_CORNERS
    is_at_once = counts <= _FEW
    if np.sum(2.0 ** counts[is_at_once]) * tree.dim > _MOST_CELLS_AT_ONCE:
        is_at_once &= counts <= _VERY_FEW
    if is_at_once.all():
        return corners.log_box_mass(tree, generators, boxes, counts)

    simple, others = np.flatnonzero(is_at_once), np.flatnonzero(~is_at_once)
    others = others[np.argsort(counts[others], kind="stable")]
    least = 0 if are_bounds else counts[others[0]]
    plan = _Plan(
        min(few, most) if least <= few else -1,
        _density(num_points) if most > few else 0.0,
        exact if few < exact and least <= exact else -1,
        states_error or num_points is None,
    )
    if not len(simple) and not np.ptp(counts):
        return _in_blocks(tree, plan, generators, boxes)
    if not is_staged():  # round sizes, so that other masks seldom need another program
        simple, others = (np.resize(rows, _round_up(len(rows))) for rows in (simple, others))
    results = [_in_blocks(tree, plan, *_take(generators, boxes, others))]
    if len(simple):
        results.append(
            corners.log_box_mass(tree, *_take(generators, boxes, simple), counts[simple])
        )
    order = np.unique(np.append(others, simple), return_index=True)[1]
    log_mass, error = (jnp.concatenate(parts)[order] for parts in zip(*results, strict=True))
    return log_mass, error


def _density(num_points: int | None) -> float:
    """A row's cost grows about as the square of this."""
    if num_points is None:
        return _FULL_DENSITY
    return float(np.clip(_DENSITY_AT_256 * math.sqrt(num_points / 256), 1.5, 30.0))


def _round_up(count: int) -> int:
    step = 2 ** max(count.bit_length() - 2, 0)
    return -(-count // step) * step


def _take(
    generators: NodeGenerators, boxes: Boxes, rows: np.ndarray
) -> tuple[NodeGenerators, Boxes]:
    by_row = jax.tree.map(lambda x: x if len(x) == 1 else x[rows], generators)
    return by_row, Boxes(*(array[rows] for array in boxes))


@partial(jax.jit, static_argnums=1)
def _in_blocks(
    tree: Tree, plan: _Plan, generators: NodeGenerators, boxes: Boxes
) -> tuple[Array, Array]:
    generators = jax.tree.map(lambda x: x.astype(boxes.log_t.dtype), generators)
    return map_rows_with_notes(partial(_block, tree, plan), _BLOCK_SIZE, generators, boxes)


def _block(tree: Tree, plan: _Plan, *block: Any) -> tuple[Array, Array]:
    """For generators and boxes with their rows last."""

    generators, boxes = rows_first(block)
    count, zeros = boxes.two_sided.sum(axis=-1), jnp.zeros_like(boxes.log_t[:, 0])
    log_mass, error = nothing = zeros, zeros + jnp.inf
    integrate = partial(frailties.log_box_mass, tree, plan.density, generators, boxes)
    if plan.few < 0:
        log_mass, error = integrate()
    elif plan.density:
        log_mass, error = lax.cond((count > plan.few).any(), integrate, lambda: nothing)
    stated = jnp.where(plan.states_error | (error == jnp.inf), error, 0.0)
    if (most := max(plan.few, plan.last_resort)) < 0:
        return log_mass, stated

    tolerance = most_error(error.dtype)
    is_summed = (count <= plan.few) | (error >= tolerance) & (count <= plan.last_resort)
    chosen = boxes._replace(two_sided=boxes.two_sided & is_summed[:, None])
    add_up = partial(corners.log_box_mass_in_chunks, tree, generators, chosen, most)
    summed, sum_error = lax.cond(is_summed.any(), add_up, lambda: nothing)
    is_summed &= (count <= plan.few) | (sum_error < tolerance)
    return jnp.where(is_summed, summed, log_mass), jnp.where(is_summed, sum_error, stated)
