"""Read a saved fit, and join it to its model again. ``writing.py`` says what the file holds."""

from __future__ import annotations

import inspect
import os
from typing import Any

from numpyro_nac.inference.mle.result import MLEFit
from numpyro_nac.inference.model.call import Call, Model, bound_keywords, signature_of
from numpyro_nac.inference.posterior import Posterior
from numpyro_nac.inference.regression_fits import description_of, restore_regression
from numpyro_nac.inference.saving.netcdf import read_file
from numpyro_nac.inference.saving.plain_data import (
    describe,
    is_plain_data,
    rebuild,
    with_attributes,
)
from numpyro_nac.inference.saving.without_rows import (
    NO_CALL,
    join_calls,
    split_partial,
)

_FITS = {"mle": MLEFit, "posterior": Posterior}


def load(path: str | os.PathLike[str], model: Model | None = None) -> MLEFit | Posterior:
    """Read a fit that ``fit.save`` wrote. Nothing in the file is run as code.

    Without the model, the fit still gives its estimates or draws, its table, its summary and its
    covariance. ``to_arviz``, ``posterior_joint`` and the plots need the model, and they need the
    data as arguments, because the file has no rows. They reuse the fit's settings, such as
    ``family=nac.Clayton``, and ask for any that the file could not store, such as a function.

    Args:
        path: The file's name.
        model: The model that was fitted. If that was a ``functools.partial``, pass either the same
            partial or the function inside it.

    Returns:
        The same kind of fit as was saved. If no model is given, its ``model`` is None, or a
        ``Regression`` without rows, with which ``coefficients`` and ``predict`` still work.

    Raises:
        ValueError: If the file is damaged, is not a saved fit, or has a newer format; or if the
            model is a partial or a ``Regression`` that differs from the fitted one.
        TypeError: If ``model`` is not callable.
        OSError: If the file cannot be opened.

    Example:
        >>> import pathlib, tempfile
        >>> import numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     nac.fit_mle(model, np.array([1.0, 2.0, 6.0])).save(pathlib.Path(folder, "fit.nc"))
        ...     fit = nac.load(pathlib.Path(folder, "fit.nc"), model)
        >>> print(f"{fit.params['mean']:.3f}")
        3.000
    """
    if not (model is None or callable(model)):
        raise TypeError(f"model is {model!r:.80}. Pass the model that was fitted, or leave it out.")
    document, arrays = read_file(path)
    try:
        content = rebuild(document, arrays)
        cls, attributes, bound = _FITS[content["kind"]], content["attributes"], content["bound"]
        if (regression := content.get("regression")) and model is None:
            model = restore_regression(regression, is_from_file=True)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"{os.fspath(path)!r} holds something that this release of numpyro_nac does not know "
            f"({error!r}). If a newer release saved it, upgrade numpyro_nac."
        ) from error
    description = description_of(model)
    if regression and description and not description.matches(regression, is_plain_data):
        raise ValueError(
            "This Regression is not the one that was fitted: its arguments differ, or its table "
            "gives other knots, levels or means. Build it as before, from the fitted table. For "
            "new rows, use fit.predict."
        )
    if model is not None and attributes.get("_call"):
        attributes["_call"] = join_calls(_still_to_bind(bound, model), attributes["_call"])
    return with_attributes(cls, attributes | {"model": model})


def _still_to_bind(bound: Call, model: Model) -> Call:
    """Return those arguments of the fitted partial that ``model`` takes and has no value for.

    They join the loaded fit's call, so that none falls back on the function's default.

    Raises:
        ValueError: If ``model`` is a partial that gives one of the settings another value.
    """
    _, given = split_partial(model, NO_CALL)
    for name, value in given.settings.items():
        if name in bound.settings and not _are_same(value, bound.settings[name]):
            raise ValueError(
                f"This model is bound to {name}={value!r:.80}, but the fitted one was bound to "
                f"{name}={bound.settings[name]!r:.80}. Pass the model that was fitted."
            )
    parameters = signature_of(model).parameters
    takes_any = any(p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters.values())
    has_value = {*given.names, *bound_keywords(model)}
    names = [x for x in bound.names if x not in has_value and (takes_any or x in parameters)]
    positional = set(names) & set(bound.names[: bound.num_positional])
    settings = {name: bound.settings[name] for name in names if name in bound.settings}
    return Call(tuple(names), len(positional), settings, {})


def _are_same(given: Any, stored: Any) -> bool:
    """Whether a setting equals a stored one. Unlike ``==``, this looks inside arrays."""
    return is_plain_data(given) and describe(given, []) == describe(stored, [])
