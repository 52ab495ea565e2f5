"""Which sites of a model's trace make up its likelihood."""

import warnings
from collections.abc import Mapping

import numpy as np
import numpyro.distributions as dist

from numpyro_nac.workflow._replay import Site, layers


def observed_sites(trace: Mapping[str, Site], warn: bool) -> list[str]:
    """The sites that make up the likelihood. Factors do only where nothing else does."""
    sites = {name: site for name, site in trace.items() if is_term(site)}
    factors = [name for name, site in sites.items() if is_factor(site)]
    observed = [name for name in sites if name not in factors]
    if not observed:
        return [name for name in factors if row_shape(sites[name])]
    plates = {frame for name in observed for frame in sites[name]["cond_indep_stack"]}
    for name in factors:
        if warn and plates.intersection(sites[name]["cond_indep_stack"]):
            warnings.warn(
                f"Factor {name!r} has a term for each row of the data, but factors are left out "
                "of the pointwise log-likelihood. If it is part of the likelihood, move it into "
                "the observed site's distribution before you trust arviz.loo.",
                stacklevel=3,
            )
    return observed


def row_shape(site: Site) -> tuple[int, ...]:
    """The shape of an observed site's log-likelihood."""
    shape = np.shape(site["value"])
    return np.broadcast_shapes(site["fn"].batch_shape, shape[: len(shape) - site["fn"].event_dim])


def is_term(site: Site) -> bool:
    """Whether it is an observed site or a factor."""
    return site["type"] == "sample" and site["is_observed"]


def is_factor(site: Site) -> bool:
    return any(isinstance(fn, dist.Unit) for fn in layers(site["fn"]))
