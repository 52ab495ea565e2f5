"""The names that the first release put in pickles, and offered to contributed families."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import numpyro_nac as nac
from numpyro_nac.generators.family import OneParameterFamily, Range, ratio
from numpyro_nac.generators.links import ChainFamily, Power, shifted_power

PICKLED = {
    "workflow.mle._result": "MLEFit",
    "workflow.frames._data": "FrameData NamedArray",
    "censoring": "Censoring",
    "datasets._cohorts": "SurvivalData",
    "distribution": "NestedArchimedean",
    "generators.amh": "AMH",
    "generators.clayton": "Clayton Nelsen12 BB1",
    "generators.family": "Range",
    "generators.flat": "Nelsen9 Nelsen17 ACNet",
    "generators.frank": "Frank",
    "generators.gumbel": "Independence Gumbel Nelsen13 InverseGaussian",
    "generators.joe": "Joe",
    "generators.nesting": "NodeCheck NestingReport",
    "generators.neural": "NeuralFamily NeuralGenerator",
    "generators.nodes": "NodeGenerators",
    "margins.columns": "Margins",
    "priors": "_NestingPrior",
    "transforms": "Coordinate Nested NestingTransform",
    "tree": "Tree",
}
TREE, U = nac.Tree([0, [1, 2]]), np.array([[0.2, 0.5, 0.7], [0.9, 0.1, 0.3]])


def test_a_new_process_finds_each_pickled_class():
    pairs = [(module, name) for module, names in PICKLED.items() for name in names.split()]
    pickles = [f"cnumpyro_nac.{module}\n{name}\n.".encode() for module, name in pairs]
    code = f"import pickle; print(*(pickle.loads(p).__name__ for p in {pickles}))"
    found = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert found == [name for _, name in pairs]


def test_old_modules_are_attributes_too():
    assert nac.workflow.fit_mle is nac.fit_mle
    assert nac.generators.clayton.BB1 is nac.BB1


class OldThirteen(ChainFamily, OneParameterFamily):
    arg_constraints = nac.Gumbel.arg_constraints
    nesting_order = {"theta": "increasing"}
    _range = Range(1.0, includes_low=True)

    def _hazard_links(self):
        return [shifted_power(*ratio(1.0, self.theta))]

    def _edge_links(self, parent):
        return [shifted_power(*ratio(parent.theta, self.theta))]


class OldGumbelOverClayton(nac.Clayton):
    def _hazard_links(self):
        return [Power(*ratio(1.0, self.theta))]


@pytest.mark.parametrize(
    ("old", "family"), [(OldThirteen, nac.Nelsen13), (OldGumbelOverClayton, nac.Gumbel)]
)
def test_a_family_with_the_old_hooks_is_the_same_model(old, family):
    found, expected = (
        nac.NestedArchimedean(TREE, f([1.5, 4.0])).log_prob(U) for f in (old, family)
    )
    assert_allclose(found, expected, rtol=1e-9)
    assert_allclose(old(2.0).tail_dependence(), family(2.0).tail_dependence(), atol=1e-9)


def test_the_old_range_is_still_enforced():
    with pytest.raises(ValueError, match=r"theta must be in \[1, inf\)"):
        OldThirteen(0.5)
