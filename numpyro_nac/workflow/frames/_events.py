"""Tell events from censored times, however the table codes them."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from numpyro_nac.workflow.frames._columns import as_number, composed, labels
from numpyro_nac.workflow.frames._layout import Layout, Source
from numpyro_nac.workflow.frames._table import fold, listed

_TRUTH = {"true": 1.0, "false": 0.0}
_NAMED_FOR_CENSORING = re.compile(r"(?<![a-z])(cens|cnsr)")


def read_events(layout: Layout, event: Source, event_label: Any) -> np.ndarray:
    """1 for an event, 0 for a censored time, and NaN where the table does not say."""
    read = functools.cache(functools.partial(labels, layout.table))
    found: dict[Any, Any] = {}
    counts: Counter[Any] = Counter()
    for column in map(read, layout.names(event)):
        for level, count in zip(column.levels, np.bincount(column.codes + 1)[1:], strict=True):
            if (key := _key(level)) is not None:
                found[key] = level
                counts[key] += count
    if event_label is None:
        _refuse_reversed_name(layout, event)
        meanings: dict[Any, float] = {0.0: 0.0, 1.0: 1.0}
        cause = f"The event codes are {listed([*found.values()])}, and not booleans or 0 and 1"
        mend = "Say which one is the event, with event_label."
        if set(found) <= {1.0, 2.0}:
            mend = "If they are as in R, with 1 censored and 2 the event, pass event_label=2."
    elif isinstance(event_label, Mapping):
        meanings = {_key(label): _meaning(label, event_label[label]) for label in event_label}
        cause, mend = "event_label does not have all the event codes", "Add them, or correct them."
    else:
        label = _key(event_label)
        others = [key for key, _ in counts.most_common() if key != label]
        # Beside the commonest other code, any more are the likely slips, so their rows are shown.
        meanings = {label: 1.0} | dict.fromkeys(others[:1] if label in found else (), 0.0)
        cause = (
            f"event_label is {event_label!r}, but the codes are {listed([*found.values()])}, so "
            "it is not clear which mean censored"
        )
        if any(fold(key) == fold(event_label) for key in others):
            meanings, cause = {label: 1.0}, f"{cause}, and some differ only in case or spaces"
        mend = (
            "Correct them, or pass event_label as a mapping from every code to True (an event), "
            "False (censored) or None (missing)."
        )

    def decode(name: str) -> np.ndarray:
        keys = map(_key, read(name).levels)
        return read(name).spread(
            [np.nan if k is None else meanings.get(k, -1) for k in keys], np.nan
        )

    events = layout.gather(event, decode, np.nan)
    layout.refuse(events == -1, [event], cause, mend)
    return events


def _key(level: Any) -> Any:
    """One key for 1, 1.0, "1", True and "TRUE"; None for a word such as NA."""
    number = _TRUTH.get(fold(level), as_number(level))
    return composed(level) if number is None else None if np.isnan(number) else number


def _meaning(label: Any, meaning: Any) -> float:
    is_number = isinstance(meaning, Real | np.bool_) and not isinstance(meaning, np.timedelta64)
    if meaning is not None and not (is_number and meaning in (True, False)):
        raise ValueError(
            f"event_label maps {label!r} to {meaning!r}. Map each code to True (an event), False "
            "(censored) or None (missing)."
        )
    return np.nan if meaning is None else float(meaning)


def _refuse_reversed_name(layout: Layout, event: Source) -> None:
    for name in layout.names(event) if isinstance(event, Mapping) else [str(event)]:
        if _NAMED_FOR_CENSORING.search(name.lower()):
            raise ValueError(
                f"The event column is named {name!r}, so its 1 or True could mean censored. Pass "
                "event_label=0 if it does, or event_label=1 if it marks an event."
            )
