"""The series that Frank, Joe and AMH share: that of w = z / (1 - z), where z falls as e^-t."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators.family import OneParameterFamily
from numpyro_nac.kernel.polynomial import correlate, degrees, pad, times
from numpyro_nac.kernel.series import (
    Series,
    constant,
    feed_back,
    from_log_derivative,
    multiply,
    reach,
    running_product,
)
from numpyro_nac.logspace import log1p_product, log_exprel

_Pair = tuple[Array, Array]


class GeometricFamily(OneParameterFamily):
    """A family whose frailty is a whole number: each of a parent's individuals has a litter."""

    def _litter(self, parent: Self | None) -> tuple[Any, Any, Any]:
        """log z, log(1 - z) and b, for a litter whose pgf has the slope (1 - z s)^-b."""
        raise NotImplementedError


class Odds(NamedTuple):
    """w(t - step * x) = w * (1 + stretch * x * sum_k shape[k] x^k), with shape[0] = 1."""

    log_step: Array
    stretch: Array
    """step / (1 - z)"""
    shape: Array

    def coefficients(self, weight: Array | float = 1.0) -> Array:
        """Of 1 + weight * (w(t - step * x) / w - 1)."""
        return pad(times(weight * self.stretch, self.shape), 1, 0, 1.0)


def expand_odds(z: Array, log_complement: Array, order: int) -> Odds:
    """``order`` terms of the shape, given z (which may be negative) and log(1 - z)."""
    # The step is the distance to the pole at z = 1, unless that is too far to keep x^k / k! small.
    distance = jnp.maximum(-jnp.log(jnp.abs(lax.stop_gradient(z))), 1e-3)
    longest = min(reach(order), 0.4 * math.log(jnp.finfo(z.dtype).max))  # the shape gets squared
    log_stretch = jnp.log(jnp.minimum(distance, longest) / -jnp.expm1(-distance))
    log_step = lax.stop_gradient(log_complement + log_stretch)
    stretch = jnp.exp(log_step - log_complement)
    increments = running_product(jnp.exp(log_step) / (degrees(order - 1, log_step) + 2))
    return Odds(log_step, stretch, _geometric_sum(increments, z * stretch))


def expand_decaying_slope(
    log_slope: Array, weight: Array, z: Array, log_size: Array, log_complement: Array, order: int
) -> Series:
    """A slope that decays at the rate 1 + weight |w|, given z, log |z| and log(1 - z)."""
    if order == 0:
        return constant(log_slope)
    log_decay, share = log1p_product(weight, log_size - log_complement)
    odds = expand_odds(z, log_complement, order)
    decay = Series(log_decay, odds.log_step, odds.coefficients(share)[:order])
    return from_log_derivative(log_slope, decay)


def expand_sibuya_edge(z: Array, y: Array, a: Array, b: Array, order: int) -> Series:
    """h' for the edge of Frank and of Joe: 1 - e^-h is (1 - z)^a, up to a factor in e^-h.

    Here y = -log(1 - z) and b = 1 - a. The slope g = h' obeys -g' = g (1 + b w - g).
    """
    log_slope = log_exprel(y) - log_exprel(a * y)
    if order == 0:
        return constant(log_slope)
    odds = expand_odds(z, -y, order)
    drag = jnp.exp(odds.log_step + log_slope)
    drive = times(b * z * odds.stretch, odds.coefficients())

    rates = jnp.concatenate([(drive[0] + drag * jnp.expm1(-log_slope))[None], drive[1:order]])
    return Series(log_slope, odds.log_step, _logistic_growth(rates, drag))


@jax.custom_jvp
def _logistic_growth(rates: Array, drag: Array) -> Array:
    """The series G that starts at 1 and obeys G' = G (rates - drag (G - 1))."""

    def advance(carry: tuple[Array, Array], step: tuple[Any, Array]) -> tuple[Any, None]:
        (known, net_rates), (k, rate) = carry, step  # net_rates has its latest term first
        latest = correlate(known[:-1], net_rates) / k
        net_rates = jnp.concatenate([rate - drag * latest, net_rates[:-1]])
        return (lax.dynamic_update_slice_in_dim(known, latest, k, 0), net_rates), None

    order = len(rates)
    start = pad(jnp.ones_like(rates[:1]), 0, order), pad(rates[:1], 0, order - 1)
    return lax.scan(advance, start, (np.arange(1, order + 1), pad(rates[1:], 0, 1)))[0][0]


@_logistic_growth.defjvp
def _logistic_growth_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    # The relative change r obeys r' = d rates - d drag (G - 1) - drag G r.
    growth, order = _logistic_growth(*primals), len(primals[0])
    sources = tangents[0] - times(tangents[1], pad(growth[1:-1], 1, 0))
    relative = feed_back(sources, -primals[1] * growth, 1 / np.arange(1, order + 1))
    return growth, pad(multiply(relative, growth[:-1]), 1, 0)


@jax.custom_jvp
def _geometric_sum(increments: Array, gain: Array) -> Array:
    """E / (1 - gain x E), for a series E that is held constant."""
    return feed_back(increments, gain * increments)


@_geometric_sum.defjvp
def _geometric_sum_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    shape = _geometric_sum(*primals)
    return shape, times(tangents[1], pad(multiply(shape, shape)[:-1], 1, 0))
