"""Time value and gradient, and sampling, on one core in float64, as multiples of a baseline."""

import argparse
import json
import multiprocessing
import platform
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from workloads import (
    THETAS,
    WORKLOADS,
    Timing,
    Workload,
    measure,
    peak_gigabytes,
    use_cores,
    use_one_core,
)

import numpyro_nac as nac

COHORT = WORKLOADS["cohort"]
SECTIONS = {
    "classical": [("cohort", family) for family in THETAS],
    "flexible": [("cohort", kind) for kind in ("formula", "neural")],
    "margins": [("cohort", "logistic"), ("cohort", "Student")],
    "times": [("cohort", "Weibull"), ("cohort", "spline")],
    "shapes": [(name, family) for name in ("d35", "sectors") for family in ("Clayton", "Gumbel")],
    "wide": [("wide1000", "Clayton"), ("wide8000", "Clayton")],
    "long": [("cohort8523", "Clayton"), ("cohort85229", "Clayton")],
}
SAMPLED_ROWS = dict.fromkeys(THETAS, 100_000) | {"formula": 64, "neural": 20_000}
KNOTS = np.array([0.0, 0.35, 0.75, 1.3, 3.2])  # about the times' quartiles
PEER_WORKLOADS = ("cohort", "d35", "sectors", "wide1000", "wide8000")


class Formula(nac.Generator):
    """Clayton's family as a user would write it, with no inverse."""

    arg_constraints = {"theta": dist.constraints.positive}

    def psi(self, t: Any) -> Array:
        return (1 + t) ** (-1 / self.theta)


def baseline(theta: Array, u: Array, censored: Array) -> Array:
    """The flat Clayton log-likelihood in closed form: one log and one exp a cell."""
    log_u, count = jnp.log(u), jnp.sum(~censored, axis=1)
    log_base = jnp.log(jnp.exp(-theta * log_u).sum(axis=1) - (u.shape[1] - 1))
    rising = jnp.cumsum(jnp.log1p(theta * np.maximum(np.arange(-1, u.shape[1]), 0)))
    log_jacobian = -(theta + 1) * jnp.where(censored, 0.0, log_u).sum()
    return jnp.sum(rising[count] - (1 / theta + count) * log_base) + log_jacobian


def generator_of(kind: str, workload: Workload) -> tuple[Callable[[Any], Any], np.ndarray]:
    if kind == "neural":
        family = nac.NeuralFamily(nac.Tree(workload.spec()))
        return family, np.random.default_rng(0).normal(size=family.num_weights)
    if kind in THETAS:
        return getattr(nac, kind), workload.theta(kind)
    return Formula if kind == "formula" else nac.Clayton, workload.theta("Clayton")


def time_likelihood(workload: Workload, kind: str) -> Timing:
    tree, (u, censored) = nac.Tree(workload.spec()), workload.cells()
    family, parameters = generator_of(kind, workload)

    def bare(parameters: Array, u: Array, censored: Array) -> Array:
        mask = censored if workload.censored else None
        return nac.NestedArchimedean(tree, family(parameters), left_censored=mask).log_prob(u).sum()

    def with_margins(parameters: tuple[Array, ...], time: Array, censored: Array) -> Array:
        margin = dist.Weibull if kind == "Weibull" else partial(nac.SplineHazard, KNOTS)
        theta, margins = parameters[0], margin(*parameters[1:])
        joint = nac.NestedArchimedean(
            tree, family(theta), margins, survival=True, right_censored=censored
        )
        return joint.log_prob(time).sum()

    def on_the_line(parameters: tuple[Array, ...], value: Array, censored: Array) -> Array:
        margins = (dist.StudentT if kind == "Student" else dist.Logistic)(*parameters[1:])
        joint = nac.NestedArchimedean(tree, family(parameters[0]), margins, left_censored=censored)
        return joint.log_prob(value).sum()

    if kind in ("logistic", "Student"):
        df = [np.full(tree.dim, 5.0)] if kind == "Student" else []
        everything = parameters, *df, np.zeros(tree.dim), np.ones(tree.dim)
        values = (u - 0.5) * (3 / 0.48)  # uniform on (-3, 3)
        return measure(jax.value_and_grad(on_the_line), everything, values, censored)
    if kind not in ("Weibull", "spline"):
        return measure(jax.value_and_grad(bare), parameters, u, censored)
    everything = parameters, np.ones(tree.dim), np.full(tree.dim, 1.2)
    if kind == "spline":
        everything = parameters, np.full((tree.dim, len(KNOTS) + 2), 0.5)
    return measure(
        jax.value_and_grad(with_margins), everything, (-np.log(u)) ** (1 / 1.2), censored
    )


