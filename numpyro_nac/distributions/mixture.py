"""Mixtures of nested Archimedean distributions.

The public functions after the class are what ``fit/`` may ask of it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.batch_util import promote_batch_shape

from numpyro_nac.arrays.containers import masked_cells
from numpyro_nac.arrays.labels import read_labels, refuse_misaligned
from numpyro_nac.censoring.values import as_rows_of
from numpyro_nac.distributions import nested as distribution
from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.mixture_agreement import refuse_disagreement
from numpyro_nac.distributions.mixture_draws import fill_in_blocks
from numpyro_nac.distributions.mixture_weights import (
    average,
    log_probability,
    log_ratio,
    log_total,
    pick,
    refuse_bad_weights,
    shares,
    usable,
)
from numpyro_nac.distributions.nested import NestedArchimedean, parts_of
from numpyro_nac.generators import nesting
from numpyro_nac.jax_utils.concrete import (
    AnyArray,
    as_float_array,
    is_concrete,
    keep_concrete,
    stop_gradient_unless,
    where,
)
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.jax_utils.grouped_scan import scan_by_structure
from numpyro_nac.sampling.rows import refuse_failed
from numpyro_nac.tree import Column, Tree

_Method: TypeAlias = Callable[[NestedArchimedean, Array], Array]


class Mixture(copies.Stackable):
    """Each row comes from one of several ``NestedArchimedean`` distributions.

    With ``entry`` the weights are those before selection: the likelihood is
    sum(w L) / sum(w P(all X > entry)), where L is a component's before its own division.

    Args:
        weights: A simplex on its last axis, which runs over the components. Other axes are rows.
        components: They have the same columns, margins and masks. Each has its own tree, generator
            and ``survival``.
        validate_args: Whether to report faults in concrete weights, which give -inf either way,
            and margins or masks that differ.

    Attributes:
        tree: A flat tree that only names the columns.

    >>> from numpyro_nac import Gumbel
    >>> tree = Tree([0, 1])
    >>> sides = [NestedArchimedean(tree, Gumbel(2.0), survival=side) for side in (True, False)]
    >>> [round(float(tail[0, 1]), 4) for tail in Mixture([0.75, 0.25], sides).tail_dependence()]
    [0.4393, 0.1464]
    """

    arg_constraints = {"weights": constraints.simplex}
    # Pickles hold these names.
    pytree_data_fields = ("weights", "components")
    pytree_aux_fields = ("tree",)
    # Kept out of the pytree, where new labels would mean a new compilation.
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
        return self.components[0].support

    @property
    def has_rsample(self) -> bool:
        return False

    def validate_args(self, strict: bool = True) -> None:
        """Raise for weights that are no simplex, and for margins or masks that differ."""
        if is_concrete(self.weights):
            refuse_bad_weights(np.asarray(self.weights))
        elif strict:
            raise RuntimeError("Cannot validate arguments inside jitted code.")
        refuse_disagreement([(p.margins, p.censoring) for p in map(parts_of, self.components)])

    def log_prob(self, value: ArrayLike) -> Array:
        """The censored log-likelihood of each row."""
        mixture, value = read_value(self, value)
        return copies.for_each(mixture, Mixture._log_prob, value)

    def log_prob_error(self, value: ArrayLike) -> Array:
        """For each row, an estimate of ``log_prob``'s absolute error, from the components'."""
        mixture, value = read_value(self, value)
        return copies.for_each(mixture, Mixture._log_prob_error, value)

    def log_cdf(self, value: ArrayLike) -> Array:
        """log P(all X <= value), whatever the masks and the entry. A cell of inf is left out."""
        return self._log_orthant(NestedArchimedean.log_cdf, value, np.inf)

    def cdf(self, value: ArrayLike) -> Array:
        """P(all X <= value)."""
        return jnp.exp(self.log_cdf(value))

    def log_survival(self, value: ArrayLike) -> Array:
        """log P(all X > value), whatever the masks and the entry. A cell of -inf is left out."""
        return self._log_orthant(NestedArchimedean.log_survival, value, -np.inf)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Complete, uncensored rows, with no gradient. With ``entry``, only such as are seen."""
        return self._draw(Mixture._sample, key, np.zeros(self.tree.dim), sample_shape)

    def sample_conditional(
        self, key: Array, value: ArrayLike, sample_shape: tuple[int, ...] = ()
    ) -> Array:
        """Draw the censored and missing cells given all that the row says; keep the others."""
        mixture, value = read_value(self, value)
        return mixture._draw(Mixture._sample_conditional, key, value, sample_shape)

    def rosenblatt(self, value: ArrayLike) -> Array:
        """For each column, P(X <= value) given what is known of the columns before it."""
        mixture, value = read_value(self, value)
        return copies.for_each(mixture, rosenblatt_at, value)

    def conditional_survival(self, value: ArrayLike, column: Column, times: ArrayLike) -> Array:
        """P(X[column] > t), given all that the row says, shaped ``(..., len(times))``."""
        mixture, value = read_value(self, value)
        index, times = distribution.read_column_and_times(mixture, value, column, times)

        def of_copy(one: Mixture, x: Array) -> Array:
            curves = one._each(lambda c, x: distribution.survival_at(c, x, index, times), x)
            return jnp.minimum(average(one._shares(x)[..., None, :], curves), 1.0)

        return copies.for_each(mixture, of_copy, value)

    def tail_dependence(self) -> tuple[Array, Array]:
        """The matrices of lower and of upper tail dependence: the means of the components'."""

        def of_copy(one: Mixture, _: Array) -> Array:
            weights = one._weights()
            weights = jnp.where(weights.any(axis=-1, keepdims=True), weights, jnp.nan)
            tails = _stack([jnp.stack(c.tail_dependence(), axis=-1) for c in one.components])
            both = average(weights[..., None, None, None, :], tails)
            if copies.is_stacked(self):  # the copies' axes must stay to the left of the rows'
                return jnp.expand_dims(both, range(len(copies.full_shape(one)) + 3 - both.ndim))
            return both

        both = copies.for_each(self, of_copy, np.zeros(self.tree.dim))
        return both[..., 0], both[..., 1]

    def kendall_tau(self) -> NoReturn:
        """Raises, since tau is not linear in the weights."""
        raise NotImplementedError(
            "Mixture has no kendall_tau, since it is not the mean of the components'. Estimate it "
            "by empirical_tau(mixture.sample(key, (n,))), or ask each of mixture.components."
        )

    # The methods below are for one unstacked copy.

    @property
    def _can_flatten(self) -> bool:
        return all(parts_of(c).margins.can_flatten for c in self.components)

    def _each(self, method: _Method, value: AnyArray) -> Array:
        """``method(component, value)``, with the components along a new last axis."""
        weights = keep_concrete(self.weights)
        is_used = (weights != 0).reshape(-1, len(self.components)).any(axis=0)
        needs_guard = self._can_flatten and not (is_concrete(is_used) and is_used.all())

        def step(_: None, component: NestedArchimedean, index: ArrayLike) -> tuple[None, Array]:
            x = value
            if needs_guard:  # if a component with no weight fails, its NaN must reach no gradient
                component, x = _hold_unless(jnp.asarray(is_used)[index], (component, x))
            return None, copies.for_each(component, method, x)

        return _stack(scan_by_structure(step, None, self.components, self._can_flatten)[1])

    def _weights(self) -> Array:
        return usable(self.weights, self._each(_is_valid, np.zeros(self.tree.dim)))

    def _log_masses(self, value: Array) -> tuple[Array, Array, Array | None]:
        """By component: the weight, the likelihood before selection, and P(all X > entry), if any.

        The components' validity is found in the same pass as their likelihoods, which test it too,
        so that XLA compiles and runs that test once.
        """
        found = self._each(_validity_and_masses, value)
        log_seen = found[..., 2, :] if found.shape[-2] == 3 else None
        return usable(self.weights, found[..., 0, :] == 1), found[..., 1, :], log_seen

    def _shares(self, value: Array) -> Array:
        """The probability of each component, given the row."""
        return shares(self._weights(), self._each(_log_likelihood, value))

    def _by_row(self, result: Array) -> Array:
        return jnp.broadcast_to(result, np.broadcast_shapes(result.shape, copies.full_shape(self)))

    def _log_prob(self, value: Array) -> Array:
        weights, log_masses, log_seen = self._log_masses(value)
        result = log_total(weights, log_masses)
        if log_seen is not None:
            result = log_ratio(result, log_total(weights, log_seen))
        return self._by_row(result)

    def _log_prob_error(self, value: Array) -> Array:
        weights, log_masses, log_seen = self._log_masses(value)
        parts = shares(weights, log_masses)
        if log_seen is not None:  # a component's error may lie in either sum
            parts = jnp.maximum(parts, shares(weights, log_seen))
        error = average(parts, self._each(NestedArchimedean.log_prob_error, value))
        is_impossible = log_total(weights, log_masses) == -jnp.inf
        return self._by_row(lax.stop_gradient(jnp.where(is_impossible, 0.0, error)))

    def _log_orthant(self, method: _Method, value: ArrayLike, left_out: float) -> Array:
        corner = _read_rows(self, value)
        if (is_masked := masked_cells(value)).any():
            corner = where(is_masked, left_out, corner)

        def of_copy(one: Mixture, x: Array) -> Array:
            return one._by_row(log_probability(one._weights(), one._each(method, x)))

        return copies.for_each(self, of_copy, corner)

    def _sample(self, _: Array, key: Array, shape: tuple[int, ...]) -> Array:
        has_entry = parts_of(self.components[0]).censoring.entry is not None
        log_seen = self._each(_log_seen, np.zeros(self.tree.dim)) if has_entry else jnp.zeros(())
        return self._choose(shares(self._weights(), log_seen), key, shape, None)

    def _sample_conditional(self, value: Array, key: Array, shape: tuple[int, ...]) -> Array:
        draws = self._choose(self._shares(value), key, shape, value)
        return jnp.where(draws == value, value, draws)  # what is kept keeps its gradient

    def _choose(
        self, parts: Array, key: Array, shape: tuple[int, ...], value: Array | None
    ) -> Array:
        """Pick a component for each row by ``parts``, and draw the row from it."""
        choice_key, key = jax.random.split(key)
        choice = pick(choice_key, parts, shape)
        rows_differ = value is not None or any(map(copies.full_shape, self.components))
        block_size = -(-choice.size // len(self.components))

        def step(kept: Array, component: NestedArchimedean, index: ArrayLike) -> tuple[Array, None]:
            def draw(key: Array, shape: tuple[int, ...]) -> Array:
                return lax.stop_gradient(distribution.draw_or_nan(component, key, shape, value))

            own_key, is_picked = jax.random.fold_in(key, index), choice == index
            if rows_differ or not block_size:  # then no row can take another's draw
                return jnp.where(is_picked[..., None], draw(own_key, shape), kept), None
            return fill_in_blocks(kept, is_picked, draw, own_key, block_size), None

        blank = jnp.full((*shape, self.tree.dim), jnp.nan, float)
        return scan_by_structure(step, blank, self.components, self._can_flatten)[0]

    def _draw(
        self,
        method: Callable[..., Array],
        key: Array,
        value: ArrayLike,
        sample_shape: tuple[int, ...],
    ) -> Array:
        shape = copies.draw_shape(self, value, sample_shape)
        return refuse_failed(copies.draw_each(self, method, key, value, shape), len(sample_shape))


def read_value(mixture: Mixture, value: ArrayLike) -> tuple[Mixture, Array]:
    """The mixture with ``value``'s masked cells as missing, and the plain array."""
    array, read = _read_rows(mixture, value), copy.copy(mixture)
    read.components = tuple(distribution.read_value(c, value)[0] for c in mixture.components)
    return read, array


def rosenblatt_at(one: Mixture, value: Array, at: Array | None = None) -> Array:
    """P(X <= at) for each column, given ``value`` in those before it. For one unstacked copy."""
    both = one._each(lambda c, x: _stack(distribution.rosenblatt_and_given(c, x, at)), value)
    parts = shares(one._weights()[..., None, :], both[..., 1, :])
    return jnp.minimum(average(parts, both[..., 0, :]), 1.0)


def sample_table(
    joint: Mixture, key: Array, row_shape: tuple[int, ...], margins_only: bool = False
) -> Array:
    """``sample``, for rows to which the batch shape broadcasts.

    With ``margins_only`` the columns are independent, and any ``entry`` is ignored.
    """
    zeros = np.zeros((*row_shape, joint.tree.dim))

    def of_margins(one: Mixture, _: Array, key: Array, shape: tuple[int, ...]) -> Array:
        return distribution.sample_table(one.components[0], key, shape, margins_only=True)

    return joint._draw(of_margins if margins_only else Mixture._sample, key, zeros, ())


def _read_rows(mixture: Mixture, value: ArrayLike) -> Array:
    refuse_misaligned({"value": read_labels(value), "weights": {"rows": mixture._row_labels}})
    return as_rows_of(value, mixture.tree, copies.full_shape(mixture))


def _read_components(components: Sequence[NestedArchimedean]) -> tuple[NestedArchimedean, ...]:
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


_meets_conditions = eager_jit()(nesting.meets_conditions)


def _is_valid(one: NestedArchimedean, value: Array) -> Array:
    tree, generators = one.tree, parts_of(one).generators
    is_valid = _meets_conditions(tree, generators, nesting.passes_sign_test(tree, generators))
    return jnp.broadcast_to(is_valid, np.broadcast_shapes(is_valid.shape, value.shape[:-1]))


def _log_likelihood(one: NestedArchimedean, value: Array) -> Array:
    return distribution.log_likelihood_and_seen(one, value)[0]


def _validity_and_masses(one: NestedArchimedean, value: Array) -> Array:
    return _stack([_is_valid(one, value), *distribution.log_likelihood_and_seen(one, value)])


def _log_seen(one: NestedArchimedean, zeros: Array) -> Array:
    return one.log_survival(parts_of(one).censoring.floor() + zeros)


def _stack(arrays: Sequence[Array | None]) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*(x for x in arrays if x is not None)), axis=-1)


def _hold_unless(
    is_free: Array, pair: tuple[NestedArchimedean, AnyArray]
) -> tuple[NestedArchimedean, AnyArray]:
    def hold(leaf: Array) -> Array:
        is_real = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return stop_gradient_unless(is_free, leaf) if is_real else leaf

    return pair if is_concrete(pair) else jax.tree.map(hold, pair)


@promote_batch_shape.register(Mixture)
def _promote_batch_shape(stacked: Mixture) -> Mixture:
    return copies.with_rows(stacked, copies.full_shape(stacked))
