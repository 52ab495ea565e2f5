"""A shortcut for the likelihood of independent counts or categories, which are not censored.

Such a model is an ordinary regression, and it is the null model against which a copula is tested.
Its likelihood is the product of the margins' masses. The general method would find the levels at
both ends of every cell, which costs many times more than the cell's mass.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.censoring.masks import Censoring
from numpyro_nac.jax_utils.concrete import AnyArray, Mask
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.likelihood.joint import Joint


def is_product_of_masses(joint: Joint, censoring: Censoring) -> bool:
    """Return whether the shortcut applies: all columns are independent, discrete and uncensored.

    Cells may be missing, but there must be no delayed entry.
    """
    masks = censoring.right_censored, censoring.left_censored, censoring.upper, censoring.entry
    is_uncensored = all(mask is None for mask in masks)
    return is_uncensored and joint.generators.are_independent and all(joint.margins.are_discrete)


def log_product_of_masses(joint: Joint, value: AnyArray, missing: Mask) -> Array:
    """Return each row's log-likelihood as the sum of its cells' log masses, less the missing ones.

    Call it only if ``is_product_of_masses``. A row gets -inf if one of its values is outside the
    support, or if a margin's parameters are invalid.
    """
    is_valid, nests = joint.validity()
    rows = np.broadcast_shapes(value.shape[:-1], joint.batch_shape)
    return joint.with_safe_parameters(nests).run(_log_product, rows, value, missing, is_valid)


@eager_jit()
def _log_product(joint: Joint, value: Array, missing: Array, is_valid: Array) -> Array:
    """Sum the log masses of each row's cells, as one compiled step of ``log_product_of_masses``."""
    low, high = joint.margins.bounds()
    is_inside = (value > low) & (value <= high) & jnp.isfinite(value)
    point = jnp.where(is_inside, value, 0.0) + jnp.zeros(joint.tree.dim)
    log_masses = joint.margins.log_mass(point - 1, point, has_ranges=False)[0]
    total = jnp.where(missing, 0.0, jnp.where(is_inside, log_masses, -jnp.inf)).sum(axis=-1)
    return jnp.where(is_valid, total, -jnp.inf)
