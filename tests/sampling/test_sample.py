"""Simulated rows against the distribution's own cdf and Rosenblatt transform."""

from functools import cache
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from draws import LEVEL, TREE, Formula, agreement, independence, uneven_neural, uniformity
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from scipy import stats

import numpyro_nac as nac

KEY = jax.random.key(0)
PAIR = nac.Tree([0, 1])
SMALL = nac.Tree([0, [1, 2]])

# Each row is a tree's parameters: moderate, up to tau = 0.9, equal, then the extremes.
CLAYTON = np.array([[0.5, 1.5, 4, 2], [2, 6, 18, 18], [3] * 4, [200] * 4, [1e-8, 1e-8, 200, 1]])
GUMBEL = np.array([[1.2, 1.8, 3, 2], [2, 4, 10, 10], [3] * 4, [150] * 4, [1] * 4, [1, 1, 150, 2]])
FRANK = np.array([[1, 3, 8, 5], [6, 15, 39, 39], [5] * 4, [100] * 4, [1e3] * 4, [1e-8, 1, 1e3, 9]])
JOE = np.array([[1.3, 2, 4, 3], [3, 7, 19, 19], [3] * 4, [150] * 4, [1] * 4, [1, 1, 150, 2]])
AMH = np.array([[0.2, 0.5, 0.8, 0.6], [0.7, 0.9, 0.9999, 0.99], [0.6] * 4, [0] * 4, [0, 0, 0.9, 0]])
INVERSE_GAUSSIAN = np.array([[0.3, 1, 4, 2], [5, 30, 1e3, 30], [2] * 4])

CASES = {
    "Clayton": lambda: (TREE, nac.Clayton(CLAYTON)),
    "Gumbel": lambda: (TREE, nac.Gumbel(GUMBEL)),
    "Frank": lambda: (TREE, nac.Frank(FRANK)),
    "Joe": lambda: (TREE, nac.Joe(JOE)),
    "AMH": lambda: (TREE, nac.AMH(AMH)),
    "BB1": lambda: (TREE, nac.BB1(np.array([[0.4], [1.0], [0.5]]), GUMBEL[:3])),
    "mixed chain": lambda: (
        TREE,
        [
            nac.Independence(),
            nac.Clayton(np.array([0.4, 2])),
            nac.BB1(np.array([1.0, 3]), np.array([1.5, 4])),
            nac.Gumbel(np.array([2.0, 10])),
        ],
    ),
    "InverseGaussian": lambda: (TREE, nac.InverseGaussian(INVERSE_GAUSSIAN)),
    "negative pair": lambda: (PAIR, nac.Frank(np.array([[-3.0], [-39], [-1e3], [100]]))),
    "formula": lambda: (TREE, Formula(CLAYTON[:3])),
    "formula over Clayton": lambda: (SMALL, [Formula(CLAYTON[:2, 0]), nac.Clayton(CLAYTON[:2, 2])]),
    "Nelsen17": lambda: (nac.Tree([0, 1, 2, 3]), nac.Nelsen17(np.array([[0.5], [30.0]]))),
    "neural": lambda: (TREE, uneven_neural(TREE)),
    "neural pair": lambda: (PAIR, uneven_neural(PAIR)),
}
MARKS = dict.fromkeys(["formula", "formula over Clayton"], pytest.mark.slow)
MARKS["Clayton"] = pytest.mark.quick
NAMES = [pytest.param(name, marks=MARKS.get(name, ())) for name in CASES]


def orthants(dim):
    """Corners for every pair and for all columns, in the middle and in each tail."""
    chosen = [np.isin(range(dim), pair) for pair in combinations(range(dim), 2)] + [True]
    levels = [np.full(dim, 0.05), np.full(dim, 0.5), np.linspace(0.3, 0.7, dim), np.full(dim, 0.95)]
    return np.array([np.where(c, level, np.inf) for c in chosen for level in levels])[:, None]


