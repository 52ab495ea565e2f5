"""The Rosenblatt transform: each column's conditional CDF, given the columns before it.

Under the true model, the transformed values of a complete row are independent and uniform, so they
serve as residuals. Each one is a ratio of two likelihoods, which differ only in whether the current
column is bounded at its value.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_nac.censoring.masks import Cells
from numpyro_nac.jax_utils.eager import eager_jit, is_staged
from numpyro_nac.likelihood.joint import Joint, log_mass_and_failures
from numpyro_nac.margins.sides import by_side

# What a row provides: its cells, the points at which to take the CDFs, and the left-truncation
# points.
Known = tuple[Cells, ArrayLike, ArrayLike]


def rosenblatt(
    joint: Joint,
    cells: Cells,
    value: ArrayLike,
    floor: ArrayLike,
    shape: tuple[int, ...],
    most: int | None,
) -> tuple[Array, Array]:
    """Return each column's P(X <= value), given the earlier cells and that every X > ``floor``.

    Args:
        joint: The distribution of a complete row.
        cells: What is known of each cell. Each column is conditioned on the cells before it.
        value: The point at which to evaluate each column's conditional CDF.
        floor: Each cell's left-truncation point, or -inf.
        shape: The shape of the rows.
        most: The most two-sided cells in a row at any step, or None if there can be none.

    Returns:
        The probabilities, and the log mass of what each is conditioned on. Both have the shape
        ``(*shape, columns)``.
    """
    known = cells, value, floor
    if joint.margins.can_flatten or is_staged():
        return _residuals(joint, known, shape, most)
    # These margins cannot be the argument of a compiled program. A loop in JAX would close over
    # them, and so be compiled again on each call. A Python loop avoids that.
    each = [_residual(joint, known, shape, most, column) for column in range(joint.tree.dim)]
    return jax.tree.map(lambda *columns: jnp.stack(columns, -1), *each)


@eager_jit(2, 3)
def _residuals(
    joint: Joint, known: Known, shape: tuple[int, ...], most: int | None
) -> tuple[Array, Array]:
    """Compute ``rosenblatt``'s two results for all the columns, in one compiled loop."""
    each = lax.map(partial(_residual, joint, known, shape, most), jnp.arange(joint.tree.dim))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), each)


def _residual(
    joint: Joint, known: Known, shape: tuple[int, ...], most: int | None, column: int | Array
) -> tuple[Array, Array]:
    """Return one column's conditional CDF in each row, and the log mass of what is given."""
    log_tail, given = log_natural_tail(joint, known, shape, most, column)
    log_tail = jnp.minimum(log_tail, 0.0)
    return jnp.where(
        is_survival_column(joint, column), -jnp.expm1(log_tail), jnp.exp(log_tail)
    ), given


def is_survival_column(joint: Joint, column: int | Array) -> Array | bool:
    """Return whether this column, whose index may be traced, has ``survival=True``."""
    return joint.survival if isinstance(joint.survival, bool) else jnp.array(joint.survival)[column]


def log_natural_tail(
    joint: Joint, known: Known, shape: tuple[int, ...], most: int | None, column: int | Array
) -> tuple[Array, Array]:
    """Return the log of one column's conditional tail probability, on its natural side.

    The tail is P(X > value) if the column has ``survival=True``, and otherwise P(X <= value). A
    bound on that side does not make the cell two-sided, so it is the cheaper tail. It is
    conditional on the earlier cells, and on every column lying above its truncation point.

    The probability is the row's mass with that bound, over its mass without it. The second result
    is the log of this denominator. ``shape`` and ``most`` are as in ``rosenblatt``.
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
    given, bounded = log_mass_and_failures(joint, both, most, np.array(most or 0))[0]
    return bounded - given, given
