"""A fit that cannot start names the cell or the parameter that is at fault."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers

import numpyro_nac as nac
from numpyro_nac.inference.model.bad_start import explain_bad_start
from numpyro_nac.inference.model.replay import Program

TREE = nac.Tree(["a", {"pair": ["b", "c"]}], columns=["a", "b", "c"])
TIME = np.random.default_rng(0).uniform(0.5, 2.0, (6, 3))
AGE = np.linspace(-1.0, 1.0, 6)
START = {"theta": np.array([1.0, 2.0]), "beta": np.array(0.5)}


def changed(array, *changes):
    array = array.copy()
    for index, value in changes:
        array[index] = value
    return array


def explain(model, *args, start=START, **kwargs):
    message = explain_bad_start(Program(model, args, kwargs, {}), start)
    assert "log_prob" not in message
    assert dist.Normal()._validate_args
    return message


def copula(time, age=AGE, keep=True, is_mixture=False, **masks):
    theta = numpyro.sample("theta", dist.Normal().expand([2]).to_event(1))
    beta = numpyro.sample("beta", dist.Normal())
    age = age["age"].to_numpy() if isinstance(age, pd.DataFrame) else age
    margins = dist.Exponential(jnp.exp(beta * age)[:, None])
    joint = nac.NestedArchimedean(TREE, nac.Clayton(theta), margins, survival=True, **masks)
    with handlers.mask(mask=keep):
        numpyro.sample("time", nac.Mixture([1.0], [joint]) if is_mixture else joint, obs=time)


@pytest.mark.parametrize(
    ("time", "options", "expected"),
    [
        (changed(TIME, ((4, 1), np.nan)), {}, "NaN in column 'b' of row 4"),
        (changed(TIME, ((4, 2), -1.5)), {}, "-1.5 in column 'c' of row 4"),
        (changed(TIME, ((4, 2), 0.0)), {"is_mixture": True}, "time 0 in column 'c' of row 4"),
        (
            changed(TIME, ((0, 0), np.nan), ((3, 0), -2.0)),
            {"keep": np.arange(6) > 0},
            "-2.0 in column 'a' of row 3",
        ),
        (changed(TIME, ((5, 1), 1.7e308)), {}, "1.7e+308, in column 'b' of row 5, the log density"),
        (TIME, {"age": changed(AGE, (2, np.nan))}, "rate[2, 0] in marginal_dist is nan"),
        (TIME, {"age": pd.DataFrame({"age": changed(AGE, (2, np.nan))})}, "age['age'][2] is nan"),
        (TIME, {"start": START | {"theta": np.array([3.0, 2.0])}}, "Node 'pair' has Clayton"),
        (TIME, {"start": START | {"beta": np.array(np.inf)}}, "starting value of beta is inf"),
    ],
)
def test_faults_of_a_copula(time, options, expected):
    assert expected in explain(copula, time, **options)


def test_a_blank_covariate_in_a_masked_row_spoils_the_gradient():
    message = explain(copula, TIME, changed(AGE, (2, np.nan)), np.arange(6) != 2)
    assert "derivative in beta = 0.5 is nan" in message
    assert "argument age[2] is nan" in message


def test_sharded_rows():
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    with jax.set_mesh(mesh):
        data = nac.shard_rows(mesh, time=changed(TIME, ((4, 1), np.nan)), age=AGE)
        assert "NaN in column 'b' of row 4" in explain(copula, **data)


def plain(y, build):
    beta = numpyro.sample("beta", dist.Exponential())
    numpyro.sample("y", build(beta), obs=y)


@pytest.mark.parametrize(
    ("y", "build", "expected"),
    [
        (changed(AGE, (3, np.nan)), dist.Normal, "in row 3. Its value there is nan"),
        (AGE, dist.Exponential, "row 0 (and 2 more). Its value there is -1, which is outside"),
        (
            changed(TIME, ((0, 0), np.nan), ((4, 1), np.nan)),
            lambda b: dist.Normal(b).expand([6, 3]).mask(TIME[0, 0] != TIME).to_event(2),
            "at index (4, 1). Its value",
        ),
        (AGE, lambda b: dist.Normal(0.0, b - AGE), "parameter scale[4] is -0.1"),
        (changed(AGE, (5, 1e200)), dist.Normal, "row 5. Its value there is 1e+200. That is imposs"),
        (
            AGE,
            lambda b: dist.Normal(jnp.sqrt(b * np.array([1, 1, 0, 1, 1, 1]))),
            "derivative in beta = 0.5 is nan in row 2",
        ),
    ],
)
def test_faults_of_numpyros_distributions(y, build, expected):
    assert expected in explain(plain, y, build, start={"beta": 0.5})


def test_a_prior_a_factor_and_a_weight():
    assert "Site 'beta' has the log density -inf" in explain(
        plain, AGE, dist.Normal, start={"beta": -1.0}
    )

    def model(x, weights=1.0):
        beta = numpyro.sample("beta", dist.Gamma(0.5, 1.0))
        with handlers.scale(scale=weights):
            numpyro.factor("extra", beta * x)

    assert "prior of site 'beta' has the log density inf" in explain(
        model, AGE, start={"beta": 0.0}
    )
    message = explain(model, changed(AGE, (1, np.nan)))
    assert "Factor 'extra' is nan in row 1. The model's argument x[1] is nan" in message
    assert "'extra' is nan in row 4" in explain(model, AGE, changed(AGE**2, (4, np.nan)))


def test_fit_mle_names_a_blank_covariate():
    def model(y, age):
        slope = numpyro.param("slope", 1.0)
        numpyro.sample("y", dist.Normal(slope * age), obs=y)

    with pytest.raises(ValueError, match=r"row 2.*loc\[2\] is nan.*argument age\[2\] is nan"):
        nac.fit_mle(model, AGE, changed(AGE, (2, np.nan)))
