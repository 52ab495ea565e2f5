"""Turn a formula's variables into the columns of a design matrix, with formulaic.

What formulaic learns from the fitted table, such as a factor's levels or a spline's knots, is kept
as plain data, so that new rows are coded in the same way even after a fit has been saved.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.errors import FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor

from numpyro_nac.data.frames.table import listed
from numpyro_nac.regression.formula_syntax import (
    factors,
    is_code,
    is_intercept,
    parse,
    term_key,
    variables_of,
)
from numpyro_nac.regression.variables import Label, Records, Variable

_ENDS, _MOST_TESTED = (np.argmin, np.argmax), 20


@dataclass(frozen=True)
class Coding:
    """One formula, and all that is needed to evaluate it on new rows as on the fitted ones.

    Attributes:
        formula: The text of the right-hand side.
        variables: How each column that it names is read.
        columns: formulaic's name for each column of the design matrix, without the intercept.
        terms: For each of those columns, the factors of the term that it comes from.
        transform_state: What stateful transforms, such as ``center`` and ``bs``, have learned.
        levels: The levels of each categorical factor.
    """

    formula: str
    variables: tuple[Variable, ...]
    columns: tuple[str, ...]
    terms: tuple[tuple[str, ...], ...]
    transform_state: dict[str, Any]
    levels: dict[str, list[Label]]

    @property
    def names(self) -> list[str]:
        """The variables' names."""
        return [variable.name for variable in self.variables]

    def apply(self, records: Records) -> np.ndarray:
        """Return the design matrix of new records, with one row for each."""
        if not (self.columns and len(records.rows)):
            return np.zeros((len(records.rows), len(self.columns)))
        return _evaluate_and_check(self, records, _read(self.variables, records))[0]


def learn_coding(
    formula: str, variables: Sequence[Variable], records: Records, earlier: Coding | None = None
) -> tuple[np.ndarray, Coding]:
    """Return the fitted records' design matrix, and the coding that gave it.

    Args:
        formula: The right-hand side.
        variables: The columns that it names.
        records: The cells that it applies to.
        earlier: A coding with which this one shares terms, whose centres, knots and levels hold.
    """
    state = (earlier.transform_state, earlier.levels) if earlier else ({}, {})
    data = _read(variables, records)
    blank = Coding(formula, tuple(variables), (), (), *state)
    matrix, coding = _evaluate_and_check(blank, records, data)
    _refuse_dependence_between_rows(coding, data, matrix)
    return matrix, coding


def _read(variables: Sequence[Variable], records: Records) -> pd.DataFrame:
    """Return the variables as the data frame that formulaic gets."""
    columns = {variable.name: variable.read(records) for variable in variables}
    return pd.DataFrame(columns, index=range(len(records.rows)))


def _evaluate(coding: Coding, data: pd.DataFrame) -> tuple[np.ndarray, Coding, dict[str, Any]]:
    """Run formulaic, and return the matrix, the coding afterwards, and each factor's values."""
    kind = Factor.Kind.CATEGORICAL
    spec = ModelSpec(
        formula=parse(coding.formula),
        na_action="ignore",
        output="numpy",
        transform_state=copy.deepcopy(coding.transform_state),
        encoder_state={name: (kind, {"categories": x}) for name, x in coding.levels.items()},
    )
    materializer = PandasMaterializer(data)
    try:
        # The caller turns unknown levels and NaN into errors that name the rows.
        with warnings.catch_warnings(action="ignore"):
            result: Any = materializer.get_model_matrix(spec)
    except (FormulaicError, ValueError, TypeError) as error:
        raise ValueError(
            f"The formula {coding.formula!r} cannot be evaluated on this table. {error} A formula "
            "sees only the table's columns, formulaic's transforms and np."
        ) from None
    spec = result.model_spec
    terms = [part.term for part in spec.structure or () for _ in part.columns]
    kept = [index for index, term in enumerate(terms) if not is_intercept(term)]
    levels = {
        name: [x.item() if isinstance(x, np.generic) else x for x in state["categories"]]
        for name, (_, state) in spec.encoder_state.items()
        if "categories" in state
    }
    learned = replace(
        coding,
        columns=tuple(spec.column_names[index] for index in kept),
        terms=tuple(tuple(sorted(term_key(terms[index]))) for index in kept),
        transform_state=spec.transform_state,
        levels=levels,
    )
    values = {name: factor.values for name, factor in materializer.factor_cache.items()}
    return np.asarray(result, float)[:, kept], learned, values


def _evaluate_and_check(
    coding: Coding, records: Records, data: pd.DataFrame
) -> tuple[np.ndarray, Coding]:
    """Evaluate a formula, and refuse what formulaic would code as zeros or as NaN."""
    matrix, learned, values = _evaluate(coding, data)
    names = {x.expr: variables_of(x, coding.names) for x in factors(parse(coding.formula))}
    for factor in [name for name in names if name in learned.levels]:
        levels = learned.levels[factor]
        records.refuse(
            ~pd.Series(np.asarray(values[factor].__wrapped__)).isin(levels).to_numpy(),
            names[factor],
            f"The factor {factor!r} has a level that the fit never saw",
            f"Its levels are {listed(levels)}.",
        )
        if len(levels) < 2:
            raise ValueError(
                f"The factor {factor!r} has only the level {listed(levels)}, so it is collinear "
                "with the baseline. Leave it out."
            )
    for column, term, cells in zip(learned.columns, learned.terms, matrix.T, strict=True):
        records.refuse(
            ~np.isfinite(cells),
            [name for factor in term for name in names[factor]],
            f"The term {column!r} is infinite or not a number",
            "Correct those rows, or transform the covariate in another way.",
        )
    if coding.columns and learned.columns != coding.columns:
        raise ValueError(
            f"The formula gives the columns {listed(learned.columns)} for this table, but the fit "
            f"has {listed(coding.columns)}. Give the covariates the types that they had in the fit."
        )
    return matrix, learned


def _refuse_dependence_between_rows(coding: Coding, data: pd.DataFrame, matrix: np.ndarray) -> None:
    """Raise if a row's terms depend on the other rows, as ``I(age - age.mean())`` does.

    New rows would then be coded differently from the fitted ones. The test evaluates the formula
    again on single rows: those at which each variable, or each column, is least and greatest.
    """
    if not any(map(is_code, factors(parse(coding.formula)))):
        return
    ends = {end(data[name]) for name in data.select_dtypes("number") for end in _ENDS}
    ends |= {end(column) for column in matrix.T[:_MOST_TESTED] for end in _ENDS}
    for row in sorted(ends):
        is_same = np.zeros(len(coding.columns), bool)
        with contextlib.suppress(ValueError):
            alone = _evaluate(coding, data.iloc[[row]].reset_index(drop=True))[0]
            is_same = np.abs(alone[0] - matrix[row]) <= 1e-9 * np.abs(matrix).max(axis=0)
        if not is_same.all():
            raise ValueError(
                f"In the formula {coding.formula!r}, a row's value of "
                f"{coding.columns[is_same.argmin()]!r} depends on the other rows, so new rows "
                "could not be coded as these are. Use formulaic's center() or scale(), which "
                "remember the fitted table, or write the number itself in the formula."
            )
