"""Arithmetic that keeps the digits which a user's formula would lose as it is written.

Textbook generators lose digits against 1: in 1 - (1 - e^-t)^a for a large t, or in log psi near t =
0. So each value is held as a ``Number``: an exact integer plus a rest. ``RULES`` has the operations
on them, by the names of JAX's primitives.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.numerics.rounding import add_noise


@dataclass(frozen=True)
class Number:
    """An array of values held as integer + rest, so that a tiny rest keeps all of its digits.

    If ``integer`` is None, the value has not been split, and ``rest`` is all of it.
    """

    rest: Any
    integer: Any = None
    logarithm: Callable[[], Array] | None = None
    """For a product of powers and exponentials, a function that gives log |value| without
    underflow.
    """
    depends_on_t: bool = False
    """Whether the value depends on the formula's variable, and not just on its parameters."""

    @property
    def value(self) -> Any:
        """The value as a plain array, rounded to one float."""
        return self.rest if self.integer is None else self.integer + self.rest

    def with_noise(self) -> Number:
        """Return the number with noise added to its rest, to estimate rounding error."""
        # A parameter such as 1 / theta = 1 is exact, and noise in it would be another model.
        may_be_exact = self.integer is None and not self.depends_on_t
        return replace(self, rest=add_noise(self.rest, keep_short=may_be_exact))

    def log_abs(self) -> Array:
        """Return log |value|, accurately even if the value is close to 1 or has underflowed."""
        if self.logarithm is not None:
            return self.logarithm()
        integer = 0.0 if self.integer is None else self.integer
        return _log_abs(
            *jnp.broadcast_arrays(jnp.asarray(integer, jnp.result_type(self.rest)), self.rest)
        )

    def _parts(self) -> tuple[Array, Array]:
        """Return the integer and the rest, splitting a plain value below 1,000 by rounding it."""
        if self.integer is not None:
            return self.integer, self.rest
        fixed = lax.stop_gradient(self.rest)
        integer = jnp.where(jnp.abs(fixed) < 1e3, jnp.round(fixed), 0.0)
        return integer, self.rest - integer


def _add(x: Number, y: Number) -> Number:
    """Return x + y. The integers are added apart from the rests, so they cancel exactly."""
    (x_integer, x_rest), (y_integer, y_rest) = x._parts(), y._parts()
    return Number(x_rest + y_rest, x_integer + y_integer)


def _negate(x: Number) -> Number:
    """Return -x."""
    return Number(-x.rest, None if x.integer is None else -x.integer, x.logarithm)


def _multiply(x: Number, y: Number) -> Number:
    """Return x * y, which stays split into an integer and a rest if both factors are."""
    logarithm = (lambda: x.log_abs() + y.log_abs()) if x.logarithm or y.logarithm else None
    if x.integer is None or y.integer is None:
        return Number(x.value * y.value, None, logarithm)
    return Number(x.integer * y.rest + x.rest * y.value, x.integer * y.integer, logarithm)


def _divide(x: Number, y: Number) -> Number:
    """Return x / y, which stays split into an integer and a rest where y is near 1 or -1."""
    logarithm = (lambda: x.log_abs() - y.log_abs()) if x.logarithm or y.logarithm else None
    if y.integer is None:
        return Number(_ratio(x.value, y.value), None, logarithm)
    x_integer, x_rest = x._parts()
    is_near_one = (jnp.abs(y.integer) == 1) & (jnp.abs(y.rest) < 0.5)
    integer = jnp.where(is_near_one, x_integer * y.integer, 0.0)
    rest = jnp.where(is_near_one, x_rest - integer * y.rest, x.value)
    return Number(_ratio(rest, y.value), integer, logarithm)


def _exp(x: Number) -> Number:
    """Return e^x, which remembers x as its logarithm."""
    value = x.value
    # Near 0, e^x is held as 1 + expm1(x).
    is_small = jnp.abs(value) < 0.5
    rest = jnp.where(is_small, jnp.expm1(value), jnp.exp(value))
    return Number(rest, is_small.astype(rest.dtype), lambda: value)


def log(x: Number) -> Number:
    """Return log x, accurately near x = 1. It is NaN for a negative x."""
    return Number(jnp.where(x.value < 0, jnp.nan, x.log_abs()))


def power(x: Number, y: Number) -> Number:
    """Return x^y, as exp(y log |x|) with its sign. It is NaN for x < 0 unless y is an integer."""
    # `pow` itself is not vectorised on a CPU.
    parity = lax.stop_gradient(y.value) % 2
    sign = jnp.where((x.value >= 0) | (parity == 0), 1.0, jnp.where(parity == 1, -1.0, jnp.nan))
    log_size = y.value * x.log_abs()
    size = _exp(Number(log_size))
    return Number(sign * size.rest, sign * size.integer, lambda: jnp.abs(sign) * log_size)


@jax.custom_jvp
def _ratio(x: Array, y: Array) -> Array:
    """Return x / y, with a derivative that has twice the range of JAX's, which squares y."""
    return x / y


_ratio.defjvps(lambda d, _, x, y: _ratio(d, y), lambda d, ratio, x, y: -ratio * _ratio(d, y))


@jax.custom_jvp
def _log_abs(integer: Array, rest: Array) -> Array:
    """Return log |integer + rest|, keeping the digits of a small rest when the integer is 1 or -1.

    There it sums the series of log(1 + r) = 2 atanh(r / (2 + r)), so that the two branches together
    cost only one logarithm.
    """
    s = integer * rest / (2 + integer * rest)
    q = s * s
    # For |rest| < 0.1, the first term left out is q^6 / 13 < 4e-17.
    series = 2 * s * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q / 11)))))
    is_near_one = (jnp.abs(integer) == 1) & (jnp.abs(rest) < 0.1)
    return jnp.where(is_near_one, series, jnp.log(jnp.abs(integer + rest)))


_log_abs.defjvps(None, lambda d, _, integer, rest: _ratio(d, integer + rest))

_ONE = Number(0.0, 1.0)
RULES: dict[str, Callable[..., Number]] = {
    "add": _add,
    "sub": lambda x, y: _add(x, _negate(y)),
    "neg": _negate,
    "mul": _multiply,
    "div": _divide,
    "exp": _exp,
    "expm1": lambda x: _add(_exp(x), _negate(_ONE)),
    "log": log,
    "log1p": lambda x: log(_add(x, _ONE)),
    "pow": power,
    "sqrt": lambda x: power(x, Number(0.5)),
    "rsqrt": lambda x: power(x, Number(-0.5)),
}
