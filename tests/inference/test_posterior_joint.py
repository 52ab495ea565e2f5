"""New patients, from every kind of fit. All data here are simulated."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from numpyro.infer import SVI, Trace_ELBO, autoguide
from numpyro.infer.svi import SVIRunResult

import numpyro_nac as nac

PAIR = nac.Tree(["relapse", "death"], ["relapse", "death"])
RNG = np.random.default_rng(0)
DRAWS = {"theta": RNG.lognormal(0, 0.3, 12), "beta/age": RNG.normal(0.5, 0.1, 12)}
TIME, AGE = np.array([[1.0, 2.0], [0.5, 0.5], [0.2, 0.7]]), np.array([-1.0, 0.0, 1.0])
EVENT = np.array([[True, False], [False, False], [True, False]])
YEARS = np.array([0.0, 1.0, 2.5, 4.0])


def model(age, time=None, event=True, batch=None):
    theta = numpyro.sample("theta", dist.LogNormal())
    beta = numpyro.sample("beta/age", dist.Normal())
    with numpyro.plate("patient", len(age), subsample_size=batch):
        margins = dist.Exponential(jnp.exp(beta * age)[:, None])
        joint = nac.NestedArchimedean(
            PAIR, nac.Clayton(theta), margins, survival=True, right_censored=np.logical_not(event)
        )
        numpyro.sample("time", joint, obs=time)


def death_free(theta, beta, years=YEARS):
    """Clayton's closed form for the three patients, as (draws, patients, years)."""
    theta, rate = theta[:, None, None], np.exp(beta[:, None] * AGE)[..., None]
    first, now = np.exp(theta * rate * TIME[:, :1]), TIME[:, 1:]
    ratio = (first + np.expm1(theta * rate * np.maximum(years, now))) / (
        first + np.expm1(theta * rate * now)
    )
    return ratio ** -(1 / theta + EVENT[:, :1])


def draw(plot, *args, **kwargs):
    return plot(*args, ax=Figure().subplots(), **kwargs)


def band_at(ax, x):
    points = ax.collections[0].get_paths()[0].vertices
    heights = points[points[:, 0] == x, 1]
    return heights.min(), heights.max()


@pytest.mark.quick
def test_a_posterior_from_netcdf_predicts_and_is_plotted(tmp_path):
    fitted = np.zeros(5), np.ones((5, 2))
    nac.to_arviz((model, DRAWS), *fitted, log_likelihood=False).to_netcdf(tmp_path / "fit.nc")
    fit = model, az.from_netcdf(tmp_path / "fit.nc")
    joint, expected = (
        nac.posterior_joint(fit, AGE, TIME, EVENT, batch=2),
        death_free(*DRAWS.values()),
    )
    assert isinstance(joint, nac.NestedArchimedean)
    assert joint.batch_shape == (12, 3)
    found = jax.jit(lambda d: d.conditional_survival(TIME, "death", YEARS))(joint)
    np.testing.assert_allclose(found, expected, rtol=1e-10)

    ax = draw(nac.plots.patient, fit, AGE, TIME, EVENT, row=2, times=YEARS)
    (curve,) = ax.lines
    assert curve.get_label() == "death"
    np.testing.assert_allclose(curve.get_ydata(), expected[:, 2].mean(axis=0))
    np.testing.assert_allclose(band_at(ax, 2.5), np.quantile(expected[:, 2, 2], [0.025, 0.975]))
    assert [text.get_text() for text in ax.texts] == ["relapse"]
    with pytest.raises(ValueError, match="have 3 rows"):
        draw(nac.plots.patient, fit, AGE, TIME, EVENT)
    with pytest.raises(ValueError, match="every cell of this row is observed"):
        draw(nac.plots.patient, fit, AGE[:1], TIME[:1])


def unvarying(time=None, rows=4):
    theta = numpyro.sample("theta", dist.LogNormal()) * numpyro.param("factor", 1.0)
    with numpyro.plate("patient", rows):
        numpyro.sample("other", dist.Normal(), obs=None if time is None else time[:, 0])
        joint = nac.NestedArchimedean(PAIR, nac.Clayton(theta), dist.Exponential())
        numpyro.sample("time", joint, obs=time)


def theta_of(joint):
    tau = np.asarray(jax.jit(lambda d: d.kendall_tau())(joint))[..., 0, 1]
    return 2 * tau / (1 - tau)


