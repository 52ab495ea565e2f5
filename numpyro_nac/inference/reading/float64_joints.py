"""Joint distributions that keep computing in float64 inside a float32 program.

``posterior_joint`` hands the user a distribution whose parameters were fitted in float64. In a
program that has not enabled float64, JAX would round them and compute with about three digits. The
subclasses here hold NumPy arrays, which JAX leaves alone, and set float64 for each method's call.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from numpyro_nac.distributions.joint_distribution import JointDistribution
from numpyro_nac.distributions.mixture import Mixture
from numpyro_nac.distributions.nested import NestedArchimedean
from numpyro_nac.inference.model.argument_arrays import widen_floats
from numpyro_nac.inference.model.notices import warn
from numpyro_nac.jax_utils.concrete import is_concrete, is_double
from numpyro_nac.jax_utils.eager import is_staged

C = TypeVar("C", bound=type)


def _with_float64_methods(cls: C) -> C:
    """Override each public method that a class inherits from this package by ``_in_float64``."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") and method.__module__.startswith("numpyro_nac"):
            setattr(cls, name, _in_float64(method))
    return cls


def _in_float64(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a version of a method that computes in float64, and gives NumPy arrays."""

    @functools.wraps(method)
    def wrapper(self: JointDistribution, *args: Any, **kwargs: Any) -> Any:
        def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            plain = _with_classes(self, NestedArchimedean, Mixture)
            return method(jax.tree.map(jnp.asarray, plain), *args, **kwargs)

        if is_concrete(self, args, kwargs) and not is_staged():
            with jax.enable_x64(True):
                return jax.device_get(call(*widen_floats((args, kwargs))))
        if not is_double():  # JAX cannot change precision in the middle of a traced function
            warn(
                "Under jit, grad or vmap this distribution computes in the program's float32, "
                "with about three digits. Call numpyro.enable_x64() at the start of your program."
            )
        return call(args, kwargs)

    return wrapper


@_with_float64_methods
class Float64Nested(NestedArchimedean):
    """A ``NestedArchimedean`` whose methods compute in float64 and return NumPy arrays."""


@_with_float64_methods
class Float64Mixture(Mixture):
    """A ``Mixture`` whose methods compute in float64 and return NumPy arrays."""


def keep_in_float64(joint: JointDistribution) -> JointDistribution:
    """Return a copy of a float64 distribution that a float32 program can use without loss."""
    return _with_classes(jax.device_get(joint), Float64Nested, Float64Mixture)


def _with_classes(joint: JointDistribution, nested: type, mixture: type) -> JointDistribution:
    """Return a shallow copy of a distribution, and of any components, under these classes."""
    other = copy.copy(joint)
    if isinstance(other, Mixture):
        components: Any = (_with_classes(one, nested, mixture) for one in other.components)
        other.components = tuple(components)
    other.__class__ = mixture if isinstance(other, Mixture) else nested
    return other
