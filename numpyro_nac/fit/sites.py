"""Which sites of a model's trace make up its likelihood."""

import warnings
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_nac.fit.replay import Site, is_latent, layers, unmasked, value_shape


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


def prior_sites(trace: Mapping[str, Site], observed: Collection[str]) -> list[str]:
    """The latent sites that have a density, and the factors outside the data's plates."""
    plates = {frame for name in observed for frame in trace[name]["cond_indep_stack"]}

    def is_prior(site: Site) -> bool:
        if is_latent(site):
            return not is_imputed(site)
        return is_term(site) and is_factor(site) and not plates & set(site["cond_indep_stack"])

    found = (name for name, site in trace.items() if name not in observed and is_prior(site))
    return [name for name in found if has_data(trace[name]).any()]


def row_shape(site: Site) -> tuple[int, ...]:
    """The shape of an observed site's log-likelihood."""
    shape = np.shape(site["value"])
    return np.broadcast_shapes(site["fn"].batch_shape, shape[: len(shape) - site["fn"].event_dim])


def is_term(site: Site) -> bool:
    """Whether it is an observed site or a factor."""
    return site["type"] == "sample" and site["is_observed"]


def has_data(site: Site) -> np.ndarray:
    """Over the batch of an observed site's innermost distribution: true where there is a term."""
    *_, base = layers(site["fn"])
    shape = np.shape(site["value"])
    return unmasked(site["fn"], site["value"]) & np.ones(
        shape[: max(len(shape) - base.event_dim, 0)], bool
    )


def is_derived(site: Site) -> bool:
    """Whether it is a deterministic site that holds one array."""
    return site["type"] == "deterministic" and jax.tree_util.all_leaves([site["value"]])


def is_imputed(site: Site) -> bool:
    """Whether it is the latent site that ``obs_mask`` adds, to fill the cells without data."""
    is_named = is_latent(site) and site["name"].endswith("_unobserved")
    return is_named and any(isinstance(fn, dist.MaskedDistribution) for fn in layers(site["fn"]))


def stand_in(site: Site) -> jax.Array:
    """Some value that a sample site may take."""
    fn = site["fn"]
    value = fn.support.feasible_like(jnp.zeros(value_shape(site)))
    return jnp.asarray(value, int if fn.support.is_discrete else float)


def is_factor(site: Site) -> bool:
    return any(isinstance(fn, dist.Unit) for fn in layers(site["fn"]))
