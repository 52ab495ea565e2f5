"""A mixture's probabilities, from those of its components.

Each method asks every component, with the answers on a last axis, and combines them by the weighted
sums of ``mixture_weights.py``. Under ``jit``, components of one structure share a compiled loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_nac.censoring.masks import Cells
from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.mixture_weights import (
    average,
    log_probability,
    log_ratio,
    log_total,
    posterior_weights,
    usable,
)
from numpyro_nac.distributions.nested import (
    NestedArchimedean,
    likelihood_of,
    log_likelihood_and_seen,
    parts_of,
)
from numpyro_nac.generators import nesting
from numpyro_nac.jax_utils.concrete import (
    AnyArray,
    is_concrete,
    keep_concrete,
    stop_gradient_unless,
)
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.jax_utils.grouped_scan import scan_by_structure
from numpyro_nac.likelihood.prognosis.conditioned_rows import (
    ConditionedRows,
    RaisedColumns,
    TreeLikelihood,
    condition_on,
)

C = TypeVar("C")
X = TypeVar("X")


class MixtureLikelihood(NamedTuple):
    """One unstacked ``Mixture``. Its methods take plain arrays whose shapes have been checked."""

    weights: AnyArray
    components: tuple[NestedArchimedean, ...]
    batch_shape: tuple[int, ...]

    @property
    def dim(self) -> int:
        """The number of columns."""
        return self.components[0].tree.dim

    @property
    def can_flatten(self) -> bool:
        """Whether the components can be arguments of a compiled loop, as a user's margin cannot."""
        return all(parts_of(c).margins.can_flatten for c in self.components)

    def log_prob(self, value: Array) -> Array:
        """Return each row's log of sum(w L), over sum(w P(all X > entry)) if there is an entry."""
        weights, log_masses, log_seen = self._log_masses(value)
        result = log_total(weights, log_masses)
        if log_seen is not None:
            result = log_ratio(result, log_total(weights, log_seen))
        return self._for_all_rows(result)

    def log_prob_error(self, value: Array) -> Array:
        """Estimate ``log_prob``'s error, weighting each component's by its part in the row."""
        weights, log_masses, log_seen = self._log_masses(value)
        parts = posterior_weights(weights, log_masses)
        if log_seen is not None:  # a component's error may lie in either sum
            parts = jnp.maximum(parts, posterior_weights(weights, log_seen))
        error = average(parts, self._each(NestedArchimedean.log_prob_error, value))
        is_impossible = log_total(weights, log_masses) == -jnp.inf
        return self._for_all_rows(lax.stop_gradient(jnp.where(is_impossible, 0.0, error)))

    def log_orthant(self, corner: Array, above: bool) -> Array:
        """Return log P(all X > corner), or log P(all X <= corner), whatever the masks are."""
        each = self._each(lambda c, x: likelihood_of(c).log_orthant(x, above), corner)
        return self._for_all_rows(log_probability(self._usable_weights(), each))

    def conditional_survival(self, value: Array, column: int, times: AnyArray) -> Array:
        """Average the components' survival curves, with the weights updated by each row."""

        def of_copy(component: NestedArchimedean, rows: Array, own_times: AnyArray) -> Array:
            return likelihood_of(component).conditional_survival(rows, column, own_times)

        curves = self._each(of_copy, value, times)
        return jnp.minimum(average(self.weights_given(value)[..., None, :], curves), 1.0)

    def rosenblatt(self, value: Array, at: Array | None = None) -> tuple[Array, Array]:
        """Return each column's CDF at ``at`` given the earlier columns, and their log mass.

        For each column, the weights are updated by the columns before it.
        """
        both = self._each(lambda c, x: _stack(likelihood_of(c).rosenblatt(x, at)), value)
        weights, log_given = self._usable_weights()[..., None, :], both[..., 1, :]
        residuals = average(posterior_weights(weights, log_given), both[..., 0, :])
        return jnp.minimum(residuals, 1.0), log_total(weights, log_given)

    def tail_dependence(self) -> Array:
        """Average the components' lower and upper tail dependence: ``(..., dim, dim, 2)``."""
        weights = self._usable_weights()
        weights = jnp.where(weights.any(axis=-1, keepdims=True), weights, jnp.nan)
        tails = _stack([jnp.stack(c.tail_dependence(), axis=-1) for c in self.components])
        return average(weights[..., None, None, None, :], tails)

    def condition_on(self, value: Array, raised: RaisedColumns) -> ConditionedRows:
        """Prepare these rows for a prediction whose events raise the bounds of those columns."""
        if any(map(copies.is_stacked, self.components)):
            raise NotImplementedError(
                "vmap or scan has stacked the components but not the Mixture. For this method, "
                "build the whole Mixture inside vmap, or give the components parameters by row."
            )
        censored = [likelihood_of(component) for component in self.components]
        trees = tuple(TreeLikelihood.for_events(each, raised) for each in censored)
        mixed = _MixedTrees(self._usable_weights(), trees, self.can_flatten)
        return condition_on(censored[0]._replace(batch_shape=self.batch_shape), value, mixed)

    def weights_given(self, value: Array) -> Array:
        """Return the probability of each component, given all that each row says."""
        log_masses = self._each(lambda c, x: log_likelihood_and_seen(c, x)[0], value)
        return posterior_weights(self._usable_weights(), log_masses)

    def weights_if_seen(self) -> Array:
        """Return the probability of each component, among the rows that pass their entry."""
        has_entry = parts_of(self.components[0]).censoring.entry is not None
        log_seen = self._each(_log_seen, np.zeros(self.dim)) if has_entry else jnp.zeros(())
        return posterior_weights(self._usable_weights(), log_seen)

    def _each(
        self, method: Callable[..., Array], value: AnyArray, times: AnyArray | None = None
    ) -> Array:
        """Return ``method(component, value)`` for every component, along a new last axis.

        If there are ``times``, the method gets them as a third argument.
        """

        def of_copies(component: NestedArchimedean, x: AnyArray) -> Array:
            return copies.for_each(component, method, x, times)

        return _map_components(of_copies, self.components, value, self.weights, self.can_flatten)

    def _usable_weights(self) -> Array:
        """Return the weights, with zeros in the rows where the parameters are invalid."""
        return usable(self.weights, self._each(_is_valid, np.zeros(self.dim)))

    def _log_masses(self, value: Array) -> tuple[Array, Array, Array | None]:
        """Return each component's usable weight, log-likelihood and log P(all X > entry), if any.

        The likelihood is that before selection by the entry. The components' validity is found in
        the same pass, since their likelihoods test it too, and XLA can then compile that test once.
        """
        found = self._each(_validity_and_masses, value)
        log_seen = found[..., 2, :] if found.shape[-2] == 3 else None
        return usable(self.weights, found[..., 0, :] == 1), found[..., 1, :], log_seen

    def _for_all_rows(self, result: Array) -> Array:
        """Broadcast a result that may not vary by row against the mixture's rows."""
        return jnp.broadcast_to(result, np.broadcast_shapes(result.shape, self.batch_shape))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _MixedTrees:
    """A mixture's log-likelihood as a function of the cells, in a form that ``jit`` can take."""

    weights: Array
    trees: tuple[TreeLikelihood, ...]
    can_flatten: bool = field(metadata={"static": True})

    def __call__(self, cells: Cells) -> Array:
        each = _map_components(
            TreeLikelihood.__call__, self.trees, cells, self.weights, self.can_flatten
        )
        return log_total(self.weights, each)


