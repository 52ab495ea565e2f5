"""Draw a row's two-sided cells, one at a time, each by inverting its conditional distribution.

``inversion`` calls this before it draws the other cells. A cell is *pending* until it has been
drawn.
"""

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
    """Return a mask that keeps only the first true entry in each row of ``pending``."""
    return pending & (jnp.cumsum(pending, axis=-1) == 1)


def of_cell(values: Array, cell: Array) -> Array:
    """Return each row's entry of ``values`` in the one column that ``cell`` marks, or 0 if none."""
    return jnp.where(cell, values, 0.0).sum(axis=-1)


def draw_two_sided(
    tree: Tree,
    generators: NodeGenerators,
    boxes: Boxes,
    noise: CellValues,
    most_two_sided: int,
) -> Boxes:
    """Draw every two-sided cell between its bounds, and return boxes in which those are observed.

    ``noise`` has the log of a standard exponential for each cell. No row may have more than
    ``most_two_sided`` such cells.
    """
    size, eps = len(noise), float(jnp.finfo(noise.dtype).eps)
    thrice = jax.tree.map(lambda x: x if len(x) == 1 else jnp.concatenate([x] * 3), generators)

    def search(boxes: Boxes, cell: Array, log_e: Array) -> Array:
        """Return the log distance from its near end at which each row's chosen cell is drawn."""
        log_uniform = -jnp.exp(log_e)

        def excess(distance: Array) -> tuple[Array, Array]:
            """Return the cell's conditional log CDF at this distance minus log U, and its slope."""
            part = boxes._replace(log_width=jnp.where(cell, distance[:, None], boxes.log_width))
            log_t = jnp.where(cell, part.at(1.0), boxes.log_t)
            end = Boxes(log_t, boxes.log_width, boxes.observed | cell, boxes.two_sided & ~cell)
            joined = Boxes(*map(jnp.concatenate, zip(boxes, part, end, strict=True)))
            masses, errors = log_box_mass(tree, thrice, joined, np.full(3 * size, most_two_sided))
            (total, within, density), errors = masses.reshape(3, size), errors.reshape(3, size)
            value, error = within - total - log_uniform, errors[0] + errors[1]
            # A mass that has lost its digits is tiny, so it still shows which way to move.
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
