"""The margins for times by themselves: values, gradients, quantiles, draws and errors."""

import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
import times_oracle as oracle
from numpy.testing import assert_allclose, assert_array_equal
from scipy import interpolate, stats

from numpyro_nac import Cure, PiecewiseExponential, ProportionalHazards, SplineHazard
from numpyro_nac.margins.times.cured import cured_level, log_mass_between

OURS = SimpleNamespace(
    piecewise=PiecewiseExponential,
    spline=SplineHazard,
    proportional=ProportionalHazards,
    cure=Cure,
    weibull=dist.Weibull,
    log_normal=dist.LogNormal,
)
# Each is built by either OURS or the oracle, from one vector of parameters.
CASES = {
    "piecewise": (lambda m, p: m.piecewise(p[:2], p[2:]), [0.7, 2.5, 1e-12, 0.4, 3.0]),
    "uneven spline": (
        lambda m, p: m.spline([0, p[0], 2, p[1]], p[2:]),
        [0.7, 4.0, 1e-20, 0.3, 2.0, 0.5, 0.1, 1e-9],
    ),
    "cure of hazards": (
        lambda m, p: m.cure(m.proportional(m.spline([0, 1.5, 4], p[2:], 1), p[0]), p[1]),
        [0.4, 0.8, 0.3, 1.0, 0.6],
    ),
    "hazards of cure": (
        lambda m, p: m.proportional(m.cure(m.weibull(p[0], p[1]), p[2]), p[3]),
        [2.0, 1.4, 0.2, -0.7],
    ),
    "hazards of log-normal": (
        lambda m, p: m.proportional(m.log_normal(p[0], p[1]), p[2]),
        [0.3, 0.8, 1.1],
    ),
}
TIMES = np.array([1e-200, 1e-9, 0.3, 1.0, 2.0, 3.9, 11.0, 90.0, 1e8])
KNOTS, WEIGHTS = np.array([0.0, 1.0, 2.5, 4.0]), np.array([0.2, 0.5, 0.1, 0.4, 0.3, 0.2])
WEIBULL = dist.Weibull(1.0, 2.0)


def three_logs(margin, t):
    return jnp.stack([margin.log_prob(t), margin.log_survival(t), margin.log_cdf(t)], -1)


def as_floats(numbers):
    return np.array(numbers, dtype=object).astype(float)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_hold_in_both_tails(name):
    build, p = CASES[name]
    p = np.array(p)

    # Scaling the parameters and the time gives derivatives that are all of one size.
    def scaled(factors, t):
        logs = three_logs(build(OURS, p * factors[1:]), t * factors[0])
        return logs, logs

    ones = np.ones(len(p) + 1)
    slopes, logs = jax.jit(jax.vmap(jax.jacrev(scaled, has_aux=True), (None, 0)))(ones, TIMES)

    def exact(t, index=0, step=0):
        moved = [mp.mpf(x) * (1 + step * (j == index)) for j, x in enumerate([t, *p])]
        return np.array(oracle.logs(build(oracle, moved[1:]), moved[0]))

    with mp.workdps(260):
        step = mp.mpf(10) ** -30
        values = as_floats([exact(t) for t in TIMES])
        differences = [
            [(exact(t, j, step) - exact(t)) / step for j in range(len(ones))] for t in TIMES
        ]
    assert_allclose(logs, values, rtol=2e-12, atol=1e-300)
    error = np.abs(slopes - as_floats(differences).transpose(0, 2, 1))
    assert np.all(error <= 1e-9 * np.abs(slopes) + 1e-13 * np.abs(values)[..., None])


@pytest.mark.parametrize("name", CASES)
def test_quantiles_invert_the_cdf_and_have_its_implicit_gradient(name):
    build, p = CASES[name]
    q = np.array([1e-250, 1e-14, 1e-4, 0.1, 0.19, 0.5, 0.9, 1 - 1e-12])
    direction = np.linspace(-1, 2, len(p)) * p

    def quantiles(p):
        return build(OURS, p).icdf(q)

    times, slopes = jax.jit(lambda p: jax.jvp(quantiles, (p,), (direction,)))(np.array(p))
    with mp.workdps(80):
        step = mp.mpf(10) ** -30
        cumulative, hazard = build(oracle, [mp.mpf(x) for x in p])
        moved, _ = build(oracle, [x + step * d for x, d in zip(p, direction, strict=True)])
        for level, t, slope in zip(q, times.tolist(), slopes, strict=True):
            target, t = -mp.log1p(-mp.mpf(level)), mp.mpf(t)
            if target > cumulative(mp.mpf(1e300)):
                assert (t, slope) == (mp.inf, 0)
                continue
            assert cumulative(t * (1 - 1e-12)) < target < cumulative(t * (1 + 1e-12))
            assert_allclose(slope, float((cumulative(t) - moved(t)) / step / hazard(t)), rtol=1e-8)


