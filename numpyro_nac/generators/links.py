"""Links, and the base class of the families whose hazard -log psi is a chain of links.

A link is a Bernstein function whose derivative is a pure power of t or of t + scale. Its Bell table
therefore depends on the parameters alone, and it can be sampled exactly. Clayton, Gumbel and
several other families are compositions of one or two links.

Throughout, b = 1 - a. Both exponents are stored, so that b keeps its digits when a is near 1.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.family import ExactFamily, OneParameterFamily
from numpyro_nac.generators.protocol import Expansion, Requirement
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.kernel.polynomial import degrees, times
from numpyro_nac.kernel.series import (
    PowerSeries,
    Series,
    Slopes,
    binomial_coefficients,
    constant,
    factorial_scale,
    from_log_derivative,
    running_product,
)
from numpyro_nac.numerics.logspace import Level, log1p_product, log_exprel, log_softplus, softplus


class Power(NamedTuple):
    """The link h(t) = t^a."""

    a: Array
    b: Array

    def expand(self, log_t: Array) -> tuple[Array, PowerSeries]:
        """Return log h(t) and the series of h'."""
        return self.a * log_t, _slope(jnp.log(self.a) - self.b * log_t, log_t, self.b)

    def expand_relative(self, log_t: Array) -> tuple[Array, PowerSeries]:
        """Expand in relative units: the step is divided by t, and the slope is t h' / h."""
        return self.a * log_t, _slope(jnp.log(self.a), jnp.zeros_like(log_t), self.b)

    def invert(self, log_h: Array) -> tuple[Array, Array]:
        """Solve for the t at which the link has this value, and return log t and log dt/dh."""
        log_t = log_h / self.a
        return log_t, self.b * log_t - jnp.log(self.a)


class Shifted(NamedTuple):
    """The link h(t) = weight * ((1 + t / scale)^a - 1) / a.

    If ``a`` is None, the link is the limit as a falls to 0, weight * log(1 + t / scale).
    """

    log_weight: Array | float
    a: Array | float | None = None
    b: Array | float = 1.0
    log_scale: Array | float = 0.0

    def expand(self, log_t: Array) -> tuple[Array, PowerSeries]:
        """Return log h(t) and the series of h'."""
        log_base = softplus(log_t - self.log_scale)
        log_h = self.log_weight + log_softplus(log_t - self.log_scale)
        if self.a is not None:
            log_h += log_exprel(self.a * log_base)
        log_slope = self.log_weight - self.log_scale - self.b * log_base
        return log_h, _slope(log_slope, self.log_scale + log_base, self.b)

    def expand_relative(self, log_t: Array) -> tuple[Array, PowerSeries]:
        """Expand in relative units: the step is divided by t, and the slope is t h' / h."""
        x = log_t - self.log_scale
        log_size, log_step, log_factor = log_softplus(x), softplus(x) - x, self.log_weight
        if self.a is not None:
            growth = self.a * softplus(x)
            log_size, log_factor = log_size + log_exprel(-growth), log_factor + growth
        return log_factor + log_size, _slope(-log_step - log_size, log_step, self.b)

    def invert(self, log_h: Array) -> tuple[Array, Array]:
        """Solve for the t at which the link has this value, and return log t and log dt/dh."""
        loglog_base = log_h - self.log_weight
        if self.a is not None:
            loglog_base = log_softplus(loglog_base + jnp.log(self.a)) - jnp.log(self.a)
        log_base = jnp.exp(loglog_base)
        log_t = self.log_scale + loglog_base + log_exprel(log_base)
        return log_t, self.log_scale - self.log_weight + self.b * log_base


Link = Power | Shifted


def shifted_power(a: Array, b: Array) -> Shifted:
    """Return the link h(t) = (1 + t)^a - 1, which is the edge between two Clayton nodes."""
    return Shifted(jnp.log(a), a, b)


def expand_chain(links: Sequence[Link], log_t: Array) -> Expansion:
    """Expand a composition of links, given innermost first, at t.

    The results are the log of the composition's value, and the series of each link's derivative at
    that link's own argument.
    """
    slopes = []
    for link in links:
        log_t, slope = link.expand(log_t)
        slopes.append(slope)
    return log_t, tuple(slopes)


class MixedEdge(NamedTuple):
    """The closed form of an edge between two different families, and when that edge is valid."""

    links: list[Link]
    requirement: Requirement


