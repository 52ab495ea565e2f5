"""Check the arguments with which a user asks for a prediction: columns, times and levels."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from numpyro_nac.jax_utils.concrete import AnyArray, as_float_array, is_concrete, keep_concrete
from numpyro_nac.tree import Column, Tree, suggest_name


def column_index(tree: Tree, column: Column, argument: str = "column") -> int:
    """Return the position of a column that is given by its name, or else by that position.

    ``argument`` is what the error messages call it.
    """
    if isinstance(column, bool) or not isinstance(column, str | Integral):
        raise TypeError(f"{argument} is {column!r:.80}. Pass one column's name or index.")
    if column in tree.columns:
        return tree.columns.index(column)
    if isinstance(column, Integral) and -tree.dim <= int(column) < tree.dim:
        return int(column) % tree.dim
    raise ValueError(
        f"{argument} is {column!r}, which is not one of the tree's {tree.dim} columns. "
        f"{suggest_name(column, tree.columns)}"
    )


def terminal_indices(
    tree: Tree, terminal: Iterable[Column] | Column, column: int
) -> tuple[int, ...]:
    """Return the sorted positions of the columns whose events compete with that of ``column``."""
    given: Any = [terminal] if isinstance(terminal, str | Integral) else terminal
    if not isinstance(given, Iterable):
        raise TypeError(
            f"terminal is {terminal!r:.80}. Pass a list of the columns whose events prevent this "
            "one, such as ['death'], or an empty list."
        )
    indices = {column_index(tree, other, "A terminal column") for other in given}
    if column in indices:
        raise ValueError(
            f"Column {tree.columns[column]!r} is also in terminal, but no event comes before "
            "itself. List only the other events that prevent it, or pass an empty list."
        )
    return tuple(sorted(indices))


def refuse_discrete(
    tree: Tree, are_discrete: np.ndarray, columns: Iterable[int], method: str
) -> None:
    """Raise if any of these columns has a discrete margin, which ``method`` does not take."""
    for column in columns:
        if np.broadcast_to(are_discrete, tree.dim)[column]:
            raise ValueError(
                f"Column {tree.columns[column]!r} has a discrete margin, and {method} is for "
                "continuous ones. conditional_survival gives that column's whole distribution, "
                "and sample_conditional its draws."
            )


def read_points(given: ArrayLike, row_shape: tuple[int, ...], argument: str) -> AnyArray:
    """Return the times or levels at which to predict, as an array with them on its last axis.

    Any axes before that one must broadcast to the rows. ``argument`` is the name for messages.
    """
    array = keep_concrete(as_float_array(given, argument))
    sizes = zip(array.shape[-2::-1], row_shape[::-1], strict=False)
    if not 0 < array.ndim <= len(row_shape) + 1 or any(n not in (1, full) for n, full in sizes):
        kind, example = ("probabilities", 0.5) if argument == "q" else ("times", 5.0)
        raise ValueError(
            f"{argument} has the shape {array.shape}, and the rows have {row_shape}. Pass a "
            f"sequence of {kind}, such as [{example}], or an array with such a sequence for each "
            "row."
        )
    if is_concrete(array) and np.isnan(array).any():
        raise ValueError(f"{argument} holds NaN. Pass numbers.")
    return array


def read_levels(q: ArrayLike, row_shape: tuple[int, ...]) -> AnyArray:
    """Read the levels of quantiles as ``read_points`` does, and check that they lie in [0, 1]."""
    levels = read_points(q, row_shape, "q")
    if is_concrete(levels) and (is_outside := (levels < 0) | (levels > 1)).any():
        raise ValueError(f"q holds {levels[is_outside][0]:g}. Pass probabilities, from 0 to 1.")
    return levels
