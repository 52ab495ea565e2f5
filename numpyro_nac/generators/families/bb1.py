"""The two-parameter family BB1, which is Clayton's generator applied to a power of t."""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.families.amh import AMH
from numpyro_nac.generators.families.clayton import Clayton, edge_to_clayton
from numpyro_nac.generators.families.nelsen12 import Nelsen12
from numpyro_nac.generators.family import ratio
from numpyro_nac.generators.links import ChainFamily, Link, MixedEdge, Power, Shifted
from numpyro_nac.generators.protocol import Expansion, Requirement
from numpyro_nac.kernel import series
from numpyro_nac.kernel.polynomial import pad, times
from numpyro_nac.kernel.series import Series, binomial_coefficients
from numpyro_nac.numerics.logspace import log_softplus, softplus


class BB1(ChainFamily):
    """The BB1 family, with dependence in both tails and two parameters to set them.

    Its generator is ``psi(t) = (1 + t^(1/delta))^(-1/theta)``. It is Clayton at delta = 1, and
    tends to Gumbel as theta falls to 0. In a tree, all its nodes must have the same theta, and a
    child's delta must be at least its parent's.

    Args:
        theta: A positive number. Larger values give more lower tail dependence.
        delta: A number that is at least 1. Larger values give more dependence in both tails. For a
            whole tree, the last axis of each parameter runs over the nodes.
        validate_args: Pass ``False`` to skip the check of the parameters.

    Raises:
        ValueError: If a concrete parameter is out of range, or the two do not broadcast.

    Example:
        >>> import numpyro_nac as nac
        >>> print(f"{nac.BB1(theta=1.0, delta=2.0).psi(9.0):.4f}")
        0.2500
    """

    arg_constraints = {"theta": constraints.positive, "delta": constraints.greater_than_eq(1.0)}
    nesting_order = {"theta": "equal", "delta": "increasing"}
    theta: Array
    delta: Array
    has_lower_tail = has_upper_tail = True
    nests_under = (AMH, Clayton)
    prior_scales = {"theta": 2.0, "delta": 1.0}

    def __init__(
        self, theta: ArrayLike, delta: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(theta, delta, validate_args=validate_args)

    def kendall_tau(self) -> Array:
        """Compute Kendall's tau, which is ``1 - 2 / (delta (theta + 2))``.

        Returns:
            An array of shape ``batch_shape``.

        Example:
            >>> import numpyro_nac as nac
            >>> print(f"{nac.BB1(2.0, 2.0).kendall_tau():.4f}")
            0.7500
        """
        return 1 - jnp.divide(2, self.delta * (self.theta + 2))

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute the coefficients of lower and upper tail dependence.

        Returns:
            The pair ``(lower, upper)``, which is ``2^(-1 / (theta delta))`` and
            ``2 - 2^(1/delta)``.

        Example:
            >>> import numpyro_nac as nac
            >>> lower, upper = nac.BB1(1.0, 2.0).tail_dependence()
            >>> print(f"{lower:.4f} {upper:.4f}")
            0.7071 0.5858
        """
        upper = jnp.broadcast_to(2 - jnp.exp2(1 / self.delta), self.batch_shape)
        return jnp.exp2(-1 / (self.theta * self.delta)), upper

    def requirements(self, is_pair: bool) -> list[Requirement]:
        """Require theta > 0 and delta >= 1, in a tree of any size."""
        return [
            Requirement(
                Clayton.theta_range.contains(self.theta), f"theta must be {Clayton.theta_range}"
            ),
            Requirement(
                Nelsen12.theta_range.contains(self.delta), f"delta must be {Nelsen12.theta_range}"
            ),
        ]

    def mixed_edge(self, parent: Generator) -> MixedEdge:
        """Return the edge from an AMH or Clayton parent, and its condition on theta."""
        return edge_to_clayton(parent, self.theta, self.hazard_links()[:1])

    def hazard_links(self) -> list[Link]:
        """Return the links of the hazard log(1 + t^(1/delta)) / theta."""
        return [Power(*ratio(1.0, self.delta)), Shifted(-jnp.log(self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        """Return the edge t^(parent.delta / delta), which holds when the two thetas are equal."""
        return [Power(*ratio(parent.delta, self.delta))]

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        """Expand the edge from a BB1 parent, with the right first derivative in each node's theta.

        The edge is h = ((1 + w)^a - 1)^parent.delta, where w = t^(1/delta) and a is the parent's
        theta over the child's. A valid tree has a = 1, so that h is the power t^p. But each theta
        has a derivative of its own, so the term of first order in a - 1 is kept: h = t^p (1 +
        excess (1 + w) log(1 + w) / w).
        """
        (p, b), q = ratio(parent.delta, self.delta), 1 / self.delta
        excess = parent.delta * (parent.theta - self.theta) / self.theta
        log_w = q * log_t
        power_terms = binomial_coefficients(-q, order + 1)[1:]
        base = pad(times(lax.logistic(log_w), power_terms), 1, 0, 1.0)
        log_slope = series.divide(series.derivative(pad(power_terms, 1, 0)), base)
        first = jnp.exp(log_softplus(log_w) + softplus(-log_w))
        logarithm = jnp.concatenate([first[None], series.integral(log_slope)[1:]])
        change = series.multiply(
            series.multiply(base, logarithm), binomial_coefficients(q - p, order + 1)
        )
        terms = binomial_coefficients(b, order) - times(excess / p, series.derivative(change))
        slope = Series(jnp.log(p * terms[0]) - b * log_t, log_t, times(1 / terms[0], terms))
        return p * log_t + excess * first, (slope,)
