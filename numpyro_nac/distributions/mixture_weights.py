"""Weighted sums over a mixture's components, which run along the last axis.

A weight may be 0 and a mass may be 0. Neither sends a NaN into a value or a gradient, and the
derivative in a weight of 0 is still right.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.jax_utils.concrete import AnyArray, Mask, first_index
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.numerics.logspace import capped_exp

# How far the weights' sum may be from 1. It allows for float32.
_SUM_TOLERANCE = 1e-5


@eager_jit()
def log_total(weights: Array, log_masses: Array) -> Array:
    """log of the sum of weight * mass."""
    terms, shift = _scaled_terms(weights, log_masses)
    total = terms.sum(axis=-1)
    return jnp.where(total == 0, -jnp.inf, shift + jnp.log(jnp.where(total == 0, 1.0, total)))


@eager_jit()
def log_probability(weights: Array, log_masses: Array) -> Array:
    """``log_total`` for probabilities, with all its digits where they are near 1."""
    result = log_total.function(weights, log_masses)
    shortfall = jnp.where(weights == 0, 0.0, weights * jnp.expm1(log_masses)).sum(axis=-1)
    is_near = result > -0.5
    change = jnp.where(is_near, result, 0.0)
    precise = lax.stop_gradient(jnp.log1p(shortfall)) + (change - lax.stop_gradient(change))
    return jnp.where(is_near, precise, result)


@eager_jit()
def posterior_weights(weights: Array, log_masses: Array) -> Array:
    """Each component's part of the total, by Bayes's rule; NaN if the total is 0."""
    terms, _ = _scaled_terms(weights, log_masses)
    total = terms.sum(axis=-1, keepdims=True)
    return terms / jnp.where(total == 0, 1.0, total) + jnp.where(total == 0, jnp.nan, 0.0)


@eager_jit()
def average(parts: Array, values: Array) -> Array:
    """The sum of part * value. A component with no part may have no value."""
    is_unknown = jnp.isnan(parts) | jnp.isnan(values)
    total = (jnp.where(is_unknown, 0.0, parts) * jnp.where(is_unknown, 0.0, values)).sum(axis=-1)
    return jnp.where((is_unknown & (parts != 0)).any(axis=-1), jnp.nan, total)


def _is_simplex(weights: AnyArray) -> Mask:
    return (weights >= 0).all(axis=-1) & (abs(weights.sum(axis=-1) - 1) < _SUM_TOLERANCE)


def refuse_bad_weights(weights: np.ndarray) -> None:
    if (row := first_index(~_is_simplex(weights))) is not None:
        raise ValueError(
            f"weights{list(row) or ''} is {weights[row]}, with the sum {weights[row].sum():.6g}. "
            "They must be 0 or more, and sum to 1 over the last axis. For logits, use softmax."
        )


@eager_jit()
def usable(weights: Array, are_valid: Array) -> Array:
    """The weights, or zeros where they or a component in use do not make a distribution."""
    is_valid = _is_simplex(weights) & (are_valid | (weights == 0)).all(axis=-1)
    return jnp.where(is_valid[..., None], weights, 0.0)


@eager_jit()
def log_ratio(above: Array, below: Array) -> Array:
    """The log of a quotient, which is -inf if either mass is 0."""
    return jnp.where((above == -jnp.inf) | (below == -jnp.inf), -jnp.inf, above - below)


@eager_jit(2)
def pick(key: Array, parts: Array, shape: tuple[int, ...]) -> Array:
    """A component for each row; -1 where there are no parts."""
    choice = jax.random.categorical(key, jnp.log(lax.stop_gradient(parts)), shape=shape)
    return jnp.where(jnp.isnan(parts).any(axis=-1), -1, choice)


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
