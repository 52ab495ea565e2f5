"""The benchmarks' trees, parameters and simulated cells, and how a function is timed."""

import os
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from timeit import timeit
from typing import Any, NamedTuple

import jax
import numpy as np

# The root's theta, then the range over which the children's are evenly spaced.
THETAS = {
    "Clayton": (0.8, 1.2, 3.0),
    "Gumbel": (1.3, 1.6, 2.6),
    "Frank": (2.0, 3.0, 7.0),
    "Joe": (1.4, 1.8, 3.0),
    "AMH": (0.2, 0.4, 0.8),
}


class Workload(NamedTuple):
    groups: tuple[int, ...]
    rows: int
    censored: float = 0.0

    def spec(self) -> list[list[int]]:
        ends = np.cumsum([0, *self.groups]).tolist()
        return [list(range(start, stop)) for start, stop in pairwise(ends)]

    def theta(self, family: str) -> np.ndarray:
        root, first, last = THETAS[family]
        return np.array([root, *np.linspace(first, last, len(self.groups))])

    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Uniform values on (0.02, 0.98), and a mask that is set at random."""
        rng, shape = np.random.default_rng(0), (self.rows, sum(self.groups))
        return rng.uniform(0.02, 0.98, shape), rng.random(shape) < self.censored


PANELS = (14, 10, 8, 6, 5, 4, 3, 3)
WORKLOADS = {
    "cohort": Workload(PANELS, 2048, 0.4),
    "d35": Workload((5,) * 7, 1000),
    "sectors": Workload((12, 11, 10, 10, 9, 9, 9, 8, 7, 7, 6), 1250),
    "wide1000": Workload((10,) * 100, 1),
    "wide8000": Workload((10,) * 800, 1),
    "cohort8523": Workload(PANELS, 8523, 0.4),
    "cohort85229": Workload(PANELS, 85229, 0.4),
}


class Timing(NamedTuple):
    result: Any
    compile_seconds: float
    """Tracing included."""
    seconds: float


def use_cores(count: int) -> None:
    """Call this before JAX starts its threads."""
    if not hasattr(os, "sched_setaffinity"):
        print("This system cannot pin a process, so the timings use every core.")
        return
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < count:
        print(f"This process may use only {len(cores)} of the {count} cores that are to be timed.")
    os.sched_setaffinity(0, cores[:count])


def use_one_core() -> None:
    use_cores(1)


def peak_gigabytes() -> float:
    """The most memory that this process has held; NaN on Windows."""
    if sys.platform == "win32":
        return float("nan")
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def compile_call(function: Callable[..., Any], *arguments: Any) -> tuple[Callable[[], Any], float]:
    """A call that waits for its result, and the seconds that it took to trace and compile."""
    arguments = jax.device_put(arguments)
    started = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled(*arguments)), time.perf_counter() - started


def fastest(call: Callable[[], Any], budget: float) -> float:
    """The seconds of the fastest of the runs that fit in ``budget`` seconds, at least 2."""
    runs: list[float] = []
    while len(runs) < 2 or sum(runs) < budget:
        runs.append(timeit(call, number=1))
    return min(runs)


def measure(function: Callable[..., Any], *arguments: Any, budget: float = 5.0) -> Timing:
    call, compile_seconds = compile_call(function, *arguments)
    return Timing(call(), compile_seconds, fastest(call, budget))
