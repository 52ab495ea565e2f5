"""The labels of the lines in a maximum-likelihood fit's table."""

import itertools

import numpy as np

from numpyro_nac.fit.axes import Axes
from numpyro_nac.fit.influence import Probe
from numpyro_nac.fit.mle._likelihood import Likelihood
from numpyro_nac.fit.replay import Arrays, count_cells
from numpyro_nac.fit.sites import observed_sites


def entry_labels(likelihood: Likelihood, values: Arrays) -> dict[str, list[str]]:
    """A name for each entry of each site, as ``to_arviz`` would give it."""
    observed = observed_sites(likelihood.sites, warn=False)
    sites = {name: likelihood.sites[name] for name in [*values, *observed]}
    shapes = {name: np.shape(site["value"]) for name, site in sites.items()}
    point = {name: values[name] for name in likelihood.slices}
    probe = Probe(likelihood.trace_with, point, count_cells(likelihood.sites))
    axes = Axes(sites, shapes, observed, None, {}, {}, probe)
    return {
        name: [
            f"{name}[{', '.join(map(str, index))}]" if index else name
            for index in itertools.product(*(axes.coords[axis] for axis in axes.dims[name]))
        ]
        for name in values
    }
