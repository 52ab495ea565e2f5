"""Nelsen's family 9, which is a copula only for two columns."""

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_nac.generators.family import OneParameterFamily, Range
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.series import Series
from numpyro_nac.numerics.logspace import Level, log_softplus, softplus


class Nelsen9(OneParameterFamily):
    """Nelsen's family 9, for negative dependence between just two columns.

    Its generator is ``psi(t) = exp((1 - e^t) / theta)``. Kendall's tau falls from 0 to about -0.36
    as theta rises to 1. The tree must be a flat pair.

    Args:
        theta: The strength of the negative dependence, with 0 < theta <= 1.
        validate_args: Pass ``False`` to skip the check of ``theta``.

    Raises:
        ValueError: If ``theta`` is concrete and out of range.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.Nelsen9(1.0).psi(1.0):.4f}")
        0.1794
    """

    arg_constraints = {"theta": constraints.unit_interval}
    theta_range = Range(0.0, 1.0, includes_high=True)
    can_nest, most_valid_columns = False, 2
    has_lower_tail = has_upper_tail = False

    def invert_level(self, level: Level) -> tuple[Array, Array]:
        """Return log t and log |dt/du|, for t = log(1 - theta log u)."""
        log_growth = jnp.log(self.theta) + level.loglog
        return log_softplus(log_growth), jnp.log(self.theta) - level.log - softplus(log_growth)

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Return log psi(t) and the series of -psi', up to the first order, as a pair needs."""
        t = jnp.exp(log_t)
        log_psi, log_rate = -jnp.expm1(t) / self.theta, t - jnp.log(self.theta)
        # psi'' / -psi' = e^t / theta - 1
        first_term = 1 - self.theta - self.theta * jnp.expm1(-t)
        terms = jnp.stack([jnp.ones_like(first_term), first_term])[: order + 1]
        return log_psi, (Series(log_psi + log_rate, -log_rate, terms),)
