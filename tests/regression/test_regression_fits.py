"""``Regression`` under each method, against other packages and against itself in new units."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpyro import handlers, optim
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from numpyro.infer.util import log_density, potential_energy
from regression_tables import LONG, OTHERS, TIMES, every_margin, eyes, patients

import numpyro_nac as nac

# On every_margin(): the coefficient of x and its standard error, the same for group, and the
# log-likelihood. The first three are lifelines 0.30.3's AFT models, the Weibull's converted to
# hazard ratios. The rest are statsmodels 0.15.0's: the next two are Poisson models of the time at
# risk, and the normal's errors have no correction for degrees of freedom.
PEERS = {
    "weibull": (0.0607945, 0.0078254, -0.674616, 0.143445, -538.24522),
    "lognormal": (-0.0528968, 0.0080508, 0.654941, 0.147536, -511.13502),
    "loglogistic": (-0.0378602, 0.0066379, 0.570330, 0.121869, -543.77938),
    "exponential": (0.0460908, 0.0078162, -0.515410, 0.144116, -554.96553),
    "piecewise": (0.0495982, 0.0081101, -0.628482, 0.150596, -517.37236),
    "normal": (0.8772961, 0.1293051, -8.573629, 2.441744, -1340.96744),
    "student": (0.0358397, 0.0079223, -0.605048, 0.149964, -514.87456),
    "bernoulli": (0.0395759, 0.0131614, -0.354487, 0.241291, -195.77541),
    "ordinal": (0.0345391, 0.0114086, -0.778412, 0.213892, -390.81976),
    "poisson": (0.0426061, 0.0045822, -0.515733, 0.089977, -478.30357),
    "negative_binomial": (0.0417837, 0.0064506, -0.429790, 0.123364, -529.02540),
}


def figures(table):
    return table[["estimate", "std_error"]].to_numpy().ravel()


def energy(model, seed=0):
    """The potential energy at a random point of the unconstrained scale."""
    trace = handlers.trace(handlers.seed(model.description.specification.sample_parameters, 0))
    rng = np.random.default_rng(seed)
    point = {}
    for name, site in trace.get_trace().items():
        if site["type"] == "sample":
            shape = dist.biject_to(site["fn"].support).inverse_shape(site["value"].shape)
            point[name] = rng.normal(0, 0.3, shape)
    return float(jax.jit(lambda point: potential_energy(model, (), {}, point))(point))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "log_likelihood", "effect", "shape", "scale", "theta", "error"),
    [
        pytest.param(
            *(nac.Clayton, -829.603454, -0.780953, 0.812217, 69.3165, 0.895838, 0.3115),
            marks=pytest.mark.quick,
        ),
        (nac.Gumbel, -829.545182, -0.766275, 0.792641, 71.0052, 1.256122, 0.0903),
    ],
)
def test_retinopathy_is_as_in_copulacenr(
    family, log_likelihood, effect, shape, scale, theta, error
):
    model = nac.Regression(
        eyes(), "trt", cluster="id", time="time", event="event", margin="weibull", family=family
    )
    fit = nac.fit_mle(model)
    (line,) = fit.coefficients().itertuples()
    assert (line.term, line.outcome, fit.num_params) == ("trt", "all", 4)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-6)
    found = [line.estimate, fit.params["shape"], fit.params["theta"][0]]
    assert found == pytest.approx([effect, shape, theta], abs=2e-5)
    assert fit.std_errors["theta"][0] == pytest.approx(error, abs=1e-4)
    at_scale = fit.predict(pd.DataFrame({"id": [1], "trt": [0]}), scale)
    assert at_scale["estimate"].item() == pytest.approx(np.exp(-1), abs=1e-5)


@pytest.mark.slow
def test_every_margin_agrees_with_lifelines_or_statsmodels():
    model = nac.Regression(
        every_margin(),
        "x + group",
        value="{}_value",
        event="{}_seen",
        margin={name: name for name in TIMES + OTHERS},
        family=nac.Independence,
    )
    fit = nac.fit_mle(model)
    table = fit.coefficients()
    assert fit.converged
    assert list(table) == ["term", "outcome", "estimate", "std_error", "lower", "upper", "p_value"]
    assert table["term"].tolist() == ["x", "group[T.b]"] * len(PEERS)
    for name, peer in PEERS.items():
        assert figures(table[table["outcome"] == name]) == pytest.approx(peer[:4], rel=1e-4)
    assert fit.log_likelihood == pytest.approx(sum(x[4] for x in PEERS.values()), abs=1e-4)


@pytest.mark.slow
def test_a_spline_is_close_to_cox_and_has_no_parameter_that_only_smooths():
    table = every_margin()
    model = nac.Regression(table, "x + group", time={"t": "weibull_value"}, event="weibull_seen")
    fit = nac.fit_mle(model)
    assert (fit.converged, fit.num_params) == (True, 9)
    cox = [0.0587043, 0.0078739, -0.662129, 0.144086]  # lifelines' CoxPHFitter
    assert figures(fit.coefficients()) == pytest.approx(cox, rel=0.03)


def test_whole_weights_are_sampling_weights():
    table = every_margin().assign(w=np.random.RandomState(2).randint(1, 5, 300))
    model = nac.Regression(
        table, "x + group", value={"y": "poisson_value"}, margin="poisson", weights="w"
    )
    fit = nac.fit_mle(model)
    peer = [0.0449378, 0.0052372, -0.494896, 0.098411]  # statsmodels' GLM, with HC0 errors
    assert figures(fit.coefficients()) == pytest.approx(peer, rel=1e-4)
    plain, ratios = fit.coefficients(0.9), fit.coefficients(0.9, exponentiate=True)
    np.testing.assert_allclose(plain["upper"], plain["estimate"] + 1.6448536 * plain["std_error"])
    for column in "estimate", "lower", "upper":
        np.testing.assert_allclose(ratios[column], np.exp(plain[column]))
    assert plain["p_value"][1] == pytest.approx(4.93e-7, rel=0.01)


@pytest.mark.parametrize("margin", ["spline", "weibull", "loglogistic", "student"])
def test_units_change_nothing_that_a_sampler_sees(margin):
    table = patients(40)
    other = table.assign(time=table.time * 365, age=table.age * 1e6 + 1e9, dose=table.dose / 1e4)
    first, second = (
        nac.Regression(x, "age + arm + dose", margin=margin, dependence="age", **LONG)
        for x in (table, pl.from_pandas(other))
    )
    jacobian = table.event.sum() * np.log(365)
    assert energy(second) - energy(first) == pytest.approx(jacobian, abs=1e-7)


def test_the_prior_stays_weak_for_a_main_effect_at_a_distant_origin():
    table = patients().assign(year=lambda x: 2000 + x.age / 10, b=lambda x: x.arm == "b")
    model = nac.Regression(table, "year * b", margin="exponential", shared=True, **LONG)
    prior = handlers.trace(handlers.seed(model.description.specification.sample_parameters, 0))
    # If the effect of b changes by 0.5 a year, then in the year 0 it is about 1,000.
    density = prior.get_trace()["b"]["fn"].log_prob
    assert density(0.0) - density(1000.0) < 0.5


@pytest.mark.slow
def test_the_model_is_the_one_written_by_hand():
    table = patients(30).drop(index=[3, 8])
    table = table.assign(upper=np.where(table.event, table.time + 1, np.inf), entry=table.time / 4)
    keywords = {
        "id": "id",
        "outcome": "outcome",
        "time": "time",
        "upper": "upper",
        "entry": "entry",
    }
    model = nac.Regression(
        table,
        {"death": "age + dose", "relapse": "age + arm"},
        margin={"death": "exponential", "relapse": "piecewise"},
        shared=["age"],
        dependence="age",
        family=nac.Gumbel,
        **keywords,
    )
    breaks = model.description.specification.baselines[1].points
    values = {
        "age": 0.02,
        "dose[death]": 0.3,
        "arm[T.b][relapse]": -0.4,
        "arm[T.c][relapse]": 0.1,
        "rate[death]": 0.1,
        "rates[relapse]": np.linspace(0.1, 0.3, len(breaks) + 1),
        "dependence": np.array([-0.5]),
        "dependence:age": np.array([0.05]),
    }

    def by_id(name, outcome):
        column = table[table.outcome == outcome].set_index("id")[name].reindex(range(30))
        return (column - column.mean()).fillna(0).to_numpy(float)

    table = table.assign(b=table.arm == "b", c=table.arm == "c")
    age = table.groupby("id").age.first().to_numpy()
    age = age - age.mean()
    everyone = patients(30).groupby("id").arm.first()
    has_relapse = np.isin(range(30), table.id[table.outcome == "relapse"])
    b, c = (((everyone == x) - (everyone[has_relapse] == x).mean()).to_numpy() for x in "bc")
    margins = [
        dist.Exponential(0.1 * np.exp(0.02 * age + 0.3 * by_id("dose", "death"))),
        nac.ProportionalHazards(
            nac.PiecewiseExponential(breaks, values["rates[relapse]"]),
            0.02 * age - 0.4 * b + 0.1 * c,
        ),
    ]
    data = nac.from_frame(table, **keywords)
    generator = nac.Gumbel(1 + np.exp(-0.5 + 0.05 * age)[:, None])
    joint = nac.NestedArchimedean(model.tree, generator, margins, survival=True, **data.masks)
    likelihood = handlers.block(handlers.substitute(model, values), lambda x: x["name"] != "obs")
    found = jax.jit(lambda: log_density(likelihood, (), {}, {})[0])()
    assert found == pytest.approx(float(jax.jit(joint.log_prob)(data.value).sum()), abs=1e-9)


def test_priors_are_in_the_datas_units_and_fit_mle_ignores_them():
    priors = {"age": dist.Normal(0, 1e-3), "theta": dist.Delta(2.0), "rate": dist.Uniform(0, 1)}
    model = nac.Regression(patients(), "age", margin="exponential", priors=priors, **LONG)
    assert "age    Normal(loc=0, scale=0.001)" in str(model)
    fit = nac.fit_mle(model)
    assert fit.num_params == 4
    assert fit.coefficients()["estimate"].min() > 0.01
    assert fit.derived["tau"] == pytest.approx([0.5])


@pytest.mark.slow
def test_nuts_and_svi_agree_with_maximum_likelihood():
    table = patients(300).assign(age=lambda x: x.age * 365)
    model = nac.Regression(table, "age + arm", margin="weibull", **LONG)
    new = table[["id", "age", "arm"]].head(1)
    mle = nac.fit_mle(model)
    expected, curves = mle.coefficients(), mle.predict(new, [2, 8])
    for method in nac.fit_nuts, nac.fit_svi:
        fit = method(model, num_samples=400, progress_bar=False)
        found = fit.coefficients()
        assert fit.converged
        assert list(found) == list(expected)[:-1]
        assert (abs(found["estimate"] - expected["estimate"]) < 0.3 * expected["std_error"]).all()
        np.testing.assert_allclose(found["std_error"], expected["std_error"], rtol=0.2)
        pd.testing.assert_frame_equal(fit.predict(new, [2, 8]), curves, atol=0.02)


@pytest.mark.slow
def test_numpyros_own_drivers_need_no_starting_values():
    table = patients(300).assign(age=lambda x: x.age * 1e6, time=lambda x: x.time * 1e5)
    model = nac.Regression(table, "age", margin="exponential", shared=["age"], **LONG)
    mcmc = MCMC(NUTS(model), num_warmup=150, num_samples=150, progress_bar=False)
    mcmc.run(jax.random.key(0))
    guide = autoguide.AutoNormal(model)
    svi = SVI(model, guide, optim.Adam(0.03), Trace_ELBO())
    medians = guide.median(svi.run(jax.random.key(0), 600, progress_bar=False).params)
    assert mcmc.get_samples()["age"].mean() == pytest.approx(0.03e-6, abs=0.012e-6)
    assert medians["age"] == pytest.approx(0.03e-6, abs=0.012e-6)


@pytest.mark.parametrize(
    ("options", "site", "shape"),
    [
        ({"family": nac.BB1}, "theta", (2, 2)),
        ({"family": nac.BB1, "dependence": "age"}, "dependence:age", (3,)),
        ({"family": nac.NeuralFamily}, "network", (22,)),
        ({"family": nac.ACNet, "tree": None}, "network", (130,)),
    ],
)
def test_any_family_gives_a_model(options, site, shape):
    table = patients(20)
    table = pd.concat([table, patients(20, 1)[::2].assign(outcome="stroke", age=table.age[::2])])
    options = {"tree": ["death", {"ill": ["relapse", "stroke"]}]} | options
    model = nac.Regression(table, "age", margin="exponential", **options, **LONG)
    shapes = jax.eval_shape(
        lambda: {
            k: x["value"] for k, x in handlers.trace(handlers.seed(model, 0)).get_trace().items()
        }
    )
    assert shapes[site].shape == shape
    assert shapes["tau"].shape == (model.tree.num_nodes,)


@pytest.mark.slow
def test_the_first_category_of_a_pandas_categorical_is_the_reference():
    table = patients()
    table["arm"] = pd.Categorical(table["arm"], ["c", "unused", "a", "b"])
    model = nac.Regression(
        table, "arm", **LONG, margin="exponential", family=nac.Independence, shared=True
    )
    found = nac.fit_mle(model).coefficients().set_index("term")["estimate"]
    totals = table.groupby("arm", observed=True)[["event", "time"]].sum()
    log_rates = np.log(totals["event"] / totals["time"])
    assert list(found.index) == ["arm[T.a]", "arm[T.b]"]
    np.testing.assert_allclose(found, log_rates[["a", "b"]] - log_rates["c"], rtol=1e-5)
