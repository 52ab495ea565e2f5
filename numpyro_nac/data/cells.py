"""Read and check an array of data and its masks, for functions that take no distribution.

``empirical_tau``, ``suggest_tree`` and ``pseudo_observations`` accept the same masks and containers
as ``NestedArchimedean``, and this module gives them the same checks.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from numpyro_nac.arrays.containers import masked_cells
from numpyro_nac.arrays.labels import read_labels, refuse_misaligned, refuse_reordered_table
from numpyro_nac.censoring.masks import Censoring, find_cell
from numpyro_nac.censoring.values import UNMARKED_NAN
from numpyro_nac.jax_utils.concrete import as_float_array
from numpyro_nac.tree import Column, Tree


def read_array(
    table: object, columns: Iterable[Column] | None, masks: Mapping[str, Any]
) -> tuple[Tree, np.ndarray, Censoring]:
    """Convert a user's data and masks to NumPy, and raise if they are inconsistent.

    Args:
        table: The values, shaped (rows, columns). A masked array's masked cells become missing.
        columns: The columns' names. By default they are a data frame's own, or else positions.
        masks: ``NestedArchimedean``'s keywords for censoring, each of which may be None.

    Returns:
        A flat tree that names the columns in messages, the values as floats, and the checked masks.
    """
    value = np.asarray(as_float_array(table, "value"), float)
    if value.ndim != 2 or value.size == 0:
        raise ValueError(f"value has the shape {value.shape}. Pass an array of (rows, columns).")
    if columns is None:
        columns = getattr(table, "column_names", getattr(table, "columns", None))  # pyarrow first
    tree = Tree([], range(value.shape[1]) if columns is None else columns)
    if tree.dim != value.shape[1]:
        raise ValueError(
            f"columns has {tree.dim} names, but value has {value.shape[1]} columns. Name each once."
        )
    refuse_reordered_table(table, tree.columns, "value")
    refuse_misaligned({name: read_labels(x) for name, x in {"value": table, **masks}.items()})
    if (is_masked := masked_cells(table)).any():
        # Marked first, since a mask made from a masked array, as by value > 5, is masked there too.
        stated = _read_masks(tree, len(value), {"missing": masks.get("missing")})
        masks = {**masks, "missing": stated.with_missing(tree, is_masked).missing}
    censoring = _read_masks(tree, len(value), masks)
    if is_masked.any():
        censoring = censoring.with_missing(tree, is_masked)  # refuses those that are also censored
    censoring.refuse_bad_masks(tree)
    if cell := find_cell(tree, np.isnan(value) & ~censoring.mask("missing")):
        raise ValueError(UNMARKED_NAN.format(cell=cell))
    return tree, value, censoring


def _read_masks(tree: Tree, rows: int, masks: Mapping[str, Any]) -> Censoring:
    """Convert the masks to a ``Censoring``, and raise if one has another number of rows."""
    censoring = Censoring.from_arguments(tree, **masks)
    for name, shape in censoring.batch_shapes().items():
        if shape not in ((), (1,), (rows,)):
            raise ValueError(
                f"{name} is for rows of shape {shape}, but value has {rows} rows. "
                "Give them the same rows."
            )
    return censoring
