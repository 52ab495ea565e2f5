"""Discrete margins, and a cure's mass at inf, inside the joint distribution."""

import itertools

import discrete_oracle as exact
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from draws import LEVEL, agreement, uniformity

import numpyro_nac as nac

SPEC, TREE, TURNED = [0, [1, 2]], nac.Tree([0, [1, 2]]), (False, True, False)
THETA, CUTS = np.array([1.3, 2.2]), np.array([-0.5, 1.0])
GENERATORS = [("Gumbel", theta) for theta in THETA]


def expected(value, status, upper, has_atom, **options):
    """The oracle's likelihood, with each observed point mass written as an interval."""
    is_point = has_atom(value) & (np.array(list(status)) == "o")
    status = "".join(np.where(is_point, "i", list(status)))
    lower = np.where(is_point, np.minimum(value - 1.0, 1e4), value)
    options["upper"] = np.where(is_point, value, upper)
    return oracle.log_prob(SPEC, GENERATORS, lower, status, **options)


@pytest.mark.slow
def test_mixed_margins_agree_with_the_oracle_in_value_and_gradient():
    rows = [
        ("ooo", [0, 1.2, 3]),
        ("ooo", [2, 0.3, 0]),  # whose mass is 1e-23 of its CDF
        ("ooo", [190, 2.0, 150]),
        ("rlo", [70, 0.8, 1]),
        ("iil", [1, 0.8, 4]),
        ("mrr", [0, 0.8, 2.5]),
        ("loi", [55, 0.8, 0]),
    ]
    statuses, value = [status for status, _ in rows], np.array([x for _, x in rows])
    effect, upper, entry = np.linspace(-1, 1, len(rows)), value + 3, np.array([-1, 0.1, -1])

    def log_prob(shift, value):
        counts = dist.ZeroInflatedPoisson(0.5, 60.0 + shift)
        margins = [counts, dist.Weibull(1.0, 1.5), dist.NegativeBinomialLogits(2.5, effect + shift)]
        options = {"survival": TURNED, "upper": upper, "entry": entry} | oracle.masks(statuses)
        return nac.NestedArchimedean(TREE, nac.Gumbel(THETA), margins, **options).log_prob(value)

    def wanted(shift, row):
        counts = exact.zero_inflated(0, exact.poisson(60 + shift))
        cdfs = [counts, exact.weibull(1, 1.5), exact.negative_binomial(2.5, effect[row] + shift)]
        cells = value[row], statuses[row], upper[row], lambda _: np.array([True, False, True])
        return expected(*cells, cdfs=cdfs, survival=TURNED, entry=entry)

    def with_gradient(value):
        return log_prob(0.0, value), jax.jacrev(log_prob)(0.0, value)

    found, slopes = jax.jit(with_gradient)(value)
    before, here, after = (np.array([wanted(s, r) for r in range(7)]) for s in (-1e-5, 0, 1e-5))
    np.testing.assert_allclose(found, here, rtol=1e-9)
    np.testing.assert_allclose(slopes, (after - before) / 2e-5, rtol=1e-6, atol=1e-7)


def small(**options):
    margins = [dist.Bernoulli(0.3), dist.OrderedLogistic(0.2, CUTS), dist.Binomial(3, 0.6)]
    return nac.NestedArchimedean(TREE, nac.Gumbel(THETA), margins, survival=TURNED, **options)


OUTCOMES = np.array(list(itertools.product(range(2), range(3), range(4))))


@pytest.fixture(scope="module")
def chances():
    return np.exp(jax.jit(small().log_prob)(OUTCOMES))


@pytest.mark.slow
def test_all_outcomes_sum_to_one_and_match_the_draws(chances):
    assert chances.sum() == pytest.approx(1, abs=1e-12)
    draws = np.asarray(small().sample(jax.random.key(0), (20_000,)))
    hits = (draws[:, None] == OUTCOMES).all(-1)
    assert hits.any(-1).all()
    assert agreement(hits, chances) > LEVEL
    assert not small().has_rsample
    with pytest.raises(NotImplementedError, match="point masses"):
        small().rsample(jax.random.key(0))


@pytest.mark.slow
def test_conditional_draws_and_survival_follow_the_outcomes(chances):
    joint, value = small(**oracle.masks(["omr"])), np.array([1, np.nan, 0])
    given = np.where((OUTCOMES[:, 0] == 1) & (OUTCOMES[:, 2] > 0), chances, 0)
    given /= given.sum()
    draws = jax.jit(lambda key: joint.sample_conditional(key, value, (3000,)))(jax.random.key(1))
    assert agreement((np.asarray(draws) == OUTCOMES).all(-1), given) > LEVEL
    times = np.array([-1, 0, 1, 1.5, 2, 3])
    curve = jax.jit(lambda t: joint.conditional_survival(value, 2, t))(times)
    np.testing.assert_allclose(curve[0], given @ (OUTCOMES[:, 2:] > times), rtol=1e-10)


