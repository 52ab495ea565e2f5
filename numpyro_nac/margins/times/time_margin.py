"""The base class that makes a full NumPyro distribution out of a hazard.

H stands for the cumulative hazard. Each public method calls one of the private functions at the end
of this module, which is compiled as one program when it is called outside ``jit``.
"""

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
    """The base class of the margins for times, which derives NumPyro's methods from the hazard.

    Unlike the methods of ``HazardMargin``, the public ones here accept any value, even one outside
    the support. They give NaN where a traced parameter is invalid.
    """

    ranges: ClassVar[dict[str, str]] = {}
    """For each parameter that ``validate_args`` checks, the valid range of an entry, in words."""

    def validate_args(self, strict: bool = True) -> None:
        """Check the parameters, as NumPyro does, but with an error that names the faulty entry.

        Args:
            strict: Whether traced parameters, which cannot be checked, are an error.

        Raises:
            ValueError: If a concrete parameter is out of range.
            RuntimeError: If ``strict`` is true and a parameter is traced.

        Example:
            >>> import numpyro_nac as nac
            >>> nac.PiecewiseExponential([1.0], [0.5, 0.25]).validate_args()
        """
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
        """Return a copy with feasible values in place of invalid parameters, in its base too."""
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
        """Whether draws are differentiable in the parameters, which a cure rules out."""
        return not has_cure(self)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        """Compute the log density of a time.

        Args:
            value: Times, which broadcast against the batch shape.

        Returns:
            The log density, which is -inf outside the support. For a margin with a cure, a time of
            inf gives the log of the cured share.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.PiecewiseExponential([1.0], [0.5, 1.0]).log_prob(2.0):.2f}")
            -1.50
        """
        return self._evaluate(_log_prob, value)

    def log_survival(self, value: ArrayLike) -> Array:
        """Compute log P(X > value), which is minus the cumulative hazard.

        Args:
            value: Times, which broadcast against the batch shape.

        Returns:
            The log survival function. It is 0 below the support, and -inf above it or at inf.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.PiecewiseExponential([1.0], [0.5, 1.0]).log_survival(2.0):.2f}")
            -1.50
        """
        return self._evaluate(_log_survival, value)

    def log_cdf(self, value: ArrayLike) -> Array:
        """Compute log P(X <= value), accurately even where that probability is tiny.

        Args:
            value: Times, which broadcast against the batch shape.

        Returns:
            The log of the CDF. It is -inf below the support, and 0 above it or at inf.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.PiecewiseExponential([1.0], [0.5, 1.0]).log_cdf(2.0):.4f}")
            -0.2525
        """
        return self._evaluate(_log_cdf, value)

    def cdf(self, value: ArrayLike) -> Array:
        """Compute P(X <= value), the probability of the event by a given time.

        Args:
            value: Times, which broadcast against the batch shape.

        Returns:
            Probabilities. The result is 1 at inf, even for a margin with a cure.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.PiecewiseExponential([1.0], [0.5, 1.0]).cdf(2.0):.4f}")
            0.7769
        """
        return self._evaluate(_cdf, value)

    def icdf(self, q: ArrayLike) -> Array:
        """Compute a quantile, the time by which the event has a given probability.

        Args:
            q: Probabilities, which broadcast against the batch shape.

        Returns:
            Times. The result is inf where a cure keeps the CDF from reaching ``q``, and NaN where
            ``q`` is outside [0, 1].

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.PiecewiseExponential([1.0], [0.5, 1.0]).icdf(0.5):.4f}")
            1.1931
        """
        return self._evaluate(_icdf, q)

    def icdf_unchecked(self, q: Array) -> Array:
        """Compute ``icdf`` on the assumption that the parameters are valid."""
        return inverse_cdf(self, q)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw random times, by inverting the cumulative hazard.

        Args:
            key: A JAX random key.
            sample_shape: The shape of the independent draws.

        Returns:
            Times of shape ``sample_shape + batch_shape``. A cured draw is inf.

        Example:
            >>> import jax
            >>> import numpyro_nac as nac
            >>> nac.PiecewiseExponential([1.0], [0.5, 1.0]).sample(jax.random.key(0), (4,)).shape
            (4,)
        """
        # H(X) is a standard exponential, so -log H(X) is a standard Gumbel.
        return self._evaluate(_time_at, -random.gumbel(key, self.shape(tuple(sample_shape))))

    def _evaluate(self, function: Callable[["TimeMargin", Array], Array], x: ArrayLike) -> Array:
        """Call ``function(self, x)`` as one compiled program, with NaN for invalid parameters."""
        x = as_float_array(x, "value")
        cells = math.prod(np.broadcast_shapes(x.shape, self.batch_shape))
        return _where_valid(
            function, self, x, cells=cells, can_flatten=has_only_library_classes(self)
        )


def support_between(low: End, high: End) -> constraints.Constraint:
    """Return NumPyro's simplest constraint for times between these ends. ``high`` may be inf."""
    if not (is_concrete(high) and np.all(high == np.inf)):
        return constraints.interval(low, high)
    is_from_zero = is_concrete(low) and not np.any(low)
    return constraints.positive if is_from_zero else constraints.greater_than(low)


