"""Read any kind of fit into one form: its draws, and the model that they belong to.

``read_fit`` takes our own results, NumPyro's MCMC and SVI, ArviZ data and plain draws. The
``FitDraws`` that it returns can run the model at each draw. ``joints.py`` goes on from there to the
copula at each draw.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.infer import MCMC, SVI
from numpyro.infer.autoguide import AutoGuideList, AutoLaplaceApproximation
from numpyro.infer.svi import SVIRunResult

from numpyro_nac.arrays.labels import refuse_misaligned
from numpyro_nac.inference.mle import MLEFit, call_of
from numpyro_nac.inference.model.call import Call, Model, bind_model
from numpyro_nac.inference.model.replay import (
    Program,
    Site,
    components_at,
    is_latent,
)
from numpyro_nac.inference.model.sites import stand_in
from numpyro_nac.inference.posterior import Posterior, remembered_call
from numpyro_nac.inference.reading.fit_draws import FitDraws, describe_wrong_shape
from numpyro_nac.inference.reading.sample_stats import sample_stats
from numpyro_nac.inference.reading.stored import is_arviz, read_stored, stored_call, variable_names
from numpyro_nac.inference.reading.unreadable import refuse_unreadable
from numpyro_nac.inference.saving.storable import require_model

Fit: TypeAlias = (
    Posterior | MCMC | tuple[SVI, SVIRunResult] | MLEFit | tuple[Model, Mapping[str, Any]]
)


def read_fit(
    fit: Fit | FitDraws,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    num_samples: int,
    key: jax.Array,
    *,
    caller: str,
) -> FitDraws:
    """Return the draws of any finished fit, with its model bound to the user's arguments.

    Args:
        fit: What the user passed as a fit.
        args: The model's positional arguments. A fit that remembers its call supplies any arguments
            that are left out.
        kwargs: The model's keyword arguments.
        num_samples: How many draws to take from the guide of NumPyro's SVI. Other fits keep their
            own.
        key: The key for those draws.
        caller: What an error message calls the function that the user called.

    Raises:
        TypeError: If this is no fit, or its model cannot take the arguments.
        ValueError: If the fit has no draws, or they do not say what the model's values were.
    """
    require_model(fit)
    if not isinstance(num_samples, Integral) or num_samples < 1:
        raise ValueError(f"num_samples is {num_samples!r}. Pass a positive integer.")

    def bind(model: Model, call: Call | None = None) -> Program:
        return bind_model(model, args, kwargs, caller, call)

    match fit:
        case FitDraws():
            return fit
        case Posterior():
            return _read_posterior(fit, bind(fit.model, remembered_call(fit)))
        case MCMC():
            posterior = _read_mcmc(fit, bind(_model_of_finished(fit)))
        case (SVI() as svi, result) if hasattr(result, "losses"):
            program = bind_model(svi.model, args, {**svi.static_kwargs, **kwargs}, caller)
            posterior = _read_svi(svi, result, program, num_samples, key)
        case (model, data) if callable(model) and is_arviz(data):
            call = stored_call(model, data)
            posterior = _read_arviz(bind(model, call), data)
            posterior = replace(posterior, unchecked_fit=None if call else data)
        case (model, Mapping() as draws) if callable(model):
            posterior = _read_draws(bind(model), draws)
        case object(model=model, params=Mapping() as params) if callable(model):
            call = call_of(fit) if isinstance(fit, MLEFit) else None
            program = replace(bind(model, call), params=params, in_data_order=True)
            point = {name: np.asarray(value)[None] for name, value in params.items()}
            return FitDraws("mle", program, point, (1, 1), unchecked_fit=None if call else fit)
        case _:
            raise TypeError(_why_no_fit(fit))
    refuse_unreadable(fit, posterior)
    return posterior


def _why_no_fit(fit: Any) -> str:
    """Return the error message for an object that was passed as a fit and is none."""
    found = f"of type {type(fit).__name__}"
    if type(fit) in (tuple, list):
        found = f"({', '.join(type(part).__name__ for part in fit)})"
    return (
        f"fit is {found}. Pass a result of fit_nuts or fit_svi. Or pass an MCMC that has run, the "
        "pair (model, draws) with a mapping or ArviZ data, or the pair (svi, result) with result = "
        "svi.run(...); then the model's arguments. The plots and posterior_joint also take a "
        "result of fit_mle."
    )


def _model_of_finished(mcmc: MCMC) -> Model:
    """Return an MCMC's model, or raise a ValueError if it has no draws or no model."""
    steps = jax.device_get(getattr(mcmc.last_state, "i", None))
    if mcmc.last_state is None or (steps is not None and np.max(steps) <= mcmc.num_warmup):
        raise ValueError("This MCMC has no draws yet. Call mcmc.run(key, ...) first.")
    if getattr(mcmc.sampler, "model", None) is None:
        raise ValueError(
            "This MCMC was built from a potential function, so there is no model to name the "
            "axes or give a log-likelihood. Use arviz.from_numpyro(mcmc)."
        )
    return mcmc.sampler.model


