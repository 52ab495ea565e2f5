"""The small program and the fast one give the same values and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import numpyro_nac as nac
from numpyro_nac.likelihood import design

RAGGED = nac.Tree([[0, [1, 2, 3], [4]], 5, [[6, 7], [8, 9, 10, 11]]])
TWO_LEVELS = nac.Tree([0, [1, 2, 3], [4, 5]])
ROWS = 40


def mixed(theta):
    return [nac.AMH(theta[..., 0] / 4), nac.Clayton(theta[..., 1]), nac.Gumbel(1 + theta[..., 2])]


def neural(theta):
    family = nac.NeuralFamily(TWO_LEVELS, width=2)
    return family(jnp.sin(theta @ np.arange(3.0 * family.num_weights).reshape(3, -1)))


CASES = {
    "Clayton": (RAGGED, nac.Clayton),
    "Gumbel": (RAGGED, nac.Gumbel),
    "Frank": (RAGGED, nac.Frank),
    "Nelsen12": (RAGGED, nac.Nelsen12),
    "mixed": (TWO_LEVELS, mixed),
    "neural": (TWO_LEVELS, neural),
}


@pytest.fixture
def under_both(monkeypatch):
    def run(function, *arguments):
        results = []
        for uses_circuit in (True, False):
            monkeypatch.setattr(design, "prefers_circuit", lambda *_, choice=uses_circuit: choice)
            jax.clear_caches()
            results.append(jax.jit(function)(*arguments))
        jax.clear_caches()
        return results

    return run


def rows(tree):
    """Each row's parameters, and logits in the bulk and in both tails; some rows have none."""
    rng = np.random.default_rng(0)
    theta = 1.1 + np.cumsum(rng.uniform(0, 0.6, (ROWS, tree.num_nodes)), axis=1)
    theta[1] = theta[1, 0]
    u = rng.uniform(0.01, 0.99, (ROWS, tree.dim))
    u[2:5], u[5:8] = u[2:5] ** 12, 1 - u[5:8] / 1e4
    status = rng.random(u.shape) + np.linspace(0, 1, ROWS)[:, None] ** 8
    return theta, np.log(u / (1 - u)), (status > 0.6) & (status < 0.85), status >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_agree(name, under_both):
    tree, family = CASES[name]

    def total(theta, logits, left, missing):
        copula = nac.NestedArchimedean(tree, family(theta), left_censored=left, missing=missing)
        values = copula.log_prob(jax.nn.sigmoid(logits))
        return values.sum(), values

    wired, stacked = under_both(jax.grad(total, (0, 1), has_aux=True), *rows(tree))
    assert np.isfinite(wired[1]).all()
    assert_allclose(wired[1], stacked[1], rtol=1e-10, atol=1e-10)
    for found, expected in zip(wired[0], stacked[0], strict=True):
        assert_allclose(found, expected, rtol=1e-6, atol=1e-7, equal_nan=False)


@pytest.mark.parametrize("family", [nac.Clayton, nac.AMH])
@pytest.mark.slow
def test_hessians_agree(family, under_both):
    tree = nac.Tree([0, [1, [2, 3]]])
    _, logits, left, missing = rows(tree)

    def total(theta):
        copula = nac.NestedArchimedean(tree, family(theta), left_censored=left, missing=missing)
        return copula.log_prob(jax.nn.sigmoid(logits)).sum()

    wired, stacked = under_both(jax.hessian(total), np.array([0.3, 0.5, 0.8]))
    assert_allclose(wired, stacked, rtol=1e-8, equal_nan=False)


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_depth():
    def length(depth):
        spec = [0, 1]
        for column in range(2, depth + 1):
            spec = [spec, column]
        tree, u = nac.Tree(spec), np.full((1000, depth + 1), 0.5)
        total = lambda theta: nac.NestedArchimedean(tree, nac.Clayton(theta)).log_prob(u).sum()  # noqa: E731
        return jax.jit(jax.grad(total)).lower(np.ones(depth)).as_text().count("\n")

    assert length(50) < 1.1 * length(8)


@pytest.mark.slow
def test_an_overflow_does_not_pass_for_a_row_with_nothing_observed(under_both, monkeypatch):
    # Frank's series can overflow past theta = 1e19, but only as rounding falls, so it is forced.
    expand_edge = nac.Frank.expand_edge

    def overflowing(*arguments):
        log_h, (slope,) = expand_edge(*arguments)
        return log_h, (slope._replace(coefficients=slope.coefficients.at[1:].set(jnp.inf)),)

    tree, generator, u = nac.Tree([0, [1, 2]]), nac.Frank([2.0, 3.0]), np.array([0.3, 0.6, 0.5])
    censored = np.array([[False, True, True], [True, False, False], [True, True, True]])
    copula = nac.NestedArchimedean(tree, generator, left_censored=censored)
    log_cdf = copula.log_cdf(u)
    monkeypatch.setattr(nac.Frank, "expand_edge", overflowing)
    for found in under_both(copula.log_prob, u):
        assert np.isnan(found[:2]).all()
        assert_allclose(found[2], log_cdf, rtol=1e-12)
