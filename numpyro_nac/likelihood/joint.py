"""From cells on the data's scale to the copula's mass: margins, then leaves, edges and root."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.censoring.boxes import Boxes, most_error
from numpyro_nac.censoring.masks import Cells
from numpyro_nac.censoring.point_masses import Masses, as_ranges, masses_and_far_level
from numpyro_nac.generators import nesting
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.jax_utils.concrete import (
    AnyArray,
    Mask,
    first_index,
    is_concrete,
    keep_concrete,
    stop_gradient_unless,
    where,
)
from numpyro_nac.jax_utils.eager import EagerJit, eager_jit, without_gradient
from numpyro_nac.likelihood.copula import has_cancelled, leaf_arguments, log_copula_derivative
from numpyro_nac.likelihood.intervals.method import log_box_mass
from numpyro_nac.likelihood.limits import refuse_many_two_sided
from numpyro_nac.margins.atoms import largest_time
from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.inspection import interior_point
from numpyro_nac.margins.sides import Survival, by_side
from numpyro_nac.numerics.logspace import log1mexp, materialize
from numpyro_nac.numerics.rounding import error_from_drift
from numpyro_nac.tree import Tree

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joint:
    """The distribution of a complete row."""

    tree: Tree
    generators: NodeGenerators
    margins: Margins
    survival: Survival = field(metadata={"static": True})
    has_ranges: bool = field(default=False, metadata={"static": True})
    """Whether masks or an entry may give a cell two finite bounds."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        shapes = self.margins.batch_shapes(self.tree).values()
        return np.broadcast_shapes(self.generators.batch_shape, *shapes)

    @property
    def two_sided_by_value(self) -> np.ndarray:
        """The columns in which even an observed cell may be two-sided."""
        return self.margins.are_discrete | (self.margins.have_cure & np.logical_not(self.survival))

    def run(self, step: EagerJit[T], shape: tuple[int, ...], *args: Any) -> T:
        """``step(self, *args)``, for rows of this shape."""
        cells = math.prod(shape) * self.tree.dim
        return step(self, *args, cells=cells, can_flatten=self.margins.can_flatten)

    def is_valid(self) -> Array:
        """For each batch element, whether the parameters make a distribution."""
        return self.validity()[0]

    def validity(self) -> tuple[Array, Array]:
        """Whether all the parameters are valid, and whether the generators' are."""
        passes = nesting.passes_sign_test(self.tree, self.generators)
        return self.run(_validity, self.batch_shape, passes)

    def with_safe_parameters(self, nests: Array) -> "Joint":
        """The same, but so that invalid parameters send no NaN into any gradient."""
        generators = self.generators
        if all(group.batch_shape[:-1] == nests.shape for group in generators.groups):
            generators = jax.tree.map(lambda x: stop_gradient_unless(nests, x), generators)
        return replace(
            self, generators=generators, margins=self.margins.with_safe_parameters(self.tree.dim)
        )


@eager_jit()
def _validity(joint: Joint, passes: Mask) -> tuple[Array, Array]:
    nests = nesting.meets_conditions(joint.tree, joint.generators, passes)
    return nests & joint.margins.are_valid(joint.tree.dim).all(axis=-1), nests


class Side(NamedTuple):
    """One bound of each cell."""

    value: AnyArray
    """The bound where it is inside the support, and a harmless stand-in elsewhere."""
    is_inside: Mask


class View(NamedTuple):
    """Cells as the copula sees them: U is at most the near bound, and may be above a far one.

    Arrays are (..., columns) unless they are by row. With ``survival`` u falls as x rises, so the
    near bound is then the cell's lower end.
    """

    near: Side
    far_bound: AnyArray
    observed: Mask
    two_sided: Mask
    loglog_u: Array
    """At the near bound. It is -inf outside the support, which leaves the cell out."""
    log_u: Array | None
    """The same as log u, if the margins are uniform, so that it has all the digits."""
    log_density: Array
    """By row, the margins' own in the observed cells."""
    is_possible: Array
    """By row."""


def log_mass(joint: Joint, cells: Cells, most_two_sided: int | None) -> Array:
    """The log of the joint density in the observed cells, integrated over the others' bounds.

    ``most_two_sided`` sets the number of corners if the cells are traced, and None promises that
    there are none. A row that has more, or that loses its digits, is NaN.
    """
    result, is_lost = log_mass_and_lost(joint, cells, most_two_sided)
    # Under grad the comparisons are concrete too, but a sampler looking for a start needs the NaN.
    if is_concrete(result, is_lost) and (row := first_index(is_lost)) is not None:
        joint.margins.refuse_nan(joint.tree, has_failed=True)
        raise FloatingPointError(
            f"The probability of row {', '.join(map(str, row)) or 0} has lost its digits, or the "
            "row has more two-sided cells than max_two_sided. Its corners may cancel, a parameter "
            "may be huge, or a margin or generator that is given as a formula may be too far in "
            "its tail. docs/limits.md has the remedy for each."
        )
    return result


