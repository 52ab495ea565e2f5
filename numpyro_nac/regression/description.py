"""A regression without its rows, as its fits use it and as files and pickles store it.

The stored form has only built-in containers, arrays, the tree and the family's class. A dataclass
becomes a pair of a tag and a dict of its fields, so stored files depend on those tags and names.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints

from numpyro_nac.distributions.transforms import Nested
from numpyro_nac.inference.model.replay import layers
from numpyro_nac.inference.regression_fits import ModelDescription
from numpyro_nac.regression.coding import Coding
from numpyro_nac.regression.coefficient_table import coefficient_table
from numpyro_nac.regression.copula_part import Copula
from numpyro_nac.regression.forecasts import forecast
from numpyro_nac.regression.formula_syntax import is_safe
from numpyro_nac.regression.margin_kinds import Baseline
from numpyro_nac.regression.parameter_sites import Parameter, elementwise
from numpyro_nac.regression.special_cases import why_not_nested
from numpyro_nac.regression.specification import Effect, Specification
from numpyro_nac.regression.table_format import TableFormat
from numpyro_nac.regression.variables import Variable

_TAGS: dict[type, str] = {
    Baseline: "<baseline>",
    Coding: "<coding>",
    Copula: "<copula>",
    Effect: "<effect>",
    Parameter: "<parameter>",
    Specification: "<specification>",
    TableFormat: "<table>",
    Variable: "<variable>",
}
_CLASSES = {tag: cls for cls, tag in _TAGS.items()}
_GIVE_THE_MODEL = "Build the Regression again from its table, and use load(path, model=...)."


@dataclass(frozen=True)
class Description(ModelDescription):
    """A specification, and whether it is complete and safe enough to predict from.

    Attributes:
        specification: The model without its rows.
        is_trusted: False if the formulas were read from a file.
        lacks: What a file could not store, such as a family of the user's own.
    """

    specification: Specification
    is_trusted: bool = True
    lacks: tuple[str, ...] = ()

    def coefficients(self, fit: Any, level: float, exponentiate: bool) -> pd.DataFrame:
        """Return the result of ``fit.coefficients``, for which no formula is evaluated."""
        return coefficient_table(self.specification, fit, level, exponentiate)

    def predict(self, fit: Any, frame: Any, times: Any, **options: Any) -> pd.DataFrame:
        """Return the result of ``fit.predict``, unless that would run code from a file."""
        spec = self.specification
        if self.lacks:
            raise ValueError(
                f"A prediction needs {self.lacks[0]}, which the saved fit could not store. "
                f"{_GIVE_THE_MODEL}"
            )
        for coding in (spec.dependence, *(coding for coding, _ in spec.codings)):
            if not (self.is_trusted or is_safe(coding.formula, coding.names)):
                raise ValueError(
                    f"The formula {coding.formula!r} comes from a file, and has more than columns, "
                    f"arithmetic and the usual transforms, so it is not run. {_GIVE_THE_MODEL}"
                )
        return forecast(spec, fit, frame, times, **options)

    def why_not_nested_in(self, other: Any) -> str | None:
        """Return why this model is not a special case of another ``Description``, or None."""
        return why_not_nested(self.specification, other.specification)

    def stored(self, can_store: Callable[[Any], bool]) -> dict[str, Any]:
        """Return the description in built-in containers, less what ``can_store`` rejects.

        A fit needs only the supports of the user's priors, so those are kept in their place.
        """
        spec, lacks = self.specification, list(self.lacks)
        supports = {}
        for parameter in spec.parameters:
            if (prior := spec.priors.get(parameter.name)) is not None:
                if (support := _support_of(prior, parameter, spec.copula)) is None:
                    lacks.append(f"the prior of {parameter.name!r}")
                elif support:
                    supports[parameter.name] = support

        def keep(leaf: Any) -> Any:
            if can_store(leaf):
                return leaf
            lacks.append(f"the family {leaf.__name__}" if isinstance(leaf, type) else repr(leaf))
            return None

        return {
            "specification": _flatten(replace(spec, priors={}), keep),
            "supports": supports,
            "lacks": lacks,
            "is_trusted": self.is_trusted,
        }

    def matches(self, stored: dict[str, Any], can_store: Callable[[Any], bool]) -> bool:
        """Return whether ``stored`` describes the same model, built from the same table."""
        own = self.stored(can_store)
        return all(_are_close(own[key], stored[key]) for key in ("specification", "supports"))

    def state(self) -> dict[str, Any]:
        """Return the description for the pickle of a model itself, with its priors as they are."""
        flat = _flatten(self.specification, lambda leaf: leaf)
        return vars(self) | {"specification": flat, "supports": {}}

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> Description:
        """Return the description that ``stored`` or ``state`` was taken from."""
        spec = _unflatten(stored["specification"])
        priors = {name: _prior_on(support) for name, support in stored["supports"].items()}
        spec = replace(spec, priors=spec.priors | priors)
        return cls(spec, stored["is_trusted"], tuple(stored["lacks"]))


def _support_of(
    prior: dist.Distribution, parameter: Parameter, copula: Copula
) -> dict[str, np.ndarray] | None:
    """Return a prior's fixed value or bounds: none for the default's support, None if unknown."""
    if isinstance(prior, dist.Delta):
        return {"value": np.asarray(prior.v, float)}
    support = elementwise(prior.support)
    if parameter.is_standardised_under(prior):
        return {}
    if isinstance(support, Nested):
        return {} if support == copula.transform.codomain else None
    *_, base = layers(prior)
    if type(base).support is dist.TransformedDistribution.support:
        return None
    names = [name for name in ("lower_bound", "upper_bound") if hasattr(support, name)]
    bounds = {name: np.asarray(getattr(support, name), float) for name in names}
    return (bounds or {"real": np.zeros(())}) if bounds or support is constraints.real else None


def _prior_on(support: dict[str, np.ndarray]) -> dist.Distribution:
    """Return a stand-in for a prior, with the support that ``_support_of`` recorded."""
    match support:
        case {"value": value}:
            return dist.Delta(value)
        case {"lower_bound": low, "upper_bound": high}:
            allowed = constraints.interval(low, high)
        case {"lower_bound": low}:
            allowed = constraints.greater_than(low)
        case {"upper_bound": high}:
            allowed = constraints.less_than(high)
        case _:
            allowed = constraints.real
    return dist.ImproperUniform(allowed, (), ())


def _flatten(value: Any, keep: Callable[[Any], Any]) -> Any:
    """Replace each dataclass by a tagged pair, and pass all that is no container to ``keep``."""
    if type(value) in _TAGS:
        fields = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
        return _TAGS[type(value)], _flatten(fields, keep)
    if isinstance(value, dict):
        return {key: _flatten(item, keep) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_flatten(item, keep) for item in value)
    return keep(value)


def _unflatten(value: Any) -> Any:
    """Undo ``_flatten``."""
    match value:
        case tuple((str(tag), dict(fields))) if tag in _CLASSES:
            return _CLASSES[tag](**_unflatten(fields))
        case dict():
            return {key: _unflatten(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(_unflatten, value))
    return value


def _are_close(first: Any, second: Any) -> bool:
    """Compare two stored forms, allowing for the rounding of another machine."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_close(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_close, first, second))
    if all(isinstance(x, float | np.ndarray) for x in (first, second)):
        is_alike = np.shape(first) == np.shape(second)
        return is_alike and np.allclose(first, second, rtol=1e-9, atol=1e-12)
    return type(first) is type(second) and bool(first == second)
