"""Frank's family."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from scipy.special import zeta

from numpyro_nac.generators.family import Range, ratio
from numpyro_nac.generators.geometric import (
    GeometricFamily,
    OffspringLaw,
    expand_odds,
    expand_sibuya_edge,
)
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.kernel.series import Series, constant
from numpyro_nac.numerics.logspace import (
    Level,
    capped_exp,
    log1mexp,
    log_add,
    log_exprel,
    log_softplus,
    materialize,
    mean_decay,
    polynomial,
    softplus,
)
from numpyro_nac.numerics.solve import solve_increasing


class State(NamedTuple):
    """Frank's generator at one t, with z = (1 - e^-theta) e^-t."""

    log_psi: Array
    log_ratio: Array
    """log(z / theta)"""
    log_complement: Array
    """log(1 - z)"""


class Frank(GeometricFamily):
    """psi(t) = -log(1 - (1 - e^-theta) e^-t) / theta, for theta >= 0. It has no tail dependence.

    At 0 it is independence. A flat pair also takes theta < 0, for negative dependence.

    >>> round(float(Frank(5.0).kendall_tau()), 4)
    0.4567
    """

    arg_constraints = {"theta": constraints.real}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(0.0, includes_low=True)
    pair_range = Range(-math.inf)
    tau_range = Range(-1.0, 1.0)
    has_lower_tail = has_upper_tail = False
    most_columns_as_root = MOST_DEGREE

    def kendall_tau(self) -> Array:
        # 1 - 4 (1 - D(theta)) / theta, with the Debye function D as a series in theta or e^-theta.
        # At the switch their ratios are 1 / pi^2 and e^-2, so 20 terms reach rounding in both.
        theta, k = jnp.asarray(self.theta), np.arange(1.0, 21.0)
        is_small = jnp.abs(theta) < 2
        small = jnp.where(is_small, theta, 0.0)
        terms = 2 * zeta(2 * k, 1.0) / (2 * k + 1) / math.pi**2
        near = small * polynomial(terms[::-1], -((small / (2 * math.pi)) ** 2))
        size = jnp.where(is_small, 2.0, jnp.abs(theta))
        decay = jnp.exp(-size)
        first, second = (decay * polynomial(k[::-1] ** -power, decay) for power in (1, 2))
        debye = (math.pi**2 / 6 - second) / size - first
        return jnp.where(is_small, near, jnp.sign(theta) * (1 - 4 * (1 - debye) / size))

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        # theta / tau is 9 at 0 and grows from there, but stays below 4 / (|tau| (1 - |tau|)).
        far = jnp.where(jnp.abs(tau) < 0.1, 10 * tau, jnp.sign(tau) * 4 / (1 - jnp.abs(tau)))
        low, high = jnp.minimum(8 * tau, far), jnp.maximum(8 * tau, far)
        return solve_increasing(lambda x: cls.tau_from_theta(x) - tau, far, low, high, 0.0)

    def log_odds(self, level: Level) -> tuple[Array, Array]:
        return self.log_odds_of(level.log, level.loglog, mean_decay(-level.log))

    def log_odds_of(
        self, log_u: Array, log_scale: Array, factor: Array | float
    ) -> tuple[Array, Array]:
        """The same, for 1 - u = factor * e^log_scale."""
        # e^t - 1 = (1 - e^(-theta (1 - u))) / (e^(theta u) - 1)
        u, complement = materialize((jnp.exp(log_u), factor * jnp.exp(log_scale)))
        above, below = self._parts
        size = above + below
        log_slope = materialize(-log_u - above * u - jnp.log(mean_decay(size * u)))
        log_numerator = jnp.log(factor * mean_decay(size * complement)) + below * complement
        return log_scale + log_numerator + log_slope, log_slope

    @property
    def _parts(self) -> tuple[Array, Array]:
        """theta's positive and negative parts, whose derivatives at 0 are those just above it."""
        return jnp.where(self.theta < 0, 0.0, self.theta), jnp.where(
            self.theta < 0, -self.theta, 0.0
        )

    def state(self, log_t: Array) -> State:
        # Nothing here divides by theta or takes its log, so all of it is smooth through 0.
        decayed = Level.from_loglog(log_t)
        log_ratio = log_exprel(-self.theta) + decayed.log
        log_complement = log_add(decayed.log_complement, decayed.log - self.theta)
        # psi = (z / theta) (-log(1 - z) / z), and the last factor is 1 / exprel(log(1 - z)).
        return State(log_ratio - log_exprel(log_complement), log_ratio, log_complement)

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        # -psi' = w / theta
        log_psi, log_ratio, log_complement = self.state(log_t)
        log_psi = Level.from_both(log_psi, self.log_psi_complement(log_t)).log
        if order == 0:
            return log_psi, (constant(log_ratio - log_complement),)
        odds = expand_odds(self.theta * capped_exp(log_ratio), log_complement, order)
        return log_psi, (Series(log_ratio - log_complement, odds.log_step, odds.coefficients()),)

    def log_psi_complement(self, log_t: Array) -> Array:
        """log(1 - psi), from y = theta (1 - psi) = log(e^-t + e^theta (1 - e^-t))."""
        decayed = Level.from_loglog(log_t)
        y = log_add(decayed.log, self.theta + decayed.log_complement)
        # That is exprel(theta) (1 - e^-t) / exprel(y), with e^theta cancelled where it is large.
        log_fraction = -softplus(decayed.log - self.theta - decayed.log_complement)
        sign = jnp.where(self.theta < 0, 1.0, -1.0)
        log_fraction = jnp.where(self.theta < 0, decayed.log_complement, log_fraction)
        return log_exprel(sign * self.theta) - log_exprel(sign * y) + log_fraction

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        state = self.state(log_t)
        log_odds, _ = parent.log_odds_of(state.log_psi, self.log_psi_complement(log_t), 1.0)
        return log_softplus(log_odds), (self._edge_slope(parent.theta, state, order),)

    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        state = self.state(log_t)
        log_hazard = Level.from_both(state.log_psi, self.log_psi_complement(log_t)).loglog
        return log_hazard, (self._edge_slope(0.0, state, order),)

    def _edge_slope(self, above: Array | float, state: State, order: int) -> Series:
        """The series of h', from a parent whose theta is ``above``."""
        theta, psi, unit = self.theta, jnp.exp(state.log_psi), jnp.exp(state.log_ratio)
        return expand_sibuya_edge(
            theta * unit, (theta - above) * unit, theta * psi, above * psi, order
        )

    def offspring_law(self, parent: Self | None) -> OffspringLaw:
        b = (
            1.0
            if parent is None
            else jnp.where(self.theta > 0, ratio(parent.theta, self.theta)[1], 1.0)
        )
        return log1mexp(-self.theta), -self.theta, b
