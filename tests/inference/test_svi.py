"""fit_svi finds posteriors that are close to normal, and says so when it does not."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import autoguide

import numpyro_nac as nac
from numpyro_nac.inference.fitting import start_fitting
from numpyro_nac.inference.svi.importance import pareto_k
from numpyro_nac.inference.svi.minibatches import BatchedPotential

RNG = np.random.default_rng(0)
DESIGN = np.c_[np.ones(1003), RNG.normal(3, 1, 1003)]  # no batch size divides it
RESPONSE = DESIGN @ [1.0, 0.5] + RNG.normal(size=1003)
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(2) / 100)
MEANS, SDS = COVARIANCE @ DESIGN.T @ RESPONSE, np.diag(COVARIANCE) ** 0.5


def fit(model, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return nac.fit_svi(model, *args, progress_bar=False, **options)


def regression(batch=None):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
    with numpyro.plate("row", len(RESPONSE), subsample_size=batch):
        mean = numpyro.deterministic("mean", numpyro.subsample(DESIGN, 1) @ beta)
        numpyro.sample("response", dist.Normal(mean), obs=numpyro.subsample(RESPONSE, 0))


def assert_close(found, means, sds):
    table = found.table().iloc[: len(means)]
    assert np.all(np.abs(table["estimate"] - means) < 0.3 * np.asarray(sds))
    assert_allclose(table["std_error"], sds, rtol=0.15)


@pytest.mark.slow
@pytest.mark.quick
@pytest.mark.parametrize("batch", [None, 100])
def test_a_normal_posterior_is_found(batch):
    found = fit(regression, batch)
    assert_close(found, MEANS, SDS)
    assert found.converged
    assert found.sample_stats == {}
    assert found.draws["mean"].shape == (1, 1000, 1003)
    assert nac.to_arviz(found).log_likelihood["response"].shape == (1, 1000, 1003)
    assert str(found).startswith("SVI: converged")


def test_the_batches_add_up_to_the_full_potential_and_its_gradient():
    point = np.array([0.3, -0.2])
    with start_fitting(regression, (100,), {}, None, None, 2, False) as fitting:
        batched = BatchedPotential(fitting.density, fitting.workers)
        potential, gradient = batched.on_rows(np.arange(1003))(point)
        expected = jax.value_and_grad(fitting.density.potential)(point, [])
    assert batched.batch_size == 100
    assert_allclose(potential, expected[0], rtol=1e-12)
    assert_allclose(gradient, np.linalg.solve(COVARIANCE, point - MEANS), rtol=1e-10)


@pytest.mark.slow
def test_the_guide_moves_from_the_mode_to_the_best_normal():
    # For the log of a Gamma(a), the mode is log a, but the best normal has the mean log a - 1 / 2a.
    def model():
        numpyro.sample("x", dist.Gamma(1.0))

    with jax.enable_x64(False):
        found = fit(model, num_samples=4000)
    assert found.draws["x"].dtype == np.float64
    assert np.log(found.draws["x"]).mean() == pytest.approx(-0.5, abs=0.2)
    assert np.log(found.draws["x"]).std() == pytest.approx(1.0, abs=0.15)
    assert_array_equal(fit(model, num_samples=4000).draws["x"], found.draws["x"])


@pytest.mark.slow
def test_a_funnel_and_too_few_steps_are_problems():
    def funnel():
        log_variance = numpyro.sample("log_variance", dist.Normal(0, 3))
        numpyro.sample("effects", dist.Normal(0, jnp.exp(log_variance / 2)).expand([9]))

    with pytest.warns(UserWarning, match="poor match"):
        found = nac.fit_svi(funnel, progress_bar=False)
    assert not found.converged
    assert "fit_nuts" in found.problems[-1]
    assert "max_steps" in fit(regression, max_steps=5).problems[0]


@pytest.mark.slow
def test_a_given_guide_is_fitted_and_checked():
    full = fit(regression, guide=autoguide.AutoMultivariateNormal)
    assert_close(full, MEANS, SDS)
    assert full.converged
    # The two coefficients have a correlation of -0.95, which a diagonal guide cannot show.
    diagonal = fit(regression, guide=autoguide.AutoNormal(regression))
    assert_allclose(diagonal.table()["std_error"], np.diag(np.linalg.inv(COVARIANCE)) ** -0.5, 0.2)
    assert not diagonal.converged
    assert "poor match" in diagonal.problems[-1]


@pytest.mark.slow
def test_params_are_fitted_and_latent_sites_may_lie_in_the_minibatch_plate():
    observed = np.linspace(0, 4, 12)

    def model():
        centre = numpyro.param("centre", 0.0)
        with numpyro.plate("row", 12, subsample_size=6):
            latent = numpyro.sample("latent", dist.Normal(centre))
            numpyro.sample("y", dist.Normal(latent), obs=numpyro.subsample(observed, 0))

    found = fit(model)
    assert found.params["centre"] == pytest.approx(2.0, abs=0.1)
    assert_close(found, (observed + 2) / 2, np.full(12, 0.5**0.5))


@pytest.mark.slow
def test_a_param_that_is_still_on_its_way_is_a_problem():
    def model():
        scale = numpyro.sample("scale", dist.LogNormal(0, 3))
        numpyro.sample(
            "y", dist.Normal(numpyro.param("mean", 0.0), scale), obs=1000 + RESPONSE[:50]
        )

    assert "still changing" in fit(model, max_steps=7500).problems[0]


def test_numpy_data_that_the_plate_indexes_are_explained():
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("row", len(RESPONSE), subsample_size=10) as rows:
            numpyro.sample("y", dist.Normal(mean), obs=RESPONSE[rows])

    with pytest.raises(TypeError, match=r"numpyro\.subsample"):
        fit(model)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"guide": autoguide.AutoDelta}, ValueError, "same value at every draw"),
        ({"guide": "normal"}, TypeError, "guide is 'normal'"),
        ({"guide": lambda: None}, ValueError, "does not sample the latent site 'beta'"),
        ({"guide": lambda: None, "init_values": {"beta": 0.0}}, TypeError, "already built"),
        ({"max_steps": 0}, ValueError, "max_steps is 0"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        fit(partial(regression, None), **options)


def test_a_blank_cell_is_named_though_few_batches_hold_it():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("row", len(y), subsample_size=10):
            numpyro.sample("y", dist.Normal(mean), obs=numpyro.subsample(y, 0))

    with pytest.raises(ValueError, match=r"Site 'y' .* row 77"):
        fit(model, np.where(np.arange(200) == 77, np.nan, 1.0))


@pytest.mark.parametrize("shape", [0.2, 0.5, 1.0])
def test_pareto_k_recovers_a_known_tail(shape):
    weights = np.linspace(0, 1, 4001)[1:] ** -shape  # the quantiles of a Pareto distribution
    assert pareto_k(weights) == pytest.approx(shape, abs=0.08)
