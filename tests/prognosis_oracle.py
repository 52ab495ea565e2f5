"""Predictions under flat Clayton copulas, by SciPy's quadrature on the textbook formulas."""

import itertools
import math

import numpy as np
from scipy import integrate, optimize

INF = math.inf


class Margin:
    """A time with this hazard and cumulative hazard, and a cured share."""

    def __init__(self, hazard, cumulative, cure=0.0, kinks=()):
        self.hazard, self.cumulative, self.cure, self.kinks = hazard, cumulative, cure, kinks

    def level(self, x, survival):
        """S(x) or F(x). An x of inf lies beyond the cured too."""
        if x <= 0 or x == INF:
            return float((x <= 0) == survival)
        if survival:
            return self.cure + (1 - self.cure) * math.exp(-self.cumulative(x))
        return (1 - self.cure) * -math.expm1(-self.cumulative(x))

    def density(self, x):
        return (1 - self.cure) * self.hazard(x) * math.exp(-self.cumulative(x))


def weibull(scale, shape, cure=0.0):
    return Margin(lambda x: shape / x * (x / scale) ** shape, lambda x: (x / scale) ** shape, cure)


def piecewise(breaks, rates):
    pieces = list(zip([0, *breaks], [*breaks, INF], rates, strict=True))
    return Margin(
        lambda x: rates[sum(x > b for b in breaks)],
        lambda x: sum(rate * max(min(x, b) - a, 0) for a, b, rate in pieces),
        kinks=breaks,
    )


class Row:
    """A cell is a number, or (lower, upper). A part is (weight, theta, survival)."""

    def __init__(self, margins, parts, cells):
        self.margins, self.parts, self.cells = margins, parts, list(cells)
        self.whole = self.mass(self.cells)

    def mass(self, cells):
        if any(isinstance(cell, tuple) and cell[0] >= cell[1] for cell in cells):
            return 0.0
        return sum(w * self._clayton(cells, theta, side) for w, theta, side in self.parts)

    def _clayton(self, cells, theta, survival):
        choices, density = [], 1.0
        for cell, margin in zip(cells, self.margins, strict=True):
            if isinstance(cell, tuple):
                small, large = sorted(margin.level(x, survival) for x in cell)
                choices.append([(1, large, 0), (-1, small, 0)])
            else:
                choices.append([(1, margin.level(cell, survival), 1)])
                density *= margin.density(cell)
        total = 0.0
        for corner in itertools.product(*choices):
            signs, levels, is_observed = zip(*corner, strict=True)
            if min(levels) > 0:
                logs, order = [-theta * math.log(u) for u in levels], sum(is_observed)
                top = max(logs)
                rest = sum(math.exp(x - top) for x in logs) - (len(logs) - 1) * math.exp(-top)
                log = -(1 / theta + order) * (top + math.log(rest))
                log += sum(x * (1 + 1 / theta) for x in itertools.compress(logs, is_observed))
                factor = math.prod(1 + i * theta for i in range(order))
                total += math.prod(signs) * factor * math.exp(log)
        return total * density

    def above(self, cells, columns, x):
        """The chance of these cells with the columns above x too, given the row."""
        cells = list(cells)
        for column in columns:
            if isinstance(cell := cells[column], tuple):
                cells[column] = (max(cell[0], x), cell[1])
            elif cell <= x:
                return 0.0
        return self.mass(cells) / self.whole

    def _integral(self, function, start, stop):
        """In log time, in many short pieces, so that no spike is missed."""
        start, stop = max(start, 1e-60), min(stop, 1e7)
        if start >= stop:
            return 0.0
        ends = [x for cell in self.cells for x in np.ravel(cell)]
        kinks = [x for margin in self.margins for x in margin.kinks]
        points = [start, stop, *ends, *kinks, *np.geomspace(1e-3, 1e3, 15)]
        points = np.log(np.unique(np.clip(points, start, stop)))
        return sum(
            integrate.quad(lambda y: function(math.exp(y)) * math.exp(y), a, b, epsabs=1e-11)[0]
            for a, b in itertools.pairwise(points)
        )

    def incidence(self, column, time, terminal):
        if not isinstance(cell := self.cells[column], tuple):
            return (cell <= time) * self.above(self.cells, terminal, cell)

        def sub_density(x):
            return self.above([*self.cells[:column], x, *self.cells[column + 1 :]], terminal, x)

        return self._integral(sub_density, cell[0], min(cell[1], time))

    def restricted_mean(self, column, horizon):
        return self._integral(lambda x: self.above(self.cells, [column], x), 0, horizon)

    def quantile(self, column, q):
        def excess(y):
            return 1 - q - self.above(self.cells, [column], math.exp(y))

        return INF if excess(20) < 0 else math.exp(optimize.brentq(excess, -99, 20, xtol=1e-13))


def as_arguments(rows):
    """The value and the masks that say what these cells do."""
    ends = np.array([[c if isinstance(c, tuple) else (c, c) for c in row] for row in rows], float)
    lower, upper = ends[..., 0], ends[..., 1]
    is_range, has_lower, has_upper = lower < upper, lower > 0, upper < INF
    masks = {
        "right_censored": is_range & has_lower & ~has_upper,
        "left_censored": is_range & ~has_lower & has_upper,
        "interval_censored": is_range & has_lower & has_upper,
        "missing": is_range & ~has_lower & ~has_upper,
        "upper": upper,
    }
    return np.where(has_lower, lower, np.where(has_upper, upper, np.nan)), masks
