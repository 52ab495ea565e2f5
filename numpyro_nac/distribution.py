"""The nested Archimedean distribution."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape

from numpyro_nac import limits
from numpyro_nac.censoring import Cells, Censoring
from numpyro_nac.concrete import is_concrete
from numpyro_nac.generators import nesting
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.likelihood import MOST_TWO_SIDED, Joint, log_mass, refuse_too_many_corners
from numpyro_nac.margins.columns import Margins
from numpyro_nac.tree import Tree, require_tree
from numpyro_nac.values import as_rows_of, find_bad_cells

# Up to this many columns, traced masks simply pay for every corner.
_FEW_COLUMNS = 4


class NestedArchimedean(Distribution):
    """Columns joined by a nested Archimedean copula, with an exact censored likelihood.

    Masks are per cell, broadcast to ``(..., dim)``, and true means censored. They always speak of
    ``value``'s own scale, whatever ``survival`` is.

    Args:
        tree: Which columns belong together.
        generator: One generator whose last batch axis runs over the nodes, or a sequence in node
            order, or a mapping by node name.
        marginal_dist: One distribution whose last batch axis runs over the columns, or a sequence
            in column order, or a mapping by column name. None means uniform margins.
        survival: Couple the margins' survival functions, not their CDFs.
        right_censored: X > value.
        left_censored: X <= value.
        interval_censored: value < X <= upper.
        upper: The upper ends of the intervals.
        missing: Nothing is known of the cell, whatever it holds.
        entry: The row was only seen because every X > entry.
        max_two_sided: The most cells in a row that are interval-censored, or censored against the
            copula's natural side (which is right if ``survival``, and left if not). It is needed
            only if those masks are traced, as in a minibatch.
        validate_args: Whether to report faults in concrete input. They give -inf either way.

    >>> from numpyro_nac import Clayton, Tree
    >>> copula = NestedArchimedean(Tree([[0, 1], [2, 3, 4]]), Clayton([1.0, 2.0, 4.0]))
    >>> round(float(copula.log_prob([0.2, 0.3, 0.5, 0.6, 0.7])), 6)
    1.486879
    """

    # ``vmap`` and ``scan`` stack every array of a distribution; ``_copies`` takes on those axes.
    pytree_data_fields = ("_generators", "_margins", "_censoring", "_copies")
    pytree_aux_fields = ("tree", "survival", "_most_two_sided", "_row_shape")

    def __init__(
        self,
        tree: Tree,
        generator: Any,
        marginal_dist: Any = None,
        *,
        survival: bool = False,
        right_censored: ArrayLike | None = None,
        left_censored: ArrayLike | None = None,
        interval_censored: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        missing: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        max_two_sided: int | None = None,
        validate_args: bool | None = None,
    ) -> None:
        require_tree(tree)
        if not isinstance(survival, bool | np.bool_):
            raise TypeError(f"survival is {survival!r:.80}. Pass True or False, for all columns.")
        limits.refuse_large_tree(tree)
        if not jax.config.jax_enable_x64:
            warnings.warn(
                "JAX is computing in float32, so log_prob has about three digits. "
                "Call numpyro.enable_x64() at the start of your program.",
                stacklevel=1,  # one place, so that Python shows it once
            )
        self.tree, self.survival = tree, bool(survival)
        self._generators = NodeGenerators.from_argument(generator, tree)
        self._margins = Margins.from_argument(marginal_dist, tree)
        self._censoring = Censoring.from_arguments(
            tree,
            right_censored=right_censored,
            left_censored=left_censored,
            interval_censored=interval_censored,
            missing=missing,
            upper=upper,
            entry=entry,
        )
        self._copies = np.zeros(())
        self._row_shape = self._broadcast_rows()
        nesting.refuse_invalid_families(tree, self._generators)
        super().__init__(self._row_shape, (tree.dim,), validate_args=validate_args)
        self._most_two_sided = self._count_two_sided(max_two_sided)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return self._margins.support()

    @property
    def has_rsample(self) -> bool:
        return False

    def validate_args(self, strict: bool = True) -> None:
        """Raise for parameters that are out of range or do not nest, and for faulty masks."""
        if strict and not is_concrete(self._generators, self._censoring):
            raise RuntimeError("Cannot validate arguments inside jitted code.")
        nesting.refuse_invalid(self.tree, self._generators)
        self._censoring.refuse_bad_masks(self.tree)

    def log_prob(self, value: ArrayLike) -> Array:
        """The censored log-likelihood of each row."""
        return self._for_each_copy(NestedArchimedean._log_prob, value)

    def log_cdf(self, value: ArrayLike) -> Array:
        """log P(all X <= value), whatever the masks and the entry. A cell of inf is left out."""
        return self._for_each_copy(lambda d, x: d._log_orthant(-np.inf, x, d.survival), value)

    def cdf(self, value: ArrayLike) -> Array:
        """P(all X <= value)."""
        return jnp.exp(self.log_cdf(value))

    def log_survival(self, value: ArrayLike) -> Array:
        """log P(all X > value), whatever the masks and the entry. A cell of -inf is left out."""
        return self._for_each_copy(lambda d, x: d._log_orthant(x, np.inf, not d.survival), value)

    @property
    def _joint(self) -> Joint:
        return Joint(self.tree, self._generators, self._margins, self.survival)

    def _log_prob(self, value: Any) -> Array:
        censoring = self._censoring
        is_bad = find_bad_cells(value, self.tree, self._margins, censoring, self._validate_args)
        result = log_mass(self._joint, censoring.cells(value), self._most_two_sided)
        if censoring.entry is not None:
            log_seen = self._log_orthant(censoring.floor(), np.inf, not self.survival)
            is_bad = is_bad | (log_seen == -jnp.inf)[..., None]
            result = result - log_seen
        result = jnp.where(jnp.any(is_bad, axis=-1), -jnp.inf, result)
        return jnp.broadcast_to(result, jnp.broadcast_shapes(result.shape, self._row_shape))

    def _log_orthant(self, lower: Any, upper: Any, is_two_sided: bool) -> Array:
        spread = np.zeros(self.tree.dim)
        cells = Cells(lower + spread, upper + spread, np.False_)
        result = log_mass(self._joint, cells, self.tree.dim if is_two_sided else 0)
        is_nan = jnp.any((cells.lower != cells.lower) | (cells.upper != cells.upper), axis=-1)
        return jnp.where(is_nan, jnp.nan, result)

    def _for_each_copy(self, method: Callable[[Any, Any], Array], value: Any) -> Array:
        """``method(self, value)``, mapped over the axes along which copies of self are stacked."""
        copies = np.shape(self._copies)
        value = as_rows_of(value, self.tree, copies + self._row_shape)
        if not copies:
            return method(self, value)
        rows = len(self._row_shape)
        shape = jnp.broadcast_shapes(value.shape[:-1], copies + self._row_shape)
        axis = len(shape) - rows - len(copies)
        stacked = jax.tree.map(lambda x: jnp.broadcast_to(x, (shape[axis], *x.shape[1:])), self)
        return jax.vmap(lambda one, x: one._for_each_copy(method, x), (0, axis), axis)(
            stacked, jnp.broadcast_to(value, (*shape, self.tree.dim))
        )

    def _broadcast_rows(self) -> tuple[int, ...]:
        shapes = {"generator": self._generators.batch_shape}
        shapes |= self._margins.batch_shapes(self.tree) | self._censoring.batch_shapes()
        try:
            return np.broadcast_shapes(*set(shapes.values()))
        except ValueError:
            names = {shape: name for name, shape in reversed(shapes.items()) if shape}
            found = ", and ".join(f"{name} is for {shape}" for shape, name in names.items())
            raise ValueError(f"The rows disagree: {found}. Give them the same rows.") from None

    def _count_two_sided(self, stated: int | None) -> int:
        """A bound on a row's two-sided cells, which still holds once the masks are traced."""
        if stated is not None and not (isinstance(stated, Integral) and stated >= 0):
            raise ValueError(f"max_two_sided is {stated!r}. Pass a whole number, from 0.")
        mask = self._censoring.may_be_two_sided(self.survival)
        if is_concrete(mask):
            found = int(np.max(np.sum(mask | np.zeros(self.tree.dim, bool), axis=-1), initial=0))
            if self.survival or (self._censoring.upper is None and self._censoring.entry is None):
                refuse_too_many_corners(found, self.survival)
            return found if stated is None or not found else max(min(stated, found), 1)
        if stated is None and self.tree.dim > _FEW_COLUMNS:
            natural = "right" if self.survival else "left"
            raise ValueError(
                f"With survival={self.survival}, each censored cell that is not {natural}-censored "
                "doubles its row's cost, and traced masks hide how many there are. Pass "
                f"max_two_sided=k, the most such cells in any row (up to {MOST_TWO_SIDED}). For "
                "right-censored times, survival=True needs none."
            )
        count = self.tree.dim if stated is None else min(stated, self.tree.dim)
        refuse_too_many_corners(count, self.survival)
        return count


@promote_batch_shape.register(NestedArchimedean)
def _promote_batch_shape(stacked: NestedArchimedean) -> NestedArchimedean:
    promoted = copy.copy(stacked)
    promoted._batch_shape = np.shape(stacked._copies) + stacked._row_shape
    return promoted
