"""NumPyro constraints for a row of cells, whose columns may each have a different support.

NumPyro's own constraints need every column to have the same kind of ends. Those here allow any mix
of finite and infinite ends, and of continuous and discrete columns.
"""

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
    """Which columns have point masses. Each field has one flag for each column, or one for all."""

    are_discrete: tuple[bool, ...]
    have_cure: tuple[bool, ...]


def column_support(
    low: End, high: End, example: AnyArray | None = None, atoms: Atoms | None = None
) -> constraints.Constraint:
    """Return the elementwise constraint for columns that have these ends and point masses.

    It is one of NumPyro's own where one fits. NumPyro fills masked rows with a point of the
    support, and ``example`` sets that point if the default would not do.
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
    """The storage of the ends, which ``_Between`` and its transform have in common."""

    def __init__(self, low: End, high: End, example: AnyArray | None = None) -> None:
        self.low, self.high, self.example = low, high, example

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.low, self.high, self.example), (("low", "high", "example"), {})


class _Between(_Ends, constraints.Constraint):
    """The constraint low < x < high, where either end may be infinite in any column."""

    def __call__(self, x: Array) -> Mask:
        return (x > self.low) & (x < self.high)

    def feasible_like(self, prototype: ArrayLike) -> AnyArray:
        """Return a point of the support, in the shape of ``prototype``."""
        point = interior_point(self.low, self.high) if self.example is None else self.example
        return point + jnp.zeros(jnp.shape(prototype))


class _WithAtoms(constraints.Constraint):
    """The support of a row in which some columns have point masses.

    A continuous column needs low < x < high, and also allows inf if it has a cure. A discrete
    column allows the integers with low < x <= high.
    """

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
        """Return a point of the support, which is an integer in each discrete column."""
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
    """Raise a helpful error when NumPyro tries to make a site with point masses a latent one."""
    raise NotImplementedError(
        "A discrete or Cure margin has point masses, which no continuous latent site can reach. "
        "Observe the site, and mark its unknown cells with missing=; sample_conditional draws them."
    )


class _BetweenTransform(_Ends, transforms.Transform):
    """The bijection from the real line to ``_Between``, which NumPyro needs for a latent site.

    In each column it is the identity, an exponential or a sigmoid, according to which ends are
    finite.
    """

    @property
    def codomain(self) -> constraints.Constraint:
        return _Between(self.low, self.high)

    def _choose(
        self, x: Array, method: Callable[[constraints.Constraint, Array, Array], Array]
    ) -> Any:
        """Evaluate ``method`` for each of the four kinds of ends, and keep each cell's own result.

        ``method`` gets NumPyro's constraint of that kind, the mask of the cells that have it, and
        x.
        """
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
        """Map values inside the ends back to the real line."""

        def inverse(constraint: constraints.Constraint, applies: Array, y: Array) -> Array:
            """Invert one kind of transform, on a harmless value in the cells of other kinds."""
            transform = transforms.biject_to(constraint)
            return transform.inv(jnp.where(applies, y, transform(jnp.zeros_like(y))))

        return self._choose(y, inverse)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        """Return the log of the transform's absolute derivative at x, for each cell."""

        def log_slope(constraint: constraints.Constraint, applies: Array, x: Array) -> Array:
            """Return the log derivative of one kind of transform, at 0 in other kinds' cells."""
            transform, x = transforms.biject_to(constraint), jnp.where(applies, x, 0.0)
            return transform.log_abs_det_jacobian(x, transform(x))

        return self._choose(x, log_slope)


transforms.biject_to.register(_Between, lambda ends: _BetweenTransform(ends.low, ends.high))
