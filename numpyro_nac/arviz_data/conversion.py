"""``to_arviz``: run a fitted model at each draw, and collect the results for ArviZ."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC

from numpyro_nac.arviz_data.container import Groups, as_container
from numpyro_nac.arviz_data.predictive_group import Predictive, draw_predictive
from numpyro_nac.checks.windows import Window
from numpyro_nac.inference.mle import MLEFit
from numpyro_nac.inference.model.axes import Axes
from numpyro_nac.inference.model.notices import warn
from numpyro_nac.inference.model.replay import (
    Arrays,
    KeyWatch,
    Site,
    count_cells,
    is_latent,
    map_draws,
    wrapped_censoring,
)
from numpyro_nac.inference.model.sites import (
    differing_sites,
    is_derived,
    is_factor,
    observed_sites,
    prior_sites,
    row_factors,
    row_shape,
)
from numpyro_nac.inference.model.weights import weight
from numpyro_nac.inference.posterior import Posterior
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.fit_draws import FitDraws
from numpyro_nac.inference.reading.latents import differs
from numpyro_nac.inference.reading.reader import Fit, read_fit
from numpyro_nac.inference.reading.stored import call_attributes
from numpyro_nac.inference.reading.unrecorded import refuse_forgotten_arguments
from numpyro_nac.jax_utils.concrete import is_concrete
from numpyro_nac.tree import Tree, require_tree

# These prefixes keep a replay's other results apart from its sites.
_PRIOR = " log-prior of "
_CHECKSUM = " sum of the values of "  # Data have the same sum at every draw.


@takes_fit
def to_arviz(
    fit: Fit,
    /,
    *model_args: Any,
    tree: Tree | None = None,
    num_samples: int | None = None,
    rng_key: jax.Array | None = None,
    log_likelihood: bool = True,
    log_prior: bool = False,
    posterior_predictive: bool = False,
    window: Window | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    **model_kwargs: Any,
) -> Any:
    """Convert a fit to ArviZ data, with named axes and the pointwise log-likelihood.

    Args:
        fit: A result of ``fit_nuts`` or ``fit_svi``. Or an ``MCMC`` that has run, ``(svi,
            result)``, or ``(model, draws)`` with ArviZ data or with the draws by site name, on one
            leading axis.
        *model_args: The model's arguments. A result of ``fit_nuts`` or ``fit_svi`` remembers its
            own, so it needs none.
        tree: The source of the node and column labels; by default, the model's own tree.
        num_samples: For ``(svi, result)``, the number of draws from the guide; 1,000 by default.
        rng_key: The key for those draws, for replicates, and for random numbers that deterministic
            sites take from ``numpyro.prng_key()``; a fixed one by default.
        log_likelihood: Whether to compute the log-likelihood of every row that is not masked, times
            its weight. It covers all rows even if the model takes minibatches.
        log_prior: Whether to add each latent site's log density, for prior sensitivity.
        posterior_predictive: Whether to add a replicate of the data for each draw, censored as the
            data were.
        window: How the data were censored, as in ``plots.kaplan_meier``.
        coords: Labels by axis name, in place of those found.
        dims: Axis names by site, in place of those found. ``"node"`` and ``"outcome"`` bring the
            tree's labels.
        **model_kwargs: The model's keyword arguments.

    Returns:
        An ``InferenceData`` on ArviZ 0.x, and a ``DataTree`` on 1.x.

    Raises:
        TypeError: If ``fit`` is a result of ``fit_mle`` or no fit at all, if the model cannot take
            the arguments, or if it has an argument with the name of a keyword that you pass.
        ValueError: If the arguments are not those that were fitted, or the model has no pointwise
            log-likelihood that LOO could use, as with latent times.

    Example:
        >>> import numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> def model(y):
        ...     mean = numpyro.sample("mean", dist.Normal())
        ...     with numpyro.plate("patient", len(y)):
        ...         numpyro.sample("y", dist.Normal(mean), obs=y)
        >>> draws = {"mean": np.linspace(-1, 1, 100)}
        >>> data = nac.to_arviz((model, draws), np.zeros(5))
        >>> dict(data.log_likelihood["y"].sizes)
        {'chain': 1, 'draw': 100, 'patient': 5}
    """
    if tree is not None:
        require_tree(tree)
    flags = {"log_prior": log_prior, "posterior_predictive": posterior_predictive}
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_ | None):
            raise TypeError(f"{name} is {flag!r:.80}. Pass True or False.")
    if window is not None and not posterior_predictive:
        raise TypeError("window says how to censor replicates. Pass posterior_predictive=True too.")
    if isinstance(fit, MLEFit):
        raise TypeError(
            "A result of fit_mle is one point, so ArviZ would find no uncertainty in it, and its "
            "LOO would be the in-sample fit. Print it, and compare models by its aic or bic."
        )
    key = jax.random.key(0) if rng_key is None else rng_key
    count = 1000 if num_samples is None else num_samples
    posterior = read_fit(fit, model_args, model_kwargs, count, key, caller="to_arviz")
    if num_samples is not None and posterior.kind != "svi":
        raise ValueError(
            f"num_samples is {num_samples!r}, but it sets the number of draws from (svi, result), "
            "and an MCMC keeps all of its own, as do a result of fit_nuts or fit_svi and the pair "
            "(model, draws). Leave it out."
        )

    # A sampler has stored its deterministic sites, so the model must run again at each draw only
    # for the other groups, or for a Posterior that is given other arguments.
    is_mcmc, first = posterior.kind == "mcmc", posterior.draw(0)
    is_stale = isinstance(fit, Posterior) and bool(model_args or model_kwargs)
    needs_replay = any([log_likelihood, log_prior, posterior_predictive, is_stale, not is_mcmc])
    trace_at = partial(FitDraws.trace, needs_every_latent=needs_replay)
    watch = KeyWatch(posterior.model.fn)
    # NumPyro's own fits are refused below if their rows are new. Any other may be given new rows.
    allows_new_rows = posterior.kind == "draws" or posterior.unchecked_fit is None
    trace = trace_at(_with(posterior, fn=watch), first, check_shapes=allows_new_rows)
    observed = observed_sites(trace)
    factors = row_factors(trace, observed) if log_likelihood else {}
    if log_likelihood:
        _refuse_one_point(posterior)
    if posterior_predictive:
        _refuse_wrapped_censoring(trace, observed)
    priors = prior_sites(trace, observed) if log_prior else []
    values = {name: posterior.draws[name] for name in trace if name in posterior.draws}
    derived = [name for name, site in trace.items() if is_derived(site)]
    if is_mcmc:
        # The sampler gave every draw one key. That must stay only if its target depends on it.
        free = _with(posterior, has_one_key=False)
        random = differing_sites(trace, trace_at(free, first)) if watch.was_asked else []
        if any(trace[name]["type"] == "sample" for name in random):
            random = []
        posterior = free if random else posterior
        derived = [name for name in derived if needs_replay or name in random]
    scored = [*observed, *factors] if log_likelihood else []
    if needs_replay or derived:
        values |= _replay(posterior, key, trace, derived, scored, priors, needs_replay)
    if needs_replay and posterior.unchecked_fit is not None:
        at_last_draw = sum(np.sum(values[name][posterior.shape[1] - 1]) for name in scored)
        refuse_forgotten_arguments(
            posterior.unchecked_fit,
            posterior.model,
            trace,
            expects_fitted_data=True,
            scored=(scored, float(at_last_draw)) if is_mcmc and scored else None,
        )
        posterior = replace(posterior, unchecked_fit=None)
    for factor, name in factors.items():
        values[name] += values.pop(factor)
    sums = {name: values.pop(_CHECKSUM + name, np.zeros(1)) for name in scored}
    latent_data = [name for name in sums if np.ptp(sums[name])]
    if log_likelihood:
        _report_latent_data(latent_data, observed)
    if isinstance(fit, MCMC):
        _warn_of_uncollected_divergences(fit, posterior.stats)
    values = {name: x.reshape(*posterior.shape, *x.shape[1:]) for name, x in values.items()}
    pointwise = {name: values.pop(name) for name in observed if log_likelihood}
    pointwise = {name: x for name, x in pointwise.items() if name not in latent_data}
    densities = {name: values.pop(_PRIOR + name) for name in priors}
    data = {name: _observed_value(trace[name]) for name in observed if not is_factor(trace[name])}
    # An MCMC's draws can be converted without checking its arguments, which are then not recorded.
    is_checked = posterior.unchecked_fit is None
    attributes = call_attributes(posterior.model, data.values()) if is_checked else {}
    if latent_data or not log_likelihood:
        last = trace_at(posterior, posterior.draw(len(posterior) - 1))
        data = {n: _without_latent_cells(x, _observed_value(last[n])) for n, x in data.items()}
    predictive = Predictive({}, {}, {}, {})
    if posterior_predictive:
        predictive = draw_predictive(posterior, key, trace, list(data), window)
        data |= predictive.data

    shapes = {name: x.shape[2:] for name, x in (densities | values).items()}
    shapes |= {
        name: data[name].shape if name in data else row_shape(trace[name]) for name in observed
    }
    sites = {name: site for name, site in trace.items() if name in shapes}
    axes = Axes(sites, shapes, tree, coords or {}, dims or {}, partial(trace_at, posterior, first))
    values = {name: values[name] for name in sites if name in values}
    params = {
        name: np.asarray(site["value"])
        for name, site in trace.items()
        if site["type"] == "param" and name not in values and _is_one_array(site)
    }
    groups = Groups(values, posterior.stats, pointwise, densities, data, params, predictive)
    return as_container(groups, axes, sites, attributes)


def _is_one_array(site: Site) -> bool:
    """Say whether a site holds a single array, as opposed to a network's dict of arrays."""
    return jax.tree_util.all_leaves([site["value"]])