class ChainFamily(ExactFamily):
    """A family that is defined by listing the links of its hazard, and optionally of its edges.

    A subclass writes ``hazard_links``. The inverse, the series of psi and the sampler all follow
    from that list.
    """

    nests_under: ClassVar[tuple[type[ExactFamily], ...]] = ()
    """The families of the parents for which ``mixed_edge`` gives a closed form."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Stop a subclass that changes psi from inheriting shortcuts that no longer hold."""
        super().__init_subclass__(**kwargs)
        if vars(cls).keys() & {"hazard_links", "edge_links", "expand_edge", "expand_root"}:
            cls.uses_relative_t = vars(cls).get("uses_relative_t", False)
        # A root of more than MOST_DEGREE columns is integrated over its frailty, which works only
        # if psi is still a pure power.
        if "expand_root" in vars(cls):
            cls.most_columns_as_root = min(cls.most_columns_as_root, MOST_DEGREE)
        # A closed form that was written for another hazard would give another model. So whatever
        # came from a class whose hazard_links has been overridden is reset to its general form.
        _, *replaced = (base for base in cls.__mro__ if "hazard_links" in vars(base))
        for name, owner in _GENERAL_FORMS.items():
            writer = next((base for base in cls.__mro__ if name in vars(base)), None)
            if writer in replaced[:-1]:
                setattr(cls, name, vars(owner)[name])

    @abstractmethod
    def hazard_links(self) -> list[Link]:
        """Return the links whose composition is the hazard -log psi, the innermost first."""

    def edge_links(self, parent: Self) -> list[Link] | None:
        """Return the links of the edge from a parent of the same family, or None if it has none."""
        return None

    def mixed_edge(self, parent: Generator) -> MixedEdge:
        """Return the edge from a parent of one of the families in ``nests_under``."""
        raise NotImplementedError(f"{type(self).__name__} has nests_under, but no mixed_edge.")

    def invert_level(self, level: Level) -> tuple[Array, Array]:
        """Return log t and log |dt/du| for t = psi^-1(u), by inverting each link in turn."""
        log_t, log_slope = level.loglog, -level.log
        for link in reversed(self.hazard_links()):
            log_t, log_link_slope = link.invert(log_t)
            log_slope += log_link_slope
        return log_t, log_slope

    def loglog_psi(self, log_t: Array) -> Array:
        """Return log(-log psi(t)), directly from the hazard's links."""
        return self.expand_hazard(log_t, 0)[0]

    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        """Return the log of the hazard, and the series of the derivative of each of its links."""
        return expand_chain(self.hazard_links(), log_t)

    def has_edge(self, parent: Self) -> bool:
        """Return whether the family has written either ``edge_links`` or ``expand_edge``."""
        is_written = type(self).expand_edge is not ChainFamily.expand_edge
        return is_written or self.edge_links(parent) is not None

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        """Expand the edge from a parent of the same family, through ``edge_links``."""
        links = self.edge_links(parent)
        if links is None:
            raise NotImplementedError(f"{type(self).__name__} has no edge_links.")
        return expand_chain(links, log_t)

    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Return log psi(t) and the series of -psi', by exponentiating the hazard's links."""
        return self._exponentiate(*expand_chain(self.hazard_links(), log_t), order)

    def expand_relative(self, parent: Self | None, log_t: Array, order: int) -> Expansion:
        """Expand the edge from ``parent``, or psi if that is None, in units of this node's own t.

        The likelihood calls this for a family with ``uses_relative_t``, whose hazard and edge must
        each be a single link. An edge's slope is also relative to the edge's value.
        """
        (link,) = self.hazard_links() if parent is None else self.edge_links(parent) or []
        log_h, slope = link.expand_relative(log_t)
        if parent is not None:
            return log_h, (slope,)
        return self._exponentiate(
            log_h, (slope._replace(log_value=slope.log_value + log_h),), order
        )

    def _exponentiate(self, log_hazard: Array, slopes: Slopes, order: int) -> Expansion:
        """Turn an expansion of the hazard L into the expansion of psi = exp(-L).

        The exponential is merged with the outermost link. The inner links' series are returned as
        they came.
        """
        links, log_psi = self.hazard_links(), -jnp.exp(log_hazard)
        if not links:
            # psi = e^-t, whose coefficients are step^k / k!.
            terms = running_product(
                factorial_scale(order) / (degrees(order, log_psi) + jnp.ones_like(log_psi))
            )
            return log_psi, (
                Series(log_psi, jnp.full_like(log_psi, math.log(factorial_scale(order))), terms),
            )
        log_rate, log_step, b = slopes[-1]
        slope: Series | PowerSeries
        if isinstance(links[-1], Shifted) and links[-1].a is None:
            # The exponential of a logarithm is a power, as Clayton's psi is.
            slope = _slope(log_rate + log_psi, log_step, jnp.exp(links[-1].log_weight) + 1)
        elif order == 0:
            slope = constant(log_rate + log_psi)
        else:
            # -psi' decays at the rate h' + b / (step (1 - x)).
            log_excess, fraction = log1p_product(b, -log_step - log_rate)
            binomial = binomial_coefficients(b, order - 1)
            decay = Series(
                log_rate + log_excess, log_step, binomial + times(fraction, 1 - binomial)
            )
            slope = from_log_derivative(log_rate + log_psi, decay)
        return log_psi, (*slopes[:-1], slope)


# The attributes that depend on a family's psi, each with the class that holds its general form.
_GENERAL_FORMS: dict[str, type] = {
    **dict.fromkeys(("edge_links", "expand_edge", "nests_under"), ChainFamily),
    "sum_leaves": ExactFamily,
    "is_independence": Generator,
    **dict.fromkeys(("has_lower_tail", "has_upper_tail"), ExactFamily),
    **dict.fromkeys(("kendall_tau", "tail_dependence"), Generator),
    **dict.fromkeys(("most_columns_as_root", "prior_scales"), Generator),
    **dict.fromkeys(("tau_range", "theta_from_tau"), OneParameterFamily),
}


def _slope(*fields: ArrayLike) -> PowerSeries:
    """Build a ``PowerSeries`` from its log value, log step and exponent, broadcast together."""
    return PowerSeries(*jnp.broadcast_arrays(*fields))
