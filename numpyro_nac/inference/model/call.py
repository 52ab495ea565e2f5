"""How a model is called: which keywords are its own, and which arguments it was fitted with.

Our functions take the model's arguments beside their own. A keyword in our function's signature is
ours, and any other goes to the model.

A fit remembers its call, so that later calls need not repeat it. Each argument is either *data*,
which have an entry for each row, or a *setting*, such as a family or a few knots. Settings are
carried over to new rows and survive pickling. Data do neither.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import io
import pickle
from collections.abc import Callable, Collection, Hashable, Mapping, Sized
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ParamSpec, SupportsIndex, TypeAlias, TypeVar

import jax
import numpy as np
from numpyro.primitives import Messenger

from numpyro_nac.inference.model.argument_arrays import gather_shards
from numpyro_nac.inference.model.replay import Program, Site, components_at
from numpyro_nac.inference.model.sites import is_derived, is_term, row_shape
from numpyro_nac.inference.model.weights import with_readable_weights
from numpyro_nac.tree import Tree

P = ParamSpec("P")
R = TypeVar("R")
Model: TypeAlias = Callable[..., Any]
Name = str | int
"""The name of one of the model's arguments, or its position if it cannot be passed by name."""

# An array may hold data and be shorter than the observed rows, as the patients' ages are in a table
# of visits. Taking a long setting for data is harmless, since the user is then asked to pass it.
_FEWEST_ENTRIES_OF_DATA = 20


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments that a model was fitted with.

    Attributes:
        names: Every argument that was passed. Those that were passed by position come first.
        num_positional: How many were passed by position.
        settings: The values of the arguments that apply to any rows.
        data: The values of the other arguments. A pickle leaves these out.
        fewest_rows: The length from which an array, a table or a list counts as data.
        tree_sizes: Lengths that do not count, because they are those of the columns or the nodes.
        long_sites: The deterministic sites that are as long as data, and so may copy them.
    """

    names: tuple[Name, ...]
    num_positional: int
    settings: Mapping[Name, Any]
    data: Mapping[Name, Any]
    fewest_rows: int = _FEWEST_ENTRIES_OF_DATA
    tree_sizes: tuple[int, ...] = ()
    long_sites: tuple[str, ...] = ()

    def holds_rows(self, value: object) -> bool:
        """Whether a pickle of this value would hold anything as long as the data."""
        finder = _RowFinder(self.fewest_rows, self.tree_sizes)
        try:
            finder.dump(value)
        except Exception:  # An object that cannot be looked into may hold anything.
            return True
        return finder.has_rows

    def complete(
        self, model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the given ``args`` and ``kwargs``, with the fit's in place of any left out.

        The fit's data are used only if no argument is given, so old and new rows are never mixed.

        Raises:
            TypeError: If an argument of the fit is left out and cannot be carried over.
        """
        given = arguments_by_name(model, args, kwargs)
        known = self.settings if given else {**self.settings, **self.data}
        left_out = [name for name in self.names if name not in given]
        if missing := [name for name in left_out if name not in known]:
            listed = ", ".join(
                repr(name) if isinstance(name, str) else f"argument {name + 1}" for name in missing
            )
            reason = (
                "Data are not carried over when other arguments are given."
                if self.data.keys() >= set(missing)
                else "A saved fit holds no data, and no setting that its file cannot store."
            )
            raise TypeError(
                f"The model was fitted with {listed}, which this call leaves out. {reason} Pass "
                "a value for each, even if it is None or the model's default."
            )
        rest: dict[Any, Any] = {name: known[name] for name in left_out} | dict(kwargs)
        by_position = [rest.pop(name) for name in self.names[len(args) : self.num_positional]]
        return (*args, *by_position), rest

    def __getstate__(self) -> dict[str, Any]:
        """Return what a stored call keeps: no data, and only the settings that can be pickled."""
        settings = {name: x for name, x in self.settings.items() if can_be_pickled(x)}
        return vars(self) | {"settings": settings, "data": {}}

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The settings are pickled apart so that they can be loaded in float64. In a float32
        # program, JAX would round their arrays while loading them.
        recipe: Any = super().__reduce_ex__(protocol)
        create, args, state, *_ = recipe
        return create, args, state | {"settings": pickle.dumps(state["settings"])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with jax.enable_x64(True):
            vars(self).update(state, settings=pickle.loads(state["settings"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> Call:
        return self  # It never changes, and a copy made through __getstate__ would lose the data.


def remember_call(
    model: Model,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    sites: Mapping[str, Site],
) -> Call:
    """Record a model's arguments at the end of a fit, sorted into settings and data.

    An argument is data if any part of it is as long as the rows. ``sites`` is a trace of the model
    at these arguments, which tells how many rows there are. Sharded arrays are gathered, so every
    process must make this call.
    """
    counts = (_count_rows(site) for site in sites.values() if is_term(site))
    rows = max(counts, default=_FEWEST_ENTRIES_OF_DATA)
    trees = [joint.tree for site in sites.values() for joint in components_at(site)]
    tree_sizes = {size for tree in trees for size in (tree.dim, tree.num_nodes)} - {rows}
    given = gather_shards(arguments_by_name(model, args, kwargs))
    settings: dict[Name, Any] = {}
    data: dict[Name, Any] = {}
    rule = Call((), 0, {}, {}, min(rows, _FEWEST_ENTRIES_OF_DATA), tuple(map(int, tree_sizes)))
    for name, value in given.items():
        is_data = rule.holds_rows(value)
        # The copy protects the fit from an array that is later changed in place.
        if is_data or not isinstance(value, Hashable):
            # Under a mesh, a JAX array's copy would be placed on it. A generator has no copy.
            with jax.set_mesh(None), contextlib.suppress(Exception):
                value = copy.deepcopy(value)
        (data if is_data else settings)[name] = value
    long_sites = [
        n for n, site in sites.items() if is_derived(site) and rule.holds_rows(site["value"])
    ]
    return Call(
        tuple(given), len(args), settings, data, rule.fewest_rows, rule.tree_sizes, (*long_sites,)
    )


def bind_model(
    model: Model,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    caller: str,
    call: Call | None = None,
) -> Program:
    """Return a fit's model together with all of its arguments, ready to be run again.

    Args:
        model: The function that was fitted.
        args: The positional arguments that the user has now given for it.
        kwargs: The keywords that the user has now given for it.
        caller: What an error message calls the function that the user called.
        call: The fit's own call, if it remembers one. It supplies the arguments that are left out.
    """
    args, kwargs = gather_shards((args, dict(kwargs)))
    if call is not None:
        args, kwargs = call.complete(model, args, kwargs)
    try:
        signature_of(model).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"The model cannot be called with these arguments: {error}. After the fit, pass "
            f"{caller} the model's arguments, such as those that followed the key in mcmc.run, "
            "or the number of steps in svi.run."
        ) from None
    return Program(model, *with_readable_weights(model, args, kwargs), {})


def refuse_shared_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a fitting function, ``function(model, *args, **keywords)``, with ``check_keywords``.

    It is a decorator because the function itself cannot tell a keyword that the user has passed
    from one that has its default.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        check_keywords(function, args[0] if args else None, args[1:], kwargs)
        return function(*args, **kwargs)

    return wrapper


def check_keywords(
    function: Callable[..., Any], model: object, args: tuple[Any, ...], keywords: Collection[str]
) -> None:
    """Raise a TypeError if the user passes a keyword that both our function and the model have.

    There is no conflict if the model's argument already has its value, by position or through
    ``functools.partial``. A model's ``**kwargs`` never receives one of our keywords.

    Args:
        function: Our function, whose own keywords are those that its signature names.
        model: The user's model. If it cannot be called, ``function`` is left to say so.
        args: The positional arguments for the model.
        keywords: The names of all the keywords that the user has passed.
    """
    parameters = inspect.signature(function).parameters.values()
    ours = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in keywords]
    if not (ours and callable(model)):
        return
    has_value = bound_keywords(model) | arguments_by_name(model, args, {}).keys()
    for name, theirs in signature_of(model).parameters.items():
        takes_keyword = theirs.kind in (theirs.POSITIONAL_OR_KEYWORD, theirs.KEYWORD_ONLY)
        if name in ours and takes_keyword and name not in has_value:
            raise TypeError(
                f"Both {function.__name__} and the model have an argument named {name!r}, so it is "
                f"not clear which one is meant. Bind the model's with functools.partial(model, "
                f"{name}=...) before fitting, or pass it by position."
            )


def bound_keywords(model: Model) -> set[str]:
    """Return the names of the model's arguments that ``functools.partial`` has given a value."""
    names: set[str] = set()
    while isinstance(model, Messenger | functools.partial):
        names.update(getattr(model, "keywords", ()))
        model = model.fn if isinstance(model, Messenger) else model.func
    return names


def signature_of(model: Model) -> inspect.Signature:
    """Return the signature of a model, looking through any NumPyro handlers around it."""
    while isinstance(model, Messenger):
        model = model.fn
    return inspect.signature(model)


def arguments_by_name(
    model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[Name, Any]:
    """Return a call's arguments under the same names, whether passed by position or by keyword."""
    names = {
        position: parameter.name
        for position, parameter in enumerate(signature_of(model).parameters.values())
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    }
    found: dict[Name, Any] = {names.get(position, position): x for position, x in enumerate(args)}
    found.update(kwargs.items())
    return found


class _RowFinder(pickle.Pickler):
    """Looks through all that a pickle of an object would hold, for anything as long as the data.

    Args:
        fewest_rows: The length from which an array, a table or a list counts as data.
        tree_sizes: Lengths that do not count, because they are those of the columns or the nodes.
    """

    def __init__(self, fewest_rows: int, tree_sizes: Collection[int]) -> None:
        super().__init__(io.BytesIO())
        self.fewest_rows, self.tree_sizes, self.has_rows = fewest_rows, tree_sizes, False

    def persistent_id(self, part: Any) -> str | None:
        """Pickle calls this on each part, and looks inside the part only if it returns None."""
        if isinstance(part, str | type | FunctionType | Tree):
            return "holds no data"
        is_array = isinstance(getattr(part, "shape", None), tuple)
        if is_array:
            lengths = part.shape
        elif isinstance(part, Sized):
            lengths = (len(part),)
        else:
            return None
        self.has_rows |= any(n >= self.fewest_rows and n not in self.tree_sizes for n in lengths)
        return "measured" if is_array or self.has_rows else None


def _count_rows(site: Site) -> int:
    """Return the length of an observed site's longest axis, leaving out a copula's columns."""
    shape = row_shape(site) if components_at(site) else (*row_shape(site), *np.shape(site["value"]))
    return max((1, *shape))


def can_be_pickled(value: object) -> bool:
    """Say whether pickle can store a value, by trying it."""
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):  # such as a lambda or a local class
        return False
    return True
