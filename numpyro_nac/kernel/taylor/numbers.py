"""A formula's values, held so that it keeps the digits that it would lose as it is written.

Textbook generators lose them against 1: in 1 - (1 - e^-t)^a for a large t, or in log psi near 0.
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
    """whole + rest, where the whole part is exact."""

    rest: Any
    whole: Any = None
    logarithm: Callable[[], Array] | None = None
    """For a product of powers and exponentials, log |self|, which does not underflow."""
    moves: bool = False
    """Whether it depends on the formula's variable."""

    @property
    def value(self) -> Any:
        return self.rest if self.whole is None else self.whole + self.rest

    def roughened(self) -> Number:
        # A parameter such as 1 / theta = 1 is exact, and noise in it would be another model.
        may_be_exact = self.whole is None and not self.moves
        return replace(self, rest=add_noise(self.rest, keep_short=may_be_exact))

    def log_abs(self) -> Array:
        if self.logarithm is not None:
            return self.logarithm()
        whole = 0.0 if self.whole is None else self.whole
        return _log_abs(
            *jnp.broadcast_arrays(jnp.asarray(whole, jnp.result_type(self.rest)), self.rest)
        )

    def _parts(self) -> tuple[Array, Array]:
        """The whole part and the rest. A modest plain value splits at the nearest integer."""
        if self.whole is not None:
            return self.whole, self.rest
        fixed = lax.stop_gradient(self.rest)
        whole = jnp.where(jnp.abs(fixed) < 1e3, jnp.round(fixed), 0.0)
        return whole, self.rest - whole


def _add(x: Number, y: Number) -> Number:
    (x_whole, x_rest), (y_whole, y_rest) = x._parts(), y._parts()
    return Number(x_rest + y_rest, x_whole + y_whole)


def _negate(x: Number) -> Number:
    return Number(-x.rest, None if x.whole is None else -x.whole, x.logarithm)


def _multiply(x: Number, y: Number) -> Number:
    logarithm = (lambda: x.log_abs() + y.log_abs()) if x.logarithm or y.logarithm else None
    if x.whole is None or y.whole is None:
        return Number(x.value * y.value, None, logarithm)
    return Number(x.whole * y.rest + x.rest * y.value, x.whole * y.whole, logarithm)


def _divide(x: Number, y: Number) -> Number:
    logarithm = (lambda: x.log_abs() - y.log_abs()) if x.logarithm or y.logarithm else None
    if y.whole is None:
        return Number(_ratio(x.value, y.value), None, logarithm)
    x_whole, x_rest = x._parts()
    is_near_one = (jnp.abs(y.whole) == 1) & (jnp.abs(y.rest) < 0.5)
    whole = jnp.where(is_near_one, x_whole * y.whole, 0.0)
    rest = jnp.where(is_near_one, x_rest - whole * y.rest, x.value)
    return Number(_ratio(rest, y.value), whole, logarithm)


def _exp(x: Number) -> Number:
    value = x.value
    # Near 0, e^x is held as 1 + expm1(x).
    is_small = jnp.abs(value) < 0.5
    rest = jnp.where(is_small, jnp.expm1(value), jnp.exp(value))
    return Number(rest, is_small.astype(rest.dtype), lambda: value)


def log(x: Number) -> Number:
    return Number(jnp.where(x.value < 0, jnp.nan, x.log_abs()))


def power(x: Number, y: Number) -> Number:
    # `pow` itself is not vectorised on a CPU.
    parity = lax.stop_gradient(y.value) % 2
    sign = jnp.where((x.value >= 0) | (parity == 0), 1.0, jnp.where(parity == 1, -1.0, jnp.nan))
    log_size = y.value * x.log_abs()
    size = _exp(Number(log_size))
    return Number(sign * size.rest, sign * size.whole, lambda: jnp.abs(sign) * log_size)


# JAX's derivative of x / y squares y, and so has half the range.
@jax.custom_jvp
def _ratio(x: Array, y: Array) -> Array:
    return x / y


_ratio.defjvps(lambda d, _, x, y: _ratio(d, y), lambda d, ratio, x, y: -ratio * _ratio(d, y))


@jax.custom_jvp
def _log_abs(whole: Array, rest: Array) -> Array:
    """log |whole + rest|, by one logarithm. Near 1 it is 2 atanh(r / (2 + r)), as a series."""
    s = whole * rest / (2 + whole * rest)
    q = s * s
    # For |rest| < 0.1, the first term left out is q^6 / 13 < 4e-17.
    series = 2 * s * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q / 11)))))
    is_near_one = (jnp.abs(whole) == 1) & (jnp.abs(rest) < 0.1)
    return jnp.where(is_near_one, series, jnp.log(jnp.abs(whole + rest)))


_log_abs.defjvps(None, lambda d, _, whole, rest: _ratio(d, whole + rest))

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
