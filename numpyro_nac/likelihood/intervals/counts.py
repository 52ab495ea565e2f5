"""Bounds on a row's number of two-sided cells, for when the cells themselves are traced."""

from dataclasses import replace
from numbers import Integral

import numpy as np

from numpyro_nac.censoring.masks import MASKS, Censoring
from numpyro_nac.jax_utils.concrete import Mask, is_concrete
from numpyro_nac.likelihood import limits
from numpyro_nac.likelihood.joint import Joint


def bound_two_sided(joint: Joint, censoring: Censoring, stated: int | None) -> int | None:
    """A bound that still holds once the masks are traced. It is None if there can be none."""
    if stated is not None and not (isinstance(stated, Integral) and stated >= 0):
        raise ValueError(f"max_two_sided is {stated!r}. Pass a whole number, from 0.")
    tree, survival = joint.tree, joint.survival
    mask = censoring.may_be_two_sided(survival)
    if is_concrete(mask):
        if _most_in_a_row(joint, mask) > limits.MOST_FOR_CORNERS:
            # Intervals that overhang the top are one-sided.
            mask = censoring.may_be_two_sided(survival, joint.margins.bounds()[1])
        if survival is True or (censoring.upper is None and censoring.entry is None):
            limits.refuse_many_two_sided(tree, _most_in_a_row(joint, mask))
        if stated is None:
            return most_two_sided(joint, mask) or None
    if stated is None:
        traced = [name for name in MASKS if not is_concrete(getattr(censoring, name))]
        mask = replace(censoring, **dict.fromkeys(traced, np.array(True))).may_be_two_sided(
            survival
        )
        hidden = _most_in_a_row(joint, mask & ~joint.two_sided_by_value)
        if hidden > limits.MOST_FOR_CORNERS and tree.dim > limits.MOST_COLUMNS_FOR_FRAILTIES:
            raise ValueError(_hidden_count(joint))
    count = most_two_sided(joint, mask) if stated is None else min(stated, tree.dim)
    limits.refuse_many_two_sided(tree, count)
    return count


def most_two_sided(joint: Joint, mask: Mask) -> int:
    """The most in a row, given the cells that the masks may make two-sided."""
    return _most_in_a_row(joint, mask | joint.two_sided_by_value)


def columns_on_side(joint: Joint, survival: bool) -> int:
    """How many columns have this value of ``survival``."""
    return _most_in_a_row(joint, np.equal(joint.survival, survival))


def _most_in_a_row(joint: Joint, mask: Mask) -> int:
    return int(np.max(np.sum(mask | np.zeros(joint.tree.dim, bool), axis=-1), initial=0))


def _hidden_count(joint: Joint) -> str:
    if isinstance(joint.survival, bool):
        natural = "right" if joint.survival else "left"
        cells = f"With survival={joint.survival}, each censored cell that is not {natural}-censored"
    else:
        cells = "Each interval, and each cell that is censored against its column's natural side,"
    return (
        f"{cells} is two-sided. A tree this large takes only {limits.MOST_FOR_CORNERS} such cells "
        "in a row, and traced masks hide how many there are. Pass max_two_sided=k, the most in any "
        "row, discrete ones included. For right-censored times, survival=True needs none."
    )
