"""Covariates that multiply a hazard."""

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
    """A time whose hazard is that of ``base`` times exp(``log_ratio``).

    So S(t) = S_base(t)^exp(log_ratio). ``base`` is any continuous margin on the positive line. If
    it has a cure, the cured share is raised to that power too.

    >>> from numpyro.distributions import Weibull
    >>> margin = ProportionalHazards(Weibull(1.0, 2.0), jnp.log(0.5))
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
        return support_between(*support_bounds(self.base))

    @property
    def bases(self) -> list[Distribution]:
        return [self.base]

    def log_hazards(self, time: Array) -> tuple[Array, Array]:
        log_hazard, log_cumulative = hazards.log_hazards(self.base, time)
        log_ratio = jnp.asarray(self.log_ratio, float)
        return log_hazard + log_ratio, log_cumulative + log_ratio

    def time_at(self, log_cumulative: Array) -> Array:
        return hazards.time_at(self.base, log_cumulative - self.log_ratio)

    def cured_level(self) -> Level:
        base = cured.cured_level(self.base)
        if base is None:
            return super().cured_level()
        is_zero = base.loglog == jnp.inf
        loglog = jnp.where(is_zero, 0.0, base.loglog) + self.log_ratio
        return Level(jnp.where(is_zero, -jnp.inf, -jnp.exp(loglog)), base.loglog + self.log_ratio)

    def log_mass_between(self, start: Array, stop: Array) -> tuple[Array, Array]:
        log_mass, error = cured.log_mass_between(self.base, start, stop)
        first, last = (cured.finite_log_cumulative(self.base, end) for end in (start, stop))
        # H(b) - H(a) = log(1 + mass / S(b)), in the base.
        log_increment = log_softplus(log_mass + jnp.exp(last))
        return cured.log_mass_from(first + self.log_ratio, log_increment + self.log_ratio), error
