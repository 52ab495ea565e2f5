"""Numbers held as a whole part and a rest, so that a formula such as 1 - exp(-t) keeps its digits.

Textbook generators lose them against 1: in 1 - (1 - e^-t)^a for a large t, or in e^-t near 0.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.logspace import once


class Split(NamedTuple):
    """whole + rest, where the whole part is exact."""

    whole: Any
    rest: Array

    @property
    def value(self) -> Array:
        return self.whole + self.rest


def of_constant(x: Array) -> Split:
    whole = lax.stop_gradient(jnp.where(jnp.abs(x) < 1e3, jnp.round(x), 0.0))
    return Split(whole, x - whole)


def add(x: Split, y: Split) -> Split:
    return Split(x.whole + y.whole, x.rest + y.rest)


def multiply(x: Split, y: Split) -> Split:
    return Split(x.whole * y.whole, x.whole * y.rest + x.rest * y.value)


def divide(x: Split, y: Split) -> Split:
    is_near_one = (jnp.abs(y.whole) == 1) & (jnp.abs(y.rest) < 0.5)
    whole = jnp.where(is_near_one, x.whole * y.whole, 0.0)
    moved = jnp.where(is_near_one, whole * y.rest, 0.0)
    return Split(whole, ((x.whole - whole * y.whole) + (x.rest - moved)) / y.value)


def exp(x: Array) -> Split:
    is_small = jnp.abs(x) < 0.5
    return Split(is_small.astype(x.dtype), jnp.where(is_small, jnp.expm1(x), jnp.exp(x)))


def log_abs(x: Split) -> Array:
    value = once(x.value)
    is_near_one = jnp.abs(jnp.abs(value) - 1) < 0.5
    rounded_away = jnp.where(is_near_one, ((x.whole - value) + x.rest) / value, 0.0)
    return jnp.log(jnp.abs(value)) + lax.stop_gradient(rounded_away)
