"""An argument of the fit never falls back on the model's default. All data here are simulated."""

import copy
import functools
import pickle

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpyro.infer import MCMC, SA, SVI, Trace_ELBO, autoguide
from numpyro.infer.svi import SVIRunResult

import numpyro_nac as nac
from numpyro_nac.inference.model.call import remember_call

PAIR, KEY = nac.Tree([0, 1]), jax.random.key(0)
TIME = np.random.default_rng(0).exponential(size=(24, 2)) + 0.01
CENSORED = TIME > 1.5


def model(time=None, margin=dist.Exponential, power=1.0, batch=None, **masks):
    rate = numpyro.sample("rate", dist.LogNormal()) ** power
    with numpyro.plate("row", 1 if time is None else len(time), subsample_size=batch):
        joint = nac.NestedArchimedean(PAIR, nac.Independence(), margin(rate), **masks)
        numpyro.sample("time", joint, obs=None if time is None else numpyro.subsample(time, 1))


def score(fit, *args, **kwargs):
    """The log density of the first row, without censoring, at each draw."""
    return nac.posterior_joint(fit, *args, **kwargs).log_prob(TIME[0])[:, 0]


def half_normal(scales):
    return dist.HalfNormal(np.reshape(scales, (-1, 1))).log_prob(TIME[0]).sum(axis=1)


@pytest.fixture(scope="module")
def fit():
    time = TIME.copy()
    fit = nac.fit_mle(model, time, dist.HalfNormal, power=2.0, right_censored=CENSORED)
    time[:] = 9.0  # which must not reach the fit
    return fit


@pytest.mark.slow
@pytest.mark.quick
def test_a_maximum_needs_no_arguments(fit):
    found = nac.posterior_joint(copy.deepcopy(fit)).log_prob(TIME).sum()
    assert found == pytest.approx(fit.log_likelihood)
    plot = functools.partial(nac.plots.kaplan_meier, fit, pool=True, num_samples=40)
    alone = plot(ax=Figure().subplots())
    given = plot(TIME, right_censored=CENSORED, ax=Figure().subplots())
    np.testing.assert_array_equal(alone.lines[0].get_data(), given.lines[0].get_data())


@pytest.mark.quick
@pytest.mark.parametrize("restore", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_settings_are_carried_over_and_data_are_not(fit, restore):
    fit, rate = restore(fit), fit.params["rate"]
    np.testing.assert_allclose(score(fit, TIME[:1], right_censored=None), half_normal(rate**2))
    np.testing.assert_allclose(score(fit, time=None, right_censored=None), half_normal(rate**2))
    np.testing.assert_allclose(score(fit, None, power=1, right_censored=None), half_normal(rate))
    with pytest.raises(TypeError, match="fitted with 'right_censored', which this call leaves"):
        score(fit, TIME)
    with pytest.raises(TypeError, match="fitted with 'time', which this call leaves out"):
        score(fit, right_censored=CENSORED)


def test_a_pickle_holds_no_rows(fit):
    stored = pickle.dumps(fit)
    assert not any(cell.tobytes() in stored for cell in [*TIME.ravel(), CENSORED, np.float64(9)])
    with pytest.raises(TypeError, match=r"'time', 'right_censored'.*A saved fit holds no data"):
        nac.posterior_joint(pickle.loads(stored))


def test_data_are_told_from_settings_in_any_container():
    data = {
        "table": pd.DataFrame(TIME),
        "long": TIME.ravel(),
        "by_group": np.arange(20.0),
        "nested": {"masks": [CENSORED]},
        "listed": TIME.tolist(),
        "margins": dist.Exponential(TIME),
        "bound": functools.partial(np.add, TIME),
        "opaque": (row for row in TIME),
    }
    settings = {
        "knots": np.linspace(0, 1, 5),
        "families": [nac.Frank, nac.Gumbel],
        "tree": nac.Tree(list(range(30))),
        "neural": nac.NeuralFamily(PAIR),
        "prior": dist.LogNormal(),
        "link": lambda x: x,
    }
    sites = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace(TIME)
    call = remember_call(model, (), data | settings, sites)
    assert (call.data.keys(), call.settings.keys()) == (data.keys(), settings.keys())
    with pytest.raises(TypeError, match="fitted with 'link', which"):
        pickle.loads(pickle.dumps(call)).complete(model, (), data)


def run_sampler(model, *args, **kwargs):
    mcmc = MCMC(SA(model), num_warmup=2, num_samples=3, progress_bar=False)
    mcmc.run(KEY, *args, **kwargs)
    return mcmc


def start_svi(model, *args, **kwargs):
    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.1), Trace_ELBO())
    state = svi.init(KEY, *args, **kwargs)
    return svi, SVIRunResult(svi.get_params(state), state, np.zeros(0))


