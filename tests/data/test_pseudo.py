"""Pseudo-observations against ranks, sums by hand and known margins."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_nac as nac

pytestmark = pytest.mark.filterwarnings("error")


def column(*cells):
    return np.array(cells)[:, None]


@pytest.mark.quick
def test_complete_columns_give_mean_ranks_without_the_missing_cells():
    rng = np.random.default_rng(0)
    value, missing = rng.normal(size=(60, 3)).round(1), rng.random((60, 3)) < [0, 0.3, 1]
    ranks = stats.rankdata(np.where(missing, np.nan, value), axis=0, nan_policy="omit")
    found = nac.pseudo_observations(value, missing=missing)
    assert_allclose(found, ranks / ((~missing).sum(axis=0) + 1), rtol=1e-12)


@pytest.mark.quick
def test_kaplan_meier_by_hand():
    # The CDF steps to 1/5 at 1, to 2/5 at 2 with the censored 2 still at risk, and to 7/10 at 3.
    found = nac.pseudo_observations(column(1, 2, 2, 3, 4), right_censored=column(0, 1, 0, 0, 1))
    assert_allclose(found, (5 * column(0.1, 0.4, 0.3, 0.55, 0.7) + 0.5) / 6)


def test_a_detection_limit_includes_the_values_that_equal_it():
    # Going down, the CDF is 3/4 below 3. X <= 2 does not say that X < 2, so it is 3/8 below 2.
    found = nac.pseudo_observations(column(1, 2, 2, 3), left_censored=column(0, 1, 0, 0))
    assert_allclose(found, (4 * column(3 / 16, 3 / 4, 9 / 16, 7 / 8) + 0.5) / 5)


@pytest.mark.parametrize("side", ["right_censored", "left_censored"])
def test_a_known_margin_is_recovered_where_ranks_fail(side):
    rng = np.random.default_rng(1)
    x, limit = rng.normal(size=(2, 4000, 1))
    mask = x > limit if side == "right_censored" else x <= limit
    value = np.where(mask, limit, x)
    truth = stats.norm.cdf(value)
    assert np.abs(nac.pseudo_observations(value, **{side: mask}) - truth).mean() < 0.01
    assert np.abs(nac.pseudo_observations(value) - truth).mean() > 0.1


def test_a_two_stage_fit_finds_the_simulated_dependence():
    rng, rows = np.random.default_rng(2), 3000
    frailty = rng.gamma(1 / 2.0, size=(rows, 1))  # Clayton's, with theta 2
    time = np.log1p(rng.exponential(size=(rows, 2)) / frailty) ** 0.7
    end, missing = rng.exponential(3, (rows, 2)), rng.random((rows, 2)) < 0.1
    masks = {"right_censored": (time > end) & ~missing, "missing": missing}
    u = nac.pseudo_observations(np.where(missing, np.nan, np.minimum(time, end)), **masks)
    thetas = np.linspace(1, 3, 21)
    copula = nac.NestedArchimedean(
        nac.Tree([0, 1]), nac.Clayton(thetas[:, None, None]), survival=True, **masks
    )
    log_likelihood = jax.jit(copula.log_prob)(u).sum(axis=1)
    assert np.isfinite(log_likelihood).all()
    assert thetas[log_likelihood.argmax()] == pytest.approx(2, abs=0.25)


@pytest.mark.parametrize("side", ["right_censored", "left_censored"])
@pytest.mark.parametrize("mask", [(1, 1, 1), (1, 0, 0), (0, 0, 1)])
def test_the_ends_stay_inside(side, mask):
    found = nac.pseudo_observations(column(1, 2, 3), **{side: column(*mask)})
    assert ((found > 0) & (found < 1)).all()


@pytest.mark.parametrize(
    ("value", "masks", "message"),
    [
        ([1.0, 2.0], {}, r"array of \(rows, columns\)"),
        (column(1, np.nan), {}, "NaN in column 0 of row 1"),
        (column(1, np.inf), {}, "inf in column 0 of row 1"),
        (column(1, 2), {"right_censored": column(1, 2)}, "coded as in R"),
        (column(1, 2), {"right_censored": column(1, 0, 0)}, "but value has 2"),
        (column(1, 2), {"right_censored": column(1, 0), "missing": column(1, 0)}, "one mask"),
        (column(1, 2), {"right_censored": column(1, 0), "left_censored": column(0, 1)}, "one side"),
        (column(1, 2), {"interval_censored": column(0, 1), "upper": 3.0}, "interval in column 0"),
        (column(1, 2), {"entry": 0.5}, "selected on all its columns"),
    ],
)
def test_refusals(value, masks, message):
    with pytest.raises(ValueError, match=message):
        nac.pseudo_observations(value, **masks)
