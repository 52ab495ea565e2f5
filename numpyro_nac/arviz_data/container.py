"""Pack arrays and their axes into an ``InferenceData`` of ArviZ 0.x, or a ``DataTree`` of 1.x."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpyro

from numpyro_nac.arviz_data.predictive_group import Predictive
from numpyro_nac.arviz_data.predictive_layout import arrange_cells
from numpyro_nac.inference.model.axes import Axes
from numpyro_nac.inference.model.replay import Arrays, Site
from numpyro_nac.inference.model.sites import has_data, row_shape
from numpyro_nac.inference.reading.stored import variable_names


class Groups(NamedTuple):
    """The arrays for each of ArviZ's groups. Those that vary by draw start with (chains, draws).

    Attributes:
        values: The latent and deterministic sites.
        stats: The sampler's statistics.
        pointwise: Each observed site's log-likelihood by row.
        log_prior: The log densities of the prior's sites.
        data: The observed values.
        params: The values of the model's ``param`` sites.
        predictive: The replicates of the data, and the indicators of events.
    """

    values: Arrays
    stats: Arrays
    pointwise: Arrays
    log_prior: Arrays
    data: Arrays
    params: Arrays
    predictive: Predictive


def as_container(
    arrays: Groups, axes: Axes, sites: Mapping[str, Site], attributes: Mapping[str, str]
) -> Any:
    """Return ArviZ's container with each group that is not empty.

    Each group is made by itself. ArviZ's ``from_dict`` gives all groups the same labels, but here
    the groups that describe the data lack the masked rows.

    Args:
        arrays: The contents of the groups.
        axes: The names of the variables, and their axes and labels.
        sites: The sites of one trace of the model, which say which rows are masked.
        attributes: Attributes to set on the posterior group.
    """
    values, stats, pointwise, log_prior, data, params, predictive = arrays
    import arviz  # slow to import, and some versions print a notice
    import xarray

    is_old = arviz.__version__.startswith("0.")
    library, leading = (
        ("library", "default_dims") if is_old else ("inference_library", "sample_dims")
    )

    def dataset(
        arrays: Arrays,
        dims: dict[str, list[str]],
        coords: Arrays,
        first: list[str],
        events: Arrays | None = None,
    ) -> Any:
        """Return one group, whose arrays start with the axes named in ``first``.

        Each of the ``events`` becomes a variable named ``<site>_event``, with its site's axes.
        """
        named = {axes.names[name]: (x, dims[name]) for name, x in arrays.items()}
        for name, x in (events or {}).items():
            variable = f"{axes.names[name]}_event"
            while variable in (*axes.names.values(), *coords):
                variable += "_"
            named[variable] = x, dims[name]
        return arviz.dict_to_dataset(
            {name: x for name, (x, _) in named.items()},
            dims={name: own[: x.ndim - len(first)] for name, (x, own) in named.items()},
            coords=coords,
            **{library: numpyro, leading: first},
        )

    order, misread = _summary_order(values, axes)
    values = {name: values[name] for name in order}
    for name in () if is_old else misread:
        axes.unshare(name)
    replicates, _, replicate_events, data_events = predictive
    by_draw = ["chain", "draw"]
    rows = _drop_masked([pointwise, replicates, replicate_events], [data, data_events], axes, sites)
    names = variable_names(params)
    groups = {
        "posterior": dataset(values, axes.dims, axes.coords, by_draw).assign_attrs(attributes),
        "posterior_predictive": dataset(replicates, *rows, by_draw, replicate_events),
        "sample_stats": arviz.dict_to_dataset(stats, **{library: numpyro, leading: by_draw}),
        "log_likelihood": dataset(pointwise, *rows, by_draw),
        "log_prior": dataset(log_prior, axes.dims, axes.coords, by_draw),
        "observed_data": dataset(data, *rows, [], data_events),
        # Without these, the model could not be run again from the saved file.
        "constant_data": xarray.Dataset(
            {
                names[name]: ([f"{names[name]}_dim_{i}" for i in range(x.ndim)], x)
                for name, x in params.items()
            }
        ),
    }
    groups |= arrange_cells(groups, {axes.names[name]: sites[name] for name in predictive.data})
    groups = {name: group for name, group in groups.items() if group.data_vars}
    if is_old:
        return arviz.InferenceData(**groups)
    container = arviz.from_dict({})
    for name, group in groups.items():
        container[name] = group
    return container


def _drop_masked(
    drawn: list[Arrays], fixed: list[Arrays], axes: Axes, sites: Mapping[str, Site]
) -> tuple[dict[str, list[str]], Arrays]:
    """Remove the masked rows from some groups, in place, and return the new axes and labels.

    If they were left in as zeros, they would count as observations, and ArviZ 1.x's LOO would raise
    an error.

    Args:
        drawn: The groups that vary by draw. The first is the log-likelihood.
        fixed: The groups that do not. The first is the observed data.
        axes: The axes and labels before any row is removed.
        sites: The model's sites, which hold the masks.
    """
    dims, coords = dict(axes.dims), dict(axes.coords)
    pointwise, observed = drawn[0], list({**drawn[0], **fixed[0]})
    for name in observed:
        cells, rows = has_data(sites[name]), row_shape(sites[name])
        keep = np.array(cells.any(axis=tuple(range(len(rows), cells.ndim))))
        if name in pointwise:  # a mask may change from draw to draw, and a factor may add a term
            keep[~keep] = ~np.isclose(pointwise[name][:, :, ~keep], 0).all(axis=(0, 1))
        if keep.all():
            continue
        for group, index in [(x, np.s_[:, :, keep]) for x in drawn] + [(x, (keep,)) for x in fixed]:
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
    """Order the sites so that ArviZ 1.3's summary pairs their values with the right labels.

    That summary lays out each site's values by the order in which their axes first appear in the
    data set, but its labels by the site's own order of axes. So the two orders must agree.

    Returns:
        The sites in the best order that was found, and those for which the two still disagree.
    """
    long = {name: [a for a in axes.dims[name] if len(axes.coords[a]) > 1] for name in values}

    def misread(order: list[str]) -> list[str]:
        """Return the sites that the summary would mislabel if they came in this order."""
        seen = list(dict.fromkeys(axis for name in order for axis in long[name]))
        shown = {name: [axis for axis in seen if axis in own] for name, own in long.items()}
        return [name for name, own in long.items() if shown[name] != own[: len(shown[name])]]

    order: list[str] = []
    rest = list(values) if misread(list(values)) else []
    while rest:
        order.append(min(rest, key=lambda name: len(misread([*order, name]))))
        rest.remove(order[-1])
    return order or list(values), misread(order)
