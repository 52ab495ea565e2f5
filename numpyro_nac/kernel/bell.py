"""Carry a child's polynomial beta across an edge h, which is step 6 of docs/algorithm.md.

The result, alpha, is the same differential operator in the parent's variable. By Faa di Bruno's
formula,

    alpha[k] = sum_j beta[j] B(j, k),    B(j, k) = j!/k! [x^j] (h(t) - h(t - x))^k

where B is the partial Bell polynomial in |h'|, |h''|, and so on. The matrix of B is the *Bell
table*. If h' is a power law, the table depends on its exponent alone and comes from a recurrence
(``cross_power``). For any other edge, the sums are found without forming the table
(``cross_series``).

Each node's z is -d/dt divided by that node's *rate*, which is chosen so that every entry of this
map is of moderate size. The edge's *gain* is the parent's rate times h', over the child's rate. It
is at most 1, and alpha[k] has it to the power k. It can be tiny, so the functions here apply only
gain^(k - 1), and leave one power for the caller to add in logs.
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
    """Choose the log rate of the node below an edge, given the series of h' and the parent's rate.

    Derivatives in the child's t grow for two reasons: the parent's grow at its rate times h', and h
    is curved. The result allows for both, up to ``degree`` derivatives. It has no derivative.
    """
    inherited = parent_log_rate + slope.log_value
    if degree == 1:
        return lax.stop_gradient(inherited)
    return log_combined_rate(inherited, log_curvature(slope, degree))


def log_curvature(slope: Series | PowerSeries, degree: int) -> Batched:
    """Return the log of the rate at which an edge's own derivatives grow, up to order ``degree``.

    It is -inf for degree 1, which needs only h'. It is only a scale, so it has no derivative.
    """
    slope = lax.stop_gradient(slope)
    if degree == 1:
        return jnp.full_like(slope.log_step, -jnp.inf)
    if isinstance(slope, Series):
        return log_growth(slope) - slope.log_step
    # The rising factorial (b)_n is about b (n - 1)! for b <= 1.
    return (jnp.log(slope.exponent) + math.lgamma(degree - 1)) / (degree - 1) - slope.log_step


def root_log_rate(slope: Series | PowerSeries, degree: int) -> Batched:
    """Choose the root's log rate, given the series of -psi' and the number of columns.

    It is the rate at which psi's derivatives grow up to order ``degree``, and it has no derivative.
    If the slope is a power, its exponent must be at least 1.
    """
    slope, order = lax.stop_gradient(slope), max(degree - 1, 1)
    if isinstance(slope, Series):
        growth = log_growth(slope)
        return jnp.where(jnp.isneginf(growth), 0.0, growth) - slope.log_step
    # This is the mean of log(exponent + k) over k < order, approximated by an integral.
    start = slope.exponent - 0.5
    growth = jnp.log(start + order) - 1 + start / order * jnp.log1p(order / start)
    return growth - slope.log_step


def monomial(count: NodeValues, degree: int) -> Polynomials:
    """Return z^count, the factor of ``count`` observed leaves, as a polynomial of this degree."""
    return (degrees(degree + 1, count) == count).astype(count.dtype)


def cross_series(
    beta: Polynomials, slope: Series, log_gain: NodeValues, log_rate: NodeValues, sizes: np.ndarray
) -> Polynomials:
    """Take beta to alpha across any edge, given the Taylor series of its slope.

    ``log_rate`` is the child's rate. ``sizes`` has each node's own degree, the largest first, so
    that small nodes can skip their padding.
    """
    size, log_scale = len(beta), math.log(factorial_scale(len(beta) - 1))
    k = degrees(size, log_gain)
    # These are the formula's j! and k!, each divided by a power of the scale that keeps it in
    # range.
    log_weights = log_factorials(size, log_gain) - k * log_scale
    weights = beta * np.exp(log_weights)
    # This is the series of (h(t) - h(t - x)) / (h' x), with x in units of scale / rate.
    increments = restep(slope, log_scale - log_rate) * (1 / k[1:])
    # The cost rises steeply with the degree, so nodes of up to half the largest size are computed
    # apart, without their padding.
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
    """Take beta to alpha across an edge whose slope is a power law.

    ``log_rate`` is the child's rate. ``shared`` promises that all rows have the same exponent, so
    that one Bell table serves them all.
    """
    degree = len(beta) - 1
    k = degrees(degree + 1, log_gain)
    gaps, orders = np.indices((degree + 1, degree + 1))

    def apply_table(exponent: NodeValues, beta: Polynomials, weights: Polynomials) -> Polynomials:
        """Multiply beta by the Bell table, one diagonal at a time, each with its own weight."""

        def add_diagonal(alpha: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
            gap, diagonal, weight = step
            shifted = lax.dynamic_slice_in_dim(padded, gap, degree + 1)
            return alpha + diagonal * (weight * shifted), None

        padded = pad(beta, 0, degree)
        diagonals = _power_table(exponent, degree)[np.minimum(gaps + orders, degree), orders]
        steps = jnp.arange(degree + 1), diagonals, weights
        return lax.scan(add_diagonal, jnp.zeros_like(beta), steps)[0]

    # B(j, k) has the factor step_ratio^(j - k), which is one number on each diagonal of the table.
    # There it is treated as a constant. Its derivative is restored by scaling beta[j] and alpha[k]
    # with a perturbation whose value is 0.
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
    """Return the alpha of ``cross_power`` for beta = z^count, as in a node that has only leaves.

    That needs only row ``count`` of the Bell table, so it is a lookup in place of a product.
    """

    def table_row(exponent: NodeValues, count: NodeValues) -> Polynomials:
        """Look up row ``count`` of the Bell table, for each node and each row of the data."""
        table = _power_table(exponent, degree)
        if table.shape[-1] > 1:
            return jnp.take_along_axis(table, count.astype(np.int32)[None, None], axis=0)[0]
        # Entire rows of the table are gathered, since a gather of single entries would not be
        # vectorised.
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
    """Return the log of the factor that converts the slope's series to the child's unit of x.

    The factor is that unit, ``factorial_scale(degree)`` over the child's rate, divided by the step
    of the slope's series.
    """
    return math.log(factorial_scale(degree)) - slope.log_step - log_rate


def _power_table(exponent: NodeValues, degree: int) -> Annotated[Array, "j k nodes rows"]:
    """Return the scaled Bell table of an edge with h' = (1 - x)^-b, where b is ``exponent``.

    Its entries are s[j, k] = B(j, k) / scale^(j - k), for the ``factorial_scale`` of the degree.
    Taking one more derivative gives the recurrence

        s[j + 1, k] = s[j, k - 1] + (j - k + b k) s[j, k] / scale.

    The table is not held in logs, because where a child equals its parent, entries are zero and
    their derivatives are not.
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
    """Call ``function(exponent, operand, *constants)``, with one Bell table for all rows if shared.

    With ``shared``, the function gets only the first row's exponent, so it builds a single table.
    Autodiff would then give the entire gradient to that row, but ``row_blocks`` needs each row's
    own. So a custom rule gives every row the derivative in its own exponent. Higher derivatives
    need no such care, since they move a shared exponent in all rows at once. The constants get no
    derivative.
    """

    @jax.custom_jvp
    def evaluate(exponent: Array, *rest: Array) -> Array:
        return function(exponent[..., :1] if shared else exponent, *rest)

    @partial(evaluate.defjvp, symbolic_zeros=True)
    def evaluate_jvp(
        primals: tuple[Array, ...], tangents: tuple[Array, ...]
    ) -> tuple[Array, Array]:
        """Multiply each row's own change in the exponent by the slope from the shared table."""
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


