"""The series that Frank, Joe and AMH share: that of w = z / (1 - z), where z falls as e^-t.

w is the odds of z, and the sum of a geometric series in it.
"""

import math
from abc import abstractmethod
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators.base import fill_absent_levels
from numpyro_nac.generators.family import OneParameterFamily
from numpyro_nac.kernel.layout import Segments
from numpyro_nac.kernel.polynomial import MOST_UNROLLED, correlate, degrees, pad, times
from numpyro_nac.kernel.series import (
    Series,
    capped_powers,
    constant,
    evaluate_polynomials,
    factorial_scale,
    feed_back,
    from_log_derivative,
    multiply,
    running_product,
)
from numpyro_nac.kernel.shapes import Batched, Coefficients, LeafValues, NodeValues, RowValues
from numpyro_nac.numerics.logspace import (
    LINEAR,
    Level,
    log1p_product,
    log_exprel,
    log_softplus,
    materialize,
    softplus,
)

_Pair = tuple[Array, Array]
OffspringLaw = tuple[Array | float, Array | float, Array | float]


class GeometricFamily(OneParameterFamily):
    """A family whose frailty is a whole number: each of a parent's individuals has offspring.

    The child's frailty is their total, as in a branching process.
    """

    @abstractmethod
    def log_odds(self, level: Level) -> _Pair:
        """log(e^t - 1) and log |dt/du|, for t = psi^-1(u)."""

    def invert_level(self, level: Level) -> _Pair:
        log_odds, log_slope = self.log_odds(level)
        return log_softplus(log_odds), log_slope

    def sum_leaves(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> tuple[NodeValues, RowValues]:
        present, level = level.loglog != -jnp.inf, materialize(fill_absent_levels(level))
        log_odds, log_slope = jax.tree.map(leaves.spread, self).log_odds(level)
        log_odds = materialize(jnp.where(present, log_odds, -jnp.inf))
        # Where all of a node's odds are tiny, t is linear in them, so they can be scaled up.
        top = leaves.max(log_odds)
        is_empty = top == -jnp.inf
        shift = jnp.where(is_empty, 0.0, jnp.minimum(top - LINEAR, 0.0))
        total = leaves.sum(softplus(log_odds - leaves.spread(shift)))
        log_t = jnp.where(is_empty, top, shift + jnp.log(jnp.where(is_empty, 1.0, total)))
        return log_t, jnp.sum(jnp.where(observed, log_slope, 0.0), axis=0)

    @abstractmethod
    def offspring_law(self, parent: Self | None) -> OffspringLaw:
        """log z, log(1 - z) and b, for the number of one individual's offspring.

        Its probability generating function has a slope in proportion to (1 - z s)^-b.
        """


class Odds(NamedTuple):
    """w(t - step * x) = w * (1 + stretch * x * sum_k shape[k] x^k), with shape[0] = 1."""

    log_step: Batched
    stretch: Batched
    """step / (1 - z)"""
    shape: Coefficients

    def coefficients(self, weight: Array | float = 1.0) -> Array:
        """Of 1 + weight * (w(t - step * x) / w - 1)."""
        return pad(times(weight * self.stretch, self.shape), 1, 0, 1.0)


def expand_odds(z: Array, log_complement: Array, order: int) -> Odds:
    """``order`` terms of the shape, given z (which may be negative) and log(1 - z)."""
    # The step is the distance to the pole at z = 1, unless that is too far to keep x^k / k! small.
    # It is only a scale, so the floor, which avoids 0 / 0 below, costs nothing.
    distance = jnp.maximum(-jnp.log(jnp.abs(lax.stop_gradient(z))), 1e-3)
    # The shape gets squared, so this and the factorial below stay under half the exponent's range.
    longest = min(factorial_scale(order), 0.4 * math.log(jnp.finfo(z.dtype).max))
    log_stretch = jnp.log(jnp.minimum(distance, longest) / -jnp.expm1(-distance))
    log_step = lax.stop_gradient(log_complement + log_stretch)
    stretch = jnp.exp(log_step - log_complement)
    if math.lgamma(order + 1) < 0.45 * math.log(jnp.finfo(z.dtype).max):
        # shape[k] = stretch^k A[k + 1](z) / (k + 1)!, for the Eulerian polynomials A.
        values = evaluate_polynomials(_eulerian_table(order), z)
        return Odds(log_step, stretch, values * capped_powers(log_step - log_complement, order))
    # The two factors above would leave the floats, so their product is built term by term.
    increments = running_product(jnp.exp(log_step) / (degrees(order - 1, log_step) + 2))
    return Odds(log_step, stretch, _geometric_sum(increments, z * stretch))


def _eulerian_table(size: int) -> np.ndarray:
    """[k, j]: the Eulerian number over (k + 1)!, or the chance of j ascents among k + 1 things."""
    table, j = np.eye(size), np.arange(size)
    for k in range(1, size):
        table[k] = ((j + 1) * table[k - 1] + (k + 1 - j) * np.roll(table[k - 1], 1)) / (k + 1)
    return table


def expand_decaying_slope(
    log_slope: Array, weight: Array, z: Array, log_size: Array, log_complement: Array, order: int
) -> Series:
    """A slope that decays at the rate 1 + weight * size / (1 - z), for a multiple ``size`` of z."""
    if order == 0:
        return constant(log_slope)
    log_decay, fraction = log1p_product(weight, log_size - log_complement)
    odds = expand_odds(z, log_complement, order)
    decay = Series(log_decay, odds.log_step, odds.coefficients(fraction)[:order])
    return from_log_derivative(log_slope, decay)


def expand_sibuya_edge(z: Array, bz: Array, y: Array, ay: Array, order: int) -> Series:
    """h' for the edge of Frank and of Joe: 1 - e^-h is (1 - z)^a, up to a factor in e^-h.

    Here y = -log(1 - z) and b = 1 - a; the products come whole, since a may be 0 / 0.
    1 - (1 - z)^a generates Sibuya's distribution. The slope g = h' obeys the logistic equation
    -g' = g (1 + b w - g), which gives its series term by term.
    """
    log_slope = log_exprel(y) - log_exprel(ay)
    if order == 0:
        return constant(log_slope)
    odds = expand_odds(z, -y, order)
    damping = jnp.exp(odds.log_step + log_slope)
    forcing = times(bz * odds.stretch, odds.coefficients())

    rates = jnp.concatenate(
        [(forcing[0] + damping * jnp.expm1(-log_slope))[None], forcing[1:order]]
    )
    grow = _short_logistic_growth if order <= MOST_UNROLLED else _logistic_growth
    return Series(log_slope, odds.log_step, grow(rates, damping))


def _short_logistic_growth(rates: Coefficients, damping: Batched) -> Coefficients:
    """``_logistic_growth``, unrolled so that each step sums only the terms that are known."""
    (first, *others), damping = jnp.unstack(materialize(rates)), materialize(damping)
    growth, net_rates = [first], [first]
    for k, rate in enumerate(others, start=2):
        net_rates.append(materialize(rate - damping * growth[-1]))
        total = sum(map(lax.mul, growth, net_rates[-2::-1]), net_rates[-1])
        growth.append(materialize(total * (1 / k)))
    return jnp.stack([jnp.ones_like(first), *growth])


@jax.custom_jvp
def _logistic_growth(rates: Coefficients, damping: Batched) -> Coefficients:
    """The series G that starts at 1 and obeys G' = G (rates - damping (G - 1))."""

    def advance(carry: _Pair, step: tuple) -> tuple[_Pair, None]:
        (known, net_rates), (k, rate) = carry, step  # net_rates has its latest term first
        latest = correlate(known[:-1], net_rates) / k
        net_rates = jnp.concatenate([rate - damping * latest, net_rates[:-1]])
        return (lax.dynamic_update_slice_in_dim(known, latest, k, 0), net_rates), None

    order = len(rates)
    start = pad(jnp.ones_like(rates[:1]), 0, order), pad(rates[:1], 0, order - 1)
    return lax.scan(advance, start, (np.arange(1, order + 1), pad(rates[1:], 0, 1)))[0][0]


@_logistic_growth.defjvp
def _logistic_growth_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    # The relative change r obeys r' = d rates - d damping (G - 1) - damping G r.
    growth, order = _logistic_growth(*primals), len(primals[0])
    sources = tangents[0] - times(tangents[1], pad(growth[1:-1], 1, 0))
    relative = feed_back(sources, -primals[1] * growth, 1 / np.arange(1, order + 1))
    return growth, pad(multiply(relative, growth[:-1]), 1, 0)


@jax.custom_jvp
def _geometric_sum(increments: Coefficients, gain: Batched) -> Coefficients:
    """E / (1 - gain x E), for a series E that is held constant."""
    return feed_back(increments, gain * increments)


@_geometric_sum.defjvp
def _geometric_sum_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    shape = _geometric_sum(*primals)
    return shape, times(tangents[1], pad(multiply(shape, shape)[:-1], 1, 0))
