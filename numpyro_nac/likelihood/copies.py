"""Distributions that ``vmap`` or ``scan`` has stacked.

Those add leading axes to every array of a distribution, whatever its own shape, so the arrays no
longer broadcast together. Each copy is therefore computed by itself. The scalar field ``_copies``
takes on the new axes, which is how they are known, and ``_row_shape`` is one copy's batch shape.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.arrays import meshes
from numpyro_nac.likelihood.values import as_rows_of


def full_shape(stacked: Any) -> tuple[int, ...]:
    """The copies' axes, then the rows'."""
    return np.shape(stacked._copies) + stacked._row_shape


def for_each(stacked: Any, method: Callable[[Any, Any], Array], value: Any) -> Array:
    """``method(one, value)``, mapped over the axes along which the copies are stacked."""
    copies, batch_shape = np.shape(stacked._copies), full_shape(stacked)
    value = as_rows_of(value, stacked.tree, batch_shape)
    if not copies:
        return meshes.call(method, max(value.ndim - 1, len(batch_shape)), stacked, value)
    shape = jnp.broadcast_shapes(value.shape[:-1], batch_shape)
    value, axis = jnp.broadcast_to(value, (*shape, stacked.tree.dim)), len(shape) - len(batch_shape)
    if copies[0] == 1:  # an axis that only broadcasts
        return for_each(jax.tree.map(lambda x: x[0], stacked), method, value)
    return jax.vmap(lambda one, x: for_each(one, method, x), (0, axis), axis)(stacked, value)


def draw_each(
    stacked: Any, method: Callable[..., Array], key: Array, value: Any, shape: tuple[int, ...]
) -> Array:
    """``method(one, value, key, shape)``, with a key of its own for each copy."""
    copies = np.shape(stacked._copies)
    if not copies:
        return meshes.call(lambda *own: method(*own, shape), len(shape), stacked, value, key)
    numbered = copy.copy(stacked)
    numbered._copies = jnp.arange(math.prod(copies), dtype=float).reshape(copies)

    def draw(one: Any, x: Array) -> Array:
        return method(one, x, jax.random.fold_in(key, one._copies.astype(int)), x.shape[:-1])

    return for_each(numbered, draw, jnp.broadcast_to(value, (*shape, stacked.tree.dim)))
