"""A fit's covariance and table, against closed forms."""

import copy
import dataclasses
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from pandas.testing import assert_frame_equal
from scipy import special, stats

import numpyro_nac as nac
from numpyro_nac.inference.mle import normal_draws
from numpyro_nac.inference.mle.supports import entry_bounds

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

N, Z, INF = 40, stats.norm.ppf(0.975), np.inf
RNG = np.random.default_rng(0)
X = RNG.normal(size=N)
Y = 1 + 0.5 * X + (0.3 + np.abs(X)) * RNG.normal(size=N)  # so the sandwich differs
DESIGN = np.column_stack([np.ones(N), X])
FLAT = dist.ImproperUniform(constraints.real, (), ())


def regression(y, link):
    slopes = numpyro.sample("slopes", FLAT.expand([2]))
    sd = numpyro.param("sd", 1.0, constraint=constraints.positive)
    numpyro.deterministic("ratio", link(slopes[1]))
    numpyro.deterministic("share", jax.nn.sigmoid(4 * (slopes[0] + slopes[1])))
    mean = numpyro.deterministic("mean", DESIGN @ slopes)
    with numpyro.plate("row", N):
        numpyro.sample("y", dist.Normal(mean, sd), obs=y)


def regression_covariance(robust):
    slopes = np.linalg.lstsq(DESIGN, Y)[0]
    residuals = Y - DESIGN @ slopes
    sd, bread = residuals.std(), np.zeros((3, 3))
    bread[:2, :2], bread[2, 2] = sd**2 * np.linalg.inv(DESIGN.T @ DESIGN), sd**2 / (2 * N)
    scores = np.column_stack([DESIGN * residuals[:, None] / sd**2, residuals**2 / sd**3 - 1 / sd])
    return bread @ scores.T @ scores @ bread if robust else bread


@pytest.fixture(scope="module")
def fit():
    y, links, doses = Y.copy(), [jnp.exp], np.full(N, 1 / N)
    found = nac.fit_mle(regression, y, lambda x: links[0](jnp.sum(x * doses)))
    y[:], links[0], doses[:] = 0, jnp.sin, 1  # what happens afterwards must not matter
    return found


@pytest.mark.quick
@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("level", [0.95, 0.6])
def test_a_regression(fit, robust, level):
    covariance, z = regression_covariance(robust), stats.norm.ppf((1 + level) / 2)
    assert_allclose(fit.covariance(robust), covariance, rtol=1e-5, atol=1e-8)
    table = fit.table(level, robust)
    assert list(table.columns) == ["estimate", "std_error", "lower", "upper"]
    assert list(table.index) == [line.split()[0] for line in fit.summary().splitlines()[4:]]
    (a, b), sd, errors = fit.params["slopes"], fit.params["sd"], np.diag(covariance) ** 0.5
    sides, limits = np.array([-z, z]), table[["lower", "upper"]]
    assert_allclose(table["estimate"], [a, b, sd, np.exp(b), special.expit(4 * (a + b))])
    assert_allclose(table["std_error"][:4], [*errors, np.exp(b) * errors[1]], rtol=1e-5)
    assert_allclose(limits.loc["slopes[1]"], b + sides * errors[1], rtol=1e-5)
    assert_allclose(limits.loc["sd"], sd * np.exp(sides * errors[2] / sd), rtol=1e-5)
    # The draws' quantiles, in standard errors of what each site is a monotone function of.
    assert_allclose((np.log(limits.loc["ratio"]) - b) / errors[1], sides, atol=0.02)
    total = special.logit(limits.loc["share"]) / 4
    assert_allclose((total - a - b) / covariance[:2, :2].sum() ** 0.5, sides, atol=0.02)


def test_normal_draws_of_the_parameters(fit):
    draws = normal_draws(fit, (None, jnp.exp), {}, 20_000, jax.random.key(0))
    sd = fit.params["sd"]
    free = np.column_stack([draws["slopes"] - fit.params["slopes"], sd * np.log(draws["sd"] / sd)])
    whitened = np.linalg.solve(np.linalg.cholesky(regression_covariance(False)), free.T)
    assert_allclose(whitened @ whitened.T / len(free), np.eye(3), atol=0.04)


def test_copies_and_pickles_keep_the_table_and_no_data():
    fit = nac.fit_mle(regression, Y, lambda x: jnp.log(x))  # an argument that does not pickle
    content = pickle.dumps(fit)
    assert Y.tobytes() not in content
    with pytest.warns(UserWarning, match="no interval for ratio: it is NaN at some plausible"):
        tables = [
            other.table(robust=True)
            for other in (fit, pickle.loads(content), copy.deepcopy(fit), dataclasses.replace(fit))
        ]
    assert np.isnan(tables[0]["lower"]).tolist() == [False, False, False, True, False]
    for table in tables[1:]:
        assert_frame_equal(table, tables[0], check_exact=True)


