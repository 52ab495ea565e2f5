"""All that the likelihood asks of a generator psi.

Three conventions hold for every method:

- Arguments broadcast against the parameters, and each element is a problem of its own.
- t comes as its log, since it may be 1e400, and u as a ``Level``, since 1 - u may be 1e-400.
- A function is *expanded* in t - x. Its slope is completely monotone, so every coefficient of that
  series is positive.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from jax import Array

from numpyro_nac.kernel.series import Slopes
from numpyro_nac.numerics.logspace import Level

Expansion = tuple[Array, Slopes]
"""The log of a function's value, and the series of its absolute slope.

A function that is a chain of simpler ones may give a series for each, the innermost first.
"""


class Requirement(NamedTuple):
    """A condition on parameters: where it holds, and a clause that states it."""

    holds: Array | np.ndarray | bool
    text: str


class GeneratorProtocol(ABC):
    """``Generator`` derives these methods from a formula, and an ``ExactFamily`` writes them out.

    The edge between two generators follows from them; see ``general_edge``.
    """

    @abstractmethod
    def invert_level(self, level: Level) -> tuple[Array, Array]:
        """Take a leaf's u. Give log t and log |dt/du|, for t = psi^-1(u)."""

    @abstractmethod
    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Take the root's log t. Give log psi(t), and the series of -psi' up to x^order."""

    @abstractmethod
    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        """The same for the hazard -log psi, which is the edge from an independent parent."""

    @abstractmethod
    def requirements(self, is_pair: bool) -> list[Requirement]:
        """Give the parameters' ranges, which may be wider for a flat pair than in other trees."""