@pytest.mark.slow
@pytest.mark.quick
def test_the_rows_have_their_axis_though_nothing_varies_by_row(tmp_path):
    joint = nac.posterior_joint((unvarying, DRAWS), rows=12, num_samples=2)
    assert joint.batch_shape == (2, 12)
    np.testing.assert_allclose(theta_of(joint)[:, 0], DRAWS["theta"][[0, -1]])
    rows = jax.jit(joint.sample)(jax.random.key(0))
    assert len(np.unique(rows)) == rows.size == 2 * 12 * 2

    guide = autoguide.AutoNormal(numpyro.handlers.block(unvarying, expose=["theta"]))
    svi = SVI(unvarying, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
    numpyro.handlers.seed(guide, 0)(TIME, 3)
    params = {"theta_auto_loc": 0.0, "theta_auto_scale": 0.01, "factor": 3.0}
    fit = svi, SVIRunResult(params, None, np.zeros(1))
    joint = nac.posterior_joint(fit, rows=4)
    assert joint.batch_shape == (1000, 4)
    assert theta_of(joint).mean() == pytest.approx(3, abs=0.01)

    # The fitted value of a param site is saved with the draws, and never replaced by its first.
    nac.to_arviz(fit, TIME, 3, num_samples=5, log_likelihood=False).to_netcdf(tmp_path / "fit.nc")
    data = az.from_netcdf(tmp_path / "fit.nc")
    found = theta_of(nac.posterior_joint((unvarying, data)))[:, 0]
    np.testing.assert_allclose(found, 3 * data.posterior["theta"][0])
    with pytest.raises(ValueError, match="lack the fitted value of the param site 'factor'"):
        nac.posterior_joint((unvarying, data.posterior))


@pytest.mark.slow
def test_a_maximum_is_one_draw_and_its_curve_has_a_band():
    def rate_model(time, missing=None):
        margins = dist.Exponential(numpyro.sample("rate", dist.LogNormal()))
        joint = nac.NestedArchimedean(PAIR, nac.Independence(), margins, missing=missing)
        numpyro.sample("time", joint, obs=time)

    fit = nac.fit_mle(rate_model, TIME)
    assert nac.posterior_joint(fit, TIME[:2]).batch_shape == (1, 2)
    assert nac.posterior_joint(fit, None).batch_shape == (1,)
    ax = draw(
        nac.plots.patient, fit, TIME[0], True, columns="death", num_samples=2000
    )  # with no history
    times, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve, np.exp(-times / TIME.mean()), rtol=1e-6)
    assert times[0] == 0
    assert 0.1 < curve[-1] < 0.3
    # The log of a rate from six events has the variance 1 / 6.
    expected = curve[50] ** np.exp(np.array([1.959964, -1.959964]) / np.sqrt(6))
    np.testing.assert_allclose(band_at(ax, times[50]), expected, atol=0.02)


def test_a_patients_own_effect_is_never_taken_from_other_rows():
    def frailties(rows):
        spread = numpyro.sample("spread", dist.LogNormal())
        with numpyro.plate("patient", rows):
            theta = numpyro.sample("theta", dist.LogNormal(0, spread))
            numpyro.sample("time", nac.NestedArchimedean(PAIR, nac.Clayton(theta[:, None])))

    spread = {"spread": np.array([0.1, 1.0])}
    with pytest.raises(ValueError, match=r"'theta' has the shape \(3,\).*its prior is used"):
        nac.posterior_joint((frailties, spread | {"theta": np.ones((2, 3))}), 500)
    with pytest.raises(ValueError, match="'spread' is not observed"):
        nac.posterior_joint((frailties, {}), 500)
    theta = theta_of(nac.posterior_joint((frailties, spread), 500))
    np.testing.assert_allclose(np.log(theta).std(axis=1), spread["spread"], rtol=0.1)


def test_the_joint_keeps_its_settings_and_a_margin_that_would_lose_its_own_is_refused():
    class Undeclared(dist.Exponential):
        def __init__(self, rate):
            self.mean_time = 1 / rate
            super().__init__(rate)

    def any_margin(margin):
        margins = margin(numpyro.sample("theta", dist.LogNormal()))
        options = {"survival": {"death": True}}
        numpyro.sample("time", nac.NestedArchimedean(PAIR, nac.Clayton(1.0), margins, **options))

    joint = nac.posterior_joint((any_margin, DRAWS), dist.Exponential)
    assert joint.survival == (False, True)
    with pytest.raises(TypeError, match="loses its attribute 'mean_time'"):
        nac.posterior_joint((any_margin, DRAWS), Undeclared)


def test_saved_draws_for_columns_in_another_order_are_refused():
    def ordered(columns):
        with numpyro.plate("outcome", 2):
            margins = dist.Exponential(numpyro.sample("rate", dist.LogNormal()))
        joint = nac.NestedArchimedean(nac.Tree(columns, columns), nac.Clayton(1.0), margins)
        numpyro.sample("time", joint, obs=TIME)

    data = nac.to_arviz((ordered, {"rate": TIME}), ["a", "b"], log_likelihood=False)
    with pytest.raises(ValueError, match="same outcomes in another order"):
        nac.posterior_joint((ordered, data), ["b", "a"])
