"""Labels that rest on an axis's size are dropped if the model contradicts them, or else told of."""

import pickle
import re

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIRunResult

import numpyro_nac as nac

pytestmark = pytest.mark.filterwarnings("error:These sites' labels", "error:az.summary")

TREE = nac.Tree({"heart": ["mi", "afib"]}, columns=["afib", "htn", "mi"])
NODES, COLUMNS = list(TREE.node_names), list(TREE.columns)
TIME, X = np.random.default_rng(0).exponential(size=(2, 20, 3))


def convert(model, **options):
    """Draws from the prior, since only the axes matter."""

    def guide():
        handlers.block(model, lambda site: site.get("is_observed", False))()

    fit = SVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO()), SVIRunResult({}, None, None)
    return nac.to_arviz(fit, num_samples=4, log_likelihood=False, **options)


def labels(data, name):
    return [data.posterior[axis].values.tolist() for axis in data.posterior[name].dims[2:]]


def vector(name, size, plate=None):
    if plate is None:
        return numpyro.sample(name, dist.Uniform().expand([size]))
    with numpyro.plate(plate, size):
        return numpyro.sample(name, dist.Uniform())


def observe(generator, log_rate):
    joint = nac.NestedArchimedean(TREE, generator, dist.Exponential(jnp.exp(log_rate)))
    numpyro.sample("time", joint, obs=TIME)


@pytest.mark.quick
@pytest.mark.parametrize("plates", [(None, None), ("k", "lab")], ids=["no plates", "plates"])
def test_what_an_entry_moves_decides(plates):
    def model():
        beta, rate = vector("beta", 3, plates[0]), vector("rate", 3, plates[1])
        centred, arm = vector("centred", 3), vector("arm", 2)
        numpyro.deterministic("ratio", jnp.exp(beta))
        numpyro.deterministic("mean", 1 / rate)
        theta = numpyro.sample("theta", nac.nesting_prior(TREE, nac.Clayton))
        numpyro.deterministic("tau", theta / (theta + 2))
        numpyro.deterministic("backwards", theta[::-1])
        theta += jnp.cumsum(vector("steps", 2)) + (X @ vector("shift", 3))[:, None]
        by_row = X @ beta + arm[np.arange(20) % 2]
        by_column = rate + centred - centred.mean() + vector("turned", 3)[::-1]
        observe(nac.Clayton(theta), by_row[:, None] + by_column)

    with pytest.warns(UserWarning, match="size alone") as told:
        data = convert(model)
    guessed = {"rate": COLUMNS, "mean": COLUMNS, "centred": COLUMNS, "steps": NODES}
    expected = guessed | {"theta": NODES, "tau": NODES, "arm": [0, 1], "backwards": [0, 1]}
    expected |= {name: [0, 1, 2] for name in ("beta", "ratio", "shift", "turned")}
    assert {name: labels(data, name)[0] for name in data.posterior.data_vars} == expected
    (message,) = [str(w.message) for w in told if "size alone" in str(w.message)]
    assert set(re.findall(r"'(\w+)' \(the tree", message)) == set(guessed)


def test_effects_of_groups_of_rows_get_no_columns_names_whatever_the_cells_hold():
    """Each hospital measures mostly one outcome, but its effect is on all three."""
    hospital = np.arange(20) % 3
    missing = (hospital[:, None] != np.arange(3)) & (np.arange(20)[:, None] > 2)

    def model():
        margins = dist.Exponential(jnp.exp(vector("effect", 3, "hospital"))[hospital, None])
        joint = nac.NestedArchimedean(TREE, nac.Independence(), margins, missing=missing)
        numpyro.sample("time", joint, obs=np.where(missing, np.nan, TIME))

    assert labels(convert(model), "effect") == [[0, 1, 2]]


def test_a_name_decides_where_nothing_moves_and_dims_settle_a_guess():
    def model():
        vector("beta", 3, "covariate_column")
        vector("other", 2)

    data = convert(model, tree=TREE, dims={"other": ["node"]})
    assert labels(data, "beta") + labels(data, "other") == [[0, 1, 2], NODES]


def test_fit_mle_tells_of_a_guess_but_has_no_problem():
    def model():
        beta, rate = vector("beta", 3, "k") - 0.5, 2 * vector("rate", 3)
        observe(nac.Independence(), ((X - 1) @ beta)[:, None] + jnp.log(rate))

    with pytest.warns(UserWarning, match=r"may be wrong: 'rate' \(the tree's columns\)\."):
        fit = nac.fit_mle(model)
    assert not fit.problems
    assert all(text in fit.summary() for text in ("beta[0]", "rate[htn]", "size alone"))
    del vars(fit)["_note"], vars(fit)["model"]  # as it was stored before there were notes
    assert "rate[htn]" in pickle.loads(pickle.dumps(fit)).summary()


@pytest.mark.quick
def test_summary_has_each_value_beside_its_own_label():
    def model():
        vector("first", 2, "node")
        theta = numpyro.sample("theta", nac.nesting_prior(TREE, nac.BB1))
        numpyro.deterministic("delta", theta[:, 1])
        with numpyro.plate("outcome", 3, dim=-2):
            vector("grid", 2, "node")

    data = convert(model)
    assert labels(data, "theta") == [NODES, ["theta", "delta"]]
    assert labels(data, "delta") == [NODES]
    table = az.summary(data, kind="stats", round_to="none")["mean"]
    assert len(table) == 14
    for row, mean in table.items():
        name, *index = re.split(r"\[|, ", row[:-1])
        draws = data.posterior[name]
        assert mean == pytest.approx(draws.loc[(slice(None), slice(None), *index)].mean().item())


@pytest.mark.skipif(az.__version__.startswith("0."), reason="its summary takes any order")
def test_axes_that_no_order_suits_are_told_of():
    def model():
        for size in 4, 5:
            with numpyro.plate(f"group{size}", size, dim=-2):
                vector(f"effect{size}", 3, "outcome")

    with pytest.warns(UserWarning, match="values of 'effect5' against the wrong labels"):
        convert(model, tree=TREE)
