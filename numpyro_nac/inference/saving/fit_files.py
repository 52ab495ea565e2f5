"""Save a fit as a netCDF file, and load it again.

A file describes the fit's attributes as plain data, apart from the model, which is code. If the
model was a ``functools.partial``, the file also notes the arguments that were bound to it. A
posterior's draws and statistics are stored in the groups in which ArviZ looks for them.
"""

from __future__ import annotations

import inspect
import os
from typing import Any

import numpy as np

from numpyro_nac.inference.mle.result import MLEFit
from numpyro_nac.inference.model.call import Call, Model, bound_keywords, signature_of
from numpyro_nac.inference.posterior import Posterior
from numpyro_nac.inference.regression_fits import description_of, restore_regression
from numpyro_nac.inference.saving.netcdf import Variable, read_file, write_file
from numpyro_nac.inference.saving.plain_data import (
    describe,
    is_plain_data,
    rebuild,
    with_attributes,
)
from numpyro_nac.inference.saving.storable import StorableFit
from numpyro_nac.inference.saving.without_rows import (
    NO_CALL,
    join_calls,
    split_partial,
    without_copied_rows,
)

_FITS = {"mle": MLEFit, "posterior": Posterior}
# For each kind of fit, the netCDF group that holds each of its main attributes.
_GROUPS = {
    "mle": {"params": "estimates", "std_errors": "std_errors"},
    "posterior": {"draws": "posterior", "sample_stats": "sample_stats"},
}


def save_fit(fit: StorableFit, path: str | os.PathLike[str]) -> None:
    """Write a fit to a file. This is the body of ``fit.save``."""
    kind = next(key for key, cls in _FITS.items() if isinstance(fit, cls))
    attributes = without_copied_rows(vars(fit))
    _, bound = split_partial(attributes.pop("model"), attributes.get("_call") or NO_CALL)
    leading = ("chain", "draw") if kind == "posterior" else ()
    for field, group in _GROUPS[kind].items():
        labels = {} if field == "sample_stats" else attributes["_labels"]
        attributes[field] = {
            name: _as_variable(name, np.asarray(x), group, leading, labels.get(name, []))
            for name, x in attributes[field].items()
        }
    variables: list[Variable] = []
    content = {"kind": kind, "attributes": attributes, "bound": bound}
    if description := description_of(vars(fit)["model"]):
        content["regression"] = description.stored(is_plain_data)
    write_file(path, describe(content, variables), variables)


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
            model is bound to other settings than the fitted one was.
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


def _as_variable(
    name: str, values: np.ndarray, group: str, leading: tuple[str, ...], lines: list[str]
) -> Variable:
    """Return a site's array as a variable whose axes have the labels that the fit's table shows.

    ``lines`` are the site's lines of that table, such as "tau[root]", if it has any. ``leading``
    names the axes of chains and draws, which come before the site's own.
    """
    shape = values.shape[len(leading) :]
    entries = [line[len(name) + 1 : -1].split(", ", len(shape) - 1) for line in lines]
    labels = [list(dict.fromkeys(axis)) for axis in zip(*entries, strict=False)]
    # A label with a comma in it may have been split in the wrong place.
    are_right = tuple(map(len, labels)) == shape
    return Variable(values, name, group, leading, labels if are_right else ())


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
