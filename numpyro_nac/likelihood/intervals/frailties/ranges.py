"""Find the range of kernels that each node needs, in each row.

Kernels above a node's width are summed exactly by a Taylor series, so the range starts at that
width. It ends where the frailty is too small for a kernel to matter, or else where every two-sided
cell is sure to be inside its interval. A result depends on these numbers only through its accuracy.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.censoring.boxes import Boxes
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.neural.neural_family import NeuralGenerator
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.series import PowerSeries, Series, Slopes, as_series
from numpyro_nac.likelihood.intervals.frailties.edge_loop import Edges, expand, root_generator
from numpyro_nac.likelihood.intervals.frailties.rule import Rule, lowest_kernels
from numpyro_nac.numerics.logspace import Level, log1mexp
from numpyro_nac.tree import Tree

# A frailty's tail is read from a Taylor series of this order.
_PROBE_ORDER = 8
# A node is treated as saturated if that spares it this many factors of e in its range.
_LEAST_SAVING = 4.0
# A far end is dropped if the share of the mass beyond it is below e to minus this power.
_DISTANT = 30.0


class Ranges(NamedTuple):
    """Each node's panels in each row. The arrays have the shape (nodes, rows).

    A node measures its t in units of ``top``, and its frailty in units of 1 / top.
    """

    log_top: Array
    """The log of the x at which the first panel starts."""
    log_width: Array
    """The log of the node's t at the box's far corner, less that at its near corner."""
    log_sent_width: Array
    """The log of what that width adds to the width of the node's parent."""
    log_typical: Array
    """The log of a t whose inverse is of the size of the frailties that matter most."""
    num_panels: Array
    is_saturated: Array
    """Whether the message is 1 beyond the last panel, since every cell is inside its interval."""
    is_cut: Array
    """Whether the range was too long, so that the largest kernels and the series are left out."""


class _Extent(NamedTuple):
    """What the cells below a node add up to. The first three arrays are logs."""

    near: Array
    width: Array
    least_width: Array
    """The least that any one two-sided cell adds to the node's t."""
    has_observed: Array

    def join(self, other: "_Extent") -> "_Extent":
        return _Extent(
            jnp.logaddexp(self.near, other.near),
            jnp.logaddexp(self.width, other.width),
            jnp.minimum(self.least_width, other.least_width),
            self.has_observed | other.has_observed,
        )

    def probe(self) -> Array:
        """Return the near corner's log t, or a point just above it if t is 0 there."""
        above_zero = jnp.minimum(self.least_width - 15, -3.0)
        return jnp.where(self.near == -jnp.inf, above_zero, self.near)


class _Growth(NamedTuple):
    """How a frailty follows from its parent's V: it is about V * drift, plus jumps. Both are logs.

    The root's parent is taken to have V = 1.
    """

    drift: Array
    jump: Array
    """The scale of the exponential tail of the jumps' sizes."""


def drop_distant_ends(tree: Tree, generators: NodeGenerators, boxes: Boxes) -> Boxes:
    """Return the boxes without those far ends that make no difference, such as a time of 9999.

    The frailties are associated, so the share of a row's mass that lies past a cell's far end is at
    most the cell's u there, over the product of all the cells' u at the near corner.
    """
    generators, fixed = lax.stop_gradient((generators, boxes))
    is_present = fixed.log_t > -jnp.inf
    ends = jnp.stack(
        [jnp.where(is_present, fixed.log_t, 0.0), jnp.where(fixed.two_sided, fixed.at(1.0), 0.0)]
    )
    near, far = jnp.exp(generators.map_columns(tree, lambda g, log_t: g.loglog_psi(log_t), ends))
    is_distant = far > jnp.where(is_present, near, 0.0).sum(axis=-1, keepdims=True) + _DISTANT
    return boxes._replace(two_sided=boxes.two_sided & ~is_distant)


