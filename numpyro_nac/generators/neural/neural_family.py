"""Neural generators that nest validly for every real weight vector.

The root is a mixture of gamma Laplace transforms, and each child is its parent composed with a
Bernstein function, a mixture of the units ((1 + w / scale)^a - 1) / a. Every network first raises t
to a power, w = t^alpha, which gives it an upper tail. Nothing else is needed for a valid copula.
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

# Weights act as _WEIGHT_LIMIT * tanh(weight / _WEIGHT_LIMIT), which keeps any of them in range.
_WEIGHT_LIMIT = 12.0


@jax.tree_util.register_static
@dataclass(frozen=True)
class NeuralFamily:
    """A network for the root and one for each edge of ``tree``. Call it on a vector of weights.

    Standard normal weights give a weakly informative prior.

    Args:
        tree: The tree that the generator is for.
        width: The number of units in each network.

    >>> family = NeuralFamily(Tree([0, {"pair": [1, 2]}]), width=2)
    >>> family.num_weights, family.layers()["pair.shape"]
    (16, slice(10, 12, None))
    """

    tree: Tree
    width: int = field(default=3, kw_only=True)

    def __post_init__(self) -> None:
        require_tree(self.tree)
        if not isinstance(self.width, Integral) or self.width < 1:
            raise ValueError(f"width is {self.width!r}. Pass a whole number of units, from 1.")

    @property
    def num_weights(self) -> int:
        """The length of the weight vector."""
        return self.tree.num_nodes * (2 + 3 * self.width)

    def layers(self) -> dict[str, slice]:
        """Where each layer lies in the weight vector, by ``"<node>.<layer>"``, in order."""
        sizes = {"tail": 1, "strength": 1} | dict.fromkeys(("shape", "scale", "mix"), self.width)
        layers, start = {}, 0
        for node in self.tree.node_names:
            for layer, size in sizes.items():
                layers[f"{node}.{layer}"] = slice(start, start + size)
                start += size
        return layers

    def __call__(self, weights: ArrayLike) -> NeuralGenerator:
        """The generator, whose last batch axis runs over the nodes."""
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
    """For each node, the root's numbers, and those of each edge on the way down to it."""
    tree, width = family.tree, family.width
    weights = jnp.where(jnp.isfinite(raw), _WEIGHT_LIMIT * jnp.tanh(raw / _WEIGHT_LIMIT), jnp.nan)
    weights = weights.reshape(*raw.shape[:-1], tree.num_nodes, -1)
    tail, strength, shape, scale, mix = jnp.split(weights, np.cumsum([1, 1, width, width]), -1)
    # More levels mean weaker steps, so that the prior on the deepest tau stays about the same.
    depth = int(depths(tree).max())
    # The constants are empirical. They define what each weight means, so they must not change.
    damping = 0.8 * math.log(depth + 1)
    tail, log_mix = 1.5 * tail - 2.0 - damping, nn.log_softmax(mix)
    logit_b = 1.5 * strength + 0.5 * shape - 0.8 - damping
    power = [nn.sigmoid(-tail), nn.sigmoid(tail)]

    # The copula does not identify the scale of t, so the means, and each edge's h'(0), are fixed.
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
    """What a ``NeuralFamily`` returns."""

    arg_constraints = {"root": constraints.real_vector, "path": constraints.real_matrix}
    root: Array
    path: Array
    _parents: tuple[int, ...]
    _depth: int
    """How many edges at the end of ``path`` may be more than padding."""

    def tail_dependence(self) -> tuple[Array, Array]:
        root, *edges = self.networks()
        at_zero, at_infinity = root.power.a, -root.power.a * root.a.max(axis=0)
        for edge in edges:
            at_zero *= edge.power.a
            at_infinity *= edge.power.a * edge.a.max(axis=0)
        return jnp.exp2(-at_infinity), 2 - jnp.exp2(at_zero)

    def __repr__(self) -> str:
        return f"NeuralGenerator(batch_shape={self.batch_shape})"

    def is_for(self, tree: Tree) -> bool:
        """Whether this has the networks of exactly that tree's nodes."""
        return self._parents == tree.parents and self.batch_shape[-1:] == (tree.num_nodes,)

    def at_depth(self, depth: int) -> Self:
        """The same, for nodes that are known to have no more than this many edges above them."""
        fixed = (("_parents", self._parents), ("_depth", depth))
        return self.tree_unflatten(fixed, (self.root, self.path))

    def networks(self, ndim: int = 0) -> list[Network]:
        """From the root down, ready to broadcast with arrays that have this many axes."""
        edges = (self.path[..., level, :] for level in range(-self._depth, 0))
        return [Network.root(self.root, ndim), *(Network.edge(edge, ndim) for edge in edges)]

    def invert_level(self, level: Level) -> tuple[Array, Array]:
        return invert(self.networks(level.log.ndim), level, None)

    def invert_leaves(self, leaves: Segments, level: Level) -> tuple[Array, Array]:
        return invert(self.networks(), level, leaves)

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        return Network.edge(self.path[..., -1, :], log_t.ndim).expand(log_t, order)

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        slopes: tuple = ()
        for layer in reversed(self.networks(log_t.ndim)):
            log_t, more = layer.expand(log_t, order)
            slopes += more
        return log_t, slopes
