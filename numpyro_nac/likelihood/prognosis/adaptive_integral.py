"""Integrate a function of one column's value, for each row and up to each of several times.

The range is cut into *panels*, and on each panel the integrand is replaced by the polynomial
through its values at Chebyshev points. That polynomial is integrated up to every time that falls in
the panel, so more times cost no more values of the integrand. Where the support has a lower end,
the points are spaced in the log of the distance from it. A hazard that is infinite at that end then
becomes a smooth exponential, and the unit of time does not matter.

Each row finds its own panels, as a solver of differential equations finds its steps. It starts at
the last time and moves down, until it reaches the bottom of the range or the rest of the integral
is negligible. If a time is infinite, it then moves up in the same way. A panel whose estimated
error is too large is tried again at a shorter length. Panels also end at the *breakpoints*, where
the integrand is known not to be smooth.

JAX cannot differentiate that search in reverse mode. So the search records its panels, and a
derivative is taken through a second pass over them, which is compiled only if one is asked for.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import chebyshev

from numpyro_nac.kernel.variable_loop import Scaled, sum_of_steps
from numpyro_nac.margins.atoms import largest_time

_NUM_NODES = 13
# Chebyshev points of [-1, 1]. They include the ends, so that a step near an end is not missed, but
# lie just inside them, so that a hazard that jumps at an end is read on this panel's side.
_NODES = -np.cos(np.linspace(0, np.pi, _NUM_NODES)) * (1 - 1e-9)
# These take values at the nodes to the Chebyshev coefficients of their polynomial, and to those of
# its integral over the fraction of the panel, from 0.
_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_NODES, _NUM_NODES - 1))
_TO_INTEGRAL = chebyshev.chebint(_TO_COEFFICIENTS, lbnd=-1, scl=0.5)

# The most panels that a row may try. A smooth integrand takes about ten, and each jump that is not
# among the breakpoints takes about sixty.
_MOST_TRIALS = 1000
_FIRST_LENGTH = 2.0
# The estimated errors of all of a row's panels may add up to this many times the tolerance for one.
# In float64 that is 1e-6.
_TOTAL_OVER_TOLERANCE = 64


def tolerance() -> float:
    """Return the estimated error allowed in one panel, which is 1.5e-8 in float64."""
    return float(jnp.finfo(jnp.result_type(float)).eps) ** 0.5


class Panel(NamedTuple):
    """One stretch of the range for each row. Its arrays have the shape of the rows."""

    left: Array
    right: Array
    origin: Array
    """The lower end of the support, or -inf if it has none."""
    is_used: Array
    """False in a row that has nothing to integrate here, whose other fields are stand-ins."""

    @classmethod
    def between(cls, left: Array, right: Array, origin: Array, is_used: Array) -> "Panel":
        """Build the panel, with stand-ins that keep the unused rows' derivatives finite."""
        fields = zip((left, right, origin), (1.0, 2.0, 0.0), strict=True)
        left, right, origin = (jnp.where(is_used, x, stand_in) for x, stand_in in fields)
        return cls(left, right, origin, is_used)

    def distance_to(self, x: Array) -> Array:
        """Measure from the left end to ``x``, in logs if the support has a lower end."""
        is_log, unit = self._unit()
        step = (x - self.left) / unit
        return jnp.where(is_log, jnp.log1p(jnp.where(is_log, step, 0.0)), step)

    def nodes(self) -> tuple[Array, Array]:
        """Return the points at which to evaluate the integrand, on a first axis, and dx/ds there.

        s is the fraction of the panel, from 0 to 1.
        """
        (is_log, unit), length = self._unit(), self.distance_to(self.right)
        fractions = jnp.asarray((_NODES + 1) / 2, length.dtype)
        distances = fractions.reshape(-1, *(1,) * length.ndim) * length
        growth = jnp.expm1(jnp.where(is_log, distances, 0.0))
        return self.left + unit * jnp.where(is_log, growth, distances), length * unit * (1 + growth)

    def integral_to(self, times: Array, values: Array) -> Array:
        """Integrate over the part of the panel below each time, given the integrand times dx/ds."""
        is_inside = (times > self.left) & (times <= self.right)
        length = jnp.where(self.right > self.left, self.distance_to(self.right), 1.0)
        fraction = self.distance_to(jnp.where(is_inside, times, self.right)) / length
        position, coefficients = 2 * fraction - 1, _apply(_TO_INTEGRAL, values)
        current, previous = jnp.zeros_like(position), jnp.zeros_like(position)
        for coefficient in coefficients[:0:-1]:  # Clenshaw's recurrence
            current, previous = coefficient + 2 * position * current - previous, current
        return jnp.where(times > self.left, coefficients[0] + position * current - previous, 0.0)

    def _unit(self) -> tuple[Array, Array]:
        """Return whether distances are in logs, and if so the left end less the origin."""
        is_log = jnp.isfinite(self.origin)
        return is_log, jnp.where(is_log, self.left - self.origin, 1.0)


