"""Tell one subject's successive (start, stop] periods from members with delayed entry.

``entry`` means that a row was seen only because all its times passed their entries. In the
counting-process layout of recurrent events, each entry is instead the end of the period before.
The two likelihoods agree for independent columns. For dependent ones the first is wrong, and
estimates the dependence as none.

No single cell shows which layout a table has, since in whole years one member's entry can equal
another's time by chance. So each rule here looks for a pattern over all the rows.
"""

from typing import Any, NamedTuple

import numpy as np

from numpyro_nac.censoring.masks import Censoring
from numpyro_nac.jax_utils.concrete import AnyArray, array_module, is_concrete, keep_concrete
from numpyro_nac.likelihood.joint import Joint

# A pattern that chance can imitate must be seen this many times more than chance would give it.
_ENOUGH_EVIDENCE = 10

_MESSAGE = (
    "entry and value look like the (start, stop) layout of recurrent events: in a row, each cell "
    "starts where or after another stops, as {} and {} do. But entry means delayed entry, where a "
    "row is seen only if all its times pass their entries, and that gives the wrong dependence "
    "for such data. Model the gap times instead: give stop - start as the time, and no entry. If "
    "the periods only split one time, as for a covariate that changes, join them. To keep "
    "(start, stop), use Independence, with a cluster-robust standard error."
)


class _Periods(NamedTuple):
    """When each cell was at risk. The last axis runs over columns that depend on each other."""

    start: AnyArray
    stop: AnyArray
    is_present: AnyArray
    is_event: AnyArray


def refuse_successive_periods(joint: Joint, censoring: Censoring, value: AnyArray) -> None:
    """Raise if concrete data are in the (start, stop) layout, and their columns are dependent."""
    periods = _periods(joint, censoring, value) if is_concrete(censoring, value) else None
    if periods is not None and (example := _find_succession(periods)):
        raise ValueError(_MESSAGE.format(*(f"({a:g}, {b:g}]" for a, b in example)))


def are_successive_periods(joint: Joint, censoring: Censoring, value: AnyArray) -> Any:
    """Whether the data are in the (start, stop) layout, for data that may be traced.

    Traced data are tested in every gradient, so they get only a test that needs no sorting: that
    in every row, the periods' lengths add up to the time from the first start to the last stop.
    """
    periods = _periods(joint, censoring, value)
    if periods is None:
        return np.False_
    if is_concrete(periods):
        return np.bool_(_find_succession(periods) is not None)
    xp, (start, stop, is_present, _) = array_module(periods), periods
    joins = xp.maximum(is_present.sum(-1) - 1, 0)
    first = xp.where(joins > 0, xp.where(is_present, start, np.inf).min(-1), 0.0)
    last = xp.where(joins > 0, xp.where(is_present, stop, -np.inf).max(-1), 0.0)
    excess = xp.where(is_present, stop - start, 0.0).sum(-1) - (last - first)
    rounding = 8 * xp.finfo(excess.dtype).eps * joins * (abs(first) + abs(last))
    # Traced entries may be a small minibatch, and over thousands of those, coincidences do happen.
    is_whole_table = is_concrete(censoring.entry) and len(censoring.batch_shapes()["entry"]) > 0
    needed = 2 if is_whole_table else _ENOUGH_EVIDENCE
    return ((joins == 0) | (abs(excess) <= rounding)).all() & (joins.sum() >= needed)


def _dependent_groups(joint: Joint) -> np.ndarray:
    """A row of column numbers for each set of dependent columns, padded with -1."""
    tree, generators = joint.tree, joint.generators
    top: list[int] = []  # for each node, the highest one at or above it that is not Independence
    for node, parent in enumerate(tree.parents):
        family = generators.groups[generators.group_of[node]]
        own = -1 if family.is_independence else node
        top.append(top[parent] if node and top[parent] >= 0 else own)
    # An entry in a discrete column truncates a count, and is no time.
    labels = np.where(joint.margins.are_discrete, -1, np.take(top, tree.column_nodes))
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels[labels >= 0])]
    width = max(map(len, groups), default=0)
    return np.array([np.pad(g, (0, width - len(g)), constant_values=-1) for g in groups], int)


