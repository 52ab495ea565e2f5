"""Truncated Taylor series of decreasing functions, scaled so that they stay in range.

Every series expands in t - x. The functions met in a valid tree are completely monotone, so all
their coefficients are then positive and nothing cancels.

x is measured in a *step* of the series' own, and the function's value is kept apart as a log. A
*rate* bounds how fast derivatives grow with their order, and *growth* is step times rate.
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

# Up to this length, splitting a triangular loop saves less than it adds in compiling.
_SHORT = 20
# A longer recurrence is solved this many terms at a time.
_CHUNK = 8


class Series(NamedTuple):
    """f(t - step * x) = value * sum_k coefficients[k] x^k, with coefficients[0] = 1."""

    log_value: Batched
    log_step: Batched
    coefficients: Coefficients


class PowerSeries(NamedTuple):
    """f(t - step * x) = value * (1 - x)^(-exponent), for an exponent set by parameters alone."""

    log_value: Batched
    log_step: Batched
    exponent: Batched


Slopes = tuple[Series | PowerSeries, ...]
"""The series of |f'| for each function f of a chain, the innermost first."""


def constant(log_value: Batched) -> Series:
    """A series of order zero."""
    return Series(log_value, jnp.zeros_like(log_value), jnp.ones_like(log_value)[None])


def factorial_scale(order: int) -> float:
    """The v that keeps k! / v^k between e^-v and about 1 for every k up to ``order``.

    By Stirling's formula, the ratio is about (k / (e v))^k: least at k = v, and 1 at k = e v.
    """
    return max(order / math.e, 1.0)


def log_factorials(size: int, like: Batched) -> np.ndarray:
    """log 0!, ..., log (size - 1)! on a new first axis that broadcasts against ``like``."""
    values = np.array([math.lgamma(k + 1) for k in range(size)], like.dtype)
    return values.reshape((size,) + (1,) * like.ndim)


def log_growth(series: Series) -> Batched:
    """log(step * rate), for the rate with |f^(k)| <= f rate^k, and equality at the last order.

    The derivatives are log-convex in k, so the last one bounds them all. It is only a scale.
    """
    order = len(series.coefficients) - 1
    if order == 0:
        return jnp.zeros_like(series.log_step)
    last = lax.stop_gradient(series.coefficients[-1])
    return (jnp.log(jnp.abs(last)) + math.lgamma(order + 1)) / order


def log_combined_rate(log_first: Batched, log_second: Batched) -> Batched:
    """The root of the sum of two rates' squares. It is only a scale, so it has no derivative.

    The true rate lies between the larger of the two and their sum, and so does this.
    """
    return lax.stop_gradient(jnp.logaddexp(2 * log_first, 2 * log_second) / 2)


def restep(series: Series, log_step: Batched) -> Coefficients:
    """The coefficients for another step. Zeros stay zeros, however much longer that step is."""
    return series.coefficients * capped_powers(log_step - series.log_step, len(series.coefficients))


def running_product(factors: Coefficients) -> Coefficients:
    """1, f[0], f[0] f[1], ...; on a CPU a scan is far faster than ``cumprod``."""
    last, earlier = lax.scan(
        lambda product, factor: (product * factor, product),
        jnp.ones(factors.shape[1:], factors.dtype),
        factors,
    )
    return jnp.concatenate([earlier, last[None]])


