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
_PROBE_PAIRS = 8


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


def is_usable(
    laplace: Laplace, loss: Loss, prior_points: np.ndarray, rng: np.random.Generator
) -> bool:
    """Tell whether a search has found a mode near which the posterior's mass lies.

    A funnel may have a mode deep in its neck, where there is no mass. Such a mode is far beyond
    all draws from the prior. Data can also pull a mode that far, but the posterior is then close
    to normal, so that its gradients at opposite draws nearly cancel.
    """
    if not laplace.is_mode:
        return False
    low, high = prior_points.min(axis=0), prior_points.max(axis=0)
    if np.all(np.abs(laplace.centre - (low + high) / 2) < 0.75 * (high - low)):
        return True
    sums = []
    for offset in rng.standard_normal((_PROBE_PAIRS, len(low))) @ laplace.factor.T:
        sums.append(loss(laplace.centre + offset)[1] + loss(laplace.centre - offset)[1])
    # In whitened units, the mean gradient is about how far the mass lies from the mode.
    return bool(np.abs(np.median(sums, axis=0) @ laplace.factor).max() / 2 < 1.5)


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
