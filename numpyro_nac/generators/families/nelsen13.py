"""Nelsen's family 13, whose hazard and edges are each a single link."""

from typing import Self

from numpyro.distributions import constraints

from numpyro_nac.generators.family import OneParameterFamily, Range, ratio
from numpyro_nac.generators.links import ChainFamily, Link, shifted_power
from numpyro_nac.kernel.contraction import MOST_DEGREE


class Nelsen13(ChainFamily, OneParameterFamily):
    """Nelsen's family 13, which has no tail dependence and reaches any positive tau.

    Its generator is ``psi(t) = exp(1 - (1 + t)^(1/theta))``, and it is independence at theta = 1.
    In a tree, a child's theta must be at least its parent's.

    Args:
        theta: The strength of dependence, which must be at least 1. A flat pair also takes 0 <
            theta < 1, for negative dependence. For a whole tree, its last axis runs over the nodes.
        validate_args: Pass ``False`` to skip the check of ``theta``.

    Raises:
        ValueError: If ``theta`` is concrete and out of range.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.Nelsen13(2.0).psi(3.0):.4f}")
        0.3679
    """

    arg_constraints = {"theta": constraints.positive}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)
    pair_range = Range(0.0)
    has_lower_tail = has_upper_tail = False
    most_columns_as_root = MOST_DEGREE

    # The lower end is -e^2 E_1(2), the limit as theta falls to 0.
    tau_range = Range(-0.361328, 1.0)

    def hazard_links(self) -> list[Link]:
        """Return the one link of the hazard, (1 + t)^(1/theta) - 1."""
        return [shifted_power(*ratio(1.0, self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        """Return the one link of the edge, (1 + t)^(parent.theta / theta) - 1."""
        return [shifted_power(*ratio(parent.theta, self.theta))]
