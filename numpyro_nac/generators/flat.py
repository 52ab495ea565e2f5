"""The families that do not nest."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, nn
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Expansion, Generator
from numpyro_nac.generators.family import OneParameterFamily, Range
from numpyro_nac.generators.frank import Frank
from numpyro_nac.generators.geometric import expand_decaying_slope
from numpyro_nac.kernel.series import Series
from numpyro_nac.logspace import Level, capped_exp, log_exprel, log_softplus, softplus

_LOG_2 = math.log(2)


class Nelsen9(OneParameterFamily):
    """psi(t) = exp((1 - e^t) / theta), for 0 < theta <= 1: negative dependence in a flat pair."""

    arg_constraints = {"theta": constraints.unit_interval}
    theta_range = Range(0.0, 1.0, includes_high=True)
    can_nest, most_valid_columns = False, 2

    def invert_level(self, level: Level) -> tuple[Array, Array]:
        log_growth = jnp.log(self.theta) + level.loglog
        return log_softplus(log_growth), jnp.log(self.theta) - level.log - softplus(log_growth)

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        t = jnp.exp(log_t)
        log_psi, log_rate = -jnp.expm1(t) / self.theta, t - jnp.log(self.theta)
        # psi'' / -psi' = e^t / theta - 1
        bend = 1 - self.theta - self.theta * jnp.expm1(-t)
        terms = jnp.stack([jnp.ones_like(bend), bend])[: order + 1]
        return log_psi, (Series(log_psi + log_rate, -log_rate, terms),)


class Nelsen17(OneParameterFamily):
    """psi(t) = (1 + (2^-theta - 1) e^-t)^(-1/theta) - 1, for theta >= 0, in a flat tree.

    At 0 it is 2^(e^-t) - 1. A pair also takes theta < 0; below -1 its dependence is negative.
    """

    arg_constraints = {"theta": constraints.real}
    theta_range = Range(0.0, includes_low=True)
    pair_range = Range(-math.inf)
    can_nest = False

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


class ACNet(Generator):
    """The network of Ling, Fang and Kolter (2020): a mixture of exponentials, for a flat tree.

    Each unit multiplies a convex combination of the layer before by exp(-rate * t), and psi is a
    convex combination of the last layer. It has no tail dependence.

    Args:
        weights: Any real vector of length ``ACNet.num_weights(widths)``. For each layer it holds
            the log rates, and then the logits by which each unit of the next layer mixes them.
        widths: The number of units in each layer.

    >>> ACNet.num_weights((3, 2))
    13
    """

    arg_constraints = {"weights": constraints.real_vector}
    can_nest = False
    weights: Array

    def __init__(
        self,
        weights: ArrayLike,
        widths: Sequence[int] = (10, 10),
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.widths = tuple(widths)
        if np.shape(weights)[-1:] != (self.num_weights(widths),):
            raise ValueError(
                f"weights has the shape {np.shape(weights)}, but an ACNet of widths {self.widths} "
                f"has {self.num_weights(widths)} on its last axis. Use ACNet.num_weights(widths)."
            )
        super().__init__(weights, validate_args=validate_args)

    @staticmethod
    def num_weights(widths: Sequence[int] = (10, 10)) -> int:
        """The length of the weight vector."""
        if not widths or min(widths) < 1:
            raise ValueError(
                f"widths is {widths!r}. Give at least one layer, of at least one unit."
            )
        return sum(
            width * (1 + after) for width, after in zip(widths, (*widths[1:], 1), strict=True)
        )

    def psi(self, t: ArrayLike) -> Array:
        """The generator, falling from 1 at t = 0 to 0 at infinity."""
        rest, mixed = jnp.asarray(self.weights), jnp.ones(1)
        for width, after in zip(self.widths, (*self.widths[1:], 1), strict=True):
            log_rates, logits, rest = jnp.split(rest, [width, width * (1 + after)], axis=-1)
            units = jnp.exp(-jnp.exp(log_rates) * jnp.asarray(t)[..., None]) * mixed
            mixing = nn.softmax(logits.reshape(*logits.shape[:-1], after, width))
            mixed = jnp.einsum("...ij,...j->...i", mixing, units, precision="highest")
        return mixed[..., 0]

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.zeros(self.batch_shape), jnp.zeros(self.batch_shape)
