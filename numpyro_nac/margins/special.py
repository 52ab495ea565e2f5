"""Log tail probabilities of the normal, Cauchy, hyperbolic secant, gamma and beta laws.

The gamma density is log-concave in log x, and the beta density in logit x. So one fixed quadrature
rule can integrate any tail of either. Unlike a series or a continued fraction, the rule costs the
same for every shape parameter, needs no test of convergence, and can be differentiated in every
argument to any order.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc
from jax.typing import ArrayLike

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# Stirling's series for log Gamma: B_2n / (2n (2n - 1)), highest order first.
_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
# That series is exact to rounding above _SHIFT. A smaller argument is first increased by _SHIFT.
_SHIFT = 12
_ERROR_AT_SHIFT = float(np.polyval(_STIRLING, _SHIFT**-2)) / _SHIFT
# ((1 + a)(1 + a / 2) ... (1 + a / 11) - 1) / a, highest order first.
_RISING = tuple((np.poly(-np.arange(1, _SHIFT))[:-1] / math.factorial(_SHIFT - 1)).tolist())
# The asymptotic series of Mills's ratio, in 1 / z^2: (-1)^n (2n - 1)!!, highest order first.
_MILLS = tuple((-1.0) ** n * math.prod(range(1, 2 * n, 2)) for n in range(18, 0, -1))
# The quadrature stops where the integrand has fallen by this many e-folds, to below eps.
_DEPTH = 38.0
# Past this s, e^-s is about eps, so the log of a tail's integrand is linear to rounding.
_LINEAR_FROM = 36.0
# The quadrature switches from the lower tail to the upper one this far past the mode. For tiny
# shapes, the mode itself is too far from the bend in the density for the nodes to resolve both.
_PAST_MODE = 0.25


def _quadrature_rule(size: int, warp: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of a Gauss-Legendre rule on (0, 1) that is crowded towards 0.

    The usual nodes t are moved to s = (e^(warp t) - 1) / (e^warp - 1).
    """
    t, weights = np.polynomial.legendre.leggauss(size)
    grown = np.expm1(warp * (t + 1) / 2)
    return grown / math.expm1(warp), weights / 2 * warp * (1 + grown) / math.expm1(warp)


_RULE = _quadrature_rule(32, 1.8)  # both numbers are empirical


