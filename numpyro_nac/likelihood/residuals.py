"""The Rosenblatt transform."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_nac.arrays.eager import is_staged, whole
from numpyro_nac.likelihood.censoring import Cells
from numpyro_nac.likelihood.joint import Joint, log_mass_and_lost

# The cells, their values, and their left-truncation points.
_Known = tuple[Cells, ArrayLike, ArrayLike]


def rosenblatt(
    joint: Joint,
    cells: Cells,
    value: ArrayLike,
    floor: ArrayLike,
    shape: tuple[int, ...],
    most: int | None,
) -> Array:
    """Each column's P(X <= value), given the cells before it, and every X above ``floor``."""
    known = cells, value, floor
    if joint.margins.can_flatten or is_staged():
        return _residuals(joint, known, shape, most)
    # A loop in JAX would close over the margins, and so be compiled again on each call.
    columns = range(joint.tree.dim)
    return jnp.stack([_residual(joint, known, shape, most, column) for column in columns], -1)


@whole(2, 3)
def _residuals(joint: Joint, known: _Known, shape: tuple[int, ...], most: int | None) -> Array:
    of_column = partial(_residual, joint, known, shape, most)
    return jnp.moveaxis(lax.map(of_column, jnp.arange(joint.tree.dim)), 0, -1)


def _residual(
    joint: Joint, known: _Known, shape: tuple[int, ...], most: int | None, column: int | Array
) -> Array:
    (cells, value, floor), dim = known, joint.tree.dim
    is_known, is_current = np.arange(dim) < column, np.arange(dim) == column
    lower = jnp.where(is_known, cells.lower, floor)
    upper = jnp.where(is_known, cells.upper, jnp.inf)
    # The residual is a ratio of two masses: with the column bounded at its value, and without.
    # That bound is put on the copula's natural side, where it adds no corners.
    if joint.survival:
        bounds = (lower, jnp.where(is_current, value, lower)), (upper, upper)
    else:
        bounds = (lower, lower), (upper, jnp.where(is_current, value, upper))
    lower, upper = (jnp.stack([jnp.broadcast_to(x, (*shape, dim)) for x in p]) for p in bounds)
    both = Cells(lower, upper, cells.observed & is_known)
    given, bounded = log_mass_and_lost(joint, both, most, np.array(most or 0))[0]
    log_ratio = jnp.minimum(bounded - given, 0.0)
    return -jnp.expm1(log_ratio) if joint.survival else jnp.exp(log_ratio)
