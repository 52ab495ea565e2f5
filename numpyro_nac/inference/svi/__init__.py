"""An approximate posterior by stochastic variational inference (SVI), in one call.

``normal_guide`` fits the default guide, and ``given_guide`` any other. Both stop by the rule in
``rounds``, and ``importance`` then checks the result against the true posterior.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
from numpyro.infer import autoguide, init_to_value

from numpyro_nac.inference.fitting import (
    Fitting,
    assemble_posterior,
    require_count,
    start_fitting,
    warn_of_problems,
)
from numpyro_nac.inference.laplace import MOST_DENSE_PARAMETERS
from numpyro_nac.inference.model.call import refuse_shared_keywords
from numpyro_nac.inference.posterior import Posterior
from numpyro_nac.inference.svi import given_guide, normal_guide
from numpyro_nac.inference.svi.importance import Approximation, guide_problems

_MOST_THREADS = 4


@refuse_shared_keywords
def fit_svi(
    model: Callable[..., Any],
    /,
    *args: Any,
    num_samples: int = 1000,
    guide: Callable[..., Any] | None = None,
    max_steps: int | None = None,
    init_values: Mapping[str, Any] | None = None,
    rng_key: jax.Array | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> Posterior:
    """Approximate a NumPyro model's posterior by SVI, and say whether the result can be trusted.

    This suits cohorts that are too large for NUTS, whose posteriors are usually close to normal.
    The fit takes minibatches if a plate has a ``subsample_size``, stops by itself, and then checks
    its guide against the true posterior by Pareto's k. It computes in float64 whatever JAX's
    settings are.

    Args:
        model: A NumPyro model whose latent sites are all continuous.
        *args: The model's arguments.
        num_samples: The number of draws from the fitted guide.
        guide: A NumPyro guide for the model, or a class of automatic guide such as ``AutoNormal``.
            The default is normal on the unconstrained scale, with a full covariance. It is diagonal
            instead with over 500 parameters, or with latent sites in a plate that subsamples.
        max_steps: The most steps of the optimiser: by default 20,000 for the usual guide, and
            100,000 for any other. The fit has not converged if it needs more.
        init_values: Starting values by site name. A guide that you have built has its own.
        rng_key: A JAX key; a fixed one by default. The same key gives the same draws.
        progress_bar: Whether to show the progress on standard error.
        **kwargs: The model's keyword arguments.

    Returns:
        The draws as one chain, with ``converged`` and ``problems``. Each problem is also given as
        a warning.

    Raises:
        ValueError: If a latent site is discrete, the guide has no spread, or no start has a finite
            density. The message then names the cell or the parameter that is at fault.
        TypeError: If a keyword that is passed is also the name of an argument of the model.

    Example:
        >>> import numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> def model(time):
        ...     rate = numpyro.sample("rate", dist.LogNormal(0, 2))
        ...     with numpyro.plate("row", len(time), subsample_size=100):
        ...         numpyro.sample("time", dist.Exponential(rate), obs=numpyro.subsample(time, 0))
        >>> fit = nac.fit_svi(model, np.linspace(1, 3, 1000), progress_bar=False)
        >>> print(fit.converged, f"{fit.draws['rate'].mean():.2f}")
        True 0.50
    """
    require_count("num_samples", num_samples, 1)
    if max_steps is not None:
        require_count("max_steps", max_steps, 1)
    if not (guide is None or callable(guide)):
        raise TypeError(f"guide is {guide!r:.80}. Pass a NumPyro guide, such as AutoNormal(model).")
    if init_values and not (guide is None or isinstance(guide, type)):
        raise TypeError(
            "init_values cannot move a guide that is already built. Give the guide "
            "init_loc_fn=init_to_value(values=...), or pass its class."
        )
    with start_fitting(
        model, args, kwargs, init_values, rng_key, _MOST_THREADS, progress_bar
    ) as fitting:
        found = _fit_guide(fitting, guide, num_samples, max_steps)
        draws = {name: values[None] for name, values in found.draws.items()}
        program = replace(fitting.density.program, params=found.params)
        fit = assemble_posterior(program, "svi", draws, {}, guide_problems(found))
    return warn_of_problems(fit)


def _fit_guide(
    fitting: Fitting, guide: Callable[..., Any] | None, num_samples: int, max_steps: int | None
) -> Approximation:
    """Fit the user's guide, or else the one that suits the model."""
    density = fitting.density
    if guide is None:
        if len(density.guess) > MOST_DENSE_PARAMETERS or density.local_sites:
            guide = autoguide.AutoNormal
        elif density.has_params or len(density.minibatch_plates) > 1:
            guide = autoguide.AutoMultivariateNormal
        else:
            steps = max_steps or normal_guide.MOST_STEPS
            return normal_guide.fit_normal_guide(fitting, num_samples, steps)
    if isinstance(guide, type):
        medians = density.sites_at(density.guess[None])
        # While it sets itself up, a guide sees only a minibatch of a site that runs over the rows.
        values = {n: medians[n][0] for n in density.slices if n not in density.local_sites}
        guide = guide(density.program.fn, init_loc_fn=init_to_value(values=values))
    steps = max_steps or given_guide.MOST_STEPS
    return given_guide.fit_given_guide(fitting, guide, num_samples, steps)  # type: ignore[arg-type]
