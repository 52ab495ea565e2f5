"""Kendall's tau and tail dependence for every pair of a tree's columns.

A pair's copula is that of the two columns' lowest common node. The measures here are on the data's
scale, so they allow for the columns that ``survival`` has turned round.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.generators import nesting
from numpyro_nac.generators.base import Generator
from numpyro_nac.likelihood.joint import Joint
from numpyro_nac.margins.sides import are_opposite


def kendall_tau(joint: Joint) -> Array:
    """Return the matrix of Kendall's tau, shaped ``(..., dim, dim)``."""
    tau = _by_pair(joint, lambda generator: generator.kendall_tau())
    if isinstance(joint.survival, bool):
        return tau
    return jnp.where(are_opposite(joint.survival, joint.tree.dim), -tau, tau)


def tail_dependence(joint: Joint) -> Array:
    """Return the lower and the upper tail dependence, shaped ``(..., dim, dim, 2)``."""
    lower = _by_pair(joint, lambda generator: generator.tail_dependence()[0])
    upper = _by_pair(joint, lambda generator: generator.tail_dependence()[1])
    # Opposite columns have none, even under negative dependence: as psi is convex,
    # P(U > 1 - q, V <= q) <= psi^-1(1 - q) |psi'(psi^-1(q))|, which is O(q) times o(1).
    are_alike, sides = ~are_opposite(joint.survival, joint.tree.dim), np.array(joint.survival)
    low, high = jnp.where(sides, upper, lower), jnp.where(sides, lower, upper)
    return jnp.stack([low * are_alike, high * are_alike], axis=-1)


def _by_pair(joint: Joint, measure: Callable[[Generator], Array]) -> Array:
    """Apply a measure to each pair's generator. It is NaN where the parameters are invalid."""
    matrix = joint.generators.by_column_pair(joint.tree, measure)
    is_valid = nesting.is_valid(joint.tree, joint.generators)[..., None, None]
    return jnp.where(is_valid, matrix, jnp.nan)
