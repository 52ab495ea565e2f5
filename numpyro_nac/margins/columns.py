"""The margins of all of a tree's columns, behind one interface that works on whole rows."""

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

# A program that takes more margins than this as arguments is slower to compile than its separate
# pieces are. The number is empirical.
_MOST_ARGUMENTS = 128

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Margins:
    """The user's ``marginal_dist`` argument, checked and ready to evaluate on rows.

    It is one of three things: a single distribution whose last batch axis runs over the columns, a
    distribution for each column, or uniform margins. The methods hide the difference. Their arrays
    have the columns on the last axis.
    """

    joint: Distribution
    """The one distribution for all columns, or None if the margins are uniform or in ``each``."""
    each: tuple[Distribution, ...]
    """A distribution for each column, or an empty tuple."""
    are_uniform: bool = field(default=False, metadata={"static": True})

    @classmethod
    def from_argument(
        cls, marginal_dist: Distribution | Sequence | Mapping | None, tree: Tree
    ) -> Margins:
        """Check the user's ``marginal_dist`` against the tree, and raise if it is unusable."""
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
        """Whether these margins can be flattened, and so be passed to a compiled program."""
        margins = () if self.are_uniform else self.each or (self.joint,)
        return len(margins) <= _MOST_ARGUMENTS and all(map(has_only_library_classes, margins))

    @cached_property
    def are_discrete(self) -> np.ndarray:
        """Whether each column is discrete. There is one entry if one distribution serves all."""
        return np.array([is_discrete(margin) for margin in self.each or (self.joint,)])

    @cached_property
    def have_cure(self) -> np.ndarray:
        """Whether each column has a point mass at inf, laid out as ``are_discrete`` is."""
        return np.array([has_cure(margin) for margin in self.each or (self.joint,)])

    @property
    def have_atoms(self) -> bool:
        """Whether any column has a point mass."""
        return bool(self.are_discrete.any() or self.have_cure.any())

    @property
    def point_masses(self) -> Atoms | None:
        """Which columns have point masses, in the form that the support takes, or None."""
        flags = (tuple(x.tolist()) for x in (self.are_discrete, self.have_cure))
        return Atoms(*flags) if self.have_atoms else None

    def batch_shapes(self, tree: Tree) -> dict[str, tuple[int, ...]]:
        """Return the margins' batch shapes without the columns' axis, by a name for messages."""
        if self.each:
            pairs = zip(tree.columns, self.each, strict=True)
            return {f"the margin of column {c!r}": margin.batch_shape for c, margin in pairs}
        return {} if self.are_uniform else {"marginal_dist": self.joint.batch_shape[:-1]}

    def bounds(self) -> tuple[End, End]:
        """Return each column's ends of the range low < X <= high that holds its probability."""
        return self._ends(atoms.bounds)

    def loglog_level(self, value: Array, survival: Survival) -> Array:
        """Return each cell's log(-log u), with u = P(X > value) if ``survival``, else the CDF."""
        if self.are_uniform:
            return jnp.log(-by_side(survival, jnp.log1p(-value), jnp.log(value)))
        if not isinstance(survival, bool):
            return complement_unless(self.loglog_level(value, True), np.array(survival))
        return self.map(partial(atoms.loglog_level, survival=survival), value)

    def quantile(self, loglog_u: Array, survival: Survival) -> Array:
        """Convert each cell's log(-log u) to a value, which inverts ``loglog_level``."""
        if self.are_uniform:
            log_u = -jnp.exp(loglog_u)
            return strictly_inside(by_side(survival, -jnp.expm1(log_u), jnp.exp(log_u)), 0.0, 1.0)
        if not isinstance(survival, bool):
            return self.quantile(complement_unless(loglog_u, np.array(survival)), True)
        return self.map(partial(atoms.quantile, survival=survival), loglog_u)

    def log_density(self, value: Array) -> Array:
        """Return each cell's marginal log density, which is 0 in a uniform or discrete column."""
        return jnp.zeros_like(value) if self.are_uniform else self.map(atoms.log_density, value)

    def level_and_density(self, value: Array, survival: Survival) -> tuple[Array, Array]:
        """Return ``loglog_level`` and ``log_density`` together, which is cheaper for a hazard."""
        if self.are_uniform:
            return self.loglog_level(value, survival), self.log_density(value)
        if not isinstance(survival, bool):
            level, log_density = self.level_and_density(value, True)
            return complement_unless(level, np.array(survival)), log_density
        return self.map(partial(atoms.level_and_density, survival=survival), value)

    def log_mass(self, start: Array, stop: Array, has_ranges: bool) -> tuple[Array, Array]:
        """Return each cell's log P(start < X <= stop) and its error; see ``atoms.log_mass``."""
        return self.map(partial(atoms.log_mass, has_ranges=has_ranges), start, stop)

    def are_valid(self, dim: int) -> Array:
        """Return whether each column's parameters are in range, with any batch axes in front."""
        if self.are_uniform:
            return jnp.ones(dim, bool)
        return self.map(lambda m, x: atoms.is_valid(m) & x, jnp.ones(dim, bool))

    def refuse_nan(self, tree: Tree, *, has_failed: bool = False) -> None:
        """Raise or warn if a concrete parameter of a margin is NaN, or is wrongly infinite.

        Pass ``has_failed`` once a likelihood has come out as NaN. Every numeric attribute of the
        margins is then searched for the cause, and not only their declared parameters.
        """
        if self.joint is not None:
            parameters.refuse_nan(self.joint, "marginal_dist", has_failed, has_columns=True)
        for column, margin in zip(tree.columns, self.each, strict=False):
            parameters.refuse_nan(margin, f"the margin of column {column!r}", has_failed)

    def with_safe_parameters(self, dim: int) -> Margins:
        """Return a copy whose invalid parameters cannot send NaN into a gradient.

        A row with invalid parameters gets a log-likelihood of -inf, but its margins are still
        evaluated. So invalid values are replaced with harmless ones, and if no row is valid, the
        parameters lose their derivatives. Margins that hold a user's class are returned unchanged.
        """
        if self.are_uniform or not all(map(has_only_library_classes, self.each or (self.joint,))):
            return self
        is_any_valid = self.are_valid(dim).all(axis=-1).any()

        def guard(margin: Distribution) -> Distribution:
            """Replace one margin's invalid parameters, and stop its gradient if no row is valid."""
            return jax.tree.map(
                partial(stop_gradient_unless, is_any_valid), _replace_invalid_parameters(margin)
            )

        return Margins(self.joint and guard(self.joint), tuple(map(guard, self.each)))

    def map(self, function: Callable[..., T], *values: Array) -> T:
        """Call ``function(margin, *values)`` for each column, and join the results by column.

        Margins of the same structure are stacked and vectorised, so that each is traced only once.
        """
        if not self.each:
            return function(self.joint, *values)

        def apply(columns: np.ndarray, *own: Array) -> T:
            """Call the function on these columns, whose margins all have the same structure."""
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
        """Collect the lower and upper ends that ``of_margin`` gives, into arrays by column."""
        if not self.each:
            return (0.0, 1.0) if self.are_uniform else of_margin(self.joint)
        low, high = (
            array_module(ends).stack(array_module(ends).broadcast_arrays(*ends), axis=-1)
            for ends in zip(*map(of_margin, self.each), strict=True)
        )
        return low, high


