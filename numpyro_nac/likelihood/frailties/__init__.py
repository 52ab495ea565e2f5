"""The mass of a box with any number of two-sided cells, at a cost that is polynomial in them.

From the leaves up, each node multiplies its cells' and its children's messages (``messages``) on a
grid of its frailty (``scales``), and writes the product as a few terms (``kernels``). Those cross
its edge exactly, by the generator's own series, so no frailty's distribution is ever needed.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel import transfer
from numpyro_nac.kernel.rows import map_rows_with_slope, rows_first
from numpyro_nac.kernel.shapes import RowValues
from numpyro_nac.kernel.transfer import Terms, TermValues
from numpyro_nac.likelihood.boxes import Boxes
from numpyro_nac.likelihood.copula import may_cancel
from numpyro_nac.likelihood.frailties import messages
from numpyro_nac.likelihood.frailties.edges import Edges, Expand, root_expansion
from numpyro_nac.likelihood.frailties.kernels import FAR, MOST_ERROR, NEAR, as_terms
from numpyro_nac.likelihood.frailties.messages import Message
from numpyro_nac.likelihood.frailties.scales import (
    NEGLIGIBLE,
    Resolution,
    Scales,
    find_scales,
    in_units,
)
from numpyro_nac.numerics.rounding import error_from_drift
from numpyro_nac.tree import Tree, sizes

# A kernel's order passes its node's degree by this, which makes the density c(x) smooth.
_EXTRA_ORDER = 4


def log_box_mass(
    tree: Tree, density: float, generators: NodeGenerators, boxes: Boxes
) -> tuple[RowValues, RowValues]:
    """Each of a few rows' log mass, and an estimate of its error, which is inf if it is given up.

    A node of order K gets ``density`` sqrt(K) kernels.
    """
    doubt = jnp.zeros_like(boxes.log_t[:, 0])
    of_block = partial(_of_block, tree, *_resolutions(tree, density))
    log_mass, (of_fits, rest) = map_rows_with_slope(of_block, len(doubt), generators, boxes, doubt)
    error = jnp.abs(of_fits) + rest
    return log_mass, jnp.where(error < MOST_ERROR, error, jnp.inf)


def _of_block(
    tree: Tree,
    root: Resolution,
    below: Resolution,
    generators: NodeGenerators,
    boxes: Boxes,
    doubt: RowValues,
) -> tuple[RowValues, RowValues]:
    """For arguments with their rows last: the log mass, and its error but for the fits'."""
    generators, given = generators.by_node(), rows_first(boxes)
    scales, boxes = find_scales(tree, generators, given, root.order, below.order)
    integrate = partial(_integrate, tree, root, below, scales)
    log_mass = integrate(generators, boxes, doubt[:, None])
    # Each V t comes from the sum of two logs, and has their rounding.
    size = jnp.abs(log_mass) + root.order * jnp.abs(scales.log_top).max(axis=0)
    error = 16 * jnp.finfo(size.dtype).eps * size
    error += NEGLIGIBLE * jnp.sum(given.two_sided & ~boxes.two_sided, axis=-1)
    if may_cancel(tree, generators):
        rough = integrate(*lax.stop_gradient((generators.roughened(), boxes, doubt[:, None])))
        error += error_from_drift(rough - log_mass)
    return log_mass, lax.stop_gradient(jnp.where(scales.is_in_range.all(axis=0), error, jnp.inf))


def _resolutions(tree: Tree, density: float) -> tuple[Resolution, Resolution]:
    """The root's, and that of all other nodes."""
    orders = tree.dim + _EXTRA_ORDER, int(sizes(tree)[1:].max(initial=1)) + _EXTRA_ORDER
    # A small node needs fewer kernels for each e-fold of V, but tends to span more of them.
    counts = [2 * math.ceil(density * math.sqrt(max(order, 36)) / 2) for order in orders]
    # One loop serves all parents, so their grids have one size.
    return Resolution(orders[0], counts[0]), Resolution(
        orders[1], counts[not any(tree.parents[1:])]
    )


def _integrate(
    tree: Tree,
    root: Resolution,
    below: Resolution,
    scales: Scales,
    generators: NodeGenerators,
    boxes: Boxes,
    doubt: Array,
) -> RowValues:
    at_root = jax.tree.map(lambda x: x[0], scales)
    message = _of_own_cells(tree, np.array(0), boxes, at_root, root)
    if tree.num_nodes > 1:
        message = _climb(tree, root, below, scales, generators, boxes, doubt, message)
    terms = as_terms(message, at_root, root, doubt)
    terms, log_t, is_zero = _place(terms, message.near, at_root.log_top)
    log_psi, slopes = root_expansion(generators)(log_t, root.order - 1)
    value, log_size = transfer.at_root(terms, jnp.where(is_zero, 0.0, log_psi), slopes)
    return log_size + jnp.log(jnp.where(value > 0, value, 1.0)) + jnp.where(value > 0, 0.0, jnp.nan)


