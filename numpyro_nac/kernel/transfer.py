"""Functions of a frailty V that cross an edge exactly: sums of polynomial(V) exp(-V t).

V^j exp(-V t) is the j-th derivative of exp(-V t) in -t, so such a term crosses an edge by Faa di
Bruno's formula, as an observed row does. Arrays have the shape (rows, terms), and a polynomial's
coefficients come on an axis before those.
"""

import math
from functools import partial
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.kernel import bell
from numpyro_nac.kernel.polynomial import correlate, degrees, pad
from numpyro_nac.kernel.series import (
    Series,
    Slopes,
    as_series,
    factorial_scale,
    log_factorials,
    powers,
)
from numpyro_nac.kernel.shapes import Batched, Coefficients
from numpyro_nac.kernel.variable_loop import ABSENT, Scaled
from numpyro_nac.numerics.logspace import materialize

TermValues = Annotated[Array, "rows terms"]


class Terms(NamedTuple):
    """The polynomial parts of some terms: exp(log_size) * polynomial(V / unit)."""

    log_size: TermValues
    log_unit: TermValues
    polynomial: Coefficients

    def in_unit(self, log_unit: Array) -> tuple[Coefficients, TermValues]:
        """Return the coefficients for this unit of V, over the largest; and the log of that.

        Only the coefficients have a derivative.
        """
        exponents = degrees(len(self.polynomial), self.log_size) * (log_unit - self.log_unit)
        log_size, fixed = lax.stop_gradient((self.log_size, exponents))
        sizes = _log_abs(self.polynomial)
        # Where a child equals its parent, most coefficients are 0 and their derivatives are not.
        # So the scale is never far below what any coefficient of 1 would give.
        floor = jnp.maximum(fixed[-1], 0.0) - 0.15 * log_range(fixed)
        largest = jnp.maximum((fixed + sizes).max(axis=0), floor)
        most = 0.999 * log_range(fixed)
        factors = jnp.exp(jnp.minimum(exponents - largest, most) + (self.log_size - log_size))
        return self.polynomial * materialize(factors), log_size + largest


def log_range(like: Array) -> float:
    """Return the log of the largest float."""
    return math.log(jnp.finfo(like.dtype).max)


def cross(terms: Terms, slopes: Slopes) -> Terms:
    """Return the terms' polynomials in the parent's frailty, given the slopes of the edge.

    The degree over e and over the unit must be a step at which the slopes' series converge, or
    nearly so. Then no coefficient grows or shrinks beyond the range of floats.
    """
    log_size, log_unit, polynomial = terms
    no_gain, sizes = jnp.zeros_like(log_unit), np.full(len(log_unit), len(polynomial) - 1)
    for slope in slopes:
        if isinstance(slope, Series):
            polynomial = bell.cross_series(polynomial, slope, no_gain, log_unit, sizes)
        else:
            polynomial = bell.cross_power(polynomial, slope, no_gain, log_unit, shared=True)
        log_unit -= slope.log_value
    return Terms(log_size, log_unit, polynomial)


def at_root(terms: Terms, log_psi: TermValues, slopes: Slopes) -> Scaled:
    """Return the mean of the terms' sum over the root's frailty, given psi and its slopes."""
    log_size, log_unit, polynomial = cross(terms, slopes[:-1])
    outer = as_series(slopes[-1], len(polynomial) - 2)
    # E[V^n exp(-V t)] is |psi^(n)|, which is the slope's coefficient times (n - 1)! / step^(n - 1).
    k = degrees(len(polynomial) - 1, log_unit)
    logs = log_factorials(len(k), log_unit) - k * (outer.log_step + log_unit)
    logs = jnp.concatenate([log_psi[None], logs + (outer.log_value - log_unit)]) + log_size
    moments = pad(outer.coefficients, 1, 0, 1.0)
    sizes = materialize(lax.stop_gradient(logs) + _log_abs(polynomial) + _log_abs(moments))
    largest = sizes.max(axis=0).max(axis=1)
    # Either factor may be tiny, so each takes half of the scale.
    halves = materialize(
        jnp.exp(jnp.minimum((logs - largest[:, None]) / 2, 0.45 * log_range(logs)))
    )
    return Scaled(_total((polynomial * halves) * (moments * halves)).sum(axis=1), largest)


