"""Measure ``Regression`` on simulated pairs of times: its speed, and its intervals' coverage.

gradient: the CPU time of a gradient, beside that of the same model written by hand.
predict: the CPU time and the peak memory of predictions for many patients.
coverage: how often the 95% intervals of ``predict`` hold the truth, over many data sets.
"""

import argparse
import contextlib
import io
import resource
import time
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer.util import initialize_model

import numpyro_nac as nac

LONG = {"id": "id", "outcome": "outcome", "time": "time", "event": "event"}
OUTCOMES, THETA = ["death", "relapse"], 2.0
SCALE, SHAPE = np.array([10.0, 6.0]), np.array([1.3, 0.9])
COVARIATES, EFFECTS = ["age", "arm", "nodes"], np.array([0.03, -0.5, 0.1])


def true_hazard(times: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the cumulative hazards, with the outcomes on the last axis."""
    return (times / SCALE) ** SHAPE * np.exp((x - [60, 0, 3]) @ EFFECTS)[..., None]


def simulate(count: int, seed: int) -> pd.DataFrame:
    """Return a long table with Weibull margins and a Clayton survival copula."""
    rng = np.random.default_rng(seed)
    x = np.c_[rng.normal(60, 10, count), rng.integers(2, size=count), rng.poisson(3, count)]
    frailty = rng.gamma(1 / THETA, size=(count, 1))
    hazards = np.log1p(rng.exponential(size=(count, 2)) / frailty) / THETA
    times = (hazards / true_hazard(np.ones(2), x)) ** (1 / SHAPE)
    end = rng.uniform(4, 15, (count, 1))
    table = pd.DataFrame(np.repeat(x, 2, axis=0), columns=COVARIATES)
    return table.assign(
        id=np.repeat(np.arange(count), 2),
        outcome=np.tile(OUTCOMES, count),
        time=np.minimum(times, end).ravel(),
        event=(times <= end).ravel(),
    )


def by_hand(table: pd.DataFrame, margin: str) -> Callable[[], None]:
    """Return the model as one would write it, with one matrix of coefficients."""
    data = nac.from_frame(table, covariates=COVARIATES, **LONG)
    x = np.column_stack([data.covariates[name] for name in COVARIATES])
    x, is_censored = (x - x.mean(0)) / x.std(0), data.masks["right_censored"]
    knots = np.nanquantile(np.where(is_censored, np.nan, data.value), np.linspace(0, 1, 5), 0).T
    knots[:, 0], knots[:, -1] = 0.0, data.value.max(0)
    walk = np.tri(7) * np.r_[1.0, np.full(6, 0.5)]

    def model() -> None:
        theta = numpyro.sample("theta", nac.nesting_prior(data.tree, nac.Clayton))
        predictor = x @ numpyro.sample("beta", dist.Normal(0, 2.5).expand([3, 2]).to_event(2))
        with numpyro.plate("outcome", 2):
            if margin == "spline":
                logs = numpyro.sample("logs", dist.MultivariateStudentT(6.0, np.full(7, -2), walk))
                margins = nac.ProportionalHazards(nac.SplineHazard(knots, jnp.exp(logs)), predictor)
            else:
                scale = numpyro.sample("scale", dist.LogNormal(2, 2))
                shape = numpyro.sample("shape", dist.LogNormal(0, 1))
                margins = dist.Weibull(scale * jnp.exp(-predictor / shape), shape)
        joint = nac.NestedArchimedean(
            data.tree, nac.Clayton(theta), margins, survival=True, right_censored=is_censored
        )
        with numpyro.plate("row", len(x)):
            numpyro.sample("obs", joint, obs=data.value)

    return model


def gradient(options: argparse.Namespace) -> None:
    """Print the median CPU time of each model's gradient, over rounds that alternate."""
    for margin in options.margins:
        for count in options.rows or [200, 10_000]:
            table, programs = simulate(count, 0), []
            built = nac.Regression(table, " + ".join(COVARIATES), margin=margin, **LONG)
            for model in built, by_hand(table, margin):
                info = initialize_model(jax.random.key(0), model, validate_grad=False)
                point = jax.tree.map(lambda z: z / 10, info.param_info.z)
                program = jax.jit(jax.value_and_grad(info.potential_fn))
                programs.append((program.lower(point).compile(), point))
            repeats, seconds = max(5, 100_000 // count), np.zeros((15, 2))
            for index in np.ndindex(seconds.shape):
                program, point = programs[index[1]]
                start = time.process_time()
                for _ in range(repeats):
                    jax.block_until_ready(program(point))
                seconds[index] = (time.process_time() - start) / repeats
            ours, theirs = 1e6 * np.median(seconds, axis=0)
            print(
                f"{margin}, {count:,} rows: {ours:.0f} µs, by hand {theirs:.0f} µs, "
                f"ratio {ours / theirs:.2f}",
                flush=True,
            )


def predict(options: argparse.Namespace) -> None:
    """Print the cost of predicting death at 20 times, from covariates and then from a history."""
    terminal = ["relapse"] if options.kind == "incidence" else None
    for margin in options.margins:
        model = nac.Regression(simulate(1000, 0), " + ".join(COVARIATES), margin=margin, **LONG)
        fit = nac.fit_mle(model)
        for count in options.rows or [10_000]:
            table = simulate(count, 1)
            history = table.assign(
                time=table.time.clip(upper=1), event=table.event & (table.time < 1)
            )
            for name, new in ("covariates", table[["id", *COVARIATES]][::2]), ("history", history):
                start = time.process_time()
                fit.predict(new, np.linspace(1.5, 12, 20), options.kind, "death", terminal)
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # kB, on Linux
                print(
                    f"{margin}, {count:,} patients, {options.kind} from {name}: "
                    f"{time.process_time() - start:.0f} CPU seconds, peak {peak:.2f} GB",
                    flush=True,
                )


def coverage(options: argparse.Namespace) -> None:
    """Print the coverage of death's survival at three times, for patients of three kinds."""
    x, times = np.array([[50.0, 1, 1], [70, 0, 5], [60, 1, 3]]), np.array([2.0, 5.0, 9.0])
    # The first two have no history. The third had a relapse at time 1.
    new = pd.DataFrame(x, columns=COVARIATES).assign(id=range(3), outcome="relapse")
    new = new.assign(time=[np.nan, np.nan, 1.0], event=[np.nan, np.nan, 1])
    death = true_hazard(times[:, None], x[:, None])[..., 0]
    truth, relapse = np.exp(-death), true_hazard(np.ones(2), x[2])[1]
    truth[2] = (1 + np.expm1(THETA * death[2]) * np.exp(-THETA * relapse)) ** (-1 - 1 / THETA)
    for margin in options.margins:
        for count in options.rows or [300]:
            hits = []
            for seed in range(options.repeats):
                table = simulate(count, seed)
                model = nac.Regression(table, " + ".join(COVARIATES), margin=margin, **LONG)
                with contextlib.redirect_stderr(io.StringIO()):
                    found = getattr(nac, options.method)(model).predict(new, times, outcome="death")
                hits.append((found.lower <= truth.ravel()) & (truth.ravel() <= found.upper))
                jax.clear_caches() if seed % 50 == 49 else None
            shares = np.mean(hits, axis=0)
            print(
                f"{margin}, {count} rows, {options.method}, {len(hits)} data sets: "
                f"{shares.mean():.3f} in all, {shares.min():.3f} to {shares.max():.3f} by interval",
                flush=True,
            )


def main() -> None:
    measures = {"gradient": gradient, "predict": predict, "coverage": coverage}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--margins", nargs="+", default=["weibull", "spline"])
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--kind", default="survival")
    parser.add_argument("--method", default="fit_mle", choices=["fit_mle", "fit_nuts", "fit_svi"])
    parser.add_argument("--repeats", type=int, default=200)
    options = parser.parse_args()
    numpyro.enable_x64()
    warnings.filterwarnings("ignore", "The maximum is on the boundary")
    measures[options.measure](options)


if __name__ == "__main__":
    main()
