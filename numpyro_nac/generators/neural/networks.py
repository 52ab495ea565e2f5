"""The neural family's networks: their values, series and inverses.

Each acts on w = t^alpha, and is the sum F(w) = sum_k weight_k ((1 + w / scale_k)^a_k - 1). On an
edge, 0 < a < 1 and F is h. At the root, a and the weights are negative and F is 1 - psi. One
formula serves both, so that it is compiled once for all the networks on a path.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators.links import Power
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.layout import Segments, pick
from numpyro_nac.kernel.polynomial import degrees, times
from numpyro_nac.kernel.series import Series, constant, factorial_scale
from numpyro_nac.numerics.logspace import Level, materialize, softplus
from numpyro_nac.numerics.solve import find_smooth_zero

# A table of the inverse has this many knots, and each guess comes from the nearest few.
_KNOTS, _NEAREST = 48, 6

_Arrays = TypeVar("_Arrays")


class Point(NamedTuple):
    """The log of an edge's h or of the root's hazard -log psi, and its derivatives in log w."""

    log_value: Array
    elasticity: Array
    """d log value / d log w"""
    curvature: Array
    """The elasticity's slope over itself."""


class Network(NamedTuple):
    """The root's network or an edge's. Its vectors have the units on their first axis."""

    power: Power
    mix: Array
    log_scales: Array
    a: Array
    b: Array
    """1 - a"""
    weights: Array
    """mix * scale / a on an edge, and -mix at the root."""

    @classmethod
    def root(cls, numbers: Array, ndim: int) -> "Network":
        power, (log_mix, log_shapes, log_scales) = _unpack(numbers, 3, ndim)
        mix, shapes = jnp.exp(log_mix), jnp.exp(log_shapes)
        return cls(power, mix, log_scales, -shapes, 1 + shapes, -mix)

    @classmethod
    def edge(cls, numbers: Array, ndim: int) -> "Network":
        power, (log_mix, log_scales, a, b) = _unpack(numbers, 4, ndim)
        return cls(power, jnp.exp(log_mix), log_scales, a, b, jnp.exp(log_mix + log_scales) / a)

    def units(self) -> "Units":
        return Units(self.weights, self.a, self.log_scales, jnp.exp(-self.log_scales))

    def expand(self, log_t: Array, order: int) -> Expansion:
        """log h, or log psi at the root."""
        log_w, inner = self.power.expand(log_t)
        units = self.units()
        log_value, (log_bases, *_) = units.evaluate(log_w).log_value, units.bases(log_w)
        log_slopes = jnp.log(self.weights * self.a) - self.log_scales - self.b * log_bases
        slope = _mix_powers(log_slopes, self.log_scales + log_bases, self.b, order)
        is_root = self.a[0] < 0
        log_psi = -jnp.exp(jnp.where(is_root, log_value, 0.0))
        return jnp.where(is_root, log_psi, log_value), (inner, slope)

    def unit_slopes(self, log_w: Array) -> Array:
        """Each unit's part of F', up to a common factor."""
        log_bases, logistics, _ = self.units().bases(log_w)
        return self.weights * self.a * logistics * _grow(self.a, log_bases)[1]

    def search(self, log_value: Array) -> Array:
        """The log w at which ``Point.log_value`` is this."""
        return self.units().search(log_value, *self.bracket(log_value))

    def bracket(self, log_value: Array) -> tuple[Array, Array, Array]:
        """A start and two bounds for the search. Its result lies among the single units'."""
        raised, log_excess = _raise_to_floor(log_value)
        on_edge = softplus(raised + jnp.log(jnp.abs(self.a)) - self.log_scales)
        log_bases = materialize(jnp.where(self.a < 0, -jnp.exp(raised), on_edge) / self.a)
        each = materialize(
            self.log_scales + log_bases + jnp.log(-jnp.expm1(-log_bases)) + log_excess
        )
        low, high = _over_units(jnp.minimum, each), _over_units(jnp.maximum, each)
        # Widened past its own rounding, since the bracket is a single point if all units agree.
        margin = 64 * jnp.finfo(low.dtype).eps * (1 + jnp.abs(low) + jnp.abs(high))
        return _total(self.mix * each), low - margin, high + margin


