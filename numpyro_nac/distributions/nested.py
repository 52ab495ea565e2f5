"""The nested Archimedean distribution.

Its methods are the users' interface. The functions after it are what ``fit/`` may ask of it.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape

from numpyro_nac.arrays.containers import masked_cells
from numpyro_nac.arrays.labels import Labels, read_labels, refuse_misaligned
from numpyro_nac.censoring.masks import Cells, Censoring, refuse_blank
from numpyro_nac.censoring.values import as_rows_of, read_uniforms
from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.row_support import row_support
from numpyro_nac.generators import nesting
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.nodes import NodeGenerators, row_labels
from numpyro_nac.jax_utils.concrete import AnyArray, is_concrete, is_double, where
from numpyro_nac.likelihood import limits, prognosis, recurrent
from numpyro_nac.likelihood.censored_joint import CensoredJoint, unless
from numpyro_nac.likelihood.intervals import counts
from numpyro_nac.likelihood.joint import Joint
from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.sides import Survival, SurvivalArgument, are_opposite, read_survival
from numpyro_nac.sampling import rows
from numpyro_nac.sampling.arrivals import log_exponentials
from numpyro_nac.sampling.from_uniforms import inverse_rosenblatt
from numpyro_nac.tree import Column, Tree, require_tree

MarginalDist: TypeAlias = Distribution | Sequence[Distribution] | Mapping[Any, Distribution]

_NO_MOMENT = (
    "NestedArchimedean has no {0}. The copula leaves each column's as it is, so ask the margin, as "
    "in marginal_dist.{0}. With entry, estimate it from sample(key, (n,))."
)


class NestedArchimedean(copies.Stackable):
    """Columns joined by a nested Archimedean copula, with an exact censored likelihood.

    Masks are per cell, broadcast to ``(..., dim)``, and true means censored. They always speak of
    ``value``'s own scale, whatever ``survival`` is. The masked cells of a ``value`` that is a NumPy
    masked array are missing.

    Args:
        tree: Which columns belong together.
        generator: One generator whose last batch axis runs over the nodes, or a sequence in node
            order, or a mapping by node name.
        marginal_dist: One distribution whose last batch axis runs over the columns, or a sequence
            in column order, or a mapping by column name. None means uniform margins.
        survival: Couple the margins' survival functions, not their CDFs. One bool for all columns,
            or a sequence in column order, or a mapping by column name, where absent means false.
        right_censored: X > value.
        left_censored: X <= value.
        interval_censored: value < X <= upper.
        upper: The upper ends of the intervals.
        missing: Nothing is known of the cell, whatever it holds.
        entry: The row was only seen because every X > entry. Recurrent events in the (start, stop)
            layout are not such rows, so they are refused unless their columns are independent.
        max_two_sided: The most cells in a row that are interval-censored, or censored against the
            copula's natural side (which is right if ``survival``, and left if not). Discrete cells
            count too, and so do those with an entry and no ``survival``. If the masks are traced,
            as in a minibatch, every row pays for the most that it could have. Stating 8 or fewer
            saves time then, and a tree of more than 300 columns needs it.
        num_points: It is accepted and has no effect, since every row gets full accuracy.
        validate_args: Whether to report faults in concrete input. They give -inf either way.

    >>> from numpyro_nac import Clayton, Tree
    >>> copula = NestedArchimedean(Tree([[0, 1], [2, 3, 4]]), Clayton([1.0, 2.0, 4.0]))
    >>> round(float(copula.log_prob([0.2, 0.3, 0.5, 0.6, 0.7])), 6)
    1.486879
    """

    # Pickles hold these names.
    pytree_data_fields = ("_generators", "_margins", "_censoring")
    pytree_aux_fields = ("tree", "survival", "_most_two_sided", "_most_in_orthant")
    survival: Survival
    # Kept out of the pytree, where new labels would mean a new compilation.
    _labels: dict[str, Labels] = {}
    # By argument, the masked entries that count as missing if ``value`` is masked there too.
    _blanks: dict[str, np.ndarray] = {}

    def __init__(
        self,
        tree: Tree,
        generator: Generator | Sequence[Generator] | Mapping[str, Generator],
        marginal_dist: MarginalDist | None = None,
        *,
        survival: SurvivalArgument = False,
        right_censored: ArrayLike | None = None,
        left_censored: ArrayLike | None = None,
        interval_censored: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        missing: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        max_two_sided: int | None = None,
        num_points: int | None = None,
        validate_args: bool | None = None,
    ) -> None:
        require_tree(tree)
        self.tree, self.survival = tree, read_survival(survival, tree)
        if not is_double():
            _warn_of_float32()
        self._generators = NodeGenerators.from_argument(generator, tree)
        limits.refuse_large_tree(tree, self._generators)
        self._margins = Margins.from_argument(marginal_dist, tree)
        tables = {
            "right_censored": right_censored,
            "left_censored": left_censored,
            "interval_censored": interval_censored,
            "missing": missing,
            "upper": upper,
            "entry": entry,
        }
        self._censoring, self._blanks = Censoring.ahead_of_value(tree, **tables)
        self._labels = {name: read_labels(table) for name, table in tables.items()}
        self._labels |= row_labels(generator, tree)
        row_shape = self._broadcast_rows()
        nesting.refuse_invalid_families(tree, self._generators)
        super().__init__(row_shape, validate_args)
        self._most_two_sided = counts.bound_two_sided(self._joint, self._censoring, max_two_sided)
        # A traced orthant pays for every column, unless that is too many or it is the entry's.
        has_far_entry = self._censoring.has_far_entry(self.survival)
        is_bounded = tree.dim > limits.MOST_FOR_CORNERS or has_far_entry
        is_bounded = is_bounded and max_two_sided is not None
        self._most_in_orthant = (self._most_two_sided or 0) if is_bounded else tree.dim

    @constraints.dependent_property(event_dim=1)
    def support(self) -> constraints.Constraint:
        return row_support(*self._margins.bounds(), self._censoring, self._margins.point_masses)

    @property
    def has_rsample(self) -> bool:
        """Whether draws carry a pathwise gradient, as they do unless a margin has point masses."""
        return not self._margins.have_atoms

    @property
    def mean(self) -> NoReturn:
        raise NotImplementedError(_NO_MOMENT.format("mean"))

    @property
    def variance(self) -> NoReturn:
        raise NotImplementedError(_NO_MOMENT.format("variance"))

    def icdf(self, q: ArrayLike) -> NoReturn:
        """Raises, since a joint distribution has no quantile function."""
        raise NotImplementedError(
            "NestedArchimedean has no icdf, since many rows share each value of its cdf. For one "
            "column's quantiles, call its margin's icdf; for random rows, call sample."
        )

    def validate_args(self, strict: bool = True) -> None:
        """Raise for parameters that are out of range or do not nest, and for faulty masks."""
        if strict and not is_concrete(self._generators, self._censoring):
            raise RuntimeError("Cannot validate arguments inside jitted code.")
        nesting.refuse_invalid(self.tree, self._generators)
        self._censoring.refuse_bad_masks(self.tree)

    def log_prob(self, value: ArrayLike) -> Array:
        """The censored log-likelihood of each row."""
        joint, value = read_value(self, value)
        return copies.for_each(joint, NestedArchimedean._log_prob, value)

    def log_prob_error(self, value: ArrayLike) -> Array:
        """For each row, an estimate of ``log_prob``'s absolute error; 0 with no two-sided cell."""
        joint, value = read_value(self, value)
        return copies.for_each(joint, lambda d, x: d._censored.log_prob_error(x), value)

    def log_cdf(self, value: ArrayLike) -> Array:
        """log P(all X <= value), whatever the masks and the entry. A cell of inf is left out."""
        value = self._read_corner(value, np.inf)
        return copies.for_each(self, lambda d, x: d._censored.log_orthant(x, above=False), value)

    def cdf(self, value: ArrayLike) -> Array:
        """P(all X <= value)."""
        return jnp.exp(self.log_cdf(value))

    def log_survival(self, value: ArrayLike) -> Array:
        """log P(all X > value), whatever the masks and the entry. A cell of -inf is left out."""
        value = self._read_corner(value, -np.inf)
        return copies.for_each(self, lambda d, x: d._censored.log_orthant(x, above=True), value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Complete, uncensored rows. With ``entry``, only such as would have been seen."""
        return self._draw(NestedArchimedean._sample, key, np.zeros(self.tree.dim), sample_shape)

    def rsample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """``sample``, if its draws carry a pathwise gradient."""
        if not self.has_rsample:
            raise NotImplementedError(
                "A discrete or Cure margin has point masses, so its draws have no pathwise "
                "gradient. Use sample, with a score estimator such as TraceGraph_ELBO."
            )
        return self.sample(key, sample_shape)

    def sample_conditional(
        self, key: Array, value: ArrayLike, sample_shape: tuple[int, ...] = ()
    ) -> Array:
        """Draw the censored and missing cells given all that the row says; keep the others."""
        joint, value = read_value(self, value)
        return joint._draw(NestedArchimedean._sample_conditional, key, value, sample_shape)

    def rosenblatt(self, value: ArrayLike) -> Array:
        """For each column, P(X <= value) given what is known of the columns before it.

        For complete rows from this distribution, these are independent and uniform. A censored
        cell gives a residual that is censored in the same way, and a missing one gives NaN.
        """
        joint, value = read_value(self, value)
        return copies.for_each(joint, rosenblatt_at, value)

    def inverse_rosenblatt(self, u: ArrayLike) -> Array:
        """The complete row whose ``rosenblatt`` is ``u``. It is differentiable.

        A discrete column gets the least value whose residual reaches u. As in ``sample``, the masks
        are ignored and ``entry`` is not.
        """
        u = read_uniforms(u, self.tree, copies.full_shape(self))
        self._refuse_nan_margins()
        found = copies.for_each(self, lambda d, x: inverse_rosenblatt(d._censored, x), u)
        return rows.refuse_failed(found, 0)

    def conditional_survival(self, value: ArrayLike, column: Column, times: ArrayLike) -> Array:
        """P(X[column] > t), given all that the row says, shaped ``(..., len(times))``.

        ``column`` is a name or an index. ``times`` is one sequence, or one for each row.
        """
        joint, value = read_value(self, value)
        index, times = read_column_and_times(joint, value, column, times)
        return copies.for_each(joint, lambda d, x: survival_at(d, x, index, times), value)

    def kendall_tau(self) -> Array:
        """Kendall's tau for each pair of columns, shaped ``(..., dim, dim)``."""
        tau = self._by_pair(lambda generator: generator.kendall_tau())
        if isinstance(self.survival, bool):
            return tau
        return jnp.where(are_opposite(self.survival, self.tree.dim), -tau, tau)

    def tail_dependence(self) -> tuple[Array, Array]:
        """The matrices of lower and of upper tail dependence, on the data's scale."""
        lower = self._by_pair(lambda generator: generator.tail_dependence()[0])
        upper = self._by_pair(lambda generator: generator.tail_dependence()[1])
        if isinstance(self.survival, bool):
            return (upper, lower) if self.survival else (lower, upper)
        # Opposite columns have none, even under negative dependence: as psi is convex,
        # P(U > 1 - q, V <= q) <= psi^-1(1 - q) |psi'(psi^-1(q))|, which is O(q) times o(1).
        are_alike, sides = ~are_opposite(self.survival, self.tree.dim), np.array(self.survival)
        low, high = jnp.where(sides, upper, lower), jnp.where(sides, lower, upper)
        return low * are_alike, high * are_alike

    @property
    def _joint(self) -> Joint:
        bounds = self._censoring.upper, self._censoring.left_censored, self._censoring.entry
        has_ranges = any(bound is not None for bound in bounds)
        return Joint(self.tree, self._generators, self._margins, self.survival, has_ranges)

    @property
    def _censored(self) -> CensoredJoint:
        """For one unstacked copy."""
        most, shape = (self._most_two_sided, self._most_in_orthant), copies.full_shape(self)
        return CensoredJoint(self._joint, self._censoring, shape, *most, self._validate_args)

    def _log_prob(self, value: Array) -> Array:
        return self._unless_recurrent(value, self._censored.log_prob(value))

    def _unless_recurrent(self, value: Array, log_likelihood: Array) -> Array:
        """The likelihood, or -inf for (start, stop) data that ``read_value`` could not refuse."""
        is_recurrent = recurrent.are_successive_periods(self._joint, self._censoring, value)
        return unless(is_recurrent, -jnp.inf, log_likelihood)

    def _read_corner(self, value: ArrayLike, left_out: float) -> Array:
        """An orthant's corner, with ``left_out`` in its masked cells."""
        array = as_rows_of(value, self.tree, copies.full_shape(self))
        is_masked = masked_cells(value)
        self._refuse_nan_margins()
        return where(is_masked, left_out, array) if is_masked.any() else array

    def _refuse_nan_margins(self) -> None:
        if self._validate_args:
            self._margins.refuse_nan(self.tree)

    def _sample(self, _: Array, key: Array, shape: tuple[int, ...]) -> Array:
        return rows.sample_seen(key, self._censored, shape)

    def _sample_margins(self, _: Array, key: Array, shape: tuple[int, ...]) -> Array:
        # For a uniform U, log(-log U) is the log of a standard exponential.
        return self._margins.quantile(log_exponentials(key, (*shape, self.tree.dim)), self.survival)

    def _sample_conditional(self, value: Array, key: Array, shape: tuple[int, ...]) -> Array:
        return rows.sample_given(key, self._censored, value, shape)

    def _by_pair(self, measure: Callable[[Generator], Array]) -> Array:
        def of_copy(one: NestedArchimedean, _: Array) -> Array:
            matrix = one._generators.by_column_pair(one.tree, measure)
            is_valid = nesting.is_valid(one.tree, one._generators)[..., None, None]
            matrix = jnp.where(is_valid, matrix, jnp.nan)
            if copies.is_stacked(self):  # the copies' axes must stay to the left of the rows'
                return jnp.expand_dims(matrix, range(len(copies.full_shape(one)) + 2 - matrix.ndim))
            return matrix

        return copies.for_each(self, of_copy, np.zeros(self.tree.dim))

    def _draw(
        self,
        method: Callable[..., Array],
        key: Array,
        value: ArrayLike,
        sample_shape: tuple[int, ...],
    ) -> Array:
        array = as_rows_of(value, self.tree, copies.full_shape(self))
        shape = copies.draw_shape(self, array, sample_shape)
        draws = copies.draw_each(self, method, key, array, shape)
        if is_concrete(draws) and np.isnan(draws).any():
            self._margins.refuse_nan(self.tree, has_failed=True)
        return rows.refuse_failed(draws, len(sample_shape))

    def _broadcast_rows(self) -> tuple[int, ...]:
        shapes = {"generator": self._generators.batch_shape}
        shapes |= self._margins.batch_shapes(self.tree) | self._censoring.batch_shapes()
        try:
            return np.broadcast_shapes(*set(shapes.values()))
        except ValueError:
            names = {shape: name for name, shape in reversed(shapes.items()) if shape}
            found = ", and ".join(f"{name} is for {shape}" for shape, name in names.items())
            raise ValueError(f"The rows disagree: {found}. Give them the same rows.") from None


class Parts(NamedTuple):
    """What a distribution was built from. If it is stacked, see ``copies.by_row``."""

    generators: NodeGenerators
    margins: Margins
    censoring: Censoring
    most_two_sided: int
    """A bound on the two-sided cells in a row."""


def parts_of(joint: NestedArchimedean) -> Parts:
    return Parts(joint._generators, joint._margins, joint._censoring, joint._most_two_sided or 0)


def read_value(joint: NestedArchimedean, value: ArrayLike) -> tuple[NestedArchimedean, Array]:
    """The distribution with ``value``'s masked cells as missing, and the plain array."""
    array = as_rows_of(value, joint.tree, copies.full_shape(joint))
    is_masked = masked_cells(value)
    refuse_misaligned({"value": read_labels(value)} | joint._labels)
    joint._refuse_nan_margins()
    for name, is_blank in joint._blanks.items():
        refuse_blank(joint.tree, name, is_blank & ~is_masked)
    if joint._validate_args and not copies.is_stacked(joint):
        recurrent.refuse_successive_periods(joint._joint, joint._censoring, array)
    if not is_masked.any():
        return joint, array
    if copies.is_stacked(joint):
        if joint._censoring.missing is None:
            raise ValueError(
                "value is a masked array, but vmap or scan has stacked the distribution. "
                "Build each copy with missing=value.mask."
            )
        return joint, array
    masked = copy.copy(joint)
    masked._censoring, masked._blanks = joint._censoring.with_missing(joint.tree, is_masked), {}
    if joint._censoring.has_far_entry(joint.survival):  # which bounds a missing cell
        mask = masked._censoring.may_be_two_sided(joint.survival)
        if is_concrete(mask):
            masked._most_two_sided = counts.most_two_sided(joint._joint, mask)
        elif joint._most_two_sided is None:
            masked._most_two_sided = 0
    return masked, array


def read_column_and_times(
    joint: copies.Stackable, value: Array, column: Column, times: ArrayLike
) -> tuple[int, AnyArray]:
    """The arguments of ``conditional_survival``, checked."""
    shape = np.broadcast_shapes(value.shape[:-1], copies.full_shape(joint))
    return prognosis.column_index(joint.tree, column), prognosis.read_times(times, shape)


# The next five are for one unstacked copy, and a value that ``read_value`` has given.


def cells_of(one: NestedArchimedean, value: Array) -> Cells:
    """What is known of each cell."""
    return one._censored.cells(value)[0]


def log_likelihood_and_seen(one: NestedArchimedean, value: Array) -> tuple[Array, Array | None]:
    """The likelihood before its division by P(all X > entry), and that, if there is an entry."""
    log_likelihood, log_seen = one._censored.log_likelihood_and_seen(value)
    return one._unless_recurrent(value, log_likelihood), log_seen


def survival_at(one: NestedArchimedean, value: Array, column: int, times: AnyArray) -> Array:
    """``conditional_survival``, which is NaN in a row that is impossible."""
    return one._censored.conditional_survival(value, column, times)


def rosenblatt_at(one: NestedArchimedean, value: Array, at: Array | None = None) -> Array:
    """P(X <= at) for each column, given ``value`` in those before it."""
    return rosenblatt_and_given(one, value, at)[0]


def rosenblatt_and_given(
    one: NestedArchimedean, value: Array, at: Array | None = None
) -> tuple[Array, Array]:
    """``rosenblatt_at``, and for each column the log mass of what it is conditioned on."""
    return one._censored.rosenblatt(value, at)


def draw_or_nan(
    joint: NestedArchimedean, key: Array, shape: tuple[int, ...], value: Array | None = None
) -> Array:
    """``sample``, or with ``value``, ``sample_conditional``; NaN where a row cannot be drawn."""
    if value is None:
        zeros = np.zeros(joint.tree.dim)
        return copies.draw_each(joint, NestedArchimedean._sample, key, zeros, shape)
    return copies.draw_each(joint, NestedArchimedean._sample_conditional, key, value, shape)


def sample_table(
    joint: NestedArchimedean, key: Array, row_shape: tuple[int, ...], margins_only: bool = False
) -> Array:
    """``sample``, for rows to which the batch shape broadcasts.

    With ``margins_only`` the columns are independent, and any ``entry`` is ignored.
    """
    method = NestedArchimedean._sample_margins if margins_only else NestedArchimedean._sample
    return joint._draw(method, key, jnp.zeros((*row_shape, joint.tree.dim)), ())


@functools.cache  # Python's own record of shown warnings is wiped whenever a filter changes
def _warn_of_float32() -> None:
    warnings.warn(
        "JAX is computing in float32, so log_prob has about three digits. "
        "Call numpyro.enable_x64() at the start of your program.",
        stacklevel=4,
    )


@promote_batch_shape.register(NestedArchimedean)
def _promote_batch_shape(stacked: NestedArchimedean) -> NestedArchimedean:
    return copies.with_rows(stacked, copies.full_shape(stacked))
