"""Check, for the likelihood-ratio test, that one regression is a special case of another.

The test compares the copulas itself, but only the specifications show the margins and the formulas.
"""

from __future__ import annotations

import numpy as np

from numpyro_nac.regression.coding import Coding
from numpyro_nac.regression.formula_syntax import factors, parse, variables_of
from numpyro_nac.regression.specification import Specification

# For each margin, the others that contain it, at least as a limit.
_LARGER_MARGINS = {
    "exponential": ("weibull", "piecewise", "spline"),
    "normal": ("student",),
    "poisson": ("negative_binomial",),
}


def why_not_nested(null: Specification, alternative: Specification) -> str | None:
    """Return the reason why ``null`` is not a special case of ``alternative``, or None."""
    if len(null.baselines) > len(alternative.baselines):
        return "only the alternative shares one baseline among the outcomes"
    shared = {effect.name for effect in alternative.effects if effect.is_shared}
    for effect in null.effects:
        if effect.name in shared and not effect.is_shared and len(effect.outcomes) > 1:
            return f"only the alternative shares {effect.name!r} among the outcomes"
    for column in range(min(null.tree.dim, alternative.tree.dim)):
        own, other = null.baseline(column), alternative.baseline(column)
        if other.margin not in (own.margin, *_LARGER_MARGINS.get(own.margin, ())):
            return f"it has a {own.margin} margin in place of a {other.margin} one"
        has_knots = own.margin == other.margin and own.margin in ("spline", "piecewise")
        if has_knots and (
            own.degree != other.degree or not np.isin(own.points, other.points).all()
        ):
            return f"their {own.margin} margins have different knots, so use a Weibull to test this"
    pairs = [
        (own, other)
        for own, columns in null.codings
        for other, other_columns in alternative.codings
        if set(columns) & set(other_columns)
    ]
    for simple, full in [*pairs, (null.dependence, alternative.dependence)]:
        if lacking := _lacking_column(simple, full):
            return f"the alternative's formula {full.formula!r} lacks {lacking!r}"
    return None


def _lacking_column(null: Coding, alternative: Coding) -> str | None:
    """Return a column of the null's design that the alternative's evidently cannot reproduce.

    A column that the alternative lacks by name may still be within its reach, as ``age`` is within
    that of ``bs(age, df=4)``. That needs more columns of those variables than the null has.
    """
    own, other = _variables_by_column(null), _variables_by_column(alternative)
    for column, names in own.items():
        if column not in other:
            counts = [sum(names <= used for used in x.values()) for x in (own, other)]
            if counts[1] <= counts[0]:
                return column
    return None


def _variables_by_column(coding: Coding) -> dict[str, set[str]]:
    """Return the table's variables that each column of a design matrix is computed from."""
    names = {x.expr: variables_of(x, coding.names) for x in factors(parse(coding.formula))}
    return {
        column: {name for factor in term for name in names[factor]}
        for column, term in zip(coding.columns, coding.terms, strict=True)
    }
