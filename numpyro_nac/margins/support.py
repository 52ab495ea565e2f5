"""The support of a row whose columns may each have other ends."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints, transforms

from numpyro_nac.jax_utils.concrete import AnyArray, Mask, array_module, is_concrete, where
from numpyro_nac.margins.inspection import End, interior_point


class Atoms(NamedTuple):
    """The columns that have point masses."""

    are_discrete: tuple[bool, ...]
    have_cure: tuple[bool, ...]


def column_support(
    low: End, high: End, example: AnyArray | None = None, atoms: Atoms | None = None
) -> constraints.Constraint:
    """NumPyro's own constraint if all columns have the same kind of ends.

    NumPyro puts a point of the support in masked rows. ``example`` is that point, if it matters.
    """
    if atoms is not None:
        return _WithAtoms(low, high, example, atoms)
    if example is None and is_concrete(low, high):
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        if has_low.all() and has_high.all():
            is_unit = np.all(np.equal(low, 0) & np.equal(high, 1))
            return constraints.unit_interval if is_unit else constraints.interval(low, high)
        if has_low.all() and not has_high.any():
            return constraints.greater_than(low) if np.any(low) else constraints.positive
        if not has_low.any() and not has_high.any():
            return constraints.real
    return _Between(low, high, example)


class _Ends:
    def __init__(self, low: End, high: End, example: AnyArray | None = None) -> None:
        self.low, self.high, self.example = low, high, example

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.low, self.high, self.example), (("low", "high", "example"), {})


class _Between(_Ends, constraints.Constraint):
    """low < x < high, where either end may be infinite."""

    def __call__(self, x: Array) -> Mask:
        return (x > self.low) & (x < self.high)

    def feasible_like(self, prototype: ArrayLike) -> AnyArray:
        point = interior_point(self.low, self.high) if self.example is None else self.example
        return point + jnp.zeros(jnp.shape(prototype))


class _WithAtoms(constraints.Constraint):
    """low < x < high; but the whole numbers up to ``high`` if discrete, and inf too if cured."""

    def __init__(self, low: End, high: End, example: AnyArray | None, atoms: Atoms) -> None:
        self.low, self.high, self.example, self.atoms = low, high, example, atoms

    @property
    def is_discrete(self) -> bool:
        return any(self.atoms.are_discrete)

    def __call__(self, x: Array) -> Mask:
        are_discrete, have_cure = map(np.array, self.atoms)
        is_integer = (x == array_module(x).floor(x)) & (x <= self.high) & (x < np.inf)
        is_time = (x < self.high) | (have_cure & (x == np.inf))
        return (x > self.low) & where(are_discrete, is_integer, is_time)

    def feasible_like(self, prototype: ArrayLike) -> AnyArray:
        point = self.example
        if point is None:
            point = interior_point(self.low, self.high)
            point = where(np.array(self.atoms.are_discrete), array_module(point).ceil(point), point)
        return point + jnp.zeros(jnp.shape(prototype))

    def tree_flatten(self) -> tuple[Any, Any]:
        names = ("low", "high", "example")
        return (self.low, self.high, self.example), (names, {"atoms": self.atoms})


@transforms.biject_to.register(_WithAtoms)
def _refuse_latent(_: _WithAtoms) -> NoReturn:
    raise NotImplementedError(
        "A discrete or Cure margin has point masses, which no continuous latent site can reach. "
        "Observe the site, and mark its unknown cells with missing=; sample_conditional draws them."
    )


class _BetweenTransform(_Ends, transforms.Transform):
    """The identity, an exponential or a sigmoid, by which ends are finite."""

    @property
    def codomain(self) -> constraints.Constraint:
        return _Between(self.low, self.high)

    def _choose(
        self, x: Array, method: Callable[[constraints.Constraint, Array, Array], Array]
    ) -> Any:
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low = jnp.where(has_low, self.low, 0.0)
        high = jnp.where(has_high, self.high, low + 1)
        cases = [
            (has_low & has_high, constraints.interval(low, high)),
            (has_low & ~has_high, constraints.greater_than(low)),
            (~has_low & has_high, constraints.less_than(high)),
            (~has_low & ~has_high, constraints.real),
        ]
        return sum(jnp.where(applies, method(c, applies, x), 0.0) for applies, c in cases)

    def __call__(self, x: Array) -> Array:
        return self._choose(x, lambda c, ok, x: transforms.biject_to(c)(jnp.where(ok, x, 0.0)))

    def _inverse(self, y: Array) -> Array:
        def inverse(constraint: constraints.Constraint, applies: Array, y: Array) -> Array:
            transform = transforms.biject_to(constraint)
            return transform.inv(jnp.where(applies, y, transform(jnp.zeros_like(y))))

        return self._choose(y, inverse)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        def log_slope(constraint: constraints.Constraint, applies: Array, x: Array) -> Array:
            transform, x = transforms.biject_to(constraint), jnp.where(applies, x, 0.0)
            return transform.log_abs_det_jacobian(x, transform(x))

        return self._choose(x, log_slope)


transforms.biject_to.register(_Between, lambda ends: _BetweenTransform(ends.low, ends.high))
