"""The probabilities of rows as they were recorded, with their censoring and delayed entry.

``NestedArchimedean`` reads and checks the user's arguments, and then hands the computation to a
``CensoredJoint``. An *orthant* is the event that every column lies above a given point, or that
every column lies at or below one.
"""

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
    """A joint distribution together with the way in which its rows were censored.

    It describes one distribution, and not the stack of copies that ``scan`` or ``vmap`` can return.
    Its methods take plain arrays whose shapes the caller has already checked.

    Attributes:
        joint: The distribution of a complete, uncensored row.
        censoring: The masks, the upper ends of intervals, and the entry times.
        batch_shape: The shape of the rows that the parameters and the masks describe.
    """

    joint: Joint
    censoring: Censoring
    batch_shape: tuple[int, ...]
    most_two_sided: int | None
    """The most two-sided cells that a row of data may have, or None if it can have none."""
    most_in_orthant: int
    """The most two-sided cells to allow for in an orthant whose bounds are traced."""
    reports_faults: bool
    """Whether a fault in concrete data gets an error or a warning, and not merely -inf."""

    @property
    def floor(self) -> ArrayLike:
        """Each cell's left-truncation point, or -inf if there is no delayed entry."""
        return -np.inf if self.censoring.entry is None else self.censoring.floor()

    def row_shape(self, value: Array) -> tuple[int, ...]:
        """Return the shape of the rows, once the data are broadcast against the parameters."""
        return np.broadcast_shapes(value.shape[:-1], self.batch_shape)

    def cells(self, value: Array) -> tuple[Cells, Array]:
        """Check the data, and return the cells' bounds and a mask of the rows that are faulty."""
        tree, margins = self.joint.tree, self.joint.margins
        is_bad = find_bad_cells(value, tree, margins, self.censoring, self.reports_faults)
        return row_cells(self.censoring, value, margins), is_bad.any(axis=-1)

    def log_likelihood_and_seen(self, value: Array) -> tuple[Array, Array | None]:
        """Return the logs of the numerator and the denominator of each row's likelihood.

        The denominator is P(all X > entry), the probability that the row is seen at all. It is None
        if there is no entry. A mixture needs the two parts separately, since it must sum each of
        them over its components before it divides.
        """
        cells, is_bad = self.cells(value)
        result = unless(is_bad, -jnp.inf, log_mass(self.joint, cells, self.most_two_sided))
        if self.censoring.entry is None:
            return result, None
        return result, self.log_orthant(self.floor, above=True)

    def log_prob(self, value: Array) -> Array:
        """Return each row's log-likelihood, given its entry. A faulty row gets -inf."""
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
        """Estimate the absolute error that two-sided cells add to each row's ``log_prob``."""
        cells, is_bad = self.cells(value)
        error = log_mass_error(self.joint, cells, self.most_two_sided)
        if self.censoring.has_far_entry(self.joint.survival):
            seen = self.orthant(self.floor, np.inf)
            error += log_mass_error(self.joint, seen, self.most_far(above=True))
        return self._for_all_rows(unless(is_bad, 0.0, error))

    def log_orthant(self, corner: ArrayLike, above: bool) -> Array:
        """Return log P(all X > corner) if ``above`` is true, and else log P(all X <= corner).

        The masks and the entry play no part. A row in which ``corner`` has a NaN gives NaN.
        """
        cells = self.orthant(corner, np.inf) if above else self.orthant(-np.inf, corner)
        result = log_mass(self.joint, cells, self.most_far(above))
        is_nan = ((cells.lower != cells.lower) | (cells.upper != cells.upper)).any(axis=-1)
        return unless(is_nan, jnp.nan, result)

    def conditional_survival(self, value: Array, column: int, times: AnyArray) -> Array:
        """Return P(X[column] > t) at each of ``times``, given all that is known of the row.

        The times run along the result's last axis. A row that is impossible gives NaN.
        """
        cells, is_bad = self.cells(value)
        shape, most = self.row_shape(value), self.most_two_sided
        result = prognosis.survival_given_cells(self.joint, cells, column, times, shape, most)
        return unless(is_bad[..., None], jnp.nan, result)

    def rosenblatt(self, value: Array, at: Array | None = None) -> tuple[Array, Array]:
        """Return each column's conditional CDF, given the row's cells in the columns before it.

        The CDF is evaluated at ``at``, which is ``value`` by default. It is NaN in a missing cell
        and in a faulty row. The second result is, for each column, the log probability of what is
        given, by which a mixture weights its components.
        """
        cells, is_bad = self.cells(value)
        shape, most = self.row_shape(value), self.most_in_rosenblatt(self.most_two_sided)
        at = value if at is None else at
        residuals, log_given = rosenblatt(self.joint, cells, at, self.floor, shape, most)
        is_unknown = is_bad[..., None] | self.censoring.mask("missing")
        return jnp.where(is_unknown, jnp.nan, residuals), log_given

    def orthant(self, lower: ArrayLike, upper: ArrayLike) -> Cells:
        """Return the cells that say lower < X <= upper in every column, with none observed."""
        spread = np.zeros(self.joint.tree.dim)
        return Cells(lower + spread, upper + spread, np.False_)

    def most_far(self, above: bool) -> int | None:
        """Return the most two-sided cells that an orthant can have, or None if it can have none.

        ``above`` is as in ``log_orthant``. A column is two-sided if the orthant bounds it on its
        far side: from below with ``survival=False``, or from above with ``survival=True``.
        """
        count = counts.columns_on_side(self.joint, not above)
        return min(count, self.most_in_orthant) if count else None

    def most_in_rosenblatt(self, known: int | None) -> int | None:
        """Return the most two-sided cells in a row at any step of the Rosenblatt transform.

        At each step the earlier columns keep their data, of which at most ``known`` cells are
        two-sided. The later columns are bounded only by their entry, which may add more such cells.
        None means that there can be none.
        """
        if not self.censoring.has_far_entry(self.joint.survival):
            return known
        return min((known or 0) + (self.most_far(above=True) or 0), self.most_in_orthant)

    def _for_all_rows(self, result: Array) -> Array:
        """Broadcast a result so that it has an element for every row of the batch."""
        return jnp.broadcast_to(result, jnp.broadcast_shapes(result.shape, self.batch_shape))


def unless(is_faulty: Array, filler: float, result: Array) -> Array:
    """Return ``result``, with ``filler`` in the places where ``is_faulty`` is true.

    Unlike ``jnp.where``, it adds no selection to the program if a concrete mask is all false.
    """
    if is_concrete(is_faulty) and not np.any(is_faulty):
        return jnp.broadcast_to(result, np.broadcast_shapes(result.shape, is_faulty.shape))
    return jnp.where(is_faulty, filler, result)
