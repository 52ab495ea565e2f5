"""Which tail of each margin the copula joins: the survival function, or the CDF."""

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
"""One bool if all columns agree, and otherwise one for each."""
SurvivalArgument: TypeAlias = bool | Sequence[bool] | np.ndarray | Mapping[Any, bool]


def read_survival(given: SurvivalArgument, tree: Tree) -> Survival:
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
    # 0 and 1 are refused, since they might be meant as the columns to turn.
    if not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise TypeError(
            f"survival is {given!r:.80}. Pass True or False: one for all columns, a sequence in "
            "column order, or a mapping by column name."
        )
    each = tuple(map(bool, one_each(flags, tree.columns, "survival", "column")))
    return each[0] if len(set(each)) == 1 else each


def by_side(survival: Survival, if_survival: Any, otherwise: Any) -> Any:
    """A choice for each column, which costs nothing if they all agree."""
    if isinstance(survival, bool):
        return if_survival if survival else otherwise
    return where(np.array(survival), if_survival, otherwise)


def complement_unless(loglog_u: Array, is_kept: np.ndarray | bool) -> Array:
    """log(-log u) in the columns that are kept, and the same of 1 - u in the others."""
    is_end = jnp.isinf(loglog_u)  # u is 0 or 1, where the derivative would be NaN
    other = Level.from_loglog(jnp.where(is_kept | is_end, 0.0, loglog_u)).complement().loglog
    return jnp.where(is_kept, loglog_u, jnp.where(is_end, -loglog_u, other))


def are_opposite(survival: Survival, dim: int) -> np.ndarray:
    """For each pair of columns, whether just one of them is turned."""
    sides = np.broadcast_to(survival, dim)
    return sides[:, None] != sides
