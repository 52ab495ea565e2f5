"""Gumbel's family, whose hazard and edges are powers of t."""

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
    """Gumbel's family, in which large values occur together: it has upper tail dependence.

    Its generator is ``psi(t) = exp(-t^(1/theta))``, and it is independence at theta = 1. With
    ``survival=True`` it ties early events together. In a tree, a child's theta must be at least its
    parent's.

    Args:
        theta: The strength of dependence, which must be at least 1. For a whole tree, its last axis
            runs over the nodes.
        validate_args: Pass ``False`` to skip the check of ``theta``.

    Raises:
        ValueError: If ``theta`` is concrete and out of range.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.Gumbel.from_tau(0.5).theta:.4f}")
        2.0000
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
        """Compute Kendall's tau, which is ``1 - 1 / theta``.

        Returns:
            An array of shape ``batch_shape``.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.Gumbel(4.0).kendall_tau():.4f}")
            0.7500
        """
        return jnp.divide(self.theta - 1, self.theta)

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute the coefficients of lower and upper tail dependence.

        Returns:
            The pair ``(lower, upper)``, which is 0 and ``2 - 2^(1/theta)``.

        Example:
            >>> import numpyro_nac as nac
            >>> lower, upper = nac.Gumbel(2.0).tail_dependence()
            >>> print(f"{lower:.4f} {upper:.4f}")
            0.0000 0.5858
        """
        return jnp.zeros_like(self.theta), 2 - jnp.exp2(1 / self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        """Return the theta that gives this Kendall's tau, in closed form."""
        return 1 / (1 - tau)

    def hazard_links(self) -> list[Link]:
        """Return the one link of the hazard, t^(1/theta)."""
        return [Power(*ratio(1.0, self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        """Return the one link of the edge, t^(parent.theta / theta)."""
        return [Power(*ratio(parent.theta, self.theta))]

    def sum_leaves(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> tuple[NodeValues, RowValues]:
        """Compute ``ExactFamily.sum_leaves`` in relative units, so that no huge log t cancels."""
        # t = (-log u)^theta, and |dt/du| = theta t / (-u log u).
        present, (log_u, loglog_u) = level.loglog != -jnp.inf, fill_absent_levels(level)
        log_t = jnp.where(present, leaves.spread(self.theta) * loglog_u, -jnp.inf)
        top, offset, log_total = leaves.log_sum_parts(log_t)
        log_jacobian = jnp.sum(jnp.where(observed, offset - loglog_u - log_u, 0.0), axis=0)
        log_jacobian += jnp.sum(count * (jnp.log(self.theta) - log_total), axis=0)
        return top + log_total, log_jacobian
