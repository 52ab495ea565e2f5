"""``fit_mle`` on copulas: CopulaCenR 1.2.3's fits, and trees that must nest."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import unconstrain_fn
from scipy import stats

import numpyro_nac as nac

PAIR = nac.Tree([0, 1])
TREE = nac.Tree({"left": [0, 1], "right": [2, 3, 4]})


def eyes(family, time, covariates, **masks):
    """S(t) = exp(-(t / scale)^shape * exp(covariates @ effects)) for both eyes."""
    theta = numpyro.sample("theta", nac.nesting_prior(PAIR, family))
    scale = numpyro.sample("scale", dist.LogNormal(0, 5))
    shape = numpyro.sample("shape", dist.LogNormal(0, 1))
    effects = numpyro.sample("effects", dist.Normal(0, 10).expand(covariates.shape[-1:]))
    margins = dist.Weibull(scale * jnp.exp(-(covariates @ effects) / shape), shape)
    joint = nac.NestedArchimedean(PAIR, family(theta), margins, survival=True, **masks)
    with numpyro.plate("patient", len(time)):
        numpyro.sample("time", joint, obs=time)


def assert_matches(fit, rows, log_likelihood, estimates, error):
    assert fit.converged
    assert not fit.problems
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-4)
    found = np.hstack([fit.params[name] for name in ("scale", "shape", "effects", "theta")])
    assert_allclose(found, estimates, rtol=1e-3)
    assert fit.std_errors["theta"] == pytest.approx([error], rel=0.01)
    assert fit.bic == pytest.approx(len(estimates) * np.log(rows) - 2 * log_likelihood, abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "log_likelihood", "estimates", "error"),
    [
        pytest.param(
            nac.Clayton,
            -829.603454,
            [69.3165, 0.812217, -0.780953, 0.895838],
            0.3115,
            marks=pytest.mark.quick,
        ),
        (nac.Gumbel, -829.545182, [71.0052, 0.792641, -0.766275, 1.256122], 0.0903),
    ],
)
def test_retinopathy(family, log_likelihood, estimates, error):
    data = nac.datasets.retinopathy()
    treated = data.covariates["trt"][..., None]
    fit = nac.fit_mle(eyes, family, data.time, treated, right_censored=~data.event)
    assert_matches(fit, 197, log_likelihood, estimates, error)


def test_areds():
    folder = os.environ.get("NUMPYRO_NAC_DATA")
    if not folder or not (Path(folder) / "areds.csv").exists():
        pytest.skip("NUMPYRO_NAC_DATA does not name a folder with areds.csv")
    centres = {"SevScaleBL": 6, "ENROLLAGE": 70, "rs2284665": 0}
    table = pd.read_csv(Path(folder) / "areds.csv")
    data = nac.from_frame(
        table, id="id", outcome="ind", time="Left", upper="Right", outcome_covariates=list(centres)
    )
    covariates = np.stack([data.covariates[name] - x for name, x in centres.items()], axis=-1)
    fit = nac.fit_mle(eyes, nac.Clayton, data.value, covariates, **data.masks)
    estimates = [13.8719, 1.363252, 0.462249, 0.028396, 0.292341, 1.280890]
    assert_matches(fit, 629, -2124.894513, estimates, 0.1795)


@pytest.fixture(scope="module")
def simulated():
    copula = nac.NestedArchimedean(TREE, nac.Clayton([1.0, 2.0, 3.0]))
    return np.asarray(jax.jit(lambda key: copula.sample(key, (200,)))(jax.random.key(0)))


def nested(tree, u, visit=lambda theta: None):
    theta = numpyro.sample("theta", nac.nesting_prior(tree, nac.Clayton))
    jax.debug.callback(visit, theta)
    numpyro.sample("u", nac.NestedArchimedean(tree, nac.Clayton(theta)), obs=u)


@pytest.mark.slow
def test_every_iterate_nests(simulated):
    visited = []
    fit = nac.fit_mle(nested, TREE, simulated, visited.append, init_values={"theta": [8, 8.1, 30]})
    jax.effects_barrier()
    theta = np.unique(visited, axis=0)
    assert len(theta) > 20
    assert (theta[:, 0] > 0).all()
    assert (theta[:, 1:] >= theta[:, :1]).all()
    assert fit.converged
    assert (np.abs(fit.params["theta"] - [1, 2, 3]) < 3 * fit.std_errors["theta"]).all()


@pytest.mark.slow
def test_a_group_weaker_than_its_parent_is_on_the_boundary_and_can_start_nuts(simulated):
    wrong, u = nac.Tree([0, {"apart": [1, 2]}]), simulated[:, [2, 3, 0]]
    with pytest.warns(UserWarning, match=r"boundary of the support for theta\[apart\], where"):
        fit = nac.fit_mle(nested, wrong, u)

    def flat(u):  # Clayton's density in closed form
        theta = numpyro.sample("theta", dist.Exponential())
        total = jnp.log(jnp.sum(u**-theta, axis=-1) - 2)
        constant = jnp.log1p(theta) + jnp.log1p(2 * theta)
        numpyro.factor("u", constant - (1 + theta) * np.log(u).sum(-1) - (1 / theta + 3) * total)

    merged = nac.fit_mle(flat, u)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(merged.log_likelihood, abs=1e-6)
    assert_allclose(fit.params["theta"], merged.params["theta"], rtol=1e-6)
    assert_allclose(fit.std_errors["theta"], [merged.std_errors["theta"], np.nan], rtol=1e-5)
    assert np.isfinite(unconstrain_fn(nested, (wrong, u), {}, fit.params)["theta"]).all()


@pytest.mark.slow
def test_a_mixture_with_counts_agrees_with_its_closed_form():
    """A time and a count, which move together in some rows and against each other in the rest."""
    rng = np.random.default_rng(0)
    frailty, is_turned = rng.gamma(1 / 3, size=(150, 1)), rng.random(150) < 0.3
    u = (1 + rng.exponential(size=(150, 2)) / frailty) ** (-1 / 3)
    time = -np.log(u[:, 0])
    count = stats.poisson.ppf(np.where(is_turned, u[:, 1], 1 - u[:, 1]), 3.0)
    missing = np.repeat(np.arange(150)[:, None] == 0, 2, axis=1)

    def model(observe):
        weights = numpyro.sample("weights", dist.Dirichlet(np.ones(2)))
        theta = numpyro.sample("theta", nac.nesting_prior(PAIR, nac.Clayton))
        with numpyro.plate("outcome", 2):
            rates = numpyro.sample("rates", dist.LogNormal(0.5, 1))
        with numpyro.plate("row", 150):
            observe(weights, theta, rates)

    def copulas(weights, theta, rates):
        margins = [dist.Exponential(rates[0]), dist.Poisson(rates[1])]
        parts = [
            nac.NestedArchimedean(
                PAIR, nac.Clayton(theta), margins, survival=[True, turn], missing=missing
            )
            for turn in (True, False)
        ]
        numpyro.sample("y", nac.Mixture(weights, parts), obs=np.column_stack([time, count]))

    def closed_form(weights, theta, rates):
        def given_time(v):  # dC/du
            return (1 + jnp.exp(-theta * rates[0] * time) * (v**-theta - 1)) ** (-1 - 1 / theta)

        masses = jnp.exp(dist.Poisson(rates[1]).log_prob(np.arange(40)))
        at, before = (np.arange(40) <= x[:, None] for x in (count, np.maximum(count - 1, 0)))
        alike = given_time((np.arange(40) >= count[:, None]) @ masses) - given_time(~at @ masses)
        turned = given_time(at @ masses) - (count > 0) * given_time(before @ masses)
        terms = jnp.log(rates[0] * (weights[0] * alike + weights[1] * turned)) - rates[0] * time
        numpyro.factor("y", terms * ~missing[:, 0])

    fit, expected = (nac.fit_mle(model, observe) for observe in (copulas, closed_form))
    assert (fit.converged, fit.num_params, fit.num_observations) == (True, 4, 149)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-7)
    for robust in False, True:
        assert_allclose(fit.table(robust=robust), expected.table(robust=robust), rtol=1e-4)
