"""The neural family's two kinds of network: their values, series and inverses.

Each acts on w = t^alpha. Its vectors have the units on their first axis.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.generators.base import Expansion
from numpyro_nac.generators.links import Power, Shifted
from numpyro_nac.kernel.series import PowerSeries, mix_powers
from numpyro_nac.logspace import Level, once
from numpyro_nac.solve import find_zero, halley_slope


class Point(NamedTuple):
    """A network's log value, and its derivatives in log w."""

    log_value: Array
    elasticity: Array
    bend: Array
    """The value's second derivative over its first."""


class Root(NamedTuple):
    """psi = sum_k mix_k (1 + w / scale_k)^-shape_k"""

    power: Power
    mix: Array
    shapes: Array
    log_scales: Array

    @classmethod
    def unpack(cls, numbers: Array, ndim: int) -> "Root":
        power, (log_mix, log_shapes, log_scales) = _unpack(numbers, 3, ndim)
        return cls(power, jnp.exp(log_mix), jnp.exp(log_shapes), log_scales)

    def evaluate(self, log_w: Array) -> Point:
        """The hazard -log psi."""
        log_bases, rises, log_excess = _log_bases(log_w, self.log_scales)
        hazards, rates = self.shapes * log_bases, self.shapes * rises
        least = _over_units(jnp.minimum, lax.stop_gradient(hazards))
        terms = once(self.mix * jnp.exp(least - hazards))
        fall, mean = _total(self.mix * once(jnp.expm1(least - hazards))), _total(terms)
        is_near = fall > -0.5
        log_mean = jnp.where(is_near, jnp.log1p(jnp.where(is_near, fall, 0.0)), jnp.log(mean))
        hazard, slope = once(least - log_mean), _total(terms * rates)
        bend = _total(terms * rates * (1 - rises - rates)) / slope + slope / mean
        return Point(jnp.log(hazard) + log_excess, slope / mean / hazard, bend)

    def invert_units(self, log_value: Array) -> Array:
        raised, log_excess = _raise_to_floor(log_value)
        return self.log_scales + _log_expm1(once(jnp.exp(raised)) / self.shapes) + log_excess

    def expand(self, log_t: Array, order: int) -> Expansion:
        log_w, inner = self.power.expand(log_t)
        units = Shifted(jnp.log(self.shapes), log_scale=self.log_scales)
        log_hazards, (log_rates, log_steps, _) = units.expand(log_w)
        log_slopes = jnp.log(self.mix) + log_rates - jnp.exp(log_hazards)
        exponents = jnp.broadcast_to(self.shapes + 1, log_slopes.shape)
        slope = mix_powers(PowerSeries(log_slopes, log_steps, exponents), order)
        return -jnp.exp(self.evaluate(log_w).log_value), (inner, slope)


class Edge(NamedTuple):
    """h = sum_k mix_k scale_k ((1 + w / scale_k)^a_k - 1) / a_k"""

    power: Power
    mix: Array
    log_scales: Array
    a: Array
    b: Array
    weights: Array
    """mix * scale / a"""

    @classmethod
    def unpack(cls, numbers: Array, ndim: int) -> "Edge":
        power, (log_mix, log_scales, a, b) = _unpack(numbers, 4, ndim)
        return cls(power, jnp.exp(log_mix), log_scales, a, b, jnp.exp(log_mix + log_scales) / a)

    def evaluate(self, log_w: Array) -> Point:
        log_bases, rises, log_excess = _log_bases(log_w, self.log_scales)
        growth, rates = self.a * log_bases, self.a * rises
        top = _over_units(jnp.maximum, lax.stop_gradient(growth))
        terms = once(self.weights * jnp.exp(growth - top))
        total, slope = -_total(terms * once(jnp.expm1(-growth))), _total(terms * rates)
        bend = _total(terms * rates * (1 - rises + rates)) / slope
        return Point(top + jnp.log(total) + log_excess, slope / total, bend)

    def unit_slopes(self, log_w: Array) -> Array:
        """Each unit's part of h', up to a common factor."""
        log_bases, rises, _ = _log_bases(log_w, self.log_scales)
        growth = self.a * log_bases
        return self.weights * jnp.exp(growth - _over_units(jnp.maximum, growth)) * self.a * rises

    def invert_units(self, log_value: Array) -> Array:
        growth, _, log_excess = _log_bases(log_value, self.log_scales - jnp.log(self.a))
        return self.log_scales + _log_expm1(growth / self.a) + log_excess

    def expand(self, log_t: Array, order: int) -> Expansion:
        log_w, inner = self.power.expand(log_t)
        _, slopes = Shifted(self.log_scales, self.a, self.b, self.log_scales).expand(log_w)
        slope = mix_powers(slopes._replace(log_value=jnp.log(self.mix) + slopes.log_value), order)
        return self.evaluate(log_w).log_value, (inner, slope)


