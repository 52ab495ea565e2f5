"""Checks that accept a true model, however it was censored. All data here are simulated."""

import functools

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from scipy import stats

import numpyro_nac as nac
from numpyro_nac import plots
from numpyro_nac.checks.follow_up import FollowUp
from numpyro_nac.inference.draw_intervals import prediction_interval
from numpyro_nac.inference.reading.joints import FittedJoint

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_checks")

PAIR = nac.Tree(["a", "b"], ["a", "b"])


def clayton_times(theta, shape, seed=0):
    """Standard exponential times under a Clayton survival copula, by a gamma frailty."""
    rng = np.random.default_rng(seed)
    return np.log1p(rng.exponential(size=shape) / rng.gamma(1 / theta, size=(shape[0], 1))) / theta


def model(value, theta=2.0, **masks):
    tree = PAIR if value.shape[-1] == 2 else nac.Tree(list(range(value.shape[-1])))
    rate = numpyro.sample("rate", dist.LogNormal())
    joint = nac.NestedArchimedean(
        tree, nac.Clayton(theta), dist.Exponential(rate), survival=True, **masks
    )
    with numpyro.plate("row", len(value)):
        numpyro.sample("time", joint, obs=value)


TRUE = model, {"rate": [1.0]}


def draw(plot, *args, **kwargs):
    return plot(*args, ax=Figure().subplots(), **kwargs)


def share_outside(ax, index):
    """Of the points of one Kaplan-Meier curve."""
    points = ax.collections[index].get_paths()[0].vertices
    grid, curve = ax.lines[index].get_data()
    heights = [points[points[:, 0] == x, 1] for x in grid]
    return np.mean([not h.min() <= y <= h.max() for h, y in zip(heights, curve, strict=True)])


def follow_up_of(value, window, **masks):
    return FollowUp(FittedJoint(TRUE, (value,), masks, None, 1, None), window)


def semi_competing(complete, end):
    limit = np.minimum(end, complete[:, 1:])
    return np.minimum(complete, limit), {"right_censored": complete > limit}


def gaps(complete, end):
    limit = end - (complete.cumsum(axis=1) - complete)
    masks = {"right_censored": (complete > limit) & (limit > 0), "missing": limit <= 0}
    return np.where(limit > 0, np.minimum(complete, limit), np.nan), masks


@pytest.mark.parametrize(
    ("censor", "rule", "own"),
    [
        (
            semi_competing,
            lambda **end: nac.TerminalEvent("b", **end),
            lambda t, end: np.minimum(end, t[:, 1:]),
        ),
        (gaps, nac.GapTimes, lambda t, end: end - np.column_stack([np.zeros(len(t)), t[:, 0]])),
    ],
)
def test_a_rule_finds_each_rows_follow_up_and_censors_as_the_design_does(censor, rule, own):
    complete, new = (clayton_times(2.0, (20_000, 2), seed) for seed in (0, 1))
    end = np.random.default_rng(2).uniform(0, 3, (20_000, 1))
    value, masks = censor(complete, end)
    expected, expected_masks = censor(new, end)
    table = follow_up_of(value, rule(end=end), **masks).censor(new)
    np.testing.assert_allclose(np.where(table.missing, np.nan, table.value), expected, atol=1e-12)
    np.testing.assert_array_equal(table.right_censored, expected_masks["right_censored"])

    found, same = (follow_up_of(value, x, **masks).censor(new + 1e9) for x in (rule(), own))
    np.testing.assert_array_equal(found.value, same.value)
    is_seen = (masks["right_censored"] | masks.get("missing", False))[:, 1]
    np.testing.assert_allclose(found.value[is_seen, 0], end[is_seen, 0])
    assert stats.kstest(found.value[:, 0] / 3, "uniform").statistic < 0.02

    with pytest.raises(ValueError, match="rows were not censored as window says"):
        follow_up_of(value, nac.TerminalEvent("a"), **masks)
    with pytest.raises(ValueError, match=f"window=nac.{type(rule()).__name__}"):
        follow_up_of(value, None, **masks)


