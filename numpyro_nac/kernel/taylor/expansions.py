"""Find the Taylor coefficients of a user's formula, and of its logarithm.

Each entry point expands x -> function(t + step * x, *args) about x = 0, up to x^order. With
``is_noisy``, every operation is disturbed so that rounding error can be estimated; see
``numerics.rounding``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.kernel import series
from numpyro_nac.kernel.polynomial import resize
from numpyro_nac.kernel.shapes import Batched, Coefficients
from numpyro_nac.kernel.taylor import numbers
from numpyro_nac.kernel.taylor.algebra import Taylor, log, log_abs
from numpyro_nac.kernel.taylor.interpreter import Mode, run
from numpyro_nac.kernel.taylor.numbers import Number
from numpyro_nac.numerics.rounding import NOISE_IN_EPS

_Formula = Callable[..., Array]

# Up to this order, the noise in the log of a series stays harmless. The limit is empirical.
_MOST_UNFACTORED = 40


def expand(
    function: _Formula, t: Batched, step: Batched, order: int, *args: Any, is_noisy: bool = False
) -> Coefficients:
    """Return the Taylor coefficients of x -> function(t + step * x, *args), on a new first axis."""
    return _terms(run(function, _variable(t, step, order), Mode(is_noisy), *args), order)


def differentiate_log(
    function: _Formula, t: Batched, step: Batched, order: int, *args: Any, is_noisy: bool = False
) -> list[Batched]:
    """Return the Taylor coefficients of log function(t + step * x, *args), as a list.

    They are those of ``expand_log``, but come from nesting JAX's own derivatives. For two or three
    terms that makes a far smaller program.
    """
    if order == 0:
        return [
            numbers.log(run(function, Number(t, depends_on_t=True), Mode(is_noisy), *args)).value
        ]
    lower = partial(differentiate_log, function, is_noisy=is_noisy)
    terms, slopes = jax.jvp(lambda t: lower(t, step, order - 1, *args), (t,), (step,))
    return [*terms, slopes[-1] / order]


def expand_log(
    function: _Formula, t: Batched, step: Batched, order: int, *args: Any, is_noisy: bool = False
) -> Coefficients:
    """Return the Taylor coefficients of log function(t + step * x, *args), on a new first axis.

    It is meant for a function that falls to 0, as psi does. Where that function is nearly
    exponential, its log is nearly linear, and taking the log of its series would leave only noise
    in the higher terms. So at high orders the exponential is divided out first.
    """
    variable, mode = _variable(t, step, order), Mode(is_noisy)
    result = run(function, variable, mode, *args)
    source, is_factored = result.source, order > _MOST_UNFACTORED and not result.logarithm
    if not is_factored or source is None or source.value.shape != t.shape:
        return _terms(log(result), order)

    # The function is G(w), for w = e^y. Its derivative in a shift of w is the series of G'(w).
    def shifted(shift: Array) -> tuple[Array, tuple[Array, Array | None]]:
        found = run(function, variable, mode._replace(shift=shift), *args)
        return _terms(found, order), (resize(found.terms, order + 1), found.rate)

    zero = jnp.zeros((), t.dtype)
    _, slope, (terms, rate) = jax.jvp(shifted, (zero,), (zero + 1,), has_aux=True)
    exponent = _terms(source, order)
    is_linear, ratio = _over_exponential(result.value, exponent, slope)
    rate = None if rate is None else jnp.where(is_linear, 0.0, rate)
    logs = _terms(log_abs(Taylor(jnp.where(is_linear, ratio, terms), order, rate)), order)
    logs += jnp.where(is_linear, exponent, 0.0)
    return jnp.concatenate([numbers.log(result.as_number()).value[None], logs[1:]])


def _over_exponential(
    value: Batched, exponent: Coefficients, slope: Coefficients
) -> tuple[Batched, Coefficients]:
    """Divide the exponential w = e^y out of a function G(w) that is nearly linear in w.

    It takes G's value, the series of y as ``exponent``, and the series of G'(w) as ``slope``. It
    returns a mask of where G is nearly linear, and the series of G(w) / w, which holds only there.

    Dividing the series would cancel. But the gap D = G / w - G' is of the order of w, and obeys
    D' = -y' D - (G')', in which no term is larger than that.
    """
    ratio = value * jnp.exp(-exponent[0])
    # Nearly linear means that G / w is within a quarter of G'; the fraction is empirical.
    is_linear = jnp.abs(ratio - slope[0]) < 0.25 * jnp.abs(slope[0])
    slope, rates = jnp.where(is_linear, slope, 1.0), series.derivative(exponent)
    rates = jnp.where(is_linear, rates, 1.0)
    # The difference keeps only an absolute precision, and -w G'' / 2 is its limit as w falls.
    gap, limit = jnp.where(is_linear, ratio, 1.0) - slope[0], -slope[1] / (2 * rates[0])
    # This is well above the added noise, so that the runs with and without it take the same branch.
    noise = 16 * NOISE_IN_EPS * jnp.finfo(value.dtype).eps * jnp.abs(slope[0])
    gap = jnp.where(jnp.abs(gap - limit) < noise, limit, gap)
    sources = jnp.concatenate([gap[None], -series.derivative(slope)])
    gaps = series.feed_back(sources, -rates, 1 / np.maximum(np.arange(len(slope)), 1))
    return is_linear, slope + gaps


def _variable(t: Batched, step: Batched, order: int) -> Taylor:
    """Return the series t + step * x, which is the formula's input."""
    return Taylor(jnp.stack([t, step]), max(order, 1))


def _terms(x: Taylor, order: int) -> Coefficients:
    """Return exactly order + 1 ordinary Taylor coefficients of a series, padded with zeros."""
    return resize(x.coefficients(), order + 1)
