"""The methods that the likelihood calls on a generator psi.

Three conventions hold for every method:

- Arguments broadcast against the generator's parameters, and each element is computed independently
  of the others.
- The argument t is passed as log t, because t may be as large as 1e400. A probability u is passed
  as a ``Level``, because 1 - u may be as small as 1e-400.
- To *expand* a function is to compute its value at t and the Taylor series of its absolute
  derivative at t - x. That derivative is completely monotone, so expanding backwards from t makes
  every coefficient positive.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from jax import Array

from numpyro_nac.kernel.series import Slopes
from numpyro_nac.numerics.logspace import Level

Expansion = tuple[Array, Slopes]
"""The result of expanding a function: the log of its value, and the series of its derivative.

The second item is a tuple. A function that is a composition of simpler ones may give one series for
each of them, the innermost first.
"""


class Requirement(NamedTuple):
    """A condition that a generator's parameters must meet, evaluated over a batch of them."""

    holds: Array | np.ndarray | bool
    """For each member of the batch, whether the condition is met."""
    text: str
    """The condition as a clause for an error message, such as "theta must be in (0, inf)"."""


class GeneratorProtocol(ABC):
    """The four methods from which the likelihood of any tree can be computed.

    ``Generator`` derives them from a user's formula, and an ``ExactFamily`` writes them out in
    closed form. The edge between any two generators follows from them; see ``general_edge``.
    """

    @abstractmethod
    def invert_level(self, level: Level) -> tuple[Array, Array]:
        """Convert a leaf's level u to t = psi^-1(u), and return log t and log |dt/du|."""

    @abstractmethod
    def expand_root(self, log_t: Array, order: int) -> Expansion:
        """Expand psi at the root's t: return log psi(t), and the series of -psi' up to x^order."""

    @abstractmethod
    def expand_hazard(self, log_t: Array, order: int) -> Expansion:
        """Expand the hazard -log psi: return its log, and the series of its derivative.

        The series runs up to x^order. The hazard is the edge to this generator from an independence
        parent, and edges that have no closed form are computed from it.
        """

    @abstractmethod
    def requirements(self, is_pair: bool) -> list[Requirement]:
        """Return the conditions under which the parameters are in the family's range.

        ``is_pair`` says that the tree is a flat pair, for which some families allow a wider range.
        """
