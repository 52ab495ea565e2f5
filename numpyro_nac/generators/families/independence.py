"""The generator e^-t, under which columns are independent."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from numpyro_nac.generators.links import ChainFamily, Link
from numpyro_nac.kernel.contraction import MOST_DEGREE


class Independence(ChainFamily):
    """The independence copula, with the generator ``psi(t) = e^-t``. It has no parameters.

    Use it as a baseline to compare other families with. As a parent, it makes its children
    independent of each other, and any family that nests may be its child.

    Args:
        validate_args: Accepted as for the other families. There is nothing to check.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.Independence().psi(1.0):.4f}")
        0.3679
    """

    is_independence = True
    has_lower_tail = has_upper_tail = False
    most_columns_as_root = MOST_DEGREE

    def kendall_tau(self) -> Array:
        """Return Kendall's tau, which is 0.

        Returns:
            A scalar array.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.Independence().kendall_tau():.4f}")
            0.0000
        """
        return jnp.zeros(())

    def hazard_links(self) -> list[Link]:
        """Return no links, since the hazard is t itself."""
        return []

    def edge_links(self, parent: Self) -> list[Link]:
        """Return no links, since the edge between two independence nodes is the identity."""
        return []
