"""Frank's family, written so that every formula is smooth through theta = 0.

Throughout, z = (1 - e^-theta) e^-t, so that psi = -log(1 - z) / theta, and exprel(x) stands for
(e^x - 1) / x.
"""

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
    """The three logs at one t from which Frank's root, hazard and edges are all expanded."""

    log_psi: Array
    log_ratio: Array
    """log(z / theta)"""
    log_complement: Array
    """log(1 - z)"""


class Frank(GeometricFamily):
    """Frank's family, which has no tail dependence and also allows a negatively dependent pair.

    Its generator is ``psi(t) = -log(1 - (1 - e^-theta) e^-t) / theta``. It is independence at theta
    = 0, and is smooth there. In a tree, a child's theta must be at least its parent's.

    Args:
        theta: The strength of dependence, which must be at least 0. A flat pair also takes any
            negative value, for negative dependence. For a whole tree, its last axis runs over the
            nodes.
        validate_args: Pass ``False`` to skip the check of ``theta``.

    Raises:
        ValueError: If ``theta`` is concrete and out of range.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.Frank.from_tau(0.5).theta:.4f}")
        5.7363
    """

    arg_constraints = {"theta": constraints.real}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(0.0, includes_low=True)
    pair_range = Range(-math.inf)
    tau_range = Range(-1.0, 1.0)
    has_lower_tail = has_upper_tail = False
    most_columns_as_root = MOST_DEGREE

    def kendall_tau(self) -> Array:
        """Compute Kendall's tau, ``1 - 4 (1 - D(theta)) / theta``, where D is the Debye function.

        Returns:
            An array of shape ``batch_shape``.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.Frank(5.0).kendall_tau():.4f}")
            0.4567
        """
        # D is summed as a series in theta below |theta| = 2, and in e^-|theta| above it. At the
        # switch their terms fall by 1 / pi^2 and e^-2, so 20 terms reach rounding error in both.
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
        """Search for the theta that gives this Kendall's tau."""
        # theta / tau is 9 at 0 and grows from there, but stays below 4 / (|tau| (1 - |tau|)).
        far = jnp.where(jnp.abs(tau) < 0.1, 10 * tau, jnp.sign(tau) * 4 / (1 - jnp.abs(tau)))
        low, high = jnp.minimum(8 * tau, far), jnp.maximum(8 * tau, far)
        return solve_increasing(lambda x: cls.tau_from_theta(x) - tau, far, low, high, 0.0)

    def log_odds(self, level: Level) -> tuple[Array, Array]:
        """Return log(e^t - 1) and log |dt/du|, for t = psi^-1(u)."""
        return self.log_odds_of(level.log, level.loglog, mean_decay(-level.log))

    def log_odds_of(
        self, log_u: Array, log_scale: Array, factor: Array | float
    ) -> tuple[Array, Array]:
        """Compute ``log_odds`` from log u and a separate form of 1 - u, factor * e^log_scale.

        Edges and Nelsen17 call this, since they have both ends' digits but no ``Level``.
        """
        # e^t - 1 = (1 - e^(-theta (1 - u))) / (e^(theta u) - 1)
        u, complement = materialize((jnp.exp(log_u), factor * jnp.exp(log_scale)))
        above, below = self._parts
        size = above + below
        log_slope = materialize(-log_u - above * u - jnp.log(mean_decay(size * u)))
        log_numerator = jnp.log(factor * mean_decay(size * complement)) + below * complement
        return log_scale + log_numerator + log_slope, log_slope

    @property
    def _parts(self) -> tuple[Array, Array]:
        """The pair max(theta, 0) and max(-theta, 0), with their right-hand derivatives at 0."""
        return jnp.where(self.theta < 0, 0.0, self.theta), jnp.where(
            self.theta < 0, -self.theta, 0.0
        )

    def state(self, log_t: Array) -> State:
        """Compute log psi, log(z / theta) and log(1 - z) at t."""
        # Nothing here divides by theta or takes its log, so all of it is smooth through 0.
        decayed = Level.from_loglog(log_t)
        log_ratio = log_exprel(-self.theta) + decayed.log
        log_complement = log_add(decayed.log_complement, decayed.log - self.theta)
        # psi = (z / theta) (-log(1 - z) / z), and the last factor is 1 / exprel(log(1 - z)).
        return State(log_ratio - log_exprel(log_complement), log_ratio, log_complement)

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Expand psi, whose derivative is -psi' = w / theta for the odds w = z / (1 - z)."""
        log_psi, log_ratio, log_complement = self.state(log_t)
        log_psi = Level.from_both(log_psi, self.log_psi_complement(log_t)).log
        if order == 0:
            return log_psi, (constant(log_ratio - log_complement),)
        odds = expand_odds(self.theta * capped_exp(log_ratio), log_complement, order)
        return log_psi, (Series(log_ratio - log_complement, odds.log_step, odds.coefficients()),)

    def log_psi_complement(self, log_t: Array) -> Array:
        """Return log(1 - psi(t)), which keeps its digits where psi is near 1.

        It is found from y = theta (1 - psi) = log(e^-t + e^theta (1 - e^-t)).
        """
        decayed = Level.from_loglog(log_t)
        y = log_add(decayed.log, self.theta + decayed.log_complement)
        # 1 - psi = exprel(theta) (1 - e^-t) / exprel(y). For a positive theta, a factor of e^theta
        # is cancelled by hand, since it may be huge.
        log_fraction = -softplus(decayed.log - self.theta - decayed.log_complement)
        sign = jnp.where(self.theta < 0, 1.0, -1.0)
        log_fraction = jnp.where(self.theta < 0, decayed.log_complement, log_fraction)
        return log_exprel(sign * self.theta) - log_exprel(sign * y) + log_fraction

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        """Expand the edge from a Frank parent. Its value is the parent's inverse at psi(t)."""
        state = self.state(log_t)
        log_odds, _ = parent.log_odds_of(state.log_psi, self.log_psi_complement(log_t), 1.0)
        return log_softplus(log_odds), (self._edge_slope(parent.theta, state, order),)

    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        """Expand the hazard, whose slope is that of the edge from a parent with theta = 0."""
        state = self.state(log_t)
        log_hazard = Level.from_both(state.log_psi, self.log_psi_complement(log_t)).loglog
        return log_hazard, (self._edge_slope(0.0, state, order),)

    def _edge_slope(self, above: Array | float, state: State, order: int) -> Series:
        """Return the series of h', for the edge from a Frank parent whose theta is ``above``."""
        theta, psi, unit = self.theta, jnp.exp(state.log_psi), jnp.exp(state.log_ratio)
        return expand_sibuya_edge(
            theta * unit, (theta - above) * unit, theta * psi, above * psi, order
        )

    def offspring_law(self, parent: Self | None) -> OffspringLaw:
        """Return the parameters of the number of offspring; see ``GeometricFamily``."""
        b = (
            1.0
            if parent is None
            else jnp.where(self.theta > 0, ratio(parent.theta, self.theta)[1], 1.0)
        )
        return log1mexp(-self.theta), -self.theta, b
