"""The probability of further events in rows of which something is already known.

An *event* here is the row's own ``Cells`` with some of them narrowed: a lower bound is raised, or
a censored cell is observed. Its probability given the row, or its density, is the likelihood of the
narrowed cells over that of the original ones. The predictions ask only for such ratios, so the same
code serves a single tree and a mixture.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.censoring.masks import Cells
from numpyro_nac.jax_utils.concrete import AnyArray
from numpyro_nac.jax_utils.eager import EagerJit
from numpyro_nac.likelihood.censored_joint import CensoredJoint
from numpyro_nac.likelihood.joint import Joint, log_mass_and_failures
from numpyro_nac.margins.atoms import largest_time
from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.kinks import column_kinks

# Roughly how many likelihoods a prediction evaluates for each row.
_LIKELIHOODS_A_ROW = 100

RaisedColumns: TypeAlias = Sequence[Sequence[int]]
"""For each kind of event that a prediction uses, the columns whose lower bounds it raises."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TreeLikelihood:
    """One tree's log-likelihood as a function of the cells, in a form that ``jit`` can take."""

    joint: Joint
    most_two_sided: int | None = field(metadata={"static": True})

    @classmethod
    def for_events(cls, censored: CensoredJoint, raised: RaisedColumns) -> TreeLikelihood:
        """Build it for events that each raise the lower bounds of one of these sets of columns.

        Without ``survival``, a lower bound makes a cell two-sided, so the bound on their number
        must allow for it.
        """
        joint, most = censored.joint, censored.most_two_sided
        sides = np.broadcast_to(joint.survival, joint.tree.dim)
        if added := max(sum(not sides[column] for column in columns) for columns in raised):
            most = min((most or 0) + added, joint.tree.dim)
        return cls(joint, most)

    def __call__(self, cells: Cells) -> Array:
        """Return each row's log-likelihood, which is NaN if it has lost its digits."""
        return log_mass_and_failures(self.joint, cells, self.most_two_sided)[0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ConditionedRows:
    """Rows as they were seen, with the likelihood that gives the chances of events in them.

    The methods that build events take points shaped ``(points, *rows)``, and return cells shaped
    ``(points, *rows, columns)``.
    """

    log_likelihood: Callable[[Cells], Array]
    """A ``TreeLikelihood``, or a mixture's counterpart."""
    margins: Margins
    cells: Cells
    is_faulty: AnyArray
    """The rows whose values contradict their masks or their margins."""
    shape: tuple[int, ...] = field(metadata={"static": True})
    """The shape of the rows."""
    dim: int = field(metadata={"static": True})

    def predict(self, step: EagerJit, points: AnyArray, *columns: object) -> Array:
        """Run a prediction at ``points``, such as times, which lie along their last axis.

        ``step(rows, points, *columns)`` gets the points on a first axis. It returns its results in
        the same layout, and the log-likelihood of the rows. Here the results go back on the last
        axis, followed by one more entry, which is 1 if the row is possible and 0 if not. A caller
        can thus tell a row with no answer from a computation that failed, as both give NaN.
        """
        points = jnp.asarray(points, float)
        points = jnp.moveaxis(jnp.broadcast_to(points, (*self.shape, points.shape[-1])), -1, 0)
        if not points.size:
            return jnp.ones((*self.shape, len(points) + 1))
        if self.margins.can_flatten:
            work = math.prod(self.shape) * self.dim * _LIKELIHOODS_A_ROW
            results, log_likelihood = step(self, points, *columns, cells=work)
        else:  # a user's margin cannot be an argument of a compiled program
            results, log_likelihood = jax.jit(lambda x: step.function(self, x, *columns))(points)
        is_possible = (log_likelihood != -jnp.inf) & ~self.is_faulty
        is_defined = is_possible & jnp.isfinite(log_likelihood) & ~jnp.isnan(points)
        results = jnp.where(is_defined, results, jnp.nan)
        return jnp.moveaxis(jnp.concatenate([results, is_possible[None]]), 0, -1)

    def of_column(self, array: ArrayLike, column: int) -> Array:
        """Take one column from an array that broadcasts against the cells."""
        return jnp.broadcast_to(array, (*self.shape, self.dim))[..., column]

    def is_observed(self, column: int) -> Array:
        """Return, for each row, whether the column's value is known exactly."""
        return self.of_column(self.cells.observed, column)

    def support(self, column: int) -> tuple[Array, Array]:
        """Return the ends of the support of the column's margin, for each row."""
        low, high = (jnp.asarray(end, float) for end in self.margins.bounds())
        return self.of_column(low, column), self.of_column(high, column)

    def value_range(self, column: int) -> tuple[Array, Array]:
        """Return the least and the greatest value that the column can have, given each row."""
        low, high = self.support(column)
        lower, upper = (self.of_column(jnp.asarray(end, float), column) for end in self.cells[:2])
        return jnp.where(lower > low, lower, low), jnp.where(upper < high, upper, high)

    def kinks(self, column: int) -> Array:
        """Return the points at which the column's hazard is not smooth, on a first axis."""
        return column_kinks(self.margins, column, self.shape, self.dim)

    def exceeding(self, columns: Sequence[int], points: Array, event: Cells | None = None) -> Cells:
        """Build the events that all these columns exceed each point, and that ``event`` holds.

        Observed cells are left as they are, so the caller must compare those with the points.
        """
        lower, upper, observed = self.cells if event is None else event
        is_raised = np.isin(np.arange(self.dim), columns) & ~observed & (points[..., None] > lower)
        return Cells(jnp.where(is_raised, points[..., None], lower), upper, observed)

    def cured(self, column: int) -> Cells:
        """Build the one event that the column is inf, which is impossible without a cure."""
        has_cure = np.broadcast_to(self.margins.have_cure, self.dim)[column]
        bound = jnp.full((1, *self.shape), largest_time() if has_cure else jnp.inf, float)
        return self.exceeding([column], bound)

    def observing(self, column: int, points: Array, is_used: ArrayLike = True) -> Cells:
        """Build the events that the column equals each point, whose ratios are densities.

        Where ``is_used`` is false, the row is left as it is.
        """
        is_set = (np.arange(self.dim) == column) & jnp.asarray(is_used)[..., None]
        lower, upper = (jnp.where(is_set, points[..., None], end) for end in self.cells[:2])
        return Cells(lower, upper, self.cells.observed | is_set)

    def log_ratios(self, *events: Cells) -> tuple[Array, list[Array]]:
        """Return the rows' log-likelihood, and each event's log probability given its row.

        All go through the likelihood in one call, so that it is compiled only once.
        """
        full = (*self.shape, self.dim)
        counts = [1, *(len(event.lower) for event in events)]
        lower, upper, observed = (
            jnp.concatenate(
                [jnp.broadcast_to(x, (n, *full)) for x, n in zip(arrays, counts, strict=True)]
            )
            for arrays in zip(self.cells, *events, strict=True)
        )
        found = self.log_likelihood(Cells(lower, upper, observed))
        log_ratios = found[1:] - jnp.where(jnp.isfinite(found[0]), found[0], 0.0)
        return found[0], jnp.split(log_ratios, np.cumsum(counts[1:-1], dtype=int))


def condition_on(
    censored: CensoredJoint, value: Array, log_likelihood: Callable[[Cells], Array]
) -> ConditionedRows:
    """Read ``value`` through the masks and margins of ``censored``, ready for predictions."""
    cells, is_faulty = censored.cells(value)
    joint, shape = censored.joint, censored.row_shape(value)
    return ConditionedRows(log_likelihood, joint.margins, cells, is_faulty, shape, joint.tree.dim)
