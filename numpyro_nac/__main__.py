"""A worked example: eight diagnoses in the NAFLD cohort, fitted by minibatch SVI and by NUTS."""

import argparse
import time as clock
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide, init_to_median, init_to_value
from numpyro.infer.svi import SVIRunResult

import numpyro_nac as nac
from numpyro_nac.tree import outline

GROUPS = {
    "metabolic": ["diabetes", "htn", "dyslipidemia"],
    "cardiovascular": ["stroke", {"heart": ["angina", "mi", "heart_failure", "afib"]}],
}


def model(
    tree: nac.Tree, time: np.ndarray, event: np.ndarray, batch_size: int | None = None
) -> None:
    """Weibull times, joined by a nested Clayton survival copula."""
    theta = numpyro.sample("theta", nac.nesting_prior(tree, nac.Clayton))
    numpyro.deterministic("tau", nac.Clayton(theta).kendall_tau())
    with numpyro.plate("outcome", tree.dim):
        scale = numpyro.sample("scale", dist.LogNormal(3, 1))
        shape = numpyro.sample("shape", dist.LogNormal(0, 0.5))
    with numpyro.plate("patient", len(time), subsample_size=batch_size):
        joint = nac.NestedArchimedean(
            tree,
            nac.Clayton(theta),
            dist.Weibull(scale, shape),
            survival=True,
            right_censored=numpyro.subsample(~event, event_dim=1),
        )
        numpyro.sample("time", joint, obs=numpyro.subsample(time, event_dim=1))


def fit_svi(
    model: Callable[..., None], arguments: Sequence[Any], steps: int
) -> tuple[SVI, SVIRunResult]:
    """A full-rank normal guide, with a step size that falls to average out the minibatch noise."""
    guide = autoguide.AutoMultivariateNormal(model, init_loc_fn=init_to_median, init_scale=0.03)
    optimiser = numpyro.optim.Adam(lambda step: 0.03 * 0.01 ** (step / steps))
    svi = SVI(model, guide, optimiser, Trace_ELBO())
    # With a progress bar, NumPyro would take longer to stack the losses than to fit.
    return svi, svi.run(jax.random.key(0), steps, *arguments, progress_bar=False)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m numpyro_nac", description=__doc__)
    parser.add_argument("--rows", type=_count, default=500, help="people for NUTS (%(default)s)")
    parser.add_argument("--draws", type=_count, default=300, help="draws a chain (%(default)s)")
    parser.add_argument("--steps", type=_count, default=2000, help="SVI steps (%(default)s)")
    options = parser.parse_args(argv)
    numpyro.set_host_device_count(2)
    numpyro.enable_x64()
    started = clock.perf_counter()

    data = nac.datasets.nafld()
    tree, people = nac.Tree(GROUPS, data.columns), len(data.time)
    print(f"NAFLD cohort (Allen et al. 2018): {people:,} people free of all eight conditions")
    print(f"at entry, with {1 - data.event.mean():.0%} of their times censored.")

    print("\nSVI on everyone, in minibatches of 500. Each fit first compiles.", flush=True)
    everyone = (tree, data.time, data.event, 500)
    svi, result = fit_svi(model, everyone, options.steps)
    _print_tree(tree, nac.to_arviz((svi, result), *everyone, log_likelihood=False))

    rows = np.random.default_rng(0).permutation(people)[: options.rows]
    print(f"\nNUTS on {len(rows):,} of them, chosen at random, in two chains.", flush=True)
    subset = (tree, data.time[rows], data.event[rows])
    start = init_to_value(values=svi.guide.median(result.params))
    # Trajectories are kept short in the warm-up, while the mass matrix is still poor.
    kernel = NUTS(model, dense_mass=True, init_strategy=start, max_tree_depth=(6, 10))
    mcmc = MCMC(kernel, num_warmup=min(200, options.draws), num_samples=options.draws, num_chains=2)
    mcmc.run(jax.random.key(1), *subset)
    posterior = nac.to_arviz(mcmc, *subset)
    _print_tree(tree, posterior)
    _print_diagnostics(posterior)
    print(f"\nDone in {clock.perf_counter() - started:.0f} s.")


def _print_tree(tree: nac.Tree, fit: Any) -> None:
    tau = fit.posterior["tau"].values.reshape(-1, tree.num_nodes)
    ends = np.quantile(tau, [0.025, 0.975], axis=0)
    print(f"\n{'':21}Kendall's tau (95% interval)")
    for node, (branch, name, leaves) in enumerate(outline(tree)):
        summary = "{:.2f} ({:.2f}, {:.2f})".format(tau[:, node].mean(), *ends[:, node])
        print(f"{branch + name:21}{summary}  {', '.join(map(str, leaves))}")


def _print_diagnostics(fit: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.23 announces its successor
        import arviz
    print(f"\n{arviz.summary(fit, var_names=['theta', 'scale', 'shape']).to_string()}")
    print(f"\nDivergences: {int(fit.sample_stats['diverging'].sum())}")
    print(f"\n{arviz.loo(fit)}")


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 10:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 10")
    return int(text)


if __name__ == "__main__":
    main()
