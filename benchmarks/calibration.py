"""Simulation-based calibration: draw from the prior, simulate, censor, run NUTS, rank the truth.

If the prior, the sampler, the likelihood and NUTS all agree, the ranks are uniform.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import MCMC, NUTS, Predictive, init_to_median
from scipy.stats import chisquare
from tqdm import tqdm

import numpyro_nac as nac

KEPT, BINS = 49, 10
Seen = tuple[Array, dict[str, Any]]
"""The values that are left of complete rows, and the distribution's arguments for them."""


class Study(NamedTuple):
    tree: nac.Tree
    rows: int
    margins: Callable[[], Any]
    censor: Callable[[Array, Array], Seen]
    survival: Any = True
    warmup: int = 150
    thinning: int = 4


def weibull() -> dist.Weibull:
    scale = numpyro.sample("scale", dist.LogNormal(0, 0.3))
    return dist.Weibull(scale, numpyro.sample("shape", dist.LogNormal(0, 0.3)))


def mixed_margins() -> list[dist.Distribution]:
    rate = numpyro.sample("rate", dist.LogNormal(1, 0.3))
    logit = numpyro.sample("logit", dist.Normal(0, 0.5))
    grade = dist.OrderedLogistic(numpyro.sample("shift", dist.Normal(0, 0.5)), jnp.array([-1, 1.0]))
    return [dist.Normal(), weibull(), dist.Poisson(rate), dist.Bernoulli(logits=logit), grade]


def end_follow_up(key: Array, time: Array, is_time: Any = True) -> Seen:
    follow_up = jax.random.exponential(key, time.shape) * 1.5
    censored = (time > follow_up) & is_time
    return jnp.where(censored, follow_up, time), {"right_censored": censored}


def visit(key: Array, time: Array) -> Seen:
    """Each row has visits at a spacing of its own, until every event has been found."""
    gap = jax.random.uniform(key, (len(time), 1), minval=0.2, maxval=0.6)
    last = jnp.floor(time / gap) * gap
    return last, {"interval_censored": True, "upper": last + gap}


FIVE = nac.Tree([0, [1, 2], [3, 4]])
STUDIES = {
    "right": Study(FIVE, 30, weibull, end_follow_up),
    "intervals": Study(
        nac.Tree([list(range(10)), list(range(10, 20))]), 8, weibull, visit, warmup=100, thinning=2
    ),
    "discrete": Study(
        FIVE,
        30,
        mixed_margins,
        partial(end_follow_up, is_time=np.arange(5) == 1),
        survival=[False, True, False, False, True],
    ),
}


def model(study: Study, value: Array | None = None, **masks: Any) -> None:
    theta = numpyro.sample("theta", nac.nesting_prior(study.tree, nac.Clayton))
    joint = nac.NestedArchimedean(
        study.tree, nac.Clayton(theta), study.margins(), survival=study.survival, **masks
    )
    with numpyro.plate("row", study.rows):
        numpyro.sample("value", joint, obs=value)


def replicate(study: Study, key: Array) -> tuple[dict[str, Array], Array]:
    """The true parameters' ranks, and the number of divergences."""
    prior_key, censoring_key, nuts_key = jax.random.split(key, 3)
    prior_draws = Predictive(partial(model, study), num_samples=1)(prior_key)
    truth = {name: draws[0] for name, draws in prior_draws.items()}
    value, masks = study.censor(censoring_key, truth["value"])
    mcmc = MCMC(
        NUTS(partial(model, study, **masks), target_accept_prob=0.9, init_strategy=init_to_median),
        num_warmup=study.warmup,
        num_samples=KEPT * study.thinning,
        thinning=study.thinning,
        progress_bar=False,
    )
    mcmc.run(nuts_key, value)
    ranks = {name: (draws < truth[name]).sum(axis=0) for name, draws in mcmc.get_samples().items()}
    return ranks, mcmc.get_extra_fields()["diverging"].sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", choices=STUDIES, default="right")
    parser.add_argument("--replicates", type=int, default=300)
    options = parser.parse_args()
    study, count = STUDIES[options.study], options.replicates
    numpyro.enable_x64()
    run = jax.jit(partial(replicate, study))
    keys = tqdm(jax.random.split(jax.random.key(0), count))
    results = [jax.device_get(run(key)) for key in keys]
    ranks, divergences = jax.tree.map(lambda *each: np.array(each), *results)
    print(
        f"{count} simulated data sets of {study.rows} rows; "
        f"{divergences.sum()} of {count * KEPT} kept draws diverged"
    )
    names = [f"theta[{node}]" for node in study.tree.node_names]
    for name, column in (dict(zip(names, ranks.pop("theta").T, strict=True)) | ranks).items():
        counts = np.bincount(column * BINS // (KEPT + 1), minlength=BINS)
        print(f"{name:13} ranks by tenth {counts}  chi-square p = {chisquare(counts).pvalue:.2f}")


if __name__ == "__main__":
    main()
