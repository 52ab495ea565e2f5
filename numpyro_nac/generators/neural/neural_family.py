"""The public ``NeuralFamily``, and the generator that it builds from a vector of weights.

The root's psi is a mixture of gamma Laplace transforms. Each child's psi is its parent's composed
with a Bernstein function, a mixture of the units ((1 + w / scale)^a - 1) / a. Every network first
raises t to a power, w = t^alpha, which gives it upper tail dependence. This construction is a valid
nested copula for every real weight vector. docs/neural.md says what each weight means.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, nn
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_nac.generators.family import ExactFamily
from numpyro_nac.generators.neural.networks import Network, invert
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.jax_utils.concrete import as_float_array, first_index, is_concrete
from numpyro_nac.kernel.layout import Segments
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.tree import Tree, depths, require_tree

# Each weight acts as _WEIGHT_LIMIT * tanh(weight / _WEIGHT_LIMIT), so that none can cause overflow.
_WEIGHT_LIMIT = 12.0


@jax.tree_util.register_static
@dataclass(frozen=True)
class NeuralFamily:
    """A flexible family of nested copulas, whose shape is learned from the data.

    It has a small network for the root of ``tree``, and one for each edge. Call it on a vector of
    weights to get a generator for the whole tree. Any real weights give a valid copula, so they
    need no constraint, and standard normal weights are a weakly informative prior.

    Args:
        tree: The tree that the generator is for.
        width: The number of units in each network.

    Raises:
        TypeError: If ``tree`` is not a ``Tree``.
        ValueError: If ``width`` is not a positive integer.

    Example:
        >>> import numpy as np
        >>> import numpyro_nac as nac
        >>> tree = nac.Tree([0, {"pair": [1, 2]}])
        >>> family = nac.NeuralFamily(tree, width=2)
        >>> copula = nac.NestedArchimedean(tree, family(np.zeros(family.num_weights)))
        >>> copula.event_shape
        (3,)
    """

    tree: Tree
    width: int = field(default=3, kw_only=True)

    def __post_init__(self) -> None:
        require_tree(self.tree)
        if not isinstance(self.width, Integral) or self.width < 1:
            raise ValueError(f"width is {self.width!r}. Pass a whole number of units, from 1.")

    @property
    def num_weights(self) -> int:
        """The length of the weight vector, which has ``2 + 3 * width`` entries for each node."""
        return self.tree.num_nodes * (2 + 3 * self.width)

    def layers(self) -> dict[str, slice]:
        """Locate each layer in the weight vector, so that you can give it a prior of its own.

        Returns:
            A slice of the weights for each key ``"<node>.<layer>"``, in the vector's order. Each
            node has the layers ``tail``, ``strength``, ``shape``, ``scale`` and ``mix``.

        Example:
            >>> import numpyro_nac as nac
            >>> family = nac.NeuralFamily(nac.Tree([0, {"pair": [1, 2]}]), width=2)
            >>> family.layers()["pair.shape"]
            slice(10, 12, None)
        """
        sizes = {"tail": 1, "strength": 1} | dict.fromkeys(("shape", "scale", "mix"), self.width)
        layers, start = {}, 0
        for node in self.tree.node_names:
            for layer, size in sizes.items():
                layers[f"{node}.{layer}"] = slice(start, start + size)
                start += size
        return layers

    def __call__(self, weights: ArrayLike) -> NeuralGenerator:
        """Build the generator that a vector of weights defines.

        Args:
            weights: Real numbers, with ``num_weights`` on the last axis. Any leading axes, such as
                rows or posterior draws, are batch axes.

        Returns:
            A generator for the whole tree, whose last batch axis runs over the nodes. Pass it to
            ``NestedArchimedean``, or call its ``kendall_tau`` or ``tail_dependence``.

        Raises:
            ValueError: If the last axis has the wrong length, or a concrete weight is not finite.

        Example:
            >>> import numpy as np
            >>> import numpyro_nac as nac
            >>> family = nac.NeuralFamily(nac.Tree([0, {"pair": [1, 2]}]), width=2)
            >>> family(np.zeros((100, family.num_weights))).batch_shape
            (100, 2)
        """
        raw = as_float_array(weights, "weights")
        if raw.shape[-1:] != (self.num_weights,):
            raise ValueError(
                f"weights has the shape {raw.shape}, but this family has {self.num_weights} on its "
                "last axis. Use family.num_weights."
            )
        if is_concrete(raw) and (index := first_index(~np.isfinite(raw))) is not None:
            raise ValueError(f"weights{list(index)} is {raw[index]}. Pass finite numbers.")
        return NeuralGenerator.tree_unflatten(
            (("_parents", self.tree.parents), ("_depth", int(depths(self.tree).max()))),
            _decode(self, raw),
        )


@jax.jit
def _decode(family: NeuralFamily, raw: Array) -> tuple[Array, Array]:
    """Convert unconstrained weights to the two parameters of a ``NeuralGenerator``.

    For each node, the results hold the constrained parameters of the root's network, and those of
    every edge on the path from the root down to that node. Shorter paths are padded at the start
    with the identity.
    """
    tree, width = family.tree, family.width
    weights = jnp.where(jnp.isfinite(raw), _WEIGHT_LIMIT * jnp.tanh(raw / _WEIGHT_LIMIT), jnp.nan)
    weights = weights.reshape(*raw.shape[:-1], tree.num_nodes, -1)
    tail, strength, shape, scale, mix = jnp.split(weights, np.cumsum([1, 1, width, width]), -1)
    # In a deeper tree each edge adds less dependence, so that the prior on the deepest node's tau
    # stays about the same.
    depth = int(depths(tree).max())
    # The constants are empirical. They define what each weight means, so they must not change.
    damping = 0.8 * math.log(depth + 1)
    tail, log_mix = 1.5 * tail - 2.0 - damping, nn.log_softmax(mix)
    logit_b = 1.5 * strength + 0.5 * shape - 0.8 - damping
    power = [nn.sigmoid(-tail), nn.sigmoid(tail)]

    # The copula does not identify the scale of t. So the root's log means are centred, and each
    # edge's network has a slope of 1 at w = 0.
    log_means = 0.5 * (scale - scale.mean(axis=-1, keepdims=True))
    root = jnp.concatenate([*power, log_mix, -logit_b, -logit_b - log_means], axis=-1)[..., :1, :]
    edges = jnp.concatenate(
        [*power, log_mix, scale, nn.sigmoid(-logit_b), nn.sigmoid(logit_b)], axis=-1
    )
    # The root's place among the edges holds the identity, which pads the shorter paths.
    identity = np.repeat([1.0, 0.0, -math.log(width), 0.0, 1.0, 0.0], [1, 1] + [width] * 4)
    edges = edges.at[..., 0, :].set(identity.astype(edges.dtype))
    paths = [np.arange(tree.num_nodes)]
    while len(paths) < depth:
        paths.insert(0, np.maximum(tree.parents, 0)[paths[0]])
    root = jnp.broadcast_to(root, (*edges.shape[:-1], root.shape[-1]))
    return root, edges[..., np.stack(paths, axis=1), :]


class NeuralGenerator(ExactFamily):
    """The generator of every node of one tree, as built by calling a ``NeuralFamily``.

    A node's psi is the root's network composed with the edges on the path down to the node, so each
    node carries the parameters of all those networks.
    """

    arg_constraints = {"root": constraints.real_vector, "path": constraints.real_matrix}
    root: Array
    """The parameters of the root's network, of shape (..., nodes, numbers)."""
    path: Array
    """The parameters of the edges above each node, of shape (..., nodes, depth, numbers)."""
    _parents: tuple[int, ...]
    _depth: int
    """How many edges at the end of ``path`` are used. Any before them are padding."""

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute each node's lower and upper tail dependence, in closed form.

        They follow from the powers of t by which psi falls at infinity, and 1 - psi rises from 0.
        """
        root, *edges = self.networks()
        at_zero, at_infinity = root.power.a, -root.power.a * root.a.max(axis=0)
        for edge in edges:
            at_zero *= edge.power.a
            at_infinity *= edge.power.a * edge.a.max(axis=0)
        return jnp.exp2(-at_infinity), 2 - jnp.exp2(at_zero)

    def __repr__(self) -> str:
        return f"NeuralGenerator(batch_shape={self.batch_shape})"

    def is_for(self, tree: Tree) -> bool:
        """Return whether this generator was built for a tree with exactly these nodes."""
        return self._parents == tree.parents and self.batch_shape[-1:] == (tree.num_nodes,)

    def at_depth(self, depth: int) -> Self:
        """Return a copy that skips the padding, for nodes with at most ``depth`` edges above."""
        fixed = (("_parents", self._parents), ("_depth", depth))
        return self.tree_unflatten(fixed, (self.root, self.path))

    def networks(self, ndim: int = 0) -> list[Network]:
        """Return the networks from the root down, shaped to broadcast with ``ndim`` axes."""
        edges = (self.path[..., level, :] for level in range(-self._depth, 0))
        return [Network.root(self.root, ndim), *(Network.edge(edge, ndim) for edge in edges)]

    def invert_level(self, level: Level) -> tuple[Array, Array]:
        """Return log t and log |dt/du|, by inverting each network on the path in turn."""
        return invert(self.networks(level.log.ndim), level, None)

    def invert_leaves(self, leaves: Segments, level: Level) -> tuple[Array, Array]:
        """Invert each leaf's level. The networks stay by node, so a node needs just one table."""
        return invert(self.networks(), level, leaves)

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        """Expand the edge from the parent, which is the last network on this node's path."""
        return Network.edge(self.path[..., -1, :], log_t.ndim).expand(log_t, order)

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Expand this node's psi, by passing t up through each edge and then the root's network."""
        slopes: tuple = ()
        for layer in reversed(self.networks(log_t.ndim)):
            log_t, more = layer.expand(log_t, order)
            slopes += more
        return log_t, slopes
