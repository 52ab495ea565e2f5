"""A chain's warm-up, which tunes its metric and its step size for as long as they need it.

Warm-up runs in windows of growing length. The draws and gradients of each window correct the
metric. A chain that starts with a good normal approximation is done after the first window.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from numpyro_nac.inference.nuts import metric
from numpyro_nac.inference.nuts.starts import Start
from numpyro_nac.inference.nuts.transition import MassMatrix, State, Transition

# A chain with no mode first travels to the posterior's mass. Its scales change on the way, so it
# estimates only those, and often.
_TRAVEL_WINDOWS = (5, 5, 5, 5, 10, 10, 10)
_WINDOWS_FROM_MODE = (20, 30, 60, 120)
_WINDOWS_AFTER_TRAVEL = (15, 20, 30, 60, 120, 200)
_NEARLY_NORMAL = 0.03  # of ``metric.mismatch``
_SETTLED = 1.5  # of ``metric.largest_change``
# The mean acceptance probability to aim for. A posterior whose curvature varies needs shorter
# steps, and one that has shown divergences needs shorter ones still.
_TARGET_IF_NORMAL, _TARGET, _TARGET_IF_DIVERGING = 0.8, 0.87, 0.96


class Tuned(NamedTuple):
    """A chain after its warm-up."""

    state: State
    step_size: float
    mass: MassMatrix


class _Chain:
    """A chain during warm-up, whose step size follows its acceptance rate.

    The rule is Robbins and Monro's, on the log of the step size. Its gain falls only when the error
    changes sign (Kesten's rule), so a step size that is far off is put right in a few draws.
    """

    def __init__(self, start: Start, transition: Transition, rng: np.random.Generator) -> None:
        self.state, self.factor = start.state, start.factor
        self.transition, self.rng = transition, rng
        # For a standard normal in d dimensions, this accepts about 80% of the time.
        self.log_step = math.log(min(1.6 * len(start.factor) ** -0.25, 1.0))
        self.reversals, self.last_error = (4 if start.is_at_mode else 0), 0.0
        self.divergences = 0

    def run(
        self, length: int, target: float, is_full_depth: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take some draws, and return their points and gradients as rows.

        The step size ends at its mean over all but the first third of them, and ``divergences``
        counts the divergent draws among those.
        """
        mass, states, log_steps = self.transition.mass_matrix(self.factor), [], []
        self.divergences = 0
        for index in range(length):
            self.state, statistics = self.transition(
                self.state, math.exp(self.log_step), mass, self.rng, is_full_depth
            )
            error = statistics.acceptance_rate - target
            self.reversals += error * self.last_error < 0
            self.log_step += 2 * error / (1 + self.reversals) ** 0.75
            self.last_error = error
            states.append(self.state)
            if index >= length // 3:
                log_steps.append(self.log_step)
                self.divergences += bool(statistics.diverging)
        self.log_step = float(np.mean(log_steps or self.log_step))
        return np.array([x.point for x in states]), np.array([x.gradient for x in states])

    def change_metric(self, factor: np.ndarray) -> float:
        """Adopt a new metric, and return the greatest ratio by which it changes a scale."""
        change, self.factor = metric.largest_change(self.factor, factor), factor
        self.reversals = min(self.reversals, 2 if change > 2 else 8)
        return change


def warm_up(
    start: Start,
    transition: Transition,
    num_warmup: int | None,
    target_accept_prob: float | None,
    rng: np.random.Generator,
) -> Tuned:
    """Tune one chain, in ``num_warmup`` draws if that is given, or else until it settles."""
    chain, target = _Chain(start, transition, rng), target_accept_prob or _TARGET_IF_NORMAL
    travel = () if start.is_at_mode else _TRAVEL_WINDOWS
    windows = [*travel, *(_WINDOWS_AFTER_TRAVEL if travel else _WINDOWS_FROM_MODE)]
    if num_warmup is not None:
        windows = _fitted_into(windows, num_warmup - num_warmup // 4)
    taken, is_normal = 0, False
    for index, length in enumerate(windows):
        points, gradients = chain.run(length, target, is_full_depth=taken >= 50 + sum(travel))
        taken += length
        if index < len(travel):
            scales = np.diag(chain.factor) if transition.is_dense else chain.factor
            scales = metric.diagonal_factor(points, gradients, scales)
            chain.change_metric(np.diag(scales) if transition.is_dense else scales)
            continue
        is_normal = metric.mismatch(points, gradients, chain.factor) < _NEARLY_NORMAL
        if is_normal and start.is_at_mode and num_warmup is None:
            break
        change = chain.change_metric(metric.improved_factor(points, gradients, chain.factor))
        target = target_accept_prob or (_TARGET_IF_NORMAL if is_normal else _TARGET)
        if num_warmup is None and change < _SETTLED and taken >= 50 + 3 * sum(travel):
            break
    if num_warmup is not None:
        has_diverged = chain.divergences and not target_accept_prob and not is_normal
        chain.run(num_warmup - taken, _TARGET_IF_DIVERGING if has_diverged else target)
    elif not (is_normal and start.is_at_mode):
        divergences = chain.divergences
        chain.run(max(25, taken // 4), target)
        if (divergences or chain.divergences) and not target_accept_prob:
            chain.reversals = min(chain.reversals, 2)
            chain.run(60, _TARGET_IF_DIVERGING)
    return Tuned(chain.state, math.exp(chain.log_step), transition.mass_matrix(chain.factor))


def _fitted_into(windows: list[int], total: int) -> list[int]:
    """Return as many of the windows as fit into ``total`` draws. The last takes what is left."""
    kept = windows[: np.searchsorted(np.cumsum(windows), total, side="right")]
    return [*kept[:-1], total - sum(kept[:-1])] if kept else []
