"""Tell concrete data, whose values Python can read, from data that JAX is tracing.

Concrete data can be checked, with a clear error, and can decide which program is compiled. Under
``jit``, ``jax.numpy`` traces even operations on constants, which would lose both benefits. So the
helpers here keep concrete data in NumPy.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_nac.arrays import containers

T = TypeVar("T")

AnyArray = np.ndarray | jax.Array
"""A NumPy array where the data are kept concrete, and a JAX array where they may be traced."""
Mask = AnyArray | np.bool_
"""Booleans that broadcast against the cells, so that ``np.False_`` marks none."""


def is_concrete(*pytrees: object) -> bool:
    """Return whether all these values can be read: none is traced, or held by another process."""
    return all(map(_is_readable, jax.tree.leaves(pytrees)))


def _is_readable(leaf: object) -> bool:
    """Return whether one leaf is neither a tracer nor an array with parts in another process."""
    if isinstance(leaf, jax.core.Tracer):
        return False
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated


def evaluate_now(function: Callable[..., T], *args: Any) -> T:
    """Return ``function(*args)``, computed at once for concrete arguments, even under ``jit``.

    The result is then concrete too, so the caller can check it and raise an error.
    """
    if not is_concrete(args):
        return function(*args)
    # Unlike ``ensure_compile_time_eval``, this lets an inner ``jit`` or loop be traced and compiled
    # as one program.
    with jax.core.eval_context():
        return function(*args)


def is_double() -> bool:
    """Return whether JAX is computing in float64."""
    return jnp.result_type(float) == np.float64


def array_module(*pytrees: object) -> Any:
    """Return ``numpy`` for concrete data, so that they stay concrete, and else ``jax.numpy``."""
    return np if is_concrete(*pytrees) else jnp


def keep_concrete(array: Any) -> Any:
    """Convert a concrete array to NumPy, so that arithmetic on it is not traced under ``jit``.

    A traced array is returned as it is.
    """
    return np.asarray(array) if is_concrete(array) else array


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select as ``jnp.where`` does, but in NumPy if all three arguments are concrete."""
    return array_module(condition, if_true, if_false).where(condition, if_true, if_false)


def stop_gradient_unless(is_free: ArrayLike, array: Any) -> Any:
    """Return ``array`` with its derivative blocked wherever ``is_free`` is false.

    ``is_free`` matches the array's first axes. This keeps the NaN of an invalid row out of a
    gradient.
    """
    if is_concrete(array):
        return array
    is_free = jnp.expand_dims(is_free, range(jnp.ndim(is_free), jnp.ndim(array)))
    return jnp.where(is_free, array, jax.lax.stop_gradient(array))


def as_array(value: Any, *, numbers_for_ordered: bool = False) -> Any:
    """Convert a user's input to an array that is traced only if the input is.

    So concrete input can still be checked under ``jit``. Masked cells become NaN. With
    ``numbers_for_ordered``, so do blanks in ordered categorical columns, whose other cells become
    numbers that rise in the categories' order.
    """
    if isinstance(value, jax.Array):
        return value
    value = containers.unwrap_tables(value, numbers_for_ordered=numbers_for_ordered)
    value = containers.masked_as_nan(value)
    return np.asarray(value) if is_concrete(value) else jnp.asarray(value)


def as_float_array(value: Any, argument: str) -> Any:
    """Convert a user's input to an array of floats that is traced only if the input is.

    Nulls and masked cells become NaN, and ordered categories become numbers. Dates, durations and
    anything else that is not a number raise a TypeError that names ``argument``.
    """
    try:
        array = as_array(value, numbers_for_ordered=True)
        if array.dtype.kind in "OUSmM" and value is not None:
            array = containers.objects_as_floats(array)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{argument} must be an array of numbers: {error}") from None
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if array.dtype.kind not in "iub":
        raise TypeError(f"{argument} must be an array of numbers, but it is {value!r:.80}.")
    with jax.ensure_compile_time_eval():
        return array.astype(float)


def first_index(mask: ArrayLike) -> tuple[int, ...] | None:
    """Return the index of a concrete mask's first true entry, or None if it has none."""
    mask = np.asarray(mask)
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))) if mask.any() else None
