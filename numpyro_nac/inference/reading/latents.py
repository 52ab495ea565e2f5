"""Match a fit's draws of its latent sites to the rows that the model is now given.

The rows may be new ones. A latent site with a value for each row then has no draws, or draws that
belong to other rows. This module finds out whether such a site matters to the joint distribution,
and whether it may be drawn from its prior. It also recognises data that are themselves latent.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.ops.provenance import eval_provenance

from numpyro_nac.inference.model.replay import Site, is_joint, is_latent, layers
from numpyro_nac.inference.model.scans import scan_step
from numpyro_nac.inference.model.sites import is_imputed, row_shape
from numpyro_nac.inference.reading.fit_draws import FitDraws
from numpyro_nac.inference.reading.unrecorded import refuse_forgotten_arguments

Trace = Mapping[str, Site]


def resolve_latents(
    posterior: FitDraws, site: str | None, *, needs_value: bool, can_redraw: bool
) -> tuple[FitDraws, Trace, str]:
    """Find a fit's joint site, and decide what to do about each latent site without usable draws.

    Such a site is harmless if the joint does not depend on it, as with latent times. If it has no
    draws at all and is in the rows' plate, it may be drawn from its prior. Anything else is an
    error. This is also where a fit that does not record its call has its arguments checked.

    Args:
        posterior: The draws, and the model with the present arguments.
        site: The name that the user gave for the joint's site, if any.
        needs_value: Whether the caller uses the observed values as well as the distribution.
        can_redraw: Whether the caller allows draws from a prior.

    Returns:
        The draws with those decisions recorded, the trace at the first draw, and the site's name.
    """
    trace, faults = posterior.survey()
    name = _find_site(trace, site, faults, needs_value)
    if posterior.unchecked_fit is not None:
        # One row is a patient to predict for. Several are there to be compared with the fit.
        is_a_check = needs_value and math.prod(row_shape(trace[name])) > 1
        is_a_prediction = not is_a_check and (needs_value or can_redraw)
        reaches = partial(_reaches, replace(posterior, unused=frozenset(faults)), [name, *faults])
        refuse_forgotten_arguments(
            posterior.unchecked_fit,
            posterior.model,
            trace,
            expects_fitted_data=is_a_check,
            matters=lambda argument, default: not is_a_prediction or reaches(argument, default),
        )
    lacking = [other for other in faults if other != name or needs_value]
    needed: set[str] = set()
    if lacking:
        sources = _sources(posterior, trace, name, lacking, needs_value)
        queue = sorted(sources[name])
        while queue:
            other = queue.pop()
            is_by_row = _shares_a_plate(trace[other], trace[name])
            if not (can_redraw and is_by_row and other not in posterior.draws):
                hint = " For new rows, pass (model, draws) without it, and its prior is used."
                raise ValueError(faults[other] + hint * (can_redraw and is_by_row))
            needed.add(other)
            queue += sorted(sources[other] - needed)
    unused = frozenset(faults) - needed
    ready = replace(posterior, redrawn=frozenset(needed), unused=unused, unchecked_fit=None)
    return ready, trace, name


def has_row_latents(trace: Trace, name: str) -> bool:
    """Say whether some latent site has a value for each row of the named site."""
    rows = np.shape(trace[name]["value"])[:-1]
    return any(
        _shares_a_plate(site, trace[name])
        or (rows and np.shape(site["value"])[: len(rows)] == rows)
        for site in trace.values()
        if is_latent(site) and not is_imputed(site)
    )


def refuse_other_rows(trace: Trace) -> None:
    """Raise a ValueError if the draw of some latent site lies outside that site's support.

    Latent times that were drawn for other rows may have the right shape, and only the bounds show
    that they do not belong to these rows.
    """
    for name, site in trace.items():
        is_plain = is_latent(site) and not (scan_step(site) or is_joint(site))
        if is_plain and not np.all(site["fn"].support(site["value"])):
            raise ValueError(
                f"The draws of site {name!r} are outside its bounds. A model with latent times "
                "needs the rows that it was fitted with."
            )


def later_traces(posterior: FitDraws) -> list[Trace]:
    """Return the model's traces at the middle draw and at the last, to compare with the first's.

    All use the same random numbers, so whatever differs between them comes from the draws.
    """
    positions = {len(posterior) // 2, len(posterior) - 1} - {0}
    return [posterior.trace(posterior.draw(position)) for position in positions]


def differs(first: Any, second: Any) -> np.ndarray:
    """Return a mask of the entries in which two arrays differ, where NaN equals NaN."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    return (first != second) & ~(np.isnan(first) & np.isnan(second))


