"""A fit as ArviZ data."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import HMC, MCMC
from numpyro.infer.util import potential_energy
from numpyro.primitives import Messenger

from numpyro_nac.arrays.concrete import is_concrete
from numpyro_nac.arrays.eager import jit_for
from numpyro_nac.fit.arviz_container import Groups, as_container
from numpyro_nac.fit.axes import Axes
from numpyro_nac.fit.influence import Probe
from numpyro_nac.fit.integration_error import integration_problem
from numpyro_nac.fit.keywords import UNSET, Unset, offer
from numpyro_nac.fit.predictive_group import Predictive, draw_predictive
from numpyro_nac.fit.reader import Fit, Posterior, model_of, read_fit
from numpyro_nac.fit.replay import Arrays, OneKey, Program, Site, count_cells, is_latent, map_draws
from numpyro_nac.fit.sites import (
    is_derived,
    is_factor,
    observed_sites,
    prior_sites,
    row_shape,
)
from numpyro_nac.fit.weights import weight
from numpyro_nac.fit.windows import WINDOW_KINDS, Window
from numpyro_nac.tree import Tree, require_tree

# Beside the sites of a replay: the sum that a sampler sees, with the sites' scales.
_TOTAL = " log-likelihood"
_PRIOR = " log-prior of "
_CHECKSUM = " sum of the values of "  # which tells whether they are data
_DRAWS_CHECKED = 4  # for the error of num_points


def to_arviz(
    fit: Fit,
    /,
    *model_args: Any,
    tree: Tree | None = None,
    num_samples: int | None = None,
    rng_key: jax.Array | None = None,
    log_likelihood: bool = True,
    log_prior: bool | Unset = UNSET,
    posterior_predictive: bool | Unset = UNSET,
    window: Window | Unset | None = UNSET,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    **model_kwargs: Any,
) -> Any:
    """Convert a fit to ArviZ data, with named axes and the pointwise log-likelihood.

    Args:
        fit: An ``MCMC`` that has run, ``(svi, result)``, or ``(model, draws)`` with ArviZ data or
            with the draws by site name, on one leading axis.
        *model_args: The model's arguments, as given to ``run``.
        tree: The source of the node and column labels; by default, the model's own tree. A model
            with an argument named ``tree`` receives it too.
        num_samples: The number of draws from an SVI guide; 1,000 by default.
        rng_key: The key for those draws, and for random numbers that deterministic sites take
            from ``numpyro.prng_key()``; a fixed one by default.
        log_likelihood: Whether to compute the log-likelihood: of every row that is not masked,
            unscaled, even if the model minibatches.
        log_prior: Whether to add each latent site's log density, for prior sensitivity.
        posterior_predictive: Whether to add the data drawn anew for each draw, and censored as
            they were.
        window: How they were censored, as in ``plots.kaplan_meier``. A model that has an argument
            with this name, or with one of the two before, gets it instead.
        coords: Labels by axis name, in place of those found.
        dims: Axis names by site, in place of those found. ``"node"`` and ``"outcome"`` bring the
            tree's labels.
        **model_kwargs: The model's keyword arguments.

    Returns:
        An ``InferenceData`` on ArviZ 0.x, and a ``DataTree`` on 1.x.
    """
    if tree is not None:
        require_tree(tree)
    take = partial(offer, model_of(fit), model_args, model_kwargs)
    has_prior = take("log_prior", log_prior, bool)
    has_predictive = take("posterior_predictive", posterior_predictive, bool)
    own_window = take("window", window, WINDOW_KINDS)
    if own_window is not None and not has_predictive and "window" not in model_kwargs:
        raise TypeError("window says how to censor replicates. Pass posterior_predictive=True too.")
    key = jax.random.key(0) if rng_key is None else rng_key
    count = 1000 if num_samples is None else num_samples
    options = dict(tree=tree, num_samples=num_samples, rng_key=rng_key, coords=coords, dims=dims)
    posterior = read_fit(
        fit, model_args, model_kwargs, count, key, caller="to_arviz", options=options
    )
    if posterior.kind == "mle":
        raise TypeError(
            "A result of fit_mle is one point, so ArviZ would find no uncertainty in it, and its "
            "LOO would be the in-sample fit. Print it, and compare models by its aic or bic."
        )
    if num_samples is not None and posterior.kind != "svi":
        raise ValueError(
            f"num_samples is {num_samples!r}, but it sets the number of draws from an SVI guide, "
            "and an MCMC keeps all of its own, as does the pair (model, draws). Leave it out."
        )

    # An MCMC has stored its deterministic sites, so only the other groups need every latent.
    is_mcmc, first = posterior.kind == "mcmc", posterior.draw(0)
    needs_replay = bool(log_likelihood or has_prior or has_predictive or not is_mcmc)
    trace_at = partial(Posterior.trace, needs_every_latent=needs_replay)
    watch = _KeyWatch(posterior.model.fn)
    trace = trace_at(_with(posterior, fn=watch), first, check_shapes=posterior.kind == "draws")
    observed = observed_sites(trace, warn=log_likelihood)
    priors = prior_sites(trace, observed) if has_prior else []
    values = {name: posterior.draws[name] for name in trace if name in posterior.draws}
    derived = [name for name, site in trace.items() if is_derived(site)]
    if is_mcmc:
        # The sampler gave every draw one key. That must stay only if its target depends on it.
        free = _with(posterior, has_one_key=False)
        random = _differing(trace, trace_at(free, first)) if watch.was_asked else []
        if any(trace[name]["type"] == "sample" for name in random):
            random = []
        posterior = free if random else posterior
        derived = [name for name in derived if needs_replay or name in random]
    if needs_replay or derived:
        scored = observed if log_likelihood else []
        values |= _replay(posterior, key, trace, derived, scored, priors, needs_replay)
        totals = values.pop(_TOTAL)
        if is_mcmc and log_likelihood:
            _warn_of_other_data(fit, posterior.model, observed, totals[posterior.shape[1] - 1])
    if log_likelihood:
        sums = {name: values.pop(_CHECKSUM + name, np.zeros(1)) for name in observed}
        _warn_of_doubtful_likelihood(posterior, trace, [n for n in sums if np.ptp(sums[n])])
    values = {name: x.reshape(*posterior.shape, *x.shape[1:]) for name, x in values.items()}
    pointwise = {name: values.pop(name) for name in observed if log_likelihood}
    densities = {name: values.pop(_PRIOR + name) for name in priors}
    data = {name: _observed_value(trace[name]) for name in observed if not is_factor(trace[name])}
    predictive = Predictive({}, {}, {}, {})
    if has_predictive:
        predictive = draw_predictive(posterior, key, trace, list(data), own_window)
        data |= predictive.data

    shapes = {name: x.shape[2:] for name, x in (densities | values).items()}
    shapes |= {
        name: data[name].shape if name in data else row_shape(trace[name]) for name in observed
    }
    sites = {name: site for name, site in trace.items() if name in shapes}
    point = {name: first[name] for name in sites if name in first and is_latent(sites[name])}
    probe = Probe(partial(trace_at, posterior), point, count_cells(trace))
    axes = Axes(sites, shapes, observed, tree, coords or {}, dims or {}, probe)
    if note := axes.note(sites, "Pass dims={site: [axis, ...]}, or give"):
        warnings.warn(note, stacklevel=2)
    values = {name: values[name] for name in sites if name in values}
    params = {
        name: np.asarray(site["value"])
        for name, site in trace.items()
        if site["type"] == "param" and name not in values and _is_one_array(site)
    }
    groups = Groups(values, posterior.stats, pointwise, densities, data, params, predictive)
    return as_container(groups, axes, sites)


def _is_one_array(site: Site) -> bool:
    return jax.tree_util.all_leaves([site["value"]])


def _with(posterior: Posterior, **changes: Any) -> Posterior:
    return replace(posterior, model=replace(posterior.model, **changes))


class _KeyWatch(Messenger):
    """Notes whether the model calls ``numpyro.prng_key()``."""

    was_asked = False

    def process_message(self, msg: Site) -> None:
        self.was_asked |= msg["type"] == "prng_key"


def _differing(first: Mapping[str, Site], second: Mapping[str, Site]) -> list[str]:
    """The deterministic sites whose value differs in two traces, and those whose density does."""

    def result(site: Site) -> jax.Array | float:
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
    posterior: Posterior,
    key: jax.Array,
    trace: Mapping[str, Site],
    derived: Collection[str],
    observed: Collection[str],
    priors: Collection[str],
    needs_every_latent: bool,
) -> Arrays:
    """For each draw, the deterministic sites' values and the other sites' log densities."""

    def evaluate(draw: Arrays, position: jax.Array) -> dict[str, jax.Array]:
        own_key = posterior.key_at(key, position)
        sites = posterior.trace(draw, own_key, needs_every_latent=needs_every_latent)
        result = {name: jnp.asarray(sites[name]["value"]) for name in derived}
        result[_TOTAL] = jnp.zeros(())
        for name in observed:
            log_prob = sites[name]["fn"].log_prob(sites[name]["value"])
            result[name] = jnp.broadcast_to(log_prob, row_shape(sites[name]))
            result[_TOTAL] += jnp.sum(weight(sites[name]) * log_prob)
            if not is_concrete(value := sites[name]["value"]):
                value = jnp.asarray(value, float)
                result[_CHECKSUM + name] = jnp.sum(value, where=jnp.isfinite(value))
        for name in priors:
            log_prob = weight(sites[name]) * sites[name]["fn"].log_prob(sites[name]["value"])
            result[_PRIOR + name] = log_prob if is_latent(sites[name]) else jnp.sum(log_prob)
        return result

    inputs = {n for n, site in trace.items() if is_latent(site) or site["type"] == "param"}
    draws = {name: x for name, x in posterior.draws.items() if name in inputs}
    return map_draws(evaluate, draws, len(posterior), count_cells(trace))


def _warn_of_doubtful_likelihood(
    posterior: Posterior, trace: Mapping[str, Site], latent: Collection[str]
) -> None:
    positions = np.unique(np.linspace(0, len(posterior) - 1, _DRAWS_CHECKED).astype(int))
    points = map(posterior.draw, positions.tolist())
    if problem := integration_problem(trace, posterior.trace, points):
        warnings.warn(problem, stacklevel=3)
    for name in latent:
        warnings.warn(
            f"The values that site {name!r} observes change from draw to draw, as latent times do. "
            "Its pointwise log-likelihood is conditional on them, so LOO and WAIC from it do not "
            "measure how well a new row is predicted. For those, pass (model, draws) with a model "
            "that observes the censored cells themselves.",
            stacklevel=3,
        )


def _warn_of_other_data(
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
    # Half the digits, since the sampler's program sums the same terms in another order.
    tolerance = np.sqrt(np.finfo(expected.dtype).eps)
    if not np.isclose(found, expected, rtol=tolerance, atol=tolerance):
        warnings.warn(
            f"These are not the arguments that the MCMC ran with: at its last draw they give a "
            f"log density of {-found:.8g}, where it had {-expected:.8g}. Unless you mean to score "
            "other data, pass to_arviz the same arguments as mcmc.run.",
            stacklevel=3,
        )
