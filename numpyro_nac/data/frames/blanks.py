"""Decide what to do with cells that have only one of a time and an event.

Treating such a cell as missing is right if it is blank by accident. It biases the fit if the blank
stands for something, as when times are filled in only for events, so those tables are refused.
"""

import numpy as np
import scipy  # loads its slow stats module only on first use

from numpyro_nac.data.frames.table_layout import Layout, Source

# The fewest blank cells that make a pattern: within one outcome, and within the entire table.
_FEWEST_IN_OUTCOME, _FEWEST_IN_TABLE = 5, 2
# Blanks that fall at random are refused in about this fraction of outcomes.
_SIGNIFICANCE = 1e-4


def refuse_meaningful_blanks(
    layout: Layout,
    value: np.ndarray,
    events: np.ndarray,
    is_event_blank: np.ndarray,
    sources: list[Source],
) -> None:
    """Raise if blank times or events depend on the outcome, in all columns or in any one.

    Args:
        layout: The table's layout, for the message.
        value: The (n, d) times, with NaN where blank.
        events: 1 for an event, 0 for a censored time, and NaN where that is not known.
        is_event_blank: The cells whose event is blank, and not coded as unknown.
        sources: The columns of times and of events.
    """
    has_time, columns = ~np.isnan(value), np.arange(len(layout.outcomes))
    groups: list[tuple[slice, int]] = [(slice(None), _FEWEST_IN_TABLE)]
    if not layout.is_clustered:  # the members of a cluster all have the same outcome
        groups += [(slice(column, column + 1), _FEWEST_IN_OUTCOME) for column in columns]
    for group, fewest in groups:
        is_timed, status = has_time[:, group], events[:, group]
        lacks_event = is_timed & is_event_blank[:, group]
        if lacks_event.sum() >= fewest and not ((status == 0).any() and (status == 1).any()):
            layout.refuse(
                has_time & is_event_blank & np.isin(columns, columns[group]),
                sources,
                "Some times have a blank event, and only one event code is in use, so a blank may "
                "stand for the other",
                "Fill in the code, as with fillna(0). If those events are unknown, give them a "
                "code of their own, and map it to None in event_label.",
            )
        if not (~is_timed & ~np.isnan(status)).any():
            continue
        # The rows are the censored cells and the events; the columns count blank and filled times.
        counts = np.array(
            [[np.sum((status == code) & x) for x in (~is_timed, is_timed)] for code in (0, 1)]
        )
        is_never_timed = (counts[:, 0] >= fewest) & (counts[:, 1] == 0) & (counts[::-1, 1] > 0)
        if is_never_timed.any() or scipy.stats.fisher_exact(counts).pvalue < _SIGNIFICANCE:
            (censored, seen), totals = counts[:, 0], counts.sum(axis=1)
            layout.refuse(
                ~has_time & ~np.isnan(events) & np.isin(columns, columns[group]),
                sources,
                f"The time is blank for {censored:,} of {totals[0]:,} censored cells and for "
                f"{seen:,} of {totals[1]:,} events, so leaving those cells out would bias a fit",
                "Give a censored cell the end of its follow-up, and give an event whose time is "
                "unknown an interval, with upper. If nothing is known of a cell, leave both its "
                "time and its event blank.",
            )
