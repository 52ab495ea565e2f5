"""The tails, masses, gradients and quantiles of each discrete margin."""

import discrete_oracle as exact
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.nn import sigmoid
from scipy import stats

import numpyro_nac as nac
from numpyro_nac.margins import atoms
from numpyro_nac.margins.columns import Margins

CUTS = np.array([-1.0, 0.5, 0.5 + 2**-30, 3.0])
WIDE, MILD = (-60.0, -3.0, 0.4, 45.0), (-60.0, -3.0, 0.4, 4.0)


def weights(a, exp=jnp.exp):
    return [1.0, exp(a), 0.0, 2.0]


# A margin as a function of one real number, its CDF, the numbers to try, and the values to try.
CASES = {
    "bernoulli": (lambda a: dist.Bernoulli(sigmoid(a)), lambda a: exact.binomial(1, a), MILD, [0]),
    "bernoulli_logits": (dist.BernoulliLogits, lambda a: exact.binomial(1, a), (-800.0, 2.0), [0]),
    "binomial": (
        lambda a: dist.Binomial(20, sigmoid(a)),
        lambda a: exact.binomial(20, a),
        MILD,
        [0, 1, 12, 19],
    ),
    "binomial_logits": (
        lambda a: dist.Binomial(3, logits=a),
        lambda a: exact.binomial(3, a),
        (-400.0, 0.0, 400.0),
        [0, 1, 2],
    ),
    "poisson": (
        lambda a: dist.Poisson(jnp.exp(a)),
        lambda a: exact.poisson(mp.exp(a)),
        (-20.0, 0.4, 5.0, 7.0),
        [0, 1, 7, 40],
    ),
    "geometric": (
        lambda a: dist.Geometric(logits=-a),
        lambda a: exact.negative_binomial(1, a),
        WIDE,
        [0, 1, 7],
    ),
    "negative_binomial_logits": (
        lambda a: dist.NegativeBinomialLogits(2.5, a),
        lambda a: exact.negative_binomial(2.5, a),
        WIDE,
        [0, 1, 9],
    ),
    "negative_binomial_2": (
        lambda a: dist.NegativeBinomial2(3.0, jnp.exp(a)),
        lambda a: exact.negative_binomial(mp.exp(a), mp.log(3) - a),
        (-6.0, 0.4, 8.0),
        [0, 1, 20],
    ),
    "categorical": (
        lambda a: dist.Categorical(jnp.array(weights(a)) / sum(weights(a))),
        lambda a: exact.categorical(weights(a, mp.exp)),
        WIDE,
        [0, 1],
    ),
    "ordered_logistic": (
        lambda a: dist.OrderedLogistic(a, CUTS),
        lambda a: exact.ordered_logistic(a, CUTS),
        WIDE,
        [0, 1, 2, 3],
    ),
    "zero_inflated": (
        lambda a: dist.ZeroInflatedDistribution(dist.Poisson(90.0), gate_logits=a).expand([2]),
        lambda a: exact.zero_inflated(a, exact.poisson(90)),
        WIDE,
        [0, 2, 250],
    ),
    "hurdle": (
        lambda a: dist.HurdlePoisson(0.5, jnp.exp(a)),
        lambda a: exact.hurdle(0, exact.poisson(mp.exp(a))),
        (-20.0, 0.4, 5.0),
        [0, 1, 6],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_both_tails_and_the_mass_keep_their_digits_and_gradients(name):
    margin_at, cdf_at, numbers, values = CASES[name]

    def logs(a, k):
        margin = margin_at(a)
        levels = [atoms.loglog_level(margin, k, side) for side in (False, True)]
        return jnp.stack([*levels, atoms.log_mass(margin, k - 1, k, False)[0]]).reshape(3, -1)[:, 0]

    def wanted(a, k):
        below, before = cdf_at(a)(k), cdf_at(a)(k - 1)
        return np.array([mp.log(-mp.log(below)), mp.log(-mp.log1p(-below)), mp.log(below - before)])

    found = jax.jit(lambda a, k: jax.jvp(lambda a: logs(a, k), (a,), (1.0,)))
    with mp.workdps(620):
        step = mp.mpf(10) ** -20
        for a in numbers:
            for k in values:
                value, slope = found(a, float(k))
                here, there = wanted(mp.mpf(a), k), wanted(mp.mpf(a) + step, k)
                np.testing.assert_allclose(value, here.astype(float), rtol=1e-11, atol=1e-11)
                change = ((there - here) / step).astype(float)
                np.testing.assert_allclose(slope, change, rtol=1e-8, atol=1e-9)


def test_quantiles_agree_with_scipy_for_small_and_huge_counts():
    u, tree = np.array([1e-12, 0.03, 0.47, 0.9, 1 - 1e-9])[:, None], nac.Tree(list(range(6)))
    pairs = [
        (dist.Poisson(0.7), stats.poisson(0.7)),
        (dist.Poisson(3e6), stats.poisson(3e6)),
        (dist.Binomial(10**7, 0.3), stats.binom(10**7, 0.3)),
        (dist.NegativeBinomialProbs(0.4, 0.999), stats.nbinom(0.4, 0.001)),
        (dist.Geometric(0.2), stats.geom(0.2, loc=-1)),
        (dist.DiscreteUniform(-3, 4), stats.randint(-3, 5)),
    ]
    margins = Margins.from_argument([ours for ours, _ in pairs], tree)
    found = jax.jit(lambda z: margins.quantile(z, False))(np.log(-np.log(u)) + np.zeros(6))
    np.testing.assert_array_equal(found, np.hstack([theirs.ppf(u) for _, theirs in pairs]))


class Halving(dist.Distribution):
    """P(X = k) = 2^-k, from 1."""

    support = dist.constraints.positive_integer

    def log_prob(self, value):
        return -value * np.log(2)

    def log_survival(self, value):
        return -value * np.log(2)


def test_certain_values_and_a_users_class_give_their_probabilities():
    margins = [dist.Poisson(0.0), dist.Binomial(0, 0.5), dist.Bernoulli(1.0), Halving()]
    margins.append(dist.Categorical(np.array([0.25, 0.0, 0.75, 0.0])))
    joint = nac.NestedArchimedean(nac.Tree(list(range(5))), nac.Independence(), margins)
    value = np.array([0, 0, 1, 3, 2])
    others = value + np.array(
        [[1, 0, 0, 0, 0], [0, 0, -1, 0, 0], [0, 0, 0, 0, -1], [0, 0, 0, 0, 1]]
    )
    found = jax.jit(joint.log_prob)(np.vstack([value, others]))
    np.testing.assert_allclose(found, [np.log(0.75 / 8), *[-np.inf] * 4])


@pytest.mark.parametrize(
    ("margin", "message"),
    [
        (dist.BetaBinomial(1.0, 2.0, 5), "BetaBinomial cannot.*tails are not known"),
        (dist.ZeroInflatedDistribution(dist.DiscreteUniform(-1, 2), gate=0.1), "negative values"),
        (dist.Poisson(1.0).mask(False), "masked"),
    ],
)
def test_a_discrete_margin_without_known_tails_is_refused(margin, message):
    with pytest.raises(ValueError, match=message):
        nac.NestedArchimedean(nac.Tree([0, 1]), nac.Clayton(1.0), margin)