def _periods(joint: Joint, censoring: Censoring, value: AnyArray) -> _Periods | None:
    """A row of periods for each row and dependent group; None if no cell can follow another."""
    entry = censoring.entry
    if entry is None or entry.shape[-1:] in ((), (1,)):
        return None
    groups = _dependent_groups(joint)
    if groups.shape[-1] < 2:
        return None
    xp: Any = array_module(censoring, value)
    start, stop = keep_concrete(entry), keep_concrete(value)
    if censoring.upper is not None:
        stop = xp.where(censoring.mask("interval_censored"), keep_concrete(censoring.upper), stop)
    is_present = ~censoring.mask("missing") & xp.isfinite(start) & xp.isfinite(stop)
    is_event = ~censoring.mask("right_censored")
    arrays = xp.broadcast_arrays(start, stop, is_present, is_event)
    start, stop, is_present, is_event = (x[..., groups] for x in arrays)
    # A period of no length would meet its neighbour whatever the layout is.
    is_present = is_present & (groups >= 0) & (stop > start)
    start, stop = xp.where(is_present, start, 0.0), xp.where(is_present, stop, 0.0)
    return _Periods(*(x.reshape(-1, groups.shape[-1]) for x in (start, stop, is_present, is_event)))


def _find_succession(periods: _Periods) -> list[tuple[float, float]] | None:
    """Two periods that follow each other, if the data as a whole show the (start, stop) layout."""
    is_present = np.asarray(periods.is_present)
    rows = np.flatnonzero(is_present.sum(-1) > 1)
    order = np.argsort(np.where(is_present, periods.start, np.inf)[rows], axis=-1)
    start, stop, is_present, is_event = (np.asarray(x)[rows[:, None], order] for x in periods)
    # From here on, a pair is a period and the next one in its row to start.
    is_pair, earlier_stop, later_start = is_present[:, 1:], stop[:, :-1], start[:, 1:]
    meets = is_pair & np.isclose(earlier_stop, later_start, rtol=1e-12, atol=0)
    follows = meets | is_pair & (earlier_stop < later_start)
    if not follows.any():
        return None

    is_found = _entries_are_stops(start, stop, is_present)
    if (follows == is_pair).all():  # no two periods of a row overlap
        # One meeting could be chance, unless the row also starts at the origin of time.
        fewest = 1 if (start[:, 0] == 0).all() else 2
        is_found |= meets.sum() >= max(fewest, is_pair.sum() / 2)
        # Periods may have breaks between them, as for a stay in hospital, or start a day later.
        if np.ptp(start[:, 0]) == 0:
            breaks = (later_start - earlier_stop)[is_pair]
            is_found |= len(breaks) > 2 and np.allclose(breaks, 1, rtol=1e-9)
            would_overlap = is_pair & np.roll(is_pair, 1, 0)
            would_overlap &= np.roll(earlier_stop, 1, 0) > later_start
            is_after_event = is_event[:, :-1][is_pair].mean() > 0.9
            is_found |= is_after_event and would_overlap.sum() >= _ENOUGH_EVIDENCE
    if not is_found:
        return None
    row, first = np.argwhere(meets if meets.any() else follows)[0]
    return [(start[row, cell], stop[row, cell]) for cell in (first, first + 1)]


def _entries_are_stops(start: np.ndarray, stop: np.ndarray, is_present: np.ndarray) -> bool:
    """Whether nearly every late entry is a stop in its own row, and few are in the next row.

    This finds the layout where some periods overlap, as when a cluster holds several subjects.
    The comparison with another row shows how often coarse times would agree by chance.
    """
    row = np.broadcast_to(np.arange(len(start))[:, None], start.shape)
    is_late = is_present & (start > start[:, :1])
    # A complex number holds a row and a time, so that one search serves all the rows.
    stops = row[is_present] + 1j * stop[is_present]
    own, by_chance = (
        np.isin((row[is_late] + shift) % len(start) + 1j * start[is_late], stops).sum()
        for shift in (0, 1)
    )
    return bool(own >= 0.9 * is_late.sum() and own - 2 * by_chance >= _ENOUGH_EVIDENCE)
