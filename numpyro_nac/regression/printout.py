"""What ``print`` shows of a regression: its data, its margins, its copula and every prior."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import numpyro.distributions as dist

from numpyro_nac.data.frames.table import listed
from numpyro_nac.inference.model.replay import layers
from numpyro_nac.regression.margin_kinds import MEANINGS
from numpyro_nac.regression.parameter_sites import numbers_text
from numpyro_nac.regression.specification import Rows, Specification
from numpyro_nac.tree import depths

_POINTS = {
    "spline": "knots",
    "piecewise": "breaks",
    "weibull": "rate is the mean hazard up to",
    "ordinal": "values",
}


def describe(spec: Specification, rows: Rows | None) -> str:
    """Return the text that is printed for a regression, with or without its rows."""
    noun = "clusters" if spec.table.cluster else "rows"
    size = "without its rows" if rows is None else f"on {len(rows.value):,} {noun}"
    if spec.table.cluster:
        size += f", of up to {spec.tree.dim} members, by {' and '.join(spec.table.cluster)}"
    else:
        size += f", for {listed(spec.tree.columns)}"
    if spec.weights:
        size += f", with the sampling weights {spec.weights!r}"
    width = max(len(parameter.name) for parameter in spec.parameters)
    priors = (
        f"{x.name:{width}}  {spec.prior_texts.get(x.name) or x.describe_prior()}"
        for x in spec.parameters
    )
    sections = {
        "Margins, with baselines at the covariates' means": _margins(spec),
        "Copula": _copula(spec),
        "Priors by site, in the data's units (fit_mle ignores them)": priors,
    }
    lines = [f"Regression {size}"]
    for title, section in sections.items():
        lines += [f"{title}:", *(f"  {line}" for line in section)]
    return "\n".join(lines)


def describe_distribution(prior: dist.Distribution) -> str:
    """Return a user's prior as its class and its parameters, such as ``Normal(loc=0, scale=1)``."""
    *_, base = layers(prior)
    values = {name: vars(base)[name] for name in base.arg_constraints if name in vars(base)}
    arguments = ", ".join(f"{name}={numbers_text(value)}" for name, value in values.items())
    return f"{type(base).__name__.lstrip('_')}({arguments})"


def _margins(spec: Specification) -> Iterator[str]:
    """Yield a line for each baseline, and one for the terms that are shared among several."""
    formulas = {k: coding.formula for coding, outcomes in spec.codings for k in outcomes}
    for column, baseline in enumerate(spec.baselines):
        name = "all" if len(spec.baselines) < spec.tree.dim else spec.tree.columns[column]
        details = [MEANINGS[baseline.margin]]
        if baseline.margin in _POINTS:
            details.append(f"{_POINTS[baseline.margin]} {numbers_text(baseline.points)}")
        if baseline.margin == "spline" and baseline.degree != 3:
            details.append(f"degree {baseline.degree}")
        yield f"{name}: {baseline.margin} ~ {formulas[column]} ({'; '.join(details)})"
    shared = [effect.name for effect in spec.effects if effect.is_shared]
    if shared and len(spec.baselines) > 1:
        yield f"shared: {', '.join(shared)}"


def _copula(spec: Specification) -> Iterator[str]:
    """Yield the family, what it joins, and the tree if it is the user's own."""
    copula, sides = spec.copula, np.array(spec.survival)
    joined = "the survival functions" if sides.all() else "the CDFs"
    if sides.any() and not sides.all():
        names = [name for name, side in zip(spec.tree.columns, sides, strict=True) if side]
        joined = f"the survival function of {listed(names)} and the others' CDFs"
    line = copula.family.__name__ if copula.family else "A family that the file could not store"
    if not copula.is_independent:
        line += f", joining {joined}"
    if spec.dependence_effects:
        line += f", with dependence ~ {spec.dependence.formula}"
    if copula.is_tied:
        line += f", with the same parameters within each of {depths(spec.tree).max() + 1} depths"
    yield line
    if spec.tree.num_nodes > 1 and not copula.is_tied:
        yield from repr(spec.tree).splitlines()
