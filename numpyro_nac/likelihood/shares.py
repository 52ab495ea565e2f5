"""Weighted sums over a mixture's components, which run along the last axis.

A weight may be 0 and a mass may be 0. Neither sends a NaN into a value or a gradient, and the
derivative in a weight of 0 is still right.
"""

import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.arrays.eager import whole
from numpyro_nac.numerics.logspace import capped_exp


@whole()
def log_total(weights: Array, log_masses: Array) -> Array:
    """log of the sum of weight * mass."""
    terms, shift = _scaled_terms(weights, log_masses)
    total = terms.sum(axis=-1)
    return jnp.where(total == 0, -jnp.inf, shift + jnp.log(jnp.where(total == 0, 1.0, total)))


@whole()
def log_probability(weights: Array, log_masses: Array) -> Array:
    """``log_total`` for probabilities, with all its digits where they are near 1."""
    result = log_total.function(weights, log_masses)
    shortfall = jnp.where(weights == 0, 0.0, weights * jnp.expm1(log_masses)).sum(axis=-1)
    is_near = result > -0.5
    change = jnp.where(is_near, result, 0.0)
    precise = lax.stop_gradient(jnp.log1p(shortfall)) + (change - lax.stop_gradient(change))
    return jnp.where(is_near, precise, result)


@whole()
def shares(weights: Array, log_masses: Array) -> Array:
    """Each component's part of the total, by Bayes's rule; NaN if the total is 0."""
    terms, _ = _scaled_terms(weights, log_masses)
    total = terms.sum(axis=-1, keepdims=True)
    return terms / jnp.where(total == 0, 1.0, total) + jnp.where(total == 0, jnp.nan, 0.0)


@whole()
def average(parts: Array, values: Array) -> Array:
    """The sum of part * value. A component with no part may have no value."""
    is_unknown = jnp.isnan(parts) | jnp.isnan(values)
    total = (jnp.where(is_unknown, 0.0, parts) * jnp.where(is_unknown, 0.0, values)).sum(axis=-1)
    return jnp.where((is_unknown & (parts != 0)).any(axis=-1), jnp.nan, total)


def _scaled_terms(weights: Array, log_masses: Array) -> tuple[Array, Array]:
    """weight * mass / e^shift, with the shift that makes the largest 1."""
    is_used = weights > 0
    log_weights = jnp.log(jnp.where(is_used, weights, 1.0))
    log_terms = jnp.where(is_used, log_weights + log_masses, -jnp.inf)
    shift = lax.stop_gradient(log_terms.max(axis=-1))
    shift = jnp.where(shift == -jnp.inf, 0.0, shift)
    # These terms are 0, and are here for their derivative in the weight.
    unused = jnp.where(is_used | jnp.isnan(log_masses), -jnp.inf, log_masses) - shift[..., None]
    return jnp.exp(log_terms - shift[..., None]) + weights * capped_exp(unused), shift
