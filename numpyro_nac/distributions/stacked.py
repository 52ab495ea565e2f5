"""Distributions that ``vmap`` or ``scan`` has stacked.

Those add leading axes to every array of a distribution, whatever its own shape, so the arrays no
longer broadcast together. Each copy is therefore computed by itself.
"""

import copy
import math
from collections.abc import Callable
from numbers import Integral
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from numpyro_nac.censoring.values import as_rows_of
from numpyro_nac.jax_utils import meshes
from numpyro_nac.tree import Tree


class Stackable(Distribution):
    """A distribution over a tree's columns that can tell along which axes it has been stacked.

    The scalar ``_copies`` takes on just those axes, and ``_row_shape`` is one copy's batch shape.
    """

    pytree_data_fields: tuple[str, ...] = ("_copies",)
    pytree_aux_fields: tuple[str, ...] = ("_row_shape",)
    tree: Tree

    def __init__(self, row_shape: tuple[int, ...], validate_args: bool | None) -> None:
        self._copies: Array | np.ndarray = np.zeros(())
        self._row_shape = row_shape
        super().__init__(row_shape, (self.tree.dim,), validate_args=validate_args)


S = TypeVar("S", bound=Stackable)
A = TypeVar("A", Array, np.ndarray)


def is_stacked(stacked: Stackable) -> bool:
    return np.ndim(stacked._copies) > 0


def count(stacked: Stackable) -> int:
    """Return the number of copies, which is 1 if the distribution is not stacked."""
    return np.size(stacked._copies)


def full_shape(stacked: Stackable) -> tuple[int, ...]:
    """The copies' axes, then the rows'."""
    return np.shape(stacked._copies) + stacked._row_shape


def with_rows(stacked: S, shape: tuple[int, ...]) -> S:
    """A copy whose ``full_shape`` and ``batch_shape`` are broadcast to ``shape``."""
    wider = copy.copy(stacked)
    wider._row_shape, wider._batch_shape = shape[np.ndim(stacked._copies) :], shape
    return wider


def by_row(stacked: Stackable, array: A, trailing_dims: int = 1) -> A:
    """One of the distribution's arrays, so that it broadcasts against ``full_shape``."""
    leading = np.ndim(stacked._copies)
    if not leading or not np.ndim(array):
        return array
    lacking = len(full_shape(stacked)) + trailing_dims - array.ndim
    return array.reshape(array.shape[:leading] + (1,) * lacking + array.shape[leading:])


def for_each(stacked: S, method: Callable[[S, Array], Array], value: ArrayLike) -> Array:
    """``method(one, value)``, mapped over the axes along which the copies are stacked."""
    copies, batch_shape = np.shape(stacked._copies), full_shape(stacked)
    rows = as_rows_of(value, stacked.tree, batch_shape)
    if not copies:
        return meshes.call(method, max(rows.ndim - 1, len(batch_shape)), stacked, rows)
    shape = jnp.broadcast_shapes(rows.shape[:-1], batch_shape)
    rows, axis = jnp.broadcast_to(rows, (*shape, stacked.tree.dim)), len(shape) - len(batch_shape)
    if copies[0] == 1:  # an axis that only broadcasts
        return for_each(jax.tree.map(lambda x: x[0], stacked), method, rows)
    return jax.vmap(lambda one, x: for_each(one, method, x), (0, axis), axis)(stacked, rows)


def for_parameters(stacked: S, measure: Callable[[S], Array], trailing_dims: int) -> Array:
    """Return ``measure(one)`` for each copy, where it depends on the parameters and on no data.

    ``trailing_dims`` is the number of axes that the measure has after those of the rows.
    """

    def of_copy(one: S, _: Array) -> Array:
        result = measure(one)
        if is_stacked(stacked):  # the copies' axes must stay to the left of all the rows'
            return jnp.expand_dims(
                result, range(len(full_shape(one)) + trailing_dims - result.ndim)
            )
        return result

    return for_each(stacked, of_copy, np.zeros(stacked.tree.dim))


def draw_shape(
    stacked: Stackable, value: ArrayLike, sample_shape: tuple[int, ...]
) -> tuple[int, ...]:
    """The sample's axes, then those of the distribution and of ``value``'s rows."""
    if isinstance(sample_shape, Integral):
        raise TypeError(f"sample_shape is {sample_shape}. Pass a tuple: ({sample_shape},).")
    return (*sample_shape, *np.broadcast_shapes(np.shape(value)[:-1], full_shape(stacked)))


def draw_each(
    stacked: S,
    method: Callable[[S, Array, Array, tuple[int, ...]], Array],
    key: Array,
    value: ArrayLike,
    shape: tuple[int, ...],
) -> Array:
    """``method(one, value, key, shape)``, with a key of its own for each copy."""
    copies = np.shape(stacked._copies)
    if not copies:
        return meshes.call(
            lambda one, x, k: method(one, x, k, shape), len(shape), stacked, value, key
        )
    numbered = copy.copy(stacked)
    numbered._copies = jnp.arange(math.prod(copies), dtype=float).reshape(copies)

    def draw(one: S, x: Array) -> Array:
        return method(one, x, jax.random.fold_in(key, one._copies.astype(int)), x.shape[:-1])

    return for_each(numbered, draw, jnp.broadcast_to(value, (*shape, stacked.tree.dim)))
