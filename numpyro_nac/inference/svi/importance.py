"""Check a fitted guide against the true posterior, by importance sampling.

Each draw from the guide gets the weight p / q, where p is the posterior's density and q is the
guide's. The weights are all equal if the guide is the posterior. Pareto's k measures how heavy
their tail is, and above 0.7 the guide is unreliable (Yao, Vehtari, Simpson and Gelman 2018).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from numpyro_nac.inference.model.replay import Arrays

# Each weight costs a pass over all the rows, so large data get fewer of them.
_FEWEST_WEIGHTS, _MOST_WEIGHTS, _CELLS_FOR_WEIGHTS = 200, 2000, 1e8
_HIGHEST_K = 0.7
# If the weights' effective sample size is this much of their number, their tail is harmless.
_NEARLY_EQUAL = 0.8
_LARGEST_SHIFT, _LARGEST_STRETCH = 0.3, 1.2

_REMEDY = (
    "Use fit_nuts, or a more flexible guide. It can also help to write group effects as a scale "
    "times standard normal variables."
)


class Approximation(NamedTuple):
    """What fitting a guide gives.

    Attributes:
        draws: The latent and deterministic sites, with their draws on a first axis.
        params: The fitted values of the ``param`` sites.
        has_settled: Whether the optimisation stopped by itself.
        log_weights: The log of p / q, up to a constant, at some further draws.
        weighted: Those draws' parameters, as rows.
        fault: Why the density of one of those draws is not finite, if there is such a draw.
    """

    draws: Arrays
    params: Arrays
    has_settled: bool
    log_weights: np.ndarray
    weighted: np.ndarray
    fault: str | None


def count_weights(cells: float) -> int:
    """Return how many draws to weight, for a model that takes this much work."""
    return int(np.clip(_CELLS_FOR_WEIGHTS / cells, _FEWEST_WEIGHTS, _MOST_WEIGHTS))


def guide_problems(found: Approximation) -> list[str]:
    """Return a sentence, with its remedy, for each way in which the guide cannot be trusted."""
    problems = []
    if not found.has_settled:
        problems.append(
            "The fit was still changing when SVI reached max_steps. Raise max_steps or the plate's "
            "subsample_size, start any param sites nearer to the data, or use fit_nuts."
        )
    if found.fault is not None:
        count = np.sum(~np.isfinite(found.log_weights))
        return [
            *problems,
            f"At {count} of {len(found.log_weights)} draws from the guide, the posterior's density "
            f"is zero or cannot be computed. {found.fault} Choose priors that keep the parameters "
            "away from there.",
        ]
    weights = np.exp(found.log_weights - found.log_weights.max())
    weights /= weights.sum()
    if 1 / np.sum(weights**2) >= _NEARLY_EQUAL * len(weights):
        return problems
    if (k := pareto_k(weights)) > _HIGHEST_K:
        return [
            *problems,
            f"Pareto's k is {k:.2f}, and should be at most {_HIGHEST_K}, so the guide is a poor "
            f"match for the posterior, and its intervals are probably too narrow. {_REMEDY}",
        ]
    scores = (found.weighted - found.weighted.mean(axis=0)) / found.weighted.std(axis=0)
    shifts = weights @ scores
    shift = np.nanmax(np.abs(shifts))
    stretch = math.exp(np.nanmax(np.abs(np.log(weights @ (scores - shifts) ** 2))) / 2)
    # A few hundred unequal weights move every moment a little by chance.
    noise = 3 * math.sqrt(np.sum((weights - weights.mean()) ** 2))
    if shift > max(_LARGEST_SHIFT, noise) or stretch > max(_LARGEST_STRETCH, 1 + noise):
        problems.append(
            f"Weighting the guide's draws by the true posterior moves a mean by {shift:.2f} "
            f"standard deviations, and changes a standard deviation by a factor of {stretch:.2f}, "
            f"so the guide is a poor match, although Pareto's k is {k:.2f}. {_REMEDY}"
        )
    return problems


def pareto_k(weights: np.ndarray) -> float:
    """Return the shape of the generalised Pareto distribution that fits the largest weights."""
    from scipy.stats import genpareto  # slow to import

    size = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    threshold, *tail = np.sort(weights)[-size - 1 :]
    excess = np.array(tail) - threshold
    if np.median(excess) < 1e-12 * excess[-1]:  # A few draws have all the weight.
        return math.inf
    return float(genpareto.fit(excess / np.median(excess), 0.5, floc=0, scale=1.0)[0])
