"""Seeded properties of log_prob on the copula's natural side, against the mpmath oracle."""

import functools
import itertools

import jax
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from numpy.testing import assert_allclose

import numpyro_nac as nac

# Each family's theta, for a strength from 0 (independence) upwards.
THETA = {
    "Clayton": lambda strength: strength,
    "Gumbel": lambda strength: 1 + strength,
    "Frank": lambda strength: 3 * strength,
    "Joe": lambda strength: 1 + strength,
    "AMH": lambda strength: strength / (1 + strength),
}
INCLUDES_INDEPENDENCE = ["Gumbel", "Joe", "AMH"]
NEGATIVE = {"Frank": [-1e-9, -0.5, -8.0, -200.0], "AMH": [-1e-9, -0.3, -0.999, -1.0]}
FAMILIES = [pytest.param(f, marks=[pytest.mark.quick] if f == "Joe" else []) for f in THETA]

MANY_ROWS = 601
TAIL_SPEC, TAIL_ROWS = [3, [0, [4, 1], 2]], 12
SHAPES = {
    "one-leaf groups and unequal inner siblings": [[[3]], [[0, 5], [7]], [2, [6, 1, 4]]],
    "fourteen siblings": [[i, 14 + i] if i % 2 else [i] for i in range(14)] + [*range(14, 28, 2)],
}


def assert_close(found, expected):
    assert_allclose(found, expected, rtol=1e-9, atol=1e-9, equal_nan=False)


def random_spec(rng, columns, depth):
    """A ragged tree with leaves at every level."""
    if depth == 1 or len(columns) < 3:
        return columns
    cuts = sorted({1, int(rng.integers(1, len(columns) - 1))})
    parts = [part.tolist() for part in np.split(columns, cuts)]
    items = [part[0] if len(part) == 1 else random_spec(rng, part, depth - 1) for part in parts]
    return [items[i] for i in rng.permutation(len(items))]


def random_theta(rng, spec, family, rows, size=1.0):
    strength = size * rng.uniform(0.1, 1.5, (rows, nac.Tree(spec).num_nodes))
    for node, parent in enumerate(nac.Tree(spec).parents[1:], start=1):
        strength[:, node] += strength[:, parent]
    return THETA[family](strength)


def random_statuses(rng, letters, rows, dim):
    return ["".join(row) for row in rng.choice(list(letters), (rows, dim))]


def relabel(spec, labels):
    """The spec with new leaves, less those that have no label."""
    return [
        relabel(item, labels) if isinstance(item, list) else labels[item]
        for item in spec
        if isinstance(item, list) or item in labels
    ]


def expected(spec, family, theta, value, statuses, **options):
    return np.array(
        [
            oracle.log_prob(spec, [(family, p) for p in row], x, status, **options)
            for row, x, status in zip(theta, value, statuses, strict=True)
        ]
    )


@functools.partial(jax.jit, static_argnums=1)
def copula(tree, family, theta, value, left, missing):
    generator = getattr(nac, family)(theta)
    joint = nac.NestedArchimedean(tree, generator, left_censored=left, missing=missing)
    return joint.log_prob(value)


def found(spec, family, theta, value, statuses, length=MANY_ROWS):
    """log_prob of each row. The rows are repeated in a random order, and all copies must agree."""
    rng, letters = np.random.default_rng(0), np.array([list(s) for s in statuses])
    rows = rng.permutation(length) % len(value)
    value = np.where(letters == "m", np.nan, value)
    inputs = (theta, value, letters == "l", letters == "m")
    copies = np.asarray(copula(nac.Tree(spec), family, *(array[rows] for array in inputs)))
    result = copies[np.unique(rows, return_index=True)[1]]
    assert_allclose(copies, result[rows], rtol=1e-13, atol=1e-13)
    return result


@pytest.fixture(params=FAMILIES)
def case(request):
    """A random tree for each family, and rows that each have their own theta and mask."""
    family = request.param
    rng = np.random.default_rng(list(family.encode()))
    spec = random_spec(rng, rng.permutation(6).tolist(), depth=3)
    statuses = ["oooooo", "llllll", "mmmmmm", *random_statuses(rng, "oolm", 14, 6)]
    theta, value = random_theta(rng, spec, family, 17), rng.uniform(size=(17, 6))
    return spec, family, theta, value, statuses


def test_random_trees_masks_and_row_wise_theta_over_several_blocks(case):
    assert_close(found(*case), expected(*case))


def test_uniform_tails(case):
    spec, family, theta, value, statuses = case
    ends = [1e-200, 1e-30, 1e-8, 0.5, 1 - 1e-8, 1 - 1e-15]
    value = np.random.default_rng(1).choice(ends, value.shape)
    rows = spec, family, theta[1:9], value[1:9], statuses[1:9]
    assert_close(found(*rows), expected(*rows))


def test_equal_parameters_are_the_flat_copula(case):
    spec, family, theta, value, statuses = case
    equal = np.broadcast_to(theta[:, -1:], theta.shape)
    flat = expected(list(range(6)), family, theta[:, -1:], value, statuses)
    assert_close(found(spec, family, equal, value, statuses), flat)


def test_missing_is_dropping_the_leaf(case):
    spec, family, theta, value, _ = case
    for column in range(6):
        kept = [c for c in range(6) if c != column]
        smaller = relabel(spec, {old: new for new, old in enumerate(kept)})
        status = "loolo"[:column] + "m" + "loolo"[column:]
        assert_close(
            found(spec, family, theta[:1], value[:1], [status]),
            expected(smaller, family, theta[:1], value[:1, kept], ["loolo"]),
        )


