"""Loop over a list of pytrees so that those with the same structure are compiled only once.

A Python loop under ``jit`` repeats its body in the program for every item, such as each component
of a mixture. Here, items with the same structure and shapes are stacked and go through one
``lax.scan``.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_nac.jax_utils.concrete import is_concrete
from numpyro_nac.jax_utils.eager import is_staged

C = TypeVar("C")
T = TypeVar("T")


def scan_by_structure(
    step: Callable[[C, T, ArrayLike], tuple[C, Array | None]],
    carry: C,
    items: Sequence[T],
    can_flatten: bool,
) -> tuple[C, list[Array | None]]:
    """Run ``carry, result = step(carry, item, index)`` on each item; return the carry and results.

    The results are in the items' order, but the steps may run in any order. Items are stacked only
    if ``can_flatten`` says that they survive being flattened as pytrees. Outside ``jit`` this is a
    plain loop, since each step then has compiled programs of its own.
    """
    results: list[Array | None] = [None] * len(items)
    groups = (
        _group_by_structure(items)
        if can_flatten and is_staged()
        else [[i] for i in range(len(items))]
    )
    for group in groups:
        if len(group) == 1:
            carry, results[group[0]] = step(carry, items[group[0]], group[0])
            continue
        carry, stacked = _scan_group(step, carry, [items[i] for i in group], np.array(group))
        for position, index in enumerate(group):
            results[index] = None if stacked is None else stacked[position]
    return carry, results


def _group_by_structure(items: Sequence[object]) -> list[list[int]]:
    """Return the items' indices, in groups of the same pytree structure, shapes and dtypes."""
    kinds: list[object] = []
    groups: list[list[int]] = []
    for index, item in enumerate(items):
        leaves, structure = jax.tree.flatten(item)
        kind = structure, [(np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]
        if kind not in kinds:
            kinds.append(kind)
            groups.append([])
        groups[kinds.index(kind)].append(index)
    return groups


def _scan_group(
    step: Callable[[C, T, ArrayLike], tuple[C, Array | None]],
    carry: C,
    items: list[T],
    indices: np.ndarray,
) -> tuple[C, Array | None]:
    """Run ``step`` over items of one structure by ``lax.scan``, and return what that does.

    A leaf that is the same in all the items is not stacked, so that a concrete mask stays concrete.
    """
    first, structure = jax.tree.flatten(items[0])
    by_leaf = zip(*map(jax.tree.leaves, items), strict=True)
    own = {i: jnp.stack(leaves) for i, leaves in enumerate(by_leaf) if not _are_same(leaves)}

    def of_item(carry: C, given: tuple[dict[int, Array], Array]) -> tuple[C, Array | None]:
        leaves = [given[0].get(i, shared) for i, shared in enumerate(first)]
        return step(carry, jax.tree.unflatten(structure, leaves), given[1])

    return lax.scan(of_item, carry, (own, jnp.asarray(indices)))


def _are_same(leaves: Sequence[Any]) -> bool:
    """Return whether these leaves are known to be equal: one object, or concrete and equal."""
    first = leaves[0]
    return all(
        leaf is first or (is_concrete(leaf, first) and np.array_equal(leaf, first, equal_nan=True))
        for leaf in leaves
    )
