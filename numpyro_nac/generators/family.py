"""What the built-in families with one parameter have in common."""

from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.concrete import as_float_array, first_index, is_concrete
from numpyro_nac.generators.base import Generator, Requirement
from numpyro_nac.logspace import Level


class Range(NamedTuple):
    """An interval that never includes its upper end."""

    low: float
    high: float = np.inf
    includes_low: bool = False
    excludes_zero: bool = False

    def contains(self, x: Any) -> Any:
        is_above = x >= self.low if self.includes_low else x > self.low
        return is_above & (x < self.high) & ((x != 0) if self.excludes_zero else True)

    def __str__(self) -> str:
        interval = f"in {'[' if self.includes_low else '('}{self.low:.6g}, {self.high:.6g})"
        return interval + (" and not 0" if self.excludes_zero else "")


class OneParameterFamily(Generator):
    """A family in which a larger theta means stronger dependence, so children need larger ones."""

    theta: Array

    _range: ClassVar[Range]
    """The thetas that are valid in any dimension."""
    _pair_range: ClassVar[Range | None] = None
    """The thetas that are valid for a flat pair, if there are more."""
    _tau_range: ClassVar[Range]
    """Kendall's tau over the wider of the two."""

    def __init__(self, theta: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__(theta, validate_args=validate_args)

    def psi(self, t: ArrayLike) -> Array:
        t = jnp.asarray(t)
        is_inside = (t > 0) & (t < jnp.inf)
        log_psi, _ = self._expand_root(jnp.log(jnp.where(is_inside, t, 1.0)), order=0)
        return jnp.select([is_inside, t == 0, t > 0], [jnp.exp(log_psi), 1.0, 0.0], jnp.nan)

    def psi_inverse(self, u: ArrayLike) -> Array:
        """The t at which psi(t) = u."""
        u = jnp.asarray(u)
        is_inside = (u > 0) & (u < 1)
        log_t, _ = self._invert(Level.from_log(jnp.log(jnp.where(is_inside, u, 0.5))))
        return jnp.select([is_inside, u == 1, u == 0], [jnp.exp(log_t), 0.0, jnp.inf], jnp.nan)

    def kendall_tau(self) -> Array:
        """Kendall's tau of two columns that this generator couples."""
        raise NotImplementedError

    def tail_dependence(self) -> tuple[Array, Array]:
        """The coefficients of lower and of upper tail dependence."""
        return jnp.zeros_like(self.theta), jnp.zeros_like(self.theta)

    @classmethod
    def from_tau(cls, tau: ArrayLike) -> Self:
        """The member of the family with this Kendall's tau."""
        value = as_float_array(tau, "tau")
        if is_concrete(value):
            index = first_index(~cls._tau_range.contains(np.asarray(value)))
            if index is not None:
                raise ValueError(
                    f"No {cls.__name__} copula has tau = {np.asarray(value)[index]}. "
                    f"Choose a tau {cls._tau_range}, or another family."
                )
        value = jnp.asarray(value)
        is_valid = cls._tau_range.contains(value)
        theta = cls._theta_from_tau(jnp.where(is_valid, value, cls._tau_range.high / 2))
        return cls(jnp.where(is_valid, theta, jnp.nan))

    @classmethod
    def _theta_from_tau(cls, tau: Array) -> Array:
        raise NotImplementedError

    @classmethod
    def _tau_from_theta(cls, theta: Array) -> Array:
        return cls(theta, validate_args=False).kendall_tau()

    def _requirements(self, is_pair: bool) -> list[Requirement]:
        allowed = (self._pair_range if is_pair else None) or self._range
        wider = self._pair_range and not is_pair
        text = f"{allowed}, unless the tree is a flat pair" if wider else str(allowed)
        return [Requirement("theta", allowed.contains(self.theta), text)]

    def _nesting_requirements(self, parent: Any) -> list[Requirement]:
        return [Requirement("theta", parent.theta <= self.theta, "at least its parent's")]

    def _ratio(self, parent: Self) -> tuple[Array, Array]:
        """a = parent's theta / this theta, and 1 - a without cancellation."""
        return parent.theta / self.theta, (self.theta - parent.theta) / self.theta
