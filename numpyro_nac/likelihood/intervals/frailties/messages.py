"""Represent and multiply messages: the likelihood of the cells below a node, given its frailty V.

Given V, a node's cells and children are independent, so their messages multiply. We keep the factor
exp(-V t) of the box's near corner apart. What remains is V for an observed cell, 1 - exp(-V width)
for a two-sided cell, and 1 for any other. All are positive, so nothing cancels.

A message is needed in two forms. One is its values on the node's grid of log V. The other is the
Taylor series in V of its product with exp(V width), where the width is that of the whole node. In
both, t and V are measured in the node's own units, which ``Ranges`` sets.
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
    """The message that a child sends to its parent, or the product of several such messages."""

    log_near: RowValues
    """The log of what the senders add to the parent's t at the near corner."""
    grid: Scaled
    """The values on the parent's grid, as (rows, points)."""
    series: Scaled
    """The Taylor coefficients, as (order, rows), for V in the unit that ``series_unit`` gives."""

    @classmethod
    def one(cls, zeros: RowValues, num_points: int, order: int) -> "Message":
        """Return the message that is 1 everywhere, from which a product starts.

        ``zeros`` has one element for each row, and gives the result its shape and dtype.
        """
        on_grid = jnp.zeros((len(zeros), num_points), zeros.dtype)
        series = Scaled(pad(zeros[None] + 1, 0, order - 1), zeros)
        return cls(zeros - jnp.inf, Scaled(on_grid + 1, on_grid), series)

    def times(self, other: "Message") -> "Message":
        """Return the product of two messages to the same parent, rescaled to stay in range."""
        value = self.grid.value * other.grid.value
        size = _size(value)
        grid = Scaled(value / size, self.grid.log_scale + other.grid.log_scale + jnp.log(size))
        log_near = add_logs(self.log_near, other.log_near)
        return Message(log_near, grid, multiply_series(self.series, other.series))


class Cells(NamedTuple):
    """The cells that hang directly from one node, from which that node's own message is computed.

    The first three arrays have the shape (cells, rows).
    """

    log_width: Array
    """The log of each two-sided cell's width in the node's units, and 0 in any other cell."""
    two_sided: Array
    observed: Array
    log_near: RowValues
    """The log of the sum of the cells' t at the near corner."""
    log_factor: RowValues
    """The log of a constant that was taken out of the message, and must be added to the result."""

    @classmethod
    def of(cls, boxes: Boxes, log_top: RowValues) -> "Cells":
        """Read a node's boxes, shaped (cells, rows), in the unit of t whose log is ``log_top``."""
        exact = jnp.where(boxes.two_sided, boxes.log_width - log_top, 0.0)
        # Widths are limited, to keep them in range. Below the lower limit a cell's message is
        # proportional to its width, so log_factor makes up the difference exactly. Above the upper
        # limit the message is 1.
        limit = 0.25 * transfer.log_range(exact)
        log_width = jnp.clip(exact, -limit, limit)
        log_factor = jnp.where(exact < -limit, exact + limit, 0.0) - boxes.observed * log_top
        is_empty = (boxes.log_t == -jnp.inf).all(axis=0)
        largest = lax.stop_gradient(jnp.where(is_empty, 0.0, boxes.log_t.max(axis=0)))
        total = jnp.exp(boxes.log_t - largest).sum(axis=0) + is_empty
        log_near = jnp.where(is_empty, -jnp.inf, largest + jnp.log(total))
        return cls(log_width, boxes.two_sided, boxes.observed, log_near, log_factor.sum(axis=0))

    def on_grid(self, log_start: Array, offsets: np.ndarray) -> tuple[Array, RowValues]:
        """Return the log of the cells' message at the points log V = ``log_start + offsets``.

        The log comes in two parts, whose sum it is: an array of shape (rows, points), and a
        constant for each row. The filters that read these values amplify rounding, so the constant
        takes as much of the size as it can.
        """
        log_rates = self.log_width + log_start
        log_sizes = lax.stop_gradient(jnp.minimum(log_rates, 0.0))
        # The cap prevents overflow. A cell's factor rounds to 1 long before its rate reaches e^10.
        rates = jnp.exp(jnp.minimum(log_rates, 10.0))[..., None] * np.exp(offsets)
        logs = jnp.log(-expm1(-rates) * jnp.exp(-log_sizes)[..., None])
        count = self.observed.sum(axis=0).astype(logs.dtype)
        total = jnp.where(self.two_sided[..., None], logs, 0.0).sum(axis=0)
        constant = jnp.where(self.two_sided, log_sizes, 0.0).sum(axis=0) + count * log_start
        return total + count[:, None] * offsets, constant

    def series(self, order: int) -> Scaled:
        """Return the first ``order`` Taylor coefficients of the cells' message times exp(V width).

        For the derivatives, the far corner is held at the present widths w. So a cell whose width
        moves to w (1 - e) has the series of exp(V w) - exp(V w e).
        """
        fixed = lax.stop_gradient(self.log_width)
        moved, degree = -jnp.expm1(self.log_width - fixed), degrees(order, fixed)
        weights = transfer.exponential_weights(order, fixed)
        growth = pad(powers(jnp.exp(jnp.minimum(fixed, 0.0)), order - 1), 1, 0) * weights
        # The value of e is 0, so its powers matter only to derivatives. Keeping five of them makes
        # the derivatives exact up to the fourth.
        growth *= 1 - resize(powers(moved, 5), order)
        others = jnp.where(self.observed, (degree == 1) * weights, degree == 0)
        factors = jnp.moveaxis(jnp.where(self.two_sided, growth, others), 1, 0)

        def include(product: Scaled, factor: Array) -> tuple[Scaled, None]:
            """Multiply one more cell's series into the product."""
            return multiply_series(product, Scaled(factor, jnp.zeros_like(factor[0]))), None

        start = Scaled(factors[0], jnp.minimum(fixed, 0.0).sum(axis=0))
        return lax.scan(include, start, factors[1:])[0]


def series_unit(order: int) -> float:
    """Return the log of the unit of V that keeps a series of this order in the range of floats."""
    return math.log(factorial_scale(order))


def multiply_series(first: Scaled, second: Scaled) -> Scaled:
    """Return the truncated product of two series, rescaled so that its largest coefficient is 1."""
    product = multiply(first.value, second.value)
    size = _size(jnp.abs(product).max(axis=0))
    return Scaled(product / size, first.log_scale + second.log_scale + jnp.log(size))


def add_logs(first: Array, second: Array) -> Array:
    """Return log(e^first + e^second), with a finite derivative even if both are -inf."""
    is_empty = (first == -jnp.inf) & (second == -jnp.inf)
    return jnp.where(is_empty, -jnp.inf, log_add(jnp.where(is_empty, 0.0, first), second))


def _size(value: Array) -> Array:
    """Return a positive number near ``abs(value)``, with no derivative, by which to rescale it.

    Where a child equals its parent, a derivative can be far larger than its value. The small floor
    keeps the derivative of the rescaled value finite there.
    """
    return jnp.abs(lax.stop_gradient(value)) + jnp.finfo(value.dtype).tiny ** 0.2
