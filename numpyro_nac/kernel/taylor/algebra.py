"""Arithmetic and elementary functions on truncated Taylor series whose coefficients are arrays.

``interpreter`` calls these in place of the operations in a user's formula. Here x names the
variable of a series in formulas, and an argument that is a series in signatures.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.kernel import series
from numpyro_nac.kernel.polynomial import convolve, degrees, pad, resize, times
from numpyro_nac.kernel.shapes import Batched, Coefficients
from numpyro_nac.kernel.taylor import numbers
from numpyro_nac.kernel.taylor.numbers import Number


@dataclass(frozen=True)
class Taylor:
    """A function of x held as exp(rate * x) * sum_k terms[k] x^k, exact up to x^order.

    High terms that are known to be zero are left off. The exponential is kept apart because
    dividing by its alternating series, as in 1 / (e^t - a), would lose a bit with every order. The
    optional fields remember how the function was built, so that later operations can avoid
    cancellation.
    """

    terms: Coefficients
    order: int
    rate: Batched | None = None
    antilog: Taylor | None = None
    """If this is a logarithm, the series of exp(self - value), which would cancel if it were
    rebuilt, as in exp(logsumexp(...)).
    """
    logarithm: Callable[[], Taylor] | None = None
    """If this is a product of powers and exponentials, a function that gives the series of its log
    absolute value, which would cancel if it were found from the terms.
    """
    source: Taylor | None = None
    """The series y, if any, such that this depends on the variable through exp(y) alone."""
    number: Number | None = None
    """The value at x = 0, to more digits than ``terms[0]`` has."""

    @property
    def value(self) -> Batched:
        """The function's value at x = 0."""
        return self.terms[0]

    @property
    def is_constant(self) -> bool:
        """Whether the function is known not to depend on x."""
        return len(self.terms) == 1 and self.rate is None

    def coefficients(self) -> Coefficients:
        """Return the ordinary Taylor coefficients, with the exponential factor multiplied in.

        There may be fewer than ``order + 1``, if the others are zero.
        """
        return self.terms if self.rate is None else self._with_rate(0.0)

    def with_value(self, value: Batched) -> Taylor:
        """Return the series with its constant term replaced, usually by a more accurate one."""
        value = jnp.broadcast_to(value, self.value.shape)
        return replace(self, terms=jnp.concatenate([value[None], self.terms[1:]]), number=None)

    def with_number(self, number: Number) -> Taylor:
        """Return the series with its constant term taken from ``number``, which it also keeps."""
        return replace(self.with_value(number.value), number=number)

    def as_number(self) -> Number:
        """Return the value at x = 0 as a ``Number``, with all the digits that are known."""
        return self.number or Number(self.value)

    def __add__(self, other: Operand) -> Taylor:
        """Add two series. The sum keeps apart the smaller of their exponential rates."""
        x, y = self.align(other)
        if x.rate is None and y.rate is None:
            a, b, rate = x.terms, y.terms, None
        else:
            rate = lax.stop_gradient(jnp.minimum(x._rate, y._rate))
            a, b = x._with_rate(rate), y._with_rate(rate)
        size = max(len(a), len(b))
        total = Taylor(resize(a, size) + resize(b, size), self.order, rate)
        moving, shift = (y, x) if x.is_constant else (x, y)
        return replace(total, antilog=moving.antilog) if shift.is_constant else total

    def __neg__(self) -> Taylor:
        return Taylor(-self.terms, self.order, self.rate, logarithm=self.logarithm)

    def __sub__(self, other: Taylor | Array | float) -> Taylor:
        return self + -other

    def __mul__(self, other: Operand) -> Taylor:
        """Multiply two series, adding their exponential rates and any remembered logarithms."""
        x, y = self.align(other)
        rate = None if x.rate is None and y.rate is None else x._rate + y._rate
        logarithm = (lambda: log_abs(x) + log_abs(y)) if x.logarithm or y.logarithm else None
        terms = convolve(x.terms, y.terms)[: self.order + 1]
        return Taylor(terms, self.order, rate, logarithm=logarithm)

    def __truediv__(self, other: Operand) -> Taylor:
        """Divide two series, by way of the divisor's logarithm where its terms would cancel."""
        x, y = self.align(other)
        if y.logarithm and y.rate is None:  # the terms of a growing power alternate
            return x * (exp(-y.logarithm()) * jnp.where(y.value < 0, -1.0, 1.0))
        rate = None if x.rate is None and y.rate is None else x._rate - y._rate
        terms = times(1 / y.value, x.terms)
        if len(y.terms) > 1:
            terms = series.divide(resize(terms, self.order + 1), times(1 / y.value, y.terms))
        logarithm = (lambda: log_abs(x) - log_abs(y)) if x.logarithm or y.logarithm else None
        return Taylor(terms, self.order, rate, logarithm=logarithm)

    def constant(self, value: Operand) -> Taylor:
        """Return ``value`` as a constant series of this order. A series stays as it is."""
        if isinstance(value, Taylor):
            return value
        number = value if isinstance(value, Number) else Number(value)
        return Taylor(jnp.asarray(number.value, self.terms.dtype)[None], self.order, number=number)

    @property
    def _rate(self) -> Any:
        """The rate of the exponential factor, which is 0 if there is none."""
        return 0.0 if self.rate is None else self.rate

    def _with_rate(self, rate: Array | float) -> Coefficients:
        """Return the terms of the same function, with exp(rate * x) as the factor kept apart."""
        excess = jnp.broadcast_to(self._rate - rate, self.value.shape)
        growth = series.running_product(excess / (degrees(self.order, excess) + 1))
        return convolve(self.terms, growth)[: self.order + 1]

    def align(self, other: Operand) -> list[Taylor]:
        """Return this series and ``other`` as two series whose terms have the same batch shape."""
        pair = self, self.constant(other)
        shape = jnp.broadcast_shapes(*(x.value.shape for x in pair))

        def broadcast(terms: Array) -> Array:
            terms = jnp.expand_dims(terms, range(1, len(shape) + 2 - terms.ndim))
            return jnp.broadcast_to(terms, (len(terms), *shape))

        return [replace(x, terms=broadcast(x.terms)) for x in pair]