def _of_own_cells(
    tree: Tree, nodes: np.ndarray, boxes: Boxes, scales: Scales, resolution: Resolution
) -> Message:
    is_own = np.equal.outer(nodes, tree.column_nodes)
    most = max(int(is_own.sum(axis=-1).max()), 1)
    columns = np.argsort(~is_own, axis=-1, kind="stable")[..., :most]
    is_cell = np.take_along_axis(is_own, columns, axis=-1).T[..., None]
    fillers = Boxes(-np.inf, 0.0, False, False)  # type: ignore[arg-type]
    cells = jax.tree.map(lambda x, no: jnp.where(is_cell, x.T[columns.T], no), boxes, fillers)
    grid, log_unit = scales.grid(resolution), scales.log_unit(resolution.order)
    return messages.of_cells(cells, scales.log_top, grid, log_unit, resolution.order)


def _climb(
    tree: Tree,
    root: Resolution,
    below: Resolution,
    scales: Scales,
    generators: NodeGenerators,
    boxes: Boxes,
    doubt: Array,
    root_cells: Message,
) -> Message:
    """The root's message, from that of its own cells."""
    nodes, parents = np.arange(1, tree.num_nodes), np.unique(tree.parents[1:])
    at_root, lower = (jax.tree.map(lambda x, i=i: x[i], scales) for i in (0, nodes))
    own = _of_own_cells(tree, nodes, boxes, lower, below)
    own = own._replace(series=jnp.moveaxis(own.series, 0, 1))
    frames = at_root.grid(root)[None], at_root.log_unit(root.order)[None]
    if is_deep := len(parents) > 1:
        others = lower.grid(below), lower.log_unit(below.order)
        frames = jax.tree.map(lambda *pair: jnp.concatenate(pair), frames, others)
    # Each parent has a slot for the product of what it has been sent. The last slot stays 1.
    slots = np.full(tree.num_nodes, len(parents))
    slots[parents] = np.arange(len(parents))
    one = Message.one(frames[0][0], root.order)
    sent = jax.tree.map(lambda *x: jnp.stack(x), root_cells, *[one] * (len(parents) * is_deep))

    def send(sent: Message, step: tuple[Array, Edges, Message, Scales]) -> tuple[Message, None]:
        slot, edge, message, own_scales = step
        if is_deep:
            message = message.times(jax.tree.map(lambda x: x[slot], sent))
        terms = as_terms(message, own_scales, below, doubt)
        placed = _place(terms, message.near, own_scales.log_top)
        crossed = edge.apply(partial(_cross, *placed, scales.log_top[edge.parent]))
        grid, log_unit = (x[edge.parent] for x in frames)
        message = messages.of_terms(*crossed, grid, log_unit, root.order)
        slot = jnp.asarray(slots)[edge.parent]
        message = message.times(jax.tree.map(lambda x: x[slot], sent))
        return jax.tree.map(lambda x, y: x.at[slot].set(y), sent, message), None

    steps = jnp.asarray(slots[1:]), Edges.of(tree, generators), own, lower
    # In pre-order a child follows its parent, so in reverse its message is whole when it is read.
    return jax.tree.map(lambda x: x[0], lax.scan(send, sent, steps, reverse=True)[0])


def _place(terms: Terms, near: RowValues, log_top: RowValues) -> tuple[Terms, TermValues, Array]:
    """The terms with V in its own units, their log t, and those at t = 0, which have a stand-in."""
    t, log_top = near[:, None] + terms.offset, log_top[:, None]
    log_t = jnp.log(jnp.where(t > 0, t, 1.0)) - log_top
    return terms._replace(log_unit=terms.log_unit + log_top), log_t, t == 0


def _cross(
    terms: Terms, log_t: TermValues, is_zero: Array, log_top: RowValues, expand: Expand
) -> tuple[Terms, RowValues, RowValues]:
    """The terms in the parent's units, and what they add to its near corner and to its width."""
    order, log_top = len(terms.polynomial) - 1, log_top[:, None]
    log_h, slopes = expand(log_t, order - 1)
    h = jnp.where(is_zero, 0.0, in_units(log_h, log_top))
    offset = h - h[:, NEAR, None]
    log_unit = -jnp.log1p(jnp.abs(lax.stop_gradient(offset)) / order)  # where such a term peaks
    terms = transfer.cross(terms, slopes, log_unit + log_top)
    return terms._replace(offset=offset, log_unit=log_unit), h[:, NEAR], offset[:, FAR]
