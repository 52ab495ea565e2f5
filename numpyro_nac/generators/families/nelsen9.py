"""Nelsen's family 9, which is valid only for a pair."""

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_nac.generators.family import OneParameterFamily, Range
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.series import Series
from numpyro_nac.numerics.logspace import Level, log_softplus, softplus


class Nelsen9(OneParameterFamily):
    """psi(t) = exp((1 - e^t) / theta), for 0 < theta <= 1: negative dependence in a flat pair."""

    arg_constraints = {"theta": constraints.unit_interval}
    theta_range = Range(0.0, 1.0, includes_high=True)
    can_nest, most_valid_columns = False, 2
    has_lower_tail = has_upper_tail = False

    def invert_level(self, level: Level) -> tuple[Array, Array]:
        log_growth = jnp.log(self.theta) + level.loglog
        return log_softplus(log_growth), jnp.log(self.theta) - level.log - softplus(log_growth)

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        t = jnp.exp(log_t)
        log_psi, log_rate = -jnp.expm1(t) / self.theta, t - jnp.log(self.theta)
        # psi'' / -psi' = e^t / theta - 1
        first_term = 1 - self.theta - self.theta * jnp.expm1(-t)
        terms = jnp.stack([jnp.ones_like(first_term), first_term])[: order + 1]
        return log_psi, (Series(log_psi + log_rate, -log_rate, terms),)
