"""From cells on the data's scale to the copula's mass: margins, then leaves, edges and root."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.censoring import Cells
from numpyro_nac.concrete import first_index, is_concrete, keep_concrete
from numpyro_nac.generators import nesting
from numpyro_nac.generators.copula import leaf_arguments, log_copula_derivative
from numpyro_nac.generators.corners import Boxes, log_box_mass
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.logspace import log1mexp
from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.inspection import interior_point
from numpyro_nac.tree import Tree

MOST_TWO_SIDED = 14
_LATENT_TIMES = "Sample the times in those cells instead: see 'Latent times' in docs/censoring.md."


class Joint(NamedTuple):
    """The distribution of a complete row."""

    tree: Tree
    generators: NodeGenerators
    margins: Margins
    survival: bool

    def is_valid(self) -> Array:
        """For each batch element, whether the parameters make a distribution."""
        margins_are_valid = self.margins.are_valid(self.tree.dim).all(axis=-1)
        return nesting.is_valid(self.tree, self.generators) & margins_are_valid


class Side(NamedTuple):
    """One bound of each cell."""

    value: Array
    """The bound where it is inside the support, and a harmless stand-in elsewhere."""
    is_inside: Any
    loglog_u: Array


def refuse_too_many_corners(count: int, survival: bool) -> None:
    if count > MOST_TWO_SIDED:
        side = "above" if survival else "below"
        raise ValueError(
            f"A row has {count} cells that are bounded from {side}, which with survival={survival} "
            f"costs 2^{count} terms; the limit is {MOST_TWO_SIDED} such cells. {_LATENT_TIMES}"
        )


def log_mass(joint: Joint, cells: Cells, most_two_sided: int) -> Array:
    """The log of the joint density in the observed cells, integrated over the others' bounds.

    ``most_two_sided`` sets the number of corners if the cells are traced, and 0 promises that
    there are none. A row that has more, or that loses its digits, is NaN.
    """
    low, high = map(keep_concrete, joint.margins.bounds())
    near, far = (cells.lower, cells.upper) if joint.survival else (cells.upper, cells.lower)
    near_side = side(joint, near)
    is_possible = jnp.where(
        cells.observed, near_side.is_inside, (cells.lower < high) & (cells.upper > low)
    )
    two_sided = ~cells.observed & (far > low) & (far < high)
    observed = jnp.broadcast_to(cells.observed & near_side.is_inside, near_side.loglog_u.shape)
    log_density = joint.margins.log_density(near_side.value)
    if most_two_sided == 0:
        is_possible &= ~two_sided
    if most_two_sided == 0 or (is_concrete(two_sided) and not np.any(two_sided)):
        result = log_copula_derivative(joint.tree, joint.generators, near_side.loglog_u, observed)
        is_lost: Any = False
    else:
        result, is_lost = _log_box_mass(joint, near_side, far, observed, two_sided, most_two_sided)
    result += jnp.where(observed, log_density, 0.0).sum(axis=-1)
    is_possible = is_possible.all(axis=-1) & joint.is_valid()
    # A hazard beyond the floats is a probability of 0; any other NaN is a failure to compute.
    is_possible &= ~jnp.any(near_side.loglog_u > math.log(jnp.finfo(result.dtype).max) - 20, -1)
    is_lost = is_possible & (is_lost | ~(result < jnp.inf))
    if is_concrete(is_lost) and (row := first_index(is_lost)) is not None:
        raise FloatingPointError(
            f"The probability of row {', '.join(map(str, row)) or 0} has lost its digits, or the "
            "row has more two-sided cells than max_two_sided. Its corners may cancel, or a margin "
            "or generator that is given as a formula may be too far in its tail. docs/limits.md "
            "has the mend for each."
        )
    return jnp.where(is_possible, jnp.where(is_lost, jnp.nan, result), -jnp.inf)


def side(joint: Joint, bound: Any) -> Side:
    """The copula's level at a bound. Outside the support, the cell is left out."""
    low, high = map(keep_concrete, joint.margins.bounds())
    is_inside = (bound > low) & (bound < high)
    value = jnp.where(is_inside, bound, jax.lax.stop_gradient(interior_point(low, high)))
    value = jnp.broadcast_to(value.astype(float), (*value.shape[:-1], joint.tree.dim))
    loglog_u = joint.margins.loglog_level(value, joint.survival)
    return Side(value, is_inside, jnp.where(is_inside, loglog_u, -jnp.inf))


