"""The censored likelihood in mpmath, from the nested CDF alone. It shares no code with the package.

Every cell is an interval, and a row's mass is the signed sum of the CDF over their corners. An
observed cell is a tiny interval, divided by its width. The precision grows until two results agree.

A spec is nested lists of column numbers. Generators are (family, *parameters), in pre-order.
A status has a letter a column: observed, left, right, interval or missing.
"""

import itertools
import math
from collections import Counter

import mpmath as mp
import numpy as np
from mpmath import exp, expm1, log, log1p, sqrt

KEYWORDS = {"l": "left_censored", "r": "right_censored", "i": "interval_censored", "m": "missing"}


def log1mexp(t):
    return log1p(-exp(-t)) if t > 1 else log(-expm1(-t))


PSI = {
    "Clayton": lambda t, a: exp(-log1p(t) / a),
    "Gumbel": lambda t, a: exp(-(t ** (1 / a))),
    "Frank": lambda t, a: -log1p(expm1(-a) * exp(-t)) / a,
    "Joe": lambda t, a: -expm1(log1mexp(t) / a),
    "AMH": lambda t, a: (1 - a) / (exp(t) - a),
    "InverseGaussian": lambda t, a: exp((1 - sqrt(1 + 2 * a**2 * t)) / a),
    "Nelsen9": lambda t, a: exp(-expm1(t) / a),
    "Nelsen12": lambda t, a: 1 / (1 + t ** (1 / a)),
    "Nelsen13": lambda t, a: exp(1 - (1 + t) ** (1 / a)),
    "Nelsen17": lambda t, a: expm1(-log1p((2**-a - 1) * exp(-t)) / a),
    "BB1": lambda t, a, b: exp(-log1p(t ** (1 / b)) / a),
    "Independence": lambda t: exp(-t),
}
INVERSE = {
    "Clayton": lambda u, a: expm1(-a * log(u)),
    "Gumbel": lambda u, a: (-log(u)) ** a,
    "Frank": lambda u, a: -log(expm1(-a * u) / expm1(-a)),
    "Joe": lambda u, a: -log1mexp(-a * log1p(-u)),
    "AMH": lambda u, a: log1p((1 - a) * (1 - u) / u),
    "InverseGaussian": lambda u, a: log(u) * (log(u) / 2 - 1 / a),
    "Nelsen9": lambda u, a: log1p(-a * log(u)),
    "Nelsen12": lambda u, a: ((1 - u) / u) ** a,
    "Nelsen13": lambda u, a: expm1(a * log1p(-log(u))),
    "Nelsen17": lambda u, a: -log(expm1(-a * log1p(u)) / (2**-a - 1)),
    "BB1": lambda u, a, b: expm1(-a * log(u)) ** b,
    "Independence": lambda u: -log(u),
}


def psi(generator, t):
    family, *parameters = generator
    return PSI[family](mp.mpf(t), *map(mp.mpf, parameters)) if t else mp.mpf(1)


def psi_inverse(generator, u):
    family, *parameters = generator
    return INVERSE[family](mp.mpf(u), *map(mp.mpf, parameters)) if u < 1 else mp.mpf(0)


def masks(statuses):
    """The package's keyword arguments for these rows' statuses."""
    letters = np.array([list(status) for status in statuses])
    return {word: letters == letter for letter, word in KEYWORDS.items() if letter in letters}


def log_prob(spec, generators, value, status, **options):
    """One row's log-likelihood.

    Options: upper, entry, survival (one, or one a column), and the margins as weibull=(scales,
    shapes) or as cdfs, a function for each column.
    """
    return float(_log_prob(spec, generators, value, status, 15, **options))


def slope(spec, generators, direction, value, status, **options):
    """The derivative of ``log_prob``, as the parameters move forwards along ``direction``."""
    with mp.workdps(200):  # On a boundary and in a tail, a slope can be 1e80.
        step, speeds = mp.mpf(10) ** -100, iter(direction)
        moved = [(f, *(p + step * float(next(speeds)) for p in ps)) for f, *ps in generators]
        start, end = (
            _log_prob(spec, g, value, status, 110, **options) for g in (generators, moved)
        )
        return float((end - start) / step)


def log_prob_of_groups(spec, generators, u, status):
    """``log_prob`` for many observed or left-censored cells of a copula; -inf if it is negative.

    A node's k observed cells act only through their sum of t, so they need k + 1 points, not 2^k.
    """
    precision, last = 30 + 12 * status.count("o"), mp.nan
    for factor in (1, 1.2, 2, 3, 5, 9):
        with mp.workdps(int(factor * precision)):
            mass = mp.fsum(w * level for w, level in _points(spec, iter(generators), u, status))
            if abs(mass - last) < 1e-13 * abs(mass):
                return float(log(mass)) if mass > 0 else -np.inf
            last = mass
    raise ArithmeticError(f"No precision settles {generators} at {u}, {status}.")


