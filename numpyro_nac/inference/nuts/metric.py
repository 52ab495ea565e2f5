"""The sampler's metric: its estimate of the posterior's shape, which warm-up improves.

NUTS is fastest when its inverse mass matrix is close to the posterior's covariance. In a normal
posterior that is both the covariance of the draws and the inverse covariance of their gradients.
The estimate here is the geometric mean of those two, which minimises the Fisher divergence from a
standard normal (Seyboldt, Carlson and Carpenter, "Preconditioning Hamiltonian Monte Carlo by
minimizing Fisher divergence"). It needs far fewer draws than their covariance alone, and for a
normal posterior it has no sampling error at all.

A metric is held as a factor, which is a square root of the inverse mass matrix. With very many
parameters it is diagonal, and the factor is then a vector.
"""

from __future__ import annotations

import numpy as np

# The metric so far counts for as much as this many draws, so that directions which a short window
# has not explored keep their scale.
_PRIOR_DRAWS = 3


def diagonal_factor(points: np.ndarray, gradients: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Estimate a scale for each coordinate. One that did not move keeps its entry of ``scales``."""
    found = np.sqrt(points.std(axis=0) / gradients.std(axis=0))
    return np.where(np.isfinite(found) & (found > 0), found, scales)


def improved_factor(points: np.ndarray, gradients: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Correct a metric by a window of draws, given as rows, and by the potential's gradients."""
    if factor.ndim == 1:
        return diagonal_factor(points, gradients, factor)
    whitened, slopes = _whitened(points, gradients, factor)
    prior = _PRIOR_DRAWS * np.eye(len(factor))
    of_draws, of_slopes = whitened.T @ whitened + prior, slopes.T @ slopes + prior
    # The geometric mean S solves S G S = D. With G = R R' and R' D R = V diag(v) V', it is F F' for
    # F = R^-T V diag(v)^(1/4).
    try:
        root = np.linalg.cholesky(of_slopes)
        values, vectors = np.linalg.eigh(root.T @ of_draws @ root)
    except np.linalg.LinAlgError:  # The gradients overflowed, or span too many orders of magnitude.
        return factor
    return factor @ np.linalg.solve(root.T, vectors) * values**0.25 if values[0] > 0 else factor


def mismatch(points: np.ndarray, gradients: np.ndarray, factor: np.ndarray) -> float:
    """Measure how far the whitened posterior is from a standard normal: 0 if it is one, at most 2.

    The potential of a standard normal is |z|^2 / 2, so its gradient equals z.
    """
    whitened, slopes = _whitened(points, gradients, factor)
    return float(np.sum((whitened - slopes) ** 2) / np.sum(whitened**2 + slopes**2))


def largest_change(old: np.ndarray, new: np.ndarray) -> float:
    """Return the greatest ratio, either way, of two metrics' scales along any direction."""
    ratios = new / old if old.ndim == 1 else np.linalg.svdvals(np.linalg.solve(old, new))
    return float(max(ratios.max(), 1 / ratios.min()))


def _whitened(
    points: np.ndarray, gradients: np.ndarray, factor: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centred draws and gradients, in coordinates where the metric is the identity."""
    points, gradients = points - points.mean(axis=0), gradients - gradients.mean(axis=0)
    if factor.ndim == 1:
        return points / factor, gradients * factor
    return np.linalg.solve(factor, points.T).T, gradients @ factor
