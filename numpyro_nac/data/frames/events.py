"""Decode a table's event column, which tells events from censored times by codes of its own."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from numbers import Real

import numpy as np

from numpyro_nac.data.frames.table import fold, listed
from numpyro_nac.data.frames.table_layout import Layout, Source
from numpyro_nac.data.frames.typed_columns import TRUTH, Factor, as_number, composed

_UNKNOWN_CODE, _BLANK = -1, -2
_NAMED_FOR_CENSORING = re.compile(r"(?<![a-z])(cens|cnsr)")


def read_events(
    layout: Layout, event: Source, event_label: object
) -> tuple[np.ndarray, np.ndarray]:
    """Decode the event of each cell, and raise for a code whose meaning is not certain.

    Args:
        layout: The table's layout.
        event: The column or columns of event codes.
        event_label: As given to ``from_frame``.

    Returns:
        An (n, d) array with 1 for an event, 0 for a censored time, and NaN for a blank or a code
        that means missing; and a mask of the cells that are blank.
    """
    names = layout.names(event)
    factors = {name: Factor(layout.table, name) for name in dict.fromkeys(names)}
    if event_label is None:
        _refuse_reversed_name(names if isinstance(event, Mapping) else [str(event)])
    meanings, cause, fix = _coding([factors[name] for name in names], event_label)

    def decode(name: str) -> np.ndarray:
        """Return one column's events for each row of the table."""
        keys = map(_key, factors[name].levels)
        events = (_BLANK if key is None else meanings.get(key, _UNKNOWN_CODE) for key in keys)
        return factors[name].by_row(events, _BLANK)

    events = layout.gather(event, decode)
    layout.refuse(events == _UNKNOWN_CODE, [event], cause, fix)
    return np.where(events == _BLANK, np.nan, events), events == _BLANK


def _coding(factors: list[Factor], event_label: object) -> tuple[dict[Hashable, float], str, str]:
    """Work out what each event code means, from the codes in use and from ``event_label``.

    Returns:
        By ``_key``, each known code's meaning: 1 for an event, 0 for censored or NaN for missing.
        Then the cause and the remedy for the error that any other code gets.
    """
    if isinstance(event_label, Mapping):
        meanings = {_key(label): _meaning(label, event_label[label]) for label in event_label}
        return (
            meanings,
            "event_label does not have all the event codes",
            "Add them, or correct them.",
        )
    spellings, counts = {}, Counter[Hashable]()
    for column in factors:
        for level, count in zip(column.levels, np.bincount(column.codes + 1)[1:], strict=True):
            if (key := _key(level)) is not None:
                spellings[key] = level
                counts[key] += count
    codes = listed([*spellings.values()])
    if event_label is None:
        fix = "Say which one is the event, with event_label."
        if set(counts) <= {1, 2}:
            fix = "If they are as in R, with 1 censored and 2 the event, pass event_label=2."
        return {0: 0.0, 1: 1.0}, f"The event codes are {codes}, and not booleans or 0 and 1", fix
    label = _key(event_label)
    others = [key for key, _ in counts.most_common() if key != label]
    meanings = {label: 1.0}
    cause = (
        f"event_label is {event_label!r}, but the codes are {codes}, so it is not clear which "
        "mean censored"
    )
    if any(fold(key) == fold(event_label) for key in others):
        cause += ", and some differ only in case or spaces"
    elif others and label in counts:
        # Beside the commonest other code, any more are the likely slips, so their rows are shown.
        meanings[others[0]] = 0.0
    fix = (
        "Correct them, or pass event_label as a mapping from every code to True (an event), "
        "False (censored) or None (missing)."
    )
    return meanings, cause, fix


def _key(level: object) -> Hashable:
    """Return a code's canonical form, so that 1, 1.0, "1", True and "TRUE" compare equal.

    It is None for a word that stands for a blank, such as "NA".
    """
    number = TRUTH.get(fold(level), as_number(level))
    return composed(level) if number is None else None if np.isnan(number) else number


def _meaning(label: object, meaning: object) -> float:
    """Convert the True, False or None that ``event_label`` maps a code to into 1, 0 or NaN."""
    is_number = isinstance(meaning, Real | np.bool_) and not isinstance(meaning, np.timedelta64)
    if meaning is not None and not (is_number and meaning in (True, False)):
        raise ValueError(
            f"event_label maps {label!r} to {meaning!r}. Map each code to True (an event), False "
            "(censored) or None (missing)."
        )
    return np.nan if meaning is None else float(bool(meaning))


def _refuse_reversed_name(names: list[str]) -> None:
    """Raise if an event column has a name such as "censored", since its 1 may mean no event."""
    for name in names:
        if _NAMED_FOR_CENSORING.search(name.lower()):
            raise ValueError(
                f"The event column is named {name!r}, so its 1 or True could mean censored. Pass "
                "event_label=0 if it does, or event_label=1 if it marks an event."
            )
