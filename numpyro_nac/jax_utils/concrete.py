"""Tell data that can be checked now from data that JAX is tracing."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_nac.arrays import containers

T = TypeVar("T")

AnyArray = np.ndarray | jax.Array
"""NumPy's where the data are kept concrete, and JAX's where they may be traced."""
Mask = AnyArray | np.bool_
"""Booleans that broadcast against the cells, so that ``np.False_`` marks none."""


def is_concrete(*pytrees: object) -> bool:
    """Whether all values can be read here: none is traced, or held by another process."""
    return all(map(_is_readable, jax.tree.leaves(pytrees)))


def _is_readable(leaf: object) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return False
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated


def evaluate_now(function: Callable[..., T], *args: Any) -> T:
    """``function(*args)``, evaluated at once if the arguments are concrete, even under ``jit``."""
    if not is_concrete(args):
        return function(*args)
    # Unlike ``ensure_compile_time_eval``, this lets inner loops be traced and compiled whole.
    with jax.core.eval_context():
        return function(*args)


def is_double() -> bool:
    """Whether JAX computes in float64."""
    return jnp.result_type(float) == np.float64


def array_module(*pytrees: object) -> Any:
    """NumPy for concrete data, which ``jax.numpy`` would start to trace under ``jit``."""
    return np if is_concrete(*pytrees) else jnp


def keep_concrete(array: Any) -> Any:
    """A NumPy array in place of a concrete JAX one, so that arithmetic on it is not traced."""
    return np.asarray(array) if is_concrete(array) else array


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """``where`` that keeps concrete data concrete."""
    return array_module(condition, if_true, if_false).where(condition, if_true, if_false)


def stop_gradient_unless(is_free: ArrayLike, array: Any) -> Any:
    """``array``, with no derivative where ``is_free``, which matches its first axes, is false."""
    if is_concrete(array):
        return array
    is_free = jnp.expand_dims(is_free, range(jnp.ndim(is_free), jnp.ndim(array)))
    return jnp.where(is_free, array, jax.lax.stop_gradient(array))


def as_array(value: Any, *, numbers_for_ordered: bool = False) -> Any:
    """An array that is traced only if ``value`` is, so that it can be checked under ``jit``.

    Masked cells become NaN. With ``numbers_for_ordered``, so do blanks in ordered categorical
    columns, whose other cells become numbers that rise in the categories' order.
    """
    if isinstance(value, jax.Array):
        return value
    value = containers.unwrap_tables(value, numbers_for_ordered=numbers_for_ordered)
    value = containers.masked_as_nan(value)
    return np.asarray(value) if is_concrete(value) else jnp.asarray(value)


def as_float_array(value: Any, argument: str) -> Any:
    """``as_array`` for numbers. Nulls become NaN, and dates and durations are refused."""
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
    """Where a concrete mask is first true."""
    mask = np.asarray(mask)
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))) if mask.any() else None
