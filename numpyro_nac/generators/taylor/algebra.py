"""Elementary functions of truncated Taylor series whose coefficients are arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.generators.taylor import splits
from numpyro_nac.generators.taylor.splits import Split
from numpyro_nac.kernel import series
from numpyro_nac.kernel.polynomial import convolve, degrees, pad, resize, times
from numpyro_nac.rounding import roughen


@dataclass(frozen=True)
class Taylor:
    """exp(rate * x) * sum_k terms[k] x^k, up to x^order.

    Terms that are known to be zero are left off. The exponential is kept apart because dividing by
    its alternating series, as in 1 / (e^t - a), would cancel a bit with every order.
    """

    terms: Array
    order: int
    rate: Array | None = None
    antilog: Taylor | None = None
    """For a logarithm, exp(self - value). Rebuilding it, as in exp(logsumexp), would cancel."""
    split: Split | None = None
    """The value, to more digits."""
    logarithm: Callable[[], Taylor] | None = None
    """For a product of powers and exponentials, log |self|. Finding it from the terms cancels."""
    source: Taylor | None = None
    """The y, if there is one, such that this depends on the variable through exp(y) alone."""

    @property
    def value(self) -> Array:
        return self.terms[0]

    @property
    def is_constant(self) -> bool:
        return len(self.terms) == 1 and self.rate is None

    def coefficients(self) -> Array:
        """The plain series, which may be shorter than ``order + 1``."""
        return self.terms if self.rate is None else self._with_rate(0.0)

    def with_value(self, value: Array) -> Taylor:
        """The same function, given its value to more digits."""
        terms = jnp.concatenate([value[None], self.terms[1:]])
        return replace(self, terms=terms, split=None)

    def with_split(self, split: Split) -> Taylor:
        value = jnp.broadcast_to(split.value, self.value.shape)
        return replace(self.with_value(value), split=split)

    def roughened(self) -> Taylor:
        rough = replace(self, terms=roughen(self.terms))
        if self.split is None:
            return rough
        return rough.with_split(self.split._replace(rest=roughen(self.split.rest)))

    def __add__(self, other: Any) -> Taylor:
        x, y = self._align(other)
        if x.rate is None and y.rate is None:
            a, b, rate = x.terms, y.terms, None
        else:
            rate = lax.stop_gradient(jnp.minimum(x._rate, y._rate))
            a, b = x._with_rate(rate), y._with_rate(rate)
        size = max(len(a), len(b))
        total = Taylor(resize(a, size) + resize(b, size), self.order, rate)
        moving, shift = (y, x) if x.is_constant else (x, y)
        if x._has_whole or y._has_whole:
            total = total.with_split(splits.add(x._parts, y._parts))
        return replace(total, antilog=moving.antilog) if shift.is_constant else total

    def __neg__(self) -> Taylor:
        split = None if self.split is None else Split(-self.split.whole, -self.split.rest)
        return Taylor(-self.terms, self.order, self.rate, split=split, logarithm=self.logarithm)

    def __sub__(self, other: Any) -> Taylor:
        return self + -other

    def __mul__(self, other: Any) -> Taylor:
        x, y = self._align(other)
        rate = None if x.rate is None and y.rate is None else x._rate + y._rate
        product = Taylor(convolve(x.terms, y.terms)[: self.order + 1], self.order, rate)
        if x._has_whole and y._has_whole:
            product = product.with_split(splits.multiply(x._parts, y._parts))
        if x.logarithm or y.logarithm:
            product = replace(product, logarithm=lambda: log_abs(x) + log_abs(y))
        return product

    def __truediv__(self, other: Any) -> Taylor:
        x, y = self._align(other)
        if y.logarithm and y.rate is None:  # the terms of a growing power alternate
            return x * (exp(-y.logarithm()) * jnp.where(y.value < 0, -1.0, 1.0))
        rate = None if x.rate is None and y.rate is None else x._rate - y._rate
        terms = times(1 / y.value, x.terms)
        if len(y.terms) > 1:
            terms = series.divide(resize(terms, self.order + 1), times(1 / y.value, y.terms))
        quotient = Taylor(terms, self.order, rate)
        if x._has_whole and y.split:
            quotient = quotient.with_split(splits.divide(x._parts, y.split))
        if x.logarithm or y.logarithm:
            quotient = replace(quotient, logarithm=lambda: log_abs(x) - log_abs(y))
        return quotient

    def constant(self, value: Any) -> Taylor:
        """``value`` as a series of the same order; a series stays as it is."""
        if isinstance(value, Taylor):
            return value
        return Taylor(jnp.asarray(value, self.terms.dtype)[None], self.order)

    @property
    def _has_whole(self) -> bool:
        return self.is_constant or self.split is not None

    @property
    def _parts(self) -> Split:
        if self.split is not None:
            return self.split
        return splits.of_constant(self.value) if self.is_constant else Split(0.0, self.value)

    @property
    def _rate(self) -> Any:
        return 0.0 if self.rate is None else self.rate

    def _with_rate(self, rate: Any) -> Array:
        excess = jnp.broadcast_to(self._rate - rate, self.value.shape)
        growth = series.running_product(excess / (degrees(self.order, excess) + 1))
        return convolve(self.terms, growth)[: self.order + 1]

    def _align(self, other: Any) -> list[Taylor]:
        pair = self, self.constant(other)
        shape = jnp.broadcast_shapes(*(x.value.shape for x in pair))

        def broadcast(terms: Array) -> Array:
            terms = jnp.expand_dims(terms, range(1, len(shape) + 2 - terms.ndim))
            return jnp.broadcast_to(terms, (len(terms), *shape))

        return [replace(x, terms=broadcast(x.terms)) for x in pair]


def exp(x: Taylor) -> Taylor:
    terms, value = x.coefficients(), jnp.exp(x.value)
    if x.is_constant:
        return x.constant(value).with_split(splits.exp(x.value))
    if x.antilog is not None:
        result = x.antilog * value
    elif len(terms) <= 2:
        result = Taylor(value[None], x.order, resize(terms, 2)[1])
    else:
        slope = resize(series.derivative(terms), x.order)
        result = Taylor(times(value, series.exp_of_integral(slope)), x.order)
    return replace(result.with_split(splits.exp(x.value)), logarithm=lambda: x)


def expm1(x: Taylor) -> Taylor:
    return exp(x) - 1.0


def log_abs(x: Taylor) -> Taylor:
    if x.logarithm is not None:
        return x.logarithm()
    if x.is_constant:
        return x.constant(_log_abs_value(x))
    slope = _log_slope(x)
    if x.rate is not None:
        slope += pad(jnp.broadcast_to(x.rate, x.value.shape)[None], 0, len(slope) - 1)
    return Taylor(series.integral(slope), x.order).with_value(_log_abs_value(x))


def log(x: Taylor) -> Taylor:
    result = log_abs(x)
    result = result.with_value(jnp.where(x.value < 0, jnp.nan, result.value))
    return result if x.is_constant or x.logarithm else replace(result, antilog=x / x.value)


def log1p(x: Taylor) -> Taylor:
    return log(x + 1.0)


def power(x: Taylor, exponent: Any) -> Taylor:
    """x^exponent, for an exponent that is constant in the series' variable."""
    x, y = x._align(exponent)
    base, a = x.value, y.value
    # `pow` itself is not vectorised on a CPU.
    parity = lax.stop_gradient(a) % 2
    sign = jnp.where((base >= 0) | (parity == 0), 1.0, jnp.where(parity == 1, -1.0, jnp.nan))
    size = splits.exp(a * _log_abs_value(x))
    split = Split(sign * size.whole, sign * size.rest)
    if len(x.terms) == 1:
        shape = jnp.ones_like(x.terms)
    elif len(x.terms) == 2:
        shape = series.binomial_coefficients(-a, x.order, -x.terms[1] / base)
    else:
        shape = series.exp_of_integral(times(a, _log_slope(x)))
    rate = None if x.rate is None else a * x.rate
    terms = times(split.value, shape)
    return Taylor(terms, x.order, rate, split=split, logarithm=lambda: log_abs(x) * a)