class Units(NamedTuple):
    """What a network's value takes, which is all that is spread from a node to its cells."""

    weights: Array
    a: Array
    log_scales: Array
    rates: Array
    """1 / scale. It keeps its derivative, since inside ``scan`` JAX may drop a custom rule."""

    def bases(self, log_w: Array) -> tuple[Array, Array, Array]:
        """log(1 + w / scale) and its slope in log w, with w raised to a floor; and the excess."""
        raised, log_excess = _raise_to_floor(log_w)
        log_bases, logistics = _log_bases(raised, self.log_scales, self.rates)
        return log_bases, logistics, log_excess

    @jax.jit
    def evaluate(self, log_w: Array) -> Point:
        is_root, (log_bases, logistics, log_excess) = self.a[0] < 0, self.bases(log_w)
        top, powers, changes = _grow(self.a, log_bases)
        slopes = self.weights * powers * self.a * logistics
        total, slope = _total(self.weights * changes), _total(slopes)
        # At the root, psi is e^top times this mean, and 1 - total is the same.
        fall = jnp.where(is_root, total, 0.0)
        mean = jnp.where(fall < 0.5, 1 - fall, -_total(self.weights * powers))
        # What 1 - fall has rounded away, so that the log below acts as log1p.
        rounded_away = lax.stop_gradient(jnp.where(fall < 0.5, ((1 - mean) - fall) / mean, 0.0))
        value = jnp.where(is_root, -top - jnp.log(mean) - rounded_away, total)
        elasticity = slope / (mean * value)
        curvature = _total(slopes * (1 - logistics + self.a * logistics)) / slope
        curvature += elasticity * (jnp.where(is_root, value, 0.0) - 1)
        return Point(
            jnp.log(value) + jnp.where(is_root, 0.0, top) + log_excess, elasticity, curvature
        )

    def search(self, log_value: Array, start: Array, low: Array, high: Array) -> Array:
        def miss(log_w: Array) -> tuple[Array, Array, Array]:
            found, elasticity, curvature = self.evaluate(log_w)
            return found - log_value, elasticity, curvature

        # A miss within the rounding of log_value counts as 0; the factor is empirical.
        noise = 16 * jnp.finfo(start.dtype).eps * (1 + jnp.abs(log_value))
        return find_smooth_zero(miss, start, low, high, noise)


def invert(networks: list[Network], level: Level, leaves: Segments | None) -> tuple[Array, Array]:
    """log t and log |dt/du|, through the root and then each edge on the way down.

    With ``leaves``, the networks are (nodes, rows) and the levels are (leaves, rows).
    """
    path = jax.tree.map(lambda *layers: jnp.stack(layers), *networks)
    log_w, elasticities = _solve(leaves, path, level.loglog)
    powers = _spread(leaves, path.power.a)
    log_t = log_w[-1] / powers[-1]
    return log_t, (log_t - level.loglog) - level.log - _total(jnp.log(elasticities * powers))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(leaves: Segments | None, path: Network, loglog_u: Array) -> tuple[Array, Array]:
    """Each layer's log w, and its elasticity there. The layers are on the first axis."""

    def descend(log_value: Array, network: Network) -> tuple[Array, Array]:
        units = _spread(leaves, network.units())
        log_w = units.search(log_value, *_bracket_cells(leaves, network, log_value))
        return log_w / _spread(leaves, network.power.a), log_w

    shape = jnp.broadcast_shapes(loglog_u.shape, _spread(leaves, path.power.a).shape[1:])
    start = jnp.broadcast_to(loglog_u, shape).astype(jnp.result_type(loglog_u, path.a))
    log_w = lax.scan(descend, start, path)[1]
    return log_w, _evaluate_path(leaves, path, log_w).elasticity


@_solve.defjvp
def _solve_jvp(
    leaves: Segments | None, primals: tuple[Network, Array], tangents: tuple[Network, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # All the implicit derivatives come from one evaluation of the networks.
    (path, loglog_u), (d_path, d_log_value) = primals, tangents
    log_w, _ = _solve(leaves, path, loglog_u)
    (_, elasticity, curvature), change = jax.jvp(
        lambda path: _evaluate_path(leaves, path, log_w), (path,), (d_path,)
    )
    powers, d_powers = _spread(leaves, (path.power.a, d_path.power.a))
    moves = []
    layers = 1 / elasticity, change.log_value, 1 / powers, log_w / powers * d_powers
    for gain, direct, stretch, by_power in zip(*map(jnp.unstack, layers), strict=True):
        moves.append((d_log_value - direct) * gain)
        d_log_value = (moves[-1] - by_power) * stretch
    d_log_w = jnp.stack(moves)
    return (log_w, elasticity), (d_log_w, change.elasticity + elasticity * curvature * d_log_w)


def _evaluate_path(leaves: Segments | None, path: Network, log_w: Array) -> Point:
    units = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), path.units())
    return _spread(leaves, units).evaluate(log_w)


