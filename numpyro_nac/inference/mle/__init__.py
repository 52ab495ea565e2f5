"""Maximum likelihood for an ordinary NumPyro model.

``likelihood.py`` turns the model into a function of one unconstrained vector, and ``search.py``
maximises that. ``errors.py`` and ``uncertainty.py`` turn the curvature at the maximum into standard
errors and covariances. Where a normal approximation is poor, ``corrections.py`` replaces it by the
profile likelihood. ``result.py`` is what the user sees.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from numpyro_nac.inference.mle.errors import sandwich_errors, standard_errors
from numpyro_nac.inference.mle.likelihood import Likelihood
from numpyro_nac.inference.mle.ratio_test.fit_outline import start_outline
from numpyro_nac.inference.mle.result import MLEFit, call_of, normal_draws
from numpyro_nac.inference.mle.search import maximise
from numpyro_nac.inference.mle.uncertainty import measure_uncertainty
from numpyro_nac.inference.mode import find_start
from numpyro_nac.inference.model.argument_arrays import widen_floats
from numpyro_nac.inference.model.call import refuse_shared_keywords, remember_call
from numpyro_nac.inference.model.line_labels import entry_labels, shown_sites
from numpyro_nac.inference.model.notices import warn
from numpyro_nac.inference.model.precision import in_float64
from numpyro_nac.inference.model.sharded_arguments import ShardedArguments
from numpyro_nac.inference.model.sites import is_derived
from numpyro_nac.inference.model.weights import count_rows, with_readable_weights
from numpyro_nac.jax_utils.concrete import is_concrete

__all__ = ["MLEFit", "call_of", "fit_mle", "normal_draws"]

_NO_SANDWICH = (
    "There are no standard errors, because fractional weights are read as sampling weights, which "
    "need the sandwich. {} If the weights count repeated rows, use fit.table(weights='counts')."
)


@refuse_shared_keywords
@in_float64
def fit_mle(
    model: Callable[..., Any],
    /,
    *args: Any,
    init_values: Mapping[str, Any] | None = None,
    max_steps: int = 2000,
    **kwargs: Any,
) -> MLEFit:
    """Maximise a NumPyro model's likelihood, with standard errors from the exact Hessian.

    Every latent site and ``param`` is a parameter. A prior gives its support and a starting value;
    neither its density nor a Jacobian enters. The likelihood is that of the observed sites and the
    factors, with their masks and scales, on all rows even if a plate subsamples. There is a warning
    if no maximum is reached, if it is on a boundary, or if the Hessian is singular. The fit
    computes in float64, whether or not the program has enabled that.

    Weights go in ``handlers.scale``. Fractional ones are read as sampling weights, and the standard
    errors are then the sandwich's. Whole numbers are read as counts of repeated rows, unless you
    ask for ``fit.table(weights="sampling")``.

    Args:
        model: The model, as it would be given to NUTS.
        *args: Its arguments.
        init_values: Starting values for some or all parameters, by site.
        max_steps: The most BFGS iterations.
        **kwargs: Its keyword arguments.

    Returns:
        The fit, with the estimates in ``params`` and their ``std_errors``. Print it for a summary,
        or call its ``table``, ``covariance`` or ``profile``. The plots and ``posterior_joint`` take
        it without the model's arguments.

    Raises:
        ValueError: If the likelihood is not finite at any start that was tried, in which case the
            message names the cell or the parameter at fault. Also if the model observes nothing,
            has a discrete latent site, or cannot take the ``init_values``.
        TypeError: If you pass ``init_values`` or ``max_steps`` and the model has an argument of
            that name.

    Example:
        >>> import numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> def model(time):
        ...     rate = numpyro.sample("rate", dist.LogNormal())
        ...     numpyro.sample("time", dist.Exponential(rate), obs=time)
        >>> fit = nac.fit_mle(model, np.array([1.0, 2.0, 2.0, 3.0]))
        >>> print(f"{fit.params['rate']:.4f} {fit.std_errors['rate']:.4f}", fit.converged)
        0.5000 0.2500 True
    """
    if not callable(model):
        raise TypeError(f"model is {model!r:.80}. Pass the model's function, then its arguments.")
    if not isinstance(init_values, Mapping | None):
        raise TypeError(f"init_values is {init_values!r:.80}. Pass a dict of values by site name.")
    if not (isinstance(max_steps, Integral) and max_steps > 0):
        raise ValueError(f"max_steps is {max_steps!r}. Pass a whole number, from 1.")
    if not is_concrete(ShardedArguments(args, kwargs).arrays):
        raise ValueError(
            "fit_mle cannot take data that are spread over several processes. Pass it the plain "
            "arrays, or use fit_nuts or fit_svi."
        )
    args, kwargs = widen_floats(with_readable_weights(model, args, kwargs))
    likelihood = Likelihood(model, args, kwargs, init_values or {})
    places = [at for name, at in likelihood.slices.items() if name not in (init_values or {})]
    start = find_start(likelihood.loss_and_gradient, likelihood.guess, places)
    if likelihood.loss_and_gradient(start)[0] == math.inf:
        raise ValueError(likelihood.explain_start(start))
    start = likelihood.drop_idle_fillers(start)
    with np.errstate(all="ignore"):  # a probe may overflow, and is then simply rejected
        maximum = maximise(likelihood, start, max_steps)

    found = likelihood.values(maximum.x)
    derived = [name for name, site in likelihood.sites.items() if is_derived(site)]
    values = {
        name: found[name] for name in likelihood.sites if name in [*likelihood.slices, *derived]
    }
    labels = entry_labels(lambda: likelihood.trace_with(values), values)
    params = {name: values[name] for name in likelihood.slices}
    shown = shown_sites(params, {name: values[name] for name in derived})
    errors, slopes, problems, converged = standard_errors(
        likelihood, maximum, values, labels, shown
    )
    for name, is_filler in likelihood.find_fillers(maximum.x).items():
        if name in derived:
            errors[name][is_filler] = values[name][is_filler] = np.nan
    uncertainty = measure_uncertainty(likelihood, maximum, slopes, errors)
    if uncertainty.weighting == "fractional":
        if isinstance(uncertainty.sandwich, str):
            problems.append(_NO_SANDWICH.format(uncertainty.sandwich))
            errors = {name: np.full_like(error, np.nan) for name, error in errors.items()}
        else:
            errors = sandwich_errors(likelihood, maximum, errors, uncertainty.sandwich)
    for message in problems:
        warn(message)
    return MLEFit(
        params=params,
        std_errors={name: errors[name] for name in likelihood.slices},
        derived={name: values[name] for name in derived},
        derived_std_errors={name: errors[name] for name in derived},
        log_likelihood=-maximum.loss,
        num_params=len(maximum.x),
        num_observations=count_rows(likelihood.sites),
        converged=converged,
        problems=tuple(problems),
        model=model,
        _labels=labels,
        _call=remember_call(model, args, kwargs, likelihood.sites),
        _uncertainty=uncertainty,
        _outline=start_outline(likelihood, maximum) if converged else None,
    )
