"""Read the categorical columns of pandas, Polars and pyarrow, whose order NumPy would lose.

Each function takes a column that narwhals has wrapped.
"""

from collections.abc import Hashable
from typing import Any

import narwhals as nw
import numpy as np

Categories = tuple[Hashable, ...]


def is_categorical(series: nw.Series[Any]) -> bool:
    """Return whether a column was declared to hold categories, with or without an order."""
    return series.dtype in (nw.Categorical, nw.Enum)


def ordered_categories(series: nw.Series[Any]) -> Categories | None:
    """Return all the categories of an ordered column, from the lowest; None for any other column.

    They include those that no row has, so they are the same for every subset of the rows.
    """
    if isinstance(series.dtype, nw.Enum):  # this covers pandas' ordered Categorical
        return tuple(series.dtype.categories)
    native = series.to_native()
    is_arrow = series.implementation.is_pyarrow() or hasattr(native.dtype, "pyarrow_dtype")
    if is_arrow and is_categorical(series) and (array := series.to_arrow()).type.ordered:
        return tuple(array.dictionary.to_pylist())
    return None


def ordinal_numbers(series: nw.Series[Any]) -> np.ndarray | None:
    """Convert an ordered column to floats that rise in its order; return None for any other column.

    Each category becomes its position from 0, as NumPyro numbers them, unless the categories are
    already increasing numbers. A blank becomes NaN.
    """
    categories: Any = ordered_categories(series)
    if categories is None:
        return None
    try:
        numbers = np.array([float(category) for category in categories])
    except (TypeError, ValueError):
        numbers = np.array([np.nan])
    if not (np.isfinite(numbers).all() and (np.diff(numbers) > 0).all()):
        numbers = np.arange(len(categories), dtype=float)
    number_of = dict(zip(categories, numbers, strict=True))
    return np.array([number_of.get(label, np.nan) for label in series.to_list()], float)
