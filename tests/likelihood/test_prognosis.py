"""Cumulative incidence, restricted means and conditional quantiles."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import prognosis_oracle as oracle
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_nac as nac

INF = np.inf
PAIR, TRIPLE = nac.Tree([0, 1]), nac.Tree([0, 1, 2])
TIMES, LEVELS = np.array([3.0, 0.01, 1.0, 7.5]), np.array([0.001, 0.5, 0.95])
# Observed, right-, left- and interval-censored, and missing: for the target, then for the terminal.
KINDS = [1.5, (0.5, INF), (0, 4.0), (0.7, 5.0), (0, INF)]
OTHER_KINDS = [2.5, (2.0, INF), (0, 3.5), (1.0, 2.8), (0, INF)]
EVERY_PAIR = [*itertools.product(KINDS, OTHER_KINDS), (2.5, 2.5), (3.0, 1.0), ((2.0, INF), 1.0)]
RIGHT_CENSORED = [*itertools.product([1.5, (0.5, INF), (0, INF)], [2.5, (2.0, INF), (0, INF)])]
BREAKS, RATES = [1.0, 2.2, 6.0], [[0.5, 0.05, 0.8, 0.2], [0.1, 0.6, 0.1, 0.3]]
MARGINS = {
    "infinite at 0": (
        dist.Weibull(np.array([4.0, 6.0]), np.array([0.3, 1.7])),
        [oracle.weibull(4.0, 0.3), oracle.weibull(6.0, 1.7)],
    ),
    "piecewise": (
        nac.PiecewiseExponential(BREAKS, RATES),
        [oracle.piecewise(BREAKS, rates) for rates in RATES],
    ),
    "cure": (
        nac.Cure(dist.Weibull(np.array([2.0, 3.0]), 1.2), np.array([0.3, 0.2])),
        [oracle.weibull(2.0, 1.2, 0.3), oracle.weibull(3.0, 1.2, 0.2)],
    ),
}


def predictions(joint, value, times=TIMES, levels=LEVELS, terminal=(1,)):
    return (
        joint.cumulative_incidence(value, 0, np.append(times, INF), terminal),
        joint.restricted_mean(value, 0, times),
        joint.conditional_quantile(value, 0, levels),
    )


def assert_agree(found, rows, terminal=(1,)):
    incidence, means, quantiles = found
    expected = [[row.incidence(0, t, terminal) for t in [*TIMES, INF]] for row in rows]
    assert_allclose(incidence, expected, rtol=0, atol=2e-8)
    assert_allclose(means, [[row.restricted_mean(0, t) for t in TIMES] for row in rows], rtol=1e-7)
    assert_allclose(quantiles, [[row.quantile(0, q) for q in LEVELS] for row in rows], rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "survival", "cells"),
    [
        ("piecewise", True, RIGHT_CENSORED),
        pytest.param("cure", True, RIGHT_CENSORED, marks=pytest.mark.slow),
        pytest.param("infinite at 0", True, EVERY_PAIR, marks=pytest.mark.slow),
        pytest.param("cure", False, EVERY_PAIR, marks=pytest.mark.slow),
    ],
)
def test_they_agree_with_quadrature(name, survival, cells):
    """Each row has its own theta, from nearly independent to nearly comonotone."""
    margin, margins = MARGINS[name]
    # Corners cancel in the oracle where an interval is unlikely, as under strong dependence.
    thetas = [0.05, 2.0, 150.0] if cells is RIGHT_CENSORED else [0.5, 4.0]
    cases = list(itertools.product(thetas, cells))
    value, masks = oracle.as_arguments([row for _, row in cases])
    family = nac.Clayton(np.array([[theta] for theta, _ in cases]))
    joint = nac.NestedArchimedean(PAIR, family, margin, survival=survival, **masks)
    rows = [oracle.Row(margins, [(1.0, theta, survival)], row) for theta, row in cases]
    assert_agree(predictions(joint, value), rows)


@pytest.mark.slow
def test_a_mixture_with_delayed_entry_and_two_terminal_columns():
    scales, entry = np.array([4.0, 6.0, 9.0]), 0.4
    cells = [
        ((0.5, INF), (2.0, INF), (1.0, INF)),
        ((0, INF), 2.5, (0, INF)),
        (1.5, (0, 3.5), (1.0, INF)),
        ((0, 4.0), (0, INF), (1.0, 2.8)),
    ]
    value, masks = oracle.as_arguments(cells)
    margin, parts = dist.Weibull(scales, 0.8), [(0.3, 6.0, True), (0.7, 1.0, False)]
    components = [
        nac.NestedArchimedean(TRIPLE, nac.Clayton(t), margin, survival=s, entry=entry, **masks)
        for _, t, s in parts
    ]
    seen = [[(max(c[0], entry), c[1]) if np.ndim(c) else c for c in row] for row in cells]
    rows = [oracle.Row([oracle.weibull(s, 0.8) for s in scales], parts, row) for row in seen]
    found = predictions(nac.Mixture([0.3, 0.7], components), value, terminal=[1, 2])
    assert_agree(found, rows, terminal=[1, 2])


def test_a_spike_of_little_weight_between_the_nodes_is_found():
    """Given the third column, one component puts the first within 0.1% of that value."""
    cells, parts = [((0, INF), (0, INF), x) for x in (0.37, 2.9)], [(1e-7, 3e3, True), (1, 1, True)]
    value, masks = oracle.as_arguments(cells)
    margin = dist.Exponential(np.array([0.3, 0.1, 0.3]))
    trees = [nac.NestedArchimedean(TRIPLE, nac.Clayton(t), margin, survival=True, **masks)
             for _, t, _ in parts]  # fmt: skip
    mixture = nac.Mixture([1e-7, 1 - 1e-7], trees)
    found = mixture.cumulative_incidence(value, 0, [20.0], [])
    assert_allclose(found, 1 - mixture.conditional_survival(value, 0, [20.0]), rtol=0, atol=2e-8)


@pytest.mark.slow
def test_they_agree_with_the_draws_of_a_nested_tree_with_spline_hazards():
    tree = nac.Tree([2, [0, 1]])
    weights = np.array([[0.3, 0.1, 0.5, 0.2, 0.4], [0.1, 0.2, 0.1, 0.6, 0.3], [0.2] * 5])
    margin = nac.ProportionalHazards(nac.SplineHazard([0.0, 2.0, 5.0], weights), 0.2)
    censored = {"right_censored": [True, True, False], "survival": True}
    joint = nac.NestedArchimedean(tree, nac.Gumbel([1.5, 3.0]), margin, **censored)
    value, count = np.array([0.5, 0.8, 2.0]), 20_000
    first, second, _ = np.asarray(joint.sample_conditional(jax.random.key(0), value, (count,))).T
    incidence, means, quantiles = map(np.asarray, predictions(joint, value))
    is_first = (first[:, None] <= np.append(TIMES, INF)) & (first < second)[:, None]
    samples = is_first, np.minimum(first[:, None], TIMES), first[:, None] <= quantiles
    for sample, expected in zip(samples, (incidence, means, LEVELS), strict=True):
        assert (abs(sample.mean(0) - expected) <= 4 * sample.std(0) / count**0.5 + 1e-12).all()


@pytest.mark.slow
def test_closed_forms_in_any_unit_of_time_and_at_the_ends():
    unit = np.array([[1e-7], [1.0], [1e7]])
    rates, times = np.array([0.2, 0.3]) / unit, unit * np.array([-1, 0, 1e-3, 2, 1e9, INF])
    joint = nac.NestedArchimedean(
        PAIR, nac.Independence(), dist.Exponential(rates), survival=True, missing=True
    )
    value, positive = np.zeros(2), np.maximum(times / unit, 0)
    incidence = joint.cumulative_incidence(value, 0, times, [1])
    assert_allclose(incidence, 0.4 * -np.expm1(-0.5 * positive), rtol=0, atol=2e-9)
    expected = np.where(times < 0, times, unit * -np.expm1(-0.2 * positive) / 0.2)
    assert_allclose(joint.restricted_mean(value, 0, times), expected, rtol=1e-7)
    quantiles = joint.conditional_quantile(value, 0, [0, 0.5, 1])
    assert_allclose(quantiles, unit * [0, np.log(2) / 0.2, INF], rtol=1e-12)


@pytest.mark.slow
def test_margins_on_the_whole_line():
    loc, scale = np.array([[0.0, 1.0], [-300.0, -299.0], [5e3, 4e3]]), np.array([[1], [0.5], [2e3]])
    margin = dist.Normal(loc, scale)
    joint = nac.NestedArchimedean(PAIR, nac.Independence(), margin, survival=True, missing=True)
    value, first, z = np.zeros(2), loc[:, :1], np.array([-1.0, 0.5])
    comes_first = stats.norm.cdf(np.diff(loc) / scale / 2**0.5)
    assert_allclose(
        joint.cumulative_incidence(value, 0, [INF], [1]), comes_first, atol=2e-8, rtol=0
    )
    means = joint.restricted_mean(value, 0, first + scale * [*z, INF])
    assert_allclose((means - first) / scale, [[*(z * stats.norm.sf(z) - stats.norm.pdf(z)), 0]] * 3,
                    atol=1e-6)  # fmt: skip
    quantiles = joint.conditional_quantile(value, 0, LEVELS)
    assert_allclose((quantiles - first) / scale, [stats.norm.ppf(LEVELS)] * 3, atol=1e-9)


@pytest.mark.slow
def test_an_interval_under_negative_dependence():
    """Its probability is smooth in the lower bound, though the generator's derivatives are not
    monotone. The exact value is a difference of Frank's conditional distribution."""
    masks = {"interval_censored": [True, False], "upper": 0.7, "survival": True}
    joint = nac.NestedArchimedean(PAIR, nac.Frank(-5.0), **masks)

    def above(x):
        given = np.expm1(5 * (1 - x)) / (np.expm1(5) + np.expm1(5 * (1 - x)) * np.expm1(3))
        return np.exp(3) * given

    lower = np.linspace(0.01, 0.69, 69)
    found = joint.log_prob(np.stack([lower, np.full(69, 0.4)], axis=-1))
    assert_allclose(found, np.log(above(lower) - above(0.7)), rtol=0, atol=1e-11)
    median = joint.conditional_quantile([0.1, 0.4], 0, [0.5])
    assert_allclose(above(median), (above(0.1) + above(0.7)) / 2, rtol=1e-10)