@pytest.mark.quick
def test_the_true_model_passes_once_death_is_said_to_censor():
    end = np.random.default_rng(1).uniform(0, 3, (1000, 1))
    value, masks = semi_competing(clayton_times(2.0, (1000, 2)), end)
    ax = draw(plots.kaplan_meier, TRUE, value, window=nac.TerminalEvent("b"), **masks)
    assert share_outside(ax, 0) < 0.1
    with pytest.raises(ValueError, match="competing risks"):
        draw(plots.kaplan_meier, TRUE, value, **masks)
    ax = draw(plots.kaplan_meier, TRUE, value, window="independent", **masks)
    assert share_outside(ax, 0) > 0.6
    with pytest.raises(ValueError, match="Events in 'b' censor columns before it"):
        draw(plots.residuals, TRUE, value, **masks)


def test_residuals_of_true_gap_times_stay_in_their_band():
    end = np.random.default_rng(1).uniform(0.3, 1.8, (3000, 1))
    value, masks = gaps(clayton_times(2.0, (3000, 2)), end)
    ax = draw(plots.residuals, TRUE, value, **masks)
    assert max(np.abs(x.get_ydata()).max() for x in ax.lines) < ax.patches[0].get_bbox().y1
    with pytest.raises(ValueError, match="'a' is missing whenever 'b' is censored"):
        draw(plots.residuals, TRUE, value[:, ::-1], **{k: x[:, ::-1] for k, x in masks.items()})


def test_ties_from_rounding_are_not_taken_for_competing_risks():
    complete = np.ceil(4 * clayton_times(2.5, (2000, 2)))
    end = np.random.default_rng(1).integers(1, 9, (2000, 1)).astype(float)
    table = follow_up_of(np.minimum(complete, end), None, right_censored=complete > end)
    assert table.censor(complete + 100).right_censored.all()
    value, masks = semi_competing(complete, end)
    with pytest.raises(ValueError, match="Events in 'b' censor"):
        follow_up_of(value, None, **masks)


def test_dependent_censoring_is_found_beside_a_marker_and_in_coarse_times():
    complete, end = clayton_times(2.0, (300, 2)), np.random.default_rng(1).uniform(0, 3, (300, 1))
    for censor, message in (semi_competing, "competing risks"), (gaps, "gap times"):
        value, masks = censor(complete, end)
        masks = {name: np.pad(mask, ((0, 0), (0, 1))) for name, mask in masks.items()}
        with pytest.raises(ValueError, match=message):
            follow_up_of(np.column_stack([value, 100 + end]), None, **masks)
    years, last = np.ceil(complete), np.ceil(end)
    value, masks = semi_competing(years, last)
    with pytest.raises(ValueError, match="Events in 'b' censor"):
        follow_up_of(value, None, **masks)
    follow_up_of(np.minimum(years, last), None, right_censored=years > last)


def test_columns_that_no_row_has_together_are_not_taken_for_gap_times():
    complete, missing = clayton_times(2.0, (300, 2)), np.arange(300)[:, None] % 2 == [0, 1]
    masks = {"right_censored": (complete > 1) & ~missing, "missing": missing}
    ax = draw(plots.residuals, TRUE, complete.clip(max=1), **masks)
    for line, time, is_missing in zip(ax.lines[:2], complete.T, missing.T, strict=True):
        levels, curve = (x[:120] for x in line.get_data())  # below every censored residual
        share = stats.ecdf(-np.expm1(-time[~is_missing])).cdf.evaluate(levels)
        np.testing.assert_allclose(curve, np.sqrt(150) * (share - levels), atol=1e-12)


def test_a_band_of_few_tables_still_holds_95_percent_of_others():
    low, high = prediction_interval(np.random.default_rng(0).random((40, 20_000)))
    assert np.mean(high - low) == pytest.approx(0.95, abs=0.002)


