"""MCMC runs and SVI results, read into one form."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import HMC, MCMC, SVI
from numpyro.infer.autoguide import AutoGuideList, AutoLaplaceApproximation
from numpyro.infer.svi import SVIRunResult
from numpyro.infer.util import potential_energy
from numpyro.primitives import Messenger

from numpyro_nac.arrays.eager import jit_for
from numpyro_nac.fit.replay import Arrays, OneKey, Program, is_latent

_STAT_NAMES = {
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
    "num_steps": "n_steps",
}


@dataclass(frozen=True)
class Posterior:
    """Draws on one leading axis, chain after chain, and the model that they belong to."""

    model: Program
    draws: Arrays
    shape: tuple[int, int]  # chains, draws a chain
    stats: Arrays


def model_of(fit: Any) -> Callable[..., Any]:
    """The model that was fitted. Anything but a finished fit is an error."""
    if isinstance(fit, MCMC):
        steps = jax.device_get(getattr(fit.last_state, "i", None))
        if fit.last_state is None or (steps is not None and np.max(steps) <= fit.num_warmup):
            raise ValueError("This MCMC has no draws yet. Call mcmc.run(key, ...) first.")
        if getattr(fit.sampler, "model", None) is None:
            raise ValueError(
                "This MCMC was built from a potential function, so there is no model to name the "
                "axes or give a log-likelihood. Use arviz.from_numpyro(mcmc)."
            )
        return fit.sampler.model
    parts = fit if type(fit) in (tuple, list) else [fit]
    if len(parts) == 2 and isinstance(parts[0], SVI) and isinstance(parts[1], SVIRunResult):
        return parts[0].model
    given = ", ".join(type(part).__name__ for part in parts)
    raise TypeError(
        f"fit must be an MCMC that has run, or the pair (svi, result) with result = svi.run(...), "
        f"but it is {f'({given})' if parts is fit else f'of type {given}'}. Write "
        "to_arviz(mcmc, *model_args) or to_arviz((svi, result), *model_args)."
    )


def model_keywords(
    fit: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], own: Mapping[str, Any]
) -> dict[str, Any]:
    """The model's keyword arguments, checked. ``own`` holds those that ``to_arviz`` took."""
    model = model_of(fit)
    while isinstance(model, Messenger):
        model = model.fn
    signature = inspect.signature(model)
    keywords = {**({} if isinstance(fit, MCMC) else fit[0].static_kwargs), **kwargs}
    try:
        bound = signature.bind_partial(*args, **keywords).arguments
        shared = [
            name
            for name, value in own.items()
            if value is not None and name in signature.parameters and name not in bound
        ]
        if "tree" in shared:
            keywords["tree"] = own["tree"]
            shared.remove("tree")
        if not shared:
            signature.bind(*args, **keywords)
    except TypeError as error:
        raise TypeError(
            f"The model cannot be called with these arguments: {error}. After the fit, pass "
            "to_arviz the same arguments that followed the key in mcmc.run, or the number of "
            "steps in svi.run."
        ) from None
    if shared:
        raise TypeError(
            f"Both to_arviz and the model have an argument named {shared[0]!r}. Pass the "
            "model's by position, or rename it."
        )
    return keywords


def read_mcmc(mcmc: MCMC, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Posterior:
    draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    chains, length = jax.tree.leaves(draws)[0].shape[:2]
    stats = {
        _STAT_NAMES.get(name, name): np.asarray(values)
        for name, values in mcmc.get_extra_fields(group_by_chain=True).items()
        if getattr(values, "shape", None) == (chains, length)
    }
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    if "n_steps" in stats:
        stats["tree_depth"] = np.frexp(stats["n_steps"])[1]  # floor(log2(n)) + 1
    flat = {
        name: values.reshape(chains * length, *values.shape[2:])
        for name, values in draws.items()
        if isinstance(values, np.ndarray)
    }
    # To get deterministic sites NumPyro ran the model again, and stored the draws from its trace.
    point = getattr(mcmc.last_state, "z", None)
    is_rerun = not draws.keys() <= set(point if isinstance(point, dict) else draws)
    model = Program(mcmc.sampler.model, args, kwargs, {}, has_one_key=True, in_data_order=is_rerun)
    return Posterior(model, flat, (chains, length), stats)


def read_svi(
    svi: SVI,
    result: SVIRunResult,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    count: int,
    key: jax.Array,
) -> Posterior:
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"num_samples is {count!r}. Pass a positive integer.")
    params = {**result.params, **(getattr(result.state, "mutable_state", None) or {})}
    guide = Program(svi.guide, args, kwargs, params)

    def draw(key: jax.Array) -> dict[str, jax.Array]:
        sites = guide.trace(lambda site: None, key)
        return {name: site["value"] for name, site in sites.items() if is_latent(site)}

    draws = jax.lax.map(draw, jax.random.split(key, count))
    for index, part in enumerate(
        svi.guide if isinstance(svi.guide, AutoGuideList) else [svi.guide]
    ):
        if isinstance(part, AutoLaplaceApproximation):  # calling it gives only the mode
            part_key = jax.random.fold_in(key, count + index)
            draws |= part.sample_posterior(part_key, result.params, sample_shape=(count,))
    return Posterior(replace(guide, fn=svi.model), jax.device_get(draws), (1, count), {})


def warn_of_other_data(
    mcmc: MCMC, model: Program, observed: Collection[str], log_likelihood: float
) -> None:
    """Catch a forgotten or changed argument, by the log density at the first chain's last point.

    The observed sites' part of it is given, so that it need not be compiled again.
    """
    if not isinstance(mcmc.sampler, HMC):
        return
    point, expected = jax.device_get((mcmc.last_state.z, mcmc.last_state.potential_energy))
    if np.ndim(expected):
        point, expected = jax.tree.map(lambda chains: chains[0], (point, expected))
    rest = OneKey(handlers.seed(handlers.block(model.fn, hide=list(observed)), 0))
    cells = sum(map(np.size, jax.tree.leaves(point)))
    found = jit_for(cells, lambda z: potential_energy(rest, model.args, model.kwargs, z))(point)
    found = float(found) - log_likelihood
    tolerance = np.sqrt(np.finfo(expected.dtype).eps)
    if not np.isclose(found, expected, rtol=tolerance, atol=tolerance):
        warnings.warn(
            f"These are not the arguments that the MCMC ran with: at its last draw they give a "
            f"log density of {-found:.8g}, where it had {-expected:.8g}. Unless you mean to score "
            "other data, pass to_arviz the same arguments as mcmc.run.",
            stacklevel=3,
        )
