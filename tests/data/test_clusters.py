"""Tables with one line a member of a cluster, from the arrays to a published fit."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_nac as nac

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAN, INF = np.nan, np.inf
TABLE = {
    "ward": [10, 2, 10, 7, 2, 10],
    "time": [4.0, 1.5, 2.0, 3.0, 6.0, 1.0],
    "event": [1, 1, 0, 0, 1, 1],
    "age": [61, 48, 70, 55, 39, 44],
    "arm": [*"babbaa"],
    "beds": [30, 12, None, 8, 12, 30],
}
KEYS = {"cluster": "ward", "time": "time", "event": "event"}
VALUE = np.array([[1.5, 6.0, NAN], [3.0, NAN, NAN], [4.0, 2.0, 1.0]])
both_libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


@pytest.mark.quick
@both_libraries
def test_clusters_are_sorted_and_members_keep_their_order(library):
    data = nac.from_frame(
        library.DataFrame(TABLE), **KEYS, covariates=["beds"], outcome_covariates=["age", "arm"]
    )
    assert (data.id.tolist(), data.columns) == ([2, 7, 10], (0, 1, 2))
    assert_array_equal(data.value, VALUE)
    assert_array_equal(data.masks["missing"], np.isnan(VALUE))
    assert_array_equal(data.masks["right_censored"], np.isin(VALUE, [2, 3]))
    assert data.covariates["beds"].tolist() == [12, 8, 30]
    assert data.covariates["age"].tolist() == [[48, 39, 48], [55, 55, 55], [61, 70, 44]]
    assert data.covariates["arm"].tolist() == [[*"aaa"], [*"bbb"], [*"bba"]]


def test_many_members_keep_their_order():
    ward = np.random.default_rng(0).choice([*"cab"], 300)
    data = nac.from_frame(pd.DataFrame({"w": ward, "x": -np.arange(300)}), cluster="w", value="x")
    for name, row in zip("abc", data.value, strict=True):
        assert_array_equal(row[~np.isnan(row)], -np.flatnonzero(ward == name))


def test_a_tree_may_have_room_to_spare_or_another_order():
    frame = pd.DataFrame(TABLE)
    roomy = nac.from_frame(frame, nac.Tree(range(4)), **KEYS)
    assert_array_equal(roomy.value, np.column_stack([VALUE, [NAN] * 3]))
    assert_array_equal(nac.from_frame(frame, [2, 0, 1], **KEYS).value, VALUE[:, [2, 0, 1]])


@both_libraries
def test_a_blank_member_keeps_its_place_and_an_empty_line_has_none(library):
    table = {"ward": [1, None, 1, 2, 2, 2], "time": [None, None, 2.0, 3.0, 4.0, 5.0]}
    frame = library.DataFrame(table | {"age": [None, None, 50, 60, 70, 80]})
    with pytest.warns(UserWarning, match="'age' is blank for 1 of the clusters"):
        data = nac.from_frame(frame, cluster="ward", time="time", outcome_covariates=["age"])
    assert_array_equal(data.value, [[NAN, 2, NAN], [3, 4, 5]])
    assert_array_equal(data.covariates["age"], [[NAN, 50, 50], [60, 70, 80]])


@pytest.mark.slow
def test_padding_adds_nothing_under_any_censoring():
    frame = pl.DataFrame(
        TABLE | {"time": [4.0, 0.0, 2.0, 3.0, 6.0, 1.0], "to": [4.0, 1.5, None, 3.5, 6.0, 2.0]}
    ).with_columns(start=pl.Series([1.0, 0.0, 0.5, 2.0, 3.0, 0.0]))
    data = nac.from_frame(
        frame, cluster="ward", time="time", upper="to", entry="start", outcome_covariates=["age"]
    )

    def found(parameters):
        theta, effect = parameters
        margins = dist.Exponential(0.2 * jnp.exp(effect * np.log(data.covariates["age"] / 50)))
        joint = nac.NestedArchimedean(
            nac.Tree(data.columns), nac.Clayton(theta), margins, survival=True, **data.masks
        )
        return joint.log_prob(data.value)

    def expected(parameters):  # each cluster from its own members' Clayton survival function
        theta, effect = parameters

        def survival(ages, *times):
            rates = 0.2 * (np.array(ages) / 50) ** effect
            return (1 + jnp.expm1(theta * rates * jnp.array(times)).sum()) ** (-1 / theta)

        two, one, three = [48, 39], [55], [61, 70, 44]
        likelihoods = [
            jax.grad(lambda t: survival(two, 1.5, t) - survival(two, 0.0, t))(6.0),
            survival(one, 3.0) - survival(one, 3.5),
            jax.grad(lambda t: survival(three, t, 2, 2) - survival(three, t, 2, 1))(4.0),
        ]
        seen = [survival(two, 0, 3), survival(one, 2), survival(three, 1, 0.5, 0)]
        return jnp.log(jnp.array(likelihoods) / jnp.array(seen))

    def with_gradient(function):
        return jax.jit(jax.value_and_grad(lambda x: function(x) @ np.array([1, 2, 3.0])))(
            np.array([1.3, 0.7])
        )

    assert_allclose(*(np.hstack(with_gradient(f)) for f in (found, expected)), rtol=1e-7)


@both_libraries
@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({}, {"outcome": "arm"}, "cluster without id or outcome"),
        ({}, {"id": "age"}, "cluster without id or outcome"),
        ({}, {"time": None}, "one of time and value"),
        ({}, {"time": "{}_time"}, "each row is one member"),
        ({}, {"cluster": "wrad"}, "Did you mean 'ward'"),
        ({}, {"cluster": None}, "pass cluster"),
        ({}, {"columns": [0, 1]}, "Cluster 10 has 3 members, but there are only 2"),
        ({}, {"columns": [*"abc"]}, r"numbered from 0, as in Tree\(range\(3\)\)"),
        ({}, {"covariates": ["age"]}, "varies within 2 of the clusters.*if each member has"),
        ({"ward": [1, 1, None, 2, 2, 2]}, {}, "has no 'ward': row 2"),
        ({"ward": ["A", "a", "b", "b", "b", "b"]}, {}, "differ only in case"),
        ({"time": [1, 2, 3, 4, -1, 6]}, {}, r"negative: row 4 \(ward=2, time=-1\)"),
    ],
)
def test_refusals(library, change, arguments, message):
    with pytest.raises(ValueError, match=message):
        nac.from_frame(library.DataFrame(TABLE | change), **KEYS | arguments)


def test_the_members_own_id_is_no_cluster():
    with pytest.warns(UserWarning, match="each cluster has only one member"):
        nac.from_frame(pd.DataFrame(TABLE), **KEYS | {"cluster": "age"})


@pytest.fixture(scope="module")
def kidney():
    """McGilchrist and Aisbett's catheters: see NOTICE."""
    table = pd.read_csv(Path(__file__).parent / "kidney.csv")
    return nac.from_frame(
        table, cluster="id", time="time", event="status", outcome_covariates=["age", "sex"]
    )


