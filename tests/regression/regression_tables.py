"""Small tables for the tests of ``Regression``, all simulated but for the retinopathy data."""

import numpy as np
import pandas as pd

import numpyro_nac as nac

TIMES = ["piecewise", "weibull", "exponential", "lognormal", "loglogistic"]
OTHERS = ["normal", "student", "bernoulli", "ordinal", "poisson", "negative_binomial"]
LONG = {"id": "id", "outcome": "outcome", "time": "time", "event": "event"}


def eyes():
    """The retinopathy data, with a row for each eye."""
    data = nac.datasets.retinopathy()
    return pd.DataFrame(
        {
            "id": np.repeat(np.arange(len(data.time)), 2),
            "outcome": np.tile(data.columns, len(data.time)),
            "time": data.time.ravel(),
            "event": data.event.ravel(),
            "trt": data.covariates["trt"].ravel().astype(int),
            "onset": np.repeat(data.covariates["type"], 2).astype(str),
        }
    )


def patients(count=150, seed=0, theta=2.0):
    """A long table of relapse and death, with exponential margins and a Clayton survival copula."""
    rng = np.random.RandomState(seed)
    age, arm = rng.normal(60, 10, count), rng.choice(["a", "b", "c"], count)
    frailty = rng.gamma(1 / theta, size=(count, 1))
    hazards = np.log1p(rng.exponential(size=(count, 2)) / frailty) / theta
    rates = [0.1, 0.2] * np.exp(0.03 * (age - 60) - 0.5 * (arm == "b"))[:, None]
    times, end = hazards / rates, rng.uniform(5, 20, (count, 1))
    return pd.DataFrame(
        {
            "id": np.repeat(np.arange(count), 2),
            "outcome": np.tile(["death", "relapse"], count),
            "time": np.minimum(times, end).ravel(),
            "event": (times <= end).ravel().astype(int),
            "age": np.repeat(age, 2),
            "arm": np.repeat(arm, 2),
            "dose": rng.uniform(1, 3, 2 * count),
        }
    )


def every_margin(count=300):
    """A wide table with an independent outcome for each margin that other packages have too."""
    rng = np.random.RandomState(1)
    x, group = rng.normal(50, 10, count), rng.choice(["a", "b"], count)
    effect = 0.04 * (x - 50) - 0.5 * (group == "b")
    values = {name: rng.weibull(1.3, count) * 5 * np.exp(-effect) for name in TIMES}
    values |= {
        "normal": 100 + 20 * (effect + rng.normal(size=count)),
        "student": effect + rng.standard_t(4, count),
        "bernoulli": effect + rng.logistic(size=count) > 0,
        "ordinal": 1 + np.digitize(effect + rng.logistic(size=count), [-1, 0, 1.5]),
        "poisson": rng.poisson(2 * np.exp(effect)),
        "negative_binomial": rng.poisson(2 * np.exp(effect) * rng.gamma(2, 0.5, count)),
    }
    table = {"x": x, "group": group}
    for name, value in values.items():
        end = rng.uniform(3, 12, count) if name in TIMES else np.inf
        table |= {f"{name}_value": np.minimum(value, end), f"{name}_seen": value <= end}
    return pd.DataFrame(table)


def posterior_at(model, values):
    """A posterior of two equal draws, so that predictions are tested without a fit."""
    draws = {name: np.array([[x, x]], float) for name, x in values.items()}
    return nac.Posterior(draws, {}, True, (), model, "svi", {}, _labels={})
