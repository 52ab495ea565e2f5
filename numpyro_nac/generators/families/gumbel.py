"""Gumbel's family."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_nac.generators.base import fill_absent_levels
from numpyro_nac.generators.family import OneParameterFamily, Range, ratio
from numpyro_nac.generators.links import ChainFamily, Link, Power
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.kernel.layout import Segments
from numpyro_nac.kernel.shapes import LeafValues, NodeValues, RowValues
from numpyro_nac.numerics.logspace import Level


class Gumbel(ChainFamily, OneParameterFamily):
    """psi(t) = exp(-t^(1/theta)), for theta >= 1. It has upper tail dependence.

    >>> float(Gumbel.from_tau(0.5).theta)
    2.0
    """

    arg_constraints = {"theta": constraints.greater_than_eq(1.0)}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)
    tau_range = Range(0.0, 1.0, includes_low=True)
    uses_relative_t = True
    has_lower_tail, has_upper_tail = False, True
    most_columns_as_root = MOST_DEGREE
    prior_scales = {"theta": 1.0}

    def kendall_tau(self) -> Array:
        return jnp.divide(self.theta - 1, self.theta)

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.zeros_like(self.theta), 2 - jnp.exp2(1 / self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        return 1 / (1 - tau)

    def hazard_links(self) -> list[Link]:
        return [Power(*ratio(1.0, self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        return [Power(*ratio(parent.theta, self.theta))]

    def sum_leaves(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> tuple[NodeValues, RowValues]:
        # t = (-log u)^theta, and |dt/du| = theta t / (-u log u).
        present, (log_u, loglog_u) = level.loglog != -jnp.inf, fill_absent_levels(level)
        log_t = jnp.where(present, leaves.spread(self.theta) * loglog_u, -jnp.inf)
        top, offset, log_total = leaves.log_sum_parts(log_t)
        log_jacobian = jnp.sum(jnp.where(observed, offset - loglog_u - log_u, 0.0), axis=0)
        log_jacobian += jnp.sum(count * (jnp.log(self.theta) - log_total), axis=0)
        return top + log_total, log_jacobian
