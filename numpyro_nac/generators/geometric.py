"""The series that Frank, Joe and AMH share: that of w = z / (1 - z), where z falls as e^-t."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.kernel.polynomial import convolve, degrees, pad
from numpyro_nac.kernel.series import Series, constant, reach, running_product
from numpyro_nac.logspace import log_exprel


class Odds(NamedTuple):
    """w(t - step * x) = w * (1 + stretch * x * sum_k shape[k] x^k), with shape[0] = 1."""

    log_step: Array
    stretch: Array
    """step / (1 - z)"""
    shape: Array

    def coefficients(self, weight: Array | float = 1.0) -> Array:
        """Of 1 + weight * (w(t - step * x) / w - 1)."""
        return pad(weight * self.stretch * self.shape, 1, 0, 1.0)


def expand_odds(z: Array, log_complement: Array, order: int) -> Odds:
    """``order`` terms of the shape, given z (which may be negative) and log(1 - z)."""
    # The step is the distance to the pole at z = 1, unless that is too far to keep x^k / k! small.
    distance = jnp.maximum(-jnp.log(jnp.abs(lax.stop_gradient(z))), 1e-3)
    log_stretch = jnp.log(jnp.minimum(distance, reach(order)) / -jnp.expm1(-distance))
    log_step = lax.stop_gradient(log_complement + log_stretch)
    stretch = jnp.exp(log_step - log_complement)
    increments = running_product(jnp.exp(log_step) / (degrees(order - 1, log_step) + 2))
    return Odds(log_step, stretch, _feed_back(increments, z * stretch))


def expand_sibuya_edge(z: Array, y: Array, a: Array, b: Array, order: int) -> Series:
    """h' for the edge of Frank and of Joe: 1 - e^-h is (1 - z)^a, up to a factor in e^-h.

    Here y = -log(1 - z) and b = 1 - a. The slope g = h' obeys -g' = g (1 + b w - g).
    """
    log_slope = log_exprel(y) - log_exprel(a * y)
    if order == 0:
        return constant(log_slope)
    odds = expand_odds(z, -y, order)
    drag = jnp.exp(odds.log_step + log_slope)
    drive = b * z * odds.stretch * odds.coefficients()

    def advance(
        carry: tuple[Array, ...], step: tuple[Array, Array]
    ) -> tuple[tuple[Array, ...], None]:
        (slopes, rates), (k, next_drive) = carry, step
        # rates holds the coefficients of step * (1 + b w - g), latest first.
        slope = jnp.sum(slopes * rates, axis=0) / k
        rates = jnp.concatenate([(next_drive - drag * slope)[None], rates[:-1]])
        return (slopes.at[k].set(slope), rates), None

    first_rate = drive[0] + drag * jnp.expm1(-log_slope)
    start = pad(jnp.ones_like(first_rate)[None], 0, order), pad(first_rate[None], 0, order)
    (slopes, _), _ = lax.scan(advance, start, (jnp.arange(1, order + 1), drive[1:]))
    return Series(log_slope, odds.log_step, slopes)


@jax.custom_jvp
def _feed_back(increments: Array, gain: Array) -> Array:
    """E / (1 - gain x E), for a series E that is held constant."""

    def advance(pending: Array, _: None) -> tuple[Array, Array]:
        return pad(pending[1:], 0, 1) + gain * pending[0] * increments, pending[0]

    return lax.scan(advance, increments, length=len(increments))[1]


@_feed_back.defjvp
def _feed_back_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    shape = _feed_back(*primals)
    return shape, pad(convolve(shape, shape)[: len(shape) - 1], 1, 0) * tangents[1]
