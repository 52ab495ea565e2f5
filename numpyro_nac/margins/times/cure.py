"""A share of the population that never has the event."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from numpyro_nac.jax_utils.concrete import as_float_array
from numpyro_nac.margins.inspection import support_bounds
from numpyro_nac.margins.times import arguments, cured, hazards
from numpyro_nac.margins.times.time_margin import TimeMargin, one_minus_exp, support_between
from numpyro_nac.numerics.logspace import Level


class Cure(TimeMargin):
    """A time that is inf with probability ``share``, and otherwise comes from ``base``.

    So S(t) = share + (1 - share) S_base(t), for 0 <= share < 1. A cured draw is inf, and so is
    ``icdf`` above 1 - share. ``log_prob(inf)`` is log(share), and ``cdf(inf)`` is 1. It has no
    ``rsample``.

    >>> from numpyro.distributions import Weibull
    >>> margin = Cure(Weibull(1.0, 2.0), 0.3)
    >>> print(f"{margin.cdf(50.0):.2f} {margin.icdf(0.8)}")
    0.70 inf
    """

    arg_constraints = {"share": arguments.SHARE}
    pytree_data_fields = ("base", "share")
    ranges = {"share": "in [0, 1)"}
    adds_cure = True

    def __init__(
        self, base: Distribution, share: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        name = type(self).__name__
        arguments.check_base(base, name)
        self.base, self.share = base, as_float_array(share, f"{name}'s share")
        shape = arguments.joint_batch_shape(name, base=base.batch_shape, share=self.share.shape)
        super().__init__(shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return support_between(support_bounds(self.base)[0], math.inf)

    @property
    def bases(self) -> list[Distribution]:
        return [self.base]

    def log_hazards(self, time: Array) -> tuple[Array, Array]:
        share = jnp.asarray(self.share, float)
        time, _, is_over = hazards.inside_support(self.base, time)  # the base may end before inf
        log_hazard, log_base = hazards.log_hazards(self.base, time)
        log_base = jnp.where(is_over, jnp.inf, log_base)
        # Below the first bound H is proportional to the base's. Above the second it is constant,
        # or else, with no cure, equal to the base's.
        least, most = _log_negligible(share), cured.log_largest(share)
        is_early, is_late = log_base < least, log_base > most
        clipped = jnp.where(is_early, least, jnp.where(is_late, most, log_base))
        base = jnp.exp(clipped)
        cumulative = _cumulative_hazard(share, base)
        excess = jnp.where(is_early | (is_late & (share == 0)), log_base - clipped, 0.0)
        # h = (1 - share) h_base S_base / S
        log_hazard = log_hazard + jnp.log1p(-share) + (cumulative - base)
        is_spent = is_over | (is_late & (share > 0))
        return jnp.where(is_spent, -jnp.inf, log_hazard), jnp.log(cumulative) + excess

    def time_at(self, log_cumulative: Array) -> Array:
        share = jnp.asarray(self.share, float)
        least, most = _log_negligible(share), math.log(_log_reciprocal_of_tiny(share))
        clipped = jnp.where(log_cumulative < least, least, jnp.minimum(log_cumulative, most))
        cumulative = jnp.exp(clipped)
        # S_base = S (1 - odds (e^H - 1)), where odds = share / (1 - share).
        spent = share * jnp.expm1(cumulative) / (1 - share)
        is_cured = spent >= 1
        log_stretch = jnp.log1p(-jnp.log1p(-jnp.where(is_cured, 0.0, spent)) / cumulative)
        time = hazards.time_at(self.base, jnp.where(is_cured, 0.0, log_cumulative + log_stretch))
        return jnp.where(is_cured, jnp.inf, time)

    def icdf_unchecked(self, q: Array) -> Array:
        rest = 1 - jnp.asarray(self.share, float)
        time = hazards.inverse_cdf(self.base, jnp.where(q >= rest, 1.0, q / rest))
        return jnp.where(q > 1, jnp.nan, jnp.where(q > rest, jnp.inf, time))

    def cured_level(self) -> Level:
        share, base = jnp.asarray(self.share, float), cured.cured_level(self.base)
        is_zero, log_rest = share == 0, jnp.log1p(-share)
        log_share = jnp.log(jnp.where(is_zero, 1.0, share))
        if base is not None:
            has_none = base.loglog == jnp.inf
            safe = Level.from_loglog(jnp.where(has_none, 0.0, base.loglog))
            both = jnp.logaddexp(jnp.where(is_zero, -jnp.inf, log_share), log_rest + safe.log)
            log_share = jnp.where(has_none, log_share, both)
            log_rest += jnp.where(has_none, 0.0, safe.log_complement)
            is_zero &= has_none
        return cured.level_unless_zero(is_zero, log_share, log_rest)

    def log_mass_between(self, start: Array, stop: Array) -> tuple[Array, Array]:
        log_mass, error = cured.log_mass_between(self.base, start, stop)
        return log_mass + jnp.log1p(-jnp.asarray(self.share, float)), error


def _log_negligible(x: Array) -> float:
    """log(eps^2): an H that is nothing beside 1, even times the odds of any share below 1."""
    return 2 * math.log(jnp.finfo(x.dtype).eps)


def _log_reciprocal_of_tiny(x: Array) -> float:
    """The largest H whose S is still a normal float, as every positive share is."""
    return -math.log(jnp.finfo(x.dtype).tiny)


def _cumulative_hazard(share: Array, base: Array) -> Array:
    """-log(share + (1 - share) e^-base). The share stays out of logs, for its derivative at 0."""
    cdf = (1 - share) * one_minus_exp(base)
    is_low = cdf < 0.5
    shift = lax.stop_gradient(jnp.minimum(-jnp.log(share), base))
    scale = jnp.exp(jnp.minimum(shift, _log_reciprocal_of_tiny(share)))
    total = share * scale + (1 - share) * jnp.exp(shift - base)
    return jnp.where(is_low, -jnp.log1p(-jnp.where(is_low, cdf, 0.0)), shift - jnp.log(total))