@pytest.mark.slow
def test_the_cured_never_have_the_event():
    masks = {"right_censored": [[False, True], [True, False], [True, True]], "survival": True}
    joint = nac.NestedArchimedean(PAIR, nac.Independence(), MARGINS["cure"][0], **masks)
    value = np.array([[INF, 1.0], [1.0, INF], [INF, 1.0]])
    cured = 0.3 / oracle.weibull(2.0, 1.2, 0.3).level(1.0, True)
    incidence = joint.cumulative_incidence(value, 0, [INF], [1])
    assert_allclose(incidence[:, 0], [0, 1 - cured, 0], rtol=0, atol=2e-8)
    means = joint.restricted_mean(value, 0, [5.0, INF])
    assert means[::2, 0].tolist() == [5, 5]
    assert (means[:, 1] == INF).all()
    quantiles = joint.conditional_quantile(value, 0, [0.999 - cured, 1.001 - cured])
    assert np.isinf(quantiles).tolist() == [[True, True], [False, True], [True, True]]


def _stretched(parameters, method):
    """A function of theta, a factor that moves the breaks, the landmark and the last time."""
    theta, factor, landmark, time = parameters
    base = nac.PiecewiseExponential(BREAKS, RATES)
    margin = dist.TransformedDistribution(base, dist.transforms.AffineTransform(0.0, factor))
    masks = {"right_censored": [[True, True], [False, True], [True, False], [True, True]]}
    joint = nac.NestedArchimedean(PAIR, nac.Clayton(theta), margin, survival=True, **masks)
    # The last row is impossible, and must not spoil the derivatives of the others.
    value = landmark * np.array([[1, 1], [3, 1], [0.5, 7], [1, 1]]) + np.c_[[0, 0, 0, INF]]
    point = time / 10 if method == "conditional_quantile" else time
    terminal = [[1]] * (method == "cumulative_incidence")
    return jnp.log(getattr(joint, method)(value, 0, point[None], *terminal)[:3]).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["cumulative_incidence", "restricted_mean", "conditional_quantile"]
)
def test_two_derivatives_agree_with_differences(method):
    point, step = np.array([2.0, 1.3, 0.6, 5.0]), 1e-4

    @jax.jit
    def derivatives(parameters, direction):
        return jax.jvp(
            jax.value_and_grad(lambda x: _stretched(x, method)), (parameters,), (direction,)
        )

    for index, direction in enumerate(np.eye(4)):
        (_, gradient), (_, curvature) = derivatives(point, direction)
        above, below = (derivatives(point + h * direction, direction)[0] for h in (step, -step))
        assert_allclose(gradient[index], (above[0] - below[0]) / (2 * step), rtol=1e-5, atol=1e-7)
        assert_allclose(curvature, (above[1] - below[1]) / (2 * step), rtol=1e-4, atol=1e-6)


