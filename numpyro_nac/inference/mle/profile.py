"""Profile-likelihood limits: the extremes of a quantity over the well-supported parameters.

The limit at the *score* z, a standard normal quantile such as 1.96, is the largest or smallest
value that the quantity takes where the log-likelihood is within c z^2 / 2 of its maximum. SciPy's
SLSQP solves that problem, over the *positions* of a ``Chart`` around the maximum.

The *inflation* c is ordinarily 1. With a sandwich, it is the ratio of the quantity's sandwich
variance to its variance under the observed information, which is Rao and Scott's correction of a
likelihood ratio. A *coordinate* is one entry of the unconstrained vector of parameters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.optimize import minimize

from numpyro_nac.inference.mle.chart import Chart
from numpyro_nac.inference.mle.compiled import CompiledLikelihood
from numpyro_nac.inference.mle.search import Maximum

Quantity: TypeAlias = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""A function of a position in the chart, which returns a value and its gradient."""

_OPTIONS = {"maxiter": 60, "ftol": 1e-6}
_MOST_RESTARTS = 8
_SLACK = 1e-3  # a fall of the log-likelihood that is this close to its allowance has reached it
_REJECTED = 1e6  # stands for an infinite loss, which SLSQP's line search cannot take
_PATH_POINTS = 41  # on each side of the maximum


class Variance(NamedTuple):
    """How the estimates' covariance differs from the inverse of the observed information.

    Attributes:
        root: A matrix root of the covariance along the maximum's curved directions. It is the
            identity if the two do not differ.
        edge_inflation: The inflation for an estimate on a boundary, which has no standard error to
            take it from.
    """

    root: np.ndarray
    edge_inflation: float = 1.0


class Path(NamedTuple):
    """One coordinate's profile: the best vector for each of its values, in increasing order.

    Attributes:
        scores: The signed root of the likelihood-ratio statistic at each point. The scores stop
            early at a boundary.
        points: The unconstrained vectors, shaped (scores, coordinates).
        is_complete: False if the optimiser failed before the last score that was asked for.
    """

    scores: np.ndarray
    points: np.ndarray
    is_complete: bool


