"""Read draws back from ArviZ data, and record in such data how the model was called.

The data are an ``InferenceData`` of ArviZ 0.x or a ``DataTree`` of 1.x, perhaps loaded from netCDF.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_nac.inference.model.call import Call, Name, arguments_by_name, signature_of
from numpyro_nac.inference.model.replay import Arrays, Program

_ARGUMENTS = "model_arguments"  # an attribute of the posterior group


class Stored(NamedTuple):
    """What ArviZ data hold, as arrays under the names that ``variable_names`` gives the sites.

    Attributes:
        draws: The posterior's variables on one leading axis, chain after chain.
        shape: The number of chains, and the number of draws in each.
        stats: The sampler's statistics, in that shape.
        constants: The values of the model's ``param`` sites.
        labels: The labels of each of the posterior's axes.
    """

    draws: Arrays
    shape: tuple[int, int]
    stats: Arrays
    constants: Arrays
    labels: dict[str, tuple[Any, ...]]


def is_arviz(data: object) -> bool:
    """Say whether an object is ArviZ's container or an xarray dataset, without importing either."""
    return isinstance(data, Mapping) and (hasattr(data, "groups") or hasattr(data, "data_vars"))


def read_stored(data: Any) -> Stored:
    """Read ArviZ's container, its posterior group alone, or the result of ``arviz.extract``."""
    posterior = getattr(data, "posterior", data)
    sizes = getattr(posterior, "sizes", {})
    leading = [axis for axis in ("chain", "draw", "sample") if axis in sizes]
    if not leading or not all(sizes[axis] for axis in leading):
        raise ValueError("This ArviZ data has no posterior draws. Pass what to_arviz returned.")
    chains = sizes.get("chain", 1)
    shape = chains, int(np.prod([sizes[axis] for axis in leading])) // chains

    def by_draw(group: Any) -> Arrays:
        """Return a group's variables that vary by draw, with the draws' axes first."""
        varying = {n: x for n, x in group.data_vars.items() if set(leading) <= set(x.dims)}
        return {name: x.transpose(*leading, ...).values for name, x in varying.items()}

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


def call_attributes(model: Program, data: Collection[np.ndarray]) -> dict[str, str]:
    """Describe the model's optional arguments, as attributes that netCDF can store.

    Numbers, strings and None are stored with their values, and other arguments only by name. An
    argument that is one of the observed arrays in ``data``, and None by default, is not listed,
    because new rows may lack it.
    """
    parameters = signature_of(model.fn).parameters
    names, settings = [], {}
    for name, value in arguments_by_name(model.fn, model.args, model.kwargs).items():
        if isinstance(name, int):
            continue
        if name in parameters:
            default = parameters[name].default
            if default is parameters[name].empty or value is default:
                continue
            is_array = isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biuf"
            if default is None and is_array and any(np.array_equal(value, x, True) for x in data):
                continue
        names.append(name)
        if isinstance(value, str | int | float | None):
            settings[name] = value
    return {_ARGUMENTS: json.dumps({"names": names, "settings": settings})}


def stored_call(model: Callable[..., Any], data: Any) -> Call | None:
    """Return the call that ``call_attributes`` recorded in ArviZ data, or None if there is none.

    Arguments that this model does not take are left out.
    """
    text = getattr(getattr(data, "posterior", data), "attrs", {}).get(_ARGUMENTS)
    if text is None:
        return None
    stored, parameters = json.loads(text), signature_of(model).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    names: list[Name] = [name for name in stored["names"] if takes_any or name in parameters]
    return Call(tuple(names), 0, stored["settings"], {})


def variable_names(sites: Collection[str]) -> dict[str, str]:
    """Map each site's name to a distinct variable name that netCDF and xarray accept.

    A slash becomes a dot, and a name that is taken gains underscores.
    """
    names: dict[str, str] = {}
    for site in sites:
        name = site.replace("/", ".")
        while name in ("chain", "draw", *names.values()) or (name != site and name in sites):
            name += "_"
        names[site] = name
    return names