def test_a_fit_does_not_keep_the_search_alive():
    def link(x):
        return x

    fit, reference = nac.fit_mle(regression, Y, link), weakref.ref(link)
    fit = dataclasses.replace(fit, _call=None)  # which keeps the link, to predict with it
    del link
    gc.collect()
    assert reference() is None
    with jax.enable_x64(False):
        table = fit.table()
    assert_allclose(table.loc["ratio"], table.loc["slopes[1]"], atol=0.005)


def test_a_fit_from_the_first_release_says_what_it_lacks(fit):
    old = copy.copy(fit)
    del vars(old)["_uncertainty"]
    old = pickle.loads(pickle.dumps(old))
    assert old.summary() == fit.summary()
    for method in old.table, old.covariance:
        with pytest.raises(ValueError, match=r"earlier release.*fit again"):
            method()


def test_bad_arguments(fit):
    for level in 95, 0, 1, np.nan, True, "0.95":
        with pytest.raises(ValueError, match="between 0 and 1"):
            fit.table(level)
    with pytest.raises(TypeError, match="robust is 'HC1'"):
        fit.covariance("HC1")
    with pytest.raises(ValueError, match="'counts' or 'sampling'"):
        fit.table(weights=np.ones(N))
    with pytest.raises(ValueError, match="no line 'slope'"):
        fit.profile("slope")
    with pytest.warns(UserWarning, match="ratio, share: the draws do not reach"):
        assert fit.table(1 - 1e-9)["upper"].notna().tolist() == [True] * 3 + [False] * 2


@pytest.mark.slow
def test_each_interval_is_on_the_scale_of_its_bounds():
    tree, shares = nac.Tree([0, [1, 2, 3]]), np.array([0.1, 0.3, 0.6])
    below = dist.TransformedDistribution(dist.HalfNormal(), transforms.AffineTransform(3.0, -2.0))
    noise = np.tile(X - X.mean(), 4)  # so that every bound is over six standard errors away

    def observe(name, prior, truth):
        value = numpyro.sample(name, prior)
        numpyro.sample(f"y_{name}", dist.Normal(value[..., None]), obs=np.add.outer(truth, noise))
        return value

    def model():
        observe("between", dist.Uniform(1.0, 3.0), 1.5)
        top = observe("below", below, 2.5)
        observe("moving", dist.Uniform(0.0, top), 2.0)
        observe("theta", nac.nesting_prior(tree, nac.Gumbel), [1.5, 2.5])
        edge = observe("edge", dist.HalfNormal(), -1.0)
        numpyro.deterministic("beyond", edge + top)
        found = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        numpyro.sample("choice", dist.Categorical(found), obs=np.repeat([0, 1, 2], [5, 15, 30]))

    with pytest.warns(UserWarning, match="boundary of the support for edge"):
        fit = nac.fit_mle(model)
    step = np.array([-Z, Z]) / np.sqrt(len(noise))
    logits = special.logit(shares) + np.outer([-Z, Z], (50 * shares * (1 - shares)) ** -0.5)
    expected = [
        1 + 2 * special.expit(special.logit(0.25) + step / (2 * 0.25 * 0.75)),
        3 - 0.5 * np.exp(-step / 0.5),
        2 * np.exp(step / 2),
        1 + 0.5 * np.exp(step / 0.5),
        1 + 1.5 * np.exp(step / 1.5),
        [0, np.sqrt(1 + step[1] ** 2) - 1],  # where the likelihood has fallen enough from its edge
        *special.expit(logits).T,
    ]
    table = fit.table()
    assert_allclose(table[["lower", "upper"]][:9], expected, rtol=1e-4)
    assert_allclose(table.loc["beyond"][2:], 2.5 + step, rtol=1e-4)
    for robust, variance in (False, 1.0), (True, noise.var()):
        covariance = np.diag(np.full(9, variance / len(noise)))
        covariance[6:, 6:] = (np.diag(shares) - np.outer(shares, shares)) / 50
        covariance[5], covariance[:, 5] = np.nan, np.nan
        assert_allclose(fit.covariance(robust), covariance, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("support", "shape", "low", "high"),
    [
        (constraints.ordered_vector, (2,), -INF, INF),
        (constraints.positive_ordered_vector, (2,), 0, INF),
        (constraints.independent(constraints.less_than(np.array([1, 2])), 1), (2,), -INF, [1, 2]),
        (constraints.corr_cholesky, (2, 2), [[0, -1], [-1, 0]], 1),
        (constraints.positive_definite, (2, 2), [[0, -INF], [-INF, 0]], INF),
        (nac.nesting_prior(nac.Tree([0, [1, 2]]), nac.BB1).support, (2, 2), [0, 1], INF),
        (nac.nesting_prior(nac.Tree([0, [1, 2]]), nac.AMH).support, (2,), 0, 1),
    ],
)
def test_the_bounds_of_joint_supports(support, shape, low, high):
    found = entry_bounds({"type": "param", "kwargs": {"constraint": support}}, shape)
    assert_allclose(found, np.stack(np.broadcast_arrays(low, high, np.zeros(shape))[:2], axis=-1))


