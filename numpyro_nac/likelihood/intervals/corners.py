"""The copula's mass on a box, as a signed sum over the box's corners.

Let F be the copula as a function of one cell's t. A two-sided cell contributes F(near) - F(far), so
k such cells give 2^k corners with alternating signs.

That difference loses its digits when F is nearly linear across the cell. But just then, a two-point
Gauss rule integrates -F' accurately, at the same cost and with no subtraction. So each cell takes
either the difference or the *Gauss rule*, and in the second case its two ends are the Gauss points.
To choose, we first *probe* -F' at a few points across each cell. Since -F' is completely monotone,
its integral lies between Gauss's rule and Simpson's, and their gap bounds the error.

Inside this module, boxes have the shape (rows, 1, columns). The middle axis broadcasts against the
corners or the probe points.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.censoring.boxes import Boxes
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.jax_utils.eager import is_staged
from numpyro_nac.kernel.row_blocks import map_rows_with_aux, rows_first
from numpyro_nac.likelihood.copula import log_argument_derivative, may_cancel
from numpyro_nac.likelihood.limits import MOST_FOR_CORNERS
from numpyro_nac.numerics.rounding import error_from_drift
from numpyro_nac.tree import Tree

# The two Gauss-Legendre points of [0, 1]. Each has the weight 1/2.
_GAUSS_POINTS = (0.5 - math.sqrt(1 / 12), 0.5 + math.sqrt(1 / 12))
# Outside jit, a group of rows is padded so that its corners hold a multiple of at least this many
# cells.
_LEAST_CELLS = 4096
# To save memory, log_box_mass_in_chunks goes through a row's corners this many at a time.
_CHUNK = 64

_Sum = tuple[Array, tuple[Array, Array]]
"""A signed sum of corners in each row, as (total, (top, noise)).