@pytest.mark.parametrize("degree", [0, 2, 5])
def test_each_outcome_has_its_own_knots_and_the_splines_are_scipys(degree):
    rng = np.random.default_rng(degree)
    knots = np.cumsum(rng.exponential(size=(3, 30)), -1)
    knots -= knots[:, :1]
    weights = rng.exponential(0.1, size=(2, 1, 29 + degree))
    times = np.concatenate([rng.uniform(0, 1, (40, 3)) * knots[:, -1], knots.T[-1:]])
    margin = SplineHazard(knots, weights, degree)
    assert margin.batch_shape == (2, 3)
    logs = jax.jit(three_logs)(margin, times[:, None])
    for row, column in np.ndindex(2, 3):
        k, t = np.pad(knots[column], degree, "edge"), times[:, column]
        scale = (degree + 1) / (k[degree + 1 :] - k[: -degree - 1])
        hazard = interpolate.BSpline(k, weights[row, 0] * scale, degree)
        cumulative = hazard.antiderivative()(t)
        expected = np.stack([np.log(hazard(t)) - cumulative, -cumulative], -1)
        assert_allclose(logs[:, row, column, :2], expected, rtol=1e-11)
    assert_allclose(logs[-1, :, 0, 1], -weights.sum((1, 2)), rtol=1e-13)


@pytest.mark.quick
def test_a_piece_holds_its_right_end():
    margin = PiecewiseExponential([1, 3], [2.0, 0.5, 0.25])
    assert_allclose(margin.log_prob([1.0, 3.0]), np.log([2.0, 0.5]) - [2.0, 3.0], rtol=1e-14)
    assert_allclose(PiecewiseExponential([], [2.0]).cdf(1.0), stats.expon.cdf(2.0), rtol=1e-14)


def test_the_ends_of_the_line_and_the_mass_at_infinity():
    def ends(share):
        margin = Cure(dist.Uniform(1.0, 3.0), share, validate_args=False)
        times = np.array([-1.0, 0.0, 2.0, 5.0, np.inf, np.nan])
        q = np.array([0.0, 0.375, 0.75, np.nextafter(0.75, 1), 1.0, 1.5])
        return three_logs(margin, times), margin.cdf(times), margin.icdf(q)

    (logs, cdf, quantiles), (slopes, _, _) = jax.jit(lambda s: jax.jvp(ends, (s,), (1.0,)))(0.25)
    assert_allclose(cdf, [0, 0, 0.375, 0.75, 1, np.nan])
    assert_allclose(np.exp(logs[:, 0]), [0, 0, 0.375, 0, 0.25, np.nan])
    assert_allclose(np.exp(logs[:, 1]), 1 - cdf)
    assert_allclose(np.exp(logs[:, 2]), cdf)
    assert_allclose(quantiles, [1, 2, 3, np.inf, np.inf, np.nan])
    assert_allclose([slopes[3, 1], slopes[4, 0]], 4.0)


def test_a_share_of_zero_is_the_base_and_keeps_its_derivative():
    def logs(share, t):
        return (three_logs(Cure(WEIBULL, share), t),) * 2

    t = np.array([1e-100, 0.5, 20.0, 1e100])
    slopes, found = jax.jit(jax.vmap(jax.jacrev(logs, has_aux=True), (None, 0)))(0.0, t)
    assert_allclose(found[:, :2].T, [np.log(2 * t) - t**2, -(t**2)], rtol=1e-12)
    assert_allclose(slopes[:3, 1], np.expm1(t[:3] ** 2), rtol=1e-11)


def test_the_cured_share_and_the_plateau_at_any_depth():
    @jax.jit
    def found():
        inner = Cure(WEIBULL, 0.3)
        halves = dist.Categorical(np.array([0.5, 0.5]))
        margins = [
            Cure(inner, 0.5).expand((1,)),
            ProportionalHazards(inner, np.log(2.0)),
            dist.TransformedDistribution(inner, dist.transforms.AffineTransform(0.0, 0.5)),
            dist.MixtureGeneral(halves, [inner, WEIBULL]),
            dist.MixtureSameFamily(halves, Cure(WEIBULL, np.array([0.0, 0.4]))),
        ]
        ends = jnp.array(6.0), jnp.array(7.0)
        logs = [(cured_level(m).log.sum(), log_mass_between(m, *ends)[0].sum()) for m in margins]
        return jnp.exp(jnp.array(logs))

    mass = np.exp(-36) - np.exp(-49)
    shares, masses = found().T
    assert_allclose(shares, [0.65, 0.09, 0.3, 0.15, 0.2], rtol=1e-13)
    expected = [0.35 * mass, 0.42 * mass, 0.7 * np.exp(-144), 0.85 * mass, 0.8 * mass]
    assert_allclose(masses, expected, rtol=1e-12)


