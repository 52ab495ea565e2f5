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
_LEAST_DRAWS_AFTER_TRAVEL = 200  # since such a chain may seem settled while it is still on its way
_FIRST_WINDOW, _LONGEST_WINDOW = 20, 160
# While a window changes some scale by more than this ratio, the next one is as short as the first.
_UNSETTLED, _MOST_REPEATS = 3.0, 6
_SETTLED = 1.5  # A smaller ratio ends the windows.
_TARGET_IF_DIVERGING = 0.96


class _Care(NamedTuple):
    """How carefully a chain is tuned, which depends on how far its posterior is from normal.

    The further that is, the more the curvature varies from place to place. The steps must then be
    short enough for the most curved places, and it takes more draws to come across those.

    Attributes:
        mismatch: The greatest ``metric.mismatch`` for which this is enough care.
        target: The mean acceptance probability to aim for.
        least_draws: The fewest draws in the windows.
        final_draws: The number of draws after the last window, which tune only the step size.
        caution: The log of the final step size is this many standard deviations below its mean.
    """

    mismatch: float
    target: float
    least_draws: int
    final_draws: int
    caution: float


_CARE = (
    _Care(mismatch=0.03, target=0.75, least_draws=20, final_draws=15, caution=0.0),
    _Care(mismatch=0.12, target=0.85, least_draws=60, final_draws=30, caution=0.0),
    _Care(mismatch=math.inf, target=0.9, least_draws=140, final_draws=75, caution=1.0),
)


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

    def __init__(
        self,
        start: Start,
        transition: Transition,
        users_target: float | None,
        rng: np.random.Generator,
    ) -> None:
        self.state, self.factor = start.state, start.factor
        self._transition, self._users_target, self._rng = transition, users_target, rng
        # For a standard normal in d dimensions, this accepts about 75% of the time.
        self.log_step = math.log(min(1.85 * len(start.factor) ** -0.25, 1.2))
        is_good_guess = start.is_at_mode and users_target is None  # so the gain can start low
        self._reversals, self._last_error = (25 if is_good_guess else 0), 0.0
        self.log_step_spread, self.divergences, self.num_draws = 0.0, 0, 0

    def run(
        self, length: int, target: float, is_full_depth: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take some draws, and return their points and gradients as rows.

        The user's own target, if there is one, replaces ``target``. The first third of the draws
        let the step size settle. Over the others, ``log_step`` and ``log_step_spread`` are the
        mean and the standard deviation of its log, and ``divergences`` counts those that diverged.
        """
        target = self._users_target or target
        if target > _CARE[-1].target:  # The errors upwards are then tiny, and need a high gain.
            self._reversals = min(self._reversals, 2)
        mass, states, log_steps = self._transition.mass_matrix(self.factor), [], []
        self.divergences, self.num_draws = 0, self.num_draws + length
        for index in range(length):
            self.state, statistics = self._transition(
                self.state, math.exp(self.log_step), mass, self._rng, is_full_depth
            )
            error = statistics.acceptance_rate - target
            self._reversals += error * self._last_error < 0
            self.log_step += 2 * error / (1 + self._reversals) ** 0.75
            self._last_error = error
            states.append(self.state)
            if index >= length // 3:
                log_steps.append(self.log_step)
                self.divergences += bool(statistics.diverging)
        if log_steps:
            self.log_step, self.log_step_spread = np.mean(log_steps), float(np.std(log_steps))
        return np.array([x.point for x in states]), np.array([x.gradient for x in states])

    def change_metric(self, factor: np.ndarray) -> float:
        """Adopt a new metric, and return the greatest ratio by which it changes a scale."""
        change, self.factor = metric.largest_change(self.factor, factor), factor
        self._reversals = min(self._reversals, 2 if change > 2 else 8)
        return change


def warm_up(
    start: Start,
    transition: Transition,
    num_warmup: int | None,
    target_accept_prob: float | None,
    rng: np.random.Generator,
) -> Tuned:
    """Tune one chain, in ``num_warmup`` draws if that is given, or else until it settles."""
    chain = _Chain(start, transition, target_accept_prob, rng)
    budget = math.inf if num_warmup is None else num_warmup - num_warmup // 4
    if not start.is_at_mode:
        _travel(chain, budget)
    care = _tune_metric(chain, budget, 0 if start.is_at_mode else _LEAST_DRAWS_AFTER_TRAVEL)
    has_diverged = chain.divergences > 0
    if num_warmup is not None:
        target = _TARGET_IF_DIVERGING if has_diverged else care.target
        chain.run(num_warmup - chain.num_draws, target)
    elif chain.factor is not start.factor or has_diverged:
        if not has_diverged:
            chain.run(care.final_draws, care.target)
        if has_diverged or chain.divergences:
            chain.run(_CARE[-1].final_draws, _TARGET_IF_DIVERGING)
    step_size = math.exp(chain.log_step - care.caution * chain.log_step_spread)
    return Tuned(chain.state, step_size, transition.mass_matrix(chain.factor))


def _travel(chain: _Chain, budget: float) -> None:
    """Move a chain that has no mode towards the posterior's mass, in at most ``budget`` draws."""
    is_dense = chain.factor.ndim == 2
    for length in _TRAVEL_WINDOWS:
        if chain.num_draws + length <= budget:
            window = chain.run(length, _CARE[0].target, is_full_depth=False)
            scales = np.diag(chain.factor) if is_dense else chain.factor
            scales = metric.diagonal_factor(*window, scales)
            chain.change_metric(np.diag(scales) if is_dense else scales)


def _tune_metric(chain: _Chain, budget: float, least_draws: int) -> _Care:
    """Run the windows that correct the metric, and return the care that the posterior needs.

    They go on until the chain has taken ``budget`` draws. If that is infinite, they end when the
    metric has settled, and the chain has taken at least ``least_draws``.
    """
    care, length, repeats, change = _CARE[0], _FIRST_WINDOW, 0, math.inf
    while (left := budget - chain.num_draws) >= _FIRST_WINDOW / 2:
        length = int(left) if left < 2 * length else length
        window = chain.run(length, care.target, change < _UNSETTLED or length > _FIRST_WINDOW)
        mismatch = metric.mismatch(*window, chain.factor)
        care = next((care for care in _CARE if mismatch < care.mismatch), _CARE[-1])
        may_end = budget == math.inf and chain.num_draws >= max(least_draws, care.least_draws)
        if may_end and care is _CARE[0] and change == math.inf:
            break  # The curvature at the mode was right, and the step size is tuned to it.
        change = chain.change_metric(metric.improved_factor(*window, chain.factor))
        if may_end and (change < _SETTLED or length >= _LONGEST_WINDOW):
            break
        if change > _UNSETTLED and length == _FIRST_WINDOW and repeats < _MOST_REPEATS:
            repeats += 1
        else:
            length *= 2
    return care