def test_a_function_may_leave_a_column_that_is_no_time_alone():
    def signed(value):
        joint = nac.NestedArchimedean(PAIR, nac.Independence(), dist.Normal(), right_censored=right)
        numpyro.sample("value", joint, obs=value)

    value, right = np.array([[-3.0, 1.0], [5.0, 2.0]]), np.array([False, True])
    fitted = FittedJoint((signed, {}), (value,), {}, None, 1, None)
    follow_up = FollowUp(fitted, lambda complete, end: np.where(right, end, np.inf))
    table = follow_up.censor(np.array([[4.0, 9.0], [-1.0, 1.5]]))
    np.testing.assert_array_equal(table.value, [[4.0, 1.0], [-1.0, 1.5]])
    with pytest.raises(ValueError, match="takes column 'a' for times"):
        FollowUp(fitted, nac.TerminalEvent("b"))


def test_landmarks_catch_a_wrong_family_that_has_the_right_tau():
    rng = np.random.default_rng(0)  # a Gumbel pair with tau = 1/2, by its Levy frailty
    value = np.sqrt(rng.exponential(size=(1000, 2)) * 2 * rng.normal(size=(1000, 1)) ** 2)
    ax = draw(plots.landmark_tau, TRUE, value)
    shares, found = ax.lines[0].get_data()
    cuts = [[0, 0], *np.quantile(value, shares[1:], axis=0)]
    expected = [stats.kendalltau(*value[(value > cut).all(axis=1)].T)[0] for cut in cuts]
    np.testing.assert_allclose(found, expected)
    x, y = ax.collections[0].get_paths()[0].vertices.T
    low, high = np.transpose([(y[x == share].min(), y[x == share].max()) for share in shares])
    assert ((low < 0.5) & (high > 0.5)).all()  # Clayton's tau is the same past any landmark
    assert ((low < found) & (found < high)).tolist() == [True, False, False, False]


def test_tied_times_do_not_lengthen_the_drawn_follow_up():
    rng = np.random.default_rng(0)
    complete, end = rng.geometric(0.5, (50_000, 2)), rng.integers(1, 4, (50_000, 1))
    follow_up = follow_up_of(np.minimum(complete, end), None, right_censored=complete > end)
    drawn = follow_up.censor(np.full(complete.shape, 1e9)).value[:, 0]
    np.testing.assert_allclose([np.mean(drawn == x) for x in (1, 2, 3)], 1 / 3, atol=0.01)


def test_visits_put_simulated_events_between_them():
    value, upper = np.array([[1.0, 0.3], [2.5, 4.0]]), np.array([[2.0, np.nan], [np.nan, np.nan]])
    masks = {"interval_censored": upper > 0, "upper": upper, "right_censored": value > 2}
    visits = nac.Visits([[1.0, 2.0, 3.0], [2.5, np.nan, 0.5]])
    follow_up = follow_up_of(value, visits, **masks)
    assert not follow_up.to_impute.any()
    for new, seen, before in (
        ([2.2, 0.1], [3.0, 0.5], [2.0, 0.0]),
        ([3.1, 2.6], [3.0, 2.5], [np.nan] * 2),
    ):
        table = follow_up.censor(np.column_stack([new, [0.7, 0.7]]))
        np.testing.assert_array_equal(table.value, np.column_stack([seen, [0.7, 0.7]]))
        np.testing.assert_array_equal(follow_up.lower_ends(table)[:, 0], before)
    with pytest.raises(
        ValueError, match=r"row 1 ends at 2\.5, which is not one of that row's visits"
    ):
        follow_up_of(value, nac.Visits([1, 2, 3]), **masks)


def test_exchangeable_columns_are_pooled():
    value = clayton_times(2.0, (200, 3))
    missing = np.arange(3) > np.arange(200)[:, None] % 3  # clusters of one, two and three
    ax = draw(plots.kaplan_meier, TRUE, value, pool=True, missing=missing, num_samples=400)
    (curve,) = ax.lines
    grid, found = curve.get_data()
    assert curve.get_label() == "all columns"
    np.testing.assert_allclose(found, stats.ecdf(value[~missing]).sf.evaluate(grid), atol=1e-12)
    # The band is as wide as the dependence within clusters makes it.
    others = [clayton_times(2.0, (200, 3), seed)[~missing] > grid[100] for seed in range(400)]
    points = ax.collections[0].get_paths()[0].vertices
    width = np.ptp(points[points[:, 0] == grid[100], 1])
    assert width == pytest.approx(3.92 * np.mean(others, axis=1).std(), rel=0.17)

    ax = draw(plots.tau, TRUE, value, pool={"first two": [0, 1]})
    tau = nac.empirical_tau(value)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), [tau[0, 1], tau[:2, 2].mean()])


