"""Conditional draws, residuals of censored rows, and the pairwise measures."""

from functools import cache
from itertools import product

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from draws import LEVEL, TREE, Formula, agreement, neural
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_nac as nac
from numpyro_nac.sampling.arrivals import log_exponentials

KEY = jax.random.key(0)
PAIR = nac.Tree([0, 1])
INF = np.inf
THETA = np.array([0.5, 1.5, 4.0, 2.0])
GENERATORS = {
    "Clayton": lambda: nac.Clayton(THETA),
    "Gumbel": lambda: nac.Gumbel(1 + THETA),
    "formula": lambda: Formula(THETA),
    "neural": lambda: neural(TREE, [0.5]),
}
CASES = [
    ("Clayton", True),
    ("Gumbel", False),
    pytest.param("formula", True, marks=pytest.mark.slow),
    pytest.param("neural", False, marks=pytest.mark.slow),
]

# Each cell is known to lie between two ends, and is observed where they are equal.
ROWS = np.array(
    [
        [(1.0, INF), (0, 0.7), (0.4, 0.9), (0, INF), (0.6, 0.6)],
        [(0.8, 0.8 + 1e-9), (0.5, INF), (0, INF), (0.3, 2.0), (0.9, 0.9)],
        [(30.0, INF), (28.0, 28.0), (0, INF), (0, INF), (25.0, 26.0)],
        [(0, 1e-7), (1e-6, 1e-6), (0, INF), (0, INF), (1e-8, INF)],
    ]
)
LOWER, UPPER = ROWS[..., 0], ROWS[..., 1]
OBSERVED = LOWER == UPPER


def censored(generator, lower, upper, survival, tree=TREE, **options):
    """Exponential times that are known to lie between these ends, and their ``value``."""
    has_low, has_high = lower > 0, upper < INF
    joint = nac.NestedArchimedean(
        tree,
        generator,
        dist.Exponential(1.0),
        survival=survival,
        right_censored=has_low & ~has_high,
        left_censored=~has_low & has_high,
        interval_censored=has_low & has_high & (lower < upper),
        missing=~has_low & ~has_high,
        upper=upper,
        **options,
    )
    return joint, jax.numpy.where(has_low, lower, jax.numpy.where(has_high, upper, np.nan))


@cache
def likelihood(name, survival):
    """log_prob for ends of any shape. They are padded to one size, so that it compiles once."""
    if name == "formula":  # its closed form is a check that shares none of its code
        return likelihood("Clayton", survival)

    @jax.jit
    def log_prob(lower, upper):
        joint, value = censored(GENERATORS[name](), lower, upper, survival, max_two_sided=4)
        return joint.log_prob(value)

    def of_ends(*ends):
        ends = np.broadcast_arrays(*ends)
        padded = log_prob(*(np.resize(end, (512, TREE.dim)) for end in ends))
        return np.asarray(padded)[: ends[0][..., 0].size].reshape(ends[0].shape[:-1])

    return of_ends


@cache
def simulate(name, survival):
    joint, value = censored(GENERATORS[name](), LOWER, UPPER, survival)
    return np.asarray(jax.jit(lambda key: joint.sample_conditional(key, value, (200,)))(KEY))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "survival"), CASES)
def test_draws_keep_to_what_the_row_says(name, survival):
    draws = simulate(name, survival)
    assert draws.shape == (200, *LOWER.shape)
    assert np.all(draws[:, OBSERVED] == LOWER[OBSERVED])
    assert np.all(((draws > LOWER) & (draws <= UPPER) & (draws < INF))[:, ~OBSERVED])


@pytest.mark.parametrize(("name", "survival"), CASES)
def test_frequencies_match_the_ratio_of_likelihoods(name, survival):
    pilot, draws = np.split(simulate(name, survival), [30])
    subsets = np.array(list(product([False, True], repeat=TREE.dim)))[:, None] & ~OBSERVED
    cuts = np.quantile(pilot, [0.2, 0.5, 0.9], axis=0)[:, None]
    corners = np.where(subsets, cuts, UPPER)
    log_prob = likelihood(name, survival)
    chance = np.exp(log_prob(LOWER, corners) - log_prob(LOWER, UPPER))
    assert agreement((draws[:, None, None] <= corners).all(axis=-1), chance) > LEVEL


