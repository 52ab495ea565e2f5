"""Simulated rows of intervals, and their log-likelihood and its derivatives from an oracle.

The oracle sums the copula over a row's corners in mpmath, and shares no code with the package.
Each row has its own parameters and its own direction in them, so one program scores them all.
"""

import itertools
import math
from collections import Counter

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import oracle
from large_groups import formula

import numpyro_nac as nac

TREES = {
    "flat": list(range(12)),
    "two levels": [0, 1, [2, 3, 4, 5, 6, 7], [8, 9, 10, 11]],
    "three levels": [0, [1, 2, 3], [4, 5, [6, 7, 8, 9, 10], [11]]],
    "small": [0, [1, 2, 3], [4, [5, 6, 7]]],
    "large": [0, 1, list(range(2, 42)), [42, 43, list(range(44, 60))]],
}
# The least and the greatest Kendall's tau that is tried.
TAUS = dict.fromkeys(["Gumbel", "Frank", "Joe", "Nelsen13"], (0.0, 0.85)) | {
    "Clayton": (1e-4, 0.85),
    "AMH": (0.0, 0.33),
    "InverseGaussian": (1e-4, 0.49),
    "Nelsen12": (1 / 3, 0.85),
    "BB1": (0.2, 0.85),
    "Nelsen17": (0.07, 0.85),
}
INDEPENDENT = {"Gumbel": 1.0, "Joe": 1.0, "Nelsen13": 1.0, "Nelsen12": 1.0, "BB1": 1.0, "AMH": 0.0}
# The times at which a unit exponential is looked at: visits, a yes or no, a scale, and a fine grid.
VISITS = [
    [1.7, 3, 7],
    [0.02, 0.04, 2.5, 18.4],
    [0.7],
    [0.13, 0.31, 0.69, 1.31, 2.13],
    np.r_[0.25:9:0.25],
]
_DIGITS, _STEP = 150, 1e-13


class Cases:
    """Rows that a family simulates on one of ``TREES``. "formula Gumbel" is a user's own psi."""

    def __init__(self, family, tree, count, seed=0):
        rng = np.random.default_rng(seed)
        self.spec, self.tree = TREES[tree], nac.Tree(TREES[tree])
        self.name, self.is_formula = family.removeprefix("formula "), family.startswith("formula")
        self.parameters = self._draw_parameters(rng, count)
        # The last parameter is the log of the margins' rate.
        self.directions = rng.normal(size=self.parameters.shape) * np.maximum(self.parameters, 1)
        self.directions /= math.sqrt(self.parameters.shape[1])
        draw = jax.jit(lambda p: self._joint(p, is_built_in=True).sample(jax.random.key(seed)))
        times = np.asarray(draw(self.parameters))

        self.lower, self.upper = np.empty((2, *times.shape))
        for row, kind in enumerate(rng.integers(len(VISITS), size=count)):
            ends = np.r_[0, VISITS[kind], np.inf]
            visit = np.searchsorted(ends, times[row])
            self.lower[row], self.upper[row] = ends[visit - 1], ends[visit]
        # A third of the rows are padded, and a fifth have some observed cells.
        self.missing = rng.random(times.shape) < 0.4 * (rng.random((count, 1)) < 1 / 3)
        observed = rng.random(times.shape) < 0.2 * (rng.random((count, 1)) < 0.2)
        self.intervals = ~self.missing & ~observed
        self.lower = np.where(observed, times, self.lower)

    def _draw_parameters(self, rng, count):
        if self.name == "neural":
            weights = rng.normal(size=(count, nac.NeuralFamily(self.tree, width=2).num_weights))
            return np.c_[weights, np.zeros(count)]
        low, high = TAUS[self.name]
        tau = np.empty((count, self.tree.num_nodes))
        tau[:, 0] = np.where(rng.random(count) < 0.15, low, rng.uniform(low, high, count))
        for node, parent in enumerate(self.tree.parents[1:], start=1):
            # A quarter of the children equal their parents, and as many are very near them.
            gap = rng.choice([0, 1e-3, 1, 1], count) * rng.random(count)
            tau[:, node] = tau[:, parent] + gap * (high - tau[:, parent])
        if self.name == "BB1":  # with theta = 0.5, tau is 1 - 0.8 / delta
            theta = 0.8 / (1 - tau)
        else:
            theta = np.array(getattr(nac, self.name).from_tau(np.maximum(tau, low + 1e-6)).theta)
        theta = np.where(tau == low, INDEPENDENT.get(self.name, theta), theta)
        return np.c_[theta, np.zeros(count)]

    def _joint(self, parameters, is_built_in=False, **masks):
        own, margin = parameters[:, :-1], dist.Exponential(jnp.exp(parameters[:, -1:]))
        if self.name == "neural":
            generator = nac.NeuralFamily(self.tree, width=2)(own)
        elif self.is_formula and not is_built_in:
            generator = formula(self.name)(own)
        else:
            generator = nac.BB1(0.5, own) if self.name == "BB1" else getattr(nac, self.name)(own)
        return nac.NestedArchimedean(self.tree, generator, margin, survival=True, **masks)

    def score(self):
        """Return each row's value, first and second derivative, and stated error, as columns."""

        @jax.jit
        def run(parameters, directions, lower, masks):
            def total(parameters):
                rows = self._joint(parameters, **masks).log_prob(lower)
                return rows.sum(), rows

            slopes, changes, rows = jax.jvp(
                jax.grad(total, has_aux=True), (parameters,), (directions,), has_aux=True
            )
            stated = self._joint(parameters, **masks).log_prob_error(lower)
            return rows, (slopes * directions).sum(1), (changes * directions).sum(1), stated

        masks = {"interval_censored": self.intervals, "upper": self.upper, "missing": self.missing}
        return np.column_stack(run(self.parameters, self.directions, self.lower, masks))

    def num_corners(self, row):
        """Return how many terms the oracle needs for a row. Like cells share their corners."""
        kinds = zip(self.tree.column_nodes, self.lower[row], self.missing[row], strict=True)
        return math.prod(
            n + 1 for (_, _, is_missing), n in Counter(kinds).items() if not is_missing
        )

    def truth(self, row):
        """Return the oracle's value, first and second derivative for a row."""
        with mp.workdps(_DIGITS):
            step = mp.mpf(_STEP) ** 2
            start, along = (mp.matrix(x[row].tolist()) for x in (self.parameters, self.directions))
            below, at, above = (self._mass(row, list(start + k * step * along)) for k in (-1, 0, 1))
            slope = (above - below) / (2 * step * at)
            return (
                float(mp.log(at)),
                float(slope),
                float((above + below - 2 * at) / (step**2 * at) - slope**2),
            )

    def _mass(self, row, parameters):
        rate, nodes = mp.exp(parameters[-1]), itertools.count()
        model = (
            _Neural(self.tree, parameters[:-1])
            if self.name == "neural"
            else _Family(self.name, parameters)
        )

        def cell_corners(node, lower, upper, is_interval, count):
            weight = 1
            if not is_interval:  # an observed cell is a tiny interval, over its width
                lower, upper = (
                    mp.mpf(lower) * (1 - mp.mpf(_STEP)),
                    mp.mpf(lower) * (1 + mp.mpf(_STEP)),
                )
                weight = 1 / (upper - lower)
            near = model.inverse(node, mp.exp(-rate * lower)) if lower else 0
            if upper == np.inf:
                return [(1, count * near)]
            width = model.inverse(node, mp.exp(-rate * upper)) - near
            return [
                (weight * (-1) ** j * math.comb(count, j), count * near + j * width)
                for j in range(count + 1)
            ]

        def corners(spec, parent):
            node = next(nodes)
            cells = [c for c in spec if not isinstance(c, list) and not self.missing[row, c]]
            alike = Counter(
                (
                    self.lower[row, c],
                    self.upper[row, c],
                    self.intervals[row, c],
                )
                for c in cells
            )
            parts = [cell_corners(node, *kind, count) for kind, count in alike.items()]
            parts += [corners(item, node) for item in spec if isinstance(item, list)]
            sums = [(1, 0)]
            for part in parts:
                sums = [(w * v, t + s) for w, t in sums for v, s in part]
            if parent is None:
                return [(w, model.psi(node, t) if t else 1) for w, t in sums]
            return [(w, model.edge(parent, node, t) if t else 0) for w, t in sums]

        return mp.fsum(weight * level for weight, level in corners(self.spec, None))