def find_ranges(
    tree: Tree, generators: NodeGenerators, boxes: Boxes, root: Rule, below: Rule
) -> Ranges:
    """Return the ranges for a block of rows, given the rules of the root and of the other nodes."""
    generators, boxes = lax.stop_gradient((generators, boxes))
    extents = _own_extents(tree, boxes)

    def climb(extents: _Extent, step: tuple[Array, Edges]) -> tuple[_Extent, tuple[_Growth, Array]]:
        node, edge = step
        own, above = (jax.tree.map(lambda x, i=i: x[i], extents) for i in (node, edge.parent))
        crossed, growth = edge.apply(partial(_cross, own))
        joined = above.join(crossed)
        extents = jax.tree.map(lambda x, y: x.at[edge.parent].set(y), extents, joined)
        return extents, (growth, crossed.width)

    def descend(largest: Array, step: tuple[Array, Array, _Growth]) -> tuple[Array, Array]:
        node, parent, growth = step
        own, log_bottom = _bounds(growth, largest[parent], below)
        return largest.at[node].set(own), log_bottom

    nodes, sent = jnp.arange(1, tree.num_nodes), extents.width[:0]
    if len(nodes):
        edges = Edges.of(tree, generators)
        growths: _Growth
        extents, (growths, sent) = lax.scan(climb, extents, (nodes, edges), reverse=True)
    growth = _growth(None, root_generator(generators), extents.probe()[0][:, None])[1]
    largest, log_bottom = _bounds(growth, jnp.zeros_like(growth.drift), root)
    log_bottom = log_bottom[None]
    if len(nodes):
        largest = jnp.broadcast_to(largest, extents.near.shape)
        others = lax.scan(descend, largest, (nodes, edges.parent, growths))[1]
        log_bottom = jnp.concatenate([log_bottom, others])
    sent = jnp.concatenate([extents.width[:1], sent])
    return _lay_out_panels(extents, sent, log_bottom, [root] + [below] * len(nodes))


def follow_parameters(tree: Tree, generators: NodeGenerators, ranges: Ranges) -> Ranges:
    """Return the same ranges, with units that move as a typical t does when a parameter changes.

    Any units give the same integral. But a parameter may rescale every t, as Clayton's theta does
    near 0. In fixed units the rule's small error would then change fast, and spoil the derivatives.
    The inverse of a formula or a network is slow to compile, so those keep fixed units.
    """
    shifts = jnp.zeros_like(ranges.log_top)
    for index, group in enumerate(generators.groups):
        if group.is_exact and not isinstance(group, NeuralGenerator):
            nodes = generators.members(index)
            loglog_u = lax.stop_gradient(group).loglog_psi(ranges.log_typical[nodes])
            loglog_u = jnp.clip(jnp.nan_to_num(loglog_u), -20.0, 4.0)
            log_t = group.invert_level(Level.from_loglog(loglog_u))[0]
            shifts = shifts.at[nodes].set(log_t - lax.stop_gradient(log_t))
    return ranges._replace(
        log_top=ranges.log_top + shifts,
        log_width=ranges.log_width + shifts,
        log_sent_width=ranges.log_sent_width + shifts[np.maximum(tree.parents, 0)],
    )


def _lay_out_panels(extents: _Extent, sent: Array, log_bottom: Array, rules: list[Rule]) -> Ranges:
    """Return the panels that reach from each node's width down to ``log_bottom``."""
    by_node = np.array([(rule.panel_length, rule.most_panels) for rule in rules], log_bottom.dtype)
    length, most = by_node.T[..., None]
    is_saturated = ~extents.has_observed & jnp.isfinite(extents.least_width)
    is_saturated &= log_bottom < extents.least_width - _LEAST_SAVING
    log_bottom = jnp.where(is_saturated, extents.least_width, log_bottom)
    needed = jnp.ceil((extents.width - log_bottom) / length)
    # The first panel carries the Taylor series, so the saturated tail needs a second one.
    count = jnp.clip(needed, 2 * is_saturated, most)
    log_top = jnp.clip(extents.width, log_bottom, log_bottom + most * length)
    count = jnp.where(jnp.isnan(count), 0, count).astype(np.int32)
    log_typical = jnp.maximum(extents.near, log_bottom)
    return Ranges(log_top, extents.width, sent, log_typical, count, is_saturated, needed > most)


def _own_extents(tree: Tree, boxes: Boxes) -> _Extent:
    is_own = np.equal.outer(range(tree.num_nodes), tree.column_nodes)[:, None]
    is_wide = is_own & boxes.two_sided
    return _Extent(
        jax.nn.logsumexp(jnp.where(is_own, boxes.log_t, -jnp.inf), axis=-1),
        jax.nn.logsumexp(jnp.where(is_wide, boxes.log_width, -jnp.inf), axis=-1),
        jnp.where(is_wide, boxes.log_width, jnp.inf).min(axis=-1),
        jnp.any(is_own & boxes.observed, axis=-1),
    )


