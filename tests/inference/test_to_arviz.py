import contextlib
import subprocess
import sys

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from numpyro.infer.svi import SVIRunResult
from scipy.stats import norm

import numpyro_nac as nac
from numpyro_nac import to_arviz

# The fits are too short for ArviZ's liking.
pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")

KEY = jax.random.key(0)
TREE = nac.Tree({"heart": ["mi", "afib"]}, columns=["afib", "htn", "mi"])
TIME = jnp.asarray(np.random.default_rng(0).exponential(size=(30, 3)))
EVENT = jnp.asarray(np.random.default_rng(1).random((30, 3)) < 0.7)
Y = np.linspace(-1.0, 2.0, 12)


@jax.jit
def log_prob(theta, scale):
    return joint(theta, scale, EVENT).log_prob(TIME)


def joint(theta, scale, event):
    return nac.NestedArchimedean(
        TREE, nac.Clayton(theta), dist.Weibull(scale, 1.0), survival=True, right_censored=~event
    )


def copula_model(time, event, batch=None):
    theta = numpyro.sample("theta", nac.nesting_prior(TREE, nac.Clayton))
    numpyro.deterministic("tau", theta / (theta + 2))
    with numpyro.plate("outcome", TREE.dim):
        scale = numpyro.sample("scale", dist.LogNormal())
    with numpyro.plate("patient", len(time), subsample_size=batch):
        time, event = numpyro.subsample(time, 1), numpyro.subsample(event, 1)
        numpyro.sample("time", joint(theta, scale, event), obs=time)


def normal_model(y=None, spread=1.0):
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("row", len(Y)):
        numpyro.sample("y", dist.Normal(mu, spread), obs=y)


def run_mcmc(model, *args, chains=1, extra_fields=(), **kwargs):
    """Several chains are compiled as one program, set-up included, which is much quicker."""
    mcmc = MCMC(
        NUTS(model, max_tree_depth=5),
        num_warmup=60,
        num_samples=70,
        num_chains=chains,
        chain_method=lambda chain: jax.jit(lambda inputs: jax.lax.map(chain, inputs)),
        progress_bar=False,
    )
    mcmc.run(KEY, *args, extra_fields=extra_fields, **kwargs)
    return mcmc


def run_svi(model, *args, guide=None, steps=0, **kwargs):
    svi = SVI(model, guide or autoguide.AutoNormal(model), numpyro.optim.Adam(0.05), Trace_ELBO())
    if steps:
        return svi, svi.run(KEY, steps, *args, progress_bar=False, **kwargs)
    state = svi.init(KEY, *args, **kwargs)
    return svi, SVIRunResult(svi.get_params(state), state, jnp.zeros(0))


def labels(data, name):
    variable = data.posterior[name]
    return {axis: variable[axis].values.tolist() for axis in variable.dims[2:]}


def normal_log_likelihood(data, y=Y, spread=1.0):
    return norm.logpdf(y, data.posterior["mu"].values[..., None], spread)


@pytest.fixture(scope="module")
def mcmc():
    fields = (
        "energy",
        "num_steps",
        "potential_energy",
        "accept_prob",
        "adapt_state.step_size",
        "z_grad",
    )
    return run_mcmc(copula_model, TIME, EVENT, chains=2, extra_fields=fields)


@pytest.fixture(scope="module")
def fits(mcmc):
    # Hiding the data spares the guide's set-up a slow, uncompiled gradient.
    guide = autoguide.AutoNormal(handlers.block(copula_model, hide=["time"]))
    svi = run_svi(copula_model, TIME, EVENT, batch=10, guide=guide, steps=300)
    return {
        "mcmc": to_arviz(mcmc, TIME, event=EVENT),
        "svi": to_arviz(svi, TIME, EVENT, batch=10, num_samples=201),
    }


@pytest.fixture(scope="module")
def normal_mcmc():
    return run_mcmc(normal_model, Y, spread=2.0)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["mcmc", "svi"])
