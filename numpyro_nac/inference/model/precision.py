"""Compute in float64 for the length of one call, whatever precision the user's program has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")


def in_float64(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function so that JAX computes in float64 while it runs.

    The setting belongs to the calling thread, so a thread that the function starts must make it
    again. The function should return NumPy arrays, since JAX's float64 arrays do not mix well with
    a float32 program.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return wrapper