The sum is total * exp(top), where top is the log of the largest corner. The estimated rounding
error of the total is noise * eps.
"""


def log_box_mass(
    tree: Tree, generators: NodeGenerators, boxes: Boxes, counts: np.ndarray
) -> tuple[Array, Array]:
    """Return each row's log mass and an estimate of its error, computing all corners together.

    ``counts`` bounds each row's number of two-sided cells. Rows are grouped by that number, so that
    a row with few such cells does not pay for the corners of one with many.
    """
    if is_staged():
        groups = {int(k): np.flatnonzero(counts == k) for k in np.unique(counts)}
    else:
        groups = padded_groups(counts, tree.dim)
    order = np.unique(np.concatenate(list(groups.values())), return_index=True)[1]
    return _log_box_mass(tree, generators, boxes, groups, order)


def padded_groups(counts: np.ndarray, dim: int) -> dict[int, np.ndarray]:
    """Group rows by their number of two-sided cells, and pad the groups to a few standard sizes.

    Outside ``jit``, each new set of group sizes compiles a new program. With standard sizes, other
    masks on the same rows can usually reuse the last one. A group's spare places go first to the
    rows with the next fewer two-sided cells, and then to repeats of its own rows.

    Returns:
        A dict from a number k to the indices of the rows that will be given 2^k corners.
    """
    # Each group's total number of corners is rounded up to a multiple of this quantum. Except in a
    # small table, it is at most an eighth of all the corners.
    quantum = 2 ** int(math.log2(max(np.sum(2.0**counts) / 8, _LEAST_CELLS / dim, 1)))
    is_plain = counts == 0
    rest = np.argsort(-counts, kind="stable")[: np.sum(~is_plain)]

    def size(rows: int, count: int) -> int:
        """Return the padded size of a group of rows that have ``count`` two-sided cells."""
        step = max(quantum >> count, 1)
        return min(-(-rows // step) * step, len(counts))

    groups: dict[int, np.ndarray] = {}
    while len(rest):
        # The largest count varies most from one table to the next, so the first group allows for
        # more cells than it needs.
        count = max(int(counts[rest[0]]), 0 if groups else min(dim, 8, quantum.bit_length() - 3))
        places = size(max(int(np.sum(counts[rest] == count)), 1), count)
        groups[count], rest = np.resize(rest[:places], places), rest[places:]
    if is_plain.any():
        groups[0] = np.resize(np.flatnonzero(is_plain), size(int(is_plain.sum()), 0))
    return dict(sorted(groups.items()))


@jax.jit
def _log_box_mass(
    tree: Tree, generators: NodeGenerators, boxes: Boxes, groups: dict[int, Array], order: Array
) -> tuple[Array, Array]:
    """Probe the cells, choose their rules and sum the corners, for rows that are already grouped.

    This is the compiled part of ``log_box_mass``, and has the same results. ``groups`` maps a
    number of two-sided cells to the indices of its rows. ``order`` gives each row's position when
    the groups are laid end to end, which restores the original order and drops the padding.
    """
    parts = {k: Boxes(*(array[rows][:, None] for array in boxes)) for k, rows in groups.items()}
    evaluate = partial(_evaluate, tree, groups)
    probes = {k: _probe_points(part, k, generators) for k, part in parts.items() if k}
    probed = evaluate(*lax.stop_gradient((generators, probes))) if probes else {}
    rules = {k: _choose_rules(part, probed.get(k)) for k, part in parts.items()}
    points = {k: _corners(parts[k], jnp.arange(2**k), rules[k][0]) for k in parts}

    def add_up(corners: dict[int, Array]) -> list[Array]:
        """Combine each group's corner values into log masses and errors, in the rows' order."""
        results = [_add_corners(parts[k], corners[k], *rules[k]) for k in parts]
        return [jnp.concatenate(arrays)[order] for arrays in zip(*results, strict=True)]

    log_mass, error = add_up(evaluate(generators, points))
    if may_cancel(tree, generators):  # then a corner may have fewer digits than its size says
        noisy, _ = add_up(evaluate(generators.with_noise(), lax.stop_gradient(points)))
        error += error_from_drift(jnp.where(noisy == log_mass, 0.0, noisy - log_mass))
    return log_mass, error


def log_box_mass_in_chunks(
    tree: Tree, generators: NodeGenerators, boxes: Boxes, most: int
) -> tuple[Array, Array]:
    """Return each row's log mass and its estimated error, going through the corners in chunks.

    This keeps the memory small for a few rows with up to ``most`` two-sided cells each. A chunk is
    skipped if none of the rows has that many corners.
    """
    needed, size = 2 ** boxes.two_sided.sum(axis=-1).max(), min(2**most, _CHUNK)
    boxes = Boxes(*(array[:, None] for array in boxes))
    probes = lax.stop_gradient(_probe_points(boxes, most, generators))
    rules = _choose_rules(boxes, _at_points(tree, lax.stop_gradient(generators), *probes))

    def chunk_sum(*block: Any) -> _Sum:
        """Evaluate one chunk of corners for a block of rows, and return their signed sum."""
        generators, boxes, by_rule, numbers = rows_first(block)
        corners = _at_points(tree, generators, *_corners(boxes, numbers, by_rule))
        return _signed_sum(boxes, numbers, corners, by_rule)

    def add_up(generators: NodeGenerators, boxes: Boxes) -> tuple[Array, Array]:
        """Sum all the chunks under these generators, and return the log masses and errors."""

        def of_chunk(numbers: Array) -> _Sum:
            """Return the signed sum of the corners with these numbers, or 0 if no row has them."""
            # This takes each row's gradient immediately, so that reverse mode stores nothing else
            # from the chunk.
            arguments = len(zeros), generators, boxes, rules[0], numbers[None]
            skip = zeros, (zeros - jnp.inf, zeros)
            run = partial(map_rows_with_aux, chunk_sum, *arguments)
            return lax.cond(numbers[0] < needed, run, lambda: skip)

        zeros = jnp.zeros_like(rules[1])
        totals, (tops, noises) = lax.map(of_chunk, jnp.arange(2**most).reshape(-1, size))
        top = tops.max(axis=0)
        weights = jnp.where(tops == -jnp.inf, 0.0, jnp.exp(tops - top))
        combined = (
            jnp.sum(weights * totals, axis=0),
            (top, jnp.linalg.norm(weights * noises, axis=0)),
        )
        return _log_mass(boxes, combined, *rules)

    log_mass, error = add_up(generators, boxes)
    if may_cancel(tree, generators):
        noisy, _ = add_up(generators.with_noise(), lax.stop_gradient(boxes))
        error += error_from_drift(jnp.where(noisy == log_mass, 0.0, noisy - log_mass))
    return log_mass, error


def _at_points(tree: Tree, generators: NodeGenerators, log_t: Array, observed: Array) -> Array:
    """Return the log of the copula's derivative at several points in each row, as (rows, points).

    The generators have an axis of rows, and the cells have the shape (rows, points, columns).
    """
    generators = jax.tree.map(lambda x: x[:, None], generators)
    return log_argument_derivative(tree, generators, log_t, observed)


def _evaluate(
    tree: Tree,
    groups: dict[int, Array],
    generators: NodeGenerators,
    points: dict[int, tuple[Array, Array]],
) -> dict[int, Array]:
    """Return the log of the copula's derivative at each group's points, as (rows, points).

    For each group, ``points`` holds log t and the mask of the cells to differentiate, as (rows,
    points, columns). All groups go through one call, so that the kernel is compiled only once.
    """
    shapes = [log_t.shape[:2] for log_t, _ in points.values()]
    rows = jnp.concatenate([groups[k].repeat(n) for k, (_, n) in zip(points, shapes, strict=True)])
    log_t, observed = (
        jnp.concatenate([array.reshape(-1, tree.dim) for array in arrays])
        for arrays in zip(*(jnp.broadcast_arrays(*pair) for pair in points.values()), strict=True)
    )
    generators = jax.tree.map(lambda x: x if len(x) == 1 else x[rows], generators)
    values = log_argument_derivative(tree, generators, log_t, observed)
    pieces = jnp.split(values, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return {k: piece.reshape(shape) for k, piece, shape in zip(points, pieces, shapes, strict=True)}


def _probe_points(boxes: Boxes, count: int, generators: NodeGenerators) -> tuple[Array, Array]:
    """Return the points at which to probe -F', in order to choose each two-sided cell's rule.

    The first point is the box's near corner. Then each of the ``count`` cells in turn moves to its
    two Gauss points, its middle and its far end. Meanwhile the other cells stay at their near ends,
    where -F' curves most. Since -F' may be infinite at t = 0, such an end is moved to a tiny t.

    Returns:
        log t at the 1 + 4 * ``count`` points, and the mask of the cells to differentiate there.
    """
    # How far the stand-in for t = 0 lies below the row's own log t. In float64 it is about 8,000,
    # or 100 for a user's formula, which works on t itself and so has less range than a log. Both
    # exponents are empirical.
    depth = float(jnp.finfo(boxes.log_t.dtype).eps) ** (-0.25 if generators.are_exact else -0.13)
    along = np.concatenate([[1.0], np.tile([*_GAUSS_POINTS, 0.5, 1.0], count)])[:, None]
    cell = np.concatenate([[-1], np.arange(count).repeat(4)])[:, None]
    least = jnp.min(boxes.log_width, axis=-1, keepdims=True, initial=0.0, where=boxes.two_sided)
    near = jnp.where(boxes.two_sided & (boxes.log_t == -jnp.inf), 2 * least - depth, boxes.log_t)
    across = boxes.at(jnp.asarray(along, near.dtype))
    log_t = jnp.where(boxes.two_sided & (boxes.rank == cell), across, near)
    return log_t, boxes.observed | boxes.two_sided


def _choose_rules(boxes: Boxes, probed: Array | None) -> tuple[Array, Array]:
    """Decide which two-sided cells take the Gauss rule, so that each row's error is least.

    The Gauss rule has a truncation error, while a difference magnifies rounding. Both are judged
    from ``probed``, the log of -F' at the ``_probe_points``, which is None if no cell is two-sided.

    Returns:
        A mask of the cells that take the Gauss rule, and each row's relative error from that rule.
    """
    if probed is None:
        return jnp.zeros_like(boxes.two_sided), jnp.zeros(len(boxes.log_t), boxes.log_t.dtype)
    slopes = jnp.exp(probed[:, 1:].reshape(len(probed), -1, 4) - probed[:, :1, None])
    first, second, middle, end = jnp.moveaxis(slopes, -1, 0)
    eps = jnp.finfo(probed.dtype).eps
    # The relative gap between Simpson's rule and Gauss's. Here -F' is 1 at the near end.
    gap = jnp.abs((1 + 4 * middle + end) / (3 * (first + second)) - 1)
    is_used = jnp.arange(gap.shape[1]) < boxes.two_sided.sum(axis=-1)
    rule_error = jnp.where(is_used & (gap == gap), gap + eps, jnp.inf)
    # The factor by which a subtraction magnifies rounding, (a + b) / (a - b), judged from -F'.
    # Under negative dependence -F' may rise and fall again, so its largest change is what counts.
    change = jnp.maximum(jnp.abs(1 - slopes).max(axis=-1), eps)
    log_loss = jnp.where(is_used & (end < 2), jnp.log((1 + end) / change), 0.0)

    # Candidate j gives the Gauss rule to the j cells in which that rule has the least error.
    cheaper = jnp.argsort(jnp.argsort(rule_error, axis=1), axis=1)
    takes = cheaper[:, None] < jnp.arange(gap.shape[1] + 1)[:, None]
    errors = jnp.where(takes, rule_error[:, None], 0.0).sum(axis=-1)
    # 1e3 eps is an empirical allowance for the rounding of one corner.
    rounding = 1e3 * eps * jnp.exp(jnp.where(takes, 0.0, log_loss[:, None]).sum(axis=-1))
    best = jnp.argmin(errors + rounding, axis=1, keepdims=True)
    by_rule = jnp.take_along_axis((cheaper < best)[:, None], boxes.rank, axis=-1, mode="clip")
    return by_rule & boxes.two_sided, jnp.take_along_axis(errors, best, axis=1)[:, 0]


def _is_far(boxes: Boxes, numbers: Array) -> Array:
    """Mark the cells that are at their far end in each of the corners with these numbers.

    Bit j of a corner's number is set if the row's j-th two-sided cell is at its far end.
    """
    return boxes.two_sided & ((numbers[..., None] >> boxes.rank) & 1 == 1)


def _corners(boxes: Boxes, numbers: Array, by_rule: Array) -> tuple[Array, Array]:
    """Return log t at the corners with these numbers, and the mask of the cells to differentiate.

    A cell that is marked in ``by_rule`` uses its two Gauss points in place of its ends. It is
    differentiated, as the observed cells are.
    """
    near = jnp.where(by_rule, boxes.at(_GAUSS_POINTS[0]), boxes.log_t)
    far = jnp.where(by_rule, boxes.at(_GAUSS_POINTS[1]), boxes.at(1.0))
    return jnp.where(_is_far(boxes, numbers), far, near), boxes.observed | by_rule


def _signed_sum(boxes: Boxes, numbers: Array, corners: Array, by_rule: Array) -> _Sum:
    """Add up the corners with these numbers by inclusion and exclusion, and estimate the rounding.

    ``corners`` holds the log of the value at each corner. The sign flips for each cell that is at
    its far end, unless that cell takes the Gauss rule. Corners that a row does not have are
    ignored.
    """
    is_used = numbers < 2 ** jnp.minimum(boxes.two_sided.sum(axis=-1), MOST_FOR_CORNERS)
    flips = jnp.sum(_is_far(boxes, numbers) & ~by_rule, axis=-1)
    signs = jnp.where(is_used, 1 - 2 * (flips % 2), 0).astype(corners.dtype)
    top = lax.stop_gradient(corners.max(axis=1, keepdims=True))
    shifted = corners - jnp.where(top == -jnp.inf, 0.0, top)
    # expm1 keeps the digits of corners that are all close to one another.
    total = jnp.sum(signs * jnp.expm1(shifted), axis=1) + signs.sum(axis=1)

    # A corner's log has a rounding error in proportion to its own size, and more from the terms of
    # each derivative. The 4s are empirical. The corners' errors are taken as independent, so they
    # add in squares.
    terms = jnp.where(boxes.observed | by_rule, 4 + jnp.abs(boxes.at(1.0)), 0.0).sum(axis=-1)
    noise = jnp.exp(shifted) * (4 * jnp.abs(corners) + terms) + jnp.abs(jnp.expm1(shifted))
    noise = lax.stop_gradient(jnp.where(is_used & jnp.isfinite(corners), noise, 0.0))
    return total, (top[:, 0], jnp.linalg.norm(noise, axis=1))


def _log_mass(
    boxes: Boxes, combined: _Sum, by_rule: Array, rule_error: Array
) -> tuple[Array, Array]:
    """Turn each row's signed sum of corners into its log mass and an estimate of that log's error.

    Each cell that takes the Gauss rule brings the weight width / 2. The error adds the rounding to
    ``rule_error``, and is infinite if the sum has cancelled to zero or below.
    """
    total, (top, noise) = combined
    is_positive = total > 0
    log_weight = jnp.where(by_rule, boxes.log_width - math.log(2), 0.0).sum(axis=(1, 2))
    log_mass = top + jnp.log(jnp.where(is_positive, total, 1.0)) + log_weight
    error = jnp.where(is_positive, jnp.finfo(total.dtype).eps * noise / total + rule_error, jnp.inf)
    return log_mass, lax.stop_gradient(jnp.where(top == -jnp.inf, 0.0, error))


def _add_corners(
    boxes: Boxes, corners: Array, by_rule: Array, rule_error: Array
) -> tuple[Array, Array]:
    """Return a group's log masses and errors, given the log of the value at each of its corners."""
    if corners.shape[1] == 1:
        return corners[:, 0], rule_error
    combined = _signed_sum(boxes, jnp.arange(corners.shape[1]), corners, by_rule)
    return _log_mass(boxes, combined, by_rule, rule_error)