@pytest.mark.parametrize(("name", "survival"), CASES)
def test_each_inversion_hits_the_probability_that_was_drawn(name, survival):
    """The error bound in docs/prediction.md, for each cell given those that were drawn before."""
    draws = simulate(name, survival)
    targets = np.exp(-np.exp(log_exponentials(KEY, (draws[..., 0].size, TREE.dim))))
    draws, targets = draws[:100], targets.reshape(draws.shape)[:100]
    two_sided = ~OBSERVED & ((UPPER < INF) if survival else (LOWER > 0))
    turn = np.arange(TREE.dim) + TREE.dim * ~two_sided
    log_prob = likelihood(name, survival)
    for column in range(TREE.dim):
        is_drawn, is_current = turn < turn[:, [column]], np.arange(TREE.dim) == column
        lower, upper = np.where(is_drawn, draws, LOWER), np.where(is_drawn, draws, UPPER)
        below = log_prob(lower, np.where(is_current, draws, upper)) - log_prob(lower, upper)
        is_rising = two_sided[:, column] == survival
        error = np.abs(np.where(is_rising, np.exp(below), -np.expm1(below)) - targets[..., column])
        bound = np.where(two_sided[:, column], 1e-6, 1e-8)
        assert np.all((error < bound)[:, ~OBSERVED[:, column]])


def clayton_pair_survival(x, y, theta):
    """P(X > x | Y = y) under the survival Clayton copula with Exponential(1) margins."""
    excess = np.exp(theta * (x - y)) * -np.expm1(-theta * x)
    return (1 + excess) ** (-1 - 1 / theta)


def assert_follows_the_pair(draws, floor, given, theta):
    shares = clayton_pair_survival(draws, given, theta) / clayton_pair_survival(floor, given, theta)
    cuts = np.linspace(0.1, 0.9, 5)
    assert agreement(np.asarray(shares)[..., None] < cuts, cuts) > LEVEL


@pytest.mark.quick
def test_vmap_over_posterior_draws_with_a_traced_mask_and_a_far_tail():
    value, theta = np.array([[0.5, 1.0], [800.0, 801.0], [1.0, 2.0]]), np.array([0.3, 2.0, 18.0])
    mask = np.array([[True, False], [True, False], [False, False]])

    def draw(key, theta, mask, value):
        joint = nac.NestedArchimedean(
            PAIR, nac.Clayton(theta), dist.Exponential(1.0), survival=True, right_censored=mask
        )
        return joint.sample_conditional(key, value, (2000,))

    each = jax.jit(jax.vmap(draw, (0, 0, None, None), 1))
    draws = np.asarray(each(jax.random.split(KEY, 3), theta, mask, value))
    assert draws.shape == (2000, 3, 3, 2)
    assert np.all(draws[..., ~mask] == value[~mask])
    assert_follows_the_pair(draws[:, :, :2, 0], value[:2, 0], value[:2, 1], theta[:, None])


def test_a_search_that_starts_far_out_under_negative_dependence_comes_back():
    """The hazard rate at the bound is about e^-500, and the logs out there have no digits."""
    joint = nac.NestedArchimedean(PAIR, nac.Frank(-1e3), missing=[True, False])
    given = np.linspace(0.5, 0.56, 1000)
    draws = jax.jit(joint.sample_conditional)(KEY, np.stack([given, given], axis=-1))
    # Away from the edges, theta (u + v - 1) is logistic given v.
    chance = np.exp(-np.exp(log_exponentials(KEY, draws.shape)))[:, 0]
    assert_allclose(jax.nn.sigmoid(1e3 * (draws.sum(axis=-1) - 1)), chance, rtol=0, atol=1e-8)


def test_a_row_whose_log_mass_has_no_digits_left_is_nan():
    def draw(theta):
        joint = nac.NestedArchimedean(PAIR, nac.Clayton(theta), missing=[True, False])
        return joint.sample_conditional(KEY, np.array([0.5, 0.01]))[:, 0]

    assert_allclose(jax.jit(draw)(np.array([[1e8], [1e15]])), [0.01, np.nan], rtol=1e-6)


def test_a_traced_row_that_cannot_be_drawn_is_nan_and_spares_the_others():
    # The second row has more two-sided cells than are stated, and the third an empty interval.
    lower = np.array([[0.5, 1.0], [0.5, 1.0], [2.0, 1.0]])
    upper = np.array([[0.9, 1.0], [0.9, 2.0], [1.0, 1.0]])

    @jax.jit
    def draw(is_interval, upper):
        joint = nac.NestedArchimedean(
            PAIR,
            nac.Clayton(2.0),
            dist.Exponential(1.0),
            survival=True,
            interval_censored=is_interval,
            upper=upper,
            max_two_sided=1,
        )
        return joint.sample_conditional(KEY, lower)

    draws = draw(lower != upper, upper)
    assert 0.5 < draws[0, 0] <= 0.9
    assert np.isnan(draws[1:, 0]).all()


