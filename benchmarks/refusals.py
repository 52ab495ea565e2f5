"""Formulas and mixed trees on simulated rows: the largest error, and the share that is refused."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import large_groups


def report(title: str, results: list[tuple[np.ndarray, np.ndarray]]) -> None:
    errors, kinds = map(np.concatenate, zip(*results, strict=True))
    refused = ", ".join(
        f"{kind} {np.isnan(errors[kinds == kind]).sum()} of {np.sum(kinds == kind)}"
        for kind in dict.fromkeys(kinds)
    )
    print(f"{title}: largest error {np.nanmax(errors):.0e}; refused: {refused}", flush=True)
    jax.clear_caches()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--only", choices=["formulas", "mixed"])
    arguments = parser.parse_args()
    numpyro.enable_x64()
    for size in arguments.sizes:
        rng = np.random.default_rng(size)
        cases = {
            "formulas": (large_groups.FORMULAS, large_groups.compare_formula, 200),
            "mixed": (large_groups.MIXED, large_groups.compare_mixed, 15),
        }
        for title, (names, compare, count) in cases.items():
            if arguments.only in (None, title):
                results = []
                for name in names:
                    results.append(compare(rng, name, size, count))
                    report(f"  {name}", results[-1:])
                report(f"{title}, groups of {size}", results)


if __name__ == "__main__":
    main()
