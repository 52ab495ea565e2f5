"""Run a model from unconstrained parameters, and choose where a search for them starts.

For maximum likelihood, every latent site and every ``param`` site is a parameter. Its *free* value
is the unconstrained array that a bijection maps onto the site's support.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import init_to_feasible, init_to_median

from numpyro_nac.inference.mle.reparam import HiddenPriors
from numpyro_nac.inference.mle.supports import entry_bounds, onto_support
from numpyro_nac.inference.model.replay import (
    Arrays,
    Program,
    Site,
    is_latent,
    layers,
    value_shape,
)
from numpyro_nac.inference.model.scans import is_from_control_flow, scan_step
from numpyro_nac.inference.model.sites import is_imputed, stand_in
from numpyro_nac.jax_utils.concrete import as_float_array
from numpyro_nac.jax_utils.eager import jit_for

_PRIOR_DRAWS = 201  # for a prior's median; odd, so that it is one of the draws


# These two classes travel in a site's "intermediates", which ``scan`` stacks along with its value.
class _Start(NamedTuple):
    """A site's free value at the start, and whether it gives the value that was wanted."""

    free: jax.Array
    is_inside: jax.Array


class Bounds(NamedTuple):
    """The lower and the upper bound of each of a site's entries, stacked on a last axis."""

    ends: jax.Array


def trace_parameters(program: Program, value: Callable[[Site], jax.Array]) -> dict[str, Site]:
    """Run the model and return its sites, calling ``value(site)`` for each parameter's value.

    A latent site with a ``Delta`` distribution is a constant, and not a parameter.
    """

    def of_latent(site: Site) -> jax.Array | None:
        is_constant = any(isinstance(fn, dist.Delta) for fn in layers(site["fn"]))
        return None if is_constant else value(site)

    def of_param(site: Site) -> jax.Array | None:
        return value(site) if site["type"] == "param" and site["value"] is None else None

    model = handlers.substitute(program.fn, substitute_fn=of_param)
    return replace(program, fn=model, in_data_order=True).trace(of_latent)


def trace_free(
    program: Program, by_site: Mapping[str, jax.Array], with_bounds: bool = False
) -> dict[str, Site]:
    """Run the model at these free values of its parameters, and return its sites.

    With ``with_bounds``, each parameter's site has its ``Bounds`` under the key "intermediates".
    """

    def value(site: Site) -> jax.Array:
        """Map a parameter's free value onto its support."""
        if site["name"] not in by_site:  # an unused value from obs_mask, or data left out
            return stand_in(site)
        free = by_site[site["name"]]
        if step := scan_step(site):  # a step's support may depend on the steps before it
            free = free[step.position]
        if is_imputed(site) and site["fn"].support.is_discrete:
            return stand_in(site) + (free > 0.5)  # only so as to see whether it is used
        found = onto_support(site)(free)
        if with_bounds:
            site["intermediates"] = Bounds(entry_bounds(site, jnp.shape(found)))
        return found

    return trace_parameters(program, value)


def first_guess(program: Program, init_values: Mapping[str, Any]) -> Arrays:
    """Return each parameter's free value at the start of a search, from one compiled run.

    It comes from ``init_values`` if that names the site, and otherwise from the prior's median or
    the initial value of a ``param``. This also refuses the models that ``fit_mle`` cannot fit.
    """
    names: list[str] = []

    def first_value(site: Site) -> jax.Array:
        free, is_inside, value = _start(site, init_values)
        site["intermediates"] = _Start(free, is_inside)
        return value

    def run() -> list[_Start]:
        """Run the model once, list its parameters in ``names``, and return their starts."""
        priors = HiddenPriors()
        # Unlike other handlers, substitute also sees the sites inside scan as they are made.
        watched = handlers.substitute(program.fn, substitute_fn=priors.watch)
        sites = trace_parameters(replace(program, fn=watched), first_value)
        priors.refuse()
        _refuse_params_in_scan(sites)
        names.extend(n for n, site in sites.items() if _is_free(site))
        return [sites[name]["intermediates"] for name in names]

    found = jax.device_get(jit_for(0, run)())
    for name, (_, is_inside) in zip(names, found, strict=True):
        if name in init_values and not is_inside.all():
            raise ValueError(
                f"init_values[{name!r}] is not strictly inside that site's support. Move it "
                "off the boundary; under a nesting prior, a child must exceed its parent."
            )
    return {name: free for name, (free, _) in zip(names, found, strict=True)}


def _start(site: Site, init_values: Mapping[str, Any]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Choose one parameter's starting value.

    Returns:
        The free value; whether that maps to the value that was wanted, which fails on or outside
        the boundary of the support; and the value to which it does map.
    """
    name = site["name"]
    if is_latent(site) and site["fn"].support.is_discrete:
        if is_imputed(site):
            return jnp.zeros(value_shape(site)), jnp.array(True), stand_in(site)
        raise ValueError(
            f"Site {name!r} is discrete and not observed, so it has no gradient. If it is "
            "data, pass it to obs=. Otherwise sum it out, as dist.MixtureSameFamily does."
        )
    transform, value = onto_support(site), _default_value(site)
    if name in init_values:
        given, step = as_float_array(init_values[name], f"init_values[{name!r}]"), scan_step(site)
        shape = (step.length, *value.shape) if step else value.shape
        try:
            value = jnp.broadcast_to(jnp.asarray(given, float), shape)
        except ValueError:
            raise ValueError(
                f"init_values[{name!r}] has the shape {given.shape}, but that site has the "
                f"shape {shape}."
            ) from None
        value = value[step.position] if step else value
    exact = jnp.asarray(transform.inv(value), float)
    free = jnp.where(jnp.isfinite(exact), exact, 0.0)
    reached = transform(free)
    return free, jnp.isfinite(exact).all() & jnp.allclose(reached, value), reached


def _default_value(site: Site) -> jax.Array:
    """Return a start for a site with no ``init_values``: its prior's median, or a param's own."""
    if is_imputed(site):  # as large as the data, and seldom used
        return stand_in(site)
    if is_latent(site):
        try:
            return jnp.asarray(init_to_median(site, _PRIOR_DRAWS), float)
        except (NotImplementedError, ValueError, jax.errors.JAXTypeError):  # it cannot be sampled
            return init_to_feasible(site)
    if not site["args"] or not jax.tree_util.all_leaves([site["args"][0]]):
        raise TypeError(
            f"The initial value of param {site['name']!r} is not an array. fit_mle needs one "
            "array for each parameter."
        )
    return jnp.asarray(site["args"][0], float)


def _is_free(site: Site) -> bool:
    """Say whether ``first_guess`` gave this site a start, which makes it a parameter."""
    return isinstance(site.get("intermediates"), _Start)


def _refuse_params_in_scan(sites: Mapping[str, Site]) -> None:
    """Raise a ValueError for a ``param`` inside ``scan``, which would never leave its start."""
    for name, site in sites.items():
        if site["type"] == "param" and is_from_control_flow(site) and not _is_free(site):
            raise ValueError(
                f"param {name!r} is declared inside scan, where NumPyro cannot change it. Declare "
                "it before the scan."
            )
