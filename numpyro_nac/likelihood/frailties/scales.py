"""The range of each node's frailty V that matters to a row, and a grid on it.

No result depends on these numbers, but for its accuracy. So they have no derivative.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.series import PowerSeries, Series, Slopes, as_series
from numpyro_nac.kernel.transfer import GridValues, log_range
from numpyro_nac.likelihood.boxes import Boxes
from numpyro_nac.likelihood.frailties.edges import Edges, Expand, root_expansion
from numpyro_nac.numerics.logspace import log1mexp
from numpyro_nac.tree import Tree

# The share of a row's mass that each cell may gain, if its far end is dropped.
NEGLIGIBLE = 1e-10
# The part of the floats' range, in logs, that a width may take. Hessians have its third power.
_MOST = 0.3


class Resolution(NamedTuple):
    """How a node's message is approximated."""

    order: int
    """Of its kernels V^order exp(-V x). It passes the number of cells below the node."""
    num_kernels: int


class Scales(NamedTuple):
    """Arrays of (nodes, rows). A node's V is measured in its ``top``, and its t in 1 / top."""

    log_top: Array
    width: Array
    """The node's t at the box's far corner, less that at its near one."""
    least_width: Array
    """The least that one two-sided cell adds to it."""
    is_saturated: Array
    """Whether V can pass ``top``, where each two-sided cell is all but sure to be in its box."""
    is_in_range: Array
    """Whether floats hold the node's t at both corners."""

    def log_unit(self, order: int) -> Array:
        """The V up to which a Taylor series at the far corner counts."""
        return -jnp.log1p(self.width / order)

    def grid(self, resolution: Resolution) -> GridValues:
        """Two values of V for each kernel, from 1 down."""
        return self._grid_at(resolution, np.arange(2 * resolution.num_kernels))

    def coarseness(self, resolution: Resolution) -> GridValues:
        """The gap between kernels at each value, in kernel widths. Near 0 it means nothing."""
        places = np.arange(2 * resolution.num_kernels)
        above, below = (self._grid_at(resolution, places + shift) for shift in (0, 0.5))
        return 4 * jnp.log(above / below) * math.sqrt(resolution.order)

    def _grid_at(self, resolution: Resolution, places: np.ndarray) -> GridValues:
        # A kernel's width in log V is 1 / sqrt(order) at least. Below ``knee`` the series at the
        # far corner leaves little to fit, so the grid is even in log(V + knee). The constants are
        # empirical.
        root, count = math.sqrt(resolution.order), resolution.num_kernels
        knee = jnp.minimum(2 * root / self.width, 1e3)[..., None]
        span, along = jnp.log1p(1 / knee), (places / (2 * count)).astype(knee.dtype)
        # A span that is too long is covered from the top, and then ever more thinly.
        fine = jnp.minimum(span, max(3.7 * (count / root) ** 0.55, 1.2 * count / root))
        bend = 4 + 3 * jnp.log1p(span - fine)
        thin = (span - fine) * (1 - jnp.expm1(bend * along) / jnp.expm1(bend))
        return knee * jnp.expm1(fine * (1 - along) + thin)


def in_units(log_t: Array, log_top: Array) -> Array:
    """t times top. It is kept finite in a row that is not in range, and so is given up."""
    return jnp.exp(jnp.minimum(log_t + log_top, _MOST * log_range(log_t)))


def gamma_quantile(shape: int) -> float:
    """A point that a gamma variable of this shape passes with a probability below 1e-7."""
    return shape + 5 * math.sqrt(shape) + 10


class _Extent(NamedTuple):
    """In logs: t at the near corner, and the widths of ``Scales``."""

    near: Array
    width: Array
    least_width: Array
    is_observed: Array

    def join(self, other: "_Extent") -> "_Extent":
        return _Extent(
            jnp.logaddexp(self.near, other.near),
            jnp.logaddexp(self.width, other.width),
            jnp.minimum(self.least_width, other.least_width),
            self.is_observed | other.is_observed,
        )

    def probe(self) -> Array:
        """The near corner's log t. At t = 0 derivatives may be infinite, so then one just above."""
        above_zero = jnp.minimum(self.least_width - 5, -3.0)
        return jnp.where(self.near == -jnp.inf, above_zero, self.near)


def find_scales(
    tree: Tree, generators: NodeGenerators, boxes: Boxes, root_order: int, order: int
) -> tuple[Scales, Boxes]:
    """The scales, and the boxes without the far ends that make no difference.

    The frailties are associated, so the share of a row's mass that lies past a cell's far end is at
    most u there, over the copula at the near corner. That takes one pass, and the scales another.
    """
    generators, fixed = lax.stop_gradient((generators, boxes))
    by_row = jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1), generators)
    far_end = jnp.where(fixed.two_sided, fixed.at(1.0), 0.0)
    far_hazard = jnp.exp(by_row.map_columns(tree, lambda g, t: g.loglog_psi(t), far_end))

    def refine(two_sided: Array, _: None) -> tuple[Array, tuple[Scales, Array]]:
        kept = fixed._replace(two_sided=two_sided)
        scales, log_near = _scales(tree, generators, kept, root_order, order)
        is_open = far_hazard + log_near > -math.log(NEGLIGIBLE)
        return two_sided & ~is_open, (scales, two_sided)

    found = lax.scan(refine, fixed.two_sided, length=2)[1]
    scales, two_sided = jax.tree.map(lambda x: x[-1], found)
    return scales, boxes._replace(two_sided=two_sided)


