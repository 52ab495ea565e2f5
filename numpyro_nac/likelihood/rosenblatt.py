"""The Rosenblatt transform."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_nac.censoring.masks import Cells
from numpyro_nac.jax_utils.eager import eager_jit, is_staged
from numpyro_nac.likelihood.joint import Joint, log_mass_and_lost
from numpyro_nac.margins.sides import by_side

# The cells, their values, and their left-truncation points.
Known = tuple[Cells, ArrayLike, ArrayLike]


def rosenblatt(
    joint: Joint,
    cells: Cells,
    value: ArrayLike,
    floor: ArrayLike,
    shape: tuple[int, ...],
    most: int | None,
) -> tuple[Array, Array]:
    """Each column's P(X <= value), given the cells before it, and every X above ``floor``.

    The second result is the log mass of what is given.
    """
    known = cells, value, floor
    if joint.margins.can_flatten or is_staged():
        return _residuals(joint, known, shape, most)
    # A loop in JAX would close over the margins, and so be compiled again on each call.
    each = [_residual(joint, known, shape, most, column) for column in range(joint.tree.dim)]
    return jax.tree.map(lambda *columns: jnp.stack(columns, -1), *each)


@eager_jit(2, 3)
def _residuals(
    joint: Joint, known: Known, shape: tuple[int, ...], most: int | None
) -> tuple[Array, Array]:
    each = lax.map(partial(_residual, joint, known, shape, most), jnp.arange(joint.tree.dim))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), each)


def _residual(
    joint: Joint, known: Known, shape: tuple[int, ...], most: int | None, column: int | Array
) -> tuple[Array, Array]:
    log_tail, given = log_natural_tail(joint, known, shape, most, column)
    log_tail = jnp.minimum(log_tail, 0.0)
    return jnp.where(
        is_survival_column(joint, column), -jnp.expm1(log_tail), jnp.exp(log_tail)
    ), given


def is_survival_column(joint: Joint, column: int | Array) -> Array | bool:
    """The column's own ``survival``."""
    return joint.survival if isinstance(joint.survival, bool) else jnp.array(joint.survival)[column]


def log_natural_tail(
    joint: Joint, known: Known, shape: tuple[int, ...], most: int | None, column: int | Array
) -> tuple[Array, Array]:
    """The column's conditional log P(X > value) if it is turned, and else log P(X <= value).

    That is a ratio of two masses: with the column bounded on the copula's natural side, where it
    adds no corners, and without. The second result is the latter.
    """
    (cells, value, floor), dim = known, joint.tree.dim
    is_known, is_current = np.arange(dim) < column, np.arange(dim) == column
    lower = jnp.where(is_known, cells.lower, floor)
    upper = jnp.where(is_known, cells.upper, jnp.inf)
    raised = jnp.where(is_current & ~jnp.less(value, lower), value, lower)
    lowered = jnp.where(is_current, value, upper)
    bounds = (
        (lower, by_side(joint.survival, raised, lower)),
        (upper, by_side(joint.survival, upper, lowered)),
    )
    lower, upper = (jnp.stack([jnp.broadcast_to(x, (*shape, dim)) for x in p]) for p in bounds)
    both = Cells(lower, upper, cells.observed & is_known)
    given, bounded = log_mass_and_lost(joint, both, most, np.array(most or 0))[0]
    return bounded - given, given
