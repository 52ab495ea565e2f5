"""The networks of the neural family: their values, Taylor series and inverses.

A network acts on w = t^alpha, and is a sum over its *units*, F(w) = sum_k weight_k ((1 + w /
scale_k)^a_k - 1). We call 1 + w / scale_k the unit's *base*. On an edge, 0 < a < 1 and F is h. At
the root, a and the weights are negative, and F is 1 - psi. One formula serves both, so that it is
compiled only once for all the networks on a path.

A network's *value* means h on an edge, and the hazard -log psi at the root. Both increase with w.
An *elasticity* is the derivative of a log value in log w.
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

# A table of a network's inverse has _KNOTS entries, and a search's starting point is interpolated
# from the _NEAREST ones.
_KNOTS, _NEAREST = 48, 6

_Arrays = TypeVar("_Arrays")


class Point(NamedTuple):
    """A network's log value at one w, with the two derivatives that Halley's method needs."""

    log_value: Array
    elasticity: Array
    """The derivative of the log value in log w."""
    curvature: Array
    """The derivative of the elasticity in log w, divided by the elasticity."""


class Network(NamedTuple):
    """The parameters of the root's network or of an edge's. The units are on the first axis."""

    power: Power
    mix: Array
    log_scales: Array
    a: Array
    b: Array
    """1 - a"""
    weights: Array
    """Each unit's weight in F: mix * scale / a on an edge, and -mix at the root."""

    @classmethod
    def root(cls, numbers: Array, ndim: int) -> "Network":
        """Build the root's network from its packed parameters, to broadcast with ``ndim`` axes."""
        power, (log_mix, log_shapes, log_scales) = _unpack(numbers, 3, ndim)
        mix, shapes = jnp.exp(log_mix), jnp.exp(log_shapes)
        return cls(power, mix, log_scales, -shapes, 1 + shapes, -mix)

    @classmethod
    def edge(cls, numbers: Array, ndim: int) -> "Network":
        """Build an edge's network from its packed parameters, to broadcast with ``ndim`` axes."""
        power, (log_mix, log_scales, a, b) = _unpack(numbers, 4, ndim)
        return cls(power, jnp.exp(log_mix), log_scales, a, b, jnp.exp(log_mix + log_scales) / a)

    def units(self) -> "Units":
        """Return only the parameters that are needed to compute the network's value."""
        return Units(self.weights, self.a, self.log_scales, jnp.exp(-self.log_scales))

    def expand(self, log_t: Array, order: int) -> Expansion:
        """Expand the network at t, as the likelihood needs it.

        The results are log h on an edge or log psi at the root, and the series of the derivatives
        of the two stages, t^alpha and F.
        """
        log_w, inner = self.power.expand(log_t)
        units = self.units()
        log_value, (log_bases, *_) = units.evaluate(log_w).log_value, units.bases(log_w)
        log_slopes = jnp.log(self.weights * self.a) - self.log_scales - self.b * log_bases
        slope = _mix_powers(log_slopes, self.log_scales + log_bases, self.b, order)
        is_root = self.a[0] < 0
        log_psi = -jnp.exp(jnp.where(is_root, log_value, 0.0))
        return jnp.where(is_root, log_psi, log_value), (inner, slope)

    def unit_slopes(self, log_w: Array) -> Array:
        """Return each unit's term of F'(w), up to a common factor, for the sampler to choose by."""
        log_bases, logistics, _ = self.units().bases(log_w)
        return self.weights * self.a * logistics * _grow(self.a, log_bases)[1]

    def search(self, log_value: Array) -> Array:
        """Invert the network: return the log w at which its log value is ``log_value``."""
        return self.units().search(log_value, *self.bracket(log_value))

    def bracket(self, log_value: Array) -> tuple[Array, Array, Array]:
        """Return a starting point and lower and upper bounds on log w, for inverting the network.

        Each unit alone can be inverted in closed form, and the network's solution lies between the
        smallest and the largest of those.
        """
        raised, log_excess = _raise_to_floor(log_value)
        on_edge = softplus(raised + jnp.log(jnp.abs(self.a)) - self.log_scales)
        log_bases = materialize(jnp.where(self.a < 0, -jnp.exp(raised), on_edge) / self.a)
        each = materialize(
            self.log_scales + log_bases + jnp.log(-jnp.expm1(-log_bases)) + log_excess
        )
        low, high = _over_units(jnp.minimum, each), _over_units(jnp.maximum, each)
        # The bracket is a single point if all units agree, so it is widened past its own rounding
        # error.
        margin = 64 * jnp.finfo(low.dtype).eps * (1 + jnp.abs(low) + jnp.abs(high))
        return _total(self.mix * each), low - margin, high + margin


