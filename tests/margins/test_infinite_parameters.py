"""An infinite bound or cutpoint gives the margin without it, to the second derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import numpyro_nac as nac
from numpyro_nac.margins import atoms

INF, PAIR = np.inf, nac.Tree([0, 1])
UNCHECKED = {"validate_args": False}
SAME_MARGINS = {
    "left": (
        lambda a: dist.TruncatedNormal(a, a, low=-INF, **UNCHECKED),
        lambda a: dist.Normal(a, a),
    ),
    "both": (
        lambda a: dist.TruncatedCauchy(a, a, low=-INF, high=a + 1),
        lambda a: dist.TruncatedCauchy(a, a, high=a + 1),
    ),
    "gamma": (lambda a: dist.TruncatedGamma(2.0, a, high=INF), lambda a: dist.Gamma(2.0, a)),
    "power": (
        lambda a: dist.DoublyTruncatedPowerLaw(-2 * a, a / 5, INF),
        lambda a: dist.Pareto(a / 5, 2 * a - 1),
    ),
    "mixture": (
        lambda a: dist.MixtureSameFamily(
            dist.Categorical(logits=jnp.array([a, -INF]), **UNCHECKED),
            dist.Logistic(jnp.array([a, 3.0]), a),
        ),
        lambda a: dist.Logistic(a, a),
    ),
    "gate": (
        lambda a: dist.ZeroInflatedDistribution(
            dist.Geometric(a / 3), gate_logits=-INF, **UNCHECKED
        ),
        lambda a: dist.Geometric(a / 3),
    ),
}


def with_derivatives(function):
    def slope(a):
        return jax.jvp(function, (a,), (1.0,))

    return np.array(jax.jit(lambda a: jax.jvp(slope, (a,), (1.0,)))(1.1))


@pytest.mark.parametrize("name", SAME_MARGINS)
def test_an_infinite_parameter_cuts_nothing(name):
    def logs(margin):
        both = atoms.level_and_density(margin, jnp.array(0.7), survival=True)
        return jnp.where(atoms.is_valid(margin), jnp.stack(both), jnp.nan)

    found, right = (with_derivatives(lambda a, m=m: logs(m(a))) for m in SAME_MARGINS[name])
    assert_allclose(found, right, rtol=1e-9, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("survival", [False, True])
def test_items_of_unequal_length(survival):
    """The second item's categories are 1 and 2, of the five that its cutpoints have room for."""
    value = np.array([[first, second] for first in (0, 2, 4) for second in (1, 2)])

    def cutpoints(a):
        return jnp.array([[-a, 0, a, 2 * a], [-INF, a - 1, INF, INF]])

    def joint(a):
        margin = dist.OrderedLogistic(a / 3, cutpoints(a), **UNCHECKED)
        return nac.NestedArchimedean(PAIR, nac.Clayton(a), margin, survival=survival)

    def by_corners(a):
        sign = -1 if survival else 1
        inner = jax.nn.sigmoid(sign * (jnp.array([-a, 0, a, 2 * a, a - 1]) - a / 3))
        bottom, top = float(survival), float(not survival)
        u, v = jnp.r_[bottom, inner[:4], top][:, None], jnp.r_[bottom, inner[4], top]
        is_zero = (u == 0) | (v == 0)
        total = jnp.where(is_zero, 1.0, u) ** -a + jnp.where(is_zero, 1.0, v) ** -a - 1
        corners = jnp.where(is_zero, 0.0, total ** (-1 / a))
        return jnp.log(jnp.diff(jnp.diff(corners, axis=0), axis=1)[::2]).sum()

    found = jax.jit(jax.jacfwd(jax.value_and_grad(lambda a: joint(a).log_prob(value).sum())))(1.1)
    assert_allclose(found, with_derivatives(by_corners)[1], rtol=1e-7)
    rows = jax.jit(joint(1.1).log_prob)(np.r_[value, [[1, 0], [1, 3], [1, 4]]])
    assert_allclose(rows[:6].sum(), by_corners(1.1), rtol=1e-9)
    assert np.isneginf(rows[6:]).all()
    draws = jax.jit(lambda key: joint(1.1).sample(key, (200,)))(jax.random.key(0))
    assert set(draws[:, 1].tolist()) == {1, 2}


@pytest.mark.parametrize(
    "margin",
    [
        lambda: dist.OrderedLogistic(0.0, jnp.array([INF, 0.0]), **UNCHECKED),
        lambda: dist.OrderedLogistic(0.0, jnp.array([np.nan]), **UNCHECKED),
        lambda: dist.TruncatedNormal(low=INF, **UNCHECKED),
        lambda: dist.DoublyTruncatedPowerLaw(-0.5, 1.0, INF),
        lambda: dist.Uniform(0.0, INF),
    ],
)
def test_an_infinite_parameter_that_leaves_no_distribution_is_invalid(margin):
    assert not atoms.is_valid(margin())


def test_a_hurdle_negative_binomial_passes_through_jit():
    margin, value = dist.HurdleNegativeBinomial2(np.array([0.2, 0.4]), 2.0, 3.0), np.array([0, 3])
    joint = nac.NestedArchimedean(PAIR, nac.Independence(), margin)
    found = jax.jit(lambda joint: joint.log_prob(value))(joint)
    assert_allclose(found, margin.log_prob(value).sum(), rtol=1e-7)


def test_an_infinite_parameter_with_no_meaning_is_named():
    joint = nac.NestedArchimedean(PAIR, nac.Clayton(1.0), dist.StudentT(np.array([4.0, INF])))
    with pytest.raises(ValueError, match=r"parameter df is infinite at index \(1,\)"):
        joint.log_prob([0.3, 0.5])
