"""Evaluate a user's formula, or its Taylor series, over a whole batch of arguments.

The user writes psi for one t and one node's parameters. These functions flatten the batch, map the
formula over it, and restore the shape.
"""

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
    """Call the generator's method of this name on each element of ``x``, with broadcasting."""
    shape, flat, (x,) = _flatten(generator, x)
    result = _vectorise(method)(x, flat)
    return result.reshape(shape + result.shape[1:])


def psi_terms(
    generator: GeneratorBatch, log_t: Batched, log_step: Batched, order: int
) -> Coefficients:
    """Return the Taylor coefficients of psi(t - step * x), up to x^order."""
    return _expand(taylor.expand, generator, log_t, log_step, order)


def hazard_terms(
    generator: GeneratorBatch, log_t: Batched, log_step: Batched, order: int
) -> Coefficients:
    """Return the Taylor coefficients of the hazard -log psi(t - step * x), up to x^order."""
    return -_expand(taylor.expand_log, generator, log_t, log_step, order)


def hazard_near(generator: GeneratorBatch, log_t: Array, order: int) -> list[Array]:
    """Return the hazard L = -log psi and its first derivatives at t, as a list of arrays.

    The ``order + 1`` items are the coefficients of L(t - t * x): L, -t L' and t^2 L'' / 2. Searches
    and checks use this in place of ``hazard_terms``, since they need only a low order.
    """
    return [-term for term in _expand(taylor.differentiate_log, generator, log_t, log_t, order)]


@partial(jax.jit, static_argnums=(0, 4))
def _expand(
    expand: Callable[..., _Terms],
    generator: GeneratorBatch,
    log_t: Array,
    log_step: Array,
    order: int,
) -> _Terms:
    """Apply one of the expansions of ``kernel.taylor`` to psi, for each element of the batch."""
    shape, flat, (t, step) = _flatten(generator, jnp.exp(log_t), jnp.exp(log_step))
    terms = expand(_vectorise("psi"), t, -step, order, flat, is_noisy=generator.is_noisy)
    return jax.tree.map(lambda x: x.reshape(*x.shape[:-1], *shape), terms)


def _vectorise(method: str) -> Callable[[Array, GeneratorBatch], Array]:
    """Return a function that maps the named method over flat batches of x and of parameters."""
    return jax.vmap(lambda x, one: jnp.asarray(getattr(one, method)(x), x.dtype))


def _flatten(
    generator: GeneratorBatch, *arrays: Array
) -> tuple[tuple[int, ...], GeneratorBatch, list[Array]]:
    """Broadcast a generator and some arrays together, and flatten their batch to one axis.

    The results are the batch shape, the flat generator and the flat arrays.
    """
    shape = jnp.broadcast_shapes(generator.batch_shape, *map(jnp.shape, arrays))

    def flatten(x: Array, event_dim: int = 0) -> Array:
        """Broadcast one array to the batch shape and flatten that, keeping any event axes."""
        event = jnp.shape(x)[jnp.ndim(x) - event_dim :]
        return jnp.broadcast_to(x, shape + event).reshape(math.prod(shape), *event)

    return shape, generator.map_parameters(flatten), list(map(flatten, arrays))
