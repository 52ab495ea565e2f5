"""The numbers that the figures draw. All data here are simulated."""

import subprocess
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from numpyro.infer.svi import SVIRunResult
from scipy import stats

import numpyro_nac as nac
from numpyro_nac import plots
from numpyro_nac.checks.censored_tables import product_limit
from numpyro_nac.checks.follow_up import FollowUp
from numpyro_nac.checks.residuals import residual_ranges
from numpyro_nac.inference.reading.joints import FittedJoint

PAIR = nac.Tree(["a", "b"], ["a", "b"])
TREE = nac.Tree(["a", {"pair": ["b", "c"]}], ["a", "b", "c"])
ROWS = np.random.default_rng(0).exponential(size=(6, 3))


def fixed(tree, generator, margins=None, **options):
    """A fit whose model has no parameters."""

    def model(value):
        joint = nac.NestedArchimedean(tree, generator, margins, survival=True, **options)
        with numpyro.plate("row", len(value)):
            numpyro.sample("value", joint, obs=value)

    return model, {}


def clayton_model(value, shift=0.0, keep=True):
    theta = numpyro.sample("theta", dist.LogNormal().expand([2]).to_event(1))
    joint = nac.NestedArchimedean(TREE, nac.Clayton(theta + shift), dist.Exponential())
    with numpyro.plate("row", len(value)), numpyro.handlers.mask(mask=keep):
        numpyro.sample("value", joint, obs=value)


def clayton_times(theta, shape, seed=0):
    """Standard exponential times under a Clayton survival copula, by a gamma frailty."""
    rng = np.random.default_rng(seed)
    return np.log1p(rng.exponential(size=shape) / rng.gamma(1 / theta, size=(shape[0], 1))) / theta


def gumbel_times(rows):
    """The same for a Gumbel pair with tau = 1/2, whose frailty is Levy."""
    rng = np.random.default_rng(0)
    return np.sqrt(rng.exponential(size=(rows, 2)) * 2 * rng.normal(size=(rows, 1)) ** 2)


def draw(plot, *args, **kwargs):
    ax = Figure().subplots()
    assert plot(*args, ax=ax, **kwargs) is ax
    return ax


def line(ax, label):
    (found,) = [line for line in ax.lines if line.get_label() == label]
    return found.get_xydata().T


def bars(collection):
    """The left and the right ends of horizontal lines."""
    return np.array(collection.get_segments())[..., 0].T


def band(collection, x):
    """The least and the most of a filled band at one of its x."""
    points = collection.get_paths()[0].vertices
    heights = points[points[:, 0] == x, 1]
    return heights.min(), heights.max()


THETA = np.array([0.5, 2.0]) * np.random.default_rng(1).lognormal(0, 0.2, (41, 1))
DRAWS = clayton_model, {"theta": THETA}


@pytest.mark.quick
def test_tree_draws_each_nodes_tau_and_interval():
    ax, tau = draw(plots.tree, DRAWS, ROWS), THETA / (THETA + 2)
    np.testing.assert_allclose(line(ax, "tau"), [tau.mean(axis=0), [0, 1]])
    (intervals,) = ax.collections
    np.testing.assert_allclose(bars(intervals), np.quantile(tau, [0.025, 0.975], axis=0))
    np.testing.assert_allclose(ax.lines[0].get_xdata(), tau.mean(axis=0)[[0, 0, 1]])
    assert [text.get_text() for text in ax.get_yticklabels()] == ["root", "pair"]
    assert [text.get_text() for text in ax.child_axes[0].get_yticklabels()] == ["a", "b, c"]


def test_parameters_that_vary_by_row_are_averaged_over_the_unmasked_rows():
    shift, keep = np.arange(6.0)[:, None], np.arange(6) != 4
    theta = THETA[:, None] + shift[keep]
    tau = theta / (theta + 2)
    ax = draw(plots.tree, DRAWS, ROWS, shift, keep=keep)
    np.testing.assert_allclose(line(ax, "tau")[0], tau.mean(axis=(0, 1)))
    for collection, axis in zip(ax.collections, (1, 0), strict=True):
        expected = np.quantile(tau.mean(axis=axis), [0.025, 0.975], axis=0)
        np.testing.assert_allclose(bars(collection), expected)
    u, curve = line(draw(plots.generator, DRAWS, ROWS, shift, keep=keep), "pair")
    theta = theta[..., 1, None]
    np.testing.assert_allclose(curve, (u * (u**theta - 1) / theta).mean(axis=(0, 1)))


