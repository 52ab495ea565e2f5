"""A node's message: the likelihood of the cells below it, as a function of its frailty V.

Given V, cells and children are independent, so their messages multiply. The factor exp(-V t) of the
box's near corner is kept apart. Then an observed cell gives V, a two-sided one 1 - exp(-V width),
and any other 1. All are positive, so nothing cancels. V and t are in the units of ``Scales``.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.kernel import transfer
from numpyro_nac.kernel.polynomial import pad, resize
from numpyro_nac.kernel.series import multiply
from numpyro_nac.kernel.shapes import Coefficients, RowValues
from numpyro_nac.kernel.transfer import GridValues, Terms
from numpyro_nac.likelihood.boxes import Boxes
from numpyro_nac.likelihood.frailties.scales import in_units
from numpyro_nac.numerics.logspace import mean_decay, once


class Message(NamedTuple):
    """It is held twice: on the node's grid, and as a series at the far corner."""

    near: RowValues
    width: RowValues
    value: GridValues
    """Times exp(log_size). It is 1 or -1, unless it has underflowed."""
    log_size: GridValues
    series: Coefficients
    """The Taylor series of the message times exp(V width), in V / unit; times exp(log_scale)."""
    log_scale: RowValues

    @classmethod
    def one(cls, grid: GridValues, order: int) -> "Message":
        zeros, zero = jnp.zeros_like(grid), jnp.zeros_like(grid[..., 0])
        return cls(zero, zero, zeros + 1, zeros, pad(zero[None] + 1, 0, order - 1), zero)

    def times(self, other: "Message") -> "Message":
        series = multiply(self.series, resize(other.series, len(self.series)))
        largest = lax.stop_gradient(jnp.abs(series).max(axis=0)) + jnp.finfo(series.dtype).tiny
        return Message(
            self.near + other.near,
            self.width + other.width,
            self.value * other.value,
            self.log_size + other.log_size,
            series / largest,
            self.log_scale + other.log_scale + jnp.log(largest),
        )


def of_cells(
    cells: Boxes, log_top: Array, grid: GridValues, log_unit: Array, order: int
) -> Message:
    """The product over the first axis of ``cells``."""
    log_t, log_width, observed, two_sided = cells
    width = jnp.where(two_sided, in_units(jnp.where(two_sided, log_width, 0.0), log_top), 0.0)
    # Each of these cells gives V times a constant, and times (1 - exp(-V width)) / (V width).
    is_active = observed | two_sided
    log_factor = jnp.where(two_sided, log_width, 0.0) + is_active * log_top
    log_factor, count = log_factor.sum(axis=0), is_active.sum(axis=0).astype(grid.dtype)
    log_decay = once(jnp.log(mean_decay(width[..., None] * grid))).sum(axis=0)
    log_size = log_factor[..., None] + count[..., None] * jnp.log(grid) + log_decay

    growth = transfer.exponential_series(width * jnp.exp(log_unit), order - 1, skip=1)
    one = Message.one(grid, order).series
    factors = jnp.where(is_active, pad(growth, 1, 0), one[:, None])
    series = lax.scan(lambda a, b: (multiply(a, b), None), one, jnp.moveaxis(factors, 1, 0))[0]
    near, log_scale = in_units(log_t, log_top).sum(axis=0), log_factor + count * log_unit
    return Message(near, width.sum(axis=0), jnp.ones_like(grid), log_size, series, log_scale)


def of_terms(
    terms: Terms, near: RowValues, width: RowValues, grid: GridValues, log_unit: Array, order: int
) -> Message:
    """A child's terms, once they have crossed its edge."""
    value, log_size = transfer.evaluate(terms, grid)
    size = jnp.maximum(jnp.abs(lax.stop_gradient(value)), 64 * jnp.finfo(value.dtype).eps)
    series = transfer.series_at(terms, width, log_unit, order)
    return Message(near, width, value / size, log_size + jnp.log(size), *series)
