"""Joe's family, whose frailty has Sibuya's distribution. Throughout, z = e^-t."""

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
    """Joe's family, which has more upper tail dependence than Gumbel's at the same tau.

    Its generator is ``psi(t) = 1 - (1 - e^-t)^(1/theta)``, and it is independence at theta = 1. In
    a tree, a child's theta must be at least its parent's.

    Args:
        theta: The strength of dependence, which must be at least 1. For a whole tree, its last axis
            runs over the nodes.
        validate_args: Pass ``False`` to skip the check of ``theta``.

    Raises:
        ValueError: If ``theta`` is concrete and out of range.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.Joe(2.0).psi(1.0):.4f}")
        0.2049
    """

    arg_constraints = {"theta": constraints.greater_than_eq(1.0)}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)
    tau_range = Range(0.0, 1.0, includes_low=True)
    has_lower_tail, has_upper_tail = False, True
    most_columns_as_root = MOST_DEGREE

    def kendall_tau(self) -> Array:
        """Compute Kendall's tau, from its closed form in the digamma function.

        Returns:
            An array of shape ``batch_shape``.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.Joe(2.0).kendall_tau():.4f}")
            0.3551
        """
        # tau = 1 - x (digamma(1 + x) - digamma(2)) / (x - 1) at x = 2 / theta, which is summed as a
        # series about x = 1. Its coefficients zeta(k, 2) fall as 2^-k and |1 - x| <= 1, so 63 terms
        # reach rounding error.
        x = jnp.divide(2, self.theta)
        tau = 1 - x * polynomial(zeta(np.arange(64.0, 1.0, -1.0), 2.0), 1 - x)
        # Make tau exactly 0 at independence, without changing its derivative.
        return tau - lax.stop_gradient(jnp.where(self.theta == 1, tau, 0.0))

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute the coefficients of lower and upper tail dependence.

        Returns:
            The pair ``(lower, upper)``, which is 0 and ``2 - 2^(1/theta)``.

        Example:
            >>> import numpyro_nac as nac
            >>> lower, upper = nac.Joe(2.0).tail_dependence()
            >>> print(f"{lower:.4f} {upper:.4f}")
            0.0000 0.5858
        """
        return jnp.zeros_like(self.theta), 2 - jnp.exp2(1 / self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        """Search for the theta that gives this Kendall's tau, upwards from Gumbel's theta."""
        low = 1 / (1 - tau)
        return solve_increasing(lambda x: cls.tau_from_theta(x) - tau, low, low, 2 * low - 1)

    def log_odds(self, level: Level) -> tuple[Array, Array]:
        """Return log(e^t - 1) and log |dt/du|, from z = e^-t = 1 - (1 - u)^theta."""
        # z is proportional to a tiny u. So such a u is raised to a floor, where it cannot
        # underflow, and the factor is put back in log z.
        is_near_one, least = level.loglog < LINEAR, math.log(jnp.finfo(level.log.dtype).tiny) / 2
        log_u = jnp.where(level.log < least, least, level.log)
        log_complement = materialize(log1mexp(jnp.where(is_near_one, -1.0, log_u)))
        log_complement = jnp.where(is_near_one, level.loglog, log_complement)
        log_z = materialize(jnp.log(-expm1(self.theta * log_complement)) + (level.log - log_u))
        log_slope = jnp.log(self.theta) + (self.theta - 1) * log_complement - log_z
        return self.theta * log_complement - log_z, log_slope

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Expand psi, whose derivative is -psi' = z (1 - z)^(1/theta - 1) / theta."""
        b, log_theta = (self.theta - 1) / self.theta, jnp.log(self.theta)
        z = Level.from_loglog(log_t)
        gap = z.complement()
        log_psi = Level(gap.log / self.theta, gap.loglog - log_theta).log_complement
        log_slope = z.log - b * gap.log - log_theta
        slope = expand_decaying_slope(log_slope, b, jnp.exp(z.log), z.log, gap.log, order)
        return log_psi, (slope,)

    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        """Expand the hazard, as the edge from a parent with theta = 1, which is independence."""
        independent = type(self)(jnp.ones_like(self.theta), validate_args=False)
        return self.expand_edge(independent, log_t, order)

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        """Expand the edge from a Joe parent: 1 - e^-h = (1 - z)^(parent.theta / theta)."""
        a, b = ratio(parent.theta, self.theta)
        z = Level.from_loglog(log_t)
        gap = z.complement()
        log_h = Level(a * gap.log, jnp.log(a) + gap.loglog).complement().loglog
        decay, y = jnp.exp(z.log), -gap.log
        return log_h, (expand_sibuya_edge(decay, b * decay, y, a * y, order),)

    def offspring_law(self, parent: Self | None) -> OffspringLaw:
        """Return the parameters of Sibuya's number of offspring; see ``GeometricFamily``."""
        return 0.0, -jnp.inf, ratio(1.0 if parent is None else parent.theta, self.theta)[1]
