"""Loop over pytrees so that those with the same structure are compiled once."""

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
    """``carry, result = step(carry, item, index)`` for each item, in any order.

    Outside ``jit`` it is a plain loop, whose steps have their own compiled programs.
    """
    results: list[Array | None] = [None] * len(items)
    groups = _group(items) if can_flatten and is_staged() else [[i] for i in range(len(items))]
    for group in groups:
        if len(group) == 1:
            carry, results[group[0]] = step(carry, items[group[0]], group[0])
            continue
        carry, stacked = _scan_alike(step, carry, [items[i] for i in group], np.array(group))
        for position, index in enumerate(group):
            results[index] = None if stacked is None else stacked[position]
    return carry, results


def _group(items: Sequence[object]) -> list[list[int]]:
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


def _scan_alike(
    step: Callable[[C, T, ArrayLike], tuple[C, Array | None]],
    carry: C,
    items: list[T],
    indices: np.ndarray,
) -> tuple[C, Array | None]:
    """What the items share stays outside the loop, so that concrete masks remain so."""
    first, structure = jax.tree.flatten(items[0])
    by_leaf = zip(*map(jax.tree.leaves, items), strict=True)
    own = {i: jnp.stack(leaves) for i, leaves in enumerate(by_leaf) if not _are_same(leaves)}

    def of_item(carry: C, given: tuple[dict[int, Array], Array]) -> tuple[C, Array | None]:
        leaves = [given[0].get(i, shared) for i, shared in enumerate(first)]
        return step(carry, jax.tree.unflatten(structure, leaves), given[1])

    return lax.scan(of_item, carry, (own, jnp.asarray(indices)))


def _are_same(leaves: Sequence[Any]) -> bool:
    first = leaves[0]
    return all(
        leaf is first or (is_concrete(leaf, first) and np.array_equal(leaf, first, equal_nan=True))
        for leaf in leaves
    )
