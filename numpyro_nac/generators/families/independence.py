"""The generator of independent columns."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from numpyro_nac.generators.links import ChainFamily, Link
from numpyro_nac.kernel.contraction import MOST_DEGREE


class Independence(ChainFamily):
    """psi(t) = e^-t. As a parent, it makes its children independent of each other."""

    is_independence = True
    has_lower_tail = has_upper_tail = False
    most_columns_as_root = MOST_DEGREE

    def kendall_tau(self) -> Array:
        return jnp.zeros(())

    def hazard_links(self) -> list[Link]:
        return []

    def edge_links(self, parent: Self) -> list[Link]:
        return []
