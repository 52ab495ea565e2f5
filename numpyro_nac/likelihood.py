"""From cells on the data's scale to the copula's mass: margins, then leaves, edges and root."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.censoring import Cells
from numpyro_nac.concrete import first_index, hold_unless, is_concrete, keep_concrete
from numpyro_nac.generators import nesting
from numpyro_nac.generators.copula import has_cancelled, leaf_arguments, log_copula_derivative
from numpyro_nac.generators.corners import Boxes, log_box_mass, most_error
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.logspace import log1mexp
from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.inspection import interior_point
from numpyro_nac.rounding import error_from_drift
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

    def guarded(self) -> "Joint":
        """The same, but so that invalid parameters send no NaN into any gradient."""
        is_valid, generators = nesting.is_valid(self.tree, self.generators), self.generators
        if all(group.batch_shape[:-1] == is_valid.shape for group in generators.groups):
            generators = jax.tree.map(lambda x: hold_unless(is_valid, x), generators)
        return self._replace(generators=generators, margins=self.margins.guarded(self.tree.dim))


class Side(NamedTuple):
    """One bound of each cell."""

    value: Array
    """The bound where it is inside the support, and a harmless stand-in elsewhere."""
    is_inside: Any
    loglog_u: Array


class View(NamedTuple):
    """Cells as the copula sees them: U is at most the near bound, and may be above a far one."""

    near: Side
    far_bound: Any
    observed: Array
    two_sided: Any
    is_possible: Array
    """By row."""


def refuse_too_many_corners(count: int, survival: bool) -> None:
    if count > MOST_TWO_SIDED:
        side = "above" if survival else "below"
        raise ValueError(
            f"A row has {count} cells that are bounded from {side}, which with survival={survival} "
            f"costs 2^{count} terms; the limit is {MOST_TWO_SIDED} such cells. {_LATENT_TIMES}"
        )


def log_mass(joint: Joint, cells: Cells, most_two_sided: int | None) -> Array:
    """The log of the joint density in the observed cells, integrated over the others' bounds.

    ``most_two_sided`` sets the number of corners if the cells are traced, and None promises that
    there are none. A row that has more, or that loses its digits, is NaN.
    """
    is_valid, joint = joint.is_valid(), joint.guarded()
    view = view_from_copula(joint, cells)
    loglog_u = view.near.loglog_u
    if jnp.broadcast_shapes(is_valid.shape, loglog_u.shape[:-1]) == loglog_u.shape[:-1]:
        loglog_u = hold_unless(jnp.broadcast_to(is_valid, loglog_u.shape[:-1]), loglog_u)
        view = view._replace(near=view.near._replace(loglog_u=loglog_u))
    counts = count_two_sided(joint, view.two_sided, most_two_sided)
    if counts.any():
        result, is_lost = _log_box_mass(joint, view, counts)
    else:
        result = log_copula_derivative(joint.tree, joint.generators, loglog_u, view.observed)
        is_lost = jnp.array(False) if most_two_sided is None else jnp.any(view.two_sided, axis=-1)
    if not joint.margins.are_uniform:
        result += jnp.where(view.observed, joint.margins.log_density(view.near.value), 0).sum(-1)
    is_possible = view.is_possible & is_valid
    is_lost = is_possible & (is_lost | ~(result < jnp.inf))
    # Under grad the comparisons are concrete too, but a sampler looking for a start needs the NaN.
    if is_concrete(result, is_lost) and (row := first_index(is_lost)) is not None:
        joint.margins.refuse_nan(joint.tree, has_failed=True)
        raise FloatingPointError(
            f"The probability of row {', '.join(map(str, row)) or 0} has lost its digits, or the "
            "row has more two-sided cells than max_two_sided. Its corners may cancel, a parameter "
            "may be huge, or a margin or generator that is given as a formula may be too far in "
            "its tail. docs/limits.md has the mend for each."
        )
    return jnp.where(is_possible, jnp.where(is_lost, jnp.nan, result), -jnp.inf)


def view_from_copula(joint: Joint, cells: Cells) -> View:
    low, high = map(keep_concrete, joint.margins.bounds())
    near_bound, far = (cells.lower, cells.upper) if joint.survival else (cells.upper, cells.lower)
    near = _side(joint, near_bound)
    # An observed cell whose u has rounded to 1 must not pass for one that is left out.
    is_rounded = cells.observed & near.is_inside & (near.loglog_u == -jnp.inf)
    near = near._replace(loglog_u=jnp.where(is_rounded, jnp.nan, near.loglog_u))
    is_possible = jnp.where(
        cells.observed, near.is_inside, (cells.lower < high) & (cells.upper > low)
    )
    # A hazard beyond the floats is a probability of 0.
    is_possible &= ~(near.loglog_u > math.log(jnp.finfo(near.loglog_u.dtype).max) - 20)
    two_sided = ~cells.observed & (far > low) & (far < high)
    return View(near, far, cells.observed & near.is_inside, two_sided, is_possible.all(axis=-1))


def count_two_sided(joint: Joint, two_sided: Any, most: int | None) -> np.ndarray:
    """Each row's number of two-sided cells, or the bound on it if they are traced."""
    counts = np.sum(two_sided, axis=-1) if is_concrete(two_sided) else np.array(most or 0)
    refuse_too_many_corners(int(counts.max(initial=0)), joint.survival)
    return counts


