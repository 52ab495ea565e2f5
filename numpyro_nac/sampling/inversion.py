"""Draws by inverting one conditional distribution after another, for any generator and any row."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators.copula import leaf_arguments, log_argument_derivative
from numpyro_nac.generators.corners import Boxes, log_box_mass, most_error
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.logspace import log_add
from numpyro_nac.sampling.arrivals import log_exponentials
from numpyro_nac.solve import find_zero
from numpyro_nac.tree import Tree

# Finds each row's log distance from the bound, given the boxes, the cell and log E for it.
_Search = Callable[[Boxes, Array, Array], Array]


def draw(key: Array, tree: Tree, generators: NodeGenerators, boxes: Boxes, most: int) -> Array:
    """log t for every cell, given boxes that have at most ``most`` two-sided cells a row."""
    noise = log_exponentials(key, boxes.log_t.shape)
    if most:  # these go first, so that the others need no corners
        boxes = _draw_two_sided(tree, generators, boxes, noise, most)
    return _draw_one_sided(tree, generators, boxes, noise).log_t


def _fill(boxes: Boxes, pending: Callable[[Boxes], Array], noise: Array, search: _Search) -> Boxes:
    """Draw each row's first pending cell and call it observed, at most once for each column."""

    def draw_next(boxes: Boxes) -> Boxes:
        is_next = pending(boxes) & (jnp.cumsum(pending(boxes), axis=-1) == 1)
        distance = search(boxes, is_next, _of_cell(noise, is_next))
        log_t = jnp.where(is_next, log_add(boxes.log_t, distance[:, None]), boxes.log_t)
        return Boxes(log_t, boxes.log_width, boxes.observed | is_next, boxes.two_sided & ~is_next)

    return lax.while_loop(lambda boxes: pending(boxes).any(), draw_next, boxes)


def _of_cell(values: Array, cell: Array) -> Array:
    return jnp.where(cell, values, 0.0).sum(axis=-1)


@jax.jit
def _draw_one_sided(tree: Tree, generators: NodeGenerators, boxes: Boxes, noise: Array) -> Boxes:
    eps = float(jnp.finfo(noise.dtype).eps)
    marginal_draws, _ = leaf_arguments(tree, generators, noise)

    def search(boxes: Boxes, cell: Array, log_e: Array) -> Array:
        def excess(distance: Array) -> tuple[Array, Array]:
            """The log of the conditional hazard up to that distance, less log E."""
            moved = jnp.where(cell, log_add(boxes.log_t, distance[:, None]), boxes.log_t)
            observed = jnp.stack([boxes.observed, boxes.observed, boxes.observed | cell])
            log_t = jnp.stack([boxes.log_t, moved, moved])
            whole, beyond, density = log_argument_derivative(tree, generators, log_t, observed)
            log_hazard = jnp.log(jnp.maximum(whole - beyond, 0.0))
            is_close = jnp.abs(whole - beyond - jnp.exp(log_e)) < 32 * eps * (1 + jnp.abs(whole))
            value = jnp.where(is_close, 0.0, log_hazard - log_e)
            value = jnp.where(cell.any(axis=-1), jnp.where(whole > -jnp.inf, value, jnp.nan), 0.0)
            return value, jnp.exp(distance + density - beyond - log_hazard)

        start = jnp.nan_to_num(_of_cell(marginal_draws, cell))
        return find_zero(excess, jnp.maximum(start, _largest_below(boxes, cell)), noise=eps**0.6)

    return _fill(boxes, lambda boxes: ~boxes.observed, noise, search)


def _largest_below(boxes: Boxes, cell: Array) -> Array:
    """A distance that a far bound does not swallow."""
    return _of_cell(boxes.log_t, cell) - 5


def _draw_two_sided(
    tree: Tree, generators: NodeGenerators, boxes: Boxes, noise: Array, most: int
) -> Boxes:
    size, eps = len(noise), float(jnp.finfo(noise.dtype).eps)
    thrice = jax.tree.map(lambda x: x if len(x) == 1 else jnp.concatenate([x] * 3), generators)

    def search(boxes: Boxes, cell: Array, log_e: Array) -> Array:
        log_share = -jnp.exp(log_e)

        def excess(distance: Array) -> tuple[Array, Array]:
            """The log of the box's mass up to that distance, less that of a uniform share."""
            part = boxes._replace(log_width=jnp.where(cell, distance[:, None], boxes.log_width))
            log_t = jnp.where(cell, part.at(1.0), boxes.log_t)
            end = Boxes(log_t, boxes.log_width, boxes.observed | cell, boxes.two_sided & ~cell)
            joined = Boxes(*map(jnp.concatenate, zip(boxes, part, end, strict=True)))
            masses, errors = log_box_mass(tree, thrice, joined, np.full(3 * size, most))
            (whole, within, density), errors = masses.reshape(3, size), errors.reshape(3, size)
            value, error = within - whole - log_share, errors[0] + errors[1]
            # A lost sum is a tiny one, which is still right about the direction.
            is_sure = (error < 2 * most_error(noise.dtype)) | (jnp.abs(value) > error)
            value = jnp.where(is_sure, jnp.where(jnp.abs(value) < error, 0.0, value), jnp.nan)
            return jnp.where(cell.any(axis=-1), value, 0.0), jnp.exp(distance + density - within)

        width = _of_cell(boxes.log_width, cell)
        return find_zero(excess, width + log_share, high=width, noise=eps**0.6)

    return _fill(boxes, lambda boxes: boxes.two_sided, noise, search)