@cache
def simulate(name):
    """The copula, and draws shaped (rows, strengths, columns)."""
    copula = nac.NestedArchimedean(*CASES[name]())
    size = 1000 if name == "negative pair" else 10_000
    draws = np.asarray(jax.jit(lambda key: copula.sample(key, (size,)))(KEY))
    if name == "formula":  # its closed form is a check that shares none of its code
        copula = nac.NestedArchimedean(TREE, nac.Clayton(CLAYTON[:3]))
    if name == "formula over Clayton":
        copula = nac.NestedArchimedean(SMALL, nac.Clayton(CLAYTON[:2, [0, 2]]))
    return copula, draws


def orthant_agreement(draws, copula):
    corners = orthants(draws.shape[-1])
    chance = jax.jit(nac.NestedArchimedean.cdf)(copula, corners)
    return agreement((draws[:, None] <= corners).all(axis=-1), chance)


@pytest.mark.parametrize("name", NAMES)
def test_margins_are_uniform_and_off_the_boundary(name):
    _, draws = simulate(name)
    # Tighter than (0, 1), so that a draw which was only clipped into it fails.
    assert np.all((draws > 1e-12) & (draws < 1 - 1e-12))
    assert uniformity(draws) > LEVEL


@pytest.mark.parametrize("name", NAMES)
def test_orthant_frequencies_match_the_cdf(name):
    copula, draws = simulate(name)
    assert orthant_agreement(draws, copula) > LEVEL


@pytest.mark.parametrize("name", NAMES)
def test_rosenblatt_residuals_are_independent_and_uniform(name):
    copula, draws = simulate(name)
    residuals = jax.jit(nac.NestedArchimedean.rosenblatt)(copula, draws[:1000])
    assert uniformity(residuals) > LEVEL
    assert independence(residuals) > LEVEL


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["Clayton", "Frank", *(pytest.param(n, marks=pytest.mark.slow) for n in ("Joe", "neural"))],
)
def test_a_ragged_tree_is_drawn_in_one_loop(name):
    """Its runs are padded to 2 arrivals or to 11, and its parameters differ from row to row."""
    tree = nac.Tree([[12, 3], [[7, [0, [9, 5], 11]], 1, [[4, 13], [10, 6, 2]]], 8])
    rises = np.array([0, 2, 0.3, 0.8, 2, 6, 1, 4, 2]) * np.array([[1], [4]])
    generator = uneven_neural(tree) if name == "neural" else getattr(nac, name)(1.3 + rises)
    copula = nac.NestedArchimedean(tree, generator)
    draws = np.asarray(jax.jit(lambda key: copula.sample(key, (5000,)))(KEY))
    assert uniformity(draws) > LEVEL
    assert orthant_agreement(draws, copula) > LEVEL


@pytest.mark.slow
def test_large_groups_of_a_formula_follow_its_closed_form():
    tree, theta = nac.Tree([list(range(13)), [13, 14, 15, 16, 17, 18], 19]), CLAYTON[:2, :3]
    draws = jax.jit(lambda key: nac.NestedArchimedean(tree, Formula(theta)).sample(key, (2000,)))
    closed = nac.NestedArchimedean(tree, nac.Clayton(theta))
    residuals = jax.jit(nac.NestedArchimedean.rosenblatt)(closed, draws(KEY))
    assert uniformity(residuals) > LEVEL
    assert independence(residuals) > LEVEL


@pytest.mark.slow
def test_a_formula_with_a_bounded_support():
    class Bounded(Formula):
        def psi(self, t):
            return jnp.maximum(1 - t, 0.0) ** self.theta

    power = np.array([2.0, 2.5, 6.0])  # at 2, the three t always add up to 1
    copula = nac.NestedArchimedean(nac.Tree([0, 1, 2]), Bounded(power[:, None]))
    draws = np.asarray(jax.jit(lambda key: copula.sample(key, (10_000,)))(KEY))
    np.testing.assert_allclose(np.sqrt(draws[:, 0]).sum(axis=-1), 2.0, rtol=1e-9)
    assert agreement((draws < 0.6).all(axis=-1), (3 * 0.6 ** (1 / power) - 2) ** power) > LEVEL


