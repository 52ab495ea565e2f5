"""The search for a maximum: SciPy's BFGS, restarted until the exact Hessian confirms its result.

The search minimises the *loss*, which is minus the log-likelihood, over an unconstrained vector. A
boundary of a parameter's support, also called an *edge*, lies at infinity there, where the gradient
vanishes whether or not the likelihood is highest. So a small gradient proves nothing, and each
direction is probed. A coordinate is *held* if it is at an edge or has no effect on the loss, and it
then takes no part in the next round.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from numpyro_nac.inference.mle.likelihood import Likelihood
from numpyro_nac.inference.mode import descend

_MOST_ROUNDS = 12
# The log-likelihood that a Newton step may still promise: to stop at once, and at a maximum.
_SETTLED, _CLOSE = 1e-10, 1e-7
# A smaller eigenvalue, of a Hessian with a unit diagonal, is rounding.
_SINGULAR = 1e-12
# Below this an eigenvalue has lost half of its digits, so its direction is measured again.
_ILL_CONDITIONED = 1e-8
# The step, in standard errors, over which the Hessian must predict the gradient.
_PROBE = 1e-3
# The most that the log-likelihood may change from an estimate to the boundary it is said to be on.
_AT_BOUNDARY = 1e-5


class Maximum(NamedTuple):
    """Where the search ended. Its directions are unconstrained vectors, stored as rows.

    Attributes:
        x: The unconstrained vector.
        loss: Minus the log-likelihood there.
        is_reached: Whether a further Newton step would gain next to nothing.
        at_edge: The coordinates along which the likelihood is highest at infinity.
        curved: Directions in which the estimates are uncorrelated, each one standard error long.
        flat: The directions with no curvature from which to take a standard error.
    """

    x: np.ndarray
    loss: float
    is_reached: bool
    at_edge: list[int]
    curved: np.ndarray
    flat: np.ndarray


def maximise(likelihood: Likelihood, x: np.ndarray, max_steps: int) -> Maximum:
    """Search for a maximum from ``x``, where the likelihood must be finite.

    Each round runs BFGS, and then checks its result against the exact Hessian. ``max_steps`` limits
    the BFGS iterations of all the rounds together.
    """
    hessian, held = likelihood.hessian(x), np.zeros(len(x), bool)
    loss = likelihood.loss_and_gradient(x)[0]
    for _ in range(_MOST_ROUNDS):
        x, steps = _descend(likelihood, x, hessian, held, max_steps)
        max_steps -= steps
        hessian = likelihood.hessian(x)
        walked, at_edge, held = _walk_loose_axes(likelihood, x, hessian)
        has_walked = not np.array_equal(walked, x)
        if has_walked:
            x, hessian = walked, likelihood.hessian(walked)
        maximum, gain, onward = _examine(likelihood, x, hessian, at_edge, held)
        is_stuck = maximum.loss >= loss and gain > _CLOSE and np.array_equal(onward, x)
        if (gain < _SETTLED and not has_walked) or is_stuck or max_steps <= 0:
            break
        x, loss = onward, maximum.loss
    return maximum


def _descend(
    likelihood: Likelihood, x: np.ndarray, hessian: np.ndarray, held: np.ndarray, max_steps: int
) -> tuple[np.ndarray, int]:
    """BFGS, in units that the Hessian suggests, so that the parameters' own do not matter."""
    if held.all():
        return x, 0
    scale = np.minimum(_axis_scales(hessian), np.maximum(1, np.abs(x)))
    curvatures, directions = _principal_directions(hessian, scale, held)
    # The floor keeps a nearly flat direction's unit within ten times the coordinates' own.
    basis = directions / np.sqrt(np.maximum(np.abs(curvatures), 1e-2))[:, None]
    # In these units a gradient g promises a gain of g^2 / 2, so this is well within _SETTLED.
    return descend(likelihood.loss_and_gradient, x, basis, max_steps, tolerance=1e-7)


def _walk_loose_axes(
    likelihood: Likelihood, x: np.ndarray, hessian: np.ndarray
) -> tuple[np.ndarray, list[int], np.ndarray]:
    """Examine each coordinate along which the loss is not quadratic, by walking back along it.

    BFGS may have run far out along such a coordinate, towards an edge that is not the maximum.

    Returns:
        A point that is as good or better, the indices of its coordinates that are at an edge, and a
        mask of the coordinates to hold.
    """
    at_edge, held = [], np.zeros(len(x), bool)
    at_x = x, likelihood.loss_and_gradient(x)[1]
    for index, (axis, scale) in enumerate(zip(np.eye(len(x)), _axis_scales(hessian), strict=True)):
        if _is_quadratic(likelihood, *at_x, scale * axis, hessian[index, index] * scale**2):
            continue
        outward = axis * math.copysign(1, x[index])
        loss = likelihood.loss_and_gradient(x)[0]
        further = likelihood.loss_and_gradient(x + outward)[0] - loss
        x, change = _walk_inward(likelihood, x, outward, loss)
        held[index] = change >= 0 and -_AT_BOUNDARY / 10 < further < _AT_BOUNDARY
        if held[index] and change > 0:
            at_edge.append(index)
    return x, at_edge, held


def _walk_inward(
    likelihood: Likelihood, x: np.ndarray, outward: np.ndarray, loss: float
) -> tuple[np.ndarray, float]:
    """Step back from ``x``, against the direction ``outward`` and past zero, until the loss rises.

    With nothing to gain, the walk stops at the last point that is as good. That keeps an estimate
    on a boundary strictly inside the support, where NUTS can start.

    Returns:
        The point, and a change in the loss. The change is negative if the point is better than
        ``x``, positive if the loss only rose beyond it, and 0 if the loss never changed.
    """
    # A large sum is noisy in its last two digits. At 4 past zero, a sigmoid has covered 98%.
    rounding, distance = 1e-8 + 1e-14 * abs(loss), x @ outward + 4
    last, least = x, 0.0
    for step in np.linspace(0, distance, min(math.ceil(distance), 100) + 1)[1:]:
        point = x - step * outward
        change = likelihood.loss_and_gradient(point)[0] - loss
        if change > least + rounding:
            return last, least if least < -rounding else change
        last, least = point, min(least, change)
    return (last, least) if least < -rounding else (x, 0.0)


