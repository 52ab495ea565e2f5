"""Errors and warnings that name a faulty parameter of a margin: masked, a table, NaN or inf."""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from numpyro.util import find_stack_level

from numpyro_nac.arrays.labels import read_labels
from numpyro_nac.jax_utils.concrete import first_index, is_concrete
from numpyro_nac.margins.classes import is_numpyros, parts

# These parameters of NumPyro's have a meaning at infinity. For example, a negative binomial's rate
# is infinite where its mean is 0.
_MAY_BE_INFINITE = ("low", "high", "cutpoints", "logits", "gate_logits", "rate")


def refuse_containers(margin: Distribution, label: str) -> None:
    """Raise if a parameter of the margin has masked entries, or is a labelled table.

    NumPyro keeps a parameter just as it was given, so the mask or the labels would reach JAX, which
    does not respect them. ``label`` names the margin in the message.
    """
    for part, name, value in _attributes(margin):
        is_masked = np.ma.isMaskedArray(value) and np.ma.is_masked(value)
        if is_masked and _is_parameter(part, name):
            raise ValueError(
                f"{_place(part, name, label)} is masked{_at(value.mask)}. Every cell needs its "
                "parameters, so fill them in, as with .filled(...), or drop the row."
            )
        is_table = not isinstance(value, np.ndarray | jax.Array) and read_labels(value)
        if is_table and is_numpyros(type(part)) and _is_parameter(part, name):
            raise TypeError(
                f"{_place(part, name, label)} is a {type(value).__name__}. Put it in the order of "
                "the data's rows and the tree's columns, and pass its .to_numpy()."
            )


def refuse_nan(
    margin: Distribution, label: str, has_failed: bool, has_columns: bool = False
) -> None:
    """Report a concrete parameter that is NaN, or is infinite where that has no meaning.

    This raises if every row is affected, and only warns otherwise. ``has_columns`` says that the
    parameters' last axis runs over the columns.

    ``has_failed`` says that a likelihood has already come out as NaN. Then any fault raises, and
    attributes that are not declared as parameters are searched too. They are skipped otherwise,
    because a user's class may hold NaN on purpose.
    """
    for part, name, value in _attributes(margin):
        is_numbers = isinstance(value, float | np.floating | np.ndarray | jax.Array)
        if not (is_numbers and is_concrete(value) and (has_failed or _is_parameter(part, name))):
            continue
        if jax.dtypes.issubdtype(getattr(value, "dtype", float), np.floating):
            is_bad, fault = np.isnan(np.asarray(value)), "NaN"
            fix = "Every cell needs its parameters, even a missing one, so look for a blank "
            fix += "covariate."
            if not is_bad.any() and _must_be_finite(part, name):
                is_bad, fault = np.isinf(np.asarray(value)), "infinite"
                fix = "Give a finite value, or use a list of margins with another family there."
            if not is_bad.any():
                continue
            message = f"{_place(part, name, label)} is {fault}{_at(is_bad)}. {fix}"
            if has_failed or (np.atleast_1d(is_bad).any(-1) if has_columns else is_bad).all():
                raise ValueError(message)
            # The other rows are sound, and the caller may have masked these.
            warnings.warn(
                f"{message} Such a row gets -inf, unless it is masked.",
                stacklevel=find_stack_level() + 4,
            )
            return


def _attributes(margin: Distribution) -> Iterator[tuple[Any, str, Any]]:
    """Yield (part, name, value) for every attribute of the margin and of the objects inside it."""
    return ((part, name, value) for part in parts(margin) for name, value in vars(part).items())


def _is_parameter(part: object, name: str) -> bool:
    """Return whether an attribute is in ``arg_constraints``, or is public in a NumPyro class."""
    is_public = is_numpyros(type(part)) and not name.startswith("_")
    return is_public or name in getattr(part, "arg_constraints", ())


def _must_be_finite(part: object, name: str) -> bool:
    """Return whether an attribute is a parameter of NumPyro's that has no meaning at infinity."""
    is_declared = is_numpyros(type(part)) and name in getattr(part, "arg_constraints", ())
    return is_declared and name not in _MAY_BE_INFINITE


def _place(part: object, name: str, label: str) -> str:
    """Return the opening words of a message, which name the margin and its faulty parameter."""
    return f"In {label}, {type(part).__name__}'s parameter {name}"


def _at(is_faulty: ArrayLike) -> str:
    """Return the words " at index ..." for the first fault in an array, or nothing for a scalar."""
    return f" at index {first_index(is_faulty)}" if np.size(is_faulty) > 1 else ""