Operand = Taylor | Number | Array | float


def exp(x: Taylor) -> Taylor:
    """Return the series of e^x. If x is linear, the exponential is kept apart as a rate."""
    terms, value = x.coefficients(), jnp.exp(x.value)
    if x.antilog is not None:
        result = x.antilog * value
    elif len(terms) <= 2:
        result = Taylor(value[None], x.order, resize(terms, 2)[1])
    else:
        slope = resize(series.derivative(terms), x.order)
        result = Taylor(times(value, series.exp_of_integral(slope)), x.order)
    return replace(result, logarithm=lambda: x)


def expm1(x: Taylor) -> Taylor:
    """Return the series of e^x - 1, with a value that is accurate near 0."""
    return (exp(x) - 1.0).with_value(jnp.expm1(x.value))


def log_abs(x: Taylor) -> Taylor:
    """Return the series of log |x|, from the logarithm that x remembers if it has one."""
    if x.logarithm is not None:
        return x.logarithm()
    value = x.as_number().log_abs()
    if x.is_constant:
        return x.constant(value)
    slope = _log_slope(x)
    if x.rate is not None:
        slope += pad(jnp.broadcast_to(x.rate, x.value.shape)[None], 0, len(slope) - 1)
    return Taylor(series.integral(slope), x.order).with_value(value)


def log(x: Taylor) -> Taylor:
    """Return the series of log x. Its value is NaN where x is negative."""
    result = log_abs(x).with_value(numbers.log(x.as_number()).value)
    return result if x.is_constant or x.logarithm else replace(result, antilog=x / x.value)


def log1p(x: Taylor) -> Taylor:
    """Return the series of log(1 + x), with a value that is accurate near 0."""
    return log((x + 1.0).with_number(numbers.RULES["add"](x.as_number(), Number(1.0))))


def power(x: Taylor, exponent: Operand) -> Taylor:
    """Return the series of x^exponent, for an exponent that does not depend on the variable."""
    x, y = x.align(exponent)
    base, a = x.value, y.value
    value = numbers.power(x.as_number(), Number(a)).value
    if len(x.terms) == 1:
        shape = jnp.ones_like(x.terms)
    elif len(x.terms) == 2:
        shape = series.binomial_coefficients(-a, x.order, -x.terms[1] / base)
    else:
        shape = series.exp_of_integral(times(a, _log_slope(x)))
    rate = None if x.rate is None else a * x.rate
    return Taylor(times(value, shape), x.order, rate, logarithm=lambda: log_abs(x) * a)


def integer_power(x: Taylor, exponent: int) -> Taylor:
    """Return the series of x^exponent by repeated squaring, which is safe at x = 0."""
    if exponent < 0:
        return x.constant(1.0) / integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else x.constant(jnp.ones_like(x.value))
    half = integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def logistic(x: Taylor) -> Taylor:
    """Return the series of 1 / (1 + e^-x), accurately in both tails."""
    # sigmoid(x) = 1 - sigmoid(-x), so take the side on which the exponential is small.
    sign = jnp.where(x.value < 0, -1.0, 1.0)
    larger = x.constant(1.0) / (exp(x * -sign) + 1.0)
    return Taylor((larger * sign).coefficients(), x.order).with_value(lax.logistic(x.value))


def from_slope(
    function: Callable[[Array], Array], slope: Callable[[Taylor], Taylor]
) -> Callable[[Taylor], Taylor]:
    """Return the Taylor rule of a function, such as arctan or erf, whose derivative is elementary.

    ``function`` gives its value on arrays, and ``slope`` its derivative on series. The rule applies
    the chain rule and integrates.
    """

    def rule(x: Taylor) -> Taylor:
        inner = series.derivative(resize(x.coefficients(), x.order + 1))
        terms = series.integral(convolve(slope(x).coefficients(), inner)[: x.order])
        return Taylor(terms, x.order).with_value(function(x.value))

    return rule


def _log_slope(x: Taylor) -> Coefficients:
    """Return the coefficients of p' / p, where p is x's series without its exponential factor."""
    if len(x.terms) == 1:
        return jnp.zeros_like(x.terms)
    terms = times(1 / x.value, x.terms)
    if len(terms) == 2:
        ratios = jnp.broadcast_to(-terms[1], (x.order, *terms.shape[1:]))
        return -series.running_product(ratios)[1:]
    return series.divide(resize(series.derivative(terms), x.order), terms)
