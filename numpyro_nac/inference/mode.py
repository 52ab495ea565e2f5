"""The search for the point where a loss is least, which all three ways of fitting share.

For ``fit_mle`` the loss is minus the log-likelihood. For ``fit_nuts`` and ``fit_svi`` it is minus
the log posterior density, and its least value is at the posterior's mode.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import minimize

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""Gives the loss at a point and its gradient; or inf and zeros if either cannot be computed."""

_RANDOM_STARTS = 20


def find_start(loss: Loss, guess: np.ndarray, places: Sequence[slice]) -> np.ndarray:
    """Return a point from which to search, with a finite loss if one can be found.

    A vague prior guesses wildly, so each site starts at its guess or at zero, whichever is better.
    If the loss is not finite there, random points around it are tried.

    Args:
        loss: The function to minimise.
        guess: The priors' medians, or the user's starting values, on the unconstrained scale.
        places: The slices of the sites that may be moved, because the user gave them no value.
    """
    zero = guess.copy()
    for place in places:
        zero[place] = 0.0
    (least, best), (_, other) = sorted(((loss(x)[0], x) for x in (guess, zero)), key=lambda p: p[0])
    for place in places:
        swapped = best.copy()
        swapped[place] = other[place]
        if (value := loss(swapped)[0]) < least:
            least, best = value, swapped
    rng, x = np.random.default_rng(0), best.copy()
    for attempt in range(_RANDOM_STARTS if least == math.inf else 0):
        for place in places:
            x[place] = best[place] + rng.uniform(-1, 1, x[place].shape) * (1 + attempt / 2)
        if loss(x)[0] < math.inf:
            return x
    return best


def descend(
    loss: Loss,
    start: np.ndarray,
    basis: np.ndarray,
    max_steps: int,
    tolerance: float,
    has_arrived: Callable[[np.ndarray, float], bool] | None = None,
) -> tuple[np.ndarray, int]:
    """Run SciPy's BFGS, and return the best point that it saw and its number of steps.

    Args:
        loss: The function to minimise.
        start: The first point.
        basis: The directions in which to search, as rows. Each should be about one standard error
            long, so that the parameters' own units do not matter.
        max_steps: The most BFGS iterations.
        tolerance: The search ends when the slope along every direction is smaller than this.
        has_arrived: Ends the search early if it is true of the best point and its loss.
    """
    least, best = math.inf, start

    def along_basis(steps: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal least, best
        point = start + steps @ basis
        value, gradient = loss(point)
        if value < least:  # A line search that fails forgets what it found.
            least, best = value, point
        return value, basis @ gradient

    def stop_on_arrival(steps: np.ndarray) -> None:
        if has_arrived and has_arrived(best, least):
            raise StopIteration

    result = minimize(
        along_basis,
        np.zeros(len(basis)),
        jac=True,
        method="BFGS",
        callback=stop_on_arrival,
        options={"maxiter": max_steps, "gtol": tolerance},
    )
    return best, result.nit
