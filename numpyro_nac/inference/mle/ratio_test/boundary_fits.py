"""Find the boundaries of a model's parameters, and the best fit on each.

The search works with unconstrained numbers, which put a boundary at infinity. A boundary at which
the model still exists, such as a cure fraction of 0, shows as a direction in which the likelihood
levels off. One at which it does not, such as a Weibull shape of 0, cannot hold a null hypothesis.

A null model that lies on a boundary cannot fit better than the best fit there. If it has just one
parameter fewer, it is that whole boundary, and has the very same log-likelihood.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg, optimize

from numpyro_nac.inference.mle.compiled import CompiledLikelihood
from numpyro_nac.inference.mle.search import Maximum

# On a log scale, each stride takes a parameter 400 times closer to its boundary.
_STRIDE, _MOST_STRIDES = 6.0, 6
_NEGLIGIBLE = 1e-6  # of the log-likelihood


def fits_on_boundaries(
    likelihood: CompiledLikelihood, maximum: Maximum
) -> Iterator[tuple[int, float]]:
    """Yield, for each boundary, the index of its unconstrained number and the best log-likelihood.

    The log-likelihood is NaN if the search on that boundary failed.
    """
    for index, value in enumerate(maximum.x):
        for sign in -1, 1:
            if index in maximum.at_edge and sign * value > 0:
                yield index, -maximum.loss
            elif (start := _walk_to_boundary(likelihood, maximum, index, sign)) is not None:
                yield index, _best_with_held(likelihood, maximum, index, start)


def _walk_to_boundary(
    likelihood: CompiledLikelihood, maximum: Maximum, index: int, sign: int
) -> np.ndarray | None:
    """Move one number of the maximum until the likelihood levels off; None if it does not."""
    x, found, least = maximum.x, None, math.inf
    for _ in range(_MOST_STRIDES):
        x = x + sign * _STRIDE * (np.arange(len(x)) == index)
        loss, gradient = likelihood.loss_and_gradient(x)
        # A loss that approaches its limit exponentially is as far from the limit as its slope.
        left = abs(gradient[index])
        if found is None:  # a loss that is linear or convex has at least twice this slope
            least = abs(loss - maximum.loss) / _STRIDE / 2
        if loss == math.inf or left >= least:  # later on, this means that rounding has taken over
            break
        found, least = x, left
        if left < _NEGLIGIBLE:
            break
    return found


def _best_with_held(
    likelihood: CompiledLikelihood, maximum: Maximum, index: int, start: np.ndarray
) -> float:
    """Return the highest log-likelihood with one number held as in ``start``, or NaN on failure."""
    # An estimate on another boundary has no gradient to leave it by, so it starts inside.
    others, start = [other for other in maximum.at_edge if other != index], start.copy()
    start[others] = np.clip(start[others], -4, 4)
    curved = linalg.null_space(maximum.curved[None, :, index]).T @ maximum.curved
    basis = np.concatenate([curved, np.eye(len(start))[others]])
    if not len(basis):
        return -likelihood.loss_and_gradient(start)[0]

    def objective(step: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = likelihood.loss_and_gradient(start + step @ basis)
        return loss, basis @ gradient

    result = optimize.minimize(objective, np.zeros(len(basis)), jac=True, method="BFGS")
    is_found = math.isfinite(result.fun) and np.abs(result.jac).max() < 1e-2
    return -float(result.fun) if is_found else math.nan
