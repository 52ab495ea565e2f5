"""The labels of the lines in a maximum-likelihood fit's table."""

import itertools

import numpy as np

from numpyro_nac.inference.mle.likelihood import Likelihood
from numpyro_nac.inference.model.axes import Axes
from numpyro_nac.inference.model.replay import Arrays
from numpyro_nac.inference.model.sites import observed_sites


def entry_labels(likelihood: Likelihood, values: Arrays) -> dict[str, list[str]]:
    """A name for each entry of each site, as ``to_arviz`` would give it."""
    trace = likelihood.trace_with(values)
    sites = {name: trace[name] for name in [*values, *observed_sites(trace)]}
    shapes = {name: np.shape(site["value"]) for name, site in sites.items()}
    axes = Axes(sites, shapes, None, {}, {}, lambda: likelihood.trace_with(values))
    return {
        name: [
            f"{name}[{', '.join(map(str, index))}]" if index else name
            for index in itertools.product(*(axes.coords[axis] for axis in axes.dims[name]))
        ]
        for name in values
    }
