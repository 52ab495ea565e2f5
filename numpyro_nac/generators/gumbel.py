"""The families whose hazard is one power law: Gumbel and its kin."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Expansion
from numpyro_nac.generators.family import OneParameterFamily, Range, ratio
from numpyro_nac.generators.links import ChainFamily, Link, Power, Shifted, shifted_power
from numpyro_nac.kernel.layout import Segments
from numpyro_nac.kernel.polynomial import pad, times
from numpyro_nac.kernel.series import Series, binomial_coefficients
from numpyro_nac.logspace import log1p_product, softplus


class Independence(ChainFamily):
    """psi(t) = e^-t. As a parent, it makes its children independent of each other."""

    def kendall_tau(self) -> Array:
        return jnp.zeros(())

    def hazard_links(self) -> list[Link]:
        return []

    def edge_links(self, parent: Self) -> list[Link]:
        return []


class Gumbel(ChainFamily, OneParameterFamily):
    """psi(t) = exp(-t^(1/theta)), for theta >= 1. It has upper tail dependence.

    >>> float(Gumbel.from_tau(0.5).theta)
    2.0
    """

    arg_constraints = {"theta": constraints.greater_than_eq(1.0)}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)
    tau_range = Range(0.0, 1.0, includes_low=True)
    works_in_shares = True

    def kendall_tau(self) -> Array:
        return jnp.divide(self.theta - 1, self.theta)

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.zeros_like(self.theta), 2 - jnp.exp2(1 / self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        return 1 / (1 - tau)

    def hazard_links(self) -> list[Link]:
        return [Power(*ratio(1.0, self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        return [Power(*ratio(parent.theta, self.theta))]

    def sum_leaves(
        self, leaves: Segments, loglog_u: Array, observed: Array, count: Array
    ) -> tuple[Array, Array]:
        # t = (-log u)^theta, and |dt/du| = theta t / (-u log u).
        present = loglog_u != -jnp.inf
        loglog_u = jnp.where(present, loglog_u, -1.0)
        log_t = jnp.where(present, leaves.spread(self.theta) * loglog_u, -jnp.inf)
        top, lag, log_total = leaves.log_sum_parts(log_t)
        log_jacobian = jnp.sum(jnp.where(observed, lag - loglog_u + jnp.exp(loglog_u), 0.0), axis=0)
        log_jacobian += jnp.sum(count * (jnp.log(self.theta) - log_total), axis=0)
        return top + log_total, log_jacobian


class Nelsen13(ChainFamily, OneParameterFamily):
    """psi(t) = exp(1 - (1 + t)^(1/theta)), for theta >= 1. It has no tail dependence.

    A flat pair takes any theta > 0; below 1 its dependence is negative.
    """

    arg_constraints = {"theta": constraints.positive}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)
    pair_range = Range(0.0)
    # The lower end is -e^2 E_1(2), the limit as theta falls to 0.
    tau_range = Range(-0.361328, 1.0)

    def hazard_links(self) -> list[Link]:
        return [shifted_power(*ratio(1.0, self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        return [shifted_power(*ratio(parent.theta, self.theta))]


class InverseGaussian(ChainFamily, OneParameterFamily):
    """psi(t) = exp((1 - sqrt(1 + 2 theta^2 t)) / theta), for theta > 0. Its tau stays below 1/2."""

    arg_constraints = {"theta": constraints.positive}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(0.0)
    tau_range = Range(0.0, 0.5)

    def hazard_links(self) -> list[Link]:
        return [Shifted(-jnp.log(2 * self.theta), 0.5, 0.5, self._log_scale)]

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        # With R = sqrt(1 + 2 theta^2 t): h = t (1 + 2 gain / (R + 1)), and h' = 1 + gain / R.
        gain, log_base = (
            (self.theta - parent.theta) / parent.theta,
            softplus(log_t - self._log_scale),
        )
        log_h = log_t + log1p_product(2 * gain, -softplus(log_base / 2))[0]
        log_slope, share = log1p_product(gain, -log_base / 2)
        binomial = binomial_coefficients(jnp.full((1,) * share.ndim, 0.5, share.dtype), order)
        terms = pad(times(share, binomial)[1:], 1, 0, 1.0)
        return log_h, (Series(log_slope, self._log_scale + log_base, terms),)

    @property
    def _log_scale(self) -> Array:
        return -jnp.log(2 * self.theta) - jnp.log(self.theta)
