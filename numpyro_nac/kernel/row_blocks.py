"""Evaluate a function that gives one number for each row, in blocks of rows that fit the cache.

Each block's gradient is taken while the block is at hand. Only that gradient is kept, so memory
stays proportional to the data. The tangent is a linear function of that gradient, so forward mode
and Hessians work too. Under a device mesh, each device works through its own rows.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from numpyro_nac.kernel.shapes import RowValues
from numpyro_nac.numerics.logspace import materialize

# Rows are split over the current mesh's axis of this name, if it has one.
MESH_AXIS = "rows"

_Result = TypeVar("_Result")
_RowsFirst = Annotated[Array, "rows ..."]
_WithAux = tuple[RowValues, Any]


def as_rows(
    array: Annotated[Array, "*batch ..."], shape: tuple[int, ...], trailing_dims: int = 1
) -> _RowsFirst:
    """Flatten an array's batch axes into the single axis of rows that ``map_rows`` takes.

    The batch axes are all but the last ``trailing_dims``, and are first broadcast to ``shape``. An
    array that is the same for all rows gets an axis of length 1 instead.
    """
    trailing = array.shape[array.ndim - trailing_dims :]
    if array.size != math.prod(trailing):
        array = jnp.broadcast_to(array, shape + trailing)
    return array.reshape(-1, *trailing)


def rows_first(block: _Result) -> _Result:
    """Move the rows of a block that ``map_rows`` hands over from the last axis to the first."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), block)


def map_rows(function: Callable[..., Array], block_size: int, *arguments: Any) -> RowValues:
    """Apply ``function`` to blocks of about ``block_size`` rows, and return a number for each row.

    The arguments are pytrees whose arrays have the rows on their first axis, or a length of 1 there
    if all rows have the same value. ``function`` gets the same pytrees for one block, with the rows
    moved to the last axis. Each of its results must depend on that row alone. A row whose result is
    not finite gets a gradient of zero.
    """
    return map_rows_with_aux(lambda *block: (function(*block), ()), block_size, *arguments)[0]


def map_rows_with_aux(
    function: Callable[..., tuple[Array, _Result]], block_size: int, *arguments: Any
) -> tuple[RowValues, _Result]:
    """Do as ``map_rows`` does, for a function that also returns auxiliary data.

    The function's second result is a pytree of floats with the rows first, such as error estimates.
    It is returned beside the values, and has no derivative.
    """
    return _split_rows(function, block_size, False, arguments)


def map_rows_with_slope(
    function: Callable[..., tuple[Array, _Result]], block_size: int, *arguments: Any
) -> tuple[RowValues, tuple[RowValues, _Result]]:
    """Do as ``map_rows_with_aux`` does, and also find each row's derivative in the last argument.

    That argument must be one number for each row. The result is ``values, (derivatives, aux)``.
    When a gradient is being taken anyway, this derivative costs almost nothing.
    """
    return _split_rows(function, block_size, True, arguments)


def _split_rows(
    function: Callable[..., _WithAux], block_size: int, has_slope: bool, arguments: Any
) -> _WithAux:
    """Run ``_map_rows`` on flattened arguments, with the rows divided among the mesh's devices.

    Without a mesh axis named ``MESH_AXIS``, or with very few rows, the rows are not divided.
    """
    arrays, structure = jax.tree.flatten(arguments)
    # Under jit, the function is traced once for its value and its gradient.
    flat = jax.jit(lambda *block: function(*jax.tree.unflatten(structure, block)))
    run = partial(_map_rows, flat, block_size, has_slope)
    mesh, num_rows = jax.sharding.get_abstract_mesh(), max(map(len, arrays))
    if MESH_AXIS not in mesh.auto_axes or num_rows < 2 * mesh.shape[MESH_AXIS]:
        return run(*arrays)
    # Left to itself, XLA would gather all rows on every device to cut them into blocks.
    by_row, extra = PartitionSpec(MESH_AXIS), -num_rows % mesh.shape[MESH_AXIS]
    specs = tuple(PartitionSpec() if len(array) == 1 else by_row for array in arrays)
    arrays = [a if len(a) == 1 or not extra else jnp.concatenate([a, a[:extra]]) for a in arrays]
    results = jax.shard_map(run, in_specs=specs, out_specs=by_row, check_vma=False)(*arrays)
    return jax.tree.map(lambda x: x[:num_rows], results)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _map_rows(
    function: Callable[..., _WithAux], block_size: int, has_slope: bool, *arrays: _RowsFirst
) -> _WithAux:
    """Evaluate ``function`` block by block, when no derivative is being taken.

    With ``has_slope``, the derivative in the last array joins the auxiliary results.
    """

    def with_slope(*block: Array) -> _WithAux:
        of_last, last = partial(function, *block[:-1]), block[-1]
        value, slope, aux = jax.jvp(of_last, (last,), (jnp.ones_like(last),), has_aux=True)
        return value, (slope, aux)

    return in_blocks(with_slope if has_slope else function, block_size, arrays)


