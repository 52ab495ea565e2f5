"""Gradients of draws, and the inverse of the Rosenblatt transform."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracle
import pytest
from draws import Formula
from numpyro.infer import SVI, Trace_ELBO
from scipy import stats

import numpyro_nac as nac

TREE, PAIR = nac.Tree([1, [0, 2]]), nac.Tree([0, 1])


def clayton_pair(u, theta):
    """The pair with these residuals, in closed form."""
    first, second = u[..., 0], u[..., 1]
    other = (1 + first**-theta * (second ** (-theta / (1 + theta)) - 1)) ** (-1 / theta)
    return jnp.stack([first, other], -1)


@pytest.mark.slow
@pytest.mark.parametrize("family", [nac.Clayton, Formula])
def test_a_pairs_draws_have_the_first_two_derivatives_of_the_closed_form(family):
    def draw(theta):
        return nac.NestedArchimedean(PAIR, family(theta)).rsample(jax.random.key(0), (20,))

    def with_derivatives(function, theta):
        def once(theta):
            return jax.jvp(function, (theta,), (1.0,))

        (value, first), (_, second) = jax.jvp(once, (theta,), (1.0,))
        return jnp.stack([value, first, second])

    found = np.asarray(jax.jit(lambda theta: with_derivatives(draw, theta))(2.0))
    u, v = found[0].T
    residuals = np.stack([u, u**-3 * (u**-2 + v**-2 - 1) ** -1.5], -1)
    wanted = jax.jit(lambda t: with_derivatives(lambda t: clayton_pair(residuals, t), t))(2.0)
    np.testing.assert_allclose(found, wanted, rtol=1e-7, atol=1e-10)


@pytest.mark.slow
def test_the_inverse_and_its_gradient_agree_with_the_closed_form():
    u = stats.qmc.Sobol(2, seed=0).random(16)

    def with_gradients(function):
        return jax.jit(
            lambda *x: (function(*x), jax.grad(lambda *x: function(*x).sum(), (0, 1))(*x))
        )

    def inverse(u, theta):
        return nac.NestedArchimedean(PAIR, nac.Clayton(theta)).inverse_rosenblatt(u)

    found, wanted = (with_gradients(function) for function in (inverse, clayton_pair))
    for theta in (0.1, 2.0, 30.0):
        pairs = zip(
            jax.tree.leaves(found(u, theta)), jax.tree.leaves(wanted(u, theta)), strict=True
        )
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours, theirs, rtol=1e-9)
    u[:3] = [[0, 0], [1, 1], [0.5, 1.5]]
    rows = found(u, 2.0)[0]
    assert ((rows[:2] > 0) & (rows[:2] < 1)).all()
    assert np.isnan(rows[2]).all()
    with pytest.raises(ValueError, match=r"u is 1.5 in column 1 of row 2"):
        inverse(u, 2.0)


def truncated(shift, **masks):
    """It moves every kind of parameter, and its entry makes a column two-sided."""
    margins = [dist.Gamma(2.0 + shift, 1.5), dist.Weibull(1.0 - shift, 1.3), dist.Normal(shift, 1)]
    generator = nac.Gumbel(jnp.array([1.4, 2.5]) + shift)
    options = {"survival": [True, False, True], "entry": jnp.array([0.5, 0.3 + shift, -np.inf])}
    return nac.NestedArchimedean(TREE, generator, margins, **options, **masks)


@pytest.mark.slow
def test_draws_move_so_that_their_residuals_stay_fixed():
    def total(shift, weights):
        draws = truncated(shift).sample(jax.random.key(0), (8,))
        return (weights * draws).sum(), draws

    weights = np.random.default_rng(0).normal(size=(8, 3))
    slope, draws = jax.jit(jax.grad(total, has_aux=True))(0.0, weights)
    residuals = jax.jit(lambda x: truncated(0.0).rosenblatt(x))(draws)
    inverse = jax.jit(lambda shift: truncated(shift).inverse_rosenblatt(residuals))
    np.testing.assert_allclose(inverse(0.0), draws, rtol=1e-8)
    change = (inverse(1e-4) - inverse(-1e-4)) / 2e-4
    np.testing.assert_allclose(slope, (weights * change).sum(), rtol=1e-6)


@pytest.mark.slow
def test_conditional_draws_have_the_gradient_of_their_search():
    def draw(theta):
        masks = oracle.masks(["orm", "mor"])
        joint = nac.NestedArchimedean(TREE, nac.Frank(theta), survival=True, **masks)
        return joint.sample_conditional(jax.random.key(0), np.array([0.3, 0.6, 0.5]), (3,))

    theta, direction = np.array([2.0, 5.0]), np.array([1.0, -2.0])
    found = jax.jit(lambda theta: jax.jvp(draw, (theta,), (direction,)))
    after, before = (found(theta + step * direction)[0] for step in (1e-3, -1e-3))
    np.testing.assert_allclose(found(theta)[1], (after - before) / 2e-3, atol=1e-6)


@pytest.mark.slow
def test_a_copula_guide_recovers_a_dependent_posterior():
    """For z = (a, b), a standard normal prior and one sum y ~ N(a + b, 0.5) give it exactly."""

    def model():
        z = numpyro.sample("z", dist.Normal(0, 1).expand([2]).to_event(1))
        numpyro.sample("y", dist.Normal(z.sum(), 0.5), obs=1.8)

    def guide():
        positive = dist.constraints.positive
        theta = numpyro.param("theta", 0.5, constraint=positive)
        scale = numpyro.param("scale", np.ones(2), constraint=positive)
        margins = dist.Normal(numpyro.param("loc", np.zeros(2)), scale)
        joint = nac.NestedArchimedean(PAIR, nac.Gumbel(1 + theta), margins, survival=[True, False])
        numpyro.sample("z", joint)

    optimiser = numpyro.optim.Adam(lambda step: 0.05 * 0.995**step)
    svi = SVI(model, guide, optimiser, Trace_ELBO(num_particles=32))
    found = svi.run(jax.random.key(0), 600, progress_bar=False).params
    np.testing.assert_allclose(found["loc"], 0.8, atol=0.05)
    np.testing.assert_allclose(found["scale"], np.sqrt(5 / 9), atol=0.08)
    # The posterior's correlation is -0.8. Its copula is not Gumbel's, so tau is only near.
    assert 1 / (1 + found["theta"]) - 1 == pytest.approx(2 / np.pi * np.arcsin(-0.8), abs=0.06)
