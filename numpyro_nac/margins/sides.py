"""The ``survival`` argument, which says which *side* of each margin the copula joins.

In a column with ``survival``, a cell's level u is the survival function P(X > x). In any other
column it is the CDF.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.arrays.labels import refuse_reordered_table
from numpyro_nac.jax_utils.concrete import is_concrete, where
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.tree import Tree, is_ordered, one_each

Survival: TypeAlias = bool | tuple[bool, ...]
"""The checked argument: one bool if all the columns agree, and otherwise one for each column."""
SurvivalArgument: TypeAlias = bool | Sequence[bool] | np.ndarray | Mapping[Any, bool]


def read_survival(given: SurvivalArgument, tree: Tree) -> Survival:
    """Check the user's ``survival`` argument against the tree, and convert it to ``Survival``.

    It may be one bool, a sequence in column order, or a mapping by name in which an absent column
    is false.
    """
    if isinstance(given, bool | np.bool_):
        return bool(given)
    if not is_concrete(given):
        raise TypeError("survival is traced, but it shapes the program. Pass plain booleans.")
    flags: list[Any] = [given]
    if isinstance(given, Mapping):
        named = dict.fromkeys(tree.columns, False) | dict(given)
        flags = one_each(named, tree.columns, "survival", "column")
    elif is_ordered(given) and not isinstance(given, str):
        refuse_reordered_table(given, tree.columns, "survival")
        flags = list(np.asarray(given) if hasattr(given, "__array__") else given)
    # 0 and 1 are refused, since the user might mean them as the indices of columns.
    if not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise TypeError(
            f"survival is {given!r:.80}. Pass True or False: one for all columns, a sequence in "
            "column order, or a mapping by column name."
        )
    each = tuple(map(bool, one_each(flags, tree.columns, "survival", "column")))
    return each[0] if len(set(each)) == 1 else each


def by_side(survival: Survival, if_survival: Any, otherwise: Any) -> Any:
    """Select ``if_survival`` in the columns with ``survival``, and ``otherwise`` in the rest.

    If all the columns agree, the chosen argument is returned as it is, at no cost.
    """
    if isinstance(survival, bool):
        return if_survival if survival else otherwise
    return where(np.array(survival), if_survival, otherwise)


def complement_unless(loglog_u: Array, is_kept: np.ndarray | bool) -> Array:
    """Convert log(-log u) to log(-log(1 - u)), except where ``is_kept`` is true.

    This moves a level from the survival function to the CDF, or back.
    """
    is_end = jnp.isinf(loglog_u)  # u is 0 or 1, where the derivative would be NaN
    other = Level.from_loglog(jnp.where(is_kept | is_end, 0.0, loglog_u)).complement().loglog
    return jnp.where(is_kept, loglog_u, jnp.where(is_end, -loglog_u, other))


def are_opposite(survival: Survival, dim: int) -> np.ndarray:
    """Return a matrix that says, for each pair of columns, whether just one has ``survival``."""
    sides = np.broadcast_to(survival, dim)
    return sides[:, None] != sides
