"""Draw from a mixture: pick a component for each row, and then draw the row from it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.joint_distribution import draw_or_nan
from numpyro_nac.distributions.mixture_likelihood import MixtureLikelihood
from numpyro_nac.distributions.mixture_weights import pick
from numpyro_nac.distributions.nested import NestedArchimedean
from numpyro_nac.jax_utils.concrete import is_concrete
from numpyro_nac.jax_utils.grouped_scan import scan_by_structure


def sample_seen(key: Array, mixture: MixtureLikelihood, shape: tuple[int, ...]) -> Array:
    """Draw complete rows of this shape, above their entry if there is one."""
    return _draw(key, mixture, mixture.weights_if_seen(), shape, None)


def sample_given(
    key: Array, mixture: MixtureLikelihood, value: Array, shape: tuple[int, ...]
) -> Array:
    """Draw rows of this shape that agree with ``value`` and its masks."""
    draws = _draw(key, mixture, mixture.weights_given(value), shape, value)
    return jnp.where(draws == value, value, draws)  # an observed cell keeps its gradient


def _draw(
    key: Array,
    mixture: MixtureLikelihood,
    probabilities: Array,
    shape: tuple[int, ...],
    value: Array | None,
) -> Array:
    """Pick each row's component with these probabilities, and draw it, given ``value`` if any."""
    choice_key, key = jax.random.split(key)
    choice, components = pick(choice_key, probabilities, shape), mixture.components
    rows_differ = value is not None or any(map(copies.full_shape, components))
    block_size = -(-choice.size // len(components))

    def step(kept: Array, component: NestedArchimedean, index: ArrayLike) -> tuple[Array, None]:
        """Fill in the rows that picked this component."""

        def draw(key: Array, shape: tuple[int, ...]) -> Array:
            return lax.stop_gradient(draw_or_nan(component, key, shape, value))

        own_key, is_picked = jax.random.fold_in(key, index), choice == index
        if rows_differ or not block_size:  # then no row can take another's draw
            return jnp.where(is_picked[..., None], draw(own_key, shape), kept), None
        return _fill_in_blocks(kept, is_picked, draw, own_key, block_size), None

    blank = jnp.full((*shape, mixture.dim), jnp.nan, float)
    return scan_by_structure(step, blank, components, mixture.can_flatten)[0]


def _fill_in_blocks(
    rows: Array,
    is_picked: Array,
    draw: Callable[[Array, tuple[int, ...]], Array],
    key: Array,
    size: int,
) -> Array:
    """Replace the rows that picked a component by fresh draws from it, and return all the rows.

    The number of such rows is random, but a compiled program needs a fixed shape. So this calls
    ``draw(key, (size,))`` as many times as it takes, and ``draw`` is compiled once.
    """
    turn = jnp.cumsum(is_picked).reshape(is_picked.shape) - 1
    num_blocks = (is_picked.sum() + size - 1) // size

    def add(block: Array | int, rows: Array) -> Array:
        """Draw one block, and hand its rows to the picked rows whose turn falls in it."""
        draws = draw(jax.random.fold_in(key, block), (size,))
        is_served = is_picked & (turn // size == block)
        return jnp.where(is_served[..., None], draws[turn % size], rows)

    if not is_concrete(num_blocks):
        return lax.fori_loop(0, num_blocks, add, rows)
    for block in range(int(num_blocks)):  # a JAX loop would compile ``draw`` anew
        rows = add(block, rows)
    return rows
