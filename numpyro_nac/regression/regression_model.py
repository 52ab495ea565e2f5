"""The public ``Regression``: a NumPyro model that is built from a table and a formula."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpyro
from numpyro.distributions import Distribution

from numpyro_nac.distributions.nested import NestedArchimedean
from numpyro_nac.generators.families import Clayton
from numpyro_nac.tree import Tree

# The rest of this folder needs pandas and formulaic, which are slow to import. So each method
# imports what it uses, and a program with no regression does not wait for them.
if TYPE_CHECKING:
    from narwhals.typing import IntoDataFrame

    from numpyro_nac.regression.description import Description
    from numpyro_nac.regression.specification import Rows


class Regression:
    """A NumPyro model of several outcomes with covariates, built from a table and a formula.

    The model takes no arguments, so `fit_mle(model)`, `fit_nuts(model)`, `fit_svi(model)` and
    NumPyro's `MCMC` and `SVI` all accept it. The first three give a fit with `coefficients()` and
    `predict()`. Print the model to see its knots, its sites and their priors. The default priors
    are weak and scaled to the data, so the units of times and covariates do not matter.

    Args:
        frame: A pandas, Polars or pyarrow table.
        formula: The right-hand side for the margins, in formulaic's syntax, or a mapping of them
            by outcome. A formula is code, so do not take one from a source that you do not trust.
        tree: A `Tree`, or a spec for one. By default it is flat, or the clusters' own.
        family: The class of a copula family, or a `NeuralFamily`.
        margin: A name, or a mapping of them by outcome. `"spline"`, `"piecewise"`, `"weibull"` and
            `"exponential"` give log hazard ratios, and `"lognormal"` and `"loglogistic"` give log
            time ratios. `"normal"`, `"student"`, `"bernoulli"`, `"ordinal"`, `"poisson"` and
            `"negative_binomial"` have their usual links.
        shared: True if all outcomes have one baseline and one set of coefficients, or a list of
            the terms that are shared. By default clusters share everything, and outcomes nothing.
        dependence: A formula for the strength of dependence, through `NestingTransform`. Its
            covariates must have one value for each id or outermost cluster.
        survival: As in `NestedArchimedean`. By default it is true for an outcome with one of the
            six margins for times, and false for any other.
        weights: The column of sampling weights, with one weight for each id or outermost cluster.
        priors: Distributions by site name, in the data's own units, in place of the defaults. A
            `Delta` fixes a parameter.
        **from_frame_keywords: How to read the table, as in `from_frame`: `id`, `outcome`,
            `cluster`, `time`, `event`, `upper`, `entry`, `value` and the rest.

    Raises:
        ValueError: If a column is absent, a covariate is blank, terms are collinear, an outcome has
            no events, or values do not suit their margin. No row is ever dropped. Also if the
            outcomes are competing risks, and neither `family` nor `priors` states their dependence.
        TypeError: If an argument has the wrong type, or a keyword is unknown.

    Example:
        >>> import pandas as pd
        >>> import numpyro_nac as nac
        >>> table = pd.DataFrame(
        ...     {
        ...         "litter": [1, 1, 2, 2, 3, 3],
        ...         "days": [4.0, 9.0, 2.0, 3.0, 8.0, 7.0],
        ...         "dose": [0, 1, 0, 1, 0, 1],
        ...     }
        ... )
        >>> nac.Regression(table, "dose", cluster="litter", time="days", margin="exponential")
        Regression on 3 clusters, of up to 2 members, by litter
        Margins, with baselines at the covariates' means:
          all: exponential ~ dose (log hazard ratios)
        Copula:
          Clayton, joining the survival functions
        Priors by site, in the data's units (fit_mle ignores them):
          dose   Normal(0, 2.5)
          rate   LogNormal(-1.7, 2.5)
          theta  nesting_prior
    """

    description: Description  # all but the rows, which is what the model's fits use and store
    _rows: Rows | None

    def __init__(
        self,
        frame: IntoDataFrame,
        formula: str | Mapping[Any, str] = "1",
        *,
        tree: Any = None,
        family: Any = Clayton,
        margin: str | Mapping[Any, str] = "spline",
        shared: bool | Sequence[str] | None = None,
        dependence: str = "1",
        survival: bool | Sequence[bool] | Mapping[Any, bool] | None = None,
        weights: str | None = None,
        priors: Mapping[str, Distribution] | None = None,
        **from_frame_keywords: Any,
    ) -> None:
        from numpyro_nac.regression.building import build
        from numpyro_nac.regression.description import Description

        specification, self._rows = build(
            frame,
            formula,
            tree=tree,
            family=family,
            margin=margin,
            shared=shared,
            dependence=dependence,
            survival=survival,
            weights=weights,
            priors=priors,
            keywords=from_frame_keywords,
        )
        self.description = Description(specification)

    @property
    def tree(self) -> Tree:
        """The tree, whose columns are the outcomes or the places in a cluster."""
        return self.description.specification.tree

    def __call__(self) -> None:
        """Run the model: declare its parameters, Kendall's tau and the observed site `obs`."""
        spec, rows = self.description.specification, self._rows
        if rows is None:
            raise ValueError(
                "This Regression comes from a saved fit, which holds none of the data's rows. It "
                "gives coefficients and predictions. For anything else, build it again from the "
                "table, and pass it to load(path, model=...)."
            )
        values = spec.sample_parameters()
        generator = spec.generator(values, rows.dependence, spec.tree)
        if not spec.copula.is_independent:
            typical = spec.copula.generator(values, jnp.zeros(()), spec.tree)
            with numpyro.plate("node", spec.tree.num_nodes):
                tau = jnp.broadcast_to(typical.kendall_tau(), (spec.tree.num_nodes,))
                numpyro.deterministic("tau", tau)
        margins = spec.margins(values, spec.predictor(values, rows.margins))
        joint = NestedArchimedean(
            spec.tree, generator, margins, survival=spec.survival, **rows.masks
        )
        weighting: Any = contextlib.nullcontext()
        if rows.weights is not None:
            weighting = numpyro.handlers.scale(scale=rows.weights)
        with numpyro.plate("row", len(rows.value)), weighting:
            numpyro.sample("obs", joint, obs=rows.value)

    def __repr__(self) -> str:
        from numpyro_nac.regression.printout import describe

        return describe(self.description.specification, self._rows)

    def __getstate__(self) -> dict[str, Any]:
        # Only built-in containers, so that a pickle names no private class.
        rows = self._rows and self._rows._asdict()
        for name in ("margins", "dependence") if rows else ():
            rows[name] = tuple(rows[name])  # type: ignore[index]
        return {"description": self.description.state(), "rows": rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from numpyro_nac.regression.description import Description
        from numpyro_nac.regression.design_matrix import Predictors
        from numpyro_nac.regression.specification import Rows

        self.description, self._rows = Description.restore(state["description"]), None
        if rows := state["rows"]:
            packed = {name: Predictors(*rows[name]) for name in ("margins", "dependence")}
            self._rows = Rows(**(rows | packed))