def powers(x: Batched, size: int) -> Coefficients:
    """1, x, ..., x^(size - 1) by repeated squaring, which is one fused loop."""
    k, x = degrees(size, x).astype(int), materialize(x)
    result = jnp.ones_like(x)[None]
    for bit in range((size - 1).bit_length()):
        result, x = result * jnp.where(k // 2**bit % 2 == 1, x, 1.0), x * x
    return materialize(result[:size])


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def capped_powers(log_x: Batched, size: int) -> Coefficients:
    """1, x, ..., x^(size - 1), saturating as ``capped_exp`` does, at a fraction of its cost."""
    return jnp.minimum(powers(jnp.exp(log_x), size), math.sqrt(jnp.finfo(log_x.dtype).max))


@capped_powers.defjvp
def _capped_powers_jvp(
    size: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    result = capped_powers(*primals, size)
    return result, times(tangents[0], degrees(size, primals[0]) * result)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def evaluate_polynomials(table: np.ndarray, x: Batched) -> Coefficients:
    """sum_j table[k, j] x^j, for each k."""
    return jnp.tensordot(table.astype(x.dtype), powers(x, table.shape[1]), 1, precision="highest")


@evaluate_polynomials.defjvp
def _evaluate_polynomials_jvp(
    table: np.ndarray, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    slopes = np.roll(table * np.arange(table.shape[1]), -1, axis=1)
    values, slopes = jnp.split(evaluate_polynomials(np.vstack([table, slopes]), *primals), 2)
    return values, times(tangents[0], slopes)


def binomial_coefficients(
    exponent: Batched, order: int, step: Batched | float = 1.0
) -> Coefficients:
    """The coefficients of (1 - step * x)^(-exponent)."""
    k = degrees(order, exponent)
    return running_product((exponent + k) * step / (k + 1))


def as_series(series: Series | PowerSeries, order: int) -> Series:
    """Write out a power's coefficients, on a step short enough for a large exponent."""
    if isinstance(series, Series):
        return series
    step = lax.stop_gradient(1 / (1 + series.exponent / factorial_scale(order)))
    coefficients = binomial_coefficients(series.exponent, order, step)
    return Series(series.log_value, series.log_step + jnp.log(step), coefficients)


def from_log_derivative(log_value: Batched, decay: Series) -> Series:
    """The series of f, one order longer than that of its rate of decay -f'/f."""
    order = len(decay.coefficients)
    log_rate = log_combined_rate(decay.log_value, log_growth(decay) - decay.log_step)
    log_step = math.log(factorial_scale(order)) - log_rate
    slope = times(jnp.exp(decay.log_value + log_step), restep(decay, log_step))
    return Series(log_value, log_step, exp_of_integral(slope))


def feed_back(
    sources: Coefficients, terms: Coefficients, scales: np.ndarray | None = None
) -> Coefficients:
    """Solve the recurrence c[k] = scales[k] (sources[k] + sum_j terms[j] c[k - 1 - j])."""
    terms = resize(terms, len(sources))
    pending = jnp.broadcast_to(sources, jnp.broadcast_shapes(sources.shape, terms.shape))
    scales = (np.ones(len(sources)) if scales is None else scales).astype(sources.dtype)

    def advance(pending: Array, scale: Array | np.ndarray) -> tuple[Array, Array]:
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
    """The product of two series, to the order of the longer."""
    size = max(len(a), len(b))
    if min(len(a), len(b)) <= _SHORT:
        return convolve(a, b)[:size]
    half = len(a) // 2  # the upper half of a needs only the lower half of b
    upper = convolve(a[half:], b[: size - half])[: size - half]
    return convolve(a[:half], b)[:size] + pad(upper, half, 0)


def integral(a: Coefficients) -> Coefficients:
    """The antiderivative that starts at 0. It is one term longer."""
    return pad(a * (1 / (degrees(len(a), a[0]) + 1)), 1, 0)


def derivative(a: Coefficients) -> Coefficients:
    return a[1:] * degrees(len(a), a[0])[1:]


@jax.custom_jvp
def divide(numerator: Coefficients, denominator: Coefficients) -> Coefficients:
    """The quotient of two series, to the numerator's order. The denominator starts at 1."""
    return feed_back(numerator, -denominator[1:])


@divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    quotient, size = divide(*primals), len(primals[0])
    change = tangents[0] - convolve(quotient, tangents[1])[:size]
    return quotient, feed_back(change, -primals[1][1:])


@jax.custom_jvp
def exp_of_integral(slope: Coefficients) -> Coefficients:
    """The coefficients of exp(integral of slope): k c[k] = sum_j slope[j] c[k - 1 - j]."""
    return pad(feed_back(slope, slope, 1 / np.arange(1, len(slope) + 1)), 1, 0, 1.0)


@exp_of_integral.defjvp
def _exp_of_integral_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result, (tangent,) = exp_of_integral(*primals), tangents
    return result, pad(multiply(integral(tangent)[1:], result[:-1]), 1, 0)
