"""Where each chain starts, and its first metric.

Every chain looks for a mode from its own point far out in the prior. Chains that find different
modes start at different modes, so R-hat can reveal them. If the posterior's mass does not lie near
a mode, as in a funnel, the chains start at draws from the prior, and warm-up does all the work.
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
_TAILS = (0.08, 0.02, 0.25)  # the prior's probability beyond the starts of each pair of searches
# On large data each step of those searches is dear, so they get fewer steps.
_FEWEST_STEPS, _MOST_STEPS, _CELLS_A_SEARCH = 40, 200, 2e6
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
    if not transition.is_dense:
        return _starts_without_mode(fitting, transition, centre, num_chains)
    first = find_laplace(loss, centre, np.diag(density.spread), workers)
    if not is_usable(first, loss, density.prior_points, fitting.rng):
        return _starts_without_mode(fitting, transition, centre, num_chains)
    whiten = np.linalg.inv(first.factor)
    max_steps = int(np.clip(_CELLS_A_SEARCH / density.cells, _FEWEST_STEPS, _MOST_STEPS))

    def is_at_first(point: np.ndarray, potential: float) -> bool:
        distance = np.sum((whiten @ (point - first.centre)) ** 2)
        return distance < 1 + len(point) / 2 and abs(potential - first.potential) < 1 + distance

    def search(task: tuple[State, np.random.Generator]) -> tuple[Laplace, bool]:
        point, _ = descend(loss, task[0].point, first.factor.T, max_steps, 1e-2, is_at_first)
        potential = loss(point)[0]
        # Measuring the curvature is costly, so it is skipped where the density is negligible.
        if is_at_first(point, potential) or potential > first.potential + _NEGLIGIBLE + len(point):
            return first, True
        own = find_laplace(loss, point, np.diag(density.spread), workers)
        return own, is_usable(own, loss, density.prior_points, task[1])

    far = _far_apart(fitting, loss, centre, num_chains)
    found = workers.map(search, zip(far, fitting.rng.spawn(num_chains), strict=True))
    best = max([first, *(mode for mode, usable in found if usable)], key=lambda x: x.log_mass)
    modes: list[Laplace | None] = []
    for mode, usable in found:
        if usable:
            modes.append(mode if mode.log_mass > best.log_mass - _NEGLIGIBLE else best)
        else:  # The search failed, or it found a region that a normal does not describe.
            is_negligible = mode.potential > best.potential + _NEGLIGIBLE + len(centre)
            modes.append(best if is_negligible else None)
    # The first search belongs to no chain, but its mode needs one as much as any other does.
    is_needed = first is best or (num_chains > 1 and first.log_mass > best.log_mass - _NEGLIGIBLE)
    if is_needed and not any(mode is first for mode in modes):
        modes[np.argmin([mode.log_mass if mode else -math.inf for mode in modes])] = first
    others = iter(_starts_without_mode(fitting, transition, centre, sum(x is None for x in modes)))
    return [_around(mode, loss, fitting.rng) if mode else next(others) for mode in modes]


def _far_apart(fitting: Fitting, loss: Loss, centre: np.ndarray, count: int) -> list[State]:
    """Return states in the tails of the prior, from which to search for modes.

    Each coordinate is at a low or a high quantile of its prior. The states come in opposite pairs,
    so that even two chains find both of two mirrored modes.
    """
    density = fitting.density
    # A vague prior's tails are absurd, and a search from there would take hundreds of steps.
    potentials = [abs(loss(point)[0]) for point in (centre, density.guess)]
    highest = 1000 * (max(x for x in potentials if x < math.inf) + len(centre))
    states = []
    for pair in range(math.ceil(count / 2)):
        tail = _TAILS[pair % len(_TAILS)]
        low, high = np.quantile(density.prior_points, [tail, 1 - tail], axis=0)
        is_high = fitting.rng.random(len(centre)) < 0.5
        for point in np.where(is_high, high, low), np.where(is_high, low, high):
            states.append(_towards(loss, centre, point - centre, highest))
    return states[:count]


def _starts_without_mode(
    fitting: Fitting, transition: Transition, centre: np.ndarray, count: int
) -> list[Start]:
    """Return starts in opposite pairs, as far from ``centre`` as the prior's draws are spread."""
    density, starts = fitting.density, []
    for index in range(count):
        draw = density.prior_points[index // 2 % len(density.prior_points)]
        # The sampler comes down from a poor density far more slowly than a search does.
        highest = 3 * abs(transition.loss(centre)[0]) + 100 * len(centre)
        state = _towards(transition.loss, centre, (-1) ** index * (draw - density.guess), highest)
        # The metric's own estimate, from a single distance and a single gradient.
        scales = np.minimum(density.spread, np.sqrt(density.spread / np.abs(state.gradient)))
        starts.append(Start(state, np.diag(scales) if transition.is_dense else scales, False))
    return starts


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
