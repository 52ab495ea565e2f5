"""The normal approximation to a posterior, from its mode and its curvature there.

A normal distribution is held as a centre and a factor, which is a square root of its covariance:
``centre + factor @ z`` is a draw from it if z is standard normal. The coordinates z are called
whitened. The curvature comes from differences of the gradient, so nothing more is compiled for it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from numpyro_nac.inference.mode import Loss, descend
from numpyro_nac.inference.workers import Workers

MOST_DENSE_PARAMETERS = 500
"""With more parameters than this, full matrices cost more time than they save."""

_MOST_SEARCHES = 4
_DIFFERENCE = 1e-4  # the step of a finite difference, in whitened units
_PROBE_PAIRS = 6


class Laplace(NamedTuple):
    """Where a search for the mode ended.

    Attributes:
        centre: The last point.
        factor: A square root of the inverse curvature there.
        potential: Minus the log density there.
        is_mode: Whether the point is a strict local maximum of the density. A funnel has none.
    """

    centre: np.ndarray
    factor: np.ndarray
    potential: float
    is_mode: bool

    @property
    def log_mass(self) -> float:
        """The log of the posterior mass around this mode, up to a constant."""
        return float(np.linalg.slogdet(self.factor)[1]) - self.potential


def find_laplace(loss: Loss, start: np.ndarray, factor: np.ndarray, workers: Workers) -> Laplace:
    """Search for a mode from ``start``, measuring the curvature anew before each run of BFGS.

    Args:
        loss: Gives the potential and its gradient.
        start: A point where both are finite.
        factor: A first guess at the posterior's factor, such as the priors' standard deviations.
        workers: The threads that share the differences.
    """
    point = start
    for search in range(_MOST_SEARCHES + 1):
        potential, gradient = loss(point)
        curvature = _curvature(loss, point, gradient, factor, workers)
        # Scaling to a unit diagonal first keeps the digits of the smaller eigenvalues.
        lengths = np.maximum(np.abs(np.diag(curvature)), 1e-2 if search else 1.0) ** -0.5
        values, vectors = np.linalg.eigh(curvature * np.outer(lengths, lengths))
        directions = (factor * lengths) @ vectors
        # The differences have a relative error of about their step, so they cannot tell a smaller
        # eigenvalue from zero. The next round measures its direction again, in longer units.
        if values.min() > 10 * _DIFFERENCE:
            factor = directions / np.sqrt(values)
            if np.sum((gradient @ factor) ** 2) < 0.1:  # the squared length of a Newton step
                return Laplace(point, factor, potential, True)
        factor = directions / np.sqrt(np.maximum(np.abs(values), 1e-3 if search else 1e-2))
        if search < _MOST_SEARCHES:
            point, _ = descend(loss, point, factor.T, 60 + len(point) // 2, 1e-2)
    return Laplace(point, factor, potential, False)


def is_usable(laplace: Laplace, loss: Loss, rng: np.random.Generator, workers: Workers) -> bool:
    """Tell whether a posterior's mass lies near its mode, by the density at a few normal draws.

    It does not if the mode is deep in the neck of a funnel, or on a narrow and curved ridge. Some
    of the draws then have a far lower density than a normal distribution would give them.
    """
    if not laplace.is_mode:
        return False
    size = len(laplace.centre)
    draws = rng.standard_normal((_PROBE_PAIRS, size))

    def excess(z: np.ndarray) -> float:
        return loss(laplace.centre + laplace.factor @ z)[0] - laplace.potential - z @ z / 2

    # One draw may be excused, since it can fall just past the steep side of a skewed posterior.
    return sorted(workers.map(excess, [*draws, *-draws]))[-2] < 15 + 2 * size


def _curvature(
    loss: Loss, point: np.ndarray, gradient: np.ndarray, factor: np.ndarray, workers: Workers
) -> np.ndarray:
    """Return the Hessian of the loss in whitened coordinates, by one difference for each."""

    def column(direction: np.ndarray) -> np.ndarray:
        for step in (_DIFFERENCE, -_DIFFERENCE):
            potential, moved = loss(point + step * direction)
            if potential < math.inf:
                return (moved - gradient) @ factor / step
        return np.zeros(len(point))

    found = np.array(workers.map(column, factor.T))
    found = np.where(np.isfinite(found), found / 2, 0.0)
    return found + found.T
