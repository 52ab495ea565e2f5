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
from jax import Array, lax, nn
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_nac.concrete import as_float_array, first_index, is_concrete
from numpyro_nac.generators.base import Expansion
from numpyro_nac.generators.family import ExactFamily
from numpyro_nac.generators.links import Power, Shifted
from numpyro_nac.kernel.series import PowerSeries, mix_powers
from numpyro_nac.logspace import Level, softplus
from numpyro_nac.solve import solve_increasing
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
        return NeuralGenerator._unflatten(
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
    damping = 0.8 * math.log(depth + 1)
    tail, log_mix = 1.5 * tail - 2.0 - damping, nn.log_softmax(mix)
    bend = 1.5 * strength + 0.5 * shape - 0.8 - damping
    power = [nn.sigmoid(-tail), nn.sigmoid(tail)]

    # The copula does not identify the scale of t, so the means, and each edge's h'(0), are fixed.
    log_means = 0.5 * (scale - scale.mean(axis=-1, keepdims=True))
    root = jnp.concatenate([*power, log_mix, -bend, -bend - log_means], axis=-1)[..., :1, :]
    edges = jnp.concatenate([*power, log_mix, scale, nn.sigmoid(-bend), nn.sigmoid(bend)], axis=-1)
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
        power, (_, log_shapes, _) = _layers(self.root, 3)
        at_zero, at_infinity = power.a, power.a * jnp.exp(log_shapes.min(axis=0))
        for edge in self._edges():
            power, (_, _, exponents, _) = _layers(edge, 4)
            at_zero, at_infinity = at_zero * power.a, at_infinity * power.a * exponents.max(axis=0)
        return jnp.exp2(-at_infinity), 2 - jnp.exp2(at_zero)

    def __repr__(self) -> str:
        return f"NeuralGenerator(batch_shape={self.batch_shape})"

    def _at_depth(self, depth: int) -> Self:
        """The same, for nodes that are known to have no more than this many edges above them."""
        fixed = (("_parents", self._parents), ("_depth", depth))
        return self._unflatten(fixed, (self.root, self.path))

    def _edges(self) -> list[Array]:
        return [self.path[..., level, :] for level in range(-self._depth, 0)]

    def _networks(self, like: Array) -> list[_Root | _Edge]:
        return [_Root(self.root, like), *(_Edge(edge, like) for edge in self._edges())]

    def _invert(self, level: Level) -> tuple[Array, Array]:
        log_t, log_slope = level.loglog, -level.log
        for layer in self._networks(log_t):
            log_w = _solve(layer, log_t)
            _, elasticity = jax.jvp(layer.log_value, (log_w,), (jnp.ones_like(log_w),))
            log_slope += log_w - log_t - jnp.log(elasticity)
            log_t, log_power_slope = layer.power.invert(log_w)
            log_slope += log_power_slope
        return log_t, log_slope

    def _expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        return _Edge(self.path[..., -1, :], log_t).expand(log_t, order)

    def _expand_root(self, log_t: Array, order: int) -> Expansion:
        slopes: tuple = ()
        for layer in reversed(self._networks(log_t)):
            log_t, more = layer.expand(log_t, order)
            slopes += more
        return log_t, slopes


def _layers(numbers: Array, count: int, like: Array | None = None) -> tuple[Power, list[Array]]:
    """A network's power, and its vectors with the units first, ready to broadcast with ``like``."""
    if like is not None:
        numbers = jnp.expand_dims(numbers, range(max(like.ndim + 1 - numbers.ndim, 0)))
    numbers = jnp.moveaxis(numbers, -1, 0)
    return Power(numbers[0], numbers[1]), jnp.split(numbers[2:], count)


class _Root:
    """psi = sum_k mix_k (1 + w / scale_k)^-shape_k"""

    def __init__(self, numbers: Array, like: Array) -> None:
        self.power, (self.log_mix, log_shapes, log_scales) = _layers(numbers, 3, like)
        self.units = Shifted(log_shapes, log_scale=log_scales)

    def log_value(self, log_w: Array) -> Array:
        """The log of the hazard -log psi, which is linear in w where it would underflow."""
        floor = math.log(jnp.finfo(log_w.dtype).tiny) / 3
        is_linear = log_w < floor
        safe = jnp.where(is_linear, floor, log_w)
        hazards = jnp.exp(self.units.log_weight) * softplus(safe - self.units.log_scale)
        least = lax.stop_gradient(hazards.min(axis=0))
        mix = jnp.exp(self.log_mix)
        fall = sum(mix * jnp.expm1(least - hazards))
        is_near = fall > -0.5
        far = jnp.log(sum(mix * jnp.exp(least - hazards)))
        log_mean = jnp.where(is_near, jnp.log1p(jnp.where(is_near, fall, 0.0)), far)
        return jnp.log(least - log_mean) + (log_w - safe)

    def expand(self, log_t: Array, order: int) -> Expansion:
        log_w, inner = self.power.expand(log_t)
        log_hazards, (log_rates, log_steps, _) = self.units.expand(log_w)
        log_slopes = self.log_mix + log_rates - jnp.exp(log_hazards)
        exponents = jnp.broadcast_to(jnp.exp(self.units.log_weight) + 1, log_slopes.shape)
        slope = mix_powers(PowerSeries(log_slopes, log_steps, exponents), order)
        return -jnp.exp(self.log_value(log_w)), (inner, slope)


class _Edge:
    """h = sum_k mix_k scale_k ((1 + w / scale_k)^a_k - 1) / a_k"""

    def __init__(self, numbers: Array, like: Array) -> None:
        self.power, (self.log_mix, log_scales, a, b) = _layers(numbers, 4, like)
        self.units = Shifted(log_scales, a, b, log_scales)

    def log_value(self, log_w: Array) -> Array:
        terms = self.log_mix + self.units.expand(log_w)[0]
        top = lax.stop_gradient(terms.max(axis=0))
        return top + jnp.log(sum(jnp.exp(terms - top)))

    def expand(self, log_t: Array, order: int) -> Expansion:
        log_w, inner = self.power.expand(log_t)
        _, slopes = self.units.expand(log_w)
        slope = mix_powers(slopes._replace(log_value=self.log_mix + slopes.log_value), order)
        return self.log_value(log_w), (inner, slope)


def _solve(layer: _Root | _Edge, log_value: Array) -> Array:
    """The log w at which a layer has this value. A mixture's lies among its units'."""
    each, _ = layer.units.invert(log_value)
    low, high = each.min(axis=0), each.max(axis=0)
    margin = 64 * jnp.finfo(low.dtype).eps * (1 + jnp.abs(low) + jnp.abs(high))
    start = jnp.sum(jnp.exp(layer.log_mix) * each, axis=0)
    return solve_increasing(
        lambda x: layer.log_value(x) - log_value, start, low - margin, high + margin
    )
