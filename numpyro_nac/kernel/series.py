"""Truncated Taylor series of decreasing functions, scaled so that they stay in the range of floats.

Every series expands f(t - x) in x. The functions met in a valid tree are completely monotone, so
all their coefficients are then positive and nothing cancels.

A ``Series`` keeps the function's value apart, as a log, and measures x in a unit of its own, the
*step*. A function's *rate* bounds how fast its derivatives grow with their order, and a series'
*growth* is its step times that rate. The functions that take ``Coefficients`` work on bare arrays,
with the terms on the first axis.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.kernel.polynomial import convolve, correlate, degrees, pad, resize, times
from numpyro_nac.kernel.shapes import Batched, Coefficients
from numpyro_nac.numerics.logspace import materialize

# Series up to this length are multiplied and divided in one piece. Splitting them would skip some
# products, but would save less time than it adds in compiling.
_SHORT = 20
# ``feed_back`` solves a longer recurrence this many terms at a time.
_CHUNK = 8


class Series(NamedTuple):
    """A truncated Taylor series, with its value and its unit of x held as logs.

    It stands for f(t - step * x) = value * sum_k coefficients[k] x^k, where coefficients[0] = 1.
    """

    log_value: Batched
    log_step: Batched
    coefficients: Coefficients


class PowerSeries(NamedTuple):
    """The Taylor series of a power law, held by its exponent in place of its coefficients.

    It stands for f(t - step * x) = value * (1 - x)^(-exponent). The exponent depends on the model's
    parameters alone, and not on t.
    """

    log_value: Batched
    log_step: Batched
    exponent: Batched


Slopes = tuple[Series | PowerSeries, ...]
"""A composition of functions, given by the series of |f'| for each one, the innermost first."""


def constant(log_value: Batched) -> Series:
    """Return the series of order zero that has this value."""
    return Series(log_value, jnp.zeros_like(log_value), jnp.ones_like(log_value)[None])


def factorial_scale(order: int) -> float:
    """Return the number v that keeps k! / v^k between e^-v and about 1 for all k up to ``order``.

    Factorials are divided by powers of v so that they cannot overflow. By Stirling's formula the
    ratio is about (k / (e v))^k, which is least at k = v, and 1 at k = e v.
    """
    return max(order / math.e, 1.0)


def log_factorials(size: int, like: Batched) -> np.ndarray:
    """Return log 0!, ..., log (size - 1)! on a new first axis that broadcasts against ``like``."""
    values = np.array([math.lgamma(k + 1) for k in range(size)], like.dtype)
    return values.reshape((size,) + (1,) * like.ndim)


def log_growth(series: Series) -> Batched:
    """Return log(step * rate), which says how fast the series' derivatives grow with their order.

    The rate is the number with |f^(k)| <= f rate^k for every k in the series, and equality at the
    last order. The derivatives are log-convex in k, so the last one bounds them all. The result is
    used only to choose scales, so it has no derivative.
    """
    order = len(series.coefficients) - 1
    if order == 0:
        return jnp.zeros_like(series.log_step)
    last = lax.stop_gradient(series.coefficients[-1])
    return (jnp.log(jnp.abs(last)) + math.lgamma(order + 1)) / order


def log_combined_rate(log_first: Batched, log_second: Batched) -> Batched:
    """Combine two rates at which derivatives grow into one, all in logs.

    The true rate lies between the larger of the two and their sum. So does the result, which is the
    square root of the sum of their squares. It is only a scale, so it has no derivative.
    """
    return lax.stop_gradient(jnp.logaddexp(2 * log_first, 2 * log_second) / 2)


def restep(series: Series, log_step: Batched) -> Coefficients:
    """Return the coefficients that the series would have if x were measured in another step.

    The ratio of the steps has its powers capped, so a coefficient of zero stays zero however much
    longer the new step is.
    """
    return series.coefficients * capped_powers(log_step - series.log_step, len(series.coefficients))


