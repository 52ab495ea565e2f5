"""Elementary functions in logs that keep their digits, and finite derivatives, in both tails.

Most of them choose between two formulas by the size of their argument. Their derivatives are
written out, which is both safer and shorter than letting JAX differentiate both branches. ``Level``
holds a probability in a form that is accurate near 0 and near 1.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

# Below this, log(f(exp(x))) = x to double precision for any f(y) = y + O(y^2), as e^-40 is 4e-18.
LINEAR = -40.0

_Function = Callable[[Array], Array]


# Return the argument, but make XLA compute it a single time and store it. XLA otherwise fuses a
# value into each of its uses, and so repeats even an exponential.
materialize = lax.optimization_barrier


def _with_slope(slope: Callable[[Array, Array], Array]) -> Callable[[_Function], _Function]:
    """Return a decorator that gives a function of x the derivative ``slope(x, function(x))``."""

    def decorate(function: _Function) -> _Function:
        wrapped = jax.custom_jvp(function)
        wrapped.defjvps(lambda tangent, value, x: tangent * slope(x, value))
        return wrapped

    return decorate


@_with_slope(lambda x, value: -jnp.exp(x - value))
def log1mexp(x: Array) -> Array:
    """Return log(1 - e^x) for x < 0, accurately both near 0 and far below it."""
    # The forms meet at e^x = 1/2: above it 1 - e^x would cancel, and below it the log would.
    is_near, power = x > -math.log(2), jnp.exp(x)
    rest = jnp.where(is_near, -jnp.expm1(x), 1 - power)
    # The second term restores what 1 - power has rounded away.
    return jnp.log(rest) + jnp.where(is_near, 0.0, ((1 - rest) - power) / rest)


@_with_slope(lambda x, value: value + 1)
def expm1(x: Array) -> Array:
    """Return e^x - 1, with a derivative that needs no second exponential.

    That derivative is the value plus 1, so it has an absolute error of eps, and loses its relative
    accuracy where x is far below 0.
    """
    return materialize(jnp.expm1(x))


def _decay(x: Array) -> Array:
    """Return e^-|x|, stored so that ``softplus`` and its derivative use the same exponential."""
    return materialize(jnp.exp(-jnp.abs(x)))


@_with_slope(lambda x, value: jnp.where(x >= 0, 1.0, _decay(x)) / (1 + _decay(x)))
def softplus(x: Array) -> Array:
    """Return log(1 + e^x), without overflow."""
    return jnp.maximum(x, 0.0) + jnp.log1p(_decay(x))


def log_softplus(x: Array) -> Array:
    """Return log(log(1 + e^x)), which stays finite where e^x underflows."""
    return jnp.where(x < LINEAR, x, jnp.log(jnp.where(x < LINEAR, 1.0, materialize(softplus(x)))))


def _log_exprel_slope(x: Array, _: Array) -> Array:
    """Return the derivative of ``log_exprel``, which is 1 / (1 - e^-x) - 1 / x.

    That difference cancels near 0, so its Bernoulli series is used there.
    """
    is_small = jnp.abs(x) < 0.05
    small, size = jnp.where(is_small, x, 0.0), jnp.where(is_small, 1.0, jnp.abs(x))
    series = small * (1 / 12 - small**2 * (1 / 720 - small**2 * (1 / 30240 - small**2 / 1209600)))
    # This is the same expm1 as in the value, so XLA computes it once.
    falling = 1 / size + (1 + 1 / jnp.where(is_small, -1.0, expm1(-jnp.abs(x))))
    return jnp.where(is_small, 0.5 + series, jnp.where(x > 0, 1 - falling, falling))


@_with_slope(_log_exprel_slope)
def log_exprel(x: Array) -> Array:
    """Return log((e^x - 1) / x), which is smooth through x = 0 and does not overflow."""
    size = jnp.abs(x)
    # Below 0.02, the first term left out, x^8 / 9,676,800, is far under rounding.
    series = x / 2 + x**2 * (1 / 24 - x**2 * (1 / 2880 - x**2 / 181440))
    return jnp.where(size < 0.02, series, jnp.maximum(x, 0.0) + jnp.log(-expm1(-size) / size))


def polynomial(coefficients: np.ndarray, x: Array) -> Array:
    """Evaluate a polynomial with fixed coefficients, the highest first, as ``jnp.polyval`` does.

    The value and each of its derivatives compile to a single fused loop.
    """

    def horner(x: Array) -> Array:
        return reduce(lambda total, c: total * x + float(c), coefficients, jnp.zeros_like(x))

    return _with_slope(lambda x, _: polynomial(np.polyder(coefficients), x))(horner)(x)


def mean_decay(x: Array) -> Array:
    """Return (1 - e^-x) / x for x >= 0, which is the mean of e^-s for s between 0 and x."""
    is_small = x < 1e-3  # there the quotient's derivative would cancel, and x^5 / 720 < eps
    small, large = jnp.where(is_small, x, 0.0), jnp.where(is_small, 1.0, x)
    series = 1 - small * (1 / 2 - small * (1 / 6 - small * (1 / 24 - small / 120)))
    return jnp.where(is_small, series, -expm1(-large) / large)


@_with_slope(lambda x, value: jnp.exp(x - value - jnp.exp(x)))
def _log_complement(loglog_u: Array) -> Array:
    """Return log(1 - u), given log(-log u)."""
    return jnp.where(loglog_u < LINEAR, loglog_u, log1mexp(-jnp.exp(loglog_u)))


@_with_slope(lambda x, value: -jnp.exp((x - _log_complement(x)) - (jnp.exp(x) + value)))
def _loglog_complement(loglog_u: Array) -> Array:
    """Return log(-log(1 - u)), given log(-log u)."""
    log_u = -jnp.exp(loglog_u)
    return jnp.where(log_u < LINEAR, log_u, jnp.log(-_log_complement(loglog_u)))


@_with_slope(lambda x, value: jnp.exp(x - value - log1mexp(x)))
def _loglog_from_log_complement(x: Array) -> Array:
    """Return log(-log u), given x = log(1 - u)."""
    return jnp.where(x < LINEAR, x, jnp.log(-log1mexp(x)))


class Level(NamedTuple):
    """A probability u in (0, 1), held in two forms so that it keeps its digits at either end."""

    log: Array
    """log u, which stays exact where u underflows."""
    loglog: Array
    """log(-log u), which stays exact where 1 - u underflows."""

    @classmethod
    def from_log(cls, log_u: Array) -> "Level":
        """Return the level u, given log u."""
        return cls(log_u, jnp.log(-log_u))

    @classmethod
    def from_loglog(cls, loglog_u: Array) -> "Level":
        """Return the level u, given log(-log u)."""
        return cls(-jnp.exp(loglog_u), loglog_u)

    @classmethod
    def from_log_complement(cls, log_complement: Array) -> "Level":
        """Return the level u, given log(1 - u)."""
        return cls(log1mexp(log_complement), _loglog_from_log_complement(log_complement))

    @classmethod
    def from_both(cls, log_u: Array, log_complement: Array) -> "Level":
        """Return the level u from the smaller of log u and log(1 - u), which is more accurate."""
        is_low = log_u < log_complement
        low = cls.from_log(jnp.where(is_low, log_u, -1.0))
        high = cls.from_log_complement(jnp.where(is_low, -1.0, log_complement))
        return cls(*(jnp.where(is_low, *pair) for pair in zip(low, high, strict=True)))

    @property
    def log_complement(self) -> Array:
        """The value log(1 - u)."""
        return _log_complement(self.loglog)

    def complement(self) -> "Level":
        """Return the level 1 - u."""
        return Level(self.log_complement, _loglog_complement(self.loglog))


@jax.custom_jvp
def log_add(x: Array, y: Array) -> Array:
    """Return log(e^x + e^y). The derivatives stay finite if one of the two is -inf."""
    return jnp.logaddexp(x, y)


log_add.defjvps(
    lambda tangent, _, x, y: tangent * lax.logistic(x - y),
    lambda tangent, _, x, y: tangent * lax.logistic(y - x),
)


@_with_slope(lambda x, value: value)
def capped_exp(x: Array) -> Array:
    """Return e^x, capped at the square root of the largest float so that 0 * e^x is always 0."""
    return jnp.exp(jnp.minimum(x, 0.5 * math.log(jnp.finfo(x.dtype).max)))


def log1p_product(weight: ArrayLike, log_x: Array) -> tuple[Array, Array]:
    """Return log(1 + weight * x) and weight * x / (1 + weight * x), given log x.

    Neither overflows for a huge x. The weight is not differentiated through its log, so the
    derivatives in it are right even at weight = 0.
    """
    shift = jnp.maximum(jnp.log(jnp.abs(lax.stop_gradient(weight))) + lax.stop_gradient(log_x), 0.0)
    term = weight * capped_exp(log_x - shift)
    total = jnp.exp(-shift) + term
    return shift + jnp.log(total), term / total
