"""Neural generators: a valid copula for every weight vector, and a sensible prior."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import numpyro_nac as nac

TREE = nac.Tree([0, {"outer": [1, {"inner": [2, 3]}]}])
FAMILY = nac.NeuralFamily(TREE)
PAIR = nac.NeuralFamily(nac.Tree([0, 1]))
ROWS = 400


def by_row(family):
    """Each row's log-likelihood, and its gradients in that row's own weights and cells."""

    def total(weights, u, left, missing):
        copula = nac.NestedArchimedean(
            family.tree, family(weights), left_censored=left, missing=missing
        )
        values = copula.log_prob(u)
        return values.sum(), values

    def run(*arrays):
        gradients, values = jax.grad(total, (0, 1), has_aux=True)(*arrays)
        return values, *gradients

    return jax.jit(run)


_evaluate = by_row(FAMILY)


def evaluate(weights, u, status):
    """Status letters: observed, left-censored, missing. One shape, so one compilation."""
    letters = np.array(list(status))
    rows = (weights, u, letters == "l", letters == "m")
    results = _evaluate(*(np.resize(x, (ROWS, np.shape(x)[-1])) for x in rows))
    return [np.asarray(x)[: len(weights)] for x in results]


@pytest.fixture(params=[1, 2], ids=["N(0,1)", "N(0,4)"])
def draws(request):
    rng = np.random.default_rng(request.param)
    weights = rng.normal(0, request.param, (ROWS, FAMILY.num_weights))
    return weights, rng.uniform(0.001, 0.999, (ROWS, 4))


@pytest.mark.parametrize("column", range(4))
def test_margins_are_uniform(draws, column):
    weights, u = draws
    status = "m" * column + "{}" + "m" * (3 - column)
    assert_allclose(evaluate(weights, u, status.format("o"))[0], 0, atol=1e-8)
    assert_allclose(evaluate(weights, u, status.format("l"))[0], np.log(u[:, column]), rtol=1e-9)


@pytest.mark.parametrize("status", ["oooo", "lloo", "olml", "llll", "mmmm"])
def test_the_density_is_positive_and_its_gradients_are_finite(draws, status):
    weights, u = draws
    u[:30], u[30:60] = u[:30] ** 40, 1 - u[30:60] * 1e-12
    for result in evaluate(weights, u, status):
        assert np.isfinite(result).all()


def test_the_density_is_the_derivative_of_the_cdf(draws):
    weights, u = draws
    for column in range(4):
        log_mass, _, slope = evaluate(weights, u, "o" * column + "l" * (4 - column))
        log_next = evaluate(weights, u, "o" * (column + 1) + "l" * (3 - column))[0]
        assert_allclose(slope[:, column], np.exp(log_next - log_mass), rtol=1e-7, atol=1e-7)


def test_the_gradient_in_the_weights_matches_differences(draws):
    weights, u = draws
    step = 1e-5 * np.random.default_rng(3).normal(size=weights.shape)
    ahead, behind = (evaluate(weights + s, u, "oloo")[0] for s in (step, -step))
    slope = np.sum(evaluate(weights, u, "oloo")[1] * step, axis=1)
    assert_allclose(slope, (ahead - behind) / 2, rtol=1e-5, atol=1e-9)


def test_weights_five_times_too_wide_refuse_no_row():
    rng = np.random.default_rng(4)
    weights = rng.normal(0, 5.0, (ROWS, FAMILY.num_weights))
    for result in evaluate(weights, rng.uniform(0.01, 0.99, (ROWS, 4)), "lolo"):
        assert np.isfinite(result).all()


@pytest.mark.parametrize("size", [5.0, 1e3, 1e300])
def test_huge_weights_still_give_a_copula(size):
    rng = np.random.default_rng(4)
    weights = rng.normal(0, size, (ROWS, FAMILY.num_weights))
    u = rng.uniform(0.01, 0.99, (ROWS, 4))
    for result in evaluate(weights, u, "oooo"):
        assert np.isfinite(result).all()
    # Where log t is past 1e9, a conditional probability has lost its digits, and is refused.
    log_conditional, *gradients = evaluate(weights, u, "lllo")
    kept = log_conditional[~np.isnan(log_conditional)]
    assert len(kept) > 0.7 * ROWS
    assert (kept < 1e-6).all()
    assert all(np.isfinite(array).all() for array in (kept, *gradients))
    log_cdf = evaluate(weights, u, "llll")[0]
    assert (log_cdf > np.log(u).sum(axis=1) - 1e-9).all()
    assert (log_cdf < np.log(u).min(axis=1) + 1e-9).all()
    assert_allclose(evaluate(weights, u, "mmml")[0], np.log(u[:, 3]), rtol=1e-8)


@pytest.mark.parametrize("size", [1.0, 3.0, 1e3])
@pytest.mark.parametrize("reach", [1.0, 40.0], ids=["middle", "tails"])
def test_rows_that_share_their_weights_get_what_each_would_get_alone(size, reach):
    """Shared weights start from a table of the inverse, and one other row turns that off."""
    rng = np.random.default_rng(9)
    u = rng.uniform(0.001, 0.999, (ROWS, 4))
    u[::7] **= reach
    is_other = np.arange(ROWS) % 50 == 0
    for weights in rng.normal(0, size, (10, 1, FAMILY.num_weights)):
        shared = evaluate(np.repeat(weights, ROWS, axis=0), u, "oloo")
        alone = evaluate(np.where(is_other[:, None], 0.0, weights), u, "oloo")
        tolerance = 1e-10 if size < 10 else 1e-4  # the largest weights cancel logs of 1e11
        assert_allclose(shared[0][~is_other], alone[0][~is_other], rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_second_derivatives_in_the_weights_match_differences():
    rng = np.random.default_rng(10)
    tree = nac.Tree([[0, 1, 2], 3])
    family, u = nac.NeuralFamily(tree, width=2), rng.uniform(0.01, 0.99, (80, 4))
    weights, direction = rng.normal(size=(2, family.num_weights))
    gradient = jax.grad(lambda w: nac.NestedArchimedean(tree, family(w)).log_prob(u).sum())
    along = jax.jit(lambda w: jax.jvp(gradient, (w,), (direction,)))
    ahead, behind = (along(weights + step * direction)[0] for step in (1e-5, -1e-5))
    assert_allclose(along(weights)[1], (ahead - behind) / 2e-5, rtol=1e-6, atol=1e-6)


def test_traced_weights_that_are_not_finite_give_minus_infinity():
    weights = np.zeros((3, FAMILY.num_weights))
    weights[:, 13] = np.nan, np.inf, 0.0
    values = evaluate(weights, np.full((3, 4), 0.5), "oooo")[0]
    assert np.isneginf(values).tolist() == [True, True, False]


def documented_networks(weights):
    """psi at the root, and the two edges, written from docs/neural.md."""
    damping = mp.mpf("0.8") * mp.log(3)

    def network(node):
        w = [12 * mp.tanh(mp.mpf(x) / 12) for x in weights[11 * node : 11 * node + 11]]
        tail, strength, shape, scale, mix = w[0], w[1], w[2:5], w[5:8], w[8:]
        alpha = mp.sigmoid(2 + damping - 1.5 * tail)
        units = [
            (mp.exp(m) / sum(map(mp.exp, mix)), 1.5 * strength + s / 2 - 0.8 - damping, c)
            for m, s, c in zip(mix, shape, scale, strict=True)
        ]

        def root(w, bend, c):
            return (1 + w * mp.exp(bend + (c - sum(scale) / 3) / 2)) ** -mp.exp(-bend)

        def edge(w, bend, c):
            a = mp.sigmoid(-bend)
            return mp.exp(c) * ((1 + w / mp.exp(c)) ** a - 1) / a

        unit = edge if node else root
        return lambda t: sum(share * unit(t**alpha, *rest) for share, *rest in units)

    return map(network, range(3))


@pytest.mark.slow
def test_the_weights_mean_what_the_docs_say():
    weights = np.random.default_rng(5).normal(0, 1.5, (4, FAMILY.num_weights))
    t, u, expected = [0.3, 0.9, 0.2, 1.7], [], []
    with mp.workdps(40):
        for psi, outer, inner in map(documented_networks, weights):

            def cdf(a, b, c, d, psi=psi, outer=outer, inner=inner):
                return psi(a + outer(b + inner(c + d)))

            margins = [lambda x, j=j: cdf(*(x * (i == j) for i in range(4))) for j in range(4)]
            u.append([float(margin(mp.mpf(x))) for margin, x in zip(margins, t, strict=True)])
            slopes = mp.fprod(map(mp.diff, margins, t))
            expected.append(float(mp.log(mp.diff(cdf, t, (1, 1, 1, 1)) / slopes)))
    assert_allclose(evaluate(weights, np.array(u), "oooo")[0], expected, rtol=1e-10)


@pytest.mark.slow
def test_the_cohort_tree_is_finite_for_every_prior_draw():
    groups = np.split(np.arange(53), np.cumsum([14, 10, 8, 6, 5, 4, 3]))
    family = nac.NeuralFamily(nac.Tree([group.tolist() for group in groups]))
    rng = np.random.default_rng(6)
    # Each draw meets eight rows; the second hundred draws are twice as wide as the prior.
    weights = rng.normal(size=(200, family.num_weights)) * np.repeat([1, 2], 100)[:, None]
    u = rng.uniform(0.001, 0.999, (1600, 53))
    left = rng.random(u.shape) < 0.4
    for result in by_row(family)(np.repeat(weights, 8, axis=0), u, left, None):
        assert np.isfinite(result).all()


def pair_with(**layers):
    weights = np.zeros(PAIR.num_weights)
    for name, value in layers.items():
        weights[PAIR.layers()[f"root.{name}"]] = value
    return PAIR(weights)


def test_either_tail_and_near_independence_are_reachable():
    lower, upper = pair_with(tail=-4, strength=1.5).tail_dependence()
    assert (lower > 0.8) & (upper < 0.01)
    lower, upper = pair_with(tail=2.5, strength=-4).tail_dependence()
    assert (lower < 0.01) & (upper > 0.8)
    assert 0 < pair_with(tail=-3, strength=-3).kendall_tau() < 0.01


def test_equal_units_give_bb1():
    generator = pair_with(tail=1.0, strength=1.0)
    weight = 12 * np.tanh(1 / 12)
    bb1 = nac.BB1(np.exp(1.5 * weight - 0.8), 1 + np.exp(1.5 * weight - 2))
    assert_allclose(generator.kendall_tau(), bb1.kendall_tau(), rtol=1e-9)
    assert_allclose(np.ravel(generator.tail_dependence()), bb1.tail_dependence(), rtol=1e-12)


def test_tail_dependence_is_the_limit_of_the_cdf():
    weights = np.random.default_rng(7).normal(0.7, 0.3, (20, FAMILY.num_weights))
    for node in TREE.node_names:  # nearly equal units would reach their limit beyond the floats
        weights[:, FAMILY.layers()[f"{node}.shape"]] = -1, 0, 2
    lower, upper = FAMILY(weights).tail_dependence()
    for node, status in enumerate(["lmml", "mllm", "mmll"]):
        low = evaluate(weights, np.full((20, 4), 1e-300), status)[0]
        high = evaluate(weights, np.full((20, 4), 1 - 2.0**-40), status)[0]
        assert_allclose(np.exp(low) / 1e-300, lower[:, node], rtol=1e-6)
        assert_allclose(2 + np.expm1(high) * 2.0**40, upper[:, node], rtol=1e-6)


@pytest.mark.parametrize("spec", [[0, 1], [0, [1, 2]], [0, [1, [2, [3, 4]]]]], ids=str)
def test_the_prior_spreads_tau(spec):
    family = nac.NeuralFamily(nac.Tree(spec))
    weights = np.random.default_rng(8).normal(size=(300, family.num_weights))
    tau = np.asarray(family(weights).kendall_tau())
    assert (tau[:, 0] > 0).all()
    assert (np.diff(tau) > 0).all()
    assert np.quantile(tau[:, 0], 0.05) < 0.15
    assert 0.7 < np.quantile(tau[:, -1], 0.95) < 0.9
    for node in tau.T:
        shares = np.histogram(node, np.linspace(0, 1, 11))[0] / len(node)
        assert shares.max() < 1 / 3
        assert shares[0] < 0.25
        assert shares[-1] < 0.05


def test_layers_tile_the_weight_vector():
    family = nac.NeuralFamily(nac.Tree([0, {"pair": [1, 2]}]), width=2)
    assert family.num_weights == 16
    assert [(name, part.start, part.stop) for name, part in family.layers().items()] == [
        *[("root.tail", 0, 1), ("root.strength", 1, 2), ("root.shape", 2, 4)],
        *[("root.scale", 4, 6), ("root.mix", 6, 8), ("pair.tail", 8, 9), ("pair.strength", 9, 10)],
        *[("pair.shape", 10, 12), ("pair.scale", 12, 14), ("pair.mix", 14, 16)],
    ]


def test_check_nesting_accepts_any_weights(draws):
    assert nac.check_nesting(TREE, FAMILY(draws[0]))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: FAMILY(np.zeros(5)), ValueError, "has 33 on its last axis"),
        (lambda: PAIR(np.full(11, np.nan)), ValueError, r"weights\[0\] is nan"),
        (lambda: nac.NeuralFamily(TREE, width=0), ValueError, "width is 0"),
        (lambda: nac.NeuralFamily([0, 1]), TypeError, "Tree"),
        (lambda: nac.NestedArchimedean(TREE, FAMILY), TypeError, r"family\(weights\)"),
        (lambda: nac.NestedArchimedean(TREE, pair_with()), ValueError, "another tree"),
        (lambda: nac.NestedArchimedean(PAIR.tree, [pair_with()]), ValueError, "whole tree"),
        (lambda: nac.nesting_prior(TREE, FAMILY), TypeError, "normal prior"),
        (lambda: nac.nesting_prior(TREE, nac.NeuralFamily), TypeError, "normal prior"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