def one_minus_exp(cumulative: Array) -> Array:
    """Return the CDF 1 - e^-H from the cumulative hazard, with an accurate derivative.

    ``expm1`` is used only for a small H, because its derivative has no digits left for a large one.
    """
    return jnp.where(cumulative < 1, -jnp.expm1(-cumulative), 1 - jnp.exp(-cumulative))


def _or_nan(function: Callable[[TimeMargin, Array], Array], margin: TimeMargin, x: Array) -> Array:
    """Broadcast x and call ``function(margin, x)``, with NaN for invalid parameters or a NaN x."""
    x = jnp.asarray(x, float)
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, margin.batch_shape))
    return jnp.where(has_valid_parameters(margin) & ~jnp.isnan(x), function(margin, x), jnp.nan)


_where_valid = EagerJit(_or_nan, static=(0,))


def _log_prob(margin: TimeMargin, time: Array) -> Array:
    """Return the log density log h - H at any time, or the log of the cured share at inf."""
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
    """Compute a CDF or survival function at any time, given as a function ``inside`` of log H.

    The result is the constant ``below`` before the support, and ``above`` after it or where H
    overflows.
    """
    time, is_below, is_above = inside_support(margin, time)
    log_cumulative = margin.log_hazards(time)[1]
    is_above |= log_cumulative > math.log(jnp.finfo(time.dtype).max)
    result = inside(jnp.where(is_above, 0.0, log_cumulative))
    return jnp.where(is_below, below, jnp.where(is_above, above, result))


def _log_survival(margin: TimeMargin, time: Array) -> Array:
    """Return log P(X > time), which is -H, for valid parameters."""
    return _tail(margin, time, lambda x: -jnp.exp(x), 0.0, -math.inf)


def _log_cdf(margin: TimeMargin, time: Array) -> Array:
    """Return log P(X <= time), for valid parameters."""
    return _tail(margin, time, lambda x: Level.from_loglog(x).log_complement, -math.inf, 0.0)


def _cdf(margin: TimeMargin, time: Array) -> Array:
    """Return P(X <= time), for valid parameters."""
    return _tail(margin, time, lambda x: one_minus_exp(jnp.exp(x)), 0.0, 1.0)


def _icdf(margin: TimeMargin, q: Array) -> Array:
    """Call the margin's ``icdf_unchecked``, from a plain function that can be compiled."""
    return margin.icdf_unchecked(q)


def _time_at(margin: TimeMargin, log_cumulative: Array) -> Array:
    """Call the margin's ``time_at``, from a plain function that can be compiled."""
    return margin.time_at(log_cumulative)
