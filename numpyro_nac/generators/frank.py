"""Frank's family."""

import math
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import zeta
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Expansion
from numpyro_nac.generators.family import Range, ratio
from numpyro_nac.generators.geometric import GeometricFamily, expand_odds, expand_sibuya_edge
from numpyro_nac.kernel.series import Series, constant
from numpyro_nac.logspace import (
    Level,
    capped_exp,
    log1mexp,
    log_add,
    log_exprel,
    log_softplus,
    mean_decay,
    once,
)
from numpyro_nac.solve import solve_increasing


class Frank(GeometricFamily):
    """psi(t) = -log(1 - (1 - e^-theta) e^-t) / theta, for theta > 0. It has no tail dependence.

    A flat pair also takes theta < 0, for negative dependence.

    >>> round(float(Frank(5.0).kendall_tau()), 4)
    0.4567
    """

    arg_constraints = {"theta": constraints.real}
    nesting_order = {"theta": "increasing"}
    _range = Range(0.0)
    _pair_range = Range(-math.inf, excludes_zero=True)
    _tau_range = Range(-1.0, 1.0, excludes_zero=True)

    def kendall_tau(self) -> Array:
        # 1 - 4 (1 - D(theta)) / theta, with the Debye function D as a series in theta or e^-theta.
        theta, k = jnp.asarray(self.theta), jnp.arange(1.0, 21.0)
        is_small = jnp.abs(theta) < 2
        small = jnp.where(is_small, theta, 0.0)
        terms = 2 * zeta(2 * k, 1.0) / (2 * k + 1) / math.pi**2
        near = small * jnp.polyval(terms[::-1], -((small / (2 * math.pi)) ** 2))
        size = jnp.where(is_small, 2.0, jnp.abs(theta))
        remainder = jnp.exp(-k * size[..., None]) * (size[..., None] / k + 1 / k**2)
        debye = (math.pi**2 / 6 - remainder.sum(axis=-1)) / size
        return jnp.where(is_small, near, jnp.sign(theta) * (1 - 4 * (1 - debye) / size))

    @classmethod
    def _theta_from_tau(cls, tau: Array) -> Array:
        size = jnp.abs(tau)
        high = jnp.where(size < 0.1, 10 * size, 4 / (1 - size))
        theta = solve_increasing(lambda x: cls._tau_from_theta(x) - size, high, 8 * size, high, 0.0)
        return jnp.sign(tau) * theta

    def _log_odds(self, level: Level) -> tuple[Array, Array]:
        return self._log_odds_of(level.log, level.loglog, mean_decay(-level.log))

    def _log_odds_of(self, log_u: Array, log_scale: Array, factor: Any) -> tuple[Array, Array]:
        """The same, for 1 - u = factor * e^log_scale."""
        # e^t - 1 = (1 - e^(-theta (1 - u))) / (e^(theta u) - 1)
        u, complement = once((jnp.exp(log_u), factor * jnp.exp(log_scale)))
        size = jnp.abs(self.theta)
        log_slope = once(-log_u - jnp.maximum(self.theta, 0) * u - jnp.log(mean_decay(size * u)))
        log_fall = (
            jnp.log(factor * mean_decay(size * complement))
            - jnp.minimum(self.theta, 0) * complement
        )
        return log_scale + log_fall + log_slope, log_slope

    def _state(self, log_t: Array) -> tuple[Array, Array, Array, Array]:
        """log psi, log |psi'|, log |z| and log(1 - z), for z = (1 - e^-theta) e^-t."""
        decayed = Level.from_loglog(log_t)
        log_size = jnp.log(jnp.abs(self.theta))
        log_ratio = log_exprel(-self.theta) + decayed.log
        log_z = log_size + log_ratio
        log_complement = log_add(decayed.log_complement, decayed.log - self.theta)
        log_psi = log_softplus(log_z - jnp.where(self.theta > 0, log_complement, 0.0)) - log_size
        return log_psi, log_ratio - log_complement, log_z, log_complement

    def _expand_root(self, log_t: Array, order: int) -> Expansion:
        # -psi' = w / theta
        log_psi, log_slope, log_z, log_complement = self._state(log_t)
        log_psi = Level.from_both(
            log_psi, self._log_complement(log_t, may_be_negative=order < 2)
        ).log
        if order == 0:
            return log_psi, (constant(log_slope),)
        odds = expand_odds(jnp.sign(self.theta) * capped_exp(log_z), log_complement, order)
        return log_psi, (Series(log_slope, odds.log_step, odds.coefficients()),)

    def _log_complement(self, log_t: Array, may_be_negative: bool = True) -> Array:
        """log(1 - psi), from theta (1 - psi) = log(1 + (e^theta - 1) (1 - e^-t))."""
        log_size, decayed = jnp.log(jnp.abs(self.theta)), Level.from_loglog(log_t)
        log_gap = log_size + log_exprel(self.theta) + decayed.log_complement
        if not may_be_negative:
            return log_softplus(log_gap) - log_size
        # For theta < 0 that is log(1 - gap), and 1 - gap = e^-t + e^theta (1 - e^-t).
        rest = log_add(decayed.log, self.theta + decayed.log_complement)
        negative = Level.from_both(jnp.where(self.theta > 0, -1.0, rest), log_gap)
        return jnp.where(self.theta > 0, log_softplus(log_gap), negative.loglog) - log_size

    def _expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        log_psi, _, log_z, _ = self._state(log_t)
        log_complement = self._log_complement(log_t, may_be_negative=False)
        log_h = log_softplus(parent._log_odds_of(log_psi, log_complement, 1.0)[0])
        y, (a, b) = self.theta * jnp.exp(log_psi), ratio(parent.theta, self.theta)
        return log_h, (expand_sibuya_edge(jnp.exp(log_z), y, a, b, order),)

    def _expand_hazard(self, log_t: Array, order: int) -> Expansion:
        log_psi, _, log_z, _ = self._state(log_t)
        y = self.theta * jnp.exp(log_psi)
        slope = expand_sibuya_edge(jnp.exp(log_z), y, jnp.zeros_like(y), jnp.ones_like(y), order)
        return Level.from_both(log_psi, self._log_complement(log_t)).loglog, (slope,)

    def _litter(self, parent: Self | None) -> tuple[Any, Any, Any]:
        b = 1.0 if parent is None else ratio(parent.theta, self.theta)[1]
        return log1mexp(-self.theta), -self.theta, b