def test_the_sandwich_knows_which_terms_share_a_row():
    counts, weights, pairs = np.arange(N) % 3, np.linspace(0.5, 2, N), np.column_stack([Y, Y + X])

    def model():
        means = iter(numpyro.sample("means", FLAT.expand([7])))
        with numpyro.plate("patient", N):
            shared = next(means)
            numpyro.sample("first", dist.Normal(shared), obs=pairs[:, 0])
            numpyro.factor("second", -((pairs[:, 1] - shared) ** 2) / 2)
        numpyro.sample("pairs", dist.Normal(next(means)).expand([N, 2]).to_event(2), obs=pairs)
        numpyro.sample("all", dist.Normal(next(means)).expand([N]).to_event(1), obs=Y)
        with handlers.scale(scale=counts + 1), handlers.mask(mask=X > 0):
            numpyro.sample("repeated", dist.Normal(next(means)), obs=Y)
        with handlers.scale(scale=weights):
            numpyro.sample("weighted", dist.Normal(next(means)), obs=Y)
        with handlers.scale(scale=counts + 1), numpyro.plate("pair", N):
            numpyro.sample("both", dist.Normal(next(means)).expand([2]).to_event(1), obs=pairs)
        steps = dist.Normal(next(means)).expand([2]).to_event(1)
        scan(lambda _, pair: (None, numpyro.sample("steps", steps, obs=pair)), None, pairs)
        numpyro.factor("constant", 1.0)

    def of_mean(y):
        return y.var() / len(y)

    def of_weighted_mean(y, w):
        return np.sum((w * (y - np.average(y, weights=w))) ** 2) / w.sum() ** 2

    by_patient, centred = pairs.mean(axis=1), Y - np.average(Y, weights=weights)
    expected = [
        of_mean(by_patient),
        of_mean(by_patient),
        of_mean(Y),
        of_mean(np.repeat(Y, (counts + 1) * (X > 0))),
        np.sum(weights * centred**2) / weights.sum() ** 2,
        of_mean(np.repeat(by_patient, counts + 1)),
        of_mean(by_patient),
    ]
    fit = nac.fit_mle(model)
    assert_allclose(fit.covariance(True, "counts"), np.diag(expected), rtol=1e-6, atol=1e-10)
    expected[3:6] = [
        of_weighted_mean(Y, (counts + 1) * (X > 0)),
        of_weighted_mean(Y, weights),
        of_weighted_mean(by_patient, counts + 1),
    ]
    assert_allclose(fit.covariance(True), np.diag(expected), rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize(
    ("observe", "message"),
    [
        (lambda mean: numpyro.factor("y", -jnp.sum((Y - mean) ** 2) / 2), "factor 'y' does not"),
        (
            lambda mean: numpyro.sample("y", dist.MultivariateNormal(mean, np.eye(N)), obs=Y),
            "has only one",
        ),
    ],
)
def test_a_likelihood_without_rows_has_no_sandwich(observe, message):
    fit = nac.fit_mle(lambda: observe(numpyro.sample("mean", FLAT)))
    assert_allclose(fit.covariance(), [[1 / N]])
    with pytest.raises(ValueError, match=message):
        fit.table(robust=True)


def test_an_unfinished_search_has_no_intervals():
    with pytest.warns(UserWarning, match="stopped short"):
        fit = nac.fit_mle(regression, Y, jnp.exp, max_steps=1)
    assert fit.table(robust=True).notna().sum().tolist() == [5, 0, 0, 0]
    assert np.isnan(fit.covariance()).sum() == 9
    with pytest.raises(ValueError, match="not converged"):
        normal_draws(fit, (Y, jnp.exp), {}, 1, jax.random.key(0))
