"""Posterior draws by the No-U-Turn sampler, in one call.

The sampler is NumPyro's. This package drives it: ``starts`` finds the mode and the curvature there,
``warmup`` tunes each chain from that beginning, and ``transition`` compiles the kernel once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np

from numpyro_nac.inference.fitting import (
    Fitting,
    assemble_posterior,
    require_count,
    start_fitting,
    warn_of_problems,
)
from numpyro_nac.inference.model.call import refuse_shared_keywords
from numpyro_nac.inference.model.replay import Arrays
from numpyro_nac.inference.nuts.starts import find_starts
from numpyro_nac.inference.nuts.transition import Statistics, Transition
from numpyro_nac.inference.nuts.warmup import Tuned, warm_up
from numpyro_nac.inference.posterior import Posterior

_SHORTER_STEP = 0.55
_MOST_DIVERGENCES_EXAMINED, _PROBES_A_DIVERGENCE = 10, 8


@refuse_shared_keywords
def fit_nuts(
    model: Callable[..., Any],
    /,
    *args: Any,
    num_samples: int = 1000,
    num_warmup: int | None = None,
    num_chains: int = 4,
    target_accept_prob: float | None = None,
    init_values: Mapping[str, Any] | None = None,
    rng_key: jax.Array | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> Posterior:
    """Draw from a NumPyro model's posterior by NUTS, and say whether the draws can be trusted.

    The fit starts from the posterior's mode and curvature where those describe it, and adapts from
    there. It runs its chains on as many cores as there are, and computes in float64 whatever JAX's
    settings are. It uses all rows, even if a plate subsamples.

    Args:
        model: A NumPyro model whose latent sites are all continuous.
        *args: The model's arguments.
        num_samples: The number of draws that each chain keeps.
        num_warmup: The number of draws that tune each chain first. By default warm-up lasts until
            the tuning has settled, which takes from 20 to about 600 draws.
        num_chains: The number of chains. Each searches for a mode from its own point in the prior.
        target_accept_prob: The mean acceptance probability that sets the step size. A higher one
            takes shorter steps and diverges less. By default it is from 0.75 to 0.96, as needed.
        init_values: Values by site name, from which every chain starts its search for a mode.
        rng_key: A JAX key; a fixed one by default. The same key gives the same draws.
        progress_bar: Whether to show the progress on standard error.
        **kwargs: The model's keyword arguments.

    Returns:
        The draws, with ``converged`` and ``problems``. Each problem is also given as a warning.

    Raises:
        ValueError: If a latent site is discrete, or no start has a finite density. The message
            then names the cell or the parameter that is at fault.
        TypeError: If a keyword that is passed is also the name of an argument of the model.

    Example:
        >>> import numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> def model(time):
        ...     rate = numpyro.sample("rate", dist.LogNormal(0, 2))
        ...     numpyro.sample("time", dist.Exponential(rate), obs=time)
        >>> fit = nac.fit_nuts(model, np.linspace(1, 3, 200), progress_bar=False)
        >>> print(fit.converged, f"{fit.draws['rate'].mean():.1f}")
        True 0.5
    """
    require_count("num_samples", num_samples, 1)
    require_count("num_chains", num_chains, 1)
    if num_warmup is not None:
        require_count("num_warmup", num_warmup, 0)
    if target_accept_prob is not None and not (
        isinstance(target_accept_prob, Real) and 0 < target_accept_prob < 1
    ):
        raise ValueError(
            f"target_accept_prob is {target_accept_prob!r:.80}. Pass a number between 0 and 1."
        )
    with start_fitting(
        model, args, kwargs, init_values, rng_key, num_chains, progress_bar
    ) as fitting:
        density, workers = fitting.density, fitting.workers
        transition = Transition(density, num_chains * (num_samples + (num_warmup or 200)), workers)
        starts = find_starts(fitting, transition, num_chains)
        rngs, chains = fitting.rng.spawn(num_chains), range(num_chains)

        workers.announce("Warming up", "draws", num_warmup and num_chains * num_warmup)
        tuned = workers.map(
            lambda i: warm_up(starts[i], transition, num_warmup, target_accept_prob, rngs[i]),
            chains,
        )
        workers.announce("Sampling", "draws", num_chains * num_samples)
        may_retune = num_warmup is None and target_accept_prob is None
        runs = workers.map(
            lambda i: _sample(tuned[i], transition, num_samples, may_retune, rngs[i]), chains
        )

        workers.announce("Checking convergence")
        points = np.array([points for points, _ in runs])
        stats = {name: np.array([own[name] for _, own in runs]) for name in runs[0][1]}
        problems = _divergence_problems(fitting, transition, points, stats["diverging"])
        draws = density.sites_at(points.reshape(-1, points.shape[-1]))
        draws = {n: x.reshape(num_chains, num_samples, *x.shape[1:]) for n, x in draws.items()}
        fit = assemble_posterior(density.program, "nuts", draws, stats, problems)
    return warn_of_problems(fit)


def _sample(
    chain: Tuned, transition: Transition, count: int, may_retune: bool, rng: np.random.Generator
) -> tuple[np.ndarray, Arrays]:
    """Return one tuned chain's next points as rows, and its statistics under ArviZ's names.

    A short warm-up can miss a rare region that needs shorter steps. So if the chain ``may_retune``,
    its first divergence turns the draws so far into warm-up, and it begins again with shorter
    steps. Any later divergence is kept and reported.
    """
    state, points = chain.state, np.empty((count, len(chain.state.point)))
    reported, potentials = np.empty((len(Statistics._fields), count)), np.empty(count)
    for index in range(count):
        state, statistics = transition(state, chain.step_size, chain.mass, rng)
        if statistics.diverging and may_retune:
            shorter = Tuned(state, chain.step_size * _SHORTER_STEP, chain.mass)
            return _sample(shorter, transition, count, False, rng)
        points[index], potentials[index] = state.point, state.potential
        reported[:, index] = statistics
    stats = dict(zip(Statistics._fields, reported, strict=True))
    return points, stats | {
        "diverging": stats["diverging"] > 0,
        "n_steps": stats["n_steps"].astype(int),
        "tree_depth": np.frexp(stats["n_steps"])[1],  # floor(log2(n)) + 1
        "lp": -potentials,
        "step_size": np.full(count, chain.step_size),
    }


def _divergence_problems(
    fitting: Fitting, transition: Transition, points: np.ndarray, diverging: np.ndarray
) -> list[str]:
    """Describe the divergences, and any region near them where the density cannot be computed.

    The kernel reports a divergence whether its steps were too long or it met such a region. To tell
    which, the density is evaluated between the divergent draws and other draws, and a little
    beyond.
    """
    if not diverging.any():
        return []
    problems = [
        f"{diverging.sum()} of the {diverging.size} draws diverged, so the chains may have missed "
        "part of the posterior. Raise target_accept_prob to 0.99. If the divergences are where a "
        "scale is small, write its effects as that scale times standard normal variables."
    ]
    for chain, draw in fitting.rng.permutation(np.argwhere(diverging))[:_MOST_DIVERGENCES_EXAMINED]:
        others = fitting.rng.choice(points[chain], (2, _PROBES_A_DIVERGENCE))
        for point in points[chain, draw] + (others[0] - others[1]):
            if transition.loss(point)[0] == math.inf:
                return [
                    "The posterior runs into values of the parameters where its density cannot be "
                    f"computed, and the draws leave those out. {fitting.fault_at(point)} Choose "
                    "priors that keep the parameters away from there.",
                    *problems,
                ]
    return problems
