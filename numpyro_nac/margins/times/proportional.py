"""The proportional hazards model, in which covariates multiply a baseline hazard."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from numpyro_nac.jax_utils.concrete import as_float_array
from numpyro_nac.margins.inspection import support_bounds
from numpyro_nac.margins.times import arguments, cured, hazards
from numpyro_nac.margins.times.time_margin import TimeMargin, support_between
from numpyro_nac.numerics.logspace import Level, log_softplus


class ProportionalHazards(TimeMargin):
    """The distribution of a time whose hazard is that of ``base`` times ``exp(log_ratio)``.

    Its survival function is that of ``base`` raised to the power ``exp(log_ratio)``. If the base
    has a cure, the cured share is raised to that power too.

    Args:
        base: The baseline distribution, which may be any continuous margin on the positive line.
        log_ratio: The log hazard ratio, such as ``x @ beta``. It broadcasts against the batch shape
            of ``base``. The last axis is for columns, so give one value for each row the shape
            ``(rows, 1)``.
        validate_args: Whether to check the ratio and the values, as for any NumPyro distribution.

    Raises:
        TypeError: If ``base`` is not a NumPyro distribution.
        ValueError: If ``base`` is not a continuous margin on the positive line, ``log_ratio`` is
            not finite, or their shapes do not broadcast. A traced ratio that is invalid gives NaN
            instead.

    Example:
        >>> import numpy as np
        >>> import numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> margin = nac.ProportionalHazards(dist.Weibull(1.0, 2.0), np.log(0.5))
        >>> print(f"{margin.log_survival(3.0):.2f}")
        -4.50
    """

    arg_constraints = {"log_ratio": constraints.real}
    reparametrized_params = ["log_ratio"]
    pytree_data_fields = ("base", "log_ratio")
    ranges = {"log_ratio": "finite (look for a blank covariate)"}

    def __init__(
        self, base: Distribution, log_ratio: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        name = type(self).__name__
        arguments.check_base(base, name)
        self.base, self.log_ratio = base, as_float_array(log_ratio, f"{name}'s log_ratio")
        shape = arguments.joint_batch_shape(
            name, base=base.batch_shape, log_ratio=self.log_ratio.shape
        )
        super().__init__(shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        """The same range of times as the base has."""
        return support_between(*support_bounds(self.base))

    @property
    def bases(self) -> list[Distribution]:
        """A list that holds just ``base``."""
        return [self.base]

    def log_hazards(self, time: Array) -> tuple[Array, Array]:
        """Return the base's log hazard and log cumulative hazard, each plus ``log_ratio``."""
        log_hazard, log_cumulative = hazards.log_hazards(self.base, time)
        log_ratio = jnp.asarray(self.log_ratio, float)
        return log_hazard + log_ratio, log_cumulative + log_ratio

    def time_at(self, log_cumulative: Array) -> Array:
        """Return the time at which the log of the cumulative hazard reaches this value."""
        return hazards.time_at(self.base, log_cumulative - self.log_ratio)

    def cured_level(self) -> Level:
        """Return the base's cured share, raised to the power exp(``log_ratio``)."""
        base = cured.cured_level(self.base)
        if base is None:
            return super().cured_level()
        is_zero = base.loglog == jnp.inf
        loglog = jnp.where(is_zero, 0.0, base.loglog) + self.log_ratio
        return Level(jnp.where(is_zero, -jnp.inf, -jnp.exp(loglog)), base.loglog + self.log_ratio)

    def log_mass_between(self, start: Array, stop: Array) -> tuple[Array, Array]:
        """Return log P(start < X <= stop) and its error, from the same range's mass in the base."""
        log_mass, error = cured.log_mass_between(self.base, start, stop)
        first, last = (cured.finite_log_cumulative(self.base, end) for end in (start, stop))
        # In the base, the cumulative hazard over the range is H(b) - H(a) = log(1 + mass / S(b)).
        log_increment = log_softplus(log_mass + jnp.exp(last))
        return cured.log_mass_from(first + self.log_ratio, log_increment + self.log_ratio), error
