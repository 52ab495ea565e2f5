"""Carry a child's polynomial across an edge h, by Faa di Bruno's formula.

    alpha[k] = sum_j beta[j] B(j, k),    B(j, k) = j!/k! [x^j] (h(t) - h(t - x))^k

B is the partial Bell polynomial in |h'|, |h''|, and so on. Each node's z is -d/dt divided by that
node's rate, which is chosen so that every entry of this map is of moderate size.

The edge's *gain* is the parent's rate times h', over the child's rate. It is at most 1, and
alpha[k] has it to the power k. It can be tiny, so one power is left for the caller to add in logs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from numpyro_nac.kernel.polynomial import MOST_UNROLLED, correlate, degrees, pad, resize, times
from numpyro_nac.kernel.series import (
    PowerSeries,
    Series,
    capped_powers,
    factorial_scale,
    log_combined_rate,
    log_factorials,
    log_growth,
    multiply,
    restep,
)
from numpyro_nac.kernel.shapes import Batched, NodeValues, Polynomials
from numpyro_nac.numerics.logspace import capped_exp, materialize


def child_log_rate(slope: Series | PowerSeries, parent_log_rate: Batched, degree: int) -> Batched:
    """The child's rate: the parent's, seen through h, and the curvature of h itself."""
    inherited = parent_log_rate + slope.log_value
    if degree == 1:
        return lax.stop_gradient(inherited)
    return log_combined_rate(inherited, log_curvature(slope, degree))


def log_curvature(slope: Series | PowerSeries, degree: int) -> Batched:
    """The rate at which an edge's derivatives grow, up to this degree. It is only a scale."""
    slope = lax.stop_gradient(slope)
    if degree == 1:
        return jnp.full_like(slope.log_step, -jnp.inf)
    if isinstance(slope, Series):
        return log_growth(slope) - slope.log_step
    # The rising factorial (b)_n is about b (n - 1)! for b <= 1.
    return (jnp.log(slope.exponent) + math.lgamma(degree - 1)) / (degree - 1) - slope.log_step


def root_log_rate(slope: Series | PowerSeries, degree: int) -> Batched:
    """The same for psi, whose exponent is at least 1 if it is a power."""
    slope, order = lax.stop_gradient(slope), max(degree - 1, 1)
    if isinstance(slope, Series):
        growth = log_growth(slope)
        return jnp.where(jnp.isneginf(growth), 0.0, growth) - slope.log_step
    # The mean of log(exponent + k) over k < order, as an integral.
    start = slope.exponent - 0.5
    growth = jnp.log(start + order) - 1 + start / order * jnp.log1p(order / start)
    return growth - slope.log_step


def monomial(count: NodeValues, degree: int) -> Polynomials:
    """The polynomial z^count."""
    return (degrees(degree + 1, count) == count).astype(count.dtype)


def cross_series(
    beta: Polynomials, slope: Series, log_gain: NodeValues, log_rate: NodeValues, sizes: np.ndarray
) -> Polynomials:
    """alpha for any edge. ``sizes`` has each node's own degree, the largest first."""
    size, log_scale = len(beta), math.log(factorial_scale(len(beta) - 1))
    k = degrees(size, log_gain)
    # The formula's j! and k!, each over a power of the scale that keeps it in range.
    log_weights = log_factorials(size, log_gain) - k * log_scale
    weights = beta * np.exp(log_weights)
    # (h(t) - h(t - x)) / (h' x), with x in units of scale / rate.
    increments = restep(slope, log_scale - log_rate) * (1 / k[1:])
    # The cost is cubic in the degree, so nodes of up to half the size go without their padding.
    large = int(np.sum(2 * sizes > sizes[0])) if sizes[0] > 8 else len(sizes)
    parts = [_project_on_powers(weights[:, :large], increments[:, :large])]
    if large < len(sizes):
        small = _project_on_powers(
            weights[: sizes[large] + 1, large:], increments[: sizes[large], large:]
        )
        parts.append(resize(small, size))
    gains = pad(capped_powers(log_gain, size - 1), 1, 0, 1.0)
    return jnp.concatenate(parts, axis=1) * gains * np.exp(-log_weights)