def catheters(data, margins, family):
    tree, flat = nac.Tree(data.columns), dist.Normal(0, 1)
    age, female = numpyro.sample("age", flat), numpyro.sample("female", flat)
    numpyro.deterministic("hazard_ratio", jnp.exp(female))
    log_ratio = age * data.covariates["age"] + female * (data.covariates["sex"] == 2)
    if family is nac.Independence:
        generator = family()
    else:
        generator = family(numpyro.sample("theta", nac.nesting_prior(tree, family)))
        numpyro.deterministic("tau", generator.kendall_tau())
    joint = nac.NestedArchimedean(tree, generator, margins(log_ratio), survival=True, **data.masks)
    with numpyro.plate("patient", len(data.id)):
        numpyro.sample("time", joint, obs=data.value)


def weibull(log_ratio):
    scale = numpyro.sample("scale", dist.LogNormal(4, 1))
    shape = numpyro.sample("shape", dist.LogNormal(0, 1))
    return dist.Weibull(scale * jnp.exp(-log_ratio / shape), shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "log_likelihood"), [(nac.Independence, -336.5542), (nac.Clayton, -335.6353)]
)
def test_kidney_under_weibull_margins(kidney, family, log_likelihood):
    fit = nac.fit_mle(catheters, kidney, weibull, family)
    assert (fit.converged, fit.num_observations) == (True, 38)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=5e-5)
    if family is nac.Clayton:
        table = fit.table(robust=True)[["lower", "upper"]]
        theta = table.loc["theta[root]"]
        assert_allclose(table.loc["tau[root]"], theta / (theta + 2), rtol=0.02)


@pytest.mark.slow
def test_kidney_under_piecewise_margins_agrees_with_statsmodels(kidney):
    """The figures are from statsmodels 0.15.0, by the equivalent Poisson regression.

    Each catheter has a line for each piece that it reached, with its time there as the exposure:
    GLM(event, [piece dummies, age, female], Poisson(), exposure).fit(tol=1e-13). The sandwich is
    cov_type="cluster", by patient, with use_correction=False. The log-likelihood is llf less the
    sum of event * log(exposure).
    """

    def piecewise(log_ratio):
        with numpyro.plate("piece", 4):
            rates = numpyro.sample("rates", dist.LogNormal(-4, 1))
        base = nac.PiecewiseExponential(np.array([25.5, 100.5, 200.5]), rates)
        return nac.ProportionalHazards(base, log_ratio)

    fit = nac.fit_mle(catheters, kidney, piecewise, nac.Independence)
    assert fit.log_likelihood == pytest.approx(-335.7736296088, abs=1e-8)
    rates = np.exp([-4.03395, -4.304435, -4.318776, -4.681257])
    plain = [0.009328388, 0.2906457, *rates * [0.5271988, 0.5509009, 0.5637476, 0.5361155]]
    robust = [0.008344872, 0.4768305, *rates * [0.6005446, 0.6689329, 0.6586723, 0.6696501]]
    table = fit.table(robust=True)
    assert_allclose(table["estimate"][:6], [0.002758362, -0.89188, *rates], rtol=1e-5)
    assert_allclose(fit.table()["std_error"][:6], plain, rtol=1e-5)
    assert_allclose(table["std_error"][:6], robust, rtol=1e-5)
    assert fit.covariance(robust=True)[0, 1] == pytest.approx(0.00031323187, rel=1e-5)
    assert_allclose(table.loc["rates[0]"][2:], [0.005456235, 0.0574463], rtol=1e-5)
    assert_allclose(table.loc["hazard_ratio"][2:], [0.160984, 1.043615], rtol=0.01)
