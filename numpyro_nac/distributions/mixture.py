"""A mixture of nested Archimedean distributions: its arguments, and what it adds to the base class.

The public methods that it shares with ``NestedArchimedean`` are in ``joint_distribution.py``. Its
probabilities are computed in ``mixture_likelihood.py``, and its draws in ``mixture_draws.py``.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import NoReturn, Self, cast

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_nac.arrays.labels import read_labels, refuse_misaligned
from numpyro_nac.censoring.values import as_rows_of
from numpyro_nac.distributions import mixture_draws
from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.joint_distribution import JointDistribution, read_value, sample_table
from numpyro_nac.distributions.mixture_agreement import refuse_disagreement
from numpyro_nac.distributions.mixture_likelihood import MixtureLikelihood
from numpyro_nac.distributions.mixture_weights import refuse_bad_weights
from numpyro_nac.distributions.nested import NestedArchimedean, parts_of
from numpyro_nac.jax_utils.concrete import AnyArray, as_float_array, is_concrete
from numpyro_nac.likelihood.prognosis.conditioned_rows import ConditionedRows, RaisedColumns
from numpyro_nac.tree import Tree


class Mixture(JointDistribution):
    """A distribution in which each row comes from one of several ``NestedArchimedean`` ones.

    With ``entry``, the weights are those before selection. The likelihood is then
    sum(w L) / sum(w P(all X > entry)), where L is a component's before its own division. The
    methods that are given a row update the weights by what it says. Draws have no gradient.

    Args:
        weights: The components' probabilities, on the last axis. Any other axes are rows.
        components: Distributions with the same columns, margins and masks. Each has its own tree,
            generator and ``survival``.
        validate_args: Whether to report faults in concrete weights, which give -inf either way,
            and margins or masks that differ.

    Attributes:
        tree: A flat tree that only names the columns.

    Raises:
        TypeError: If ``components`` is not a list of ``NestedArchimedean``.
        ValueError: If the weights are negative or do not sum to 1, or if the components differ in
            their rows, columns, margins or masks.

    Example:
        >>> import numpyro_nac as nac
        >>> tree, family = nac.Tree([0, 1]), nac.Gumbel(2.0)
        >>> sides = [nac.NestedArchimedean(tree, family, survival=side) for side in (True, False)]
        >>> both_tails = nac.Mixture([0.75, 0.25], sides)
        >>> [round(float(tail[0, 1]), 4) for tail in both_tails.tail_dependence()]
        [0.4393, 0.1464]
    """

    arg_constraints = {"weights": constraints.simplex}
    # Pickles hold these names.
    pytree_data_fields = ("weights", "components")
    pytree_aux_fields = ("tree",)
    # The index of the weights, if they were a data frame. It is kept out of the pytree, where new
    # labels would mean a new compilation.
    _row_labels: tuple[Hashable, ...] = ()

    def __init__(
        self,
        weights: ArrayLike,
        components: Sequence[NestedArchimedean],
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.components = _read_components(components)
        self.weights: AnyArray = as_float_array(weights, "weights")
        if self.weights.shape[-1:] != (len(self.components),):
            raise ValueError(
                f"weights has the shape {self.weights.shape}, but its last axis must run over the "
                f"{len(self.components)} components."
            )
        self._row_labels = read_labels(weights).get("rows", ())
        self.tree = Tree([], self.components[0].tree.columns)
        shapes = [self.weights.shape[:-1], *map(copies.full_shape, self.components)]
        try:
            row_shape = np.broadcast_shapes(*set(shapes))
        except ValueError:
            raise ValueError(
                f"The rows disagree: weights is for {shapes[0]}, and the components are for "
                f"{', '.join(map(str, shapes[1:]))}. Give them the same rows."
            ) from None
        super().__init__(row_shape, validate_args)

    @constraints.dependent_property(event_dim=1)
    def support(self) -> constraints.Constraint:
        """The rows that ``log_prob`` accepts, which are the same for every component."""
        return self.components[0].support

    @property
    def has_rsample(self) -> bool:
        """False, since the choice of a component has no pathwise gradient."""
        return False

    def validate_args(self, strict: bool = True) -> None:
        """Check the weights, and that the components agree. The constructor does so by default.

        Args:
            strict: Whether to raise if the weights are traced, and so cannot be checked.

        Raises:
            ValueError: If the weights are negative or do not sum to 1, or if the components'
                margins or masks differ.
            RuntimeError: If ``strict`` is true and the weights are traced.
        """
        if is_concrete(self.weights):
            refuse_bad_weights(np.asarray(self.weights))
        elif strict:
            raise RuntimeError("Cannot validate arguments inside jitted code.")
        refuse_disagreement([(p.margins, p.censoring) for p in map(parts_of, self.components)])

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute the tail dependence of each pair of columns, as the mean of the components'.

        Returns:
            The matrices for the lower and for the upper tail, each shaped ``(..., dim, dim)``.

        Example:
            >>> import numpyro_nac as nac
            >>> families = nac.Clayton(1.0), nac.Independence()
            >>> pairs = [nac.NestedArchimedean(nac.Tree([0, 1]), family) for family in families]
            >>> [float(tail[0, 1]) for tail in nac.Mixture([0.5, 0.5], pairs).tail_dependence()]
            [0.25, 0.0]
        """
        both = copies.for_parameters(self, lambda one: one._likelihood.tail_dependence(), 3)
        return both[..., 0], both[..., 1]

    def kendall_tau(self) -> NoReturn:
        """Refuse, since Kendall's tau is not linear in the weights.

        Raises:
            NotImplementedError: Always. Apply ``empirical_tau`` to draws instead.
        """
        raise NotImplementedError(
            "Mixture has no kendall_tau, since it is not the mean of the components'. Estimate it "
            "by empirical_tau(mixture.sample(key, (n,))), or ask each of mixture.components."
        )

    # The base class documents the hooks that follow.

    def _read_rows(self, value: ArrayLike) -> Array:
        refuse_misaligned({"value": read_labels(value), "weights": {"rows": self._row_labels}})
        return as_rows_of(value, self.tree, copies.full_shape(self))

    def _read_value(self, value: ArrayLike) -> tuple[Self, Array]:
        array, read = self._read_rows(value), copy.copy(self)
        read.components = tuple(read_value(component, value)[0] for component in self.components)
        return read, array

    def _refuse_nan_margins(self, has_failed: bool = False) -> None:
        for component in self.components:
            component._refuse_nan_margins(has_failed)

    @property
    def _are_discrete(self) -> np.ndarray:
        return self.components[0]._are_discrete

    @property
    def _likelihood(self) -> MixtureLikelihood:
        return MixtureLikelihood(self.weights, self.components, copies.full_shape(self))

    def _condition_on(self, value: Array, raised: RaisedColumns) -> ConditionedRows:
        return self._likelihood.condition_on(value, raised)

    def _sample(self, _: Array, key: Array, shape: tuple[int, ...]) -> Array:
        return mixture_draws.sample_seen(key, self._likelihood, shape)

    def _sample_margins(self, _: Array, key: Array, shape: tuple[int, ...]) -> Array:
        return sample_table(self.components[0], key, shape, margins_only=True)

    def _sample_conditional(self, value: Array, key: Array, shape: tuple[int, ...]) -> Array:
        return mixture_draws.sample_given(key, self._likelihood, value, shape)


def components_of(joint: JointDistribution) -> tuple[NestedArchimedean, ...]:
    """Return a mixture's components, or a ``NestedArchimedean`` as its own only component."""
    return joint.components if isinstance(joint, Mixture) else (cast(NestedArchimedean, joint),)


def _read_components(components: Sequence[NestedArchimedean]) -> tuple[NestedArchimedean, ...]:
    """Return the components as a tuple, after checking their types and their columns."""
    if not isinstance(components, Sequence) or not components:
        raise TypeError(
            f"components is {components!r:.80}. Pass a list of one or more NestedArchimedean."
        )
    for index, component in enumerate(components):
        if not isinstance(component, NestedArchimedean):
            raise TypeError(
                f"Component {index} is a {type(component).__name__}, but Mixture takes only "
                "NestedArchimedean. To mix in other distributions, use NumPyro's MixtureGeneral."
            )
        if component.tree.columns != components[0].tree.columns:
            raise ValueError(
                f"Component {index} has the columns {component.tree.columns}, but component 0 has "
                f"{components[0].tree.columns}. Build every Tree with the same columns=."
            )
    return tuple(components)
