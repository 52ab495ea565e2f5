"""The object that ``from_frame`` returns, and its arrays, which remember their columns' names."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from numpyro_nac.data.frames.censoring_columns import Masks, is_observed
from numpyro_nac.data.frames.table import listed
from numpyro_nac.data.frames.table_layout import Outcomes
from numpyro_nac.tree import Tree


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FrameData:
    """A table as arrays, with a row for each id or cluster and a column for each outcome.

    ``data[rows]`` selects rows by a slice, by positions or by a boolean mask.

    Attributes:
        value: ``(n, d)`` floats, NaN where missing.
        masks: ``(n, d)`` arrays by the names of ``NestedArchimedean``'s keywords. Which of them
            are there depends on ``from_frame``'s arguments, and never on the data.
        columns: The ``d`` outcomes' names.
        id: The ``n`` ids or clusters; the rows' positions if no id was named.
        covariates: ``(n,)`` or ``(n, d)`` arrays by name: floats with NaN where blank, or, for a
            text or categorical column, labels with None. The labels of an ordered column also
            have ``categories`` and ``codes``, and they compare and sort in its order.
        table_rows: ``(n, d)`` integers: the position of each cell's row in the table, as for
            ``iloc``, or -1 where the table has no row for the cell.
        inner_ids: For each name in ``cluster`` after the first, the ``(n, d)`` ids of the cells'
            clusters at that level, with None in the padding.
    """

    value: np.ndarray
    masks: Masks
    columns: Outcomes
    id: np.ndarray
    covariates: dict[str, np.ndarray]
    table_rows: np.ndarray | None = None  # None in a pickle from before it was kept
    inner_ids: dict[str, np.ndarray] = field(default_factory=dict)
    _tree: Tree | None = None

    @property
    def tree(self) -> Tree:
        """The clusters' tree, or the ``Tree`` that was passed, or else a flat one of the columns.

        The clusters' tree has one depth for each name in ``cluster``: the root is the outermost
        cluster, the nodes at depth 1 are its sub-clusters, and so on.
        """
        return self._tree or Tree([], cast(Any, self.columns))

    def __getitem__(self, rows: int | slice | list[int] | np.ndarray) -> FrameData:
        """Return the data of some rows, with the same columns and the same tree."""
        if isinstance(rows, str | tuple):
            raise TypeError(
                f"data[{rows!r}] does not select rows. Pass a slice, positions or a boolean mask; "
                "the arrays are data.value, data.masks and data.covariates."
            )
        kept = np.ravel(np.arange(len(self.id))[rows])
        return replace(
            self,
            value=self.value[kept],
            masks={name: mask[kept] for name, mask in self.masks.items()},
            id=self.id[kept],
            covariates={name: values[kept] for name, values in self.covariates.items()},
            table_rows=None if self.table_rows is None else self.table_rows[kept],
            inner_ids={name: ids[kept] for name, ids in self.inner_ids.items()},
        )

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"inner_ids": {}} | state)
        for array in self.value, *self.masks.values():
            # Older pickles hold their arrays without the names.
            if isinstance(array, NamedArray) and "columns" not in vars(array):
                array.columns = self.columns

    def __repr__(self) -> str:
        kinds = {"observed": is_observed(self.masks)} | self.masks
        fractions = [
            f"{mask.mean():.1%} {name.replace('_', '-')}"
            for name, mask in kinds.items()
            if mask.dtype == bool and mask.any()
        ]
        lines = [
            f"FrameData({len(self.value):,} rows, {len(self.columns):,} columns",
            f"cells: {', '.join(fractions)}",
            f"columns: {listed(self.columns)}",
        ]
        if self.covariates:
            lines.append(f"covariates: {listed([*self.covariates])}")
        return "\n  ".join(lines) + ")"


class NamedArray(np.ndarray):
    """An array that knows its columns' names, so that a tree in another order is refused.

    Selecting rows, copying, casting and pickling keep the names. Anything else drops them, since
    it may move the columns.
    """

    columns: Outcomes | None = None

    def __getitem__(self, key: Any) -> Any:
        part = np.asarray(self)[key]
        return self._like(part) if self.ndim > 1 and _selects_rows(key) else part

    def copy(self, order: Any = "C") -> Any:
        return self._like(np.asarray(self).copy(order))

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return self._like(np.asarray(self).astype(*args, **kwargs))

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def __reduce__(self) -> Any:
        return named, (np.asarray(self), self.columns)

    def _like(self, array: np.ndarray) -> np.ndarray:
        """Return ``array`` with this array's column names, if it has any."""
        return named(array, self.columns) if self.columns else array

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _selects_rows(key: Any) -> bool:
    """Whether an index selects only rows, so that the result keeps all columns in their order.

    It does if it is ``[rows]``, ``[rows, :]`` or ``[rows, ...]``, and is not a mask of cells.
    """
    rows, *rest = key if isinstance(key, tuple) and key else (key,)
    is_full_slice = (x is ... or (isinstance(x, slice) and x == slice(None)) for x in rest)
    return all(is_full_slice) and np.ndim(rows) < 2


def named(array: np.ndarray, columns: Outcomes | None) -> NamedArray:
    """Return a view of an array as a ``NamedArray`` with these column names."""
    view = array.view(NamedArray)
    view.columns = columns
    return view
