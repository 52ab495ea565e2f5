"""Read one column as numbers, as labels or as a covariate."""

from __future__ import annotations

import datetime
import re
import unicodedata
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from numpyro_nac.containers import is_null
from numpyro_nac.tree import is_hashable
from numpyro_nac.workflow.frames._table import Table, fold, listed

_DAY = 86_400.0
SECONDS = {
    "seconds": 1.0,
    "minutes": 60.0,
    "hours": 3_600.0,
    "days": _DAY,
    "weeks": 7 * _DAY,
    "months": 365.25 * _DAY / 12,
    "years": 365.25 * _DAY,
}
# pandas reads these as blank, and Polars as text.
_NO_VALUE = {"na", "n/a", "#n/a", "<na>", "nan", "null"}
_NUMBER_WITH_COMMA = re.compile(r"[-+]?[\d.]*,\d[\d.,]*(e[-+]?\d+)?")
_SUMMARIES = {"total", "total:", "totals", "grandtotal", "subtotal", "average"}
_SPREADSHEET_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}
_LARGEST_EXACT = 2**53
_DURATION = datetime.timedelta | np.timedelta64


class Labels(NamedTuple):
    """A column's distinct entries, and each row's place among them, which is -1 if it is blank."""

    levels: list[Any]
    codes: np.ndarray

    def spread(self, by_level: Any, blank: Any) -> np.ndarray:
        """One item a row, from one a level."""
        items = [*by_level, blank]
        return (np.fromiter(items, object) if blank is None else np.array(items))[self.codes]

    def level_array(self) -> np.ndarray:
        """The levels as numbers or text, or as objects if that would change them."""
        if all(isinstance(level, int | float | str) for level in self.levels):
            array = np.array(self.levels)
            if array.dtype.kind == "U" or array.tolist() == self.levels:
                return array
        return np.fromiter(self.levels, object)

    def rows_where(self, by_level: Any) -> np.ndarray:
        return self.spread(map(bool, by_level), False)


def labels(table: Table, name: str) -> Labels:
    """A column's labels, in order."""
    series = table[name]
    is_filled, filled = ~series.is_null().to_numpy().astype(bool), series.drop_nulls()
    is_in_numpy = series.dtype not in (nw.Int128, nw.UInt128)
    if is_in_numpy and (series.dtype.is_integer() or series.dtype.is_float()):
        distinct, places = np.unique(filled.to_numpy(), return_inverse=True)
        found = distinct.tolist()
    else:
        items = filled.to_list()
        if not set(map(type, items)) <= {str, bool}:
            items = list(map(_plain, items))  # first, since NumPy takes 3 days to equal 3
            is_several = np.zeros(table.num_rows, bool)
            is_several[is_filled] = [not is_hashable(item) for item in items]
            cause = f"Column {name!r} holds lists or other containers"
            table.refuse(is_several, [name], cause, "Give each cell one value.")
        seen: dict[Any, int] = {}
        places = np.array([seen.setdefault(item, len(seen)) for item in items], int)
        found = list(seen)
    found = [None if is_null(item) else _plain(item) for item in found]
    levels = _in_order(set(found) - {None})
    order = {level: place for place, level in enumerate(levels)}
    codes = np.full(table.num_rows, -1)
    codes[is_filled] = np.array([order.get(item, -1) for item in found], int)[places]
    return Labels(levels, codes)


def distinct_labels(table: Table, name: str) -> Labels:
    """``labels``, none of which is a spreadsheet's error, or could be another's misspelling."""
    column = labels(table, name)
    if any(isinstance(level, str) for level in column.levels):
        table.refuse(
            column.rows_where(level in _SPREADSHEET_ERRORS for level in column.levels),
            [name],
            f"Column {name!r} holds a spreadsheet's error",
            "Correct the formula that gave it.",
        )
        first: dict[str, int] = {}
        for place, level in enumerate(column.levels):
            if (other := first.setdefault(fold(level), place)) != place:
                rows = [int(np.argmax(column.codes == code)) for code in (other, place)]
                raise ValueError(
                    f"The labels {listed([column.levels[other], level])} in column {name!r} "
                    "differ only in case, spaces or stray characters: "
                    f"{table.describe(rows, [name])}. Give them one spelling if they are the same, "
                    "or distinct ones if not."
                )
    return column


def identifiers(table: Table, name: str) -> Labels:
    """``distinct_labels`` that have kept all their digits, and include no spreadsheet's total."""
    column = distinct_labels(table, name)
    table.refuse(
        column.rows_where(isinstance(x, str) and fold(x) in _SUMMARIES for x in column.levels),
        [name],
        "A row seems to sum up the others",
        "Drop it, or rename it if it is real.",
    )
    if table[name].dtype.is_float():
        largest = 2**24 if table[name].dtype == nw.Float32 else _LARGEST_EXACT
        table.refuse(
            column.rows_where(abs(level) >= largest for level in column.levels),
            [name],
            f"Column {name!r} holds floats too large to keep their last digits",
            "Different ids may have merged. Read the column as text.",
        )
    return column


