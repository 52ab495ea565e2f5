"""Power laws, and the families whose hazard -log psi is a chain of them.

Each link is a Bernstein function whose slope is a pure power, so its Bell table depends on the
parameters alone and it can be sampled exactly. Throughout, b = 1 - a.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from numpyro_nac.generators.base import Expansion
from numpyro_nac.generators.family import ExactFamily
from numpyro_nac.kernel.polynomial import degrees, times
from numpyro_nac.kernel.series import (
    PowerSeries,
    Series,
    binomial_coefficients,
    constant,
    from_log_derivative,
    reach,
    running_product,
)
from numpyro_nac.logspace import Level, log1p_product, log_exprel, log_softplus, softplus


class Power(NamedTuple):
    """h(t) = t^a"""

    a: Any
    b: Any

    def expand(self, log_t: Array) -> tuple[Array, PowerSeries]:
        return self.a * log_t, _slope(jnp.log(self.a) - self.b * log_t, log_t, self.b)

    def invert(self, log_h: Array) -> tuple[Array, Array]:
        """log t, and log dt/dh."""
        log_t = log_h / self.a
        return log_t, self.b * log_t - jnp.log(self.a)


class Shifted(NamedTuple):
    """h(t) = weight * ((1 + t / scale)^a - 1) / a, or its limit, a logarithm, if a is None."""

    log_weight: Any
    a: Any = None
    b: Any = 1.0
    log_scale: Any = 0.0

    def expand(self, log_t: Array) -> tuple[Array, PowerSeries]:
        log_base = softplus(log_t - self.log_scale)
        log_h = self.log_weight + log_softplus(log_t - self.log_scale)
        if self.a is not None:
            log_h += log_exprel(self.a * log_base)
        log_slope = self.log_weight - self.log_scale - self.b * log_base
        return log_h, _slope(log_slope, self.log_scale + log_base, self.b)

    def invert(self, log_h: Array) -> tuple[Array, Array]:
        """log t, and log dt/dh."""
        loglog_base = log_h - self.log_weight
        if self.a is not None:
            loglog_base = log_softplus(loglog_base + jnp.log(self.a)) - jnp.log(self.a)
        log_base = jnp.exp(loglog_base)
        log_t = self.log_scale + loglog_base + log_exprel(log_base)
        return log_t, self.log_scale - self.log_weight + self.b * log_base


Link = Power | Shifted


def shifted_power(a: Array, b: Array) -> Shifted:
    """h(t) = (1 + t)^a - 1"""
    return Shifted(jnp.log(a), a, b)


def expand_chain(links: Sequence[Link], log_t: Array) -> Expansion:
    slopes = []
    for link in links:
        log_t, slope = link.expand(log_t)
        slopes.append(slope)
    return log_t, tuple(slopes)


class ChainFamily(ExactFamily):
    """A family that is defined by the links of its hazard, and of its edges."""

    def _hazard_links(self) -> list[Link]:
        """-log psi, innermost first."""
        raise NotImplementedError

    def _edge_links(self, parent: Self) -> list[Link] | None:
        """The edge from a parent of the same family, if it is a chain."""
        return None

    def _invert(self, level: Level) -> tuple[Array, Array]:
        log_t, log_slope = level.loglog, -level.log
        for link in reversed(self._hazard_links()):
            log_t, log_link_slope = link.invert(log_t)
            log_slope += log_link_slope
        return log_t, log_slope

    def _loglog_psi(self, log_t: Array) -> Array:
        return self._expand_hazard(log_t, 0)[0]

    def _expand_hazard(self, log_t: Array, order: int) -> Expansion:
        return expand_chain(self._hazard_links(), log_t)

    def _has_edge(self, parent: Self) -> bool:
        is_written = type(self)._expand_edge is not ChainFamily._expand_edge
        return is_written or self._edge_links(parent) is not None

    def _expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        links = self._edge_links(parent)
        if links is None:
            raise NotImplementedError(f"{type(self).__name__} has no _edge_links.")
        return expand_chain(links, log_t)

    def _expand_root(self, log_t: Array, order: int) -> Expansion:
        links = self._hazard_links()
        log_hazard, slopes = expand_chain(links, log_t)
        log_psi = -jnp.exp(log_hazard)
        if not links:
            terms = running_product(
                reach(order) / (degrees(order, log_psi) + jnp.ones_like(log_psi))
            )
            return log_psi, (
                Series(log_psi, jnp.full_like(log_psi, math.log(reach(order))), terms),
            )
        # The outermost link is merged with the exponential.
        log_rate, log_step, b = slopes[-1]
        slope: Series | PowerSeries
        if isinstance(links[-1], Shifted) and links[-1].a is None:
            slope = _slope(log_rate + log_psi, log_step, jnp.exp(links[-1].log_weight) + 1)
        elif order == 0:
            slope = constant(log_rate + log_psi)
        else:
            # -psi' decays at the rate h' + b / (step (1 - x)).
            log_excess, share = log1p_product(b, -log_step - log_rate)
            binomial = binomial_coefficients(b, order - 1)
            decay = Series(log_rate + log_excess, log_step, binomial + times(share, 1 - binomial))
            slope = from_log_derivative(log_rate + log_psi, decay)
        return log_psi, (*slopes[:-1], slope)


def _slope(*fields: Any) -> PowerSeries:
    return PowerSeries(*jnp.broadcast_arrays(*fields))
