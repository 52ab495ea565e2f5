"""The likelihood of cells on the data's scale, from the margins and the copula together.

The *mass* of a row is the joint density in its observed cells, integrated over the ranges of the
other cells. ``log_mass`` computes it in three steps:

1. ``view_from_copula`` sends the cells' bounds through the margins, to get levels and densities.
2. If no cell is two-sided, one derivative of the copula gives its part of the mass. Otherwise
   ``make_boxes`` turns the levels into boxes in t, and ``intervals`` finds the boxes'
   probabilities.
3. The margins' densities are multiplied in. An impossible row gets -inf, and a row that could not
   be computed accurately gets NaN.

Comparisons of concrete data are made in NumPy, so that even under ``jit`` we know which cells are
two-sided. The arithmetic lies in separate functions, each compiled as one program outside ``jit``.
"""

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
    """The distribution of a complete row: a tree, its generators and the columns' margins.

    It knows nothing of the data or their masks. It is a pytree, so compiled functions can take it.
    """

    tree: Tree
    generators: NodeGenerators
    margins: Margins
    survival: Survival = field(metadata={"static": True})
    has_ranges: bool = field(default=False, metadata={"static": True})
    """Whether censoring or delayed entry may give a cell two finite bounds."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the rows over which the generators' or the margins' parameters vary."""
        shapes = self.margins.batch_shapes(self.tree).values()
        return np.broadcast_shapes(self.generators.batch_shape, *shapes)

    @property
    def two_sided_by_value(self) -> np.ndarray:
        """A mask of the columns in which a cell may be two-sided even though it is not censored.

        These are the discrete columns, and those with a ``Cure`` margin and ``survival=False``.
        """
        return self.margins.are_discrete | (self.margins.have_cure & np.logical_not(self.survival))

    def run(self, step: EagerJit[T], shape: tuple[int, ...], *args: Any) -> T:
        """Return ``step(self, *args)``, compiled as one program if we are outside ``jit``.

        ``shape`` is the shape of the rows. It tells the step how much work there is, and so how
        much time is worth spending on compiling.
        """
        cells = math.prod(shape) * self.tree.dim
        return step(self, *args, cells=cells, can_flatten=self.margins.can_flatten)

    def is_valid(self) -> Array:
        """Return, for each element of the batch, whether the parameters define a distribution."""
        return self.validity()[0]

    def validity(self) -> tuple[Array, Array]:
        """Return two masks over the batch: all the parameters are valid, and the generators' are.

        The generators are valid if their parameters are in range and meet the nesting conditions.
        """
        passes = nesting.passes_sign_test(self.tree, self.generators)
        return self.run(_validity, self.batch_shape, passes)

    def with_safe_parameters(self, nests: Array) -> "Joint":
        """Return a copy in which invalid parameters cannot send NaN into a gradient.

        A row with invalid parameters gets -inf in the end, but a NaN on the way there would spoil
        the gradient of the other rows too. ``nests`` is the second result of ``validity``.
        """
        generators = self.generators
        if all(group.batch_shape[:-1] == nests.shape for group in generators.groups):
            generators = jax.tree.map(lambda x: stop_gradient_unless(nests, x), generators)
        return replace(
            self, generators=generators, margins=self.margins.with_safe_parameters(self.tree.dim)
        )


@eager_jit()
def _validity(joint: Joint, passes: Mask) -> tuple[Array, Array]:
    """Test the parameters' ranges and nesting conditions, and return the masks of ``validity``.

    ``passes`` is the result of the numerical sign test, for generators with no known condition.
    """
    nests = nesting.meets_conditions(joint.tree, joint.generators, passes)
    return nests & joint.margins.are_valid(joint.tree.dim).all(axis=-1), nests


class Side(NamedTuple):
    """One of the two bounds of each cell, in a form that is safe to pass to the margins."""

    value: AnyArray
    """The bound if it is strictly inside the support, and otherwise some point that is."""
    is_inside: Mask
    """Whether ``value`` is the real bound. If it is not, results at ``value`` must be discarded."""