class _Step(dist.Distribution):
    """A user's margin whose hazard jumps from 0.1 to 0.9, at a time that the package cannot see."""

    support = dist.constraints.positive

    def __init__(self, jump):
        self.jump = jump
        super().__init__()

    def log_survival(self, x):
        return -0.1 * x - 0.8 * jnp.maximum(x - self.jump, 0)

    def log_prob(self, x):
        return jnp.log(jnp.where(x > self.jump, 0.9, 0.1)) + self.log_survival(x)


@pytest.mark.slow
def test_a_hidden_jump_gives_the_right_value_and_gradient():
    def incidence(jump):
        margins = [_Step(jump), dist.Exponential(0.2)]
        joint = nac.NestedArchimedean(
            PAIR, nac.Independence(), margins, survival=True, missing=True
        )
        return joint.cumulative_incidence(np.zeros(2), 0, [5.0], [1])[0]

    def exact(jump):
        later = 0.9 / 1.1 * jnp.exp(-0.3 * jump) * -jnp.expm1(-1.1 * (5 - jump))
        return -jnp.expm1(-0.3 * jump) / 3 + later

    found, expected = (jax.jit(jax.value_and_grad(f))(1.7) for f in (incidence, exact))
    assert_allclose(found, expected, rtol=0, atol=2e-7)


