"""Write a node's message as terms that can cross its edge, one panel of kernels at a time.

By Taylor's theorem at the far corner, a message m of fewer than N cells is

    m(V) = exp(-V width) (its series to degree N - 1) + the integral of c(x) k(x V) over log x,

where x runs from 0 to the width, and the kernel k and the density c are as in ``rule``. If no cell
is observed, c is 1 below the least width of any cell. The integral below such a point x is then
P(Poisson(x V) >= N), which is 1 - exp(-x V) less a polynomial times exp(-x V). A frailty with a
heavy tail needs this *saturated* end, since for it no number of panels would be enough.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.kernel import transfer
from numpyro_nac.kernel.polynomial import degrees, pad
from numpyro_nac.kernel.shapes import RowValues
from numpyro_nac.kernel.transfer import Terms, TermValues
from numpyro_nac.kernel.variable_loop import ABSENT, Scaled
from numpyro_nac.likelihood.intervals.frailties.messages import Cells, add_logs, series_unit
from numpyro_nac.likelihood.intervals.frailties.ranges import Ranges
from numpyro_nac.likelihood.intervals.frailties.rule import PANEL_POINTS, Rule

# What is left out at an end of the range is at most about this many times the term at that end.
_BELOW_LAST, _ABOVE_FIRST = 10.0, 1000.0


class Node(NamedTuple):
    """All that is known of one node in a block of rows, once its children have reported."""

    rule: Rule
    ranges: Ranges
    cells: Cells
    log_near: RowValues
    """The log of the node's t at the box's near corner."""
    series: Scaled
    """The Taylor series of the node's whole message."""
    from_children: Scaled | None
    """The product of the children's messages on the grid, if the node can have children."""
    error_scale: RowValues
    """It is 0. A result's derivative in it is the effect of every estimated error."""

    @property
    def num_steps(self) -> Array:
        """The most panels in any row. The series needs the first step, even with no kernels."""
        return jnp.maximum(self.ranges.num_panels.max(), 1)

    def log_end(self) -> RowValues:
        """Return the log of the x at which the last panel ends."""
        count = self.ranges.num_panels.astype(self.log_near.dtype)
        return self.ranges.log_top - count * self.rule.panel_length

    def log_t(self, log_x: TermValues) -> TermValues:
        """Return log t at these distances from the near corner, with a stand-in for t = 0."""
        log_t = add_logs(self.log_near[:, None], log_x)
        return jnp.where(log_t == -jnp.inf, -3.0, log_t)

    def terms(self, panel: Array) -> tuple[Terms, TermValues]:
        """Return one panel's terms, and the log of the x in each term's factor exp(-x V).

        The last term is the Taylor series in the first panel, and the polynomial of the saturated
        end in the last panel. The terms of a panel that a row does not have are absent.
        """
        rule, ranges = self.rule, self.ranges
        shift = -rule.panel_length * panel.astype(self.log_near.dtype)
        weights = self._kernel_weights(panel, shift)
        is_used = (panel < ranges.num_panels)[:, None]
        # A panel that is not used stays at the row's last x, where the generators are computable.
        log_start = jnp.maximum(ranges.log_top + shift, self.log_end())
        log_x = log_start[:, None] + rule.log_x.astype(shift.dtype)
        log_unit = series_unit(rule.order)
        kernels = Terms(
            jnp.where(is_used, weights.log_scale + rule.order * log_unit, ABSENT),
            log_unit - log_x,
            pad(jnp.where(is_used, weights.value, 0.0)[None], rule.order, 0),
        )
        other, other_log_x = self._end_term(panel)
        pairs = zip((*kernels, log_x), (*other, other_log_x), strict=True)
        *joined, log_x = (jnp.concatenate([x, y[..., None]], axis=-1) for x, y in pairs)
        return Terms(*joined), log_x

    def saturated_share(self) -> RowValues:
        """Return the weight of the saturated end's 1 - exp(-x V), which is 1 or 0.

        The polynomial term cancels most of it, so its rounding counts among the errors.
        """
        rounding = 16 * jnp.finfo(self.log_near.dtype).eps
        return self.ranges.is_saturated * (1 + rounding * self.error_scale)

    def _kernel_weights(self, panel: Array, log_start: Array) -> Scaled:
        """Return the weight of (x V)^N exp(-x V) at each Gauss point of a panel."""
        rule, dtype = self.rule, log_start.dtype
        middle = float(rule.log_v.mean())
        offsets = (rule.log_v - middle).astype(dtype)
        logs, constant = self.cells.on_grid(middle - log_start, offsets)
        fixed = lax.stop_gradient(logs)
        values = jnp.exp(logs - fixed)
        if self.from_children is not None:
            sent, log_sent = (
                lax.dynamic_slice_in_dim(x, panel * PANEL_POINTS, len(offsets), axis=1)
                for x in self.from_children
            )
            values, fixed = values * sent, fixed + log_sent
        tilted = fixed - rule.slopes.astype(dtype)[:, None, None] * offsets
        peaks = tilted.max(axis=-1, keepdims=True)
        values = values * jnp.exp(tilted - peaks)

        def apply(filters: np.ndarray, values: Array) -> Array:
            return jnp.einsum("brv,bxv->brx", values, filters.astype(dtype), precision="highest")

        densities, fixed = apply(rule.filters, values), lax.stop_gradient(values)
        errors = jnp.abs(apply(rule.checks, fixed))
        log_factors = rule.log_factors - rule.slopes[:, None] * middle
        log_scales = peaks + log_factors[:, None].astype(dtype) + constant[:, None]
        if len(rule.slopes) > 1:
            # The band that suits a message best is the one whose filter has the least to cancel.
            sizes = np.abs(rule.filters) / np.abs(rule.filters).sum(axis=-1, keepdims=True)
            best = jnp.argmin(jnp.log(apply(sizes, jnp.abs(fixed))) + log_scales, axis=0)
            is_best = best == np.arange(len(rule.slopes))[:, None, None]
            densities, errors, log_scales = (
                jnp.where(is_best, x, 0.0) for x in (densities, errors, log_scales)
            )
        densities, errors, log_scales = (x.sum(axis=0) for x in (densities, errors, log_scales))
        errors += jnp.abs(lax.stop_gradient(densities)) * self._left_out(panel)
        return Scaled(densities + errors * self.error_scale[:, None], log_scales)

    def _left_out(self, panel: Array) -> TermValues:
        """Return the factors by which the terms at the ends stand for all the kernels beyond."""
        ranges, point = self.ranges, np.arange(PANEL_POINTS)
        is_last = (panel == ranges.num_panels - 1) & ~ranges.is_saturated
        is_first = (panel == 0) & ranges.is_cut
        below = jnp.where(is_last[:, None] & (point == PANEL_POINTS - 1), _BELOW_LAST, 0.0)
        return below + jnp.where(is_first[:, None] & (point == 0), _ABOVE_FIRST, 0.0)

    def _end_term(self, panel: Array) -> tuple[Terms, RowValues]:
        """Return the term that is not a kernel, as one term for each row, and its log x."""
        ranges, order = self.ranges, self.rule.order
        is_series = (panel == 0) & ~ranges.is_cut
        is_tail = (panel == ranges.num_panels - 1) & ranges.is_saturated
        tail = transfer.exponential_weights(order, self.log_near)
        tail *= degrees(order, self.log_near) > 0
        polynomial = pad(jnp.where(is_series, self.series.value, is_tail * -tail), 0, 1)
        log_size = jnp.where(is_series, self.series.log_scale, jnp.where(is_tail, 0.0, ABSENT))
        log_unit = series_unit(order) - jnp.where(is_series, ranges.log_top, self.log_end())
        log_x = jnp.where(is_series, ranges.log_width, self.log_end())
        return Terms(log_size, log_unit, polynomial), log_x
