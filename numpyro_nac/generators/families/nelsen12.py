"""Nelsen's family 12, which is Clayton's generator at theta = 1 applied to a power of t."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.families.amh import AMH
from numpyro_nac.generators.families.clayton import Clayton, edge_to_clayton
from numpyro_nac.generators.family import OneParameterFamily, Range, ratio
from numpyro_nac.generators.links import ChainFamily, Link, MixedEdge, Power, Shifted
from numpyro_nac.generators.protocol import Requirement


class Nelsen12(ChainFamily, OneParameterFamily):
    """Nelsen's family 12, which has dependence in both tails and only one parameter.

    Its generator is ``psi(t) = 1 / (1 + t^(1/theta))``. Kendall's tau is at least 1/3, so it cannot
    describe weak dependence. In a tree, a child's theta must be at least its parent's.

    Args:
        theta: The strength of dependence, which must be at least 1. For a whole tree, its last axis
            runs over the nodes.
        validate_args: Pass ``False`` to skip the check of ``theta``.

    Raises:
        ValueError: If ``theta`` is concrete and out of range.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.Nelsen12(2.0).psi(9.0):.4f}")
        0.2500
    """

    arg_constraints = {"theta": constraints.greater_than_eq(1.0)}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)
    tau_range = Range(1 / 3, 1.0, includes_low=True)
    has_lower_tail = has_upper_tail = True
    nests_under = (AMH, Clayton)
    prior_scales = {"theta": 1.0}

    def kendall_tau(self) -> Array:
        """Compute Kendall's tau, which is ``1 - 2 / (3 theta)``.

        Returns:
            An array of shape ``batch_shape``.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.Nelsen12(2.0).kendall_tau():.4f}")
            0.6667
        """
        return 1 - jnp.divide(2, 3 * self.theta)

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute the coefficients of lower and upper tail dependence.

        Returns:
            The pair ``(lower, upper)``, which is ``2^(-1/theta)`` and ``2 - 2^(1/theta)``.

        Example:
            >>> import numpyro_nac as nac
            >>> lower, upper = nac.Nelsen12(2.0).tail_dependence()
            >>> print(f"{lower:.4f} {upper:.4f}")
            0.7071 0.5858
        """
        return jnp.exp2(-1 / self.theta), 2 - jnp.exp2(1 / self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        """Return the theta that gives this Kendall's tau, in closed form."""
        return 1 + (3 * tau - 1) / (3 * (1 - tau))

    def mixed_edge(self, parent: Generator) -> MixedEdge:
        """Return the edge from any AMH parent, or from a Clayton parent with theta <= 1."""
        links, (holds, _) = edge_to_clayton(
            parent, jnp.ones_like(self.theta), self.hazard_links()[:1]
        )
        return MixedEdge(links, Requirement(holds, "a parent of Nelsen12 needs theta <= 1"))

    def hazard_links(self) -> list[Link]:
        """Return the links of the hazard log(1 + t^(1/theta))."""
        return [Power(*ratio(1.0, self.theta)), Shifted(0.0)]

    def edge_links(self, parent: Self) -> list[Link]:
        """Return the one link of the edge, t^(parent.theta / theta)."""
        return [Power(*ratio(parent.theta, self.theta))]