def integral(values: Array) -> Array:
    """Integrate over a whole panel, given the integrand times dx/ds at its nodes."""
    return _apply(_TO_INTEGRAL.sum(axis=0), values)


def interpolation_error(values: Array) -> Array:
    """Estimate the error of ``Panel.integral_to``, from the polynomial's last two coefficients.

    Two are needed, because by symmetry either one may be 0. Over any part of the panel, the
    integral of such a Chebyshev polynomial is under a tenth, so a quarter leaves a margin.
    """
    return jnp.abs(_apply(_TO_COEFFICIENTS[-2:], values)).sum(axis=0) / 4


def _apply(matrix: np.ndarray, values: Array) -> Array:
    """Multiply a constant matrix or vector into the nodes' axis, which is the first."""
    return jnp.tensordot(jnp.asarray(matrix, values.dtype), values, 1, precision="highest")


class Estimate(NamedTuple):
    """What an integrand reports of one panel. All but the first have the shape of the rows."""

    integrals: Array
    """The panel's part of the integral up to each time, shaped ``(times, *rows)``."""
    error: Array
    """The estimated absolute error of those, or NaN if they could not be computed."""
    is_negligible: Array
    """Whether the parts were taken as 0, so that the derivative may leave this panel out."""
    error_below: Array
    """The error of leaving out everything below the panel."""
    error_above: Array
    """The error of leaving out everything above it. It is read only if a time is infinite."""
    scale: Array
    """The size of the whole integral as far as this panel shows it. Errors are relative to it."""
    guessed_scale: Array
    """A size to go by while the panels have shown less. It is left out of the final check."""
    log_likelihood: Array
    """The row's own, which comes with every panel so that it needs no program of its own."""
    mass_at_infinity: Array
    """The chance of a cure given the row, if a time is infinite. It comes along in the same way."""


class Integral(NamedTuple):
    """The result of ``integrate``."""

    values: Array
    """Shaped ``(times, *rows)``. It is NaN in a row whose accuracy was not reached."""
    start: Array
    """The lowest point that the panels cover, below which the integrand was left out."""
    log_likelihood: Array
    mass_at_infinity: Array


class _Progress(NamedTuple):
    """The state of every row's search for its panels."""

    position: Array
    """The edge of the panels that have been accepted, from which the next is tried."""
    length: Array
    """The length to try next, in logs if the support has a lower end."""
    is_rising: Array
    is_done: Array
    was_rejected: Array
    error: Array
    """The sum of the accepted panels' errors, or NaN once the search has failed."""
    scale: Array
    result: Integral
    ends: Array
    """The two ends of the panel that each trial accepted, or NaN: ``(trials, 2, *rows)``."""
    num_trials: Array