def _log_box_mass(
    joint: Joint, near: Side, far_bound: Any, observed: Array, two_sided: Any, most: int
) -> tuple[Array, Array]:
    """The copula's part of ``log_mass``, and the rows where it cannot be trusted."""
    boxes, log_jacobian, width_error = make_boxes(joint, near, far_bound, observed, two_sided)
    shape, dim = boxes.log_t.shape[:-1], joint.tree.dim
    if is_concrete(two_sided):
        counts = np.broadcast_to(two_sided, (*shape, dim)).sum(axis=-1).ravel()
    else:
        counts = np.full(math.prod(shape), most)
    if not counts.size:
        return log_jacobian, jnp.zeros(shape, bool)
    refuse_too_many_corners(int(counts.max()), joint.survival)
    boxes = Boxes(*(array.reshape(-1, dim) for array in boxes))
    result, error = log_box_mass(joint.tree, joint.generators.as_rows(shape), boxes, counts)
    tolerance = 1e-4 if result.dtype == jnp.float64 else 1e-2
    is_kept = (error + width_error.ravel() < tolerance) & (boxes.two_sided.sum(axis=-1) <= counts)
    return result.reshape(shape) + log_jacobian, ~is_kept.reshape(shape)


def make_boxes(
    joint: Joint, near: Side, far_bound: Any, observed: Array, two_sided: Any
) -> tuple[Boxes, Array, Array]:
    """The cells in t, the observed ones' log |dt/du|, and the relative error of the widths."""
    far = side(joint, jnp.where(two_sided, far_bound, jnp.nan))
    # Beyond this the far corner is nothing beside the near one, and might overflow.
    far_loglog = jnp.minimum(far.loglog_u, jnp.maximum(near.loglog_u, 0.0) + 20)
    log_t, near_slope = leaf_arguments(joint.tree, joint.generators, near.loglog_u)
    log_end, far_slope = leaf_arguments(joint.tree, joint.generators, far_loglog)
    log_end = jnp.where(two_sided, log_end, 0.0)
    log_ratio = jnp.where(two_sided, log_t - log_end, -1.0)
    eps = jnp.finfo(log_t.dtype).eps

    # Where t barely moves, its difference has few digits, and the slope times the span has all.
    near_speed = near_slope + joint.margins.log_density(near.value)
    far_speed = far_slope + joint.margins.log_density(far.value)
    is_sliver = two_sided & near.is_inside & (log_ratio > -(eps ** (1 / 3)))
    is_sliver &= jnp.abs(near_speed - far_speed) < 10 * eps ** (1 / 3)
    span = jnp.where(is_sliver, jnp.abs(far.value - near.value), 1.0)
    is_ordered = ~is_sliver & (log_ratio < 0)
    log_width = jnp.where(
        is_sliver,
        jnp.log(span) + (near_speed + far_speed) / 2,
        log_end + log1mexp(jnp.where(is_ordered, log_ratio, -1.0)),
    )
    error = jnp.where(is_ordered, eps * (1 + jnp.abs(log_end)) / -log_ratio, jnp.inf)
    error = jax.lax.stop_gradient(jnp.where(is_sliver | ~two_sided, 0.0, error))
    boxes = Boxes(*jnp.broadcast_arrays(log_t, log_width, observed, two_sided))
    return boxes, jnp.where(observed, near_slope, 0.0).sum(axis=-1), error.sum(axis=-1)
