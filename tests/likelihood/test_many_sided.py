"""Rows with more two-sided cells than corners can take."""

import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from interval_cases import Cases, errors
from large_groups import formula
from numpy.testing import assert_allclose, assert_array_less
from scipy import stats

import numpyro_nac as nac


def read_cases(name):
    lines = (Path(__file__).parents[1] / "reference" / name).read_text().splitlines()
    return {case["name"]: case for case in map(json.loads, lines)}


CERTIFIED, WIDE = read_cases("many_sided.jsonl"), read_cases("wide_intervals.jsonl")
SPEC = [0, 1, list(range(2, 9)), [9, 10, list(range(11, 17))]]
NODE = np.array(nac.Tree(SPEC).column_nodes)
UNIT = {"survival": True, "weibull": np.ones((2, len(NODE)))}


def times(spec, generator, **options):
    margins = dist.Weibull(1.0, 1.0)
    return nac.NestedArchimedean(nac.Tree(spec), generator, margins, survival=True, **options)


def certified(name, **options):
    """The case, and its rows' distribution and values."""
    case = CERTIFIED[name]
    value, upper = (np.array([row[key] for row in case["rows"]]) for key in ("value", "upper"))
    options |= oracle.masks([row["status"] for row in case["rows"]]) | {"upper": upper}

    def joint(theta):
        generator = getattr(nac, case["family"])(theta)
        return nac.NestedArchimedean(nac.Tree(case["tree"]), generator, **options)

    return case, joint, value


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Gumbel three levels", "Frank two groups", "Joe flat 60"])
def test_certified_values_with_no_keyword(name):
    case, joint, value = certified(name)
    found = jax.jit(lambda theta: joint(theta).log_prob(value))(np.array(case["theta"]))
    assert_allclose(found, case["log_prob"], rtol=0, atol=1e-5)


