"""``nesting_prior``: a prior on the parameters that nest validly, set on Kendall's scale.

A parameter's *height* is -log(1 - f), where f is the fraction of the family's range of tau that it
reaches. Heights run from 0 at the weakest dependence to infinity, so a tree nests validly if each
node's height is its parent's plus a positive step. The prior makes those steps exponential.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from numpyro_nac.distributions.transforms import (
    Coordinate,
    Nested,
    Tied,
    sum_from_root,
    tau_by_distance,
)
from numpyro_nac.generators.base import Generator
from numpyro_nac.jax_utils.concrete import is_double
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.tree import Tree, depths


def nesting_prior(tree: Tree, family: type[Generator], tied: Tied = None) -> Distribution:
    """Return a weakly informative prior on the parameters of a family that nest validly.

    It is set on Kendall's scale, so it means the same for every family. Each node takes a Beta(1,
    levels + 1) fraction of the tau that its parent leaves, where ``levels`` counts the nodes on the
    longest path through it. NUTS, the autoguides and ``fit_mle`` never leave its support.

    Args:
        tree: The tree whose nodes the parameters belong to.
        family: The class of a family with scalar parameters, such as ``Clayton``.
        tied: ``"depth"`` gives the nodes of one depth the same parameters. ``fit_mle`` then counts
            one set for each depth. By default each node has its own.

    Returns:
        A distribution whose value has an entry for each node, whether or not they are tied. For a
        family with several parameters, it has a trailing axis for those.

    Raises:
        TypeError: If ``tree`` is not a ``Tree``, or ``family`` is not the class of such a family.
        ValueError: If the family does not nest in this tree, or ``tied`` has another value.

    Example:
        >>> import numpyro_nac as nac
        >>> tree = nac.Tree([[0, 1], [2, 3]])
        >>> nac.nesting_prior(tree, nac.Clayton, tied="depth").event_shape
        (3,)
        >>> nac.nesting_prior(tree, nac.BB1).event_shape
        (3, 2)
    """
    return _NestingPrior(tree, family, tied)


class _Height(NamedTuple):
    """The map from one parameter's values to their heights (``of``), and its ``inverse``."""

    of: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    scale: float | None = None
    """Where it is given, the slope has the closed form e^-height / scale."""

    def with_log_slope(self, value: Array) -> tuple[Array, Array]:
        """Return the heights of some values, and log |d height / d value| for the density."""
        if self.scale:
            height = self.of(value)
            return height, -height - math.log(self.scale)
        height, slope = jax.jvp(self.of, (value,), (jnp.ones_like(value),))
        return height, jnp.log(jnp.abs(slope))


