"""Generators that make no copula are refused in every row, and those that make one never are."""

import jax
import jax.numpy as jnp
import large_groups
import mpmath as mp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_nac as nac
from numpyro_nac.generators import nesting, signs
from numpyro_nac.generators.family import Range
from numpyro_nac.generators.nodes import NodeGenerators

SPEC = [0, [1, 2]]
TREE, PAIR = nac.Tree(SPEC), nac.Tree([0, 1])
U = np.array([0.3, 0.5, 0.4])
Gumbel = large_groups.formula("Gumbel")


def define(psi):
    members = {"arg_constraints": {"theta": dist.constraints.real}}
    return type("Formula", (nac.Generator,), members | {"psi": lambda g, t: psi(t, g.theta)})


def frank_over_gumbel(theta):
    return [nac.Frank(theta), nac.Gumbel(1.2)]


@jax.jit
def is_valid(tree, generator):
    return nesting.is_valid(tree, NodeGenerators.from_argument(generator, tree))


def by_row(family, values):
    return family(np.reshape(values, (len(values), -1)).astype(float), validate_args=False)


@pytest.mark.quick
def test_concrete_parameters_are_refused_with_both_generators_and_the_row():
    words = r"edge of order 2.*Gumbel\(theta=1\.2\) in row 1.*'root' has Frank\(theta=8\.0\)"
    with pytest.raises(ValueError, match=words):
        nac.NestedArchimedean(TREE, frank_over_gumbel(np.array([0.5, 8.0])))


@pytest.mark.slow
def test_traced_parameters_spoil_only_their_own_row_in_every_method():
    left = np.array([True, False, False])

    @jax.jit
    def methods(theta):
        def score(theta):
            joint = nac.NestedArchimedean(TREE, frank_over_gumbel(theta), left_censored=left)
            return joint.log_prob(U)

        joint = nac.NestedArchimedean(TREE, frank_over_gumbel(theta))
        measures = joint.kendall_tau()[:, 0, 1], joint.tail_dependence()[1][:, 1, 2]
        return *jax.jvp(score, (theta,), (theta**0,)), joint.cdf(U), jnp.stack(measures)

    found, slope, cdf, measures = methods(np.array([0.5, 8.0]))
    case = SPEC, [("Frank", 0.5), ("Gumbel", 1.2)]
    assert_allclose(found, [oracle.log_prob(*case, U, "loo"), -np.inf], rtol=1e-10)
    assert_allclose(slope, [oracle.slope(*case, [1, 0], U, "loo"), 0], rtol=1e-8)
    assert_allclose(cdf, [np.exp(oracle.log_prob(*case, U, "lll")), 0], rtol=1e-10)
    assert_array_equal(np.isnan(measures), [[False, True]] * 2)


def test_a_mixture_is_impossible_unless_its_invalid_component_has_no_weight():
    @jax.jit
    def score(weights, thetas):
        parts = [nac.NestedArchimedean(TREE, frank_over_gumbel(theta)) for theta in thetas]
        return nac.Mixture(weights, parts).log_prob(U)

    truth = oracle.log_prob(SPEC, [("Frank", 0.5), ("Gumbel", 1.2)], U, "ooo")
    found = score(np.array([[1.0, 0.0], [0.9, 0.1]]), np.array([0.5, 8.0]))
    assert_allclose(found, [truth, -np.inf], rtol=1e-10)


def test_an_edge_from_a_frank_root_is_refused_just_where_the_density_turns_negative():
    """The edge itself stops being concave near theta = 1, long before that."""

    def least_density(theta):
        parent, child = ("Frank", theta), ("Gumbel", 1.2)

        def cdf(first, *rest):
            inner = oracle.psi(child, sum(oracle.psi_inverse(child, u) for u in rest))
            return oracle.psi(parent, sum(oracle.psi_inverse(parent, u) for u in (first, inner)))

        return min(mp.diff(cdf, (1e-4, u, u), (1, 1, 1)) for u in np.linspace(0.7, 0.95, 6))

    assert least_density(2.15) > 0 > least_density(2.3)
    assert_array_equal(is_valid(TREE, frank_over_gumbel(np.array([2.15, 2.3]))), [True, False])


@pytest.mark.parametrize("name", ["Gumbel", "Frank, textbook", "Joe, textbook"])
def test_a_formula_nests_just_where_its_family_does(name):
    parents = large_groups.STRENGTHS[name.split(",")[0]](np.array([0.0, 0.3, 1.0, 1.3]))
    factors = [1, 1 + 1e-15, 1 + 1e-9, 1.001, 3, 1 - 1e-4, 0.5]
    theta = [[parent, parent * factor] for parent in parents for factor in factors]
    tree = nac.Tree([0, list(range(1, 24))])
    found = is_valid(tree, by_row(large_groups.formula(name), theta))
    assert_array_equal(found, np.tile(np.array(factors) >= 1, len(parents)))


def test_every_edge_of_a_ragged_tree_is_tested_to_its_own_order():
    tree = nac.Tree([[0, 1], [2, [3, 4]], list(range(5, 20))])
    valid = np.array([1.5, 2.0, 2.0, 3.0, 1.5])
    theta = np.vstack([valid, np.where(np.eye(5), [0.9, 1.4, 1.4, 1.9, 1.4], valid)])
    generators = NodeGenerators.from_argument(Gumbel(theta, validate_args=False), tree)
    assert_array_equal(signs.find_wrong_signs(tree, generators) > 0, np.eye(6, 5, -1))


