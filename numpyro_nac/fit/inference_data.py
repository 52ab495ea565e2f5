"""A fit as ArviZ data."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import MCMC
from numpyro.primitives import Messenger

from numpyro_nac.fit import fits
from numpyro_nac.fit.axes import Axes
from numpyro_nac.fit.influence import Probe
from numpyro_nac.fit.replay import (
    Arrays,
    Program,
    Site,
    count_cells,
    is_latent,
    map_draws,
    model_key,
)
from numpyro_nac.fit.sites import (
    has_data,
    is_derived,
    is_factor,
    observed_sites,
    row_shape,
    stand_in,
    weight,
)
from numpyro_nac.tree import Tree, require_tree

# Beside the sites of a replay: the sum that a sampler sees, with the sites' scales.
_TOTAL = " log-likelihood"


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
        rng_key: The key for those draws, and for random numbers that deterministic sites take
            from ``numpyro.prng_key()``; a fixed one by default.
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
    kwargs = fits.model_keywords(
        fit, model_args, model_kwargs, {**own, "coords": coords, "dims": dims}
    )
    if tree is not None:
        require_tree(tree)
    key = jax.random.key(0) if rng_key is None else rng_key
    if isinstance(fit, MCMC):
        if num_samples is not None:
            raise ValueError(
                f"num_samples is {num_samples!r}, but it sets the number of draws from an SVI "
                "guide, and an MCMC keeps all of its own. Leave it out."
            )
        posterior = fits.read_mcmc(fit, model_args, kwargs)
    else:
        count = 1000 if num_samples is None else num_samples
        posterior = fits.read_svi(fit[0], fit[1], model_args, kwargs, count, key)

    # An MCMC has stored its deterministic sites, so only the log-likelihood needs every latent.
    needs_replay = log_likelihood or not isinstance(fit, MCMC)
    first = {name: draws[0] for name, draws in posterior.draws.items()}
    trace_at = partial(_trace_at, needs_every_latent=needs_replay)
    watched = _KeyWatch(posterior.model.fn)
    trace = trace_at(replace(posterior.model, fn=watched), first)
    observed = observed_sites(trace, warn=log_likelihood)
    values = {name: posterior.draws[name] for name in trace if name in posterior.draws}
    derived = [name for name, site in trace.items() if is_derived(site)]
    model = posterior.model
    if isinstance(fit, MCMC):
        # The sampler gave every draw one key. That must stay only if its target depends on it.
        free = replace(model, has_one_key=False)
        random = _differing(trace, trace_at(free, first)) if watched.was_asked else []
        if any(trace[name]["type"] == "sample" for name in random):
            random = []
        model = free if random else model
        derived = [name for name in derived if needs_replay or name in random]
    if needs_replay or derived:
        scored = observed if log_likelihood else []
        values |= _replay(partial(trace_at, model), posterior, key, trace, derived, scored)
        totals = values.pop(_TOTAL)
        if isinstance(fit, MCMC) and log_likelihood:
            fits.warn_of_other_data(fit, model, observed, totals[posterior.shape[1] - 1])
    values = {name: x.reshape(*posterior.shape, *x.shape[1:]) for name, x in values.items()}
    pointwise = {name: values.pop(name) for name in observed if log_likelihood}
    data = {name: _observed_value(trace[name]) for name in observed if not is_factor(trace[name])}

    shapes = {name: x.shape[2:] for name, x in values.items()}
    shapes |= {
        name: data[name].shape if name in data else row_shape(trace[name]) for name in observed
    }
    sites = {name: site for name, site in trace.items() if name in shapes}
    point = {name: first[name] for name in sites if name in first and is_latent(sites[name])}
    probe = Probe(partial(trace_at, model), point, count_cells(trace))
    axes = Axes(sites, shapes, observed, tree, coords or {}, dims or {}, probe)
    if note := axes.note(sites, "Pass dims={site: [axis, ...]}, or give"):
        warnings.warn(note, stacklevel=2)
    values = {name: values[name] for name in sites if name in values}
    return _container(values, posterior.stats, pointwise, data, axes, sites)


def _trace_at(
    model: Program, draw: Mapping[str, Any], key: Any = 0, *, needs_every_latent: bool
) -> dict[str, Site]:
    def value(site: Site) -> Any:
        name = site["name"]
        if name in draw:
            return jnp.asarray(draw[name])
        if needs_every_latent:
            raise ValueError(
                f"Site {name!r} is not observed, and the fit has no draws of it. If it is data, "
                "pass to_arviz the arguments that the model was fitted with. If an MCMC summed it "
                "out or did not collect it, pass log_likelihood=False."
            )
        return stand_in(site)

    return model.trace(value, key)


class _KeyWatch(Messenger):
    was_asked = False

    def process_message(self, msg: Site) -> None:
        self.was_asked |= msg["type"] == "prng_key"


def _differing(first: Mapping[str, Site], second: Mapping[str, Site]) -> list[str]:
    """The deterministic sites whose value differs in two traces, and those whose density does."""

    def result(site: Site) -> Any:
        if site["type"] == "sample":
            return weight(site) * site["fn"].log_prob(site["value"])
        return site["value"] if is_derived(site) else 0.0

    return [
        name
        for name, site in first.items()
        if not np.array_equal(result(site), result(second[name]), equal_nan=True)
    ]


def _observed_value(site: Site) -> np.ndarray:
    value = site["value"]
    value = value.astype(float).filled(np.nan) if np.ma.is_masked(value) else value
    return np.array(np.broadcast_to(value, row_shape(site) + site["fn"].event_shape))


def _replay(
    trace_at: Callable[[Arrays, jax.Array], Mapping[str, Site]],
    posterior: fits.Posterior,
    key: jax.Array,
    trace: Mapping[str, Site],
    derived: Collection[str],
    observed: Collection[str],
) -> Arrays:
    """For each draw, the deterministic sites' values and the observed sites' log-likelihoods."""

    def evaluate(draw: Arrays, position: jax.Array) -> dict[str, jax.Array]:
        sites = trace_at(draw, model_key(key, position))
        result = {name: jnp.asarray(sites[name]["value"]) for name in derived}
        result[_TOTAL] = jnp.zeros(())
        for name in observed:
            log_prob = sites[name]["fn"].log_prob(sites[name]["value"])
            result[name] = jnp.broadcast_to(log_prob, row_shape(sites[name]))
            result[_TOTAL] += jnp.sum(weight(sites[name]) * log_prob)
        return result

    latent = {n: x for n, x in posterior.draws.items() if n in trace and is_latent(trace[n])}
    return map_draws(evaluate, latent, math.prod(posterior.shape), count_cells(trace))


def _drop_masked(
    pointwise: Arrays, data: Arrays, axes: Axes, sites: Mapping[str, Site]
) -> tuple[dict[str, list[str]], Arrays]:
    """Remove masked rows in place, and return the axes and labels of what is left.

    Left in as zeros, they would count as observations, and ArviZ 1.x's LOO would raise.
    """
    dims, coords = dict(axes.dims), dict(axes.coords)
    observed = list({**pointwise, **data})
    for name in observed:
        cells, rows = has_data(sites[name]), row_shape(sites[name])
        keep = np.array(cells.any(axis=tuple(range(len(rows), cells.ndim))))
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


def _summary_order(values: Arrays, axes: Axes) -> tuple[list[str], list[str]]:
    """The sites in an order that ArviZ 1.3's summary labels rightly, and those that it cannot.

    It lays out every site's values by the order in which their axes first appear in the data set,
    but its labels by the site's own order. So the two must agree.
    """
    long = {name: [a for a in axes.dims[name] if len(axes.coords[a]) > 1] for name in values}

    def misread(order: list[str]) -> list[str]:
        seen = list(dict.fromkeys(axis for name in order for axis in long[name]))
        shown = {name: [axis for axis in seen if axis in own] for name, own in long.items()}
        return [name for name, own in long.items() if shown[name] != own[: len(shown[name])]]

    order: list[str] = []
    rest = list(values) if misread(list(values)) else []
    while rest:
        order.append(min(rest, key=lambda name: len(misread([*order, name]))))
        rest.remove(order[-1])
    return order or list(values), misread(order)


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

    order, misread = _summary_order(values, axes)
    values = {name: values[name] for name in order}
    if misread and not is_old:
        warnings.warn(
            f"az.summary of ArviZ 1.3 prints the values of {', '.join(map(repr, misread))} against "
            "the wrong labels, because of the axes that other sites share. The data are right: "
            "summarise one site at a time, with var_names.",
            stacklevel=3,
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
