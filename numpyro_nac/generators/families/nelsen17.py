"""Nelsen's family 17, which is computed through Frank's generator and does not nest."""

import math

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_nac.generators.families.frank import Frank
from numpyro_nac.generators.family import OneParameterFamily, Range
from numpyro_nac.generators.geometric import expand_decaying_slope
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.numerics.logspace import Level, capped_exp, log_exprel, log_softplus, softplus

_LOG_2 = math.log(2)


class Nelsen17(OneParameterFamily):
    """Nelsen's family 17, which has no tail dependence. It is only for a flat tree.

    Its generator is ``psi(t) = (1 + (2^-theta - 1) e^-t)^(-1/theta) - 1``. At theta = 0 that has
    the limit ``2^(e^-t) - 1``, and it is smooth there.

    Args:
        theta: The strength of dependence, which must be at least 0. A pair takes any real value,
            and has negative dependence below -1.
        validate_args: Pass ``False`` to skip the check of ``theta``.

    Raises:
        ValueError: If ``theta`` is concrete and out of range.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.Nelsen17(1.0).psi(1.0):.4f}")
        0.2254
    """

    arg_constraints = {"theta": constraints.real}
    theta_range = Range(0.0, includes_low=True)
    pair_range = Range(-math.inf)
    can_nest = False
    has_lower_tail = has_upper_tail = False

    @property
    def _frank(self) -> Frank:
        """The Frank generator that equals log2(1 + psi). Its parameter is theta log 2."""
        return Frank(self.theta * _LOG_2, validate_args=False)

    def invert_level(self, level: Level) -> tuple[Array, Array]:
        """Return log t and log |dt/du|, by inverting Frank's generator at log2(1 + u)."""
        gap = Level.from_log_complement(level.log_complement - _LOG_2)
        log_odds, log_slope = self._frank.log_odds_of(
            log_softplus(level.log) - math.log(_LOG_2), gap.loglog - math.log(_LOG_2), 1.0
        )
        return log_softplus(log_odds), log_slope - softplus(level.log) - math.log(_LOG_2)

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Return log psi(t) and the series of -psi', where 1 + psi is 2 to the power of Frank's."""
        log_inner, log_ratio, log_complement = self._frank.state(log_t)
        exponent = _LOG_2 * jnp.exp(log_inner)
        log_gap = Level.from_loglog(
            self._frank.log_psi_complement(log_t) + math.log(_LOG_2)
        ).log_complement
        log_psi = Level.from_both(
            log_inner + math.log(_LOG_2) + log_exprel(exponent), _LOG_2 + log_gap
        ).log
        # -psi' is a multiple of z (1 - z)^(-1 - 1/theta), where z = (1 - 2^-theta) e^-t.
        log_slope = log_ratio - log_complement + exponent + math.log(_LOG_2)
        weight, z = (self.theta + 1) * _LOG_2, self.theta * _LOG_2 * capped_exp(log_ratio)
        slope = expand_decaying_slope(log_slope, weight, z, log_ratio, log_complement, order)
        return log_psi, (slope,)
