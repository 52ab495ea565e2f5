"""Time value and gradient for rows of many intervals, on one core in float64."""

import argparse

import jax
import numpy as np
import numpyro
from jax import Array
from workloads import PANELS, WORKLOADS, Timing, Workload, measure, use_one_core

import numpyro_nac as nac

ROWS, BINS = 128, 10


def time_observed(family: str) -> float:
    """Microseconds for a row of the cohort with every cell observed."""
    cohort = WORKLOADS["cohort"]

    def total(theta: Array, u: Array) -> Array:
        copula = nac.NestedArchimedean(nac.Tree(cohort.spec()), getattr(nac, family)(theta))
        return copula.log_prob(u).sum()

    timing = measure(jax.value_and_grad(total), cohort.theta(family), cohort.cells()[0])
    return timing.seconds / cohort.rows * 1e6


def time_intervals(family: str, groups: tuple[int, ...], num_points: int | None) -> Timing:
    """Every cell is known to a tenth of its range."""
    workload = Workload(groups, ROWS)
    tree, lower = nac.Tree(workload.spec()), np.floor(workload.cells()[0] * BINS) / BINS

    def total(theta: Array, lower: Array, upper: Array) -> Array:
        options = {"interval_censored": True, "upper": upper, "num_points": num_points}
        copula = nac.NestedArchimedean(tree, getattr(nac, family)(theta), **options)
        return copula.log_prob(lower).sum()

    return measure(jax.value_and_grad(total), workload.theta(family), lower, lower + 1 / BINS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", default="Clayton")
    parser.add_argument("--growth", action="store_true", help="also scale every group's size")
    options = parser.parse_args()
    use_one_core()
    numpyro.enable_x64()
    observed = time_observed(options.family)
    print(f"JAX {jax.__version__}; simulated cells. An observed row takes {observed:.2f} us.")
    scales = (0.5, 2, 4) if options.growth else ()
    for scale, num_points in [(1, None), (1, 256), *((scale, 256) for scale in scales)]:
        groups = tuple(round(size * scale) for size in PANELS)
        timing = time_intervals(options.family, groups, num_points)
        if not all(np.isfinite(array).all() for array in timing.result):
            raise FloatingPointError("A result is not finite.")
        row = timing.seconds / ROWS * 1e6
        print(
            f"{sum(groups):3} intervals, num_points={num_points!s:4} {row:8.0f} us a row, "
            f"{row / observed:5.0f} observed rows; {timing.compile_seconds:3.0f} s to compile; "
            f"log-likelihood a row {timing.result[0] / ROWS:.8f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
