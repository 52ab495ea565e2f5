"""What a generator is: parameters with ranges, and the expansions that the likelihood needs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.concrete import as_float_array, first_index, is_concrete
from numpyro_nac.kernel.layout import Segments
from numpyro_nac.kernel.series import PowerSeries, Series
from numpyro_nac.logspace import Level

Expansion = tuple[Array, Series | PowerSeries]
"""The log of a function's value, and the series of its absolute slope."""


class Requirement(NamedTuple):
    """A condition on a parameter: where it holds, and how to say it."""

    parameter: str
    holds: Any
    text: str


class Generator:
    """An Archimedean generator psi, with a batch of parameters.

    In a tree, the last batch axis runs over the nodes. A subclass gets its constructor, its
    pytree structure and its validation from ``arg_constraints``.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def __init__(self, *args: Any, validate_args: bool | None = None, **kwargs: Any) -> None:
        family, kind = type(self).__name__, inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(n, kind) for n in self.arg_constraints])
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"Call it as {family}{signature}: {error}.") from None
        for name, value in given.items():
            setattr(self, name, as_float_array(value, f"{family}'s {name}"))
        if validate_args is not False:
            self._validate()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The parameters' common shape, less the axes of vector parameters."""
        return np.broadcast_shapes(*self._batch_shapes().values())

    def psi(self, t: ArrayLike) -> Array:
        """The generator, falling from 1 at t = 0 to 0 at infinity."""
        raise NotImplementedError(f"{type(self).__name__} must define psi(self, t).")

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={getattr(self, name)}" for name in self.arg_constraints)
        return f"{type(self).__name__}({values})"

    # The likelihood calls these with parameters shaped (nodes, rows), and never forms t itself.

    def _invert(self, level: Level) -> tuple[Array, Array]:
        """log t and log |dt/du|, for t = psi^-1(u)."""
        raise NotImplementedError

    def _expand_root(self, log_t: Array, order: int) -> Expansion:
        """psi at t, with -psi' to the given order."""
        raise NotImplementedError

    def _expand_edge(self, parent: Any, log_t: Array, order: int) -> Expansion:
        """h = parent.psi^-1 o psi at t, with h' to the given order."""
        raise NotImplementedError

    def _sum_leaves(
        self, leaves: Segments, loglog_u: Array, observed: Array, count: Array
    ) -> tuple[Array, Array]:
        """The log of each node's sum of t over its leaves, and the observed ones' log |dt/du|."""
        present = loglog_u != -jnp.inf
        level = Level.from_loglog(jnp.where(present, loglog_u, 0.0))
        log_t, log_slope = jax.tree.map(leaves.spread, self)._invert(level)
        return (
            leaves.log_sum(jnp.where(present, log_t, -jnp.inf)),
            jnp.sum(jnp.where(observed, log_slope, 0.0), axis=0),
        )

    def _requirements(self, is_pair: bool) -> list[Requirement]:
        """The parameters' ranges, which may be wider for a flat pair than in any other tree."""
        return [
            Requirement(name, constraint(getattr(self, name)), f"in {constraint}")
            for name, constraint in self.arg_constraints.items()
        ]

    def _nesting_requirements(self, parent: Any) -> list[Requirement]:
        """What makes the edge from ``parent`` down to this generator valid."""
        return []

    def _batch_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: np.shape(getattr(self, name)) for name in self.arg_constraints}
        return {
            name: shape[: len(shape) - self.arg_constraints[name].event_dim]
            for name, shape in shapes.items()
        }

    def _map(self, function: Callable[[Any, int], Any]) -> Self:
        """A copy with ``function(parameter, event_dim)`` for each parameter."""
        values, fixed = self._flatten()
        dims = [constraint.event_dim for constraint in self.arg_constraints.values()]
        return self._unflatten(fixed, list(map(function, values, dims)))

    def _validate(self) -> None:
        family, shapes = type(self).__name__, self._batch_shapes()
        try:
            np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise ValueError(
                f"{family}'s parameters have the shapes {shapes}. Make them broadcast together."
            ) from None
        if not is_concrete(self):
            return
        with jax.ensure_compile_time_eval():
            requirements = self._requirements(is_pair=True)
        for name, holds, text in requirements:
            if (index := first_index(~np.asarray(holds))) is not None:
                where = f"[{', '.join(map(str, index))}] (node {index[-1]})" if index else ""
                raise ValueError(
                    f"{family}'s {name}{where} is {np.asarray(getattr(self, name))[index]}. "
                    f"It must be {text}."
                )

    def _flatten(self) -> tuple[list[Any], tuple[tuple[str, Any], ...]]:
        fixed = [item for item in vars(self).items() if item[0] not in self.arg_constraints]
        return [getattr(self, name) for name in self.arg_constraints], tuple(fixed)

    @classmethod
    def _unflatten(cls, fixed: tuple[tuple[str, Any], ...], values: Any) -> Self:
        generator = object.__new__(cls)
        vars(generator).update(zip(cls.arg_constraints, values, strict=True), **dict(fixed))
        return generator
