"""A row's cells as a box in t, and the error that its mass may have."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from numpyro_nac.numerics.logspace import log_add


class Boxes(NamedTuple):
    """Arrays of (rows, columns). A two-sided cell runs from t to t + width."""

    log_t: Array
    log_width: Array
    observed: Array
    two_sided: Array

    def at(self, fraction: Array | float) -> Array:
        """log t at a positive fraction of each cell's width."""
        return log_add(self.log_t, self.log_width + jnp.log(fraction))

    @property
    def rank(self) -> Array:
        """Each two-sided cell's position among its row's."""
        return jnp.maximum(jnp.cumsum(self.two_sided, axis=-1) - 1, 0)


def most_error(dtype: DTypeLike) -> float:
    """The estimated error in a log mass beyond which its row is given up."""
    return 1e-4 if dtype == jnp.float64 else 1e-2