def test_a_formula_that_has_lost_its_digits_is_not_drawn_from():
    class Cancelling(Formula):
        def psi(self, t):
            return jnp.sum(jnp.stack([1 + self.theta, -self.theta]) / (1 + t))

    @jax.jit
    def draw(theta):
        return nac.NestedArchimedean(nac.Tree([0, 1, 2]), Cancelling(theta)).sample(KEY, (200,))

    is_refused = np.isnan(draw(np.array([[1.0], [1e12]]))).any(axis=-1)
    assert not is_refused[:, 0].any()
    assert is_refused[:, 1].mean() > 0.9


def test_the_checks_notice_a_slightly_wrong_theta():
    _, draws = simulate("Clayton")
    wrong = CLAYTON.copy()
    wrong[0] *= 1.25  # tau moves by less than 0.06
    copula = nac.NestedArchimedean(TREE, nac.Clayton(wrong))
    assert orthant_agreement(draws, copula) < LEVEL
    wrong[0] = 2 * CLAYTON[0]
    copula = nac.NestedArchimedean(TREE, nac.Clayton(wrong))
    assert independence(jax.jit(nac.NestedArchimedean.rosenblatt)(copula, draws[:1000])) < LEVEL


@pytest.mark.parametrize("name", ["Clayton", "Gumbel", "Frank", "Joe", "BB1", "neural"])
def test_kendalls_tau_matches_the_draws(name):
    copula, draws = simulate(name)
    half = len(draws) // 2
    signs = np.sign(draws[:half] - draws[half:])
    tau = jax.jit(nac.NestedArchimedean.kendall_tau)(copula)
    assert tau[1, 0, 3] >= 0.9 - 1e-6
    assert agreement(signs[..., None] == signs[..., None, :], (1 + tau) / 2) > LEVEL


@pytest.mark.quick
def test_the_survival_switch_moves_the_clustering_to_late_times():
    joint = nac.NestedArchimedean(PAIR, nac.Clayton(2.0), dist.Exponential(1.0), survival=True)
    times = np.asarray(jax.jit(lambda key: joint.sample(key, (50_000,)))(KEY))
    assert agreement((times > np.log(2)).all(axis=-1), 0.377964) > LEVEL
    late, early = (times > -np.log(0.02)).all(axis=-1), (times < -np.log(0.98)).all(axis=-1)
    assert agreement(late, (2 * 0.02**-2 - 1) ** -0.5) > LEVEL
    assert agreement(early, (2 * 0.98**-2 - 1) ** -0.5 - 0.96) > LEVEL
    assert late.sum() > 5 * early.sum()


@pytest.mark.quick
def test_draws_take_the_batch_shape_of_a_mask():
    copula = nac.NestedArchimedean(TREE, nac.Clayton(CLAYTON[0]), missing=np.eye(7, 5, dtype=bool))
    draws = copula.sample(KEY, (3,))
    assert draws.shape == (3, 7, 5)
    assert len(np.unique(draws)) == draws.size
    assert copula.sample(KEY, (0,)).shape == (0, 7, 5)


