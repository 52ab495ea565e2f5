"""Which parts of a margin are the user's own code, and which of its inherited tails still hold."""

from collections.abc import Iterator
from typing import Any

from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

TAIL_METHODS = ("log_survival", "log_cdf", "cdf")


def is_numpyros(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "numpyro"


def owner(cls: type, method: str) -> type | None:
    """The class from which ``cls`` takes a method."""
    found = next((base for base in cls.__mro__ if method in vars(base)), None)
    return found if found and vars(found)[method] is not None else None


def is_custom(part: object, *methods: str) -> bool:
    """Whether any of these methods comes from the user's code, not from NumPyro's."""
    owners = (owner(type(part), method) for method in methods)
    return any(cls and not is_numpyros(cls) for cls in owners)


def is_numpyro_transform(step: Transform, kind: type) -> bool:
    """Whether a transform is of one of NumPyro's kinds, and still has that kind's formulas."""
    formulas = ("__call__", "_inverse", "log_abs_det_jacobian")
    return isinstance(step, kind) and not is_custom(step, *formulas)


def own_tails(margin: Distribution) -> list[str]:
    """The user's tail methods, less those that newer ones have superseded."""
    return _current_tails(margin) or inherited_tails(margin)


def inherited_tails(part: object) -> list[str]:
    """The user's tail methods, if all were written for an older ``log_prob``, and need a check."""
    if not (isinstance(part, Distribution) and is_custom(part, "log_prob")) or _current_tails(part):
        return []
    return [name for name in TAIL_METHODS if is_custom(part, name)]


def _current_tails(margin: Distribution) -> list[str]:
    if not is_custom(margin, *TAIL_METHODS):
        return []
    current = _description(type(margin), {})
    return [name for name in TAIL_METHODS if name in current and is_custom(margin, name)]


def _description(cls: type, seen: dict[type, dict[str, type]]) -> dict[str, type]:
    """The methods that describe a class's distribution, with their owners.

    A base's tail goes stale once any method that described that base with it is replaced. A mixin
    that brings only tails describes nothing by itself, and adding a method replaces none.
    """
    if cls in seen:
        return seen[cls]
    lineage = cls.__mro__
    owners = {name: owner(cls, name) for name in ("log_prob", *TAIL_METHODS)}
    current = {name: base for name, base in owners.items() if base and base is not Distribution}
    olds = [_description(base, seen) for base in lineage[1:]]
    for old in olds:
        if any(owners[name] not in (None, source) for name, source in old.items()):
            current = {n: c for n, c in current.items() if n == "log_prob" or old.get(n) != c}
    density = current.get("log_prob")
    if density and any(old.get("log_prob", density) is not density for old in olds):
        # Tails that came with a new density go before those of a mixin behind it.
        paired = {pair for old in olds if old.get("log_prob") is density for pair in old.items()}
        recent = lineage[: lineage.index(density) + 1]
        newer = {n: c for n, c in current.items() if c in recent or (n, c) in paired}
        current = newer if len(newer) > 1 else current
    seen[cls] = current
    return current


def parts(margin: object) -> Iterator[Any]:
    """A margin, and every distribution, transform and constraint inside it, each once."""
    found, queue = set(), [margin]
    while queue:
        part = queue.pop()
        if isinstance(part, list | tuple):
            queue += reversed(part)
        elif isinstance(part, Distribution | Transform | Constraint) and id(part) not in found:
            found.add(id(part))
            yield part
            queue += reversed(vars(part).values())


def has_only_library_classes(margin: Distribution) -> bool:
    """Whether all of a margin is NumPyro's or ours. A user's class may not survive flattening."""
    packages = {type(part).__module__.partition(".")[0] for part in parts(margin)}
    return packages <= {"numpyro", "numpyro_nac"}
