"""Read one column of a table as labels, as numbers or as a covariate.

Tables from files hold numbers as text, several spellings of a label, and words that stand for
blanks. These functions accept whatever has only one reading, in the same way for pandas, Polars and
pyarrow, and raise an error that quotes the rows for anything else.
"""

import datetime
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np

from numpyro_nac.arrays.categories import is_categorical, ordered_categories, ordinal_numbers
from numpyro_nac.arrays.containers import is_null
from numpyro_nac.data.frames.table import Table, fold, listed
from numpyro_nac.tree import is_hashable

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
# People and other programs write these for a blank, and both libraries read them as text.
_MARKS_FOR_BLANK = {"", "-", "--", "?", "\N{EN DASH}", "\N{EM DASH}"}
TRUTH = {"true": 1.0, "false": 0.0}
_NUMBER_WITH_COMMA = re.compile(r"[-+]?[\d.]*,\d[\d.,]*(e[-+]?\d+)?")
# The named group that matches says how a date is written.
_DATE = re.compile(
    r"(?P<year_first>\d{4}[-/.]\d\d?[-/.]\d\d?)|(?P<year_last>\d\d?[-/.]\d\d?[-/.]\d{4})"
    r"|(?P<month_name>\d\d?[- ]?[A-Za-z]{3,9}[- ]?\d{4}|[A-Za-z]{3,9} \d\d?,? \d{4})"
)
_SUMMARIES = {"total", "total:", "totals", "grandtotal", "subtotal", "average"}
_SPREADSHEET_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}
_DURATION = datetime.timedelta | np.timedelta64


class Factor:
    """A column as its distinct values and a code for each row, like a factor in R.

    Attributes:
        table: The table.
        name: The column's name.
        levels: The distinct values that are not blank, as plain Python values. They are sorted, in
            the order of the column's own categories if those are ordered.
        codes: Each row's position in ``levels``, or -1 where it is blank.
    """

    def __init__(self, table: Table, name: str) -> None:
        self.table, self.name = table, name
        is_filled, filled = ~table[name].is_null().to_numpy().astype(bool), table[name].drop_nulls()
        dtype = filled.dtype
        if dtype.is_float() or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)):
            distinct, inverse = np.unique(filled.to_numpy(), return_inverse=True)  # for speed
            items = distinct.tolist()
        elif _has_nanoseconds(filled):
            items, inverse = list(filled.to_numpy()), np.arange(len(filled))
        else:
            items, inverse = filled.to_list(), np.arange(len(filled))
        if not set(map(type, items)) <= {str, bool, int, float}:
            items = list(map(_plain, items))  # first, since NumPy takes 3 days to equal 3
            is_container = np.array([not is_hashable(item) for item in items])[inverse]
            cause = f"Column {name!r} holds lists or other containers"
            rows = np.flatnonzero(is_filled)[is_container]
            table.refuse(rows, [name], cause, "Give each cell one value.")
        level_of = {item: None if is_null(item) else _plain(item) for item in dict.fromkeys(items)}
        self.levels = _sorted(set(level_of.values()) - {None})
        if (order := label_order(table, name)) is not None:
            self.levels.sort(key={label: index for index, label in enumerate(order)}.__getitem__)
        position = {level: code for code, level in enumerate(self.levels)}
        code_of = {item: position.get(level, -1) for item, level in level_of.items()}
        self.codes = np.full(table.num_rows, -1)
        self.codes[is_filled] = np.fromiter(map(code_of.get, items), int)[inverse]

    def by_row(self, by_level: Iterable[object], blank: object) -> np.ndarray:
        """Spread one item for each level over the rows, with ``blank`` in the blank rows."""
        items = [*by_level, blank]
        return (np.fromiter(items, object) if blank is None else np.array(items))[self.codes]

    def level_array(self) -> np.ndarray:
        """Return the levels as an array of numbers or text, or else of objects."""
        if all(isinstance(level, int | float | str) for level in self.levels):
            array = np.array(self.levels)
            if array.dtype.kind == "U" or array.tolist() == self.levels:
                return array
        return np.fromiter(self.levels, object)

    def refuse(self, is_bad: Callable[[Any], object], contents: str, fix: str) -> None:
        """Raise if ``is_bad`` holds for any level, saying that the column holds ``contents``."""
        rows = self.by_row(map(bool, map(is_bad, self.levels)), False)
        self.table.refuse(rows, [self.name], f"Column {self.name!r} holds {contents}", fix)


def label_order(table: Table, name: str) -> tuple[Hashable, ...] | None:
    """Return an ordered column's categories, spelled as its ``Factor`` spells them; else None."""
    declared = ordered_categories(table[name])
    return None if declared is None else tuple(x for x in map(_plain, declared) if x is not None)


def declared_labels(table: Table, name: str) -> list[Hashable]:
    """Return the categories of a pandas Categorical, even an unordered one; else an empty list."""
    declared = getattr(getattr(table[name].to_native(), "dtype", None), "categories", None)
    return (
        list(map(_plain, declared))
        if table[name].implementation.is_pandas() and declared is not None
        else []
    )


