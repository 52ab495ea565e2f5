"""Trees at the size limits are still right, and those past them are refused."""

import jax
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.special import logsumexp

import numpyro_nac as nac


def groups(count, size):
    return nac.Tree([list(range(size * i, size * (i + 1))) for i in range(count)])


def flat_clayton(theta, u, censored):
    """The closed form, which equal parameters must reproduce."""
    count, power = (~censored).sum(axis=1), -theta[:, None] * np.log(u)
    rising = [np.log1p(one * np.arange(k)).sum() for one, k in zip(theta, count, strict=True)]
    log_base = np.logaddexp(0, logsumexp(power + np.log(-np.expm1(-power)), axis=1))
    return (
        rising - (1 / theta + count) * log_base - (theta + 1) * (np.log(u) * ~censored).sum(axis=1)
    )


@pytest.mark.parametrize(("count", "size"), [(3, 300), (8, 150), (2000, 10)])
def test_large_clayton_trees_match_the_closed_form(count, size):
    tree, rng = groups(count, size), np.random.default_rng(0)
    theta = np.array([1e-5, 0.5, 0.5, 2.0, 2.0, 2.0, 30.0])
    u = rng.uniform(0.01, 0.99, (len(theta), tree.dim))
    censored = rng.random(u.shape) < np.array([0.3, 0, 0.4, 1, 1, 1, 0.2])[:, None]
    censored[4, 0] = censored[5, :size] = False  # one cell observed, and one whole group

    def log_prob(theta, u, censored):
        generator = nac.Clayton(theta[:, None])
        return nac.NestedArchimedean(tree, generator, left_censored=censored).log_prob(u)

    found = jax.jit(log_prob)(theta, u, censored)
    np.testing.assert_allclose(found, flat_clayton(theta, u, censored), rtol=1e-9, atol=1e-9)


def test_a_wide_gradient_matches_differences():
    tree, rng = groups(120, 10), np.random.default_rng(1)
    u, censored = rng.uniform(0.02, 0.98, tree.dim), rng.random(tree.dim) < 0.4
    theta, step = np.append(0.8, rng.uniform(1, 3, 120)), 1e-5 * rng.normal(size=121)

    @jax.jit
    @jax.value_and_grad
    def log_prob(theta):
        return nac.NestedArchimedean(tree, nac.Clayton(theta), left_censored=censored).log_prob(u)

    change = (log_prob(theta + step)[0] - log_prob(theta - step)[0]) / 2
    np.testing.assert_allclose(log_prob(theta)[1] @ step, change, rtol=1e-6)


@pytest.mark.parametrize("dim", [91, 92])
def test_frank_on_either_side_of_the_longest_tabulated_series(dim):
    def log_density(theta, u):
        z = -mp.expm1(-theta) * (mp.expm1(-theta * u) / mp.expm1(-theta)) ** dim
        # The derivative of psi is a polylogarithm of negative order, so a finite sum.
        terms = (
            mp.factorial(k - 1) * mp.stirling2(dim, k) * (z / (1 - z)) ** k
            for k in range(1, dim + 1)
        )
        return mp.log(mp.fsum(terms) / theta) + dim * mp.log(theta / mp.expm1(theta * u))

    theta, u = map(np.ravel, np.meshgrid([1e-3, 5.0, 80.0], [1e-30, 0.3, 0.9, 1 - 1e-12]))
    copula = nac.NestedArchimedean(nac.Tree(list(range(dim))), nac.Frank(theta[:, None]))
    with mp.workdps(100):
        expected = [float(log_density(*map(mp.mpf, pair))) for pair in zip(theta, u, strict=True)]
    found = copula.log_prob(np.repeat(u[:, None], dim, axis=1))
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def test_a_root_with_an_edge_of_its_own_holds_at_its_limit():
    u = np.random.default_rng(2).uniform(0.01, 0.99, (3, 300))
    theta = np.array([0.01, 1.0, 20.0])
    copula = nac.NestedArchimedean(nac.Tree(range(300)), nac.BB1(theta[:, None], 1.0))
    expected = flat_clayton(theta, u, np.zeros(u.shape, bool))
    np.testing.assert_allclose(jax.jit(copula.log_prob)(u), expected, rtol=1e-9)


@pytest.mark.parametrize(("family", "theta"), [(nac.Gumbel, [1.3, 2.5]), (nac.Joe, [1.4, 3.0])])
def test_a_largest_group_alone_under_the_root_is_its_own_flat_copula(family, theta):
    rng = np.random.default_rng(3)
    u = np.array([rng.uniform(*ends, 300) for ends in [(0.01, 0.99), (0.9, 0.999), (1e-6, 1e-3)]])
    nested = nac.NestedArchimedean(groups(1, 300), family(theta))
    flat = nac.NestedArchimedean(nac.Tree(range(300)), family(theta[1]))
    np.testing.assert_allclose(jax.jit(nested.log_prob)(u), jax.jit(flat.log_prob)(u), rtol=1e-9)


def chain(depth):
    spec = [0, 1]
    for leaf in range(2, depth + 2):
        spec = [spec, leaf]
    return nac.Tree(spec)


@pytest.mark.parametrize(
    ("tree", "generator", "message"),
    [
        (groups(2001, 10), nac.Clayton(1.0), "20010 columns, and the limit under a Clayton root"),
        (groups(101, 10), nac.Frank(1.0), "limit under a Frank root is 1000"),
        (groups(31, 10), nac.BB1(1.0, 1.0), "limit under a BB1 root is 300"),
        (groups(2, 301), nac.Clayton(1.0), "'node1' holds 301 columns"),
        (groups(8, 151), nac.Clayton(1.0), "limit below the root is 150"),
        (chain(51), nac.Clayton(1.0), "51 edges deep"),
    ],
    ids=["Clayton", "Frank", "BB1", "group", "wide group", "depth"],
)
def test_trees_past_a_limit_are_refused(tree, generator, message):
    with pytest.raises(ValueError, match=message):
        nac.NestedArchimedean(tree, generator, dist.Exponential())
