"""The arguments that a model was fitted with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpyro_nac.fit.replay import Site


@dataclass(frozen=True)
class Call:
    """The names of the keyword arguments that a model was fitted with."""

    keywords: tuple[str, ...]


def remember_call(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    sites: Mapping[str, Site],
) -> Call:
    """Record how the model was called when it gave these sites."""
    return Call(tuple(kwargs))
