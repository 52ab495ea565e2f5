"""Censoring bounds beyond a margin's support, and supports that move with a parameter."""

import itertools
import warnings
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer import init_to_sample
from numpyro.infer.util import initialize_model
from oracle import KEYWORDS
from scipy import stats

import numpyro_nac as nac

PAIR, KEY, INF = nac.Tree([0, 1]), jax.random.key(0), np.inf
# Each margin starts at its parameter. The second of a pair is SciPy's.
MARGINS = {
    "Pareto": (lambda a: dist.Pareto(a, 2.0), lambda a: stats.pareto(2, scale=a)),
    "Uniform": (lambda a: dist.Uniform(a, 3 * a), lambda a: stats.uniform(a, 2 * a)),
    "truncated": (
        lambda a: dist.TruncatedNormal(low=a, high=3.0),
        lambda a: stats.truncnorm(a, 3),
    ),
    "shifted": (
        lambda a: dist.TransformedDistribution(dist.Weibull(1.0, 1.5), AffineTransform(a, 1.0)),
        lambda a: stats.weibull_min(1.5, loc=a),
    ),
}
# A status, a value and an upper end, around a support that starts at 1 and may end at 3.
CELLS = [
    ("o", 1.7, 0),
    ("r", 0.5, 0),
    ("r", -INF, 0),
    ("r", 1.4, 0),
    ("l", 4.0, 0),
    ("l", INF, 0),
    ("i", -2.0, 1.6),
    ("i", 2.2, 5.0),
    ("i", 0.5, 7.0),
]
STATUS, VALUE, UPPER = (
    np.array([[cell[field] for cell in row] for row in itertools.product(CELLS, repeat=2)])
    for field in range(3)
)


def build(margin, survival=True, status=STATUS, upper=UPPER, **options):
    masks = {word: status == letter for letter, word in KEYWORDS.items()}
    return nac.NestedArchimedean(
        PAIR, nac.Clayton(2.0), margin, survival=survival, upper=upper, **masks, **options
    )


def by_hand(margin, survival, status=STATUS, value=VALUE, upper=UPPER):
    """Each row's mass under Clayton(2), summed over its corners."""
    level = margin.sf if survival else margin.cdf
    ends = level(
        [
            np.where(status == "l", -INF, value),
            np.select([status == "r", status == "i"], [INF, upper], value),
        ]
    )
    is_seen, total = status == "o", 0.0
    for is_far in map(np.array, itertools.product([False, True], repeat=2)):
        u = np.maximum(np.where(is_far, ends.min(0), ends.max(0)), 1e-30)
        count = is_seen.sum(-1)
        corner = ((u**-2).sum(-1) - 1) ** (-0.5 - count) * np.where(count == 2, 3, 1)
        corner *= np.where(is_seen, margin.pdf(value) / u**3 * ~is_far, 1).prod(-1)
        total += (-1) ** is_far.sum() * corner
    return total


def slope(function, at=1.0):
    return (function(at + 1e-6) - function(at - 1e-6)) / 2e-6


@pytest.mark.parametrize(("name", "survival"), [("Pareto", True), ("Uniform", False)])
def test_a_bound_beyond_the_support_only_says_less(name, survival):
    margin, scipys = MARGINS[name]

    def rows(start):
        return build(margin(start), survival).log_prob(VALUE)

    def expected(start):
        return np.log(by_hand(scipys(start), survival))

    found, pull = jax.jit(lambda start: jax.vjp(rows, start))(1.0)
    assert_allclose(found, expected(1.0), atol=1e-9)
    weights = np.linspace(1, 2, len(VALUE))
    assert_allclose(jax.jit(lambda pull: pull(weights))(pull), slope(expected) @ weights, rtol=1e-6)


def test_uniform_margins_and_rows_that_have_no_probability():
    status = np.array([list(row) for row in ["ro", "lo", "io", "ro", "lo", "io", "io", "oo"]])
    value = np.column_stack([[-1, 2, -1, 1.5, -1, -2, 1, 1.5], np.full(8, 0.3)])
    upper = np.array([[0], [0], [0.6], [0], [0], [0], [2], [0]])
    with pytest.warns(UserWarning, match=r"censored to \(1.5, inf\] in column 0 of row 3 .and 4"):
        found = jax.jit(lambda: build(None, False, status, upper).log_prob(value))()
    expected = by_hand(stats.uniform(), False, status[:3], value[:3], upper[:3])
    assert_allclose(found, [*np.log(expected), *[-INF] * 5], atol=1e-10)


def censored(margin=None, **options):
    margin = dist.Pareto(1.0, 2.0) if margin is None else margin
    options = {"survival": True, "right_censored": np.array([True, False])} | options
    return nac.NestedArchimedean(PAIR, nac.Clayton(2.0), margin, **options)


