"""A hazard that is a polynomial on each of several pieces of time, and constant on the last.

Each polynomial is kept in Bernstein form, sum_k c_k C(d, k) s^k (1 - s)^(d - k), where d is the
degree and s runs from 0 to 1 over the piece. The coefficients c_k are positive, so no sum here
cancels, however uneven the hazard is. The hazard's mean from the start of the piece to s has the
same form, with the running means of the c_k as its coefficients. That gives the cumulative hazard
H.
"""

import math
from itertools import accumulate
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.jax_utils.concrete import AnyArray, array_module, keep_concrete
from numpyro_nac.numerics.logspace import log1mexp
from numpyro_nac.numerics.solve import solve_increasing


class Pieces(NamedTuple):
    """A piecewise polynomial hazard, which can be evaluated, integrated and inverted."""

    starts: AnyArray
    """Where each piece starts, of shape (..., pieces). The first is 0.

    A piece includes its right end, and the last piece has no end.
    """
    coefficients: Array
    """Each piece's Bernstein coefficients, of shape (..., pieces, degree + 1)."""

    @classmethod
    def from_m_splines(cls, knots: AnyArray, weights: AnyArray, degree: int) -> "Pieces":
        """Convert a weighted sum of M-splines to pieces, with a flat one after the last knot."""
        count = knots.shape[-1] - 1
        local = jnp.stack([weights[..., j : j + count] for j in range(degree + 1)], -1)
        inner = (_m_splines(keep_concrete(knots), degree) * local[..., None, :]).sum(-1)
        last = (degree + 1) * weights[..., -1:] / (knots[..., -1:] - knots[..., -2:-1])
        tail = jnp.broadcast_to(last[..., None], (*inner.shape[:-2], 1, degree + 1))
        return cls(knots, jnp.concatenate([inner, tail], -2))

    def log_hazards(self, time: Array) -> tuple[Array, Array]:
        """Return the logs of the hazard and of the cumulative hazard, at positive times."""
        index = _count_below(self.starts[..., 1:], time)
        start, stop, before, coefficients = self._piece(index)
        width, elapsed = stop - start, time - start
        capped = jnp.where(time > stop, stop, time)  # only on the last piece, which is flat
        basis = _bernstein((capped - start) / width, (stop - capped) / width, len(coefficients) - 1)
        # H / t is an average hazard, so it stays within the floats where H itself would not.
        unit = lax.stop_gradient(time)
        average = before / unit + elapsed / unit * _dot(_running_means(coefficients), basis)
        return jnp.log(_dot(coefficients, basis)), jnp.log(unit) + jnp.log(average)

    def time_at(self, log_cumulative: Array) -> Array:
        """Return the time at which log H reaches this value.

        The piece is found first. Within it, the time has a closed form if the degree is 0, and
        takes a search otherwise.
        """
        index = _count_below(jnp.log(self._cumulative()[..., 1:]), log_cumulative)
        start, stop, before, coefficients = self._piece(index)
        is_first, is_last = index == 0, index == self.starts.shape[-1] - 1
        log_ratio = jnp.log(jnp.where(is_first, 1.0, before)) - log_cumulative
        # log_ratio is negative by the choice of piece, but two logs of one number may round
        # differently.
        least = jnp.finfo(log_ratio.dtype).eps ** 2
        log_ratio -= lax.stop_gradient(jnp.maximum(log_ratio + least, 0.0))
        log_rest = log_cumulative + jnp.where(
            is_first, 0.0, log1mexp(jnp.where(is_first, -1.0, log_ratio))
        )
        means = _running_means(coefficients)
        log_elapsed = log_rest - jnp.log(means[-1])  # exact where the piece is flat
        if len(means) == 1:
            return start + jnp.exp(log_elapsed)
        log_width = jnp.log(stop - start)

        def excess(z: Array) -> Array:
            """Return the log of the H gained in the first e^z of the piece, minus its target."""
            s = jnp.exp(jnp.where(is_last, -jnp.inf, z - log_width))
            return z + jnp.log(_dot(means, _bernstein(s, 1 - s, len(means) - 1))) - log_rest

        high = jnp.where(is_last, jnp.inf, log_width)
        return start + jnp.exp(solve_increasing(excess, jnp.minimum(log_elapsed, high), high=high))

    def _cumulative(self) -> Array:
        """Return the cumulative hazard at the start of each piece."""
        areas = jnp.diff(self.starts) * self.coefficients[..., :-1, :].mean(-1)
        return jnp.cumulative_sum(areas, axis=-1, include_initial=True)

    def _piece(self, index: Array) -> tuple[Array, Array, Array, list[Array]]:
        """Look up each cell's piece: its start, its end, H at its start, and its coefficients.

        The last piece has no end, so it is given an arbitrary finite one.
        """
        xp, starts = array_module(self.starts), keep_concrete(self.starts)
        stops = xp.concatenate([starts[..., 1:], 2 * starts[..., -1:] + 1], -1)
        start, stop = _pick(xp.stack([starts, stops], -1), index)
        columns = jnp.broadcast_arrays(self._cumulative(), *jnp.unstack(self.coefficients, axis=-1))
        before, *coefficients = _pick(jnp.stack(columns, -1), index)
        return start, stop, before, coefficients