def test_stacked_draws_with_traced_masks_give_each_copys_result():
    def build(theta, censored):
        margin = dist.Exponential(np.array([0.2, 0.3]))
        masks = {"right_censored": censored, "missing": ~censored}
        return nac.NestedArchimedean(PAIR, nac.Clayton(theta), margin, survival=True, **masks)

    thetas, value = np.array([0.5, 8.0]), np.array([[1.0, 1.0], [2.0, 0.5], [0.3, 0.3]])
    stacked = jax.vmap(build, (0, None))(thetas, np.array([[True, True]] * 2 + [[False, True]]))
    found = jax.jit(lambda joint: joint.restricted_mean(value, 0, 6.0))(stacked)
    cells = [((1.0, INF), (1.0, INF)), ((2.0, INF), (0.5, INF)), ((0, INF), (0.3, INF))]
    margins = [oracle.weibull(1 / rate, 1.0) for rate in (0.2, 0.3)]
    rows = [[oracle.Row(margins, [(1, theta, True)], row) for row in cells] for theta in thetas]
    assert_allclose(found, [[row.restricted_mean(0, 6.0) for row in each] for each in rows], 1e-8)


@pytest.mark.slow
def test_many_draws_go_in_batches_and_may_each_have_their_own_times():
    def build(rate):
        margin, masks = dist.Exponential(rate), {"right_censored": np.ones((9000, 2), bool)}
        return nac.NestedArchimedean(PAIR, nac.Independence(), margin, survival=True, **masks)

    rates = np.linspace(0.1, 2, 6)
    value = np.random.default_rng(0).uniform(0, 3, (9000, 2))
    stacked = jax.vmap(build)(rates)
    medians = stacked.conditional_quantile(value, 0, [0.5])
    assert_allclose(medians[..., 0], value[:, 0] + np.log(2) / rates[:, None], rtol=1e-10)
    assert_allclose(stacked.conditional_survival(value, 0, medians), 0.5, rtol=1e-10)


