"""Sort the sites of a model's trace into likelihood, prior and derived quantities.

A *term* is a site that adds a log density without being a parameter: an observed site, or a
``numpyro.factor``. A factor may belong to the likelihood or to the prior, and the functions here
tell which from its plates and its shape.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_nac.inference.model.replay import Site, is_latent, layers, unmasked, value_shape


def observed_sites(trace: Mapping[str, Site]) -> list[str]:
    """Return the names of the sites that make up the likelihood.

    Those are the observed sites. If there are none, they are the factors that have an axis.
    """
    terms = {name: site for name, site in trace.items() if is_term(site)}
    observed = [name for name, site in terms.items() if not is_factor(site)]
    return observed or [name for name, site in terms.items() if row_shape(site)]


def row_factors(trace: Mapping[str, Site], observed: Collection[str]) -> dict[str, str]:
    """Map each factor that adds to the likelihood of each row to the observed site of those rows.

    A factor that is one number, or that has a term for each entry of a parameter, is part of the
    prior, and is left out.

    Raises:
        ValueError: For any other factor, which could be either.
    """

    def plates(site: Site) -> set[str]:
        return {frame.name for frame in site["cond_indep_stack"]}

    def lines_up(factor: Site, other: Site) -> bool:
        """Say whether a factor is in the other site's plates, or has its shape if in no plate."""
        if plates(factor):
            return plates(factor) <= plates(other)
        return row_shape(factor) in (row_shape(other), np.shape(other["value"]))

    found = {}
    parameters = [site for site in trace.values() if is_latent(site) and not is_imputed(site)]
    for name, factor in trace.items():
        if name in observed or not (is_term(factor) and row_shape(factor)):
            continue
        data = [trace[other] for other in observed if lines_up(factor, trace[other])]
        is_of_a_parameter = any(lines_up(factor, site) for site in parameters)
        if is_of_a_parameter and not data:
            continue
        is_clear = len(data) == 1 and plates(factor) and not is_of_a_parameter
        if not is_clear or row_shape(factor) != row_shape(data[0]):
            raise ValueError(
                f"Factor {name!r} has several terms, and the model does not say which rows' "
                "log-likelihood they belong to. If it is a prior, sum it. If it is likelihood, put "
                "it in a plate with one observed site and no latent one, or move it into that "
                "site's distribution. Or pass log_likelihood=False."
            )
        found[name] = data[0]["name"]
    return found


def differing_sites(first: Mapping[str, Site], second: Mapping[str, Site]) -> list[str]:
    """Return the sites whose deterministic value or log density differs between two traces."""

    def results(site: Site) -> list[Any]:
        """Return what a site contributes: its deterministic value, or its density and weights."""
        if site["type"] != "sample":
            return [site["value"] if is_derived(site) else 0.0]
        return [site["fn"].log_prob(site["value"]), 1.0 if site["scale"] is None else site["scale"]]

    is_equal = partial(np.array_equal, equal_nan=True)
    return [n for n in first if not all(map(is_equal, results(first[n]), results(second[n])))]


def prior_sites(trace: Mapping[str, Site], observed: Collection[str]) -> list[str]:
    """Return the names of the sites that make up the prior, given those that are ``observed``.

    They are the latent sites, and the factors outside the data's plates. A site that is masked
    everywhere has no density, and is left out, as is one that ``obs_mask`` adds.
    """
    plates = {frame for name in observed for frame in trace[name]["cond_indep_stack"]}

    def is_prior(site: Site) -> bool:
        if is_latent(site):
            return not is_imputed(site)
        return is_term(site) and is_factor(site) and not plates & set(site["cond_indep_stack"])

    found = (name for name, site in trace.items() if name not in observed and is_prior(site))
    return [name for name in found if has_data(trace[name]).any()]


def row_shape(site: Site) -> tuple[int, ...]:
    """Return the shape of an observed site's log density, which has one entry for each row."""
    shape = np.shape(site["value"])
    return np.broadcast_shapes(site["fn"].batch_shape, shape[: len(shape) - site["fn"].event_dim])


def is_term(site: Site) -> bool:
    """Say whether a site is observed or is a factor."""
    return site["type"] == "sample" and site["is_observed"]


def has_data(site: Site) -> np.ndarray:
    """Return a mask of the rows of an observed site that count in the likelihood.

    This is ``unmasked``, broadcast against the site's value. It runs over the batch of the
    innermost distribution.
    """
    *_, base = layers(site["fn"])
    shape = np.shape(site["value"])
    return unmasked(site["fn"], site["value"]) & np.ones(
        shape[: max(len(shape) - base.event_dim, 0)], bool
    )


def is_derived(site: Site) -> bool:
    """Say whether a site is deterministic and holds one array, as opposed to a dict or a list."""
    if site["type"] != "deterministic" or isinstance(site["value"], str):
        return False
    return jax.tree_util.all_leaves([site["value"]])


def is_imputed(site: Site) -> bool:
    """Say whether a site is the latent one that ``obs_mask`` adds for cells without data."""
    is_named = is_latent(site) and site["name"].endswith("_unobserved")
    return is_named and any(isinstance(fn, dist.MaskedDistribution) for fn in layers(site["fn"]))


def stand_in(site: Site) -> jax.Array:
    """Return an arbitrary value in a sample site's support, for a run in which any will do."""
    fn = site["fn"]
    value = fn.support.feasible_like(jnp.zeros(value_shape(site)))
    return jnp.asarray(value, int if fn.support.is_discrete else float)


def is_factor(site: Site) -> bool:
    """Say whether a sample site was made by ``numpyro.factor``."""
    return any(isinstance(fn, dist.Unit) for fn in layers(site["fn"]))
