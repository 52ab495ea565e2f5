"""Faults that other copula software has shipped."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta

import numpyro_nac as nac

TREE, PAIR = nac.Tree([[0, 1], [2, 3, 4]]), nac.Tree([0, 1])
THETA, VALUE = np.array([1.0, 2.0, 4.0]), np.array([0.2, 0.3, 0.5, 0.6, 0.7])


@jax.jit
@jax.value_and_grad
def log_prob(inputs, left, missing):
    generator = nac.Clayton(inputs["theta"])
    joint = nac.NestedArchimedean(TREE, generator, left_censored=left, missing=missing)
    return joint.log_prob(inputs["value"])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ("ooooo", 1.486878700),
        ("loooo", -1.109303996),
        ("ooloo", -0.802147600),
        ("llooo", -1.781885551),
        ("lllll", -1.971435189),
        ("omooo", 0.742646472),
    ],
)
def test_masks_land_on_their_leaves_and_leave_gradients_finite(status, expected):
    left, missing = (np.array(list(status)) == letter for letter in "lm")
    inputs = {"theta": THETA, "value": np.where(missing, np.nan, VALUE)}
    result, gradient = log_prob(inputs, left, missing)
    assert float(result) == pytest.approx(expected, abs=1e-9)
    assert all(np.isfinite(part).all() for part in gradient.values())


def test_an_invalid_nesting_is_refused():
    tree = nac.Tree([0, [1, 2]])
    with pytest.raises(ValueError, match="parent"):
        nac.NestedArchimedean(tree, nac.Clayton([5.0, 1.0]))
    with pytest.raises(ValueError, match=r"Gumbel.*Clayton|Clayton.*Gumbel"):
        nac.NestedArchimedean(tree, [nac.Clayton(1.0), nac.Gumbel(2.0)])


def test_strong_dependence_does_not_overflow():
    result = jax.jit(nac.NestedArchimedean(PAIR, nac.Clayton(200.0)).log_prob)(np.r_[0.01, 0.011])
    assert float(result) == pytest.approx(-9.248871057, abs=1e-9)


def test_a_censored_far_tail_is_finite():
    joint = nac.NestedArchimedean(
        PAIR, nac.Clayton(2.0), dist.Exponential(1.0), survival=True, right_censored=True
    )
    assert float(jax.jit(joint.log_prob)(np.r_[800.0, 900.0])) == pytest.approx(-900, abs=1e-9)


def test_a_count_has_a_probability_and_not_a_density():
    joint = nac.NestedArchimedean(PAIR, nac.Clayton(2.0), dist.Poisson(3.0))
    assert float(joint.log_prob([0, 0])) == pytest.approx(-np.log(2 * np.exp(6) - 1) / 2)


def draw_by_frailties(rng, rows):
    """From Clayton([1, 2, 3]) on TREE. A child's frailty is a tilted stable, drawn by rejection."""

    def child_frailty(parent, alpha):
        pieces = int(np.ceil(parent))
        angle, wait = rng.uniform(0, np.pi, 40 * pieces), rng.exponential(size=40 * pieces)
        stable = np.sin(alpha * angle) / np.sin(angle) ** (1 / alpha)
        stable *= (np.sin((1 - alpha) * angle) / wait) ** (1 / alpha - 1)
        stable *= (parent / pieces) ** (1 / alpha)
        return stable[rng.exponential(size=stable.shape) > stable][:pieces].sum()

    frailty = [[child_frailty(v, 1 / 2), child_frailty(v, 1 / 3)] for v in rng.gamma(1, size=rows)]
    frailty = np.repeat(frailty, [2, 3], axis=1)
    return (1 + rng.exponential(size=(rows, 5)) / frailty) ** (-1 / np.repeat([2, 3], [2, 3]))


@pytest.mark.slow
def test_every_iterate_of_a_fit_nests():
    data = draw_by_frailties(np.random.default_rng(0), 200)

    def model():
        theta = numpyro.sample("theta", nac.nesting_prior(TREE, nac.Clayton))
        with numpyro.plate("row", len(data)):
            numpyro.sample("u", nac.NestedArchimedean(TREE, nac.Clayton(theta)), obs=data)

    guide = AutoDelta(model, init_loc_fn=numpyro.infer.init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.Adam(0.2), Trace_ELBO())

    def step(state, _):
        state, loss = svi.update(state)
        return state, (svi.get_params(state)["theta_auto_loc"], loss)

    _, (theta, loss) = jax.lax.scan(step, svi.init(jax.random.key(0)), length=200)
    assert jnp.isfinite(loss).all()
    assert (theta[:, 0] > 0).all()
    assert (theta[:, 1:] >= theta[:, :1]).all()
    np.testing.assert_allclose(theta[-1], [1, 2, 3], rtol=0.2)
