"""Quantiles, by round trips through each margin's tails and against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import transforms
from scipy import stats

from numpyro_nac.margins.quantiles import quantile
from numpyro_nac.margins.tails import tail_level


class Lomax(dist.Distribution):
    support = dist.constraints.positive

    def log_prob(self, x):
        return jnp.log(3.0) - 4 * jnp.log1p(x)


class WithLogSurvival(Lomax):
    def log_survival(self, x):
        return -3 * jnp.log1p(x)


class WithCdf(Lomax):
    def cdf(self, x):
        return 1 - (1 + x) ** -3.0


def mixture():
    parts = dist.Weibull(np.array([1.0, 1e3]), np.array([4.0, 9.0]))
    return dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), parts)


def transformed(base, *steps):
    return dist.TransformedDistribution(base, list(steps))


# Each has the least probability in its lower and its upper tail whose quantile floats can hold.
SHAPES = np.array([0.5, 3.0, 400.0])
MARGINS = {
    "Weibull": (lambda: dist.Weibull(20.0, SHAPES), 1e-100, 1e-300),
    "Gamma": (lambda: dist.Gamma(SHAPES, 1e-3), 1e-100, 1e-300),
    "Student-t": (lambda: dist.StudentT(SHAPES, 1.0, 3.0), 1e-100, 1e-100),
    "Normal": (lambda: dist.Normal(np.array([0.0, 1e3]), np.array([1e-8, 2.0])), 1e-300, 1e-300),
    "LogNormal": (lambda: dist.LogNormal(3.0, np.array([0.01, 5.0])), 1e-300, 1e-300),
    "Gompertz": (lambda: dist.Gompertz(np.array([1e-4, 5.0]), 0.1), 1e-290, 1e-300),
    "Beta": (lambda: dist.Beta(SHAPES, np.array([30.0, 20.0, 50.0])), 1e-100, 1e-100),
    "log-logistic": (
        lambda: transformed(dist.Logistic(1.0, 0.5), transforms.ExpTransform()),
        1e-300,
        1e-300,
    ),
    "decreasing": (lambda: dist.InverseGamma(SHAPES, 2.0), 1e-300, 1e-100),
    "mixture": (mixture, 1e-300, 1e-300),
    "log_survival": (WithLogSurvival, 1e-300, 1e-300),
}
QUICK = {"Weibull", "Normal"}


def levels(least, least_complement):
    """log(-log u), for u from ``least`` to 1 - ``least_complement``."""
    low, high = np.geomspace(least, 0.5, 40), np.geomspace(least_complement, 0.5, 40)
    middle = np.linspace(0.05, 0.95, 19)
    return np.log(-np.concatenate([np.log(low), np.log(middle), np.log1p(-high)]))[:, None]


def invert(margin, loglog_u, survival):
    return np.asarray(jax.jit(lambda y: quantile(margin, y, survival=survival))(loglog_u))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.quick] * (n in QUICK)) for n in MARGINS]
)
def test_round_trips_far_into_both_tails(name):
    make, lower, upper = MARGINS[name]
    margin = make()

    @jax.jit
    def round_trip(loglog_u):
        x = quantile(margin, loglog_u, survival=True)
        return tail_level(margin, x, survival=True).loglog

    loglog_u = levels(upper, lower)
    found = round_trip(loglog_u)
    assert_allclose(found, np.broadcast_to(loglog_u, found.shape), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("margin", "exact"),
    [
        (dist.Weibull(2.0, 0.7), stats.weibull_min(0.7, scale=2)),
        (dist.Gamma(2.5, 4.0), stats.gamma(2.5, scale=0.25)),
        (
            transformed(dist.Exponential(2.0), transforms.PowerTransform(-0.5)),
            stats.invweibull(2, scale=2**0.5),
        ),
    ],
    ids=["Weibull", "Gamma", "decreasing"],
)
def test_quantiles_of_the_cdf_match_scipy(margin, exact):
    tail = np.geomspace(1e-100, 0.5, 30)
    found = invert(margin, np.log(-np.stack([np.log(tail), np.log1p(-tail)])), False)
    assert_allclose(found, [exact.ppf(tail), exact.isf(tail)], rtol=1e-10)


@pytest.mark.parametrize("survival", [False, True])
def test_a_margin_with_only_a_cdf_is_inverted_to_the_digits_that_it_has(survival):
    loglog_u = levels(1e-14, 1e-14)
    log_survival = -3 * np.log1p(invert(WithCdf(), loglog_u, survival))
    found = np.exp(log_survival) if survival else -np.expm1(log_survival)
    u = np.exp(-np.exp(loglog_u))
    assert np.all(np.abs(found - u) < 2e-15 + 1e-12 * np.minimum(u, 1 - u))


@pytest.mark.parametrize(
    "margin",
    [dist.Weibull(1.0, 0.01), dist.Gamma(1e-3, 1.0), dist.Beta(0.01, 0.01), dist.StudentT(0.1)],
    ids=lambda margin: type(margin).__name__,
)
def test_a_quantile_beyond_the_floats_stays_inside_the_support(margin):
    x = invert(margin, np.array([-5000.0, -600.0, -30.0, -3.0, 0.0, 3.0, 6.0, 20.0]), False)
    assert np.all(x > getattr(margin.support, "lower_bound", -np.inf))
    assert np.all(x < getattr(margin.support, "upper_bound", np.inf))
    assert np.all(x[1:] <= x[:-1] + 1e-9 * np.abs(x[1:]))
