"""fit_nuts gives the right draws, whether or not the posterior is close to normal."""

import os
import signal
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import numpyro_nac as nac
from numpyro_nac.inference.diagnostics import diagnose, mixing_problems
from numpyro_nac.inference.nuts import metric
from numpyro_nac.inference.nuts.transition import Transition

RNG = np.random.default_rng(0)


def fit(model, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"num_chains": 2, "num_samples": 500, "progress_bar": False} | options
        return nac.fit_nuts(model, *args, **options)


def assert_matches(found, means, sds):
    """The means and sds are within 4.5 of their Monte Carlo errors, and those errors are small."""
    table = found.table().iloc[: len(means)]
    assert table["ess_bulk"].min() > 100
    error = table["ess_bulk"].clip(upper=len(found.sample_stats["lp"].ravel()) / 2) ** -0.5
    assert np.all(np.abs(table["estimate"] - means) < 4.5 * error * sds)
    assert np.all(np.abs(table["std_error"] / sds - 1) < 4.5 * error)


DESIGN = np.c_[np.ones(300), RNG.normal(2000, 5, 300), RNG.normal(5e4, 2e4, 300)]
RESPONSE = DESIGN @ [-40, 0.02, 2e-5] + RNG.normal(size=300)


def regression(design, response):
    beta = numpyro.sample("beta", dist.Normal(0, 100).expand([3]))
    numpyro.deterministic("twice", 2 * beta[1])
    numpyro.deterministic("label", "text, which is no draw")
    with numpyro.plate("row", len(response)):
        numpyro.sample("response", dist.Normal(design @ beta), obs=response)


@pytest.fixture(scope="module")
def regression_fit():
    return fit(regression, DESIGN, RESPONSE)


@pytest.mark.slow
@pytest.mark.quick
def test_a_regression_in_awkward_units_is_exact_and_takes_few_gradients(regression_fit):
    covariance = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(3) / 100**2)
    assert_matches(regression_fit, covariance @ DESIGN.T @ RESPONSE, np.diag(covariance) ** 0.5)
    assert regression_fit.converged
    assert regression_fit.problems == ()
    assert regression_fit.sample_stats["n_steps"].mean() < 5


@pytest.mark.quick
def test_the_result_has_its_documented_form(regression_fit):
    assert isinstance(regression_fit, nac.Posterior)
    assert {n: x.shape for n, x in regression_fit.draws.items()} == {
        "beta": (2, 500, 3),
        "twice": (2, 500),
    }
    assert_allclose(regression_fit.draws["twice"], 2 * regression_fit.draws["beta"][..., 1])
    assert {x.shape for x in regression_fit.sample_stats.values()} == {(2, 500)}
    table = regression_fit.table(level=0.5)
    assert list(table.index) == ["beta[0]", "beta[1]", "beta[2]", "twice"]
    assert table.loc["twice", "upper"] == np.quantile(regression_fit.draws["twice"], 0.75)
    assert str(regression_fit).startswith("NUTS: converged (2 chains of 500 draws, 0 divergent)")
    data = nac.to_arviz(regression_fit)
    first = stats.norm.logpdf(RESPONSE, DESIGN @ regression_fit.draws["beta"][1, 7])
    assert_allclose(data.log_likelihood["response"][1, 7], first, rtol=1e-9)
    assert_array_equal(data.sample_stats["energy"], regression_fit.sample_stats["energy"])


@pytest.mark.slow
def test_a_key_decides_the_draws_in_a_float32_program_too(regression_fit):
    with jax.enable_x64(False):
        again = fit(regression, DESIGN, RESPONSE)
        assert jnp.ones(1).dtype == np.float32
    assert_array_equal(again.draws["beta"], regression_fit.draws["beta"])
    other = fit(regression, DESIGN, RESPONSE, rng_key=jax.random.key(1), num_warmup=7)
    assert not np.any(other.draws["beta"] == regression_fit.draws["beta"])


