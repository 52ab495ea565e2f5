"""Kendall's tau from censored and missing cells."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kendalltau

from numpyro_nac.data import concordance
from numpyro_nac.data.concordance import empirical_tau

KINDS = ("right_censored", "left_censored", "interval_censored", "missing")


@pytest.fixture(params=["small table", "large table"])
def _both_methods(request, monkeypatch):
    if request.param == "large table":
        monkeypatch.setattr(concordance, "_MOST_BITS", 0)


def clayton_times(rng, rows, dim=2):
    """Exponential times whose survival copula is Clayton with tau = 0.5."""
    return np.log1p(rng.exponential(size=(rows, dim)) / rng.gamma(0.5, size=(rows, 1))) / 2


def tau_by_enumeration(value, upper, kind):
    """Whole-number cells, each as the set of half-steps that it allows."""
    grid = np.arange(-1, 12, 0.5)
    sign = np.zeros((len(value), *value.shape))
    for column in range(value.shape[1]):
        allowed = [
            grid[[grid > v, grid <= v, (grid > v) & (grid <= u), grid == grid, grid == v][k]]
            for v, u, k in zip(value[:, column], upper[:, column], kind[:, column], strict=True)
        ]
        for a, b in itertools.permutations(range(len(value)), 2):
            if allowed[a].max() < allowed[b].min():
                sign[a, b, column], sign[b, a, column] = 1, -1
    sign = sign.reshape(-1, value.shape[1])
    return (sign.T @ sign) / (abs(sign).T @ abs(sign))


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("_both_methods")
def test_every_kind_of_cell_with_touching_bounds(seed):
    rng = np.random.default_rng(seed)
    value = rng.integers(0, 7, (50, 4)).astype(float)
    upper = value + rng.integers(1, 4, value.shape)
    kind = np.minimum(rng.integers(0, 6, value.shape), 4)
    masks = {name: kind == index for index, name in enumerate(KINDS)}
    found = empirical_tau(np.where(masks["missing"], np.nan, value), upper=upper, **masks)
    assert_allclose(found, tau_by_enumeration(value, upper, kind), atol=1e-14)


@pytest.mark.parametrize("rows", [2, 3, 64, 65, 1000])
@pytest.mark.usefixtures("_both_methods")
def test_complete_data_give_the_usual_tau(rows):
    value = clayton_times(np.random.default_rng(rows), rows, 3) * [1, -1, 1]
    expected = pd.DataFrame(value).corr("kendall")
    assert_allclose(empirical_tau(value), expected, atol=1e-14)


def test_a_large_cohort_is_exact_in_little_memory_even_for_a_rare_column():
    value = clayton_times(np.random.default_rng(0), 85_229, 3)
    value[40:, 2] = np.nan
    tracemalloc.start()
    tau = empirical_tau(value, missing=np.isnan(value))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 * value.nbytes
    assert_allclose(tau[0, 1], kendalltau(*value[:, :2].T).statistic, atol=1e-14)
    assert_allclose(tau[1, 2], kendalltau(*value[:40, 1:].T).statistic, atol=1e-14)


@pytest.mark.parametrize(("is_dependent", "tau"), [(True, 0.5), (False, 0.0)])
def test_shared_follow_up_adds_no_bias_to_clayton_or_independence(is_dependent, tau):
    rng = np.random.default_rng(1)
    time = clayton_times(rng, 20_000) if is_dependent else rng.exponential(size=(20_000, 2))
    end = rng.exponential(size=(20_000, 1))
    value = np.minimum(time, end)
    assert empirical_tau(value, right_censored=time > end)[0, 1] == pytest.approx(tau, abs=0.025)
    assert empirical_tau(value)[0, 1] > tau + 0.05  # the masks matter


def test_the_documented_biases():
    time = clayton_times(np.random.default_rng(2), 20_000)
    median = np.log(2)
    # Dependence is strongest at late times, which each of these hides or shows.
    assert empirical_tau(np.maximum(time, median), left_censored=time <= median)[0, 1] > 0.6
    visit = np.floor(2 * time)
    assert empirical_tau(visit, interval_censored=True, upper=visit + 1)[0, 1] > 0.6


@pytest.mark.usefixtures("_both_methods")
def test_columns_without_an_order_give_nan():
    value = clayton_times(np.random.default_rng(3), 20, 4)
    value[:, 0] = 1.0
    value[:10, 2] = value[10:, 3] = np.nan
    tau = empirical_tau(value, right_censored=[False, True, False, False], missing=np.isnan(value))
    assert_array_equal(tau, np.where(np.eye(4), 1.0, np.nan))


@pytest.mark.parametrize(
    ("value", "masks", "message"),
    [
        ([1.0, 2.0], {}, r"shape \(2,\)"),
        (np.zeros((0, 2)), {}, r"shape \(0, 2\)"),
        (pd.DataFrame({"a": [1, 2], "b": [1, np.nan]}), {}, "NaN in column 'b' of row 1"),
        (np.eye(2), {"right_censored": np.eye(2) + 1}, "coded as in R"),
        (np.eye(2), {"right_censored": True, "missing": True}, "Both right_censored and missing"),
        (np.eye(2), {"missing": np.zeros((3, 2))}, "value has 2 rows"),
        (np.eye(2), {"interval_censored": True}, "go together"),
        (np.eye(2), {"interval_censored": True, "upper": 1.0}, r"\(1.0, 1.0\], which is empty"),
        (np.eye(2), {"interval_censored": True, "upper": np.nan}, "which is empty"),
    ],
)
def test_faulty_input_is_refused(value, masks, message):
    with pytest.raises(ValueError, match=message):
        empirical_tau(value, **masks)
