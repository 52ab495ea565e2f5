"""Refuse the fits whose stored draws do not say what the model's values were."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpyro.distributions import biject_to
from numpyro.infer import MCMC

from numpyro_nac.inference.model.replay import Site, is_latent
from numpyro_nac.inference.model.scans import scan_step
from numpyro_nac.inference.model.sites import differing_sites
from numpyro_nac.inference.reading.fit_draws import FitDraws
from numpyro_nac.inference.reading.unrecorded import last_state


def refuse_unreadable(fit: object, posterior: FitDraws) -> None:
    """Raise an error if running the model at the draws would not repeat what was fitted."""
    trace, faults = posterior.survey()
    usable = replace(posterior, unused=frozenset(faults))
    _refuse_reversed_scans(trace)
    _refuse_random_params(usable, trace)
    if isinstance(fit, MCMC):
        _refuse_stale_bounds(fit, usable, trace)


def _refuse_reversed_scans(trace: Mapping[str, Site]) -> None:
    """Raise a ValueError for a latent site in a reversed ``scan``, whose order is unknown."""
    for name, site in trace.items():
        if is_latent(site) and (step := scan_step(site)) and step.is_reversed:
            raise ValueError(
                f"Site {name!r} is sampled inside scan(..., reverse=True). NumPyro stores such "
                "draws forwards or backwards, depending on the rest of the model, so they cannot "
                "be matched with the data. Flip the scan's inputs, and scan forwards."
            )


def _refuse_random_params(posterior: FitDraws, trace: Mapping[str, Site]) -> None:
    """Raise a ValueError if the model uses a ``param`` that starts at random and was not stored.

    A sampler holds a ``param`` at its initial value, and does not record that value. Running the
    model again would give it another one.
    """
    draw = posterior.draw(0)
    unknown = [
        name
        for name, site in trace.items()
        if site["type"] in ("param", "mutable") and name not in {**draw, **posterior.model.params}
    ]
    if not unknown:
        return

    def trace_with(seed: int = 0, **changes: Any) -> dict[str, Site]:
        return replace(posterior, model=replace(posterior.model, **changes)).trace(draw, seed)

    first, second = (
        {**posterior.model.params, **{name: sites[name]["value"] for name in unknown}}
        for sites in (trace_with(seed, has_one_key=False) for seed in (1, 2))
    )
    # A network whose weights all have priors also declares a random param, but never uses it.
    random = [name for name in unknown if not _are_equal(first[name], second[name])]
    if random and differing_sites(trace_with(params=first), trace_with(params=second)):
        raise ValueError(
            f"The param site {random[0]!r} starts at a random value. The sampler held it there, "
            "and the fit does not record the value. Give the site a prior or a fixed initial "
            "value, and fit again."
        )


def _refuse_stale_bounds(mcmc: MCMC, posterior: FitDraws, trace: Mapping[str, Site]) -> None:
    """Raise a ValueError if an MCMC stored a site's draws under bounds that were out of date.

    NumPyro maps each unconstrained draw onto the support that it found at the start, unless it
    notices that the support moves. It notices only the simplest bounds, and never those of a joint
    distribution's margins. We map the last draw again, and compare.
    """
    if (state := last_state(mcmc)) is None:
        return
    last = posterior.draw(posterior.shape[1] - 1)
    at_last, is_stuck = posterior.trace(last), _are_equal(last, posterior.draw(0))
    for name, free in state[0].items():
        if name not in trace or name in posterior.unused or scan_step(trace[name]):
            continue
        supports = trace[name]["fn"].support, at_last[name]["fn"].support
        # Fixed bounds that disagree with the draws belong to new rows, which is no fault.
        if not is_latent(trace[name]) or (_are_equal(*supports) and not is_stuck):
            continue
        tolerance = np.sqrt(np.finfo(free.dtype).eps)
        if not np.allclose(biject_to(supports[1])(free), last[name], tolerance, tolerance):
            raise ValueError(
                f"The bounds of site {name!r} depend on another parameter, but NumPyro stored its "
                "draws as if the bounds had kept their initial values. Add any "
                "numpyro.deterministic site to the model, which makes NumPyro compute the bounds "
                "at each draw, and run it again."
            )


def _are_equal(first: Any, second: Any) -> bool:
    """Say whether two pytrees of the same structure hold the same arrays."""
    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))
