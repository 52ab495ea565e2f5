"""What a fitted table shows of its follow-up: how long it lasted, and which events ended it.

A *terminal* outcome is one whose event ends the follow-up of the others, as death does. If every
outcome is terminal, they are competing risks.
"""

from __future__ import annotations

import numpy as np

from numpyro_nac.regression.margin_kinds import Bounds

_SAME_TIME = 1e-6  # a relative tolerance, since the times may have been kept in float32
_MANY_EVENTS = 10  # fewer may all fall on their rows' last times by chance


def longest_times(cells: Bounds, is_time: np.ndarray, is_shared: bool) -> tuple[float, ...]:
    """Return each outcome's last time, or the last of all if they share a baseline.

    An outcome that is not a time gets 0, so that a saved fit holds none of its values.
    """
    ends = np.array([cells.lower, cells.upper])
    longest = ends.max(axis=(0, 1), where=np.isfinite(ends) & is_time, initial=0.0)
    return tuple((np.full_like(longest, longest.max()) if is_shared else longest).tolist())


def terminal_outcomes(cells: Bounds, is_time: np.ndarray) -> tuple[int, ...]:
    """Return the positions of the outcomes that the table shows to be terminal.

    No row is followed past such an outcome's event, and in many rows another time is censored at
    that event. ``is_time`` marks the outcomes that are times, and the others play no part.
    """
    is_event = (cells.lower == cells.upper) & is_time
    censored = np.where((cells.upper == np.inf) & is_time, cells.lower, -np.inf)
    censors = is_event & (censored.max(axis=1, keepdims=True) >= cells.lower * (1 - _SAME_TIME))
    is_outlasted = (is_event & _is_before_last_time(cells, is_time)).any(axis=0)
    return tuple(np.flatnonzero((censors.sum(axis=0) >= _MANY_EVENTS) & ~is_outlasted).tolist())


def are_competing_risks(cells: Bounds, is_time: np.ndarray) -> bool:
    """Return whether all the outcomes are times, and no row shows anything after its first event.

    Events that are known only to lie in an interval rule this out: a visit that finds one event,
    or both, does tell of their dependence.
    """
    has_happened = np.isfinite(cells.upper)
    is_informative = (cells.lower < cells.upper) | _is_before_last_time(cells, is_time)
    if not is_time.all() or (has_happened & is_informative).any():
        return False
    has_censored_cell = (cells.upper == np.inf).any(axis=1)
    return bool((has_happened.any(axis=1) & has_censored_cell).sum() >= _MANY_EVENTS)


def _is_before_last_time(cells: Bounds, is_time: np.ndarray) -> np.ndarray:
    """Mark the cells that end before a time that another outcome of their row has reached."""
    is_known = is_time & ~np.isnan(cells.lower)
    last = cells.lower.max(axis=1, keepdims=True, where=is_known, initial=-np.inf)
    return cells.upper * (1 + _SAME_TIME) < last