def _check(margin: Distribution, label: str) -> None:
    """Raise unless the distribution can be used as a margin. ``label`` names it in the message."""
    parameters.refuse_containers(margin, label)
    if is_discrete(margin):
        check_discrete(margin, label)
        return
    inspection.check_margin(margin, label)
    refuse_stale_tails(margin, label)
    if has_cure(margin):
        jax.eval_shape(lambda: cured_level(margin))  # raises if its mass at inf is not known


def _replace_invalid_parameters(margin: Distribution) -> Distribution:
    """Return a copy of a margin with harmless values in place of its invalid traced parameters."""
    if isinstance(margin, HazardMargin):
        return margin.with_safe_parameters(_replace_invalid_parameters)
    # A discrete margin's parameters are replaced when it is converted to a Law.
    if is_discrete(margin):
        return margin
    is_valid = inspection.has_valid_parameters(margin)

    def of_part(x: Array | HazardMargin) -> Array | Distribution:
        """Make one leaf of the margin safe: a traced parameter, or a time margin inside it."""
        if isinstance(x, HazardMargin):
            return _replace_invalid_parameters(x)
        if not is_concrete(x) and x.shape == margin.batch_shape:
            return jnp.where(is_valid, x, 1.0)
        return x

    return jax.tree.map(of_part, margin, is_leaf=lambda x: isinstance(x, HazardMargin))


def _kind(margin: Distribution) -> object:
    """Return a key that is equal for margins that can be stacked into one.

    A margin with a user's class gets a key of its own, since it may not survive being flattened.
    """
    if not has_only_library_classes(margin):
        return object()
    leaves, structure = jax.tree.flatten(margin)
    return structure, [np.shape(leaf) for leaf in leaves]
