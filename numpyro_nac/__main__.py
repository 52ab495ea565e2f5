"""A worked example: eight diagnoses in the NAFLD cohort, fitted by minibatch SVI and by NUTS."""

import argparse
import time as clock
from collections.abc import Sequence

import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_nac as nac
from numpyro_nac.tree import outline

GROUPS = {
    "metabolic": ["diabetes", "htn", "dyslipidemia"],
    "cardiovascular": ["stroke", {"heart": ["angina", "mi", "heart_failure", "afib"]}],
}


def model(
    tree: nac.Tree, time: np.ndarray, event: np.ndarray, batch_size: int | None = None
) -> None:
    """Give each diagnosis a Weibull time, and join the times by a nested Clayton copula."""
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


def main(argv: Sequence[str] | None = None) -> None:
    """Fit everyone by SVI and a random subset by NUTS, and print both fits."""
    parser = argparse.ArgumentParser(prog="python -m numpyro_nac", description=__doc__)
    parser.add_argument("--rows", type=_count, default=500, help="people for NUTS (%(default)s)")
    parser.add_argument("--draws", type=_count, default=500, help="draws a chain (%(default)s)")
    options = parser.parse_args(argv)
    started = clock.perf_counter()

    data = nac.datasets.nafld()
    tree, people = nac.Tree(GROUPS, data.columns), len(data.time)
    print(f"NAFLD cohort (Allen et al. 2018): {people:,} people free of all eight conditions")
    print(f"at entry, with {1 - data.event.mean():.0%} of their times censored.")

    print("\nSVI on everyone, in minibatches of 500.", flush=True)
    everyone = nac.fit_svi(model, tree, data.time, data.event, batch_size=500)
    if not everyone.converged:
        print("Some diagnoses are rare, so SVI's normal guide is only approximate here.")
    _print_tree(tree, everyone)

    rows = np.random.default_rng(0).permutation(people)[: options.rows]
    print(f"\nNUTS on {len(rows):,} of them, chosen at random.", flush=True)
    subset = nac.fit_nuts(
        model, tree, data.time[rows], data.event[rows], num_samples=options.draws, num_chains=2
    )
    _print_tree(tree, subset)
    print(f"\n{subset}")
    import arviz  # slow to import, so not before the first line is printed

    print(f"\n{arviz.loo(nac.to_arviz(subset))}")
    print(f"\nDone in {clock.perf_counter() - started:.0f} s.")


def _print_tree(tree: nac.Tree, fit: nac.Posterior) -> None:
    """Print the tree, with the posterior mean and interval of Kendall's tau at each node."""
    table = fit.table()
    print(f"\n{'':21}Kendall's tau (95% interval)")
    for branch, name, leaves in outline(tree):
        tau = table.loc[f"tau[{name}]"]
        summary = f"{tau['estimate']:.2f} ({tau['lower']:.2f}, {tau['upper']:.2f})"
        print(f"{branch + name:21}{summary}  {', '.join(map(str, leaves))}")


def _count(text: str) -> int:
    """Read a command-line argument that counts people or draws."""
    if not text.isdigit() or int(text) < 10:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 10")
    return int(text)


if __name__ == "__main__":
    main()