@pytest.mark.slow
def test_skewed_and_bounded_posteriors():
    shapes = np.array([0.7, 1.0, 3.0])

    def model():
        numpyro.sample("gamma", dist.Gamma(shapes))
        shift = dist.transforms.AffineTransform(5.0, 1.0)
        numpyro.sample("shifted", dist.TransformedDistribution(dist.HalfNormal(), shift))
        upper = numpyro.sample("upper", dist.Uniform())
        numpyro.sample("below", dist.Uniform(0, upper))  # a support that moves

    means = [*shapes, 5 + stats.halfnorm.mean(), 1 / 2, 1 / 4]
    sds = [*shapes**0.5, stats.halfnorm.std(), 12**-0.5, 7**0.5 / 12]
    assert_matches(fit(model, num_samples=1000), means, sds)


@pytest.mark.slow
def test_a_funnel_whose_mode_is_far_down_its_neck():
    def model():
        log_variance = numpyro.sample("log_variance", dist.Normal())
        numpyro.sample("effects", dist.Normal(0, jnp.exp(log_variance / 2)).expand([10]))

    assert_matches(fit(model, num_samples=1500), [0.0], [1.0])


@pytest.mark.slow
@pytest.mark.parametrize("size", [20, 600])  # with a dense metric, and with a diagonal one
def test_centred_effects_whose_density_has_no_maximum(size):
    observed = np.random.default_rng(1).normal(0, 3, size)

    def model():
        spread = numpyro.sample("spread", dist.HalfNormal(5))
        effects = numpyro.sample("effects", dist.Normal(0, spread).expand([size]))
        numpyro.sample("observed", dist.Normal(effects), obs=observed)

    grid = np.linspace(0.01, 12, 2000)
    log_density = stats.norm.logpdf(observed[:, None], 0, np.hypot(grid, 1)).sum(axis=0)
    weights = special.softmax(log_density + stats.halfnorm.logpdf(grid, scale=5))
    mean = weights @ grid
    assert_matches(fit(model), [mean], [(weights @ (grid - mean) ** 2) ** 0.5])


@pytest.mark.slow
def test_a_second_mode_is_revealed_and_a_negligible_one_is_not_kept():
    def model(prior_mean):
        root = numpyro.sample("root", dist.Normal(0, 10))
        numpyro.sample("square", dist.Normal(root**2, 0.3), obs=25.0)
        numpyro.sample("sign", dist.Normal(root, 1), obs=prior_mean)

    with pytest.warns(UserWarning, match="R-hat|effective sample size"):
        mirrored = nac.fit_nuts(model, 0.0, num_chains=2, num_samples=200, progress_bar=False)
    assert not mirrored.converged
    assert "several modes" in mirrored.problems[0]
    assert "NOT converged" in mirrored.summary()
    assert_allclose(np.sort(mirrored.draws["root"].mean(axis=1)), [-5, 5], atol=0.02)
    assert_matches(fit(model, 5.0), [5.0], [0.03])  # The other mode has exp(-50) of the mass.


def narrow_main_mode():
    x = numpyro.sample("x", dist.Normal(0, 5))
    parts = dist.Normal(jnp.array([x, x - 8]), jnp.array([0.02, 1.0]))
    weights = dist.Categorical(jnp.array([0.999, 0.001]))
    numpyro.sample("y", dist.MixtureSameFamily(weights, parts), obs=0.0)


def one_mode_at_zero():
    x = numpyro.sample("x", dist.Normal(1.5, 2))
    numpyro.sample("y", dist.Normal(x * (x - 3), 0.05), obs=0.0)


def prior_off_centre():
    x = numpyro.sample("x", dist.Normal(1, 2))
    numpyro.sample("y", dist.Normal(x**2, 0.03), obs=1.0)


