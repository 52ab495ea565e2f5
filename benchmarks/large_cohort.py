"""The paper's size: a simulated cohort of 85,229 rows and 53 columns, with 115 parameters.

Each fit runs in a new process, on one core and then on two. Its time, compiling included, is given
as a multiple of the time of one gradient on all the rows, on one core.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time as clock
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import log_density
from workloads import WORKLOADS

import numpyro_nac as nac

COHORT = WORKLOADS["cohort85229"]
TREE = nac.Tree(COHORT.spec())
TRUTH = {
    "theta": np.asarray(COHORT.theta("Clayton")),
    "scale": np.linspace(0.6, 1.6, TREE.dim),
    "shape": np.linspace(1.5, 0.8, TREE.dim),
}


def model(time: Any, censored: Any, batch: int | None = 512) -> None:
    generator = nac.Clayton(numpyro.sample("theta", nac.nesting_prior(TREE, nac.Clayton)))
    with numpyro.plate("outcome", TREE.dim):
        scale = numpyro.sample("scale", dist.LogNormal(0, 1))
        shape = numpyro.sample("shape", dist.LogNormal(0, 0.5))
    with numpyro.plate("row", len(time), subsample_size=batch):
        mask, margins = numpyro.subsample(censored, event_dim=1), dist.Weibull(scale, shape)
        joint = nac.NestedArchimedean(TREE, generator, margins, survival=True, right_censored=mask)
        numpyro.sample("time", joint, obs=numpyro.subsample(time, event_dim=1))


def simulate(folder: Path) -> None:
    """Store Weibull times, about 40% of them right-censored, and the time of one gradient."""
    numpyro.enable_x64()
    margins = dist.Weibull(TRUTH["scale"], TRUTH["shape"])
    joint = nac.NestedArchimedean(TREE, nac.Clayton(TRUTH["theta"]), margins, survival=True)
    time = np.asarray(jax.jit(lambda key: joint.sample(key, (COHORT.rows,)))(jax.random.key(0)))
    end = np.random.default_rng(0).exponential(1.7, time.shape)
    data = jax.device_put((np.minimum(time, end), time > end))
    gradient = jax.jit(jax.grad(lambda at, *data: log_density(model, (*data, None), {}, at)[0]))
    runs = []
    for _ in range(20):
        started = clock.process_time()
        jax.block_until_ready(gradient(TRUTH, *data))
        runs.append(clock.process_time() - started)
    np.savez(folder / "cohort.npz", time=data[0], censored=data[1], gradient=min(runs))
    print(f"{data[1].mean():.0%} of the cells are censored. One gradient takes {min(runs):.3f} s.")


def fit(folder: Path, method: str, draws: int) -> None:
    """Fit the stored cohort on the cores that this process has, and report the cost."""
    stored, cores = np.load(folder / "cohort.npz"), len(os.sched_getaffinity(0))
    data = stored["time"], stored["censored"]
    key = jax.random.key(cores)  # so that the two runs of NUTS can be pooled
    started, cpu_started = clock.perf_counter(), clock.process_time()
    if method == "nuts":
        found = nac.fit_nuts(model, *data, num_chains=2, num_samples=draws, rng_key=key)
    else:
        found = nac.fit_svi(model, *data)
    wall, cpu = clock.perf_counter() - started, clock.process_time() - cpu_started
    peak, table = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, found.table()
    draws_by_entry = np.concatenate([found.draws[name] for name in TRUTH], axis=-1)
    np.save(folder / f"{method}{cores}.npy", draws_by_entry.reshape(-1, len(table)))
    errors = (table["estimate"] - np.concatenate(list(TRUTH.values()))) / table["std_error"]
    print(
        f"fit_{method} on {cores} core(s): {wall:.0f} s, or {wall / stored['gradient']:.0f} "
        f"gradients; {cpu:.0f} CPU s; {peak:.2f} GB; converged: {found.converged}; least bulk ESS "
        f"{table['ess_bulk'].min():.0f}; largest R-hat {table['r_hat'].max():.3f}; the truth is "
        f"within {errors.abs().max():.1f} sd",
        flush=True,
    )


def compare(folder: Path) -> None:
    """Report how far SVI's means and standard deviations are from NUTS's."""
    nuts = np.concatenate([np.load(path) for path in folder.glob("nuts*")])
    svi = np.load(min(folder.glob("svi*")))
    shift = np.abs(svi.mean(axis=0) - nuts.mean(axis=0)) / nuts.std(axis=0)
    ratio = svi.std(axis=0) / nuts.std(axis=0)
    print(
        f"SVI's means are within {shift.max():.2f} sd of NUTS's, and its sds are from "
        f"{ratio.min():.2f} to {ratio.max():.2f} times those of NUTS's {len(nuts)} draws."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=["nuts", "svi"], default=["nuts", "svi"])
    parser.add_argument("--cores", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--draws", type=int, default=200, help="in each of NUTS's two chains")
    parser.add_argument("--folder", type=Path, help="keeps the cohort and the draws between runs")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task == "simulate":
        return simulate(options.folder)
    if options.task:
        return fit(options.folder, options.task, options.draws)
    available = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        tasks = [("simulate", 1)] * (not (folder / "cohort.npz").exists())
        for task, cores in tasks + [(m, n) for m in options.methods for n in options.cores]:
            os.sched_setaffinity(0, available[:cores])  # which the new process inherits
            flags = f"--task={task}", f"--folder={folder}", f"--draws={options.draws}"
            subprocess.run([sys.executable, __file__, *flags], check=True)
        if any(folder.glob("nuts*")) and any(folder.glob("svi*")):
            compare(folder)


if __name__ == "__main__":
    main()
