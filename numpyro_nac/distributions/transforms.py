"""The parameters of one family that nest validly: a constraint, and a bijection onto it."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.family import Range
from numpyro_nac.jax_utils.concrete import AnyArray, Mask, as_float_array, evaluate_now, is_double
from numpyro_nac.jax_utils.eager import eager_jit, without_gradient
from numpyro_nac.numerics.logspace import materialize
from numpyro_nac.tree import Tree, depths, require_tree

# Empirical: up to this many nodes, a mask of each one's ancestors compiles to less than indices do.
_FEW_NODES = 16

Tied = Literal["depth"] | None


class Coordinate(NamedTuple):
    """One parameter, as a distance from its weak end that grows from parent to child."""

    name: str
    allowed: Range
    order: str

    @property
    def is_shared(self) -> bool:
        return self.order == "equal"

    def size(self, tree: Tree) -> int:
        """How many free numbers it has in the tree."""
        return 1 if self.is_shared else tree.num_nodes

    def distance(self, value: Array) -> Array:
        """The range mapped onto (0, inf): the odds between two ends, or the gap to a single one."""
        low, high = self.allowed[:2]
        odds: Any
        if (low, high) == (-math.inf, math.inf):
            odds = jnp.exp(value)
        else:
            odds = (value - low if low > -math.inf else 1) / (
                high - value if high < math.inf else 1
            )
        return 1 / odds if self.order == "decreasing" else odds

    def value(self, distance: Array) -> Array:
        """The inverse of ``distance``."""
        low, high = self.allowed[:2]
        odds = 1 / distance if self.order == "decreasing" else distance
        if high == math.inf:
            return jnp.log(odds) if low == -math.inf else low + odds
        return high - 1 / odds if low == -math.inf else low + (high - low) * (odds / (1 + odds))

    def log_slope(self, distance: Array) -> Array:
        """log |d value / d distance|"""
        low, high = self.allowed[:2]
        log_distance = jnp.log(distance)
        log_odds = -log_distance if self.order == "decreasing" else log_distance
        if high == math.inf and low > -math.inf and self.order != "decreasing":
            return jnp.zeros_like(distance)
        if high == math.inf:
            return -log_distance if low == -math.inf else log_odds - log_distance
        if low == -math.inf:
            return -log_odds - log_distance
        return math.log(high - low) + log_odds - 2 * jax.nn.softplus(log_odds) - log_distance

    def is_ordered(self, parent: AnyArray, child: AnyArray) -> AnyArray:
        if self.is_shared:
            return parent == child
        return parent <= child if self.order == "increasing" else parent >= child

    def undo_rounding(self, values: Array, tree: Tree) -> Array:
        """Move a value that was rounded onto an open end, or past its parent's, back."""
        low, high, includes_low, includes_high, _ = self.allowed
        eps = float(jnp.finfo(values.dtype).eps)
        # eps^4 moves an end that is 0. Any tiny number whose reciprocal is finite would do.
        if not includes_low and math.isfinite(low):
            values = jnp.where(values <= low, low + eps * abs(low) + eps**4, values)
        if not includes_high and math.isfinite(high):
            values = jnp.where(values >= high, high - eps * abs(high) - eps**4, values)
        values = jnp.where(values < low, low, values)
        if values.shape[-1] == 1:
            return jnp.broadcast_to(values, (*values.shape[:-1], tree.num_nodes))
        sign = 1 if self.order == "increasing" else -1
        return sign * _max_from_root(tree, sign * values)


class _OnTree:
    """What is defined by a tree and a family alone, and so is static under ``jit``."""

    tied: Tied = None  # for pickles from before it was an argument

    def __init__(self, tree: Tree, family: type[Generator], tied: Tied = None) -> None:
        require_tree(tree)
        if not (tied is None or (isinstance(tied, str) and tied == "depth")):
            raise ValueError(
                f"tied is {tied!r:.80}. Pass 'depth' to give the nodes of one depth the same "
                "parameters, or None to give each node its own."
            )
        self.tree, self.family, self.tied = tree, family, tied
        self.coordinates = _coordinates(tree, family)

    @property
    def free_tree(self) -> Tree:
        """The tree whose nodes each have their own parameters: a chain if depths are tied."""
        if not self.tied:
            return self.tree
        chain: list[Any] = [0]
        for leaf in range(1, depths(self.tree).max() + 1):
            chain = [leaf, chain]
        return Tree(chain)

    def free_values(self, coordinate: Coordinate, values: Any) -> Any:
        """From one parameter's values at every node, select the one or more that are free."""
        if self.tied:
            values = values[..., np.unique(depths(self.tree), return_index=True)[1]]
        return values[..., : coordinate.size(self.free_tree)]

    @property
    def event_shape(self) -> tuple[int, ...]:
        count = len(self.coordinates)
        return (self.tree.num_nodes,) if count == 1 else (self.tree.num_nodes, count)

    def split(self, parameters: ArrayLike) -> list[Any]:
        """Each parameter's values, by node."""
        array = _with_shape(parameters, self.event_shape, self.tree)
        count = len(self.coordinates)
        return [array] if count == 1 else [array[..., index] for index in range(count)]

    def assemble(self, free: list[Array]) -> Array:
        tree = self.free_tree
        values = [c.undo_rounding(v, tree) for c, v in zip(self.coordinates, free, strict=True)]
        if self.tied:
            values = [by_depth[..., depths(self.tree)] for by_depth in values]
        return values[0] if len(values) == 1 else jnp.stack(values, axis=-1)

    def tree_flatten(self) -> tuple[Any, Any]:
        names = "tree", "family", "tied", "coordinates"
        return (), ((), {name: getattr(self, name) for name in names})

    def eq(self, other: object, static: bool = False) -> bool:
        is_alike = isinstance(other, _OnTree) and type(other) is type(self)
        return is_alike and self.tree_flatten() == other.tree_flatten()  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.tree, self.family, self.tied))