def integrate(
    integrand: Callable[[Panel], Estimate],
    times: Array,
    limits: tuple[Array, Array],
    breakpoints: Array,
    origin: Array,
    is_point: Array,
) -> Integral:
    """Integrate from the lower limit up to each time, or to the upper limit if that comes first.

    Args:
        integrand: It evaluates one panel for every row.
        times: Shaped ``(times, *rows)``. They may be infinite.
        limits: The bottom and the top of each row's range, which may be infinite too.
        breakpoints: Shaped ``(points, *rows)``, in any order. They may lie outside the range.
        origin: The lower end of the support, or -inf.
        is_point: The rows that get one panel of no length, at the bottom, and nothing else.
    """
    # The limits come first, so that where a breakpoint ties with one, a panel moves with the limit.
    breakpoints = jnp.concatenate([jnp.stack(limits), breakpoints])
    example = Panel(origin, origin, origin, is_point)
    estimate, parameters = jax.closure_convert(integrand, example)
    fixed = lax.stop_gradient((parameters, times, breakpoints, origin))
    found = _find_panels(lambda panel: estimate(panel, *fixed[0]), *fixed[1:], is_point)

    def of_trial(index: Array) -> list[Scaled]:
        left, right = (_follow(breakpoints, end) for end in found.ends[index])
        parts = estimate(Panel.between(left, right, origin, ~jnp.isnan(left)), *parameters)
        values = jnp.where(jnp.isnan(left), 0.0, parts.integrals)
        return [Scaled(values, jnp.zeros_like(values))]

    (again,) = sum_of_steps(of_trial, found.num_trials)
    values = _with_derivative_of(found.result.values, again.value)
    is_accurate = found.is_done & (found.error <= _TOTAL_OVER_TOLERANCE * tolerance() * found.scale)
    return found.result._replace(
        # A product, so that the derivative of a failed row is NaN as well.
        values=values * jnp.where(is_accurate, 1.0, jnp.nan),
        start=_follow(breakpoints, found.result.start),
    )


def _follow(breakpoints: Array, x: Array) -> Array:
    """Return ``x``, with the derivative of the first breakpoint that it equals, if there is one.

    When a limit or a jump moves with the parameters, the panels that end there must move with it.
    """
    is_equal = breakpoints == x
    first = jnp.take_along_axis(breakpoints, is_equal.argmax(axis=0)[None], axis=0)[0]
    return jnp.where(is_equal.any(axis=0), first, x)


@jax.custom_jvp
def _with_derivative_of(value: Array, recomputed: Array) -> Array:
    """Return ``value``, or under differentiation the equal ``recomputed``, which has derivatives.

    When no derivative is taken, ``recomputed`` is unused, and the compiler drops its computation.
    """
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (primals[1], tangents[1]))


def _first_position(times: Array, bottom: Array, top: Array, origin: Array) -> tuple[Array, Array]:
    """Return the point from which each row starts, and whether it must integrate above that too."""
    top = jnp.where(bottom >= largest_time(), bottom, top)  # the row is known to be cured
    is_endless = (times >= largest_time()).any(axis=0)
    latest = jnp.where(times < largest_time(), times, -jnp.inf).max(axis=0)
    must_rise = is_endless & (top >= largest_time()) & (bottom < largest_time())
    position = jnp.maximum(
        jnp.where(is_endless & ~must_rise, top, jnp.minimum(latest, top)), bottom
    )
    anywhere = jnp.where(jnp.isfinite(origin), origin + 1 + jnp.abs(origin), 0.0)
    return jnp.where(must_rise & (position <= origin), anywhere, position), must_rise


def _next_end(state: _Progress, breakpoints: Array, origin: Array) -> tuple[Array, Array]:
    """Return the other end of each row's next panel, and whether a breakpoint cuts it short."""
    x, step = state.position, jnp.where(state.is_rising, state.length, -state.length)
    end = jnp.where(jnp.isfinite(origin), origin + (x - origin) * jnp.exp(step), x + step)
    above = jnp.where(breakpoints > x, breakpoints, jnp.inf).min(axis=0)
    below = jnp.where(breakpoints < x, breakpoints, -jnp.inf).max(axis=0)
    return jnp.clip(end, below, above), (end < below) | (end > above)