@pytest.mark.slow
def test_residuals_are_conditional_cdfs_and_their_inverse_is_the_least_value(chances):
    table = chances.reshape(2, 3, 4)
    parts = table.sum((1, 2), keepdims=True), table.sum(2, keepdims=True), table
    cdfs = [p.cumsum(axis) / p.sum(axis, keepdims=True) for axis, p in enumerate(parts)]
    wanted = np.stack(np.broadcast_arrays(*cdfs), -1).reshape(-1, 3)
    residuals = np.asarray(small().rosenblatt(OUTCOMES))
    np.testing.assert_allclose(residuals, wanted, rtol=1e-10)
    past = np.minimum(residuals + np.array([0, 0, 1e-7]), 1)
    found = small().inverse_rosenblatt(np.stack([residuals, residuals - 1e-7, past]))
    following = np.minimum(OUTCOMES + np.array([0, 0, 1]), 3)
    np.testing.assert_array_equal(found, [OUTCOMES, OUTCOMES, following])


def test_a_value_that_is_no_whole_number_is_named():
    with pytest.raises(ValueError, match=r"value is 1.5 in column 1.*whole number"):
        small().log_prob([1, 1.5, 2])


def test_the_support_holds_whole_numbers_and_a_cures_inf():
    margins = [dist.Poisson(2.0), nac.Cure(dist.Weibull(1.0, 2.0), 0.3), dist.Bernoulli(0.5)]
    support = nac.NestedArchimedean(TREE, nac.Gumbel(THETA), margins).support
    value = np.array([[0, np.inf, 1], [7, 0.5, 0], [0.5, 1, 0], [-1, 1, 0], [0, 1, 2]])
    np.testing.assert_array_equal(support(value), [True, True, False, False, False])
    assert support(support.feasible_like(value)).all()
    assert support.is_discrete
    with pytest.raises(NotImplementedError, match="mark its unknown cells with missing"):
        dist.biject_to(cured().support)


def cured(share=0.3, **options):
    margins = nac.Cure(dist.Weibull(1.0, 2.0), share)
    return nac.NestedArchimedean(TREE, nac.Gumbel(THETA), margins, survival=TURNED, **options)


@pytest.mark.slow
def test_a_cure_agrees_with_the_oracle_on_both_sides():
    inf = np.inf
    rows = [
        ("ooo", [inf, inf, 0.7], [0, 0, 0]),
        ("oro", [0.4, 1.0, inf], [0, 0, 0]),
        ("rii", [1.0, 0.5, 0.5], [0, inf, inf]),
        ("iio", [6.0, 7.0, 1.0], [7, 8, 0]),  # on the plateau
        ("lom", [inf, 5.0, 0.0], [0, 0, 0]),
    ]
    statuses, value, upper = zip(*rows, strict=True)
    value, upper = np.array(value), np.array(upper)

    def log_prob(share, value):
        return cured(share, upper=upper, **oracle.masks(statuses)).log_prob(value)

    def wanted(share):
        options = {"cdfs": [exact.weibull(1, 2, share)] * 3, "survival": TURNED}
        each = zip(value, statuses, upper, strict=True)
        return np.array([expected(*row, np.isinf, **options) for row in each])

    found, slopes = jax.jit(lambda x: (log_prob(0.3, x), jax.jacrev(log_prob)(0.3, x)))(value)
    np.testing.assert_allclose(found, wanted(0.3), rtol=1e-9)
    np.testing.assert_allclose(slopes, (wanted(0.300001) - wanted(0.299999)) / 2e-6, rtol=1e-6)


@pytest.mark.slow
def test_cured_draws_are_inf_and_survive_a_round_trip():
    draws = np.asarray(cured().sample(jax.random.key(0), (2000,)))
    assert agreement(np.isinf(draws), 0.3) > LEVEL
    residuals = cured().rosenblatt(draws[:40])
    np.testing.assert_array_equal(residuals == 1, np.isinf(draws[:40]))
    np.testing.assert_allclose(cured().inverse_rosenblatt(residuals), draws[:40], rtol=1e-7)


@pytest.mark.slow
def test_conditional_draws_reach_the_cured_and_resolve_the_plateau():
    joint = cured(upper=np.full(3, 7.0), **oracle.masks(["rri"]))
    value = np.array([1.0, 0.5, 6.0])

    def predict(key):
        curve = joint.conditional_survival(value, 1, jnp.array([1.0, 50.0]))
        return joint.sample_conditional(key, value, (1000,))[:, 0], curve[0]

    draws, curve = map(np.asarray, jax.jit(predict)(jax.random.key(0)))
    assert agreement(np.stack([draws[:, 1] > 1, np.isinf(draws[:, 1])], -1), curve) > LEVEL
    assert uniformity(np.expm1(36 - draws[:, 2] ** 2) / np.expm1(-13)) > LEVEL
