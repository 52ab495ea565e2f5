"""The family whose frailty is inverse Gaussian."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_nac.generators.family import OneParameterFamily, Range
from numpyro_nac.generators.links import ChainFamily, Link, Shifted
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.kernel.polynomial import pad, times
from numpyro_nac.kernel.series import Series, binomial_coefficients
from numpyro_nac.numerics.logspace import log1p_product, softplus


class InverseGaussian(ChainFamily, OneParameterFamily):
    """psi(t) = exp((1 - sqrt(1 + 2 theta^2 t)) / theta), for theta > 0. Its tau stays below 1/2."""

    arg_constraints = {"theta": constraints.positive}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(0.0)
    tau_range = Range(0.0, 0.5)
    has_lower_tail = has_upper_tail = False
    most_columns_as_root = MOST_DEGREE

    def hazard_links(self) -> list[Link]:
        return [Shifted(-jnp.log(2 * self.theta), 0.5, 0.5, self._log_scale)]

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        # With R = sqrt(1 + 2 theta^2 t): h = t (1 + 2 gain / (R + 1)), and h' = 1 + gain / R.
        gain, log_base = (
            (self.theta - parent.theta) / parent.theta,
            softplus(log_t - self._log_scale),
        )
        log_h = log_t + log1p_product(2 * gain, -softplus(log_base / 2))[0]
        log_slope, fraction = log1p_product(gain, -log_base / 2)
        binomial = binomial_coefficients(jnp.full((1,) * fraction.ndim, 0.5, fraction.dtype), order)
        terms = pad(times(fraction, binomial)[1:], 1, 0, 1.0)
        return log_h, (Series(log_slope, self._log_scale + log_base, terms),)

    @property
    def _log_scale(self) -> Array:
        return -jnp.log(2 * self.theta) - jnp.log(self.theta)