@pytest.mark.quick
def test_generator_draws_lambda_with_its_band_and_overlays_fits():
    ax = draw(plots.generator, DRAWS, ROWS, node="pair", label="Clayton")
    u, curve = line(ax, "Clayton")
    exact = u * (u ** THETA[:, 1:] - 1) / THETA[:, 1:]
    np.testing.assert_allclose(curve, exact.mean(axis=0))
    expected = np.quantile(exact[:, 20], [0.025, 0.975])
    np.testing.assert_allclose(band(ax.collections[0], u[20]), expected)
    plots.generator(fixed(TREE, nac.Gumbel(2.0)), ROWS, node="pair", label="Gumbel", ax=ax)
    np.testing.assert_allclose(line(ax, "Gumbel")[1], line(ax, "independence")[1] / 2)
    np.testing.assert_allclose(line(ax, "independence")[1, 1:], u[1:] * np.log(u[1:]))
    assert len({found.get_color() for found in ax.lines}) == 3
    assert len(ax.collections) == 1  # a point has no band


def test_mixed_and_neural_nodes_keep_their_order():
    tree = nac.Tree([[0, [1, 2]], [3, 4]])
    value = np.full((2, 5), 0.5)
    mixed = [nac.Independence(), nac.Clayton(1.0), nac.Clayton(6.0), nac.Gumbel(2.0)]
    ax = draw(plots.tree, fixed(tree, mixed), value)
    np.testing.assert_allclose(line(ax, "tau")[0], [0, 1 / 3, 3 / 4, 1 / 2])

    family = nac.NeuralFamily(TREE, width=1)
    neural = family(np.random.default_rng(0).normal(size=family.num_weights))
    ax = draw(plots.generator, fixed(TREE, neural), value[:, :3])
    areas = [np.trapezoid(*line(ax, name)[::-1]) for name in TREE.node_names]
    np.testing.assert_allclose(1 + 4 * np.array(areas), neural.kendall_tau(), atol=2e-3)


def test_a_wide_tree_lists_what_fits_and_counts_the_rest():
    tree = nac.Tree([], [f"column{i}" for i in range(98)])
    ax = plots.tree(fixed(tree, nac.Clayton(1.0)), np.full((2, 98), 0.5))
    plt.close(ax.figure)
    text = ax.child_axes[0].get_yticklabels()[0].get_text()
    assert text.count("\n") == 1
    assert text.count("column") + int(text.split()[-2]) == 98


def toy_model(value, keep=True):
    """It is fitted with the copula masked out, which leaves little to compile."""
    theta = numpyro.sample("theta", dist.LogNormal(0.0, 0.3))
    numpyro.sample("reading", dist.Normal(theta), obs=3.0)
    joint = nac.NestedArchimedean(PAIR, nac.Clayton(theta), dist.Exponential())
    numpyro.sample("value", joint.mask(keep), obs=value)


@pytest.mark.slow
def test_every_kind_of_fit_is_read():
    value = ROWS[:, :2]
    mcmc = MCMC(NUTS(toy_model), num_warmup=20, num_samples=30, progress_bar=False)
    mcmc.run(jax.random.key(0), value, keep=False)
    theta = np.asarray(mcmc.get_samples()["theta"])
    ax = draw(plots.tree, mcmc, value, keep=True)
    np.testing.assert_allclose(line(ax, "tau")[0], np.mean(theta / (theta + 2)))

    svi = SVI(toy_model, autoguide.AutoNormal(toy_model), numpyro.optim.Adam(0.1), Trace_ELBO())
    state = svi.init(jax.random.key(0), value, keep=False)
    result = SVIRunResult({"theta_auto_loc": 1.0, "theta_auto_scale": 0.1}, state, np.zeros(1))
    ends = np.exp(1 + 0.1 * stats.norm.ppf([[0.025], [0.975]]))
    ax = draw(plots.tree, (svi, result), value=value, keep=True)
    np.testing.assert_allclose(bars(ax.collections[0]), ends / (ends + 2), atol=0.007)

    ax = draw(plots.tree, nac.fit_mle(toy_model, value, keep=False), value, keep=True)
    np.testing.assert_allclose(line(ax, "tau")[0], 3 / 5, rtol=1e-6)
    assert not ax.collections