class Nested(_OnTree, constraints.Constraint):
    """The parameters that are in range, and in order along every edge."""

    @property
    def event_dim(self) -> int:
        return len(self.event_shape)

    def __call__(self, parameters: ArrayLike) -> Any:
        is_valid: Mask | bool = True
        parents = np.maximum(self.tree.parents, 0)
        for coordinate, values in zip(self.coordinates, self.split(parameters), strict=True):
            values = without_gradient(values)
            is_ordered = coordinate.is_ordered(values[..., parents], values)
            is_valid &= (coordinate.allowed.contains(values) & is_ordered).all(axis=-1)
            if self.tied and not coordinate.is_shared:
                by_depth = self.free_values(coordinate, values)
                is_valid &= (by_depth[..., depths(self.tree)] == values).all(axis=-1)
        return is_valid

    def feasible_like(self, prototype: ArrayLike) -> Array:
        transform = NestingTransform(self.tree, self.family, self.tied)
        return transform(jnp.zeros(transform.inverse_shape(jnp.shape(prototype))))

    def __repr__(self) -> str:
        return f"Nested({self.family.__name__})"


class NestingTransform(_OnTree, Transform):
    """A bijection from R^num_nodes onto the parameters that nest validly.

    A node's theta is its parent's plus exp(x), and the root starts from the weak end of the range.
    Where theta is bounded, as for AMH, that sum is its odds. A family with several parameters
    takes their free numbers one after the other, and gives a trailing axis: BB1 maps its one theta
    and then each node's delta, ``num_nodes + 1`` numbers, to the shape ``(num_nodes, 2)``.
    With ``tied="depth"`` it takes a number for each depth in place of one for each node.

    >>> from numpyro_nac import Gumbel, Tree
    >>> NestingTransform(Tree([0, [1, 2]]), Gumbel)(jnp.zeros(2)).tolist()
    [2.0, 3.0]
    """

    domain = constraints.real_vector

    @property
    def codomain(self) -> constraints.Constraint:
        return Nested(self.tree, self.family, self.tied)

    def __call__(self, x: ArrayLike) -> Array:
        free = self._free(x)
        return _constrain(self, free, cells=free.size)

    def _inverse(self, parameters: ArrayLike) -> Array:
        array = _with_shape(parameters, self.event_shape, self.tree)
        return _unconstrain(self, array, cells=array.size)

    def log_abs_det_jacobian(
        self, x: ArrayLike, y: ArrayLike, intermediates: object = None
    ) -> Array:
        free = self._free(x)
        return _log_jacobian(self, free, cells=free.size)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], *self.event_shape)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        size = sum(coordinate.size(self.free_tree) for coordinate in self.coordinates)
        return (*shape[: -len(self.event_shape)], size)

    def _free(self, x: ArrayLike) -> Any:
        return _with_shape(x, self.inverse_shape(self.event_shape), self.tree, self.tied)

    def _distances(self, x: ArrayLike) -> list[tuple[Coordinate, Array]]:
        free = jnp.asarray(x)
        # Neither 0 nor inf is a valid step. The fourth root leaves room for sums and products.
        limit = math.log(jnp.finfo(free.dtype).max) / 4
        ends = np.cumsum([coordinate.size(self.free_tree) for coordinate in self.coordinates])
        steps = jnp.split(jnp.exp(jnp.clip(free, -limit, limit)), ends[:-1], axis=-1)
        totals = [sum_from_root(step, self.free_tree) for step in steps]
        return list(zip(self.coordinates, totals, strict=True))


biject_to.register(Nested, lambda nested: NestingTransform(nested.tree, nested.family, nested.tied))


@eager_jit()
def _constrain(transform: NestingTransform, x: Array) -> Array:
    return transform.assemble([c.value(distances) for c, distances in transform._distances(x)])


@eager_jit()
def _unconstrain(transform: NestingTransform, parameters: Array) -> Array:
    tree = transform.free_tree
    steps = [
        _less_parents(c.distance(jnp.asarray(transform.free_values(c, values))), tree)
        for c, values in zip(transform.coordinates, transform.split(parameters), strict=True)
    ]
    return jnp.log(jnp.concatenate(steps, axis=-1))