def invert(networks: Sequence[Root | Edge], level: Level) -> tuple[Array, Array]:
    """log t and log |dt/du|, through the root and then each edge on the way down."""
    log_t, log_slope = level.loglog, -level.log
    for network in networks:
        log_w, elasticity = _solve(network, log_t)
        log_slope += log_w - log_t - jnp.log(elasticity)
        log_t, log_power_slope = network.power.invert(log_w)
        log_slope += log_power_slope
    return log_t, log_slope


@jax.custom_jvp
def _solve(network: Root | Edge, log_value: Array) -> tuple[Array, Array]:
    """The log w at which a network has this value, and its elasticity there."""
    log_w = search(network, log_value)
    return log_w, network.evaluate(log_w).elasticity


@_solve.defjvp
def _solve_jvp(primals: tuple[Any, Array], tangents: tuple[Any, Array]) -> tuple[Any, Any]:
    # Both implicit derivatives come from one evaluation of the network.
    (network, log_value), (d_network, d_log_value) = primals, tangents
    log_w, _ = _solve(network, log_value)
    (_, elasticity, bend), change = jax.jvp(lambda n: n.evaluate(log_w), (network,), (d_network,))
    d_log_w = (d_log_value - change.log_value) / elasticity
    d_elasticity = change.elasticity + elasticity * (bend - elasticity) * d_log_w
    return (log_w, elasticity), (d_log_w, d_elasticity)


def search(network: Root | Edge, log_value: Array) -> Array:
    """The log w at which a network has this value, by Halley's method. It lies among the units'."""

    def value_and_slope(log_w: Array) -> tuple[Array, Array]:
        found, elasticity, bend = network.evaluate(log_w)
        miss = found - log_value
        return miss, halley_slope(miss, elasticity, bend - elasticity)

    each = once(network.invert_units(log_value))
    low, high = _over_units(jnp.minimum, each), _over_units(jnp.maximum, each)
    margin = 64 * jnp.finfo(low.dtype).eps * (1 + jnp.abs(low) + jnp.abs(high))
    start = _total(network.mix * each)
    return find_zero(value_and_slope, start, low - margin, high + margin)


def _unpack(numbers: Array, count: int, ndim: int) -> tuple[Power, list[Array]]:
    """A network's power and its ``count`` vectors, to broadcast with arrays of ``ndim`` axes."""
    numbers = jnp.expand_dims(numbers, range(max(ndim + 1 - numbers.ndim, 0)))
    numbers = jnp.moveaxis(numbers, -1, 0)
    return Power(numbers[0], numbers[1]), jnp.split(numbers[2:], count)


def _raise_to_floor(log_x: Array) -> tuple[Array, Array]:
    """log x at or above a floor, under which every network is linear; and what is left of it."""
    floor = math.log(jnp.finfo(log_x.dtype).tiny) / 3
    is_linear = log_x < floor
    return jnp.where(is_linear, floor, log_x), jnp.where(is_linear, log_x - floor, 0.0)


def _log_bases(log_w: Array, log_scales: Array) -> tuple[Array, Array, Array]:
    """log(1 + w / scale) and its derivative in log w, at the raised w; and what is left of it."""
    raised, log_excess = _raise_to_floor(log_w)
    x = raised - log_scales
    small = once(jnp.exp(jnp.where(x > 0, -x, x)))
    log_bases = once(jnp.where(x > 0, x, 0.0) + jnp.log1p(small))
    return log_bases, jnp.where(x > 0, 1.0, small) / (1 + small), log_excess


def _log_expm1(x: Array) -> Array:
    return x + jnp.log(-once(jnp.expm1(-x)))


def _over_units(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """A reduction over so short an axis is faster when written out."""
    return reduce(combine, jnp.unstack(values))


def _total(values: Array) -> Array:
    return _over_units(jnp.add, values)
