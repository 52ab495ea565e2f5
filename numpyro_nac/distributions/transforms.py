"""The parameters of one family that nest validly in a tree: a constraint, and a bijection onto it.

Each parameter is mapped to a *distance* in (0, inf) from the weak end of its range, where the
dependence is least. A tree nests validly if no child's distance is less than its parent's. So the
bijection makes each distance the parent's plus exp(x), for a real number x.

Some values are not *free*: BB1's theta must be equal at all nodes, and with ``tied="depth"`` the
nodes of one depth are equal. The bijection takes one real number for each free value.
"""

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

# Up to this many nodes, selecting ancestors by a mask compiles to a smaller program than gathering
# them by index does. The number is empirical.
_FEW_NODES = 16

Tied = Literal["depth"] | None


class Coordinate(NamedTuple):
    """One parameter of a family, with the map between its values and their distances.

    Attributes:
        name: The parameter's name.
        allowed: Its range in a nested tree.
        order: How it changes from parent to child: "increasing", "decreasing" or "equal".
    """

    name: str
    allowed: Range
    order: str

    @property
    def is_shared(self) -> bool:
        """Whether all nodes must have the same value."""
        return self.order == "equal"

    def size(self, tree: Tree) -> int:
        """Return the number of its free values in a tree with no tied nodes."""
        return 1 if self.is_shared else tree.num_nodes

    def distance(self, value: Array) -> Array:
        """Map values onto (0, inf), so that a child's result is at least its parent's.

        That is the odds between two finite ends, the gap above a lower end, the reciprocal of the
        gap below an upper end, or else the exponential. It is inverted for a decreasing order.
        """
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
        """Return the parameter's values at these distances. This is the inverse of ``distance``."""
        low, high = self.allowed[:2]
        odds = 1 / distance if self.order == "decreasing" else distance
        if high == math.inf:
            return jnp.log(odds) if low == -math.inf else low + odds
        return high - 1 / odds if low == -math.inf else low + (high - low) * (odds / (1 + odds))

    def log_slope(self, distance: Array) -> Array:
        """Return log |d value / d distance|, for the bijection's Jacobian."""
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
        """Whether each child's value keeps this parameter's order with its parent's."""
        if self.is_shared:
            return parent == child
        return parent <= child if self.order == "increasing" else parent >= child

    def undo_rounding(self, values: Array, tree: Tree) -> Array:
        """Return a value for each node that is valid in spite of rounding.

        Rounding may put a free value on an open end of the range, or just past its parent's, and
        the likelihood would then be -inf. Such a value is moved back. A single value is repeated
        for all nodes.
        """
        low, high, includes_low, includes_high, _ = self.allowed
        eps = float(jnp.finfo(values.dtype).eps)
        # The term eps^4 moves a value off an end at 0. It is tiny, but has a finite reciprocal.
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
    """The part that the constraint and the bijection have in common: a tree and a family.

    It holds no arrays, so it is static under ``jit``. ``coordinates`` describes the family's
    parameters.
    """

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
        """The shape of the parameters: (nodes,), or (nodes, parameters) if there are several."""
        count = len(self.coordinates)
        return (self.tree.num_nodes,) if count == 1 else (self.tree.num_nodes, count)

    def split(self, parameters: ArrayLike) -> list[Any]:
        """Check the shape of an array of parameters, and return each parameter's values by node."""
        array = _with_shape(parameters, self.event_shape, self.tree)
        count = len(self.coordinates)
        return [array] if count == 1 else [array[..., index] for index in range(count)]

    def assemble(self, free: list[Array]) -> Array:
        """Build the array of parameters for all nodes from each parameter's free values."""
        tree = self.free_tree
        values = [c.undo_rounding(v, tree) for c, v in zip(self.coordinates, free, strict=True)]
        if self.tied:
            values = [by_depth[..., depths(self.tree)] for by_depth in values]
        return values[0] if len(values) == 1 else jnp.stack(values, axis=-1)

    def tree_flatten(self) -> tuple[Any, Any]:
        names = "tree", "family", "tied", "coordinates"
        return (), ((), {name: getattr(self, name) for name in names})

    def eq(self, other: object, static: bool = False) -> bool:
        """Whether another constraint or transform is the same. NumPyro's ``==`` calls this."""
        is_alike = isinstance(other, _OnTree) and type(other) is type(self)
        return is_alike and self.tree_flatten() == other.tree_flatten()  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.tree, self.family, self.tied))


