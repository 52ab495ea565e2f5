"""Whose keyword it is: the model's, or that of the function which runs the model."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from numpyro_nac.inference.model.call import Call, arguments_by_name, signature_of
from numpyro_nac.inference.model.replay import Program
from numpyro_nac.inference.model.sites import stand_in
from numpyro_nac.inference.model.weights import with_readable_weights

Model: TypeAlias = Callable[..., Any]


class Unset(enum.Enum):
    """The default of a keyword that the model may want, even if it is None or False."""

    UNSET = enum.auto()

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "unset"


UNSET = Unset.UNSET


def offer(
    model: Model | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    name: str,
    value: Any,
    kinds: Any,
) -> Any:
    """Put a keyword in ``kwargs`` if the model takes it. Return it if it is the caller's, or None.

    A model that names it has it alone. One with ``**kwargs`` gets it too, if it can run with it;
    and alone, if it is of none of the ``kinds`` that the caller understands.
    """
    if value is UNSET or model is None:
        return None
    parameters = list(signature_of(model).parameters.values())
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    free = [p for p in parameters if p.name not in [p.name for p in positional[: len(args)]]]
    if any(p.name == name and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in free):
        kwargs[name] = value
        return None
    if any(p.kind is p.VAR_KEYWORD for p in parameters) and (
        _runs(model, args, {**kwargs, name: value}) or not _runs(model, args, kwargs)
    ):
        kwargs[name] = value
        return value if isinstance(value, kinds) else None
    if value is not None and not isinstance(value, kinds):
        raise TypeError(f"{name} cannot be {value!r:.80}, and the model has no such argument.")
    return value


def bind_model(
    model: Model,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    caller: str,
    options: Mapping[str, object],
    call: Call | None = None,
) -> Program:
    """Return the model with all its arguments: those given, and the rest from the fit's ``call``.

    ``options`` are the caller's own keywords. Of those, only ``tree`` can serve the model too.
    """
    signature, given = signature_of(model), arguments_by_name(model, args, kwargs)
    shared = [n for n in signature.parameters if options.get(n) is not None and n not in given]
    if "tree" in shared:
        kwargs = {**kwargs, "tree": options["tree"]}
        shared.remove("tree")
    if shared:
        raise TypeError(
            f"Both {caller} and the model have an argument named {shared[0]!r}. Pass the "
            "model's by position, or rename it."
        )
    if call is not None:
        args, kwargs = call.complete(model, args, kwargs)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"The model cannot be called with these arguments: {error}. After the fit, pass "
            f"{caller} the model's arguments, such as those that followed the key in mcmc.run, "
            "or the number of steps in svi.run."
        ) from None
    return Program(model, *with_readable_weights(model, args, kwargs), {})


def _runs(model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        Program(model, args, kwargs, {}).trace(stand_in)
    except Exception:  # any fault of the model's own is raised again when it runs in earnest
        return False
    return True
