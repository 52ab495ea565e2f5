"""Draw whole rows by the first method that applies, and put them on the data's scale."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.arrays.concrete import first_index, is_concrete
from numpyro_nac.arrays.eager import Whole, whole
from numpyro_nac.generators import nesting
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.shapes import CellValues
from numpyro_nac.likelihood import joint as likelihood
from numpyro_nac.likelihood.boxes import Boxes
from numpyro_nac.likelihood.censoring import Cells
from numpyro_nac.likelihood.joint import Joint
from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.sides import Survival
from numpyro_nac.sampling import arrivals, inversion, radii
from numpyro_nac.tree import Tree

_invert = Whole(inversion.draw, static=(4, 5))


def sample(key: Array, joint: Joint, shape: tuple[int, ...]) -> Array:
    """Complete rows."""
    tree, num_rows = joint.tree, math.prod(shape)
    has_arrivals = arrivals.can_draw(tree, joint.generators)
    if not (num_rows and (has_arrivals or radii.can_draw(tree))):
        unknown = np.full(tree.dim, np.inf)
        return sample_within(key, joint, Cells(-unknown, unknown, np.False_), shape, 0)
    generators = lax.stop_gradient(joint.generators.as_rows(shape))
    if has_arrivals:
        return _to_data(joint, arrivals.draw(key, tree, generators, num_rows), shape)
    draws = _to_data(joint, radii.draw(key, tree, generators, num_rows), shape)
    return jnp.where(nesting.has_right_signs(tree, joint.generators)[..., None], draws, jnp.nan)


def sample_within(
    key: Array, joint: Joint, cells: Cells, shape: tuple[int, ...], most_two_sided: int
) -> Array:
    """Rows given what is known of their cells. A row that cannot be drawn is NaN."""
    tree = joint.tree
    if not math.prod(shape):
        return jnp.zeros((*shape, tree.dim))
    view = likelihood.view_from_copula(joint, cells)
    most = int(likelihood.count_two_sided(joint, view.two_sided, most_two_sided).max())
    boxes = lax.stop_gradient(likelihood.make_boxes(joint, view)[0])
    is_drawable = view.is_possible & (boxes.two_sided.sum(axis=-1) <= most)
    # A row that cannot be drawn must not hold up the others' loops.
    is_drawable &= joint.is_valid() & nesting.has_right_signs(tree, joint.generators)
    skip = ~is_drawable[..., None]
    boxes = boxes._replace(observed=boxes.observed | skip, two_sided=boxes.two_sided & ~skip)
    boxes = Boxes(*(jnp.broadcast_to(x, (*shape, tree.dim)).reshape(-1, tree.dim) for x in boxes))
    generators = lax.stop_gradient(joint.generators.as_rows(shape))
    log_t = _invert(key, tree, generators, boxes, most, joint.num_points)

    lower, upper = (jnp.asarray(end, float) for end in lax.stop_gradient(cells[:2]))
    draws = jnp.clip(_to_data(joint, log_t, shape), jnp.nextafter(lower, jnp.inf), upper)
    return jnp.where(cells.observed, cells.lower, jnp.where(skip, jnp.nan, draws))


def refuse_failed(draws: Array, sample_axes: int) -> Array:
    """``draws``, unless they are concrete and one is NaN. The rows follow the sample's axes."""
    if is_concrete(draws) and (index := first_index(np.isnan(draws))) is not None:
        row = ", ".join(map(str, index[sample_axes:-1])) or 0
        raise FloatingPointError(
            f"A draw for row {row} could not be made. The row is impossible, its parameters are "
            "invalid, it has more two-sided cells than max_two_sided, or its probability has lost "
            "its digits. docs/limits.md has the remedy for each."
        )
    return draws


def _to_data(joint: Joint, log_t: Array, shape: tuple[int, ...]) -> Array:
    loglog_u = _levels(joint.tree, joint.generators, log_t.reshape(*shape, joint.tree.dim))
    draws = _quantiles(
        joint.margins, loglog_u, joint.survival, can_flatten=joint.margins.can_flatten
    )
    return lax.stop_gradient(jnp.where(joint.is_valid()[..., None], draws, jnp.nan))


@whole(2)
def _quantiles(margins: Margins, loglog_u: Array, survival: Survival) -> Array:
    return margins.quantile(loglog_u, survival)


@jax.jit
def _levels(tree: Tree, generators: NodeGenerators, log_t: CellValues) -> CellValues:
    return lax.stop_gradient(generators).map_columns(tree, lambda g, x: g.loglog_psi(x), log_t)