@pytest.mark.parametrize("survival", [False, True])
def test_each_column_has_its_own_margin(survival):
    scale = np.array([1.0, 50.0])
    margins = [dist.Weibull(scale, 0.7), dist.Gamma(3.0, 2.0), dist.Normal(1.0, 2.0)]
    exact = [stats.weibull_min(0.7, scale=scale), stats.gamma(3, scale=0.5), stats.norm(1, 2)]
    generator = nac.Clayton(np.array([[1.0, 3.0], [0.2, 9.0]]))
    joint = nac.NestedArchimedean(SMALL, generator, margins, survival=survival)
    copula = nac.NestedArchimedean(SMALL, generator)
    draws, levels = jax.jit(lambda key: [d.sample(key, (500,)) for d in (joint, copula)])(KEY)
    for column, margin in enumerate(exact):
        found = (margin.sf if survival else margin.cdf)(draws[..., column])
        np.testing.assert_allclose(found, levels[..., column], rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("survival", [False, True])
def test_with_entry_only_rows_that_would_be_seen_are_drawn(survival):
    entry = np.array([[0.5, 1.0, 0.0], [0.2, 0.2, 0.2]])
    arguments = SMALL, nac.Clayton(np.array([1.0, 4.0])), dist.Exponential(1.0)
    seen = nac.NestedArchimedean(*arguments, survival=survival, entry=entry)
    everyone = nac.NestedArchimedean(*arguments, survival=survival)
    draws = np.asarray(jax.jit(lambda key: seen.sample(key, (1000,)))(KEY))
    assert np.all(draws > entry)
    cohort = np.asarray(jax.jit(lambda key: everyone.sample(key, (50_000,)))(jax.random.key(1)))
    for row, floor in enumerate(entry):
        kept = cohort[(cohort > floor).all(axis=-1)]
        for summary in (lambda x: x, lambda x: np.ptp(x, axis=-1)):
            assert stats.ks_2samp(summary(draws[:, row]), summary(kept)).pvalue.min() > LEVEL
    residuals = jax.jit(seen.rosenblatt)(draws)
    assert uniformity(residuals) > LEVEL
    assert independence(residuals) > LEVEL


def pair(theta):
    return nac.NestedArchimedean(PAIR, nac.Clayton(theta[..., None]), dist.Exponential(1.0))


def assert_follows(theta, draws):
    """Draws shaped (rows, *theta.shape, 2) are all different, and each follows its own theta."""
    draws = np.asarray(draws)
    assert draws.shape[1:] == (*theta.shape, 2)
    assert len(np.unique(draws)) == draws.size
    assert agreement((draws < np.log(2)).all(-1), (2 ** (theta + 1) - 1) ** (-1 / theta)) > LEVEL


THETA = np.array([0.1, 2.0, 18.0])


@pytest.mark.quick
def test_predictive_under_a_plate():
    def model():
        theta = numpyro.sample("theta", dist.Exponential(1.0))
        with numpyro.plate("patient", 2000):
            numpyro.sample("time", pair(theta))

    draws = Predictive(model, {"theta": THETA})(KEY)["time"]
    assert_follows(THETA, draws.swapaxes(0, 1))


def test_vmap_over_parameters():
    draw = jax.vmap(lambda key, theta: pair(theta).sample(key, (2000,)), out_axes=1)
    assert_follows(THETA, jax.jit(draw)(jax.random.split(KEY, 3), THETA))


def test_copies_that_vmap_has_stacked_draw_independently():
    theta = np.array([2.0, 2.0, 18.0])
    assert_follows(theta, jax.jit(lambda t: jax.vmap(pair)(t).sample(KEY, (2000,)))(theta))


def test_numpyro_scan():
    def step(carry, theta):
        with numpyro.plate("patient", 2000):
            return carry, numpyro.sample("time", pair(theta))

    model = numpyro.handlers.seed(lambda: scan(step, 0.0, jnp.asarray(THETA)), KEY)
    site = numpyro.handlers.trace(model).get_trace()["time"]
    assert_follows(THETA, site["value"].swapaxes(0, 1))


def test_invalid_traced_parameters_give_nan_in_their_own_rows():
    def draw(theta):
        return nac.NestedArchimedean(SMALL, nac.Clayton(theta)).sample(KEY)

    draws = jax.jit(draw)(np.array([[1.0, 2.0], [5.0, 1.0], [-1.0, 1.0]]))
    assert np.isfinite(draws[0]).all()
    assert np.isnan(draws[1:]).all()