def _count_below(edges: AnyArray, x: Array) -> Array:
    """Count the edges that lie strictly below each x, which gives the index of its piece."""
    return (edges < x[..., None]).sum(-1, dtype=np.int32)


def _pick(table: AnyArray, index: Array) -> tuple[Array, ...]:
    """Look up ``table[..., index, :]``, broadcasting the batch axes, and return each column."""
    *batch, count, width = table.shape
    first = count * jnp.arange(math.prod(batch), dtype=np.int32).reshape(batch)
    rows = jnp.asarray(table, float).reshape(-1, width)
    return jnp.unstack(rows.at[first + index].get(mode="promise_in_bounds"), axis=-1)


def _bernstein(s: Array, rest: Array, degree: int) -> list[Array]:
    """Return the Bernstein basis polynomials of this degree at s, where ``rest`` is 1 - s."""
    return [math.comb(degree, k) * s**k * rest ** (degree - k) for k in range(degree + 1)]


def _dot(coefficients: list[Array], basis: list[Array]) -> Array:
    """Return the sum of the products of coefficients and basis values, both given as lists."""
    first, *others = (c * b for c, b in zip(coefficients, basis, strict=True))
    return sum(others, first)


def _running_means(coefficients: list[Array]) -> list[Array]:
    """Return the Bernstein coefficients of a polynomial's mean over [0, s], given its own.

    Coefficient k of the result is the mean of the first k + 1 given coefficients.
    """
    return [total / (k + 1) for k, total in enumerate(accumulate(coefficients))]


def _m_splines(knots: AnyArray, degree: int) -> AnyArray:
    """Return the Bernstein coefficients of the M-splines on each piece between two knots.

    The result has the shape (..., pieces, k, j), for coefficient k of the j-th M-spline that is
    nonzero on that piece. Coefficient k on [a, b] is the spline's blossom with degree - k arguments
    at a and k at b. De Boor's recurrence computes it by convex combinations.
    """
    xp, count = array_module(knots), knots.shape[-1] - 1
    knots = xp.asarray(knots, float)

    def knot(offset: int) -> AnyArray:
        """Return, for each piece, the knot ``offset`` places after its start. End knots repeat."""
        return knots[..., np.clip(np.arange(count) + offset, 0, count), None, None]

    # M_j is the B-spline on the same knots, times (degree + 1) over the length of its support.
    order = degree + 1
    points = [order / (knot(j + 1) - knot(j - degree)) * np.eye(order)[j] for j in range(order)]
    for step in range(1, order):
        at = xp.where(np.arange(order)[:, None] >= step, knot(1), knot(0))
        for j in range(degree, step - 1, -1):
            low, high = knot(j - degree), knot(j + 1 - step)
            points[j] = ((high - at) * points[j - 1] + (at - low) * points[j]) / (high - low)
    return points[degree]