@pytest.mark.parametrize(
    ("psi", "dim", "valid", "invalid"),
    [
        (lambda t, a: jnp.exp(-(t ** (1 / a))), 2, [1, 1.001, 50], [0.5, 0.999]),
        # Clayton's negative range ends at -1 / (dim - 1).
        (
            lambda t, a: jnp.maximum(1 + a * t, 0) ** (-1 / a),
            4,
            [-1 / 3, -0.1, 2],
            [-0.35, -0.5, -0.6, -1],
        ),
        # These two are convex wherever they lie in (0, 1), but they leave that range.
        (lambda t, a: (1 + a * t) * jnp.exp(-t), 2, [0, 0.5], [5]),
        (lambda t, a: a * jnp.exp(-2 * t) + (1 - a) * jnp.exp(-t), 3, [0, 0.5, 1], [1.02]),
    ],
    ids=["Gumbel", "negative Clayton", "above 1", "below 0"],
)
def test_a_root_is_valid_just_in_its_range(psi, dim, valid, invalid):
    found = is_valid(nac.Tree(list(range(dim))), by_row(define(psi), valid + invalid))
    assert_array_equal(found, [True] * len(valid) + [False] * len(invalid))


@pytest.mark.slow
def test_a_formula_that_is_no_generator_has_no_measures():
    generator = Gumbel(0.8)
    for call in (generator.kendall_tau, generator.tail_dependence, lambda: Gumbel.from_tau(-0.25)):
        with pytest.raises(ValueError, match="psi must be convex"):
            call()


def test_any_copula_can_stand_under_independence():
    """A frailty of two points is not infinitely divisible, so its hazard is no valid edge."""
    two_points = define(lambda t, a: (jnp.exp(-t) + jnp.exp(-a * t)) / 2)
    assert nac.check_nesting(nac.Tree([0, [1, 2, 3, 4]]), [nac.Independence(), two_points(9.0)])


def test_a_subclass_that_drops_its_familys_rules_is_tested():
    class Loose(nac.Gumbel):
        nesting_order, theta_range = {}, Range(0.0)

    theta = [[1, 1], [2, 2], [1.5, 3], [3, 1.5], [0.9, 2]]
    assert_array_equal(is_valid(TREE, by_row(Loose, theta)), [True, True, True, False, False])


def test_what_is_known_to_be_valid_is_not_tested():
    renamed = type("Renamed", (nac.Clayton,), {})
    cases = [
        (TREE, nac.Frank([1.0, 2.0])),
        (TREE, [nac.AMH(0.5), renamed(2.0)]),
        (PAIR, nac.ACNet(np.zeros(2), (1,), validate_args=False)),
    ]
    for tree, generator in cases:
        assert not signs.tested_nodes(tree, NodeGenerators.from_argument(generator, tree))


@pytest.mark.slow
def test_maximum_likelihood_stays_among_the_copulas():
    """The simulated rows would have the root stronger than any that nests."""
    u = np.random.default_rng(0).beta(8, 8, (60, 3)) / 2 + np.linspace(0, 0.5, 60)[:, None]

    def model():
        generators = frank_over_gumbel(numpyro.sample("theta", dist.LogNormal(2.0, 0.1)))
        numpyro.sample("u", nac.NestedArchimedean(TREE, generators), obs=u)

    with pytest.raises(ValueError, match="starting values that nest"):
        nac.fit_mle(model, init_values={"theta": 8.0})
    with pytest.warns(UserWarning, match="nesting"):
        fit = nac.fit_mle(model, max_steps=10)
    assert not fit.converged
    assert fit.params["theta"] < 2.3


@pytest.mark.parametrize(
    ("parent", "child"),
    [
        (nac.Gumbel(1.0), nac.Frank(np.array([0, 1e-12, 1e-3, 5, 500]))),
        (nac.AMH(0.0), nac.Joe(np.array([1, 1 + 1e-15, 1 + 1e-9, 2, 1e4]))),
        (nac.Joe(np.array([1, 2, 1e3])), type("Renamed", (nac.Joe,), {})(np.array([1, 2, 1e3]))),
    ],
    ids=["Gumbel over Frank", "AMH over Joe", "Joe over itself"],
)
@pytest.mark.parametrize("size", [11, 80])
def test_unlike_families_are_accepted_where_their_edge_is_linear(parent, child, size):
    assert np.all(is_valid(nac.Tree([0, list(range(1, size + 1))]), [parent, child]))


@pytest.mark.slow
def test_a_fault_that_only_a_large_group_reaches():
    """h = (1 + log(1 + t) / 4)^2 - 1 fails once 1 + 1/2 + ... + 1/(order - 1) passes 4."""
    generators = [nac.Nelsen13(2.0), nac.Clayton(4.0)]
    trees = [nac.Tree([0, list(range(1, size + 1))]) for size in (31, 32)]
    assert [bool(is_valid(tree, generators)) for tree in trees] == [True, False]
