"""Draw the unconstrained vector from the approximate sampling distribution of its estimate.

``corrections.py`` defines the skewed coordinates and the bent ridge for which these draws allow. A
*score* is a standard normal quantile, and a *path* is one coordinate's profile likelihood.
"""

from __future__ import annotations

import numpy as np
from scipy import optimize

from numpyro_nac.inference.mle.corrections import Departures
from numpyro_nac.inference.mle.profile import Path


def skewed_draws(
    x: np.ndarray, root: np.ndarray, departures: Departures, rng: np.random.Generator, count: int
) -> np.ndarray:
    """Draw vectors that are normal, except that each skewed coordinate follows its profile.

    A skewed coordinate's standardised normal draw is read as a score on its path, so its quantiles
    are its profile-likelihood limits. A draw that falls beyond a boundary moves to the nearest
    point on it, as an estimate would. If the likelihood has a bent ridge, the draws bend with it.

    Args:
        x: The unconstrained vector at the maximum.
        root: A matrix R such that R'R is its covariance. A coordinate on a boundary has zeros.
        departures: How the likelihood departs from a normal one.
        rng: The source of random numbers.
        count: How many draws to make.

    Returns:
        The draws, shaped (count, coordinates).

    Raises:
        ValueError: If the ridge or a profile could not be followed.
    """
    paths, bend = departures.paths, departures.bend
    if bend:  # A coordinate that followed its own profile would leave the ridge.
        paths = {index: path for index, path in paths.items() if index not in bend.on_ridge}
    if departures.has_bent_ridge:
        raise ValueError(
            "The likelihood is high only along a curved ridge, so draws around the estimates would "
            "give parameters that the data rule out. The usual cause is a covariate far from zero: "
            "centre the covariates and fit again, or use NUTS."
        )
    if not all(path.is_complete for path in paths.values()):
        raise ValueError(
            "The estimates are far from normal, and their profile likelihood could not be "
            "followed, so there is no distribution to draw them from. Use NUTS."
        )
    normal, errors = rng.standard_normal((count, len(root))), np.linalg.norm(root, axis=0)
    inside = [index for index in paths if errors[index] > 0]
    axes = root[:, inside] / errors[inside]
    ends = np.reshape([paths[index].scores[[0, -1]] for index in inside], (-1, 2))
    _move_within(normal, np.concatenate([-axes.T, axes.T]), np.r_[-ends[:, 0], ends[:, 1]])
    draws, scores = x + normal @ root, normal @ axes
    if bend:
        draws += bend.shifts(normal)

    # The covariance holds an estimate on a boundary fixed. Half of the draws move it inside along
    # its path, and the other coordinates move with it.
    on_edge = {}
    for index in sorted(paths.keys() - inside):
        moved = _along(paths[index], rng.standard_normal(count))
        draws, on_edge[index] = draws + moved - x, moved[:, index]
        for column, other in enumerate(inside):
            path = paths[other]
            scores[:, column] += np.interp(moved[:, other], path.points[:, other], path.scores)
    for index, values in on_edge.items():
        draws[:, index] = values
    for column, index in enumerate(inside):
        draws[:, index] = _along(paths[index], scores[:, column])[:, index]
    return draws


def _along(path: Path, scores: np.ndarray) -> np.ndarray:
    """Return the vector at each score on a path. Beyond the path's ends, it stays at the ends."""
    return np.transpose([np.interp(scores, path.scores, column) for column in path.points.T])


def _move_within(points: np.ndarray, walls: np.ndarray, room: np.ndarray) -> None:
    """Move each point, in place, to the nearest one for which ``walls @ point <= room``.

    The dual of that problem is non-negative least squares (Lawson and Hanson's least distance).
    """
    target = np.eye(points.shape[1] + 1)[-1]
    for point in points:
        if ((excess := walls @ point - room) > 0).any():
            system = np.vstack([-walls.T, excess])
            residual = system @ optimize.nnls(system, target)[0] - target
            point -= residual[:-1] / residual[-1]
