"""The Taylor coefficients of a formula, and of its logarithm."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.generators.taylor.algebra import Taylor, log, log_abs
from numpyro_nac.generators.taylor.interpreter import Mode, run
from numpyro_nac.kernel import series
from numpyro_nac.kernel.polynomial import resize
from numpyro_nac.rounding import ROUGHNESS

_Formula = Callable[..., Array]


def expand(
    function: _Formula, t: Array, step: Array, order: int, *args: Any, is_rough: bool = False
) -> Array:
    """The coefficients of x -> function(t + step * x, *args), on a new first axis."""
    return _terms(run(function, t, step, Mode(order, is_rough), *args), order)


def expand_log(
    function: _Formula, t: Array, step: Array, order: int, *args: Any, is_rough: bool = False
) -> Array:
    """The same for the log of a function that falls to 0.

    Where that function is nearly exponential, its log is nearly linear, and taking the log of its
    series would leave only noise in the higher terms. So the exponential is taken out first.
    """
    mode = Mode(order, is_rough)
    result = run(function, t, step, mode, *args)
    terms, source = _terms(log(result), order), result.source
    if order < 2 or result.logarithm or source is None or source.value.shape != t.shape:
        return terms

    def shifted(shift: Array) -> Array:
        return _terms(run(function, t, step, mode._replace(shift=shift), *args), order)

    _, slope = jax.jvp(shifted, (jnp.zeros((), t.dtype),), (jnp.ones((), t.dtype),))
    exponent = _terms(source, order)
    is_linear, ratio = _over_exponential(result.value, exponent, slope)
    factored = exponent + _terms(log_abs(Taylor(ratio, order)), order)
    return jnp.concatenate([terms[:1], jnp.where(is_linear, factored, terms)[1:]])


def _over_exponential(value: Array, exponent: Array, slope: Array) -> tuple[Array, Array]:
    """Where G(w) is nearly linear in w = e^y, and there the series of G(w) / w.

    It takes G's value, and the series of y and of G'(w). The gap D = G / w - G' is of the order
    of w, and obeys D' = -y' D - (G')', in which nothing is larger than that.
    """
    ratio = value * jnp.exp(-exponent[0])
    is_linear = jnp.abs(ratio - slope[0]) < 0.25 * jnp.abs(slope[0])
    slope, rates = jnp.where(is_linear, slope, 1.0), series.derivative(exponent)
    rates = jnp.where(is_linear, rates, 1.0)
    # The difference keeps only an absolute precision, and -w G'' / 2 is its limit as w falls.
    gap, limit = jnp.where(is_linear, ratio, 1.0) - slope[0], -slope[1] / (2 * rates[0])
    noise = 16 * ROUGHNESS * jnp.finfo(value.dtype).eps * jnp.abs(slope[0])
    gap = jnp.where(jnp.abs(gap - limit) < noise, limit, gap)
    sources = jnp.concatenate([gap[None], -series.derivative(slope)])
    gaps = series.feed_back(sources, -rates, 1 / np.maximum(np.arange(len(slope)), 1))
    return is_linear, jnp.concatenate([(slope + gaps)[:1], jnp.where(is_linear, slope + gaps, 0.0)[1:]])


def _terms(x: Taylor, order: int) -> Array:
    return resize(x.coefficients(), order + 1)
