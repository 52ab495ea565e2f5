"""Describe Python values as JSON and arrays, and rebuild them without running any code.

None, booleans, numbers, strings and lists stand for themselves. Any other value becomes a JSON
object with a single key, which says what kind of value it is. An object of a class is described by
its attributes, and only the classes listed here can be rebuilt, whatever a file asks for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions

from numpyro_nac.generators import families
from numpyro_nac.generators.neural.neural_family import NeuralFamily
from numpyro_nac.inference.mle.corrections import Departures, Profiles
from numpyro_nac.inference.mle.profile import Path
from numpyro_nac.inference.mle.ratio_test.fit_outline import LazyOutline
from numpyro_nac.inference.mle.ridge import Bend
from numpyro_nac.inference.mle.uncertainty import DrawnQuantiles, Uncertainty
from numpyro_nac.inference.model.call import Call
from numpyro_nac.inference.saving.netcdf import Variable
from numpyro_nac.tree import Tree

# Files hold these keys and the names of these classes' attributes, so neither may change.
_REBUILDABLE: dict[str, type] = {
    **{name: getattr(families, name) for name in families.__all__},
    "Bend": Bend,
    "Call": Call,
    "Departures": Departures,
    "DrawnQuantiles": DrawnQuantiles,
    "LazyOutline": LazyOutline,
    "NeuralFamily": NeuralFamily,
    "Path": Path,
    "Profiles": Profiles,
    "Tree": Tree,
    "Uncertainty": Uncertainty,
}
# The classes that may be values themselves, as in family=nac.Clayton or margin=dist.Weibull.
_NAMEABLE: dict[str, type] = _REBUILDABLE | {
    f"numpyro.{name}": member
    for name, member in vars(distributions).items()
    if isinstance(member, type) and issubclass(member, distributions.Distribution)
}
_KEYS = {cls: key for key, cls in _NAMEABLE.items()}
# A netCDF variable takes milliseconds to write, and a fit may have hundreds of small arrays.
_MOST_ENTRIES_IN_JSON = 1000


class NotPlainDataError(TypeError):
    """A value, such as a function, could be rebuilt only by running code."""


def describe(value: Any, variables: list[Variable]) -> Any:
    """Return a description of ``value`` that ``json.dumps`` accepts and ``rebuild`` reverses.

    Args:
        value: What to describe. A ``Variable`` in it is later rebuilt as its array.
        variables: The arrays that are stored outside the JSON. Each ``Variable`` and each large
            array is appended to this list, and is described by its position there.

    Raises:
        NotPlainDataError: If any part of the value cannot be described.
    """
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is Variable:
        variables.append(value)
        return {"variable": len(variables) - 1}
    if kind in (list, tuple):
        items = [describe(item, variables) for item in value]
        return items if kind is list else {"tuple": items}
    if kind is dict:
        return {"dict": [describe(list(item), variables) for item in value.items()]}
    if isinstance(value, type) and value in _KEYS:
        return {"class": _KEYS[value]}
    if kind in _REBUILDABLE.values():
        return {"object": [_KEYS[kind], describe(_attributes_of(value), variables)]}
    if isinstance(value, jax.Array) and jnp.isdtype(value.dtype, ("numeric", "bool")):
        return {"jax": describe(np.asarray(value), variables)}
    if isinstance(value, np.generic):
        return {"scalar": describe(np.asarray(value), variables)}
    if kind is np.ndarray and value.dtype.kind in "biufUO":
        if value.size > _MOST_ENTRIES_IN_JSON and value.dtype.kind in "biuf":
            return describe(Variable(value), variables)
        entries = describe(value.ravel().tolist(), variables)
        return {"array": [value.dtype.str, list(value.shape), entries]}
    raise NotPlainDataError(f"{value!r:.80} is a {kind.__name__}, which a file cannot store.")


def _attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes by which an object is stored, which include no data and no program."""
    if isinstance(value, Call):  # whose pickled form holds a pickle
        settings = {name: x for name, x in value.settings.items() if is_plain_data(x)}
        # The names of the other arguments remain, so the user will be asked for their values.
        return vars(value) | {"settings": settings, "data": {}}
    return value._asdict() if hasattr(value, "_asdict") else value.__getstate__() or {}


def is_plain_data(value: Any) -> bool:
    """Whether ``describe`` can describe the value."""
    try:
        describe(value, [])
    except (TypeError, RecursionError):  # JAX raises its own TypeError for a random key
        return False
    return True


def rebuild(description: Any, arrays: Sequence[np.ndarray]) -> Any:
    """Return the value that ``describe`` described, given the arrays of its variables."""
    match description:
        case list():
            return [rebuild(item, arrays) for item in description]
        case {"variable": position}:
            return arrays[position]
        case {"tuple": items}:
            return tuple(rebuild(items, arrays))
        case {"dict": items}:
            return dict(rebuild(items, arrays))
        case {"class": key}:
            return _NAMEABLE[key]
        case {"object": [key, state]}:
            return with_attributes(_REBUILDABLE[key], rebuild(state, arrays))
        case {"jax": array}:
            with jax.enable_x64(True):  # or JAX's default would round it to float32
                return jnp.asarray(rebuild(array, arrays))
        case {"scalar": array}:
            return rebuild(array, arrays)[()]
        case {"array": [dtype, shape, entries]}:
            return np.fromiter(rebuild(entries, arrays), dtype).reshape(shape)
        case dict():
            raise ValueError(f"{description!r:.80} describes no known kind of value")
    return description


def with_attributes(cls: Any, attributes: Mapping[str, Any]) -> Any:
    """Return an object of this class with these attributes, without calling its ``__init__``."""
    if issubclass(cls, tuple):
        return cls(**attributes)
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance
