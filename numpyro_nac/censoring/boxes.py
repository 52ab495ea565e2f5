"""The bounds of a row's cells on the generator's scale, t = psi^-1(u).

Together, the cells of a row mark out a box in t. The modules in ``likelihood/intervals`` compute
the probability of that box, and the samplers draw points inside it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from numpyro_nac.numerics.logspace import log_add


class Boxes(NamedTuple):
    """The box in t that each row occupies. Every field has the shape (rows, columns).

    An observed cell lies at t, a two-sided cell between t and t + width, and any other cell above
    t.

    Attributes:
        log_t: The log of t at the cell's near end. It is -inf if the cell has no near bound, as
            when it is missing.
        log_width: The log of a two-sided cell's width in t. In other cells it is a placeholder.
        observed: Whether the cell's value is known exactly.
        two_sided: Whether the cell also has a far end.
    """

    log_t: Array
    log_width: Array
    observed: Array
    two_sided: Array

    def at(self, fraction: Array | float) -> Array:
        """Return log(t + fraction * width), a point inside each cell, for a positive fraction."""
        return log_add(self.log_t, self.log_width + jnp.log(fraction))

    @property
    def rank(self) -> Array:
        """The number of each two-sided cell among the two-sided cells of its row, from 0."""
        return jnp.maximum(jnp.cumsum(self.two_sided, axis=-1) - 1, 0)


def most_error(dtype: DTypeLike) -> float:
    """Return the largest estimated error that a row's log probability may have in this dtype.

    Callers treat a row with a larger error as one that cannot be computed.
    """
    return 1e-4 if dtype == jnp.float64 else 1e-2
