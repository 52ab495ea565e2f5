"""How often the predictive checks reject a true model, a wrong family and a wrong margin.

Times are simulated from a survival Clayton copula with Weibull margins, and censored by each
design. As in the colon trial, there are 900 rows, and about half the cells are censored. The truth
and the fitted models then go through the code behind the plots, with their default numbers of
tables. Each model is compiled once here; ``fit_mle`` and a plot would compile it for each set.
"""

import argparse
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
from numpyro_nac.checks.censored_tables import column_groups
from numpyro_nac.checks.predictive_checks import check_landmarks, check_survival, check_taus
from numpyro_nac.checks.residuals import check_residuals, residual_ranges
from numpyro_nac.inference.reading.joints import FittedJoint

ROWS, VISIT_GAP = 900, 0.25
WINDOWS = {
    "visits": nac.Visits(VISIT_GAP * np.arange(1, 8)),
    "semi-competing": nac.TerminalEvent(0),
    "gap times": nac.GapTimes(),
    "clusters": None,  # of one to three members, which share a margin and are pooled
}
PAIRS = np.log([2.0, 1.3, 1.0, 1.5, 1.5])  # theta, two scales, two shapes
CLUSTERS = np.log([2.0, 1.15, 1.5])


def joint(kind: str, free: Any, **masks: Any) -> nac.NestedArchimedean:
    x = jnp.exp(free)
    tree, (scale, shape) = nac.Tree([0, 1] if len(x) == 5 else [0, 1, 2]), jnp.split(x[1:], 2)
    generator = nac.Gumbel(1 + x[0]) if kind == "Gumbel" else nac.Clayton(x[0])
    margins = dist.Weibull(scale, 1.0 if kind == "exponential" else shape).expand([tree.dim])
    return nac.NestedArchimedean(tree, generator, margins, survival=True, **masks)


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


@partial(jax.jit, static_argnums=0)
def fill(kind: str, free: Any, value: Any, masks: dict[str, Any], seed: int) -> jax.Array:
    return joint(kind, free, **masks).sample_conditional(jax.random.key(seed), value)


class Fitted(FittedJoint):
    """A model at one point, whose tables and residuals come from the programs above."""

    def __init__(self, kind: str, free: np.ndarray, value: Any, masks: Any, seed: int) -> None:
        def model() -> None:
            numpyro.sample("time", joint(kind, free, **masks), obs=value)

        super().__init__((model, {}), (), {}, None, 1, jax.random.key(seed))
        self.arguments = kind, free, value, masks

    def repeat(self, draw: Callable[[int], jax.Array], count: int) -> Iterator[np.ndarray]:
        return (np.asarray(draw(seed)) for seed in self.rng.integers(2**31, size=count))

    def each(self, function: Any, count: Any = None, passes: Any = None) -> Iterator[np.ndarray]:
        if function.__name__ == "fill":
            return self.repeat(partial(fill, *self.arguments), count)
        return iter([np.asarray(ranges(*self.arguments))])

    def tables(self, count: int, margins_only: bool = False) -> Iterator[np.ndarray]:
        return self.repeat(partial(simulate, *self.arguments[:2]), count)


def censor(design: str, complete: np.ndarray, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
    rng = np.random.default_rng(seed)
    limit = np.broadcast_to(rng.uniform(0.3, 1.8, (ROWS, 1)), complete.shape)
    if design == "visits":
        last, before = (VISIT_GAP * np.floor(x / VISIT_GAP) for x in (limit, complete))
        masks = {"right_censored": complete > last, "interval_censored": complete <= last}
        return np.minimum(before, last), masks | {"upper": before + VISIT_GAP}
    if design == "semi-competing":
        limit = np.minimum(limit, complete[:, :1])
    if design == "gap times":
        limit = limit - (complete.cumsum(axis=1) - complete)
    if design == "clusters":
        limit = limit * (np.arange(3) <= rng.integers(3, size=(ROWS, 1)))
    masks = {"right_censored": (complete > limit) & (limit > 0), "missing": limit <= 0}
    return np.where(limit > 0, np.minimum(complete, limit), 1.0), masks


def outside(fitted: Fitted, window: Any) -> list[float]:
    """For each plot, the share of its points outside the band; for residuals, whether any is."""
    named = column_groups(fitted.tree.dim > 2, fitted.components)
    groups = [group for _, group in named]
    curves = check_survival(fitted, groups, window, 200)
    shares = (curves.observed < curves.band.low) | (curves.observed > curves.band.high)
    tau = check_taus(fitted, groups, window, 20).misfit()[0] > 0
    by_column, rows, bound = check_residuals(fitted, named, np.linspace(0, 1, 201))
    _, observed, mean, half_width, _ = check_landmarks(fitted, window, 20)
    landmarks = np.mean((np.abs(observed - mean) > half_width)[np.isfinite(observed)])
    return [shares.mean(), tau, landmarks, np.abs([*by_column.values(), rows]).max() > bound]


def replicate(design: str, seed: int, is_fitted: bool) -> dict[str, list[float]]:
    true = CLUSTERS if design == "clusters" else PAIRS
    value, masks = censor(design, np.asarray(simulate("Clayton", true, 2**31 + seed)), seed)
    window, truth = WINDOWS[design], Fitted("Clayton", true, value, masks, seed)
    results = {"true": outside(truth, window)}
    if is_fitted and window is not None:
        results['true, `"independent"`'] = outside(truth, "independent")
    for kind in ("Clayton", "Gumbel", "exponential") if is_fitted else ():
        best = minimize(partial(loss, kind), true, (value, masks), jac=True, tol=1e-6)
        if np.abs(best.jac).max() > 1e-4:
            raise RuntimeError(f"The {kind} fit to data set {seed} has not converged.")
        results[f"fitted {kind}"] = outside(Fitted(kind, best.x, value, masks, seed), window)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100, help="data sets a design (%(default)s)")
    parser.add_argument("--fits", type=int, default=10, help="how many to fit (%(default)s)")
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
