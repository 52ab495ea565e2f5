"""The Rosenblatt transform."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.censoring import Cells
from numpyro_nac.likelihood import Joint, log_mass


def rosenblatt(
    joint: Joint, cells: Cells, value: Any, floor: Any, shape: tuple[int, ...], most: int | None
) -> Array:
    """Each column's P(X <= value), given the cells before it, and every X above ``floor``."""
    dim = joint.tree.dim

    def residual(column: Array) -> Array:
        is_known, is_current = np.arange(dim) < column, np.arange(dim) == column
        lower = jnp.where(is_known, cells.lower, floor)
        upper = jnp.where(is_known, cells.upper, jnp.inf)
        # The column itself is bounded on the copula's natural side.
        if joint.survival:
            bounds = (lower, jnp.where(is_current, value, lower)), (upper, upper)
        else:
            bounds = (lower, lower), (upper, jnp.where(is_current, value, upper))
        lower, upper = (jnp.stack([jnp.broadcast_to(x, (*shape, dim)) for x in p]) for p in bounds)
        given, bounded = log_mass(joint, Cells(lower, upper, cells.observed & is_known), most)
        log_share = jnp.minimum(bounded - given, 0.0)
        return -jnp.expm1(log_share) if joint.survival else jnp.exp(log_share)

    return jnp.moveaxis(lax.map(residual, jnp.arange(dim)), 0, -1)
