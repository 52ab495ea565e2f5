"""A node's message: the likelihood of the cells below it, as a function of its frailty V.

Given V, a node's cells and children are independent, so their messages multiply. The factor
exp(-V t) of the box's near corner is kept apart. Then an observed cell gives V, a two-sided one
gives 1 - exp(-V width), and any other gives 1. All are positive, so nothing cancels.

A message is needed in two forms: its values on the node's grid, and the Taylor series in V of its
product with exp(V width), where the width is the node's. Both are in the units of ``Ranges``.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.censoring.boxes import Boxes
from numpyro_nac.kernel import transfer
from numpyro_nac.kernel.polynomial import degrees, pad, resize
from numpyro_nac.kernel.series import factorial_scale, multiply, powers
from numpyro_nac.kernel.shapes import RowValues
from numpyro_nac.kernel.variable_loop import Scaled
from numpyro_nac.numerics.logspace import expm1, log_add


class Message(NamedTuple):
    """The product of the messages that a node has been sent so far."""

    log_near: RowValues
    """The log of the t that they add to the node's near corner."""
    grid: Scaled
    """The values on the grid, as (rows, points)."""
    series: Scaled
    """The Taylor coefficients in V / ``series_unit``, as (order, rows), with a scale a row."""

    @classmethod
    def one(cls, zeros: RowValues, num_points: int, order: int) -> "Message":
        """Return the message of no cells at all."""
        on_grid = jnp.zeros((len(zeros), num_points), zeros.dtype)
        series = Scaled(pad(zeros[None] + 1, 0, order - 1), zeros)
        return cls(zeros - jnp.inf, Scaled(on_grid + 1, on_grid), series)

    def times(self, other: "Message") -> "Message":
        value = self.grid.value * other.grid.value
        size = _size(value)
        grid = Scaled(value / size, self.grid.log_scale + other.grid.log_scale + jnp.log(size))
        log_near = add_logs(self.log_near, other.log_near)
        return Message(log_near, grid, multiply_series(self.series, other.series))


class Cells(NamedTuple):
    """A node's own cells. The first three arrays have the shape (cells, rows)."""

    log_width: Array
    """In the node's units. It is 0 in a cell that is not two-sided."""
    two_sided: Array
    observed: Array
    log_near: RowValues
    log_factor: RowValues
    """The log of a constant that has been taken out of the message."""

    @classmethod
    def of(cls, boxes: Boxes, log_top: RowValues) -> "Cells":
        """Read cells that have the rows on their last axis, for a node with this unit of t."""
        exact = jnp.where(boxes.two_sided, boxes.log_width - log_top, 0.0)
        # Past these limits, a cell's message is proportional to its width, or else it is 1.
        limit = 0.25 * transfer.log_range(exact)
        log_width = jnp.clip(exact, -limit, limit)
        log_factor = jnp.where(exact < -limit, exact + limit, 0.0) - boxes.observed * log_top
        is_empty = (boxes.log_t == -jnp.inf).all(axis=0)
        largest = lax.stop_gradient(jnp.where(is_empty, 0.0, boxes.log_t.max(axis=0)))
        total = jnp.exp(boxes.log_t - largest).sum(axis=0) + is_empty
        log_near = jnp.where(is_empty, -jnp.inf, largest + jnp.log(total))
        return cls(log_width, boxes.two_sided, boxes.observed, log_near, log_factor.sum(axis=0))

    def on_grid(self, log_start: Array, offsets: np.ndarray) -> tuple[Array, RowValues]:
        """Return the log of the message at log V = ``log_start + offsets``, less a part a row.

        That part is the second result. The filters amplify rounding, so the rest must be small.
        """
        log_rates = self.log_width + log_start
        log_sizes = lax.stop_gradient(jnp.minimum(log_rates, 0.0))
        # A cell is inside its interval, to within rounding, long before the rate reaches e^10.
        rates = jnp.exp(jnp.minimum(log_rates, 10.0))[..., None] * np.exp(offsets)
        logs = jnp.log(-expm1(-rates) * jnp.exp(-log_sizes)[..., None])
        count = self.observed.sum(axis=0).astype(logs.dtype)
        total = jnp.where(self.two_sided[..., None], logs, 0.0).sum(axis=0)
        constant = jnp.where(self.two_sided, log_sizes, 0.0).sum(axis=0) + count * log_start
        return total + count[:, None] * offsets, constant

    def series(self, order: int) -> Scaled:
        """Return the Taylor series of the cells' message.

        The far corner stays at the present widths w, so a cell whose width moves to w (1 - e) has
        the series of exp(V w) - exp(V w e).
        """
        fixed = lax.stop_gradient(self.log_width)
        moved, degree = -jnp.expm1(self.log_width - fixed), degrees(order, fixed)
        weights = transfer.exponential_weights(order, fixed)
        growth = pad(powers(jnp.exp(jnp.minimum(fixed, 0.0)), order - 1), 1, 0) * weights
        # e is 0, so its powers matter only to the derivatives, and those to the fourth are exact.
        growth *= 1 - resize(powers(moved, 5), order)
        others = jnp.where(self.observed, (degree == 1) * weights, degree == 0)
        factors = jnp.moveaxis(jnp.where(self.two_sided, growth, others), 1, 0)

        def include(product: Scaled, factor: Array) -> tuple[Scaled, None]:
            return multiply_series(product, Scaled(factor, jnp.zeros_like(factor[0]))), None

        start = Scaled(factors[0], jnp.minimum(fixed, 0.0).sum(axis=0))
        return lax.scan(include, start, factors[1:])[0]


def series_unit(order: int) -> float:
    """Return the log of the unit of V that keeps a series of this order in the range of floats."""
    return math.log(factorial_scale(order))


def multiply_series(first: Scaled, second: Scaled) -> Scaled:
    """Return the product of two series, scaled so that its largest coefficient is 1."""
    product = multiply(first.value, second.value)
    size = _size(jnp.abs(product).max(axis=0))
    return Scaled(product / size, first.log_scale + second.log_scale + jnp.log(size))


def add_logs(first: Array, second: Array) -> Array:
    """Return log(e^first + e^second), with a finite derivative even if both are -inf."""
    is_empty = (first == -jnp.inf) & (second == -jnp.inf)
    return jnp.where(is_empty, -jnp.inf, log_add(jnp.where(is_empty, 0.0, first), second))


def _size(value: Array) -> Array:
    """Return a positive constant near a value's size, by which it can be divided.

    Where a child equals its parent, a derivative is far larger than its value. The floor keeps the
    quotient's derivative finite there.
    """
    return jnp.abs(lax.stop_gradient(value)) + jnp.finfo(value.dtype).tiny ** 0.2
