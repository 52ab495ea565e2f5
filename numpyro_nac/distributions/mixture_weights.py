"""Weighted sums over a mixture's components, which run along the last axis.

A component's *mass* is its probability or its density for a row, and is given as a log. A weight
may be 0 and a mass may be 0. Neither sends a NaN into a value or a gradient, and the derivative in
a weight of 0 is still right.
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
    """Return the log of the sum of weight * mass, which is the mixture's own log mass."""
    terms, shift = _scaled_terms(weights, log_masses)
    total = terms.sum(axis=-1)
    return jnp.where(total == 0, -jnp.inf, shift + jnp.log(jnp.where(total == 0, 1.0, total)))


@eager_jit()
def log_probability(weights: Array, log_masses: Array) -> Array:
    """Compute ``log_total`` for masses that are probabilities, keeping its digits near 1.

    There the value comes from the sum of weight * (mass - 1), and its slope from ``log_total``.
    """
    result = log_total.function(weights, log_masses)
    shortfall = jnp.where(weights == 0, 0.0, weights * jnp.expm1(log_masses)).sum(axis=-1)
    is_near = result > -0.5
    change = jnp.where(is_near, result, 0.0)
    precise = lax.stop_gradient(jnp.log1p(shortfall)) + (change - lax.stop_gradient(change))
    return jnp.where(is_near, precise, result)


@eager_jit()
def posterior_weights(weights: Array, log_masses: Array) -> Array:
    """Return each component's probability given the row, by Bayes's rule; NaN if none gives it."""
    terms, _ = _scaled_terms(weights, log_masses)
    total = terms.sum(axis=-1, keepdims=True)
    return terms / jnp.where(total == 0, 1.0, total) + jnp.where(total == 0, jnp.nan, 0.0)


@eager_jit()
def average(parts: Array, values: Array) -> Array:
    """Average the components' values with the weights ``parts``.

    The result is NaN if a value is, unless that component's weight is 0.
    """
    is_unknown = jnp.isnan(parts) | jnp.isnan(values)
    total = (jnp.where(is_unknown, 0.0, parts) * jnp.where(is_unknown, 0.0, values)).sum(axis=-1)
    return jnp.where((is_unknown & (parts != 0)).any(axis=-1), jnp.nan, total)


def _is_simplex(weights: AnyArray) -> Mask:
    """Return, for each row, whether its weights are 0 or more and sum to 1."""
    return (weights >= 0).all(axis=-1) & (abs(weights.sum(axis=-1) - 1) < _SUM_TOLERANCE)


def refuse_bad_weights(weights: np.ndarray) -> None:
    """Raise for the first row whose weights are negative, or do not sum to 1."""
    if (row := first_index(~_is_simplex(weights))) is not None:
        raise ValueError(
            f"weights{list(row) or ''} is {weights[row]}, with the sum {weights[row].sum():.6g}. "
            "They must be 0 or more, and sum to 1 over the last axis. For logits, use softmax."
        )


@eager_jit()
def usable(weights: Array, are_valid: Array) -> Array:
    """Return the weights, with zeros in each row where the mixture is not a distribution.

    That is so if the weights are faulty, or if a component with some weight is not valid. Zeros
    make the row's log-likelihood -inf, which is how faults in traced parameters are reported.
    """
    is_valid = _is_simplex(weights) & (are_valid | (weights == 0)).all(axis=-1)
    return jnp.where(is_valid[..., None], weights, 0.0)


@eager_jit()
def log_ratio(above: Array, below: Array) -> Array:
    """Divide one mass by another, in logs. The result is -inf if either of them is 0."""
    return jnp.where((above == -jnp.inf) | (below == -jnp.inf), -jnp.inf, above - below)


@eager_jit(2)
def pick(key: Array, parts: Array, shape: tuple[int, ...]) -> Array:
    """Draw a component's index for each row, with the probabilities ``parts``; -1 where NaN."""
    choice = jax.random.categorical(key, jnp.log(lax.stop_gradient(parts)), shape=shape)
    return jnp.where(jnp.isnan(parts).any(axis=-1), -1, choice)


def _scaled_terms(weights: Array, log_masses: Array) -> tuple[Array, Array]:
    """Return each weight * mass / e^shift, and the shift, which makes the largest term 1."""
    is_used = weights > 0
    log_weights = jnp.log(jnp.where(is_used, weights, 1.0))
    log_terms = jnp.where(is_used, log_weights + log_masses, -jnp.inf)
    shift = lax.stop_gradient(log_terms.max(axis=-1))
    shift = jnp.where(shift == -jnp.inf, 0.0, shift)
    # These terms are 0, and are here for their derivative in the weight.
    unused = jnp.where(is_used | jnp.isnan(log_masses), -jnp.inf, log_masses) - shift[..., None]
    return jnp.exp(log_terms - shift[..., None]) + weights * capped_exp(unused), shift
