"""Evaluate a scalar function of each row in blocks that fit the cache.

Each block's gradient is taken while the block is at hand. Only that gradient is kept, so memory
stays proportional to the data, and the tangent is linear, so forward mode and Hessians work too.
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
_Noted = tuple[RowValues, Any]


def as_rows(
    array: Annotated[Array, "*batch ..."], shape: tuple[int, ...], trailing_dims: int = 1
) -> _RowsFirst:
    """Flatten leading axes that broadcast to ``shape``; to a length of 1 if nothing varies."""
    trailing = array.shape[array.ndim - trailing_dims :]
    if array.size != math.prod(trailing):
        array = jnp.broadcast_to(array, shape + trailing)
    return array.reshape(-1, *trailing)


def rows_first(block: _Result) -> _Result:
    """The arrays of a block that ``map_rows`` hands over, with their rows moved back."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), block)


def map_rows(function: Callable[..., Array], block_size: int, *arguments: Any) -> RowValues:
    """``function(*arguments)``, which gives one number a row, and each from that row alone.

    The arguments are pytrees whose arrays have the rows, or a length of 1, on their first axis.
    ``function`` gets blocks with the rows moved to the last axis.
    """
    return map_rows_with_aux(lambda *block: (function(*block), ()), block_size, *arguments)[0]


def map_rows_with_aux(
    function: Callable[..., tuple[Array, _Result]], block_size: int, *arguments: Any
) -> tuple[RowValues, _Result]:
    """The same, where a second result holds floats for each row that have no derivative."""
    return _split_rows(function, block_size, False, arguments)


def map_rows_with_slope(
    function: Callable[..., tuple[Array, _Result]], block_size: int, *arguments: Any
) -> tuple[RowValues, tuple[RowValues, _Result]]:
    """The same, with the derivative in the last argument among the notes.

    That argument is one number a row. Beside a gradient, its derivative costs almost nothing.
    """
    return _split_rows(function, block_size, True, arguments)


def _split_rows(
    function: Callable[..., _Noted], block_size: int, has_slope: bool, arguments: Any
) -> _Noted:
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
    function: Callable[..., _Noted], block_size: int, has_slope: bool, *arrays: _RowsFirst
) -> _Noted:
    def with_slope(*block: Array) -> _Noted:
        of_last, last = partial(function, *block[:-1]), block[-1]
        value, slope, notes = jax.jvp(of_last, (last,), (jnp.ones_like(last),), has_aux=True)
        return value, (slope, notes)

    return in_blocks(with_slope if has_slope else function, block_size, arrays)


@partial(_map_rows.defjvp, symbolic_zeros=True)
def _map_rows_jvp(
    function: Callable[..., _Noted],
    block_size: int,
    has_slope: bool,
    arrays: tuple[Array, ...],
    tangents: tuple[Array, ...],
) -> tuple[_Noted, _Noted]:
    moving = [
        position
        for position, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    ]
    last = len(arrays) - 1
    varied = moving + [last] * (has_slope and last not in moving)

    def value_and_gradients(*block: Array) -> tuple[_Noted, list[Array]]:
        def of_moving(*moved: Array) -> _Noted:
            replaced = dict(zip(varied, moved, strict=True))
            return function(*(replaced.get(i, array) for i, array in enumerate(block)))

        value, pull_back, notes = jax.vjp(of_moving, *(block[i] for i in varied), has_aux=True)
        found = pull_back(jnp.ones_like(value))
        notes = (found[-1], notes) if has_slope else notes
        # A row without a finite value has no gradient, and must not spoil the others'.
        gradients = [jnp.where(jnp.isfinite(value), g, 0.0) for g in found[: len(moving)]]
        # Without the barrier, XLA computes the gradients in the transposed order, unvectorised.
        return (value, notes), [jnp.moveaxis(g, -1, 0) for g in materialize(gradients)]

    (value, notes), gradients = in_blocks(value_and_gradients, block_size, arrays)
    changes = (
        jnp.sum(gradient * tangents[position], axis=range(1, gradient.ndim))
        for position, gradient in zip(moving, gradients, strict=True)
    )
    return (value, notes), (
        sum(changes, jnp.zeros_like(value)),
        jax.tree.map(jnp.zeros_like, notes),
    )


def in_blocks(function: Callable[..., _Result], block_size: int, arguments: tuple) -> _Result:
    """Run on blocks with their rows last, and join the results, which have their rows first.

    The arguments are as for ``map_rows``.
    """
    arrays, structure = jax.tree.flatten(arguments)
    num_rows = max(map(len, arrays))
    num_blocks = -(-num_rows // block_size)
    size = -(-num_rows // num_blocks)
    if num_blocks > 1 and size > 16:
        # An odd multiple of 8: whole vectors, but no power of two, which would alias in the cache.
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
        # The last block is slid back to end on the last row.
        head = blocks[:-1].reshape((num_blocks - 1) * size, *blocks.shape[2:])
        return jnp.concatenate([head, blocks[-1, num_blocks * size - num_rows :]])

    starts = jnp.minimum(jnp.arange(num_blocks) * size, num_rows - size)
    return jax.tree.map(unblock, lax.map(run, starts))
