"""Count NUTS's divergences under the smoothing prior of docs/times.md, on simulated pairs."""

import argparse

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.diagnostics import summary
from numpyro.infer import MCMC, NUTS, init_to_median

import numpyro_nac as nac

TREE, ROWS, END = nac.Tree([0, 1]), 200, 5.0


def smoothing_prior(knots: np.ndarray, rate: np.ndarray) -> dist.Distribution:
    padded = np.pad(knots, [(0, 0), (3, 3)], "edge")
    flat = rate[:, None] * (padded[:, 4:] - padded[:, :-4]) / 4
    walk = np.tri(flat.shape[1]) * np.r_[1.0, np.full(flat.shape[1] - 1, 0.5)]
    log_weights = dist.MultivariateStudentT(6.0, np.log(flat), walk)
    return dist.TransformedDistribution(log_weights, dist.transforms.ExpTransform()).to_event(1)


def model(time: Array, event: Array, knots: Array, prior: dist.Distribution) -> None:
    theta = numpyro.sample("theta", nac.nesting_prior(TREE, nac.Clayton))
    margins = nac.SplineHazard(knots, numpyro.sample("weights", prior))
    joint = nac.NestedArchimedean(
        TREE, nac.Clayton(theta), margins, survival=True, right_censored=~event
    )
    numpyro.sample("time", joint, obs=time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--knots", type=int, nargs="+", default=[5, 12])
    options = parser.parse_args()
    numpyro.enable_x64()
    truths = {
        "constant": dist.Weibull(4.0, 1.0),
        "falling": dist.Weibull(4.0, 0.5),
        "peak, then cure": nac.Cure(dist.Weibull(1.0, 3.0), 0.5),
        "few events": dist.Weibull(60.0, 1.0),
    }
    complete = {
        name: nac.NestedArchimedean(TREE, nac.Clayton(1.0), margin, survival=True).sample(
            jax.random.key(0), (ROWS,)
        )
        for name, margin in truths.items()
    }
    for count in options.knots:
        mcmc = MCMC(
            NUTS(model, init_strategy=init_to_median, target_accept_prob=0.9),
            num_warmup=500,
            num_samples=1000,
            num_chains=4,
            chain_method="vectorized",
            progress_bar=False,
            jit_model_args=True,
        )
        for name, times in complete.items():
            time, event = np.minimum(np.asarray(times), END), np.asarray(times) <= END
            shares = np.linspace(0, 1, count)
            knots = np.nanquantile(np.where(event, time, np.nan), shares, axis=0).T
            knots[:, 0], knots[:, -1] = 0.0, END
            prior = smoothing_prior(knots, event.sum(0) / time.sum(0))
            mcmc.run(jax.random.key(1), time, event, knots, prior)
            sites = summary(mcmc.get_samples(group_by_chain=True)).values()
            print(
                f"{count:3} knots, {name:16} {event.sum():4} events: "
                f"{mcmc.get_extra_fields()['diverging'].sum()} divergences, "
                f"R-hat {max(site['r_hat'].max() for site in sites):.3f}, "
                f"ESS {min(site['n_eff'].min() for site in sites):.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