def test_draws_follow_the_cdf_and_only_a_cure_has_no_rsample():
    base = ProportionalHazards(SplineHazard(KNOTS, WEIGHTS), np.array([-1.0, 1.0]))
    margin = Cure(base, 0.3)
    draws = np.asarray(margin.sample(jax.random.key(0), (4000,)))
    assert draws.shape == (4000, 2)
    for column, levels in zip(draws.T, np.asarray(margin.cdf(draws)).T, strict=True):
        assert stats.binomtest(int(np.isinf(column).sum()), 4000, 0.3).pvalue > 0.01
        assert stats.kstest(levels[np.isfinite(column)] / 0.7, "uniform").pvalue > 0.01
    assert base.has_rsample
    assert not margin.has_rsample
    assert not ProportionalHazards(margin, 0.0).has_rsample

    def total(log_ratio):
        exponential = ProportionalHazards(PiecewiseExponential([1.0], [2.0, 2.0]), log_ratio)
        return exponential.rsample(jax.random.key(1), (9,)).sum()

    value, slope = jax.jit(jax.value_and_grad(total))(0.3)
    assert_allclose(slope, -value, rtol=1e-13)


def test_pytrees_and_pickles_and_invalid_traced_parameters():
    margin = Cure(ProportionalHazards(SplineHazard(KNOTS, WEIGHTS[:5], 2), 0.3), 0.2)
    evaluate = jax.jit(lambda m: m.log_survival(1.5))
    expected = oracle.cure(oracle.proportional(oracle.spline(KNOTS, WEIGHTS[:5], 2), 0.3), 0.2)
    assert_allclose(evaluate(pickle.loads(pickle.dumps(margin))), -float(expected[0](1.5)))
    leaves, structure = jax.tree.flatten(margin)
    assert len(leaves) == 4
    for index, leaf in enumerate(leaves):
        broken = np.asarray(leaf[::-1] if np.shape(leaf) == (4,) else leaf - np.inf)
        changed = structure.unflatten([*leaves[:index], broken, *leaves[index + 1 :]])
        assert_array_equal(evaluate(changed), np.nan)


def test_single_precision():
    with jax.enable_x64(False):
        margin = Cure(SplineHazard(KNOTS, WEIGHTS), 0.2)
        times = np.array([1e-30, 0.5, 3.0, 9.0])
        logs, back = jax.jit(lambda m, t: (three_logs(m, t), m.icdf(m.cdf(t))))(margin, times)
    exact = oracle.cure(oracle.spline(KNOTS, WEIGHTS), 0.2)
    assert logs.dtype == back.dtype == np.float32
    assert_allclose(logs, as_floats([oracle.logs(exact, mp.mpf(t)) for t in times]), rtol=2e-5)
    assert_allclose(back, times, rtol=1e-4)


FALLING = dist.transforms.PowerTransform(-1.0)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PiecewiseExponential([2, 1], [1, 1, 1]), "sorted.*2 is followed by 1 at index 1"),
        (lambda: PiecewiseExponential([0, 1], [1, 1, 1]), "breaks must be positive"),
        (lambda: PiecewiseExponential([1, np.inf], [1, 1, 1]), "breaks must be finite"),
        (lambda: PiecewiseExponential([1, 2], [1, 1]), "3 rates for 2 breaks"),
        (lambda: PiecewiseExponential([1], [1, -1]), "rates must be positive.*-1 at index 1"),
        (lambda: PiecewiseExponential([], 1.0), "rates must be a vector"),
        (lambda: SplineHazard([[0, 1, 2], [0, 1, 1]], np.ones(5)), r"sorted.*index \(1, 2\)"),
        (lambda: SplineHazard([1, 2], np.ones(4)), "starts at 0"),
        (lambda: SplineHazard([0], np.ones(3)), "at least 2"),
        (lambda: SplineHazard(KNOTS, np.ones(4)), "6 weights for 4 knots and degree 3"),
        (lambda: SplineHazard(KNOTS, 0 * WEIGHTS), "weights must be positive"),
        (lambda: SplineHazard(KNOTS, WEIGHTS, 3.0), "degree must be a whole number"),
        (lambda: SplineHazard([KNOTS] * 2, [WEIGHTS] * 3), "do not broadcast"),
        (lambda: Cure(WEIBULL, 1.0), r"share must be in \[0, 1\), but it is 1"),
        (lambda: Cure(WEIBULL, [0.5, -0.1]), r"share must be in \[0, 1\).*-0.1 at index 1"),
        (lambda: Cure(dist.Poisson(2.0), 0.5), "discrete"),
        (lambda: Cure(dist.TransformedDistribution(Cure(WEIBULL, 0.1), FALLING), 0.1), "must rise"),
        (lambda: ProportionalHazards(dist.Normal(), 0.0), "positive line"),
        (lambda: ProportionalHazards(WEIBULL, [0.0, np.nan]), "blank covariate"),
    ],
)
def test_faults_are_named_even_under_jit(build, message):
    with pytest.raises(ValueError, match=message):
        build()
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(build)
