"""Where each chain starts, and its first metric.

Every chain is given its own draw from the prior, and looks for a mode from there. Chains that find
different modes start at different modes, so R-hat can reveal them. If the posterior's mass does not
lie near the mode, as in a funnel, the chain starts at its draw, and warm-up does all the work.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from numpyro_nac.inference.fitting import Fitting
from numpyro_nac.inference.laplace import Laplace, find_laplace, is_usable
from numpyro_nac.inference.mode import Loss, descend
from numpyro_nac.inference.nuts.transition import State, Transition

# A mode with less than exp(-this) of the best one's mass adds nothing to the posterior, but a chain
# that started there might never leave.
_NEGLIGIBLE = 25.0
_OVERDISPERSION = 1.5  # how many times wider than the normal approximation the starts are spread


class Start(NamedTuple):
    """A chain's first state and metric, and whether that metric is the curvature at a mode."""

    state: State
    factor: np.ndarray
    is_at_mode: bool


def find_starts(fitting: Fitting, transition: Transition, num_chains: int) -> list[Start]:
    """Return a start for each chain, or raise an error if no point has a finite density."""
    density, workers, loss = fitting.density, fitting.workers, transition.loss
    workers.announce("Finding the mode", "gradients")
    centre = fitting.finite_start(loss)
    scattered = _scatter(fitting, loss, centre, num_chains)

    def without_mode(state: State) -> Start:
        # Where the density is steep, a step of 1 / slope changes it by about one unit.
        scales = np.minimum(density.spread, np.sqrt(density.spread / np.abs(state.gradient)))
        return Start(state, np.diag(scales) if transition.is_dense else scales, False)

    if not transition.is_dense:
        return [without_mode(state) for state in scattered]
    first = find_laplace(loss, centre, np.diag(density.spread), workers)
    if not is_usable(first, loss, density.prior_points, fitting.rng):
        return [without_mode(state) for state in scattered]
    whiten = np.linalg.inv(first.factor)

    def is_at_first(point: np.ndarray, potential: float) -> bool:
        distance = np.sum((whiten @ (point - first.centre)) ** 2)
        return distance < 1 + len(point) / 2 and abs(potential - first.potential) < 1 + distance

    def search(task: tuple[State, np.random.Generator]) -> tuple[Laplace, bool]:
        point, _ = descend(loss, task[0].point, first.factor.T, 200, 1e-2, is_at_first)
        if is_at_first(point, loss(point)[0]):
            return first, True
        own = find_laplace(loss, point, np.diag(density.spread), workers)
        return own, is_usable(own, loss, density.prior_points, task[1])

    found = workers.map(search, zip(scattered, fitting.rng.spawn(num_chains), strict=True))
    best = max([first, *(mode for mode, usable in found if usable)], key=lambda x: x.log_mass)
    starts = []
    for state, (mode, usable) in zip(scattered, found, strict=True):
        if usable and mode.log_mass > best.log_mass - _NEGLIGIBLE:
            starts.append(_around(mode, loss, fitting.rng))
        elif usable or mode.potential > best.potential + _NEGLIGIBLE + len(centre):
            starts.append(_around(best, loss, fitting.rng))
        else:
            starts.append(without_mode(state))
    return starts


def _scatter(fitting: Fitting, loss: Loss, centre: np.ndarray, count: int) -> list[State]:
    """Return states that are as far from ``centre`` as the prior's draws are from its median.

    They come in opposite pairs, so that even two chains find both of two mirrored modes.
    """
    density, potential = fitting.density, loss(centre)[0]
    offsets = density.prior_points[np.arange(count) // 2 % len(density.prior_points)]
    offsets = (offsets - density.guess) * (-1.0) ** np.arange(count)[:, None]
    # A vague prior's draws are absurd, and a search from one would take hundreds of steps.
    highest = potential + 2 * abs(potential) + 100 * len(centre)
    return [_towards(loss, centre, offset, highest) for offset in offsets]


def _around(mode: Laplace, loss: Loss, rng: np.random.Generator) -> Start:
    """Return a start at a draw from a widened normal approximation."""
    z = _OVERDISPERSION * rng.standard_normal(len(mode.centre))
    state = _towards(loss, mode.centre, mode.factor @ z, mode.potential + float(z @ z) + 5)
    return Start(state, mode.factor, True)


def _towards(loss: Loss, centre: np.ndarray, offset: np.ndarray, highest: float) -> State:
    """Halve an offset from ``centre`` until the potential there is at most ``highest``."""
    for shrinkage in [*0.5 ** np.arange(30), 0.0]:
        point = centre + shrinkage * offset
        potential, gradient = loss(point)
        if potential < math.inf and potential <= highest:
            break
    return State(point, potential, gradient)
