"""Mixtures, turned columns, counts and cure, in the plots and in ArviZ. The data are simulated."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from scipy import stats

import numpyro_nac as nac
from numpyro_nac import plots
from numpyro_nac.checks.residuals import residual_ranges
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.prediction.patient_curves import on_one_scale

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_kinds_of_joint")

COLUMNS = ["a", "b", "c"]
TREES = nac.Tree(COLUMNS, COLUMNS), nac.Tree(["a", {"pair": ["b", "c"]}], COLUMNS)
PAIR = nac.Tree(["a", "b"], ["a", "b"])
WEIGHTS = np.array([[0.2, 0.8], [0.4, 0.6]])
DRAWS = {"weights": WEIGHTS, "rate": np.array([[1.0, 2.0, 3.0], [1.5, 2.0, 2.5]])}


def draw(plot, *args, **kwargs):
    return plot(*args, ax=Figure().subplots(), **kwargs)


def mixed(time):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(2)))
    with numpyro.plate("outcome", 3):
        margins = dist.Exponential(numpyro.sample("rate", dist.LogNormal()))
    components = [
        nac.NestedArchimedean(TREES[0], nac.Independence(), margins),
        nac.NestedArchimedean(TREES[1], nac.Clayton([2.0, 6.0]), margins, survival=True),
    ]
    with numpyro.plate("row", len(time)):
        numpyro.sample("time", nac.Mixture(weights, components), obs=time)


@pytest.mark.slow
def test_a_mixture_is_drawn_by_component_and_goes_to_arviz():
    time = np.ma.masked_array(np.random.default_rng(0).exponential(size=(4, 3)))
    time[3] = np.ma.masked
    ax = draw(plots.tree, (mixed, DRAWS), time)
    names = ["0: root (weight 0.30)", "1: root (weight 0.70)", "1: pair"]
    assert [text.get_text() for text in ax.get_yticklabels()] == names
    assert [x.get_text() for x in ax.child_axes[0].get_yticklabels()] == ["a, b, c", "a*", "b*, c*"]
    np.testing.assert_allclose(ax.lines[-1].get_xdata(), [0, 1 / 2, 3 / 4])
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [1, 2, 2])
    ax = draw(plots.generator, (mixed, DRAWS), time, node="root")
    assert [line.get_label() for line in ax.lines] == ["independence", "0: root", "1: root"]
    u, curve = ax.lines[2].get_data()
    np.testing.assert_allclose(curve, u * (u**2 - 1) / 2, atol=1e-12)

    data = nac.to_arviz((mixed, DRAWS), time, posterior_predictive=True)
    assert data.posterior["rate"]["outcome"].values.tolist() == COLUMNS
    assert data.posterior["weights"].dims[-1] == "weights_dim_0"
    assert data.posterior_predictive["time"].shape == (1, 2, 3, 3)  # less the missing row
    joint = nac.posterior_joint((mixed, data), time.data[:3])
    assert isinstance(joint, nac.Mixture)
    assert joint.batch_shape == (2, 3)
    np.testing.assert_array_equal(joint.weights, WEIGHTS)
    np.testing.assert_allclose(data.log_likelihood["time"][0], joint.log_prob(time.data[:3]))


def independent(value, margins, **masks):
    joint = nac.NestedArchimedean(PAIR, nac.Independence(), margins, survival={"b": True}, **masks)
    numpyro.sample("value", joint, obs=value)


MARGINS = [dist.Poisson(2.0), nac.Cure(dist.Exponential(), 0.4)]


def test_a_count_and_a_cured_cell_leave_their_residuals_a_range():
    value = np.array([[0.0, np.inf], [3.0, 1.0]])
    joint = nac.NestedArchimedean(PAIR, nac.Independence(), MARGINS, survival={"b": True})
    count, exact = stats.poisson(2).cdf, 0.6 * -np.expm1(-1)
    expected = [[[0, 0.6], [count(2), exact]], [[count(0), 1], [count(3), exact]]]
    np.testing.assert_allclose(residual_ranges(joint, value), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("other", "is_a_time"),
    [(dist.Poisson(2.0), False), (dist.Normal(), False), (dist.Weibull(1.0, 2.0), True)],
)
def test_only_times_are_marked_on_a_patients_time_axis(other, is_a_time):
    fitted = FittedJoint((independent, {}), (np.ones(2), [other, MARGINS[1]]), {}, None, 1, None)
    assert on_one_scale(fitted, [1]).tolist() == [is_a_time, True]


@pytest.mark.slow
def test_counts_and_cured_draws_are_checked():
    rng = np.random.default_rng(0)
    time = np.where(rng.random(500) < 0.4, np.inf, rng.exponential(size=500))
    value = np.column_stack([rng.poisson(2, 500), time])
    fit = independent, {}
    ax = draw(plots.kaplan_meier, fit, value, MARGINS)
    laws = stats.poisson(2).sf, lambda t: 0.4 + 0.6 * np.exp(-t)
    for line, band, cells, law in zip(ax.lines, ax.collections, value.T, laws, strict=True):
        grid, curve = line.get_data()
        np.testing.assert_allclose(curve, (cells > grid[:, None]).mean(axis=1), atol=1e-12)
        x, y = band.get_paths()[0].vertices.T
        at = grid[grid < 1.5].max()
        expected = np.array(stats.binom.interval(0.95, 500, law(at))) / 500
        np.testing.assert_allclose(np.quantile(y[x == at], [0, 1]), expected, atol=0.015)
    assert ax.get_xlabel() == "value"
    assert "0 of 1" in draw(plots.tau, fit, value, MARGINS).get_xlabel()

    end = rng.uniform(0.5, 3, 500)
    value[:, 1], right = np.minimum(time, end), np.column_stack([end < 0, time > end])
    options = {"posterior_predictive": True, "log_likelihood": False}
    new = nac.to_arviz(fit, value, MARGINS, right_censored=right, **options).posterior_predictive
    assert np.isfinite(new["value"]).all()
    assert new["value_event"][..., 1].mean() == pytest.approx(1 - right[:, 1].mean(), abs=0.08)
