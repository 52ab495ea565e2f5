"""Work with distributions that ``vmap`` or ``scan`` has stacked.

Such a distribution holds many *copies*, as ``posterior_joint``'s holds one for each draw. JAX adds
the copies' axes to the front of every array in it, whatever that array's own shape, so the arrays
no longer broadcast together. The functions here therefore run a method on one copy at a time. They
also take a distribution that is not stacked, which is then its own only copy.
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
from numpyro_nac.jax_utils.concrete import AnyArray
from numpyro_nac.tree import Tree

# A prediction at 20 times works in about 10 kB a row, so this many rows take a few hundred MB.
_MOST_ROWS_AT_ONCE = 2**15


class Stackable(Distribution):
    """A distribution over a tree's columns that can tell along which axes it has been stacked.

    ``_copies`` starts as a scalar, so after stacking it has exactly the copies' axes.
    ``_row_shape`` is one copy's batch shape.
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
    """Return whether the distribution has any axis of copies."""
    return np.ndim(stacked._copies) > 0


def count(stacked: Stackable) -> int:
    """Return the number of copies, which is 1 if the distribution is not stacked."""
    return np.size(stacked._copies)


def full_shape(stacked: Stackable) -> tuple[int, ...]:
    """Return the true batch shape: the copies' axes, and then the rows'.

    Use it in place of ``batch_shape``, which stacking does not update.
    """
    return np.shape(stacked._copies) + stacked._row_shape


def with_rows(stacked: S, shape: tuple[int, ...]) -> S:
    """Return the same distribution, with ``full_shape`` and ``batch_shape`` set to ``shape``.

    The present shape must broadcast to it. No array changes.
    """
    wider = copy.copy(stacked)
    wider._row_shape, wider._batch_shape = shape[np.ndim(stacked._copies) :], shape
    return wider


def by_row(stacked: Stackable, array: A, trailing_dims: int = 1) -> A:
    """Reshape one of the distribution's own arrays, so that it broadcasts against ``full_shape``.

    ``trailing_dims`` is the number of the array's axes that follow the rows', such as the columns.
    """
    leading = np.ndim(stacked._copies)
    if not leading or not np.ndim(array):
        return array
    lacking = len(full_shape(stacked)) + trailing_dims - array.ndim
    return array.reshape(array.shape[:leading] + (1,) * lacking + array.shape[leading:])


def for_each(
    stacked: S,
    method: Callable[..., Array],
    value: ArrayLike,
    points: AnyArray | None = None,
) -> Array:
    """Run ``method(one, rows)`` on each copy and its rows of ``value``, and stack the results.

    A prediction also gives ``points``, such as times, on a last axis, and its method gets them as a
    third argument. Their other axes broadcast against the rows. Since a prediction needs far more
    memory than its result does, it is run on only a few copies at a time.
    """
    copies, batch_shape = np.shape(stacked._copies), full_shape(stacked)
    rows = as_rows_of(value, stacked.tree, batch_shape)
    if not copies:
        arguments = (rows,) if points is None else (rows, points)
        return meshes.call(method, max(rows.ndim - 1, len(batch_shape)), stacked, *arguments)
    shape = jnp.broadcast_shapes(rows.shape[:-1], batch_shape)
    rows, axis = jnp.broadcast_to(rows, (*shape, stacked.tree.dim)), len(shape) - len(batch_shape)
    if copies[0] == 1:  # an axis that only broadcasts
        return for_each(jax.tree.map(lambda x: x[0], stacked), method, rows, points)
    if points is None:
        return jax.vmap(lambda one, x: for_each(one, method, x), (0, axis), axis)(stacked, rows)

    own_points = None
    if points.ndim > len(batch_shape):  # they have the copies' axis too
        own_points = jnp.moveaxis(jnp.broadcast_to(points, (*shape, points.shape[-1])), axis, 0)

    def of_copy(given: tuple[S, Array, Array | None]) -> Array:
        return for_each(given[0], method, given[1], points if given[2] is None else given[2])

    mapped = stacked, jnp.moveaxis(rows, axis, 0), own_points
    if math.prod(shape) <= _MOST_ROWS_AT_ONCE:
        return jax.vmap(of_copy, out_axes=axis)(mapped)
    # The size divides the number of copies, since a last, shorter batch would be compiled again.
    most = max(_MOST_ROWS_AT_ONCE * copies[0] // math.prod(shape), 1)
    size = max(n for n in range(1, most + 1) if copies[0] % n == 0)
    return jnp.moveaxis(jax.lax.map(of_copy, mapped, batch_size=size), 0, axis)


def for_parameters(stacked: S, measure: Callable[[S], Array], trailing_dims: int) -> Array:
    """Return ``measure(one)`` for each copy, where it depends on the parameters and on no data.

    ``trailing_dims`` is the number of axes that the measure has after those of the rows.
    """

    def of_copy(one: S, _: Array) -> Array:
        result = measure(one)
        if not is_stacked(stacked):
            return result
        # The copies' axes must stay to the left of all the rows', so none of those may be left out.
        return jnp.expand_dims(result, range(len(full_shape(one)) + trailing_dims - result.ndim))

    return for_each(stacked, of_copy, np.zeros(stacked.tree.dim))


def draw_shape(
    stacked: Stackable, value: ArrayLike, sample_shape: tuple[int, ...]
) -> tuple[int, ...]:
    """Return the shape of the rows to draw: the sample's axes, then the batch's and value's."""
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
    """Draw rows of this shape by ``method(one, value, key, shape)``, with a key for each copy."""
    copies = np.shape(stacked._copies)
    if not copies:
        return meshes.call(
            lambda one, x, k: method(one, x, k, shape), len(shape), stacked, value, key
        )
    # Each copy finds its own number in ``_copies``, and folds that into the key.
    numbered = copy.copy(stacked)
    numbered._copies = jnp.arange(math.prod(copies), dtype=float).reshape(copies)

    def draw(one: S, x: Array) -> Array:
        return method(one, x, jax.random.fold_in(key, one._copies.astype(int)), x.shape[:-1])

    return for_each(numbered, draw, jnp.broadcast_to(value, (*shape, stacked.tree.dim)))