# *Power projection* finds sum_j weights[j] [x^j] H^k for every k, where H = x * increments. It uses
# the *residues* r[k, i] = sum_j weights[i + j] [x^j] H^k. Each residue is the correlation of H with
# the one before, and the wanted sums are r[:, 0].
_Projection = tuple[Array, Callable[[Array], Array], Callable[[Array], Array]]
"""Three results of a power projection: the projections r[:, 0]; a function that takes a series s to
sum_j s[j] r[:-1, j + 1]; and a function that gives the projections of other weights. The two
functions serve the derivatives in the increments and in the weights.
"""


def _project_in_loop(weights: Polynomials, increments: Polynomials) -> _Projection:
    """Find sum_j weights[j] [x^j] H^k for every k, with H = x * increments, for a high degree.

    The method is baby steps and giant steps. Only every m-th residue is found, and each is
    multiplied by the first m powers of H. With m near the square root of the degree, that takes 2 m
    products of series in place of m^2. ``_Projection`` describes the results.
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
    """Find sum_j weights[j] [x^j] H^k for every k, with H = x * increments, for a low degree.

    The steps are written out, so each residue can be a term shorter than the last, which saves two
    thirds of the work. ``_Projection`` describes the results.
    """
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
    """Return the power projection and its derivative's maps, by the best method for the degree."""
    is_short = len(increments) <= MOST_UNROLLED
    return (_project_unrolled if is_short else _project_in_loop)(weights, increments)


@jax.custom_jvp
def _project_on_powers(weights: Polynomials, increments: Polynomials) -> Polynomials:
    """Return sum_j weights[j] [x^j] H^k for every k, where H is the series x * increments.

    This is the sum in Faa di Bruno's formula, without its factorials.
    """
    return _project(weights, increments)[0]


@partial(_project_on_powers.defjvp, symbolic_zeros=True)
def _project_on_powers_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Differentiate the power projection by reusing its residues, in place of tracing its loops."""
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