class View(NamedTuple):
    """A table's cells as the copula sees them, after they have gone through the margins.

    Each cell's uniform variable U is at most the level of its near bound. In a two-sided cell, U is
    also above the level of the far bound. With ``survival=True`` the level falls as x rises, so the
    near bound is the cell's lower end. Otherwise it is the upper end.

    The last two fields have one element for each row, and the others one for each cell.
    """

    near: Side
    far_bound: AnyArray
    observed: Mask
    two_sided: Mask
    loglog_u: Array
    """log(-log u) at the near bound. It is -inf, for u = 1, if that is outside the support."""
    log_u: Array | None
    """log u at the near bound if the margins are uniform, when it has all its digits; else None."""
    log_density: Array
    """The sum of the margins' log densities over the row's observed cells."""
    is_possible: Array
    """Whether the margins give the row a positive probability."""


def log_mass(joint: Joint, cells: Cells, most_two_sided: int | None) -> Array:
    """Return the log of each row's joint density, integrated over the cells that are not observed.

    Args:
        joint: The distribution of a complete row.
        cells: What is known of each cell.
        most_two_sided: The most two-sided cells in any row, or None as a promise that there are
            none. It decides how much to compute when the cells are traced, and cannot be counted.

    Returns:
        An array with one element for each row. It is -inf if the row is impossible or the
        parameters are invalid. Under a JAX transformation it is NaN if the row has more two-sided
        cells than were allowed for, or if it cannot be computed accurately.

    Raises:
        FloatingPointError: In place of that NaN, if the result is concrete.
    """
    result, is_inaccurate = log_mass_and_failures(joint, cells, most_two_sided)
    # Under grad the mask is concrete although the result is not. We must not raise there, because a
    # sampler that is looking for a starting point needs the NaN in order to try another.
    if is_concrete(result, is_inaccurate) and (row := first_index(is_inaccurate)) is not None:
        joint.margins.refuse_nan(joint.tree, has_failed=True)
        raise FloatingPointError(
            f"The probability of row {', '.join(map(str, row)) or 0} has lost its digits, or the "
            "row has more two-sided cells than max_two_sided. Its corners may cancel, a parameter "
            "may be huge, or a margin or generator that is given as a formula may be too far in "
            "its tail. docs/limits.md has the remedy for each."
        )
    return result


def log_mass_error(joint: Joint, cells: Cells, most_two_sided: int | None) -> Array:
    """Estimate the absolute error that two-sided cells add to each row's ``log_mass``.

    The estimate leaves out the ordinary rounding that every row has, so it is 0 if no cell is
    two-sided. It has no derivative.
    """
    view = view_from_copula(joint, cells)
    counts = count_two_sided(joint, view.two_sided, most_two_sided)
    if not counts.any():
        return jnp.zeros(())
    boxes, _, width_error = make_boxes(joint, view)
    error = _by_row(joint, boxes, counts)[1] + width_error
    return jax.lax.stop_gradient(jnp.where(view.is_possible, error, 0.0))