class Units(NamedTuple):
    """The parameters that a network's value depends on.

    They are kept apart from ``Network`` because they are copied from each node to all its cells.
    """

    weights: Array
    a: Array
    log_scales: Array
    rates: Array
    """1 / scale. It keeps its derivative, because inside ``scan`` JAX may drop a custom rule."""

    def bases(self, log_w: Array) -> tuple[Array, Array, Array]:
        """Return the log of each unit's base, its derivative in log w, and a correction.

        A tiny w is first raised to a floor. The correction is the log of w over the floor there,
        and 0 elsewhere; see ``_raise_to_floor``.
        """
        raised, log_excess = _raise_to_floor(log_w)
        log_bases, logistics = _log_bases(raised, self.log_scales, self.rates)
        return log_bases, logistics, log_excess

    @jax.jit
    def evaluate(self, log_w: Array) -> Point:
        """Compute the network's log value at w, with its elasticity and curvature."""
        is_root, (log_bases, logistics, log_excess) = self.a[0] < 0, self.bases(log_w)
        top, powers, changes = _grow(self.a, log_bases)
        slopes = self.weights * powers * self.a * logistics
        total, slope = _total(self.weights * changes), _total(slopes)
        # At the root, psi is e^top times this mean. The mean also equals 1 - total, which is the
        # more accurate form while it is near 1.
        fall = jnp.where(is_root, total, 0.0)
        mean = jnp.where(fall < 0.5, 1 - fall, -_total(self.weights * powers))
        # Recover the digits that 1 - fall has rounded away, so that the log below acts as log1p.
        rounded_away = lax.stop_gradient(jnp.where(fall < 0.5, ((1 - mean) - fall) / mean, 0.0))
        value = jnp.where(is_root, -top - jnp.log(mean) - rounded_away, total)
        elasticity = slope / (mean * value)
        curvature = _total(slopes * (1 - logistics + self.a * logistics)) / slope
        curvature += elasticity * (jnp.where(is_root, value, 0.0) - 1)
        return Point(
            jnp.log(value) + jnp.where(is_root, 0.0, top) + log_excess, elasticity, curvature
        )

    def search(self, log_value: Array, start: Array, low: Array, high: Array) -> Array:
        """Find the log w that gives this log value, by Halley's method within [low, high]."""

        def miss(log_w: Array) -> tuple[Array, Array, Array]:
            """Return the error in the log value at this w, with its elasticity and curvature."""
            found, elasticity, curvature = self.evaluate(log_w)
            return found - log_value, elasticity, curvature

        # A miss within the rounding of log_value counts as 0; the factor is empirical.
        noise = 16 * jnp.finfo(start.dtype).eps * (1 + jnp.abs(log_value))
        return find_smooth_zero(miss, start, low, high, noise)


def invert(networks: list[Network], level: Level, leaves: Segments | None) -> tuple[Array, Array]:
    """Return log t and log |dt/du| for t = psi^-1(u), where psi is a path of networks.

    The root's network is inverted first, and then each edge on the way down. If ``leaves`` is
    given, the networks have the shape (nodes, rows) and the levels (leaves, rows). Otherwise the
    two simply broadcast.
    """
    path = jax.tree.map(lambda *layers: jnp.stack(layers), *networks)
    log_w, elasticities = _solve(leaves, path, level.loglog)
    powers = _spread(leaves, path.power.a)
    log_t = log_w[-1] / powers[-1]
    return log_t, (log_t - level.loglog) - level.log - _total(jnp.log(elasticities * powers))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(leaves: Segments | None, path: Network, loglog_u: Array) -> tuple[Array, Array]:
    """Invert each network of a path in turn, and return its log w and its elasticity there.

    ``path`` and both results have the networks on their first axis, the root's first.
    """

    def descend(log_value: Array, network: Network) -> tuple[Array, Array]:
        """Invert one network. Its log t is the log value that the next network must reach."""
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
    """Differentiate ``_solve`` by the implicit function theorem, and not through its searches."""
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
    """Evaluate all the networks of a path at once, each at its own log w on the first axis."""
    units = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), path.units())
    return _spread(leaves, units).evaluate(log_w)