class _Family:
    def __init__(self, name, thetas):
        self.generators = [(name, *[0.5] * (name == "BB1"), theta) for theta in thetas]

    def psi(self, node, t):
        return oracle.psi(self.generators[node], t)

    def inverse(self, node, u):
        return oracle.psi_inverse(self.generators[node], u)

    def edge(self, parent, node, t):
        return self.inverse(parent, self.psi(node, t))


class _Neural:
    """The networks of width 2, as docs/neural.md defines them."""

    def __init__(self, tree, weights):
        self.parents, self.layers = tree.parents, []
        depths = [0]
        for parent in tree.parents[1:]:
            depths.append(depths[parent] + 1)
        offset = 0.8 * mp.log(1 + max(depths))
        for start in range(0, len(weights), 8):
            tail, strength, *rest = (12 * mp.tanh(x / 12) for x in weights[start : start + 8])
            shapes = [1.5 * strength + 0.5 * shape - 0.8 - offset for shape in rest[:2]]
            mix = [mp.sigmoid(rest[4] - rest[5]), mp.sigmoid(rest[5] - rest[4])]
            if start:
                units = [
                    (mp.sigmoid(-b), mp.exp(s)) for b, s in zip(shapes, rest[2:4], strict=True)
                ]
            else:
                scales = [(rest[3] - rest[2]) / 4, (rest[2] - rest[3]) / 4]
                units = [(-mp.exp(-b), mp.exp(s - b)) for b, s in zip(shapes, scales, strict=True)]
            self.layers.append((mp.sigmoid(2 + offset - 1.5 * tail), mix, units))

    def edge(self, parent, node, t):
        power, mix, units = self.layers[node]
        w = t**power
        return sum(
            p * s * mp.expm1(a * mp.log1p(w / s)) / a for p, (a, s) in zip(mix, units, strict=True)
        )

    def psi(self, node, t):
        if node:
            return self.psi(self.parents[node], self.edge(None, node, t))
        power, mix, units = self.layers[0]
        return sum(p * (1 + t**power / s) ** a for p, (a, s) in zip(mix, units, strict=True))

    def inverse(self, node, u):
        def excess(log_t):
            return mp.log(-mp.log(self.psi(node, mp.exp(log_t)))) - mp.log(-mp.log(u))

        low, high = mp.mpf(-1), mp.mpf(1)
        while excess(low) > 0 or excess(high) < 0:
            low, high = (2 * low, low) if excess(low) > 0 else (high, 2 * high)
        return mp.exp(mp.findroot(excess, (low, high), solver="anderson", maxsteps=200))


def errors(found, truth):
    """Return the value's absolute error, and each derivative's relative to its size or to 1."""
    scales = np.maximum(np.abs(truth), 1.0) * [0, 1, 1] + [1, 0, 0]
    return np.abs(found[:, :3] - truth) / scales