@pytest.mark.parametrize(
    ("model", "modes"),
    [(narrow_main_mode, [0]), (one_mode_at_zero, [0, 3]), (prior_off_centre, [-1, 1])],
)
def test_every_mode_with_much_mass_gets_a_chain(model, modes):
    found = fit(model, num_chains=4, num_samples=100)
    medians = np.median(found.draws["x"], axis=1)
    assert all(np.abs(medians - mode).min() < 0.05 for mode in modes)
    assert found.converged == (np.ptp(medians) < 0.05)


def test_divergences_and_few_draws_are_problems():
    def funnel():
        log_variance = numpyro.sample("log_variance", dist.Normal(0, 3))
        numpyro.sample("effects", dist.Normal(0, jnp.exp(log_variance / 2)).expand([2]))

    found = fit(funnel, num_samples=200, target_accept_prob=0.5)
    assert not found.converged
    text = " ".join(found.problems)
    assert f"{found.sample_stats['diverging'].sum()} of the 400 draws diverged" in text
    assert "effective sample size" in text
    assert "cannot be computed" not in text


def test_a_chain_that_diverges_starts_again_once_with_shorter_steps(monkeypatch):
    take, calls = Transition.__call__, []

    def diverging_twice(*args):
        calls.append(args[2])
        state, statistics = take(*args)
        return state, statistics._replace(diverging=len(calls) in (100, 150))

    monkeypatch.setattr(Transition, "__call__", diverging_twice)
    found = fit(regression, DESIGN, RESPONSE, num_chains=1, num_samples=200)
    assert len(calls) == 100 + 200
    assert np.all(found.sample_stats["step_size"] < 0.6 * calls[99])
    assert np.flatnonzero(found.sample_stats["diverging"]).tolist() == [49]
    assert not found.converged


def test_a_posterior_that_runs_into_rows_that_cannot_be_computed():
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.factor("rows", jnp.where(jnp.arange(3) * mean > 2, jnp.nan, 0.0))

    found = fit(model)
    assert not found.converged
    assert any("cannot be computed" in text and "'rows'" in text for text in found.problems)


@pytest.mark.slow
def test_scan_masks_weights_minibatches_and_params():
    observed = np.array([1.0, 0.0, 3.0, 2.0])
    is_seen = np.array([True, False, True, True])

    def model():
        def step(last, _):
            new = numpyro.sample("walk", dist.Exponential(1.0))
            return last + new, None

        scan(step, 0.0, None, length=2)
        mean = numpyro.sample("mean", dist.Normal(numpyro.param("centre", 4.0)))
        numpyro.sample("y", dist.Normal(mean).expand([4]), obs=observed, obs_mask=is_seen)
        with numpyro.plate("row", 4, subsample_size=2), handlers.scale(scale=0.5):
            numpyro.sample("z", dist.Normal(mean), obs=numpyro.subsample(observed, 0))

    found = fit(model, num_samples=1000)
    mean, variance = (4 + 6 + 3) / 6, 1 / 6
    assert_matches(found, [1, 1, mean], [1, 1, variance**0.5])
    assert found.draws["y"][..., 1].std() == pytest.approx((1 + variance) ** 0.5, rel=0.15)
    assert found.params == {"centre": 4.0}