def log_mass_and_failures(
    joint: Joint, cells: Cells, most_two_sided: int | None, counts: np.ndarray | None = None
) -> tuple[Array, Array]:
    """Compute ``log_mass``, but return a mask of the inaccurate rows in place of raising an error.

    The first result is the log mass, which is NaN in those rows, and the second is the mask. A
    caller that already has a bound on each row's number of two-sided cells can pass it as
    ``counts``, and the cells are then not counted.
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
    is_inaccurate: Mask
    if counts.any():
        result, is_inaccurate = _log_box_mass(joint, view, counts)
    else:
        # The work only guides how hard to compile. Past about 16 columns, an empirical figure, a
        # row's cost grows with the square of its length.
        work = math.prod(shape) * joint.tree.dim * max(1, joint.tree.dim / 16)
        levels = (view.loglog_u, "loglog u") if view.log_u is None else (view.log_u, "log u")
        result = _log_copula(
            joint.tree, joint.generators, levels[0], view.observed, levels[1], cells=work
        )
        is_inaccurate = np.False_ if most_two_sided is None else view.two_sided.any(axis=-1)
    terms = result, view.log_density, view.is_possible, is_valid, is_inaccurate
    return _total(*terms, cells=math.prod(shape))


_log_copula = EagerJit(log_copula_derivative, static=(4,))


@eager_jit()
def _total(
    log_copula: Array, log_density: Array, is_possible: Array, is_valid: Array, is_inaccurate: Array
) -> tuple[Array, Array]:
    """Add the copula's and the margins' parts of each row's log mass, and mark the failures.

    Returns the sum and the final mask of inaccurate rows. The sum is -inf in a row that is
    impossible or has invalid parameters. Any other row is NaN if it was already marked as
    inaccurate, or if its sum is NaN or +inf.
    """
    # Without the barrier, XLA would repeat the tests below all through the gradient.
    result, is_possible = materialize(log_copula + log_density), is_possible & is_valid
    is_inaccurate = is_possible & (is_inaccurate | ~(result < jnp.inf))
    return jnp.where(
        is_possible, jnp.where(is_inaccurate, jnp.nan, result), -jnp.inf
    ), is_inaccurate


def view_from_copula(joint: Joint, cells: Cells) -> View:
    """Send the cells through the margins, and sort them into observed, two-sided and the rest.

    If the cells and the margins' support are concrete, the comparisons are made in NumPy. The masks
    of the result are then concrete too, even under ``jit``.
    """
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
    """Evaluate the margins at the near bounds, and return the last four fields of a ``View``.

    Those are log(-log u); log u if the margins are uniform, and otherwise None; each row's log
    density; and whether the row is possible.
    ``meets_support`` says, for each row, whether all its cells overlap their margins' support.
    """
    loglog_u, by_cell = joint.margins.level_and_density(_values(joint, near), joint.survival)
    loglog_u = jnp.where(near.is_inside, loglog_u, -jnp.inf)
    # If an observed cell's u has rounded to 1, it would be mistaken for a missing cell. The NaN
    # makes its row a failure instead.
    loglog_u = jnp.where(observed & (loglog_u == -jnp.inf), jnp.nan, loglog_u)
    if joint.margins.are_uniform:
        value = _values(joint, near)
        log_u = by_side(joint.survival, jnp.log1p(-value), jnp.log(value))
        log_u = jnp.where(near.is_inside, log_u, 0.0)
        log_u = jnp.where(observed & (log_u == 0), jnp.nan, log_u)
        is_possible = meets_support & (log_u != -jnp.inf).all(axis=-1)  # XLA flushes subnormals
        return loglog_u, log_u, jnp.zeros((), log_u.dtype), is_possible
    # If the hazard -log u would overflow, the probability is taken as 0. The factor of e^20 leaves
    # room for the sums and products that follow.
    is_beyond = loglog_u > math.log(jnp.finfo(loglog_u.dtype).max) - 20
    if joint.margins.have_atoms:  # a u of exactly 0 would send NaN into the other rows' gradient
        loglog_u = jnp.where(is_beyond, 0.0, loglog_u)
    log_density = jnp.where(observed, by_cell, 0).sum(axis=-1)
    return loglog_u, None, log_density, meets_support & ~is_beyond.any(axis=-1)


def count_two_sided(joint: Joint, two_sided: Mask, most: int | None) -> np.ndarray:
    """Return the number of two-sided cells in each row, as a NumPy array.

    A traced mask cannot be counted, so the result is then the bound ``most``. This raises a
    ValueError if a row has more such cells than a tree of this size allows.
    """
    counts = np.sum(two_sided, axis=-1) if is_concrete(two_sided) else np.array(most or 0)
    refuse_many_two_sided(joint.tree, int(counts.max(initial=0)))
    return counts


def _rows(joint: Joint, array: Mask) -> tuple[int, ...]:
    """Return the shape of the rows, once an array of cells is broadcast against the parameters."""
    return np.broadcast_shapes(array.shape[:-1], joint.batch_shape)


def _side(joint: Joint, bound: AnyArray) -> Side:
    """Return a bound as a ``Side``, replacing it wherever it is not inside the margins' support."""
    low, high = map(keep_concrete, joint.margins.bounds())
    is_inside = (bound > low) & (bound < high)
    return Side(where(is_inside, bound, without_gradient(interior_point(low, high))), is_inside)


def _values(joint: Joint, side: Side) -> Array:
    """Return a side's values as a JAX array of floats, with an element for every column."""
    value = jnp.asarray(side.value, float)
    return jnp.broadcast_to(value, (*value.shape[:-1], joint.tree.dim))


def _loglog_level(joint: Joint, side: Side) -> Array:
    """Return log(-log u) at a side's bounds, or -inf where a bound is outside the support."""
    loglog_u = joint.margins.loglog_level(_values(joint, side), joint.survival)
    return jnp.where(side.is_inside, loglog_u, -jnp.inf)


def _log_box_mass(joint: Joint, view: View, counts: np.ndarray) -> tuple[Array, Array]:
    """Return the copula's part of ``log_mass`` for a table that has two-sided cells.

    The second result marks the rows that could not be computed accurately. ``counts`` bounds each
    row's number of two-sided cells.
    """
    boxes, log_jacobian, width_error = make_boxes(joint, view)
    result, error = _by_row(joint, boxes, counts)
    if not result.size:
        return result, jnp.zeros(result.shape, bool)
    errors = error, width_error, boxes.two_sided, counts
    return _check_digits(result, log_jacobian, view.loglog_u, *errors, cells=view.loglog_u.size)


