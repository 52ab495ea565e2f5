"""What a saved fit's file holds.

A file describes the fit's attributes as plain data, apart from the model, which is code. If the
model was a ``functools.partial``, the file also notes the arguments that were bound to it. If it
was a ``Regression``, the file describes all of it but its rows. A posterior's draws and statistics
are stored in the groups in which ArviZ looks for them.
"""

from __future__ import annotations

import os

import numpy as np

from numpyro_nac.inference.reading.stored import variable_names
from numpyro_nac.inference.regression_fits import description_of
from numpyro_nac.inference.saving.netcdf import Variable, write_file
from numpyro_nac.inference.saving.plain_data import (
    describe,
    is_plain_data,
)
from numpyro_nac.inference.saving.without_rows import (
    NO_CALL,
    split_partial,
    without_copied_rows,
)

# For each kind of fit, the netCDF group that holds each of its main attributes.
_GROUPS = {
    "mle": {"params": "estimates", "std_errors": "std_errors"},
    "posterior": {"draws": "posterior", "sample_stats": "sample_stats"},
}


def save_fit(fit: object, path: str | os.PathLike[str]) -> None:
    """Write a fit to a file. This is the body of ``fit.save``."""
    kind = "posterior" if hasattr(fit, "draws") else "mle"
    attributes = without_copied_rows(vars(fit))
    _, bound = split_partial(attributes.pop("model"), attributes.get("_call") or NO_CALL)
    leading = ("chain", "draw") if kind == "posterior" else ()
    for field, group in _GROUPS[kind].items():
        labels = {} if field == "sample_stats" else attributes["_labels"]
        names, arrays = variable_names(attributes[field]), attributes[field]
        attributes[field] = stored = {}
        for site, values in arrays.items():
            axes = _axis_labels(site, np.shape(values)[len(leading) :], labels.get(site, []))
            stored[site] = Variable(np.asarray(values), names[site], group, leading, axes)
    variables: list[Variable] = []
    content = {"kind": kind, "attributes": attributes, "bound": bound}
    if description := description_of(vars(fit)["model"]):
        content["regression"] = description.stored(is_plain_data)
    write_file(path, describe(content, variables), variables)


def _axis_labels(site: str, shape: tuple[int, ...], lines: list[str]) -> list[list[str]]:
    """Return the labels along each axis of a site, or an empty list if they are not known.

    They are read from ``lines``, the site's lines of the fit's table, such as "tau[root]".
    """
    entries = [line[len(site) + 1 : -1].split(", ", len(shape) - 1) for line in lines]
    labels = [list(dict.fromkeys(axis)) for axis in zip(*entries, strict=False)]
    # A label with a comma in it may have been split in the wrong place.
    return labels if tuple(map(len, labels)) == shape else []