@pytest.mark.slow
@pytest.mark.quick
def test_a_node_on_its_boundary_matches_quadrature():
    tree = nac.Tree([0, [1, 2]])
    prior = nac.nesting_prior(tree, nac.Clayton)

    def joint(theta, censored=False):
        return nac.NestedArchimedean(tree, nac.Clayton(theta), left_censored=censored)

    u = np.asarray(joint(np.array([1.0, 1.0])).sample(jax.random.key(0), (80,)))
    censored, u = u < 0.2, np.maximum(u, 0.2)

    def model(u, censored):
        numpyro.sample("u", joint(numpyro.sample("theta", prior), censored), obs=u)

    root, gap = np.meshgrid(np.arange(0.02, 3, 0.04), np.arange(0.01, 2, 0.02))
    grid = np.c_[root.ravel(), (root + gap).ravel()]
    density = jax.jit(jax.vmap(lambda x: prior.log_prob(x) + joint(x, censored).log_prob(u).sum()))
    weights = special.softmax(density(grid))
    found = fit(model, u, censored)
    assert_matches(found, weights @ grid, np.diag(np.cov(grid.T, aweights=weights)) ** 0.5)
    assert list(found.table().index) == [f"theta[{name}]" for name in tree.node_names]
    assert nac.posterior_joint(found, num_samples=5).batch_shape == (5, 80)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_samples": 0}, ValueError, "num_samples is 0"),
        ({"num_chains": 1.5}, ValueError, "num_chains is 1.5"),
        ({"num_warmup": -1}, ValueError, "num_warmup is -1"),
        ({"target_accept_prob": 80}, ValueError, "between 0 and 1"),
        ({"rng_key": 1}, TypeError, "jax.random.key"),
        ({"init_values": {"rat": 1.0}}, ValueError, "'rat', which is not a latent site"),
        ({"init_values": {"rate": -1.0}}, ValueError, "not strictly inside"),
        ({"init_values": {"rate": [1.0, 2.0]}}, ValueError, r"has the shape \(2,\)"),
        ({"time": np.array([1.0, np.nan])}, ValueError, "Site 'time' .* row 1"),
    ],
)
def test_bad_input_is_named(options, error, message):
    def model(time):
        rate = numpyro.sample("rate", dist.LogNormal())
        numpyro.sample("time", dist.Exponential(rate), obs=time)

    with pytest.raises(error, match=message):
        fit(model, **{"time": np.ones(2)} | options)


def test_models_that_nuts_cannot_fit_are_refused():
    with pytest.raises(ValueError, match="'coin' is discrete"):
        fit(lambda: numpyro.sample("coin", dist.Bernoulli(0.5)))
    with pytest.raises(ValueError, match="no latent site"):
        fit(lambda: numpyro.sample("y", dist.Normal(), obs=1.0))
    with pytest.raises(TypeError, match="partial"):
        fit(lambda num_chains: numpyro.sample("x", dist.Normal()))


def test_an_interrupt_stops_every_chain_and_progress_is_shown(monkeypatch, capsys):
    take, calls, lock = Transition.__call__, [], threading.Lock()

    def interrupting(*args):
        with lock:
            calls.append(threading.current_thread())
            if len(calls) == 300:
                os.kill(os.getpid(), signal.SIGINT)
        return take(*args)

    monkeypatch.setattr(Transition, "__call__", interrupting)
    # A shell makes its background jobs ignore this signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        fit(regression, DESIGN, RESPONSE, num_samples=10**5, progress_bar=True)
    signal.signal(signal.SIGINT, handler)
    for thread in set(calls):
        thread.join()
    assert len(calls) < 10**4
    shown = capsys.readouterr().err
    assert all(stage in shown for stage in ("Compiling", "Finding the mode", "Sampling"))


def test_r_hat_allows_for_chance_but_not_for_a_chain_that_is_apart():
    lines, labels = np.random.default_rng(0).normal(size=(50, 2, 200)), list(map(str, range(50)))
    assert diagnose(lines, "r_hat").max() > 1.01
    assert mixing_problems(lines, labels) == []
    lines[7, 0] += 0.8
    assert "for 7, and should be at most 1.05" in mixing_problems(lines, labels)[0]


def test_the_metric_recovers_a_normal_covariance_from_few_draws():
    factor = RNG.normal(size=(5, 5)) + 3 * np.eye(5)
    points = RNG.normal(size=(40, 5)) @ factor.T
    gradients = points @ np.linalg.inv(factor @ factor.T)
    assert metric.mismatch(points, gradients, factor) < 1e-20
    found = np.eye(5)
    assert metric.mismatch(points, gradients, found) > 0.5
    for _ in range(8):
        found = metric.improved_factor(points, gradients, found)
    assert metric.largest_change(found, factor) < 1.001
