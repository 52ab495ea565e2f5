"""Nelsen's family 17, which does not nest."""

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
    """psi(t) = (1 + (2^-theta - 1) e^-t)^(-1/theta) - 1, for theta >= 0, in a flat tree.

    At 0 it is 2^(e^-t) - 1. A pair also takes theta < 0; below -1 its dependence is negative.
    """

    arg_constraints = {"theta": constraints.real}
    theta_range = Range(0.0, includes_low=True)
    pair_range = Range(-math.inf)
    can_nest = False
    has_lower_tail = has_upper_tail = False

    # log2(1 + psi) is Frank's generator at theta log 2.

    @property
    def _frank(self) -> Frank:
        return Frank(self.theta * _LOG_2, validate_args=False)

    def invert_level(self, level: Level) -> tuple[Array, Array]:
        gap = Level.from_log_complement(level.log_complement - _LOG_2)
        log_odds, log_slope = self._frank.log_odds_of(
            log_softplus(level.log) - math.log(_LOG_2), gap.loglog - math.log(_LOG_2), 1.0
        )
        return log_softplus(log_odds), log_slope - softplus(level.log) - math.log(_LOG_2)

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        log_inner, log_ratio, log_complement = self._frank.state(log_t)
        exponent = _LOG_2 * jnp.exp(log_inner)
        log_gap = Level.from_loglog(
            self._frank.log_psi_complement(log_t) + math.log(_LOG_2)
        ).log_complement
        log_psi = Level.from_both(
            log_inner + math.log(_LOG_2) + log_exprel(exponent), _LOG_2 + log_gap
        ).log
        # -psi' is a multiple of z (1 - z)^(-1 - 1/theta).
        log_slope = log_ratio - log_complement + exponent + math.log(_LOG_2)
        weight, z = (self.theta + 1) * _LOG_2, self.theta * _LOG_2 * capped_exp(log_ratio)
        slope = expand_decaying_slope(log_slope, weight, z, log_ratio, log_complement, order)
        return log_psi, (slope,)