@pytest.mark.slow
@pytest.mark.parametrize(("run", "batch"), [(run_sampler, None), (start_svi, 6)])
def test_numpyros_fits_use_a_default_only_if_it_reproduces_their_density(run, batch):
    fit = run(model, TIME, dist.HalfNormal, batch=batch)
    for rows in TIME, TIME[:1]:
        with pytest.raises(ValueError, match="leaves out the model's 'margin', 'power'"):
            score(fit, rows)
    with pytest.raises(ValueError, match=r"not the arguments.*leaves out 'margin'"):
        nac.to_arviz(fit, TIME)
    with pytest.raises(ValueError, match="not the arguments"):
        nac.plots.kaplan_meier(fit, TIME, dist.HalfNormal, 2.0)
    expected = half_normal(nac.to_arviz(fit, TIME, dist.HalfNormal).posterior["rate"].values)
    np.testing.assert_allclose(score(fit, TIME, dist.HalfNormal), expected)
    np.testing.assert_allclose(score(fit, margin=dist.HalfNormal, power=1.0), expected)


@pytest.mark.slow
def test_a_bound_setting_is_not_forgotten_but_a_lost_site_is():
    def regression(time, age=None, margin=dist.Exponential):
        power = 1.0 if age is None else numpyro.sample("beta", dist.LogNormal()) * age
        model(time, margin, power)

    mcmc = run_sampler(functools.partial(regression, margin=dist.HalfNormal), TIME, 1.0)
    draws = mcmc.get_samples()
    expected = half_normal(draws["rate"] ** (2 * draws["beta"]))
    np.testing.assert_allclose(score(mcmc, TIME[:1], 2.0), expected)
    with pytest.raises(ValueError, match=r"has the site 'beta'.*Pass 'age'"):
        score(mcmc, TIME[:1])


def test_a_number_that_does_not_reach_the_joint_may_be_left_out():
    def weighted(time, weights=1.0, prior_scale=1.0, cut=0.0):
        rate = numpyro.sample("rate", dist.LogNormal(0, prior_scale))
        margin = dist.HalfNormal(rate) if cut > 0 else dist.Exponential(rate)
        with numpyro.plate("row", len(time)), numpyro.handlers.scale(scale=weights):
            numpyro.sample(
                "time", nac.NestedArchimedean(PAIR, nac.Independence(), margin), obs=time
            )

    mcmc = run_sampler(weighted, TIME, 2.0, 0.5, 1.0)
    np.testing.assert_allclose(
        score(mcmc, TIME[:1], cut=1), half_normal(mcmc.get_samples()["rate"])
    )
    with pytest.raises(ValueError, match="leaves out the model's 'cut', and"):
        score(mcmc, TIME[:1])


def test_saved_arviz_data_remember_the_call(tmp_path):
    rate = np.array([0.5, 2.0])
    data = nac.to_arviz((model, {"rate": rate}), TIME, dist.HalfNormal, 2.0, missing=CENSORED[:1])
    data.to_netcdf(tmp_path / "fit.nc")
    saved = model, az.from_netcdf(tmp_path / "fit.nc")
    found = score(saved, margin=dist.HalfNormal, missing=None)
    np.testing.assert_allclose(found, half_normal(rate**2))
    with pytest.raises(TypeError, match="fitted with 'margin', 'missing', which"):
        score(saved, TIME)
    foreign = model, data.posterior["rate"].to_dataset().drop_attrs()
    with pytest.raises(ValueError, match="leaves out the model's 'power'"):
        score(foreign, TIME, dist.HalfNormal)


def test_sharded_data_are_remembered_as_arrays_that_need_no_mesh():
    def model(time, missing):
        numpyro.sample("time", dist.Exponential(), obs=time)

    sites = numpyro.handlers.trace(model).get_trace(TIME, None)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    with jax.set_mesh(mesh):
        call = remember_call(model, (), nac.shard_rows(mesh, time=TIME), sites)
    assert jax.typeof(call.data["time"]).sharding.mesh.empty
    np.testing.assert_array_equal(call.data["time"][: len(TIME)], TIME)
