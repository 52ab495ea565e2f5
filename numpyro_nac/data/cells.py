"""Read an array of (rows, columns) and its masks, where there is no distribution to do it."""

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
    """A flat tree of the columns, the values, and their checked masks."""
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
    censoring = Censoring.from_arguments(tree, **masks)
    for name, shape in censoring.batch_shapes().items():
        if shape not in ((), (1,), (rows,)):
            raise ValueError(
                f"{name} is for rows of shape {shape}, but value has {rows} rows. "
                "Give them the same rows."
            )
    return censoring
