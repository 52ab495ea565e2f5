"""Detect recurrent events in the (start, stop] layout that were passed as delayed entry.

``entry`` means that a row was seen only because all its times passed their entries. In the
counting-process layout of recurrent events, each start is instead the end of the subject's previous
period. The two readings have the same likelihood if the columns are independent. If they are
dependent, reading the starts as entries is wrong, and the fit finds no dependence. So we refuse
such data.

No single cell shows which layout a table has: in whole years, one member's entry can equal another
member's time by chance. Each test here therefore looks for a pattern over all the rows. A cell's
*period* is the span from its entry to its time.
"""

from typing import Any, NamedTuple

import numpy as np

from numpyro_nac.censoring.masks import Censoring
from numpyro_nac.jax_utils.concrete import AnyArray, array_module, is_concrete, keep_concrete
from numpyro_nac.likelihood.joint import Joint

# A pattern that can arise by chance counts only if it has this many cases beyond chance.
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
    """The period during which each cell was at risk.

    Each array has a row for every group of dependent columns in every row of the data, and its last
    axis runs over the columns of that group.

    Attributes:
        start: The cell's entry, or 0 if the cell has no period.
        stop: The cell's time, or the upper end of its interval, or 0 if it has no period.
        is_present: Whether the cell has a period of finite, positive length.
        is_event: Whether the period ended in an event, and not in right-censoring.
    """

    start: AnyArray
    stop: AnyArray
    is_present: AnyArray
    is_event: AnyArray


def refuse_successive_periods(joint: Joint, censoring: Censoring, value: AnyArray) -> None:
    """Raise a ValueError if dependent columns of the data are in the (start, stop] layout.

    Data that are traced cannot be read, and pass unchecked.
    """
    periods = _periods(joint, censoring, value) if is_concrete(censoring, value) else None
    if periods is not None and (example := _find_succession(periods)):
        raise ValueError(_MESSAGE.format(*(f"({a:g}, {b:g}]" for a, b in example)))


def are_successive_periods(joint: Joint, censoring: Censoring, value: AnyArray) -> Any:
    """Return one boolean that says whether the data are in the (start, stop] layout.

    Unlike ``refuse_successive_periods``, this also works on traced data, so that ``log_prob`` can
    return -inf for them. Traced data are tested in every gradient, so they get only a cheap test
    that needs no sorting: in every row, the periods' lengths must add up to the time from the first
    start to the last stop.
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
    # Traced entries may be a small minibatch. Coincidences do happen among thousands of those, so
    # they need more evidence than a full table does.
    is_full_table = is_concrete(censoring.entry) and len(censoring.batch_shapes()["entry"]) > 0
    needed = 2 if is_full_table else _ENOUGH_EVIDENCE
    return ((joins == 0) | (abs(excess) <= rounding)).all() & (joins.sum() >= needed)


def _dependent_groups(joint: Joint) -> np.ndarray:
    """Return the groups of continuous columns that the tree allows to depend on each other.

    Columns belong to different groups if only ``Independence`` nodes join them. The result has a
    row of column numbers for each group, padded with -1.
    """
    tree, generators = joint.tree, joint.generators
    top: list[int] = []  # for each node, the highest one at or above it that is not Independence
    for node, parent in enumerate(tree.parents):
        family = generators.groups[generators.group_of[node]]
        own = -1 if family.is_independence else node
        top.append(top[parent] if node and top[parent] >= 0 else own)
    # An entry in a discrete column truncates a count. It is not a time, so that column is left out.
    labels = np.where(joint.margins.are_discrete, -1, np.take(top, tree.column_nodes))
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels[labels >= 0])]
    width = max(map(len, groups), default=0)
    return np.array([np.pad(g, (0, width - len(g)), constant_values=-1) for g in groups], int)


def _periods(joint: Joint, censoring: Censoring, value: AnyArray) -> _Periods | None:
    """Return each cell's period at risk, arranged by row and by group of dependent columns.

    The result is None if the data cannot be in the (start, stop] layout: there is no entry, all
    columns have the same entry, or no two columns are dependent.
    """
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
    """Test concrete periods for the (start, stop] layout, and return an example if they have it.

    The example is two periods of one row that follow each other, each as (start, stop), for the
    error message. The result is None if the data look like ordinary delayed entry.
    docs/censoring.md lists the patterns that count.
    """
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
            # Pairing each row with its neighbour shows how often periods would overlap by chance.
            would_overlap = is_pair & np.roll(is_pair, 1, 0)
            would_overlap &= np.roll(earlier_stop, 1, 0) > later_start
            is_after_event = is_event[:, :-1][is_pair].mean() > 0.9
            is_found |= is_after_event and would_overlap.sum() >= _ENOUGH_EVIDENCE
    if not is_found:
        return None
    row, first = np.argwhere(meets if meets.any() else follows)[0]
    return [(start[row, cell], stop[row, cell]) for cell in (first, first + 1)]


def _entries_are_stops(start: np.ndarray, stop: np.ndarray, is_present: np.ndarray) -> bool:
    """Return whether nearly all late entries equal a stop in their own row, beyond mere chance.

    The periods of each row must be sorted by start, and an entry is late if it follows the row's
    first. This test finds the (start, stop] layout even where some periods overlap, as when a
    cluster holds several subjects. Matching the entries against the next row's stops shows how
    often coarse times agree by chance.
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
