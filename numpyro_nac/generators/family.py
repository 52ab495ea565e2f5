"""The base classes of families whose series are written out, and their parameters' ranges."""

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
    """An interval, which is open unless said otherwise."""

    low: float
    high: float = np.inf
    includes_low: bool = False
    includes_high: bool = False
    excludes_zero: bool = False

    def contains(self, x: Array | np.ndarray | float) -> Array | np.ndarray | bool:
        x = keep_concrete(x)
        is_above = x >= self.low if self.includes_low else x > self.low
        is_below = x <= self.high if self.includes_high else x < self.high
        return is_above & is_below & ((x != 0) if self.excludes_zero else True)

    def __str__(self) -> str:
        ends = "(["[self.includes_low], self.low, self.high, ")]"[self.includes_high]
        return "in {}{:.6g}, {:.6g}{}".format(*ends) + (" and not 0" if self.excludes_zero else "")


class ExactFamily(Generator):
    """A family whose expansions are written out in logs, so that they hold in both tails."""

    is_exact = True
    has_lower_tail: ClassVar[bool | None] = None
    """Whether it has lower tail dependence, if that is known; and likewise for the upper tail."""
    has_upper_tail: ClassVar[bool | None] = None

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if {"psi", "psi_inverse"} & vars(cls).keys():
            raise TypeError(
                f"{cls.__name__} redefines the formula of a built-in family, whose likelihood "
                "would not follow it. Subclass Generator instead."
            )

    def psi(self, t: ArrayLike) -> Array:
        t = jnp.asarray(t, float)
        is_inside = (t > 0) & (t < jnp.inf)
        log_psi, _ = self.expand_root(jnp.log(jnp.where(is_inside, t, 1.0)), order=0)
        return jnp.select([is_inside, t == 0, t > 0], [jnp.exp(log_psi), 1.0, 0.0], jnp.nan)

    def tail_dependence(self) -> tuple[Array, Array]:
        if self.has_lower_tail is self.has_upper_tail is False:
            return jnp.zeros(self.batch_shape), jnp.zeros(self.batch_shape)
        return super().tail_dependence()

    @abstractmethod
    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """It must be written here, since ``psi`` comes from it."""

    def has_edge(self, parent: Self) -> bool:
        """Whether ``expand_edge`` is written. If not, the edge is found from the two hazards."""
        return type(self).expand_edge is not ExactFamily.expand_edge

    def expand_edge(self, parent: Self, log_t: Array, order: int) -> Expansion:
        """h = parent.psi^-1 o psi at t, for a parent of the same family."""
        raise NotImplementedError(f"{type(self).__name__} has no closed form for its edge.")

    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        # The slope -psi' / psi. This division cancels at high orders, so a closed form is better.
        log_psi, slopes = self.expand_root(log_t, order)
        log_slope, log_step, terms = compose(slopes, order)
        terms = add_noise(terms) if self.is_noisy else terms
        psi = pad(times(jnp.exp(log_slope + log_step - log_psi), integral(terms)[1:]), 1, 0, 1.0)
        return jnp.log(-log_psi), (Series(log_slope - log_psi, log_step, divide(terms, psi)),)

    def loglog_psi(self, log_t: Array) -> Array:
        log_psi, _ = self.expand_root(log_t, 0)
        return jnp.log(jnp.maximum(-log_psi, jnp.finfo(log_psi.dtype).tiny))

    def invert_leaves(self, leaves: Segments, level: Level) -> tuple[LeafValues, LeafValues]:
        """``invert_level`` for each leaf, given parameters for each node."""
        return jax.tree.map(leaves.spread, self).invert_level(level)

    def sum_leaves(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> tuple[NodeValues, RowValues]:
        """The log of each node's sum of t over its leaves, and the observed ones' log |dt/du|.

        With ``uses_relative_t``, each dt is divided by its node's sum.
        """
        inverted = self.invert_leaves(leaves, fill_absent_levels(level))
        return sum_inverted(leaves, level, observed, *inverted)

    def sum_leaves_twice(
        self, leaves: Segments, level: Level, observed: LeafValues, count: NodeValues
    ) -> list[tuple[NodeValues, RowValues]]:
        return [self.sum_leaves(leaves, level, observed, count)] * 2


class OneParameterFamily(ExactFamily):
    """A family in which a larger theta means stronger dependence, so children need larger ones."""

    theta: Array

    theta_range: ClassVar[Range]
    """The thetas that are valid in any dimension."""
    pair_range: ClassVar[Range | None] = None
    """The thetas that are valid for a flat pair, if there are more."""
    tau_range: ClassVar[Range | None] = None
    """Kendall's tau over the wider of the two, where its ends are known."""

    def __init__(self, theta: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__(theta, validate_args=validate_args)

    @classmethod
    def parameter_from_tau(cls, tau: Array) -> Array:
        if cls.tau_range is None:
            return cls.theta_from_tau(tau)
        is_valid = cls.tau_range.contains(jnp.asarray(tau))
        # A tau that is out of range gets a stand-in, so that the search still ends.
        theta = cls.theta_from_tau(jnp.where(is_valid, tau, 0.9 * cls.tau_range.high))
        return jnp.where(is_valid, theta, jnp.nan)

    @classmethod
    def theta_from_tau(cls, tau: Array) -> Array:
        return super().parameter_from_tau(tau)

    @classmethod
    def tau_from_theta(cls, theta: Array) -> Array:
        return cls(theta, validate_args=False).kendall_tau()

    def requirements(self, is_pair: bool) -> list[Requirement]:
        allowed = (self.pair_range if is_pair else None) or self.theta_range
        unless = ", unless the tree is a flat pair" if self.pair_range and not is_pair else ""
        return [Requirement(allowed.contains(self.theta), f"theta must be {allowed}{unless}")]


def ratio(parent: ArrayLike, child: Array) -> tuple[Array, Array]:
    """a = parent / child, and 1 - a without cancellation."""
    return jnp.divide(parent, child), jnp.divide(child - parent, child)