@pytest.mark.parametrize("side", ["right", "both"])
def test_tau_compares_like_with_like(side):
    """Censored, a Gumbel pair's empirical tau is far above 1/2. The true model must still pass."""
    complete, rng = gumbel_times(1500), np.random.default_rng(1)
    end = rng.uniform(0.1, 0.6, (1500, 1))
    start = end / 4 if side == "both" else 0.0
    value = np.clip(complete, start, end)
    masks = {"right_censored": complete > end, "left_censored": complete <= start}
    window = (start, end) if side == "both" else None
    observed = nac.empirical_tau(value, **masks)[0, 1]
    assert observed > 0.65
    for generator, is_true in (nac.Gumbel(2.0), True), (nac.Clayton(2.0), False):
        fit = fixed(PAIR, generator, dist.Exponential(), **masks)
        ax = draw(plots.tau, fit, value, window=window)
        (low,), (high,) = bars(ax.collections[0])
        assert line(ax, "root")[1] == observed
        assert high - low < 0.2
        assert (low < observed < high) == is_true
        assert f"{int(not is_true)} of 1" in ax.get_xlabel()


@pytest.mark.quick
def test_tau_puts_each_pair_under_its_node_and_names_the_misfit():
    value = np.column_stack([clayton_times(2.0, (300, 2)), clayton_times(2.0, (300, 1), seed=1)])
    ax = draw(plots.tau, fixed(TREE, nac.Clayton([0.01, 0.01]), dist.Exponential()), value)
    tau = [stats.kendalltau(value[:, i], value[:, j])[0] for i, j in [(0, 1), (0, 2), (1, 2)]]
    np.testing.assert_allclose(line(ax, "root")[1], tau[:2])
    np.testing.assert_allclose(line(ax, "pair")[1], tau[2:])
    np.testing.assert_allclose(line(ax, "root")[0], 0.005, atol=0.03)
    np.testing.assert_allclose(line(ax, "a with b")[1], tau[0])


@pytest.mark.parametrize("ends_a_row", [1, 2])
def test_follow_up_is_kept_where_seen_and_drawn_from_its_own_law_where_not(ends_a_row):
    complete = clayton_times(1.0, (100_000, 2))
    end = np.random.default_rng(1).uniform(0, 3, (100_000, ends_a_row))
    value, right = np.minimum(complete, end), complete > end
    fit = fixed(PAIR, nac.Clayton(1.0), dist.Exponential(), right_censored=right)
    follow_up = FollowUp(FittedJoint(fit, (value,), {}, None, 1, None), None)
    drawn = follow_up.censor(value + 1e9).value
    assert (drawn[right] == value[right]).all()
    assert (drawn >= value).all()
    assert (drawn[:, 0] == drawn[:, 1]).mean() == pytest.approx(2 - ends_a_row, abs=0.01)
    assert stats.kstest(drawn[:, 0] / 3, "uniform").statistic < 0.015


@pytest.mark.quick
def test_kaplan_meier_is_scipys_and_its_band_is_binomial():
    complete = clayton_times(1.0, (400, 2)) * [1, 2]
    right, missing = complete > 1.5, np.arange(800).reshape(400, 2) % 4 == 1
    value = np.where(missing, np.nan, np.minimum(complete, 1.5))
    margins = dist.Exponential(np.array([1.0, 0.5]))
    fit = fixed(PAIR, nac.Clayton(1.0), margins, right_censored=right & ~missing, missing=missing)
    ax = draw(plots.kaplan_meier, fit, value, num_samples=1000)
    for column, (name, rate) in enumerate([("a", 1.0), ("b", 0.5)]):
        cells = ~missing[:, column], column
        grid, curve = line(ax, name)
        data = stats.CensoredData.right_censored(value[cells], right[cells])
        np.testing.assert_allclose(curve, stats.ecdf(data).sf.evaluate(grid))
        size = len(data)
        expected = np.array(stats.binom.interval(0.95, size, np.exp(-1.5 * rate))) / size
        np.testing.assert_allclose(band(ax.collections[column], 1.5), expected, atol=0.012)