def test_a_column_permutation_changes_nothing(case):
    spec, family, theta, value, statuses = case
    order = [4, 2, 5, 0, 1, 3]
    moved_spec = relabel(spec, {old: new for new, old in enumerate(order)})
    moved_statuses = ["".join(status[c] for c in order) for status in statuses]
    moved = found(moved_spec, family, theta, value[:, order], moved_statuses, length=17)
    assert_allclose(moved, found(*case), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("family", THETA)
@pytest.mark.parametrize("shape", SHAPES)
def test_unusual_shapes(shape, family):
    spec, rng = SHAPES[shape], np.random.default_rng(2)
    dim = nac.Tree(spec).dim
    statuses = [
        "".join(rng.permutation(list(("o" * n + "mm" + "l" * dim)[:dim]))) for n in range(9)
    ]
    rows = spec, family, random_theta(rng, spec, family, 9), rng.uniform(size=(9, dim)), statuses
    assert_close(found(*rows, length=9), expected(*rows))


@functools.partial(jax.jit, static_argnums=1)
def survival_copula(tree, family, theta, hazard, right, missing):
    """Each row's gradients and value. The data are cumulative hazards, to reach far tails."""

    def total(theta, hazard):
        generator, margins = getattr(nac, family)(theta), dist.Weibull(1.0, 1.0)
        rows = nac.NestedArchimedean(
            tree, generator, margins, survival=True, right_censored=right, missing=missing
        ).log_prob(hazard)
        return rows.sum(), rows

    return jax.grad(total, (0, 1), has_aux=True)(theta, hazard)


def check_values_and_slopes(spec, family, theta, hazard, statuses):
    letters = np.array([list(status) for status in statuses])
    (gradient, in_hazard), rows = jax.tree.map(
        np.asarray,
        survival_copula(nac.Tree(spec), family, theta, hazard, letters == "r", letters == "m"),
    )
    options = {"survival": True, "weibull": np.ones((2, hazard.shape[1]))}
    assert_close(rows, expected(spec, family, theta, hazard, statuses, **options))
    assert np.isfinite(in_hazard).all()
    direction = [0.3, 1.0, 1.4][: theta.shape[1]]  # which keeps equal parameters nested
    slopes = [
        oracle.slope(spec, [(family, p) for p in row], direction, x, status, **options)
        for row, x, status in zip(theta, hazard, statuses, strict=True)
    ]
    assert_allclose(gradient @ direction, slopes, rtol=1e-6, atol=1e-6)


def tail_rows(seed):
    """Hazards that are moderate, all tiny, all huge, or some of each; and their statuses."""
    rng = np.random.default_rng(seed)
    hazard = np.array([[1.0], [1e-6], [1e-18], [60.0]] * 3) * rng.uniform(0.2, 2, (TAIL_ROWS, 5))
    hazard[8:] = rng.permuted(hazard[8:], axis=0)
    return hazard, ["ooooo"] * 2 + random_statuses(rng, "ooorrm", TAIL_ROWS - 2, 5)


@pytest.mark.parametrize("family", THETA)
@pytest.mark.parametrize("size", [1e-7, 1.0, 12.0], ids=["weak", "moderate", "strong"])
def test_values_and_slopes_in_the_tails(family, size):
    theta = random_theta(np.random.default_rng(3), TAIL_SPEC, family, TAIL_ROWS, size)
    hazard, statuses = tail_rows(4)
    # The oracle needs digits in proportion to theta times the hazard.
    check_values_and_slopes(TAIL_SPEC, family, theta, np.minimum(hazard, 90 / size), statuses)


@pytest.mark.parametrize("family", THETA)
def test_a_parent_equal_to_its_child(family):
    strength = np.repeat([[0.8, 0.8, 0.8], [0.8, 0.8, 2.0], [0.3, 1.5, 1.5]], 4, axis=0)
    check_values_and_slopes(TAIL_SPEC, family, THETA[family](strength), *tail_rows(5))


@pytest.mark.parametrize("family", INCLUDES_INDEPENDENCE)
def test_parameters_at_independence(family):
    strength = np.repeat([[0.0, 0.0, 0.0], [0.0, 0.0, 2.0], [0.0, 0.7, 1.5]], 4, axis=0)
    check_values_and_slopes(TAIL_SPEC, family, THETA[family](strength), *tail_rows(6))


@pytest.mark.parametrize("family", NEGATIVE)
def test_negatively_dependent_pairs(family):
    hazards = [(0.3, 1.2), (1e-12, 3e-12), (40.0, 55.0), (1e-12, 40.0)]
    rows = itertools.product(NEGATIVE[family], hazards, ["oo", "or", "rr"])
    theta, hazard, statuses = zip(*rows, strict=True)
    check_values_and_slopes([0, 1], family, np.array(theta)[:, None], np.array(hazard), statuses)


@pytest.mark.quick
@pytest.mark.parametrize("family", oracle.PSI)
def test_the_oracle_inverts_its_own_generators(family):
    generator = (family, *{"Independence": [], "BB1": [0.7, 1.5]}.get(family, [0.7]))
    for t in (0.01, 0.8, 3.0):
        assert float(oracle.psi_inverse(generator, oracle.psi(generator, t))) == pytest.approx(t)
