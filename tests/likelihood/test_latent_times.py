"""The recipe that error messages point to, as docs/censoring.md has it."""

import re
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import logsumexp
from numpyro.infer.util import log_density, potential_energy

import numpyro_nac as nac


@pytest.fixture(scope="module")
def latent_model():
    page = (Path(__file__).parents[2] / "docs" / "censoring.md").read_text(encoding="utf-8")
    section = page.split("\n## Latent times\n")[1]
    names = {"jnp": jnp, "np": np, "numpyro": numpyro, "dist": dist, "nac": nac}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return names["latent_model"]


def intervals(tree, theta, lower, upper):
    margins, is_interval = dist.Weibull(8.0, 1.2), lower < upper
    return nac.NestedArchimedean(
        tree, nac.Clayton(theta), margins, survival=True, interval_censored=is_interval, upper=upper
    )


@pytest.mark.slow
def test_the_latent_times_integrate_to_the_corner_sum(latent_model):
    tree, theta = nac.Tree([[0, 1], 2, 3]), np.array([0.5, 2.0])
    lower, upper = np.array([[0.0, 2.0, 4.0, 5.0]]), np.array([[3.0, 6.0, 4.0, np.inf]])
    # Gauss-Legendre in the fifth root of each time's share, since the density has t^0.2 at 0.
    nodes, weights = np.polynomial.legendre.leggauss(40)
    roots, width = (nodes + 1) / 2, (upper - lower)[0, :2]
    times = lower[0, :2] + width * np.array(list(product(roots**5, repeat=2)))
    areas = width.prod() * np.prod(list(product(2.5 * weights * roots**4, repeat=2)), axis=1)

    def beyond_the_prior(latent):
        point = {"theta": theta, "scale": 8.0, "latent": latent}
        total, trace = log_density(latent_model, (tree, lower, upper), {}, point)
        return total - sum(trace[name]["fn"].log_prob(point[name]) for name in ("theta", "scale"))

    integral = logsumexp(jax.jit(jax.vmap(beyond_the_prior))(times), b=areas)
    exact = jax.jit(lambda: intervals(tree, theta, lower, upper).log_prob(lower))()
    np.testing.assert_allclose(integral, exact[0], rtol=0, atol=1e-9)


def test_twenty_intervals_work_as_latent_times(latent_model):
    tree = nac.Tree([list(range(10)), list(range(10, 20))])
    lower = np.arange(40.0).reshape(2, 20) % 7

    def energy(point):
        return potential_energy(latent_model, (tree, lower, lower + 1), {}, point)

    point = {"theta": np.zeros(3), "scale": 2.0, "latent": np.linspace(-3, 3, 40)}
    value, gradient = jax.jit(jax.value_and_grad(energy))(point)
    assert np.isfinite(value)
    for part in gradient.values():
        assert np.all(np.isfinite(part) & (part != 0))
