"""The kernel's loops against plain NumPy, at the lengths where they change their method."""

import jax
import numpy as np
import pytest

from numpyro_nac.kernel import series
from numpyro_nac.kernel.polynomial import convolve, correlate


def positive(*sizes):
    rng = np.random.default_rng(0)
    return [rng.uniform(0.1, 1.0, size) for size in sizes]


@pytest.mark.parametrize("length", [1, 16, 17, 18, 19, 20, 21])
def test_products_of_polynomials(length):
    a, c = positive(length, 30)
    np.testing.assert_allclose(correlate(a, c), np.correlate(c, a), rtol=1e-14)
    np.testing.assert_allclose(convolve(a, c), np.convolve(a, c), rtol=1e-14)


@pytest.mark.parametrize("length", [1, 20, 21, 24, 25])
def test_feed_back_and_its_transpose(length):
    sources, terms, scales = positive(length, length, length)
    lags = np.subtract.outer(np.arange(length), np.arange(length)) - 1
    matrix = np.diag(1 / scales) - np.where(lags >= 0, terms[lags], 0.0)
    solved, pull_back = jax.vjp(lambda x: series.feed_back(x, terms, scales), sources)
    np.testing.assert_allclose(solved, np.linalg.solve(matrix, sources), rtol=1e-10)
    np.testing.assert_allclose(pull_back(terms)[0], np.linalg.solve(matrix.T, terms), rtol=1e-10)


@pytest.mark.parametrize("size", [1, 2, 16, 17])
def test_capped_powers_saturate_at_both_ends(size):
    log_x = np.array([-800.0, -30.0, -0.3, 0.0, 2.0, 30.0, 800.0])
    exponents = np.minimum(np.arange(size)[:, None] * log_x, np.log(np.finfo(float).max) / 2)
    np.testing.assert_allclose(series.capped_powers(log_x, size), np.exp(exponents), rtol=1e-12)
