"""The families with lower tail dependence: (1 + t^(1/delta))^(-1/theta) and its two sections."""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_nac.generators.base import Expansion, Requirement
from numpyro_nac.generators.family import OneParameterFamily, Range, ratio
from numpyro_nac.generators.links import ChainFamily, Link, Power, Shifted, shifted_power
from numpyro_nac.kernel import series
from numpyro_nac.kernel.layout import Segments
from numpyro_nac.kernel.polynomial import pad, times
from numpyro_nac.kernel.series import Series, binomial_coefficients
from numpyro_nac.logspace import expm1, log_softplus, softplus


class Clayton(ChainFamily, OneParameterFamily):
    """psi(t) = (1 + t)^(-1/theta), for theta > 0. It has lower tail dependence.

    >>> float(Clayton(2.0).kendall_tau())
    0.5
    """

    arg_constraints = {"theta": constraints.positive}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(0.0)
    tau_range = Range(0.0, 1.0)
    works_in_shares = True

    def kendall_tau(self) -> Array:
        return jnp.divide(self.theta, self.theta + 2)

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.exp2(-1 / self.theta), jnp.zeros_like(self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        return 2 * tau / (1 - tau)

    def hazard_links(self) -> list[Link]:
        return [Shifted(-jnp.log(self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        return [shifted_power(*ratio(parent.theta, self.theta))]

    def sum_leaves(
        self, leaves: Segments, loglog_u: Array, observed: Array, count: Array
    ) -> tuple[Array, Array]:
        # The sum of expm1(power), scaled by its largest term: no logarithm for each leaf.
        hazard = jnp.exp(loglog_u)
        power = leaves.spread(self.theta) * hazard
        top = jnp.maximum(leaves.max(power), 0.0)
        lag = power - leaves.spread(top)
        total = leaves.sum(expm1(lag) - leaves.spread(expm1(-top)))
        # psi is smooth at 0, so a floor far below theta costs no digits and keeps the log finite.
        floor = lax.stop_gradient(jnp.minimum(self.theta, 1)) * jnp.finfo(top.dtype).eps ** 2
        log_total = jnp.log(jnp.maximum(total, floor + jnp.finfo(top.dtype).tiny))
        log_jacobian = jnp.sum(jnp.where(observed, lag + hazard, 0.0), axis=0)
        log_jacobian += jnp.sum(count * (jnp.log(self.theta) - log_total), axis=0)
        return top + log_total, log_jacobian


class Nelsen12(ChainFamily, OneParameterFamily):
    """psi(t) = 1 / (1 + t^(1/theta)), for theta >= 1. It has dependence in both tails."""

    arg_constraints = {"theta": constraints.greater_than_eq(1.0)}
    nesting_order = {"theta": "increasing"}
    theta_range = Range(1.0, includes_low=True)
    tau_range = Range(1 / 3, 1.0, includes_low=True)

    def kendall_tau(self) -> Array:
        return 1 - jnp.divide(2, 3 * self.theta)

    def tail_dependence(self) -> tuple[Array, Array]:
        return jnp.exp2(-1 / self.theta), 2 - jnp.exp2(1 / self.theta)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        return 1 + (3 * tau - 1) / (3 * (1 - tau))

    def hazard_links(self) -> list[Link]:
        return [Power(*ratio(1.0, self.theta)), Shifted(0.0)]

    def edge_links(self, parent: Self) -> list[Link]:
        return [Power(*ratio(parent.theta, self.theta))]


class BB1(ChainFamily):
    """psi(t) = (1 + t^(1/delta))^(-1/theta), for theta > 0 and delta >= 1.

    It has dependence in both tails. In a tree, all its nodes share theta, and delta increases.
    """

    arg_constraints = {"theta": constraints.positive, "delta": constraints.greater_than_eq(1.0)}
    nesting_order = {"theta": "equal", "delta": "increasing"}
    theta: Array
    delta: Array

    def __init__(
        self, theta: ArrayLike, delta: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(theta, delta, validate_args=validate_args)

    def kendall_tau(self) -> Array:
        return 1 - jnp.divide(2, self.delta * (self.theta + 2))

    def tail_dependence(self) -> tuple[Array, Array]:
        upper = jnp.broadcast_to(2 - jnp.exp2(1 / self.delta), self.batch_shape)
        return jnp.exp2(-1 / (self.theta * self.delta)), upper

    def requirements(self, is_pair: bool) -> list[Requirement]:
        return [
            Requirement(
                Clayton.theta_range.contains(self.theta), f"theta must be {Clayton.theta_range}"
            ),
            Requirement(
                Nelsen12.theta_range.contains(self.delta), f"delta must be {Nelsen12.theta_range}"
            ),
        ]

    def hazard_links(self) -> list[Link]:
        return [Power(*ratio(1.0, self.delta)), Shifted(-jnp.log(self.theta))]

    def edge_links(self, parent: Self) -> list[Link]:
        return [Power(*ratio(parent.delta, self.delta))]

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        # h = ((1 + w)^a - 1)^parent.delta, with w = t^(1/delta) and a the thetas' ratio. A valid
        # tree has a = 1, but each theta has a derivative of its own, so keep the first order in
        # a - 1: h = t^p (1 + excess (1 + w) log(1 + w) / w).
        (p, b), q = ratio(parent.delta, self.delta), 1 / self.delta
        excess = parent.delta * (parent.theta - self.theta) / self.theta
        log_w = q * log_t
        fall = binomial_coefficients(-q, order + 1)[1:]
        base = pad(times(lax.logistic(log_w), fall), 1, 0, 1.0)
        log_slope = series.divide(series.derivative(pad(fall, 1, 0)), base)
        first = jnp.exp(log_softplus(log_w) + softplus(-log_w))
        logarithm = jnp.concatenate([first[None], series.integral(log_slope)[1:]])
        change = series.multiply(
            series.multiply(base, logarithm), binomial_coefficients(q - p, order + 1)
        )
        terms = binomial_coefficients(b, order) - times(excess / p, series.derivative(change))
        slope = Series(jnp.log(p * terms[0]) - b * log_t, log_t, times(1 / terms[0], terms))
        return p * log_t + excess * first, (slope,)
