"""Replace the normal approximation by the profile likelihood where the approximation is poor.

Beside a boundary, the logarithm of a parameter has a huge standard error, and its normal
distribution reaches values that the data rule out. We call an unconstrained coordinate *skewed* if
it lies on a boundary, or if its profile likelihood disagrees with its Wald interval. The table's
entries that move with a skewed coordinate get profile-likelihood limits, and draws follow that
coordinate's profile.

The likelihood may also be high only along a bent ridge, as when an uncentred covariate's effect is
divided by a shape. Each parameter is then nearly normal, but a function of several is not.

A *score* here is a standard normal quantile, such as 1.96, and not a gradient. The signed root of a
likelihood-ratio statistic is on the same scale.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from numpyro_nac.inference.mle.compiled import CompiledLikelihood
from numpyro_nac.inference.mle.profile import Path, Profiler, Variance
from numpyro_nac.inference.mle.ridge import Bend, find_bend
from numpyro_nac.inference.mle.search import Maximum


def normal_score(level: float) -> float:
    """Return the number of standard errors on each side of a normal interval at this level."""
    return float(-special.ndtri((1 - float(level)) / 2))


HIGHEST_LEVEL = 0.9999
USUAL_SCORE = normal_score(0.95)
# Limits are found at these levels and interpolated between them, so that a pickle needs no data.
_SCORES = [normal_score(level) for level in (0.25, 0.5, 0.8, 0.9, 0.95, 0.99, 0.999, HIGHEST_LEVEL)]
# The signed root of the likelihood ratio may be this far from 1.96 at a limit of Wald's interval.
_MOST_SCORE_ERROR = 0.55
# An entry moves with a coordinate if it changes by this many of its own standard errors within that
# coordinate's interval. A boundary could then shift its limits by a tenth of a standard error.
_LEAST_MOVE = 0.6
# If a straight line has a higher score than this at both of Wald's limits, it has left a bent
# ridge, and normal draws would give a prediction about twice the band that it should have.
_MOST_BEND = 3.0


class Departures(NamedTuple):
    """How a likelihood departs from its normal approximation.

    Attributes:
        paths: The profile of each skewed coordinate, by its index.
        has_bent_ridge: Whether the likelihood's ridge bends in a way that draws cannot follow.
        bend: The correction with which draws follow the ridge, if they need one.
    """

    paths: dict[int, Path]
    has_bent_ridge: bool
    bend: Bend | None = None


class Profiles:
    """A fit's profile likelihoods, which are computed when they are first needed.

    A pickle holds the results for every covariance, but not the likelihood, which has the data.

    Args:
        likelihood: The model's compiled likelihood.
        maximum: Where the search ended.
        names: The sites in the table.
        variances: Each covariance that a table may ask for. A method's ``variance`` is an index
            into these.
        drawn_limit: Gives, for a normal score and such an index, the deterministic entries' limits
            under normal draws. It is None if the table has no such entries.
    """

    def __init__(
        self,
        likelihood: CompiledLikelihood,
        maximum: Maximum,
        names: list[str],
        variances: Sequence[Variance],
        drawn_limit: Callable[[float, int], np.ndarray] | None,
    ) -> None:
        self._drawn_limit = drawn_limit
        self._profilers = [Profiler(likelihood, maximum, names, each) for each in variances]
        self._departures: dict[int, Departures] = {}
        self._limits: dict[int, dict[int, np.ndarray]] = {}
        self.has_flat_directions = bool(len(maximum.flat))

    def departures(self, variance: int) -> Departures:
        """Return how the likelihood departs from the normal one that has this variance."""
        if variance not in self._departures:
            profiler = self._profilers[variance]
            with profiler.likelihood.in_use():
                self._departures[variance] = _find_departures(profiler)
        return self._departures[variance]

    def limits(self, score: float, variance: int) -> dict[int, np.ndarray]:
        """Return the profile's limits for each line of the table whose normal ones may be poor.

        The result maps a line's index to its lower and upper limit at this score. They are NaN
        beyond ``HIGHEST_LEVEL``, and where the optimiser failed.
        """
        if variance not in self._limits:
            found, profiler = self.departures(variance), self._profilers[variance]
            drawn = np.zeros((0, 2))
            if limit := self._drawn_limit:
                drawn = np.transpose([limit(z, variance) for z in (-USUAL_SCORE, USUAL_SCORE)])
            with profiler.likelihood.in_use():
                self._limits[variance] = _limits(profiler, found, drawn)
        return {
            line: np.array([np.interp(score, [0, *_SCORES], side, right=np.nan) for side in sides])
            for line, sides in self._limits[variance].items()
        }

    def interval(self, line: int, score: float, variance: int) -> np.ndarray:
        """Return the two profile-likelihood limits of any line of the table, at any score."""
        if not self._profilers:
            raise ValueError(
                "A profile needs the data, and a saved or pickled fit holds none. Its table() "
                "still works. For a profile, fit again, as in "
                "fit_mle(model, *args, init_values=fit.params)."
            )
        scores = [*(step for step in _SCORES if step < score), score]
        profiler = self._profilers[variance]
        with profiler.likelihood.in_use():
            return profiler.limits(line, scores)[:, -1]

    def __getstate__(self) -> dict[str, object]:
        """Compute all that a table needs, and return it without the likelihood and its data."""
        for variance in range(len(self._profilers)):
            self.limits(USUAL_SCORE, variance)
        return vars(self) | {"_profilers": [], "_drawn_limit": None}

    def __deepcopy__(self, memo: object) -> Profiles:
        return self  # its results never change, and a copy through __getstate__ could not profile


def _find_departures(profiler: Profiler) -> Departures:
    """Test a fit's normal approximation: find its skewed coordinates, and any bend in its ridge.

    Each coordinate is first screened along a straight line, and is profiled only if it fails that.
    """
    maximum = profiler.maximum
    paths = {index: profiler.path(index, _SCORES) for index in maximum.at_edge}
    # A straight line costs two evaluations of the likelihood, and a path about a hundred.
    movable = map(int, np.flatnonzero(profiler.errors > 0))
    suspects = [index for index in movable if _disagree(_straight_scores(profiler, index, []))]
    for index in suspects:
        path = profiler.path(index, _SCORES)
        wald = maximum.x[index] + np.array([-USUAL_SCORE, USUAL_SCORE]) * profiler.errors[index]
        scores = np.interp(wald, path.points[:, index], path.scores)
        # A path also fails where the likelihood is -inf inside the supports, which is no skew.
        if _disagree(np.abs(scores)) and (path.is_complete or profiler.chart.outward[index]):
            paths[index] = path
    near_boundary = [index for index in paths if profiler.chart.outward[index]]
    if bend := find_bend(profiler, [index for index in near_boundary if profiler.errors[index]]):
        return Departures(paths, not bend.is_accurate, bend)
    # A line leaves a bent ridge at both of its ends, whereas a skew shows at only one.
    others = (index for index in suspects if index not in paths)
    scores = (_straight_scores(profiler, index, list(paths)) for index in others)
    return Departures(paths, any((both > _MOST_BEND).all() for both in scores))


def _straight_scores(profiler: Profiler, index: int, held: list[int]) -> np.ndarray:
    """Return the root of the likelihood-ratio statistic at one coordinate's two 95% Wald limits.

    Both would be 1.96 if the likelihood were normal. The other coordinates move along the straight
    line that the Hessian predicts, except those that are ``held``.
    """
    maximum, slopes = profiler.maximum, profiler.maximum.curved[:, index]
    inflation = (profiler.errors[index] / np.linalg.norm(slopes)) ** 2
    fixed = linalg.orth(maximum.curved[:, held])
    slopes = slopes - fixed @ (slopes @ fixed)
    step = USUAL_SCORE * np.sqrt(inflation) * (slopes / np.linalg.norm(slopes)) @ maximum.curved
    losses = [profiler.likelihood.loss_and_gradient(maximum.x + s * step)[0] for s in (-1, 1)]
    return np.sqrt(2 * (np.array(losses) - maximum.loss) / inflation)


def _disagree(scores: np.ndarray) -> bool:
    """Say whether roots of the likelihood ratio at Wald's 95% limits are too far from 1.96."""
    return not (np.abs(scores - USUAL_SCORE) <= _MOST_SCORE_ERROR).all()