@eager_jit()
def _log_jacobian(transform: NestingTransform, x: Array) -> Array:
    # A node depends only on its ancestors, so the Jacobian is triangular, with e^x times the slope
    # on its diagonal.
    slopes = (c.log_slope(distances).sum(axis=-1) for c, distances in transform._distances(x))
    return sum(slopes, jnp.sum(x, axis=-1))


def sum_from_root(steps: Array, tree: Tree) -> Array:
    """Each node's total along its path. A single step, shared by all nodes, stays as it is."""
    return steps if steps.shape[-1] == 1 else _along_paths(steps, tree, 0.0).sum(axis=-2)


def _less_parents(totals: Array, tree: Tree) -> Array:
    """The inverse of ``sum_from_root``."""
    parents = np.array(tree.parents[: totals.shape[-1]])
    return totals - jnp.where(parents < 0, 0.0, totals[..., parents])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _max_from_root(tree: Tree, values: Array) -> Array:
    """The largest value on each node's path, where only rounding keeps that from being its own."""
    return _along_paths(materialize(values), tree, -jnp.inf).max(axis=-2)


_max_from_root.defjvp(lambda tree, values, changes: (_max_from_root(tree, *values), changes[0]))


def _along_paths(values: Array, tree: Tree, filler: float) -> Array:
    """Each node's value and its ancestors', among fillers, on a new axis before the nodes'."""
    parents, nodes = np.array([*tree.parents, -1]), np.arange(tree.num_nodes)
    above = [nodes]
    for _ in range(depths(tree).max()):
        above.append(parents[above[-1]])
    paths = np.stack(above)
    if tree.num_nodes > _FEW_NODES:
        return jnp.where(paths >= 0, values[..., np.maximum(paths, 0)], filler)
    return jnp.where((paths == nodes[:, None, None]).any(axis=1), values[..., None], filler)


@functools.cache
def tau_by_distance(family: type[Generator], _is_double: bool) -> tuple[np.ndarray, np.ndarray]:
    """Kendall's tau over the range of a family's one parameter, where it can be computed."""
    ((name, constraint),) = family.arg_constraints.items()
    rising, distances = (
        Coordinate(name, _range(family, constraint), "increasing"),
        np.logspace(-2, 2.5, 19),  # four points a decade, over an empirical span
    )
    taus = np.asarray(
        evaluate_now(
            lambda d: family(rising.value(d), validate_args=False).kendall_tau(), distances
        )
    )
    is_known = np.abs(taus) <= 1
    if is_known.sum() < 2:
        raise ValueError(
            f"{family.__name__} has no Kendall's tau over the range of its {name}. Check psi."
        )
    return distances[is_known], taus[is_known]


def _coordinates(tree: Tree, family: type[Generator]) -> tuple[Coordinate, ...]:
    if not (isinstance(family, type) and issubclass(family, Generator)):
        raise TypeError(
            f"family is {family!r:.80}. Pass the class of a family, such as Clayton. The weights "
            "of a NeuralFamily need no constraint: give them a normal prior."
        )
    name, given = family.__name__, family.arg_constraints
    if not given or any(constraint.event_dim for constraint in given.values()):
        raise TypeError(
            f"{name} does not have scalar parameters to order. Give it a prior yourself."
        )
    if tree.dim > family.most_valid_columns or (tree.num_nodes > 1 and not family.can_nest):
        needs = "flat pair" if family.most_valid_columns == 2 else "flat tree"
        raise ValueError(f"{name} does not nest, so it needs a {needs}. Use another family.")
    orders = family.nesting_order or dict.fromkeys(given, "increasing")
    if not family.nesting_order and family.can_nest:
        if len(given) == 1:  # a child's tau is at least its parent's
            _, taus = tau_by_distance(cast(Any, family), is_double())
            orders = dict.fromkeys(given, "increasing" if taus[-1] > taus[0] else "decreasing")
        elif tree.num_nodes > 1:
            raise TypeError(
                f"{name} has several parameters, so declare how they nest, as in nesting_order = "
                f"{orders}, with 'increasing', 'decreasing' or 'equal' for each."
            )
    return tuple(Coordinate(key, _range(family, given[key]), orders[key]) for key in given)


def _range(family: type[Generator], constraint: constraints.Constraint) -> Range:
    if hasattr(family, "theta_range"):
        return family.theta_range
    low = float(getattr(constraint, "lower_bound", -math.inf))
    high = float(getattr(constraint, "upper_bound", math.inf))
    return Range(low, high, includes_low=math.isfinite(low) and bool(constraint(low)))


def _with_shape(values: ArrayLike, shape: tuple[int, ...], tree: Tree, tied: Tied = None) -> Any:
    array = as_float_array(values, "The parameters")
    if array.shape[-len(shape) :] != shape:
        raise ValueError(
            f"The parameters have the shape {array.shape}, but for a tree of {tree.num_nodes} "
            f"node(s){', tied by depth,' if tied else ''} it must end in {shape}."
        )
    return array
