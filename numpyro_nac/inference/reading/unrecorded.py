"""Catch a forgotten argument of a fit that does not record how its model was called.

NumPyro's ``MCMC`` and ``SVI`` do not make their arguments public. An argument that is left out
therefore takes the model's default, which may not be the value that was fitted. Both do keep a log
density from the fit, and arguments that reproduce it are the fit's own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import HMC, MCMC, SA, SVI, BarkerMH, DiscreteHMCGibbs, HMCGibbs
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.util import potential_energy

from numpyro_nac.inference.model.call import arguments_by_name, bound_keywords, signature_of
from numpyro_nac.inference.model.replay import (
    Arrays,
    KeyWatch,
    OneKey,
    Program,
    Site,
    count_cells,
    is_latent,
)
from numpyro_nac.inference.model.sites import is_term
from numpyro_nac.inference.model.weights import weight
from numpyro_nac.jax_utils.concrete import is_concrete
from numpyro_nac.jax_utils.eager import jit_for

# The last state of each of these holds the exact potential energy of the whole model.
_SAMPLERS_WITH_AN_ENERGY = (HMC, SA, BarkerMH, HMCGibbs, DiscreteHMCGibbs)


def refuse_forgotten_arguments(
    fit: object,
    model: Program,
    trace: Mapping[str, Site],
    *,
    expects_fitted_data: bool,
    scored: tuple[Collection[str], float] | None = None,
    matters: Callable[[str, Any], bool] = lambda name, default: True,
) -> None:
    """Raise an error if the model may have been fitted with an argument that is now left out.

    An argument whose default is None, such as the outcome of a new patient, may be left out unless
    there is evidence against it. Any other default needs evidence in its favour.

    Args:
        fit: The ``MCMC``, the ``SVI``, or any other fit, of which nothing can then be verified.
        model: The model, with the arguments that the user has now given.
        trace: Its sites at those arguments.
        expects_fitted_data: Whether the caller compares the fit with the data that it was fitted
            to, as opposed to predicting for new rows.
        scored: Some observed sites, and their log-likelihood at the first chain's last draw. This
            saves compiling it again, so an MCMC is then checked even if nothing is left out.
        matters: Says whether an argument, given with its default, can affect the caller's result.
    """
    defaults = _defaults_in_use(model)
    if defaults and (lost := [name for name in _latent_sites(fit) if name not in trace]):
        raise ValueError(
            f"The fit has the site {lost[0]!r}, but with these arguments the model does not. Pass "
            f"{_listed(defaults)} as at the fit, even where that is the default."
        )
    settings = [name for name, x in defaults.items() if x is not None and matters(name, x)]
    parameters = signature_of(model.fn).parameters.values()
    can_forget = bool(defaults) or any(p.kind is p.VAR_KEYWORD for p in parameters)
    must_agree = expects_fitted_data and (can_forget or scored is not None)
    if not (settings or must_agree):
        return

    agrees = None
    if isinstance(fit, MCMC):
        agrees = _agrees_with_sampler(fit, model, trace, *(scored or ((), 0.0)))
    elif isinstance(fit, SVI):
        agrees = _agrees_with_guide(fit, model)
    if must_agree and agrees is False:
        raise ValueError(
            "These are not the arguments that the model was fitted with, since they do not "
            "reproduce the fit's log density. Pass the same arguments as to run"
            + (f"; this call leaves out {_listed(defaults)}" if defaults else "")
            + ". To use other data on purpose, pass the fit as (model, draws), where draws is a "
            "dict such as mcmc.get_samples()."
        )
    if settings and not agrees:
        raise ValueError(
            f"This call leaves out the model's {_listed(settings)}, and the fit does not record "
            "whether it used the default. Pass the value that was fitted, even if it is the "
            "default, or bind it with functools.partial before fitting."
        )


def last_state(mcmc: MCMC) -> tuple[Arrays, Arrays, np.ndarray] | None:
    """Return the first chain's last point and its potential energy, if the sampler keeps them.

    The point has two parts: the unconstrained values that the sampler moves, and the values of any
    sites that a Gibbs step draws.
    """
    if not isinstance(mcmc.sampler, _SAMPLERS_WITH_AN_ENERGY):
        return None
    state = getattr(mcmc.last_state, "hmc_state", mcmc.last_state)
    drawn = {name: x for name, x in mcmc.last_state.z.items() if name not in state.z}
    found = jax.device_get((state.z, drawn, state.potential_energy))
    return jax.tree.map(lambda chains: chains[0], found) if np.ndim(found[2]) else found


def _defaults_in_use(model: Program) -> dict[str, Any]:
    """Return the defaults of the arguments that are left out, except those bound by ``partial``."""
    given = bound_keywords(model.fn) | arguments_by_name(model.fn, model.args, model.kwargs).keys()
    return {
        name: parameter.default
        for position, (name, parameter) in enumerate(signature_of(model.fn).parameters.items())
        if parameter.default is not parameter.empty and not given & {name, position}
    }


def _latent_sites(fit: object) -> list[str]:
    """Return the names of the latent sites that an MCMC or an SVI was fitted with, if known."""
    if isinstance(fit, MCMC):
        return list(getattr(fit.last_state, "z", ()))
    return [name for name, site in _first_trace(fit).items() if is_latent(site)]


def _first_trace(fit: object) -> Mapping[str, Site]:
    """Return the trace of the model that an automatic guide made when the fit began, if any."""
    if isinstance(fit, SVI) and isinstance(fit.guide, AutoGuide) and fit.guide.model is fit.model:
        return fit.guide.prototype_trace or {}
    return {}


def _agrees_with_sampler(
    mcmc: MCMC,
    model: Program,
    trace: Mapping[str, Site],
    scored: Collection[str],
    log_likelihood: float,
) -> bool | None:
    """Say whether the model gives the sampler's last energy, or None if that cannot be told.

    The sites in ``scored`` are not evaluated again, since ``log_likelihood`` is already their total
    at that draw.
    """
    if (state := last_state(mcmc)) is None:
        return None
    free, drawn, expected = state
    latent = {name: np.shape(site["value"]) for name, site in trace.items() if is_latent(site)}
    draws = mcmc.get_samples(group_by_chain=True)
    if latent != {name: np.shape(draws[name])[2:] for name in {**free, **drawn} if name in draws}:
        return None  # a site was summed out or not collected, or the rows are new
    rest = handlers.block(handlers.substitute(model.fn, drawn), hide=list(scored))
    seeded = OneKey(handlers.seed(rest, 0))
    energy = jit_for(0, lambda z: potential_energy(seeded, model.args, model.kwargs, z))(free)
    return _is_close(energy - log_likelihood, expected)


def _agrees_with_guide(svi: SVI, model: Program) -> bool | None:
    """Say whether the model gives the likelihood that the guide first saw, on the same data.

    The result is None if the guide saw other data, as it does when the user slices the minibatches.
    """
    first = {name: site for name, site in _first_trace(svi).items() if site["value"] is not None}
    terms = [name for name, site in first.items() if is_term(site)]
    if not terms or not is_concrete([site["value"] for site in first.values()]):
        return None

    def as_at_first(site: Site) -> Any:
        """Return the value that a parameter or a plate had in the guide's first trace."""
        if site["name"] not in first or site["type"] == "deterministic" or is_term(site):
            return None
        value = first[site["name"]]["value"]
        if site["type"] == "plate":  # the same minibatch, whatever the batch size is now
            site["args"] = (site["args"][0], len(value))
        return value

    replayed = KeyWatch(handlers.substitute(handlers.seed(model.fn, 0), substitute_fn=as_at_first))
    try:
        now = handlers.trace(replayed).get_trace(*model.args, **model.kwargs)
    except (IndexError, TypeError, ValueError):  # the first trace's values do not fit these rows
        return None
    is_same_data = all(
        name in now and np.array_equal(now[name]["value"], first[name]["value"], equal_nan=True)
        for name in terms
    )
    if not is_same_data:
        return None

    def log_likelihood(sites: Mapping[str, Site]) -> jax.Array:
        each = (weight(s) * s["fn"].log_prob(s["value"]) for s in sites.values() if is_term(s))
        return sum(map(jnp.sum, each), jnp.zeros(()))

    both = jit_for(count_cells(now), lambda: (log_likelihood(now), log_likelihood(first)))
    if _is_close(*both()):
        return True
    return None if replayed.was_asked else False  # other random numbers would explain it too


def _is_close(found: Any, expected: Any) -> bool:
    """Say whether two log densities agree to half the digits of the expected one's type."""
    # No closer, since another program may sum the same terms in another order.
    tolerance = np.sqrt(np.finfo(expected.dtype).eps)
    return bool(np.isclose(found, expected, rtol=tolerance, atol=tolerance))


def _listed(names: Collection[str]) -> str:
    """Return names in quotes, separated by commas, for a message."""
    return ", ".join(map(repr, names))