def _limits(profiler: Profiler, departures: Departures, drawn: np.ndarray) -> dict[int, np.ndarray]:
    """Profile each line of the table whose limits under the normal approximation may be poor.

    Those are the lines that move with a skewed coordinate, or that normal draws misrepresent.

    Args:
        profiler: The profiler for the covariance in question.
        departures: How the likelihood departs from a normal one.
        drawn: The 95% limits under normal draws of the table's last lines, as (lines, 2).

    Returns:
        By line, the lower and upper limits at the score 0 and at ``_SCORES``, as two rows.
    """
    paths = departures.paths
    if not paths and not len(drawn):
        return {}
    maximum, estimates = profiler.maximum, profiler.entries(profiler.maximum.x)
    errors = np.linalg.norm(profiler.jacobian @ maximum.curved.T @ profiler.variance.root, axis=1)
    is_poor = profiler.depends_on[:, list(paths)].sum(axis=1) > 0
    if departures.bend:  # The table's normal draws do not follow the bend.
        is_poor |= profiler.depends_on[:, departures.bend.on_ridge].sum(axis=1) > 1
    # Tied nodes repeat one function on many lines, so only the first of those is profiled. Lines
    # are taken for one function if they agree exactly in their slopes and at several points.
    steps = np.random.default_rng(0).normal(size=(2, len(maximum.x))) * profiler.errors
    elsewhere = [profiler.entries(maximum.x + size * step) for step in steps for size in (-3, 3)]
    keys, seen = np.column_stack([estimates, *elsewhere, profiler.jacobian]), dict[bytes, int]()
    first = [seen.setdefault(key.tobytes(), line) for line, key in enumerate(keys)]
    limits_of = functools.cache(profiler.limits)
    for line, normal in enumerate(drawn, len(estimates) - len(drawn)):
        # A function of a single coordinate has been checked along with that coordinate.
        if not is_poor[line] and profiler.depends_on[line].sum() > 1:
            exact = limits_of(first[line], (USUAL_SCORE,))[:, 0] - estimates[line]
            ratios = (normal - estimates[line]) / exact
            is_poor[line] = (np.abs(ratios - 1) > _MOST_SCORE_ERROR / USUAL_SCORE).any()
    is_correlated = np.zeros_like(is_poor)
    for path in paths.values():
        for point in path.points[np.abs(path.scores) <= USUAL_SCORE][[0, -1]]:
            is_correlated |= np.abs(profiler.entries(point) - estimates) > _LEAST_MOVE * errors
    limits = {}
    for line in map(int, np.flatnonzero((is_poor | is_correlated) & np.isfinite(estimates))):
        found = limits_of(first[line], tuple(_SCORES))
        if is_poor[line] or not np.isnan(found[:, _SCORES.index(USUAL_SCORE)]).any():
            limits[line] = np.column_stack([np.full(2, estimates[line]), found])
    return limits
