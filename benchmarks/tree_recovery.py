"""How often suggest_tree finds the exact tree behind simulated data, and empirical_tau's bias."""

import argparse
import functools
import warnings
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_nac as nac

THREE_LEVELS = nac.Tree([[0, 1, [2, 3, 4]], [5, 6, [7, 8]], [9, 10], 11])
FLAT = nac.Tree(list(range(12)))
SECTORS = nac.Tree([list(range(first, 98, 11)) for first in range(11)])
TAUS = (0.2, 0.4, 0.6, 0.35, 0.55, 0.45)
CLOSE_TAUS = (0.2, 0.3, 0.4, 0.3, 0.4, 0.3)
FAMILIES = (nac.Clayton, nac.Gumbel, nac.Frank, nac.Joe)
# For each row of the table: the tree, its taus, the rows, and what hides the times.
CASES = {
    "three levels": (THREE_LEVELS, TAUS, 2000, "30% right"),
    "three levels, steps of 0.1": (THREE_LEVELS, CLOSE_TAUS, 2000, "30% right"),
    "three levels, few rows": (THREE_LEVELS, TAUS, 300, "30% right"),
    "three levels, visits": (THREE_LEVELS, TAUS, 2000, "visits"),
    "three levels, uneven": (THREE_LEVELS, TAUS, 2000, "10% to 70% right"),
    "flat": (FLAT, (0.4,), 2000, "30% right"),
    "flat, a little uneven": (FLAT, (0.4,), 2000, "20% to 40% right"),
    "flat, uneven": (FLAT, (0.4,), 2000, "10% to 70% right"),
    "independent": (FLAT, (0.0,), 2000, "30% right"),
}
WIDE_CASES = {
    "11 groups": (SECTORS, (0.25,) + (0.4,) * 11, 1250, "none"),
    "flat": (nac.Tree(list(range(98))), (0.3,), 1250, "none"),
}


@functools.cache
def simulate(tree: nac.Tree, family: Any, taus: tuple, rows: int, seed: int) -> np.ndarray:
    generator = family.from_tau(np.array(taus)) if any(taus) else nac.Independence()
    joint = nac.NestedArchimedean(tree, generator, dist.Exponential(1.0), survival=True)
    return np.asarray(joint.sample(jax.random.key(seed), (rows,)))


def hide(time: np.ndarray, scheme: str, seed: int) -> dict[str, Any]:
    """Unit exponential times as a study would record them."""
    rng = np.random.default_rng(seed)
    if scheme == "none":
        return {"value": time}
    if scheme == "30% missing":
        return {"value": time, "missing": rng.random(time.shape) < 0.3}
    if scheme == "visits":
        last = np.floor(4 * time) / 4
        return {"value": last, "interval_censored": True, "upper": last + 0.25}
    share = {
        "30% right": 0.3,
        "70% right": 0.7,
        "20% to 40% right": rng.permutation(np.linspace(0.2, 0.4, time.shape[1])),
        "10% to 70% right": rng.permutation(np.linspace(0.1, 0.7, time.shape[1])),
    }[scheme]
    end = rng.exponential(size=time.shape) * (1 - share) / share
    return {"value": np.minimum(time, end), "right_censored": time > end}


def recovery(cases: dict[str, tuple], families: tuple, seeds: range) -> None:
    print(f"Exact trees in {len(seeds)} seeds:", *(family.__name__ for family in families))
    for name, (tree, taus, rows, scheme) in cases.items():
        found = []
        for family in families if any(taus) else families[:1]:
            times = {seed: simulate(tree, family, taus, 2000, seed)[:rows] for seed in seeds}
            trees = [nac.suggest_tree(**hide(time, scheme, seed)) for seed, time in times.items()]
            found.append(trees.count(tree))
        print(f"{name:32} d={tree.dim} n={rows:<5} {scheme:18}", *found, flush=True)


def bias(seed: int) -> None:
    print("empirical_tau where tau = 0.4:", *(family.__name__ for family in FAMILIES))
    times = [simulate(nac.Tree([0, 1]), family, (0.4,), 50_000, seed) for family in FAMILIES]
    for scheme in ("none", "30% missing", "30% right", "70% right", "visits"):
        taus = [nac.empirical_tau(**hide(time, scheme, seed))[0, 1] for time in times]
        print(f"{scheme:18}", *(f"{tau:.2f}" for tau in taus))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    numpyro.enable_x64()
    warnings.filterwarnings("ignore", "Censoring or ties are uneven")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    bias(seeds[0])
    recovery(CASES, FAMILIES, seeds)
    recovery(WIDE_CASES, FAMILIES[:1], seeds[:5])


if __name__ == "__main__":
    main()
