"""A result of fit_nuts or fit_svi goes to ArviZ, the plots and posterior_joint as it is."""

import dataclasses
import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from scipy import stats

import numpyro_nac as nac

TREE = nac.Tree(["a", "b"], ["a", "b"])
# Simulated times. The last two rows are copies that are marked missing, as shard_rows pads.
TIME = np.random.default_rng(0).exponential(size=(30, 2))[np.minimum(np.arange(32), 29)]
MISSING = (np.arange(32) >= 30)[:, None]


def model(time, missing, unit=1.0):
    rate = numpyro.sample("rate", dist.LogNormal())
    numpyro.deterministic("mean", unit / rate)
    joint = nac.NestedArchimedean(
        TREE, nac.Independence(), dist.Exponential(rate), survival=True, missing=missing
    )
    with numpyro.plate("row", len(time)):
        numpyro.sample("time", joint, obs=time)


@pytest.fixture(autouse=True)
def _float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(scope="module")
def fit():
    with jax.enable_x64(False):
        return nac.fit_nuts(model, TIME, MISSING, unit=12.0, num_chains=2, progress_bar=False)


@pytest.mark.slow
def test_arviz_gets_the_rows_with_data_in_float64(fit):
    data = nac.to_arviz(fit)
    expected = stats.expon.logpdf(TIME[:30], scale=1 / fit.draws["rate"][..., None, None]).sum(-1)
    # A row's terms can cancel to almost 0, which leaves only their absolute rounding error.
    np.testing.assert_allclose(data.log_likelihood["time"], expected, rtol=1e-12, atol=1e-15)
    np.testing.assert_array_equal(data.observed_data["time"], TIME[:30])
    np.testing.assert_allclose(data.posterior["mean"], fit.draws["mean"], rtol=1e-14)
    np.testing.assert_array_equal(data.sample_stats["diverging"], fit.sample_stats["diverging"])


def test_settings_are_carried_over_and_data_are_not(fit):
    for options, unit in ({}, 12.0), ({"unit": 2.0}, 2.0):
        data = nac.to_arviz(fit, TIME[:3], None, log_likelihood=False, **options)
        np.testing.assert_allclose(data.posterior["mean"], unit / fit.draws["rate"], rtol=1e-14)
    with pytest.raises(TypeError, match="fitted with 'missing', which this call leaves out"):
        nac.posterior_joint(fit, TIME[:3])
    with pytest.raises(TypeError, match="A saved fit holds no data"):
        nac.to_arviz(pickle.loads(pickle.dumps(fit)))
    with pytest.raises(ValueError, match="keeps all of its own"):
        nac.to_arviz(fit, num_samples=10)


def test_the_joint_predicts_in_float64(fit):
    joint = nac.posterior_joint(fit, TIME[:1], np.array([True, False]))
    curves = joint.conditional_survival(TIME[:1], "a", [2.0])
    np.testing.assert_allclose(curves.ravel(), np.exp(-2 * fit.draws["rate"].ravel()), rtol=1e-12)


def test_a_plot_leaves_out_the_padding(fit):
    ax = nac.plots.kaplan_meier(fit, columns="a", num_samples=40, ax=Figure().subplots())
    grid, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve, stats.ecdf(TIME[:30, 0]).sf.evaluate(grid), atol=1e-12)


def test_draws_for_each_row_are_not_broadcast_over_a_new_row(fit):
    def with_effects(time, missing, unit):
        with numpyro.plate("row", len(time)):
            effect = numpyro.sample("effect", dist.Normal())
            numpyro.sample("y", dist.Normal(effect), obs=time[:, 0])

    other = dataclasses.replace(fit, model=with_effects, draws={"effect": np.zeros((2, 5, 32))})
    with pytest.raises(ValueError, match="needs the rows that it was fitted with"):
        nac.to_arviz(other, TIME[:1], None)