def _spread(leaves: Segments | None, values: _Arrays) -> _Arrays:
    """Copy arrays of shape (..., nodes, rows) to (..., leaves, rows), giving each leaf its node's.

    If ``leaves`` is None, the values are returned as they are.
    """
    if leaves is None:
        return values

    def spread(x: Array) -> Array:
        """Copy one array, by a gather along a flattened first axis, which needs no transposes."""
        flat = x.reshape(-1, x.shape[-1])
        index = np.arange(len(flat)).reshape(x.shape[:-1])[..., leaves.owners]
        return materialize(pick(materialize(flat), index))

    return jax.tree.map(spread, values)


def _bracket_cells(
    leaves: Segments | None, network: Network, log_value: Array
) -> tuple[Array, Array, Array]:
    """Return a starting point and bounds on log w, for inverting a network at every cell.

    If there are many cells and all rows have the same weights, the start is interpolated from a
    table of the inverse, and is so close that about one step finishes the search. Otherwise all
    three come from ``Network.bracket``.
    """

    def by_units() -> tuple[Array, Array, Array]:
        """Bracket each cell by the closed-form inverses of its network's units."""
        return _spread(leaves, network).bracket(log_value)

    # The table takes a search for each knot, which pays only if there are several times more cells.
    if leaves is None or log_value.size < 4 * _KNOTS * leaves.num_nodes:
        return by_units()
    first, least = jax.tree.map(lambda x: x[..., :1], network), log_value.min()
    spacing = (log_value.max() - least + 0.01) / (_KNOTS - _NEAREST)

    def by_table() -> tuple[Array, Array, Array]:
        """Tabulate each node's inverse over the cells' range of values, and interpolate in it."""
        offsets = np.arange(_KNOTS, dtype=least.dtype) - (_NEAREST // 2 - 1)
        table = first.search(least + spacing * offsets)
        start = _interpolate(table, leaves.owners, (log_value - least) / spacing)
        low, high = (leaves.spread(end) + 0 * start for end in (table[:, :1], table[:, -1:]))
        return start, low, high

    numbers = jnp.concatenate([network.weights, network.a, network.log_scales])
    return lax.cond((numbers == numbers[..., :1]).all() & (spacing < 1), by_table, by_units)


def _interpolate(table: Array, owners: np.ndarray, position: Array) -> Array:
    """Interpolate each leaf's starting point in its node's row of a table of the inverse.

    ``owners`` gives each leaf's node, and ``position`` is measured in knots. The result is
    Lagrange's polynomial through the ``_NEAREST`` knots from floor(position) on, evaluated in the
    middle one of their intervals.
    """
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
    """Return each unit's log(1 + w / scale), and its derivative in log w.

    One exponential of log w serves all the units. It is capped so that it cannot overflow, and
    above the cap each result continues linearly in log w.
    """
    capped = jnp.minimum(log_w, math.log(jnp.finfo(log_w.dtype).max) / 2)
    ratios = materialize(jnp.exp(capped)) * rates
    return materialize((jnp.log1p(ratios) + (log_w - capped), ratios / (1 + ratios)))


@_log_bases.defjvp
def _log_bases_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[tuple, tuple]:
    """Differentiate ``_log_bases`` through the log scales alone, since the rates repeat them."""
    _, logistics = values = _log_bases(*primals)
    change = logistics * (tangents[0] - tangents[1])
    return values, (change, (1 - logistics) * change)


@jax.custom_jvp
@jax.jit
def _grow(a: Array, log_bases: Array) -> tuple[Array, Array, Array]:
    """Raise each unit's base to its power a, scaled so that nothing overflows or cancels.

    With g = a log(base), the three results are:

    - ``top``, the largest g over the units, which carries no derivative;
    - the scaled powers e^(g - top);
    - those powers minus a constant, which is e^-top on an edge and 1 at the root. This difference
      keeps its digits when it is small.
    """
    growth = a * log_bases
    top = _over_units(jnp.maximum, lax.stop_gradient(growth))
    origin = jnp.minimum(top, 0.0)
    powers, floor = materialize((jnp.exp(growth - top), jnp.exp(origin - top)))
    # Compute expm1 without a second exponential, from the Pade approximant e^x = (even + odd) /
    # (even - odd).
    x = growth - origin
    even, odd = 1 + x**2 * (1 / 9 + x**2 / 1008), x * (1 / 2 + x**2 * (1 / 72 + x**2 / 30240))
    # Its order is (5, 5), so for |x| < 0.2 its error, about 1e-10 x^11, is below rounding.
    near = 2 * odd / (even - odd)
    return top, powers, materialize(jnp.where(jnp.abs(x) < 0.2, near * floor, powers - floor))


@_grow.defjvp
def _grow_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[tuple, tuple]:
    """Differentiate ``_grow`` with ``top`` held constant, so both other results change alike."""
    (a, log_bases), (d_a, d_log_bases) = primals, tangents
    top, powers, _ = values = _grow(a, log_bases)
    change = powers * (d_a * log_bases + a * d_log_bases)
    return values, (jnp.zeros_like(top), change, change)


def _mix_powers(log_values: Array, log_steps: Array, exponents: Array, order: int) -> Series:
    """Add up the units' derivatives into one Taylor series, up to x^order.

    Each unit's derivative is value * (1 - x)^-exponent, with x in that unit's own step. The sum
    gets a common step that keeps all its coefficients in range.
    """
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
    """Return the coefficients of fraction * (1 - ratio * step * x)^-exponent, up to x^order.

    This is one unit's part of the series in ``_mix_powers``, and ``step`` is treated as a constant.
    The fraction may underflow where the last terms do not, so it is multiplied in as ``order``
    equal factors.
    """
    root, ratio = jnp.exp(log_fraction / order), step * jnp.exp(log_ratio + log_fraction / order)

    def advance(products: Array, k: Array) -> tuple[Array, Array]:
        """Extend two running products: the binomial term, and the power of the fraction's root."""
        return products * jnp.stack([ratio * (exponent + k) * (1 / (k + 1)), root]), products

    ones = jnp.ones((2, *step.shape), step.dtype)
    products = lax.scan(advance, ones, jnp.arange(order + 1, dtype=step.dtype))[1]
    return products[:, 0] * products[::-1, 1]


@_binomial_terms.defjvp
def _binomial_terms_jvp(order: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Differentiate ``_binomial_terms``: each term changes by a multiple of itself."""
    terms, exponent = _binomial_terms(order, *primals), primals[2]
    orders = np.arange(order + 1, dtype=terms.dtype)
    sums = lax.scan(lambda s, k: (s + 1 / (exponent + k), s), jnp.zeros_like(exponent), orders)[1]
    slopes = terms, degrees(order + 1, exponent) * terms, sums * terms
    return terms, reduce(jnp.add, map(times, tangents, slopes))


def _unpack(numbers: Array, count: int, ndim: int) -> tuple[Power, list[Array]]:
    """Split a network's packed parameters into its link t^alpha and ``count`` vectors of units.

    The results have the units on their first axis, and broadcast with arrays of ``ndim`` axes.
    """
    numbers = jnp.expand_dims(numbers, range(max(ndim + 1 - numbers.ndim, 0)))
    numbers = materialize(jnp.moveaxis(numbers, -1, 0))
    return Power(numbers[0], numbers[1]), jnp.split(numbers[2:], count)


def _raise_to_floor(log_x: Array) -> tuple[Array, Array]:
    """Raise a tiny x to a floor, and return the raised log x and the original minus the raised.

    Below the floor every network is proportional to its argument. So the caller can evaluate it at
    the floor, where nothing underflows, and add the second result to the log of the answer.
    """
    # The floor is at a third of the range of exponents, so that a product of such numbers does not
    # underflow.
    floor = math.log(jnp.finfo(log_x.dtype).tiny) / 3
    is_linear = log_x < floor
    return jnp.where(is_linear, floor, log_x), jnp.where(is_linear, log_x - floor, 0.0)


def _over_units(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """Reduce over the axis of units with ``combine``. For so few, an unrolled loop is faster."""
    return reduce(combine, jnp.unstack(values))


@jax.custom_jvp
def _total(values: Array) -> Array:
    """Sum over the first axis, unrolled for speed, with an ordinary sum as its derivative."""
    return _over_units(jnp.add, values)


# In reverse mode the ordinary sum becomes a broadcast, where the unrolled one would make a copy.
_total.defjvps(lambda tangent, *_: tangent.sum(axis=0))
