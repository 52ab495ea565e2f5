"""Convert the arrays among a model's arguments, and leave the other arguments as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from numpyro_nac.jax_utils.concrete import AnyArray, is_concrete

T = TypeVar("T")


def gather_shards(arguments: T) -> T:
    """Replace each array that lies on a device mesh by an ordinary array with all of its rows.

    The result can be read in full, and used with no mesh. If an array is spread over several
    processes, all of them must make this call together.
    """

    def gather(array: AnyArray) -> AnyArray:
        if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
            return array
        if len(array.sharding.device_set) == 1 and jax.typeof(array).sharding.mesh.empty:
            return array
        rows = array if is_concrete(array) else multihost_utils.process_allgather(array, tiled=True)
        with jax.set_mesh(None):
            return jnp.asarray(np.asarray(rows))

    return map_arrays(gather, arguments)


def widen_floats(arguments: T) -> T:
    """Replace each array of float32, or of a narrower float, by the same numbers in float64.

    A program that has not enabled float64 makes all its JAX arrays in float32, and the model's
    arithmetic on those alone would stay in float32. JAX must be set to float64 during this call.
    """

    def widen(array: AnyArray) -> AnyArray:
        is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 8
        return array.astype(np.float64) if is_narrow else array

    return map_arrays(widen, arguments)


def map_arrays(function: Callable[[AnyArray], AnyArray], value: Any) -> Any:
    """Apply a function to an array, or to each array inside nested dicts, lists and tuples.

    ``jax.tree.map`` would sort a dict's keys, and a model may depend on their order.
    """
    if isinstance(value, np.ndarray | jax.Array):
        return function(value)
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    if type(value) not in (dict, list, tuple) and not is_named_tuple:
        return value
    parts = list(value.values() if isinstance(value, dict) else value)
    mapped = [map_arrays(function, part) for part in parts]
    if all(new is old for new, old in zip(mapped, parts, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, mapped, strict=True))
    return value._make(mapped) if is_named_tuple else type(value)(mapped)
