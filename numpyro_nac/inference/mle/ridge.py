"""The bend in a likelihood's ridge, which draws around the estimates have to follow.

With a covariate x far from zero, the data fix a combination such as log(scale) - b mean(x) / shape
far better than any one of its parameters. The likelihood is then high only along a narrow ridge,
and that ridge is bent. Normal draws leave it, which makes the band of a prediction too wide.

The directions across the ridge are the eigenvectors of the estimates' correlation matrix that have
small eigenvalues. After a step v along the ridge, the log-likelihood's gradient across it has
gained a term that is quadratic in v. One Newton step across the ridge cancels that term.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from scipy import linalg

from numpyro_nac.inference.mle.profile import Profiler

_MOST_EIGENVALUE = 0.1  # which two estimates have if their correlation is 0.9
_STEP = 0.05  # of a second difference, in standard errors
# Random steps along the ridge: a few to see whether it bends, and more to check the correction.
_NUM_FIRST_PROBES, _NUM_PROBES = 16, 128
# A miss is a distance from the crest of the ridge, in standard errors across it. A root mean square
# miss of m widens a band by the factor sqrt(1 + m^2), so these two stand for 3% and 12%.
_NEGLIGIBLE_MISS, _MOST_MISS = 0.25, 0.5


class Bend(NamedTuple):
    """A correction of normal draws that is quadratic in their standard normal numbers.

    Attributes:
        across: Unconstrained steps across the ridge, each one standard error long, as rows.
        curvature: For each of those steps, the matrix of the quadratic form that says how far to
            take it.
        on_ridge: The indices of the coordinates that the ridge ties to each other.
        is_accurate: Whether the corrected draws stay close to the ridge's crest.
    """

    across: np.ndarray
    curvature: np.ndarray
    on_ridge: np.ndarray
    is_accurate: bool

    def shifts(self, normal: np.ndarray) -> np.ndarray:
        """Return what to add to each unconstrained draw, given its standard normal numbers."""
        return _quadratic(self.curvature, normal) @ self.across


def find_bend(profiler: Profiler, held: list[int]) -> Bend | None:
    """Measure the bend of the likelihood's ridge, or return None if there is none that matters.

    Args:
        profiler: The profiler for the covariance that the draws have.
        held: The coordinates that are near a boundary. They take no step across the ridge. Along
            it, their distances from the boundary move in a straight line, as they roughly do in the
            draws.
    """
    maximum, middle = profiler.maximum, profiler.variance.root
    root = middle.T @ maximum.curved
    free = np.setdiff1d(np.flatnonzero(profiler.errors > 0), held)
    if len(free) < 2:
        return None
    basis = linalg.null_space(root[:, held].T) if held else np.eye(len(root))
    steps = basis.T @ root[:, free]
    axes, sizes, loadings = np.linalg.svd(steps / np.linalg.norm(steps, axis=0), False)
    # A sandwich from few rows may be singular, and the draws do not move in such a direction.
    is_across = (sizes**2 < _MOST_EIGENVALUE) & (sizes > 1e-12)
    if not is_across.any():
        return None
    narrow = basis @ axes[:, is_across]
    along = linalg.null_space(narrow.T)
    across = narrow.T @ root
    # In the standard normal numbers, the loss's Hessian is middle' middle.
    slopes = narrow.T @ middle.T @ middle
    newton = np.linalg.pinv(slopes @ narrow)

    def miss(normal: np.ndarray, shift: np.ndarray | float = 0.0) -> np.ndarray:
        """Return how much further from the crest a draw is than a normal likelihood implies."""
        x = maximum.x + normal @ root + shift
        if held:
            position = np.r_[middle @ normal, np.zeros(len(maximum.at_edge))]
            x[held] = profiler.chart.free_numbers(position)[0][held]
        loss, gradient = profiler.likelihood.loss_and_gradient(x)
        found = newton @ (across @ gradient - slopes @ normal)
        return found if np.isfinite(loss) else np.full_like(found, np.nan)

    def quadratic_miss(normal: np.ndarray) -> np.ndarray:
        """Return the part of the miss that is quadratic in the step, by a second difference."""
        ends = miss(_STEP * normal) + miss(-_STEP * normal)
        return (ends / 2 - at_maximum) / _STEP**2

    at_maximum = miss(np.zeros(len(root)))
    probes = np.random.default_rng(0).standard_normal((_NUM_PROBES, along.shape[1])) @ along.T
    uncorrected = [quadratic_miss(probe) for probe in probes[:_NUM_FIRST_PROBES]]
    if not _largest_spread(uncorrected) > _NEGLIGIBLE_MISS:
        return None
    # A quadratic form q has the matrix entries (q(a + b) - q(a - b)) / 4.
    forms = np.zeros((len(across), along.shape[1], along.shape[1]))
    for (i, a), (j, b) in itertools.combinations_with_replacement(enumerate(along.T), 2):
        forms[:, i, j] = forms[:, j, i] = (quadratic_miss(a + b) - quadratic_miss(a - b)) / 4
    curvature = -along @ forms @ along.T
    if not np.isfinite(curvature).all():
        return None
    probes = probes @ basis @ basis.T  # since a full step could cross a boundary
    left = [
        miss(*each) for each in zip(probes, _quadratic(curvature, probes) @ across, strict=True)
    ]
    on_ridge = free[np.linalg.norm(loadings[is_across], axis=0) > 0.1]
    return Bend(across, curvature, on_ridge, _largest_spread(left) <= _MOST_MISS)


def _quadratic(forms: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the value of each quadratic form at each point, as (points, forms)."""
    return np.sum(points @ forms * points, axis=-1).T


def _largest_spread(misses: list[np.ndarray]) -> float:
    """Return how far draws lie from the ridge's crest, in the direction in which that is worst.

    Each miss is one draw's offset across the ridge, in standard errors. The result is their root
    mean square, without those that are NaN.
    """
    known = np.array(misses)[~np.isnan(misses).any(axis=1)]
    return float(np.linalg.norm(known, 2) / np.sqrt(len(known))) if len(known) else np.nan
