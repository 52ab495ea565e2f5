"""Simulation-based calibration: draw from the prior, simulate, censor, fit, and rank the truth.

If the prior, the simulation, the likelihood and ``fit_nuts`` all agree, the ranks are uniform.

To compile less, one call of ``fit_nuts`` takes many simulated data sets side by side, each with its
own parameters. Their posteriors are independent, so each still gives its own rank.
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
from numpyro.infer import Predictive
from scipy.stats import chisquare

import numpyro_nac as nac

KEPT, THINNING, BINS = 49, 6, 10
Seen = tuple[Array, dict[str, Any]]
"""The values that are left of complete rows, and the distribution's arguments for them."""


class Study(NamedTuple):
    tree: nac.Tree
    rows: int
    margins: Callable[[], Any]
    censor: Callable[[Array, Array], Seen]
    survival: Any = True
    family: Any = nac.Clayton


def weibull() -> dist.Weibull:
    scale = numpyro.sample("scale", dist.LogNormal(0, 0.3))
    return dist.Weibull(scale[:, None], numpyro.sample("shape", dist.LogNormal(0, 0.3))[:, None])


def mixed_margins() -> list[dist.Distribution]:
    rate = numpyro.sample("rate", dist.LogNormal(1, 0.3))
    logit = numpyro.sample("logit", dist.Normal(0, 0.5))
    grade = dist.OrderedLogistic(numpyro.sample("shift", dist.Normal(0, 0.5)), jnp.array([-1, 1.0]))
    time = dist.Weibull(numpyro.sample("scale", dist.LogNormal(0, 0.3)), 1.2)
    return [dist.Normal(), time, dist.Poisson(rate), dist.Bernoulli(logits=logit), grade]


def end_follow_up(key: Array, time: Array, is_time: Any = True) -> Seen:
    follow_up = jax.random.exponential(key, time.shape) * 1.5
    censored = (time > follow_up) & is_time
    return jnp.where(censored, follow_up, time), {"right_censored": censored}


def visit(key: Array, time: Array) -> Seen:
    """Each row has visits at a spacing of its own, until every event has been found."""
    gap = jax.random.uniform(key, (*time.shape[:-1], 1), minval=0.2, maxval=0.6)
    last = jnp.floor(time / gap) * gap
    return last, {"interval_censored": True, "upper": last + gap}


FIVE = nac.Tree([0, [1, 2], [3, 4]])
STUDIES = {
    "Clayton": Study(FIVE, 20, weibull, end_follow_up),
    "Gumbel": Study(FIVE, 20, weibull, end_follow_up, family=nac.Gumbel),
    "Frank": Study(FIVE, 20, weibull, end_follow_up, family=nac.Frank),
    "intervals": Study(nac.Tree([0, [1, 2]]), 15, weibull, visit),
    "discrete": Study(
        FIVE,
        30,
        mixed_margins,
        partial(end_follow_up, is_time=np.arange(5) == 1),
        survival=[False, True, False, False, True],
    ),
}


def model(study: Study, count: int, value: Array | None = None, **masks: Any) -> None:
    with numpyro.plate("data set", count, dim=-1):
        theta = numpyro.sample("theta", nac.nesting_prior(study.tree, study.family))
        joint = nac.NestedArchimedean(
            study.tree, study.family(theta), study.margins(), survival=study.survival, **masks
        )
        with numpyro.plate("row", study.rows, dim=-2):
            numpyro.sample("value", joint, obs=value)


def replicate(study: Study, count: int, key: Array) -> tuple[dict[str, np.ndarray], int]:
    """Return the true parameters' ranks in ``count`` data sets, and the number of divergences."""
    prior_key, censoring_key, nuts_key = jax.random.split(key, 3)
    prior_draws = Predictive(partial(model, study, count), num_samples=1)(prior_key)
    truth = {name: np.asarray(draws[0]) for name, draws in prior_draws.items()}
    value, masks = jax.device_get(study.censor(censoring_key, truth["value"]))
    fit = nac.fit_nuts(
        partial(model, study, count, value, **masks),
        num_chains=1,
        num_samples=KEPT * THINNING,
        rng_key=nuts_key,
    )
    ranks = {name: (x[0, ::THINNING] < truth[name]).sum(axis=0) for name, x in fit.draws.items()}
    return ranks, fit.sample_stats["diverging"].sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--fits", type=int, default=2)
    parser.add_argument("--sets", type=int, default=50, help="the data sets in each fit")
    options = parser.parse_args()
    study = STUDIES[options.study]
    numpyro.enable_x64()
    keys = jax.random.split(jax.random.key(0), options.fits)
    found, divergences = zip(*(replicate(study, options.sets, key) for key in keys), strict=True)
    ranks = {name: np.concatenate([own[name] for own in found]) for name in found[0]}
    print(
        f"{options.study}: {options.fits * options.sets} simulated data sets of {study.rows} rows; "
        f"{sum(divergences)} of {options.fits * KEPT * THINNING} draws diverged"
    )
    names = [f"theta[{node}]" for node in study.tree.node_names]
    for name, column in (dict(zip(names, ranks.pop("theta").T, strict=True)) | ranks).items():
        counts = np.bincount(column * BINS // (KEPT + 1), minlength=BINS)
        print(f"{name:13} ranks by tenth {counts}  chi-square p = {chisquare(counts).pvalue:.2f}")


if __name__ == "__main__":
    main()