def test_our_keywords_never_reach_the_model():
    got, value = [], clayton_times(2.0, (5, 2))

    def named(pool="own", log_prior="own"):
        got.append((pool, log_prior))
        numpyro.sample("y", dist.Normal(numpyro.sample("rate", dist.Normal())), obs=0.0)

    with pytest.raises(TypeError, match=r"Both to_arviz.*functools.partial\(model, log_prior="):
        nac.to_arviz((named, TRUE[1]), log_prior=False)  # even though that is the default
    with pytest.raises(TypeError, match="Both tau and the model have an argument named 'pool'"):
        draw(plots.tau, (named, TRUE[1]), pool=True)
    assert not got
    bound = numpyro.handlers.seed(functools.partial(named, log_prior="flat"), 0)
    for fn, args in (bound, ()), (named, ("own", "flat")):
        data = nac.to_arviz((fn, TRUE[1]), *args, log_prior=True, log_likelihood=False)
        assert got[-1] == ("own", "flat")
        assert "log_prior" in data
    with pytest.raises(TypeError, match="log_prior is 'flat'"):
        nac.to_arviz((lambda **options: named(**options), TRUE[1]), log_prior="flat")
    with pytest.raises(TypeError, match="pool is 'eyes'"):
        draw(plots.tau, TRUE, value, pool="eyes")
    assert "log_prior" in nac.to_arviz(TRUE, value, log_prior=True, log_likelihood=False)
    with pytest.raises(TypeError, match="Pass posterior_predictive=True too"):
        nac.to_arviz(TRUE, value, window=nac.GapTimes())


def latent_model(lower, upper):
    rate = numpyro.sample("rate", dist.LogNormal())
    time = numpyro.sample("latent", dist.Uniform(lower, upper).mask(False).to_event(2))
    joint = nac.NestedArchimedean(PAIR, nac.Independence(), dist.Exponential(rate))
    with numpyro.plate("row", len(lower)):
        numpyro.sample("time", joint, obs=time)


def test_latent_times_are_drawn_as_imputed_cells_and_their_loo_is_refused():
    rng = np.random.default_rng(0)
    lower = np.floor(rng.exponential(size=(600, 2)))
    latent = lower + stats.truncexpon(1).rvs((10, 600, 2), rng)  # their exact posterior
    fit, data = (latent_model, {"rate": np.ones(10), "latent": latent}), (lower, lower + 1)
    ax = draw(plots.kaplan_meier, fit, *data, num_samples=40)
    grid, curve = ax.lines[0].get_data()
    expected = (latent[::2, :, 0, None] > grid).mean(axis=(0, 1))
    np.testing.assert_allclose(curve, expected, atol=1e-12)
    assert "drawn from the fit" in ax.get_ylabel()
    ax = draw(plots.residuals, fit, *data, pool=True)
    assert max(np.abs(x.get_ydata()).max() for x in ax.lines) < ax.patches[0].get_bbox().y1
    with pytest.raises(ValueError, match="needs the rows that it was fitted with"):
        draw(plots.tau, fit, lower[::-1], lower[::-1] + 1)
    assert nac.posterior_joint(fit, lower[:3], lower[:3] + 1).batch_shape == (10, 3)
    with pytest.raises(ValueError, match=r"latent times.*LOO"):
        nac.to_arviz(fit, *data)
    result = nac.to_arviz(fit, *data, log_prior=True, log_likelihood=False)
    assert list(result.log_prior.data_vars) == ["rate"]


