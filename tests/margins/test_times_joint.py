"""The margins for times inside the joint distribution, against a pair's closed form."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
import times_oracle as oracle
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_nac as nac

TREE, THETA, INF = nac.Tree([0, 1]), 1.5, np.inf
KNOTS = np.array([[0.0, 1.0, 4.0], [0.0, 2.5, 3.0]])
WEIGHTS = np.array([[0.2, 0.5, 0.1, 0.4, 0.3], [0.1, 0.2, 0.6, 0.3, 0.5]])
SHARES = np.array([0.3, 0.15])
# Each cell is (lower, upper]: observed if they are equal, and missing if it is (0, inf].
ROWS = np.array(
    [
        [(0.5, 0.5), (3.5, 3.5)],
        [(2.0, INF), (1e-6, 1e-6)],
        [(0.0, 1.2), (0.7, 2.9)],
        [(0.0, INF), (6.0, INF)],
        [(INF, INF), (1.0, 1.0)],  # known to be cured
        [(INF, INF), (INF, INF)],
        [(60.0, 61.0), (2.0, 2.0)],  # on the plateau
    ]
)
LOG_RATIOS = np.linspace(-0.6, 0.6, ROWS[..., 0].size).reshape(-1, 2)


def exact_log_mass(row, margins, survival):
    def above(j, t):
        return mp.exp(-margins[j][0](mp.mpf(min(t, 1e9)))) if t else mp.mpf(1)

    def terms(j):
        """(weight, u, whether the copula is differentiated in u)."""
        lower, upper = row[j].tolist()
        if lower == upper < INF:
            s = above(j, lower)
            return [(margins[j][1](mp.mpf(lower)) * s, s if survival else 1 - s, 1)]
        ends = [(1, above(j, lower)), (-1, above(j, upper) if upper < INF else 0)]
        return [(w, s, 0) if survival else (-w, 1 - s, 0) for w, s in ends]

    def clayton(u, v, du, dv):
        if not (u and v):
            return 0
        power = (u**-THETA + v**-THETA - 1) ** (-1 / mp.mpf(THETA) - du - dv)
        return (1 + THETA * du * dv) * power * (u**du * v**dv) ** (-THETA - 1)

    return mp.log(sum(a * b * clayton(u, v, i, j) for a, u, i in terms(0) for b, v, j in terms(1)))


@pytest.mark.slow
@pytest.mark.parametrize("survival", [True, False])
def test_every_kind_of_cell_with_entry_covariates_and_a_cure(survival):
    lower, upper = ROWS[..., 0], ROWS[..., 1]
    entry = np.where(lower > 0.2, 0.2, 0.0)
    masks = {
        "missing": (lower == 0) & (upper == INF),
        "left_censored": (lower == 0) & (upper < INF),
        "right_censored": (lower > 0) & (lower < INF) & (upper == INF),
        "interval_censored": (lower > 0) & (lower < upper) & (upper < INF),
    }
    value = np.where(masks["left_censored"], upper, lower)

    def log_prob(x):
        baseline = nac.Cure(nac.SplineHazard(KNOTS, WEIGHTS * x), SHARES * x**2)
        margins = nac.ProportionalHazards(baseline, LOG_RATIOS * x)
        joint = nac.NestedArchimedean(
            TREE, nac.Clayton(THETA), margins, survival=survival, upper=upper, entry=entry, **masks
        )
        return joint.log_prob(value)

    def exact(x):
        for row, start, ratios in zip(ROWS, entry, LOG_RATIOS, strict=True):
            margins = [
                oracle.proportional(oracle.cure(oracle.spline(k, w * x), share * x**2), r * x)
                for k, w, share, r in zip(KNOTS.tolist(), WEIGHTS, SHARES, ratios, strict=True)
            ]
            seen = np.stack([start, [INF, INF]], -1)
            yield exact_log_mass(row, margins, survival) - exact_log_mass(seen, margins, survival)

    def with_total(x):
        logs = log_prob(x)
        return logs.sum(), logs

    slope, found = jax.jit(jax.grad(with_total, has_aux=True))(1.0)
    with mp.workdps(80):
        step = mp.mpf(10) ** -20
        expected, moved = list(exact(mp.mpf(1))), list(exact(1 + step))
        assert_allclose(found, [float(x) for x in expected], rtol=1e-9)
        assert_allclose(slope, float((sum(moved) - sum(expected)) / step), rtol=1e-8)


def test_a_row_with_invalid_parameters_spoils_no_other():
    # With as many rows as rates, the rates have the batch's shape by chance.
    def log_prob(rates, shares):
        margins = [nac.Cure(nac.PiecewiseExponential(k[1:], rates), shares) for k in KNOTS]
        logs = nac.NestedArchimedean(TREE, nac.Independence(), margins).log_prob(np.array([2, 2.0]))
        return logs[:2].sum(), logs

    rates, shares = np.array([0.5, 0.25, 2.0]), np.array([0.0, 0.4, 1.0])
    slopes, found = jax.jit(jax.grad(log_prob, (0, 1), has_aux=True))(rates, shares)
    expected = np.log(0.25 * 0.5) - 0.75 - 1.0
    assert_allclose(found, [expected, expected + 2 * np.log(0.6), -INF])
    assert_allclose(slopes[0], [2 * (2 - 3), 2 * (4 - 1), 0])
    assert_allclose(slopes[1], [-2, -2 / 0.6, 0])


def test_draws_have_their_margins_and_are_cured_together():
    margins = [
        nac.Cure(nac.SplineHazard(KNOTS[0], WEIGHTS[0]), 0.3),
        nac.ProportionalHazards(nac.Cure(dist.Weibull(2.0, 1.5), 0.25), np.log(0.5)),
    ]
    joint = nac.NestedArchimedean(TREE, nac.Clayton(THETA), margins, survival=True)

    @jax.jit
    def draw(key):
        times = joint.sample(key, (4000,))
        return times, jnp.stack([m.cdf(t) for m, t in zip(margins, times.T, strict=True)])

    times, levels = map(np.asarray, draw(jax.random.key(0)))
    both = (0.3**-THETA + 0.5**-THETA - 1) ** (-1 / THETA)
    assert stats.binomtest(int(np.isinf(times).all(-1).sum()), 4000, both).pvalue > 0.01
    for column, level, share in zip(times.T, levels, (0.3, 0.5), strict=True):
        assert stats.binomtest(int(np.isinf(column).sum()), 4000, share).pvalue > 0.01
        assert stats.kstest(level[np.isfinite(column)] / (1 - share), "uniform").pvalue > 0.01
    assert not joint.has_rsample