def _reaches(posterior: FitDraws, names: list[str], argument: str, default: Any) -> bool:
    """Say whether one of the model's arguments may affect the named sites, at the first draw.

    That can be ruled out only if the argument's ``default`` is a float, such as a weight or a
    prior's scale, which JAX can follow through the model.
    """
    if not isinstance(default, float):
        return True

    def parts(value: jax.Array) -> list[jax.Array]:
        """Return the arrays of the named sites when the argument has this value."""
        model = replace(posterior.model, kwargs={**posterior.model.kwargs, argument: value})
        sites = replace(posterior, model=model).trace(posterior.draw(0))
        leaves = jax.tree.leaves([(sites[name]["fn"], sites[name]["value"]) for name in names])
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    try:
        return any(eval_provenance(parts, value=default))
    except TypeError:  # The model branches on the number, or hands it to NumPy.
        return True


def _sources(
    posterior: FitDraws, trace: Trace, name: str, lacking: list[str], needs_value: bool
) -> dict[str, set[str]]:
    """Find which of the ``lacking`` sites, which have no usable draws, each site depends on.

    The result has an entry for each lacking site and for the joint's site, ``name``. With
    ``needs_value``, the joint's observed values count as part of it.
    """
    ready = replace(posterior, unused=frozenset([name] if is_latent(trace[name]) else []))

    def leaves(**values: Any) -> dict[str, list[jax.Array]]:
        """Return each site's arrays when the lacking sites have these values."""
        sites = ready.trace(posterior.draw(0) | {lacking[int(i)]: x for i, x in values.items()})
        *_, joint = layers(sites[name]["fn"])
        parts: dict[str, Any] = {other: sites[other]["fn"] for other in lacking}
        parts[name] = joint, sites[name]["value"] if needs_value else None
        return {
            site: [x for x in jax.tree.leaves(part) if isinstance(x, jax.Array)]
            for site, part in parts.items()
        }

    # By position, since a site's name may be one of eval_provenance's own arguments.
    found = eval_provenance(leaves, **{str(i): trace[x]["value"] for i, x in enumerate(lacking)})
    return {site: {lacking[int(i)] for x in sets for i in x} for site, sets in found.items()}


def _shares_a_plate(first: Site, second: Site) -> bool:
    """Say whether two sites lie inside a common plate."""
    ours, theirs = ({frame.name for frame in site["cond_indep_stack"]} for site in (first, second))
    return bool(ours & theirs)


def _find_site(trace: Trace, name: str | None, faults: Mapping[str, str], needs_value: bool) -> str:
    """Return the name of the copula's site that the caller should use, or raise a ValueError.

    Args:
        trace: The model's sites.
        name: The user's choice, or None if the model should have only one such site.
        faults: An error message for each unobserved site that has no usable draws.
        needs_value: Whether the site must be observed.
    """
    joints = [site for site in trace.values() if is_joint(site) and not is_imputed(site)]
    blank = [site["name"] for site in joints if site["name"] in faults]
    found = [
        s["name"] for s in joints if s["is_observed"] or (s["name"] in blank and not needs_value)
    ]
    if not needs_value and (not found or name is not None):  # the data play no part
        found = [site["name"] for site in joints]
    if not found and blank:
        raise ValueError(faults[blank[0]])
    if not found:
        raise ValueError(
            "The model observes no NestedArchimedean or Mixture. It needs a site such as "
            "numpyro.sample('time', joint, obs=time)."
        )
    for wanted in () if name is None else (name, f"{name}_observed"):  # obs_mask renames the site
        if wanted in found:
            return wanted
    if name is None and len(found) == 1:
        return found[0]
    raise ValueError(
        f"site is {name!r}, but the model's observed NestedArchimedean sites are {found}. "
        f"Name one, as in site={found[0]!r}."
    )