def categories(table: Table, name: str) -> Factor:
    """Read a column of labels as a ``Factor``.

    It raises if a label is a spreadsheet's error, such as "#REF!", or if two labels differ only in
    case or spaces, since one may be a misspelling of the other.
    """
    column = Factor(table, name)
    if any(isinstance(level, str) for level in column.levels):
        fix = "Correct the formula that gave it."
        column.refuse(lambda level: level in _SPREADSHEET_ERRORS, "a spreadsheet's error", fix)
        first: dict[str, int] = {}
        for code, level in enumerate(column.levels):
            if (other := first.setdefault(fold(level), code)) != code:
                table.refuse(
                    np.argmax([column.codes == other, column.codes == code], axis=1),
                    [name],
                    f"The labels {listed([column.levels[other], level])} in column {name!r} "
                    "differ only in case, spaces or stray characters",
                    "Give them one spelling if they are the same, or distinct ones if not.",
                )
    return column


def identifiers(table: Table, name: str) -> Factor:
    """Read a column of ids or outcomes as a ``Factor``, checking that each label is one thing.

    Beyond the checks of ``categories``, it refuses a row of totals, dates in mixed spellings, and
    floats so large that different ids may have been rounded together.
    """
    column, dtype = categories(table, name), table[name].dtype
    column.refuse(
        lambda level: isinstance(level, str) and fold(level) in _SUMMARIES,
        "a row that seems to sum up the others",
        "Drop it, or rename it if it is real.",
    )
    _refuse_mixed_dates(column)
    if dtype.is_float():
        significand_bits = 24 if dtype == nw.Float32 else 53
        column.refuse(
            lambda level: abs(level) >= 2**significand_bits,
            "floats too large to keep their last digits",
            "Different ids may have merged. Read the column as text.",
        )
    return column


def _refuse_mixed_dates(column: Factor) -> None:
    """Raise for dates as text in several spellings, since one day could then count as two ids."""
    if not all(isinstance(level, str) and _DATE.fullmatch(level) for level in column.levels):
        return
    dates = [_DATE.fullmatch(str(level)) for level in column.levels]
    styles = [date and date.lastgroup for date in dates]
    # Dates of one style are the same if they differ only in separators and leading zeros.
    parts = [re.findall(r"[1-9]\d*|[a-z]{3}", str(level).lower()) for level in column.levels]
    counts = Counter(map(tuple, parts))
    is_odd = [s != styles[0] or counts[tuple(p)] > 1 for s, p in zip(styles, parts, strict=True)]
    column.table.refuse(
        column.by_row(is_odd, False),
        [column.name],
        f"Column {column.name!r} holds dates that are spelled in more than one way",
        "Parse them as dates, as with pandas.to_datetime, and say whether the day comes first.",
    )


def measurements(table: Table, name: str, unit: str | None) -> np.ndarray:
    """Read an outcome that is not a time as floats, with NaN where it is blank.

    Besides numbers, it may hold booleans, which become 0 and 1, or ordered categories.
    """
    if unit is None and not table[name].dtype.is_numeric():
        if (ordinal := ordinal_numbers(table[name])) is not None:
            return ordinal
        column = Factor(table, name)
        if all(fold(level) in TRUTH or fold(level) in _NO_VALUE for level in column.levels):
            return column.by_row((TRUTH.get(fold(x), np.nan) for x in column.levels), np.nan)
    return numbers(table, name, unit)


def numbers(table: Table, name: str, unit: str | None) -> np.ndarray:
    """Read a column of numbers, or of durations, as floats with NaN where it is blank.

    Durations need a ``unit``, to which they are converted. Plain numbers must have none.
    """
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
        column = Factor(table, name)
        found = _parse(column)
        is_duration = column.by_row((isinstance(x, _DURATION) for x in column.levels), False)
    if unit is None:
        fix = f"Say which unit you want, as in unit='days'. The choices are {listed([*SECONDS])}."
        table.refuse(is_duration, [name], f"Column {name!r} holds durations", fix)
        return found
    table.refuse(
        ~is_duration & np.isfinite(found) & (found != 0),
        [name],
        f"unit is {unit!r}, but column {name!r} holds plain numbers, whose own unit is unknown",
        "Give every time as a duration, or every time as a number and no unit.",
    )
    return found / SECONDS[unit]


def covariate(table: Table, name: str) -> np.ndarray:
    """Read a covariate as labels with None where blank, or as floats with NaN where blank.

    The column's type decides which, so that a subset of the rows is read as the entire table is.
    """
    series = table[name]
    if series.dtype.is_numeric():
        return numbers(table, name, None)
    column = categories(table, name)
    if is_categorical(series):
        return column.by_row(column.levels, None)
    _refuse_ambiguous(column)
    parsed = [float(x) if isinstance(x, bool) else as_number(x) for x in column.levels]
    if series.dtype == nw.String or any(isinstance(level, str) for level in column.levels):
        _refuse_spoiled_numbers(column, parsed)
    elif None not in parsed:
        return column.by_row(parsed, np.nan)
    return column.by_row(column.levels, None)