def _side(joint: Joint, bound: Any) -> Side:
    """The copula's level at a bound. Outside the support, the cell is left out."""
    low, high = map(keep_concrete, joint.margins.bounds())
    is_inside = (bound > low) & (bound < high)
    value = jnp.where(is_inside, bound, jax.lax.stop_gradient(interior_point(low, high)))
    value = jnp.broadcast_to(value.astype(float), (*value.shape[:-1], joint.tree.dim))
    loglog_u = joint.margins.loglog_level(value, joint.survival)
    return Side(value, is_inside, jnp.where(is_inside, loglog_u, -jnp.inf))


def _log_box_mass(joint: Joint, view: View, counts: np.ndarray) -> tuple[Array, Array]:
    """The copula's part of ``log_mass``, and the rows where it cannot be trusted."""
    boxes, log_jacobian, width_error = make_boxes(joint, view)
    shape = jnp.broadcast_shapes(boxes.log_t.shape[:-1], joint.generators.batch_shape)
    if not math.prod(shape):
        return jnp.zeros(shape), jnp.zeros(shape, bool)
    rows = Boxes(*(array.reshape(-1, joint.tree.dim) for array in boxes))
    generators, row_counts = joint.generators.as_rows(shape), np.broadcast_to(counts, shape).ravel()
    result, error = (
        x.reshape(shape) for x in log_box_mass(joint.tree, generators, rows, row_counts)
    )
    is_kept = (error + width_error < most_error(result.dtype)) & (boxes.two_sided.sum(-1) <= counts)
    result += log_jacobian
    return result, ~is_kept | has_cancelled(
        result, log_jacobian, jnp.exp(view.near.loglog_u.max(axis=-1))
    )


def make_boxes(joint: Joint, view: View) -> tuple[Boxes, Array, Array]:
    """The cells in t, the observed ones' log |dt/du|, and the relative error of the widths."""
    near, far_bound, observed, two_sided, _ = view
    far = _side(joint, jnp.where(two_sided, far_bound, jnp.nan))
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
    noise = eps * (1 + jnp.abs(log_end))
    if not joint.generators.are_exact:  # a formula's t may have fewer digits
        rough = joint.generators.roughened()
        for level, found, weight in (
            (near.loglog_u, log_t, jnp.exp(log_ratio)),
            (far_loglog, log_end, 1.0),
        ):
            drift = leaf_arguments(joint.tree, rough, jax.lax.stop_gradient(level))[0] - found
            noise += jnp.where(found == -jnp.inf, 0.0, weight * error_from_drift(drift))
    error = jnp.where(is_ordered, noise / -jnp.expm1(log_ratio), jnp.inf)
    error = jax.lax.stop_gradient(jnp.where(is_sliver | ~two_sided, 0.0, error))
    boxes = Boxes(*jnp.broadcast_arrays(log_t, log_width, observed, two_sided))
    return boxes, jnp.where(observed, near_slope, 0.0).sum(axis=-1), error.sum(axis=-1)
