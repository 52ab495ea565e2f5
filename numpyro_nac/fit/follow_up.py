"""Each cell's follow-up, so that simulated rows can be censored as the data were."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from numpyro_nac.arrays.concrete import as_float_array
from numpyro_nac.fit.joints import FittedJoint

# The start and the end of each cell's follow-up.
Window = tuple[ArrayLike, ArrayLike]


class Table(NamedTuple):
    """Cells as (rows, dim): each is exact unless it is marked."""

    value: np.ndarray
    right_censored: np.ndarray
    left_censored: np.ndarray
    missing: np.ndarray


def product_limit(
    time: np.ndarray, is_event: np.ndarray, entry: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct event times, and the Kaplan-Meier estimate before the first and after each.

    SciPy's ``ecdf`` has no delayed entry.
    """
    times, events = np.unique(time[is_event], return_counts=True)
    entered = len(time) if entry is None else np.searchsorted(np.sort(entry), times)
    at_risk = entered - np.searchsorted(np.sort(time), times)
    return times, np.append(1.0, np.cumprod(1 - events / np.maximum(at_risk, events)))


class FollowUp:
    """The data, and the span in which each cell's event would have been seen.

    Attributes:
        observed: The data, with each interval at its upper end.
        to_impute: The cells whose kind of censoring cannot be put on simulated rows.
        entry: Each cell's entry, or None.
    """

    def __init__(self, fitted: FittedJoint, window: Window | None) -> None:
        self._rng, censoring = fitted.rng, fitted.censoring
        value, left, missing = fitted.data(), fitted.mask("left_censored"), fitted.mask("missing")
        right, interval = fitted.mask("right_censored"), fitted.mask("interval_censored")
        if censoring.upper is not None:
            upper = fitted.rows(censoring.upper)
            right, interval = right | (interval & (upper == np.inf)), interval & (upper < np.inf)
            value = np.where(interval, upper, value)
        self.entry = None if censoring.entry is None else fitted.rows(censoring.floor())
        self._window = None if window is None else _read_window(window, fitted)
        self.to_impute = interval | (left & (window is None))
        self.observed = Table(value, right, left & ~self.to_impute, missing)
        if self._window is not None:
            self._refuse_other_window(fitted, *self._window)
        elif right.any():
            last = np.where(missing, -np.inf, value).max(axis=1, keepdims=True)
            is_last = np.isclose(value, last, rtol=1e-9, atol=0)  # the same, but for rounding
            # If all censoring is at the row's last time, its cells share one end of follow-up.
            self._is_shared = bool(is_last[right].all())
            _warn_of_competing_risks(fitted, ~(right | left | interval | missing), right, is_last)

    def censor(self, complete: np.ndarray) -> Table:
        """Complete rows, as they would have been recorded."""
        start, end = self._window or (-np.inf, self._draw_ends())
        missing = self.observed.missing
        right, left = (complete > end) & ~missing, (complete <= start) & ~missing
        return Table(np.clip(complete, start, end), right, left, missing)

    def _draw_ends(self) -> np.ndarray:
        """When follow-up ended, or would have if no event had come first."""
        value, right, _, missing = self.observed
        if not right.any():
            return np.full(value.shape, np.inf)
        value = np.where(missing, -np.inf, value)
        origin = np.zeros(value.shape)
        if self.entry is not None:  # follow-up is counted from entry
            origin = np.where(np.isfinite(self.entry), self.entry, 0.0)
        if self._is_shared:
            value, right, origin = (x.max(axis=1, keepdims=True) for x in (value, right, origin))
        spans = zip((value - origin).T, right.T, strict=True)
        drawn = np.stack([self._draw_span(*column) for column in spans], axis=1)
        return np.where(right, value, origin + drawn)

    def _draw_span(self, span: np.ndarray, has_ended: np.ndarray) -> np.ndarray:
        """Lengths of follow-up from their own Kaplan-Meier curve, given that they reach span."""
        times, survival = product_limit(span, has_ended)
        level = survival[np.searchsorted(times, span)] * self._rng.random(len(span))
        return np.append(times, np.inf)[np.searchsorted(-survival[1:], -level)]

    def _refuse_other_window(self, fitted: FittedJoint, start: np.ndarray, end: np.ndarray) -> None:
        value, right, left, missing = self.observed
        # The window may have been kept in float32, which has seven digits.
        at_start, at_end = (np.isclose(value, x, rtol=1e-6, atol=0) for x in (start, end))
        is_inside = ((value > start) | at_start) & ((value < end) | at_end)
        is_wrong = ~missing & ~np.select([right, left], [at_end, at_start], is_inside)
        if is_wrong.any():
            cell = tuple(np.argwhere(is_wrong)[0])
            raise ValueError(
                f"window is ({start[cell]}, {end[cell]}) in column "
                f"{fitted.tree.columns[cell[1]]!r} of row {cell[0]}, where the value is "
                f"{value[cell]}. A left-censored cell must lie at its start, a right-censored one "
                "at its end, and any other inside it."
            )


def _read_window(window: Window, fitted: FittedJoint) -> tuple[np.ndarray, np.ndarray]:
    try:
        start, end = (fitted.rows(np.asarray(as_float_array(x, "window"), float)) for x in window)
    except (TypeError, ValueError):
        raise ValueError(
            "window must be a pair (start, end), each of which broadcasts to the data's shape, "
            f"{(*fitted.row_shape, fitted.tree.dim)}. For one value a row, pass end[:, None]."
        ) from None
    return start, end


def _warn_of_competing_risks(
    fitted: FittedJoint, is_event: np.ndarray, right: np.ndarray, is_last: np.ndarray
) -> None:
    ends_others = is_event & is_last & (right & is_last).any(axis=1, keepdims=True)
    # Most of the column's events, and more than the few that tied times may give by chance.
    is_terminal = ends_others.sum(axis=0) > np.maximum(is_event.sum(axis=0) / 2, 4)
    if is_terminal.any():
        warnings.warn(
            f"Most events of column {fitted.tree.columns[is_terminal.argmax()]!r} censor other "
            "columns at the same time, as competing risks do. Simulated rows are censored "
            "regardless of their events, so they may differ from the data under a true model.",
            stacklevel=5,
        )
