"""Look for signs in the data that what happens in one column ends the follow-up of another.

This happens with competing risks, where a death censors the other times, and with gap times, where
a censored gap hides the later ones. The likelihood is right under such censoring, but a predictive
check must be told of it. Otherwise the simulated rows are censored regardless of their events, and
a true model fails the check.
"""

from __future__ import annotations

import numpy as np
import scipy

from numpyro_nac.inference.reading.joints import FittedJoint

_SAME_TIME = 1e-6  # the data may have been kept in float32, which has seven digits
_MANY_TIMES = 5  # chance ties at this many distinct times are rare, even in rounded data
_MANY_EVENTS = 10
_FALSE_ALARMS = 1e-3  # the share of data sets in which chance alone may look like gap times


def refuse_unstated_rule(fitted: FittedJoint) -> None:
    """Raise a ValueError if the data look like competing risks or gap times.

    A check calls this when the user has given no rule for the censoring. The message names the
    ``window`` to pass.
    """
    names = fitted.tree.columns
    if len(terminal := terminal_columns(fitted)):
        listed = ", ".join(repr(names[i]) for i in terminal)
        finding = f"Events in {listed} censor other columns at the same time, as competing risks do"
        rule = f"TerminalEvent({listed})"
    elif len(pairs := np.argwhere(hidden_by_censoring(fitted))):
        first, second = (names[i] for i in pairs[0])
        finding = f"Nothing is seen of {second!r} when {first!r} is censored, as with gap times"
        rule = "GapTimes(...)"
    else:
        return
    raise ValueError(
        f"{finding}. A true model fails the check unless its simulated rows are censored in the "
        f"same way. Pass window=nac.{rule}, or a function that states your own rule. If the "
        "pattern is only chance, pass window='independent'."
    )


def terminal_columns(fitted: FittedJoint) -> np.ndarray:
    """Return the positions of the columns whose events seem to censor others, as death does.

    The sign is that a column's events fall at the same time as the censoring in their rows, more
    often than rounded times would by chance.
    """
    value, right = fitted.data(), _right_censored(fitted)
    inexact = ("right_censored", "left_censored", "interval_censored", "missing")
    is_event = ~np.any([fitted.mask(name) for name in inexact], axis=0)
    # Only censored cells give the end of follow-up. Any other column may be a marker or a count.
    end = np.where(right, value, -np.inf).max(axis=1)
    found = []
    for column, could_censor in enumerate((is_event & right.any(axis=1, keepdims=True)).T):
        rows = np.flatnonzero(could_censor)
        times = value[rows, column]
        is_at_end = np.isclose(times, end[rows], rtol=_SAME_TIME, atol=0)
        # Most events must tie, over and above those that rounding would make tie anyway.
        by_chance = _chance_of_ending_at(times, value[right[:, column], column]).sum()
        is_common = is_at_end.sum() - by_chance > (len(times) - by_chance) / 2
        has_many_times = len(np.unique(times[is_at_end])) >= _MANY_TIMES
        # With only a few distinct times, ties are common. But if follow-up were independent, some
        # rows would be followed beyond their event.
        is_early = times < times.max(initial=-np.inf)
        is_always = is_at_end.all() and is_early.sum() >= _MANY_EVENTS
        if (is_common and has_many_times) or is_always:
            found.append(column)
    return np.array(found, int)


def _chance_of_ending_at(times: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Estimate the chance that follow-up which reaches each of ``times`` ends exactly there.

    ``ends`` is a sample of the ends of follow-up. The result says how often an event would tie with
    its row's censoring merely because times are rounded.
    """
    ends = np.sort(ends)
    before, through = (np.searchsorted(ends, times, side) for side in ("left", "right"))
    return (through - before) / np.maximum(len(ends) - before, 1)


def hidden_by_censoring(fitted: FittedJoint) -> np.ndarray:
    """Return a matrix that is true at (i, j) if column j is never seen when i is right-censored.

    A cell that is missing, or right-censored at 0, is not seen. A pair of columns counts only if
    Fisher's exact test rules out chance, among the rows in which column i is seen.
    """
    right = _right_censored(fitted)
    is_seen = ~(fitted.mask("missing") | (right & (fitted.data() == 0)))
    seen, censored = is_seen.astype(float), (right & is_seen).astype(float)
    both_seen, num_censored = seen.T @ seen, censored.sum(axis=0)
    hides = (censored.T @ seen == 0) & (both_seen > 0) & (num_censored[:, None] > 0)
    i, j = np.nonzero(hides)
    chance = scipy.stats.hypergeom.pmf(0, both_seen[i, i], both_seen[i, j], num_censored[i])
    hides[i, j] = chance < _FALSE_ALARMS / max(fitted.tree.dim - 1, 1) / fitted.tree.dim
    return hides


def _right_censored(fitted: FittedJoint) -> np.ndarray:
    """Mark the data's right-censored cells, including the intervals that have no upper end."""
    right, upper = fitted.mask("right_censored"), fitted.censoring.upper
    if upper is not None:
        right = right | (fitted.mask("interval_censored") & (fitted.rows(upper) == np.inf))
    return right & ~fitted.mask("missing")
