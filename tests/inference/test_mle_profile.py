"""Profile-likelihood intervals, and the table and the draws that rest on them near a boundary."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from pandas.testing import assert_frame_equal
from scipy import optimize, stats

import numpyro_nac as nac
from numpyro_nac.inference.mle import normal_draws

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

TREE, Z, KEY = nac.Tree([0, [1, 2]]), stats.norm.ppf(0.975), jax.random.key(0)
NOISE = stats.norm.ppf((np.arange(25) + 0.5) / 25)
NOISE /= NOISE.std()  # so that a mean's standard error is 0.2, by the sandwich too


def limits(table):
    return table[["lower", "upper"]].to_numpy()


def fit_on_boundary_or_not(*args):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The maximum is on the boundary")
        return nac.fit_mle(*args)


def clayton_log_likelihood(root, child, u):
    """The density of C(u0, C(u1, u2)) in closed form, with expm1 for a root near independence."""
    logs, power = np.log(u), root / child
    inner = 1 + np.expm1(-child * logs[:, 1:]).sum(axis=1)
    outer = np.log1p(np.expm1(-root * logs[:, 0]) + np.expm1(power * np.log(inner)))
    last = (1 + 2 * root) * inner**power / np.exp(outer) + child - root
    powers = -(1 + root) * logs[:, 0] - (1 + child) * logs[:, 1:].sum(axis=1)
    rest = -(1 / root + 2) * outer + (power - 2) * np.log(inner)
    return np.sum(np.log1p(root) + np.log(last) + powers + rest)


def clayton_profile(fit, u, node):
    def excess(value):
        def loss(other):
            return -clayton_log_likelihood(*((other, value) if node else (value, other)), u)

        bounds = (1e-10, value) if node else (value, 20)
        best = optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-9})
        return 2 * (fit.log_likelihood + best.fun) - Z**2

    estimate = fit.params["theta"][node]
    return [0 if excess(x) < 0 else optimize.brentq(excess, estimate, x) for x in (1e-9, 10)]


def simulated_rows(kind):
    rng = np.random.default_rng({"weak root": 12, "child near parent": 3, "independent": 4}[kind])
    if kind == "weak root":
        first, steps = rng.uniform(size=80), rng.exponential(size=(80, 2))
        return np.c_[first, (1 + steps / rng.gamma(0.5, size=(80, 1))) ** -0.5]
    if kind == "child near parent":
        return 1 / (1 + rng.exponential(size=(80, 3)) / rng.gamma(1, size=(80, 1)))
    return rng.uniform(size=(80, 3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["weak root", "child near parent", "independent"])
def test_a_tree_near_a_boundary_gets_the_profile_likelihoods_limits(kind):
    def model(u):
        generator = nac.Clayton(numpyro.sample("theta", nac.nesting_prior(TREE, nac.Clayton)))
        numpyro.deterministic("tau", generator.kendall_tau())
        numpyro.sample("u", nac.NestedArchimedean(TREE, generator), obs=u)

    u = simulated_rows(kind)
    fit = fit_on_boundary_or_not(model, u)
    theta = np.array([clayton_profile(fit, u, node) for node in (0, 1)])
    tau = theta / (theta + 2)
    assert_allclose(limits(fit.table()), [*theta, *tau], atol=1e-4)
    assert_allclose(fit.profile("tau[root]"), tau[0], atol=1e-4)
    drawn = np.quantile(normal_draws(fit, (u,), {}, 4000, KEY)["theta"], [0.025, 0.975], axis=0).T
    assert_allclose(drawn / (drawn + 2), tau, atol=0.02)


def bounded_mean(y, prior, link=lambda x: x, weights=1.0):
    mean = numpyro.deterministic("mean", link(numpyro.sample("x", prior)))
    other = numpyro.sample("other", dist.LogNormal())
    with numpyro.plate("row", len(y)), handlers.scale(scale=weights):
        numpyro.sample("y", dist.Normal(mean), obs=y)
        numpyro.sample("z", dist.Normal(other), obs=3 + np.roll(NOISE, 6))


def test_a_pickle_gives_the_same_tables_and_draws_without_the_data():
    y, prior = 0.1 + NOISE, dist.HalfNormal()
    fit = nac.fit_mle(bounded_mean, y, prior)
    content = pickle.dumps(fit)
    copy = pickle.loads(content)
    assert y.tobytes() not in content
    for level in 0.95, 0.93:
        upper = 0.1 + 0.2 * stats.norm.ppf((1 + level) / 2)
        for robust in False, True:
            table = copy.table(level, robust)
            assert_frame_equal(table, fit.table(level, robust), check_exact=True)
            assert_allclose(limits(table.loc[["x", "mean"]]), [[0, upper]] * 2, rtol=1e-5)
    assert not np.signbit(fit.table()["lower"]).any()  # a limit of 0 must not print as -0
    wald = 3 * np.exp(np.array([-Z, Z]) * 0.2 / 3)
    assert_allclose(limits(fit.table())[1], wald, rtol=1e-6)  # it is far from its own bound
    drawn = normal_draws(copy, (y, prior), {}, 20_000, KEY)["x"]
    assert np.mean(drawn < 1e-6) == pytest.approx(stats.norm.cdf(-0.5), abs=0.01)
    assert np.quantile(drawn, 0.975) == pytest.approx(0.1 + 0.2 * Z, abs=0.01)
    with pytest.raises(ValueError, match="pickled fit holds none"):
        copy.profile("x")


def test_a_boundary_that_the_model_itself_puts_at_infinity():
    table = nac.fit_mle(bounded_mean, 0.1 + NOISE, dist.Normal(), jnp.exp).table()
    upper = 0.1 + 0.2 * Z
    expected = [[-np.inf, np.log(upper)], [0, upper]]
    assert_allclose(limits(table.loc[["x", "mean"]]), expected, rtol=1e-5)


def test_an_interval_that_reaches_both_ends_of_a_support():
    fit = nac.fit_mle(bounded_mean, 0.1 + NOISE, dist.Uniform(0, 0.4))
    assert_allclose(limits(fit.table())[0], [0, 0.4], atol=1e-12)
    assert_allclose(fit.profile("x", 2 * stats.norm.cdf(1) - 1), [0, 0.3], atol=1e-6)


@pytest.mark.parametrize("mean", [0.1, -0.1])
def test_sampling_weights_near_and_on_a_boundary(mean):
    """Equal weights change nothing, however large they are."""
    fit = fit_on_boundary_or_not(bounded_mean, mean + NOISE, dist.HalfNormal(), jnp.asarray, 1000.5)
    upper = mean + np.hypot(min(mean, 0), 0.2 * Z)
    assert_allclose(limits(fit.table())[0], [0, upper], rtol=1e-4)


def test_the_profile_of_a_function_that_is_not_monotone():
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.deterministic("square", mean**2)
        numpyro.sample("y", dist.Normal(mean), obs=0.1 + NOISE)

    assert_allclose(nac.fit_mle(model).profile("square"), [0, (0.1 + 0.2 * Z) ** 2], atol=1e-5)


def bent_ridge(offset):
    """With an uncentred covariate, a well-determined mean is a bent function of three numbers."""
    base, slope, unit = (numpyro.sample(name, dist.Normal(1, 0.1)) for name in "abc")
    mean = numpyro.deterministic("mean", base + offset * slope * unit)
    for name, value in ("first", mean), ("slope", slope), ("unit", unit):
        numpyro.sample(name, dist.Normal(value), obs=1 + NOISE)


@pytest.mark.parametrize("offset", [3, 10])
def test_the_table_and_the_draws_follow_a_bent_ridge(offset):
    fit = pickle.loads(pickle.dumps(nac.fit_mle(bent_ridge, offset)))
    expected = [1 - 0.2 * Z, 1 + 0.2 * Z]
    assert_allclose(limits(fit.table())[-1], expected, rtol=1e-4)
    drawn = normal_draws(fit, (offset,), {}, 20_000, KEY)
    for values in drawn["a"] + offset * drawn["b"] * drawn["c"], drawn["b"], drawn["c"]:
        assert_allclose(np.quantile(values, [0.025, 0.975]), expected, atol=0.015)


def test_a_ridge_that_bends_sharply_gets_no_draws():
    fit = nac.fit_mle(bent_ridge, 50)
    assert_allclose(limits(fit.table())[-1], [1 - 0.2 * Z, 1 + 0.2 * Z], rtol=1e-4)
    with pytest.raises(ValueError, match="centre the covariates"):
        normal_draws(fit, (50,), {}, 10, KEY)


@pytest.mark.slow
def test_a_weibull_prediction_has_the_same_band_wherever_the_covariate_is_centred():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 1))
    time = rng.weibull(1.3, (60, 2)) * np.exp(-0.4 * x)

    def model(time, x):
        scale, shape = (numpyro.sample(name, dist.LogNormal()) for name in ("scale", "shape"))
        effect = numpyro.sample("effect", dist.Normal(0, 0.1))
        margin = dist.Weibull(scale * jnp.exp(-effect * x / shape), shape)
        joint = nac.NestedArchimedean(nac.Tree([0, 1]), nac.Independence(), margin)
        numpyro.sample("time", joint, obs=time)

    def band(centre):
        fit = nac.fit_mle(model, time, x + centre)
        drawn = normal_draws(fit, (time, x + centre), {}, 20_000, KEY)
        hazard = drawn["scale"] ** -drawn["shape"] * np.exp(drawn["effect"] * centre)
        return np.quantile(np.exp(-hazard), [0.025, 0.975])

    assert_allclose(band(15), band(0), atol=0.01)


@pytest.mark.slow
def test_priors_that_do_not_enforce_nesting_give_errors_and_no_wrong_draws():
    def model(u):
        theta = numpyro.sample("theta", dist.LogNormal(np.array([0.0, 1.0]), 0.1))
        numpyro.sample("u", nac.NestedArchimedean(TREE, nac.Clayton(theta)), obs=u)

    u = simulated_rows("child near parent")
    fit = nac.fit_mle(model, u)
    with pytest.raises(FloatingPointError, match="do not enforce nesting"):
        fit.profile(fit.table().index[0])
    with pytest.raises(ValueError, match="nest"):
        nac.posterior_joint(fit, u[:1], num_samples=100)