class Nested(_OnTree, constraints.Constraint):
    """The support of ``nesting_prior``: parameters that are in range and in order on every edge.

    If depths are tied, the nodes of one depth must also be exactly equal.
    """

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
        """Return valid parameters of the prototype's shape, from which NumPyro can start."""
        transform = NestingTransform(self.tree, self.family, self.tied)
        return transform(jnp.zeros(transform.inverse_shape(jnp.shape(prototype))))

    def __repr__(self) -> str:
        return f"Nested({self.family.__name__})"


class NestingTransform(_OnTree, Transform):
    """A bijection from real vectors onto the parameters of a family that nest validly.

    Use it for a prior of your own, or to let dependence vary with covariates: any real input gives
    a valid tree. A node's theta is its parent's plus exp(x), and the root starts from the weak end
    of the range. Where theta is bounded, as for AMH, that sum is its odds.

    A family with several parameters takes their numbers one after the other, and gives a trailing
    axis. BB1 maps its one theta and then each node's delta, ``num_nodes + 1`` numbers, to the shape
    ``(num_nodes, 2)``.

    Args:
        tree: The tree whose nodes the parameters belong to.
        family: The class of a family with scalar parameters, such as ``Clayton``.
        tied: With ``"depth"``, it takes a number for each depth in place of one for each node. The
            result still has an entry for each node.

    Raises:
        TypeError: If ``tree`` is not a ``Tree``, or ``family`` is not the class of such a family.
        ValueError: If the family does not nest in this tree, or ``tied`` has another value.

    Example:
        >>> import numpy as np
        >>> import numpyro_nac as nac
        >>> tree = nac.Tree([[0, 1], [2, 3]])
        >>> nac.NestingTransform(tree, nac.Gumbel)(np.zeros(3)).tolist()
        [2.0, 3.0, 3.0]
    """

    domain = constraints.real_vector

    @property
    def codomain(self) -> constraints.Constraint:
        return Nested(self.tree, self.family, self.tied)

    def __call__(self, x: ArrayLike) -> Array:
        """Map real numbers to parameters that nest. ``transform.inv`` is the inverse.

        Args:
            x: The real numbers, on the last axis. Any axes before it are rows.

        Returns:
            The parameters, shaped ``(..., num_nodes)`` or ``(..., num_nodes, parameters)``.

        Raises:
            ValueError: If the last axis of ``x`` has the wrong length.
        """
        free = self._free(x)
        return _constrain(self, free, cells=free.size)

    def _inverse(self, parameters: ArrayLike) -> Array:
        array = _with_shape(parameters, self.event_shape, self.tree)
        return _unconstrain(self, array, cells=array.size)

    def log_abs_det_jacobian(
        self, x: ArrayLike, y: ArrayLike, intermediates: object = None
    ) -> Array:
        """Return the log of the Jacobian determinant of the free values with respect to ``x``.

        Args:
            x: The real numbers.
            y: The parameters that they map to. NumPyro passes them, but they are not needed.
            intermediates: Not needed either.

        Returns:
            One number for each row of ``x``.
        """
        free = self._free(x)
        return _log_jacobian(self, free, cells=free.size)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the parameters that an input of this shape maps to."""
        return (*shape[:-1], *self.event_shape)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the input that maps to parameters of this shape."""
        size = sum(coordinate.size(self.free_tree) for coordinate in self.coordinates)
        return (*shape[: -len(self.event_shape)], size)

    def _free(self, x: ArrayLike) -> Any:
        """Return the input as an array of floats, and raise if its last axis is wrong."""
        return _with_shape(x, self.inverse_shape(self.event_shape), self.tree, self.tied)

    def _distances(self, x: ArrayLike) -> list[tuple[Coordinate, Array]]:
        """Return each parameter with the distances of its free values, for the input ``x``."""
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
    """Map real numbers to parameters, as one compiled program."""
    return transform.assemble([c.value(distances) for c, distances in transform._distances(x)])


