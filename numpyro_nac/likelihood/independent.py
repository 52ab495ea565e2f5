"""The likelihood of independent counts or categories, which is a product of their margins' masses.

Such a model is an ordinary regression, and the null model of a copula. The general method would
find both tails of every cell, which costs many times more than its mass.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.censoring.masks import Censoring
from numpyro_nac.jax_utils.concrete import AnyArray, Mask
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.likelihood.joint import Joint


def is_product_of_masses(joint: Joint, censoring: Censoring) -> bool:
    """Return whether the columns are independent and discrete, and no cell can be censored."""
    masks = censoring.right_censored, censoring.left_censored, censoring.upper, censoring.entry
    is_uncensored = all(mask is None for mask in masks)
    return is_uncensored and joint.generators.are_independent and all(joint.margins.are_discrete)


def log_product_of_masses(joint: Joint, value: AnyArray, missing: Mask) -> Array:
    """Return each row's log-likelihood, or -inf if the row is impossible or a margin is invalid."""
    is_valid, nests = joint.validity()
    rows = np.broadcast_shapes(value.shape[:-1], joint.batch_shape)
    return joint.with_safe_parameters(nests).run(_log_product, rows, value, missing, is_valid)


@eager_jit()
def _log_product(joint: Joint, value: Array, missing: Array, is_valid: Array) -> Array:
    low, high = joint.margins.bounds()
    is_inside = (value > low) & (value <= high) & jnp.isfinite(value)
    point = jnp.where(is_inside, value, 0.0) + jnp.zeros(joint.tree.dim)
    log_masses = joint.margins.log_mass(point - 1, point, has_ranges=False)[0]
    total = jnp.where(missing, 0.0, jnp.where(is_inside, log_masses, -jnp.inf)).sum(axis=-1)
    return jnp.where(is_valid, total, -jnp.inf)