def running_product(factors: Coefficients) -> Coefficients:
    """Return the cumulative products 1, f[0], f[0] f[1], ... along the first axis.

    The result is one term longer than ``factors``. On a CPU, a scan is far faster than ``cumprod``.
    """
    last, earlier = lax.scan(
        lambda product, factor: (product * factor, product),
        jnp.ones(factors.shape[1:], factors.dtype),
        factors,
    )
    return jnp.concatenate([earlier, last[None]])


def powers(x: Batched, size: int) -> Coefficients:
    """Return 1, x, ..., x^(size - 1) on a new first axis.

    They are found by repeated squaring, which XLA compiles to one fused loop.
    """
    k, x = degrees(size, x).astype(int), materialize(x)
    result = jnp.ones_like(x)[None]
    for bit in range((size - 1).bit_length()):
        result, x = result * jnp.where(k // 2**bit % 2 == 1, x, 1.0), x * x
    return materialize(result[:size])


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def capped_powers(log_x: Batched, size: int) -> Coefficients:
    """Return 1, x, ..., x^(size - 1) on a new first axis, given log x, without overflowing.

    The powers are capped at the square root of the largest float, so that 0 times a power is still
    0. That equals ``capped_exp(k * log_x)``, at a fraction of its cost.
    """
    return jnp.minimum(powers(jnp.exp(log_x), size), math.sqrt(jnp.finfo(log_x.dtype).max))


@capped_powers.defjvp
def _capped_powers_jvp(
    size: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Differentiate ``capped_powers`` by d x^k = k x^k d log x, which also applies past the cap."""
    result = capped_powers(*primals, size)
    return result, times(tangents[0], degrees(size, primals[0]) * result)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def evaluate_polynomials(table: np.ndarray, x: Batched) -> Coefficients:
    """Evaluate at x the polynomials whose fixed coefficients are the rows of ``table``.

    Entry k of the result's first axis is sum_j table[k, j] x^j.
    """
    return jnp.tensordot(table.astype(x.dtype), powers(x, table.shape[1]), 1, precision="highest")


@evaluate_polynomials.defjvp
def _evaluate_polynomials_jvp(
    table: np.ndarray, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Find the polynomials' values and their derivatives in x by a single matrix product."""
    slopes = np.roll(table * np.arange(table.shape[1]), -1, axis=1)
    values, slopes = jnp.split(evaluate_polynomials(np.vstack([table, slopes]), *primals), 2)
    return values, times(tangents[0], slopes)


def binomial_coefficients(
    exponent: Batched, order: int, step: Batched | float = 1.0
) -> Coefficients:
    """Return the Taylor coefficients of (1 - step * x)^(-exponent), up to x^order."""
    k = degrees(order, exponent)
    return running_product((exponent + k) * step / (k + 1))


def as_series(series: Series | PowerSeries, order: int) -> Series:
    """Convert a ``PowerSeries`` to a ``Series`` of this order. A ``Series`` is returned as it is.

    The step is shortened as the exponent grows, so that the coefficients do not overflow.
    """
    if isinstance(series, Series):
        return series
    step = lax.stop_gradient(1 / (1 + series.exponent / factorial_scale(order)))
    coefficients = binomial_coefficients(series.exponent, order, step)
    return Series(series.log_value, series.log_step + jnp.log(step), coefficients)


def from_log_derivative(log_value: Batched, decay: Series) -> Series:
    """Return the series of a function f, given log f and the series ``decay`` of -f'/f.

    This is how psi's series is found from its hazard's slope. The result is one order longer than
    ``decay``, and its step is chosen to keep the coefficients in range.
    """
    order = len(decay.coefficients)
    log_rate = log_combined_rate(decay.log_value, log_growth(decay) - decay.log_step)
    log_step = math.log(factorial_scale(order)) - log_rate
    slope = times(jnp.exp(decay.log_value + log_step), restep(decay, log_step))
    return Series(log_value, log_step, exp_of_integral(slope))


def feed_back(
    sources: Coefficients, terms: Coefficients, scales: np.ndarray | None = None
) -> Coefficients:
    """Solve a linear recurrence in which each coefficient depends on all the earlier ones.

    It returns as many c[k] as there are sources, where ``scales`` is 1 by default and

        c[k] = scales[k] * (sources[k] + sum_j terms[j] * c[k - 1 - j]).

    The quotient and the exponential of series both have this form.
    """
    terms = resize(terms, len(sources))
    pending = jnp.broadcast_to(sources, jnp.broadcast_shapes(sources.shape, terms.shape))
    scales = (np.ones(len(sources)) if scales is None else scales).astype(sources.dtype)

    def advance(pending: Array, scale: Array | np.ndarray) -> tuple[Array, Array]:
        """Finish the first pending coefficient, and add its contribution to the later ones."""
        latest = scale * pending[0]
        return pad(pending[1:], 0, 1) + times(latest, terms[: len(pending)]), latest

    if len(pending) <= _SHORT:
        return lax.scan(advance, pending, scales)[1]

    # A chunk is solved on short arrays, and then passed on to all later terms in one fused loop.
    def advance_chunk(pending: Array, scales: Array | np.ndarray) -> tuple[Array, Array]:
        latest = lax.scan(advance, pending[:_CHUNK], scales)[1]
        later = pending[_CHUNK:] + correlate(latest[::-1], resize(terms, len(pending) - 1))
        return pad(later, 0, _CHUNK), latest

    extra = -len(pending) % _CHUNK
    chunks = np.pad(scales, (0, extra)).reshape(-1, _CHUNK)
    solved = lax.scan(advance_chunk, pad(pending, 0, extra), chunks)[1]
    return solved.reshape(-1, *pending.shape[1:])[: len(pending)]


def multiply(a: Coefficients, b: Coefficients) -> Coefficients:
    """Return the product of two series, truncated to the length of the longer one."""
    size = max(len(a), len(b))
    if min(len(a), len(b)) <= _SHORT:
        return convolve(a, b)[:size]
    half = len(a) // 2  # the upper half of a needs only the lower half of b
    upper = convolve(a[half:], b[: size - half])[: size - half]
    return convolve(a[:half], b)[:size] + pad(upper, half, 0)


def integral(a: Coefficients) -> Coefficients:
    """Return the coefficients of the antiderivative that is 0 at x = 0. It is one term longer."""
    return pad(a * (1 / (degrees(len(a), a[0]) + 1)), 1, 0)


def derivative(a: Coefficients) -> Coefficients:
    """Return the coefficients of the derivative in x. It is one term shorter."""
    return a[1:] * degrees(len(a), a[0])[1:]


@jax.custom_jvp
def divide(numerator: Coefficients, denominator: Coefficients) -> Coefficients:
    """Return the quotient of two series, to the numerator's order. denominator[0] must be 1."""
    return feed_back(numerator, -denominator[1:])


@divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Differentiate the quotient q = a / b by dq = (da - q db) / b, which is one more division."""
    quotient, size = divide(*primals), len(primals[0])
    change = tangents[0] - convolve(quotient, tangents[1])[:size]
    return quotient, feed_back(change, -primals[1][1:])


@jax.custom_jvp
def exp_of_integral(slope: Coefficients) -> Coefficients:
    """Return the coefficients c of exp(F), where F(0) = 0 and F' has the coefficients ``slope``.

    The result is one term longer than ``slope``. It obeys k c[k] = sum_j slope[j] c[k - 1 - j].
    """
    return pad(feed_back(slope, slope, 1 / np.arange(1, len(slope) + 1)), 1, 0, 1.0)


@exp_of_integral.defjvp
def _exp_of_integral_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate ``exp_of_integral`` by d exp(F) = exp(F) dF, which needs no recurrence."""
    result, (tangent,) = exp_of_integral(*primals), tangents
    return result, pad(multiply(integral(tangent)[1:], result[:-1]), 1, 0)