def test_kaplan_meier_counts_only_those_who_have_entered():
    times, survival = product_limit(
        np.array([1.0, 2.0, 3.0, 4.0]), np.array([1, 0, 1, 1], bool), np.array([0, 0, 1.5, 2.5])
    )
    np.testing.assert_allclose([times, survival[1:]], [[1, 3, 4], [1 / 2, 1 / 4, 0]])
    rng = np.random.default_rng(0)
    entry = np.where(rng.random((1000, 1)) < 0.5, 0.0, 1.0)
    value = entry + rng.exponential(size=(1000, 2))
    fit = fixed(PAIR, nac.Independence(), dist.Exponential(), entry=entry)
    ax = draw(plots.kaplan_meier, fit, value, columns="b", num_samples=40)
    grid, curve = line(ax, "b")
    np.testing.assert_allclose(curve, np.exp(-grid), atol=0.05)
    assert np.mean(band(ax.collections[0], grid[200])) == pytest.approx(
        np.exp(-grid[200]), abs=0.02
    )


def test_intervals_are_filled_in_and_the_figure_says_so():
    complete = np.random.default_rng(0).exponential(size=(500, 2))
    lower = np.floor(complete).clip(max=2)
    masks = {"interval_censored": True, "upper": np.where(lower < 2, lower + 1, np.inf)}
    fit = fixed(PAIR, nac.Independence(), dist.Exponential(0.5), **masks)  # the wrong rate
    ax = draw(plots.kaplan_meier, fit, lower, num_samples=40)
    grid, curve = line(ax, "a")
    assert curve[-1] == pytest.approx(np.mean(complete[:, 0] > 2))
    assert np.interp(1, grid, curve) == pytest.approx(np.mean(complete[:, 0] > 1), abs=0.005)
    assert np.interp(0.5, grid, curve) < 0.75
    assert band(ax.collections[0], 2.0)[0] > curve[-1] + 0.1
    assert "drawn from the fit" in ax.get_ylabel()


def test_of_many_columns_the_worst_are_shown():
    value = np.random.default_rng(0).exponential(size=(300, 10)) * np.where(
        np.arange(10) == 6, 2, 1
    )
    fit = fixed(nac.Tree(list(range(10))), nac.Independence(), dist.Exponential())
    ax = draw(plots.kaplan_meier, fit, value, num_samples=40)
    assert (len(ax.lines), ax.lines[0].get_label()) == (4, "6")
    assert draw(plots.residuals, fit, value).get_legend_handles_labels()[1][1] == "6"


def test_a_censored_residual_has_the_range_that_its_cell_leaves():
    value = np.array([[0.5, 1.0], [0.5, 1.0], [0.5, 1.0], [0.5, 1.0]])
    kind = np.array([list("ii"), list("or"), list("rl"), list("oi")])
    upper = np.array([[0.8, 2.0], [0, 0], [0, 0], [0, np.inf]])
    masks = {f"{name}_censored": kind == name[0] for name in ("left", "right", "interval")}
    joint = nac.NestedArchimedean(
        PAIR, nac.Clayton(1.0), dist.Exponential(), survival=True, upper=upper, **masks
    )

    def both(a, b):
        return 1 / (np.exp(a) + np.exp(b) - 1)

    def given_interval(b):
        return 1 - (both(0.5, b) - both(0.8, b)) / (np.exp(-0.5) - np.exp(-0.8))

    first, ratio = 1 - np.exp(-0.5), both(0.5, 1.0) / np.exp(-0.5)
    low = [[first, given_interval(1.0)], [first, 1 - ratio**2], [first, 0], [first, 1 - ratio**2]]
    high = [[1 - np.exp(-0.8), given_interval(2.0)], [first, 1], [1, 1 - ratio], [first, 1]]
    np.testing.assert_allclose(jax.jit(lambda x: residual_ranges(joint, x))(value), [low, high])


