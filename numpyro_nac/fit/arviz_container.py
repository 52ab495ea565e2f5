"""Arrays and their axes as an ``InferenceData`` of ArviZ 0.x, or a ``DataTree`` of 1.x."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpyro

from numpyro_nac.fit.axes import Axes
from numpyro_nac.fit.replay import Arrays, Site
from numpyro_nac.fit.sites import has_data, row_shape


def as_container(
    values: Arrays,
    stats: Arrays,
    pointwise: Arrays,
    data: Arrays,
    axes: Axes,
    sites: Mapping[str, Site],
) -> Any:
    """The posterior, the sampler's statistics, the log-likelihood and the observed values.

    Each group is made by itself. ArviZ's ``from_dict`` gives all groups the same labels, but here
    the last two lack the masked rows.
    """
    import arviz  # slow to import, and some versions print a notice

    is_old = arviz.__version__.startswith("0.")
    library, leading = (
        ("library", "default_dims") if is_old else ("inference_library", "sample_dims")
    )

    def dataset(
        arrays: Arrays, dims: dict[str, list[str]], coords: Arrays, first: list[str]
    ) -> Any:
        return arviz.dict_to_dataset(
            {axes.names[name]: x for name, x in arrays.items()},
            dims={
                axes.names[name]: dims[name][: x.ndim - len(first)] for name, x in arrays.items()
            },
            coords=coords,
            **{library: numpyro, leading: first},
        )

    order, misread = _summary_order(values, axes)
    values = {name: values[name] for name in order}
    if misread and not is_old:
        warnings.warn(
            f"az.summary of ArviZ 1.3 prints the values of {', '.join(map(repr, misread))} against "
            "the wrong labels, because of the axes that other sites share. The data are right: "
            "summarise one site at a time, with var_names.",
            stacklevel=3,
        )
    row_dims, row_coords = _drop_masked(pointwise, data, axes, sites)
    groups = {
        "posterior": dataset(values, axes.dims, axes.coords, ["chain", "draw"]),
        "sample_stats": arviz.dict_to_dataset(
            stats, **{library: numpyro, leading: ["chain", "draw"]}
        ),
        "log_likelihood": dataset(pointwise, row_dims, row_coords, ["chain", "draw"]),
        "observed_data": dataset(data, row_dims, row_coords, []),
    }
    groups = {name: group for name, group in groups.items() if group.data_vars}
    if is_old:
        return arviz.InferenceData(**groups)
    container = arviz.from_dict({})
    for name, group in groups.items():
        container[name] = group
    return container


def _drop_masked(
    pointwise: Arrays, data: Arrays, axes: Axes, sites: Mapping[str, Site]
) -> tuple[dict[str, list[str]], Arrays]:
    """Remove masked rows in place, and return the axes and labels of what is left.

    Left in as zeros, they would count as observations, and ArviZ 1.x's LOO would raise.
    """
    dims, coords = dict(axes.dims), dict(axes.coords)
    observed = list({**pointwise, **data})
    for name in observed:
        cells, rows = has_data(sites[name]), row_shape(sites[name])
        keep = np.array(cells.any(axis=tuple(range(len(rows), cells.ndim))))
        if name in pointwise:  # a mask may change from draw to draw
            keep[~keep] = ~np.isclose(pointwise[name][:, :, ~keep], 0).all(axis=(0, 1))
        if keep.all():
            continue
        for group, index in ((pointwise, np.s_[:, :, keep]), (data, keep)):
            if name in group and keep.any():
                group[name] = group[name][index]
            else:
                group.pop(name, None)
        labels = np.flatnonzero(keep)
        axis = f"{axes.names[name]}_cell"
        if keep.ndim == 1:
            axis = axes.dims[name][0]
            labels = axes.coords[axis][keep]
            if sum(axis in axes.dims[other] for other in observed) > 1:
                axis = f"{axes.names[name]}_{axis}"
        dims[name], coords[axis] = [axis, *dims[name][keep.ndim :]], labels
    return dims, coords


def _summary_order(values: Arrays, axes: Axes) -> tuple[list[str], list[str]]:
    """The sites in an order that ArviZ 1.3's summary labels rightly, and those that it cannot.

    It lays out every site's values by the order in which their axes first appear in the data set,
    but its labels by the site's own order. So the two must agree.
    """
    long = {name: [a for a in axes.dims[name] if len(axes.coords[a]) > 1] for name in values}

    def misread(order: list[str]) -> list[str]:
        seen = list(dict.fromkeys(axis for name in order for axis in long[name]))
        shown = {name: [axis for axis in seen if axis in own] for name, own in long.items()}
        return [name for name, own in long.items() if shown[name] != own[: len(shown[name])]]

    order: list[str] = []
    rest = list(values) if misread(list(values)) else []
    while rest:
        order.append(min(rest, key=lambda name: len(misread([*order, name]))))
        rest.remove(order[-1])
    return order or list(values), misread(order)