def on_grid(
    polynomial: Coefficients, log_size: TermValues, rates: TermValues, table: Array
) -> Scaled:
    """Return the sum of exp(log_size - rate z) polynomial(z) on a grid, with one scale a row.

    Row n of ``table`` holds z^n at each point, in rising order, up to one more than the degree.
    """
    # A term has vanished long before this limit, and larger exponents would lose all their digits.
    is_gone = rates * table[1, 0] > 50 * len(polynomial) + 700
    log_size, rates = jnp.where(is_gone, ABSENT, log_size), jnp.where(is_gone, 0.0, rates)
    largest = lax.stop_gradient(log_size - rates * table[1, 0]).max(axis=1)
    return Scaled(_on_grid(polynomial, log_size - largest[:, None], rates, table), largest)


@jax.custom_jvp
def _on_grid(
    polynomial: Coefficients, log_size: TermValues, rates: TermValues, table: Array
) -> Array:
    return _total(_values(polynomial, table[:-1]) * _decay(log_size, rates, table))


@_on_grid.defjvp
def _on_grid_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """A term's derivative is a term of one more degree, so a gradient needs only the decays."""
    (polynomial, log_size, rates, table), (d_polynomial, _, d_rates, _) = primals, tangents
    moved = pad(d_polynomial, 0, 1) - d_rates * pad(polynomial, 1, 0)
    return _on_grid(*primals), _total(_values(moved, table) * _decay(log_size, rates, table))


def _values(polynomial: Coefficients, table: Array) -> Array:
    """Return the polynomials' values as (terms, rows, points), by one product of matrices."""
    return materialize(jnp.matmul(materialize(polynomial.T), table, precision="highest"))


def _total(x: Array) -> Array:
    """Sum over the first axis. XLA's CPU library is far slower if it fuses a sum with its input."""
    return materialize(materialize(x).sum(axis=0))


def _decay(log_size: TermValues, rates: TermValues, table: Array) -> Array:
    return jnp.exp(log_size.T[..., None] - rates.T[..., None] * table[1])


def taylor_series(
    polynomial: Coefficients, log_size: TermValues, rates: TermValues, size: int
) -> Scaled:
    """Return the Taylor series in z of the sum of exp(log_size + rate z) polynomial(z).

    The rates must not be negative, except by rounding, so that nothing cancels.
    """
    largest = log_size.max(axis=1)
    weighted = polynomial * materialize(jnp.exp(log_size - largest[:, None]))
    return Scaled(_times_exponentials(size, weighted, rates), largest)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _times_exponentials(size: int, polynomial: Coefficients, rates: TermValues) -> Coefficients:
    return _sum_products(polynomial, exponential_series(rates, size))


@_times_exponentials.defjvp
def _times_exponentials_jvp(
    size: int, primals: tuple[Coefficients, TermValues], tangents: tuple[Coefficients, TermValues]
) -> tuple[Coefficients, Coefficients]:
    (polynomial, rates), (d_polynomial, d_rates) = primals, tangents
    moved = pad(d_polynomial, 0, 1) + d_rates * pad(polynomial, 1, 0)
    change = _sum_products(moved, exponential_series(rates, size))
    return _times_exponentials(size, polynomial, rates), change


def _sum_products(polynomial: Coefficients, series: Coefficients) -> Coefficients:
    """Return each term's product of the two, to the series' order, summed over the terms."""
    return correlate(polynomial[::-1], pad(series, len(polynomial) - 1, 0)).sum(axis=-1)


def exponential_weights(size: int, like: Batched) -> np.ndarray:
    """Return scale^n / n! for the ``factorial_scale``, on a new first axis."""
    log_powers = degrees(size, like) * math.log(factorial_scale(size))
    return np.exp(log_powers - log_factorials(size, like))


def exponential_series(x: Array, size: int) -> Coefficients:
    """Return x^n / n!, for x from 0 to about the ``factorial_scale`` of ``size``."""
    return powers(x / factorial_scale(size), size) * exponential_weights(size, x)


def _log_abs(x: Array) -> Array:
    return jnp.maximum(jnp.log(jnp.abs(lax.stop_gradient(x))), ABSENT)