def _by_row(joint: Joint, boxes: Boxes, counts: np.ndarray) -> tuple[Array, Array]:
    """Return each box's log mass and its estimated error, for boxes with any leading axes.

    ``log_box_mass`` takes one axis of rows, so the rows are flattened for it and then restored.
    """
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
    """Add the log Jacobian to the boxes' log masses, and mark the rows that are inaccurate.

    A row is inaccurate if the errors of its mass and of its cells' widths together pass the
    tolerance, if it has more two-sided cells than ``counts`` allowed for, or if the Jacobian is so
    large that its rounding swamps the sum. Returns the sum and that mask.
    """
    is_kept = (error + width_error < most_error(result.dtype)) & (two_sided.sum(-1) <= counts)
    result += log_jacobian
    return result, ~is_kept | has_cancelled(result, log_jacobian, jnp.exp(loglog_u.max(axis=-1)))


def make_boxes(joint: Joint, view: View) -> tuple[Boxes, Array, Array]:
    """Turn the cells' levels into boxes on the generator's scale, t = psi^-1(u).

    Returns:
        The boxes; each row's sum of log |dt/du| over its observed cells; and each row's sum of the
        estimated relative errors of its cells' widths. The second result is -inf in a row that has
        a cell to which its margin gives no mass.
    """
    far = _side(joint, where(view.two_sided, view.far_bound, np.nan))
    tree, generators, rows = joint.tree, joint.generators, _rows(joint, view.loglog_u)
    masses, far_level = joint.run(_far_level, rows, view.near, far, view.loglog_u)
    levels = view.loglog_u, far_level
    ends = [leaf_arguments(tree, generators, level) for level in levels]
    noisy = []
    if not generators.are_exact:  # a formula's t may have fewer digits
        generators, levels = generators.with_noise(), jax.lax.stop_gradient(levels)
        noisy = [leaf_arguments(tree, generators, level)[0] for level in levels]
    return joint.run(_make_boxes, rows, view, far, ends, noisy, masses)


@eager_jit()
def _far_level(
    joint: Joint, near: Side, far: Side, near_loglog: Array
) -> tuple[Masses | None, Array]:
    """Return the cells' probabilities under their margins, and log(-log u) at their far bounds.

    The probabilities are None unless some margin has point masses. ``near_loglog`` is log(-log u)
    at the near bounds.
    """
    # The far hazard is capped at e^20 times the near one. The far corner is negligible by then, and
    # a larger hazard might overflow.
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
    noisy: list[Array],
    masses: Masses | None,
) -> tuple[Boxes, Array, Array]:
    """Find each two-sided cell's width in t, with its error, and return ``make_boxes``'s results.

    The width of a narrow cell comes from the slope of t, because a difference would cancel.

    ``ends`` holds log t and log |dt/du| at the near bounds, and then at the far ones. ``noisy``
    holds the same two log t, computed with added noise to reveal their rounding error. It is empty
    unless a generator is a user's formula. ``masses`` comes from ``_far_level``.
    """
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

    # A cell's width in t is either the difference of its ends, or |dt/dx| times its span in x. At a
    # relative width r, the first has a relative error of eps / r and the second of r^2, so we
    # switch at r = eps^(1/3). The second also needs a slope that barely changes across the cell.
    # The factor of 10 in that test is empirical.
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
    # An error in log t is a relative error in t. The subtraction magnifies it by end / width.
    noise = eps * (1 + jnp.abs(log_end))
    weights = jnp.exp(log_ratio), jnp.ones(())
    for again, found, weight in zip(noisy, (log_t, log_end), weights, strict=False):
        noise += jnp.where(found == -jnp.inf, 0.0, weight * error_from_drift(again - found))
    error = jnp.where(is_ordered, noise / -jnp.expm1(log_ratio), jnp.inf)
    error = jax.lax.stop_gradient(jnp.where(is_narrow | ~two_sided, 0.0, error))
    if masses is not None:
        error += masses.error
    boxes = Boxes(*jnp.broadcast_arrays(log_t, log_width, observed, two_sided))
    return boxes, log_jacobian.sum(axis=-1), error.sum(axis=-1)
