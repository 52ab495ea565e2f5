"""Refuse components of a mixture that have different margins or masks.

Only numbers that can be read are compared. Traced numbers, and those inside a user's own class, are
taken to be equal.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, ExpandedDistribution

from numpyro_nac.censoring.masks import MASKS, Censoring
from numpyro_nac.jax_utils.concrete import is_concrete, keep_concrete, where
from numpyro_nac.margins.classes import has_only_library_classes
from numpyro_nac.margins.columns import Margins


def refuse_disagreement(components: Sequence[tuple[Margins, Censoring]]) -> None:
    """Raise if any component's margins, masks or bounds are known to differ from the first's."""
    first_margins, first_censoring = components[0]
    for index, (margins, censoring) in enumerate(components[1:], 1):
        name = _differing_argument(first_censoring, censoring)
        if name or _margins_differ(first_margins, margins):
            raise ValueError(
                f"Components 0 and {index} differ in {name or 'marginal_dist'}. They must have the "
                "same margins and masks, so pass the same to each."
            )


def _margins_differ(first: Margins, second: Margins) -> bool:
    """Return whether two components' margins are known to differ, in family or in parameters."""
    if first.are_uniform or second.are_uniform:
        return first.are_uniform != second.are_uniform
    ones, others = ([_unexpanded(m) for m in x.each or (x.joint,)] for x in (first, second))
    if bool(first.each) != bool(second.each):  # their parameters are laid out differently
        return set(map(type, ones)) != set(map(type, others))
    return any(map(_distributions_differ, ones, others))


def _differing_argument(first: Censoring, second: Censoring) -> str | None:
    """Name a mask or a bound that is known to differ, or return None. An absent mask is false."""
    for name in MASKS:
        one, other = (x.mask(name) for x in (first, second))
        is_absent = [getattr(x, name) is None for x in (first, second)]
        if _arrays_differ(one, other) or (any(is_absent) and not is_concrete(one, other)):
            return name
    if first.upper is not None and second.upper is not None:
        ends = (where(x.mask("interval_censored"), x.upper, 0.0) for x in (first, second))
        if _arrays_differ(*ends):
            return "upper"
    if first.entry is None or second.entry is None:
        return None if first.entry is second.entry else "entry"
    return "entry" if _arrays_differ(first.floor(), second.floor()) else None


def _unexpanded(margin: Distribution) -> Distribution:
    """Strip NumPyro's ``expand`` from a margin, since it changes only the shape."""
    return margin.base_dist if isinstance(margin, ExpandedDistribution) else margin


def _distributions_differ(first: Distribution, second: Distribution) -> bool:
    """Return whether two margins are known to differ, in their class or in a parameter."""
    if type(first) is not type(second):
        return True
    if first is second or not (
        has_only_library_classes(first) and has_only_library_classes(second)
    ):
        return False
    ones, others = jax.tree.leaves(first), jax.tree.leaves(second)
    return len(ones) == len(others) and any(map(_arrays_differ, ones, others))


def _arrays_differ(first: ArrayLike, second: ArrayLike) -> bool:
    """Return whether two arrays can both be read, and differ by more than float32's rounding."""
    if first is second or not is_concrete(first, second):
        return False
    try:
        one, other = np.broadcast_arrays(keep_concrete(first), keep_concrete(second))
    except ValueError:
        return True
    return not np.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True)
