"""``fit_mle`` against closed forms, and its word on fits that go wrong."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from numpyro.infer import reparam
from scipy import stats

import numpyro_nac as nac
from numpyro_nac.inference.model.weights import count_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

N = 40
Y = np.random.default_rng(0).normal(3, 2, N)
X = np.random.default_rng(1).normal(size=N)
FLAT = dist.ImproperUniform(constraints.real, (), ())
POSITIVE = dist.ImproperUniform(constraints.positive, (), ())


def normal(y, mean_prior=FLAT, sd_prior=POSITIVE, **site):
    mean, sd = numpyro.sample("mean", mean_prior), numpyro.sample("sd", sd_prior)
    numpyro.deterministic("variance", sd**2)
    with numpyro.plate("row", len(y), **site):
        numpyro.sample("y", dist.Normal(mean, sd), obs=numpyro.subsample(y, 0))


def assert_is_normal_fit(fit, y):
    n, sd = len(y), y.std()
    log_likelihood = stats.norm(y.mean(), sd).logpdf(y).sum()
    assert fit.converged is True
    assert_allclose([fit.params["mean"], fit.params["sd"]], [y.mean(), sd], rtol=1e-5)
    errors = [fit.std_errors["mean"], fit.std_errors["sd"]]
    assert_allclose(errors, sd / np.sqrt([n, 2 * n]), rtol=1e-5)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-8)
    assert fit.aic == pytest.approx(4 - 2 * log_likelihood)
    assert fit.bic == pytest.approx(2 * np.log(n) - 2 * log_likelihood)


@pytest.mark.parametrize(
    "priors",
    [
        pytest.param(lambda: (FLAT, POSITIVE), id="improper", marks=pytest.mark.quick),
        pytest.param(lambda: (dist.Normal(-9, 0.01), dist.LogNormal(5, 0.01)), id="far"),
        pytest.param(lambda: (dist.Normal(0, 1e6).mask(False), dist.Uniform(0, 1e9)), id="vague"),
    ],
)
def test_priors_give_only_supports(priors):
    fit = nac.fit_mle(normal, Y, *priors())
    assert_is_normal_fit(fit, Y)
    assert fit.derived["variance"] == pytest.approx(Y.var(), rel=1e-5)
    assert fit.derived_std_errors["variance"] == pytest.approx(Y.var() * (2 / N) ** 0.5, rel=1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_do_not_matter(unit):
    assert_is_normal_fit(nac.fit_mle(normal, Y * unit), Y * unit)


def test_a_subsampling_plate_gives_all_its_rows():
    assert_is_normal_fit(nac.fit_mle(normal, Y, subsample_size=5), Y)


def test_masks_drop_rows_and_scales_repeat_them():
    counts = np.arange(N) % 3 + 1

    def model():
        mean, sd = (
            numpyro.param("mean", 0.0),
            numpyro.param("sd", 1, constraint=constraints.positive),
        )
        with handlers.mask(mask=X > 0), handlers.scale(scale=counts):
            numpyro.sample("y", dist.Normal(mean, sd), obs=Y)

    assert_is_normal_fit(nac.fit_mle(model), np.repeat(Y, counts * (X > 0)))


def test_factors_are_likelihood_and_a_scalar_one_has_no_n():
    def model(reduce):
        mean, sd = numpyro.sample("mean", FLAT), numpyro.sample("sd", POSITIVE)
        numpyro.factor("y", reduce(dist.Normal(mean, sd).log_prob(Y)))

    assert_is_normal_fit(nac.fit_mle(model, lambda terms: terms), Y)
    summed = nac.fit_mle(model, jnp.sum)
    assert np.isnan(summed.bic)
    assert_is_normal_fit(dataclasses.replace(summed, num_observations=N), Y)


def test_a_support_may_depend_on_another_site():
    def model():
        mean = numpyro.sample("mean", dist.Exponential())
        sd = numpyro.sample("sd", dist.Uniform(0, mean))
        numpyro.sample("y", dist.Normal(mean, sd), obs=Y)

    assert_is_normal_fit(nac.fit_mle(model), Y)


def test_fixed_sites_are_not_parameters():
    fit = nac.fit_mle(handlers.substitute(normal, {"sd": 2.0}), Y, dist.Delta(1.0))
    assert (fit.params, fit.num_params, fit.converged) == ({}, 0, True)
    assert fit.log_likelihood == pytest.approx(stats.norm(1, 2).logpdf(Y).sum())


def test_sites_in_one_plate_share_their_rows():
    def model():
        mean = numpyro.sample("mean", FLAT)
        with numpyro.plate("row", N):
            numpyro.sample("x", dist.Normal(mean), obs=X)
            numpyro.sample("y", dist.Normal(mean), obs=Y)
        numpyro.sample("others", dist.Normal(mean), obs=Y[:7])

    assert nac.fit_mle(model).num_observations == N + 7


@pytest.mark.parametrize("reverse", [False, True])
def test_a_site_inside_scan_has_a_parameter_for_each_step(reverse):
    y = np.sort(np.abs(Y)).reshape(4, 10)[:: -1 if reverse else 1]

    def step(before, values):
        mean = numpyro.sample("mean", dist.Uniform(before, 50.0))
        with numpyro.plate("row", 10, subsample_size=2):
            numpyro.sample("y", dist.Normal(mean), obs=numpyro.subsample(values, 0))
        return mean, None

    def model():
        scan(step, 0.0, y, reverse=reverse)

    fit = nac.fit_mle(model, init_values={"mean": y[:, 0]})
    assert (fit.num_params, fit.num_observations, fit.converged) == (4, N, True)
    assert_allclose(fit.params["mean"], y.mean(axis=1), rtol=1e-6)
    assert_allclose(fit.std_errors["mean"], 10**-0.5, rtol=1e-5)


def test_a_param_inside_scan_is_refused():
    def step(_, y):
        return None, numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0)), obs=y)

    with pytest.raises(ValueError, match="'mean' is declared inside scan"):
        nac.fit_mle(lambda: scan(step, None, Y))


@pytest.mark.slow
def test_a_transformed_prior_gives_the_image_of_its_base():
    affine, half = transforms.AffineTransform, dist.HalfNormal()
    priors = {
        "above": (half, affine(5.0, 1.0)),
        "below": (half, affine(1.0, -2.0)),
        "between": (dist.Beta(2.0, 2.0), [affine(1.0, 1.0), transforms.ExpTransform()]),
        "chain": (dist.Normal(), [transforms.ExpTransform(), affine(4.0, 1.0)]),
        "inside": (half, affine(-1.0, 1.0)),
        "shares": (dist.Dirichlet(np.ones(2)), affine(0.0, 10.0)),
    }

    def model():
        for name, parts in priors.items():
            mean = numpyro.sample(name, dist.TransformedDistribution(*parts).expand([1]))
            numpyro.sample(f"y_{name}", dist.Normal(mean), obs=Y[:, None] - Y.mean() + 2)

    with pytest.warns(UserWarning, match=r"support for above.*below.*between.*chain\[0\], where"):
        fit = nac.fit_mle(model)
    assert fit.num_params == 6
    found = np.concatenate([fit.params[name].ravel() for name in priors])
    assert_allclose(found, [5, 1, np.e, 4, 2, 5, 5], rtol=1e-6)
    assert_allclose(fit.std_errors["inside"], N**-0.5, rtol=1e-5)
    with pytest.raises(ValueError, match=r"'above'\] is not strictly inside"):
        nac.fit_mle(model, init_values={"above": 4.0})


def test_obs_mask_adds_no_parameters():
    seen = X > 0

    def model():
        mean, sd = numpyro.sample("mean", FLAT), numpyro.sample("sd", POSITIVE)
        with numpyro.plate("row", N):
            numpyro.sample("y", dist.Normal(mean, sd), obs=np.where(seen, Y, np.nan), obs_mask=seen)
            numpyro.sample("coin", dist.Bernoulli(1.0), obs=np.ones(N, int), obs_mask=seen)

    fit = nac.fit_mle(model)
    assert_is_normal_fit(fit, Y[seen])
    assert list(fit.params) == ["mean", "sd"]
    np.testing.assert_array_equal(fit.derived["y"], np.where(seen, Y, np.nan))


def test_what_a_masked_array_hides_is_left_out():
    hidden = np.ma.masked_array(np.where(X > 0, Y, -99), X <= 0)
    assert_is_normal_fit(nac.fit_mle(normal, hidden), Y[X > 0])
    with pytest.raises(ValueError, match="hides only part of an event"):
        nac.fit_mle(lambda: numpyro.sample("y", FLAT.expand([N]).to_event(1), obs=hidden))


def test_filled_in_values_that_are_used_are_refused():
    seen = np.arange(N) > 1

    def model(of_x, x):
        slope = numpyro.sample("slope", FLAT)
        x = numpyro.sample("x", of_x.expand([N]), obs=x, obs_mask=seen)
        numpyro.sample("y", dist.Normal(slope * x), obs=Y)

    for of_x, x in (dist.Normal(), X + 3), (dist.Bernoulli(0.5), (X > 0).astype(int)):
        with pytest.raises(ValueError, match=r"'x_unobserved'.*would bias"):
            nac.fit_mle(model, of_x, x)


GRID, COPULA = np.full((5, 4, 2), 0.5), nac.NestedArchimedean(nac.Tree([0, 1]), nac.Independence())


@pytest.mark.parametrize(
    ("fn", "value", "rows"),
    [
        (dist.Normal().expand([N]).to_event(1), Y, N),
        (dist.Normal().expand([N]).mask(X > 0).to_event(1), Y, np.sum(X > 0)),
        (dist.Normal().expand([2]).to_event(1), GRID[0], 4),
        (dist.Normal().expand([4, 2]).to_event(2), GRID[0], 4),
        (COPULA.expand([4]).to_event(1), GRID, 20),
        (COPULA.expand([5, 4]).mask(np.arange(4) > 0).to_event(1).mask(Y[:5] < 4), GRID, 12),
    ],
)
def test_rows_under_to_event_are_rows(fn, value, rows):
    trace = handlers.trace(lambda: numpyro.sample("y", fn, obs=value)).get_trace()
    assert count_rows(trace) == rows


def test_a_simplex_has_one_parameter_less():
    def model(choice):
        shares = numpyro.sample("shares", dist.Dirichlet(np.full(3, 9.0)))
        numpyro.sample("choice", dist.Categorical(shares), obs=choice)

    fit, shares = nac.fit_mle(model, np.repeat([0, 1, 2], [5, 15, 30])), np.array([0.1, 0.3, 0.6])
    assert fit.num_params == 2
    assert_allclose(fit.params["shares"], shares, rtol=1e-5)
    assert_allclose(fit.std_errors["shares"], np.sqrt(shares * (1 - shares) / 50), rtol=1e-5)


def test_nearly_collinear_covariates_are_not_called_singular():
    design = np.stack([np.ones(N), 20_000 + X], axis=-1)

    def model():
        slopes = numpyro.sample("slopes", FLAT.expand([2]))
        numpyro.sample("y", dist.Normal(design @ slopes), obs=Y)

    fit, inverse = nac.fit_mle(model), np.linalg.pinv(design)
    assert_allclose(fit.params["slopes"], inverse @ Y, rtol=1e-4)
    assert_allclose(fit.std_errors["slopes"], np.linalg.norm(inverse, axis=1), rtol=1e-4)


def test_a_covariate_far_from_zero_gives_the_centred_fit():
    counts = np.round(np.exp(1 + X / 2 + Y / 10))

    def model(x):  # the slope's prior guesses a value that overflows the rate
        rate = jnp.exp(numpyro.sample("base", FLAT) + numpyro.sample("slope", dist.Normal(-1)) * x)
        numpyro.sample("y", dist.Gamma(2.0, rate), obs=counts)

    centred, shifted = (nac.fit_mle(model, X + shift) for shift in (0, 1e8))
    assert shifted.converged
    for robust in False, True:
        lines = (fit.table(robust=robust).loc["slope"] for fit in (shifted, centred))
        assert_allclose(*lines, rtol=1e-4)


class ObservedPrior(reparam.Reparam):
    """Keeps the site and its prior, and observes it at the value of a new, flat site."""

    def __call__(self, name, fn, obs):
        return fn, numpyro.sample(f"{name}_free", FLAT)


def angle_model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("angle", dist.VonMises(1.0, 20.0))), obs=y)


@pytest.mark.parametrize("how", [reparam.CircularReparam(), ObservedPrior()])
@pytest.mark.parametrize("in_scan", [False, True])
def test_a_prior_that_a_reparameteriser_makes_a_term_is_refused(how, in_scan):
    turned = handlers.reparam(angle_model, {"angle": how})

    def scanned(y):
        scan(lambda _, row: (None, turned(row)), None, y)

    with pytest.raises(ValueError, match="reparameteriser of site 'angle' turns its prior"):
        nac.fit_mle(scanned if in_scan else turned, X)


def test_a_reparameteriser_that_keeps_the_prior_a_prior_changes_nothing():
    model = handlers.reparam(normal, {"mean": reparam.LocScaleReparam(0.0)})
    fit = nac.fit_mle(model, Y, dist.Normal(-9, 0.5))
    assert fit.derived["mean"] == pytest.approx(Y.mean())


def positive_mean(y):
    normal(y, dist.HalfNormal())


@pytest.mark.quick
def test_a_boundary_is_named_and_has_no_standard_error():
    with pytest.warns(UserWarning, match="boundary of the support for mean, where"):
        fit = nac.fit_mle(positive_mean, -Y)
    sd = np.sqrt(np.mean(Y**2))
    assert fit.converged
    assert 0 < fit.params["mean"] < 1e-7
    assert fit.log_likelihood == pytest.approx(stats.norm(0, sd).logpdf(Y).sum(), abs=1e-6)
    assert np.isnan(fit.std_errors["mean"])
    assert fit.std_errors["sd"] == pytest.approx(sd / np.sqrt(2 * N), rel=1e-5)
    assert "boundary" in fit.summary()


@pytest.mark.parametrize("start", [1e-12, 1e-200])
def test_a_vanishing_gradient_is_not_taken_for_a_boundary(start):
    assert_is_normal_fit(nac.fit_mle(positive_mean, Y, init_values={"mean": start}), Y)


def test_a_saddle_is_left():
    def model():
        a, b = numpyro.sample("a", FLAT), numpyro.sample("b", FLAT)
        numpyro.factor("bumps", 4 * a * b - a**4 - b**4)

    fit = nac.fit_mle(model)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(2)


@pytest.mark.parametrize(
    ("location", "named"),
    [(lambda a, b: a + b, "a, b"), (lambda a, b: a * jnp.exp(b), "a, b"), (lambda a, b: a, "b")],
    ids=["straight ridge", "curved ridge", "unused"],
)
def test_parameters_that_the_data_do_not_determine(location, named):
    def model():
        mean = location(numpyro.sample("a", FLAT), numpyro.sample("b", FLAT))
        numpyro.deterministic("mean", mean)
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", POSITIVE)), obs=Y)

    with pytest.warns(UserWarning, match=f"singular: the data do not determine {named}, so"):
        fit = nac.fit_mle(model)
    assert not fit.converged
    assert np.isnan(fit.std_errors["b"])
    assert fit.std_errors["sd"] == pytest.approx(Y.std() / np.sqrt(2 * N), rel=1e-4)
    assert fit.derived_std_errors["mean"] == pytest.approx(Y.std() / np.sqrt(N), rel=1e-4)


@pytest.mark.parametrize(
    ("x", "y"),
    [(X > 0, (X <= 0) & (Y > 3)), (X > 0, (X > 0) & (Y > 3)), (X + 5, X > 0)],
    ids=["no events if exposed", "no events if not", "separated"],
)
def test_an_infinite_estimate_is_not_convergence(x, y):
    def model():
        logits = numpyro.sample("base", FLAT) + numpyro.sample("effect", FLAT) * x
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y.astype(float))

    with pytest.warns(UserWarning, match="no events"):
        fit = nac.fit_mle(model)
    assert not fit.converged
    assert np.isnan(fit.std_errors["effect"])


def wall():
    top = numpyro.sample("top", dist.LogNormal(3, 1))
    numpyro.factor("y", jnp.where(top > Y.max(), -N * jnp.log(top), -jnp.inf))


@pytest.mark.parametrize(
    "run",
    [
        lambda: nac.fit_mle(normal, Y, max_steps=1),
        lambda: nac.fit_mle(normal, np.ones(3)),
        lambda: nac.fit_mle(wall),
    ],
    ids=["out of steps", "unbounded", "at a wall of -inf"],
)
def test_an_unfinished_search_says_so(run):
    with pytest.warns(UserWarning, match="stopped short of a maximum"):
        fit = run()
    assert not fit.converged
    assert np.isnan(list(fit.std_errors.values())).all()
    assert "NOT converged" in str(fit)


def test_summary():
    assert nac.fit_mle(normal, np.array([1.0, 5.0])).summary().splitlines() == [
        "Maximum likelihood: converged",
        "log-likelihood -4.2242, AIC 12.45, BIC 9.83 (k = 2 parameters, n = 2 rows)",
        "",
        "              estimate  std. error",
        "mean                 3       1.414",
        "sd                   2           1",
        "variance             4           4",
    ]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Y,), {"init_values": {"men": 1}}, "'men', which is not a parameter"),
        ((Y,), {"init_values": {"sd": 0}}, "not strictly inside"),
        ((Y,), {"init_values": {"sd": [1, 2]}}, r"has the shape \(2,\)"),
        ((Y,), {"max_steps": 0}, "whole number"),
        ((Y, dist.Poisson(1.0)), {}, "'mean' is discrete"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        nac.fit_mle(normal, *arguments, **options)


def test_impossible_data_are_refused():
    message = f"'y' has the log density nan in row {len(Y)}"
    with pytest.warns(UserWarning, match="support"), pytest.raises(ValueError, match=message):
        nac.fit_mle(normal, np.append(Y, np.nan))


def test_a_model_without_data_is_refused():
    with pytest.raises(ValueError, match="no observed site"):
        nac.fit_mle(lambda: numpyro.sample("y", FLAT))


def test_a_keyword_that_the_model_also_has_is_refused():
    with pytest.raises(TypeError, match=r"Both fit_mle and the model.*'max_steps'.*partial"):
        nac.fit_mle(lambda y, max_steps=3: normal(y), Y, max_steps=2000)
