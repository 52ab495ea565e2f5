"""A model's latent and ``param`` sites as free numbers, and where a search for them starts."""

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


# Only in a site's "intermediates" does anything but its value come out of ``scan``.
class _Start(NamedTuple):
    free: jax.Array
    is_inside: jax.Array


class Bounds(NamedTuple):
    ends: jax.Array


def trace_parameters(program: Program, value: Callable[[Site], jax.Array]) -> dict[str, Site]:
    """The model's sites, where ``value`` gives each one that is a parameter."""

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
    """The model's sites, given each parameter's free numbers. Each may also note its ``Bounds``."""

    def value(site: Site) -> jax.Array:
        if site["name"] not in by_site:  # an idle filler of obs_mask, or data that were left out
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
    """Each parameter's free numbers at the start, from one compiled run of the model."""
    names: list[str] = []

    def first_value(site: Site) -> jax.Array:
        free, is_inside, value = _start(site, init_values)
        site["intermediates"] = _Start(free, is_inside)
        return value

    def run() -> list[_Start]:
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
    """A site's free numbers, whether they give the value that was wanted, and what they give."""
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
    """The prior's median, or the initial value of a ``param``."""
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
    return isinstance(site.get("intermediates"), _Start)


def _refuse_params_in_scan(sites: Mapping[str, Site]) -> None:
    for name, site in sites.items():
        if site["type"] == "param" and is_from_control_flow(site) and not _is_free(site):
            raise ValueError(
                f"param {name!r} is declared inside scan, where NumPyro cannot change it. Declare "
                "it before the scan."
            )
