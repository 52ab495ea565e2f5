"""The series and the base class that the Frank, Joe and AMH families have in common.

The derivatives of all three generators are built from w = z / (1 - z), where z is a multiple of
e^-t. We call w the *odds* of z. It is the sum of the geometric series z + z^2 + ..., which gives
the module its name.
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
    """A family whose frailty is a positive integer: Frank, Joe or AMH.

    Think of a frailty as a number of individuals. Each of a parent node's individuals has
    offspring, and the child node's frailty is their total, as in a branching process. A subclass
    writes ``log_odds`` in place of ``invert_level``, and ``offspring_law`` for the sampler.
    """

    @abstractmethod
    def log_odds(self, level: Level) -> _Pair:
        """Return log(e^t - 1) and log |dt/du| for t = psi^-1(u). These families give e^t simply."""

    def invert_level(self, level: Level) -> _Pair:
        """Return log t and log |dt/du| for t = psi^-1(u), from ``log_odds``."""
        log_odds, log_slope = self.log_odds(level)
        return log_softplus(log_odds), log_slope

    def sum_leaves(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> tuple[NodeValues, RowValues]:
        """Compute ``ExactFamily.sum_leaves`` by adding up t directly, with no log t for a leaf."""
        present, level = level.loglog != -jnp.inf, materialize(fill_absent_levels(level))
        log_odds, log_slope = jax.tree.map(leaves.spread, self).log_odds(level)
        log_odds = materialize(jnp.where(present, log_odds, -jnp.inf))
        # Where e^t - 1 is tiny at all of a node's leaves, t is equal to it. The terms can then be
        # scaled up, so that their sum does not underflow.
        top = leaves.max(log_odds)
        is_empty = top == -jnp.inf
        shift = jnp.where(is_empty, 0.0, jnp.minimum(top - LINEAR, 0.0))
        total = leaves.sum(softplus(log_odds - leaves.spread(shift)))
        log_t = jnp.where(is_empty, top, shift + jnp.log(jnp.where(is_empty, 1.0, total)))
        return log_t, jnp.sum(jnp.where(observed, log_slope, 0.0), axis=0)

    @abstractmethod
    def offspring_law(self, parent: Self | None) -> OffspringLaw:
        """Describe how many offspring each of the parent's individuals has, for the sampler.

        The results are log z, log(1 - z) and b, such that the derivative of that number's
        probability generating function is proportional to (1 - z s)^-b. With no parent, they
        describe the root's frailty.
        """


class Odds(NamedTuple):
    """The Taylor series of the odds w, with its constant term kept apart from the others.

    w(t - step * x) = w(t) * (1 + stretch * x * sum_k shape[k] x^k), where shape[0] = 1.
    """

    log_step: Batched
    stretch: Batched
    """The coefficient of x relative to w(t), which is step / (1 - z)."""
    shape: Coefficients

    def coefficients(self, weight: Array | float = 1.0) -> Array:
        """Return the coefficients of 1 + weight * (w(t - step * x) / w(t) - 1).

        That is the series of a constant plus a multiple of w, scaled to start at 1, when the
        multiple of w makes up the fraction ``weight`` of the sum.
        """
        return pad(times(weight * self.stretch, self.shape), 1, 0, 1.0)


def expand_odds(z: Array, log_complement: Array, order: int) -> Odds:
    """Return the series of w = z / (1 - z) up to x^order, given z and log(1 - z).

    z may be negative, as it is for a pair with negative dependence.
    """
    # The step is the distance to the pole at z = 1, unless that is too far to keep step^k / k!
    # small. It is only a scale, so the floor, which avoids 0 / 0 below, costs no accuracy.
    distance = jnp.maximum(-jnp.log(jnp.abs(lax.stop_gradient(z))), 1e-3)
    # The derivative squares the shape, so this bound and the factorial below use under half of the
    # range of exponents.
    longest = min(factorial_scale(order), 0.4 * math.log(jnp.finfo(z.dtype).max))
    log_stretch = jnp.log(jnp.minimum(distance, longest) / -jnp.expm1(-distance))
    log_step = lax.stop_gradient(log_complement + log_stretch)
    stretch = jnp.exp(log_step - log_complement)
    if math.lgamma(order + 1) < 0.45 * math.log(jnp.finfo(z.dtype).max):
        # shape[k] = stretch^k A[k + 1](z) / (k + 1)!, for the Eulerian polynomials A.
        values = evaluate_polynomials(_eulerian_table(order), z)
        return Odds(log_step, stretch, values * capped_powers(log_step - log_complement, order))
    # At this order the two factors above would leave floating-point range, so their product is
    # built term by term.
    increments = running_product(jnp.exp(log_step) / (degrees(order - 1, log_step) + 2))
    return Odds(log_step, stretch, _geometric_sum(increments, z * stretch))


def _eulerian_table(size: int) -> np.ndarray:
    """Return the coefficients of the Eulerian polynomials, which give the derivatives of w.

    Entry [k, j] is the Eulerian number divided by (k + 1)!. That is the probability that a random
    permutation of k + 1 things has j ascents.
    """
    table, j = np.eye(size), np.arange(size)
    for k in range(1, size):
        table[k] = ((j + 1) * table[k - 1] + (k + 1 - j) * np.roll(table[k - 1], 1)) / (k + 1)
    return table


def expand_decaying_slope(
    log_slope: Array, weight: Array, z: Array, log_size: Array, log_complement: Array, order: int
) -> Series:
    """Return the series of a function f whose rate of decay -f' / f is 1 + weight * size / (1 - z).

    This is the form of -psi' in Joe's family and in Nelsen's 17th. ``log_slope`` is log f(t),
    ``size`` is a constant multiple of z, and ``log_complement`` is log(1 - z).
    """
    if order == 0:
        return constant(log_slope)
    log_decay, fraction = log1p_product(weight, log_size - log_complement)
    odds = expand_odds(z, log_complement, order)
    decay = Series(log_decay, odds.log_step, odds.coefficients(fraction)[:order])
    return from_log_derivative(log_slope, decay)


def expand_sibuya_edge(z: Array, bz: Array, y: Array, ay: Array, order: int) -> Series:
    """Return the series of h' up to x^order, for an edge in Frank's or Joe's family.

    In both families 1 - c e^-h = (1 - z)^a for a constant c, where a is the parent's theta over the
    child's. The name comes from 1 - (1 - z)^a, the generating function of Sibuya's distribution.
    The slope g = h' obeys the logistic equation -g' = g (1 + b w - g), with b = 1 - a, which gives
    its series term by term.

    ``y`` is -log(1 - z). The caller passes the products ``bz`` and ``ay``, because a itself is 0 /
    0 when both of Frank's thetas are 0.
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
    """Compute the same series as ``_logistic_growth``, faster, for a low order.

    The recurrence is unrolled, so that each step sums only the terms that are already known.
    """
    (first, *others), damping = jnp.unstack(materialize(rates)), materialize(damping)
    growth, net_rates = [first], [first]
    for k, rate in enumerate(others, start=2):
        net_rates.append(materialize(rate - damping * growth[-1]))
        total = sum(map(lax.mul, growth, net_rates[-2::-1]), net_rates[-1])
        growth.append(materialize(total * (1 / k)))
    return jnp.stack([jnp.ones_like(first), *growth])