def _examine(
    likelihood: Likelihood, x: np.ndarray, hessian: np.ndarray, at_edge: list[int], held: np.ndarray
) -> tuple[Maximum, float, np.ndarray]:
    """Judge from the gradient and the Hessian whether ``x`` is a maximum of the likelihood.

    Returns:
        The ``Maximum`` that describes ``x``; the log-likelihood that a Newton step promises to
        gain, which is inf at a saddle; and the point from which to search on.
    """
    loss, gradient = likelihood.loss_and_gradient(x)
    curvatures, directions = _principal_directions(hessian, _axis_scales(hessian), held)
    is_ill_conditioned = bool((np.abs(curvatures) < _ILL_CONDITIONED).any())
    lengths = np.ones(len(directions))
    if is_ill_conditioned:
        curvatures, directions, lengths = _measure_again(likelihood, x, curvatures, directions)
    sizes = np.maximum(np.abs(curvatures), _SINGULAR)
    units = directions / np.sqrt(sizes)[:, None]
    is_curved = np.array(
        [
            size > _SINGULAR and _is_quadratic(likelihood, x, gradient, unit, np.sign(curvature))
            for unit, size, curvature in zip(units, sizes, curvatures, strict=True)
        ],
        bool,
    )
    # What a Newton step promises: half of g' H^-1 g.
    gain, onward = float(np.sum((units @ gradient) ** 2) / 2), x
    curved = units[is_curved & (curvatures > 0)]
    if len(saddles := units[is_curved & (curvatures < 0)]):
        gain = math.inf
        points = [x + step * saddles[0] for step in (0, 0.01, -0.01, 0.1, -0.1, 1, -1)]
        onward = min(points, key=lambda point: likelihood.loss_and_gradient(point)[0])
    elif gain < 1e-4:  # so near that rounding may defeat a line search, but not a Newton step
        slopes = curved @ gradient
        new_loss, new_gradient = likelihood.loss_and_gradient(x - slopes @ curved)
        if new_loss < loss + 1e-4 and np.sum((curved @ new_gradient) ** 2) < np.sum(slopes**2) / 2:
            onward = x - slopes @ curved
    elif is_ill_conditioned:  # BFGS's units are too short to travel along the weakest direction
        newton = (curved @ gradient) @ curved
        points = [x - step * newton for step in (0, 1, 0.5, 0.1, 0.01)]
        onward = min(points, key=lambda point: likelihood.loss_and_gradient(point)[0])
    unused = [index for index in np.flatnonzero(held) if index not in at_edge]
    flat = np.concatenate([(directions / lengths[:, None])[~is_curved], np.eye(len(x))[unused]])
    is_reached = gain < _CLOSE and bool(np.isfinite(hessian[np.ix_(~held, ~held)]).all())
    return Maximum(x, loss, is_reached, at_edge, curved, flat), gain, onward


def _measure_again(
    likelihood: Likelihood, x: np.ndarray, curvatures: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Recompute the eigenvalues and directions of an ill-conditioned Hessian more accurately.

    A covariate far from zero makes its coefficient nearly collinear with the intercept. Rounding
    then hides their difference in the Hessian's entries, but not in a derivative along it. So the
    Hessian is evaluated again along the first directions, each scaled to about unit curvature.

    Returns:
        The new eigenvalues, the new directions, and the length of each direction in the old units.
    """
    stretches = np.maximum(np.abs(curvatures), _SINGULAR) ** -0.5
    units = directions * stretches[:, None]
    hessian = likelihood.hessian_along(x, units)
    if not np.isfinite(hessian).all():
        return curvatures, directions, np.ones(len(units))
    curvatures, vectors = np.linalg.eigh(hessian)
    return curvatures, vectors.T @ units, np.linalg.norm(vectors.T * stretches, axis=1)


def _is_quadratic(
    likelihood: Likelihood, x: np.ndarray, gradient: np.ndarray, unit: np.ndarray, curvature: float
) -> bool:
    """Say whether the loss is about quadratic along the direction ``unit``, with this curvature.

    It is if a small step each way changes the gradient as predicted, to within a factor of 2.
    """
    if curvature == 0 or not math.isfinite(curvature):
        return False
    for step in (_PROBE, -_PROBE):
        loss, moved = likelihood.loss_and_gradient(x + step * unit)
        if loss == math.inf or not 0.5 < (moved - gradient) @ unit / (step * curvature) < 2:
            return False
    return True


def _axis_scales(hessian: np.ndarray) -> np.ndarray:
    """Return each coordinate's standard error if the others were known, or 1 where it has none."""
    curvatures = np.abs(np.diag(hessian))
    return np.where(np.isfinite(curvatures) & (curvatures > 1e-200), curvatures, 1.0) ** -0.5


def _principal_directions(
    hessian: np.ndarray, scale: np.ndarray, held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hessian's eigenvalues and eigenvectors, in the units that ``scale`` gives.

    The held coordinates are left out. The eigenvectors are returned as rows, in the original units.
    """
    axes = np.diag(scale)[~held]
    curvatures, vectors = np.linalg.eigh(axes @ np.where(np.isfinite(hessian), hessian, 0) @ axes.T)
    return curvatures, vectors.T @ axes
