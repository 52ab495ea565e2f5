"""Nested Archimedean copulas for NumPyro, with exact censored likelihoods."""

from numpyro_nac import datasets
from numpyro_nac.distribution import NestedArchimedean
from numpyro_nac.generators.amh import AMH
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.clayton import Clayton
from numpyro_nac.generators.frank import Frank
from numpyro_nac.generators.gumbel import Gumbel
from numpyro_nac.generators.joe import Joe
from numpyro_nac.priors import NestingTransform, nesting_prior
from numpyro_nac.tree import Tree
from numpyro_nac.workflow import to_arviz

__all__ = [
    "AMH",
    "Clayton",
    "Frank",
    "Generator",
    "Gumbel",
    "Joe",
    "NestedArchimedean",
    "NestingTransform",
    "Tree",
    "datasets",
    "nesting_prior",
    "to_arviz",
]
