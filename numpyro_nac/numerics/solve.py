"""Find the zero of an increasing function, for each element of an array at the same time.

The searches take Newton's or Halley's steps, and fall back on bisection. ``find_zero`` is the
general one, and ``solve_increasing`` adds derivatives to it. ``Search`` exposes its single step to
callers that run a loop of their own. Here *curvature* means f'' / f'.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_nac.numerics.logspace import materialize

# A bound for searches that fail. Bisection alone takes about 53 steps to use up float64's digits.
_MOST_STEPS = 200
# After this many steps of ``find_smooth_zero``, every other step is a bisection.
_FREE_STEPS = 8


class Search(NamedTuple):
    """The state of a search for the zero of an increasing function, for each element of an array.

    Make one with ``begin``. Then evaluate the function at ``x`` and call ``advance``, until that
    reports that it is done. ``low`` and ``high`` bracket the zero, and may be infinite.
    """

    x: Array
    """Where to evaluate next. When the search is done it is the zero, or NaN if none was found."""
    start: Array
    low: Array
    high: Array
    is_low_nan: Array
    """Whether ``low`` is only a point at which the function was NaN, rather than negative."""
    is_high_nan: Array
    last_good: Array
    """The last x at which the function was not NaN. A NaN is taken to lie beyond the zero."""
    last_step: Array
    """The longest Newton step to accept next. It must shrink, or the search might cycle."""
    steps: Array

    @classmethod
    def begin(cls, start: Array, low: ArrayLike = -jnp.inf, high: ArrayLike = jnp.inf) -> "Search":
        """Return a search that first evaluates at ``start``, for a zero between these bounds."""
        low, high, far, zero = (jnp.full_like(start, x) for x in (low, high, jnp.inf, 0))
        unset = jnp.zeros(start.shape, bool)
        return cls(start, start, low, high, unset, unset, zero, far, zero)

    def advance(
        self, value: Array, slope: Array, noise: ArrayLike, last_newton: Array, unit: float = 1.0
    ) -> tuple["Search", Array]:
        """Take one step, given the function's value and slope at ``x``.

        It returns the new state and a mask of the elements that are done. An element is done if its
        value is within ``noise`` of 0, or if its Newton step is at most ``last_newton``, since the
        next would be about its square. It is also done if the step is at the precision of
        max(|x|, unit), or if the search has failed.
        """
        x, eps, is_nan = self.x, float(jnp.finfo(self.x.dtype).eps), jnp.isnan(value)
        is_above = jnp.where(is_nan, x > self.last_good, value > 0)
        low, high = jnp.where(is_above, self.low, x), jnp.where(is_above, x, self.high)
        is_low_nan = jnp.where(is_above, self.is_low_nan, is_nan)
        is_high_nan = jnp.where(is_above, is_nan, self.is_high_nan)

        is_open, stride = jnp.isinf(high - low), 4 + 2 * jnp.abs(x - self.start)
        newton = x - value / slope
        is_good = (low <= newton) & (newton <= high) & jnp.isfinite(slope)
        is_good &= jnp.abs(newton - x) <= jnp.where(is_open, stride, self.last_step)
        fallback = jnp.where(is_open, jnp.where(is_above, x - stride, x + stride), (low + high) / 2)
        is_zero = jnp.abs(value) <= noise
        proposal = jnp.where(is_good, newton, jnp.where(is_zero, x, fallback))

        step = jnp.abs(proposal - x)
        is_close = is_good & (step <= last_newton)
        # A step of a few units in the last place cannot improve x.
        is_at_precision = step <= 4 * eps * jnp.maximum(jnp.abs(x), unit)
        is_lost = is_at_precision & ~is_good & ~is_zero & (is_low_nan | is_high_nan)
        is_done = is_zero | is_close | is_at_precision
        is_lost |= ~is_done & (self.steps >= _MOST_STEPS)
        proposal = jnp.where(is_lost, jnp.nan, proposal)
        search = Search(
            proposal,
            self.start,
            low,
            high,
            is_low_nan,
            is_high_nan,
            jnp.where(is_nan, self.last_good, x),
            jnp.where(is_open, jnp.inf, jnp.where(is_good, 0.7, 1.0) * step),
            self.steps + 1,
        )
        return search, is_done | jnp.isnan(proposal)


def solve_increasing(
    residual: Callable[[Array], Array],
    start: Array,
    low: ArrayLike = -jnp.inf,
    high: ArrayLike = jnp.inf,
    unit: float = 1.0,
) -> Array:
    """Return the zero of the increasing function ``residual``, as a differentiable value.

    ``find_zero`` does the search, with slopes from autodiff. Derivatives in whatever ``residual``
    closes over come from the implicit function theorem.
    """
    start, low, high = lax.stop_gradient(tuple(jnp.broadcast_arrays(start, low, high)))

    def search(function: Callable[[Array], Array], start: Array) -> Array:
        ones = jnp.ones_like(start)
        return find_zero(lambda x: jax.jvp(function, (x,), (ones,)), start, low, high, unit)

    return lax.custom_root(residual, start, search, divide_by_slope)


def divide_by_slope(linear: Callable[[Array], Array], y: Array) -> Array:
    """Solve linear(x) = y for an elementwise linear map, as ``lax.custom_root`` requires."""
    return y / linear(jnp.ones_like(y))


def halley_slope(value: Array, slope: Array, curvature: Array) -> Array:
    """Return the slope to use in Newton's formula so that the step becomes Halley's.

    It is kept within a factor of 2 of the true slope, so a poor curvature does little harm.
    """
    return jnp.clip(slope - value * curvature / 2, slope / 2, 2 * slope)


def find_zero(
    value_and_slope: Callable[[Array], tuple[Array, ...]],
    start: Array,
    low: ArrayLike = -jnp.inf,
    high: ArrayLike = jnp.inf,
    unit: float = 1.0,
    noise: ArrayLike = 0.0,
) -> Array:
    """Return the zero of an increasing function, to full precision relative to max(|x|, unit).

    ``value_and_slope(x)`` gives the function and its derivative. The search takes Newton steps
    while they stay in the bracket and shrink. Otherwise it bisects, or lengthens its stride if the
    bracket is still open. A value within ``noise`` counts as zero. The loop is bounded, and an
    element that does not converge is NaN. For a result with derivatives, use ``solve_increasing``.

    If the function also returns its curvature, the steps are Halley's. Each then cubes the error in
    place of squaring it, so the search ends sooner.
    """
    eps = float(jnp.finfo(start.dtype).eps)

    def improve(state: tuple[Search, Array]) -> tuple[Search, Array]:
        """Take one step for each element that is not yet done."""
        search, was_done = state
        value, slope, *curvature = materialize(value_and_slope(search.x))
        # Newton's method squares the error, so a step under sqrt(eps) leaves only rounding.
        last_newton = jnp.clip(jnp.abs(search.x), min(unit, 1.0), 1.0) * eps**0.5 / 8
        if curvature:
            slope = halley_slope(value, slope, *curvature)
            last_newton = _last_halley(*curvature)
        moved, is_done = search.advance(value, slope, noise, last_newton, unit)
        return moved._replace(x=jnp.where(was_done, search.x, moved.x)), was_done | is_done

    first = Search.begin(start, low, high), jnp.zeros(start.shape, bool)
    return lax.while_loop(lambda state: ~state[1].all(), improve, first)[0].x


def find_smooth_zero(
    value_slope_and_curvature: Callable[[Array], tuple[Array, Array, Array]],
    start: Array,
    low: Array,
    high: Array,
    noise: ArrayLike = 0.0,
) -> Array:
    """Return the zero of an increasing function that is smooth throughout a finite bracket.

    It takes Halley's steps, with bisection as a safeguard, and gives NaN if it does not converge.
    It keeps less than half the state of ``find_zero``, and so is quicker to run and to compile.
    """
    eps = float(jnp.finfo(start.dtype).eps)

    def improve(state: tuple) -> tuple:
        """Narrow the bracket, and take Halley's step if it stays inside, or else bisect."""
        x, low, high, _, steps = state
        value, slope, curvature = materialize(value_slope_and_curvature(x))
        step = materialize(value / halley_slope(value, slope, curvature))
        is_open = jnp.abs(step) > jnp.maximum(_last_halley(curvature), 4 * eps * jnp.abs(x))
        is_open &= jnp.abs(value) > noise
        low, high = jnp.where(value > 0, low, x), jnp.where(value > 0, x, high)
        is_good = (low < x - step) & (x - step < high) & ((steps < _FREE_STEPS) | (steps % 2 == 0))
        x = jnp.where(is_open & ~is_good, (low + high) / 2, x - step)
        return x, low, high, is_open, steps + 1

    first = start, low, high, jnp.ones(start.shape, bool), jnp.zeros((), np.int32)
    x, _, _, is_open, _ = lax.while_loop(
        lambda s: s[3].any() & (s[4] < _MOST_STEPS), improve, first
    )
    return jnp.where(is_open, jnp.nan, x)


def _last_halley(curvature: Array) -> Array:
    """Return the length of a Halley step that is short enough to be a search's last.

    A step leaves an error of about curvature^2 step^3 / 12. For this length that is at most
    eps^0.84 / 12, or some 30 eps in float64.
    """
    return float(jnp.finfo(curvature.dtype).eps) ** 0.28 / jnp.maximum(jnp.abs(curvature), 1.0)