def _map_components(
    method: Callable[[C, X], Array],
    components: Sequence[C],
    argument: X,
    weights: AnyArray,
    can_flatten: bool,
) -> Array:
    """Return ``method(component, argument)`` for every component, along a new last axis.

    A component with no weight in any row may fail, so its derivatives are cut off. Otherwise its
    NaN would reach the gradient of the parameters that it shares with the others.
    """
    is_used = (keep_concrete(weights) != 0).reshape(-1, len(components)).any(axis=0)
    needs_guard = can_flatten and not (is_concrete(is_used) and is_used.all())

    def step(_: None, component: C, index: ArrayLike) -> tuple[None, Array]:
        pair = component, argument
        if needs_guard:
            pair = _stop_gradients_unless(jnp.asarray(is_used)[index], pair)
        return None, method(*pair)

    return _stack(scan_by_structure(step, None, components, can_flatten)[1])


def _stop_gradients_unless(is_free: Array, pytree: X) -> X:
    """Return the pytree, whose floating-point leaves have no derivative if ``is_free`` is false."""

    def of_leaf(leaf: Array) -> Array:
        is_real = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return stop_gradient_unless(is_free, leaf) if is_real else leaf

    return pytree if is_concrete(pytree) else jax.tree.map(of_leaf, pytree)


_meets_conditions = eager_jit()(nesting.meets_conditions)


def _is_valid(one: NestedArchimedean, value: Array) -> Array:
    """Return, for each row, whether a component's generators are in range and nest."""
    tree, generators = one.tree, parts_of(one).generators
    is_valid = _meets_conditions(tree, generators, nesting.passes_sign_test(tree, generators))
    return jnp.broadcast_to(is_valid, np.broadcast_shapes(is_valid.shape, value.shape[:-1]))


def _validity_and_masses(one: NestedArchimedean, value: Array) -> Array:
    """Stack a component's validity, log-likelihood and log P(all X > entry) on a last axis."""
    return _stack([_is_valid(one, value), *log_likelihood_and_seen(one, value)])


def _log_seen(one: NestedArchimedean, zeros: Array) -> Array:
    """Return a component's log P(all X > entry). ``zeros`` gives the entry every column."""
    return one.log_survival(parts_of(one).censoring.floor() + zeros)


def _stack(arrays: Sequence[Array | None]) -> Array:
    """Broadcast the arrays that are not None, and stack them along a new last axis."""
    return jnp.stack(jnp.broadcast_arrays(*(x for x in arrays if x is not None)), axis=-1)
