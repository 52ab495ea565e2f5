"""A generator's parameters as a batch and as a JAX pytree."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from jax import Array
from numpyro.distributions.constraints import Constraint

from numpyro_nac.generators.protocol import GeneratorProtocol
from numpyro_nac.jax_utils.concrete import array_module


class GeneratorBatch(GeneratorProtocol):
    """The part of ``Generator`` that holds its parameters."""

    arg_constraints: ClassVar[Mapping[str, Constraint]] = {}
    is_exact: ClassVar[bool] = False
    """Whether the expansions are closed forms in logs, and not taken from the formula."""
    is_noisy: bool = False
    """Whether whatever may cancel is computed with added noise; see ``rounding``."""

    @property
    def has_inverse(self) -> bool:
        raise NotImplementedError

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The parameters' common shape, less the axes of vector parameters."""
        return np.broadcast_shapes(*self.parameter_batch_shapes().values())

    def with_noise(self, is_noisy: bool = True) -> Self:
        """A copy that adds noise wherever digits may cancel; see ``rounding``."""
        values, fixed = self.tree_flatten()
        fixed = tuple(item for item in fixed if item[0] != "is_noisy")
        return self.tree_unflatten(fixed + (("is_noisy", True),) * is_noisy, values)

    def parameter_batch_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: np.shape(getattr(self, name)) for name in self.arg_constraints}
        return {
            name: shape[: len(shape) - self.arg_constraints[name].event_dim]
            for name, shape in shapes.items()
        }

    def map_parameters(self, function: Callable[[Array, int], object]) -> Self:
        """A copy with ``function(parameter, event_dim)`` for each parameter."""
        values, fixed = self.tree_flatten()
        dims = [constraint.event_dim for constraint in self.arg_constraints.values()]
        return self.tree_unflatten(fixed, list(map(function, values, dims)))

    def broadcast_to(self, shape: tuple[int, ...]) -> Self:
        return self.map_parameters(
            lambda x, dim: array_module(x).broadcast_to(x, shape + np.shape(x)[np.ndim(x) - dim :])
        )

    def member(self, index: tuple[int, ...]) -> Self:
        """One member of a concrete batch."""
        return self.broadcast_to(self.batch_shape).map_parameters(lambda x, _: x[index])

    def tree_flatten(self) -> tuple[list[Any], tuple[tuple[str, object], ...]]:
        others = {*self.arg_constraints, "parameter_labels", "_validates"}
        fixed = [item for item in vars(self).items() if item[0] not in others]
        return [getattr(self, name) for name in self.arg_constraints], tuple(fixed)

    @classmethod
    def tree_unflatten(
        cls, fixed: tuple[tuple[str, object], ...], values: Iterable[object]
    ) -> Self:
        generator = object.__new__(cls)
        vars(generator).update(zip(cls.arg_constraints, values, strict=True), **dict(fixed))
        return generator
