"""Read and check the censoring arguments of a distribution, and turn them into bounds on cells.

The user describes censoring by up to four boolean masks, the upper ends of intervals, and the times
of delayed entry. ``Censoring`` holds those arguments. Combined with the data, it gives ``Cells``,
which describe every kind of censoring in one way: by a lower and an upper bound.

An array is *concrete* if its numbers can be read now, and *traced* if JAX is only recording
operations on it, as under ``jit``. A fault in concrete input raises an error that names the cell. A
fault in traced input can only make its row's log-likelihood -inf.

A *blank* is an element of an argument that has no value: it is NaN, null, or hidden by the mask of
a NumPy masked array.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from numpyro_nac.arrays.containers import masked_cells
from numpyro_nac.arrays.labels import read_labels, refuse_misaligned, refuse_reordered_table
from numpyro_nac.jax_utils.concrete import (
    AnyArray,
    Mask,
    as_array,
    as_float_array,
    first_index,
    is_concrete,
    keep_concrete,
    where,
)
from numpyro_nac.margins.inspection import interior_point
from numpyro_nac.margins.sides import Survival, by_side
from numpyro_nac.tree import Tree

MASKS = ("right_censored", "left_censored", "interval_censored", "missing")


class Cells(NamedTuple):
    """What is known of each cell, on the data's own scale. The fields broadcast together.

    Where ``observed`` is true, the value is ``lower``, and ``upper`` equals it. Any other cell lies
    in the range (lower, upper], either end of which may be infinite.
    """

    lower: AnyArray
    upper: AnyArray
    observed: Mask


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Censoring:
    """The censoring arguments of ``NestedArchimedean`` as arrays, with None for those not given.

    The last axis of each array broadcasts against the tree's columns.
    """

    right_censored: AnyArray | None = None
    left_censored: AnyArray | None = None
    interval_censored: AnyArray | None = None
    missing: AnyArray | None = None
    upper: AnyArray | None = None
    entry: AnyArray | None = None

    @classmethod
    def from_arguments(cls, tree: Tree, **arguments: Any) -> Censoring:
        """Convert the user's censoring arguments to arrays, and check that they fit the tree.

        This raises an error for a wrong type or last axis, for tables whose labels disagree, and
        for ``upper`` without ``interval_censored`` or the reverse. The contents of the masks are
        checked separately, by ``refuse_bad_masks``.
        """
        arrays = {}
        for name, given in arguments.items():
            if given is None:
                continue
            refuse_reordered_table(given, tree.columns, name)
            array = _as_mask(given, name) if name in MASKS else as_float_array(given, name)
            if array.shape[-1:] not in ((), (1,), (tree.dim,)):
                raise ValueError(
                    f"{name} has the shape {array.shape}, but its last axis must run over the "
                    f"tree's {tree.dim} columns. For one value a row, pass {name}[:, None]."
                )
            arrays[name] = array
        if ("upper" in arrays) != ("interval_censored" in arrays):
            raise ValueError(
                "interval_censored and upper go together, but only one was given. A marked cell "
                "lies in (value, upper], so pass both."
            )
        refuse_misaligned({name: read_labels(arguments[name]) for name in arrays})
        censoring = cls(**arrays)
        for name in ("missing", *MASKS[:-1], "upper", "entry"):
            array = arrays.get(name, 0.0)
            if is_concrete(array) and np.isnan(array).any():
                censoring = censoring._without_blanks(tree, name, arguments[name])
        return censoring

    @classmethod
    def ahead_of_value(cls, tree: Tree, **arguments: Any) -> tuple[Censoring, dict[str, Any]]:
        """Build the censoring for a distribution's constructor, which has not seen the data yet.

        If the data are a NumPy masked array, then a mask that is computed from them, such as
        ``value > 5``, is blank in the same cells. So unlike ``from_arguments``, this method
        provisionally marks such cells as missing.

        Returns:
            The censoring, and a dict that gives the blank cells of each argument that has any. Once
            the data arrive, the caller must check that they hide those cells too.
        """
        blanks: dict[str, Mask] = {n: masked_cells(arguments[n]) for n in (*MASKS[:-1], "entry")}
        blanks = {name: cells for name, cells in blanks.items() if cells.any()}
        if blanks:
            stated = cls.from_arguments(tree, missing=arguments["missing"])
            shapes = [getattr(stated.missing, "shape", ()), *(x.shape for x in blanks.values())]
            if is_concrete(stated) and _broadcasts(tree, shapes):
                blanks = {name: cells & ~stated.mask("missing") for name, cells in blanks.items()}
                refuse_misaligned({name: read_labels(x) for name, x in arguments.items()})
                is_blank = reduce(np.logical_or, blanks.values())
                missing = stated.with_missing(tree, is_blank).missing
                return cls.from_arguments(tree, **arguments | {"missing": missing}), blanks
        return cls.from_arguments(tree, **arguments), {}

    def _without_blanks(self, tree: Tree, name: str, given: Any) -> Censoring:
        """Return a copy in which the harmless blanks of the argument ``name`` are filled in.

        A blank is harmless in a cell where the argument plays no part: a missing cell, or for
        ``upper`` a cell that is no interval. ``given`` is the argument as the user passed it. If it
        is a masked array that hides a cell which does matter, this raises a ValueError.
        """
        array = getattr(self, name)
        if name == "missing":  # np.isnan of a masked array is masked too, over data that agree
            is_unused = np.ma.isMaskedArray(given) and given.data == 1
        else:
            is_unused = ~self.mask("interval_censored") if name == "upper" else self.mask("missing")
        try:
            np.broadcast_shapes(array.shape, np.shape(is_unused))
        except ValueError:
            return self  # the caller refuses rows that disagree
        is_masked = masked_cells(given)
        if is_masked.any():
            refuse_blank(tree, name, where(is_unused, False, is_masked))
        if name not in MASKS:
            return self
        return replace(self, **{name: where(np.isnan(array) & is_unused, name == "missing", array)})

    def batch_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of the row axes of each argument that was given, by its name."""
        return {name: a.shape[:-1] for name, a in vars(self).items() if a is not None}

    def with_missing(self, tree: Tree, is_masked: Mask) -> Censoring:
        """Return a copy that also marks as missing the cells that a masked array of data hides.

        A hidden cell that is also marked as censored is ambiguous, and raises a ValueError.
        """
        for name in MASKS[:-1]:
            if cell := find_cell(tree, is_masked & self.mask(name)):
                raise ValueError(
                    f"value is masked in {cell}, which is also {name}, so its bound may or may not "
                    f"count. Pass value.data if it does, or clear {name} there if it is missing."
                )
        given = np.False_ if self.missing is None else self.missing
        return replace(self, missing=where(is_masked, True, given))

    def mask(self, name: str) -> Any:
        """Return the mask of this name as booleans, or a single False if it was not given."""
        array = getattr(self, name)
        return np.False_ if array is None else keep_concrete(array) != 0

    def refuse_bad_masks(self, tree: Tree) -> None:
        """Raise a ValueError if a concrete mask is not boolean, or if a cell has two masks set."""
        given = {n: a for n in MASKS if (a := getattr(self, n)) is not None and is_concrete(a)}
        for name, array in given.items():
            if cell := find_cell(tree, _is_not_binary(np.asarray(array)), array):
                raise ValueError(
                    f"{name} is {cell.values[0]} in {cell}, but a mask holds booleans or 0 and 1. "
                    + _advice_on_codes(np.asarray(array), name)
                )
        for first, second in combinations(given, 2):
            if cell := find_cell(tree, self.mask(first) & self.mask(second)):
                raise ValueError(
                    f"Both {first} and {second} are set in {cell}. A cell takes one mask, so "
                    f"clear one of them there, as in {first} & ~{second}."
                )

    def has_bad_masks(self) -> Mask:
        """Mark the cells in which a mask is neither 0 nor 1, or in which two masks are set.

        These are the faults that ``refuse_bad_masks`` reports. This method raises no error, so it
        also works on traced masks.
        """
        given = [name for name in MASKS if getattr(self, name) is not None]
        is_bad: Mask = np.False_
        for name in given:
            if getattr(self, name).dtype != bool:
                is_bad = is_bad | _is_not_binary(keep_concrete(getattr(self, name)))
        for first, second in combinations(given, 2):
            is_bad = is_bad | (self.mask(first) & self.mask(second))
        return is_bad

    def cells(self, value: ArrayLike) -> Cells:
        """Combine the data with the masks, and return each cell's lower and upper bound.

        With delayed entry, a left-censored or missing cell is bounded below by its entry.
        """
        right, left, interval, missing = map(self.mask, MASKS)
        lower = where(left | missing, -np.inf if self.entry is None else self.floor(), value)
        upper = where(right | missing, np.inf, value)
        if self.upper is not None:
            upper = where(interval, self.upper, upper)
        return Cells(lower, upper, ~(right | left | interval | missing))

    def floor(self) -> AnyArray:
        """Return each cell's left-truncation point, for a censoring that has an ``entry``.

        That point is the cell's entry. A missing cell whose entry is NaN gets -inf.
        """
        entry = keep_concrete(self.entry)
        return where(self.mask("missing") & (entry != entry), -np.inf, entry)

    def has_far_entry(self, survival: Survival) -> bool:
        """Return whether there is an entry that may make a cell two-sided.

        An entry is a lower bound on X. That is the near side of a column with ``survival=True``,
        and the far side of any other column.
        """
        return self.entry is not None and survival is not True

    def example(self, low: AnyArray | float, high: AnyArray | float) -> AnyArray | None:
        """Return values that lie above each entry and below each interval's upper end.

        NumPyro asks a support for such a feasible point. ``low`` and ``high`` are the ends of the
        margins' support. The result is None if neither an entry nor an interval restricts it.
        """
        if self.entry is not None:
            low = where(self.floor() > low, self.floor(), low)
        if self.upper is not None:
            upper = keep_concrete(self.upper)
            high = where(self.mask("interval_censored") & (upper < high), upper, high)
        return None if self.entry is None and self.upper is None else interior_point(low, high)

    def may_be_two_sided(self, survival: Survival, high: ArrayLike = np.inf) -> Any:
        """Mark the cells that the masks could make two-sided, whatever the data turn out to be.

        A distribution counts these cells when it is built, to bound the work that a row needs.
        ``high`` is the upper end of the margins' support. With ``survival=True``, an interval that
        reaches that end is merely right-censored, and is not marked.
        """
        right, left, interval, missing = map(self.mask, MASKS)
        if self.has_far_entry(survival):
            right = right | left | missing
        if self.upper is not None and survival is not False and is_concrete(self.upper):
            top = keep_concrete(high) if is_concrete(high) else np.inf
            interval = interval & by_side(survival, np.asarray(self.upper) < top, np.True_)
        return by_side(survival, left, right) | interval