def _scales(
    tree: Tree, generators: NodeGenerators, boxes: Boxes, root_order: int, order: int
) -> tuple[Scales, Array]:
    """The scales, and the log of the copula at the near corner.

    Given the row, V is at most as large as if every cell were observed at that corner.
    """
    extents = _own_extents(tree, boxes)

    def climb(extents: _Extent, step: tuple[Array, Edges]) -> tuple[_Extent, tuple[Array, Array]]:
        node, edge = step
        own, above = (jax.tree.map(lambda x, i=i: x[i], extents) for i in (node, edge.parent))
        crossed, growth = edge.apply(partial(_cross, own, order))
        return jax.tree.map(
            lambda x, y: x.at[edge.parent].set(y), extents, above.join(crossed)
        ), growth

    def descend(bounds: Array, step: tuple[Array, ...]) -> tuple[Array, None]:
        node, parent, *growth = step
        return bounds.at[node].set(_grow(bounds[parent], *growth)), None

    below = jnp.arange(1, tree.num_nodes)
    if len(below):
        edges = Edges.of(tree, generators)
        extents, growths = lax.scan(climb, extents, (below, edges), reverse=True)
    log_t = extents.probe()[0][:, None]
    log_near, slopes = root_expansion(generators)(log_t, root_order - 1)
    bounds = jnp.broadcast_to(_root_bound(slopes, log_t, root_order), extents.near.shape)
    if len(below):
        bounds = lax.scan(descend, bounds, (below, edges.parent, *growths))[0]

    sure = [math.log(gamma_quantile(order if node else root_order)) for node in range(len(bounds))]
    log_sure = np.array(sure, bounds.dtype)[:, None] - extents.least_width
    # A light tail ends soon after, and is cheaper to follow than to cancel against 1.
    is_saturated = ~extents.is_observed & (bounds > log_sure + 1.5) & (log_sure > -jnp.inf)
    log_top = jnp.where(is_saturated, log_sure, bounds)
    width, least = (in_units(x, log_top) for x in (extents.width, extents.least_width))
    most, near = log_range(log_top), extents.near + log_top
    is_in_range = (extents.width + log_top < _MOST * most) & ~(
        jnp.isfinite(near) & (near < -0.9 * most)
    )
    return Scales(log_top, width, least, is_saturated, is_in_range), log_near


def _own_extents(tree: Tree, boxes: Boxes) -> _Extent:
    is_own = np.equal.outer(range(tree.num_nodes), tree.column_nodes)[:, None]
    is_wide = is_own & boxes.two_sided
    return _Extent(
        jax.nn.logsumexp(jnp.where(is_own, boxes.log_t, -jnp.inf), axis=-1),
        jax.nn.logsumexp(jnp.where(is_wide, boxes.log_width, -jnp.inf), axis=-1),
        jnp.where(is_wide, boxes.log_width, jnp.inf).min(axis=-1),
        jnp.any(is_own & boxes.observed, axis=-1),
    )


def _cross(own: _Extent, order: int, expand: Expand) -> tuple[_Extent, tuple[Array, Array]]:
    """What a node adds to its parent's extent, and its edge's ``_growth``."""
    has_width, probe = own.least_width < jnp.inf, own.probe()
    ends = (jnp.logaddexp(own.near, width) for width in (own.width, own.least_width))
    log_t = jnp.stack([probe, *(jnp.where(has_width, end, probe) for end in ends)], axis=1)
    log_h, slopes = expand(log_t, order - 1)
    near = jnp.where(own.near == -jnp.inf, -jnp.inf, log_h[:, 0])
    width, least = (end + log1mexp(jnp.minimum(near - end, 0.0)) for end in log_h.T[1:])
    widths = jnp.where(has_width, width, -jnp.inf), jnp.where(has_width, least, jnp.inf)
    return _Extent(near, *widths, own.is_observed), _growth(slopes, log_t, order)


def _growth(slopes: Slopes, like: Array, order: int) -> tuple[Array, Array]:
    """The logs of a drift and of a jump: across the chain, V becomes V * drift, and jumps.

    These hold at each row's first point.
    """
    drift, jump = jnp.zeros_like(like), jnp.full_like(like, -jnp.inf)
    for slope in reversed(slopes):
        own = _log_jump_scale(slope) + math.log(gamma_quantile(order))
        drift, jump = drift + slope.log_value, _grow(jump, slope.log_value, own)
    return drift[:, 0], jump[:, 0]


def _grow(log_bound: Array, log_drift: Array, log_jump: Array) -> Array:
    """(sqrt(bound * drift) + sqrt(jump))^2, whose cross term allows for the jumps' number."""
    return 2 * jnp.logaddexp((log_bound + log_drift) / 2, log_jump / 2)


def _log_jump_scale(slope: Series | PowerSeries) -> Array:
    """The ratio of successive Taylor coefficients of h', whose Levy measure has those jumps."""
    if isinstance(slope, PowerSeries):
        return jnp.where(slope.exponent == 0, -jnp.inf, -slope.log_step)
    logs, half = jnp.log(jnp.abs(slope.coefficients)), len(slope.coefficients) // 2
    ratios = jnp.stack(
        [logs[1], logs[2] - logs[1], (logs[-1] - logs[half]) / (len(logs) - 1 - half)]
    )
    return jnp.where(jnp.isfinite(ratios), ratios, -jnp.inf).max(axis=0) - slope.log_step


def _root_bound(slopes: Slopes, log_t: Array, order: int) -> Array:
    """|psi^(n + 1) / psi^(n)| is the mean of V after n arrivals. Its tail is at most a gamma's."""
    outer = as_series(slopes[-1], order - 1)
    ratio = jnp.abs(outer.coefficients[-1] / outer.coefficients[-2])
    bound = jnp.log(ratio * gamma_quantile(order - 1)) - outer.log_step
    return _grow(bound[:, 0], *_growth(slopes[:-1], log_t, order))