def _log_integral(
    drop: Callable[[Array], Array], slope: Array, curvature: Array, last_slope: Array
) -> Array:
    """Return the log of the integral of e^-drop(s) over s > 0, which is a tail over its density.

    ``drop`` is how far the log density has fallen at the distance s into the tail. It must be
    convex, start as slope * s + curvature * s^2 / 2, and end with the slope ``last_slope``. The
    quadrature runs until the integrand is negligible. If ``drop`` becomes linear first, the rest is
    integrated in closed form.
    """
    # Find where drop = _DEPTH. The quadratic reaches it within a factor of 8 of there, so bisect
    # from the quadratic's solution.
    slope, curvature = lax.stop_gradient((jnp.maximum(slope, 0.0) / 2, curvature))
    guess = jnp.minimum(
        _DEPTH / (slope + jnp.hypot(slope, jnp.sqrt(_DEPTH / 2 * curvature))), _LINEAR_FROM
    )

    def bisect(end: Array, factor: Array) -> tuple[Array, None]:
        """Shorten the range of integration by ``factor``, if the integrand is negligible there."""
        is_deep = drop(jnp.minimum(end / factor, _LINEAR_FROM)) > _DEPTH
        return jnp.where(is_deep, end / factor, end), None

    end, _ = lax.scan(bisect, 8 * guess, jnp.asarray(8.0 ** (0.5 ** np.arange(6)), guess.dtype))
    end = lax.stop_gradient(jnp.minimum(end, _LINEAR_FROM))

    # Recomputing each term in the backward pass keeps the memory at that of the data.
    @jax.checkpoint
    def add_node(total: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
        """Add one (node, weight) pair's term to the quadrature sum."""
        return total + node[1] * jnp.exp(-drop(end * node[0])), None

    remainder = jnp.where(
        end < _LINEAR_FROM, 0.0, jnp.exp(-drop(end)) / (last_slope * _LINEAR_FROM)
    )
    nodes, weights = (jnp.asarray(column, end.dtype) for column in _RULE)
    return jnp.log(end) + jnp.log(lax.scan(add_node, remainder, (nodes, weights))[0])


def _unless_near_one(log_tail: Array) -> Array:
    """Return a log tail probability, or NaN where it is too near 0 to give the opposite tail.

    The opposite tail is found by subtraction from 1, and would be mostly rounding error. That
    happens at shape parameters below about 1e-9.
    """
    # A tail of eps^0.6 that is found by subtraction from 1 has a relative error of eps^0.4.
    return jnp.where(log_tail < -(float(jnp.finfo(log_tail.dtype).eps) ** 0.6), log_tail, jnp.nan)


def _floats(*values: ArrayLike) -> list[Array]:
    """Convert each value to an array of JAX's default floating-point type."""
    return [jnp.asarray(value, jnp.result_type(float)) for value in values]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _horner(coefficients: tuple[float, ...], x: Array) -> Array:
    """Evaluate a polynomial with fixed coefficients, highest order first, by Horner's rule."""
    total = jnp.zeros_like(x)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@_horner.defjvp
def _horner_jvp(
    coefficients: tuple[float, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Differentiate ``_horner`` by evaluating the derivative's own polynomial."""
    # One more polynomial compiles far faster than the product rule at every step.
    slope = _horner(tuple(np.polyder(coefficients).tolist()), *primals)
    return _horner(coefficients, *primals), slope * tangents[0]


@jax.jit
def _stirling_error(a: Array) -> Array:
    """Return log Gamma(a) minus Stirling's approximation to it, for any positive a.

    Callers cancel the approximation's large terms algebraically, and add only this remainder.
    """
    is_large = a > _SHIFT
    inverse = 1 / jnp.where(is_large, a, a + _SHIFT)
    series = inverse * _horner(_STIRLING, inverse**2)
    # For a small a, find log Gamma(1 + a) by recurrence, with every term of the order of a. JAX's
    # gammaln is off by 1e-14 there.
    a = jnp.where(is_large, 1.0, a)
    raised = (_SHIFT - 0.5) * jnp.log1p(a / _SHIFT) + a * jnp.log(_SHIFT + a) - a
    log_factorial = raised + (series - _ERROR_AT_SHIFT) - jnp.log1p(a * _horner(_RISING, a))
    return jnp.where(is_large, series, log_factorial - (a + 0.5) * jnp.log(a) + a - _HALF_LOG_2PI)


def _deviance(a: Array, excess: Array, log_x: Array) -> Array:
    """Return a log(x / a) - (x - a), given ``excess`` = x - a, accurately even for x near a.

    This is the log of x^a e^-x relative to its peak, which is at x = a.
    """
    is_near = jnp.abs(excess) < a / 2
    near = jnp.log1p(jnp.where(is_near, excess, 0.0) / a)
    return a * jnp.where(is_near, near, log_x - jnp.log(a)) - excess


def _log_peak(a: Array) -> Array:
    """Return log(a^a e^-a / Gamma(a)), the peak of the log density of log X for X ~ Gamma(a)."""
    return 0.5 * jnp.log(a) - _HALF_LOG_2PI - _stirling_error(a)


def log1p_square(x: Array) -> Array:
    """Return log(1 + x^2), without overflow for a huge x."""
    is_far = jnp.abs(x) > 1e8  # where 1 + x^2 rounds to x^2
    far = 2 * jnp.log(jnp.abs(jnp.where(is_far, x, 1.0)))
    return jnp.where(is_far, far, jnp.log1p(jnp.where(is_far, 0.0, x) ** 2))


@jax.jit
def normal_log_tail(z: Array) -> Array:
    """Return log P(Z > z) for a standard normal Z, at z >= 0.

    JAX's ``log_ndtr`` is not used, because its derivatives lose their digits far into the tail.
    """
    # From here on, the first term that the series leaves out, 37!! / z^38, is below eps.
    switch = 10.0 if z.dtype == jnp.float64 else 6.0
    is_far = z > switch
    far, near = jnp.where(is_far, z, switch), jnp.where(is_far, 0.0, z)
    inverse_square = (1 / far) ** 2
    mills = (1 + inverse_square * _horner(_MILLS, inverse_square)) / far
    log_factor = jnp.log(jnp.where(is_far, mills, erfc(near / math.sqrt(2)) / 2))
    return log_factor - jnp.where(is_far, far**2 / 2 + _HALF_LOG_2PI, 0.0)


def cauchy_log_tail(z: Array) -> Array:
    """Return log P(Z > z) for a standard Cauchy Z, at z >= 0."""
    is_far = z > 1e8  # where arctan(1 / z) rounds to 1 / z
    near = jnp.log(jnp.arctan2(1.0, jnp.where(is_far, 1.0, z)))
    return jnp.where(is_far, -jnp.log(jnp.where(is_far, z, 1.0)), near) - math.log(math.pi)


def secant_log_tail(z: Array) -> Array:
    """Return log P(Z > z) at z >= 0, for the hyperbolic secant density 1 / (pi cosh z).

    That is the distribution of NumPyro's ``SoftLaplace``, and of the log of a ``HalfCauchy``.
    """
    is_far = z > 20  # where arctan(e^-z) rounds to e^-z
    near = jnp.log(jnp.arctan(jnp.exp(-jnp.where(is_far, 0.0, z))))
    return jnp.where(is_far, -z, near) + math.log(2 / math.pi)


@jax.jit
def gamma_log_kernel(a: ArrayLike, rate: ArrayLike, value: ArrayLike) -> Array:
    """Return log(x^a e^-x / Gamma(a)) at x = rate * value.

    This is the log density of log X for X ~ Gamma(a, rate). It keeps its digits for a large a.
    """
    a, rate, value = _floats(a, rate, value)
    return _deviance(a, rate * value - a, jnp.log(rate) + jnp.log(value)) + _log_peak(a)


@jax.jit
def gamma_log_tail(a: ArrayLike, rate: ArrayLike, value: ArrayLike) -> tuple[Array, Array]:
    """Return the log probability of one tail of Gamma(a, rate), and whether it is the upper tail.

    The tail is the one that leads away from the bulk of the distribution, starting at ``value``.
    """
    a, rate, value = _floats(a, rate, value)
    x = rate * value
    is_upper = x > a + _PAST_MODE
    sign = jnp.where(is_upper, 1.0, -1.0)

    def drop(s: Array) -> Array:
        """Return how far the log density of log x has fallen, at the distance s into the tail."""
        return x * jnp.expm1(sign * s) - a * sign * s

    log_integral = _log_integral(drop, sign * (x - a), x, last_slope=a)
    return _unless_near_one(gamma_log_kernel(a, rate, value) + log_integral), is_upper


def _mirrored(a: Array, b: Array, x: Array) -> tuple[Array, Array, Array]:
    """Return (a, b, x), or (b, a, 1 - x) if x > 1/2, to measure a beta law from its nearer end."""
    is_high = x > 0.5
    return jnp.where(is_high, b, a), jnp.where(is_high, a, b), jnp.where(is_high, 1 - x, x)


@jax.jit
def beta_log_kernel(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """Return log(x^a (1 - x)^b / B(a, b)), the log density of logit X for X ~ Beta(a, b)."""
    a, b, x = _floats(a, b, x)
    peaks = _log_peak(jnp.stack(jnp.broadcast_arrays(a, b, a + b)))  # stacked to compile once
    log_peak = peaks[0] + peaks[1] - peaks[2]
    log_total = jnp.log(a + b)
    a, b, x = _mirrored(a, b, x)
    excess = x * b - (1 - x) * a
    first = _deviance(a, excess, log_total + jnp.log(x))
    return log_peak + first + _deviance(b, -excess, log_total + jnp.log1p(-x))


@jax.jit
def beta_log_tail(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> tuple[Array, Array]:
    """Return the log probability of one tail of Beta(a, b), and whether it is the upper tail.

    The tail is the one that leads away from the bulk of the distribution, starting at ``x``.
    """
    a, b, x = _floats(a, b, x)
    near, far, p = _mirrored(a, b, x)
    total = a + b
    is_inward = p * (total + 2 * _PAST_MODE) > near + _PAST_MODE
    sign = jnp.where(is_inward, 1.0, -1.0)

    def drop(s: Array) -> Array:
        """Return how far the log density of logit x has fallen, at the distance s into the tail."""
        return total * jnp.log1p(p * jnp.expm1(sign * s)) - near * sign * s

    slope, curvature = sign * (total * p - near), total * p * (1 - p)
    last_slope = jnp.where(is_inward, far, near)
    log_integral = _log_integral(drop, slope, curvature, last_slope=last_slope)
    return _unless_near_one(beta_log_kernel(a, b, x) + log_integral), is_inward != (x > 0.5)
