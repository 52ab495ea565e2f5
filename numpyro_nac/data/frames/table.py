"""Find a data frame's columns by name, and quote its rows in error messages."""

from __future__ import annotations

import difflib
import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence

import narwhals as nw
import numpy as np
from narwhals.typing import IntoDataFrame, IntoSeries

_ROWS_SHOWN, _NAMES_SHOWN = 3, 8


class Table:
    """A pandas, Polars or pyarrow table, behind one interface that looks columns up by name.

    Attributes:
        names: For each column's name as text, its name as the frame has it, which may be a number.
        num_rows: The number of rows.
    """

    def __init__(self, frame: IntoDataFrame) -> None:
        try:
            self._frame = nw.from_native(frame, eager_only=True)
        except TypeError:
            raise TypeError(
                f"frame is a {type(frame).__name__}. Pass a pandas or Polars DataFrame, or a "
                "pyarrow Table: read a file first, and collect() a lazy frame."
            ) from None
        except nw.exceptions.DuplicateError as error:
            raise ValueError(
                "The table has several columns of one name, so either could be meant. Drop or "
                f"rename one. {error}"
            ) from None
        self.names = {str(name): name for name in self._frame.columns}
        self.num_rows = len(self._frame)
        if not self.num_rows:
            raise ValueError("The table has no rows.")
        self._spellings: dict[str, list[str]] = {}
        for name in self._frame.columns:
            self._spellings.setdefault(fold(name), []).append(name)

    def __getitem__(self, name: str) -> nw.Series[IntoSeries]:
        """Return the column of this name, ignoring case and spaces. Raise if that is ambiguous."""
        alike = self._spellings.get(fold(name), [])
        if not alike:
            raise ValueError(f"The table has no column {name!r}. {self._hint(name)}")
        if len(alike) > 1:
            raise ValueError(
                f"The table's columns {listed(alike)} differ only in case or spaces, or read the "
                "same, so either could be meant. Drop or rename one."
            )
        name = str(alike[0])
        # These are the names that pandas and Polars give to a header's second appearance.
        for copy in f"{name}.1", f"{name}_duplicated_0":
            if copy in self.names:
                raise ValueError(
                    f"The table has the columns {name!r} and {copy!r}, as when a file repeats a "
                    "header, so either could be meant. Drop or rename one."
                )
        return self._frame.get_column(alike[0])

    def describe(self, rows: np.ndarray, names: Iterable[str]) -> str:
        """Return text that quotes the first few of ``rows``, with their entries in some columns."""
        names = list(dict.fromkeys(names))
        shown = [
            f"row {row} ({', '.join(f'{name}={self._show(name, row)}' for name in names)})"
            for row in rows[:_ROWS_SHOWN].tolist()
        ]
        return _joined(shown, len(rows))

    def refuse(self, rows: np.ndarray, names: Iterable[str], cause: str, fix: str) -> None:
        """Raise a ValueError if ``rows``, a boolean mask or positions, selects any row.

        The message gives the ``cause``, the first rows' entries in ``names``, and the ``fix``.
        """
        if (rows := np.arange(self.num_rows)[rows]).size:
            raise ValueError(f"{cause}: {self.describe(rows, names)}. {fix}")

    def contents(self) -> str:
        """Return sentences that list the columns, with a hint if the file seems to be misread."""
        found = f"It has {listed([*self.names])}."
        if len(self.names) == 1 and set(*self.names) & set(";\t|,"):
            return (
                f"{found} The file seems to have been read with the wrong separator. Name the "
                "right one, with sep in pandas or separator in Polars."
            )
        if len(self.names) == 1 or any(map(is_unnamed, self.names)):
            return f"{found} If the file has lines above its header, skip them when reading it."
        return found

    def _show(self, name: str, row: int) -> str:
        """Return one entry of the table as short text for a message."""
        cell = self[name][row : row + 1]
        if cell.is_null().all():
            return "blank"
        (item,) = cell.to_list()
        return f"{item!r:.40}" if isinstance(item, str) else f"{item!s:.40}"

    def _hint(self, name: str) -> str:
        """Return advice for a column that is not found: it may be the index, or misspelled."""
        if name in getattr(nw.maybe_get_index(self._frame), "names", ()):
            return "That is its index, so pass frame.reset_index()."
        close = difflib.get_close_matches(name, self.names, n=1)
        return f"Did you mean {close[0]!r}? {self.contents()}" if close else self.contents()


def fold(label: object) -> str:
    """Return a name without its case, spaces, invisible characters or final full stop.

    Two names that fold to the same text are taken to be spellings of one name.
    """
    text = unicodedata.normalize("NFKC", str(label)).casefold()
    return "".join(c for c in text if c.isprintable() and not c.isspace()).rstrip(".")


def is_unnamed(name: str) -> bool:
    """Whether this is the name that pandas or Polars gives to a column with no header."""
    return bool(re.fullmatch(r"\s*|Unnamed: \d+|_duplicated_\d+", name))


def listed(labels: Sequence[object]) -> str:
    """Return the first few labels as text for a message, with a count of the rest."""
    return _joined([f"{label!r:.60}" for label in labels[:_NAMES_SHOWN]], len(labels))


def _joined(shown: list[str], total: int) -> str:
    """Join the items that are shown with commas, and say how many of ``total`` are left out."""
    return ", ".join(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")


def warn(message: str) -> None:
    """Issue a warning that points at the user's line, from a function that ``from_frame`` calls."""
    warnings.warn(message, stacklevel=4)