def _points(spec, remaining, u, status):
    """The weights and the CDF of a subtree at the points of its central differences."""
    generator, leaves = next(remaining), [item for item in spec if not isinstance(item, list)]
    total = mp.fsum(psi_inverse(generator, u[leaf]) for leaf in leaves)
    observed = [u[leaf] for leaf in leaves if status[leaf] == "o"]
    count, step = len(observed), min(total, 1) * mp.mpf(10) ** -10
    with mp.workdps(60):
        slope = mp.fprod(mp.diff(lambda x: psi_inverse(generator, x), x) for x in observed)
    own = [
        (slope * ((-1) ** j * math.comb(count, j)) / step**count, total + (count / 2 - j) * step)
        for j in range(count + 1)
    ]
    children = [
        [(w, psi_inverse(generator, level)) for w, level in _points(item, remaining, u, status)]
        for item in spec
        if isinstance(item, list)
    ]
    return [
        (mp.fprod(w for w, _ in point), psi(generator, mp.fsum(t for _, t in point)))
        for point in itertools.product(own, *children)
    ]


def _log_prob(spec, generators, value, status, digits, upper=None, entry=None, **model):
    precision, last = digits + 15 + 20 * status.count("o"), mp.nan
    for extra in (0, 20, 100, 300, 900, 2700, 8100):
        with mp.workdps(precision + extra):
            mass = _mass(spec, generators, _box(value, status, upper, entry, **model), **model)
            if entry is not None:
                mass /= _mass(spec, generators, [(e, mp.inf, 1) for e in entry], **model) or mp.nan
            result = log(mass) if mp.im(mass) == 0 and mass > 0 else mp.nan
            if abs(result - last) < mp.mpf(10) ** -digits:
                return result
            last = result
    raise ArithmeticError(f"No precision settles {generators} at {value}, {status}.")


def _box(value, status, upper, entry, weibull=None, survival=False, cdfs=None):
    """Each cell's (lower, upper, weight)."""
    box = []
    for column, letter in enumerate(status):
        x, floor = mp.mpf(float(value[column])), -mp.inf if entry is None else entry[column]
        if letter == "o":
            half = (min(x, 1 - x) if weibull is cdfs is None else x) * mp.mpf(10) ** -15
            box.append((x - half, x + half, 1 / (2 * half)))
        elif letter == "i":
            box.append((x, float(upper[column]), 1))
        else:
            box.append({"l": (floor, x, 1), "r": (x, mp.inf, 1), "m": (floor, mp.inf, 1)}[letter])
    return box


def _mass(spec, generators, box, weibull=None, survival=False, cdfs=None):
    def level(column, x):
        is_turned = np.broadcast_to(survival, len(box))[column]
        if cdfs is not None:
            below = cdfs[column](mp.mpf(x)) if mp.isfinite(x) else mp.mpf(int(x > 0))
            return 1 - below if is_turned else below
        x = max(mp.mpf(x), mp.mpf(0))
        if weibull is None:
            return 1 - min(x, 1) if is_turned else min(x, 1)
        hazard = (x / float(weibull[0][column])) ** float(weibull[1][column])
        return exp(-hazard) if is_turned else -expm1(-hazard)

    remaining = iter(generators)

    def leaf_corners(generator, ends, count):
        """The signed weight and t at the corners of ``count`` leaves that are alike."""
        low, high = sorted(ends[:2])
        if not high > 0:
            return []
        near, weight = psi_inverse(generator, high), ends[2] ** count
        if not low > 0:
            return [(weight, count * near)]
        width = psi_inverse(generator, low) - near
        return [
            (weight * ((-1) ** j * math.comb(count, j)), count * near + j * width)
            for j in range(count + 1)
        ]

    def corners(node):
        """The signed weight and the CDF of this subtree at each corner of its cells."""
        generator, leaves = next(remaining), [item for item in node if not isinstance(item, list)]
        alike = Counter((level(c, box[c][0]), level(c, box[c][1]), box[c][2]) for c in leaves)
        children = [leaf_corners(generator, *pair) for pair in alike.items()] + [
            [(w, psi_inverse(generator, u)) for w, u in corners(item)]
            for item in node
            if isinstance(item, list)
        ]
        return [
            (mp.fprod(w for w, _ in corner), psi(generator, mp.fsum(t for _, t in corner)))
            for corner in itertools.product(*children)
        ]

    return mp.fsum(weight * u for weight, u in corners(spec))