class FoundCell(NamedTuple):
    """A faulty cell, ready to be named in an error message.

    Attributes:
        place: Where the cell is, such as "column 'a' of row 3". It is also the object's ``str``.
        values: The cell's element in each of the arrays that were passed to ``find_cell``.
    """

    place: str
    values: list[Any]

    def __str__(self) -> str:
        return self.place


def find_cell(tree: Tree, mask: ArrayLike, *arrays: ArrayLike) -> FoundCell | None:
    """Return the first cell in which ``mask`` is true, for use in an error message.

    The result is None if there is no such cell, or if the mask or any of ``arrays`` is traced. The
    arrays need their own test, because under ``grad`` a comparison is concrete even though the
    numbers that it compares are not.
    """
    if not (is_concrete(mask, arrays) and np.any(mask)):
        return None
    mask, _, *full = np.broadcast_arrays(mask, np.empty(tree.dim), *arrays)
    index = first_index(mask) or ()
    row = f" of row {', '.join(map(str, index[:-1]))}" if index[:-1] else ""
    others = f" (and {mask.sum() - 1} more)" if mask.sum() > 1 else ""
    return FoundCell(f"column {tree.columns[index[-1]]!r}{row}{others}", [a[index] for a in full])


def refuse_blank(tree: Tree, name: str, is_needed: Mask) -> None:
    """Raise a ValueError if the argument ``name`` is blank in a cell where its value is needed.

    ``is_needed`` marks the cells that are both blank and needed.
    """
    if cell := find_cell(tree, is_needed):
        raise ValueError(
            f"{name} is masked in {cell}, where it is needed. Pass {name}.filled(...), or "
            "mark the cell as missing in a plain array."
        )


