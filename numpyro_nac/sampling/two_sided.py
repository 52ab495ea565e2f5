"""Draws of a row's two-sided cells, each from its distribution given the row so far."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.censoring.boxes import Boxes, most_error
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.shapes import CellValues
from numpyro_nac.likelihood.intervals.method import log_box_mass
from numpyro_nac.numerics.logspace import log_add
from numpyro_nac.numerics.solve import find_zero
from numpyro_nac.tree import Tree


def first_pending(pending: Array) -> Array:
    """A mask of each row's first pending cell."""
    return pending & (jnp.cumsum(pending, axis=-1) == 1)


def of_cell(values: Array, cell: Array) -> Array:
    """Each row's value in the one cell that the mask picks."""
    return jnp.where(cell, values, 0.0).sum(axis=-1)


def draw_two_sided(
    tree: Tree,
    generators: NodeGenerators,
    boxes: Boxes,
    noise: CellValues,
    most: int,
) -> Boxes:
    """The boxes, with every two-sided cell drawn in turn and then marked as observed."""
    size, eps = len(noise), float(jnp.finfo(noise.dtype).eps)
    thrice = jax.tree.map(lambda x: x if len(x) == 1 else jnp.concatenate([x] * 3), generators)

    def search(boxes: Boxes, cell: Array, log_e: Array) -> Array:
        log_uniform = -jnp.exp(log_e)

        def excess(distance: Array) -> tuple[Array, Array]:
            """The log of the box's mass up to that distance, over a uniform fraction of all."""
            part = boxes._replace(log_width=jnp.where(cell, distance[:, None], boxes.log_width))
            log_t = jnp.where(cell, part.at(1.0), boxes.log_t)
            end = Boxes(log_t, boxes.log_width, boxes.observed | cell, boxes.two_sided & ~cell)
            joined = Boxes(*map(jnp.concatenate, zip(boxes, part, end, strict=True)))
            masses, errors = log_box_mass(tree, thrice, joined, np.full(3 * size, most))
            (whole, within, density), errors = masses.reshape(3, size), errors.reshape(3, size)
            value, error = within - whole - log_uniform, errors[0] + errors[1]
            # A lost sum is a tiny one, which is still right about the direction.
            is_sure = (error < 2 * most_error(noise.dtype)) | (jnp.abs(value) > error)
            value = jnp.where(is_sure, jnp.where(jnp.abs(value) < error, 0.0, value), jnp.nan)
            return jnp.where(cell.any(axis=-1), value, 0.0), jnp.exp(distance + density - within)

        width = of_cell(boxes.log_width, cell)
        return find_zero(excess, width + log_uniform, high=width, noise=eps**0.6)

    def draw_next(boxes: Boxes) -> Boxes:
        """Draw each row's first two-sided cell, and call it observed."""
        cell = first_pending(boxes.two_sided)
        distance = search(boxes, cell, of_cell(noise, cell))
        log_t = jnp.where(cell, log_add(boxes.log_t, distance[:, None]), boxes.log_t)
        return Boxes(log_t, boxes.log_width, boxes.observed | cell, boxes.two_sided & ~cell)

    return lax.while_loop(lambda boxes: boxes.two_sided.any(), draw_next, boxes)