def _cross(own: _Extent, parent: Generator, child: Generator) -> tuple[_Extent, _Growth]:
    """Return what a node adds to its parent's extent, and how its frailty follows the parent's."""
    has_width, probe = own.least_width < jnp.inf, own.probe()
    ends = [jnp.logaddexp(own.near, width) for width in (own.width, own.least_width)]
    log_t = jnp.stack([probe, *(jnp.where(has_width, end, probe) for end in ends)], axis=1)
    log_h, growth = _growth(parent, child, log_t)
    near = jnp.where(own.near == -jnp.inf, -jnp.inf, log_h[:, 0])
    # The difference of two values of h loses its digits across a narrow cell. There h is linear.
    width, least = (
        jnp.where(
            before < own.near - 18,
            before + growth.drift,
            end + log1mexp(jnp.minimum(near - end, 0.0)),
        )
        for before, end in zip((own.width, own.least_width), log_h.T[1:], strict=True)
    )
    widths = jnp.where(has_width, width, -jnp.inf), jnp.where(has_width, least, jnp.inf)
    return _Extent(near, *widths, own.has_observed), growth


def _growth(parent: Generator | None, child: Generator, log_t: Array) -> tuple[Array, _Growth]:
    """Return an edge's log value at each t, and its growth at each row's first t.

    Where a child equals its parent, or a root is independence, the frailty has no jumps, and yet
    its derivative in the parameters has. So the series is taken a small step away from that point.
    """

    def of_child(generator: Generator) -> tuple[Array, Slopes]:
        return expand(parent, generator, log_t, _PROBE_ORDER)

    direction = jax.tree.map(lambda x: jnp.full_like(x, 1e-3), child)
    (log_value, slopes), (_, changes) = jax.jvp(of_child, (child,), (direction,))
    drift, jump = jnp.zeros_like(log_t), jnp.full_like(log_t, -jnp.inf)
    for index, (slope, change) in enumerate(zip(slopes[::-1], changes[::-1], strict=True)):
        log_mean, log_scale = slope.log_value, _log_tail_scale(slope, change)
        if parent is None and index == 0:  # the mean of V is |psi' / psi|
            log_mean -= log_value
        drift, jump = drift + log_mean, jnp.logaddexp(jump + log_mean, log_scale)
    return log_value, _Growth(drift[:, 0], jump[:, 0])


def _log_tail_scale(slope: Series | PowerSeries, change: Series | PowerSeries) -> Array:
    """Return the log of the largest ratio of successive Taylor coefficients of a slope.

    The slope is a Laplace transform, so that ratio is the scale of the tail of what it transforms.
    """
    if isinstance(slope, PowerSeries):
        has_jumps = (slope.exponent != 0) | (change.exponent != 0)  # type: ignore[union-attr]
        return jnp.where(has_jumps, -slope.log_step, -jnp.inf)
    sizes = jnp.abs(slope.coefficients) + jnp.abs(as_series(change, 0).coefficients)
    logs, half = jnp.log(sizes), _PROBE_ORDER // 2
    ratios = jnp.stack([logs[-1] - logs[-2], (logs[-1] - logs[half]) / half])
    return jnp.where(jnp.isfinite(ratios), ratios, -jnp.inf).max(axis=0) - slope.log_step


def _bounds(growth: _Growth, log_parent: Array, rule: Rule) -> tuple[Array, Array]:
    """Return the logs of the largest frailty and of the least x that matter, given the parent's V.

    Given the row, a frailty is at most as large as if every cell were observed at the near corner.
    Then it has a jump for each cell, whose sum has a gamma distribution.
    """

    def add(drift_factor: float, jump_factor: float) -> Array:
        # (sqrt(drift) + sqrt(jump))^2 has a cross term, which allows for the drift's own spread.
        drift = log_parent + growth.drift + math.log(drift_factor)
        return 2 * jnp.logaddexp(drift / 2, (growth.jump + math.log(jump_factor)) / 2)

    for_constant, for_gamma = lowest_kernels(rule)
    quantile = rule.num_cells + 5 * math.sqrt(rule.num_cells) + 10
    return add(1.0, quantile), -add(1 / for_constant, 1 / for_gamma)
