"""Margins for times, straight from their definitions, in mpmath.

A margin here is the pair of functions (H, h): the cumulative hazard and the hazard.
"""

from itertools import pairwise

import mpmath as mp


def piecewise(breaks, rates):
    edges = [0, *breaks, mp.inf]

    def cumulative(t):
        return sum(r * max(0, min(t, edges[j + 1]) - edges[j]) for j, r in enumerate(rates))

    return cumulative, lambda t: rates[sum(t > b for b in breaks)]


def _b_splines(knots, degree, t):
    """The Cox-de Boor recurrence, with the two ends repeated. Also the supports' lengths."""
    k = [knots[0]] * degree + list(knots) + [knots[-1]] * degree
    values = [mp.mpf(int(k[j] < t <= k[j + 1])) for j in range(len(k) - 1)]
    for d in range(1, degree + 1):
        values = [
            (left and left * (t - k[j]) / (k[j + d] - k[j]))
            + (right and right * (k[j + d + 1] - t) / (k[j + d + 1] - k[j + 1]))
            for j, (left, right) in enumerate(pairwise(values))
        ]
    return values, [k[j + degree + 1] - k[j] for j in range(len(values))]


def spline(knots, weights, degree=3):
    def hazard(t):
        values, lengths = _b_splines(knots, degree, min(t, knots[-1]))
        terms = zip(weights, values, lengths, strict=True)
        return sum(w * b * (degree + 1) / length for w, b, length in terms)

    def cumulative(t):
        # An M-spline's integral is the sum of the later B-splines of the next degree.
        values, _ = _b_splines(knots, degree + 1, min(t, knots[-1]))
        inside = sum(w * sum(values[j + 1 :]) for j, w in enumerate(weights))
        return inside + hazard(t) * max(0, t - knots[-1])

    return cumulative, hazard


def weibull(scale, shape):
    return lambda t: (t / scale) ** shape, lambda t: shape / scale * (t / scale) ** (shape - 1)


def log_normal(loc, scale):
    def cumulative(t):
        z = (mp.log(t) - loc) / scale
        return -mp.log1p(-mp.ncdf(z)) if z < 0 else -mp.log(mp.ncdf(-z))

    return cumulative, lambda t: mp.npdf(mp.log(t), loc, scale) / t * mp.exp(cumulative(t))


def proportional(base, log_ratio):
    return tuple(lambda t, f=f: f(t) * mp.exp(log_ratio) for f in base)


def cure(base, share):
    def cumulative(t):
        cdf = (1 - share) * -mp.expm1(-base[0](t))
        return -mp.log1p(-cdf) if cdf < 0.5 else -mp.log(share + (1 - share) * mp.exp(-base[0](t)))

    return cumulative, lambda t: (1 - share) * base[1](t) * mp.exp(cumulative(t) - base[0](t))


def logs(margin, t):
    """log f, log S and log F."""
    cumulative = margin[0](t)
    log_cdf = mp.log(-mp.expm1(-cumulative)) if cumulative < 1 else mp.log1p(-mp.exp(-cumulative))
    return [mp.log(margin[1](t)) - cumulative, -cumulative, log_cdf]
