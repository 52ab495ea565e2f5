"""Clayton's family."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Expansion
from numpyro_nac.generators.family import OneParameterFamily, Range
from numpyro_nac.kernel.layout import Segments
from numpyro_nac.kernel.series import PowerSeries
from numpyro_nac.logspace import Level, log_exprel, log_softplus, softplus


class Clayton(OneParameterFamily):
    """psi(t) = (1 + t)^(-1/theta), for theta > 0. It has lower tail dependence.

    >>> float(Clayton(2.0).kendall_tau())
    0.5
    """

    arg_constraints = {"theta": constraints.positive}
    _range = Range(0.0)
    _tau_range = Range(0.0, 1.0)

    def kendall_tau(self) -> Array:
        return jnp.divide(self.theta, self.theta + 2)

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.exp2(-1 / self.theta), jnp.zeros_like(self.theta)

    @classmethod
    def _theta_from_tau(cls, tau: Array) -> Array:
        return 2 * tau / (1 - tau)

    def _invert(self, level: Level) -> tuple[Array, Array]:
        log_theta = jnp.log(self.theta)
        log_t = log_theta + level.loglog + log_exprel(-self.theta * level.log)
        return log_t, log_theta - (self.theta + 1) * level.log

    def _sum_leaves(
        self, leaves: Segments, loglog_u: Array, observed: Array, count: Array
    ) -> tuple[Array, Array]:
        # The sum of expm1(power), scaled by its largest term: no logarithm for each leaf.
        hazard = jnp.exp(loglog_u)
        power = leaves.spread(self.theta) * hazard
        top = jnp.maximum(leaves.max(power), 0.0)
        total = leaves.sum(jnp.expm1(power - leaves.spread(top)) - leaves.spread(jnp.expm1(-top)))
        # psi is smooth at 0, so a floor far below theta costs no digits and keeps the log finite.
        floor = lax.stop_gradient(jnp.minimum(self.theta, 1)) * jnp.finfo(top.dtype).eps ** 2
        log_t = top + jnp.log(jnp.maximum(total, floor + jnp.finfo(top.dtype).tiny))
        log_jacobian = jnp.sum(jnp.where(observed, power + hazard, 0.0), axis=0)
        return log_t, log_jacobian + jnp.sum(count * jnp.log(self.theta), axis=0)

    def _expand_root(self, log_t: Array, order: int) -> Expansion:
        log_base = softplus(log_t)
        log_psi = -log_base / self.theta
        log_slope = log_psi - log_base - jnp.log(self.theta)
        return log_psi, PowerSeries(log_slope, log_base, 1 / self.theta + 1)

    def _expand_edge(self, parent: Any, log_t: Array, order: int) -> Expansion:
        # h = (1 + t)^a - 1
        a, b = self._ratio(parent)
        log_a, log_base = jnp.log(a), softplus(log_t)
        log_h = log_a + log_softplus(log_t) + log_exprel(a * log_base)
        return log_h, PowerSeries(log_a - b * log_base, log_base, b)
