"""``survival`` column by column, and one column's survival function given its row."""

import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from draws import LEVEL, agreement, independence, uniformity

import numpyro_nac as nac

SPEC, TREE = [0, [1, 2]], nac.Tree(["a", ["b", "c"]], ["a", "b", "c"])
GENERATORS, TURNED = [("Clayton", 0.8), ("Clayton", 2.5)], (True, False, True)
WEIBULL = np.array([1.0, 2.0, 1.5]), np.array([0.8, 1.3, 2.0])
STATUSES = ["ooo", "rro", "llm", "iol", "omi", "rir"]
VALUE = np.random.default_rng(0).uniform(0.5, 2.0, (len(STATUSES), 3))
UPPER, ENTRY = VALUE + 0.7, np.array([0.2, 0.4, 0.0])


def joint(survival=TURNED, **options):
    generator, margins = nac.Clayton(np.array([0.8, 2.5])), dist.Weibull(*WEIBULL)
    return nac.NestedArchimedean(TREE, generator, margins, survival=survival, **options)


def expected(value, status, **options):
    options = {"weibull": WEIBULL, "survival": TURNED} | options
    return oracle.log_prob(SPEC, GENERATORS, value, status, **options)


def test_each_form_of_survival_is_read_alike():
    for given in [list(TURNED), np.array(TURNED), {"c": True, "a": True}]:
        assert joint(given).survival == TURNED
    assert pickle.loads(pickle.dumps(joint())).survival == TURNED
    assert joint([True] * 3).survival is True
    assert joint({}).survival is False


@pytest.mark.parametrize(
    ("survival", "message"),
    [
        ([True, False], "2 entries, but the tree has 3"),
        ({"d": True}, "'d', which is not a column"),
        ([0, 1, 1], "Pass True or False"),
        (["a", "c"], "Pass True or False"),
        ({"a": "yes"}, "Pass True or False"),
    ],
)
def test_a_faulty_survival_is_refused(survival, message):
    with pytest.raises((TypeError, ValueError), match=message):
        joint(survival)


@pytest.mark.slow
def test_the_likelihood_agrees_with_the_oracle_under_traced_masks_and_entry():
    log_prob = jax.jit(lambda x, masks: joint(upper=UPPER, entry=ENTRY, **masks).log_prob(x))
    rows = zip(VALUE, STATUSES, UPPER, strict=True)
    wanted = [expected(x, status, upper=upper, entry=ENTRY) for x, status, upper in rows]
    np.testing.assert_allclose(log_prob(VALUE, oracle.masks(STATUSES)), wanted, rtol=1e-9)


def test_uniform_margins_are_turned_too():
    copula = nac.NestedArchimedean(TREE, nac.Clayton(np.array([0.8, 2.5])), survival=TURNED)
    u = np.array([1e-9, 0.3, 0.9])
    assert copula.log_prob(u) == pytest.approx(expected(u, "ooo", weibull=None), rel=1e-10)


@pytest.mark.slow
def test_draws_match_both_orthants_and_have_uniform_residuals():
    draws, x = joint().sample(jax.random.key(0), (4000,)), VALUE[0]
    below, above = jax.jit(lambda x: (joint().log_cdf(x), joint().log_survival(x)))(x)
    np.testing.assert_allclose([below, above], [expected(x, "lll"), expected(x, "rrr")], rtol=1e-9)
    assert agreement((draws <= x).all(-1), np.exp(below)) > LEVEL
    assert agreement((draws > x).all(-1), np.exp(above)) > LEVEL
    residuals = joint().rosenblatt(draws)
    assert min(uniformity(residuals), independence(residuals)) > LEVEL


def test_opposite_columns_have_their_tau_negated_and_no_tail_dependence():
    root, child = 0.8 / 2.8, 2.5 / 4.5
    tau = [[1, -root, root], [-root, 1, -child], [root, -child, 1]]
    np.testing.assert_allclose(joint().kendall_tau(), tau)
    low, high = joint().tail_dependence()
    np.testing.assert_allclose(low, np.eye(3))
    np.testing.assert_allclose(high, np.eye(3) + 2 ** (-1 / 0.8) * np.diag([1, 0, 1])[::-1])
    low, high = joint([True, False, False]).tail_dependence()
    assert (low[1, 2], high[1, 2]) == pytest.approx((2 ** (-1 / 2.5), 0))


@pytest.mark.parametrize("column", [0, "b"])
def test_conditional_survival_is_a_ratio_of_the_oracles_masses(column):
    times, index = np.array([0.1, 0.45, 1.0, 1.9, 12.0]), int(column == "b")
    model = joint(upper=UPPER, entry=ENTRY, **oracle.masks(STATUSES))
    found = jax.jit(lambda x, t: model.conditional_survival(x, column, t))(VALUE, times)
    assert found.shape == (len(VALUE), len(times))
    for x, status, upper, curve in zip(VALUE, STATUSES, UPPER, found, strict=True):
        letter, at = status[index], np.arange(3) == index
        start = ENTRY[index] if letter in "lm" else x[index]
        stop = {"i": upper[index], "r": np.inf, "m": np.inf}.get(letter, x[index])
        interval = status[:index] + "i" + status[index + 1 :]
        for t, chance in zip(times, curve, strict=True):
            wanted = float(t < stop)
            if start < t < stop:
                ends = np.where(at, t, x), np.where(at, stop, upper)
                part = expected(ends[0], interval, upper=ends[1], entry=ENTRY)
                wanted = np.exp(part - expected(x, status, upper=upper, entry=ENTRY))
            assert chance == pytest.approx(wanted, rel=1e-8, abs=0)


@pytest.mark.parametrize(
    ("column", "times", "message"),
    [
        ("d", [1.0], "not one of the tree's 3 columns"),
        (3, [1.0], "not one of the tree's 3 columns"),
        ([0, 1], [1.0], "one column's name or index"),
        (0, np.ones((2, 4)), "times has the shape"),
        (0, [np.nan], "times holds NaN"),
    ],
)
def test_conditional_survival_names_a_faulty_argument(column, times, message):
    with pytest.raises((TypeError, ValueError), match=message):
        joint().conditional_survival(VALUE, column, times)