def _with(posterior: FitDraws, **changes: Any) -> FitDraws:
    """Return the same draws, with these fields of their ``Program`` changed."""
    return replace(posterior, model=replace(posterior.model, **changes))


def _observed_value(site: Site) -> np.ndarray:
    """Return a site's data as a NumPy array over all its rows, with NaN in any masked cell."""
    value = site["value"]
    value = value.astype(float).filled(np.nan) if np.ma.is_masked(value) else value
    return np.array(np.broadcast_to(value, row_shape(site) + site["fn"].event_shape))


def _without_latent_cells(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Put NaN in the cells that differ between two draws, since those are not data."""
    is_latent_cell = differs(first, last)
    return np.where(is_latent_cell, np.nan, first) if is_latent_cell.any() else first


def _replay(
    posterior: FitDraws,
    key: jax.Array,
    trace: Mapping[str, Site],
    derived: Collection[str],
    observed: Collection[str],
    priors: Collection[str],
    needs_every_latent: bool,
) -> Arrays:
    """Run the model at each draw, and return its results with the draws on a first axis.

    Args:
        posterior: The draws and their model.
        key: The key for the model's random numbers.
        trace: The model's sites at the first draw.
        derived: The deterministic sites whose values to return.
        observed: The sites whose weighted log-likelihood to return, by row. If a site's data are
            computed from the draws, their sum is also returned, under the prefix ``_CHECKSUM``.
        priors: The sites whose log density to return, under the prefix ``_PRIOR``.
        needs_every_latent: Whether a latent site that has no draws is an error.
    """

    def evaluate(draw: Arrays, position: jax.Array) -> dict[str, jax.Array]:
        """Return the results at one draw."""
        own_key = posterior.key_at(key, position)
        sites = posterior.trace(draw, own_key, needs_every_latent=needs_every_latent)
        result = {name: jnp.asarray(sites[name]["value"]) for name in derived}
        for name in observed:
            log_prob = sites[name]["fn"].log_prob(sites[name]["value"])
            # LOO divides a row's term out of the posterior, so it needs the term that went in.
            result[name] = jnp.broadcast_to(weight(sites[name]) * log_prob, row_shape(sites[name]))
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


def _refuse_one_point(posterior: FitDraws) -> None:
    """Raise a ValueError if SVI's draws are all the same point, for which LOO means nothing."""
    draws = posterior.draws.values()
    if posterior.kind == "svi" and len(posterior) > 1 and all((x == x[0]).all() for x in draws):
        raise ValueError(
            "The guide gives the same point at every draw, as AutoDelta does, so LOO would be the "
            "in-sample fit. Use a guide with a spread, or pass log_likelihood=False."
        )


def _refuse_wrapped_censoring(trace: Mapping[str, Site], observed: Collection[str]) -> None:
    """Raise a ValueError if a NumPyro wrapper hides the censoring that replicates need."""
    for name in observed:
        if any(map(np.any, jax.tree.leaves(wrapped_censoring(trace[name]["fn"])))):
            raise ValueError(
                f"Site {name!r} has a censored copula inside one of NumPyro's mixtures or "
                "transforms, so its replicates would not be censored as the data are. Use "
                "nac.Mixture, or leave out posterior_predictive."
            )


def _report_latent_data(names: Sequence[str], observed: Collection[str]) -> None:
    """Warn that the named sites get no log-likelihood, because their data change with the draws.

    It is a ValueError if that leaves none of the ``observed`` sites.
    """
    if not names:
        return
    message = (
        f"The values that site {names[0]!r} observes change from draw to draw, as latent times do, "
        "so it has no pointwise log-likelihood that LOO could use. For that, pass (model, draws) "
        "with a model that observes the censored cells themselves."
    )
    if len(names) == len(observed):
        raise ValueError(f"{message} Otherwise pass log_likelihood=False.")
    warn(f"{message} The log_likelihood group has only the other sites.")


def _warn_of_uncollected_divergences(mcmc: MCMC, stats: Arrays) -> None:
    """Warn if a Gibbs sampler with HMC steps was run without recording their divergences."""
    if hasattr(mcmc.last_state, "hmc_state") and "diverging" not in stats:
        warn(
            "This sampler did not record its divergences, so ArviZ cannot show any. Run it with "
            "extra_fields=['hmc_state.diverging']."
        )