def cross_power(
    beta: Polynomials, slope: PowerSeries, log_gain: NodeValues, log_rate: NodeValues, shared: bool
) -> Polynomials:
    """alpha for an edge whose slope is a power. With ``shared``, all rows have one Bell table."""
    degree = len(beta) - 1
    k = degrees(degree + 1, log_gain)
    gaps, orders = np.indices((degree + 1, degree + 1))

    def apply_table(exponent: NodeValues, beta: Polynomials, weights: Polynomials) -> Polynomials:
        def add_diagonal(alpha: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
            gap, diagonal, weight = step
            shifted = lax.dynamic_slice_in_dim(padded, gap, degree + 1)
            return alpha + diagonal * (weight * shifted), None

        padded = pad(beta, 0, degree)
        diagonals = _power_table(exponent, degree)[np.minimum(gaps + orders, degree), orders]
        steps = jnp.arange(degree + 1), diagonals, weights
        return lax.scan(add_diagonal, jnp.zeros_like(beta), steps)[0]

    # B(j, k) has the factor step_ratio^(j - k), which is one number on each diagonal. It is held
    # constant there. Its derivative goes onto beta[j] and alpha[k], by a perturbation of value 0.
    log_step_ratio = _log_step_ratio(slope, log_rate, degree)
    fixed = lax.stop_gradient(log_step_ratio)
    perturbation = log_step_ratio - fixed
    beta *= jnp.exp(times(perturbation, k))
    alpha = _tabulate(apply_table, slope.exponent, shared, beta, capped_exp(k * fixed))
    return alpha * jnp.exp(times(log_gain, np.maximum(k - 1, 0)) - times(perturbation, k))


def cross_power_monomial(
    count: NodeValues,
    degree: int,
    slope: PowerSeries,
    log_gain: NodeValues,
    log_rate: NodeValues,
    shared: bool,
) -> Polynomials:
    """``cross_power`` for beta = z^count, which needs one row of the table."""

    def table_row(exponent: NodeValues, count: NodeValues) -> Polynomials:
        table = _power_table(exponent, degree)
        if table.shape[-1] > 1:
            return jnp.take_along_axis(table, count.astype(np.int32)[None, None], axis=0)[0]
        # Whole rows of the table are gathered, since single entries would not be vectorised.
        by_node = jnp.moveaxis(table[..., 0], -1, 0)
        starts = np.arange(len(by_node), dtype=np.int32)[:, None] * (degree + 1)
        lookup = by_node.reshape(-1, degree + 1).at[starts + count.astype(np.int32)]
        rows = lookup.get(mode="promise_in_bounds", wrap_negative_indices=False)
        return materialize(jnp.moveaxis(rows, -1, 0))

    k = degrees(degree + 1, log_gain)
    gaps = jnp.maximum(lax.stop_gradient(count) - k, 0)
    log_step_ratio = _log_step_ratio(slope, log_rate, degree)
    weights = capped_exp(times(log_gain, np.maximum(k - 1, 0)) + times(log_step_ratio, gaps))
    return _tabulate(table_row, slope.exponent, shared, count) * weights


def _log_step_ratio(slope: PowerSeries, log_rate: NodeValues, degree: int) -> NodeValues:
    """The log of the child's unit of x, scale / rate, over the step of the slope's series."""
    return math.log(factorial_scale(degree)) - slope.log_step - log_rate


def _power_table(exponent: NodeValues, degree: int) -> Annotated[Array, "j k nodes rows"]:
    """s[j, k] = B(j, k) / scale^(j - k), for h' = (1 - x)^-b and the ``factorial_scale``.

    One more derivative gives s[j + 1, k] = s[j, k - 1] + (j - k + b k) s[j, k] / scale. The table
    stays out of logs: at parent = child its entries are zero and their derivatives are not.
    """
    k = degrees(degree + 1, exponent)

    def next_row(row: Array, j: Array) -> tuple[Array, Array]:
        return pad(row[:-1], 1, 0) + (j - k + exponent * k) / factorial_scale(degree) * row, row

    first = pad(jnp.ones_like(exponent)[None], 0, degree)
    return lax.scan(next_row, first, jnp.arange(degree + 1, dtype=exponent.dtype))[1]


def _tabulate(
    function: Callable[..., Array],
    exponent: NodeValues,
    shared: bool,
    operand: Polynomials | NodeValues,
    *constants: Polynomials,
) -> Polynomials:
    """``function(exponent, operand, *constants)``: one table if shared, yet a derivative a row.

    Higher derivatives need no such care, since they move a shared exponent in all rows at once.
    """

    @jax.custom_jvp
    def evaluate(exponent: Array, *rest: Array) -> Array:
        return function(exponent[..., :1] if shared else exponent, *rest)

    @partial(evaluate.defjvp, symbolic_zeros=True)
    def evaluate_jvp(
        primals: tuple[Array, ...], tangents: tuple[Array, ...]
    ) -> tuple[Array, Array]:
        (b, x, *fixed), (d_b, d_x, *_) = primals, tangents
        b = b[..., :1] if shared else b
        if isinstance(d_b, SymbolicZero):
            value = function(b, x, *fixed)
            change = jnp.zeros_like(value)
        else:
            value, slope = jax.jvp(lambda b: function(b, x, *fixed), (b,), (jnp.ones_like(b),))
            change = times(d_b, slope)
        if not isinstance(d_x, SymbolicZero):
            change += jax.jvp(lambda x: function(b, x, *fixed), (x,), (d_x,))[1]
        return value, change

    return evaluate(exponent, operand, *constants)


# Power projection finds sum_j weights[j] [x^j] H^k for every k, with H = x * increments. It goes by
# the residues r[k, i] = sum_j weights[i + j] [x^j] H^k, each a correlation of the one before.
_Projection = tuple[Array, Callable[[Array], Array], Callable[[Array], Array]]
"""r[:, 0]; the map from a series s to sum_j s[j] r[:-1, j + 1]; and r[:, 0] for other weights."""


def _project_in_loop(weights: Polynomials, increments: Polynomials) -> _Projection:
    """Find only every m-th residue, and take its products with the first m powers of H.

    With m near the root of the degree, that takes 2 m products of series in place of m^2.
    """
    degree, first = len(increments), pad(increments, 1, 0)
    stride = math.ceil(math.sqrt(degree + 1))
    one = pad(jnp.ones_like(first[:1]), 0, degree)
    last, later = lax.scan(
        lambda power, _: (multiply(power, first), power), first, length=stride - 1
    )
    lower_powers = jnp.moveaxis(jnp.concatenate([one[None], later]), 0, 1)

    def project(weights: Polynomials) -> Polynomials:
        def leap(residue: Array, _: None) -> tuple[Array, Array]:
            products = correlate(lower_powers, residue[:, None])[0]
            return correlate(last, pad(residue, 0, degree)), products

        found = lax.scan(leap, weights, length=degree // stride + 1)[1]
        return found.reshape(-1, *weights.shape[1:])[: degree + 1]

    def against_residues(series: Polynomials) -> Polynomials:
        return project(correlate(series, pad(weights[1:], 0, degree)))[:-1]

    return project(weights), against_residues, project


def _project_unrolled(weights: Polynomials, increments: Polynomials) -> _Projection:
    """Each residue is a term shorter, which saves two thirds of the work."""
    degree, residues, tails = len(increments), [weights], []
    for size in range(degree, 0, -1):
        tail = materialize(resize(residues[-1][1:], max(2 * size - 1, degree)))
        residues.append(correlate(increments[:size], tail[: 2 * size - 1]))
        tails.append(tail[:degree])
    constant_terms = jnp.concatenate([residue[:1] for residue in residues])
    return (
        constant_terms,
        lambda series: jnp.stack([jnp.sum(series * tail, 0) for tail in tails]),
        lambda others: _project_unrolled(others, increments)[0],
    )


def _project(weights: Polynomials, increments: Polynomials) -> _Projection:
    is_short = len(increments) <= MOST_UNROLLED
    return (_project_unrolled if is_short else _project_in_loop)(weights, increments)


@jax.custom_jvp
def _project_on_powers(weights: Polynomials, increments: Polynomials) -> Polynomials:
    return _project(weights, increments)[0]


@partial(_project_on_powers.defjvp, symbolic_zeros=True)
def _project_on_powers_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (weights, increments), (d_weights, d_increments) = primals, tangents
    projection, against_residues, project = _project(weights, increments)
    tangent = jnp.zeros_like(weights)
    if not isinstance(d_increments, SymbolicZero):
        # d H^k = k H^(k - 1) dH, and the residues already hold the rest.
        moved = against_residues(d_increments)
        tangent += degrees(len(weights), weights[0]) * pad(moved, 1, 0)
    if not isinstance(d_weights, SymbolicZero):
        tangent += project(d_weights)
    return projection, tangent