def log_mass_error(joint: Joint, cells: Cells, most_two_sided: int | None) -> Array:
    """An estimate of ``log_mass``'s error, beyond the rounding of a row with no two-sided cell."""
    view = view_from_copula(joint, cells)
    counts = count_two_sided(joint, view.two_sided, most_two_sided)
    if not counts.any():
        return jnp.zeros(())
    boxes, _, width_error = make_boxes(joint, view)
    error = _by_row(joint, boxes, counts)[1] + width_error
    return jax.lax.stop_gradient(jnp.where(view.is_possible, error, 0.0))


def log_mass_and_lost(
    joint: Joint, cells: Cells, most_two_sided: int | None, counts: np.ndarray | None = None
) -> tuple[Array, Array]:
    """``log_mass`` and the rows that it makes NaN, with no error for those.

    ``counts`` bounds each row's two-sided cells, in place of counting them.
    """
    is_valid, nests = joint.validity()
    needs_guard = not (is_concrete(is_valid) and np.asarray(is_valid).all())
    joint = joint.with_safe_parameters(nests) if needs_guard else joint
    view = view_from_copula(joint, cells)
    rows = view.loglog_u.shape[:-1]
    shape = np.broadcast_shapes(is_valid.shape, rows, view.observed.shape[:-1])
    if needs_guard and np.broadcast_shapes(is_valid.shape, rows) == rows:
        hold = partial(stop_gradient_unless, jnp.broadcast_to(is_valid, rows))
        view = view._replace(loglog_u=hold(view.loglog_u), log_u=jax.tree.map(hold, view.log_u))
    if counts is None:
        counts = count_two_sided(joint, view.two_sided, most_two_sided)
    refuse_many_two_sided(joint.tree, int(counts.max(initial=0)))
    is_lost: Mask
    if counts.any():
        result, is_lost = _log_box_mass(joint, view, counts)
    else:
        # A row's series grow with the square of its length, past an empirical 16 columns.
        work = math.prod(shape) * joint.tree.dim * max(1, joint.tree.dim / 16)
        levels = (view.loglog_u, "loglog u") if view.log_u is None else (view.log_u, "log u")
        result = _log_copula(
            joint.tree, joint.generators, levels[0], view.observed, levels[1], cells=work
        )
        is_lost = np.False_ if most_two_sided is None else view.two_sided.any(axis=-1)
    terms = result, view.log_density, view.is_possible, is_valid, is_lost
    return _total(*terms, cells=math.prod(shape))


_log_copula = EagerJit(log_copula_derivative, static=(4,))


@eager_jit()
def _total(
    log_copula: Array, log_density: Array, is_possible: Array, is_valid: Array, is_lost: Array
) -> tuple[Array, Array]:
    # Without the barrier, XLA would repeat the tests below all through the gradient.
    result, is_possible = materialize(log_copula + log_density), is_possible & is_valid
    is_lost = is_possible & (is_lost | ~(result < jnp.inf))
    return jnp.where(is_possible, jnp.where(is_lost, jnp.nan, result), -jnp.inf), is_lost


def view_from_copula(joint: Joint, cells: Cells) -> View:
    """What needs only comparisons is found in NumPy, if the cells and the support are concrete."""
    low, high = map(keep_concrete, joint.margins.bounds())
    cells = as_ranges(cells, joint.margins)
    near = _side(joint, by_side(joint.survival, cells.lower, cells.upper))
    far = by_side(joint.survival, cells.upper, cells.lower)
    is_range = cells.lower < cells.upper
    meets_support = where(
        cells.observed, near.is_inside, is_range & (cells.lower < high) & (cells.upper > low)
    )
    observed = cells.observed & near.is_inside
    two_sided = ~cells.observed & is_range & (far > low) & (far < high)
    found = joint.run(
        _through_margins, _rows(joint, observed), near, observed, meets_support.all(axis=-1)
    )
    return View(near, far, observed, two_sided, *found)


