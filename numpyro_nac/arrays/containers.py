"""Read the containers that know more than their array: masked arrays, frames and objects."""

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
    """Where a NumPy masked array, or a list of them, is masked; False if nowhere."""
    parts = filter(np.ma.isMaskedArray, jax.tree.leaves(given))
    return _masks(given) if any(map(np.ma.is_masked, parts)) else np.False_


def _masks(given: Any) -> np.ndarray:
    if isinstance(given, list | tuple):
        return np.array([_masks(part) for part in given])
    if np.ma.isMaskedArray(given):
        return np.ma.getmaskarray(given)
    return np.zeros(np.shape(given), bool)


def masked_as_nan(given: Any) -> Any:
    """``given`` with NaN for its masked cells, whose data ``np.asarray`` would bring back."""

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
    """``given``, with an array for each table or column in it that NumPy would misread.

    NumPy loses the order of categories, turns a blank among integer categories into a huge
    integer, and counts the durations of Polars and pyarrow in a unit of their own. Ordered
    categories become numbers if ``numbers_for_ordered``, and otherwise keep their labels.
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
    """The columns of a pandas, Polars or pyarrow object; none for anything else."""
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
    """An array of objects or text as numbers, with NaN for its nulls."""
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
    """Whether an object is None, NaN, NaT or pandas' NA, which has no truth value."""
    return item is None or type(item).__name__ == "NAType" or bool(item != item)
