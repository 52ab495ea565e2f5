"""Read the containers that know more than their array: masked arrays, frames and objects."""

import datetime
from typing import Any

import jax
import narwhals as nw
import numpy as np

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


def refuse_time_columns(given: object) -> None:
    """Beside a column of numbers, Polars casts one of times to a count of its own unit."""
    for part in jax.tree.leaves(given) if isinstance(given, list | tuple) else [given]:
        if nw.dependencies.is_polars_dataframe(part) and any(t.is_temporal() for t in part.dtypes):
            raise TypeError(_WHY_NO_TIMES)


def objects_as_floats(array: np.ndarray) -> np.ndarray:
    """An array of objects or text as numbers, with NaN for its nulls."""
    if array.dtype.kind in "mM":
        raise TypeError(_WHY_NO_TIMES)
    if array.dtype.kind == "O":
        kinds = set(map(type, array.flat))
        if any(issubclass(kind, _TIMES) for kind in kinds):
            raise TypeError(_WHY_NO_TIMES)
        if any(kind.__name__ == "NAType" for kind in kinds):
            array = np.where(np.vectorize(is_null)(array), np.nan, array)
    return array.astype(float)


def is_null(item: object) -> bool:
    """Whether an object is None, NaN, NaT or pandas' NA, which has no truth value."""
    return item is None or type(item).__name__ == "NAType" or bool(item != item)
