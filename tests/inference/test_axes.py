"""An axis is labelled only where the model says what it runs over."""

import re

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIRunResult

import numpyro_nac as nac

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
def test_a_size_or_a_plate_of_another_name_gives_no_labels():
    plates = {"k": 3, "design_column": 3, "marginal": 3, "lymph_nodes": 2}
    plates |= {"Outcomes": 3, "tree_node": 2}

    def model():
        for plate, size in plates.items():
            vector(f"in {plate}", size, plate)
        observe(nac.Clayton(jnp.cumsum(vector("steps", 2))), vector("rate", 3))

    data = convert(model)
    expected = {f"in {plate}": list(range(size)) for plate, size in plates.items()}
    expected |= {"in Outcomes": COLUMNS, "in tree_node": NODES, "steps": [0, 1], "rate": [0, 1, 2]}
    assert {name: labels(data, name)[0] for name in data.posterior.data_vars} == expected


@pytest.mark.quick
def test_a_deterministic_site_takes_the_labels_of_what_it_follows_entry_by_entry():
    def model():
        theta = numpyro.sample("theta", nac.nesting_prior(TREE, nac.Frank))
        rate, beta = vector("rate", 3, "outcome"), vector("beta", 3, "covariate")
        given, arm = vector("given", 2), vector("arm", 2)
        with numpyro.plate("node", 2):
            total = numpyro.deterministic("total", jnp.cumsum(arm))
        sites = {
            "tau": nac.Frank(theta).kendall_tau(),
            "by_row": X[:, :1] * theta,
            "turned": (X * rate).T,
            "ratio": jnp.exp(beta),
            "of_given": 2 * given,
            "of_total": 2 * total,
            "of_arm": arm * theta[0],
            "backwards": theta[::-1],
            "sorted": jnp.sort(theta),  # which happens to leave a nested theta as it is
            "cumulative": jnp.cumsum(theta),
            "partly": jnp.array([theta[0], 1.0]),
            "of_both": rate * beta,
        }
        for name, value in sites.items():
            numpyro.deterministic(name, value)

    data = convert(model, coords={"covariate": list("abc")}, dims={"given": ["node"]})
    rows = list(range(20))
    expected = {name: [NODES] for name in ("tau", "of_given", "of_total")}
    expected |= {"by_row": [rows, NODES], "turned": [COLUMNS, rows], "ratio": [list("abc")]}
    expected |= {
        name: [[0, 1]] for name in ("of_arm", "backwards", "sorted", "cumulative", "partly")
    }
    expected |= {"of_both": [[0, 1, 2]]}
    assert {name: labels(data, name) for name in expected} == expected


def test_a_site_without_a_forward_derivative_is_left_unlabelled():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, slope: (2 * slope,))

    def model():
        numpyro.deterministic("twice", double(vector("rate", 3, "outcome")))

    data = convert(model, tree=TREE)
    assert labels(data, "rate") + labels(data, "twice") == [COLUMNS, [0, 1, 2]]


@pytest.mark.slow
def test_fit_mle_labels_by_the_same_rules():
    def model():
        beta, rate = vector("beta", 3) - 0.5, 2 * vector("rate", 3, "outcome")
        numpyro.deterministic("mean", 1 / rate)
        observe(nac.Independence(), ((X - 1) @ beta)[:, None] + jnp.log(rate))

    expected = [f"beta[{i}]" for i in range(3)]
    expected += [f"{site}[{column}]" for site in ("rate", "mean") for column in COLUMNS]
    assert list(nac.fit_mle(model).table().index) == expected


def check_summary(data, size):
    table = az.summary(data, kind="stats", round_to="none")["mean"]
    assert len(table) == size
    for row, mean in table.items():
        name, *index = re.split(r"\[|, ", row[:-1])
        index = [int(label) if label.isdigit() else label for label in index]
        draws = data.posterior[name]
        assert mean == pytest.approx(draws.loc[(slice(None), slice(None), *index)].mean().item())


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
    check_summary(data, 14)


def test_summary_is_right_where_no_order_of_the_sites_suits_their_axes():
    def model():
        for size in 4, 5:
            with numpyro.plate(f"group{size}", size, dim=-2):
                vector(f"effect{size}", 3, "outcome")

    data = convert(model, tree=TREE)
    assert labels(data, "effect5") == [list(range(5)), COLUMNS]
    check_summary(data, 27)
