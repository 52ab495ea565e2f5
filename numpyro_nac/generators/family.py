"""Base classes for the families whose series are written in closed form.

``ExactFamily`` is the base of the classical families and of the neural generator.
``OneParameterFamily`` adds what the families with a single theta have in common, and ``Range``
states the values that theta or Kendall's tau may take.
"""

from abc import abstractmethod
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.generators.base import Generator, fill_absent_levels, sum_inverted
from numpyro_nac.generators.protocol import Expansion, Requirement
from numpyro_nac.jax_utils.concrete import keep_concrete
from numpyro_nac.kernel.composition import compose
from numpyro_nac.kernel.layout import Segments
from numpyro_nac.kernel.polynomial import pad, times
from numpyro_nac.kernel.series import Series, divide, integral
from numpyro_nac.kernel.shapes import LeafValues, NodeValues, RowValues
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.numerics.rounding import add_noise


class Range(NamedTuple):
    """An interval of valid values, which can test numbers and print itself in an error message.

    Both ends are excluded unless a flag includes them.
    """

    low: float
    high: float = np.inf
    includes_low: bool = False
    includes_high: bool = False
    excludes_zero: bool = False

    def contains(self, x: Array | np.ndarray | float) -> Array | np.ndarray | bool:
        """Return whether each element is in the interval, as a concrete mask if possible."""
        x = keep_concrete(x)
        is_above = x >= self.low if self.includes_low else x > self.low
        is_below = x <= self.high if self.includes_high else x < self.high
        return is_above & is_below & ((x != 0) if self.excludes_zero else True)

    def __str__(self) -> str:
        ends = "(["[self.includes_low], self.low, self.high, ")]"[self.includes_high]
        return "in {}{:.6g}, {:.6g}{}".format(*ends) + (" and not 0" if self.excludes_zero else "")


