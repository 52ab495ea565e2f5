"""Lay out a joint's data and replicates so that ArviZ's predictive checks read them correctly.

ArviZ has no notion of a missing cell: it compares NaN with the replicates, and finds a probability
integral transform of 0. It also tells discrete data from continuous data by the type of the entire
variable.

The private functions here take and return a *pair*: the groups ``observed_data`` and
``posterior_predictive``, which must keep the same layout.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_nac.arviz_data.predictive_group import as_counts
from numpyro_nac.distributions.nested import parts_of
from numpyro_nac.inference.model.replay import Site, components_at

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

_GROUPS = ("observed_data", "posterior_predictive")


def arrange_cells(groups: Mapping[str, Dataset], joints: Mapping[str, Site]) -> dict[str, Dataset]:
    """Return the data and the replicates without missing cells, and with counts as integers.

    Args:
        groups: ArviZ's groups by name, in which a missing cell is NaN.
        joints: The sites of the joints that have replicates, by the names of their variables.
    """
    pair = [groups[name] for name in _GROUPS]
    for name, site in joints.items():
        are_discrete = parts_of(components_at(site)[0]).margins.are_discrete
        are_discrete = np.broadcast_to(are_discrete, pair[0][name].shape[-1])
        if not are_discrete.all():
            for column in np.flatnonzero(are_discrete).tolist():
                pair = _add_discrete_column(pair, name, column)
        if pair[0][name].isnull().any():
            pair = _drop_missing_cells(pair, name, joints)
            if are_discrete.all():
                pair = _assign_counts(pair, name, [group[name] for group in pair])
    return dict(zip(_GROUPS, pair, strict=True))


def _add_discrete_column(pair: list[Dataset], name: str, column: int) -> list[Dataset]:
    """Give a discrete column that sits beside continuous ones an integer variable of its own."""
    axis = pair[0][name].dims[-1]
    own_name = _unused(f"{name}_{pair[0][axis].values[column]}".replace("/", "."), pair[0])
    arrays = [group[name].isel({axis: column}, drop=True) for group in pair]
    is_known = arrays[0].notnull()
    if not is_known.any():
        return pair
    if not is_known.all():
        arrays = [_list_cells(x, is_known, _unused(f"{own_name}_cell", pair[0])) for x in arrays]
    return _assign_counts(pair, own_name, arrays)


def _drop_missing_cells(pair: list[Dataset], name: str, joints: Collection[str]) -> list[Dataset]:
    """Replace a joint's rows and columns by one axis, which lists the cells that are not missing.

    That axis keeps the columns' name, and labels each cell with its column, so that
    ``sel(outcome=...)`` still selects a column.
    """
    data = pair[0][name]
    is_known, axis = data.notnull(), str(data.dims[-1])
    # The indicator of events goes with its joint. It gains a "_" for each name that was taken.
    names = [name] + [
        str(other)
        for other, x in pair[0].items()
        if str(other).rstrip("_") == f"{name}_event" and other not in joints and x.dims == data.dims
    ]
    if any(axis in x.dims for other, x in pair[0].items() if other not in names):
        axis = _unused(f"{name}_{axis}", pair[0])
    result = []
    for group in pair:
        listed = {other: _list_cells(group[other], is_known, axis) for other in names}
        rest = group.drop_vars(names)
        in_use = {dim for x in rest.values() for dim in x.dims}
        result.append(rest.drop_vars(set(data.dims) - in_use, errors="ignore").assign(listed))
    return result


def _list_cells(array: DataArray, is_known: DataArray, axis: str) -> DataArray:
    """Put the known cells on one new axis, which takes its labels from the last of the old ones.

    The labels of any other old axis become a coordinate named ``<axis>_<old axis>``.
    """
    import xarray

    positions = np.nonzero(is_known.values)
    *others, last = (
        (dim, is_known[dim].values[at]) for dim, at in zip(is_known.dims, positions, strict=True)
    )
    leading = array.dims[: array.ndim - is_known.ndim]
    coords: dict[Hashable, Any] = {dim: array[dim] for dim in leading} | {axis: last[1]}
    coords |= {f"{axis}_{dim}": (axis, labels) for dim, labels in others}
    return xarray.DataArray(array.values[..., is_known.values], coords, (*leading, axis))


def _assign_counts(pair: list[Dataset], name: str, arrays: list[DataArray]) -> list[Dataset]:
    """Set a variable in both groups from these arrays, with an integer type if they allow it."""
    counts = as_counts(*(array.values for array in arrays))
    return [
        group.assign({name: array.copy(data=values)})
        for group, array, values in zip(pair, arrays, counts, strict=True)
    ]


def _unused(name: str, group: Dataset) -> str:
    """Return the name, with underscores added until no variable of the group has it."""
    while name in group.variables:
        name += "_"
    return name
