"""Carry functions of a frailty V across an edge, for rows with many two-sided cells.

A node's message is written as a sum of *terms*, each of the form polynomial(V) exp(-V t). Since
V^j exp(-V t) is the j-th derivative of exp(-V t) in -t, the mean of a term given the parent's
frailty follows exactly from Faa di Bruno's formula, as for an observed row. It is again a term, in
the parent's frailty and at h(t).

Arrays have the shape (rows, terms), and a polynomial's coefficients come on an axis before those.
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
    """The polynomial factors of some terms, each held as exp(log_size) * polynomial(V / unit)."""

    log_size: TermValues
    log_unit: TermValues
    polynomial: Coefficients

    def in_unit(self, log_unit: Array) -> tuple[Coefficients, TermValues]:
        """Rewrite the polynomials for another unit of V, and scale each so that it stays in range.

        It returns the new coefficients, divided by about the largest of them, and the log of the
        size that now multiplies each polynomial. Only the coefficients have a derivative.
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
    """Return the log of the largest float of this array's dtype."""
    return math.log(jnp.finfo(like.dtype).max)


def cross(terms: Terms, slopes: Slopes) -> Terms:
    """Carry terms across an edge, given its slopes, and return their new polynomial factors.

    The degree, divided by e and by the unit, must be a step at which the slopes' series converge,
    or nearly so. Then no coefficient grows or shrinks beyond the range of floats.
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
    """Return each row's mean of the sum of its terms over the root's frailty.

    ``log_psi`` and ``slopes`` are the root's generator and its slopes, at each term's t.
    """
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
    """Evaluate each row's sum of terms, exp(log_size - rate z) polynomial(z), on a grid of z.

    Row n of ``table`` holds z^n at the grid's points, which rise, for n up to one more than the
    degree. The result has values of shape (rows, points), and one scale for each row.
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
    """Compute the sums of ``on_grid`` as (rows, points), from sizes that are already in range.

    Only the polynomials and the rates get a derivative.
    """
    return _total(_values(polynomial, table[:-1]) * _decay(log_size, rates, table))


@_on_grid.defjvp
def _on_grid_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Differentiate ``_on_grid``, using that a term's derivative is a term of one more degree.

    So reverse mode needs to store only the exponential factors.
    """
    (polynomial, log_size, rates, table), (d_polynomial, _, d_rates, _) = primals, tangents
    moved = pad(d_polynomial, 0, 1) - d_rates * pad(polynomial, 1, 0)
    return _on_grid(*primals), _total(_values(moved, table) * _decay(log_size, rates, table))


def _values(polynomial: Coefficients, table: Array) -> Array:
    """Evaluate the polynomials on the grid by one matrix product, as (terms, rows, points)."""
    return materialize(jnp.matmul(materialize(polynomial.T), table, precision="highest"))


def _total(x: Array) -> Array:
    """Sum over the first axis, between barriers that stop XLA from fusing the sum with its input.

    XLA's CPU library is far slower on the fused form.
    """
    return materialize(materialize(x).sum(axis=0))


def _decay(log_size: TermValues, rates: TermValues, table: Array) -> Array:
    """Return the factors exp(log_size - rate z) on the grid, as (terms, rows, points)."""
    return jnp.exp(log_size.T[..., None] - rates.T[..., None] * table[1])


def taylor_series(
    polynomial: Coefficients, log_size: TermValues, rates: TermValues, size: int
) -> Scaled:
    """Return the first ``size`` Taylor coefficients in z of each row's sum of terms.

    The terms here are exp(log_size + rate z) polynomial(z). The rates must not be negative, except
    by rounding, so that nothing cancels.
    """
    largest = log_size.max(axis=1)
    weighted = polynomial * materialize(jnp.exp(log_size - largest[:, None]))
    return Scaled(_times_exponentials(size, weighted, rates), largest)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _times_exponentials(size: int, polynomial: Coefficients, rates: TermValues) -> Coefficients:
    """Return ``size`` Taylor coefficients of polynomial(z) exp(rate z), summed over the terms."""
    return _sum_products(polynomial, exponential_series(rates, size))


@_times_exponentials.defjvp
def _times_exponentials_jvp(
    size: int, primals: tuple[Coefficients, TermValues], tangents: tuple[Coefficients, TermValues]
) -> tuple[Coefficients, Coefficients]:
    """Differentiate ``_times_exponentials``: a change in a rate multiplies its polynomial by z."""
    (polynomial, rates), (d_polynomial, d_rates) = primals, tangents
    moved = pad(d_polynomial, 0, 1) + d_rates * pad(polynomial, 1, 0)
    change = _sum_products(moved, exponential_series(rates, size))
    return _times_exponentials(size, polynomial, rates), change


def _sum_products(polynomial: Coefficients, series: Coefficients) -> Coefficients:
    """Multiply each term's polynomial and series, to the series' order, and sum over the terms."""
    return correlate(polynomial[::-1], pad(series, len(polynomial) - 1, 0)).sum(axis=-1)


def exponential_weights(size: int, like: Batched) -> np.ndarray:
    """Return scale^n / n! for n below ``size``, where the scale is ``factorial_scale(size)``.

    They lie on a new first axis that broadcasts against ``like``.
    """
    log_powers = degrees(size, like) * math.log(factorial_scale(size))
    return np.exp(log_powers - log_factorials(size, like))


def exponential_series(x: Array, size: int) -> Coefficients:
    """Return x^n / n! for n below ``size``, on a new first axis.

    Nothing overflows for x from 0 to about ``factorial_scale(size)``.
    """
    return powers(x / factorial_scale(size), size) * exponential_weights(size, x)


def _log_abs(x: Array) -> Array:
    """Return log |x| with no derivative, and the finite ``ABSENT`` in place of -inf."""
    return jnp.maximum(jnp.log(jnp.abs(lax.stop_gradient(x))), ABSENT)
