"""Shorten the time spent compiling when the package is called outside ``jit``.

NumPyro's ``MCMC`` and ``SVI`` evaluate the model eagerly before they start, and nearly all of that
time is compiling. ``EagerJit`` makes each step of such a call one program. Work is measured in
*cells*, which is rows times columns.

A small job also skips XLA's optimiser, so each function has two compiled forms. In two runs on 100
rows of 8 columns, that shortened NumPyro's start by 0.6 and 2.4 CPU seconds under Clayton, and by
6.0 and 3.6 under Frank, out of 7 to 20 (JAX 0.12.2).
"""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import lax

from numpyro_nac.jax_utils.concrete import is_concrete, keep_concrete

T = TypeVar("T")

# This option halves the time to compile a program, and makes it run two to five times as long.
_UNOPTIMISED = {"xla_backend_optimization_level": 0}
# Earlier versions of JAX may raise an error when a program with compiler options is differentiated.
_CAN_DIFFERENTIATE_UNOPTIMISED = jax.__version_info__ >= (0, 12, 2)

# These thresholds are empirical. Up to this many cells, an unoptimised program still runs faster
# than its operations would if they were dispatched one by one.
_FEW_CELLS, _FEW_CELLS_UNDER_GRAD = 2000, 10_000
# Up to this many cells over all of a program's runs, it loses less time than its compiling saves.
_FEW_CELLS_IN_ALL = 500_000


class EagerJit(Generic[T]):
    """Compile a function of pytrees as one program when it is called outside ``jit``.

    Without this, JAX compiles each of its hundreds of operations separately, which takes far longer
    than running them. The program is kept for later arguments of the same shapes. Under ``jit`` the
    function is simply called, so that concrete arguments stay concrete. ``static`` has the
    positions of the static arguments.
    """

    def __init__(self, function: Callable[..., T], static: tuple[int, ...] = ()) -> None:
        self.function = function
        self._optimised = jax.jit(function, static_argnums=static)
        self._unoptimised = jax.jit(function, static_argnums=static, compiler_options=_UNOPTIMISED)

    def __call__(self, *args: Any, cells: float = math.inf, can_flatten: bool = True) -> T:
        """Call the function, as a compiled program unless this call is itself being compiled.

        ``cells`` is the amount of work, and a small amount skips XLA's optimiser. Pass
        ``can_flatten=False`` if an argument, such as a user's margin, cannot be passed to ``jit``.
        The function then runs operation by operation.
        """
        if not can_flatten or is_staged():
            return self.function(*args)
        traced = [x for x in jax.tree.leaves(args) if isinstance(x, jax.core.Tracer)]
        is_small = cells <= (_FEW_CELLS_UNDER_GRAD if traced else _FEW_CELLS)
        if is_small and traced:  # under vmap there is no telling how much work there is
            is_small = _CAN_DIFFERENTIATE_UNOPTIMISED and is_concrete(lax.stop_gradient(traced))
        return (self._unoptimised if is_small else self._optimised)(*args)


def eager_jit(*static: int) -> Callable[[Callable[..., T]], EagerJit[T]]:
    """Return a decorator that makes an ``EagerJit``, given the static arguments' positions."""
    return lambda function: EagerJit(function, static)


def jit_for(cells: float, function: Callable[..., T]) -> Callable[..., T]:
    """Return ``jax.jit(function)``, without XLA's optimiser if the work is too short to repay it.

    ``cells`` is the total over all the calls that will be made. The result must be called at the
    top level, since JAX 0.10 refuses compiler options inside ``jit``, ``grad`` or a compiled loop.
    """
    return jax.jit(function, compiler_options=_UNOPTIMISED if cells <= _FEW_CELLS_IN_ALL else None)


def is_staged() -> bool:
    """Return whether operations are being recorded into a program, as under ``jit`` or ``scan``.

    It is false under plain ``grad`` or ``vmap``, which run each operation at once.
    """
    return isinstance(lax.stop_gradient(np.zeros(())), jax.core.Tracer)


def without_gradient(array: Any) -> Any:
    """Return ``array`` with no derivative. Outside ``jit`` it is in NumPy, even under ``grad``."""
    return keep_concrete(array if is_concrete(array) else lax.stop_gradient(array))
