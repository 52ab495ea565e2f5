"""Functions of a frailty V that cross an edge exactly: sums of polynomial(V) exp(-V t).

V^j exp(-V t) is the j-th derivative in -t, so such a term is one of the kernel's polynomials at one
point t. Arrays are (rows, terms), and a polynomial's coefficients come first.
"""

import math
from functools import partial
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.kernel import bell
from numpyro_nac.kernel.contraction import root_moments
from numpyro_nac.kernel.polynomial import degrees, pad
from numpyro_nac.kernel.series import (
    Series,
    Slopes,
    capped_powers,
    factorial_scale,
    log_factorials,
)
from numpyro_nac.kernel.shapes import Coefficients, RowValues
from numpyro_nac.numerics.logspace import once

TermValues = Annotated[Array, "rows terms"]
_TermGrid = Annotated[Array, "rows terms points"]
GridValues = Annotated[Array, "rows points"]

# The log of a term that is not there. It is finite, so that differences of it are too.
ABSENT = -1e30


class Terms(NamedTuple):
    """The sum of factor * exp(log_size - V offset) * polynomial(V / unit)."""

    factor: TermValues
    log_size: TermValues
    offset: TermValues
    log_unit: TermValues
    """It is only a scale, so it has no derivative."""
    polynomial: Coefficients


def log_range(like: Array) -> float:
    """The log of the largest float."""
    return math.log(jnp.finfo(like.dtype).max)


def horner(coefficients: Coefficients, z: Array) -> Array:
    def advance(total: Array, coefficient: Array) -> tuple[Array, None]:
        return total * z + coefficient, None

    start = jnp.zeros(np.broadcast_shapes(coefficients.shape[1:], z.shape), z.dtype)
    return lax.scan(advance, start, coefficients, reverse=True, unroll=6)[0]


@jax.custom_jvp
def evaluate(terms: Terms, v: GridValues) -> tuple[GridValues, GridValues]:
    """The sum at each V, as a value of at most about 1, and the log of its constant scale.

    V / unit must not be far above 1 + V offset / degree, or else its powers are cut short. V has
    no derivative.
    """
    return _evaluate(terms, v, _in_own_units(terms, v))[:2]


@evaluate.defjvp
def _evaluate_jvp(
    primals: tuple[Terms, GridValues], tangents: tuple[Terms, GridValues]
) -> tuple[tuple[GridValues, GridValues], tuple[GridValues, GridValues]]:
    """A term's derivative is a term of one more degree, so a gradient keeps only the weights."""
    (terms, v), (change, _) = primals, tangents
    z = _in_own_units(terms, v)
    value, top, weights = _evaluate(terms, v, z)
    moved = terms.factor * change.polynomial
    moved += (change.factor + terms.factor * change.log_size) * terms.polynomial
    shift = terms.factor * jnp.exp(terms.log_unit) * change.offset
    moved = pad(moved, 0, 1) - shift * pad(terms.polynomial, 1, 0)
    tangent = jnp.sum(horner(moved[..., None], z) * weights, axis=1)
    return (value, top), (tangent, jnp.zeros_like(top))


def _evaluate(
    terms: Terms, v: GridValues, z: _TermGrid
) -> tuple[GridValues, GridValues, _TermGrid]:
    """``evaluate``, and what it multiplies each polynomial's values by, but for ``factor``."""
    values = horner(terms.polynomial[..., None], z)
    exponents = terms.log_size[..., None] - v[:, None] * terms.offset[..., None]
    logs = exponents + jnp.log(jnp.abs(values) + math.exp(-0.9 * log_range(v)))
    top = lax.stop_gradient(logs).max(axis=1)
    weights = once(jnp.exp(exponents - top[:, None]))
    return jnp.sum(terms.factor[..., None] * values * weights, axis=1), top, weights


def _in_own_units(terms: Terms, v: GridValues) -> _TermGrid:
    most = math.exp(0.8 * log_range(v) / len(terms.polynomial))
    return once(jnp.minimum(v[:, None] * once(jnp.exp(-terms.log_unit))[..., None], most))


def series_at(terms: Terms, end: RowValues, log_unit: RowValues, size: int) -> tuple[Array, Array]:
    """The Taylor series of the sum times exp(V end) in V / unit, and the log of its scale.

    No offset may pass ``end``, so that each term's series is positive.
    """
    polynomial, log_size = _rescale(terms.polynomial, log_unit[:, None] - terms.log_unit)
    log_size += terms.log_size
    top = lax.stop_gradient(log_size).max(axis=1)
    polynomial *= once(terms.factor * jnp.exp(log_size - top[:, None]))
    rates = (end[:, None] - terms.offset) * jnp.exp(log_unit)[:, None]
    return _times_exponentials(size, polynomial, rates), top


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _times_exponentials(size: int, polynomial: Coefficients, rates: TermValues) -> Coefficients:
    """The series in z of the sum of polynomial(z) exp(rate z)."""
    return _sum_products(polynomial, exponential_series(rates, size))


