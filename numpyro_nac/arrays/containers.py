"""Convert masked arrays, data frames and arrays of objects without changing what they mean.

``np.asarray`` drops a mask, forgets the order of categories, and lets dates pass as numbers. The
functions here keep that information, or raise an error.
"""

import datetime
from typing import Any

import jax
import narwhals as nw
import numpy as np

from numpyro_nac.arrays.categories import is_categorical, ordinal_numbers

_TIMES = (np.datetime64, np.timedelta64, datetime.date, datetime.time, datetime.timedelta)
_WHY_NO_TIMES = (
    "it holds dates or durations, whose unit would be a guess. Divide durations by the unit that "
    "the margins use, as in (end - start) / np.timedelta64(1, 'D')."
)


def masked_cells(given: object) -> np.ndarray | np.bool_:
    """Return a mask of the hidden cells of a NumPy masked array, or of a nested list of them.

    If no cell is masked, or there is no masked array, the result is the scalar False.
    """
    parts = filter(np.ma.isMaskedArray, jax.tree.leaves(given))
    return _masks(given) if any(map(np.ma.is_masked, parts)) else np.False_


def _masks(given: Any) -> np.ndarray:
    """Return the full boolean mask of an array or a nested list, with False for unmasked parts."""
    if isinstance(given, list | tuple):
        return np.array([_masks(part) for part in given])
    if np.ma.isMaskedArray(given):
        return np.ma.getmaskarray(given)
    return np.zeros(np.shape(given), bool)


def masked_as_nan(given: Any) -> Any:
    """Replace each masked array in ``given`` by a plain one with NaN in its masked cells.

    ``np.asarray`` would instead bring back the data that the mask hides.
    """

    def fill(part: Any) -> Any:
        if not np.ma.isMaskedArray(part):
            return part
        if part.dtype.kind not in "biufOUS" or not np.ma.is_masked(part):
            return np.ma.getdata(part)
        data = part.data.astype(object) if part.dtype.kind in "US" else part.data
        return np.where(part.mask, np.nan, data)

    if any(map(np.ma.isMaskedArray, jax.tree.leaves(given))):
        return jax.tree.map(fill, given)
    return given


def unwrap_tables(given: Any, *, numbers_for_ordered: bool) -> Any:
    """Replace each table or column in ``given`` that NumPy would misread by an array of its values.

    NumPy loses the order of categories, and turns a blank among integer categories into a huge
    integer. So tables with a categorical column are converted here. Ordered categories become
    numbers if ``numbers_for_ordered``, and otherwise keep their labels. Anything else is returned
    as it is.

    A column of dates or durations raises a TypeError, since NumPy would count those of Polars and
    pyarrow in a unit of their own.
    """

    def read_column(series: nw.Series[Any]) -> np.ndarray:
        if numbers_for_ordered and (numbers := ordinal_numbers(series)) is not None:
            return numbers
        return np.fromiter(series.to_list(), object)

    def unwrap(part: Any) -> Any:
        columns = _columns_of(part)
        if any(series.dtype.is_temporal() for series in columns):
            raise TypeError(_WHY_NO_TIMES)
        if not any(map(is_categorical, columns)):
            return part
        arrays = list(map(read_column, columns))
        return np.column_stack(arrays) if len(getattr(part, "shape", ())) > 1 else arrays[0]

    return jax.tree.map(unwrap, given) if isinstance(given, list | tuple) else unwrap(given)


def _columns_of(part: Any) -> list[nw.Series[Any]]:
    """Return the columns of a pandas, Polars or pyarrow object; an empty list for anything else."""
    if isinstance(part, float | int | np.generic | np.ndarray | jax.Array):  # for speed
        return []
    if nw.dependencies.is_pandas_dataframe(part):  # narwhals refuses repeated names
        part = part.set_axis(range(part.shape[1]), axis=1)
    elif (pandas := nw.dependencies.get_pandas()) and isinstance(part, pandas.Categorical):
        part = pandas.Series(part)
    table = nw.from_native(part, allow_series=True, pass_through=True)
    if isinstance(table, nw.DataFrame):
        return list(table.iter_columns())
    return [table] if isinstance(table, nw.Series) else []


def objects_as_floats(array: np.ndarray) -> np.ndarray:
    """Convert an array of objects or text to floats, with NaN for its nulls.

    Dates and durations raise a TypeError, because their unit would be a guess.
    """
    if array.dtype.kind in "mM":
        raise TypeError(_WHY_NO_TIMES)
    if array.dtype.kind == "O":
        kinds = set(map(type, array.flat))
        if any(issubclass(kind, _TIMES) for kind in kinds):
            raise TypeError(_WHY_NO_TIMES)
        if any(kind.__name__ == "NAType" for kind in kinds):
            is_blank = np.fromiter(map(is_null, array.flat), bool).reshape(array.shape)
            array = np.where(is_blank, np.nan, array)
    return array.astype(float)


def is_null(item: object) -> bool:
    """Return whether an object marks a missing value: None, NaN, NaT or pandas' NA.

    NA is recognised by its type's name, because comparing it gives no truth value.
    """
    return item is None or type(item).__name__ == "NAType" or bool(item != item)