@pytest.mark.quick
def test_residuals_show_dependence_that_each_column_hides():
    value = clayton_times(3.0, (1000, 2))
    missing = np.arange(2000).reshape(1000, 2) % 10 == 1
    fit = fixed(PAIR, nac.Independence(), dist.Exponential(), missing=missing)
    ax = draw(plots.residuals, fit, np.where(missing, np.nan, value))
    bound = ax.patches[0].get_bbox().y1
    assert stats.kstwobign.sf(bound) == pytest.approx(0.05 / 3)
    r, curve = line(ax, "b")
    share = stats.ecdf(1 - np.exp(-value[~missing[:, 1], 1])).cdf.evaluate(r)
    np.testing.assert_allclose(curve, np.sqrt(800) * (share - r), atol=1e-12)
    assert np.abs(curve).max() < bound < np.abs(line(ax, "whole rows")[1]).max()


def test_residuals_of_the_true_model_stay_in_the_band_under_censoring():
    complete = clayton_times(3.0, (1000, 2))
    masks = {"right_censored": complete > 1.0, "left_censored": complete <= 0.2}
    fit = fixed(PAIR, nac.Clayton(3.0), dist.Exponential(), **masks)
    ax = draw(plots.residuals, fit, complete.clip(0.2, 1.0))
    largest = [np.abs(found.get_ydata()).max() for found in ax.lines]
    assert len(largest) == 3
    assert max(largest) < ax.patches[0].get_bbox().y1


@pytest.mark.slow
def test_rows_that_scan_observes_are_drawn_as_those_of_a_plate():
    value, right = (
        clayton_times(2.0, (12, 2)).reshape(3, 4, 2),
        np.arange(24).reshape(3, 4, 2) % 5 == 0,
    )
    theta = np.array([1.0, 2.0, 6.0])

    def joint(theta, right):
        generator, margins = nac.Clayton(theta[..., None]), dist.Exponential(np.ones(2))
        return nac.NestedArchimedean(PAIR, generator, margins, survival=True, right_censored=right)

    def step(_, data):
        own = joint(numpyro.sample("theta", dist.LogNormal()), data[1])
        with numpyro.plate("row", 4):
            return None, numpyro.sample("value", own, obs=data[0])

    def plated():
        numpyro.sample("value", joint(theta[:, None], right), obs=value)

    scanned = lambda: scan(step, None, (value, right)), {"theta": theta[None]}
    assert line(draw(plots.tree, scanned), "tau")[0] == pytest.approx(np.mean(theta / (theta + 2)))
    for plot, label in (plots.generator, "root"), (plots.kaplan_meier, "b"), (plots.residuals, "b"):
        found, expected = (line(draw(plot, fit), label) for fit in (scanned, (plated, {})))
        np.testing.assert_allclose(found, expected, atol=1e-12)
    with pytest.raises(ValueError, match=r"shape \(2,\), but the model needs \(3,\)"):
        draw(plots.tree, (scanned[0], {"theta": theta[None, :2]}))


def test_draws_of_a_param_site_replace_its_initial_value():
    def model(value):
        theta = numpyro.param("theta", 1.0)
        joint = nac.NestedArchimedean(TREE, nac.Clayton(theta), dist.Exponential())
        numpyro.sample("value", joint, obs=value)

    ax = draw(plots.tree, (model, {"theta": [2.0, 6.0]}), ROWS)
    np.testing.assert_allclose(line(ax, "tau")[0], (1 / 2 + 3 / 4) / 2)


def test_each_draw_has_random_numbers_of_its_own():
    def model(value):
        clayton_model(value, jax.random.uniform(numpyro.prng_key()))

    ax = draw(plots.tree, (model, {"theta": np.ones((400, 2))}), ROWS)
    theta = np.array([[1.025], [1.975]])
    np.testing.assert_allclose(bars(ax.collections[0]) - theta / (theta + 2), 0, atol=0.01)


