"""Take the data's rows out of a fit before it is saved or pickled.

Rows can reach a fit in three ways. They may be arguments of the model, which ``Call`` leaves out
by itself. They may be held by the model, as a ``functools.partial`` or a closure holds them. Or a
deterministic site may copy them. This module deals with the last two. Its functions work on a
fit's attributes as a dict, and never change the fit itself.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from numpyro_nac.inference.mle.uncertainty import Uncertainty
from numpyro_nac.inference.model.call import Call, Model, arguments_by_name, can_be_pickled
from numpyro_nac.inference.model.line_labels import shown_sites
from numpyro_nac.inference.model.replay import Arrays
from numpyro_nac.inference.regression_fits import description_of, restore_regression

# A fit from an earlier release has no record of its call. This one has the default rule for rows.
NO_CALL = Call((), 0, {}, {})


def attributes_for_pickle(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a fit's attributes with no rows in its deterministic sites or in its model.

    A ``functools.partial`` that holds rows is replaced by its function, and its arguments join the
    fit's call. A ``Regression`` keeps all but its rows. Any other model that holds rows is
    replaced by None.
    """
    kept, model = without_copied_rows(attributes), attributes["model"]
    if description := description_of(model):
        stored = description.stored(can_be_pickled)
        return kept | {"model": restore_regression(stored, is_from_file=False)}
    call = attributes.get("_call") or NO_CALL
    function, bound = split_partial(model, call)
    if _holds_rows(function, call) or (bound.data and call is NO_CALL):
        return kept | {"model": None}
    if bound.data:
        return kept | {"model": function, "_call": join_calls(bound, call)}
    return kept


def split_partial(model: Any, call: Call) -> tuple[Any, Call]:
    """Return the function inside a ``functools.partial``, and the arguments that are bound to it.

    Any other model is returned as it is, with no arguments. ``call`` is the fit's own call, whose
    rule tells the bound data from the bound settings.
    """
    if not isinstance(model, functools.partial):
        return model, NO_CALL
    given = arguments_by_name(model.func, model.args, model.keywords)
    data = {name: value for name, value in given.items() if _holds_rows(value, call)}
    settings = {name: value for name, value in given.items() if name not in data}
    return model.func, Call(tuple(given), len(model.args), settings, data)


def join_calls(bound: Call, call: Call) -> Call:
    """Return the call of a plain function that does what ``call`` did to a partial of it."""
    positional = bound.names[: bound.num_positional] + call.names[: call.num_positional]
    kept = {name: x for name, x in bound.settings.items() if name not in call.names}
    return replace(
        call,
        names=tuple(dict.fromkeys(positional + bound.names + call.names)),
        num_positional=len(positional),
        settings=kept | dict(call.settings),
    )


def _holds_rows(value: Model | Any, call: Call) -> bool:
    """Whether pickle or cloudpickle would store any rows along with this model or argument.

    Pickle stores a function by its name. If it has none that can be imported, cloudpickle stores
    the values that it refers to as well, so those are checked too.
    """
    if isinstance(value, FunctionType) and "<" in value.__qualname__:  # <locals> or <lambda>
        names = inspect.getclosurevars(value)
        used = [*names.nonlocals.values(), *names.globals.values(), *(value.__defaults__ or ())]
        return any(call.holds_rows(x) for x in used if not isinstance(x, ModuleType))
    return call.holds_rows(value)


def without_copied_rows(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a fit's attributes, with NaN wherever a deterministic site only repeats the data.

    An entry repeats the data if its site is as long as data are, and it does not vary with the
    parameters. A site of a posterior that has no other entries is left out instead.
    """
    kept = dict(attributes)
    if description_of(kept["model"]):  # whose constant sites are fixed parameters, and never data
        return kept
    long_sites = (attributes.get("_call") or NO_CALL).long_sites
    if "draws" in kept:
        draws = kept["draws"] = dict(kept["draws"])
        for name in draws.keys() & long_sites:
            first = draws[name][0, 0]
            is_constant = ((draws[name] == first) | (first != first)).all(axis=(0, 1))
            if is_constant.all():
                del draws[name]
            elif (is_copy := _copied_entries(first, is_constant)).any():
                draws[name] = np.where(is_copy, np.nan, draws[name])
        kept["_labels"] = {name: x for name, x in kept["_labels"].items() if name in draws}
        return kept

    values, errors = kept["derived"], kept["derived_std_errors"]
    # A search that stopped short has no standard errors, so nothing shows which entries vary.
    is_unknown = not kept["converged"] and all(np.isnan(x).all() for x in errors.values())
    copies = {
        name: _copied_entries(values[name], (errors[name] == 0) | is_unknown)
        for name in values.keys() & long_sites
    }
    if copies := {name: is_copy for name, is_copy in copies.items() if is_copy.any()}:
        for field in "derived", "derived_std_errors":
            blanked = {name: np.where(x, np.nan, kept[field][name]) for name, x in copies.items()}
            kept[field] = kept[field] | blanked
        shown = {name: copies.get(name, False) for name in shown_sites({}, values)}
        masks = {name: np.broadcast_to(x, values[name].shape) for name, x in shown.items()}
        kept["_uncertainty"] = _without_entries(kept["_uncertainty"], masks)
    return kept


def _copied_entries(values: np.ndarray, is_constant: np.ndarray) -> np.ndarray:
    """Return a mask of the entries of a long deterministic site that are taken for data.

    Those are its constant entries. But among entries that vary, constants that are all 0, 1 or not
    finite are structure, such as a reference level or the start of a survival curve.
    """
    constants = values[is_constant & np.isfinite(values)]
    return is_constant & (is_constant.all() or not np.isin(constants, (0, 1)).all())


def _without_entries(uncertainty: Uncertainty, is_copy: Arrays) -> Uncertainty:
    """Return a maximum-likelihood fit's uncertainty, with no interval for the masked entries.

    A constant entry's quantiles are its value, so they too would give the data away. ``is_copy``
    has a mask for each deterministic site in the table, in the table's order.
    """
    if not any(mask.any() for mask in is_copy.values()):
        return uncertainty
    has_error = dict(uncertainty.has_error or {})
    has_error |= {name: has_error[name] & ~mask for name, mask in is_copy.items()}
    lines = np.concatenate([mask.ravel() for mask in is_copy.values()])
    drawn = uncertainty.drawn and uncertainty.drawn.without(lines)
    return replace(uncertainty, has_error=has_error, drawn=drawn)
