"""Take the mean of a node's message over its frailty, given the frailty of its parent.

``panels`` has written the message as a sum of terms polynomial(V) exp(-t V). The mean of exp(-t V)
is exp(-h(t) V') given the parent's frailty V', and at the root it is psi(t). A polynomial factor
gives derivatives of these functions, which ``kernel/transfer.py`` finds exactly.

A saturated message, which tends to 1 as V grows, also has a term 1 - exp(-x V), where x is the end
of its last panel. The mean of that term is added here separately.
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
    """The layout of the grids of log V on which parents receive their children's messages.

    The root has one grid, and all other parents have a second. Both are stored in arrays of one
    length, which are filled in pieces, so that only the pieces that some row needs are computed.
    """

    rules: list[Rule]
    """The root's rule, and then the other parents' rule if there are any."""
    piece: int
    """The number of points that are filled at a time."""
    num_pieces: int

    @classmethod
    def of(cls, rules: list[Rule], child_order: int, dtype: DTypeLike) -> "Grids":
        """Lay out grids for parents with these rules, whose children's rule has ``child_order``."""
        # Across one piece, the highest power of V must stay well inside the range of floats.
        longest = 0.45 * math.log(jnp.finfo(dtype).max) / child_order
        piece = min(_PIECE, max(int(longest / max(rule.spacing for rule in rules)), 4))
        most = max(rule.grid_size(rule.most_panels) for rule in rules)
        return cls(rules, piece, -(-most // piece))

    @property
    def num_points(self) -> int:
        """The length of the arrays that hold a message on a grid."""
        return self.piece * self.num_pieces

    @property
    def order(self) -> int:
        """The number of Taylor coefficients of a message that suffices for every parent."""
        return max(rule.order for rule in self.rules)

    def select(self, parent: Array, values: list, dtype: DTypeLike) -> Array | np.ndarray:
        """Return the first of ``values`` if the traced ``parent`` is the root, and else the second.

        ``values`` has one entry for each of the ``rules``.
        """
        first, *others = (np.asarray(x, dtype) for x in values)
        return jnp.where(parent == 0, first, others[0]) if others else first


def log_mean_at_root(node: Node, generator: Generator) -> RowValues:
    """Return the log of the mean of the root's message over the root's frailty, for each row.

    Up to the constant factors that the caller has kept, this is the row's log mass. It is NaN if
    numerical error has left the mean at zero or below.
    """

    def of_panel(panel: Array) -> list[Scaled]:
        """Return the mean of the sum of one panel's terms."""
        terms, log_x = node.terms(panel)
        log_psi, slopes = expand(None, generator, node.log_t(log_x), node.rule.order - 1)
        is_zero = (node.log_near == -jnp.inf)[:, None] & (log_x == -jnp.inf)
        return [transfer.at_root(terms, jnp.where(is_zero, 0.0, log_psi), slopes)]

    (total,) = sum_of_steps(of_panel, node.num_steps)
    near, end = expand(None, generator, _ends(node), 0)[0].T
    near = jnp.where(node.log_near == -jnp.inf, 0.0, near)
    scale = lax.stop_gradient(near)
    tail = node.saturated_weight() * jnp.exp(near - scale) * -jnp.expm1(end - near)
    is_saturated = node.ranges.is_saturated
    total = total.plus(Scaled(tail, jnp.where(is_saturated, scale, ABSENT)))
    is_positive = total.value > 0
    log_mean = total.log_scale + jnp.log(jnp.where(is_positive, total.value, 1.0))
    return log_mean + jnp.where(is_positive, 0.0, jnp.nan)


def send_to_parent(node: Node, edge: Edges, above: Ranges, grids: Grids) -> Message:
    """Return the mean of a node's message as a function of its parent's frailty.

    The result holds that function in both forms that the parent needs: as values on the parent's
    grid, and as a Taylor series. ``edge`` is the edge to the parent, and ``above`` holds the
    parent's ranges, which set the units and the length of the grid.
    """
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
        """Return what one panel adds to one piece of the parent's grid, and to the series.

        A panel is visited once for each piece, so only its first piece adds to the series.
        """
        panel, piece = jnp.divmod(step, num_pieces)
        terms, log_x = node.terms(panel)

        def cross(parent: Generator, child: Generator) -> tuple[Terms, TermValues]:
            """Return the terms' polynomials in the parent's frailty, and their new decay rates."""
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
    weight, log_scale = node.saturated_weight(), jnp.where(node.ranges.is_saturated, 0.0, ABSENT)
    v = jnp.exp(first + spacing * np.arange(grids.num_points, dtype=dtype))
    tail = weight[:, None] * -jnp.expm1(-end[:, None] * v)
    grid = grid.plus(Scaled(tail.reshape(grid.value.shape), log_scale[:, None, None]))
    grid = Scaled(*(x.reshape(tail.shape) for x in jnp.broadcast_arrays(*grid)))
    series = series.plus(Scaled(weight * _saturated_series(width, end, log_unit, order), log_scale))
    return Message(log_near, grid, series)


def _ends(node: Node) -> TermValues:
    """Return the node's log t at the near corner and at the end of its last panel, as (rows, 2)."""
    log_end = node.log_end()
    return node.log_t(jnp.stack([jnp.full_like(log_end, -jnp.inf), log_end], axis=1))


def _saturated_series(width: RowValues, end: RowValues, log_unit: Array, order: int) -> Array:
    """Return the Taylor series that a saturated message's term 1 - exp(-V end) adds at the parent.

    As for every message, the series is that of the product with exp(V width). It has ``order``
    coefficients, for V in the unit exp(``log_unit``), and is 0 unless ``end`` is below ``width``.
    """
    is_inside = end < width
    fraction = jnp.where(is_inside, end, 0.0) / jnp.where(is_inside, width, 1.0)
    rest = -jnp.expm1(degrees(order, end) * jnp.log1p(-fraction))
    return transfer.exponential_series(width * jnp.exp(log_unit), order) * rest