def _spread(leaves: Segments | None, values: _Arrays) -> _Arrays:
    if leaves is None:
        return values

    def spread(x: Array) -> Array:
        # A gather along the first axis needs no transposes.
        flat = x.reshape(-1, x.shape[-1])
        index = np.arange(len(flat)).reshape(x.shape[:-1])[..., leaves.owners]
        return materialize(pick(materialize(flat), index))

    return jax.tree.map(spread, values)


def _bracket_cells(
    leaves: Segments | None, network: Network, log_value: Array
) -> tuple[Array, Array, Array]:
    """``bracket``; or, if the rows share their weights, a start that one step will finish."""

    def by_units() -> tuple[Array, Array, Array]:
        return _spread(leaves, network).bracket(log_value)

    # The table takes a search for each knot, which pays only if there are several times more cells.
    if leaves is None or log_value.size < 4 * _KNOTS * leaves.num_nodes:
        return by_units()
    first, least = jax.tree.map(lambda x: x[..., :1], network), log_value.min()
    spacing = (log_value.max() - least + 0.01) / (_KNOTS - _NEAREST)

    def by_table() -> tuple[Array, Array, Array]:
        offsets = np.arange(_KNOTS, dtype=least.dtype) - (_NEAREST // 2 - 1)
        table = first.search(least + spacing * offsets)
        start = _interpolate(table, leaves.owners, (log_value - least) / spacing)
        low, high = (leaves.spread(end) + 0 * start for end in (table[:, :1], table[:, -1:]))
        return start, low, high

    numbers = jnp.concatenate([network.weights, network.a, network.log_scales])
    return lax.cond((numbers == numbers[..., :1]).all() & (spacing < 1), by_table, by_units)


def _interpolate(table: Array, owners: np.ndarray, position: Array) -> Array:
    """Lagrange's polynomial through the knots from floor(position) on, at their middle interval."""
    cell = jnp.floor(position)
    x, knots = position - cell + (_NEAREST // 2 - 1), range(_NEAREST)
    index = cell.astype(np.int32) + _KNOTS * owners[:, None].astype(np.int32)
    terms = (
        table.ravel().at[index + k].get(mode="clip", wrap_negative_indices=False)
        * math.prod((x - j) * (1 / (k - j)) for j in knots if j != k)
        for k in knots
    )
    return reduce(jnp.add, terms)


@jax.custom_jvp
@jax.jit
def _log_bases(log_w: Array, log_scales: Array, rates: Array) -> tuple[Array, Array]:
    """One exponential serves all units. Above its ceiling, each log is linear in log w."""
    capped = jnp.minimum(log_w, math.log(jnp.finfo(log_w.dtype).max) / 2)
    ratios = materialize(jnp.exp(capped)) * rates
    return materialize((jnp.log1p(ratios) + (log_w - capped), ratios / (1 + ratios)))


@_log_bases.defjvp
def _log_bases_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[tuple, tuple]:
    _, logistics = values = _log_bases(*primals)
    change = logistics * (tangents[0] - tangents[1])
    return values, (change, (1 - logistics) * change)


@jax.custom_jvp
@jax.jit
def _grow(a: Array, log_bases: Array) -> tuple[Array, Array, Array]:
    """For g = a log(base): the largest, as a constant top; e^(g - top); and that less a floor.

    The floor is e^-top on an edge, and 1 at the root. The difference keeps its digits.
    """
    growth = a * log_bases
    top = _over_units(jnp.maximum, lax.stop_gradient(growth))
    origin = jnp.minimum(top, 0.0)
    powers, floor = materialize((jnp.exp(growth - top), jnp.exp(origin - top)))
    # expm1 without a second exponential, by the Pade approximant e^x = (even + odd) / (even - odd)
    x = growth - origin
    even, odd = 1 + x**2 * (1 / 9 + x**2 / 1008), x * (1 / 2 + x**2 * (1 / 72 + x**2 / 30240))
    # Its order is (5, 5), so for |x| < 0.2 its error, about 1e-10 x^11, is below rounding.
    near = 2 * odd / (even - odd)
    return top, powers, materialize(jnp.where(jnp.abs(x) < 0.2, near * floor, powers - floor))


@_grow.defjvp
def _grow_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[tuple, tuple]:
    (a, log_bases), (d_a, d_log_bases) = primals, tangents
    top, powers, _ = values = _grow(a, log_bases)
    change = powers * (d_a * log_bases + a * d_log_bases)
    return values, (jnp.zeros_like(top), change, change)


def _mix_powers(log_values: Array, log_steps: Array, exponents: Array, order: int) -> Series:
    """The sum over the units of value * (1 - x)^-exponent, each x in its own step."""
    top = _over_units(jnp.maximum, lax.stop_gradient(log_values))
    log_value = top + jnp.log(_total(jnp.exp(log_values - top)))
    if order == 0:
        return constant(log_value)
    # A unit's derivatives grow at about the rate (exponent + order / e) / step.
    exponents = jnp.broadcast_to(exponents, log_values.shape)
    log_fractions, damping = (
        log_values - log_value,
        1 + lax.stop_gradient(exponents) / factorial_scale(order),
    )
    log_rates = jnp.log(damping) - log_steps
    log_step = -_over_units(jnp.maximum, lax.stop_gradient(log_fractions / order + log_rates))
    terms = _binomial_terms(order, log_fractions, log_rates + log_step, exponents, 1 / damping)
    return Series(log_value, log_step, _total(jnp.swapaxes(terms, 0, 1)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _binomial_terms(
    order: int, log_fraction: Array, log_ratio: Array, exponent: Array, step: Array
) -> Array:
    """The coefficients of fraction * (1 - ratio * step * x)^-exponent, for a constant step.

    The fraction may underflow where the last terms do not, so it enters as ``order`` equal factors.
    """
    root, ratio = jnp.exp(log_fraction / order), step * jnp.exp(log_ratio + log_fraction / order)

    def advance(products: Array, k: Array) -> tuple[Array, Array]:
        return products * jnp.stack([ratio * (exponent + k) * (1 / (k + 1)), root]), products

    ones = jnp.ones((2, *step.shape), step.dtype)
    products = lax.scan(advance, ones, jnp.arange(order + 1, dtype=step.dtype))[1]
    return products[:, 0] * products[::-1, 1]


@_binomial_terms.defjvp
def _binomial_terms_jvp(order: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    terms, exponent = _binomial_terms(order, *primals), primals[2]
    orders = np.arange(order + 1, dtype=terms.dtype)
    sums = lax.scan(lambda s, k: (s + 1 / (exponent + k), s), jnp.zeros_like(exponent), orders)[1]
    slopes = terms, degrees(order + 1, exponent) * terms, sums * terms
    return terms, reduce(jnp.add, map(times, tangents, slopes))


def _unpack(numbers: Array, count: int, ndim: int) -> tuple[Power, list[Array]]:
    """A network's power and its ``count`` vectors, to broadcast with arrays of ``ndim`` axes."""
    numbers = jnp.expand_dims(numbers, range(max(ndim + 1 - numbers.ndim, 0)))
    numbers = materialize(jnp.moveaxis(numbers, -1, 0))
    return Power(numbers[0], numbers[1]), jnp.split(numbers[2:], count)


def _raise_to_floor(log_x: Array) -> tuple[Array, Array]:
    """log x at or above a floor, under which every network is linear; and the excess below it."""
    # A third of the exponent's range, so that a product of such numbers does not underflow.
    floor = math.log(jnp.finfo(log_x.dtype).tiny) / 3
    is_linear = log_x < floor
    return jnp.where(is_linear, floor, log_x), jnp.where(is_linear, log_x - floor, 0.0)


def _over_units(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """A reduction over so short an axis is faster when written out."""
    return reduce(combine, jnp.unstack(values))


@jax.custom_jvp
def _total(values: Array) -> Array:
    return _over_units(jnp.add, values)


# In reverse this is a broadcast, where the written sum would be a copy.
_total.defjvps(lambda tangent, *_: tangent.sum(axis=0))
