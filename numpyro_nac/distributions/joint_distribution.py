"""The interface that ``NestedArchimedean`` and ``Mixture`` have in common.

Each public method reads and checks its arguments, and then hands the work to a hook that the
subclass defines. A distribution that ``vmap`` or ``scan`` has stacked holds many *copies*, such as
one for each posterior draw. The hooks see one copy at a time; see ``stacked.py``.

The functions after the class give the rest of the package what it needs beyond the public methods.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NoReturn, Protocol, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions.batch_util import promote_batch_shape

from numpyro_nac.arrays.containers import masked_cells
from numpyro_nac.distributions import query_arguments as arguments
from numpyro_nac.distributions import stacked as copies
from numpyro_nac.jax_utils.concrete import (
    AnyArray,
    as_float_array,
    first_index,
    is_concrete,
    where,
)
from numpyro_nac.jax_utils.eager import EagerJit, without_gradient
from numpyro_nac.likelihood.prognosis.conditional_quantile import conditional_quantile
from numpyro_nac.likelihood.prognosis.conditioned_rows import ConditionedRows, RaisedColumns
from numpyro_nac.likelihood.prognosis.incidence import cumulative_incidence
from numpyro_nac.likelihood.prognosis.restricted_mean import restricted_mean
from numpyro_nac.sampling.rows import refuse_failed
from numpyro_nac.tree import Column

_NO_MOMENT = (
    "{0} has no {1}. The copula leaves each column's as it is, so ask the margin, as in "
    "marginal_dist.{1}. With entry, estimate it from sample(key, (n,))."
)


class RowLikelihood(Protocol):
    """The probabilities of one unstacked copy, for plain arrays whose shapes have been checked."""

    def log_prob(self, value: Array) -> Array:
        """Return each row's censored log-likelihood."""

    def log_prob_error(self, value: Array) -> Array:
        """Estimate the absolute error of each row's log-likelihood."""

    def log_orthant(self, corner: Array, above: bool) -> Array:
        """Return log P(all X > corner), or log P(all X <= corner), whatever the masks are."""

    def conditional_survival(self, value: Array, column: int, times: AnyArray) -> Array:
        """Return P(X[column] > t) given each row, with the times on a last axis."""

    def rosenblatt(self, value: Array, at: Array | None = None) -> tuple[Array, Array]:
        """Return each column's CDF at ``at`` given the earlier columns, and their log mass."""


