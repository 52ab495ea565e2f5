"""Take the mean of a node's message over its frailty, given the frailty of its parent.

For a term exp(-t V), that mean is exp(-h(t) V') at the parent's frailty V', and psi(t) at the root.
A polynomial factor gives derivatives of these, which ``kernel/transfer.py`` finds.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from numpyro_nac.generators.base import Generator
from numpyro_nac.kernel import transfer
from numpyro_nac.kernel.polynomial import degrees
from numpyro_nac.kernel.shapes import RowValues
from numpyro_nac.kernel.transfer import Terms, TermValues
from numpyro_nac.kernel.variable_loop import ABSENT, Scaled, sum_of_steps
from numpyro_nac.likelihood.intervals.frailties.edge_loop import Edges, expand
from numpyro_nac.likelihood.intervals.frailties.messages import Message, series_unit
from numpyro_nac.likelihood.intervals.frailties.panels import Node
from numpyro_nac.likelihood.intervals.frailties.ranges import Ranges
from numpyro_nac.likelihood.intervals.frailties.rule import PANEL_POINTS, Rule

# A parent's grid is filled in pieces of at most this many points, as far as its rows need it.
_PIECE = 112


class Grids(NamedTuple):
    """The grids of the nodes that have children: the root's, and then that of any other."""

    rules: list[Rule]
    piece: int
    """The number of points that are filled at a time."""
    num_pieces: int

    @classmethod
    def of(cls, rules: list[Rule], child_order: int, dtype: DTypeLike) -> "Grids":
        # Across one piece, the highest power of V must stay well inside the range of floats.
        longest = 0.45 * math.log(jnp.finfo(dtype).max) / child_order
        piece = min(_PIECE, max(int(longest / max(rule.spacing for rule in rules)), 4))
        most = max(rule.grid_size(rule.most_panels) for rule in rules)
        return cls(rules, piece, -(-most // piece))

    @property
    def num_points(self) -> int:
        return self.piece * self.num_pieces

    @property
    def order(self) -> int:
        return max(rule.order for rule in self.rules)

    def select(self, parent: Array, values: list, dtype: DTypeLike) -> Array | np.ndarray:
        """Return the one of these values, given for each rule, that belongs to this parent."""
        first, *others = (np.asarray(x, dtype) for x in values)
        return jnp.where(parent == 0, first, others[0]) if others else first


def log_mean_at_root(node: Node, generator: Generator) -> RowValues:
    """Return the log of the mean of the root's message, or NaN if that is not positive."""

    def of_panel(panel: Array) -> list[Scaled]:
        terms, log_x = node.terms(panel)
        log_psi, slopes = expand(None, generator, node.log_t(log_x), node.rule.order - 1)
        is_zero = (node.log_near == -jnp.inf)[:, None] & (log_x == -jnp.inf)
        return [transfer.at_root(terms, jnp.where(is_zero, 0.0, log_psi), slopes)]

    (total,) = sum_of_steps(of_panel, node.num_steps)
    near, end = expand(None, generator, _ends(node), 0)[0].T
    near = jnp.where(node.log_near == -jnp.inf, 0.0, near)
    scale = lax.stop_gradient(near)
    tail = node.saturated_share() * jnp.exp(near - scale) * -jnp.expm1(end - near)
    is_saturated = node.ranges.is_saturated
    total = total.plus(Scaled(tail, jnp.where(is_saturated, scale, ABSENT)))
    is_positive = total.value > 0
    log_mean = total.log_scale + jnp.log(jnp.where(is_positive, total.value, 1.0))
    return log_mean + jnp.where(is_positive, 0.0, jnp.nan)


def send_to_parent(node: Node, edge: Edges, above: Ranges, grids: Grids) -> Message:
    """Return a node's message as a function of its parent's frailty, given the parent's ranges."""
    dtype, rules, order = node.log_near.dtype, grids.rules, grids.order
    first, spacing, log_unit = grids.select(
        edge.parent, [(r.log_v[0], r.spacing, series_unit(r.order)) for r in rules], dtype
    )
    # Each piece of the grid has its own unit of V, which for the first is that of the series.
    ratios = [
        np.exp(r.log_v[0] - series_unit(r.order) + r.spacing * np.r_[: grids.piece]) for r in rules
    ]
    table = grids.select(edge.parent, [x ** np.c_[: node.rule.order + 2] for x in ratios], dtype)
    window = grids.select(edge.parent, [rule.grid_size(1) for rule in rules], np.int32)
    num_points = window + PANEL_POINTS * jnp.maximum(above.num_panels.max() - 1, 0)
    num_pieces = -(-num_points // grids.piece)

    log_ends = edge.apply(lambda parent, child: expand(parent, child, _ends(node), 0)[0])
    log_near = jnp.where(node.log_near == -jnp.inf, -jnp.inf, log_ends[:, 0])

    def offsets(log_h: TermValues, log_x: TermValues) -> TermValues:
        """Return h(t + x) - h(t), in the parent's units, for the t of the near corner."""
        size = jnp.exp(jnp.minimum(log_h - above.log_top[:, None], 0.3 * transfer.log_range(log_h)))
        return jnp.where(log_x == -jnp.inf, 0.0, size * -jnp.expm1(log_near[:, None] - log_h))

    width = jnp.exp(jnp.minimum(node.ranges.log_sent_width - above.log_top, 0.0))

    def of_step(step: Array) -> list[Scaled]:
        panel, piece = jnp.divmod(step, num_pieces)
        terms, log_x = node.terms(panel)

        def cross(parent: Generator, child: Generator) -> tuple[Terms, TermValues]:
            log_h, slopes = expand(parent, child, node.log_t(log_x), node.rule.order - 1)
            return transfer.cross(terms, slopes), offsets(log_h, log_x)

        terms, offset = edge.apply(cross)
        log_own_unit = log_unit + spacing * (piece * grids.piece).astype(dtype)
        scaled = terms.in_unit(log_own_unit - above.log_top[:, None])
        values = transfer.on_grid(*scaled, offset * jnp.exp(log_own_unit), jnp.asarray(table))
        is_here = (jnp.arange(grids.num_pieces) == piece)[:, None]
        grid = Scaled(
            jnp.where(is_here, values.value[:, None], 0.0),
            jnp.where(is_here, values.log_scale[:, None, None], ABSENT),
        )
        rates = jnp.maximum(width[:, None] - offset, -1.0) * jnp.exp(log_unit)
        series = transfer.taylor_series(*scaled, rates, order)
        log_scale = jnp.where(piece == 0, series.log_scale[None], ABSENT)
        return [grid, Scaled(series.value * (piece == 0), log_scale)]

    grid, series = sum_of_steps(of_step, node.num_steps * num_pieces)
    series = Scaled(series.value, series.log_scale[0])
    end = offsets(log_ends[:, 1:], jnp.zeros_like(log_ends[:, 1:]))[:, 0]
    share, log_scale = node.saturated_share(), jnp.where(node.ranges.is_saturated, 0.0, ABSENT)
    v = jnp.exp(first + spacing * np.arange(grids.num_points, dtype=dtype))
    tail = share[:, None] * -jnp.expm1(-end[:, None] * v)
    grid = grid.plus(Scaled(tail.reshape(grid.value.shape), log_scale[:, None, None]))
    grid = Scaled(*(x.reshape(tail.shape) for x in jnp.broadcast_arrays(*grid)))
    series = series.plus(Scaled(share * _saturated_series(width, end, log_unit, order), log_scale))
    return Message(log_near, grid, series)


def _ends(node: Node) -> TermValues:
    """Return log t at the near corner and at the end of the last panel."""
    log_end = node.log_end()
    return node.log_t(jnp.stack([jnp.full_like(log_end, -jnp.inf), log_end], axis=1))


def _saturated_series(width: RowValues, end: RowValues, log_unit: Array, order: int) -> Array:
    """Return the Taylor series of exp(V width) (1 - exp(-V end)), for an end below the width."""
    is_inside = end < width
    fraction = jnp.where(is_inside, end, 0.0) / jnp.where(is_inside, width, 1.0)
    rest = -jnp.expm1(degrees(order, end) * jnp.log1p(-fraction))
    return transfer.exponential_series(width * jnp.exp(log_unit), order) * rest
