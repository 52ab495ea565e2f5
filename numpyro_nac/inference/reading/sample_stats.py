"""A sampler's statistics, under the names by which ArviZ looks for them."""

import numpy as np
from numpyro.infer import MCMC

from numpyro_nac.inference.model.replay import Arrays

_ARVIZ_NAMES = {
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
    "num_steps": "n_steps",
}


def sample_stats(mcmc: MCMC, shape: tuple[int, int]) -> Arrays:
    """Return the collected fields that have one number for each chain and draw."""
    stats = {}
    for field, values in mcmc.get_extra_fields(group_by_chain=True).items():
        if getattr(values, "shape", None) == shape:
            name = field.removeprefix("hmc_state.")  # where HMCGibbs keeps its inner sampler's
            stats[_ARVIZ_NAMES.get(name, name)] = np.asarray(values)
    # Under Gibbs each block has its own flag, and a draw is suspect if any block diverged.
    if flags := [x for name, x in stats.items() if name.split(".")[-1] == "diverging"]:
        stats["diverging"] = np.any(flags, axis=0)
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    if "n_steps" in stats:
        stats["tree_depth"] = np.frexp(stats["n_steps"])[1]  # floor(log2(n)) + 1
    return stats
