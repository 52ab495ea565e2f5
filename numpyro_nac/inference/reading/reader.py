"""Read any kind of fit into one form: its draws, and the model that they belong to.

``read_fit`` takes our own results, NumPyro's MCMC and SVI, ArviZ data and plain draws. The
``FitDraws`` that it returns can run the model at each draw. ``joints.py`` goes on from there to the
copula at each draw.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, TypeAlias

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
    Arrays,
    Program,
    Site,
    components_at,
    is_latent,
    model_key,
    value_shape,
)
from numpyro_nac.inference.model.scans import scan_step
from numpyro_nac.inference.model.sites import is_imputed, stand_in
from numpyro_nac.inference.posterior import Posterior, remembered_call
from numpyro_nac.inference.reading.sample_stats import sample_stats
from numpyro_nac.inference.reading.stored import is_arviz, read_stored, stored_call, variable_names
from numpyro_nac.inference.reading.unreadable import refuse_unreadable
from numpyro_nac.inference.saving.storable import require_model

Fit: TypeAlias = (
    Posterior | MCMC | tuple[SVI, SVIRunResult] | MLEFit | tuple[Model, Mapping[str, Any]]
)
Kind: TypeAlias = Literal["mcmc", "svi", "mle", "draws"]


@dataclass(frozen=True)
class FitDraws:
    """A fit's draws, and the model with the arguments at which to evaluate them.

    Attributes:
        kind: "mcmc" for an MCMC or a ``Posterior``, whose deterministic sites are stored with the
            draws. "svi" for draws from the guide of NumPyro's SVI, "mle" for a point estimate,
            which is a single draw, and "draws" for those that the user supplied.
        model: The model, with its arguments and the values of its ``param`` sites.
        draws: Arrays by site, with the draws on one leading axis, chain after chain.
        shape: The number of chains, and the number of draws in each.
        stats: The sampler's statistics, in that shape.
        redrawn: Latent sites that have no usable draws, and are drawn from their priors.
        unused: Latent sites that have no usable draws, and for which any value will do.
        unchecked_fit: The original fit, if it does not record its call and the model's arguments
            have yet to be checked against it.
    """

    kind: Kind
    model: Program
    draws: Arrays
    shape: tuple[int, int]
    stats: Arrays = field(default_factory=dict)
    redrawn: frozenset[str] = frozenset()
    unused: frozenset[str] = frozenset()
    unchecked_fit: object = None

    def __len__(self) -> int:
        return self.shape[0] * self.shape[1]

    def draw(self, index: int) -> Arrays:
        """Return each site's value at one draw."""
        return {name: values[index] for name, values in self.draws.items()}

    def thinned(self, most: int) -> FitDraws:
        """Return at most this many draws, evenly spaced over all the chains, as one chain."""
        kept = np.linspace(0, len(self) - 1, min(len(self), most)).round().astype(int)
        draws = {name: values[kept] for name, values in self.draws.items()}
        return replace(self, draws=draws, shape=(1, len(kept)), stats={})

    def key_at(self, key: jax.Array, position: ArrayLike) -> jax.Array | int:
        """Return the key with which to run the model at the draw in this position.

        For maximum likelihood it is the seed 0, under which ``fit_mle`` maximised the likelihood.
        """
        return 0 if self.kind == "mle" else model_key(key, position)

    def trace(
        self,
        draw: Arrays,
        key: jax.Array | int = 0,
        *,
        check_shapes: bool = False,
        needs_every_latent: bool = True,
    ) -> dict[str, Site]:
        """Run the model at one draw, on all rows, and return its sites.

        Args:
            draw: The values of the latent sites.
            key: The key for the model's random numbers, and for the sites that are redrawn.
            check_shapes: Whether to raise a ValueError for a value of the wrong shape.
            needs_every_latent: Whether a latent site that the draw lacks is a ValueError. If not,
                it takes an arbitrary value in its support.
        """

        def latent(site: Site) -> jax.Array | None:
            """Return a latent site's value at this draw, or None to draw it from its prior."""
            name = site["name"]
            if name in self.redrawn:
                return None
            if name in self.unused or (name not in draw and not needs_every_latent):
                return stand_in(site)
            if (check_shapes or name not in draw) and (fault := self._fault(site, draw)):
                raise ValueError(fault)
            return jnp.asarray(draw[name]) if name in draw else stand_in(site)

        return self._program(draw).trace(latent, key)

    def survey(self) -> tuple[dict[str, Site], dict[str, str]]:
        """Run the model at the first draw, and find the latent sites that have no usable draws.

        Such a site takes an arbitrary value, so that the caller can decide whether it matters.

        Returns:
            The model's sites, and an error message for each of those sites.
        """
        draw, faults = self.draw(0), {}

        def latent(site: Site) -> jax.Array:
            """Return a latent site's value, and record its fault if the draw has no usable one."""
            if fault := self._fault(site, draw):
                faults[site["name"]] = fault
            elif site["name"] in draw:
                return jnp.asarray(draw[site["name"]])
            return stand_in(site)

        try:
            return self._program(draw).trace(latent), faults
        except Exception as error:
            if faults:  # the likely cause
                raise ValueError(next(iter(faults.values()))) from error
            raise

    def _program(self, draw: Arrays) -> Program:
        """Return the model, in which a ``param`` with no fitted value is taken from the draw."""
        return replace(self.model, params={**draw, **self.model.params})

    def _fault(self, site: Site, draw: Arrays) -> str | None:
        """Return why a draw has no usable value for a latent site, or None if there is no fault."""
        name = site["name"]
        if name in draw:
            return _wrong_shape(site, np.shape(draw[name]))
        if self.kind == "mle" and is_imputed(site):
            return None  # fit_mle leaves out what obs_mask adds, if nothing uses it
        return (
            f"Site {name!r} is not observed, and the fit has no draws of it. If it is data, "
            "pass the arguments that the model was fitted with. If an MCMC summed it out or "
            "did not collect it, to_arviz needs log_likelihood=False."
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
        is_usable = values is not None and not _wrong_shape(site, values.shape[1:])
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


def _wrong_shape(site: Site, found: tuple[int, ...]) -> str | None:
    """Return an error message if a draw of this shape does not fit the site, and else None."""
    shape = value_shape(site)
    if step := scan_step(site):
        shape = (step.length, *shape)
    if found == shape:
        return None
    return (
        f"A draw of site {site['name']!r} has the shape {found}, but the model needs {shape}. "
        "Draws go on one leading axis, and a site with a value for each row needs the rows "
        "that it was fitted with."
    )