@pytest.mark.parametrize(
    ("value", "draws_shape", "shape"),
    [((2,), (), (4, 2)), ((4, 2), (3,), (3, 4, 2)), ((6, 1, 2), (3, 1), (3, 1, 6, 4, 2))],
)
def test_shapes(value, draws_shape, shape):
    joint = nac.NestedArchimedean(PAIR, nac.Clayton(np.ones((4, 1))), missing=[True, False])
    found = jax.eval_shape(lambda x: joint.sample_conditional(KEY, x, draws_shape), np.ones(value))
    assert found.shape == shape


@pytest.mark.quick
def test_faulty_input_is_refused_by_name():
    joint = nac.NestedArchimedean(PAIR, nac.Clayton(2.0), missing=[True, False])
    with pytest.raises(ValueError, match="NaN in column 1"):
        joint.sample_conditional(KEY, [0.5, np.nan])
    with pytest.raises(ValueError, match="last axis"):
        joint.sample_conditional(KEY, [0.5, 0.5, 0.5])
    with pytest.raises(TypeError, match=r"sample_shape is 10\..* \(10,\)"):
        joint.sample(KEY, 10)


def test_an_impossible_concrete_row_is_reported():
    joint = nac.NestedArchimedean(PAIR, nac.Clayton(2.0), missing=[True, False])
    with (
        pytest.warns(UserWarning, match="Out-of-support"),
        pytest.raises(FloatingPointError, match="row 1 "),
    ):
        joint.sample_conditional(KEY, [[0.5, 0.5], [0.5, 1.5]], (3,))


@pytest.mark.parametrize(("name", "survival"), CASES[:2])
def test_rosenblatt_conditions_on_censored_and_missing_cells(name, survival):
    joint, value = censored(GENERATORS[name](), LOWER, UPPER, survival)
    residuals = np.asarray(jax.jit(joint.rosenblatt)(value))
    assert_array_equal(np.isnan(residuals), np.isnan(value))
    before, current = np.tri(5, k=-1, dtype=bool)[:, None], np.eye(5, dtype=bool)[:, None]
    lower, upper = np.where(before, LOWER, 0.0), np.where(before, UPPER, INF)
    log_prob = likelihood(name, survival)
    below = np.where(current & ~np.isnan(value), value, upper)
    exact = np.exp(log_prob(lower, below) - log_prob(lower, upper)).T
    assert_allclose(residuals, np.where(np.isnan(value), np.nan, exact), rtol=0, atol=1e-7)


def by_pair(root, middle, deep, side):
    return np.array(
        [
            [1, root, root, deep, middle],
            [root, 1, side, root, root],
            [root, side, 1, root, root],
            [deep, root, root, 1, middle],
            [middle, root, root, middle, 1],
        ]
    )


@pytest.mark.quick
@pytest.mark.parametrize("survival", [False, True])
def test_pairwise_measures_follow_the_lowest_common_node(survival):
    thetas = np.stack([THETA, 2 * THETA])

    def build(theta):
        mask = np.zeros((7, 5), bool) if theta.ndim == 1 else None
        return nac.NestedArchimedean(TREE, nac.Clayton(theta), survival=survival, missing=mask)

    def measures(joint):
        return joint.kendall_tau(), *joint.tail_dependence()[:: -1 if survival else 1]

    exact = [
        [by_pair(*row) for row in values]
        for values in (thetas / (thetas + 2), 2 ** (-1 / thetas), 0 * thetas)
    ]
    assert_allclose(jax.jit(measures)(build(thetas)), exact)
    assert_allclose(jax.jit(jax.vmap(lambda theta: measures(build(theta))))(thetas), exact)
    # Stacked copies keep an axis for their rows, so that they broadcast with the batch shape.
    stacked = jax.jit(lambda: measures(jax.vmap(build)(thetas)))()
    assert_allclose(stacked, np.array(exact)[:, :, None])


def test_pairwise_measures_of_a_mixed_tree():
    nodes = [nac.Independence(), nac.Clayton(1.0), nac.BB1(2.0, 2.0), nac.Gumbel(4.0)]
    joint = nac.NestedArchimedean(TREE, nodes)
    tau, (lower, upper) = jax.jit(lambda: (joint.kendall_tau(), joint.tail_dependence()))()
    assert_allclose(tau, by_pair(0, 1 / 3, 0.75, 0.75))
    assert_allclose(lower, by_pair(0, 0.5, 2**-0.25, 0))
    assert_allclose(upper, by_pair(0, 0, 2 - 2**0.5, 2 - 2**0.25))


def test_a_traced_tree_that_does_not_nest_has_no_tau():
    tau = jax.jit(lambda theta: nac.NestedArchimedean(TREE, nac.Clayton(theta)).kendall_tau())
    assert np.isnan(tau(THETA[::-1])).all()
