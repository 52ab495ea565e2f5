"""Turn a table's times, events, bounds and entries into ``NestedArchimedean``'s values and masks.

All arrays are shaped (n, d), with a row for each id and a column for each outcome. A ``Source``
names the table's column or columns that an array was read from, so that a message can quote them.
"""

import numpy as np

from numpyro_nac.data.frames.blanks import refuse_meaningful_blanks
from numpyro_nac.data.frames.events import read_events
from numpyro_nac.data.frames.table import listed, warn
from numpyro_nac.data.frames.table_layout import Layout, Source
from numpyro_nac.data.frames.typed_columns import measurements, numbers

Masks = dict[str, np.ndarray]


def read_numbers(layout: Layout, source: Source, unit: str | None, is_time: bool) -> np.ndarray:
    """Return a source's cells as floats, with NaN where they are blank or absent.

    Durations are converted to ``unit``. With ``is_time`` a negative number is refused. Without it,
    booleans and ordered categories are accepted too.
    """
    read = numbers if is_time else measurements
    found = layout.gather(source, lambda name: read(layout.table, name, unit))
    layout.refuse(
        is_time & (found < 0) & np.isfinite(found),
        [source],
        "A time is negative",
        "If that is a code for unknown, or an event before the clock started, leave it blank or "
        "drop the row. For measurements of either sign, pass value in place of time.",
    )
    return found


def masks_from_events(
    layout: Layout, value: np.ndarray, main: Source, event: Source | None, event_label: object
) -> Masks:
    """Return the masks of values that are exact, or right-censored where there was no event.

    ``main`` is the source of ``value``. Without an ``event``, every value that is not blank is
    exact. A cell that has only one of a time and an event is missing, with a warning, unless such
    blanks follow a pattern, which is an error.
    """
    fix = "Give the end of follow-up for a censored time, and leave an unknown one blank."
    layout.refuse(np.isinf(value), [main], "A value is infinite", fix)
    if event is None:
        return {"missing": np.isnan(value)}
    events, is_event_blank = read_events(layout, event, event_label)
    refuse_meaningful_blanks(layout, value, events, is_event_blank, [main, event])
    if (is_half_blank := np.isnan(value) != np.isnan(events)).any():
        warn(
            "Some cells have only one of a time and an event, and are treated as missing: "
            f"{layout.describe(is_half_blank, main, event)}. That is right only if the blanks "
            "have nothing to do with the outcome."
        )
    missing = np.isnan(value) | np.isnan(events)
    return {"right_censored": (events == 0) & ~missing, "missing": missing}


def masks_from_bounds(
    layout: Layout, lower: np.ndarray, upper: np.ndarray, sources: list[Source], is_time: bool
) -> tuple[np.ndarray, Masks]:
    """Return the values and masks of cells that are given as intervals (lower, upper].

    Equal bounds are an exact value. A blank or infinite bound is open, and so is a lower bound of 0
    if ``is_time``. A cell's value is its lower bound, or its upper one if it is left-censored.
    """
    fix = "Give the lower bound first. For no upper bound, leave it blank or give inf."
    layout.refuse(lower > upper, sources, "A lower bound is above its upper bound", fix)
    is_empty = (lower == np.inf) | (upper == -np.inf) | is_time & (upper == 0)
    layout.refuse(is_empty, sources, "An interval holds no possible value", fix)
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
    """Return the entry times for the ``entry`` mask, and raise if one is blank or too late.

    Only a missing cell may lack an entry. It gets -inf, and so plays no part in the selection.
    """
    is_present = ~masks["missing"]
    fix = "Give 0 for a row that was followed from the start."
    layout.refuse(is_present & np.isnan(entry), sources, "A time has no entry", fix)
    # An event must come strictly after its entry, but the lower bound of one may equal the entry.
    may_equal = masks.get("right_censored", False) | masks.get("interval_censored", False)
    layout.refuse(
        (value < entry) | (value == entry) & ~np.asarray(may_equal) | (entry == np.inf),
        sources,
        "A time is not after its entry",
        "Both must be on one clock, such as age. Correct the row, or drop it.",
    )
    return np.where(np.isnan(entry), -np.inf, entry)


def is_observed(masks: Masks) -> np.ndarray:
    """Mark the cells that are neither censored nor missing."""
    return ~np.any([mask for mask in masks.values() if mask.dtype == bool], axis=0)


def warn_of_empty_outcomes(layout: Layout, missing: np.ndarray) -> None:
    """Warn of each outcome whose cells are all missing."""
    # A cluster's columns are not outcomes, and a given tree may have more of them than are filled.
    is_empty = missing.all(axis=0) & (missing.all() or not layout.is_clustered)
    if empty := [layout.outcomes[index] for index in np.flatnonzero(is_empty)]:
        warn(f"The table has no data for {listed(empty)}, so every such cell is missing.")