def _refuse_spoiled_numbers(column: Factor, parsed: list[float | None]) -> None:
    """Raise if a covariate seems to be numbers that a few cells have turned into text.

    ``parsed`` has each level as a number, or None where it is not one.
    """
    fix = "If it holds labels, make it a categorical column."
    if not all(isinstance(level, str) for level in column.levels):
        column.refuse(
            lambda level: isinstance(level, str),
            "text beside entries of another type",
            f"If it holds numbers, convert it, as with pandas.to_numeric. {fix}",
        )
    blanks = {level for level in column.levels if fold(level) in _NO_VALUE | _MARKS_FOR_BLANK}
    others = [x for level, x in zip(column.levels, parsed, strict=True) if level not in blanks]
    if others and None not in others:
        column.refuse(
            blanks.__contains__,
            "text that may stand for a blank among numbers",
            f"If so, read the file with na_values in pandas, or null_values in Polars. {fix}",
        )


def as_number(item: object) -> float | None:
    """Return an entry as a float: NaN for a word such as "NA", and None if it is not a number."""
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


def composed(label: object) -> str:
    """Return a label as text, stripped of outer spaces, with one encoding for each accent."""
    return unicodedata.normalize("NFC", str(label)).strip()


def _plain(item: Hashable) -> Hashable:
    """Convert an entry to a canonical Python value, so that equal entries become one level.

    Blank text becomes None. 7.0 becomes 7, since a blank turns a column of integers into floats.
    """
    if item is np.ma.masked:
        return None
    if isinstance(item, np.timedelta64):  # a np.number, whose item() may be a count of nanoseconds
        is_exact = _seconds(item) is not None and item == item.astype("m8[us]")
        return item.astype("m8[us]").item() if is_exact else item
    if isinstance(item, np.number | np.bool_ | np.str_):
        item = float(item) if isinstance(item, np.floating) else item.item()
    if type(item) is datetime.datetime and (offset := item.utcoffset()) is not None:
        # Python compares times of one zone by the clock, which shows an hour twice every autumn.
        return item.replace(tzinfo=datetime.timezone(offset), fold=0)
    if isinstance(item, float):
        return int(item) if item.is_integer() else item
    if isinstance(item, str):
        return composed(item) if item.strip() else None
    return item


def _has_nanoseconds(series: nw.Series[Any]) -> bool:
    """Whether a Polars column has digits that Python's ``datetime`` and ``timedelta`` drop."""
    if not series.implementation.is_polars() or getattr(series.dtype, "time_unit", "") != "ns":
        return False
    return bool((series.to_numpy().astype(np.int64) % 1000).any())


def _sorted(levels: set[Hashable]) -> list[Hashable]:
    """Sort a column's distinct values, numbers before text, or by repr if they do not compare."""
    try:
        return sorted(levels, key=lambda level: (isinstance(level, str), level))
    except (TypeError, ValueError, OverflowError):  # as for dates beside numbers
        return sorted(levels, key=repr)


def _seconds(duration: datetime.timedelta | np.timedelta64) -> float | None:
    """Return a duration in seconds, or None if it has no fixed length, as NumPy's months do not."""
    if isinstance(duration, datetime.timedelta):
        return duration / datetime.timedelta(seconds=1)
    if np.datetime_data(duration.dtype)[0] in ("Y", "M", "generic"):
        return None
    return float(duration / np.timedelta64(1, "s"))


def _parse(column: Factor) -> np.ndarray:
    """Convert a column of text or objects to a float for each row, with durations in seconds.

    It raises for dates, and for any other entry that is not a number.
    """
    _refuse_ambiguous(column)
    column.refuse(
        lambda level: (
            isinstance(level, datetime.date | np.datetime64) or _DATE.fullmatch(str(level))
        ),
        "dates, not times since an origin",
        "Subtract the date on which each row's clock starts, and pass unit.",
    )
    parsed = [_seconds(x) if isinstance(x, _DURATION) else as_number(x) for x in column.levels]
    column.table.refuse(
        column.by_row((number is None for number in parsed), False),
        [column.name],
        f"Column {column.name!r} should hold numbers, but some entries are not",
        "Correct them, or leave them blank if they are unknown. For a bound such as '<5', pass "
        "the columns of an interval, with upper. For an ordinal outcome, pass an ordered "
        "Categorical, or an Enum in Polars, as value.",
    )
    return column.by_row(parsed, np.nan)


def _refuse_ambiguous(column: Factor) -> None:
    """Raise for entries that could be two numbers: "1,250", or a duration in months or years."""
    column.refuse(
        lambda level: isinstance(level, _DURATION) and _seconds(level) is None,
        "durations of no fixed length",
        "Give them in days, or give plain numbers and no unit.",
    )
    column.refuse(
        lambda level: isinstance(level, str) and _NUMBER_WITH_COMMA.fullmatch(fold(level)),
        "numbers as text, with a comma that may mark decimals or thousands",
        "Read the file again with decimal=',' or thousands=',' in pandas, or decimal_comma=True "
        "in Polars.",
    )
