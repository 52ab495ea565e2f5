"""Gumbel's family."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Expansion
from numpyro_nac.generators.family import OneParameterFamily, Range
from numpyro_nac.kernel.polynomial import times
from numpyro_nac.kernel.series import (
    PowerSeries,
    Series,
    binomial_coefficients,
    constant,
    from_log_derivative,
)
from numpyro_nac.logspace import Level, log1p_product


class Gumbel(OneParameterFamily):
    """psi(t) = exp(-t^(1/theta)), for theta >= 1. It has upper tail dependence.

    >>> float(Gumbel.from_tau(0.5).theta)
    2.0
    """

    arg_constraints = {"theta": constraints.greater_than_eq(1.0)}
    _range = Range(1.0, includes_low=True)
    _tau_range = Range(0.0, 1.0, includes_low=True)

    def kendall_tau(self) -> Array:
        return jnp.divide(self.theta - 1, self.theta)

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.zeros_like(self.theta), 2 - jnp.exp2(1 / self.theta)

    @classmethod
    def _theta_from_tau(cls, tau: Array) -> Array:
        return 1 / (1 - tau)

    def _invert(self, level: Level) -> tuple[Array, Array]:
        log_slope = jnp.log(self.theta) + (self.theta - 1) * level.loglog - level.log
        return self.theta * level.loglog, log_slope

    def _expand_root(self, log_t: Array, order: int) -> Expansion:
        b = (self.theta - 1) / self.theta
        log_psi = -jnp.exp(log_t / self.theta)
        log_hazard = -jnp.log(self.theta) - b * log_t
        if order == 0:
            return log_psi, constant(log_hazard + log_psi)
        # -psi' decays at the rate t^-b / theta + b / t.
        log_excess, share = log1p_product(b, -log_t - log_hazard)
        binomial = binomial_coefficients(b, order - 1)
        coefficients = binomial + times(share, 1 - binomial)
        decay = Series(log_hazard + log_excess, log_t, coefficients)
        return log_psi, from_log_derivative(log_hazard + log_psi, decay)

    def _expand_edge(self, parent: Any, log_t: Array, order: int) -> Expansion:
        # h = t^a
        a, b = self._ratio(parent)
        return a * log_t, PowerSeries(jnp.log(a) - b * log_t, log_t, b)
