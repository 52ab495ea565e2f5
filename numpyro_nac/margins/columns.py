"""A margin for each column of a tree."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from numpyro_nac.jax_utils.concrete import array_module, is_concrete, stop_gradient_unless
from numpyro_nac.kernel.layout import map_groups
from numpyro_nac.margins import atoms, inspection, parameters
from numpyro_nac.margins.classes import has_only_library_classes
from numpyro_nac.margins.discrete.reading import check_discrete, is_discrete, make_flattenable
from numpyro_nac.margins.hazard_protocol import HazardMargin
from numpyro_nac.margins.inherited import refuse_stale_tails
from numpyro_nac.margins.inspection import End
from numpyro_nac.margins.quantiles import strictly_inside
from numpyro_nac.margins.sides import Survival, by_side, complement_unless
from numpyro_nac.margins.support import Atoms
from numpyro_nac.margins.times.cured import cured_level, has_cure
from numpyro_nac.tree import Tree, one_each

# Empirical: a program that stacks more margins than this is slower to compile than its pieces.
_MOST_ARGUMENTS = 128

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Margins:
    """One distribution whose last batch axis runs over the columns, or one for each column."""

    joint: Distribution
    """None if the margins are uniform, or are in ``each``."""
    each: tuple[Distribution, ...]
    are_uniform: bool = field(default=False, metadata={"static": True})

    @classmethod
    def from_argument(
        cls, marginal_dist: Distribution | Sequence | Mapping | None, tree: Tree
    ) -> Margins:
        if marginal_dist is None:
            return cls(None, (), are_uniform=True)
        if isinstance(marginal_dist, Sequence | Mapping) and not isinstance(marginal_dist, str):
            each = one_each(marginal_dist, tree.columns, "marginal_dist", "column")
            for column, margin in zip(tree.columns, each, strict=True):
                _check(margin, f"the margin of column {column!r}")
            return cls(None, tuple(map(make_flattenable, each)))
        _check(marginal_dist, "marginal_dist")
        shape = marginal_dist.batch_shape
        if shape and shape[-1] not in (1, tree.dim):
            raise ValueError(
                f"marginal_dist has the batch shape {shape}, but its last axis must run over the "
                f"tree's {tree.dim} columns. Give a parameter for each column; for one value a "
                "row, add that axis, as in scale[:, None]."
            )
        return cls(make_flattenable(marginal_dist), ())

    @property
    def can_flatten(self) -> bool:
        """Whether they can be the argument of a compiled program."""
        margins = () if self.are_uniform else self.each or (self.joint,)
        return len(margins) <= _MOST_ARGUMENTS and all(map(has_only_library_classes, margins))

    @cached_property
    def are_discrete(self) -> np.ndarray:
        """By column; it has one entry if one distribution serves them all."""
        return np.array([is_discrete(margin) for margin in self.each or (self.joint,)])

    @cached_property
    def have_cure(self) -> np.ndarray:
        """The same for a point mass at inf."""
        return np.array([has_cure(margin) for margin in self.each or (self.joint,)])

    @property
    def have_atoms(self) -> bool:
        """Whether any column has a point mass."""
        return bool(self.are_discrete.any() or self.have_cure.any())

    @property
    def point_masses(self) -> Atoms | None:
        flags = (tuple(x.tolist()) for x in (self.are_discrete, self.have_cure))
        return Atoms(*flags) if self.have_atoms else None

    def batch_shapes(self, tree: Tree) -> dict[str, tuple[int, ...]]:
        """The axes before the columns', by the name of what has them."""
        if self.each:
            pairs = zip(tree.columns, self.each, strict=True)
            return {f"the margin of column {c!r}": margin.batch_shape for c, margin in pairs}
        return {} if self.are_uniform else {"marginal_dist": self.joint.batch_shape[:-1]}

    def bounds(self) -> tuple[End, End]:
        """The ends of the range in which each column has mass, which is low < X <= high."""
        return self._ends(atoms.bounds)

    def loglog_level(self, value: Array, survival: Survival) -> Array:
        """log(-log u), for u = P(X > value) if ``survival`` and P(X <= value) if not."""
        if self.are_uniform:
            return jnp.log(-by_side(survival, jnp.log1p(-value), jnp.log(value)))
        if not isinstance(survival, bool):
            return complement_unless(self.loglog_level(value, True), np.array(survival))
        return self.map(partial(atoms.loglog_level, survival=survival), value)

    def quantile(self, loglog_u: Array, survival: Survival) -> Array:
        """The inverse of ``loglog_level``."""
        if self.are_uniform:
            log_u = -jnp.exp(loglog_u)
            return strictly_inside(by_side(survival, -jnp.expm1(log_u), jnp.exp(log_u)), 0.0, 1.0)
        if not isinstance(survival, bool):
            return self.quantile(complement_unless(loglog_u, np.array(survival)), True)
        return self.map(partial(atoms.quantile, survival=survival), loglog_u)

    def log_density(self, value: Array) -> Array:
        return jnp.zeros_like(value) if self.are_uniform else self.map(atoms.log_density, value)

    def level_and_density(self, value: Array, survival: Survival) -> tuple[Array, Array]:
        """``loglog_level`` and ``log_density`` at once."""
        if self.are_uniform:
            return self.loglog_level(value, survival), self.log_density(value)
        if not isinstance(survival, bool):
            level, log_density = self.level_and_density(value, True)
            return complement_unless(level, np.array(survival)), log_density
        return self.map(partial(atoms.level_and_density, survival=survival), value)

    def log_mass(self, start: Array, stop: Array, has_ranges: bool) -> tuple[Array, Array]:
        """``atoms.log_mass`` by column."""
        return self.map(partial(atoms.log_mass, has_ranges=has_ranges), start, stop)

    def are_valid(self, dim: int) -> Array:
        """Whether each column's parameters are in range."""
        if self.are_uniform:
            return jnp.ones(dim, bool)
        return self.map(lambda m, x: atoms.is_valid(m) & x, jnp.ones(dim, bool))

    def refuse_nan(self, tree: Tree, *, has_failed: bool = False) -> None:
        """Report a concrete parameter that is NaN; after a failure, any such attribute."""
        if self.joint is not None:
            parameters.refuse_nan(self.joint, "marginal_dist", has_failed, has_columns=True)
        for column, margin in zip(tree.columns, self.each, strict=False):
            parameters.refuse_nan(margin, f"the margin of column {column!r}", has_failed)

    def with_safe_parameters(self, dim: int) -> Margins:
        """The same, with stand-ins for invalid parameters, or else with no derivatives."""
        if self.are_uniform or not all(map(has_only_library_classes, self.each or (self.joint,))):
            return self
        is_any_valid = self.are_valid(dim).all(axis=-1).any()

        def guard(margin: Distribution) -> Distribution:
            return jax.tree.map(
                partial(stop_gradient_unless, is_any_valid), _replace_invalid_parameters(margin)
            )

        return Margins(self.joint and guard(self.joint), tuple(map(guard, self.each)))

    def map(self, function: Callable[..., T], *values: Array) -> T:
        """``function(margin, *values)`` by column. Margins of one kind are traced just once."""
        if not self.each:
            return function(self.joint, *values)

        def apply(columns: np.ndarray, *own: Array) -> T:
            if len(columns) == 1:
                found = function(self.each[columns[0]], *(x[..., 0] for x in own))
                return jax.tree.map(lambda x: x[..., None], found)
            stacked = jax.tree.map(lambda *x: jnp.stack(x), *(self.each[c] for c in columns))
            return jax.vmap(function, in_axes=(0, *(-1,) * len(own)), out_axes=-1)(stacked, *own)

        kinds: list[object] = []
        labels = []
        for margin in self.each:
            kind = _kind(margin)
            if kind not in kinds:
                kinds.append(kind)
            labels.append(kinds.index(kind))
        return map_groups(np.array(labels), apply, *values)

    def _ends(self, of_margin: Callable[[Distribution], tuple[End, End]]) -> tuple[End, End]:
        if not self.each:
            return (0.0, 1.0) if self.are_uniform else of_margin(self.joint)
        low, high = (
            array_module(ends).stack(array_module(ends).broadcast_arrays(*ends), axis=-1)
            for ends in zip(*map(of_margin, self.each), strict=True)
        )
        return low, high


