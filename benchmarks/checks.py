"""How often the predictive checks reject a true model, a wrong family and a wrong margin.

Pairs of times are simulated from a survival Clayton copula with Weibull margins, and censored by
each design. As in the colon trial, there are 900 rows, and about half the cells are censored. The
truth and the fitted models then go through the code behind the plots, with their default numbers of
tables. Each model is compiled once here; ``fit_mle`` and a plot would compile it for each set.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.optimize import minimize

import numpyro_nac as nac
from numpyro_nac.fit.joints import FittedJoint
from numpyro_nac.fit.predictive_checks import check_landmarks, check_survival, check_taus
from numpyro_nac.fit.residuals import check_residuals, residual_ranges

TREE, ROWS = nac.Tree(["first", "second"], ["first", "second"]), 900
TRUTH = np.log([2.0, 1.3, 1.0, 1.5, 1.5])  # theta, two scales, two shapes
WINDOWS = {
    "independent": None,
    "semi-competing": nac.TerminalEvent("first"),
    "gap times": nac.GapTimes(),
}


def joint(kind: str, free: Any, **masks: Any) -> nac.NestedArchimedean:
    x = jnp.exp(free)
    generator = nac.Gumbel(1 + x[0]) if kind == "Gumbel" else nac.Clayton(x[0])
    margins = dist.Weibull(x[1:3], 1.0 if kind == "exponential" else x[3:])
    return nac.NestedArchimedean(TREE, generator, margins, survival=True, **masks)


@partial(jax.jit, static_argnums=0)
@partial(jax.value_and_grad, argnums=1)
def loss(kind: str, free: Any, value: Any, masks: dict[str, Any]) -> jax.Array:
    return -joint(kind, free, **masks).log_prob(value).mean()


@partial(jax.jit, static_argnums=0)
def simulate(kind: str, free: Any, seed: int) -> jax.Array:
    return joint(kind, free).sample(jax.random.key(seed), (ROWS,))


@partial(jax.jit, static_argnums=0)
def ranges(kind: str, free: Any, value: Any, masks: dict[str, Any]) -> jax.Array:
    return residual_ranges(joint(kind, free, **masks), value)


class Fitted(FittedJoint):
    """A model at one point, whose tables and residuals come from the programs above."""

    def __init__(self, kind: str, free: np.ndarray, value: Any, masks: Any, seed: int) -> None:
        def model() -> None:
            numpyro.sample("time", joint(kind, free, **masks), obs=value)

        super().__init__((model, {}), (), {}, None, 1, jax.random.key(seed))
        self.simulate: Callable[[int], jax.Array] = partial(simulate, kind, free)
        self.ranges = partial(ranges, kind, free, value, masks)

    def each(self, *_: Any, **__: Any) -> Iterator[np.ndarray]:
        yield np.asarray(self.ranges())

    def tables(self, count: int, margins_only: bool = False) -> Iterator[np.ndarray]:
        return (np.asarray(self.simulate(seed)) for seed in self.rng.integers(2**31, size=count))


def censor(design: str, complete: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    limit = np.broadcast_to(end, complete.shape)
    if design == "semi-competing":
        limit = np.minimum(limit, complete[:, :1])
    if design == "gap times":
        limit = limit - (complete.cumsum(axis=1) - complete)
    masks = {"right_censored": (complete > limit) & (limit > 0), "missing": limit <= 0}
    return np.where(limit > 0, np.minimum(complete, limit), 1.0), masks


def outside(fitted: Fitted, window: Any) -> list[float]:
    """For each plot, the share of its points outside the band; for residuals, whether any is."""
    curves = check_survival(fitted, [[0], [1]], window, 200)
    shares = ((curves.observed < curves.band.low) | (curves.observed > curves.band.high)).mean(1)
    tau = check_taus(fitted, [[0], [1]], window, 20).misfit()[0] > 0
    by_column, rows, bound = check_residuals(fitted, [(0, [0]), (1, [1])], np.linspace(0, 1, 201))
    _, observed, mean, half_width, _ = check_landmarks(fitted, window, 20)
    landmarks = np.mean(np.abs(observed - mean) > half_width)
    return [shares.mean(), tau, landmarks, np.abs([*by_column.values(), rows]).max() > bound]


def replicate(design: str, seed: int, is_fitted: bool) -> dict[str, list[float]]:
    end = np.random.default_rng(seed).uniform(0.3, 1.8, (ROWS, 1))
    value, masks = censor(design, np.asarray(simulate("Clayton", TRUTH, 2**31 + seed)), end)
    window, truth = WINDOWS[design], Fitted("Clayton", TRUTH, value, masks, seed)
    results = {"true parameters": outside(truth, window)}
    if is_fitted and window is not None:
        with warnings.catch_warnings(action="ignore"):  # that a window is needed
            results["true parameters, no window"] = outside(truth, None)
    for kind in ("Clayton", "Gumbel", "exponential") if is_fitted else ():
        best = minimize(partial(loss, kind), TRUTH, (value, masks), jac=True, tol=1e-6)
        if np.abs(best.jac).max() > 1e-4:
            raise RuntimeError(f"The {kind} fit to data set {seed} has not converged.")
        results[f"fitted {kind}"] = outside(Fitted(kind, best.x, value, masks, seed), window)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100, help="data sets a design (%(default)s)")
    parser.add_argument("--fits", type=int, default=20, help="how many to fit (%(default)s)")
    options = parser.parse_args()
    numpyro.enable_x64()
    print("| Design | Model | Data sets | `kaplan_meier` | `tau` | `landmark_tau` | `residuals` |")
    print("|---|---|---|---|---|---|---|")
    for index, design in enumerate(WINDOWS):
        runs = [replicate(design, index * 10**6 + i, i < options.fits) for i in range(options.sets)]
        for name in runs[0]:
            found = np.array([run[name] for run in runs if name in run])
            shares = " | ".join(f"{x:.1%}" for x in found.mean(axis=0))
            print(f"| {design} | {name} | {len(found)} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
