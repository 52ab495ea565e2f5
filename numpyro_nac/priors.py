"""The parameters that nest validly: a constraint, a bijection onto it, and a prior on it."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.distributions.transforms import Transform
from numpyro.distributions.util import validate_sample

from numpyro_nac.concrete import as_float_array
from numpyro_nac.generators.family import OneParameterFamily
from numpyro_nac.tree import Tree, require_tree


class _OnTree:
    """What is defined by a tree and a family alone, and so is static under ``jit``."""

    def __init__(self, tree: Tree, family: Any) -> None:
        require_tree(tree)
        if not (isinstance(family, type) and issubclass(family, OneParameterFamily)):
            raise TypeError(
                f"family is {family!r:.80}. Pass the class of a family that nests, such as Clayton."
            )
        self.tree, self.family = tree, family

    def tree_flatten(self) -> tuple[Any, Any]:
        return (), ((), {"tree": self.tree, "family": self.family})

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, type(self)) and (self.tree, self.family) == (
            other.tree,
            other.family,
        )

    def __hash__(self) -> int:
        return hash((self.tree, self.family))


class _Nested(_OnTree, constraints.Constraint):
    event_dim = 1

    def __call__(self, theta: Any) -> Any:
        theta = _by_node(theta, self.tree)
        is_ordered = theta >= theta[..., np.maximum(self.tree.parents, 0)]
        return (self.family._range.contains(theta) & is_ordered).all(axis=-1)

    def feasible_like(self, prototype: Any) -> Array:
        return NestingTransform(self.tree, self.family)(jnp.zeros(jnp.shape(prototype)))

    def __repr__(self) -> str:
        return f"Nested({self.family.__name__})"


class NestingTransform(_OnTree, Transform):
    """A bijection from R^num_nodes onto the parameters that nest validly.

    A node's theta is its parent's plus exp(x), and the root starts from independence. Where theta
    is bounded, as for AMH, that sum is -log(1 - theta).

    >>> from numpyro_nac import Gumbel, Tree
    >>> NestingTransform(Tree([0, [1, 2]]), Gumbel)(jnp.zeros(2)).tolist()
    [2.0, 3.0]
    """

    domain = constraints.real_vector

    @property
    def codomain(self) -> constraints.Constraint:
        return _Nested(self.tree, self.family)

    def __call__(self, x: ArrayLike) -> Array:
        total = _sum_from_root(self._increments(x), self.tree)
        low, high = self.family._range[:2]
        if high == math.inf:
            return low + total
        below_one = 1 - jnp.finfo(total.dtype).epsneg
        return _no_less_than_parents(jnp.minimum(-jnp.expm1(-total), below_one), self.tree)

    def _inverse(self, theta: ArrayLike) -> Array:
        theta = jnp.asarray(_by_node(theta, self.tree))
        low, high = self.family._range[:2]
        total = theta - low if high == math.inf else -jnp.log1p(-theta)
        return jnp.log(_less_parents(total, self.tree))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        if self.family._range.high == math.inf:
            return jnp.sum(x, axis=-1)
        return jnp.sum(x - _sum_from_root(self._increments(x), self.tree), axis=-1)

    def _increments(self, x: ArrayLike) -> Array:
        x = jnp.asarray(_by_node(x, self.tree))
        # Neither 0 nor inf is a valid parameter.
        limit = math.log(jnp.finfo(x.dtype).max) / 4
        return jnp.exp(jnp.clip(x, -limit, limit))


biject_to.register(_Nested, lambda nested: NestingTransform(nested.tree, nested.family))


class _NestingPrior(Distribution):
    """Each node's -log(1 - tau / highest tau) is its parent's plus an exponential step."""

    pytree_aux_fields = ("tree", "family")

    def __init__(self, tree: Tree, family: Any) -> None:
        self.tree, self.family = _Nested(tree, family).tree, family
        super().__init__(event_shape=(tree.num_nodes,))

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return _Nested(self.tree, self.family)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        steps = jax.random.exponential(key, self.shape(sample_shape)) / self._rates()
        eps = jnp.finfo(steps.dtype).eps
        share = jnp.clip(-jnp.expm1(-_sum_from_root(steps, self.tree)), eps, 1 - 4 * eps)
        theta = self.family._theta_from_tau(share * self.family._tau_range.high)
        return _no_less_than_parents(jnp.maximum(theta, self.family._range.low), self.tree)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        def height(theta: Array) -> Array:
            return -jnp.log1p(-self.family._tau_from_theta(theta) / self.family._tau_range.high)

        theta = jnp.asarray(_by_node(value, self.tree))
        heights, slopes = jax.jvp(height, (theta,), (jnp.ones_like(theta),))
        rates = self._rates()
        terms = np.log(rates) - rates * _less_parents(heights, self.tree) + jnp.log(slopes)
        total = terms.sum(axis=-1)
        return jnp.where(self.support(theta) & jnp.isfinite(total), total, -jnp.inf)

    def _rates(self) -> np.ndarray:
        """One more than the nodes on the longest path through each, so depth adds no strength."""
        below = np.zeros(self.tree.num_nodes)
        for node in range(self.tree.num_nodes - 1, 0, -1):
            parent = self.tree.parents[node]
            below[parent] = max(below[parent], below[node] + 1)
        return _depths(self.tree) + below + 2


def nesting_prior(tree: Tree, family: Any) -> Distribution:
    """A weakly informative prior on the parameters of ``family`` that nest validly in ``tree``.

    It is set on Kendall's scale, so it means the same for every family. Each node takes a
    Beta(1, levels + 1) share of the tau that its parent leaves, where ``levels`` counts the nodes
    on the longest path through it. It covers positive dependence only.

    >>> from numpyro_nac import Clayton, Tree
    >>> nesting_prior(Tree([[0, 1], [2, 3]]), Clayton).event_shape
    (3,)
    """
    return _NestingPrior(tree, family)


def _by_node(values: Any, tree: Tree) -> Any:
    values = as_float_array(values, "The parameters")
    if values.shape[-1:] != (tree.num_nodes,):
        raise ValueError(
            f"The parameters have the shape {values.shape}, but the tree has {tree.num_nodes} "
            "node(s). Give one for each on the last axis."
        )
    return values


def _depths(tree: Tree) -> np.ndarray:
    depths = [0]
    for parent in tree.parents[1:]:
        depths.append(depths[parent] + 1)
    return np.array(depths)


def _from_root(combine: Any, values: Array, tree: Tree) -> Array:
    """Replace each value by ``combine(parent's, own)``, level by level."""
    depths, parents = _depths(tree), np.maximum(tree.parents, 0)
    for depth in range(1, depths.max() + 1):
        values = jnp.where(depths == depth, combine(values[..., parents], values), values)
    return values


def _sum_from_root(steps: Array, tree: Tree) -> Array:
    return _from_root(jnp.add, steps, tree)


def _no_less_than_parents(theta: Array, tree: Tree) -> Array:
    """Undo rounding that would put a child just below its parent."""
    return _from_root(lambda parent, own: jnp.where(own < parent, parent, own), theta, tree)


def _less_parents(values: Array, tree: Tree) -> Array:
    parents = np.array(tree.parents)
    return values - jnp.where(parents < 0, 0.0, values[..., parents])
