"""Draw complete rows by the fastest sampler that applies, and put them on the data's scale.

The samplers return log t for each cell. The functions here attach its derivative, and then map it
through psi and the margins' quantile functions. In each, ``shape`` is the result's shape without
its last axis of columns.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.censoring.boxes import Boxes
from numpyro_nac.censoring.masks import Cells
from numpyro_nac.censoring.point_masses import as_ranges
from numpyro_nac.generators import nesting
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.jax_utils.concrete import first_index, is_concrete
from numpyro_nac.jax_utils.eager import EagerJit, eager_jit
from numpyro_nac.kernel.shapes import CellValues
from numpyro_nac.likelihood import joint as likelihood
from numpyro_nac.likelihood.censored_joint import CensoredJoint, unless
from numpyro_nac.likelihood.joint import Joint
from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.sides import Survival
from numpyro_nac.sampling import arrivals, descent, inversion, pathwise, plateaus, radii
from numpyro_nac.tree import Tree

_invert = EagerJit(inversion.draw, static=(4,))


def sample_seen(key: Array, censored: CensoredJoint, shape: tuple[int, ...]) -> Array:
    """Draw complete rows as they would enter a study: above their entry times, if there are any."""
    if censored.censoring.entry is None:
        return sample(key, censored.joint, shape)
    cells = censored.orthant(censored.floor, np.inf)
    return sample_within(key, censored.joint, cells, shape, censored.most_far(above=True) or 0)


def sample_given(
    key: Array, censored: CensoredJoint, value: Array, shape: tuple[int, ...]
) -> Array:
    """Draw complete rows conditional on ``value`` and its censoring masks.

    Observed cells keep their values, and censored or missing ones are drawn. A faulty row is NaN.
    """
    cells, is_bad = censored.cells(value)
    draws = sample_within(key, censored.joint, cells, shape, censored.most_two_sided or 0)
    return unless(is_bad[..., None], jnp.nan, draws)


def sample(key: Array, joint: Joint, shape: tuple[int, ...]) -> Array:
    """Draw complete rows from the joint distribution, with no condition.

    It uses arrivals if the generators allow, then radii if the tree's size does, and otherwise
    inversion. A row whose parameters are invalid is NaN.
    """
    tree, num_rows = joint.tree, math.prod(shape)
    has_arrivals = arrivals.can_draw(tree, joint.generators)
    if not (num_rows and (has_arrivals or radii.can_draw(tree))):
        unknown = np.full(tree.dim, np.inf)
        return sample_within(key, joint, Cells(-unknown, unknown, np.False_), shape, 0)
    generators = joint.generators.as_rows(shape)
    draw = descent.draw if has_arrivals else radii.draw
    log_t = draw(key, tree, lax.stop_gradient(generators), num_rows)
    if not joint.margins.have_atoms:
        log_t = pathwise.with_derivative(log_t, tree, generators)
    draws = _to_data(joint, log_t, shape)
    if has_arrivals:
        return draws
    return jnp.where(nesting.has_right_signs(tree, joint.generators)[..., None], draws, jnp.nan)


def sample_within(
    key: Array, joint: Joint, cells: Cells, shape: tuple[int, ...], most_two_sided: int
) -> Array:
    """Draw complete rows conditional on the observed values and the bounds in ``cells``.

    ``most_two_sided`` bounds a row's number of two-sided cells if they are traced, and cannot be
    counted. A row that cannot be drawn is NaN.
    """
    tree = joint.tree
    if not math.prod(shape):
        return jnp.zeros((*shape, tree.dim))
    cells = as_ranges(cells, joint.margins)
    view = likelihood.view_from_copula(joint, cells)
    most = int(likelihood.count_two_sided(joint, view.two_sided, most_two_sided).max())
    boxes, log_jacobian, _ = likelihood.make_boxes(joint, view)
    is_drawable = view.is_possible & (boxes.two_sided.sum(axis=-1) <= most)
    if joint.margins.have_atoms:
        is_drawable &= log_jacobian != -jnp.inf
    # A row that cannot be drawn must not hold up the others' loops.
    is_drawable &= joint.is_valid() & nesting.has_right_signs(tree, joint.generators)
    skip = ~is_drawable[..., None]
    boxes = boxes._replace(observed=boxes.observed | skip, two_sided=boxes.two_sided & ~skip)
    rows = Boxes(*(jnp.broadcast_to(x, (*shape, tree.dim)).reshape(-1, tree.dim) for x in boxes))
    problem = joint.generators.as_rows(shape), rows
    log_t = _invert(key, tree, *lax.stop_gradient(problem), most)
    if not joint.margins.have_atoms:
        log_t = pathwise.with_derivative(log_t, tree, *problem, most)
    draws = _to_data(joint, log_t, shape)

    lower, upper = (jnp.asarray(end, float) for end in lax.stop_gradient(cells[:2]))
    first = jnp.nextafter(lower, jnp.inf)
    if joint.margins.have_atoms:
        first = jnp.where(joint.margins.are_discrete, lower + 1, first)
        if joint.has_ranges and most:
            arguments = jax.random.fold_in(key, 1), boxes, (lower, upper), draws
            draws = plateaus.redraw(
                joint.margins, *arguments, can_flatten=joint.margins.can_flatten
            )
            draws = lax.stop_gradient(draws)
    draws = jnp.clip(draws, first, upper)
    return jnp.where(cells.observed, cells.lower, jnp.where(skip, jnp.nan, draws))


def refuse_failed(draws: Array, sample_axes: int) -> Array:
    """Return ``draws``, but raise a FloatingPointError if they are concrete and any is NaN.

    The message names the row, which is the index after the first ``sample_axes`` axes.
    """
    if is_concrete(draws) and (index := first_index(np.isnan(draws))) is not None:
        row = ", ".join(map(str, index[sample_axes:-1])) or 0
        raise FloatingPointError(
            f"A draw for row {row} could not be made. The row is impossible, its parameters are "
            "invalid, it has more two-sided cells than max_two_sided, or its probability has lost "
            "its digits. docs/limits.md has the remedy for each."
        )
    return draws


def _to_data(joint: Joint, log_t: Array, shape: tuple[int, ...]) -> Array:
    """Convert draws of log t to the data's scale, with NaN where the parameters are invalid."""
    loglog_u = _levels(joint.tree, joint.generators, log_t.reshape(*shape, joint.tree.dim))
    draws = _quantiles(
        joint.margins, loglog_u, joint.survival, can_flatten=joint.margins.can_flatten
    )
    draws = jnp.where(joint.is_valid()[..., None], draws, jnp.nan)
    # With point masses the draws are not reparameterised. NumPyro then uses a score-function term,
    # to which a pathwise derivative must not be added.
    return lax.stop_gradient(draws) if joint.margins.have_atoms else draws


@eager_jit(2)
def _quantiles(margins: Margins, loglog_u: Array, survival: Survival) -> Array:
    """Return the margins' values at the levels log(-log u), as one compiled program."""
    return margins.quantile(loglog_u, survival)


@jax.jit
def _levels(tree: Tree, generators: NodeGenerators, log_t: CellValues) -> CellValues:
    """Convert each cell's log t to its level log(-log u), by the generator of its own node."""
    return generators.map_columns(tree, lambda g, x: g.loglog_psi(x), log_t)
