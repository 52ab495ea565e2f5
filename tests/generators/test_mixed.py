"""Trees that mix families, and check_nesting."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints

import numpyro_nac as nac

SPEC = [0, [1, 2, 3]]
TREE = nac.Tree([0, {"group": [1, 2, 3]}])
STATUSES = ["oooo", "oooo", "oooo", "oooo", "lool", "olll", "lloo", "llll"]
LEFT = oracle.masks(STATUSES)["left_censored"]
U = np.random.default_rng(0).uniform(0.02, 0.98, LEFT.shape)
U[2], U[3] = 1e-9 * U[2], 1 - 1e-7 * U[3]


class MyClayton(nac.Generator):
    arg_constraints = {"theta": constraints.positive}

    def psi(self, t):
        return (1 + t) ** (-1 / self.theta)


def build(*generators):
    return [getattr(nac, family)(*parameters) for family, *parameters in generators]


@jax.jit
def log_prob(generators, u=U, left=LEFT):
    return nac.NestedArchimedean(TREE, generators, left_censored=left).log_prob(u)


def truth(generators):
    return [oracle.log_prob(SPEC, generators, *row) for row in zip(U, STATUSES, strict=True)]


@pytest.mark.parametrize(
    ("parent", "child"),
    [
        pytest.param(("AMH", 0.6), ("Clayton", 2.0), marks=pytest.mark.quick),
        (("AMH", 0.6), ("Clayton", 1.0)),
        (("AMH", 0.0), ("Clayton", 1.5)),
        (("AMH", 0.9), ("BB1", 1.3, 1.7)),
        (("AMH", 0.3), ("Nelsen12", 2.0)),
        (("Clayton", 0.4), ("Nelsen12", 2.5)),
        (("Clayton", 1.0), ("Nelsen12", 1.0)),
        (("Clayton", 0.7), ("BB1", 1.5, 2.0)),
        (("Clayton", 1.5), ("BB1", 1.5, 1.0)),
    ],
    ids=str,
)
def test_known_valid_pairs(parent, child):
    generators = build(parent, child)
    assert nac.check_nesting(TREE, generators)
    assert_allclose(log_prob(generators), truth([parent, child]), rtol=1e-10, atol=1e-11)


@pytest.mark.slow
def test_independence_over_every_family_that_nests():
    children = [
        *[("Clayton", 2.0), ("Gumbel", 1.7), ("Frank", 4.0), ("Joe", 2.2), ("AMH", 0.7)],
        *[("InverseGaussian", 1.5), ("Nelsen12", 1.8), ("Nelsen13", 2.5), ("BB1", 0.8, 1.6)],
        ("Independence",),
    ]
    tree = nac.Tree(np.arange(3 * len(children)).reshape(-1, 3).tolist())
    generators = build(("Independence",), *children)
    assert nac.check_nesting(tree, generators)
    u, left = (np.tile(x[:, 1:], len(children)) for x in (U, LEFT))
    found = jax.jit(nac.NestedArchimedean(tree, generators, left_censored=left).log_prob)(u)
    expected = [
        sum(oracle.log_prob([0, 1, 2], [child], row[1:], status[1:]) for child in children)
        for row, status in zip(U, STATUSES, strict=True)
    ]
    assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("parent", "child", "words"),
    [
        (("AMH", 0.5), ("Clayton", 0.9), "theta must be at least 1 under AMH"),
        (("AMH", 0.5), ("BB1", 0.9, 1.0), "theta must be at least 1 under AMH"),
        (("Clayton", 1.1), ("Nelsen12", 1.0), "needs theta <= 1"),
        (("Clayton", 2.0), ("BB1", 1.5, 1.0), "theta must be at least its parent's"),
        (("BB1", 1.0, 1.5), ("BB1", 2.0, 2.0), "theta must be equal to its parent's"),
        (("BB1", 1.0, 2.0), ("BB1", 1.0, 1.5), "delta must be at least its parent's"),
        (("Gumbel", 1.5), ("Clayton", 9.0), "upper tail dependence"),
    ],
    ids=str,
)
def test_a_broken_condition_is_refused_with_its_reason(parent, child, words):
    with pytest.raises(ValueError, match=f"'group'.*{words}"):
        nac.NestedArchimedean(TREE, build(parent, child))


def test_a_broken_condition_gives_minus_infinity_when_traced():
    assert np.isneginf(log_prob(build(("AMH", 0.5), ("Clayton", 0.9)))).all()


@pytest.mark.parametrize("child", ["Gumbel", "Frank", "Joe"])
def test_a_pair_that_is_never_valid_is_refused_even_when_traced(child):
    generators = build(("Clayton", 0.1), (child, 9.0))
    words = f"Clayton over {child} is never valid, since the parent has lower tail dependence"
    with pytest.raises(ValueError, match=words):
        log_prob(generators)
    root, group = nac.check_nesting(TREE, generators)
    assert (root.valid, group.valid) == (True, False)
    assert words in group.reason


@pytest.mark.slow
def test_an_unknown_valid_pair_has_the_right_value_and_gradient():
    pair = [("Gumbel", 1.5), ("Nelsen12", 2.0)]
    report = nac.check_nesting(TREE, build(*pair))
    assert str(report).endswith("valid. Its derivatives have the right signs up to order 3.")
    assert report

    def along(step):
        return log_prob([nac.Gumbel(1.5 + step), nac.Nelsen12(2.0 + 3 * step)])

    found, slopes = jax.jit(lambda x: jax.jvp(along, (x,), (jnp.ones(()),)))(0.0)
    assert_allclose(found, truth(pair), rtol=1e-9)
    expected = [oracle.slope(SPEC, pair, [1, 3], *row) for row in zip(U, STATUSES, strict=True)]
    assert_allclose(slopes, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.slow
def test_an_unknown_invalid_pair_is_found_and_all_its_rows_are_impossible():
    parent, child = ("Frank", 8.0), ("Clayton", 0.3)
    report = nac.check_nesting(TREE, build(parent, child))
    assert not report
    assert "root -> group: NOT valid. The derivative of the edge of order 2" in str(report)

    def cdf(first, *rest):
        inner = oracle.psi(child, sum(oracle.psi_inverse(child, u) for u in rest))
        return oracle.psi(parent, sum(oracle.psi_inverse(parent, u) for u in (first, inner)))

    u = np.random.default_rng(1).uniform(0.02, 0.98, (120, 4))
    density = np.array([float(mp.diff(cdf, row.tolist(), (1, 1, 1, 1))) for row in u])
    assert 5 < np.sum(density < 0) < 25
    assert np.isneginf(log_prob(build(parent, child), u, None)).all()


def test_check_nesting_has_no_false_alarm_at_parent_equal_to_child():
    tree = nac.Tree([0, list(range(1, 15))])
    parents = np.array([0.1, 0.5, 1.0, 3.0, 8.0])
    for gap in (0.0, 1e-12, 1e-3, 2.0):
        assert nac.check_nesting(tree, [nac.Clayton(parents), MyClayton(parents + gap)]), gap
    children = parents * [1, 1, 1, 0.999, 1]
    _, group = nac.check_nesting(tree, [nac.Clayton(parents), MyClayton(children)])
    assert not group.valid
    assert "order 2" in group.reason
    assert "in row 3" in group.reason


def test_check_nesting_needs_values():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda theta: nac.check_nesting(TREE, nac.Clayton(theta)))(np.ones(2))


@pytest.mark.slow
def test_an_invalid_pair_that_was_not_validated_has_no_conditional_draw():
    tree, value = nac.Tree([0, [1, 2], 3]), np.array([0.05, 0.6, 0.7, np.nan])
    joint = nac.NestedArchimedean(
        tree, [nac.Frank(20.0), nac.Clayton(0.3)], missing=np.isnan(value), validate_args=False
    )
    assert joint.log_prob(value) == -np.inf
    with pytest.raises(FloatingPointError):
        joint.sample_conditional(jax.random.key(0), value)