@pytest.mark.slow
def test_float32_has_about_three_digits():
    with jax.enable_x64(False), warnings.catch_warnings(action="ignore"):  # of float32, once
        margin = dist.Exponential(0.2)
        joint = nac.NestedArchimedean(PAIR, nac.Clayton(2.0), margin, survival=True, missing=True)
        incidence, means, quantiles = predictions(joint, np.zeros(2))
    either = 1 - (2 * np.exp(0.4 * np.append(TIMES, INF)) - 1) ** -0.5
    assert incidence.dtype == np.float32
    assert_allclose(incidence, either / 2, rtol=0, atol=1e-4)
    assert_allclose(means, -5 * np.expm1(-0.2 * TIMES), rtol=1e-3)
    assert_allclose(quantiles, -5 * np.log1p(-LEVELS), rtol=1e-3)


def test_a_mean_that_does_not_exist_is_an_error_or_nan():
    margin = dist.Pareto(1.0, np.array([[1.5], [0.9]]))
    joint = nac.NestedArchimedean(PAIR, nac.Independence(), margin, survival=True, missing=True)
    with pytest.raises(FloatingPointError, match=r"restricted_mean did not reach .* row 1"):
        joint.restricted_mean(np.zeros(2), 0, INF)
    found = jax.jit(lambda: joint.restricted_mean(np.zeros(2), 0, INF))()
    assert_allclose(found, [3.0, np.nan], rtol=1e-7)


def test_a_level_too_small_to_resolve_is_an_error():
    joint = nac.NestedArchimedean(PAIR, nac.Independence(), survival=True, missing=True)
    with pytest.raises(FloatingPointError, match="q may be too small"):
        joint.conditional_quantile(np.zeros(2), 0, [1e-14])


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("cumulative_incidence", ("a", [1.0], ["a"]), ValueError, "also in terminal"),
        ("cumulative_incidence", ("a", [1.0], ["deth"]), ValueError, "terminal column is 'deth'"),
        ("cumulative_incidence", ("a", [1.0], None), TypeError, "Pass a list of the columns"),
        ("cumulative_incidence", ("a", [1.0], ["count"]), ValueError, "'count' has a discrete"),
        ("cumulative_incidence", ("a", 1.0, "death"), ValueError, "times has the shape"),
        ("restricted_mean", ("count", 1.0), ValueError, "'count' has a discrete"),
        ("restricted_mean", ("a", np.nan), ValueError, "horizon holds NaN"),
        ("conditional_quantile", ("count", [0.5]), ValueError, "'count' has a discrete"),
        ("conditional_quantile", ("a", [50]), ValueError, "q holds 50"),
    ],
)
def test_faulty_arguments_are_refused(method, arguments, error, message):
    names = ["a", "death", "count"]
    margins = [dist.Exponential(1.0), dist.Exponential(1.0), dist.Poisson(2.0)]
    joint = nac.NestedArchimedean(nac.Tree(names, names), nac.Clayton(1.0), margins, missing=True)
    with pytest.raises(error, match=message):
        getattr(joint, method)(np.zeros(3), *arguments)
