"""Nested Archimedean copulas for NumPyro, with exact censored likelihoods."""

import sys

from numpyro_nac import datasets, plots
from numpyro_nac.arviz_data.conversion import to_arviz
from numpyro_nac.checks.windows import GapTimes, TerminalEvent, Visits
from numpyro_nac.data.concordance import empirical_tau
from numpyro_nac.data.frames import from_frame
from numpyro_nac.data.pseudo import pseudo_observations
from numpyro_nac.data.structure import suggest_tree
from numpyro_nac.distributions.mixture import Mixture
from numpyro_nac.distributions.nested import NestedArchimedean
from numpyro_nac.distributions.priors import nesting_prior
from numpyro_nac.distributions.transforms import NestingTransform
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.families import (
    AMH,
    BB1,
    ACNet,
    Clayton,
    Frank,
    Gumbel,
    Independence,
    InverseGaussian,
    Joe,
    Nelsen9,
    Nelsen12,
    Nelsen13,
    Nelsen17,
)
from numpyro_nac.generators.nesting import check_nesting
from numpyro_nac.generators.neural.neural_family import NeuralFamily
from numpyro_nac.inference.mle import fit_mle
from numpyro_nac.inference.mle.ratio_test.hypothesis_test import likelihood_ratio_test
from numpyro_nac.inference.nuts import fit_nuts
from numpyro_nac.inference.posterior import Posterior
from numpyro_nac.inference.saving.loading import load
from numpyro_nac.inference.sharding import shard_rows
from numpyro_nac.inference.svi import fit_svi
from numpyro_nac.margins.times import Cure, PiecewiseExponential, ProportionalHazards, SplineHazard
from numpyro_nac.migration import provide_old_paths
from numpyro_nac.pickling import restore_part, use_public_paths
from numpyro_nac.prediction.new_rows import posterior_joint
from numpyro_nac.regression.regression_model import Regression
from numpyro_nac.tree import Tree

__version__ = "0.2.0"

__all__ = [
    "AMH",
    "BB1",
    "ACNet",
    "Clayton",
    "Cure",
    "Frank",
    "GapTimes",
    "Generator",
    "Gumbel",
    "Independence",
    "InverseGaussian",
    "Joe",
    "Mixture",
    "Nelsen9",
    "Nelsen12",
    "Nelsen13",
    "Nelsen17",
    "NestedArchimedean",
    "NestingTransform",
    "NeuralFamily",
    "PiecewiseExponential",
    "Posterior",
    "ProportionalHazards",
    "Regression",
    "SplineHazard",
    "TerminalEvent",
    "Tree",
    "Visits",
    "check_nesting",
    "datasets",
    "empirical_tau",
    "fit_mle",
    "fit_nuts",
    "fit_svi",
    "from_frame",
    "likelihood_ratio_test",
    "load",
    "nesting_prior",
    "plots",
    "posterior_joint",
    "pseudo_observations",
    "restore_part",
    "shard_rows",
    "suggest_tree",
    "to_arviz",
]

provide_old_paths(use_public_paths(sys.modules[__name__], datasets, plots))
