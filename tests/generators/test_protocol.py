"""What a family declares, what a subclass inherits, and what happens when a method is missing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import numpyro_nac as nac
from numpyro_nac.generators.family import OneParameterFamily, ratio
from numpyro_nac.generators.links import ChainFamily, Power, Shifted

TREE = nac.Tree([0, [1, 2]])
WIDE = nac.Tree([list(range(start, start + 10)) for start in range(0, 2000, 10)])


class Renamed(nac.Clayton):
    pass


class Undeclared(ChainFamily, OneParameterFamily):
    """Nelsen's family 12, which says nothing of its tails."""

    arg_constraints, theta_range = nac.Nelsen12.arg_constraints, nac.Nelsen12.theta_range

    def hazard_links(self):
        return [Power(*ratio(1.0, self.theta)), Shifted(0.0)]


class Replaced(nac.Clayton):
    hazard_links = Undeclared.hazard_links


def test_a_subclass_inherits_the_size_limit_unless_it_replaces_psi():
    assert nac.NestedArchimedean(WIDE, Renamed(1.0)).event_shape == (2000,)
    with pytest.raises(ValueError, match="the limit under a Replaced root is 300"):
        nac.NestedArchimedean(WIDE, Replaced(1.0))


def test_a_subclass_inherits_the_prior_and_the_mixed_edges():
    theta, u = np.array([0.5, 2.0]), np.array([0.2, 0.5, 0.7])
    priors = [nac.nesting_prior(TREE, f).log_prob(theta) for f in (Renamed, nac.Clayton)]
    assert priors[0] == priors[1]
    found = nac.NestedArchimedean(TREE, [nac.Clayton(0.5), Renamed(2.0)]).log_prob(u)
    assert_allclose(found, nac.NestedArchimedean(TREE, nac.Clayton(theta)).log_prob(u), rtol=1e-12)
    with pytest.raises(ValueError, match="at least 1 under AMH"):
        nac.NestedArchimedean(TREE, [nac.AMH(0.5), Renamed(0.7)], validate_args=True)


@pytest.mark.parametrize("family", [Undeclared, Replaced])
def test_tails_that_are_not_declared_are_computed(family):
    theta = np.array([1.0, 1.5, 4.0])
    expected = 2 ** (-1 / theta), 2 - 2 ** (1 / theta)
    assert_allclose(family(theta).tail_dependence(), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("base", "method"), [(OneParameterFamily, "expand_root"), (ChainFamily, "hazard_links")]
)
def test_a_missing_method_is_named(base, method):
    family = type("Incomplete", (base,), {"arg_constraints": nac.Gumbel.arg_constraints})
    with pytest.raises(TypeError, match=method):
        family(2.0)
