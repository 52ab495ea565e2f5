"""Find which parts of a margin are the user's own code, and which of its methods to trust.

The package has accurate formulas for NumPyro's distributions, but they are wrong for a subclass
that changes the distribution. The *tail methods* are ``log_survival``, ``log_cdf`` and ``cdf``. One
is *stale* if it was written for a base class, and a subclass has since overridden another of the
methods that defined that base's distribution.
"""

from collections.abc import Iterator
from typing import Any

from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

TAIL_METHODS = ("log_survival", "log_cdf", "cdf")


def is_numpyros(cls: type) -> bool:
    """Return whether the class is defined in NumPyro."""
    return cls.__module__.partition(".")[0] == "numpyro"


def owner(cls: type, method: str) -> type | None:
    """Return the class from which ``cls`` gets a method, or None if it is absent or set to None."""
    found = next((base for base in cls.__mro__ if method in vars(base)), None)
    return found if found and vars(found)[method] is not None else None


def is_custom(part: object, *methods: str) -> bool:
    """Return whether the object gets any of these methods from a class outside NumPyro."""
    owners = (owner(type(part), method) for method in methods)
    return any(cls and not is_numpyros(cls) for cls in owners)


def is_numpyro_transform(step: Transform, kind: type) -> bool:
    """Return whether a transform is an instance of ``kind`` that overrides none of its formulas."""
    formulas = ("__call__", "_inverse", "log_abs_det_jacobian")
    return isinstance(step, kind) and not is_custom(step, *formulas)


def own_tails(margin: Distribution) -> list[str]:
    """Return the names of the user-written tail methods from which to compute the margin's tails.

    Stale methods are left out if there are current ones. An empty list means that the user wrote
    none.
    """
    return _current_tails(margin) or inherited_tails(margin)


def inherited_tails(part: object) -> list[str]:
    """Return the names of the user's tail methods if all of them are stale, and otherwise none.

    Such methods were written for a ``log_prob`` that has since been overridden. They may still be
    right, so ``margins.inherited`` checks them numerically.
    """
    if not (isinstance(part, Distribution) and is_custom(part, "log_prob")) or _current_tails(part):
        return []
    return [name for name in TAIL_METHODS if is_custom(part, name)]


def _current_tails(margin: Distribution) -> list[str]:
    """Return the names of the margin's user-written tail methods that are not stale."""
    if not is_custom(margin, *TAIL_METHODS):
        return []
    current = _description(type(margin), {})
    return [name for name in TAIL_METHODS if name in current and is_custom(margin, name)]


def _description(cls: type, seen: dict[type, dict[str, type]]) -> dict[str, type]:
    """Map each method that still describes a class's distribution to the class that defines it.

    The candidates are ``log_prob`` and the tail methods. A base's tail method goes stale once any
    method that described that base along with it is overridden. A mixin that brings only tail
    methods describes no distribution by itself, and adding a new method overrides nothing. ``seen``
    caches the results for base classes.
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
        # Tail methods that came with a new density take precedence over those of a mixin that lies
        # behind it in the method resolution order.
        paired = {pair for old in olds if old.get("log_prob") is density for pair in old.items()}
        recent = lineage[: lineage.index(density) + 1]
        newer = {n: c for n, c in current.items() if c in recent or (n, c) in paired}
        current = newer if len(newer) > 1 else current
    seen[cls] = current
    return current


def parts(margin: object) -> Iterator[Any]:
    """Yield a margin and every distribution, transform and constraint inside it, each only once."""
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
    """Return whether every part of a margin is of a class from NumPyro or from this package.

    Only then is it safe to flatten the margin as a JAX pytree, as stacking it or passing it to
    ``jit`` does. A user's class may have attributes that flattening would lose.
    """
    packages = {type(part).__module__.partition(".")[0] for part in parts(margin)}
    return packages <= {"numpyro", "numpyro_nac"}
