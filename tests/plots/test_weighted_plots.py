"""Plots of weighted rows, against repeated rows and against formulas. All data are simulated."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import numpyro_nac as nac
from numpyro_nac import plots
from numpyro_nac.checks.censored_tables import Table, pooled_taus, product_limit
from numpyro_nac.checks.follow_up import FollowUp
from numpyro_nac.inference.reading.joints import FittedJoint

PAIR = nac.Tree(["a", "b"], ["a", "b"])


def model(time, weights=1.0, rate=1.0, theta=None, **masks):
    generator = nac.Independence() if theta is None else nac.Clayton(theta)
    joint = nac.NestedArchimedean(PAIR, generator, dist.Exponential(rate), survival=True, **masks)
    with numpyro.plate("row", len(time)), numpyro.handlers.scale(scale=weights):
        numpyro.sample("time", joint, obs=time)


FIT = model, {}


def draw(plot, *args, **kwargs):
    return plot(*args, ax=Figure().subplots(), **kwargs)


def band_at(collection, x):
    """The lower and the upper end of a band of steps, at x."""
    xs, ys = collection.get_paths()[0].vertices.T
    edges = (xs[:-1] <= x) != (xs[1:] <= x)
    return np.sort(ys[:-1][edges])


def simulate(rows, seed=0):
    """Independent standard exponential pairs, and a count from 1 to 9 for each."""
    rng = np.random.default_rng(seed)
    return rng.exponential(size=(rows, 2)), rng.integers(1, 10, rows)


def test_weighted_statistics_are_those_of_the_repeated_rows():
    time, counts = simulate(150)
    rng = np.random.default_rng(1)
    kind = rng.integers(6, size=time.shape)
    table = Table(time.round(1), kind == 0, kind == 1, kind == 2)
    repeated = Table(*(np.repeat(x, counts, axis=0) for x in table))
    pools = np.zeros(1, int)
    assert pooled_taus(table, pools, counts / 7) == pytest.approx(pooled_taus(repeated, pools))
    column = table.value[:, 0] + 0.1, kind[:, 0] > 1, table.value[:, 0] * (kind[:, 1] > 3) / 2
    expected = product_limit(*(np.repeat(x, counts) for x in column))
    for found, right in zip(product_limit(*column, counts / 7), expected, strict=True):
        np.testing.assert_allclose(found, right, atol=1e-12)


@pytest.mark.slow
@pytest.mark.quick
def test_whole_weights_give_one_curve_and_a_band_for_each_meaning():
    time, counts = simulate(200)
    rate = np.where(counts > 5, 3.0, 0.5)[:, None]  # so that the weights move the band too
    data = time / rate, pd.Series(counts), rate
    ax = draw(plots.kaplan_meier, FIT, *data, columns="a", num_samples=1000)
    grid, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(
        curve, stats.ecdf(np.repeat(data[0][:, 0], counts)).sf.evaluate(grid)
    )
    assert "solid for counts" in ax.get_ylabel()
    at = grid[grid <= 0.5].max()
    survival = np.exp(-at * rate[:, 0])
    mean = np.average(survival, weights=counts)
    errors = [np.sqrt(w @ (survival * (1 - survival))) / counts.sum() for w in (counts, counts**2)]
    as_counts, as_sampling = (band_at(band, at) for band in ax.collections)
    np.testing.assert_allclose(as_counts, stats.norm.interval(0.95, mean, errors[0]), atol=0.006)
    # The bootstrap also varies the covariate, so it is somewhat wider than the simulated tables.
    assert as_sampling.mean() == pytest.approx(mean, abs=0.01)
    assert 0.95 < np.ptp(as_sampling) / (3.92 * errors[1]) < 1.35
    for kind, expected in ("counts", as_counts), ("sampling", as_sampling):
        ax = draw(plots.kaplan_meier, FIT, *data, columns="a", num_samples=1000, weights=kind)
        (band,) = ax.collections
        np.testing.assert_allclose(band_at(band, at), expected, atol=0.015)


def test_bands_allow_for_sampling_weights_that_depend_on_the_outcome():
    """One in twenty of the rows with an early event is sampled, and all of the others."""
    time, _ = simulate(6000)
    chance = np.where(time[:, 0] < 0.3, 1 / 20.5, 1.0)
    is_sampled = np.random.default_rng(1).random(6000) < chance
    time, weights = time[is_sampled], 1 / chance[is_sampled]
    ax = draw(plots.kaplan_meier, FIT, time, weights, columns="a", num_samples=400)
    grid = ax.lines[0].get_xdata()
    (band,), survival = ax.collections, np.exp(-grid[grid <= 0.3].max())
    error = np.linalg.norm(weights * ((time[:, 0] > 0.3) - survival)) / weights.sum()
    expected = stats.norm.interval(0.95, survival, error)
    np.testing.assert_allclose(band_at(band, 0.3), expected, atol=0.35 * 1.96 * error)

    ax = draw(plots.residuals, FIT, time, weights)
    levels, curve = ax.lines[0].get_data()
    below = weights @ (-np.expm1(-time[:, :1]) <= levels) / weights.sum()
    size = weights.sum() ** 2 / np.sum(weights**2)
    np.testing.assert_allclose(curve, np.sqrt(size) * (below - levels), atol=1e-9)
    bound = ax.patches[0].get_bbox().y1
    assert np.abs(curve).max() < bound
    assert bound > 1.05 * stats.kstwobign.isf(0.05 / 3)


@pytest.mark.slow
def test_taus_and_residuals_under_counts_are_those_of_the_repeated_rows():
    time, counts = simulate(100)
    repeated = np.repeat(time, counts, axis=0)
    ax = draw(plots.tau, FIT, time, counts, num_samples=100)
    assert ax.lines[1].get_ydata() == pytest.approx(nac.empirical_tau(repeated)[0, 1])
    as_counts, as_sampling = (np.ptp(bars.get_segments()[0][:, 0]) for bars in ax.collections)
    sizes = counts.sum(), counts.sum() ** 2 / np.sum(counts**2)
    # Under independence, the variance of tau is near 4 / (9 n).
    np.testing.assert_allclose([as_counts, as_sampling], 3.92 * 2 / 3 / np.sqrt(sizes), rtol=0.2)
    for plot in plots.landmark_tau, plots.residuals:
        weighted, plain = draw(plot, FIT, time, counts), draw(plot, FIT, repeated)
        for found, expected in zip(weighted.lines, plain.lines, strict=True):
            np.testing.assert_allclose(found.get_ydata(), expected.get_ydata(), atol=1e-9)
    dashed = weighted.collections[0].get_segments()[1][0, 1]
    assert dashed == pytest.approx(1.55 * np.sqrt(sizes[0] / sizes[1]), rel=0.1)


def test_each_copy_of_a_counted_interval_is_filled_in_by_itself():
    lower = np.array([[0.0, 0.0], [1.0, 1.0]])
    masks = {"interval_censored": True, "upper": np.array([[1.0], [np.inf]])}
    options = {"columns": "a", "num_samples": 40, "weights": "counts"}
    ax = draw(plots.kaplan_meier, FIT, lower, np.array([632, 368]), **masks, **options)
    grid, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve, np.exp(-grid), atol=0.025)


def test_follow_up_is_drawn_from_its_weighted_law_and_a_rule_sees_every_copy():
    time, weights = np.array([[1.0, 1.0], [2.0, 2.0], [0.5, 0.5]]), np.array([1, 9, 3000])
    fitted = FittedJoint(FIT, (time, weights), {"right_censored": time > 0.5}, None, 1, None)
    follow_up = FollowUp(fitted.weight_rows(fitted.model_weights), None)
    ends = [follow_up.censor(time + 9).value[2, 0] for _ in range(2000)]
    assert np.mean(np.equal(ends, 1)) == pytest.approx(0.1, abs=0.025)
    known = np.array([[1.0], [2.0], [3.0]])
    for rule in nac.GapTimes("a", end=known), lambda complete, end: known:
        table = FollowUp(fitted.repeat_rows(np.array([1, 2, 3])), rule).censor(np.full((6, 2), 9.0))
        np.testing.assert_array_equal(table.value[:, 0], [1, 2, 2, 3, 3, 3])


def test_means_over_rows_are_weighted():
    time, theta, weights = np.ones((3, 2)), np.array([1.0, 2.0, 6.0]), np.array([0.5, 20.0, 10.0])
    tau = theta / (theta + 2)
    ax = draw(plots.tree, FIT, time, weights, theta=theta[:, None])
    assert ax.lines[0].get_xdata() == pytest.approx(np.average(tau, weights=weights))
    np.testing.assert_allclose(ax.collections[0].get_segments()[0][:, 0], tau[1:])
    u, curve = draw(plots.generator, FIT, time, weights, theta=theta[:, None]).lines[1].get_data()
    by_row = u * (u ** theta[:, None] - 1) / theta[:, None]
    np.testing.assert_allclose(curve, np.average(by_row, axis=0, weights=weights))

    def mixed():
        parts = [nac.NestedArchimedean(PAIR, nac.Clayton(x)) for x in (1.0, 2.0)]
        with numpyro.plate("row", 3, subsample_size=2), numpyro.handlers.scale(scale=weights):
            numpyro.sample("u", nac.Mixture(np.c_[tau, 1 - tau], parts), obs=time / 2)

    label = draw(plots.tree, (mixed, {})).get_yticklabels()[0].get_text()
    assert label == f"0: root (weight {np.average(tau, weights=weights):.2f})"


def test_counts_too_large_to_simulate_get_no_band_of_their_own():
    time, counts = simulate(50)
    ax = draw(plots.kaplan_meier, FIT, time, counts * 10**6, columns="a", num_samples=40)
    assert len(ax.collections) == 1
    assert "(for sampling weights)" in ax.get_ylabel()
    with pytest.raises(ValueError, match="random sample of the counted rows"):
        draw(plots.kaplan_meier, FIT, time, counts * 10**6, weights="counts")


def test_weights_that_a_check_cannot_use_are_refused():
    time, counts = simulate(10)
    with pytest.raises(ValueError, match="has fractions"):
        draw(plots.tau, FIT, time, counts / 3.5, weights="counts")
    with pytest.raises(ValueError, match="Pass 'counts' or 'sampling'"):
        draw(plots.tau, FIT, time, counts, weights="survey")
    with pytest.raises(TypeError, match="'weights'"):
        draw(plots.tau, FIT, time, weights="sampling")
    with pytest.raises(ValueError, match="unequal weights, which ArviZ's predictive checks ignore"):
        nac.to_arviz(FIT, time, counts, posterior_predictive=True, log_likelihood=False)

    def estimated():
        model(time, counts ** numpyro.sample("power", dist.LogNormal()))

    with pytest.raises(ValueError, match=r"weights of site 'time' change from draw to draw"):
        draw(plots.tau, (estimated, {"power": [1.0, 2.0]}))


@pytest.mark.parametrize("plot", [plots.tau, plots.landmark_tau])
def test_an_interval_for_tau_ends_at_one(plot):
    time = np.linspace(0.1, 2, 8)[:, None] * [1, 1.01]
    (drawn,) = draw(plot, FIT, time, theta=20.0).collections
    points = drawn.get_paths()[0].vertices
    assert points[:, int(plot is plots.landmark_tau)].max() == 1
