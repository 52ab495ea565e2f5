"""A fit as ArviZ data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import MCMC

from numpyro_nac.tree import Tree, require_tree
from numpyro_nac.workflow import _fits
from numpyro_nac.workflow._axes import Axes
from numpyro_nac.workflow._replay import Arrays, Site, is_latent, map_draws, unmasked
from numpyro_nac.workflow._sites import is_factor, observed_sites, row_shape


def to_arviz(
    fit: Any,
    /,
    *model_args: Any,
    tree: Tree | None = None,
    num_samples: int | None = None,
    rng_key: jax.Array | None = None,
    log_likelihood: bool = True,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    **model_kwargs: Any,
) -> Any:
    """Convert a fit to ArviZ data, with named axes and the pointwise log-likelihood.

    Args:
        fit: An ``MCMC`` that has run, or ``(svi, result)``.
        *model_args: The model's arguments, as given to ``run``.
        tree: The source of the node and column labels; by default, the model's own tree. A model
            with an argument named ``tree`` receives it too.
        num_samples: The number of draws from an SVI guide; 1,000 by default.
        rng_key: The key for those draws; a fixed one by default.
        log_likelihood: Whether to compute the log-likelihood: of every row that is not masked,
            unscaled, even if the model minibatches.
        coords: Labels by axis name, in place of those found.
        dims: Axis names by site, in place of those found. ``"node"`` and ``"outcome"`` bring the
            tree's labels.
        **model_kwargs: The model's keyword arguments.

    Returns:
        An ``InferenceData`` on ArviZ 0.x, and a ``DataTree`` on 1.x.
    """
    own = {"tree": tree, "num_samples": num_samples, "rng_key": rng_key}
    kwargs = _fits.model_keywords(
        fit, model_args, model_kwargs, {**own, "coords": coords, "dims": dims}
    )
    if tree is not None:
        require_tree(tree)
    if isinstance(fit, MCMC):
        if num_samples is not None:
            raise ValueError(
                f"num_samples is {num_samples!r}, but it sets the number of draws from an SVI "
                "guide, and an MCMC keeps all of its own. Leave it out."
            )
        posterior = _fits.read_mcmc(fit, model_args, kwargs)
    else:
        count = 1000 if num_samples is None else num_samples
        key = jax.random.key(0) if rng_key is None else rng_key
        posterior = _fits.read_svi(fit[0], fit[1], model_args, kwargs, count, key)

    # An MCMC has stored its deterministic sites, so only the log-likelihood needs every latent.
    needs_replay = log_likelihood or not isinstance(fit, MCMC)
    trace = _first_trace(posterior, needs_replay)
    observed = observed_sites(trace, warn=log_likelihood)
    values = {name: posterior.draws[name] for name in trace if name in posterior.draws}
    if needs_replay:
        values |= _replay(posterior, trace, observed if log_likelihood else [])
        if isinstance(fit, MCMC):
            _fits.warn_of_other_data(fit, posterior.model)
    values = {name: x.reshape(*posterior.shape, *x.shape[1:]) for name, x in values.items()}
    pointwise = {name: values.pop(name) for name in observed if log_likelihood}
    data = {name: _observed_value(trace[name]) for name in observed if not is_factor(trace[name])}

    shapes = {name: x.shape[2:] for name, x in values.items()}
    shapes |= {
        name: data[name].shape if name in data else row_shape(trace[name]) for name in observed
    }
    sites = {name: site for name, site in trace.items() if name in shapes}
    axes = Axes(sites, shapes, observed, tree, coords or {}, dims or {})
    values = {name: values[name] for name in sites if name in values}
    return _container(values, posterior.stats, pointwise, data, axes, sites)


def _first_trace(posterior: _fits.Posterior, needs_every_latent: bool) -> dict[str, Site]:
    """The model's sites at the first draw, which give the shapes, plates, masks and data."""

    def first(site: Site) -> Any:
        name, fn = site["name"], site["fn"]
        if name in posterior.draws:
            return jnp.asarray(posterior.draws[name][0])
        if needs_every_latent:
            raise ValueError(
                f"Site {name!r} is not observed, and the fit has no draws of it. If it is data, "
                "pass to_arviz the arguments that the model was fitted with. If an MCMC summed it "
                "out or did not collect it, pass log_likelihood=False."
            )
        stand_in = fn.support.feasible_like(jnp.zeros(fn.shape(site["kwargs"]["sample_shape"])))
        return jnp.asarray(stand_in, int if fn.support.is_discrete else float)

    return posterior.model.trace(first)