def time_sampling(kind: str, rows: int) -> Timing:
    tree, (family, parameters) = nac.Tree(COHORT.spec()), generator_of(kind, COHORT)

    def draw(parameters: Array, key: Array) -> Array:
        return nac.NestedArchimedean(tree, family(parameters)).sample(key, (rows,))

    return measure(draw, parameters, jax.random.key(0))


def time_conditional(rows: int) -> Timing:
    """Draw the censored cells of the cohort's first rows, under Clayton."""
    tree, (u, censored) = nac.Tree(COHORT.spec()), COHORT.cells()

    def draw(theta: Array, u: Array, censored: Array, key: Array) -> Array:
        copula = nac.NestedArchimedean(tree, nac.Clayton(theta), left_censored=censored)
        return copula.sample_conditional(key, u)

    return measure(draw, COHORT.theta("Clayton"), u[:rows], censored[:rows], jax.random.key(0))


def _time_full_batch(cores: int, names: list[str]) -> tuple[list[float], float]:
    use_cores(cores)
    numpyro.enable_x64()
    return [time_likelihood(WORKLOADS[name], "Clayton").seconds for name in names], peak_gigabytes()


def time_scaling() -> dict[str, float]:
    """Clayton on 85,229 rows, in a fresh process on one core and in another on two."""

    def fresh(cores: int, *names: str) -> tuple[list[float], float]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_time_full_batch, cores, list(names)).result()

    (tenth, one), one_peak = fresh(1, "cohort8523", "cohort85229")
    (two,), two_peak = fresh(2, "cohort85229")
    peak = max(one_peak, two_peak)
    print(
        f"85,229 rows: {one:.3f} s on one core, {one / tenth:.1f} times a tenth of them; "
        f"{one / two:.2f} times as fast on two cores; {peak:.2f} GB at the peak",
        flush=True,
    )
    return {"seconds": one, "over_tenth": one / tenth, "speed_up": one / two, "peak_gb": peak}


def time_peer(python: str, name: str, family: str, value: float) -> dict[str, Any]:
    """Its fastest run and its shortest compile, over batches of 2, 4 and 8 rows."""
    command = [python, str(Path(__file__).with_name("peer.py")), name, family]
    runs = []
    for flags in [["--batch", size] for size in "248"] if WORKLOADS[name].rows > 1 else [[]]:
        output = subprocess.run(command + flags, stdout=subprocess.PIPE, text=True, check=True)
        runs.append(json.loads(output.stdout.splitlines()[-1]) | {"flags": flags})
    return min(runs, key=lambda run: run["seconds"]) | {
        "compile_seconds": min(run["compile_seconds"] for run in runs),
        "agrees": all(np.isclose(run["result"], value, rtol=1e-8) for run in runs),
    }


def record(name: str, kind: str, rows: int, timing: Timing) -> dict[str, Any]:
    """One line of the table, and a fresh timing of the baseline."""
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(timing.result)):
        raise FloatingPointError(f"{kind} on {name} gave a result that is not finite.")
    unit = measure(jax.value_and_grad(baseline), 1.5, *COHORT.cells(), budget=0.5).seconds
    entry = {"workload": name, "generator": kind, "rows": rows, "us": timing.seconds / rows * 1e6}
    print(
        f"{name:12}{kind:9}{entry['us']:11.2f} us a row {timing.compile_seconds:5.1f} s to compile",
        flush=True,
    )
    return entry | {
        "compile_seconds": timing.compile_seconds,
        "baseline_us": unit / COHORT.rows * 1e6,
    }


