"""Find the range of x over which each node's message must be integrated, in each row.

A message is an integral of kernels (x V)^N exp(-x V) over log x, and a kernel matters only to
frailties V near N / x. The kernels above the node's width are summed exactly by a Taylor series, so
the range starts at that width and runs down. It ends where no likely frailty is large enough to
reach a kernel. It can end sooner, where every two-sided cell is sure to lie inside its interval.
Such a range is *saturated*, and ``panels`` has a closed form for the rest of it.

The ranges affect only the accuracy of the result, so estimates are good enough here.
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
# A range is treated as saturated only if that shortens it by this much in log x.
_LEAST_SAVING = 4.0
# A far end is dropped if the fraction of the mass beyond it is below exp(-_DISTANT).
_DISTANT = 30.0


class Ranges(NamedTuple):
    """The panels over which each node is integrated in each row, as arrays of (nodes, rows).

    The top of the range also sets the node's units: t is measured in units of top, and the frailty
    in units of 1 / top.
    """

    log_top: Array
    """The log of the x at which the first panel starts."""
    log_width: Array
    """The log of the node's width: its t at the box's far corner, less that at the near corner."""
    log_sent_width: Array
    """The log of what that width adds to the width of the node's parent."""
    log_typical: Array
    """The log of a typical t, whose inverse is the size of the frailties that matter most."""
    num_panels: Array
    is_saturated: Array
    """Whether the message is 1 beyond the last panel, since every cell is inside its interval."""
    is_cut: Array
    """Whether the range was too long, so that the largest kernels and the series are left out."""


class _Extent(NamedTuple):
    """A summary of the box below a node, on the scale of that node's t."""

    near: Array
    """The log of the node's t at the near corner."""
    width: Array
    """The log of how much larger that t is at the far corner."""
    least_width: Array
    """The log of the least that any one two-sided cell adds to t; inf if there is no such cell."""
    has_observed: Array
    """Whether any cell below the node is observed."""

    def join(self, other: "_Extent") -> "_Extent":
        """Return the extent of two sets of cells together, both on the same node's scale."""
        return _Extent(
            jnp.logaddexp(self.near, other.near),
            jnp.logaddexp(self.width, other.width),
            jnp.minimum(self.least_width, other.least_width),
            self.has_observed | other.has_observed,
        )

    def probe(self) -> Array:
        """Return the log t at which to examine the generator: the near corner's, unless t is 0.

        In that case it is a point well below the narrowest cell's width.
        """
        above_zero = jnp.minimum(self.least_width - 15, -3.0)
        return jnp.where(self.near == -jnp.inf, above_zero, self.near)


class _Growth(NamedTuple):
    """An estimate of how large a node's frailty is, given its parent's frailty V.

    The frailty is about V * drift, plus random jumps. For the root, V is taken to be 1.
    """

    drift: Array
    """The log of the mean of the frailty for each unit of V."""
    jump: Array
    """The log of the scale of the exponential tail of the jumps' sizes."""


def drop_distant_ends(tree: Tree, generators: NodeGenerators, boxes: Boxes) -> Boxes:
    """Make a cell one-sided if its far end is too distant to matter, as a time of 9999 may be.

    Such an end would lengthen the range for nothing. The frailties are positively associated, so
    the fraction of a row's mass that lies past a cell's far end is at most the cell's u there, over
    the product of all the cells' u at the near corner.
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
    """Return the range of kernels that each node needs in each row.

    A pass up the tree finds each node's width, and how its frailty grows with its parent's. A pass
    down then bounds each frailty, and so the least x that matters. ``root`` is the quadrature rule
    of the root, and ``below`` that of the other nodes. The result has no derivative.
    """
    generators, boxes = lax.stop_gradient((generators, boxes))
    extents = _own_extents(tree, boxes)

    def add_to_parent(
        extents: _Extent, step: tuple[Array, Edges]
    ) -> tuple[_Extent, tuple[_Growth, Array]]:
        """Add one node's extent to its parent's, and record its growth and the width it adds."""
        node, edge = step
        own, above = (jax.tree.map(lambda x, i=i: x[i], extents) for i in (node, edge.parent))
        crossed, growth = edge.apply(partial(_cross, own))
        joined = above.join(crossed)
        extents = jax.tree.map(lambda x, y: x.at[edge.parent].set(y), extents, joined)
        return extents, (growth, crossed.width)

    def bound_child(largest: Array, step: tuple[Array, Array, _Growth]) -> tuple[Array, Array]:
        """Bound one node's frailty from its parent's bound, and record the node's least log x."""
        node, parent, growth = step
        own, log_bottom = _bounds(growth, largest[parent], below)
        return largest.at[node].set(own), log_bottom

    nodes, sent = jnp.arange(1, tree.num_nodes), extents.width[:0]
    if len(nodes):
        edges = Edges.of(tree, generators)
        growths: _Growth
        extents, (growths, sent) = lax.scan(add_to_parent, extents, (nodes, edges), reverse=True)
    growth = _growth(None, root_generator(generators), extents.probe()[0][:, None])[1]
    largest, log_bottom = _bounds(growth, jnp.zeros_like(growth.drift), root)
    log_bottom = log_bottom[None]
    if len(nodes):
        largest = jnp.broadcast_to(largest, extents.near.shape)
        others = lax.scan(bound_child, largest, (nodes, edges.parent, growths))[1]
        log_bottom = jnp.concatenate([log_bottom, others])
    sent = jnp.concatenate([extents.width[:1], sent])
    return _lay_out_panels(extents, sent, log_bottom, [root] + [below] * len(nodes))


