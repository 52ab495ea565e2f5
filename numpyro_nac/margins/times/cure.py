"""The mixture cure model, in which a share of the population never has the event.

In this module h, H and S are the hazard, cumulative hazard and survival function of the whole
population, and the suffix ``_base`` marks those of the people who are not cured.
"""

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
    """The distribution of a time that is inf with probability ``share``, or else from ``base``.

    Its survival function is ``S(t) = share + (1 - share) S_base(t)``, which levels off at
    ``share``. A cured draw is inf, and so is ``icdf`` above ``1 - share``. ``log_prob(inf)`` is
    ``log(share)``, and ``cdf(inf)`` is 1. It has no ``rsample``.

    Args:
        base: The distribution of the time among those who are not cured. It may be any continuous
            margin on the positive line.
        share: The probability of being cured, with 0 <= share < 1. It broadcasts against the batch
            shape of ``base``.
        validate_args: Whether to check the share and the values, as for any NumPyro distribution.

    Raises:
        TypeError: If ``base`` is not a NumPyro distribution.
        ValueError: If ``base`` is not a continuous margin on the positive line, ``share`` is out of
            range, or their shapes do not broadcast. A traced share that is invalid gives NaN
            instead.

    Example:
        >>> import numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> margin = nac.Cure(dist.Weibull(1.0, 2.0), share=0.3)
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
        """The times from the lower end of the base's support to inf."""
        return support_between(support_bounds(self.base)[0], math.inf)

    @property
    def bases(self) -> list[Distribution]:
        """A list that holds just ``base``."""
        return [self.base]

    def log_hazards(self, time: Array) -> tuple[Array, Array]:
        """Return log h and log H for the whole population, from those of the base."""
        share = jnp.asarray(self.share, float)
        time, _, is_over = hazards.inside_support(self.base, time)  # the base may end before inf
        log_hazard, log_base = hazards.log_hazards(self.base, time)
        log_base = jnp.where(is_over, jnp.inf, log_base)
        # While log H_base is below `least`, H is proportional to H_base. Above `most`, H is
        # constant, or equal to H_base if the share is 0. So H_base can be clipped to that range.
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
        """Return the time at which log H reaches this value, or inf if it never does."""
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
        """Return the base's quantile at q / (1 - share), or inf if q is above 1 - share."""
        rest = 1 - jnp.asarray(self.share, float)
        time = hazards.inverse_cdf(self.base, jnp.where(q >= rest, 1.0, q / rest))
        return jnp.where(q > 1, jnp.nan, jnp.where(q > rest, jnp.inf, time))

    def cured_level(self) -> Level:
        """Return the probability of being cured, including any cure within the base."""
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
        """Return log P(start < X <= stop) and its error, as 1 - share times the base's mass."""
        log_mass, error = cured.log_mass_between(self.base, start, stop)
        return log_mass + jnp.log1p(-jnp.asarray(self.share, float)), error


def _log_negligible(x: Array) -> float:
    """Return log(eps^2) for the precision of ``x``, below which a log H counts as negligible.

    Such an H is nothing beside 1, even when it is multiplied by the odds of any share below 1.
    """
    return 2 * math.log(jnp.finfo(x.dtype).eps)


def _log_reciprocal_of_tiny(x: Array) -> float:
    """Return the largest H for which S = e^-H is still a normal float in the precision of ``x``.

    Every positive share is a normal float, so a margin with a cure never has a larger H.
    """
    return -math.log(jnp.finfo(x.dtype).tiny)


def _cumulative_hazard(share: Array, base: Array) -> Array:
    """Return the population's H = -log(share + (1 - share) e^-base), where ``base`` is H_base.

    The result is not computed through log(share), so that it has a derivative at a share of 0.
    """
    cdf = (1 - share) * one_minus_exp(base)
    is_low = cdf < 0.5
    shift = lax.stop_gradient(jnp.minimum(-jnp.log(share), base))
    scale = jnp.exp(jnp.minimum(shift, _log_reciprocal_of_tiny(share)))
    total = share * scale + (1 - share) * jnp.exp(shift - base)
    return jnp.where(is_low, -jnp.log1p(-jnp.where(is_low, cdf, 0.0)), shift - jnp.log(total))
