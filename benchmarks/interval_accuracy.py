"""Simulated rows of intervals against mpmath: errors to the second derivative, and refusals."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from interval_cases import TREES, Cases, errors

# Each program takes a minute or two to compile, so by default each family gets one tree.
STUDIES = {
    "Clayton": "three levels",
    "Gumbel": "two levels",
    "Frank": "two levels",
    "Joe": "three levels",
    "AMH": "two levels",
    "InverseGaussian": "two levels",
    "Nelsen12": "three levels",
    "Nelsen13": "two levels",
    "BB1": "two levels",
    "Nelsen17": "flat",  # it does not nest
    "neural": "three levels",
    "formula Gumbel": "two levels",
}
MOST_CORNERS = 1500


def study(family: str, tree: str, num_rows: int, num_checked: int, seed: int) -> np.ndarray:
    """Print one line for a family on a tree, and return its counts and its largest errors."""
    cases = Cases(family, tree, num_rows, seed)
    found = cases.score()
    is_kept = np.isfinite(found[:, 0])
    can_check = [row for row in np.flatnonzero(is_kept) if cases.num_corners(row) <= MOST_CORNERS]
    # Half of the checked rows are those with the largest stated errors, and half are at random.
    hardest = sorted(can_check, key=lambda row: -found[row, 3])[: num_checked // 2]
    checked = list(dict.fromkeys([*hardest, *can_check]))[:num_checked]
    misses = errors(found[checked], np.array([cases.truth(row) for row in checked]))
    is_broken = is_kept & ~np.isfinite(found).all(axis=1)
    counts = num_rows, np.sum(~is_kept), is_broken.sum(), len(checked)
    # A row with no two-sided cell states no error, and is right to rounding.
    result = np.array(
        [*counts, *misses.max(axis=0), np.max(misses[:, 0] / (found[checked, 3] + 1e-12))]
    )
    report(f"{family}, {tree}", result)
    jax.clear_caches()
    return result


def report(title: str, result: np.ndarray) -> None:
    rows, refused, broken, checked, value, slope, curvature, ratio = result
    print(
        f"{title:34} refused {refused:.0f} of {rows:.0f}; {broken:.0f} without derivatives; in "
        f"{checked:.0f} rows: value {value:.0e}, gradient {slope:.0e}, second derivative "
        f"{curvature:.0e}, true over stated error {ratio:.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--tree", choices=TREES, help="in place of each family's own")
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--checked", type=int, default=24, help="the rows that mpmath checks")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    numpyro.enable_x64()
    pairs = [(family, options.tree or STUDIES[family]) for family in options.families]
    results = np.array(
        [study(*pair, options.rows, options.checked, options.seed) for pair in pairs]
    )
    report("all", np.r_[results[:, :4].sum(axis=0), results[:, 4:].max(axis=0)])


if __name__ == "__main__":
    main()