class TestCopulaFit:
    def test_summary_has_named_rows(self, fits, kind):
        rows = [f"{site}[{node}]" for site in ("theta", "tau") for node in TREE.node_names]
        rows += [f"scale[{column}]" for column in TREE.columns]
        assert list(az.summary(fits[kind]).index) == rows

    def test_log_likelihood_is_of_all_rows_in_order_unscaled(self, fits, kind):
        data = fits[kind]
        pointwise = data.log_likelihood["time"]
        assert pointwise.dims == ("chain", "draw", "patient")
        assert pointwise.shape == {"mcmc": (2, 70, 30), "svi": (1, 201, 30)}[kind]
        for at in [(0, 0), (-1, 3), (0, 67), (-1, -1)]:
            theta, scale = (data.posterior[name].values[at] for name in ("theta", "scale"))
            expected = log_prob(theta, scale)
            np.testing.assert_allclose(pointwise.values[at], expected, rtol=1e-9)
        assert data.observed_data["time"].dims == ("patient", "outcome")
        assert tuple(data.observed_data["outcome"].values) == TREE.columns
        np.testing.assert_array_equal(data.observed_data["time"], TIME)

    def test_netcdf_round_trip(self, fits, kind, tmp_path):
        fits[kind].to_netcdf(str(tmp_path / "fit.nc"))
        loaded = az.from_netcdf(str(tmp_path / "fit.nc"))
        assert az.summary(loaded).equals(az.summary(fits[kind]))
        before, after = (az.loo(data, pointwise=True).pareto_k for data in (fits[kind], loaded))
        np.testing.assert_array_equal(before, after)


@pytest.mark.quick
def test_compare_mcmc_with_svi(fits):
    table = az.compare(fits)
    elpd = table["elpd" if "elpd" in table else "elpd_loo"]
    assert elpd["mcmc"] == pytest.approx(elpd["svi"], abs=4)


