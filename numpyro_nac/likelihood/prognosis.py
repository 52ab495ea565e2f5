"""One column's survival function, given all that its row says."""

from numbers import Integral

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.censoring.masks import Cells
from numpyro_nac.jax_utils.concrete import (
    AnyArray,
    array_module,
    as_float_array,
    is_concrete,
    keep_concrete,
)
from numpyro_nac.likelihood.joint import Joint, log_mass
from numpyro_nac.tree import Column, Tree, suggest_name


def column_index(tree: Tree, column: Column) -> int:
    """The position of a column that is given by its name, or else by that position."""
    if isinstance(column, bool) or not isinstance(column, str | Integral):
        raise TypeError(f"column is {column!r:.80}. Pass one column's name or index.")
    if column in tree.columns:
        return tree.columns.index(column)
    if isinstance(column, Integral) and -tree.dim <= int(column) < tree.dim:
        return int(column) % tree.dim
    raise ValueError(
        f"column is {column!r}, which is not one of the tree's {tree.dim} columns. "
        f"{suggest_name(column, tree.columns)}"
    )


def read_times(times: ArrayLike, row_shape: tuple[int, ...]) -> AnyArray:
    """``times`` on a last axis. Any axes before it must broadcast to the rows."""
    array = keep_concrete(as_float_array(times, "times"))
    sizes = zip(array.shape[-2::-1], row_shape[::-1], strict=False)
    if not 0 < array.ndim <= len(row_shape) + 1 or any(n not in (1, full) for n, full in sizes):
        raise ValueError(
            f"times has the shape {array.shape}, and the rows have {row_shape}. Pass a sequence of "
            "times, such as [5.0], or an array with such a sequence for each row."
        )
    if is_concrete(array) and np.isnan(array).any():
        raise ValueError("times holds NaN. Pass numbers.")
    return array


def survival_given_cells(
    joint: Joint,
    cells: Cells,
    column: int,
    times: AnyArray,
    shape: tuple[int, ...],
    most: int | None,
) -> Array:
    """P(X[column] > t | cells) for rows of this shape; NaN in a row that is impossible.

    It is the row's mass with the cell's lower bound raised to t, over the mass as it stands.
    """
    dim, xp = joint.tree.dim, array_module(cells, times)
    lower, upper = (xp.broadcast_to(end, (*shape, dim)) for end in cells[:2])
    times = xp.moveaxis(xp.broadcast_to(times, (*shape, times.shape[-1])), -1, 0)
    start, stop = lower[..., column], upper[..., column]
    is_within = (times > start) & (times < stop)
    raised = xp.concatenate([start[None], xp.where(is_within, times, start)])
    lower = xp.where(np.arange(dim) == column, raised[..., None], lower)
    if not np.broadcast_to(joint.survival, dim)[column]:  # then that bound is the far one
        most = min((most or 0) + 1, dim)
    masses = log_mass(joint, Cells(lower, upper, cells.observed), most)
    ratio = jnp.exp(jnp.where(masses[1:] > masses[0], 0.0, masses[1:] - masses[0]))
    result = jnp.where(is_within, ratio, times < stop)
    return jnp.moveaxis(
        jnp.where(jnp.isfinite(masses[0]) & (times == times), result, jnp.nan), 0, -1
    )
