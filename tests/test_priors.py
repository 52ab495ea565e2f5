"""The bijection onto the parameters that nest, and the prior on them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import biject_to

import numpyro_nac as nac

TREE = nac.Tree([[0, [1, 2]], [3, 4]])
CHAIN = nac.Tree([0, [1, 2]])
DEEP_AND_WIDE = nac.Tree([[0, [1, [2, 3]]], *([i, i + 1] for i in range(4, 102, 2))])
# Each family's theta at x = log(0.5, 1, 2, 3) on TREE. Saved fits depend on these.
PINNED = {
    "Clayton": [0.5, 1.5, 3.5, 3.5],
    "Gumbel": [1.5, 2.5, 4.5, 4.5],
    "Frank": [0.5, 1.5, 3.5, 3.5],
    "Joe": [1.5, 2.5, 4.5, 4.5],
    "AMH": [1 / 3, 3 / 5, 7 / 9, 7 / 9],
}
HIGHEST_TAU = {nac.AMH: 1 / 3}


@pytest.fixture(
    params=[pytest.param(f, marks=[pytest.mark.quick] if f == "AMH" else []) for f in PINNED]
)
def family(request):
    return getattr(nac, request.param)


def assert_nests(tree, family, theta):
    theta = np.asarray(theta)
    assert np.isfinite(theta).all()
    assert (theta[..., 1:] >= theta[..., list(tree.parents[1:])]).all()
    nac.NestedArchimedean(tree, family(theta), validate_args=True)  # raises if out of range


def test_the_parameterisation_is_pinned(family):
    theta = nac.NestingTransform(TREE, family)(np.log([0.5, 1.0, 2.0, 3.0]))
    assert_allclose(theta, PINNED[family.__name__], rtol=1e-14)


def test_bijection_and_log_jacobian(family):
    transform = nac.NestingTransform(TREE, family)

    @jax.jit
    def run(x):
        y = transform(x)
        jacobians = jax.vmap(jax.jacfwd(transform))(x)
        return y, transform.inv(y), transform.log_abs_det_jacobian(x, y), jacobians

    x = np.random.default_rng(0).uniform(-4, 1.2, (50, 4))
    theta, back, log_jacobian, jacobians = run(x)
    assert_nests(TREE, family, theta)
    assert_allclose(back, x, atol=1e-9)
    assert_allclose(log_jacobian, np.linalg.slogdet(jacobians)[1], atol=1e-10)


def test_extreme_inputs_stay_valid_and_give_no_nan(family):
    prior, transform = nac.nesting_prior(TREE, family), nac.NestingTransform(TREE, family)

    def density(x):
        theta = transform(x)
        return prior.log_prob(theta) + transform.log_abs_det_jacobian(x, theta), theta

    x = np.array(list(itertools.product([-1e4, -40.0, 0.0, 4.0, 40.0, 1e4], repeat=4)))
    (log_prob, theta), gradient = jax.jit(jax.vmap(jax.value_and_grad(density, has_aux=True)))(x)
    assert_nests(TREE, family, theta)
    log_prob, gradient = np.asarray(log_prob), np.asarray(gradient)
    assert (log_prob < np.inf).all()
    assert np.isfinite(gradient[np.isfinite(log_prob)]).all()
    assert np.isfinite(log_prob[(x == 0).all(axis=1)]).all()


def test_biject_to_finds_the_transform(family):
    prior = nac.nesting_prior(TREE, family)
    assert (prior.batch_shape, prior.event_shape) == ((), (4,))
    x = np.log([0.5, 1.0, 2.0, 3.0])
    assert_array_equal(biject_to(prior.support)(x), nac.NestingTransform(TREE, family)(x))
    assert prior.support(np.array(PINNED[family.__name__]))
    assert not prior.support(np.array(PINNED[family.__name__])[::-1])


def test_the_density_is_that_of_the_sampler(family):
    prior, transform = nac.nesting_prior(CHAIN, family), nac.NestingTransform(CHAIN, family)
    step, draws = 0.1, 20_000
    axis = np.arange(-14 + step / 2, 10, step)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)

    @jax.jit
    def run(grid, key):
        theta = transform(grid)
        density = jnp.exp(prior.log_prob(theta) + transform.log_abs_det_jacobian(grid, theta))
        return density * step**2, transform.inv(prior.sample(key, (draws,)))

    mass, x = map(np.asarray, run(grid, jax.random.key(0)))
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    for corner in itertools.product([-2, -1, 0, 1, 10], repeat=2):
        share = (x < corner).all(axis=1).mean()
        assert share == pytest.approx(mass[(grid < corner).all(axis=1)].sum(), abs=2 / draws**0.5)


def test_the_prior_is_sensible_at_depth_4_with_50_siblings(family):
    @jax.jit
    def draw(key):
        theta = nac.nesting_prior(DEEP_AND_WIDE, family).sample(key, (500,))
        return theta, family(theta).kendall_tau() / HIGHEST_TAU.get(family, 1)

    theta, tau = draw(jax.random.key(1))
    assert DEEP_AND_WIDE.parents.count(0) == 50
    assert_nests(DEEP_AND_WIDE, family, theta)
    low, median, high = np.quantile(np.asarray(tau), [0.05, 0.5, 0.95], axis=0)
    # Neither is the root pressed to independence, nor the deepest node to comonotonicity.
    assert (median > 0.08).all()
    assert (median < 0.6).all()
    assert (high - low > 0.35).all()
    assert (high < 0.9).all()


@pytest.mark.quick
def test_the_prior_has_no_mass_where_parameters_do_not_nest():
    log_prob = jax.jit(nac.nesting_prior(CHAIN, nac.Gumbel).log_prob)
    assert_array_equal(log_prob(np.array([[3.0, 2.0], [0.5, 2.0], [2.0, np.nan]])), -np.inf)


@pytest.mark.quick
@pytest.mark.parametrize("build", [nac.nesting_prior, nac.NestingTransform])
def test_wrong_arguments_are_refused(build):
    with pytest.raises(TypeError, match=r"family is Clayton\(.*Pass the class"):
        build(TREE, nac.Clayton(2.0))
    with pytest.raises(TypeError, match=r"tree is \[0, 1\]. Pass a Tree"):
        build([0, 1], nac.Clayton)
    built = build(TREE, nac.Clayton)
    with pytest.raises(ValueError, match=r"shape \(3,\).*4 node"):
        getattr(built, "log_prob", built)(np.ones(3))
