"""The dependence in a regression: its family, its sites, and the generator that they give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_nac.distributions.priors import nesting_prior
from numpyro_nac.distributions.transforms import NestingTransform
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.families import ACNet, Independence
from numpyro_nac.generators.neural.neural_family import NeuralFamily
from numpyro_nac.regression.parameter_sites import Parameter
from numpyro_nac.tree import Tree, depths

THETA, NETWORK, STRENGTH = "theta", "network", "dependence"


@dataclass(frozen=True)
class Copula:
    """The family and the tree of a regression.

    Attributes:
        family: The class of the generators, or ``NeuralFamily``.
        tree: The fitted tree.
        is_tied: Whether the nodes of one depth have the same parameters, as in nested clusters.
        width: The number of units in a neural family's networks.
    """

    family: Any
    tree: Tree
    is_tied: bool
    width: int = 0

    @property
    def is_independent(self) -> bool:
        """Whether there is no dependence to estimate."""
        return self.family is Independence

    @property
    def transform(self) -> NestingTransform:
        """The map from real numbers onto the parameters that nest."""
        return NestingTransform(self.tree, self.family, "depth" if self.is_tied else None)

    def default_prior(self) -> dist.Distribution:
        """Return the default prior of the site ``theta``."""
        return nesting_prior(self.tree, self.family, "depth" if self.is_tied else None)

    def free_labels(self) -> list[str]:
        """Return a name for each of the real numbers that ``transform`` takes."""
        nodes = [self.tree.node_names[node] for node in self._free_nodes]
        if self.is_tied:
            nodes = [f"depth {depth}" for depth in range(len(nodes))]
        coordinates = self.transform.coordinates
        if len(coordinates) == 1:
            return nodes
        return [
            label
            for x in coordinates
            for label in ([x.name] if x.is_shared else [f"{node}, {x.name}" for node in nodes])
        ]

    def parameter(self, varies: bool, has_own_prior: bool) -> Parameter | None:
        """Return the site for the strength of dependence, or None under independence.

        Args:
            varies: Whether the strength depends on covariates. The site is then the intercept of
                the numbers that ``transform`` takes.
            has_own_prior: Whether the user gives ``theta`` a prior on scalars. Tied nodes then get
                one entry for each depth, and not one each.
        """
        is_network = self.family is NeuralFamily or self.family is ACNet
        if varies and (is_network or self.is_independent):
            raise ValueError(
                "dependence has covariates, which needs several outcomes and a family with scalar "
                f"parameters, such as Clayton. This model has {self.family.__name__}."
            )
        if self.is_independent:
            return None
        if self.family is ACNet:
            return Parameter(NETWORK, "weights", np.zeros(ACNet.num_weights()))
        if is_network:
            each = NeuralFamily(Tree([0, 1]), width=self.width).num_weights
            return Parameter(NETWORK, "weights", np.zeros(len(self._free_nodes) * each))
        if varies:
            return self.for_free_numbers(STRENGTH, 1.5, 1.0)
        shape = self.transform.event_shape
        if self.is_tied and has_own_prior:
            centre = np.zeros((len(self._free_nodes), *shape[1:]))
            return Parameter(THETA, "nesting", centre, plate="depth")
        return Parameter(THETA, "nesting", np.zeros(shape), plate="node")

    def for_free_numbers(self, name: str, scale: float, step: float) -> Parameter:
        """Return a site with a normal prior, and an entry for each number ``transform`` takes."""
        plate = "depth" if self.is_tied else "node"
        plate = plate if len(self.transform.coordinates) == 1 else "coordinate"
        return Parameter(name, "normal", np.zeros(len(self.free_labels())), scale, step, plate)

    def generator(self, values: Mapping[str, Array], shift: Array, tree: Tree) -> Generator:
        """Return the generator at these values of the sites.

        Args:
            values: Every site's value.
            shift: What covariates add to the numbers that ``transform`` takes, for each row.
            tree: The fitted tree, or for new clusters any tree of the same depth.
        """
        if self.is_independent:
            return Independence()
        if self.family is ACNet:
            return ACNet(values[NETWORK])
        by_depth = self.is_tied or tree != self.tree
        if self.family is NeuralFamily:
            weights = values[NETWORK].reshape(len(self._free_nodes), -1)
            weights = weights[depths(tree)] if by_depth else weights
            return NeuralFamily(tree, width=self.width)(weights.ravel())
        count = len(self.family.arg_constraints)
        theta = values[THETA] if THETA in values else self.transform(values[STRENGTH] + shift)
        parts = [theta] if count == 1 else jnp.unstack(theta, axis=-1)
        if by_depth:
            has_every_node = parts[0].shape[-1] == self.tree.num_nodes
            nodes = self._free_nodes[depths(tree)] if has_every_node else depths(tree)
            parts = [part[..., nodes] for part in parts]
        return self.family(**dict(zip(self.family.arg_constraints, parts, strict=True)))

    @property
    def _free_nodes(self) -> np.ndarray:
        """The nodes that have their own parameters: all, or the first one of each depth."""
        if self.is_tied:
            return np.unique(depths(self.tree), return_index=True)[1]
        return np.arange(self.tree.num_nodes)


def choose_copula(family: Any, tree: Tree, is_tied: bool) -> Copula:
    """Check the user's ``family`` against the tree. A single outcome has no dependence."""
    if family is NeuralFamily:
        family = NeuralFamily(tree)
    if isinstance(family, NeuralFamily):
        if family.tree.parents != tree.parents:
            raise ValueError(
                f"family has networks for {family.tree.num_nodes} node(s), which are not the "
                f"{tree.num_nodes} of the model's tree. Pass the class, as in family=NeuralFamily, "
                "or build it on that tree."
            )
        return Copula(NeuralFamily if tree.dim > 1 else Independence, tree, is_tied, family.width)
    if isinstance(family, Independence):
        family = Independence
    if not (isinstance(family, type) and issubclass(family, Generator)):
        raise TypeError(
            f"family is {family!r:.80}. Pass the class of a family, such as Clayton, or a "
            "NeuralFamily. To fix its parameter, pass priors={'theta': dist.Delta(2.0)}."
        )
    return Copula(family if tree.dim > 1 else Independence, tree, is_tied)
