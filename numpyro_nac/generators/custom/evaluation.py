"""Run a formula, which is written for one t and one node, over a whole batch."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_nac.generators.batching import GeneratorBatch
from numpyro_nac.kernel import taylor
from numpyro_nac.kernel.shapes import Batched, Coefficients

_Terms = TypeVar("_Terms", Array, list[Array])


def evaluate(generator: GeneratorBatch, method: str, x: Array) -> Array:
    """A method that is written for a scalar and one node's parameters, over a whole batch."""
    shape, flat, (x,) = _flatten(generator, x)
    result = _vectorise(method)(x, flat)
    return result.reshape(shape + result.shape[1:])


def psi_terms(
    generator: GeneratorBatch, log_t: Batched, log_step: Batched, order: int
) -> Coefficients:
    """The coefficients of psi(t - step * x)."""
    return _expand(taylor.expand, generator, log_t, log_step, order)


def hazard_terms(
    generator: GeneratorBatch, log_t: Batched, log_step: Batched, order: int
) -> Coefficients:
    """The coefficients of -log psi(t - step * x)."""
    return -_expand(taylor.expand_log, generator, log_t, log_step, order)


def hazard_near(generator: GeneratorBatch, log_t: Array, order: int) -> list[Array]:
    """The first few coefficients of L(t - t * x), for L = -log psi: L, -t L', t^2 L'' / 2."""
    return [-term for term in _expand(taylor.differentiate_log, generator, log_t, log_t, order)]


@partial(jax.jit, static_argnums=(0, 4))
def _expand(
    expand: Callable[..., _Terms],
    generator: GeneratorBatch,
    log_t: Array,
    log_step: Array,
    order: int,
) -> _Terms:
    shape, flat, (t, step) = _flatten(generator, jnp.exp(log_t), jnp.exp(log_step))
    terms = expand(_vectorise("psi"), t, -step, order, flat, is_rough=generator.is_noisy)
    return jax.tree.map(lambda x: x.reshape(*x.shape[:-1], *shape), terms)


def _vectorise(method: str) -> Callable[[Array, GeneratorBatch], Array]:
    return jax.vmap(lambda x, one: jnp.asarray(getattr(one, method)(x), x.dtype))


def _flatten(
    generator: GeneratorBatch, *arrays: Array
) -> tuple[tuple[int, ...], GeneratorBatch, list[Array]]:
    """The common batch shape, and the generator and the arrays with that as one axis."""
    shape = jnp.broadcast_shapes(generator.batch_shape, *map(jnp.shape, arrays))

    def flatten(x: Array, event_dim: int = 0) -> Array:
        event = jnp.shape(x)[jnp.ndim(x) - event_dim :]
        return jnp.broadcast_to(x, shape + event).reshape(math.prod(shape), *event)

    return shape, generator.map_parameters(flatten), list(map(flatten, arrays))
