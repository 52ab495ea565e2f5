"""Simulation-based calibration: draw from the prior, simulate, censor, run NUTS, rank the truth.

If the prior, the sampler, the likelihood and NUTS all agree, the ranks are uniform.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive
from scipy.stats import chisquare

import numpyro_nac as nac

TREE = nac.Tree([0, [1, 2], [3, 4]])
ROWS, WARMUP, KEPT, THINNING, BINS = 30, 150, 49, 4, 10


def model(time: Any = None, censored: Any = None) -> None:
    theta = numpyro.sample("theta", nac.nesting_prior(TREE, nac.Clayton))
    scale = numpyro.sample("scale", dist.LogNormal(0, 0.3))
    shape = numpyro.sample("shape", dist.LogNormal(0, 0.3))
    joint = nac.NestedArchimedean(
        TREE, nac.Clayton(theta), dist.Weibull(scale, shape), survival=True, right_censored=censored
    )
    with numpyro.plate("row", ROWS):
        numpyro.sample("time", joint, obs=time)


@jax.jit
def replicate(key: jax.Array) -> tuple[jax.Array, ...]:
    """The true parameters' ranks, the number of divergences, and the share of censored cells."""
    prior_key, censoring_key, nuts_key = jax.random.split(key, 3)
    truth = Predictive(model, num_samples=1, batch_ndims=0)(prior_key)
    follow_up = jax.random.exponential(censoring_key, truth["time"].shape) * 1.5
    censored = truth["time"] > follow_up
    mcmc = MCMC(
        NUTS(model, target_accept_prob=0.9),
        num_warmup=WARMUP,
        num_samples=KEPT * THINNING,
        thinning=THINNING,
        progress_bar=False,
    )
    mcmc.run(nuts_key, jnp.minimum(truth["time"], follow_up), censored)
    draws = mcmc.get_samples()
    ranks = [(draws[name] < truth[name]).sum(axis=0) for name in ("theta", "scale", "shape")]
    return jnp.hstack(ranks), mcmc.get_extra_fields()["diverging"].sum(), censored.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=300)
    count = parser.parse_args().replicates
    numpyro.enable_x64()
    results = [replicate(key) for key in jax.random.split(jax.random.key(0), count)]
    ranks, divergences, censored = (np.array(column) for column in zip(*results, strict=True))
    print(
        f"{count} simulated data sets of {ROWS} rows, {censored.mean():.0%} censored; "
        f"{divergences.sum()} of {count * KEPT} kept draws diverged"
    )
    names = [f"theta[{node}]" for node in TREE.node_names] + ["scale", "shape"]
    for name, column in zip(names, ranks.T, strict=True):
        counts = np.bincount(column * BINS // (KEPT + 1), minlength=BINS)
        print(f"{name:13} ranks by tenth {counts}  chi-square p = {chisquare(counts).pvalue:.2f}")


if __name__ == "__main__":
    main()
