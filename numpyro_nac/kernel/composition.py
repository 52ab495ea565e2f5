"""Compose Taylor series, and undo a composition.

Each function is given by its slope, which is the ``Series`` of the absolute value of its
derivative. The private functions work on bare coefficients.
"""

import math
from functools import reduce
from operator import add
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.kernel import series
from numpyro_nac.kernel.bell import child_log_rate
from numpyro_nac.kernel.polynomial import convolve, correlate, degrees, pad
from numpyro_nac.kernel.series import Series, Slopes, as_series, factorial_scale, log_growth, restep
from numpyro_nac.kernel.shapes import Coefficients
from numpyro_nac.numerics.logspace import materialize

_Pair = tuple[Array, Array]

# Up to this many terms, a reversion compiles faster when it is written out than as a loop.
_MOST_UNROLLED = 6


def compose(slopes: Slopes, order: int) -> Series:
    """Return the slope of a composition of functions as one series of this order.

    ``slopes`` has each function's slope, the innermost first. They are combined by the chain rule,
    (f o g)' = (f' o g) g'.
    """
    outer = as_series(slopes[-1], order)
    for slope in reversed(slopes[:-1]):
        inner, log_rate = as_series(slope, order), log_growth(outer) - outer.log_step
        log_step = math.log(factorial_scale(order)) - child_log_rate(inner, log_rate, order + 1)
        inner_terms = restep(inner, log_step)
        outer_terms = restep(outer, log_step + inner.log_value)
        terms = series.multiply(_substitute(outer_terms, series.integral(inner_terms)), inner_terms)
        outer = Series(outer.log_value + inner.log_value, log_step, terms)
    return outer


def solve_inner(outer: Series, composite: Series) -> Series:
    """Return the slope of the inner function h, given those of f at h(t) and of f o h at t.

    This finds the series of an edge that has no closed form. Unlike the rest of the kernel it
    subtracts, so it can lose digits.
    """
    log_slope = composite.log_value - outer.log_value
    if len(composite.coefficients) == 1:
        return composite._replace(log_value=log_slope)
    outer_terms = series.integral(restep(outer, composite.log_step + log_slope))
    composite_terms = series.integral(composite.coefficients)
    if len(composite_terms) <= _MOST_UNROLLED:
        inner = _revert_short(outer_terms, composite_terms)
    else:
        inner, _ = _revert(outer_terms, composite_terms)
    return Series(log_slope, composite.log_step, series.derivative(inner))


def _substitute(outer: Coefficients, inner: Coefficients) -> Coefficients:
    """Return the coefficients of outer(inner(x)), by Horner's rule. inner(0) must be 0."""

    def advance(total: Array, term: Array) -> tuple[Array, None]:
        return jnp.concatenate([term[None], convolve(total, inner)[1 : len(outer)]]), None

    return lax.scan(advance, jnp.zeros_like(outer), outer, reverse=True)[0]


def _revert_short(outer: Coefficients, composite: Coefficients) -> Coefficients:
    """Return the series H with outer(H(x)) = composite(x), for a short series.

    It uses the recurrence of ``_revert``, written out without a loop, which compiles faster.
    """
    outer, composite = materialize((outer, composite))
    inner = [jnp.zeros_like(composite[0]), composite[1]]
    powers = {(1, 1): composite[1]}  # [x^m] H^k, by (m, k)
    for m in range(2, len(composite)):
        for k in range(2, m + 1):
            powers[m, k] = reduce(
                add, (inner[j] * powers[m - j, k - 1] for j in range(1, m - k + 2))
            )
        powers[m, 1] = composite[m] - reduce(
            add, (outer[k] * powers[m, k] for k in range(2, m + 1))
        )
        inner.append(powers[m, 1])
    return materialize(jnp.stack(inner))


@jax.custom_jvp
def _revert(
    outer: Coefficients, composite: Coefficients
) -> tuple[Coefficients, Annotated[Array, "m k *batch"]]:
    """Return the series H with outer(H(x)) = composite(x), and the table of its powers.

    This is series reversion. All three series start as 0 + x. The table has
    powers[m, k] = [x^m] H^k, and the derivative reuses it.
    """
    size = len(composite)

    def add_order(m: Array, state: _Pair) -> _Pair:
        """Find the coefficient of x^m in H and in each of its powers."""
        inner, powers = state
        # For k >= 2, [x^m] H^k needs only the terms of H below x^m.
        higher = lax.fori_loop(
            1,
            m,
            lambda j, total: total + inner[j] * powers[m - j, 1:-1],
            jnp.zeros_like(composite[2:]),
        )
        term = composite[m] - correlate(outer[2:], higher)
        row = jnp.concatenate([jnp.zeros_like(term), term, higher])
        return (
            lax.dynamic_update_slice_in_dim(inner, term, m, 0),
            lax.dynamic_update_index_in_dim(powers, row, m, 0),
        )

    one = pad(jnp.ones_like(composite[:1]), 0, size - 1)
    start = jnp.zeros_like(composite), pad(one[None], 0, size - 1)
    return lax.fori_loop(1, size, add_order, start)


@_revert.defjvp
def _revert_jvp(primals: _Pair, tangents: _Pair) -> tuple[_Pair, _Pair]:
    """Differentiate the series reversion implicitly, which avoids differentiating its loops."""
    # outer'(H) dH = d composite - (d outer)(H), and d H^k = k H^(k - 1) dH.
    inner, powers = _revert(*primals)
    size = len(inner)

    def at_inner(terms: Array) -> Array:
        return lax.map(lambda row: correlate(terms, row[: len(terms)])[0], powers)

    slope = at_inner(series.derivative(primals[0]))
    change = series.feed_back(tangents[1] - at_inner(tangents[0]), -slope[1:])
    lowered = convolve(powers[:, :-1], change[:, None])[:size] * degrees(size, inner[0])[1:]
    return (inner, powers), (change, jnp.concatenate([jnp.zeros_like(lowered[:, :1]), lowered], 1))
