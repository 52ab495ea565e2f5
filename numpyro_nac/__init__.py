"""Nested Archimedean copulas for NumPyro, with exact censored likelihoods."""

from numpyro_nac import datasets, plots
from numpyro_nac.compatibility import forward_release_modules
from numpyro_nac.distribution import NestedArchimedean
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
from numpyro_nac.generators.neural import NeuralFamily
from numpyro_nac.priors import nesting_prior
from numpyro_nac.transforms import NestingTransform
from numpyro_nac.tree import Tree
from numpyro_nac.workflow import (
    empirical_tau,
    fit_mle,
    from_frame,
    pseudo_observations,
    shard_rows,
    suggest_tree,
    to_arviz,
)

forward_release_modules()

__all__ = [
    "AMH",
    "BB1",
    "ACNet",
    "Clayton",
    "Frank",
    "Generator",
    "Gumbel",
    "Independence",
    "InverseGaussian",
    "Joe",
    "Nelsen9",
    "Nelsen12",
    "Nelsen13",
    "Nelsen17",
    "NestedArchimedean",
    "NestingTransform",
    "NeuralFamily",
    "Tree",
    "check_nesting",
    "datasets",
    "empirical_tau",
    "fit_mle",
    "from_frame",
    "nesting_prior",
    "plots",
    "pseudo_observations",
    "shard_rows",
    "suggest_tree",
    "to_arviz",
]