def test_num_points_is_accepted_and_changes_nothing():
    def program(**options):
        case, joint, value = certified("Gumbel two groups", **options)
        return jax.jit(lambda t: joint(t).log_prob(value)).lower(np.array(case["theta"])).as_text()

    assert program(num_points=256) == program()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tree"),
    [
        ("Gumbel", "three levels"),
        pytest.param("Clayton", "two levels", marks=pytest.mark.slow),
        pytest.param("Frank", "two levels", marks=pytest.mark.slow),
        pytest.param("neural", "two levels", marks=pytest.mark.slow),
    ],
)
def test_simulated_rows_to_the_second_derivative(family, tree):
    """The rows have ties, padding, observed cells and their own parameters, with taus to 0.85."""
    cases = Cases(family, tree, count=64)
    found = cases.score()
    assert np.isfinite(found).all()
    rows = [row for row in range(64) if cases.num_corners(row) <= 300][:24]
    misses = errors(found[rows], np.array([cases.truth(row) for row in rows]))
    assert len(rows) == 24
    assert_array_less(misses[:, 0], found[rows, 3] + 1e-12)
    assert_array_less(misses.max(axis=0), [1e-6, 1e-4, 1e-2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["Gumbel tied at independence", "Gumbel tied with the parent", "Clayton uneven"],
)
def test_certified_wide_intervals_and_their_gradients(name):
    case = WIDE[name]
    value, upper = (np.array([row[key] for row in case["rows"]]) for key in ("value", "upper"))
    thetas = np.tile(case["theta"], (len(value), 1))
    gradients, rows = _wide_gradients(case["family"], nac.Tree(case["tree"]), thetas, value, upper)
    assert_allclose(rows, case["log_prob"], rtol=0, atol=1e-6)
    assert_allclose(gradients, case["gradients"], rtol=1e-4, atol=1e-4)


@partial(jax.jit, static_argnums=0)
def _wide_gradients(family, tree, thetas, value, upper):
    def total(thetas):
        generator = getattr(nac, family)(thetas)
        joint = nac.NestedArchimedean(tree, generator, interval_censored=True, upper=upper)
        return (rows := joint.log_prob(value)).sum(), rows

    return jax.grad(total, has_aux=True)(thetas)


@pytest.mark.slow
@pytest.mark.quick
def test_independent_cells_multiply_at_any_count():
    value, rng = np.linspace(0.0, 30.0, 300), np.random.default_rng(0)
    upper = value + 10.0 ** rng.uniform(-9, 2, 300)
    status = "".join(rng.choice(list("iiiro"), 300)[1:])
    is_ = {letter: np.array(list("i" + status)) == letter for letter in "iro"}

    def found(rate):
        options = {"interval_censored": is_["i"], "right_censored": is_["r"], "upper": upper}
        tree, margin = nac.Tree([0, list(range(1, 300))]), dist.Exponential(rate)
        joint = nac.NestedArchimedean(tree, nac.Independence(), margin, survival=True, **options)
        return joint.log_prob(value)

    def expected(rate):
        inside = jnp.log(-jnp.expm1(-rate * (upper - value)))
        return jnp.sum(-rate * value + is_["i"] * inside + is_["o"] * jnp.log(rate))

    for derive in (lambda f: f, jax.grad, jax.hessian):
        assert_allclose(jax.jit(derive(found))(0.7), derive(expected)(0.7), rtol=1e-7)


@pytest.mark.slow
def test_traced_masks_with_every_kind_of_row():
    """One program serves them all, with no bound on their two-sided cells."""
    rows = [  # a status, then each node's lower and upper bounds
        ("i" * 17, [0.25, 0.5, 1.0, 0.75], [0.5, 0.75, 1.25, 1.0]),
        ("i" * 14 + "omr", [1.0, 0.5, 0.25, 0.5], [1.25, 0.75, 0.5, 0.75]),
        ("oriiiiiimiiiiiooo", [0.3, 0.4, 0.5, 0.6], [0.3 + 1e-7, 0.4 + 1e-7, 2.5, 0.7]),
        ("l" * 17, [0.1, 2.0, 0.5, 1.0], [np.inf] * 4),
        ("il" + "r" * 15, [0.1, 2.0, 0.5, 1.0], [0.3] * 4),
        ("r" * 17, [0.1, 2.0, 0.5, 1.0], [np.inf] * 4),
        ("i" * 17, [1e-9] * 4, [2e-9] * 4),
        ("i" * 17, [20.0, 21.0, 21.0, 22.0], [21.0, 22.0, 22.0, 23.0]),
        # Ends that stand for infinity, such as 9999, are beyond the floats in t.
        ("i" * 17, [0.5] * 4, [1.0, 1.0, 1.0, 9999.0]),
        ("i" * 17, [0.5] * 4, [300.0, 9999.0, 9999.0, 9999.0]),
    ]
    statuses = [row[0] for row in rows]
    value, upper = (np.array([row[i] for row in rows])[:, NODE] for i in (1, 2))

    @jax.jit
    def run(theta, masks):
        def of_theta(theta):
            joint = times(SPEC, nac.Clayton(theta), upper=upper, **masks)
            return joint.log_prob(value)

        return jax.jvp(of_theta, (theta,), (np.arange(4.0),))

    for theta in ([0.5, 2.0, 1.0, 3.0], [1.5, 1.5, 1.5, 1.5]):
        found, slopes = run(np.array(theta), oracle.masks(statuses))
        generators = [("Clayton", one) for one in theta]
        arguments = list(zip(value, statuses, upper, strict=True))
        expected = [
            oracle.log_prob(SPEC, generators, x, s, upper=b, **UNIT) for x, s, b in arguments
        ]
        assert_allclose(found, expected, rtol=0, atol=1e-6)
        expected = [
            oracle.slope(SPEC, generators, range(4), x, s, upper=b, **UNIT)
            for x, s, b in arguments[:5]
        ]
        assert_allclose(slopes[:5], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_rows_far_from_the_model_are_right_or_refused():
    """Widths beyond the floats and tiny masses are right. A mass that cancels is refused."""
    spec = [0, [1, 2, 3], [4, [5, 6, 7, 8]]]
    theta = np.array([[2.22, 3.37, 2.45, 2.61], [40.0] * 4, [1.0] * 4])
    value = np.array([[31.4, 0, 0, 4.8, 38.3, 33.7, 26.8, 30, 34.5], [0.1] * 9, [0.0] * 9])
    upper = [[43.5, 30.7, 7.1, 14.9, 53.3, 44.5, 42.8, 44.9, 78.9], [0.11] + [8.0] * 8, [1e-3] * 9]
    options = {"survival": True, "weibull": np.ones((2, 9))}
    joint = times(spec, nac.Clayton(theta), interval_censored=True, upper=np.array(upper))
    expected = [
        oracle.log_prob(spec, [("Clayton", x) for x in own], row, "i" * 9, upper=ends, **options)
        for own, row, ends in zip(theta, value, upper, strict=True)
    ]
    assert_allclose(jax.jit(joint.log_prob)(value), expected, rtol=0, atol=1e-6)
    joint = times(list(range(9)), nac.Gumbel(1.0), interval_censored=True, upper=1e-3)
    with pytest.raises(FloatingPointError, match="row 0 has lost its digits"):
        joint.log_prob(np.zeros(9))


@pytest.mark.parametrize(
    ("generator", "same"),
    [
        (lambda: formula("Clayton")(np.array([1.2, 2.0])), [("Clayton", 1.2), ("Clayton", 2.0)]),
        (lambda: [nac.AMH(0.5), nac.Clayton(2.0)], [("AMH", 0.5), ("Clayton", 2.0)]),
    ],
    ids=["formula", "mixed"],
)
@pytest.mark.slow
def test_other_generators(generator, same):
    spec, status, value = [0, 1, list(range(2, 16))], "io" + "i" * 14, np.repeat([0.3, 0.8], 8)
    joint = times(spec, generator(), upper=value + 0.5, **oracle.masks([status]))
    options = {"upper": value + 0.5, "survival": True, "weibull": np.ones((2, 16))}
    expected = oracle.log_prob(spec, same, value, status, **options)
    assert_allclose(jax.jit(joint.log_prob)(value), [expected], rtol=0, atol=1e-6)


@pytest.mark.slow
def test_nine_neural_intervals_are_a_difference_of_two_sums_of_corners():
    spec, rng, column = [0, 1, list(range(2, 10))], np.random.default_rng(1), np.arange(10)
    family = nac.NeuralFamily(nac.Tree(spec), width=2)
    generator = family(rng.normal(size=family.num_weights))
    value = rng.exponential(size=(4, 1)) * rng.uniform(0.5, 1.5, (4, 10))
    upper = value + rng.uniform(0.1, 1.5, value.shape)
    whole = times(spec, generator, interval_censored=column < 9, upper=upper)
    masks = {"right_censored": column == 0, "interval_censored": (column > 0) & (column < 9)}
    ends = np.stack([value, np.where(column == 0, upper, value)])
    near, far = np.exp(jax.jit(times(spec, generator, upper=upper, **masks).log_prob)(ends))
    assert_allclose(jax.jit(whole.log_prob)(value), np.log(near - far), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_largest_tree():
    spec, value = [list(range(298)), 298, 299], np.repeat([0.5, 1.0], [298, 2])
    joint = times(spec, nac.Gumbel([1.3, 2.0]), interval_censored=True, upper=value + 0.5)
    options = {"upper": value + 0.5, "survival": True, "weibull": np.ones((2, 300))}
    expected = oracle.log_prob(
        spec, [("Gumbel", 1.3), ("Gumbel", 2.0)], value, "i" * 300, **options
    )
    assert_allclose(jax.jit(joint.log_prob)(value), expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_cdf_and_entry_on_the_costly_side():
    spec, generators = [0, list(range(1, 16))], [("Clayton", 1.0), ("Clayton", 2.0)]
    value, weibull = np.repeat([0.7, 1.2], [1, 15]), np.ones((2, 16))
    expected = oracle.log_prob(spec, generators, value, "l" * 16, survival=True, weibull=weibull)
    found = jax.jit(times(spec, nac.Clayton([1.0, 2.0])).log_cdf)(value)
    assert_allclose(found, expected, rtol=0, atol=1e-6)

    late = nac.NestedArchimedean(
        nac.Tree(spec), nac.Clayton([1.0, 2.0]), dist.Weibull(1.0, 1.0), entry=value / 3
    )
    expected = oracle.log_prob(spec, generators, value, "o" * 16, entry=value / 3, weibull=weibull)
    assert_allclose(jax.jit(late.log_prob)(value), expected, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_conditional_draws_follow_the_box():
    spec, theta, count = [0, list(range(1, 10))], [1.0, 3.0], 64
    value, upper = np.repeat([0.0, 1.5], [1, 9]), np.repeat([4.0, 2.5], [1, 9])
    joint = times(spec, nac.Clayton(theta), interval_censored=True, upper=upper)
    draws = np.asarray(
        jax.jit(lambda key: joint.sample_conditional(key, value, (count,)))(jax.random.key(0))
    )
    assert np.all((value < draws) & (draws <= upper))

    def mass(ends):
        options = {"upper": ends, "survival": True, "weibull": np.ones((2, 10))}
        generators = [("Clayton", one) for one in theta]
        return np.exp(oracle.log_prob(spec, generators, value, "i" * 10, **options))

    for column in (0, 9):
        ends = np.where(np.arange(10) == column, draws, upper)
        shares = np.array([mass(one) for one in ends]) / mass(upper)
        assert stats.kstest(shares, "uniform").pvalue > 0.01


@pytest.mark.slow
def test_the_hessian_is_the_slope_of_the_gradient():
    value = np.linspace(0.2, 1.0, 12)

    def log_prob(theta):
        options = {"interval_censored": True, "upper": value + 0.5}
        return times(list(range(12)), nac.Clayton(theta), **options).log_prob(value)

    slopes = jax.jit(lambda theta: jax.jvp(jax.grad(log_prob), (theta,), (jnp.ones(()),)))
    (below, _), (_, curvature), (above, _) = (slopes(1.5 + step) for step in (-1e-3, 0.0, 1e-3))
    assert_allclose(curvature, (above - below) / 2e-3, rtol=1e-4)
    assert_allclose(jax.jit(jax.grad(jax.grad(log_prob)))(1.5), curvature, rtol=1e-8)


@pytest.mark.slow
def test_memory_does_not_grow_with_rows_times_corners():
    def scratch(rows):
        value = np.full((rows, 14), 0.5)

        def total(theta):
            options = {"interval_censored": True, "upper": value + 0.25}
            return times(list(range(14)), nac.Clayton(theta), **options).log_prob(value).sum()

        return jax.jit(total).lower(1.0).compile().memory_analysis().temp_size_in_bytes

    assert scratch(2000) < 2000 * 10_000  # The corners alone would take 1.8 MB a row.