class _NestingPrior(Distribution):
    """The distribution that ``nesting_prior`` returns.

    Each node's height is its parent's plus an exponential step. A step s uses up the fraction 1 -
    e^-s of the tau that is left, and if s is Exponential(rate), that fraction is Beta(1, rate).
    """

    pytree_aux_fields = ("tree", "family", "tied")
    tied: Tied = None  # for pickles from before it was an argument

    def __init__(self, tree: Tree, family: Any, tied: Tied = None) -> None:
        self.tree, self.family, self.tied = tree, family, tied
        super().__init__(event_shape=Nested(tree, family, tied).event_shape)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Nested:
        return Nested(self.tree, self.family, self.tied)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        cells = math.prod(sample_shape) * self.tree.num_nodes
        return _sample(self, key, tuple(sample_shape), cells=cells)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        nested = self.support
        parts = nested.split(value)
        return _log_prob(self, parts, nested(value), cells=parts[0].size)

    def _rates(self, coordinate: Coordinate) -> np.ndarray:
        """Return the rate of the exponential step for each free value of one parameter.

        It is one more than the number of steps on the longest path through the node, over all the
        family's parameters. So a deep tree has small steps, and depth adds little dependence.
        """
        tree = self.support.free_tree
        below = np.zeros(tree.num_nodes)
        for node in range(tree.num_nodes - 1, 0, -1):
            parent = tree.parents[node]
            below[parent] = max(below[parent], below[node] + 1)
        levels = depths(tree) + below + 1
        steps = sum(1 if other.is_shared else levels for other in self.support.coordinates)
        return (steps + np.ones_like(levels))[: coordinate.size(tree)]

    def _height(self, coordinate: Coordinate) -> _Height:
        """Return the map to heights for one parameter.

        It is exact if the family declares ``prior_scales`` or ``tau_range``. For any other family,
        it is matched to Kendall's scale at the middle of the range only.
        """
        family, exact = self.family, self.family.prior_scales.get(coordinate.name)
        if not exact and (taus := getattr(family, "tau_range", None)):
            low, span = max(taus.low, 0.0), taus.high - max(taus.low, 0.0)
            return _Height(
                lambda theta: -jnp.log1p((low - family.tau_from_theta(theta)) / span),
                lambda height: family.theta_from_tau(low - span * jnp.expm1(-height)),
            )
        scale = exact or _halfway(family)  # any other family is matched at half its tau
        return _Height(
            lambda value: jnp.log1p(coordinate.distance(value) / scale),
            lambda height: coordinate.value(scale * jnp.expm1(height)),
            exact,
        )


@eager_jit(2)
def _sample(prior: _NestingPrior, key: Array, sample_shape: tuple[int, ...]) -> Array:
    """Draw from the prior: sum exponential steps down the tree, and map heights to parameters."""
    nested, values = prior.support, []
    keys = jax.random.split(key, len(nested.coordinates))
    for key, coordinate in zip(keys, nested.coordinates, strict=True):
        rates = prior._rates(coordinate)
        steps = jax.random.exponential(key, (*sample_shape, len(rates))) / rates
        # Keep tau a fraction sqrt(eps) from both ends of its range, where theta may be invalid.
        limit = -math.log(jnp.finfo(steps.dtype).eps) / 2
        heights = jnp.clip(sum_from_root(steps, nested.free_tree), math.exp(-limit), limit)
        values.append(prior._height(coordinate).inverse(heights))
    return nested.assemble(values)


@eager_jit()
def _log_prob(prior: _NestingPrior, parts: list[Array], is_valid: Array) -> Array:
    """Return the prior's log density, or -inf where ``is_valid`` is false.

    ``parts`` has each parameter's values by node. The density is that of the free values only, so a
    value that several nodes have in common counts once.
    """
    nested, total = prior.support, jnp.zeros(())
    for coordinate, values in zip(nested.coordinates, parts, strict=True):
        rates = prior._rates(coordinate)
        free = jnp.asarray(nested.free_values(coordinate, values))
        heights, log_slopes = prior._height(coordinate).with_log_slope(free)
        # A height counts for its own step, and against each of its children's.
        parents = np.array(nested.free_tree.parents[1 : len(rates)], int)
        weights = rates - np.bincount(parents, rates[1:], len(rates))
        total += jnp.sum(np.log(rates) - weights * heights + log_slopes, axis=-1)
    return jnp.where(is_valid & jnp.isfinite(total), total, -jnp.inf)


def _halfway(family: type[Generator]) -> float:
    """Return the scale for the heights of a family that declares none.

    That is the ``Coordinate.distance`` at which its one parameter is halfway through its range of
    tau. It is 1 for a family with several parameters.
    """
    if len(family.arg_constraints) > 1:
        return 1.0
    distances, taus = tau_by_distance(family, is_double())
    # Only positive dependence counts, unless the family has next to none.
    low = max(taus.min(), 0.0) if taus.max() > 0.01 else taus.min()
    order = np.argsort(taus)
    halfway = np.exp(np.interp((low + taus.max()) / 2, taus[order], np.log(distances[order])))
    return float(halfway if taus[-1] > taus[0] or not family.can_nest else 1 / halfway)