def _check(margin: Distribution, label: str) -> None:
    parameters.refuse_containers(margin, label)
    if is_discrete(margin):
        check_discrete(margin, label)
        return
    inspection.check_margin(margin, label)
    refuse_stale_tails(margin, label)
    if has_cure(margin):
        jax.eval_shape(lambda: cured_level(margin))  # raises if its mass at inf is not known


def _replace_invalid_parameters(margin: Distribution) -> Distribution:
    """A margin whose traced parameters are harmless where they are invalid."""
    if isinstance(margin, HazardMargin):
        return margin.with_safe_parameters(_replace_invalid_parameters)
    if is_discrete(margin):  # whose law has its own
        return margin
    is_valid = inspection.has_valid_parameters(margin)

    def of_part(x: Array | HazardMargin) -> Array | Distribution:
        if isinstance(x, HazardMargin):
            return _replace_invalid_parameters(x)
        if not is_concrete(x) and x.shape == margin.batch_shape:
            return jnp.where(is_valid, x, 1.0)
        return x

    return jax.tree.map(of_part, margin, is_leaf=lambda x: isinstance(x, HazardMargin))


def _kind(margin: Distribution) -> object:
    """Equal for margins that can be stacked. A user's class may not survive being flattened."""
    if not has_only_library_classes(margin):
        return object()
    leaves, structure = jax.tree.flatten(margin)
    return structure, [np.shape(leaf) for leaf in leaves]
