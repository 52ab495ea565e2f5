"""All of a regression but its rows: how tables are read and coded, its sites, and its margins."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_nac.generators.base import Generator
from numpyro_nac.regression.coding import Coding
from numpyro_nac.regression.copula_part import Copula
from numpyro_nac.regression.design_matrix import Predictors
from numpyro_nac.regression.margin_kinds import Baseline
from numpyro_nac.regression.parameter_sites import Parameter
from numpyro_nac.regression.table_format import Masks, TableFormat
from numpyro_nac.tree import Tree

Values = Mapping[str, Array]


class Rows(NamedTuple):
    """The data of a regression, with one row for each id or outermost cluster.

    Attributes:
        value: The cells' values, as the margins take them.
        masks: The keywords of ``NestedArchimedean`` that say what is known of each cell.
        margins: The covariates of the margins.
        dependence: The covariates of the dependence.
        weights: The rows' sampling weights, scaled to a mean of 1, if there are any.
    """

    value: np.ndarray
    masks: Masks
    margins: Predictors
    dependence: Predictors
    weights: np.ndarray | None = None


@dataclass(frozen=True)
class Effect:
    """One column of a design matrix, and the sites that hold its coefficients.

    Attributes:
        name: formulaic's name for the column.
        centre: What is subtracted from it: one number, or one for each outcome.
        outcomes: The positions of the outcomes whose formulas have it.
        sites: A site for each of those outcomes, or a single site for them all.
        is_shared: Whether that single site is one number, and not a vector over the outcomes.
    """

    name: str
    centre: np.ndarray
    outcomes: tuple[int, ...]
    sites: tuple[str, ...]
    is_shared: bool

    def coefficients(self, values: Values, dim: int) -> Array:
        """Return the coefficient for each of ``dim`` outcomes, or just one if all share it."""
        own = jnp.concatenate([jnp.atleast_1d(values[name]) for name in self.sites])
        if len(self.outcomes) == dim:
            return own
        return jnp.zeros(dim).at[np.array(self.outcomes)].set(own)


@dataclass(frozen=True)
class Specification:
    """A regression without its rows.

    Attributes:
        table: How the table is read.
        codings: Each distinct formula of the margins, with the positions of its outcomes.
        effects: The columns of the margins' design.
        baselines: One for each outcome, or a single one if they share it.
        survival: For each outcome, whether the copula joins its survival function.
        copula: The family and the tree.
        dependence: The formula for the strength of dependence.
        dependence_effects: The columns of its design.
        dependence_labels: What each entry of those columns' coefficients acts on, such as a node.
        weights: The column of sampling weights.
        parameters: Every parameter's site.
        priors: The user's priors, by site.
        prior_texts: How those priors are printed.
        longest_times: For each outcome, the end of the fitted table's follow-up.
        terminal: The positions of the outcomes whose events ended the others' follow-up there.
    """

    table: TableFormat
    codings: tuple[tuple[Coding, tuple[int, ...]], ...]
    effects: tuple[Effect, ...]
    baselines: tuple[Baseline, ...]
    survival: tuple[bool, ...]
    copula: Copula
    dependence: Coding
    dependence_effects: tuple[Effect, ...]
    dependence_labels: tuple[str, ...]
    weights: str | None
    parameters: tuple[Parameter, ...]
    priors: dict[str, dist.Distribution]
    prior_texts: dict[str, str]
    longest_times: tuple[float, ...] = ()
    terminal: tuple[int, ...] = ()

    @property
    def tree(self) -> Tree:
        """The fitted tree."""
        return self.copula.tree

    @property
    def has_exchangeable_members(self) -> bool:
        """Whether nothing depends on a member's place, so that new clusters may have any size."""
        is_symmetric = self.copula.is_tied or self.tree.num_nodes == 1
        is_shared = len(self.baselines) == 1 and len(set(self.survival)) == 1
        return bool(self.table.cluster) and is_shared and is_symmetric

    def baseline(self, column: int) -> Baseline:
        """Return the baseline of the outcome at this position."""
        return self.baselines[column if len(self.baselines) > 1 else 0]

    def sample_parameters(self) -> dict[str, Array]:
        """Declare every parameter's site and return the values. This is a model with no data."""
        values = {}
        for parameter in self.parameters:
            name, prior = parameter.name, self.priors.get(parameter.name)
            if prior is None and parameter.prior == "nesting":
                values[name] = numpyro.sample(name, self.copula.default_prior())
            else:
                values[name] = parameter.sample(prior)
        return values

    def predictor(self, values: Values, covariates: Predictors) -> Array:
        """Return the margins' linear predictor, with a column for each outcome or one for all."""
        return covariates.times([x.coefficients(values, self.tree.dim) for x in self.effects])

    def margins(
        self, values: Values, predictor: Array
    ) -> dist.Distribution | list[dist.Distribution]:
        """Return all outcomes' margins: one distribution if they are alike, or else a list."""
        first = self.baselines[0]
        if len(self.baselines) == 1:
            return first.distribution(values.__getitem__, predictor)
        if all(map(first.is_like, self.baselines)):
            stacked = replace(first, points=np.stack([x.points for x in self.baselines]))
            return stacked.distribution(values.__getitem__, predictor)
        return [self.margin(values, predictor, column) for column in range(self.tree.dim)]

    def margin(self, values: Values, predictor: Array, column: int) -> dist.Distribution:
        """Return the margin of one outcome, whose batch axis runs over the rows."""
        are_alike = all(map(self.baselines[0].is_like, self.baselines))

        def site(name: str) -> Array:
            if len(self.baselines) == 1:
                return values[name]
            if are_alike:
                return values[name][column]
            return values[f"{name}[{self.tree.columns[column]}]"]

        own = predictor[:, column if predictor.shape[1] > 1 else 0]
        return self.baseline(column).distribution(site, own)

    def generator(self, values: Values, covariates: Predictors, tree: Tree) -> Generator:
        """Return the generator on the fitted tree, or on the tree of some new clusters."""
        shift = covariates.times([values[effect.sites[0]] for effect in self.dependence_effects])
        return self.copula.generator(values, shift, tree)

    def coded(self, value: np.ndarray, masks: Masks) -> tuple[np.ndarray, Masks]:
        """Return a table's values and bounds as the margins take them, as plain arrays."""

        def code(cells: np.ndarray) -> np.ndarray:
            return np.column_stack([self.baseline(k).coded(x) for k, x in enumerate(cells.T)])

        arrays = {name: np.asarray(mask) for name, mask in masks.items()}
        return code(np.asarray(value)), {
            name: array if array.dtype == bool else code(array) for name, array in arrays.items()
        }


def centres(effects: tuple[Effect, ...]) -> dict[str, np.ndarray]:
    """Return the centre of each column of a design, by name."""
    return {effect.name: effect.centre for effect in effects}