@eager_jit()
def _through_margins(
    joint: Joint, near: Side, observed: Array, meets_support: Array
) -> tuple[Array, Array | None, Array, Array]:
    loglog_u, by_cell = joint.margins.level_and_density(_values(joint, near), joint.survival)
    loglog_u = jnp.where(near.is_inside, loglog_u, -jnp.inf)
    # An observed cell whose u has rounded to 1 must not pass for one that is left out.
    loglog_u = jnp.where(observed & (loglog_u == -jnp.inf), jnp.nan, loglog_u)
    if joint.margins.are_uniform:
        value = _values(joint, near)
        log_u = by_side(joint.survival, jnp.log1p(-value), jnp.log(value))
        log_u = jnp.where(near.is_inside, log_u, 0.0)
        log_u = jnp.where(observed & (log_u == 0), jnp.nan, log_u)
        is_possible = meets_support & (log_u != -jnp.inf).all(axis=-1)  # XLA flushes subnormals
        return loglog_u, log_u, jnp.zeros((), log_u.dtype), is_possible
    # A hazard, -log u, beyond the floats is a probability of 0. The factor of e^20 is a margin of
    # safety for the sums and products that follow.
    is_beyond = loglog_u > math.log(jnp.finfo(loglog_u.dtype).max) - 20
    if joint.margins.have_atoms:  # a u of exactly 0 would send NaN into the other rows' gradient
        loglog_u = jnp.where(is_beyond, 0.0, loglog_u)
    log_density = jnp.where(observed, by_cell, 0).sum(axis=-1)
    return loglog_u, None, log_density, meets_support & ~is_beyond.any(axis=-1)


def count_two_sided(joint: Joint, two_sided: Mask, most: int | None) -> np.ndarray:
    """Each row's number of two-sided cells, or the bound on it if they are traced."""
    counts = np.sum(two_sided, axis=-1) if is_concrete(two_sided) else np.array(most or 0)
    refuse_many_two_sided(joint.tree, int(counts.max(initial=0)))
    return counts


def _rows(joint: Joint, array: Mask) -> tuple[int, ...]:
    return np.broadcast_shapes(array.shape[:-1], joint.batch_shape)


def _side(joint: Joint, bound: AnyArray) -> Side:
    low, high = map(keep_concrete, joint.margins.bounds())
    is_inside = (bound > low) & (bound < high)
    return Side(where(is_inside, bound, without_gradient(interior_point(low, high))), is_inside)


def _values(joint: Joint, side: Side) -> Array:
    value = jnp.asarray(side.value, float)
    return jnp.broadcast_to(value, (*value.shape[:-1], joint.tree.dim))


def _loglog_level(joint: Joint, side: Side) -> Array:
    loglog_u = joint.margins.loglog_level(_values(joint, side), joint.survival)
    return jnp.where(side.is_inside, loglog_u, -jnp.inf)


def _log_box_mass(joint: Joint, view: View, counts: np.ndarray) -> tuple[Array, Array]:
    """The copula's part of ``log_mass``, and the rows where it cannot be trusted."""
    boxes, log_jacobian, width_error = make_boxes(joint, view)
    result, error = _by_row(joint, boxes, counts)
    if not result.size:
        return result, jnp.zeros(result.shape, bool)
    errors = error, width_error, boxes.two_sided, counts
    return _check_digits(result, log_jacobian, view.loglog_u, *errors, cells=view.loglog_u.size)


def _by_row(joint: Joint, boxes: Boxes, counts: np.ndarray) -> tuple[Array, Array]:
    """``log_box_mass`` for any leading axes."""
    shape = jnp.broadcast_shapes(boxes.log_t.shape[:-1], joint.generators.batch_shape)
    if not math.prod(shape):
        return jnp.zeros(shape), jnp.zeros(shape)
    rows = Boxes(*(array.reshape(-1, joint.tree.dim) for array in boxes))
    generators, counts = joint.generators.as_rows(shape), np.broadcast_to(counts, shape).ravel()
    result, error = log_box_mass(joint.tree, generators, rows, counts)
    return result.reshape(shape), error.reshape(shape)


@eager_jit()
def _check_digits(
    result: Array,
    log_jacobian: Array,
    loglog_u: Array,
    error: Array,
    width_error: Array,
    two_sided: Array,
    counts: Array,
) -> tuple[Array, Array]:
    """The mass with its Jacobian, and the rows that are lost."""
    is_kept = (error + width_error < most_error(result.dtype)) & (two_sided.sum(-1) <= counts)
    result += log_jacobian
    return result, ~is_kept | has_cancelled(result, log_jacobian, jnp.exp(loglog_u.max(axis=-1)))


def make_boxes(joint: Joint, view: View) -> tuple[Boxes, Array, Array]:
    """The cells in t, the observed ones' log |dt/du|, and the relative error of the widths.

    The second is -inf in a row with a cell to which its margin gives no mass.
    """
    far = _side(joint, where(view.two_sided, view.far_bound, np.nan))
    tree, generators, rows = joint.tree, joint.generators, _rows(joint, view.loglog_u)
    masses, far_level = joint.run(_far_level, rows, view.near, far, view.loglog_u)
    levels = view.loglog_u, far_level
    ends = [leaf_arguments(tree, generators, level) for level in levels]
    rough = []
    if not generators.are_exact:  # a formula's t may have fewer digits
        generators, levels = generators.with_noise(), jax.lax.stop_gradient(levels)
        rough = [leaf_arguments(tree, generators, level)[0] for level in levels]
    return joint.run(_make_boxes, rows, view, far, ends, rough, masses)