def _observed_value(site: Site) -> np.ndarray:
    return np.array(np.broadcast_to(site["value"], row_shape(site) + site["fn"].event_shape))


def _replay(posterior: _fits.Posterior, trace: Mapping[str, Site], observed: list[str]) -> Arrays:
    """For each draw, the deterministic sites' values and the observed sites' log-likelihoods."""
    derived = [
        name
        for name, site in trace.items()
        if site["type"] == "deterministic" and jax.tree_util.all_leaves([site["value"]])
    ]

    def evaluate(draw: Arrays) -> dict[str, jax.Array]:
        sites = posterior.model.trace(lambda site: draw[site["name"]])
        result = {name: jnp.asarray(sites[name]["value"]) for name in derived}
        for name in observed:
            log_prob = sites[name]["fn"].log_prob(sites[name]["value"])
            result[name] = jnp.broadcast_to(log_prob, row_shape(sites[name]))
        return result

    latent = {name: posterior.draws[name] for name, site in trace.items() if is_latent(site)}
    return map_draws(evaluate, latent, math.prod(posterior.shape))


def _drop_masked(
    pointwise: Arrays, data: Arrays, axes: Axes, sites: Mapping[str, Site]
) -> tuple[dict[str, list[str]], Arrays]:
    """Remove masked rows in place, and return the axes and labels of what is left.

    Left in as zeros, they would count as observations, and ArviZ 1.x's LOO would raise.
    """
    dims, coords = dict(axes.dims), dict(axes.coords)
    observed = list({**pointwise, **data})
    for name in observed:
        keep = np.array(np.broadcast_to(unmasked(sites[name]["fn"]), row_shape(sites[name])))
        if name in pointwise:  # a mask may change from draw to draw
            keep[~keep] = ~np.isclose(pointwise[name][:, :, ~keep], 0).all(axis=(0, 1))
        if keep.all():
            continue
        for group, index in ((pointwise, np.s_[:, :, keep]), (data, keep)):
            if name in group and keep.any():
                group[name] = group[name][index]
            else:
                group.pop(name, None)
        labels = np.flatnonzero(keep)
        axis = f"{axes.names[name]}_cell"
        if keep.ndim == 1:
            axis = axes.dims[name][0]
            labels = axes.coords[axis][keep]
            if sum(axis in axes.dims[other] for other in observed) > 1:
                axis = f"{axes.names[name]}_{axis}"
        dims[name], coords[axis] = [axis, *dims[name][keep.ndim :]], labels
    return dims, coords


def _container(
    values: Arrays,
    stats: Arrays,
    pointwise: Arrays,
    data: Arrays,
    axes: Axes,
    sites: Mapping[str, Site],
) -> Any:
    import arviz  # slow to import, and some versions print a notice

    is_old = arviz.__version__.startswith("0.")
    library, leading = (
        ("library", "default_dims") if is_old else ("inference_library", "sample_dims")
    )

    def dataset(arrays: Arrays, dims: Any, coords: Any, first: list[str]) -> Any:
        return arviz.dict_to_dataset(
            {axes.names[name]: x for name, x in arrays.items()},
            dims={
                axes.names[name]: dims[name][: x.ndim - len(first)] for name, x in arrays.items()
            },
            coords=coords,
            **{library: numpyro, leading: first},
        )

    row_dims, row_coords = _drop_masked(pointwise, data, axes, sites)
    groups = {
        "posterior": dataset(values, axes.dims, axes.coords, ["chain", "draw"]),
        "sample_stats": arviz.dict_to_dataset(
            stats, **{library: numpyro, leading: ["chain", "draw"]}
        ),
        "log_likelihood": dataset(pointwise, row_dims, row_coords, ["chain", "draw"]),
        "observed_data": dataset(data, row_dims, row_coords, []),
    }
    groups = {name: group for name, group in groups.items() if group.data_vars}
    if is_old:
        return arviz.InferenceData(**groups)
    container = arviz.from_dict({})
    for name, group in groups.items():
        container[name] = group
    return container
