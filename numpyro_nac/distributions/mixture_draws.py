"""Give the rows that picked a mixture's component their draws from it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.jax_utils.concrete import is_concrete


def fill_in_blocks(
    rows: Array,
    is_picked: Array,
    draw: Callable[[Array, tuple[int, ...]], Array],
    key: Array,
    size: int,
) -> Array:
    """``rows``, with those that are picked replaced by the rows of ``draw(key, (size,))``.

    It draws as many blocks as it needs. They have one size, so ``draw`` is compiled once.
    """
    turn = jnp.cumsum(is_picked).reshape(is_picked.shape) - 1
    num_blocks = (is_picked.sum() + size - 1) // size

    def add(block: Array | int, rows: Array) -> Array:
        draws = draw(jax.random.fold_in(key, block), (size,))
        is_served = is_picked & (turn // size == block)
        return jnp.where(is_served[..., None], draws[turn % size], rows)

    if not is_concrete(num_blocks):
        return lax.fori_loop(0, num_blocks, add, rows)
    for block in range(int(num_blocks)):  # a JAX loop would compile ``draw`` anew
        rows = add(block, rows)
    return rows