def follow_parameters(tree: Tree, generators: NodeGenerators, ranges: Ranges) -> Ranges:
    """Return ranges with the same values, whose units have a derivative in the parameters.

    Any units give the same integral. But a parameter may rescale every t, as Clayton's theta does
    near 0. In fixed units the rule's small error would then change fast, and spoil the derivatives.
    So we let the units move as a typical t does. That takes the generator's inverse, which is slow
    to compile for a formula or a network, so those keep fixed units.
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
    """Return the ranges whose panels reach from each node's width down to ``log_bottom``.

    A range is ended early if it is saturated, and loses its top if it would need more panels than
    the node's rule allows. ``sent`` is the log of the width that each node adds to its parent's.
    """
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
    """Return each node's extent from its own cells, without its children, as (nodes, rows)."""
    is_own = np.equal.outer(range(tree.num_nodes), tree.column_nodes)[:, None]
    is_wide = is_own & boxes.two_sided
    return _Extent(
        jax.nn.logsumexp(jnp.where(is_own, boxes.log_t, -jnp.inf), axis=-1),
        jax.nn.logsumexp(jnp.where(is_wide, boxes.log_width, -jnp.inf), axis=-1),
        jnp.where(is_wide, boxes.log_width, jnp.inf).min(axis=-1),
        jnp.any(is_own & boxes.observed, axis=-1),
    )


def _cross(own: _Extent, parent: Generator, child: Generator) -> tuple[_Extent, _Growth]:
    """Carry a node's extent over its edge, from its own scale of t to its parent's.

    Returns that extent, and an estimate of how the node's frailty grows with the parent's.
    """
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
    """Estimate from an edge's series how a child's frailty grows with its parent's.

    ``log_t`` has several points in each row. The results are log h at all of them, and the growth
    at the first. If ``parent`` is None, the child is the root, and psi takes the place of h.

    Where a child equals its parent, or a root is independence, the frailty has no jumps, but its
    derivative in the parameters does. So we also count the change in the series over a small step
    in the parameters.
    """

    def of_child(generator: Generator) -> tuple[Array, Slopes]:
        """Expand the edge as a function of the child's generator, so as to differentiate in it."""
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
    """Return the log of the scale of a frailty's jumps, as read from the series of an edge's slope.

    The slope is a Laplace transform, so the ratio of its successive Taylor coefficients is the
    scale of the tail of what it transforms. ``change`` is the change in the series over a small
    step in the parameters. The result is -inf if there are no jumps.
    """
    if isinstance(slope, PowerSeries):
        has_jumps = (slope.exponent != 0) | (change.exponent != 0)  # type: ignore[union-attr]
        return jnp.where(has_jumps, -slope.log_step, -jnp.inf)
    sizes = jnp.abs(slope.coefficients) + jnp.abs(as_series(change, 0).coefficients)
    logs, half = jnp.log(sizes), _PROBE_ORDER // 2
    ratios = jnp.stack([logs[-1] - logs[-2], (logs[-1] - logs[half]) / half])
    return jnp.where(jnp.isfinite(ratios), ratios, -jnp.inf).max(axis=0) - slope.log_step


def _bounds(growth: _Growth, log_parent: Array, rule: Rule) -> tuple[Array, Array]:
    """Return the logs of the largest frailty that matters at a node, and of the least x that does.

    ``log_parent`` is the log of the largest frailty that matters at the parent. Given the row, a
    frailty is at most as large as if every cell were observed at the near corner. It then has one
    jump for each cell, and the sum of those jumps has a gamma distribution.
    """

    def add(drift_factor: float, jump_factor: float) -> Array:
        """Return the log of a bound on the frailty, with its two parts scaled by these factors."""
        # (sqrt(drift) + sqrt(jump))^2 has a cross term, which allows for the drift's own spread.
        drift = log_parent + growth.drift + math.log(drift_factor)
        return 2 * jnp.logaddexp(drift / 2, (growth.jump + math.log(jump_factor)) / 2)

    for_constant, for_gamma = lowest_kernels(rule)
    quantile = rule.num_cells + 5 * math.sqrt(rule.num_cells) + 10
    return add(1.0, quantile), -add(1 / for_constant, 1 / for_gamma)