@eager_jit()
def _far_level(
    joint: Joint, near: Side, far: Side, near_loglog: Array
) -> tuple[Masses | None, Array]:
    # At e^20 times the near bound's hazard, the far corner is nothing beside the near one, and a
    # larger hazard might overflow.
    level = jnp.minimum(_loglog_level(joint, far), jnp.maximum(near_loglog, 0.0) + 20)
    if not joint.margins.have_atoms:
        return None, level
    ends = _values(joint, near), _values(joint, far)
    found = joint.margins.log_mass(jnp.minimum(*ends), jnp.maximum(*ends), joint.has_ranges)
    return masses_and_far_level(*found, near.is_inside & far.is_inside, near_loglog, level)


@eager_jit()
def _make_boxes(
    joint: Joint,
    view: View,
    far: Side,
    ends: list[tuple[Array, Array]],
    rough: list[Array],
    masses: Masses | None,
) -> tuple[Boxes, Array, Array]:
    """``ends`` has ``leaf_arguments`` at both bounds, and ``rough`` their log t with noise."""
    near, _, observed, two_sided, *_ = view
    log_jacobian = jnp.where(observed, ends[0][1], 0.0)
    if masses is not None:
        is_empty = two_sided & masses.is_empty
        is_empty &= joint.margins.are_discrete | joint.margins.have_cure
        two_sided, log_jacobian = two_sided & ~is_empty, jnp.where(is_empty, -jnp.inf, log_jacobian)
    near_value, far_value = _values(joint, near), _values(joint, far)
    (log_t, near_slope), (log_end, far_slope) = ends
    log_end = jnp.where(two_sided, log_end, 0.0)
    log_ratio = jnp.where(two_sided, log_t - log_end, -1.0)
    eps = jnp.finfo(log_t.dtype).eps

    # A cell's width in t is a difference, or else |dt/dx| times its span in x. At a relative width
    # r, the first has an error of eps / r and the second of r^2, which cross at r = eps^(1/3). The
    # second also needs a slope that barely changes over the cell. Its factor of 10 is empirical.
    near_log_dt_dx = near_slope + joint.margins.log_density(near_value)
    far_log_dt_dx = far_slope + joint.margins.log_density(far_value)
    is_close = two_sided & near.is_inside & (log_ratio > -(eps ** (1 / 3)))
    is_narrow = is_close & (jnp.abs(near_log_dt_dx - far_log_dt_dx) < 10 * eps ** (1 / 3))
    if masses is not None:
        is_narrow &= ~joint.margins.are_discrete
        is_narrow &= jnp.maximum(near_value, far_value) < largest_time()
    span = jnp.where(is_narrow, jnp.abs(far_value - near_value), 1.0)
    by_slope = jnp.log(span) + (near_log_dt_dx + far_log_dt_dx) / 2
    if masses is not None:  # the same in u: |dt/du| times the margin's own mass
        by_mass = is_close & masses.is_known & ~is_narrow
        by_mass &= jnp.abs(near_slope - far_slope) < 10 * eps ** (1 / 3)
        by_slope = jnp.where(by_mass, masses.log_mass + (near_slope + far_slope) / 2, by_slope)
        is_narrow |= by_mass
    is_ordered = ~is_narrow & (log_ratio < 0)
    by_difference = log_end + log1mexp(jnp.where(is_ordered, log_ratio, -1.0))
    log_width = jnp.where(is_narrow, by_slope, by_difference)
    # An error in log t is a relative error in t. In the width it grows by end / width.
    noise = eps * (1 + jnp.abs(log_end))
    weights = jnp.exp(log_ratio), jnp.ones(())
    for again, found, weight in zip(rough, (log_t, log_end), weights, strict=False):
        noise += jnp.where(found == -jnp.inf, 0.0, weight * error_from_drift(again - found))
    error = jnp.where(is_ordered, noise / -jnp.expm1(log_ratio), jnp.inf)
    error = jax.lax.stop_gradient(jnp.where(is_narrow | ~two_sided, 0.0, error))
    if masses is not None:
        error += masses.error
    boxes = Boxes(*jnp.broadcast_arrays(log_t, log_width, observed, two_sided))
    return boxes, log_jacobian.sum(axis=-1), error.sum(axis=-1)
