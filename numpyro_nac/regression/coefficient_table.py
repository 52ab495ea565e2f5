"""The table of a fit's coefficients, in the covariates' own units."""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from numpyro_nac.inference.mle import MLEFit
from numpyro_nac.regression.specification import Specification


class _Line(NamedTuple):
    """A line of the table, and the entry of a site that it reports."""

    term: str
    outcome: Any
    site: str
    entry: int


def tails_of(level: float) -> np.ndarray:
    """Return the two probabilities at which a central interval of this level ends."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ValueError(f"level is {level!r:.80}. Pass a number between 0 and 1, such as 0.95.")
    return np.array([1 - level, 1 + level]) / 2


def coefficient_table(
    spec: Specification, fit: Any, level: float, exponentiate: bool
) -> pd.DataFrame:
    """Return the result of ``fit.coefficients``, for an ``MLEFit`` or a ``Posterior``."""
    tails, lines = tails_of(level), list(_lines(spec))
    extra = {}
    if isinstance(fit, MLEFit):
        values, errors = fit.params | fit.derived, fit.std_errors | fit.derived_std_errors
        estimate = np.array([np.ravel(values[x.site])[x.entry] for x in lines])
        error = np.array([np.ravel(errors[x.site])[x.entry] for x in lines])
        lower, upper = estimate + special.ndtri(tails)[:, None] * error
        score = estimate / np.where(error > 0, error, np.nan)  # a fixed coefficient has no test
        extra["p_value"] = 2 * special.ndtr(-np.abs(score))
    else:
        count = np.prod(np.shape(fit.draws[spec.parameters[0].name])[:2])
        by_line = [np.reshape(fit.draws[x.site], (count, -1))[:, x.entry] for x in lines]
        draws = np.reshape(by_line, (len(lines), count))
        estimate, error = draws.mean(axis=1), draws.std(axis=1, ddof=1)
        lower, upper = np.quantile(draws, tails, axis=1)
    if exponentiate:
        estimate, lower, upper = np.exp([estimate, lower, upper])
        error = estimate * error
    labels = {"term": [x.term for x in lines], "outcome": [x.outcome for x in lines]}
    numbers = {"estimate": estimate, "std_error": error, "lower": lower, "upper": upper}
    return pd.DataFrame(labels | numbers | extra)


def _lines(spec: Specification) -> Iterator[_Line]:
    """Yield the shared coefficients, then each outcome's own, then those of the dependence."""
    columns = spec.tree.columns
    for effect in spec.effects:
        if effect.is_shared:
            is_single = len(effect.outcomes) == 1 and not spec.table.cluster
            outcome = columns[effect.outcomes[0]] if is_single else "all"
            yield _Line(effect.name, outcome, effect.sites[0], 0)
    for column, outcome in enumerate(columns):
        for effect in spec.effects:
            if not effect.is_shared and column in effect.outcomes:
                position, is_vector = effect.outcomes.index(column), len(effect.sites) == 1
                site, index = (0, position) if is_vector else (position, 0)
                yield _Line(effect.name, outcome, effect.sites[site], index)
    labels = spec.dependence_labels
    for index, label in enumerate(labels):
        for effect in spec.dependence_effects:
            outcome = "dependence" if len(labels) == 1 else f"dependence[{label}]"
            yield _Line(effect.name, outcome, effect.sites[0], index)
