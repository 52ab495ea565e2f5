"""Parameters at the ends of their ranges: each row is right, or else refused."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from numpy.testing import assert_allclose

import numpyro_nac as nac

SPEC = [0, [1, 2]]
TREE = nac.Tree(SPEC)
HUGE = np.array([1e4, 1e8, 1e10, 1e12, 1e14, 1e16, 1e100, 1e300])


@pytest.mark.parametrize(
    ("family", "most"),
    [
        (nac.Clayton, 1e12),
        (nac.Gumbel, 1e12),
        (nac.Frank, 1e8),
        (nac.Joe, 1e8),
        (nac.Nelsen12, 1e8),
    ],
)
def test_a_huge_theta(family, most):
    # In the limit all times are equal, so the latest says it all, and its log density is -time.
    times = np.array([[2.3, 1.1, 0.3], [0.31, 0.77, 0.12], [0.2, 0.1, 1.9]])
    is_censored = times < times.max(axis=1, keepdims=True)

    @jax.jit
    def log_prob(theta):
        generator = family(theta[:, None, None] * np.array([0.3, 1.0]))
        joint = nac.NestedArchimedean(
            TREE, generator, dist.Exponential(), survival=True, right_censored=is_censored
        )
        return joint.log_prob(times)

    errors = np.abs(np.asarray(log_prob(HUGE)) + times.max(axis=1))
    assert not np.isnan(errors[most >= HUGE]).any()
    assert np.nanmax(errors) < 1e-6


def test_a_huge_theta_beside_an_interval():
    times = np.array([[2.3, 1.1], [2.3, 1.1]])
    is_interval = np.array([[False, True], [False, False]])

    @jax.jit
    def log_prob(theta):
        return nac.NestedArchimedean(
            nac.Tree([0, 1]),
            nac.Clayton(theta[:, None, None]),
            dist.Exponential(),
            survival=True,
            interval_censored=is_interval,
            right_censored=is_interval[::-1],
            upper=5.0,
        ).log_prob(times)

    errors = np.abs(np.asarray(log_prob(HUGE)) + 2.3)
    assert not np.isnan(errors[:2]).any()
    assert np.nanmax(errors) < 1e-4


@pytest.mark.slow
@pytest.mark.quick
def test_frank_is_smooth_through_independence():
    # The density is 1 + theta a b / 2 + theta^2 (3 a^2 - 1) (3 b^2 - 1) / 48, with a = 1 - 2 u.
    u, theta = np.array([0.3, 0.85]), np.array([0.0, 1e-300, -1e-17, 1e-13, -1e-9])
    a, b = 1 - 2 * u

    def log_prob(x):
        return nac.NestedArchimedean(nac.Tree([0, 1]), nac.Frank(x)).log_prob(u)

    def with_bend(x):
        return jax.jvp(jax.value_and_grad(log_prob), (x,), (1.0,))

    (value, slope), (_, bend) = jax.jit(jax.vmap(with_bend))(theta)
    truth = (3 * a**2 - 1) * (3 * b**2 - 1) / 24 - (a * b / 2) ** 2
    assert_allclose(value, theta * a * b / 2, atol=1e-14)
    assert_allclose(slope, a * b / 2 + theta * truth, atol=1e-13)
    assert_allclose(bend, truth, atol=1e-8)
    assert nac.Frank.from_tau(0.0).theta == 0
    assert_allclose(jax.grad(lambda tau: nac.Frank.from_tau(tau).theta)(0.0), 9.0)


@pytest.mark.parametrize(("name", "spec"), [("Frank", SPEC), ("Nelsen17", [0, 1, 2])])
def test_a_theta_of_zero_in_a_larger_tree(name, spec):
    tree, u, status = nac.Tree(spec), np.array([0.3, 0.85, 0.6]), "olo"
    theta = np.array([[0.0, 0.0], [0.0, 2.0], [1e-14, 3e-14]])[:, : tree.num_nodes]
    direction = np.array([1.0, 3.0])[: tree.num_nodes]

    def log_prob(x):
        joint = nac.NestedArchimedean(tree, getattr(nac, name)(x), **oracle.masks([status]))
        return joint.log_prob(u)

    found, slopes = jax.jit(lambda x: jax.jvp(log_prob, (x,), (0 * x + direction,)))(theta)
    beside = [[(name, max(x, 1e-30)) for x in row] for row in theta]
    assert_allclose(found, [oracle.log_prob(spec, g, u, status) for g in beside], atol=1e-13)
    assert_allclose(
        slopes, [oracle.slope(spec, g, direction, u, status) for g in beside], atol=1e-12
    )


@pytest.mark.slow
def test_draws_from_frank_at_zero():
    def draw(theta):
        return nac.NestedArchimedean(TREE, nac.Frank(theta)).sample(jax.random.key(0), (4000,))

    draws = jax.jit(draw)(jnp.array([[0.0, 0.0], [0.0, 5.0]]))
    assert_allclose(draws.mean(axis=0), 0.5, atol=0.02)
    assert_allclose(nac.empirical_tau(draws[:, 0]), np.eye(3), atol=0.04)
    assert_allclose(nac.empirical_tau(draws[:, 1])[1], [0, 1, 0.4567], atol=0.04)
