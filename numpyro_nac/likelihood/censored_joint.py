"""A joint distribution with its masks and entry: the probabilities of rows as they were seen."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.censoring.masks import Cells, Censoring
from numpyro_nac.censoring.point_masses import row_cells
from numpyro_nac.censoring.values import find_bad_cells
from numpyro_nac.jax_utils.concrete import AnyArray, is_concrete
from numpyro_nac.likelihood import prognosis
from numpyro_nac.likelihood.independent import is_product_of_masses, log_product_of_masses
from numpyro_nac.likelihood.intervals import counts
from numpyro_nac.likelihood.joint import Joint, log_mass, log_mass_error
from numpyro_nac.likelihood.rosenblatt import rosenblatt


class CensoredJoint(NamedTuple):
    """One unstacked distribution. Its methods take plain arrays whose shapes have been checked."""

    joint: Joint
    censoring: Censoring
    batch_shape: tuple[int, ...]
    most_two_sided: int | None
    """A bound on a row's two-sided cells; None if there can be none."""
    most_in_orthant: int
    complains: bool
    """Whether faults in concrete values are reported."""

    @property
    def floor(self) -> ArrayLike:
        """Each cell's left-truncation point."""
        return -np.inf if self.censoring.entry is None else self.censoring.floor()

    def row_shape(self, value: Array) -> tuple[int, ...]:
        return np.broadcast_shapes(value.shape[:-1], self.batch_shape)

    def cells(self, value: Array) -> tuple[Cells, Array]:
        """What is known of each cell, and the rows that are faulty."""
        tree, margins = self.joint.tree, self.joint.margins
        is_bad = find_bad_cells(value, tree, margins, self.censoring, self.complains)
        return row_cells(self.censoring, value, margins), is_bad.any(axis=-1)

    def log_likelihood_and_seen(self, value: Array) -> tuple[Array, Array | None]:
        """The likelihood before its division by P(all X > entry), and that, given an entry."""
        cells, is_bad = self.cells(value)
        result = unless(is_bad, -jnp.inf, log_mass(self.joint, cells, self.most_two_sided))
        if self.censoring.entry is None:
            return result, None
        return result, self.log_orthant(self.floor, above=True)

    def log_prob(self, value: Array) -> Array:
        cells, is_bad = self.cells(value)
        if is_product_of_masses(self.joint, self.censoring):
            result = log_product_of_masses(self.joint, value, self.censoring.mask("missing"))
        else:
            result = log_mass(self.joint, cells, self.most_two_sided)
        if self.censoring.entry is not None:  # left truncation: divide by P(all X > entry)
            log_seen = self.log_orthant(self.floor, above=True)
            result, is_bad = result - log_seen, is_bad | (log_seen == -jnp.inf)
        return self._for_all_rows(unless(is_bad, -jnp.inf, result))

    def log_prob_error(self, value: Array) -> Array:
        cells, is_bad = self.cells(value)
        error = log_mass_error(self.joint, cells, self.most_two_sided)
        if self.censoring.has_far_entry(self.joint.survival):
            seen = self.orthant(self.floor, np.inf)
            error += log_mass_error(self.joint, seen, self.most_far(above=True))
        return self._for_all_rows(unless(is_bad, 0.0, error))

    def log_orthant(self, corner: ArrayLike, above: bool) -> Array:
        """log P(all X > corner) or log P(all X <= corner), whatever the masks and the entry."""
        cells = self.orthant(corner, np.inf) if above else self.orthant(-np.inf, corner)
        result = log_mass(self.joint, cells, self.most_far(above))
        is_nan = ((cells.lower != cells.lower) | (cells.upper != cells.upper)).any(axis=-1)
        return unless(is_nan, jnp.nan, result)

    def conditional_survival(self, value: Array, column: int, times: AnyArray) -> Array:
        """It is NaN in a row that is impossible."""
        cells, is_bad = self.cells(value)
        shape, most = self.row_shape(value), self.most_two_sided
        result = prognosis.survival_given_cells(self.joint, cells, column, times, shape, most)
        return unless(is_bad[..., None], jnp.nan, result)

    def rosenblatt(self, value: Array, at: Array | None = None) -> tuple[Array, Array]:
        """P(X <= at) for each column, given ``value`` in those before it, and that log mass."""
        cells, is_bad = self.cells(value)
        shape, most = self.row_shape(value), self.most_in_rosenblatt(self.most_two_sided)
        at = value if at is None else at
        residuals, log_given = rosenblatt(self.joint, cells, at, self.floor, shape, most)
        is_unknown = is_bad[..., None] | self.censoring.mask("missing")
        return jnp.where(is_unknown, jnp.nan, residuals), log_given

    def orthant(self, lower: ArrayLike, upper: ArrayLike) -> Cells:
        spread = np.zeros(self.joint.tree.dim)
        return Cells(lower + spread, upper + spread, np.False_)

    def most_far(self, above: bool) -> int | None:
        """A bound on the two-sided cells of an orthant; None if there can be none."""
        count = counts.columns_on_side(self.joint, not above)
        return min(count, self.most_in_orthant) if count else None

    def most_in_rosenblatt(self, known: int | None) -> int | None:
        """A bound for a row whose first cells are known, and whose others are above their entry."""
        if not self.censoring.has_far_entry(self.joint.survival):
            return known
        return min((known or 0) + (self.most_far(above=True) or 0), self.most_in_orthant)

    def _for_all_rows(self, result: Array) -> Array:
        return jnp.broadcast_to(result, jnp.broadcast_shapes(result.shape, self.batch_shape))


def unless(is_faulty: Array, filler: float, result: Array) -> Array:
    """``where``, which costs nothing if it is known that nothing is faulty."""
    if is_concrete(is_faulty) and not np.any(is_faulty):
        return jnp.broadcast_to(result, np.broadcast_shapes(result.shape, is_faulty.shape))
    return jnp.where(is_faulty, filler, result)
