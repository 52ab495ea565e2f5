"""Read an array of (rows, columns) and its masks, where there is no distribution to do it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from numpyro_nac.censoring import Censoring, find_cell, refuse_reordered_table
from numpyro_nac.concrete import as_float_array
from numpyro_nac.tree import Column, Tree
from numpyro_nac.values import UNMARKED_NAN


def read_array(
    table: Any, columns: Iterable[Column] | None, masks: Mapping[str, Any]
) -> tuple[Tree, np.ndarray, Censoring]:
    """A flat tree of the columns, the values, and their checked masks."""
    value = np.asarray(as_float_array(table, "value"), float)
    if value.ndim != 2 or value.size == 0:
        raise ValueError(f"value has the shape {value.shape}. Pass an array of (rows, columns).")
    if columns is None:
        columns = getattr(table, "columns", None)
    tree = Tree([], range(value.shape[1]) if columns is None else columns)
    if tree.dim != value.shape[1]:
        raise ValueError(
            f"columns has {tree.dim} names, but value has {value.shape[1]} columns. Name each once."
        )
    refuse_reordered_table(table, tree, "value")
    censoring = Censoring.from_arguments(tree, **masks)
    for name, shape in censoring.batch_shapes().items():
        if shape not in ((), (1,), value.shape[:1]):
            raise ValueError(
                f"{name} is for rows of shape {shape}, but value has {len(value)} rows. "
                "Give them the same rows."
            )
    censoring.refuse_bad_masks(tree)
    if cell := find_cell(tree, np.isnan(value) & ~censoring.mask("missing")):
        raise ValueError(UNMARKED_NAN.format(cell=cell))
    return tree, value, censoring
