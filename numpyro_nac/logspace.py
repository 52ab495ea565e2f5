"""Elementary functions in logs that keep their digits, and finite gradients, in both tails.

Each branch of a `where` gets an argument that is safe for it, or its NaN would reach the gradient.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

# Below this, log(f(exp(x))) = x to double precision for any f(y) = y + O(y^2).
_LINEAR = -40.0


class Level(NamedTuple):
    """A probability u in (0, 1), in the two forms that hold its digits at either end."""

    log: Array
    """log u"""
    loglog: Array
    """log(-log u), which stays exact where 1 - u underflows"""

    @classmethod
    def from_log(cls, log_u: Array) -> "Level":
        return cls(log_u, jnp.log(-log_u))

    @classmethod
    def from_loglog(cls, loglog_u: Array) -> "Level":
        return cls(-jnp.exp(loglog_u), loglog_u)

    @classmethod
    def from_log_complement(cls, log_complement: Array) -> "Level":
        """The level u, given log(1 - u)."""
        is_linear = log_complement < _LINEAR
        log_u = log1mexp(log_complement)
        loglog_u = jnp.log(-jnp.where(is_linear, -1.0, log_u))
        return cls(log_u, jnp.where(is_linear, log_complement, loglog_u))

    @property
    def log_complement(self) -> Array:
        """log(1 - u)"""
        is_linear = self.loglog < _LINEAR
        return jnp.where(is_linear, self.loglog, log1mexp(jnp.where(is_linear, -1.0, self.log)))

    def complement(self) -> "Level":
        """The level 1 - u."""
        is_linear, log_complement = self.log < _LINEAR, self.log_complement
        loglog = jnp.log(-jnp.where(is_linear, -1.0, log_complement))
        return Level(log_complement, jnp.where(is_linear, self.log, loglog))


def log1mexp(x: Array) -> Array:
    """log(1 - e^x) for x < 0."""
    is_near = x > -math.log(2)
    near = jnp.log(-jnp.expm1(jnp.where(is_near, x, -1.0)))
    return jnp.where(is_near, near, jnp.log1p(-jnp.exp(jnp.where(is_near, -1.0, x))))


def softplus(x: Array) -> Array:
    """log(1 + e^x), with derivatives that are accurate in both tails."""
    is_positive = x > 0
    return jnp.where(is_positive, x, 0.0) + jnp.log1p(jnp.exp(jnp.where(is_positive, -x, x)))


def log_add(x: Array, y: Array) -> Array:
    """log(e^x + e^y) for finite x and y."""
    is_larger = x > y
    gap = jnp.where(is_larger, y - x, x - y)
    return jnp.where(is_larger, x, y) + jnp.log1p(jnp.exp(gap))


def log_sum(terms: Array) -> Array:
    """The log of the sum of exp(terms) over the first axis, where any or all may be -inf."""
    if len(terms) == 1:
        return terms[0]
    top = lax.stop_gradient(terms.max(axis=0))
    is_empty = top == -jnp.inf
    total = jnp.sum(jnp.exp(terms - jnp.where(is_empty, 0.0, top)), axis=0)
    return top + jnp.log(jnp.where(is_empty, 1.0, total))


def log_softplus(x: Array) -> Array:
    """log(log(1 + e^x))."""
    is_linear = x < _LINEAR
    return jnp.where(is_linear, x, jnp.log(softplus(jnp.where(is_linear, 0.0, x))))


def log_exprel(x: Array) -> Array:
    """log((e^x - 1) / x), smooth through 0."""
    is_small = jnp.abs(x) < 0.02
    small = jnp.where(is_small, x, 0.0)
    series = small / 2 + small**2 * (1 / 24 - small**2 * (1 / 2880 - small**2 / 181440))
    size = jnp.where(is_small, 1.0, jnp.abs(x))
    return jnp.where(is_small, series, jnp.maximum(x, 0.0) + jnp.log(-jnp.expm1(-size) / size))


def capped_exp(x: Array) -> Array:
    """e^x, saturating at the square root of the largest float, so that 0 * e^x stays 0."""
    return jnp.exp(jnp.minimum(x, 0.5 * math.log(jnp.finfo(x.dtype).max)))


def log1p_product(weight: ArrayLike, log_x: Array) -> tuple[Array, Array]:
    """log(1 + weight * x), and the second term's share of that sum.

    The weight stays out of logs, so the derivatives in it survive at weight = 0.
    """
    shift = lax.stop_gradient(jnp.maximum(jnp.log(weight) + log_x, 0.0))
    term = weight * capped_exp(log_x - shift)
    total = jnp.exp(-shift) + term
    return shift + jnp.log(total), term / total
