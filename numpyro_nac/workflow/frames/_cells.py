"""Turn times, events, bounds and entries into values and masks."""

from __future__ import annotations

from typing import Any

import numpy as np

from numpyro_nac.workflow.frames._columns import numbers
from numpyro_nac.workflow.frames._events import read_events
from numpyro_nac.workflow.frames._layout import Layout, Source
from numpyro_nac.workflow.frames._table import listed, warn

Masks = dict[str, np.ndarray]

# Ties are heavy past these shares, of at least so many events.
_TIED_IN_ROW, _TIED_IN_COLUMN, _FEWEST_TIED = 0.1, 0.05, 10


def read_numbers(layout: Layout, source: Source, unit: str | None, is_time: bool) -> np.ndarray:
    found = layout.gather(source, lambda name: numbers(layout.table, name, unit), np.nan)
    layout.refuse(
        is_time & (found < 0) & np.isfinite(found),
        [source],
        "A time is negative",
        "If that is a code for unknown, or an event before the clock started, leave it blank or "
        "drop the row. For measurements of either sign, pass value in place of time.",
    )
    return found


def with_events(
    layout: Layout, value: np.ndarray, main: Source, event: Source | None, event_label: Any
) -> Masks:
    """The masks of values that are exact, or right-censored where there was no event."""
    mend = "Give the end of follow-up for a censored time, and leave an unknown one blank."
    layout.refuse(np.isinf(value), [main], "A value is infinite", mend)
    if event is None:
        return {"missing": np.isnan(value)}
    events = read_events(layout, event, event_label)
    if (is_half_blank := np.isnan(value) != np.isnan(events)).any():
        warn(
            "Some cells have only one of a time and an event, and are treated as missing: "
            f"{layout.describe(is_half_blank, main, event)}. That biases a fit if the blanks "
            "depend on the outcome, as when a time is only filled in for events."
        )
    missing = np.isnan(value) | np.isnan(events)
    return {"right_censored": (events == 0) & ~missing, "missing": missing}


def with_bounds(
    layout: Layout, lower: np.ndarray, upper: np.ndarray, sources: list[Source], is_time: bool
) -> tuple[np.ndarray, Masks]:
    """The values and masks of cells in (lower, upper], where either end may be open."""
    mend = "Give the lower bound first. For no upper bound, leave it blank or give inf."
    layout.refuse(lower > upper, sources, "A lower bound is above its upper bound", mend)
    is_empty = (lower == np.inf) | (upper == -np.inf) | is_time & (upper == 0)
    layout.refuse(is_empty, sources, "An interval holds no possible value", mend)
    if np.isnan(upper).all():
        warn(f"Every upper bound in {sources[1]!r:.80} is blank, so no cell has had its event.")
    has_lower, has_upper = lower > (0 if is_time else -np.inf), upper < np.inf
    is_interval = has_lower & has_upper & (lower < upper)
    return np.where(has_lower, lower, upper), {
        "right_censored": has_lower & ~has_upper,
        "left_censored": ~has_lower & has_upper,
        "interval_censored": is_interval,
        "upper": np.where(is_interval, upper, np.inf),
        "missing": ~has_lower & ~has_upper,
    }


def checked_entry(
    layout: Layout, entry: np.ndarray, value: np.ndarray, masks: Masks, sources: list[Source]
) -> np.ndarray:
    """The entries, with -inf for a missing cell that has none."""
    is_present = ~masks["missing"]
    mend = "Give 0 for a row that was followed from the start."
    layout.refuse(is_present & np.isnan(entry), sources, "A time has no entry", mend)
    may_equal = masks.get("right_censored", False) | masks.get("interval_censored", False)
    layout.refuse(
        (value < entry) | (value == entry) & ~np.asarray(may_equal) | (entry == np.inf),
        sources,
        "A time is not after its entry",
        "Both must be on one clock, such as age. Correct the row, or drop it.",
    )
    return np.where(np.isnan(entry), -np.inf, entry)


def exact_cells(masks: Masks) -> np.ndarray:
    return ~np.any([mask for mask in masks.values() if mask.dtype == bool], axis=0)


def warn_of_empty_outcomes(layout: Layout, missing: np.ndarray) -> None:
    if empty := [layout.outcomes[index] for index in np.flatnonzero(missing.all(axis=0))]:
        warn(f"The table has no data for {listed(empty)}, so every such cell is missing.")


def warn_of_ties(layout: Layout, exact: np.ndarray) -> None:
    """``exact`` holds NaN in all but the cells that were observed exactly."""
    mend = (
        "The model is continuous, and reads ties as dependence. If the values are rounded, or "
        "were found at one visit, give each its interval, with upper."
    )
    is_tie = np.pad(np.diff(np.sort(exact, axis=1), axis=1) == 0, ((0, 0), (1, 1)))
    tied, total = np.sum(is_tie[:, 1:] | is_tie[:, :-1]), np.sum(~np.isnan(exact))
    if tied >= _FEWEST_TIED and tied > _TIED_IN_ROW * total:
        first = layout.id[is_tie.any(axis=1)][:3].tolist()
        warn(
            f"Ties are heavy: {tied / total:.0%} of the exact values equal another of the same "
            f"id, as for {listed(first)}. {mend}"
        )
        return
    coarse = [name for name, x in zip(layout.outcomes, exact.T, strict=True) if _is_coarse(x)]
    if coarse:
        warn(
            f"Ties are heavy in {listed(coarse)}: over {_TIED_IN_COLUMN:.0%} of the pairs of exact "
            f"values are equal. {mend}"
        )


def _is_coarse(column: np.ndarray) -> bool:
    counts = np.unique(column[~np.isnan(column)], return_counts=True)[1]
    tied_pairs, pairs = np.sum(counts * (counts - 1)), counts.sum() * (counts.sum() - 1)
    return bool(counts[counts > 1].sum() >= _FEWEST_TIED and tied_pairs > _TIED_IN_COLUMN * pairs)