def test_the_masked_cells_of_a_masked_array_are_missing():
    value, missing = clayton_times(2.0, (20, 2)), np.arange(40).reshape(20, 2) % 7 < 2
    hidden = np.ma.masked_array(np.where(missing, 99.0, value), missing)
    found, expected = (
        draw(plots.kaplan_meier, fixed(PAIR, nac.Independence(), dist.Exponential(), **masks), x)
        for x, masks in [(hidden, {}), (value, {"missing": missing})]
    )
    np.testing.assert_array_equal(line(found, "b"), line(expected, "b"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_rows_that_obs_mask_leaves_out_may_hold_anything():
    value, seen = clayton_times(2.0, (20, 2)), np.arange(20) > 3

    def model(value, seen=None):
        margins = dist.Exponential(numpyro.sample("rate", dist.LogNormal()))
        with numpyro.plate("row", len(value)):
            joint = nac.NestedArchimedean(PAIR, nac.Independence(), margins)
            numpyro.sample("value", joint, obs=value, obs_mask=seen)

    data = np.where(seen[:, None], value, np.nan), seen
    fit = nac.fit_mle(model, *data)
    assert fit.params["rate"] == pytest.approx(1 / value[seen].mean())
    found, expected = (line(draw(plots.residuals, fit, *x), "b") for x in ((), (value[seen], None)))
    np.testing.assert_allclose(found, expected)


def two_sites(value):
    for name, theta in ("first", 1.0), ("second", 2.0):
        joint = nac.NestedArchimedean(TREE, nac.Clayton(theta), dist.Exponential())
        numpyro.sample(name, joint, obs=value)


def latent_bounds(value):
    joint = nac.NestedArchimedean(TREE, nac.Clayton(1.0), dist.Exponential(), right_censored=True)
    numpyro.sample("value", joint, obs=value * numpyro.sample("factor", dist.LogNormal()))


def test_one_of_several_sites_is_chosen_by_name():
    ax = draw(plots.tree, (two_sites, {}), ROWS, site="second")
    np.testing.assert_allclose(line(ax, "tau")[0], 0.5)


@pytest.mark.parametrize(
    ("plot", "fit", "options", "message"),
    [
        (plots.tree, {"theta": THETA}, {}, "pass an MCMC that has run"),
        (plots.tree, DRAWS, {"other": 1}, "cannot be called with these arguments"),
        (plots.tree, DRAWS, {"num_samples": 0}, "positive integer"),
        (plots.tree, (clayton_model, {}), {}, "no draws of it"),
        (plots.tree, (clayton_model, {"theta": THETA[0]}), {}, "one leading axis"),
        (plots.tree, (clayton_model, {"theta": [[1.0, 2.0], [2.0, 1.0]]}), {}, "do not nest"),
        (plots.tree, (two_sites, {}), {}, "site='first'"),
        (plots.tree, (lambda value: None, {}), {}, "observes no NestedArchimedean"),
        (plots.tree, DRAWS, {"keep": False}, "no row with data"),
        (plots.generator, DRAWS, {"node": "pairs"}, "Did you mean 'pair'"),
        (plots.generator, (lambda value, label=1: None, {}), {"label": "x"}, "Both generator"),
        (plots.kaplan_meier, DRAWS, {"columns": ["z"]}, "no column named 'z'"),
        (plots.kaplan_meier, DRAWS, {"num_samples": 10}, "40 or more"),
        (plots.tau, DRAWS, {"window": (0, 0.1)}, "column 'a' of row 0"),
        (plots.tau, DRAWS, {"window": (0, np.ones(6))}, r"end\[:, None\]"),
        (plots.tau, (latent_bounds, {"factor": THETA[:, 0]}), {}, "draw to draw"),
    ],
)
def test_bad_input_is_refused(plot, fit, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw(plot, fit, ROWS, **options)


def test_competing_risks_need_a_window():
    complete = clayton_times(1.0, (50, 2))
    first = complete.min(axis=1, keepdims=True)
    fit = fixed(PAIR, nac.Clayton(1.0), dist.Exponential(), right_censored=complete > first)
    with pytest.raises(ValueError, match=r"window=nac.TerminalEvent\('a', 'b'\)"):
        draw(plots.kaplan_meier, fit, np.tile(first, 2), num_samples=40)


def test_a_pair_without_a_tau_is_left_out_with_a_warning_at_the_users_line():
    missing = np.arange(20)[:, None] % 2 == [0, 1, 2]
    fit = fixed(TREE, nac.Independence(), dist.Exponential(), missing=missing)
    with pytest.warns(UserWarning, match="1 of 3 pairs of columns are left out") as caught:
        draw(plots.tau, fit, clayton_times(1.0, (20, 3)))
    assert [w.filename for w in caught if "left out" in str(w.message)] == [__file__]


@pytest.mark.slow
def test_the_package_imports_without_matplotlib_and_a_plot_says_what_to_install():
    code = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "import numpyro_nac as nac\n"
        "try: nac.plots.tree(None)\n"
        "except ImportError as error: print(error)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "pip install matplotlib" in result.stdout