@partial(_map_rows.defjvp, symbolic_zeros=True)
def _map_rows_jvp(
    function: Callable[..., _WithAux],
    block_size: int,
    has_slope: bool,
    arrays: tuple[Array, ...],
    tangents: tuple[Array, ...],
) -> tuple[_WithAux, _WithAux]:
    """Differentiate ``_map_rows`` by finding each row's gradient inside the loop over blocks.

    A row's tangent is then the inner product of its gradient with the arguments' tangents. With
    ``has_slope``, the auxiliary results also hold each row's derivative in the last array.
    """
    moving = [
        position
        for position, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    ]
    last = len(arrays) - 1
    varied = moving + [last] * (has_slope and last not in moving)

    def value_and_gradients(*block: Array) -> tuple[_WithAux, list[Array]]:
        """Return a block's results, and each row's gradient in the arrays that have tangents."""

        def of_moving(*moved: Array) -> _WithAux:
            replaced = dict(zip(varied, moved, strict=True))
            return function(*(replaced.get(i, array) for i, array in enumerate(block)))

        value, pull_back, aux = jax.vjp(of_moving, *(block[i] for i in varied), has_aux=True)
        found = pull_back(jnp.ones_like(value))
        aux = (found[-1], aux) if has_slope else aux
        # A row without a finite value has no gradient, and must not spoil the others'.
        gradients = [jnp.where(jnp.isfinite(value), g, 0.0) for g in found[: len(moving)]]
        # Without the barrier, XLA computes the gradients in the transposed order, unvectorised.
        return (value, aux), [jnp.moveaxis(g, -1, 0) for g in materialize(gradients)]

    (value, aux), gradients = in_blocks(value_and_gradients, block_size, arrays)
    changes = (
        jnp.sum(gradient * tangents[position], axis=range(1, gradient.ndim))
        for position, gradient in zip(moving, gradients, strict=True)
    )
    return (value, aux), (
        sum(changes, jnp.zeros_like(value)),
        jax.tree.map(jnp.zeros_like, aux),
    )


def in_blocks(function: Callable[..., _Result], block_size: int, arguments: tuple) -> _Result:
    """Apply ``function`` to blocks of about ``block_size`` rows in a loop, and join its results.

    The arguments are as for ``map_rows``: the function gets them with the rows last. It may return
    any pytree of arrays with the rows first. There is no special rule for derivatives.
    """
    arrays, structure = jax.tree.flatten(arguments)
    num_rows = max(map(len, arrays))
    num_blocks = -(-num_rows // block_size)
    size = -(-num_rows // num_blocks)
    if num_blocks > 1 and size > 16:
        # An odd multiple of 8 fills the vector registers, and is not a power of two, whose strides
        # would collide in the cache.
        size = 8 * (-(-size // 8) | 1)
        num_blocks = -(-num_rows // size)
    size = min(size, num_rows)

    def run(start: Array | int) -> _Result:
        rows = (a if len(a) == 1 else lax.dynamic_slice_in_dim(a, start, size) for a in arrays)
        moved = (materialize(jnp.moveaxis(a, 0, -1)) for a in rows)
        block = [jnp.broadcast_to(a, (*a.shape[:-1], size)) for a in moved]
        return function(*jax.tree.unflatten(structure, block))

    if size == num_rows:
        return run(0)

    def unblock(blocks: Array) -> Array:
        # The last block was moved back to end on the last row, so its overlap with the block before
        # is dropped.
        head = blocks[:-1].reshape((num_blocks - 1) * size, *blocks.shape[2:])
        return jnp.concatenate([head, blocks[-1, num_blocks * size - num_rows :]])

    starts = jnp.minimum(jnp.arange(num_blocks) * size, num_rows - size)
    return jax.tree.map(unblock, lax.map(run, starts))