@pytest.mark.quick
def test_arviz_gets_the_prior_and_replicates_that_are_censored_as_the_data():
    end, keep = np.random.default_rng(1).uniform(0, 3, (200, 1)), np.arange(200) > 9
    value, masks = gaps(clayton_times(2.0, (200, 2)), end)

    def with_more(value, **masks):
        model(value, **masks)
        shift = numpyro.sample("shift", dist.Normal(np.zeros(3)))
        numpyro.factor("penalty", -(shift**2))
        with numpyro.plate("row", 200), numpyro.handlers.mask(mask=keep):
            numpyro.sample("y", dist.Normal(shift[0], 0.01), obs=jnp.zeros(200))

    rng = np.random.default_rng(0)
    draws = {"rate": rng.lognormal(0, 0.02, 200), "shift": rng.normal(size=(200, 3))}
    options = {"log_prior": True, "posterior_predictive": True, "window": nac.GapTimes(end=end)}
    data = nac.to_arviz((with_more, draws), value, **options, **masks)
    prior, new = data.log_prior, data.posterior_predictive
    np.testing.assert_allclose(prior["rate"][0], stats.lognorm(1).logpdf(draws["rate"]))
    np.testing.assert_allclose(prior["shift"][0], stats.norm.logpdf(draws["shift"]))
    np.testing.assert_allclose(prior["penalty"][0], -(draws["shift"] ** 2).sum(axis=1))
    assert new["time"].dims[2:] == new["time_event"].dims[2:] == data.observed_data["time"].dims
    np.testing.assert_allclose(new["y"][0] - draws["shift"][:, :1], np.zeros((200, 190)), atol=0.06)
    time, is_complete = new["time"].values[0], new["time_event"].values[0, ..., 1] == 1
    total, ends = time.sum(axis=-1), np.broadcast_to(end.T, (200, 200))
    np.testing.assert_allclose(total[~is_complete], ends[~is_complete])
    assert (total[is_complete] < ends[is_complete]).all()
    np.testing.assert_array_equal(data.observed_data["time"] == 0, masks["missing"])
    assert np.mean(time == 0) == pytest.approx(masks["missing"].mean(), abs=0.04)
    events = ~(masks["missing"] | masks["right_censored"])
    np.testing.assert_array_equal(data.observed_data["time_event"], events)

    if az.__version__.startswith("0."):
        assert az.plot_ppc(data, var_names="time", num_pp_samples=3).lines
    else:
        assert az.plot_ppc_dist(data, var_names="time", num_samples=3).viz["figure"]
        found = az.psense(data, var_names=["rate", "shift"], group_var_names="shift")
        assert found["shift"].min() > found["rate"]
    plt.close("all")


def test_later_gap_times_have_uniform_pit_values_when_the_ends_are_drawn():
    rng = np.random.default_rng(0)
    value, masks = gaps(clayton_times(2.0, (3000, 2)), rng.uniform(0, 3, (3000, 1)))
    options = {"posterior_predictive": True, "log_likelihood": False, "window": nac.GapTimes()}
    data = nac.to_arviz((model, {"rate": np.ones(200)}), value, **options, **masks)
    new, observed = data.posterior_predictive["time"].values[0], data.observed_data["time"].values
    pit = rng.uniform((new < observed).mean(axis=0), (new <= observed).mean(axis=0))
    assert stats.kstest(pit[:, 1], "uniform").statistic < 0.03


def test_replicates_are_rounded_where_the_datas_intervals_lie_on_a_grid():
    complete = clayton_times(2.0, (300, 2))
    value = np.column_stack([np.floor(complete[:, 0]), complete[:, 1].clip(0.5)])
    masks = {"interval_censored": [True, False], "left_censored": value == [-1, 0.5]}
    options = {"posterior_predictive": True, "log_likelihood": False}
    data = nac.to_arviz(TRUE, value, upper=value + 1, **masks, **options)
    first, second = data.posterior_predictive["time"].values[0, 0].T
    assert set(first[first < 4]) == {0, 1, 2, 3}
    assert second.min() == 0.5
    assert np.mean(second == 0.5) == pytest.approx(1 - np.exp(-0.5), abs=0.1)
    assert len(set(second)) == np.sum(second > 0.5) + 1
    with pytest.raises(ValueError, match=r"differ from row to row in columns \['a'\]"):
        nac.to_arviz(TRUE, value, upper=complete + 0.1, **masks, **options)
