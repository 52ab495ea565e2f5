"""The nested Archimedean distribution: its arguments, and what it adds to the base class.

The public methods that it shares with ``Mixture`` are in ``joint_distribution.py``, and the
computations are in ``likelihood/`` and ``sampling/``. A cell is *two-sided* if its probability
needs a difference of two values of the copula, as an interval's does. A distribution that ``vmap``
or ``scan`` has stacked holds many *copies*; see ``stacked.py``.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from numpyro_nac.arrays.containers import masked_cells
from numpyro_nac.arrays.labels import Labels, read_labels, refuse_misaligned
from numpyro_nac.censoring.masks import Cells, Censoring, refuse_blank
from numpyro_nac.censoring.values import as_rows_of, read_uniforms
from numpyro_nac.distributions import pairwise
from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.joint_distribution import JointDistribution
from numpyro_nac.distributions.row_support import row_support
from numpyro_nac.generators import nesting
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.nodes import NodeGenerators, row_labels
from numpyro_nac.jax_utils.concrete import Mask, is_concrete, is_double
from numpyro_nac.likelihood import limits, recurrent
from numpyro_nac.likelihood.censored_joint import CensoredJoint, unless
from numpyro_nac.likelihood.intervals import counts
from numpyro_nac.likelihood.joint import Joint
from numpyro_nac.likelihood.prognosis.conditioned_rows import (
    ConditionedRows,
    RaisedColumns,
    TreeLikelihood,
    condition_on,
)
from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.sides import Survival, SurvivalArgument, read_survival
from numpyro_nac.sampling import rows
from numpyro_nac.sampling.arrivals import log_exponentials
from numpyro_nac.sampling.from_uniforms import inverse_rosenblatt
from numpyro_nac.tree import Tree, require_tree

MarginalDist: TypeAlias = Distribution | Sequence[Distribution] | Mapping[Any, Distribution]


class NestedArchimedean(JointDistribution):
    """Columns joined by a nested Archimedean copula, with an exact censored likelihood.

    Each mask has an entry for each cell, broadcast to ``(..., dim)``, and true means censored. The
    masks always speak of ``value``'s own scale, whatever ``survival`` is. If ``value`` is a NumPy
    masked array, its masked cells are missing.

    Args:
        tree: The grouping of the columns.
        generator: The dependence at each node of the tree. It is one generator whose last batch
            axis runs over the nodes, or a sequence in node order, or a mapping by node name.
        marginal_dist: The columns' own distributions. It is one distribution whose last batch axis
            runs over the columns, or a sequence in column order, or a mapping by column name. None
            means uniform margins.
        survival: Whether the copula joins the margins' survival functions, and not their CDFs. It
            is one bool for all columns, or a sequence in column order, or a mapping by column name
            in which an absent column is false.
        right_censored: The cells in which X > value.
        left_censored: The cells in which X <= value.
        interval_censored: The cells in which value < X <= upper.
        upper: The upper ends of the intervals.
        missing: The cells of which nothing is known, whatever they hold.
        entry: The times of delayed entry: the row was seen only because every X > entry. Recurrent
            events in the (start, stop) layout are not such rows, so they are refused unless their
            columns are independent.
        max_two_sided: The most cells in a row that are interval-censored, or censored against the
            copula's natural side (which is right if ``survival``, and left if not). Discrete cells
            count too, and so do those with an entry and no ``survival``. If the masks are traced,
            as in a minibatch, every row takes as long as if it had the most that it could have.
            Stating 8 or fewer saves time then, and a tree of more than 300 columns needs it.
        num_points: It is accepted and has no effect, since every row gets full accuracy.
        validate_args: Whether to report faults in concrete input. They give -inf either way.

    Raises:
        TypeError: If an argument is not of a kind that is listed above.
        ValueError: If the arguments' shapes disagree, the parameters are out of range or do not
            nest, the masks contradict each other, or the tree is past a limit.

    Example:
        >>> import numpyro_nac as nac
        >>> tree = nac.Tree([[0, 1], [2, 3, 4]])
        >>> copula = nac.NestedArchimedean(tree, nac.Clayton([1.0, 2.0, 4.0]))
        >>> round(float(copula.log_prob([0.2, 0.3, 0.5, 0.6, 0.7])), 6)
        1.486879
    """

    # Pickles hold these names.
    pytree_data_fields = ("_generators", "_margins", "_censoring")
    pytree_aux_fields = ("tree", "survival", "_most_two_sided", "_most_in_orthant")
    survival: Survival
    # The row and column labels of the arguments that were data frames. They are kept out of the
    # pytree, where new labels would mean a new compilation.
    _labels: dict[str, Labels] = {}
    # For each argument that was a masked array, its masked cells. They count as missing, provided
    # that ``value`` turns out to be masked there too.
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
        # Under jit we cannot tell which columns of cdf or log_survival will need a difference of
        # two CDFs, so we allow for all of them. In a large tree, or if the entry makes cells
        # two-sided, we use the caller's max_two_sided instead.
        has_far_entry = self._censoring.has_far_entry(self.survival)
        is_bounded = tree.dim > limits.MOST_FOR_CORNERS or has_far_entry
        is_bounded = is_bounded and max_two_sided is not None
        self._most_in_orthant = (self._most_two_sided or 0) if is_bounded else tree.dim

    @constraints.dependent_property(event_dim=1)
    def support(self) -> constraints.Constraint:
        """The rows that ``log_prob`` accepts, allowing for censored and missing cells."""
        return row_support(*self._margins.bounds(), self._censoring, self._margins.point_masses)

    @property
    def has_rsample(self) -> bool:
        """Whether draws carry a pathwise gradient, as they do unless a margin has point masses."""
        return not self._margins.have_atoms

    def validate_args(self, strict: bool = True) -> None:
        """Check the generators and the masks. The constructor does so unless it is told not to.

        Args:
            strict: Whether to raise if they are traced, and so cannot be checked.

        Raises:
            ValueError: If parameters are out of range or do not nest, or if a mask is faulty.
            RuntimeError: If ``strict`` is true and they are traced.
        """
        if strict and not is_concrete(self._generators, self._censoring):
            raise RuntimeError("Cannot validate arguments inside jitted code.")
        nesting.refuse_invalid(self.tree, self._generators)
        self._censoring.refuse_bad_masks(self.tree)

    def rsample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw rows as ``sample`` does, provided that they carry a pathwise gradient.

        Args:
            key: A JAX random key.
            sample_shape: How many draws to make of each row of the batch.

        Returns:
            The draws, shaped ``(*sample_shape, *batch_shape, dim)``.

        Raises:
            NotImplementedError: If a margin is discrete or has a cure.

        Example:
            >>> import jax
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0))
            >>> pair.rsample(jax.random.key(0), (5,)).shape
            (5, 2)
        """
        if not self.has_rsample:
            raise NotImplementedError(
                "A discrete or Cure margin has point masses, so its draws have no pathwise "
                "gradient. Use sample, with a score estimator such as TraceGraph_ELBO."
            )
        return self.sample(key, sample_shape)

    def inverse_rosenblatt(self, u: ArrayLike) -> Array:
        """Find the complete rows whose ``rosenblatt`` residuals are ``u``.

        The result is differentiable, so it suits quasi-random points and common random numbers. As
        in ``sample``, the masks are ignored and ``entry`` is not.

        Args:
            u: Probabilities, shaped ``(..., dim)``.

        Returns:
            The rows. A discrete column gets the least value whose residual reaches u.

        Raises:
            ValueError: If ``u`` has the wrong shape, or lies outside [0, 1].
            FloatingPointError: Outside ``jit``, if a row cannot be found.

        Example:
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0))
            >>> print(*(f"{x:.4f}" for x in pair.inverse_rosenblatt([0.5, 4 / 9])))
            0.5000 0.5000
        """
        u = read_uniforms(u, self.tree, copies.full_shape(self))
        self._refuse_nan_margins()
        found = copies.for_each(self, lambda one, x: inverse_rosenblatt(one._likelihood, x), u)
        return rows.refuse_failed(found, 0)

    def kendall_tau(self) -> Array:
        """Compute Kendall's tau for each pair of columns, from their lowest common node.

        Returns:
            A matrix shaped ``(..., dim, dim)``. Tau is negated for two columns with opposite
            ``survival``, and it is NaN where the parameters are invalid.

        Example:
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(2.0))
            >>> print(f"{pair.kendall_tau()[0, 1]:.2f}")
            0.50
        """
        return copies.for_parameters(self, lambda one: pairwise.kendall_tau(one._joint), 2)

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute the tail dependence of each pair of columns, on the data's scale.

        Returns:
            The matrices for the lower and for the upper tail, each shaped ``(..., dim, dim)``. Two
            columns with opposite ``survival`` have none.

        Example:
            >>> import numpyro_nac as nac
            >>> pair = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0))
            >>> [float(tail[0, 1]) for tail in pair.tail_dependence()]
            [0.5, 0.0]
        """
        both = copies.for_parameters(self, lambda one: pairwise.tail_dependence(one._joint), 3)
        return both[..., 0], both[..., 1]

    # The base class documents the hooks that follow.

    def _read_rows(self, value: ArrayLike) -> Array:
        return as_rows_of(value, self.tree, copies.full_shape(self))

    def _read_value(self, value: ArrayLike) -> tuple[Self, Array]:
        array, is_masked = self._read_rows(value), masked_cells(value)
        refuse_misaligned({"value": read_labels(value)} | self._labels)
        self._refuse_nan_margins()
        for name, is_blank in self._blanks.items():
            refuse_blank(self.tree, name, is_blank & ~is_masked)
        if self._validate_args and copies.count(self) == 1:
            recurrent.refuse_successive_periods(self._joint, self._censoring, array)
        return (self._with_missing(is_masked) if is_masked.any() else self), array

    def _refuse_nan_margins(self, has_failed: bool = False) -> None:
        if self._validate_args or has_failed:
            self._margins.refuse_nan(self.tree, has_failed=has_failed)

    @property
    def _are_discrete(self) -> np.ndarray:
        return self._margins.are_discrete

    @property
    def _likelihood(self) -> CensoredJoint:
        most, shape = (self._most_two_sided, self._most_in_orthant), copies.full_shape(self)
        return CensoredJoint(self._joint, self._censoring, shape, *most, self._validate_args)

    def _log_prob(self, value: Array) -> Array:
        return self._unless_recurrent(value, self._likelihood.log_prob(value))

    def _condition_on(self, value: Array, raised: RaisedColumns) -> ConditionedRows:
        censored = self._likelihood
        return condition_on(censored, value, TreeLikelihood.for_events(censored, raised))

    def _sample(self, _: Array, key: Array, shape: tuple[int, ...]) -> Array:
        return rows.sample_seen(key, self._likelihood, shape)

    def _sample_margins(self, _: Array, key: Array, shape: tuple[int, ...]) -> Array:
        # For a uniform U, log(-log U) is the log of a standard exponential.
        return self._margins.quantile(log_exponentials(key, (*shape, self.tree.dim)), self.survival)

    def _sample_conditional(self, value: Array, key: Array, shape: tuple[int, ...]) -> Array:
        return rows.sample_given(key, self._likelihood, value, shape)

    @property
    def _joint(self) -> Joint:
        """The distribution of a complete row, without the masks and the entry."""
        bounds = self._censoring.upper, self._censoring.left_censored, self._censoring.entry
        has_ranges = any(bound is not None for bound in bounds)
        return Joint(self.tree, self._generators, self._margins, self.survival, has_ranges)

    def _with_missing(self, is_masked: Mask) -> Self:
        """Return the distribution with the cells that a masked ``value`` hides as missing too."""
        if copies.is_stacked(self):
            if self._censoring.missing is None:
                raise ValueError(
                    "value is a masked array, but vmap or scan has stacked the distribution. "
                    "Build each copy with missing=value.mask."
                )
            return self
        masked = copy.copy(self)
        masked._censoring, masked._blanks = self._censoring.with_missing(self.tree, is_masked), {}
        if self._censoring.has_far_entry(self.survival):  # a missing cell is then two-sided
            mask = masked._censoring.may_be_two_sided(self.survival)
            if is_concrete(mask):
                masked._most_two_sided = counts.most_two_sided(self._joint, mask)
            elif self._most_two_sided is None:
                masked._most_two_sided = 0
        return masked

    def _unless_recurrent(self, value: Array, log_likelihood: Array) -> Array:
        """Replace the likelihood by -inf if the data are recurrent events as (start, stop).

        This covers the data that ``_read_value`` could not refuse: those that are traced, or whose
        validation is turned off.
        """
        if self._validate_args and is_concrete(self._censoring, value):
            return log_likelihood
        is_recurrent = recurrent.are_successive_periods(self._joint, self._censoring, value)
        return unless(is_recurrent, -jnp.inf, log_likelihood)

    def _broadcast_rows(self) -> tuple[int, ...]:
        """Return the shape of the rows that the generators, margins and masks make together."""
        shapes = {"generator": self._generators.batch_shape}
        shapes |= self._margins.batch_shapes(self.tree) | self._censoring.batch_shapes()
        try:
            return np.broadcast_shapes(*set(shapes.values()))
        except ValueError:
            names = {shape: name for name, shape in reversed(shapes.items()) if shape}
            found = ", and ".join(f"{name} is for {shape}" for shape, name in names.items())
            raise ValueError(f"The rows disagree: {found}. Give them the same rows.") from None


class Parts(NamedTuple):
    """What a ``NestedArchimedean`` was built from.

    If it is stacked, the arrays here have the copies' axes; ``stacked.by_row`` aligns them.
    """

    generators: NodeGenerators
    margins: Margins
    censoring: Censoring
    most_two_sided: int
    """A bound on the two-sided cells in a row."""


def parts_of(joint: NestedArchimedean) -> Parts:
    """Return a distribution's generators, margins and masks, for the rest of the package."""
    return Parts(joint._generators, joint._margins, joint._censoring, joint._most_two_sided or 0)


# The next three are for one unstacked copy, and a value that ``base.read_value`` has given.


def likelihood_of(one: NestedArchimedean) -> CensoredJoint:
    """Return the object that computes the distribution's probabilities."""
    return one._likelihood


def cells_of(one: NestedArchimedean, value: Array) -> Cells:
    """Return what the masks and the entry say of each cell of ``value``: its value or its range."""
    return one._likelihood.cells(value)[0]


def log_likelihood_and_seen(one: NestedArchimedean, value: Array) -> tuple[Array, Array | None]:
    """Return the log-likelihood before its division by P(all X > entry), and the log of that.

    The second is None if there is no entry. A mixture sums each of the two over its components.
    """
    log_likelihood, log_seen = one._likelihood.log_likelihood_and_seen(value)
    return one._unless_recurrent(value, log_likelihood), log_seen


@functools.cache  # Python's own record of shown warnings is wiped whenever a filter changes
def _warn_of_float32() -> None:
    """Warn that JAX is in single precision, the first time that this is called."""
    warnings.warn(
        "JAX is computing in float32, so log_prob has about three digits. "
        "Call numpyro.enable_x64() at the start of your program.",
        stacklevel=4,
    )
