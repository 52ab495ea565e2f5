"""The family of Ali, Mikhail and Haq, whose frailty has a geometric distribution."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from numpyro_nac.generators.family import Range
from numpyro_nac.generators.geometric import GeometricFamily, OffspringLaw, expand_odds
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.kernel.polynomial import degrees
from numpyro_nac.kernel.series import Series, constant
from numpyro_nac.numerics.logspace import (
    Level,
    log_exprel,
    log_softplus,
    materialize,
    mean_decay,
    polynomial,
    softplus,
)
from numpyro_nac.numerics.solve import solve_increasing


class AMH(GeometricFamily):
    """The Ali-Mikhail-Haq family, for weak dependence with no tail dependence.

    Its generator is ``psi(t) = (1 - theta) / (e^t - theta)``. It is independence at theta = 0, and
    Kendall's tau stays below 1/3. In a tree, a child's theta must be at least its parent's.

    Args:
        theta: The strength of dependence, with 0 <= theta < 1. A flat pair also takes values down
            to -1, for negative dependence. For a whole tree, its last axis runs over the nodes.
        validate_args: Pass ``False`` to skip the check of ``theta``.

    Raises:
        ValueError: If ``theta`` is concrete and out of range.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.AMH(0.5).psi(1.0):.4f}")
        0.2254
    """

    arg_constraints = {"theta": constraints.interval(-1.0, 1.0)}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(0.0, 1.0, includes_low=True)
    pair_range = Range(-1.0, 1.0, includes_low=True)
    # The lower end is tau at theta = -1, less a margin for its rounding.
    tau_range = Range((5 - 8 * math.log(2)) / 3 - 1e-15, 1 / 3, includes_low=True)
    has_lower_tail = has_upper_tail = False
    most_columns_as_root = MOST_DEGREE

    def kendall_tau(self) -> Array:
        """Compute Kendall's tau, ``1 - 2 (theta + (1 - theta)^2 log(1 - theta)) / (3 theta^2)``.

        Returns:
            An array of shape ``batch_shape``.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.AMH(0.5).kendall_tau():.4f}")
            0.1288
        """
        # The closed form cancels near theta = 0, so its power series is used there. Thirty terms
        # are enough, since 0.3^30 is about eps.
        theta, k = jnp.asarray(self.theta), np.arange(30.0, 0.0, -1.0)
        is_small = jnp.abs(theta) < 0.3
        near = theta * polynomial(4 / (3 * k * (k + 1) * (k + 2)), theta)
        far = jnp.where(is_small, 0.5, theta)
        closed_form = 1 - 2 * (far + (1 - far) ** 2 * jnp.log1p(-far)) / (3 * far**2)
        return jnp.where(is_small, near, closed_form)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        """Search for the theta that gives this Kendall's tau."""
        # The ratio theta / tau falls from 5.51 to 3 over the range, which brackets the search.
        low, high = jnp.minimum(3 * tau, 5.6 * tau), jnp.maximum(3 * tau, 5.6 * tau)
        low, high = jnp.maximum(low, -1.0), jnp.minimum(high, 1 - jnp.finfo(tau.dtype).epsneg)
        return solve_increasing(lambda x: cls.tau_from_theta(x) - tau, low, low, high, 0.0)

    def log_odds(self, level: Level) -> tuple[Array, Array]:
        """Return log(e^t - 1) and log |dt/du|, from e^t - 1 = (1 - theta) (1 - u) / u."""
        log_gap, log_complement = (
            jnp.log1p(-self.theta),
            level.loglog + jnp.log(mean_decay(-level.log)),
        )
        log_mix = jnp.log(1 - self.theta + self.theta * materialize(jnp.exp(level.log)))
        return log_gap + log_complement - level.log, log_gap - level.log - log_mix

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Expand psi, which is a multiple of the odds z / (1 - z) at z = theta e^-t."""
        t = jnp.exp(log_t)
        log_complement = jnp.log(1 - self.theta - self.theta * jnp.expm1(-t))
        log_psi = -softplus(log_t + log_exprel(t) - jnp.log1p(-self.theta))
        odds = expand_odds(self.theta * jnp.exp(-t), log_complement, order + 1)
        coefficients = (degrees(order + 1, log_psi) + 1) * odds.shape
        if order == 1:
            # This term is proportional to 1 + z, which for a pair with theta near -1 may be almost
            # 0. So it is written in a form that does not cancel.
            first_term = odds.stretch * (1 + self.theta + self.theta * jnp.expm1(-t))
            coefficients = coefficients.at[1].set(first_term)
        return log_psi, (Series(log_psi - log_complement, odds.log_step, coefficients),)

    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        """Expand the hazard, as the edge from a parent with theta = 0, which is independence."""
        independent = type(self)(jnp.zeros_like(self.theta), validate_args=False)
        return self.expand_edge(independent, log_t, order)

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        """Expand the edge from an AMH parent, which solves e^h - 1 = (e^t - 1) / (1 - kappa)."""
        # So h' = 1 + z / (1 - z), at z = kappa e^-t.
        kappa = (self.theta - parent.theta) / (1 - parent.theta)
        gap, t = (1 - self.theta) / (1 - parent.theta), jnp.exp(log_t)
        log_h = log_softplus(log_t + log_exprel(t) - jnp.log(gap))
        log_complement = jnp.log(gap - kappa * jnp.expm1(-t))
        if order == 0:
            return log_h, (constant(-log_complement),)
        z = kappa * jnp.exp(-t)
        odds = expand_odds(z, log_complement, order)
        return log_h, (Series(-log_complement, odds.log_step, odds.coefficients(z)),)

    def offspring_law(self, parent: Self | None) -> OffspringLaw:
        """Return the parameters of the geometric number of offspring; see ``GeometricFamily``."""
        above = 0.0 if parent is None else parent.theta
        log_room = jnp.log1p(-above)
        return jnp.log(self.theta - above) - log_room, jnp.log1p(-self.theta) - log_room, 2.0
