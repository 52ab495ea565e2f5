"""Outside ``jit``, run a step as one program, where JAX would compile each operation by itself.

A sampler evaluates its model once that way before it starts. Nearly all that time is compiling.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import lax

from numpyro_nac.jax_utils.concrete import is_concrete, keep_concrete

T = TypeVar("T")

# The figures and thresholds here are empirical.
# These halve the time to compile, and make a program run two to five times as long.
_UNOPTIMISED = {"xla_backend_optimization_level": 0}
# Up to this many cells, that is less than it takes to dispatch the operations one by one.
_FEW_CELLS, _FEW_CELLS_UNDER_GRAD = 2000, 10_000
# Up to this many cells over all of a program's runs, it is less than they save.
_FEW_CELLS_IN_ALL = 500_000


class EagerJit(Generic[T]):
    """A function of pytrees that is compiled whole, and once for each shape of its arguments.

    Under ``jit`` it is simply called, so that what is concrete stays so.
    """

    def __init__(self, function: Callable[..., T], static: tuple[int, ...] = ()) -> None:
        self.function = function
        self._optimised = jax.jit(function, static_argnums=static)
        self._brief = jax.jit(function, static_argnums=static, compiler_options=_UNOPTIMISED)

    def __call__(self, *args: Any, cells: float = math.inf, can_flatten: bool = True) -> T:
        """``cells`` is the amount of work, and ``can_flatten`` whether ``jit`` can take these."""
        if not can_flatten or is_staged():
            return self.function(*args)
        traced = [x for x in jax.tree.leaves(args) if isinstance(x, jax.core.Tracer)]
        is_brief = cells <= (_FEW_CELLS_UNDER_GRAD if traced else _FEW_CELLS)
        if is_brief and traced:  # under vmap there is no telling how much work there is
            is_brief = _options_survive_grad() and is_concrete(lax.stop_gradient(traced))
        return (self._brief if is_brief else self._optimised)(*args)


def eager_jit(*static: int) -> Callable[[Callable[..., T]], EagerJit[T]]:
    """``EagerJit`` as a decorator, given the positions of the static arguments."""
    return lambda function: EagerJit(function, static)


def jit_for(cells: float, function: Callable[..., T]) -> Callable[..., T]:
    """``jit``, for a program that is called at the top level, on this many cells in all."""
    return jax.jit(function, compiler_options=_UNOPTIMISED if cells <= _FEW_CELLS_IN_ALL else None)


def is_staged() -> bool:
    """Whether operations are being recorded, as by ``jit``. Plain ``grad`` runs them at once."""
    return isinstance(lax.stop_gradient(np.zeros(())), jax.core.Tracer)


def without_gradient(array: Any) -> Any:
    """``array`` with no derivative. Outside ``jit`` it is in NumPy, even under ``grad``."""
    return keep_concrete(array if is_concrete(array) else lax.stop_gradient(array))


@functools.cache
def _options_survive_grad() -> bool:
    """JAX 0.10 refuses to differentiate a program that has compiler options."""
    try:
        jax.eval_shape(jax.grad(jax.jit(lax.sin, compiler_options=_UNOPTIMISED)), 0.0)
    except ValueError:
        return False
    return True