def print_multiples(entries: list[dict[str, Any]]) -> None:
    """Of the baseline's fastest timing, since a slow one would flatter its line."""
    unit = min(entry["baseline_us"] for entry in entries)
    print(f"\nAs multiples of the baseline, {unit:.3f} us a row:")
    for entry in entries:
        if entry["workload"].startswith(("cohort", "sample", "conditional")):
            print(f"{entry['workload']:12}{entry['generator']:9}{entry['us'] / unit:11.1f}")
    times = {entry["generator"]: entry["us"] for entry in entries}
    for costly, plain in ("Student", "logistic"), ("spline", "Weibull"):
        if costly in times:
            print(f"{costly} margins over {plain} ones: {times[costly] / times[plain]:.2f}")


def plot(entries: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    by_columns, by_rows = figure.subplots(1, 2)
    clayton = [e for e in entries if e["generator"] == "Clayton" and e["workload"] in WORKLOADS]
    ours = sorted(
        (sum(WORKLOADS[e["workload"]].groups), e["us"])
        for e in clayton
        if e["workload"] in PEER_WORKLOADS
    )
    peer = sorted(
        (sum(WORKLOADS[e["workload"]].groups), e["peer"]["seconds"] / e["rows"] * 1e6)
        for e in clayton
        if "peer" in e
    )
    for points, label in ((ours, "numpyro_nac"), (peer, "acopula")):
        if points:
            by_columns.loglog(*zip(*points, strict=True), "o-", label=label)
    by_columns.set(
        xlabel="columns", ylabel="microseconds a row", title="Clayton, value and gradient"
    )
    by_columns.legend()
    long = sorted(
        (e["rows"], e["us"] * e["rows"] / 1e3)
        for e in clayton
        if e["workload"].startswith("cohort")
    )
    by_rows.loglog(*zip(*long, strict=True), "o-")
    by_rows.set(xlabel="rows", ylabel="milliseconds", title="The cohort, full batch")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every = ["scaling", *SECTIONS, "sampling"]
    parser.add_argument("--only", nargs="+", choices=every, help="these sections")
    parser.add_argument("--acopula", metavar="PYTHON", help="an interpreter that has acopula")
    parser.add_argument("--json", type=Path, help="write the figures here")
    parser.add_argument("--plot", type=Path, help="draw them here; needs matplotlib")
    options = parser.parse_args()
    sections, entries = options.only or every, []
    # This goes first, since a new process inherits its parent's cores and peak memory.
    scaling = time_scaling() if "scaling" in sections else None
    use_one_core()
    numpyro.enable_x64()
    print(
        f"JAX {jax.__version__} on {jax.default_backend()}, {platform.machine()}; simulated cells"
    )
    for name, kind in (case for section in sections for case in SECTIONS.get(section, [])):
        timing = time_likelihood(WORKLOADS[name], kind)
        entries.append(record(name, kind, WORKLOADS[name].rows, timing))
        if options.acopula and name in PEER_WORKLOADS and kind in ("Clayton", "Gumbel"):
            peer = entries[-1]["peer"] = time_peer(options.acopula, name, kind, timing.result[0])
            print(
                f"  acopula {peer['seconds'] / WORKLOADS[name].rows * 1e6:22.2f} us a row "
                f"{peer['compile_seconds']:5.1f} s to compile; "
                f"{peer['seconds'] / timing.seconds:.0f}x slower, "
                f"and its value {'agrees' if peer['agrees'] else 'DIFFERS'}",
                flush=True,
            )
    if "sampling" in sections:
        for kind, rows in SAMPLED_ROWS.items():
            entries.append(record("sample", kind, rows, time_sampling(kind, rows)))
        entries.append(record("conditional", "Clayton", 256, time_conditional(256)))
    if entries:
        print_multiples(entries)
    if options.json:
        figures = {"jax": jax.__version__, "results": entries, "scaling": scaling}
        options.json.write_text(json.dumps(figures, indent=1))
    if options.plot:
        plot(entries, options.plot)


if __name__ == "__main__":
    main()
