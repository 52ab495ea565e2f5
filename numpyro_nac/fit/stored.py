"""Draws from ArviZ data: an ``InferenceData`` or a ``DataTree``, such as netCDF gives back."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from numpyro_nac.fit.replay import Arrays


class Stored(NamedTuple):
    """Arrays by their variables' names, which are the sites' as ``variable_names`` has them."""

    draws: Arrays
    """On one leading axis, chain after chain."""
    shape: tuple[int, int]
    stats: Arrays
    constants: Arrays
    labels: dict[str, tuple[Any, ...]]


def is_arviz(data: object) -> bool:
    return isinstance(data, Mapping) and (hasattr(data, "groups") or hasattr(data, "data_vars"))


def read_stored(data: Any) -> Stored:
    """From the whole container, from its posterior alone, or from ``arviz.extract``."""
    posterior = getattr(data, "posterior", data)
    sizes = getattr(posterior, "sizes", {})
    leading = [axis for axis in ("chain", "draw", "sample") if axis in sizes]
    if not leading or not all(sizes[axis] for axis in leading):
        raise ValueError("This ArviZ data has no posterior draws. Pass what to_arviz returned.")
    chains = sizes.get("chain", 1)
    shape = chains, int(np.prod([sizes[axis] for axis in leading])) // chains

    def by_draw(group: Any) -> Arrays:
        whole = {n: x for n, x in group.data_vars.items() if set(leading) <= set(x.dims)}
        return {name: x.transpose(*leading, ...).values for name, x in whole.items()}

    draws = {
        name: x.reshape(shape[0] * shape[1], *x.shape[len(leading) :])
        for name, x in by_draw(posterior).items()
    }
    stats = by_draw(data["sample_stats"]) if "sample_stats" in data else {}
    constants = data["constant_data"].data_vars if "constant_data" in data else {}
    return Stored(
        draws,
        shape,
        {name: x for name, x in stats.items() if x.shape == shape},
        {name: x.values for name, x in constants.items()},
        {axis: tuple(x.values.tolist()) for axis, x in posterior.coords.items() if x.ndim == 1},
    )


def variable_names(sites: Collection[str]) -> dict[str, str]:
    """Names that netCDF and xarray accept."""
    names: dict[str, str] = {}
    for site in sites:
        name = site.replace("/", ".")
        while name in ("chain", "draw", *names.values()) or (name != site and name in sites):
            name += "_"
        names[site] = name
    return names
