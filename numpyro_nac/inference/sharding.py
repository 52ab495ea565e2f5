"""Spread a cohort's rows over devices and processes."""

import sys
import warnings
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from numpyro_nac.arrays.labels import Labels, read_labels, refuse_misaligned
from numpyro_nac.kernel.row_blocks import MESH_AXIS


def shard_rows(mesh: Mesh, *, missing: Any = None, **arrays: Any) -> dict[str, jax.Array]:
    """Split arrays by row over a mesh's ``"rows"`` axis, padded with missing rows to fit it.

    Every process passes the same complete arrays and reads only its own part, so they may be memory
    maps. Under ``jax.set_mesh(mesh)``, ``log_prob`` then computes each part where it lies. Start
    each process with ``PYTHONHASHSEED=0``, so that all compile the same program. The results are
    JAX arrays, so they are rounded to float32 unless float64 is enabled.

    Args:
        mesh: A mesh with an axis named ``"rows"``.
        missing: The mask of missing cells, if there are any.
        **arrays: Values, censoring masks and covariates, all with the same rows. Padding is false
            in boolean arrays and in those whose name ends in "censored", and repeats the last row
            in the others. A NumPy masked array may hide only cells that ``missing`` marks.

    Returns:
        The arrays by name, and a ``missing`` that also marks the padding. Pass that to the copula,
        or the padding will count as data.

    Raises:
        ValueError: If the mesh has no ``"rows"`` axis, the arrays' rows differ in number or in
            order, or a masked array hides a cell that is not marked missing.

    Example:
        >>> import jax, numpy as np
        >>> import numpyro_nac as nac
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))
        >>> data = nac.shard_rows(mesh, time=np.ones((5, 2)))
        >>> data["time"].shape, data["missing"].shape
        ((5, 2), (5, 1))
    """
    if MESH_AXIS not in mesh.shape:
        raise ValueError(
            f"The mesh has the axes {mesh.axis_names}. Name one of them {MESH_AXIS!r}."
        )
    # NumPyro sums the ELBO over a set of names, whose order follows the hashes.
    if mesh.is_multi_process and sys.flags.hash_randomization:
        warnings.warn(
            "Processes that hash strings differently can compile different programs, and then "
            "wait for each other forever. Start every process with PYTHONHASHSEED=0.",
            stacklevel=2,
        )
    if missing is not None:
        arrays["missing"] = missing
    given = {name: np.asarray(array) for name, array in arrays.items()}
    lengths = {name: array.shape[:1] for name, array in given.items()}
    if len(set(lengths.values())) != 1 or {(), (0,)} & set(lengths.values()):
        raise ValueError(f"The arrays have the lengths {lengths}. Give them all the same rows.")
    ((count,),) = set(lengths.values())
    refuse_misaligned({name: _labels(array) for name, array in arrays.items()})
    given.setdefault("missing", np.zeros((count, 1), bool))
    for name, array in arrays.items():
        _refuse_lost_mask(name, array, given["missing"])
    total = count + -count % mesh.shape[MESH_AXIS]

    def place(name: str, array: np.ndarray) -> jax.Array:
        """Return one array, padded and spread over the mesh."""

        def read(index: Any) -> np.ndarray:
            """Return the rows that one device holds, with any padding filled in."""
            rows = np.arange(*index[0].indices(total))
            part = array[np.minimum(rows, count - 1)]
            if array.dtype == bool or name == "missing" or name.endswith("censored"):
                part[rows >= count] = name == "missing"
            return part

        sharding = NamedSharding(mesh, PartitionSpec(MESH_AXIS))
        return jax.make_array_from_callback((total, *array.shape[1:]), sharding, read)

    return {name: place(name, array) for name, array in given.items()}


def _labels(table: Any) -> Labels:
    """Return a table's labels by axis. The labels of a one-dimensional Series are its rows'."""
    labels = read_labels(table)
    return {"rows": labels.get("columns", ())} if np.ndim(table) == 1 else labels


def _refuse_lost_mask(name: str, array: Any, missing: np.ndarray) -> None:
    """Raise a ValueError if a masked array hides a cell that ``missing`` does not mark.

    JAX's arrays have no mask, so the hidden values would be used. We cannot add the cells to
    ``missing``, because only the caller knows whether this array holds the outcomes.
    """
    if not np.ma.is_masked(array):
        return
    is_missing = missing != 0
    if is_missing.shape != array.shape:  # a covariate plays no part in a row that is all missing
        is_missing = is_missing.reshape(len(array), -1).all(axis=1)
        is_missing = is_missing.reshape(-1, *(1,) * (array.ndim - 1))
    if (array.mask & ~is_missing).any():
        raise ValueError(
            f"{name} is a masked array, whose mask would be lost. If it holds the outcomes, pass "
            f"missing=np.ma.getmaskarray({name}) too. Otherwise fill it in: {name}.filled(...)."
        )
