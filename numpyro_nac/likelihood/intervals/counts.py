"""Bound the number of two-sided cells in a row before the data are seen.

That number decides which method is compiled, and how many corners it has. Under ``jit`` the data,
and in a minibatch the masks too, are traced and cannot be counted. So a distribution works out a
bound when it is built, and keeps it as a static value.
"""

from dataclasses import replace
from numbers import Integral

import numpy as np

from numpyro_nac.censoring.masks import MASKS, Censoring
from numpyro_nac.jax_utils.concrete import Mask, is_concrete
from numpyro_nac.likelihood import limits
from numpyro_nac.likelihood.joint import Joint


def bound_two_sided(joint: Joint, censoring: Censoring, stated: int | None) -> int | None:
    """Return the most two-sided cells that any row of this distribution can have.

    ``stated`` is the user's ``max_two_sided``, which is used if it is given. Otherwise concrete
    masks are counted, and a traced mask is assumed to be set in every cell. The result is None if
    concrete masks show that no cell can be two-sided.

    This raises a ValueError if ``stated`` is not a whole number from 0, or if the bound is more
    than a tree of this size allows.
    """
    if stated is not None and not (isinstance(stated, Integral) and stated >= 0):
        raise ValueError(f"max_two_sided is {stated!r}. Pass a whole number, from 0.")
    tree, survival = joint.tree, joint.survival
    mask = censoring.may_be_two_sided(survival)
    if is_concrete(mask):
        if _most_in_a_row(joint, mask) > limits.MOST_FOR_CORNERS:
            # Before refusing, leave out the intervals that reach past the top of the support. They
            # are merely right-censored.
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
        possible = _most_in_a_row(joint, mask & ~joint.two_sided_by_value)
        if possible > limits.MOST_FOR_CORNERS and tree.dim > limits.MOST_COLUMNS_FOR_FRAILTIES:
            raise ValueError(_unknown_count_message(joint))
    count = most_two_sided(joint, mask) if stated is None else min(stated, tree.dim)
    limits.refuse_many_two_sided(tree, count)
    return count


def most_two_sided(joint: Joint, mask: Mask) -> int:
    """Return the most two-sided cells in any row, given a mask of those that censoring makes so.

    The count adds the columns, such as discrete ones, whose cells are two-sided without censoring.
    """
    return _most_in_a_row(joint, mask | joint.two_sided_by_value)


def columns_on_side(joint: Joint, survival: bool) -> int:
    """Return the number of columns whose ``survival`` setting has this value."""
    return _most_in_a_row(joint, np.equal(joint.survival, survival))


def _most_in_a_row(joint: Joint, mask: Mask) -> int:
    """Return the most true cells in any row of a concrete mask, broadcast over the columns."""
    return int(np.max(np.sum(mask | np.zeros(joint.tree.dim, bool), axis=-1), initial=0))


def _unknown_count_message(joint: Joint) -> str:
    """Return the message that asks for ``max_two_sided`` in a large tree with traced masks."""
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