def numbers(table: Table, name: str, unit: str | None) -> np.ndarray:
    """A column as floats, with NaN where it is blank."""
    series = table[name]
    if series.dtype.is_numeric():
        found = series.cast(nw.Float64).to_numpy().astype(float)
        is_duration = np.zeros(table.num_rows, bool)
    elif series.dtype == nw.Duration:
        is_duration = ~series.is_null().to_numpy().astype(bool)
        found = np.full(table.num_rows, np.nan)
        durations = series.drop_nulls().to_numpy()
        if durations.dtype.kind != "m":
            durations = durations.astype("m8[us]")
        found[is_duration] = durations / np.timedelta64(1, "s")
    else:
        column = labels(table, name)
        found = _parse(table, name, column)
        is_duration = column.rows_where(isinstance(x, _DURATION) for x in column.levels)
    if unit is None:
        mend = f"Say which unit you want, as in unit='days'. The choices are {listed([*SECONDS])}."
        table.refuse(is_duration, [name], f"Column {name!r} holds durations", mend)
        return found
    table.refuse(
        ~is_duration & np.isfinite(found) & (found != 0),
        [name],
        f"unit is {unit!r}, but column {name!r} holds plain numbers, whose own unit is unknown",
        "Give every time as a duration, or every time as a number and no unit.",
    )
    return found / SECONDS[unit]


def covariate(table: Table, name: str) -> np.ndarray:
    """Floats with NaN where blank, or else the column's labels with None where blank."""
    if table[name].dtype.is_numeric():
        return numbers(table, name, None)
    column = distinct_labels(table, name)
    _refuse_ambiguous(table, name, column)
    parsed = [float(x) if isinstance(x, bool) else as_number(x) for x in column.levels]
    return column.spread(column.levels, None) if None in parsed else column.spread(parsed, np.nan)


def as_number(item: Any) -> float | None:
    """What an entry says as a number: NaN for a word such as NA, and None if it is no number."""
    if isinstance(item, str):
        if fold(item) in _NO_VALUE:
            return np.nan
        try:
            return float(item.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            return None
    if not isinstance(item, Real | Decimal) or isinstance(item, bool | np.timedelta64):
        return None
    try:
        return float(item)
    except OverflowError:
        return None


def composed(label: Any) -> str:
    """A label as text, with one encoding for each accented letter."""
    return unicodedata.normalize("NFC", str(label))


def _plain(item: Any) -> Any:
    """None for blank text, and an integer for a float that only a blank made one."""
    if item is np.ma.masked:
        return None
    if isinstance(item, np.timedelta64):  # a np.number, whose item() may be a count of nanoseconds
        is_exact = _seconds(item) is not None and item == item.astype("m8[us]")
        return item.astype("m8[us]").item() if is_exact else item
    if isinstance(item, np.number | np.bool_ | np.str_):
        item = float(item) if isinstance(item, np.floating) else item.item()
    if isinstance(item, float):
        return int(item) if item.is_integer() else item
    if isinstance(item, str):
        return composed(item) if item.strip() else None
    return item


def _in_order(levels: set[Any]) -> list[Any]:
    try:
        return sorted(levels, key=lambda level: (isinstance(level, str), level))
    except (TypeError, ValueError, OverflowError):  # as for dates beside numbers
        return sorted(levels, key=repr)


def _seconds(duration: Any) -> float | None:
    """None for NumPy's months, years and bare counts, which have no fixed length."""
    if isinstance(duration, datetime.timedelta):
        return duration / datetime.timedelta(seconds=1)
    if np.datetime_data(duration.dtype)[0] in ("Y", "M", "generic"):
        return None
    return float(duration / np.timedelta64(1, "s"))


def _parse(table: Table, name: str, column: Labels) -> np.ndarray:
    """A column of text or objects as numbers, with durations in seconds."""
    _refuse_ambiguous(table, name, column)
    table.refuse(
        column.rows_where(isinstance(x, datetime.date | np.datetime64) for x in column.levels),
        [name],
        f"Column {name!r} holds dates, not times since an origin",
        "Subtract the date on which each row's clock starts, and pass unit.",
    )
    parsed = [_seconds(x) if isinstance(x, _DURATION) else as_number(x) for x in column.levels]
    table.refuse(
        column.rows_where(number is None for number in parsed),
        [name],
        f"Column {name!r} should hold numbers, but some entries are not",
        "Correct them, or leave them blank if they are unknown. For a bound such as '<5', pass "
        "the columns of an interval, with upper.",
    )
    return column.spread(parsed, np.nan)


def _refuse_ambiguous(table: Table, name: str, column: Labels) -> None:
    table.refuse(
        column.rows_where(isinstance(x, _DURATION) and _seconds(x) is None for x in column.levels),
        [name],
        f"Column {name!r} holds durations of no fixed length",
        "Give them in days, or give plain numbers and no unit.",
    )
    table.refuse(
        column.rows_where(
            isinstance(level, str) and _NUMBER_WITH_COMMA.fullmatch(fold(level))
            for level in column.levels
        ),
        [name],
        f"Column {name!r} holds numbers as text, with a comma that may mark decimals or thousands",
        "Read the file again with decimal=',' or thousands=',' in pandas, or decimal_comma=True "
        "in Polars.",
    )
