"""Give draws their pathwise derivative, by implicit differentiation of the Rosenblatt map.

A draw's conditional probabilities R(t; theta) are independent uniforms, whichever sampler made it.
Holding them fixed gives dt = -(dR/dt)^-1 (dR/dtheta) dtheta, where dR/dt is triangular. This is the
implicit reparameterisation gradient. It costs two likelihood gradients for each column, and none of
it is traced unless a derivative is asked for.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from numpyro_nac.censoring.boxes import Boxes, most_error
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.jax_utils.concrete import is_concrete
from numpyro_nac.kernel.shapes import CellValues
from numpyro_nac.likelihood.copula import log_argument_derivative
from numpyro_nac.likelihood.intervals.method import log_box_mass
from numpyro_nac.numerics.logspace import log1mexp
from numpyro_nac.tree import Tree

# The tree, and the most two-sided cells in a row.
_Static = tuple[Tree, int]
# What the draws depend on: the generators, and the boxes' log t and log width.
_Inputs = tuple[NodeGenerators, Array, Array]
# The boxes' observed and two-sided cells.
_Masks = tuple[Array, Array]


def with_derivative(
    log_t: CellValues,
    tree: Tree,
    generators: NodeGenerators,
    boxes: Boxes | None = None,
    most: int = 0,
) -> CellValues:
    """Return the draws ``log_t`` unchanged, but differentiable in the generators and the boxes.

    ``boxes`` has the bounds within which they were drawn, or is None if there were none. ``most``
    bounds a row's number of two-sided cells.
    """
    if is_concrete(generators, boxes):
        return log_t
    if boxes is None:
        nowhere = np.zeros(tree.dim, bool)
        boxes = Boxes(np.full(tree.dim, -np.inf), np.zeros(tree.dim), nowhere, nowhere)  # type: ignore[arg-type]
    return _attach_derivative((tree, most), log_t, (generators, *boxes[:2]), boxes[2:])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_derivative(static: _Static, log_t: Array, inputs: _Inputs, masks: _Masks) -> Array:
    """Return ``log_t`` as it is. The custom rule of this function is what ties it to ``inputs``."""
    return log_t


@_attach_derivative.defjvp
def _attach_derivative_jvp(static: _Static, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Return the draws, and the tangent that a change in the generators and boxes gives them."""
    log_t = _attach_derivative(static, *primals)  # which makes the higher derivatives right too
    return log_t, _tangent(static, log_t, *primals[1:], tangents[1])


@partial(jax.jit, static_argnums=0)
def _tangent(
    static: _Static, log_t: Array, inputs: _Inputs, masks: _Masks, change: _Inputs
) -> Array:
    """Return the change in the draws ``log_t`` that is caused by a ``change`` in ``inputs``.

    It solves the triangular system that keeps each conditional probability fixed. Observed cells do
    not move, and a probability that has lost its digits gives NaN.
    """
    dim = log_t.shape[-1]
    # Each column's probability has its own copy of the row, so one pass gives the whole Jacobian.
    copies = jnp.broadcast_to(log_t, (dim, *log_t.shape))
    conditionals, linear = jax.linearize(partial(_log_conditionals, static, masks), copies, inputs)
    still = jax.tree.map(jnp.zeros_like, change)
    (slopes,) = jax.linear_transpose(lambda x: linear(x, still), copies)(
        jnp.ones_like(conditionals)
    )
    is_observed = jnp.broadcast_to(masks[0], log_t.shape)
    jacobian = jnp.where(is_observed[..., None], jnp.eye(dim), jnp.moveaxis(slopes, 0, 1))
    # A probability that has lost its digits has lost its derivatives too.
    sign = jnp.where(is_observed, 0.0, jnp.where(jnp.isfinite(conditionals.T), -1.0, jnp.nan))
    push = sign * linear(jnp.zeros_like(copies), change).T
    return solve_triangular(jacobian, push[..., None], lower=True)[..., 0]


def _log_conditionals(static: _Static, masks: _Masks, drawn: Array, inputs: _Inputs) -> Array:
    """Return the log of the Rosenblatt map R at the draws, as (columns, rows).

    Each entry is the probability that the cell lies on one side of its draw, given the draws before
    it and the bounds of the others. ``drawn`` has a separate copy of the draws for each column.
    """
    (tree, most), (observed, two_sided) = static, masks
    generators, near, log_width = inputs
    order = np.arange(tree.dim) - np.arange(tree.dim)[:, None, None]
    is_before, is_current = (order < 0) & ~observed, (order == 0) & ~observed
    log_t, observed = jnp.where(is_before, drawn, near), observed | is_before
    # A one-sided cell is cut to its part beyond the draw, and a two-sided one to its part before.
    log_t = jnp.stack([log_t, jnp.where(is_current & ~two_sided, drawn, log_t)])
    if not most:
        total, part = log_argument_derivative(tree, generators, log_t, observed)
        return part - total
    is_cut = is_current & two_sided
    cut = jnp.where(is_cut, drawn + log1mexp(jnp.where(is_cut, near - drawn, -1.0)), log_width)
    widths = jnp.stack(jnp.broadcast_arrays(log_width, cut))
    arrays = jnp.broadcast_arrays(log_t, widths, observed, two_sided & ~is_before)
    boxes = Boxes(*(array.reshape(-1, tree.dim) for array in arrays))
    tiled = jax.tree.map(
        lambda x: x if len(x) == 1 else jnp.concatenate([x] * (2 * tree.dim)), generators
    )
    masses, errors = log_box_mass(tree, tiled, boxes, np.full(len(boxes.log_t), most))
    masses += jnp.where(lax.stop_gradient(errors) < 2 * most_error(masses.dtype), 0.0, jnp.nan)
    total, part = masses.reshape(log_t.shape[:-1])
    return part - total