def _broadcasts(tree: Tree, shapes: list[tuple[int, ...]]) -> bool:
    """Return whether these shapes broadcast together, with the tree's columns on the last axis."""
    try:
        return np.broadcast_shapes((tree.dim,), *shapes)[-1] == tree.dim
    except ValueError:
        return False


def _is_not_binary(array: AnyArray) -> Mask:
    """Mark the elements that are neither 0 nor 1."""
    return (array != 0) & (array != 1)


def _advice_on_codes(mask: np.ndarray, name: str) -> str:
    """Return a sentence of advice for a user who passed numeric codes in place of a boolean mask.

    It recognises two common slips: ``~`` applied to integers, and R's status codes of 1 and 2.
    """
    codes = set(np.unique(mask[~np.isnan(mask)]).tolist())
    flipped = ~np.array([0, 1], mask.dtype if mask.dtype.kind == "u" else int)
    if codes <= set(flipped.tolist()):
        return (
            f"On whole numbers, ~ turns 0 into {flipped[0]} and 1 into {flipped[1]}. If you passed "
            "~event for a column of 0 and 1, pass event == 0."
        )
    if 2 in codes and codes <= {1, 2} and name == "right_censored":
        return "If this is a status coded as in R (1 censored, 2 event), pass status == 1."
    return f"Pass a comparison that is true where the cell is {name.replace('_', '-')}."


def _as_mask(given: object, name: str) -> AnyArray:
    """Convert the user's mask to a boolean or numeric array, and raise a TypeError for text.

    Codes other than 0 and 1 are kept, so that a later check can say what is wrong with them.
    """
    try:
        array = as_array(given)
    except TypeError as error:
        raise TypeError(f"{name} must be an array of booleans: {error}") from None
    if array.dtype.kind in "US":
        raise TypeError(
            f"{name} holds text, such as {array.flat[0]!s:.40}. Pass booleans, true where the "
            f"cell is {name.replace('_', '-')}."
        )
    return array if array.dtype.kind in "biuf" else as_float_array(array, name)
