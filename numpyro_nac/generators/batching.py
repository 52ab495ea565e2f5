"""The storage of a generator's parameters, as a batch of arrays and as a JAX pytree.

``Generator`` calls the numerical code in ``custom`` and ``measures``, and that code has to reshape
and copy generators. It depends only on the base class here, so the imports run one way.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from jax import Array
from numpyro.distributions.constraints import Constraint

from numpyro_nac.generators.protocol import GeneratorProtocol
from numpyro_nac.jax_utils.concrete import array_module


class GeneratorBatch(GeneratorProtocol):
    """The part of ``Generator`` that broadcasts, indexes and flattens its parameters.

    Each parameter is an attribute that is named in ``arg_constraints``. Its last ``event_dim`` axes
    belong to one value, as for a vector of weights, and the axes before them are batch axes. Copies
    are made without calling the constructor, so they are not validated again.
    """

    arg_constraints: ClassVar[Mapping[str, Constraint]] = {}
    """The NumPyro constraint of each parameter, by name, in the constructor's order."""
    is_exact: ClassVar[bool] = False
    """Whether the family's expansions are closed forms in logs, and not derived from a formula."""
    is_noisy: bool = False
    """Whether this copy adds noise to the steps that may lose digits; see ``with_noise``."""

    @property
    def has_inverse(self) -> bool:
        """Whether the family has its own formula for ``psi_inverse``, to start a search from."""
        raise NotImplementedError

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The broadcast shape of the parameters, without the trailing axes of vector parameters."""
        return np.broadcast_shapes(*self.parameter_batch_shapes().values())

    def with_noise(self, is_noisy: bool = True) -> Self:
        """Return a copy that adds noise to every step that may lose digits to cancellation.

        Comparing its results with this generator's estimates their rounding error; see
        ``numerics.rounding``. Pass ``False`` for a copy without the noise.
        """
        values, fixed = self.tree_flatten()
        fixed = tuple(item for item in fixed if item[0] != "is_noisy")
        return self.tree_unflatten(fixed + (("is_noisy", True),) * is_noisy, values)

    def parameter_batch_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return each parameter's own batch shape, before broadcasting, by name."""
        shapes = {name: np.shape(getattr(self, name)) for name in self.arg_constraints}
        return {
            name: shape[: len(shape) - self.arg_constraints[name].event_dim]
            for name, shape in shapes.items()
        }

    def map_parameters(self, function: Callable[[Array, int], object]) -> Self:
        """Return a copy in which each parameter is ``function(parameter, event_dim)``."""
        values, fixed = self.tree_flatten()
        dims = [constraint.event_dim for constraint in self.arg_constraints.values()]
        return self.tree_unflatten(fixed, list(map(function, values, dims)))

    def broadcast_to(self, shape: tuple[int, ...]) -> Self:
        """Return a copy whose parameters all have this batch shape. Concrete ones stay concrete."""
        return self.map_parameters(
            lambda x, dim: array_module(x).broadcast_to(x, shape + np.shape(x)[np.ndim(x) - dim :])
        )

    def member(self, index: tuple[int, ...]) -> Self:
        """Return the single generator at this index of a concrete batch, to show in a message."""
        return self.broadcast_to(self.batch_shape).map_parameters(lambda x, _: x[index])

    def tree_flatten(self) -> tuple[list[Any], tuple[tuple[str, object], ...]]:
        """Split the generator for JAX, into its parameters and its static attributes.

        The labels of the parameters and the record of validation are dropped. They matter only to
        the object that the user built, and must not cause a new compilation.
        """
        others = {*self.arg_constraints, "parameter_labels", "_validates"}
        fixed = [item for item in vars(self).items() if item[0] not in others]
        return [getattr(self, name) for name in self.arg_constraints], tuple(fixed)

    @classmethod
    def tree_unflatten(
        cls, fixed: tuple[tuple[str, object], ...], values: Iterable[object]
    ) -> Self:
        """Rebuild a generator from the results of ``tree_flatten``, without validating it."""
        generator = object.__new__(cls)
        vars(generator).update(zip(cls.arg_constraints, values, strict=True), **dict(fixed))
        return generator