def _next_length(
    state: _Progress, panel: Panel, error_ratio: Array, is_accepted: Array, is_cut: Array
) -> Array:
    """Choose the length of the next trial, from this one's error over the error allowed.

    The error grows about as the length to the power of the number of nodes. The other constants
    are empirical.
    """
    factor = jnp.nan_to_num(0.85 * error_ratio ** (-1 / (_NUM_NODES - 3)), nan=0.0)
    most = jnp.where(is_accepted, jnp.where(state.was_rejected, 1.0, 3.0), 0.6)
    length = jnp.minimum(panel.distance_to(panel.right), state.length) * jnp.clip(
        factor, 0.25, most
    )
    return jnp.where(is_accepted & is_cut, jnp.maximum(length, state.length), length)


def _find_panels(
    integrand: Callable[[Panel], Estimate],
    times: Array,
    breakpoints: Array,
    origin: Array,
    is_point: Array,
) -> _Progress:
    """Search for every row's panels, and add up their integrals. Return the search's last state.

    The arguments are those of ``integrate``, with the two limits as the first breakpoints.
    """
    bottom, top = breakpoints[:2]
    first, must_rise = _first_position(times, bottom, top, origin)
    first, must_rise = jnp.where(is_point, bottom, first), must_rise & ~is_point

    def try_panel(state: _Progress) -> _Progress:
        end, is_cut = _next_end(state, breakpoints, origin)
        end = jnp.where(is_point, bottom, end)
        left, right = jnp.minimum(state.position, end), jnp.maximum(state.position, end)
        panel = Panel.between(left, right, origin, ~state.is_done)
        found = integrand(panel)

        scale = jnp.fmax(state.scale, found.scale)
        allowed = tolerance() * jnp.maximum(scale, found.guessed_scale)
        is_accepted = panel.is_used & (found.error <= allowed)
        rest = jnp.where(state.is_rising, found.error_above, found.error_below)
        is_last = is_accepted & ((rest <= tolerance() / 16 * scale) | (end == bottom))
        turns = is_last & ~state.is_rising & must_rise

        is_stuck = ~is_point & ~((left < right) & (right < jnp.inf))
        has_failed = panel.is_used & (is_stuck | ~jnp.isfinite(found.log_likelihood))
        has_failed |= panel.is_used & is_point & ~is_accepted
        length = _next_length(state, panel, found.error / allowed, is_accepted, is_cut)
        result = Integral(
            state.result.values + jnp.where(is_accepted, found.integrals, 0.0),
            jnp.where(is_accepted & ~state.is_rising, left, state.result.start),
            found.log_likelihood,
            found.mass_at_infinity,
        )
        ends = jnp.where(is_accepted & ~found.is_negligible, jnp.stack([left, right]), jnp.nan)
        return _Progress(
            position=jnp.where(turns, first, jnp.where(is_accepted, end, state.position)),
            length=jnp.where(turns, _FIRST_LENGTH, length),
            is_rising=state.is_rising | turns,
            is_done=state.is_done | has_failed | (is_last & ~turns),
            was_rejected=~is_accepted,
            error=state.error + jnp.select([has_failed, is_accepted], [jnp.nan, found.error], 0.0),
            scale=jnp.where(is_accepted, scale, state.scale),
            result=result,
            ends=state.ends.at[state.num_trials].set(ends),
            num_trials=state.num_trials + 1,
        )

    def is_unfinished(state: _Progress) -> Array:
        # The first trial is always made, since it also finds the rows' likelihood.
        return (state.num_trials == 0) | (~state.is_done.all() & (state.num_trials < _MOST_TRIALS))

    zeros, must_fall = jnp.zeros_like(first), (first > bottom) | is_point
    start = _Progress(
        position=first,
        length=zeros + _FIRST_LENGTH,
        is_rising=~must_fall,
        is_done=~must_fall & ~must_rise,
        was_rejected=jnp.zeros(first.shape, bool),
        error=zeros,
        scale=zeros,
        result=Integral(jnp.zeros_like(times), first, zeros, zeros),
        ends=jnp.full((_MOST_TRIALS, 2, *first.shape), jnp.nan, first.dtype),
        num_trials=jnp.zeros((), np.int32),
    )
    return lax.while_loop(is_unfinished, try_panel, start)
