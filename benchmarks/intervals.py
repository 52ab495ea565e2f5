"""Time value and gradient for rows of many intervals, on one core in float64."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
from jax import Array
from workloads import PANELS, WORKLOADS, Workload, compile_call, fastest, use_one_core

import numpyro_nac as nac

ROWS, BINS, TURNS = 128, 10, 10
COHORT = WORKLOADS["cohort"]
Compiled = tuple[Callable[[], Any], float]


def compile_observed(family: str) -> Compiled:
    """The cohort with every cell observed."""

    def total(theta: Array, u: Array) -> Array:
        copula = nac.NestedArchimedean(nac.Tree(COHORT.spec()), getattr(nac, family)(theta))
        return copula.log_prob(u).sum()

    return compile_call(jax.value_and_grad(total), COHORT.theta(family), COHORT.cells()[0])


def compile_intervals(family: str, groups: tuple[int, ...]) -> Compiled:
    """Every cell is known to a tenth of its range."""
    workload = Workload(groups, ROWS)
    tree, lower = nac.Tree(workload.spec()), np.floor(workload.cells()[0] * BINS) / BINS

    def total(theta: Array, lower: Array, upper: Array) -> Array:
        options = {"interval_censored": True, "upper": upper}
        copula = nac.NestedArchimedean(tree, getattr(nac, family)(theta), **options)
        return copula.log_prob(lower).sum()

    return compile_call(jax.value_and_grad(total), workload.theta(family), lower, lower + 1 / BINS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", default="Clayton")
    parser.add_argument("--growth", action="store_true", help="also scale every group's size")
    options = parser.parse_args()
    use_one_core()
    numpyro.enable_x64()
    observed, _ = compile_observed(options.family)
    print(f"JAX {jax.__version__}; simulated cells.")
    scales = (0.5, 2, 4) if options.growth else ()
    for scale in (1, *scales):
        groups = tuple(round(size * scale) for size in PANELS)
        intervals, compile_seconds = compile_intervals(options.family, groups)
        value, gradient = intervals()
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            raise FloatingPointError("A result is not finite.")
        # A shared machine's speed drifts within a minute, so the two are timed in turns.
        turns = np.array([(fastest(intervals, 0.5), fastest(observed, 0.5)) for _ in range(TURNS)])
        turns *= 1e6 / np.array([ROWS, COHORT.rows])
        (row, observed_row), ratios = turns.min(axis=0), turns[:, 0] / turns[:, 1]
        print(
            f"{sum(groups):3} intervals, {row:6.0f} us a row, "
            f"{row / observed_row:4.0f} observed rows of {observed_row:.2f} us "
            f"(by turn {ratios.min():.0f} to {ratios.max():.0f}, median {np.median(ratios):.0f}); "
            f"{compile_seconds:.0f} s to compile; log-likelihood a row {value / ROWS:.8f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
