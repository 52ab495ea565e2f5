"""Clayton's family, and the edge that nests it, BB1 or Nelsen12 under another family."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.families.amh import AMH
from numpyro_nac.generators.family import OneParameterFamily, Range, ratio
from numpyro_nac.generators.links import ChainFamily, Link, MixedEdge, Shifted, shifted_power
from numpyro_nac.generators.protocol import Requirement
from numpyro_nac.kernel.layout import Segments
from numpyro_nac.kernel.shapes import LeafValues, NodeValues, RowValues
from numpyro_nac.numerics.logspace import Level, expm1


class Clayton(ChainFamily, OneParameterFamily):
    """Clayton's family, in which small values occur together: it has lower tail dependence.

    Its generator is ``psi(t) = (1 + t)^(-1/theta)``, and it tends to independence as theta falls to
    0. With ``survival=True`` it is the copula of a shared gamma frailty, and ties late events
    together. In a tree, a child's theta must be at least its parent's.

    Args:
        theta: The strength of dependence, which must be positive. For a whole tree, its last axis
            runs over the nodes.
        validate_args: Pass ``False`` to skip the check of ``theta``.

    Raises:
        ValueError: If ``theta`` is concrete and out of range.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.Clayton.from_tau(0.5).theta:.4f}")
        2.0000
    """

    arg_constraints = {"theta": constraints.positive}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(0.0)
    tau_range = Range(0.0, 1.0)
    uses_relative_t = True
    has_lower_tail, has_upper_tail = True, False
    prior_scales = {"theta": 2.0}
    # Past MOST_DEGREE columns the root is integrated over its gamma frailty; see kernel.quadrature.
    most_columns_as_root = 20_000

    def kendall_tau(self) -> Array:
        """Compute Kendall's tau, which is ``theta / (theta + 2)``.

        Returns:
            An array of shape ``batch_shape``.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.Clayton(2.0).kendall_tau():.4f}")
            0.5000
        """
        return jnp.divide(self.theta, self.theta + 2)

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute the coefficients of lower and upper tail dependence.

        Returns:
            The pair ``(lower, upper)``, which is ``2^(-1/theta)`` and 0.

        Example:
            >>> import numpyro_nac as nac
            >>> lower, upper = nac.Clayton(2.0).tail_dependence()
            >>> print(f"{lower:.4f} {upper:.4f}")
            0.7071 0.0000
        """
        return jnp.exp2(-1 / self.theta), jnp.zeros_like(self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        """Return the theta that gives this Kendall's tau, in closed form."""
        return 2 * tau / (1 - tau)

    def mixed_edge(self, parent: Generator) -> MixedEdge:
        """Return the edge from a parent that is AMH, or another subclass of Clayton."""
        return edge_to_clayton(parent, self.theta, [])

    def hazard_links(self) -> list[Link]:
        """Return the one link of the hazard, log(1 + t) / theta."""
        return [Shifted(-jnp.log(self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        """Return the one link of the edge, (1 + t)^(parent.theta / theta) - 1."""
        return [shifted_power(*ratio(parent.theta, self.theta))]

    def sum_leaves(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> tuple[NodeValues, RowValues]:
        """Compute ``ExactFamily.sum_leaves`` in relative units, with no logarithm for each leaf."""
        # With power = -theta log u, t = expm1(power) and |dt/du| = theta e^power / u. Each node's
        # sum is scaled by its largest e^power, so that it cannot overflow.
        hazard = -level.log
        power = leaves.spread(self.theta) * hazard
        top = jnp.maximum(leaves.max(power), 0.0)
        offset = power - leaves.spread(top)
        total = leaves.sum(expm1(offset) - leaves.spread(expm1(-top)))
        # psi is smooth at 0, so a floor far below theta costs no digits and keeps the log finite.
        floor = lax.stop_gradient(jnp.minimum(self.theta, 1)) * jnp.finfo(top.dtype).eps ** 2
        log_total = jnp.log(jnp.maximum(total, floor + jnp.finfo(top.dtype).tiny))
        log_jacobian = jnp.sum(jnp.where(observed, offset + hazard, 0.0), axis=0)
        log_jacobian += jnp.sum(count * (jnp.log(self.theta) - log_total), axis=0)
        return top + log_total, log_jacobian


# Clayton lists itself so that the edge between it and a user's subclass keeps its closed form.
Clayton.nests_under = (AMH, Clayton)


def edge_to_clayton(parent: Any, theta: Array, inner: list[Link]) -> MixedEdge:
    """Return the edge from an AMH or Clayton parent to a child that is built on Clayton's psi.

    The child's generator is psi(t) = (1 + inner(t))^(-1/theta), for the chain of links ``inner``.
    That covers Clayton, whose chain is empty, and BB1 and Nelsen12, whose chain is a power.
    """
    if not isinstance(parent, AMH):
        text = "the child's theta must be at least its parent's"
        links = [*inner, shifted_power(*ratio(parent.theta, theta))]
        return MixedEdge(links, Requirement(parent.theta <= theta, text))
    # AMH's inverse at 1 / (1 + t) is log(1 + (1 - parent.theta) t). So the edge is the one from a
    # Clayton parent with theta = 1, followed by that logarithm.
    one, outer = jnp.ones_like(parent.theta), Shifted(0.0, log_scale=-jnp.log1p(-parent.theta))
    links = [*inner, shifted_power(*ratio(one, theta)), outer]
    return MixedEdge(
        links, Requirement(one <= theta, "the child's theta must be at least 1 under AMH")
    )