class ExactFamily(Generator):
    """A family whose expansions are written out in logs, so that they hold in both tails.

    A subclass writes ``invert_level`` and ``expand_root``. It may also write ``expand_hazard`` and
    ``expand_edge``, which are faster and more accurate than the general methods.
    """

    is_exact = True
    has_lower_tail: ClassVar[bool | None] = None
    """Whether the family has lower tail dependence, or None if that is not declared."""
    has_upper_tail: ClassVar[bool | None] = None
    """Whether the family has upper tail dependence, or None if that is not declared."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Refuse a subclass that overrides ``psi`` or its inverse, which the likelihood ignores."""
        super().__init_subclass__(**kwargs)
        if {"psi", "psi_inverse"} & vars(cls).keys():
            raise TypeError(
                f"{cls.__name__} redefines the formula of a built-in family, whose likelihood "
                "would not follow it. Subclass Generator instead."
            )

    def psi(self, t: ArrayLike) -> Array:
        """Evaluate the generator, which falls from 1 at t = 0 to 0 at infinity.

        Args:
            t: Numbers from 0 to inf, which broadcast against the parameters.

        Returns:
            psi(t), or NaN where ``t`` is negative.

        Example:
            >>> import numpyro_nac as nac
            >>> print(nac.Clayton(1.0).psi([0.0, 1.0, 3.0]))
            [1.   0.5  0.25]
        """
        t = jnp.asarray(t, float)
        is_inside = (t > 0) & (t < jnp.inf)
        log_psi, _ = self.expand_root(jnp.log(jnp.where(is_inside, t, 1.0)), order=0)
        return jnp.select([is_inside, t == 0, t > 0], [jnp.exp(log_psi), 1.0, 0.0], jnp.nan)

    def tail_dependence(self) -> tuple[Array, Array]:
        """Compute the coefficients of lower and upper tail dependence.

        Returns:
            The pair ``(lower, upper)``, each of shape ``batch_shape``. Both are exactly 0 for a
            family that declares no tail dependence. Otherwise they are found numerically.

        Example:
            >>> import numpyro_nac as nac
            >>> print(*nac.Frank(5.0).tail_dependence())
            0.0 0.0
        """
        if self.has_lower_tail is self.has_upper_tail is False:
            return jnp.zeros(self.batch_shape), jnp.zeros(self.batch_shape)
        return super().tail_dependence()

    @abstractmethod
    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Return log psi(t) and the series of -psi'. A subclass must write it: ``psi`` calls it."""

    def has_edge(self, parent: Self) -> bool:
        """Return whether the family has a closed form for the edge from a parent of its own kind.

        If it has none, the edge is computed from the two hazards, by ``general_edge``.
        """
        return type(self).expand_edge is not ExactFamily.expand_edge

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        """Return log h(t) and the series of h', for the edge from a parent of the same family."""
        raise NotImplementedError(f"{type(self).__name__} has no closed form for its edge.")

    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        """Expand the hazard -log psi, by dividing the series of -psi' by the series of psi.

        The division loses digits at high orders, so a family should write a closed form if it can.
        """
        log_psi, slopes = self.expand_root(log_t, order)
        log_slope, log_step, terms = compose(slopes, order)
        terms = add_noise(terms) if self.is_noisy else terms
        psi = pad(times(jnp.exp(log_slope + log_step - log_psi), integral(terms)[1:]), 1, 0, 1.0)
        return jnp.log(-log_psi), (Series(log_slope - log_psi, log_step, divide(terms, psi)),)

    def loglog_psi(self, log_t: Array) -> Array:
        """Return log(-log psi(t)). It stays finite where psi rounds to 1."""
        log_psi, _ = self.expand_root(log_t, 0)
        return jnp.log(jnp.maximum(-log_psi, jnp.finfo(log_psi.dtype).tiny))

    def invert_leaves(self, leaves: Segments, level: Level) -> tuple[LeafValues, LeafValues]:
        """Return log t and log |dt/du| for each leaf, when this generator is batched by node."""
        return jax.tree.map(leaves.spread, self).invert_level(level)

    def sum_leaves(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> tuple[NodeValues, RowValues]:
        """Invert the leaves' levels, and return the sums that the likelihood needs of them.

        The first result is the log of each node's sum of t over its leaves. The second is each
        row's sum of log |dt/du| over its observed leaves. In a family with ``uses_relative_t``,
        each dt is divided by its node's sum of t, which takes ``count``, the number of observed
        leaves at each node. Families override this method where the sum has a cheaper form.
        """
        inverted = self.invert_leaves(leaves, fill_absent_levels(level))
        return sum_inverted(leaves, level, observed, *inverted)

    def sum_leaves_twice(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> list[tuple[NodeValues, RowValues]]:
        """Return ``sum_leaves`` as both the plain and the noisy result: it loses no digits."""
        return [self.sum_leaves(leaves, level, observed, count)] * 2


class OneParameterFamily(ExactFamily):
    """A family with one parameter, theta, in which a larger theta means stronger dependence.

    A subclass declares the ranges of theta and of Kendall's tau, and this class enforces them.
    """

    theta: Array

    theta_range: ClassVar[Range]
    """The values of theta that are valid for any number of columns."""
    pair_range: ClassVar[Range | None] = None
    """The values of theta that are valid for a flat pair, if that range is wider."""
    tau_range: ClassVar[Range | None] = None
    """The values of Kendall's tau over the wider of those two ranges, if they are known."""

    def __init__(self, theta: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__(theta, validate_args=validate_args)

    @classmethod
    def parameter_from_tau(cls, tau: Array) -> Array:
        """Return the theta that gives this Kendall's tau, or NaN outside ``tau_range``."""
        if cls.tau_range is None:
            return cls.theta_from_tau(tau)
        is_valid = cls.tau_range.contains(jnp.asarray(tau))
        # A tau that is out of range is replaced by a valid one, so that a search still ends.
        theta = cls.theta_from_tau(jnp.where(is_valid, tau, 0.9 * cls.tau_range.high))
        return jnp.where(is_valid, theta, jnp.nan)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        """Return the theta for a tau that is in range. A family may override this search."""
        return super().parameter_from_tau(tau)

    @classmethod
    def tau_from_theta(cls, theta: Array) -> Array:
        """Return Kendall's tau at this theta without validating it, for use inside a search."""
        return cls(theta, validate_args=False).kendall_tau()

    def requirements(self, is_pair: bool) -> list[Requirement]:
        """Require theta to lie in ``theta_range``, or in ``pair_range`` for a flat pair."""
        allowed = (self.pair_range if is_pair else None) or self.theta_range
        unless = ", unless the tree is a flat pair" if self.pair_range and not is_pair else ""
        return [Requirement(allowed.contains(self.theta), f"theta must be {allowed}{unless}")]


def ratio(parent: ArrayLike, child: Array) -> tuple[Array, Array]:
    """Return a = parent / child and b = 1 - a, the two exponents that a link takes.

    b is computed as (child - parent) / child, so it keeps its digits when the two are nearly equal.
    """
    return jnp.divide(parent, child), jnp.divide(child - parent, child)