@jax.custom_jvp
def _logistic_growth(rates: Coefficients, damping: Batched) -> Coefficients:
    """Return the coefficients of the G(x) that solves G' = G (rates - damping (G - 1)), G(0) = 1.

    ``rates`` is a series in x, and the result has one more term than it. For an edge of Frank or
    Joe, G is h'(t - step * x) / h'(t).
    """

    def advance(carry: _Pair, step: tuple) -> tuple[_Pair, None]:
        """Compute coefficient k of G, and the next term of rates - damping (G - 1)."""
        (known, net_rates), (k, rate) = carry, step  # net_rates has its latest term first
        latest = correlate(known[:-1], net_rates) / k
        net_rates = jnp.concatenate([rate - damping * latest, net_rates[:-1]])
        return (lax.dynamic_update_slice_in_dim(known, latest, k, 0), net_rates), None

    order = len(rates)
    start = pad(jnp.ones_like(rates[:1]), 0, order), pad(rates[:1], 0, order - 1)
    return lax.scan(advance, start, (np.arange(1, order + 1), pad(rates[1:], 0, 1)))[0][0]


@_logistic_growth.defjvp
def _logistic_growth_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    """Differentiate ``_logistic_growth`` by a linear recurrence, and not through its loop."""
    # The relative change r = dG / G obeys r' = d rates - d damping (G - 1) - damping G r.
    growth, order = _logistic_growth(*primals), len(primals[0])
    sources = tangents[0] - times(tangents[1], pad(growth[1:-1], 1, 0))
    relative = feed_back(sources, -primals[1] * growth, 1 / np.arange(1, order + 1))
    return growth, pad(multiply(relative, growth[:-1]), 1, 0)


@jax.custom_jvp
def _geometric_sum(increments: Coefficients, gain: Batched) -> Coefficients:
    """Return the series E / (1 - gain x E), where E has the coefficients ``increments``.

    This is the ``shape`` of ``Odds`` at high orders. E is treated as a constant, so only ``gain``
    gets a derivative.
    """
    return feed_back(increments, gain * increments)


@_geometric_sum.defjvp
def _geometric_sum_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    """Differentiate ``_geometric_sum`` in its gain: the derivative is x times its square."""
    shape = _geometric_sum(*primals)
    return shape, times(tangents[1], pad(multiply(shape, shape)[:-1], 1, 0))
