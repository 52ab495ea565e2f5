"""Whether Markov chains have converged: R-hat and effective sample sizes, as ArviZ computes them.

The thresholds are those of Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021).
"""

import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np

_HIGHEST_R_HAT, _HIGHEST_R_HAT_OF_SHORT_CHAINS = 1.01, 1.05
_LEAST_EFFECTIVE_DRAWS_A_CHAIN = 100


def diagnose(lines: np.ndarray, statistic: Literal["r_hat", "bulk", "tail"]) -> np.ndarray:
    """Return R-hat, or the bulk or tail effective sample size, of each line of a table.

    Args:
        lines: The draws, shaped (lines, chains, draws).
        statistic: Which diagnostic to compute. It is NaN for a line that never changes.
    """
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # ArviZ 0.23 announces its successor when it is imported
        import arviz

        def of_line(chains: np.ndarray) -> float:
            if chains.shape[1] < 8 or not np.isfinite(chains).all() or np.ptp(chains) == 0:
                return np.nan
            if statistic == "r_hat":
                # ArviZ needs two chains, so the halves of a single chain are compared.
                even = chains[:, : chains.shape[1] // 2 * 2]
                return float(arviz.rhat(chains if len(chains) > 1 else even.reshape(2, -1)))
            tails = {"prob": (0.05, 0.95)} if statistic == "tail" else {}
            return float(arviz.ess(chains, method=statistic, **tails))

        return np.array([of_line(chains) for chains in lines.astype(float)])


def mixing_problems(lines: np.ndarray, labels: Sequence[str]) -> list[str]:
    """Return a sentence, with its remedy, for a high R-hat and for a low effective sample size.

    Args:
        lines: The draws, shaped (lines, chains, draws).
        labels: The label of each line.
    """
    r_hat = diagnose(lines, "r_hat")
    if np.isnan(r_hat).all():
        return [
            "The chains are too short, or never moved, so their convergence cannot be judged. "
            "Raise num_samples and num_warmup."
        ]
    # Even in chains that have converged, chance puts R-hat above 1 by a chi-square variable over
    # the number of draws. The greatest of many such variables grows with the log of their count.
    problems, by_chance = [], 1 + (20 + 4 * np.log(len(lines))) / lines[0].size
    highest = np.clip(by_chance, _HIGHEST_R_HAT, _HIGHEST_R_HAT_OF_SHORT_CHAINS)
    if (count := int(np.sum(r_hat > highest))) > 0:
        worst = int(np.nanargmax(r_hat))
        problems.append(
            f"R-hat is {r_hat[worst]:.3f} for {labels[worst]}{_and_others(count)}, and should be "
            f"at most {highest:.3g}, so the chains disagree. Raise num_samples. If R-hat stays "
            "high, the posterior has several modes: look at each chain's draws, and order a "
            "mixture's components or tighten the priors."
        )
    sizes = np.fmin(diagnose(lines, "bulk"), diagnose(lines, "tail"))
    needed = _LEAST_EFFECTIVE_DRAWS_A_CHAIN * lines.shape[1]
    if (count := int(np.sum(sizes < needed))) > 0:
        worst = int(np.nanargmin(sizes))
        problems.append(
            f"The effective sample size, in the bulk or the tails, is {sizes[worst]:.0f} for "
            f"{labels[worst]}{_and_others(count)}, and should be at least {needed}. Raise "
            "num_samples. If it is far too low, centre the covariates, and write group effects as "
            "a scale times standard normal variables."
        )
    return problems


def _and_others(count: int) -> str:
    return f" (the worst of {count} such entries)" if count > 1 else ""