@eager_jit()
def _unconstrain(transform: NestingTransform, parameters: Array) -> Array:
    """Map parameters back to real numbers: the log of each distance less its parent's."""
    tree = transform.free_tree
    steps = [
        _less_parents(c.distance(jnp.asarray(transform.free_values(c, values))), tree)
        for c, values in zip(transform.coordinates, transform.split(parameters), strict=True)
    ]
    return jnp.log(jnp.concatenate(steps, axis=-1))


@eager_jit()
def _log_jacobian(transform: NestingTransform, x: Array) -> Array:
    """Return the log of the Jacobian determinant of ``_constrain``, as one compiled program."""
    # A node depends only on its ancestors, so the Jacobian is triangular, with e^x times the slope
    # on its diagonal.
    slopes = (c.log_slope(distances).sum(axis=-1) for c, distances in transform._distances(x))
    return sum(slopes, jnp.sum(x, axis=-1))


def sum_from_root(steps: Array, tree: Tree) -> Array:
    """Return, for each node, the sum of the steps on the path from the root down to it.

    The last axis runs over the nodes. If it has one entry, which stands for all nodes, that is
    returned as it is.
    """
    return steps if steps.shape[-1] == 1 else _along_paths(steps, tree, 0.0).sum(axis=-2)


def _less_parents(totals: Array, tree: Tree) -> Array:
    """Subtract from each node's total its parent's. This is the inverse of ``sum_from_root``."""
    parents = np.array(tree.parents[: totals.shape[-1]])
    return totals - jnp.where(parents < 0, 0.0, totals[..., parents])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _max_from_root(tree: Tree, values: Array) -> Array:
    """Raise each node's value to the largest among its ancestors', to repair rounding.

    Only rounding can make an ancestor's value the larger, so the derivative is the identity.
    """
    return _along_paths(materialize(values), tree, -jnp.inf).max(axis=-2)


_max_from_root.defjvp(lambda tree, values, changes: (_max_from_root(tree, *values), changes[0]))


def _along_paths(values: Array, tree: Tree, filler: float) -> Array:
    """Gather each node's value and its ancestors', so that a reduction can run along paths.

    The result has a new axis before the nodes' axis. Places on it that hold neither the node nor an
    ancestor have ``filler``, which should be the identity of the reduction.
    """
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
    """Tabulate Kendall's tau for a family with one parameter, to see how it varies.

    Returns:
        A grid of distances from the lower end of the range, and tau at each. Points where tau
        cannot be computed are left out. The second argument only keeps the cache apart by
        precision.
    """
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
    """Describe each parameter of a family, and raise if the family cannot nest in the tree.

    If a family of one parameter declares no ``nesting_order``, it is read from how tau varies.
    """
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
    """Return a parameter's range in a nested tree: ``theta_range``, or else its constraint's."""
    if hasattr(family, "theta_range"):
        return family.theta_range
    low = float(getattr(constraint, "lower_bound", -math.inf))
    high = float(getattr(constraint, "upper_bound", math.inf))
    return Range(low, high, includes_low=math.isfinite(low) and bool(constraint(low)))


def _with_shape(values: ArrayLike, shape: tuple[int, ...], tree: Tree, tied: Tied = None) -> Any:
    """Return ``values`` as floats, and raise if their shape does not end in ``shape``."""
    array = as_float_array(values, "The parameters")
    if array.shape[-len(shape) :] != shape:
        raise ValueError(
            f"The parameters have the shape {array.shape}, but for a tree of {tree.num_nodes} "
            f"node(s){', tied by depth,' if tied else ''} it must end in {shape}."
        )
    return array