def _read_posterior(fit: Posterior, model: Program) -> FitDraws:
    """Read a result of ``fit_nuts`` or ``fit_svi``, which has its deterministic sites already."""
    chains, length = next(iter(fit.draws.values())).shape[:2]
    flat = {name: x.reshape(chains * length, *x.shape[2:]) for name, x in fit.draws.items()}
    model = replace(model, params=fit.params, has_one_key=True, in_data_order=True)
    return FitDraws("mcmc", model, flat, (chains, length), fit.sample_stats)


def _read_mcmc(mcmc: MCMC, model: Program) -> FitDraws:
    """Read the draws and the statistics of one of NumPyro's MCMC runs."""
    draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    chains, length = jax.tree.leaves(draws)[0].shape[:2]
    flat = {
        name: values.reshape(chains * length, *values.shape[2:])
        for name, values in draws.items()
        if isinstance(values, np.ndarray)
    }
    model, stats = replace(model, has_one_key=True), sample_stats(mcmc, (chains, length))
    return FitDraws("mcmc", model, flat, (chains, length), stats, unchecked_fit=mcmc)


def _read_svi(
    svi: SVI, result: SVIRunResult, model: Program, count: int, key: jax.Array
) -> FitDraws:
    """Take ``count`` draws from the fitted guide of one of NumPyro's SVI runs."""
    params = {**result.params, **(getattr(result.state, "mutable_state", None) or {})}
    model = replace(model, params=params)
    guide = replace(model, fn=svi.guide)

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
    return FitDraws("svi", model, jax.device_get(draws), (1, count), unchecked_fit=svi)


def _read_draws(model: Program, given: Mapping[str, ArrayLike]) -> FitDraws:
    """Read a user's dict of draws, which must all have the same length, as one chain."""
    draws = {name: np.atleast_1d(values) for name, values in given.items()}
    if len(lengths := {len(values) for values in draws.values()}) > 1 or 0 in lengths:
        raise ValueError(
            f"The sites have {sorted(lengths)} draws. Give each the same number, at least one, on "
            "a leading axis."
        )
    return FitDraws("draws", model, draws, (1, max(lengths, default=1)))


def _read_arviz(model: Program, data: Any) -> FitDraws:
    """Read ArviZ data, and match their variables to the model's sites.

    The data must hold any ``param`` that was fitted, and have the nodes and columns in the order of
    the model's tree.
    """
    stored = read_stored(data)

    def latent(site: Site) -> jax.Array:
        """Return a site's first stored draw, or an arbitrary value if there is none that fits."""
        values = stored.draws.get(site["name"])
        is_usable = values is not None and not describe_wrong_shape(site, values.shape[1:])
        return jnp.asarray(stored.draws[site["name"]][0]) if is_usable else stand_in(site)

    sites = model.trace(latent)
    names, is_mcmc = variable_names(sites), bool(stored.stats)
    draws, params = (
        {site: arrays[name] for site, name in names.items() if name in arrays}
        for arrays in (stored.draws, stored.constants)
    )
    fitted = [name for name, site in sites.items() if site["type"] in ("param", "mutable")]
    if not is_mcmc and (lost := [name for name in fitted if name not in {**draws, **params}]):
        raise ValueError(
            f"The ArviZ data lack the fitted value of the param site {lost[0]!r}. Pass (svi, "
            "result), or put the value in the model with numpyro.handlers.substitute and block."
        )
    if len(trees := {one.tree for site in sites.values() for one in components_at(site)}) == 1:
        (tree,) = trees
        ours = {"outcomes": tree.columns, "nodes": tree.node_names}
        theirs = {axes: stored.labels.get(axes[:-1], ()) for axes in ours}
        refuse_misaligned({"The model's tree": ours, "the ArviZ data": theirs})
    params = {name: params[name] for name in fitted if name in params}
    model = replace(model, params=params, has_one_key=is_mcmc)
    return FitDraws("draws", model, draws, stored.shape, stored.stats)
