"""Clayton's family, and the edge by which it and its kin nest under others."""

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
    """psi(t) = (1 + t)^(-1/theta), for theta > 0. It has lower tail dependence.

    >>> float(Clayton(2.0).kendall_tau())
    0.5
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
        return jnp.divide(self.theta, self.theta + 2)

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.exp2(-1 / self.theta), jnp.zeros_like(self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        return 2 * tau / (1 - tau)

    def mixed_edge(self, parent: Generator) -> MixedEdge:
        return edge_to_clayton(parent, self.theta, [])

    def hazard_links(self) -> list[Link]:
        return [Shifted(-jnp.log(self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        return [shifted_power(*ratio(parent.theta, self.theta))]

    def sum_leaves(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> tuple[NodeValues, RowValues]:
        # t = expm1(power), for power = -theta log u. The sum is scaled by its largest term, which
        # needs no logarithm for each leaf. |dt/du| = theta e^power / u.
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


Clayton.nests_under = (AMH, Clayton)  # the second is for a subclass, as parent or as child


def edge_to_clayton(parent: Any, theta: Array, inner: list[Link]) -> MixedEdge:
    """The edge to psi(t) = (1 + inner(t))^(-1/theta), from a parent that is AMH or Clayton."""
    if not isinstance(parent, AMH):
        text = "the child's theta must be at least its parent's"
        links = [*inner, shifted_power(*ratio(parent.theta, theta))]
        return MixedEdge(links, Requirement(parent.theta <= theta, text))
    # AMH's psi^-1(1 / (1 + t)) = log(1 + (1 - theta) t), so it acts as a Clayton parent at 1.
    one, outer = jnp.ones_like(parent.theta), Shifted(0.0, log_scale=-jnp.log1p(-parent.theta))
    links = [*inner, shifted_power(*ratio(one, theta)), outer]
    return MixedEdge(
        links, Requirement(one <= theta, "the child's theta must be at least 1 under AMH")
    )
