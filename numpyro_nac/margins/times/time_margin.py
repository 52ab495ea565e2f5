"""NumPyro's methods for a margin that is given by its hazard."""

import copy
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from numpyro_nac.jax_utils.concrete import as_float_array, is_concrete
from numpyro_nac.jax_utils.eager import EagerJit
from numpyro_nac.margins.classes import has_only_library_classes
from numpyro_nac.margins.hazard_protocol import HazardMargin
from numpyro_nac.margins.inspection import End, has_valid_parameters
from numpyro_nac.margins.times.arguments import refuse_entries
from numpyro_nac.margins.times.cured import has_cure
from numpyro_nac.margins.times.hazards import inside_support, inverse_cdf
from numpyro_nac.numerics.logspace import Level


class TimeMargin(HazardMargin):
    """Each method takes any value, and gives NaN where a traced parameter is invalid."""

    ranges: ClassVar[dict[str, str]] = {}
    """In words, the range of each entry of the parameters that ``validate_args`` checks."""

    def validate_args(self, strict: bool = True) -> None:
        for name, rule in self.ranges.items():
            if is_concrete(value := getattr(self, name)):
                value, constraint = np.asarray(value), self.arg_constraints[name]
                with jax.ensure_compile_time_eval():
                    is_in = np.asarray(getattr(constraint, "base_constraint", constraint)(value))
                label = f"{type(self).__name__}'s {name}"
                refuse_entries(value, ~(is_in & np.isfinite(value)), label, rule)
        super().validate_args(strict)

    def with_safe_parameters(
        self, guard_base: Callable[[Distribution], Distribution]
    ) -> "TimeMargin":
        result = copy.copy(self)
        for name, constraint in self.arg_constraints.items():
            if is_concrete(value := getattr(self, name)):
                with jax.ensure_compile_time_eval():
                    if np.all(constraint(value)) and np.isfinite(value).all():
                        continue
            axes = tuple(range(-constraint.event_dim, 0))
            is_valid = jnp.expand_dims(constraint(value) & jnp.isfinite(value).all(axes), axes)
            setattr(result, name, jnp.where(is_valid, value, constraint.feasible_like(value)))
        for base in self.bases:
            result.base = guard_base(base)
        return result

    @property
    def has_rsample(self) -> bool:
        return not has_cure(self)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        return self._evaluate(_log_prob, value)

    def log_survival(self, value: ArrayLike) -> Array:
        """log P(X > value)."""
        return self._evaluate(_log_survival, value)

    def log_cdf(self, value: ArrayLike) -> Array:
        """log P(X <= value)."""
        return self._evaluate(_log_cdf, value)

    def cdf(self, value: ArrayLike) -> Array:
        return self._evaluate(_cdf, value)

    def icdf(self, q: ArrayLike) -> Array:
        return self._evaluate(_icdf, q)

    def icdf_unchecked(self, q: Array) -> Array:
        """``icdf``, for valid parameters."""
        return inverse_cdf(self, q)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        # H(X) is a standard exponential, so -log H(X) is a standard Gumbel.
        return self._evaluate(_time_at, -random.gumbel(key, self.shape(tuple(sample_shape))))

    def _evaluate(self, function: Callable[["TimeMargin", Array], Array], x: ArrayLike) -> Array:
        x = as_float_array(x, "value")
        cells = math.prod(np.broadcast_shapes(x.shape, self.batch_shape))
        return _where_valid(
            function, self, x, cells=cells, can_flatten=has_only_library_classes(self)
        )


def support_between(low: End, high: End) -> constraints.Constraint:
    """The support with these ends."""
    if not (is_concrete(high) and np.all(high == np.inf)):
        return constraints.interval(low, high)
    is_from_zero = is_concrete(low) and not np.any(low)
    return constraints.positive if is_from_zero else constraints.greater_than(low)


def one_minus_exp(cumulative: Array) -> Array:
    """1 - e^-H. The derivative of ``expm1`` alone would have no digits for a large H."""
    return jnp.where(cumulative < 1, -jnp.expm1(-cumulative), 1 - jnp.exp(-cumulative))


def _or_nan(function: Callable[[TimeMargin, Array], Array], margin: TimeMargin, x: Array) -> Array:
    x = jnp.asarray(x, float)
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, margin.batch_shape))
    return jnp.where(has_valid_parameters(margin) & ~jnp.isnan(x), function(margin, x), jnp.nan)


_where_valid = EagerJit(_or_nan, static=(0,))


def _log_prob(margin: TimeMargin, time: Array) -> Array:
    inside, is_below, is_above = inside_support(margin, time)
    log_hazard, log_cumulative = margin.log_hazards(inside)
    is_beyond = log_cumulative > math.log(jnp.finfo(time.dtype).max)
    result = log_hazard - jnp.exp(jnp.where(is_beyond, 0.0, log_cumulative))
    result = jnp.where(is_below | is_above | is_beyond, -jnp.inf, result)
    if has_cure(margin):
        return jnp.where(time == jnp.inf, margin.cured_level().log, result)
    return result


def _tail(
    margin: TimeMargin, time: Array, inside: Callable[[Array], Array], below: float, above: float
) -> Array:
    """A function of log H inside the support, and these constants on either side of it."""
    time, is_below, is_above = inside_support(margin, time)
    log_cumulative = margin.log_hazards(time)[1]
    is_above |= log_cumulative > math.log(jnp.finfo(time.dtype).max)
    result = inside(jnp.where(is_above, 0.0, log_cumulative))
    return jnp.where(is_below, below, jnp.where(is_above, above, result))


def _log_survival(margin: TimeMargin, time: Array) -> Array:
    return _tail(margin, time, lambda x: -jnp.exp(x), 0.0, -math.inf)


def _log_cdf(margin: TimeMargin, time: Array) -> Array:
    return _tail(margin, time, lambda x: Level.from_loglog(x).log_complement, -math.inf, 0.0)


def _cdf(margin: TimeMargin, time: Array) -> Array:
    return _tail(margin, time, lambda x: one_minus_exp(jnp.exp(x)), 0.0, 1.0)


def _icdf(margin: TimeMargin, q: Array) -> Array:
    return margin.icdf_unchecked(q)


def _time_at(margin: TimeMargin, log_cumulative: Array) -> Array:
    return margin.time_at(log_cumulative)
