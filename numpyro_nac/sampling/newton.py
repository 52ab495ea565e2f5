"""Safeguarded Newton steps, one at a time, so that each row can begin a new search when it likes.

The safeguards are those of ``solve.find_zero``, whose elements all start and stop together.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_MOST_STEPS = 200


class Search(NamedTuple):
    """For the zero of an increasing function, element by element."""

    x: Array
    """Where to evaluate next; or, once done, the zero, which is NaN if it was not found."""
    start: Array
    low: Array
    high: Array
    is_low_blind: Array
    """Whether that end of the bracket is only a point at which the function was NaN."""
    is_high_blind: Array
    last_good: Array
    last_step: Array
    steps: Array

    @classmethod
    def begin(cls, start: Array) -> "Search":
        far, unset = jnp.full_like(start, jnp.inf), jnp.zeros(start.shape, bool)
        zero = jnp.zeros_like(start)
        return cls(start, start, -far, far, unset, unset, zero, far, zero)

    def advance(self, value: Array, slope: Array) -> tuple["Search", Array]:
        """The search after seeing the function at ``x``, and whether it is done."""
        x, eps, is_nan = self.x, float(jnp.finfo(self.x.dtype).eps), jnp.isnan(value)
        is_above = jnp.where(is_nan, x > self.last_good, value > 0)
        low, high = jnp.where(is_above, self.low, x), jnp.where(is_above, x, self.high)
        is_low_blind = jnp.where(is_above, self.is_low_blind, is_nan)
        is_high_blind = jnp.where(is_above, is_nan, self.is_high_blind)

        is_open, stride = jnp.isinf(high - low), 4 + 2 * jnp.abs(x - self.start)
        newton = x - value / slope
        is_good = (low <= newton) & (newton <= high) & jnp.isfinite(slope)
        is_good &= jnp.abs(newton - x) <= jnp.where(is_open, stride, self.last_step)
        fallback = jnp.where(is_open, jnp.where(is_above, x - stride, x + stride), (low + high) / 2)
        is_zero = jnp.abs(value) <= eps**0.6
        proposal = jnp.where(is_good, newton, jnp.where(is_zero, x, fallback))

        # A Newton step this short leaves an error of about its square.
        step = jnp.abs(proposal - x)
        is_close = is_good & (jnp.maximum(step, jnp.abs(value)) <= eps**0.4)
        is_squeezed = step <= 4 * eps * jnp.maximum(jnp.abs(x), 1.0)
        is_lost = is_squeezed & ~is_good & ~is_zero & (is_low_blind | is_high_blind)
        is_done = is_zero | is_close | is_squeezed
        is_lost |= ~is_done & (self.steps >= _MOST_STEPS)
        proposal = jnp.where(is_lost, jnp.nan, proposal)
        search = Search(
            proposal,
            self.start,
            low,
            high,
            is_low_blind,
            is_high_blind,
            jnp.where(is_nan, self.last_good, x),
            jnp.where(is_open, jnp.inf, jnp.where(is_good, 0.7, 1.0) * step),
            self.steps + 1,
        )
        return search, is_done | jnp.isnan(proposal)