@pytest.mark.quick
def test_chains_and_sample_stats(mcmc, fits):
    data, fields = fits["mcmc"], mcmc.get_extra_fields(group_by_chain=True)
    for name, draws in mcmc.get_samples(group_by_chain=True).items():
        np.testing.assert_allclose(data.posterior[name], draws)
    stats = data.sample_stats
    assert {"diverging", "energy", "step_size", "acceptance_rate"} <= set(stats.data_vars)
    np.testing.assert_array_equal(stats["lp"], -fields["potential_energy"])
    np.testing.assert_array_equal(stats["tree_depth"], np.log2(fields["num_steps"]) // 1 + 1)


def test_mcmc_without_log_likelihood(normal_mcmc):
    data = to_arviz(normal_mcmc, Y, spread=2.0, log_likelihood=False)
    assert not hasattr(data, "log_likelihood")
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    assert list(to_arviz(normal_mcmc, log_likelihood=False).posterior.data_vars) == ["mu"]


def test_a_forgotten_argument_is_noticed(mcmc, normal_mcmc):
    data = to_arviz(normal_mcmc, Y, spread=2.0)
    np.testing.assert_allclose(data.log_likelihood["y"], normal_log_likelihood(data, spread=2))
    with pytest.raises(ValueError, match=r"not the arguments.*leaves out 'spread'"):
        to_arviz(normal_mcmc, Y)
    with pytest.raises(ValueError, match=r"not the arguments.*\(model, draws\)"):
        to_arviz(normal_mcmc, Y + 1, spread=2.0)
    with pytest.raises(ValueError, match="Site 'y' is not observed"):
        to_arviz(normal_mcmc)
    with pytest.raises(TypeError, match=r"missing a required argument: 'time'.*mcmc\.run"):
        to_arviz(mcmc)


def hand_guide(y):
    numpyro.sample("noise", dist.Normal(), infer={"is_auxiliary": True})
    width = numpyro.param("width", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("mu", dist.Normal(numpyro.param("centre", 0.0), width))


@pytest.mark.parametrize(
    "name", ["AutoNormal", "AutoMultivariateNormal", "AutoLaplaceApproximation", "AutoDelta", None]
)
def test_guides_and_param_sites(name):
    def model(y):
        spread = numpyro.param("spread", 5.0, constraint=dist.constraints.positive)
        numpyro.deterministic("fitted_spread", spread)
        normal_model(y, spread)

    guide = getattr(autoguide, name)(model) if name else hand_guide
    svi, result = run_svi(model, Y, guide=guide, steps=400)
    if name == "AutoDelta":
        with pytest.raises(ValueError, match="same point at every draw"):
            to_arviz((svi, result), Y)
    data = to_arviz((svi, result), Y, log_likelihood=name != "AutoDelta")
    spread = result.params["spread"]
    assert list(data.posterior.data_vars) == ["fitted_spread", "mu"]
    np.testing.assert_allclose(data.posterior["fitted_spread"], spread)
    if name != "AutoDelta":
        np.testing.assert_allclose(data.log_likelihood["y"], normal_log_likelihood(data, Y, spread))
    mu = data.posterior["mu"].values
    assert mu.shape == (1, 1000)
    assert mu.mean() == pytest.approx(0.46, abs=0.25)
    assert mu.std() == pytest.approx(0 if name == "AutoDelta" else 0.27, abs=0.12)


def test_rng_key_and_static_keywords():
    svi = SVI(
        normal_model,
        autoguide.AutoNormal(normal_model),
        numpyro.optim.Adam(0.1),
        Trace_ELBO(),
        spread=3.0,
    )
    fit = svi, svi.run(KEY, 2, Y, progress_bar=False)
    first, again, other = (to_arviz(fit, Y, rng_key=key) for key in (None, None, jax.random.key(1)))
    assert first.posterior["mu"].equals(again.posterior["mu"])
    assert not first.posterior["mu"].equals(other.posterior["mu"])
    np.testing.assert_allclose(first.log_likelihood["y"], normal_log_likelihood(first, spread=3))


def noisy_model(y, share=0.0):
    mu = numpyro.sample("mu", dist.Normal())
    numpyro.deterministic("noise", jax.random.normal(numpyro.prng_key()))
    jitter = numpyro.deterministic("jitter", share * jax.random.normal(numpyro.prng_key(), (12,)))
    numpyro.sample("y", dist.Normal(mu + jitter), obs=y)


@pytest.mark.slow
def test_each_draw_has_random_numbers_of_its_own():
    svi, mcmc = run_svi(noisy_model, Y), run_mcmc(noisy_model, Y)
    for data in (
        to_arviz(svi, Y, num_samples=140),
        to_arviz(mcmc, Y),
        to_arviz(mcmc, Y, log_likelihood=False),
    ):
        noise, mu = (data.posterior[name].values.ravel() for name in ("noise", "mu"))
        assert len(set(noise)) == len(noise)
        assert abs(np.corrcoef(noise, mu)[0, 1]) < 0.4


def test_a_likelihood_with_random_numbers_is_scored_as_the_sampler_saw_it():
    mcmc = run_mcmc(noisy_model, Y, 1.0)
    data, jitter = to_arviz(mcmc, Y, 1.0), mcmc.get_samples()["jitter"][0]
    np.testing.assert_allclose(data.log_likelihood["y"], normal_log_likelihood(data, Y - jitter))


def test_a_scan_and_a_scaled_site_are_replayed_as_sampled():
    def step(_, y):
        z = numpyro.sample("z", dist.Normal())
        numpyro.deterministic("twice", 2 * z)
        with handlers.scale(scale=3.0):
            numpyro.sample("y", dist.Normal(z), obs=y)
        return None, None

    data = to_arviz(run_mcmc(lambda: scan(step, None, Y)))
    np.testing.assert_allclose(data.log_likelihood["y"], 3 * norm.logpdf(Y, data.posterior["z"]))
    assert np.corrcoef(data.posterior["z"].mean(["chain", "draw"]), Y)[0, 1] > 0.9


def test_loo_leaves_out_a_weighted_row_with_its_whole_weight():
    weights = np.array([1.0, 2.0, 0.5] * 4)

    def model():
        mu = numpyro.sample("mu", dist.Normal())
        plate = numpyro.plate("row", 12, subsample_size=4)
        with plate as rows, handlers.scale(scale=jnp.asarray(weights)[rows]):
            numpyro.sample("y", dist.Normal(mu), obs=jnp.asarray(Y)[rows])

    def posterior(w):  # mean and variance
        return w @ Y / (1 + w.sum()), 1 / (1 + w.sum())

    mean, variance = posterior(weights)
    mu = norm.ppf((np.random.default_rng(0).permutation(4000) + 0.5) / 4000, mean, variance**0.5)
    data = to_arviz((model, {"mu": mu}))
    exact = []  # log E[p(y | mu)^w], under the posterior without that row
    for row, w in enumerate(weights):
        mean, variance = posterior(weights * (np.arange(12) != row))
        constant = (1 - w) / 2 * np.log(2 * np.pi) - np.log(w) / 2
        exact.append(constant + norm.logpdf(Y[row], mean, np.sqrt(variance + 1 / w)))
    loo = az.loo(data, pointwise=True)
    np.testing.assert_allclose(
        loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i, exact, atol=0.02
    )


def test_latent_values_are_neither_data_nor_scored():
    def model(has_outcome):
        x = jnp.asarray(Y).at[0].set(numpyro.sample("first", dist.Normal().mask(False)))
        numpyro.sample("x", dist.Normal(), obs=x)
        if has_outcome:
            numpyro.sample("y", dist.Normal(x), obs=Y)

    fit = model, {"first": np.array([0.1, 0.2])}
    with pytest.raises(ValueError, match="site 'x' observes change from draw to draw"):
        to_arviz(fit, False)
    with pytest.warns(UserWarning, match="only the other sites"):
        partly = to_arviz(fit, True)
    assert list(partly.log_likelihood.data_vars) == ["y"]
    for data in partly, to_arviz(fit, False, log_likelihood=False):
        np.testing.assert_array_equal(data.observed_data["x"], [np.nan, *Y[1:]])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:subsample_size")
def test_minibatches_with_local_latents_and_numpy_data():
    def model(y):
        with numpyro.plate("row", len(y), subsample_size=4) as rows:
            z = numpyro.sample("z", dist.Normal())
            numpyro.deterministic("residual", y[rows] - z)
            numpyro.sample("y", dist.Normal(z), obs=y[rows])

    data = to_arviz(run_svi(model, jnp.asarray(Y)), Y, num_samples=5)
    z = data.posterior["z"]
    assert z.dims == data.posterior["residual"].dims == ("chain", "draw", "row")
    np.testing.assert_allclose(data.posterior["residual"], Y - z.values)
    np.testing.assert_allclose(data.log_likelihood["y"], norm.logpdf(Y, z))


@pytest.mark.quick
def test_masked_rows_are_not_observations():
    keep = np.arange(12) % 3 > 0

    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        plate = numpyro.plate("row", 12, subsample_size=6)
        with plate as rows, handlers.mask(mask=jnp.asarray(keep)[rows]):
            numpyro.sample("y", dist.Normal(mu), obs=y[rows])

    y = jnp.where(keep, Y, 1e9)
    data = to_arviz(run_svi(model, y), y, coords={"row": np.arange(100, 112)})
    np.testing.assert_allclose(data.log_likelihood["y"], normal_log_likelihood(data, Y[keep]))
    np.testing.assert_array_equal(data.log_likelihood["row"], np.arange(100, 112)[keep])
    np.testing.assert_array_equal(data.observed_data["y"], Y[keep])
    assert az.loo(data).n_data_points == 8


@pytest.mark.filterwarnings("ignore:.*requires ndarray")  # NumPyro asks JAX for a list's shape
@pytest.mark.parametrize("container", [None, np.ma.array, list])
def test_wholly_missing_rows_are_not_observations(container):
    missing = np.array([[0, 0, 0], [1, 1, 1], [1, 0, 0], [0, 0, 1]], bool)
    value, masks = np.where(missing, np.nan, 0.4), {"missing": missing}
    if container:
        value, masks = container(np.ma.masked_array(np.full((4, 3), 0.4), missing)), {}

    def model():
        theta = numpyro.sample("theta", nac.nesting_prior(TREE, nac.Clayton))
        copula = nac.NestedArchimedean(TREE, nac.Clayton(theta), **masks)
        with numpyro.plate("row", 4):
            numpyro.sample("u", copula, obs=value)

    def guide():
        numpyro.sample("theta", nac.nesting_prior(TREE, nac.Clayton))

    data = to_arviz(run_svi(model, guide=guide), num_samples=200)
    assert data.log_likelihood["row"].values.tolist() == [0, 2, 3]
    assert az.loo(data).n_data_points == 3
    np.testing.assert_array_equal(np.isnan(data.observed_data["u"]), missing[[0, 2, 3]])


def test_sites_with_different_masks():
    grid = Y.reshape(4, 3)

    def model():
        normal = dist.Normal(numpyro.sample("mu", dist.Normal()))
        numpyro.sample("grid", normal.mask(grid > 0), obs=grid)
        numpyro.sample("sums", normal.mask(grid > 0).to_event(1), obs=grid)
        with numpyro.plate("row", 12):
            numpyro.sample("high", normal.mask(Y > 0), obs=Y)
            numpyro.sample("all", normal, obs=Y)
            numpyro.sample("none", normal.mask(False), obs=Y)
            numpyro.sample("flat", dist.Uniform(), obs=np.full(12, 0.5))

    data = to_arviz(run_svi(model), num_samples=5)
    sizes = {name: x.shape[2:] for name, x in data.log_likelihood.data_vars.items()}
    assert sizes == {"grid": (8,), "sums": (3,), "high": (8,), "all": (12,), "flat": (12,)}
    for name in ("grid", "high"):
        np.testing.assert_allclose(data.log_likelihood[name], normal_log_likelihood(data, Y[Y > 0]))
        np.testing.assert_array_equal(data.observed_data[name], Y[Y > 0])


def test_factors():
    def model(kind):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.factor("penalty", -(mu**2))
        with numpyro.plate("row", 12):
            if kind != "factor":
                numpyro.sample("y", dist.Normal(mu), obs=Y)
            if kind != "sample":
                numpyro.factor("term", dist.Normal(mu).log_prob(Y))

    for kind, name in [("sample", "y"), ("factor", "term")]:
        data = to_arviz(run_svi(model, kind), kind)
        assert data.log_likelihood[name].dims == ("chain", "draw", "row")
        np.testing.assert_allclose(data.log_likelihood[name], normal_log_likelihood(data))
        assert az.loo(data).n_data_points == 12


def test_a_factor_for_the_censored_rows_is_part_of_their_likelihood():
    is_event = Y < 1

    def model(plate):
        normal = dist.Normal(numpyro.sample("mu", dist.Normal()))
        with numpyro.plate("group", 3):
            numpyro.factor("penalty", -(numpyro.sample("effect", dist.Normal()) ** 2))
        with numpyro.plate("row", 12):
            numpyro.sample("y", normal.mask(is_event), obs=Y)
        with plate:
            numpyro.factor("censored", jnp.where(is_event, 0.0, jnp.log1p(-normal.cdf(Y))))

    mu = np.array([0.1, 0.7])
    fit = model, {"mu": mu, "effect": np.ones((2, 3))}
    expected = np.where(is_event, norm.logpdf(Y, mu[:, None]), norm.logsf(Y, mu[:, None]))
    data = to_arviz(fit, numpyro.plate("row", 12))
    np.testing.assert_allclose(data.log_likelihood["y"][0], expected)
    for elsewhere in numpyro.plate("other", 12), contextlib.nullcontext():
        with pytest.raises(ValueError, match="Factor 'censored' has several terms"):
            to_arviz(fit, elsewhere)


def test_priors_and_named_plates_are_labelled_when_sizes_tie():
    square = nac.Tree({"pair": ["a", "b"]}, columns=["a", "b"])

    def model():
        with numpyro.plate("arm", 2):
            numpyro.sample("theta", nac.nesting_prior(square, nac.Clayton))
        with numpyro.plate("outcome", 2):
            numpyro.sample("scale", dist.LogNormal())

    data = to_arviz(run_svi(model), num_samples=2)
    assert labels(data, "theta") == {"arm": [0, 1], "node": ["root", "pair"]}
    assert labels(data, "scale") == {"outcome": ["a", "b"]}


@pytest.mark.quick
def test_awkward_site_names(tmp_path):
    def model():
        numpyro.sample("node", dist.Normal().expand([2]))
        numpyro.sample("draw", dist.Normal())
        with handlers.scope(prefix="a"), numpyro.plate("outcome", 3):
            scale = numpyro.sample("scale", dist.LogNormal())
        numpyro.sample("outcome", dist.Exponential(scale).to_event(1), obs=TIME)

    dims = {"node": ["node"], "outcome": ["outcome_dim_0", "outcome"]}
    to_arviz(run_svi(model), tree=TREE, dims=dims).to_netcdf(str(tmp_path / "fit.nc"))
    data = az.from_netcdf(str(tmp_path / "fit.nc"))
    assert {"node[heart]", "draw_", "a.scale[mi]"} <= set(az.summary(data).index)
    assert data.observed_data["outcome"].dims == ("outcome_dim_0", "outcome_")
    assert az.loo(data).n_data_points == 30


def test_plain_draws_are_one_chain():
    def model(y):
        spread = numpyro.param("spread", 5.0)
        numpyro.deterministic("variance", spread**2)
        normal_model(y, spread)

    draws = {"mu": np.linspace(0, 1, 70), "spread": np.linspace(1, 2, 70)}
    data = to_arviz((model, draws | {"variance": np.zeros(70)}), Y)
    np.testing.assert_array_equal(data.posterior["mu"], draws["mu"][None])
    np.testing.assert_allclose(data.posterior["variance"], draws["spread"][None] ** 2)
    expected = normal_log_likelihood(data, spread=draws["spread"][:, None])
    np.testing.assert_allclose(data.log_likelihood["y"], expected)
    with pytest.raises(ValueError, match="one leading axis"):
        to_arviz((normal_model, {"mu": np.zeros((2, 12))}), Y)
    with pytest.raises(ValueError, match="Leave it out"):
        to_arviz((model, draws), Y, num_samples=5)


def test_a_maximum_of_the_likelihood_is_no_posterior():
    with pytest.raises(TypeError, match="fit_mle is one point"):
        to_arviz(nac.fit_mle(normal_model, Y), Y)


def test_a_wrong_fit_is_explained():
    svi, result = run_svi(normal_model, Y)
    for fit in (result, svi, (result, svi), (svi, result.params), None):
        with pytest.raises(TypeError, match=r"or the pair \(svi, result\)"):
            to_arviz(fit, Y)
    unrun = MCMC(NUTS(normal_model), num_warmup=2, num_samples=2, progress_bar=False)
    with pytest.raises(ValueError, match="no draws yet"):
        to_arviz(unrun, Y)
    unrun.warmup(KEY, Y)
    with pytest.raises(ValueError, match="no draws yet"):
        to_arviz(unrun, Y)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_samples": 5}, ValueError, "an MCMC keeps all of its own"),
        ({"tree": [0, 1]}, TypeError, "Tree"),
        ({"spraed": 2.0}, TypeError, "unexpected keyword argument 'spraed'"),
        ({"dims": {"nu": []}}, ValueError, "'nu', which is not a site"),
        ({"dims": {"y": ["a", "b"]}}, ValueError, r"has shape \(12,\)"),
        ({"coords": {"row": [1, 2]}}, ValueError, "that axis has length 12"),
    ],
)
def test_wrong_options_are_explained(normal_mcmc, options, error, message):
    with pytest.raises(error, match=message):
        to_arviz(normal_mcmc, Y, log_likelihood=False, **options)


def test_a_keyword_that_both_take_is_refused():
    def model(y, coords=0.0):
        normal_model(y + coords)

    with pytest.raises(TypeError, match="Both to_arviz and the model have an argument named"):
        to_arviz(run_svi(model, Y), Y, coords=1.0)


@pytest.mark.slow
def test_importing_leaves_arviz_alone():
    code = "import sys, numpyro_nac; sys.exit('arviz' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
