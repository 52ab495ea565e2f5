"""Nelsen's family 12: Clayton's at theta = 1, of a power of t."""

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
    """psi(t) = 1 / (1 + t^(1/theta)), for theta >= 1. It has dependence in both tails."""

    arg_constraints = {"theta": constraints.greater_than_eq(1.0)}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)
    tau_range = Range(1 / 3, 1.0, includes_low=True)
    has_lower_tail = has_upper_tail = True
    nests_under = (AMH, Clayton)
    prior_scales = {"theta": 1.0}

    def kendall_tau(self) -> Array:
        return 1 - jnp.divide(2, 3 * self.theta)

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.exp2(-1 / self.theta), 2 - jnp.exp2(1 / self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        return 1 + (3 * tau - 1) / (3 * (1 - tau))

    def mixed_edge(self, parent: Generator) -> MixedEdge:
        links, (holds, _) = edge_to_clayton(
            parent, jnp.ones_like(self.theta), self.hazard_links()[:1]
        )
        return MixedEdge(links, Requirement(holds, "a parent of Nelsen12 needs theta <= 1"))

    def hazard_links(self) -> list[Link]:
        return [Power(*ratio(1.0, self.theta)), Shifted(0.0)]

    def edge_links(self, parent: Self) -> list[Link]:
        return [Power(*ratio(parent.theta, self.theta))]
