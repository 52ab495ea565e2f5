"""Which sites appear in a fit's table, and the label of each line."""

import itertools
from collections.abc import Callable, Collection, Mapping

import numpy as np

from numpyro_nac.inference.model.axes import Axes
from numpyro_nac.inference.model.replay import Arrays, Site
from numpyro_nac.inference.model.sites import observed_sites

_MOST_DERIVED_SHOWN = 30


def shown_sites(params: Arrays, derived: Arrays) -> list[str]:
    """Return the sites that a summary or a table shows, given one value of each.

    A large deterministic site is left out, because it usually has an entry for each row of data.
    """
    return [*params, *(name for name, x in derived.items() if x.size <= _MOST_DERIVED_SHOWN)]


def entry_labels(
    run_model: Callable[[], Mapping[str, Site]], names: Collection[str]
) -> dict[str, list[str]]:
    """Return a label such as "theta[root]" for each entry of these sites, as ``to_arviz`` would.

    Args:
        run_model: Traces the model at fixed values of its parameters.
        names: The sites to label.
    """
    trace = run_model()
    sites = {name: trace[name] for name in [*names, *observed_sites(trace)]}
    shapes = {name: np.shape(site["value"]) for name, site in sites.items()}
    axes = Axes(sites, shapes, None, {}, {}, run_model)
    return {
        name: [
            f"{name}[{', '.join(map(str, index))}]" if index else name
            for index in itertools.product(*(axes.coords[axis] for axis in axes.dims[name]))
        ]
        for name in names
    }
