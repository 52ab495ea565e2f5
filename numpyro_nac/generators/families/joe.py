"""Joe's family."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import constraints
from scipy.special import zeta

from numpyro_nac.generators.family import Range, ratio
from numpyro_nac.generators.geometric import (
    GeometricFamily,
    OffspringLaw,
    expand_decaying_slope,
    expand_sibuya_edge,
)
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.numerics.logspace import LINEAR, Level, expm1, log1mexp, materialize, polynomial
from numpyro_nac.numerics.solve import solve_increasing


class Joe(GeometricFamily):
    """psi(t) = 1 - (1 - e^-t)^(1/theta), for theta >= 1. It has upper tail dependence.

    >>> round(float(Joe(2.0).kendall_tau()), 4)
    0.3551
    """

    arg_constraints = {"theta": constraints.greater_than_eq(1.0)}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)
    tau_range = Range(0.0, 1.0, includes_low=True)
    has_lower_tail, has_upper_tail = False, True
    most_columns_as_root = MOST_DEGREE

    def kendall_tau(self) -> Array:
        # 1 - x (digamma(1 + x) - digamma(2)) / (x - 1) at x = 2 / theta, as a series about x = 1.
        # Its coefficients zeta(k, 2) fall as 2^-k and |1 - x| <= 1, so 63 terms reach rounding.
        x = jnp.divide(2, self.theta)
        tau = 1 - x * polynomial(zeta(np.arange(64.0, 1.0, -1.0), 2.0), 1 - x)
        # Exactly 0 at independence, with the derivative kept.
        return tau - lax.stop_gradient(jnp.where(self.theta == 1, tau, 0.0))

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.zeros_like(self.theta), 2 - jnp.exp2(1 / self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        low = 1 / (1 - tau)
        return solve_increasing(lambda x: cls.tau_from_theta(x) - tau, low, low, 2 * low - 1)

    def log_odds(self, level: Level) -> tuple[Array, Array]:
        # z = e^-t = 1 - (1 - u)^theta. It is linear in a tiny u, which can thus be scaled up.
        is_near_one, least = level.loglog < LINEAR, math.log(jnp.finfo(level.log.dtype).tiny) / 2
        log_u = jnp.where(level.log < least, least, level.log)
        log_complement = materialize(log1mexp(jnp.where(is_near_one, -1.0, log_u)))
        log_complement = jnp.where(is_near_one, level.loglog, log_complement)
        log_z = materialize(jnp.log(-expm1(self.theta * log_complement)) + (level.log - log_u))
        log_slope = jnp.log(self.theta) + (self.theta - 1) * log_complement - log_z
        return self.theta * log_complement - log_z, log_slope

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        b, log_theta = (self.theta - 1) / self.theta, jnp.log(self.theta)
        z = Level.from_loglog(log_t)
        gap = z.complement()
        log_psi = Level(gap.log / self.theta, gap.loglog - log_theta).log_complement
        log_slope = z.log - b * gap.log - log_theta
        slope = expand_decaying_slope(log_slope, b, jnp.exp(z.log), z.log, gap.log, order)
        return log_psi, (slope,)

    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        independent = type(self)(jnp.ones_like(self.theta), validate_args=False)
        return self.expand_edge(independent, log_t, order)

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        a, b = ratio(parent.theta, self.theta)
        z = Level.from_loglog(log_t)
        gap = z.complement()
        log_h = Level(a * gap.log, jnp.log(a) + gap.loglog).complement().loglog
        decay, y = jnp.exp(z.log), -gap.log
        return log_h, (expand_sibuya_edge(decay, b * decay, y, a * y, order),)

    def offspring_law(self, parent: Self | None) -> OffspringLaw:
        return 0.0, -jnp.inf, ratio(1.0 if parent is None else parent.theta, self.theta)[1]