def integer_power(x: Taylor, exponent: int) -> Taylor:
    """By squaring, which is safe at x = 0."""
    if exponent < 0:
        return x.constant(1.0) / integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else x.constant(jnp.ones_like(x.value))
    half = integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def logistic(x: Taylor) -> Taylor:
    # sigmoid(x) = 1 - sigmoid(-x), so take the side on which the exponential is small.
    sign = jnp.where(x.value < 0, -1.0, 1.0)
    larger = x.constant(1.0) / (exp(x * -sign) + 1.0)
    return Taylor((larger * sign).coefficients(), x.order).with_value(lax.logistic(x.value))


def from_slope(
    function: Callable[[Array], Array], slope: Callable[[Taylor], Taylor]
) -> Callable[[Taylor], Taylor]:
    """The rule for a function whose derivative is elementary."""

    def rule(x: Taylor) -> Taylor:
        inner = series.derivative(resize(x.coefficients(), x.order + 1))
        terms = series.integral(convolve(slope(x).coefficients(), inner)[: x.order])
        return Taylor(terms, x.order).with_value(function(x.value))

    return rule


def _log_abs_value(x: Taylor) -> Array:
    if x.split is None:
        return jnp.log(jnp.abs(x.value))
    return jnp.broadcast_to(splits.log_abs(x.split), x.value.shape)


def _log_slope(x: Taylor) -> Array:
    """The series of terms' / terms."""
    if len(x.terms) == 1:
        return jnp.zeros_like(x.terms)
    terms = times(1 / x.value, x.terms)
    if len(terms) == 2:
        ratios = jnp.broadcast_to(-terms[1], (x.order, *terms.shape[1:]))
        return -series.running_product(ratios)[1:]
    return series.divide(resize(series.derivative(terms), x.order), terms)
