"""Write a node's message as a sum of terms polynomial(V) exp(-x V), whose means are known exactly.

By Taylor's theorem at the far corner, a message m of fewer than N cells is

    m(V) = exp(-V width) (its series to degree N - 1) + the integral of c(x) k(x V) over log x,

where x runs from 0 to the width, and the kernel k and the density c are as in ``rule``. The
integral is taken one *panel* of log x at a time, from the width downwards. Each panel gives one
kernel for each of its Gauss points.

If no cell is observed, c is 1 below the least width of any cell. The integral below such a point x
is then P(Poisson(x V) >= N), which is 1 - exp(-x V) less a polynomial times exp(-x V). We call a
range that ends in this closed form *saturated*. A frailty with a heavy tail needs it, since no
number of panels would be enough.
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

# The kernels beyond an end of the range add up to at most about this many times the term at that
# end.
_BELOW_LAST, _ABOVE_FIRST = 10.0, 1000.0


class Node(NamedTuple):
    """One node's complete message in a block of rows, with the means to write it as terms."""

    rule: Rule
    ranges: Ranges
    cells: Cells
    log_near: RowValues
    """The log of the node's t at the box's near corner."""
    series: Scaled
    """The Taylor series of the message of the node's cells and children together."""
    from_children: Scaled | None
    """The product of the children's messages on the grid, if the node can have children."""
    error_scale: RowValues
    """Zeros that multiply each estimated error, so that a derivative in them gives its effect."""

    @property
    def num_steps(self) -> Array:
        """The number of panels to loop over, which is the most that any row has.

        It is at least 1, because the first panel also carries the Taylor series.
        """
        return jnp.maximum(self.ranges.num_panels.max(), 1)

    def log_end(self) -> RowValues:
        """Return the log of the x at which the last panel ends."""
        count = self.ranges.num_panels.astype(self.log_near.dtype)
        return self.ranges.log_top - count * self.rule.panel_length

    def log_t(self, log_x: TermValues) -> TermValues:
        """Return log(t + x) for the t of the near corner, and several x in each row.

        Where that sum is 0, the result is a finite stand-in at which a generator can be expanded.
        """
        log_t = add_logs(self.log_near[:, None], log_x)
        return jnp.where(log_t == -jnp.inf, -3.0, log_t)

    def terms(self, panel: Array) -> tuple[Terms, TermValues]:
        """Return one panel's terms, and the log of the x in each term's factor exp(-x V).

        There is a kernel for each Gauss point, and then one extra term. That term is the Taylor
        series in the first panel, and the polynomial of a saturated end in the last. In a row that
        does not have this panel, the terms have no weight.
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

    def saturated_weight(self) -> RowValues:
        """Return the weight of the term 1 - exp(-x V), which is 1 in a saturated row and else 0.

        The saturated end's polynomial cancels most of this term, so its rounding is counted among
        the errors.
        """
        rounding = 16 * jnp.finfo(self.log_near.dtype).eps
        return self.ranges.is_saturated * (1 + rounding * self.error_scale)

    def _kernel_weights(self, panel: Array, log_start: Array) -> Scaled:
        """Return the quadrature weight of the kernel (x V)^N exp(-x V) at a panel's Gauss points.

        The weights come from applying the rule's filters to the message's values on the grid.
        ``log_start`` is the log of the x at the top of the panel, in the node's units.
        """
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
            """Apply each band's filters to grid values, giving (bands, rows, Gauss points)."""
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
        """Return factors that bound the error of cutting the range of kernels short.

        A term's weight times its factor bounds the omitted kernels beyond it. The factor is 0
        except at the very last Gauss point of a range that is not saturated, and at the very first
        of a range whose top was cut off.
        """
        ranges, point = self.ranges, np.arange(PANEL_POINTS)
        is_last = (panel == ranges.num_panels - 1) & ~ranges.is_saturated
        is_first = (panel == 0) & ranges.is_cut
        below = jnp.where(is_last[:, None] & (point == PANEL_POINTS - 1), _BELOW_LAST, 0.0)
        return below + jnp.where(is_first[:, None] & (point == 0), _ABOVE_FIRST, 0.0)

    def _end_term(self, panel: Array) -> tuple[Terms, RowValues]:
        """Return a panel's one term that is not a kernel, and the log of its x, for each row.

        It is the Taylor series in the first panel, the polynomial of a saturated end in the last
        panel, and zero otherwise.
        """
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
