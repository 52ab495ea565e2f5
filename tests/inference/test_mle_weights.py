"""What weights mean for a maximum-likelihood fit's errors, intervals and draws."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import optimize, stats

import numpyro_nac as nac

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

TIME = np.random.default_rng(0).weibull(1.5, size=40)
WHOLE, FRACTIONAL = np.arange(50.0, 90.0), np.linspace(20.5, 300.5, 40)


def model(weights):
    rate = numpyro.sample("rate", dist.LogNormal())
    numpyro.deterministic("mean", 1 / rate)
    with numpyro.plate("row", len(TIME)), handlers.scale(scale=weights):
        numpyro.sample("time", dist.Exponential(rate), obs=TIME)


def rate_and_errors(weights):
    """The estimate; then its error by the information, and by each reading of the sandwich."""
    rate = weights.sum() / (weights @ TIME)
    squares, bread = (1 / rate - TIME) ** 2, rate**2 / weights.sum()
    return (
        rate,
        bread**0.5,
        bread * (weights @ squares) ** 0.5,
        bread * (weights**2 @ squares) ** 0.5,
    )


def error(fit, **options):
    found = fit.table(**options).loc["rate", "std_error"]
    assert_allclose(fit.covariance(**options), found**2)
    return found


def test_whole_weights_are_counts_until_the_sandwich_needs_to_know():
    fitted, (_, plain, counts, sampling) = nac.fit_mle(model, WHOLE), rate_and_errors(WHOLE)
    for fit in fitted, pickle.loads(pickle.dumps(fitted)):
        assert_allclose([fit.std_errors["rate"], error(fit), error(fit, weights="counts")], plain)
        assert_allclose(error(fit, robust=True, weights="counts"), counts)
        assert_allclose(error(fit, weights="sampling"), sampling)
        with pytest.raises(ValueError, match=r"weights='counts'.*weights='sampling'"):
            fit.table(robust=True)


@pytest.mark.parametrize("container", [np.asarray, pd.Series, pl.Series])
def test_fractional_weights_are_sampling_weights(container):
    fit = nac.fit_mle(model, container(FRACTIONAL))
    rate, plain, counts, sampling = rate_and_errors(FRACTIONAL)
    assert_allclose([fit.std_errors["rate"], error(fit), error(fit, robust=True)], sampling)
    assert_allclose(fit.derived_std_errors["mean"], sampling / rate**2)
    assert_allclose([error(fit, weights="counts"), error(fit, robust=False)], plain)
    assert_allclose(error(fit, robust=True, weights="counts"), counts)
    assert f"{sampling:.4g}" in fit.summary()


def test_the_profile_and_aic_allow_for_sampling_weights():
    fit, (rate, plain, _, sampling) = nac.fit_mle(model, FRACTIONAL), rate_and_errors(FRACTIONAL)
    inflation = (sampling / plain) ** 2

    def excess(value):
        ratio = 2 * (fit.log_likelihood - FRACTIONAL @ (np.log(value) - value * TIME))
        return ratio / inflation - stats.chi2.ppf(0.9, 1)

    expected = [optimize.brentq(excess, rate, end) for end in (0.01, 100)]
    assert_allclose(fit.profile("rate", 0.9), expected, rtol=1e-5)
    assert fit.aic == pytest.approx(2 * inflation - 2 * fit.log_likelihood)
    assert np.isnan(fit.bic)


def test_draws_follow_the_sandwich_under_sampling_weights():
    def paired(time, weights):
        margin = dist.Exponential(numpyro.param("rate", 1.0, constraint=dist.constraints.positive))
        joint = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Independence(), margin, survival=True)
        with numpyro.plate("row", len(time)), handlers.scale(scale=weights):
            numpyro.sample("time", joint, obs=time)

    time = np.column_stack([TIME, TIME])  # which leaves the estimate and its sandwich as they are
    fit = nac.fit_mle(paired, time, FRACTIONAL)
    joint = nac.posterior_joint(fit, time[:1], 1.0, num_samples=4000)
    assert joint.batch_shape == (4000, 1)
    rate, *_, sampling = rate_and_errors(FRACTIONAL)
    logs = np.log(-joint.log_survival(np.ones(2)) / 2 / rate) / (sampling / rate)
    assert_allclose([logs.mean(), logs.std()], [0, 1], atol=0.05)


def test_sampling_weights_without_rows_give_no_standard_error():
    def summed():
        mean = numpyro.sample("mean", dist.Normal())
        with handlers.scale(scale=0.5):
            numpyro.factor("y", -jnp.sum((TIME - mean) ** 2) / 2)

    with pytest.warns(UserWarning, match="no standard errors, because fractional weights"):
        fit = nac.fit_mle(summed)
    assert np.isnan(fit.std_errors["mean"])
    assert_allclose(fit.covariance(weights="counts"), [[2 / len(TIME)]])
    with pytest.raises(ValueError, match="factor 'y' does not say"):
        fit.table()


def test_a_column_of_weights_is_refused():
    with pytest.raises(ValueError, match=r"shape \(40, 1\)"):
        nac.fit_mle(model, FRACTIONAL[:, None])