@_times_exponentials.defjvp
def _times_exponentials_jvp(
    size: int, primals: tuple[Coefficients, TermValues], tangents: tuple[Coefficients, TermValues]
) -> tuple[Coefficients, Coefficients]:
    (polynomial, rates), (d_polynomial, d_rates) = primals, tangents
    growth = exponential_series(rates, size)
    moved = pad(d_polynomial, 0, 1) + d_rates * pad(polynomial, 1, 0)
    return _sum_products(polynomial, growth), _sum_products(moved, growth)


def _sum_products(polynomial: Coefficients, series: Coefficients) -> Coefficients:
    """Each term's product of the two, to the series' order, summed over the terms."""
    products = jnp.einsum("jrt,nrt->rjn", polynomial, series, precision="highest")
    # Read with rows one shorter, row j moves j places to the right, to the degree j + n.
    rows, length, size = products.shape
    padded = jnp.pad(products, ((0, 0), (0, 0), (0, length))).reshape(rows, -1)[:, :-length]
    return padded.reshape(rows, length, -1)[..., :size].sum(axis=1).T


def exponential_series(x: Array, size: int, skip: int = 0) -> Coefficients:
    """x^n / (n + skip)!, for x from 0 to about ``size``."""
    scale = factorial_scale(size)
    log_weights = degrees(size, x) * math.log(scale) - log_factorials(size + skip, x)[skip:]
    least = math.sqrt(jnp.finfo(x.dtype).tiny)  # which keeps the log and its derivative finite
    return capped_powers(jnp.log(jnp.maximum(x / scale, least)), size) * np.exp(log_weights)


def cross(terms: Terms, slopes: Slopes, log_rate: TermValues) -> Terms:
    """The same terms in the parent's frailty, with this unit. The offsets are left as they are."""
    rest, log_rest = _cross_derivatives(terms, slopes, log_rate)
    constant = terms.polynomial[0]
    top = lax.stop_gradient(jnp.maximum(log_rest, _log_abs(constant)))
    constant *= jnp.exp(jnp.where(constant == 0, 0.0, -top))
    polynomial = jnp.concatenate([constant[None], rest[1:] * once(jnp.exp(log_rest - top))])
    return Terms(terms.factor, terms.log_size + top, terms.offset, log_rate, polynomial)


def at_root(terms: Terms, log_psi: TermValues, slopes: Slopes) -> tuple[RowValues, RowValues]:
    """The sum's mean over the root's frailty, as a value and the log of its constant scale."""
    moments, log_rate, log_slope = root_moments(slopes[-1], len(terms.polynomial) - 2)
    rest, log_rest = _cross_derivatives(terms, slopes[:-1], log_rate)
    values = jnp.stack([terms.polynomial[0], jnp.sum(rest * moments, axis=0)])
    logs = terms.log_size + jnp.stack([log_psi, log_rest + log_slope - log_rate])
    top = lax.stop_gradient(logs + _log_abs(values)).max(axis=(0, 2))
    sizes = jnp.exp(jnp.where(values == 0, 0.0, logs - top[:, None]))
    return jnp.sum(terms.factor * values * sizes, axis=(0, 2)), top


def _cross_derivatives(
    terms: Terms, slopes: Slopes, log_rate: TermValues
) -> tuple[Coefficients, TermValues]:
    """Each polynomial but for its constant, through a chain of slopes; and the log of its scale."""
    degree, log_rates = len(terms.polynomial) - 1, [log_rate]
    for slope in reversed(slopes):
        log_rates.insert(0, bell.child_log_rate(slope, log_rates[0], degree))
    beta, log_size = _rescale(pad(terms.polynomial[1:], 1, 0), log_rates[0] - terms.log_unit)
    for slope, below, above in zip(slopes, log_rates, log_rates[1:], strict=False):
        log_gain = above + slope.log_value - below
        if isinstance(slope, Series):
            beta = bell.cross_series(beta, slope, log_gain, below, np.full(len(below), degree))
        else:
            beta = bell.cross_power(beta, slope, log_gain, below, shared=True)
        total = lax.stop_gradient(jnp.abs(beta)).sum(axis=0)
        beta *= once(1 / jnp.where(total == 0, 1.0, total))
        log_size += log_gain + _log_abs(total)
    return beta, log_size


def _rescale(polynomial: Coefficients, log_ratio: TermValues) -> tuple[Coefficients, TermValues]:
    """The coefficients for a unit that is this much larger, over the largest; and its log."""
    exponents = degrees(len(polynomial), log_ratio) * log_ratio
    top = (exponents + _log_abs(polynomial)).max(axis=0)
    # A coefficient of 0 may have a derivative, which saturates.
    exponents = jnp.minimum(
        exponents - top, jnp.where(polynomial == 0, 0.3, 0.999) * log_range(top)
    )
    return polynomial * once(jnp.exp(exponents)), top


def _log_abs(x: Array) -> Array:
    return jnp.maximum(jnp.log(jnp.abs(lax.stop_gradient(x))), ABSENT)