EARLY = np.array([[0.5, 2.0], [-1.0, 1.5], [1.0, 4.0]])
DENSITY = stats.pareto(2).logpdf(EARLY[:, 1])


@pytest.mark.quick
def test_an_entry_below_the_support_selects_nothing():
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_allclose(jax.jit(lambda: censored(entry=0.0).log_prob(EARLY))(), DENSITY)
    with pytest.raises(ValueError, match=r"value is 0.5 .* its entry is 1.2"):
        censored(entry=1.2).log_prob(EARLY)


def test_residuals_and_draws_given_a_bound_below_the_support():
    @jax.jit
    def run(value):
        joints = censored(), censored(right_censored=None, missing=np.array([True, False]))
        return joints[0].rosenblatt(value), [j.sample_conditional(KEY, value) for j in joints]

    residuals, (draws, given_nothing) = run(EARLY)
    assert_allclose(residuals, np.column_stack([[0] * 3, 1 - EARLY[:, 1] ** -2]), atol=1e-12)
    assert_allclose(draws, given_nothing, rtol=1e-12, equal_nan=False)


@pytest.mark.quick
def test_the_support_takes_the_bounds_that_log_prob_takes():
    support = build(dist.Uniform(1.0, 3.0)).support
    assert np.all(support(VALUE))
    assert not np.any(support(np.where(STATUS == "l", 0.5, 3.5)))
    assert_allclose(biject_to(support)(np.zeros(VALUE.shape))[0], 2.0)
    leaves, structure = jax.tree.flatten(support)
    assert np.all(structure.unflatten(leaves)(VALUE))


def test_numpyros_mixtures_keep_such_rows():
    value, weights = (
        np.array([[0.0, 2.0], [np.nan, 1.5], [-1, 4]]),
        dist.Categorical(np.ones(2) / 2),
    )
    missing = np.isnan(value)

    def component(thetas, axes):
        masks = {"missing": missing[axes], "right_censored": (value <= 0)[axes]}
        generator = nac.Clayton(np.array(thetas))
        return nac.NestedArchimedean(PAIR, generator, dist.Exponential(), survival=True, **masks)

    general = dist.MixtureGeneral(weights, [component(1.0, ...), component(2.0, ...)])
    same = dist.MixtureSameFamily(weights, component([[1.0], [2.0]], np.s_[:, None]))
    for mixture in (general, same):
        assert_allclose(jax.jit(mixture.log_prob)(value), -value[:, 1])


def test_intervals_that_overhang_the_top_cost_no_corners():
    tree, options = nac.Tree(range(16)), {"survival": True, "interval_censored": True}
    joint = nac.NestedArchimedean(tree, nac.Clayton(2.0), upper=1.5, **options)
    found = jax.jit(lambda: joint.log_prob(np.full(16, 0.5)))()
    assert_allclose(found, -np.log(16 * 4 - 15) / 2)


@pytest.mark.parametrize("name", MARGINS)
def test_a_bound_that_is_a_parameter_outside_jit(name):
    margin, scipys = MARGINS[name]

    def total(start):
        return censored(margin(start)).log_prob(value).sum()

    value = np.array([[0.5, 2.0], [1.3, 1.5], [0.0, 2.5]])
    status = np.array([list("ro")] * 3)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert jax.jvp(total, (1.6,), (1.0,))[0] == -INF
        found = jax.jvp(total, (1.0,), (1.0,))[1]
    expected = slope(lambda a: np.log(by_hand(scipys(a), True, status, value, INF)).sum())
    assert_allclose(found, expected, rtol=1e-6)


def test_values_and_entries_that_are_parameters_outside_jit():
    def rows(entry, value):
        return censored(entry=entry).log_prob(value)

    late, outside = (1.6, EARLY + 1.0), (0.0, EARLY - 0.6)
    for point, is_impossible in [(late, [1, 1, 0]), (outside, [0, 1, 0])]:
        assert_array_equal(jax.jvp(rows, point, point)[0] == -INF, is_impossible)


@pytest.mark.slow
def test_nuts_starts_after_a_first_try_that_is_impossible():
    def model():
        start = numpyro.sample("start", dist.LogNormal())
        numpyro.sample("time", censored(dist.Pareto(start, 2.0)), obs=EARLY)

    def strategy(site=None):
        """The first try, which is made outside jit, lies above an observed time."""
        start = init_to_sample(site)
        return start if start is None or isinstance(start, jax.core.Tracer) else 1.8

    found = initialize_model(KEY, model, init_strategy=partial(strategy)).param_info
    assert np.exp(found.z["start"]) < 1.5
    assert np.isfinite([found.potential_energy, found.z_grad["start"]]).all()