class Profiler:
    """Profiles the likelihood for the entries of some sites, or for single coordinates.

    Args:
        likelihood: The model's compiled likelihood.
        maximum: Where the search ended. Its flat directions, if any, are held fixed.
        names: The sites. An entry is known by its index among all of theirs, flattened in order.
        variance: The covariance that the limits should agree with.

    Attributes:
        errors: Each coordinate's standard error, which is 0 on a boundary.
    """

    def __init__(
        self, likelihood: CompiledLikelihood, maximum: Maximum, names: list[str], variance: Variance
    ) -> None:
        self.likelihood, self.maximum = likelihood, maximum
        self._names, self.variance = names, variance
        self.errors = np.linalg.norm(variance.root.T @ maximum.curved, axis=0)

    @functools.cached_property
    def chart(self) -> Chart:
        """The map from the optimiser's positions to the unconstrained vector."""
        return Chart(self.likelihood, self.maximum, self.errors, self.variance.edge_inflation)

    @functools.cached_property
    def jacobian(self) -> np.ndarray:
        """The entries' derivatives at the maximum, shaped (entries, coordinates)."""
        return self._jacobian_at(self.maximum.x)

    @functools.cached_property
    def depends_on(self) -> np.ndarray:
        """Whether each entry is a function of each coordinate, shaped (entries, coordinates)."""
        x = self.maximum.x  # a derivative may happen to be zero there, so look nearby as well
        nearby = x + np.random.default_rng(0).uniform(0.1, 0.2, len(x)) * self.errors.clip(max=1)
        return (np.abs(self.jacobian) > 0) | (np.abs(self._jacobian_at(nearby)) > 0)

    def entries(self, x: np.ndarray) -> np.ndarray:
        """Return the value of every entry at this unconstrained vector."""
        return self.likelihood.values_and_slopes(self._names, x, 0 * x)[0]

    def inflation(self, gradient: np.ndarray) -> float:
        """Return the inflation c for a quantity that has this gradient in the coordinates."""
        slopes = self.maximum.curved @ gradient
        if not slopes.any():
            return self.variance.edge_inflation
        return float(np.sum((slopes @ self.variance.root) ** 2) / np.sum(slopes**2))

    def limits(self, entry: int, scores: Sequence[float]) -> np.ndarray:
        """Return an entry's lower and upper limits at increasing scores, as (2, scores).

        A limit is infinite if the data do not bound the entry, and NaN if the optimiser failed.
        """
        axes = np.eye(len(self.maximum.x))[self.depends_on[entry]]
        estimate = self.entries(self.maximum.x)[entry]
        inflation, found = self.inflation(self.jacobian[entry]), np.full((2, len(scores)), np.nan)
        if not len(axes) or inflation == 0:
            return np.full_like(found, estimate)

        def quantity(position: np.ndarray) -> tuple[float, np.ndarray]:
            """Return the entry's value at a position, and its gradient in the position."""
            x, jacobian = self.chart.free_numbers(position)
            each = [self.likelihood.values_and_slopes(self._names, x, axis) for axis in axes]
            return each[0][0][entry], jacobian @ (axes.T @ [slopes[entry] for _, slopes in each])

        # A monotone function of one coordinate has the same extremes, which are easier to find.
        trend = self._trend(entry)
        target = self._linear_in(int(axes[0].argmax()), trend) if trend else quantity
        for limits, sign in zip(found, (-1, 1), strict=True):
            extremes = self._extremes(target, sign, scores, inflation)
            for index, (position, is_last) in enumerate(extremes):
                limit = self._value_on_boundary(entry, position, sign)
                limits[index : None if is_last else index + 1] = limit
        return found

    def path(self, index: int, scores: Sequence[float]) -> Path:
        """Follow the profile of one coordinate in both directions, up to these scores."""
        chart, axis = self.chart, np.eye(len(self.maximum.x))[index]
        inflation = self.inflation(axis)
        quantity, centre = self._linear_in(index, 1), np.zeros(len(chart.basis))
        known, is_complete = {0.0: centre}, True
        for sign in -1, 1:
            if index in self.maximum.at_edge and sign == chart.outward[index]:
                continue
            extremes = list(self._extremes(quantity, sign, scores, inflation))
            for score, (position, is_last) in zip(scores, extremes, strict=False):
                if is_last:
                    position = self._best_with(quantity(centre)[1], position, inflation)
                    score = np.sqrt(2 * max(self._drop(position)[0], 1e-12) / inflation)
                known[sign * score] = position
            is_complete &= len(extremes) == len(scores) or any(last for _, last in extremes)
        reached = sorted(known)
        sides = (np.linspace(0, end, _PATH_POINTS) for end in (reached[0], reached[-1]))
        grid = np.unique(np.concatenate(list(sides)))
        columns = np.transpose([known[score] for score in reached])
        positions = np.transpose([np.interp(grid, reached, column) for column in columns])
        return Path(grid, np.array([chart.free_numbers(z)[0] for z in positions]), is_complete)

    def _linear_in(self, index: int, trend: int) -> Quantity:
        """Return a linear function of the position that rises with one coordinate.

        It falls instead if ``trend`` is -1. Its extremes lie where the coordinate's do.
        """
        slope = trend * self.chart.basis[:, index] * (-self.chart.outward[index] or 1.0)
        return lambda position: (slope @ position, slope)

    def _trend(self, entry: int) -> int:
        """Return 1 or -1 if an entry is a rising or a falling function of just one coordinate.

        The result is 0 for any other entry. Only a range around the estimate is examined.
        """
        x, axis = self.maximum.x, self.depends_on[entry].astype(float)
        if axis.sum() != 1:
            return 0
        reach = 6 * (axis @ self.errors) or abs(axis @ x) + 4  # the latter for one on a boundary
        points = (x + step * axis for step in np.linspace(-reach, reach, 49))
        each = (self.likelihood.values_and_slopes(self._names, point, axis) for point in points)
        slopes = np.array([found[entry] for _, found in each])
        return int((slopes > 0).any()) - int((slopes < 0).any())

    def _jacobian_at(self, x: np.ndarray) -> np.ndarray:
        """Return the entries' derivatives at a vector, shaped (entries, coordinates)."""
        each = (self.likelihood.values_and_slopes(self._names, x, axis) for axis in np.eye(len(x)))
        return np.transpose([slopes for _, slopes in each])

    def _drop(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return how far the log-likelihood is below its maximum, and the gradient of that."""
        x, jacobian = self.chart.free_numbers(position)
        loss, gradient = self.likelihood.loss_and_gradient(x)
        return loss - self.maximum.loss, jacobian @ gradient

    def _extremes(
        self, quantity: Quantity, sign: int, scores: Sequence[float], inflation: float
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield the position of a quantity's limit at each score, and whether that limit is final.

        ``sign`` is 1 for upper limits and -1 for lower ones. A limit is final if the quantity can
        go no further although the likelihood would allow it, as at a boundary, so it holds for all
        later scores. The sequence ends after such a limit, or if the optimiser fails.
        """
        position = np.zeros(len(self.chart.basis))
        for score in scores:
            for _ in range(_MOST_RESTARTS):
                start = position
                position, is_solved, slack = self._push(quantity, sign, score, inflation, start)
                # SLSQP's tolerance is absolute, so it stops too soon if the quantity flattens out.
                before, after = (np.linalg.norm(quantity(z)[1]) for z in (start, position))
                if is_solved and (after >= before / 10 or after == 0):
                    break
            if not is_solved:
                return
            yield position, slack > _SLACK
            if slack > _SLACK:
                return

    def _push(
        self, quantity: Quantity, sign: int, score: float, inflation: float, start: np.ndarray
    ) -> tuple[np.ndarray, bool, float]:
        """Run SLSQP once from ``start``, to move a quantity as far as the score allows.

        Returns:
            The position reached, whether it solves the problem, and how much of the allowed fall in
            the log-likelihood is left unused there.
        """
        unit, first = np.sqrt(inflation), quantity(start)
        # On this scale the Lagrangian's Hessian is near the identity, which is SLSQP's first guess.
        scale = -sign * score / (unit * np.linalg.norm(first[1]) or 1.0)
        has_met_wall = False

        @functools.lru_cache(maxsize=1)
        def at(point: tuple[float, ...]) -> tuple[float, np.ndarray, float, np.ndarray]:
            """Return SLSQP's objective and its constraint at a point, each with its gradient."""
            nonlocal has_met_wall
            position = unit * np.array(point)
            (value, gradient), (drop, drop_gradient) = quantity(position), self._drop(position)
            is_finite = np.isfinite([value, drop, *gradient]).all()
            has_met_wall |= not is_finite
            if not is_finite or drop > inflation * (50 + score**2):
                return _REJECTED, 0 * position, -_REJECTED, 0 * position
            slack = score**2 / 2 - drop / inflation
            return scale * (value - first[0]), scale * unit * gradient, slack, -drop_gradient / unit

        allowance = {
            "type": "ineq",
            "fun": lambda z: at(tuple(z))[2],
            "jac": lambda z: at(tuple(z))[3].copy(),
        }
        result = minimize(
            lambda z: at(tuple(z))[0],
            start / unit,
            jac=lambda z: at(tuple(z))[1].copy(),
            method="SLSQP",
            constraints=[allowance, *self._within_bounds(unit)],
            options=_OPTIONS,
        )
        slack = at(tuple(result.x))[2]
        if slack == -_REJECTED:
            return start, False, slack
        # Where the likelihood is -inf inside the supports, a search stops without being finished.
        is_blocked = has_met_wall and slack > _SLACK
        return unit * result.x, result.success and slack > -_SLACK and not is_blocked, slack

    def _best_with(self, slope: np.ndarray, start: np.ndarray, inflation: float) -> np.ndarray:
        """Return the most likely position among those that go as far as ``start`` along ``slope``.

        A path uses this at its end on a boundary, where the search for a limit has not optimised
        the other coordinates.
        """
        unit, normal = np.sqrt(inflation), slope / np.linalg.norm(slope)

        def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
            drop, gradient = self._drop(unit * z)
            return min(drop / inflation, _REJECTED), gradient / unit

        # The path ends on a boundary, so it is enough to keep the position from moving back.
        normal *= np.sign(normal @ start)
        held = {
            "type": "ineq",
            "fun": lambda z: normal @ (z - start / unit) + 1e-9,
            "jac": lambda z: normal,
        }
        constraints = [held, *self._within_bounds(unit)]
        options = {"jac": True, "method": "SLSQP", "constraints": constraints, "options": _OPTIONS}
        best = unit * minimize(objective, start / unit, **options).x
        return min(start, best, key=lambda position: self._drop(position)[0])

    def _within_bounds(self, unit: float) -> list[dict[str, object]]:
        """Return SLSQP's constraints that keep a position, in this unit, inside the supports."""
        chart = self.chart
        gaps = {"fun": lambda z: chart.gaps(unit * z) / unit, "jac": lambda z: chart.gap_slopes}
        return [{"type": "ineq", **gaps}] if len(chart.gap_slopes) else []

    def _value_on_boundary(self, entry: int, position: np.ndarray, sign: int) -> float:
        """Return an entry's value, taken on to its limit if the position has met a boundary.

        The chart stops just short of a boundary, where an entry such as log(theta) is still finite.
        """
        x, onward = self.chart.free_numbers(position)[0], self.chart.towards_boundaries(position)
        here, near, far = (sign * self.entries(x + step * onward)[entry] for step in (0, 40, 80))
        is_unbounded = far - near >= (near - here) / 2 > 1e-9 * abs(here)
        if is_unbounded:
            return sign * np.inf
        # Adding the change rounds what is left of the gap, exp(-80) of it, to the boundary itself.
        return sign * here + sign * (far - here if far > here else 0.0)
