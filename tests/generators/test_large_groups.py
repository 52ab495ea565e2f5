"""Formulas and unlike families over large groups: each row is right, or else refused."""

import jax
import jax.numpy as jnp
import large_groups
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints

import numpyro_nac as nac
from numpyro_nac.generators.family import OneParameterFamily, Range, ratio
from numpyro_nac.generators.links import ChainFamily, shifted_power


def assert_right_or_refused(errors, kinds):
    is_refused = np.isnan(errors)
    assert errors[~is_refused].max() < 1e-8
    assert not is_refused[kinds != "tails"].any()
    assert is_refused[kinds == "tails"].mean() < 0.5


@pytest.mark.parametrize(
    ("name", "largest"), [("Frank, textbook", 100), ("Gumbel", 100), ("Joe, textbook", 40)]
)
@pytest.mark.slow
def test_a_formula_matches_its_built_in_family_on_a_random_tree(name, largest):
    rng = np.random.default_rng(list(name.encode()))
    assert_right_or_refused(*large_groups.compare_formula(rng, name, largest, 48))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pair", "size", "as_formula"),
    [(("Frank", "Gumbel"), 50, (False, False)), (("AMH", "Frank"), 40, (True, False))],
    ids=str,
)
def test_unlike_families_match_the_oracle(pair, size, as_formula):
    rng = np.random.default_rng(size)
    assert_right_or_refused(*large_groups.compare_mixed(rng, pair, size, 6, as_formula))


@pytest.mark.slow
def test_the_largest_group_that_is_allowed():
    tree, rng = nac.Tree([list(range(299)), 299]), np.random.default_rng(0)
    theta, u, left, kinds = large_groups.random_rows(rng, tree, "Clayton", 4)

    def log_prob(family):
        return nac.NestedArchimedean(tree, family(theta), left_censored=left).log_prob(u)

    found, truth = (jax.jit(log_prob, static_argnums=0)(f) for f in (Clayton, nac.Clayton))
    assert_right_or_refused(large_groups.errors(found, truth), kinds)


Clayton = large_groups.formula("Clayton")


@pytest.mark.slow
def test_the_hessian_across_a_small_gap():
    tree, u = nac.Tree([0, [1, 2, 3]]), np.array([0.02, 0.8, 0.9, 0.7])
    theta = np.array([[2.0, 2.0], [2.0, 2.0 + 1e-11], [2.0, 2.0 + 1e-6], [2.0, 2.001]])

    def bend(family):
        def slope(x):
            log_prob = lambda x: nac.NestedArchimedean(tree, family(x)).log_prob(u)  # noqa: E731
            return jax.jvp(log_prob, (x,), (0 * x + np.array([1.0, 3.0]),))[1]

        return jax.jit(lambda x: jax.jvp(slope, (x,), (0 * x + np.array([-1.0, 2.0]),)))(theta)

    assert_allclose(bend(Clayton), bend(nac.Clayton), rtol=1e-5)


@pytest.mark.slow
def test_a_formula_whose_digits_cannot_be_kept_is_refused():
    class Lossy(nac.Generator):
        """Frank's, with the 1 against which e^-t is lost hidden in a vector."""

        arg_constraints = {"theta": constraints.positive}

        def psi(self, t):
            terms = jnp.stack([1.0, jnp.expm1(-self.theta) * jnp.exp(-t)])
            return -jnp.log(terms.sum()) / self.theta

    u = np.repeat(np.logspace(-0.5, -3.5, 60)[:, None], 6, axis=1)

    def log_cdf(family):
        return nac.NestedArchimedean(nac.Tree(range(6)), family(2.0)).log_cdf(u)

    errors = large_groups.errors(
        *(jax.jit(log_cdf, static_argnums=0)(f) for f in (Lossy, nac.Frank))
    )
    assert 10 < np.isnan(errors).sum() < 50
    assert np.nanmax(errors) < 1e-7


class NoEdge(ChainFamily, OneParameterFamily):
    """Nelsen's 13, without its edge."""

    arg_constraints = {"theta": constraints.greater_than_eq(1.0)}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)

    def hazard_links(self):
        return [shifted_power(*ratio(1.0, self.theta))]


class NoLongerGumbel(nac.Gumbel):
    hazard_links = NoEdge.hazard_links


class OnlyPsi(OneParameterFamily):
    """Joe's, with neither an edge nor a hazard."""

    arg_constraints, nesting_order = NoEdge.arg_constraints, NoEdge.nesting_order
    theta_range = NoEdge.theta_range

    def invert_level(self, level):
        return nac.Joe(self.theta, validate_args=False).invert_level(level)

    def expand_root(self, log_t, order):
        return nac.Joe(self.theta, validate_args=False).expand_root(log_t, order)


@pytest.mark.parametrize(
    ("family", "name"), [(NoEdge, "Nelsen13"), (NoLongerGumbel, "Nelsen13"), (OnlyPsi, "Joe")]
)
def test_a_family_that_states_no_edge_of_its_own_nests_rightly(family, name):
    spec, u = [0, [1, 2]], np.array([0.3, 0.5, 0.6])
    found = jax.jit(lambda x: nac.NestedArchimedean(nac.Tree(spec), family(x)).log_prob(u))
    truth = oracle.log_prob(spec, [(name, 1.5), (name, 4.0)], u, "ooo")
    assert_allclose(found(np.array([1.5, 4.0])), truth, rtol=1e-10)


def test_a_replaced_hazard_replaces_the_measures_too():
    found, truth = NoLongerGumbel(3.0), nac.Nelsen13(3.0)
    assert_allclose(found.kendall_tau(), truth.kendall_tau(), rtol=1e-12)
    assert_allclose(found.tail_dependence(), truth.tail_dependence(), atol=1e-9)
