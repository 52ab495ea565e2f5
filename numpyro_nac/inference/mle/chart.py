"""Coordinates around a maximum in which the edges of the parameters' supports are within reach.

The search works with unconstrained coordinates, such as x = log(theta), which put a boundary at
infinity. Near a boundary, the log-likelihood is far from quadratic in x, and its gradient vanishes.
So a coordinate along which the likelihood levels off is replaced here by a *distance* from that
boundary: exp(x), or the logistic function of x if it levels off at both ends. We read that from the
likelihood and not from the priors' supports, because a model may take the exponential itself.

The *loss* is minus the log-likelihood. The profile likelihood is followed in these coordinates.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from numpyro_nac.inference.mle.compiled import CompiledLikelihood
from numpyro_nac.inference.mle.search import Maximum

# With a smaller standard error than this on a log scale, a boundary is over five of them away.
_LEAST_ERROR = 0.2
# How close to a boundary a point may come, in standard errors.
_CLOSEST = 1e-7


class Chart:
    """A map from *positions* to the unconstrained vector. Position 0 is the maximum.

    Positions are scaled so that the observed information is close to the identity matrix. A
    position is valid if ``gaps(position)`` is nowhere negative.

    Args:
        likelihood: The model's compiled likelihood.
        maximum: Where the search ended.
        errors: Each unconstrained coordinate's standard error.
        edge_inflation: The factor on the variance of an estimate that lies on a boundary.

    Attributes:
        outward: For each coordinate, the sign of the direction of its boundary, or 0 for none.
        basis: The effect of each entry of a position on the coordinates, or on the distances that
            replace them.
        gap_slopes: The Jacobian of ``gaps``, which is constant.
    """

    def __init__(
        self,
        likelihood: CompiledLikelihood,
        maximum: Maximum,
        errors: np.ndarray,
        edge_inflation: float,
    ) -> None:
        self._likelihood, self._maximum = likelihood, maximum
        x, edges = maximum.x, maximum.at_edge
        self.outward, self._has_two_ends = np.zeros(len(x)), np.zeros(len(x), bool)
        inside = x.copy()  # for an estimate on a boundary, about a standard error from it
        for index in edges:
            sign = self.outward[index] = np.copysign(1, x[index])
            inside[index] = self._step_inside(index, edge_inflation / 2)
            self._has_two_ends[index] = self._level(index, inside[index], -sign) < np.inf
        for index in np.flatnonzero(errors > _LEAST_ERROR).tolist():
            levels = np.array([self._level(index, x[index], sign) for sign in (-1, 1)])
            if levels.min() < np.inf:
                self.outward[index] = (-1, 1)[levels.argmin()]
                self._has_two_ends[index] = levels.max() < np.inf
        self._is_distance = self.outward != 0
        self._origin = np.where(self._has_two_ends, 0.0, inside)
        self._centre = self._distances(x)

        edge_units = (self._distances(inside) - self._centre) / np.sqrt(edge_inflation)
        self.basis = np.concatenate(
            [maximum.curved * self._slopes(self._centre), np.diag(edge_units)[edges]]
        )
        units = np.linalg.norm(self.basis, axis=0)
        closest = np.minimum(_CLOSEST * units, _CLOSEST**0.5)
        self._low = np.where(self._is_distance, np.minimum(closest, self._centre), -np.inf)
        self._high = np.where(self._has_two_ends, np.maximum(1 - closest, self._centre), np.inf)
        lows, highs = np.flatnonzero(self._is_distance), np.flatnonzero(self._has_two_ends)
        self._bounded, self._sides = np.r_[lows, highs], np.repeat([1, -1], [len(lows), len(highs)])
        scales = self._sides / units[self._bounded]
        ends = np.r_[self._low[lows], self._high[highs]]
        self._gaps_at_centre = scales * (self._centre[self._bounded] - ends)
        self.gap_slopes = (scales * self.basis[:, self._bounded]).T

    def free_numbers(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the unconstrained vector at a position, and the transpose of its Jacobian."""
        step = position @ self.basis
        distances = np.clip(self._centre + step, self._low, self._high)
        logs = np.where(self._has_two_ends, special.logit(distances), np.log(distances))
        x = np.where(self._is_distance, self._origin - self.outward * logs, self._maximum.x + step)
        return x, self.basis / self._slopes(distances)

    def gaps(self, position: np.ndarray) -> np.ndarray:
        """Return how far a position is from each boundary, in standard errors."""
        return self._gaps_at_centre + self.gap_slopes @ position

    def towards_boundaries(self, position: np.ndarray) -> np.ndarray:
        """Return the unconstrained direction that leads on towards the boundaries at a position.

        Its entries are 1 or -1 for the coordinates whose boundary the position has met, and else 0.
        """
        is_met, direction = self.gaps(position) < 10 * _CLOSEST, np.zeros(len(self.outward))
        direction[self._bounded[is_met]] = (self._sides * self.outward[self._bounded])[is_met]
        return direction

    def _distances(self, x: np.ndarray) -> np.ndarray:
        """Return each coordinate's distance from its boundary, where it has one."""
        logs = -self.outward * (x - self._origin)
        return np.where(self._has_two_ends, special.expit(logs), np.exp(logs))

    def _slopes(self, distances: np.ndarray) -> np.ndarray:
        """Return each distance's derivative in its coordinate, or 1 where there is no boundary."""
        slopes = -self.outward * distances * (1 - self._has_two_ends * distances)
        return np.where(self._is_distance, slopes, 1.0)

    def _loss(self, index: int, value: float) -> float:
        """Return the loss with one coordinate at this value and the others at the maximum."""
        x = self._maximum.x.copy()
        x[index] = value
        return self._likelihood.loss_and_gradient(x)[0]

    def _level(self, index: int, start: float, sign: float) -> float:
        """Return the loss at which one coordinate's axis levels off, or inf if it does not.

        The coordinate moves from ``start`` in the direction ``sign``, and the others stay fixed.
        """
        near, far = (self._loss(index, start + sign * step) for step in (10, 20))
        return far if abs(far - near) < 0.05 * abs(near - self._loss(index, start)) else np.inf

    def _step_inside(self, index: int, drop: float) -> float:
        """Return a value further inside the support for a coordinate that lies on a boundary.

        It takes steps of about 1, for as long as the log-likelihood falls by less than ``drop``.
        """
        start = self._maximum.x[index]
        values = np.linspace(start, -np.copysign(4, start), min(int(abs(start)) + 5, 100))[1:]
        is_past = (self._loss(index, value) > self._maximum.loss + drop for value in values[1:])
        return next((x for x, past in zip(values, is_past, strict=False) if past), values[-1])