class JointDistribution(copies.Stackable):
    """A distribution of rows whose cells may be censored or missing.

    It is the base class of ``NestedArchimedean`` and ``Mixture``, and is not built directly.
    """

    @property
    def mean(self) -> NoReturn:
        """Not available: ask the margin, whose mean the copula leaves as it is."""
        raise NotImplementedError(_NO_MOMENT.format(type(self).__name__, "mean"))

    @property
    def variance(self) -> NoReturn:
        """Not available: ask the margin, whose variance the copula leaves as it is."""
        raise NotImplementedError(_NO_MOMENT.format(type(self).__name__, "variance"))

    def icdf(self, q: ArrayLike) -> NoReturn:
        """Refuse, since a joint distribution has no quantile function.

        Raises:
            NotImplementedError: Always. For one column, see ``conditional_quantile``.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no icdf, since many rows share each value of its cdf. For "
            "one column's quantiles, call its margin's icdf or conditional_quantile; for random "
            "rows, call sample."
        )

    def log_prob(self, value: ArrayLike) -> Array:
        """Compute the log-likelihood of each row, with its censored and missing cells.

        It is the joint density in the observed cells, integrated over the ranges of the others.
        With ``entry``, it is divided by the chance that the row was seen.

        Args:
            value: The rows, shaped ``(..., dim)``. A censored cell holds its bound, and a missing
                cell may hold anything.

        Returns:
            One number for each row. It is -inf if the row is impossible or the parameters are
            invalid. Under ``jit`` it is NaN if the row's probability has lost its digits.

        Raises:
            ValueError: If ``value`` has the wrong shape, or contradicts the masks or the entry.
            FloatingPointError: Outside ``jit``, if a row's probability has lost its digits.

        Example:
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0))
            >>> print(f"{pair.log_prob([0.5, 0.5]):.4f}")
            0.1699
        """
        joint, value = self._read_value(value)
        return copies.for_each(joint, lambda one, x: one._log_prob(x), value)

    def log_prob_error(self, value: ArrayLike) -> Array:
        """Estimate the absolute error of ``log_prob`` that comes from intervals.

        A cell that is bounded on both sides needs a difference or an integral, which can lose
        digits. A mixture weights its components' errors by their parts of the row's likelihood.

        Args:
            value: The rows, as for ``log_prob``.

        Returns:
            One number for each row. It is 0 in a row with no such cell.

        Raises:
            ValueError: If ``value`` has the wrong shape, or contradicts the masks or the entry.

        Example:
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0))
            >>> print(pair.log_prob_error([0.5, 0.5]))
            0.0
        """
        joint, value = self._read_value(value)
        return copies.for_each(joint, lambda one, x: one._likelihood.log_prob_error(x), value)

    def log_cdf(self, value: ArrayLike) -> Array:
        """Compute log P(all X <= value), whatever the masks and the entry are.

        Args:
            value: The upper bounds, shaped ``(..., dim)``. To leave a column out, give it inf, or
                mask it in a NumPy masked array.

        Returns:
            One log probability for each row.

        Raises:
            ValueError: If ``value`` has the wrong shape.
            FloatingPointError: Outside ``jit``, if a probability has lost its digits.

        Example:
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0))
            >>> print(f"{pair.log_cdf([0.5, 0.5]):.4f}")
            -1.0986
        """
        return self._log_orthant(value, above=False)

    def cdf(self, value: ArrayLike) -> Array:
        """Compute P(all X <= value), whatever the masks and the entry are.

        Args:
            value: The upper bounds, as for ``log_cdf``.

        Returns:
            One probability for each row.

        Raises:
            ValueError: If ``value`` has the wrong shape.
            FloatingPointError: Outside ``jit``, if a probability has lost its digits.

        Example:
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0))
            >>> print(f"{pair.cdf([0.5, 0.5]):.4f}")
            0.3333
        """
        return jnp.exp(self.log_cdf(value))

    def log_survival(self, value: ArrayLike) -> Array:
        """Compute log P(all X > value), whatever the masks and the entry are.

        Args:
            value: The lower bounds, shaped ``(..., dim)``. To leave a column out, give it -inf, or
                mask it in a NumPy masked array.

        Returns:
            One log probability for each row.

        Raises:
            ValueError: If ``value`` has the wrong shape.
            FloatingPointError: Outside ``jit``, if a probability has lost its digits.

        Example:
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0), survival=True)
            >>> print(f"{pair.log_survival([0.5, 0.5]):.4f}")
            -1.0986
        """
        return self._log_orthant(value, above=True)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw complete, uncensored rows, whatever the masks are.

        With ``entry``, only rows that would have been seen are drawn. The draws carry a pathwise
        gradient if ``has_rsample`` is true.

        Args:
            key: A JAX random key.
            sample_shape: How many draws to make of each row of the batch.

        Returns:
            The draws, shaped ``(*sample_shape, *batch_shape, dim)``. Under ``jit``, a row that
            cannot be drawn is NaN.

        Raises:
            FloatingPointError: Outside ``jit``, if a row cannot be drawn.

        Example:
            >>> import jax
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0))
            >>> pair.sample(jax.random.key(0), (5,)).shape
            (5, 2)
        """
        return self._draw(type(self)._sample, key, np.zeros(self.tree.dim), sample_shape)

    def sample_conditional(
        self, key: Array, value: ArrayLike, sample_shape: tuple[int, ...] = ()
    ) -> Array:
        """Draw the censored and missing cells given all that the row says, and keep the others.

        Args:
            key: A JAX random key.
            value: The rows, as for ``log_prob``.
            sample_shape: How many draws to make of each row.

        Returns:
            The completed rows, shaped ``(*sample_shape, ..., dim)``. Under ``jit``, the cells that
            cannot be drawn are NaN.

        Raises:
            ValueError: If ``value`` has the wrong shape, or contradicts the masks or the entry.
            FloatingPointError: Outside ``jit``, if a row cannot be drawn, as when it is impossible.

        Example:
            >>> import jax
            >>> import numpyro_nac as nac
            >>> tree, family = nac.Tree([0, 1]), nac.Clayton(1.0)
            >>> pair = nac.NestedArchimedean(tree, family, left_censored=[False, True])
            >>> first, second = pair.sample_conditional(jax.random.key(0), [0.5, 0.25])
            >>> print(first, second <= 0.25)
            0.5 True
        """
        joint, value = self._read_value(value)
        return joint._draw(type(self)._sample_conditional, key, value, sample_shape)

    def rosenblatt(self, value: ArrayLike) -> Array:
        """Compute residuals: each column's P(X <= value), given the columns before it.

        For complete rows from this distribution, the residuals are independent and uniform.

        Args:
            value: The rows, as for ``log_prob``.

        Returns:
            The residuals, shaped ``(..., dim)``. A censored cell gives a residual that is censored
            in the same way, and a missing cell gives NaN.

        Raises:
            ValueError: If ``value`` has the wrong shape, or contradicts the masks or the entry.

        Example:
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0))
            >>> print(*(f"{residual:.4f}" for residual in pair.rosenblatt([0.5, 0.5])))
            0.5000 0.4444
        """
        joint, value = self._read_value(value)
        return copies.for_each(joint, rosenblatt_at, value)

    def conditional_survival(self, value: ArrayLike, column: Column, times: ArrayLike) -> Array:
        """Compute P(X[column] > t) at each time t, given all that the row says.

        The column's own cell may be of any kind. The curve is 1 below the cell's range, and 0 from
        the top of that range.

        Args:
            value: The rows, as for ``log_prob``.
            column: The column's name or index.
            times: One sequence of times, or an array with such a sequence for each row.

        Returns:
            The probabilities, shaped ``(..., len(times))``. They are NaN in an impossible row.

        Raises:
            ValueError: If the column is unknown, or ``value`` or ``times`` is faulty.
            FloatingPointError: Outside ``jit``, if a probability has lost its digits.

        Example:
            >>> import numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> tree = nac.Tree(["relapse", "death"], ["relapse", "death"])
            >>> relapsed = nac.NestedArchimedean(
            ...     tree, nac.Clayton(1.0), dist.Exponential(0.1), survival=True,
            ...     right_censored=[False, True],
            ... )
            >>> print(f"{relapsed.conditional_survival([2.0, 2.0], 'death', [5.0])[0]:.3f}")
            0.595
        """
        joint, value = self._read_value(value)
        index = arguments.column_index(self.tree, column)
        points = arguments.read_points(times, self._row_shape_with(value), "times")

        def of_copy(one: JointDistribution, rows: Array, own_times: AnyArray) -> Array:
            return one._likelihood.conditional_survival(rows, index, own_times)

        return copies.for_each(joint, of_copy, value, points)

    def cumulative_incidence(
        self, value: ArrayLike, column: Column, times: ArrayLike, terminal: Iterable[Column]
    ) -> Array:
        """Compute the chance of an event by each time, when other events can prevent it.

        It is P(X[column] <= t, and X[column] comes before every terminal column), given all that
        the row says. One minus ``conditional_survival`` also counts the events that would have come
        after a terminal one, such as a relapse after death. A tie is not "before", and a cured
        patient never has the event. The absolute error is under 1e-6 in float64.

        Args:
            value: The rows, as for ``log_prob``.
            column: The name or index of the event's column.
            times: One sequence of times, or an array with such a sequence for each row. A time of
                inf gives the chance that the event ever comes first.
            terminal: A list of the columns whose events prevent this one. It may be empty.

        Returns:
            The probabilities, shaped ``(..., len(times))``. They are NaN in an impossible row, and
            under ``jit`` in a row whose integral did not reach its accuracy.

        Raises:
            ValueError: If a column is unknown or discrete, ``column`` is among the terminal ones,
                or ``value`` or ``times`` is faulty.
            FloatingPointError: Outside ``jit``, if an integral did not reach its accuracy.

        Example:
            >>> import numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> tree = nac.Tree(["relapse", "death"], ["relapse", "death"])
            >>> well = nac.NestedArchimedean(
            ...     tree, nac.Clayton(1.0), dist.Exponential(0.1), survival=True,
            ...     right_censored=True,
            ... )
            >>> risk = well.cumulative_incidence([2.0, 2.0], "relapse", [5.0], terminal=["death"])
            >>> print(f"{risk[0]:.3f}")
            0.186
        """
        joint, value = self._read_value(value)
        index = arguments.column_index(self.tree, column)
        others = arguments.terminal_indices(self.tree, terminal, index)
        points = arguments.read_points(times, self._row_shape_with(value), "times")
        return joint._predict(cumulative_incidence, value, points, index, others)

    def restricted_mean(self, value: ArrayLike, column: Column, horizon: ArrayLike) -> Array:
        """Compute the mean of min(X[column], horizon), given all that the row says.

        For a time, this is the restricted mean survival time. It counts from 0, so subtract the
        time already lived to get the time that remains. In float64 the error is under 1e-6 of the
        mean's size at the last horizon.

        Args:
            value: The rows, as for ``log_prob``.
            column: The column's name or index.
            horizon: A number, or several laid out as the ``times`` of ``conditional_survival``
                are. For one horizon in each row, pass ``horizon[:, None]``. A horizon of inf gives
                the plain mean, which is inf if the patient may be cured.

        Returns:
            One mean for each row if ``horizon`` is a number, and otherwise an array shaped
            ``(..., len(horizon))``. It is NaN in an impossible row, and under ``jit`` in a row
            whose integral did not reach its accuracy.

        Raises:
            ValueError: If the column is unknown or discrete, or ``value`` or ``horizon`` is faulty.
            FloatingPointError: Outside ``jit``, if an integral did not reach its accuracy, as when
                a tail is so heavy that there is no mean.

        Example:
            >>> import numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> tree = nac.Tree(["relapse", "death"], ["relapse", "death"])
            >>> relapsed = nac.NestedArchimedean(
            ...     tree, nac.Clayton(1.0), dist.Exponential(0.1), survival=True,
            ...     right_censored=[False, True],
            ... )
            >>> print(f"{relapsed.restricted_mean([2.0, 2.0], 'death', 10.0):.2f}")
            6.31
        """
        joint, value = self._read_value(value)
        index = arguments.column_index(self.tree, column)
        given = as_float_array(horizon, "horizon")
        several = given if given.ndim else where(np.ones(1, bool), given, 0.0)
        points = arguments.read_points(several, self._row_shape_with(value), "horizon")
        means = joint._predict(restricted_mean, value, points, index)
        return means if given.ndim else means[..., 0]

    def conditional_quantile(self, value: ArrayLike, column: Column, q: ArrayLike) -> Array:
        """Compute the quantiles of X[column], given all that the row says.

        They invert ``conditional_survival``: at the quantile for q, it is 1 - q. An observed cell
        has its own value for every q. Levels of 0 and 1 give the ends of the cell's range.

        Args:
            value: The rows, as for ``log_prob``.
            column: The column's name or index.
            q: One sequence of probabilities, or an array with such a sequence for each row.

        Returns:
            The quantiles, shaped ``(..., len(q))``. One is inf if the chance of a cure is 1 - q or
            more. It is NaN in an impossible row, and under ``jit`` if it could not be found.

        Raises:
            ValueError: If the column is unknown or discrete, or ``value`` or ``q`` is faulty.
            FloatingPointError: Outside ``jit``, if a quantile could not be found, as for a positive
                q below about 1e-9.

        Example:
            >>> import numpyro.distributions as dist
            >>> import numpyro_nac as nac
            >>> tree = nac.Tree(["relapse", "death"], ["relapse", "death"])
            >>> relapsed = nac.NestedArchimedean(
            ...     tree, nac.Clayton(1.0), dist.Exponential(0.1), survival=True,
            ...     right_censored=[False, True],
            ... )
            >>> print(f"{relapsed.conditional_quantile([2.0, 2.0], 'death', [0.5])[0]:.2f}")
            5.98
        """
        joint, value = self._read_value(value)
        index = arguments.column_index(self.tree, column)
        levels = arguments.read_levels(q, self._row_shape_with(value))
        return joint._predict(conditional_quantile, value, levels, index)

    # What a subclass defines. These four may be asked of a stacked distribution.

    def _read_rows(self, value: ArrayLike) -> Array:
        """Return ``value`` as a plain array, after checking its shape against the distribution."""
        raise NotImplementedError

    def _read_value(self, value: ArrayLike) -> tuple[Self, Array]:
        """Check rows of data, and return the distribution for them and their plain array.

        If ``value`` is a masked array, that distribution has its masked cells as missing.
        """
        raise NotImplementedError

    def _refuse_nan_margins(self, has_failed: bool = False) -> None:
        """Raise if a margin has a parameter that is NaN. After a failure, search more widely."""
        raise NotImplementedError

    @property
    def _are_discrete(self) -> np.ndarray:
        """Whether each column's margin is discrete, with one entry if all have the same margin."""
        raise NotImplementedError

    # The others are asked only of one unstacked copy.

    @property
    def _likelihood(self) -> RowLikelihood:
        """The object that computes this copy's probabilities."""
        raise NotImplementedError

    def _log_prob(self, value: Array) -> Array:
        """Return the log-likelihood of rows that ``_read_value`` has checked."""
        return self._likelihood.log_prob(value)

    def _condition_on(self, value: Array, raised: RaisedColumns) -> ConditionedRows:
        """Prepare these rows for a prediction whose events raise the bounds of those columns."""
        raise NotImplementedError

    def _sample(self, _: Array, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw complete rows of this shape, with NaN for a row that cannot be drawn."""
        raise NotImplementedError

    def _sample_margins(self, _: Array, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw each column from its margin, independently of the others and of any entry."""
        raise NotImplementedError

    def _sample_conditional(self, value: Array, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw rows of this shape given ``value``, with NaN for what cannot be drawn."""
        raise NotImplementedError

    # What the public methods share.

    def _row_shape_with(self, value: Array) -> tuple[int, ...]:
        """Return the shape of the rows that the distribution and ``value`` make together."""
        return np.broadcast_shapes(value.shape[:-1], copies.full_shape(self))

    def _log_orthant(self, value: ArrayLike, above: bool) -> Array:
        """Compute ``log_survival`` if ``above``, and ``log_cdf`` if not."""
        corner = self._read_rows(value)
        self._refuse_nan_margins()
        if (is_masked := masked_cells(value)).any():
            corner = where(is_masked, -np.inf if above else np.inf, corner)
        return copies.for_each(self, lambda one, x: one._likelihood.log_orthant(x, above), corner)

    def _draw(
        self,
        method: Callable[..., Array],
        key: Array,
        value: AnyArray,
        sample_shape: tuple[int, ...],
    ) -> Array:
        """Run one of the sampling hooks on each copy, and raise if a concrete draw has failed."""
        shape = copies.draw_shape(self, value, sample_shape)
        draws = copies.draw_each(self, method, key, value, shape)
        if is_concrete(draws) and np.isnan(draws).any():
            self._refuse_nan_margins(has_failed=True)
        return refuse_failed(draws, len(sample_shape))

    def _predict(
        self,
        step: EagerJit,
        value: Array,
        points: AnyArray,
        column: int,
        *terminal: tuple[int, ...],
    ) -> Array:
        """Run a prediction of ``likelihood/prognosis`` on each copy, and raise if it has failed.

        ``terminal`` holds the tuple of terminal columns, if the step takes one.
        """
        name, raised = step.function.__name__, [(column,), *terminal]
        arguments.refuse_discrete(self.tree, self._are_discrete, sum(raised, ()), name)

        def of_copy(one: JointDistribution, rows: Array, own_points: AnyArray) -> Array:
            return one._condition_on(rows, raised).predict(step, own_points, column, *terminal)

        found = copies.for_each(self, of_copy, value, points)
        if is_concrete(plain := without_gradient(found)):
            has_failed = np.isnan(plain[..., :-1]).any(axis=-1) & (plain[..., -1] == 1)
            if (row := first_index(has_failed)) is not None:
                self._refuse_nan_margins(has_failed=True)
                raise FloatingPointError(
                    f"{name} did not reach its accuracy in row {', '.join(map(str, row)) or 0}. "
                    "A tail may be too heavy for a mean, q may be too small, a margin may jump in "
                    "many places, or the row's probability may have lost its digits. See "
                    "'Accuracy and cost' in docs/prediction.md."
                )
        return found[..., :-1]


J = TypeVar("J", bound=JointDistribution)


def read_value(joint: J, value: ArrayLike) -> tuple[J, Array]:
    """Check rows of data as the public methods do. Return the distribution for them, and the array.

    If ``value`` is a masked array, that distribution has its masked cells as missing.
    """
    return joint._read_value(value)


def rosenblatt_at(one: JointDistribution, value: Array, at: Array | None = None) -> Array:
    """Return each column's P(X <= at), given ``value`` in the columns before it.

    ``one`` is an unstacked copy, ``value`` comes from ``read_value``, and ``at`` defaults to it.
    """
    return one._likelihood.rosenblatt(value, at)[0]


def sample_table(
    joint: JointDistribution, key: Array, row_shape: tuple[int, ...], margins_only: bool = False
) -> Array:
    """Draw one table of complete rows, of a shape to which the batch shape broadcasts.

    With ``margins_only`` the columns are independent, and any ``entry`` is ignored.
    """
    method = type(joint)._sample_margins if margins_only else type(joint)._sample
    return joint._draw(method, key, joint._read_rows(np.zeros((*row_shape, joint.tree.dim))), ())


def draw_or_nan(
    joint: JointDistribution, key: Array, shape: tuple[int, ...], value: Array | None = None
) -> Array:
    """Draw rows of this shape, given ``value`` if there is one, with NaN for a row that fails.

    Unlike ``sample`` it never raises, so a mixture can draw rows that it will not use.
    """
    if value is None:
        return copies.draw_each(joint, type(joint)._sample, key, np.zeros(joint.tree.dim), shape)
    return copies.draw_each(joint, type(joint)._sample_conditional, key, value, shape)


@promote_batch_shape.register(JointDistribution)
def _promote_batch_shape(stacked: JointDistribution) -> JointDistribution:
    """Tell NumPyro's ``scan`` the batch shape of a distribution that it has stacked."""
    return copies.with_rows(stacked, copies.full_shape(stacked))
