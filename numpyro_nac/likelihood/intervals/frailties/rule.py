"""Design the quadrature rule that writes a node's message as a sum of kernels.

A kernel is the function k(x V) = (x V)^N exp(-x V) / (N - 1)! of the frailty V, which is a gamma
density in log x. Any message m(V) of fewer than N cells is the integral of c(x) k(x V) over log x,
for a positive density c. The rule takes that integral by Gauss's formula, on *panels* of equal
length in log x.

The rule also needs c at each Gauss point. For m(V) = V^z, with any complex z, that density is

    c(x) = x^-z Gamma(N) / Gamma(N - z).

So c is a *filter* of the message: a weighted sum of its values on an even grid of log V. This
module finds the weights in NumPy, by least squares on that formula. They depend only on the number
of cells, and not on the data or the generators, so a message and all its derivatives are integrated
equally well.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

# A panel has this many Gauss points, and the grid of log V has this many steps for each panel.
PANEL_POINTS = 16
# A filter reads this many neighbouring values of the message.
_FILTER_LENGTH = 32
# A second filter, which reads values this many places further on, estimates the error of the first.
_CHECK_SHIFT = 2
# A node's panels span at most this much of log x. A message falls at least as fast as V does, so
# what lies beyond is about e^-36 of its largest value.
_LONGEST_SPAN = 36.0
# The fraction of a row's mass that the kernels below the last panel may hold.
_NEGLIGIBLE = 1e-7


class Rule(NamedTuple):
    """The constants of the quadrature for nodes of one size. Each x is relative to its panel's top.

    The *slope* of a message is that of log m against log V, which lies between 0 and the number of
    cells. One filter is accurate only for a limited *band* of slopes, so there is a filter for each
    band. The bands are on the first axis of the last four arrays.
    """

    num_cells: int
    """The most cells at or below a node that uses this rule."""
    order: int
    """The power N in the kernels."""
    panel_length: float
    """The length of a panel in log x."""
    log_x: np.ndarray
    """The Gauss points of a panel, from the largest down."""
    log_v: np.ndarray
    """The grid values that a panel's filters read, for a panel whose top is at x = 1."""
    slopes: np.ndarray
    """The slope in the middle of each band."""
    filters: np.ndarray
    """By band, Gauss point and grid value: the weights on m(V) / V^slope."""
    checks: np.ndarray
    """The difference between a second design and ``filters``, which estimates their error."""
    log_factors: np.ndarray
    """By band and Gauss point: the log of what turns a filter's result into its term's weight."""

    @property
    def spacing(self) -> float:
        """The step of the grid in log V."""
        return self.panel_length / PANEL_POINTS

    @property
    def most_panels(self) -> int:
        """The most panels that one node may have in a row."""
        return math.ceil(_LONGEST_SPAN / self.panel_length)

    def grid_size(self, num_panels: int) -> int:
        """Return the number of grid points at which this many panels need the message's value."""
        return (num_panels - 1) * PANEL_POINTS + len(self.log_v)


@lru_cache(maxsize=32)
def design_rule(num_cells: int, has_children: bool, eps: float) -> Rule:
    """Return the quadrature rule for a node with this many cells at or below it.

    ``eps`` is the machine epsilon of the floats in which the rule will be used. The messages of
    children are harder to resolve than those of cells, so a node that has children gets a higher
    order. The constants here are the cheapest that held a message to about 1e-7 at every V.
    """
    order = 2 * num_cells + 12 if has_children else 3 * num_cells // 2 + 9
    length = 8.4 / math.sqrt(order)
    points, weights = np.polynomial.legendre.leggauss(PANEL_POINTS)
    log_x, spacing = -(points + 1) / 2 * length, length / PANEL_POINTS
    ends = np.linspace(0, num_cells, math.ceil(num_cells / (1.8 * math.sqrt(order))) + 1)
    slopes = (ends[1:] + ends[:-1]) / 2
    # For a message of slope s, the kernel at x matters most at V = (N - s) / x.
    centres = np.log(order - slopes)[:, None] - log_x
    starts = np.round((centres - centres.min()) / spacing).astype(int)
    first = centres.min() - spacing * (_FILTER_LENGTH - 1) / 2
    log_v = first + spacing * np.arange(starts.max() + _FILTER_LENGTH + _CHECK_SHIFT)

    filters = np.zeros((2, *starts.shape, len(log_v)))
    for band, slope in enumerate(slopes):
        powers = _test_powers(num_cells, ends[band : band + 2], spacing, has_children, eps)
        for design, point in np.ndindex(2, PANEL_POINTS):
            start = starts[band, point] + design * _CHECK_SHIFT
            read = slice(start, start + _FILTER_LENGTH)
            offsets = log_v[read] - centres[band, point]
            filters[design, band, point, read] = _fit_filter(order, slope, offsets, *powers, eps)
    log_factors = np.log(weights * length / 2) - slopes[:, None] * log_x
    log_factors -= special.gammaln(order - slopes)[:, None]
    checks = filters[1] - filters[0]
    return Rule(num_cells, order, length, log_x, log_v, slopes, filters[0], checks, log_factors)


def _test_powers(
    num_cells: int, band: np.ndarray, spacing: float, has_children: bool, eps: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the test functions V^z on which the filters for one band of slopes are fitted.

    The real part of z is a slope in log V, and the imaginary part is a frequency.

    Returns:
        The powers z; how large each can be in a message, which weights it in the fit; and the gain
        that the filter should have for each, which falls from 1 to 0 where noise outweighs the
        message.
    """
    slopes = np.linspace(band[0], band[1], 5)[:, None]
    frequencies = np.linspace(0, math.pi / spacing, _FILTER_LENGTH + 8)
    # One cell bends the log of a message by at most 0.41, and by no more than it lowers its slope.
    curvature = np.minimum(num_cells - slopes + 1, 0.41 * num_cells + 0.5)
    sizes = np.exp(special.loggamma(curvature + 1j * frequencies).real - special.gammaln(curvature))
    # A child's own quadrature error is noise at every frequency, which must not be amplified.
    noise = max(1e-9 if has_children else 1e-11, 10 * eps)
    powers, sizes = (slopes + 1j * frequencies).ravel(), sizes.ravel()
    gains, sizes = sizes**2 / (sizes**2 + noise**2), np.hypot(sizes, noise)
    if not has_children:
        return powers, sizes, gains
    # A child's message is a mixture of powers of V, so it also holds slopes outside the band.
    others = np.linspace(0, num_cells, min(num_cells, 60) + 1)
    distances = np.maximum(np.maximum(band[0] - others, others - band[1]), 0)
    other_sizes = np.exp(-(distances**2) / (0.8 * num_cells))
    return np.r_[powers, others], np.r_[sizes, other_sizes], np.r_[gains, np.ones(len(others))]


def _fit_filter(
    order: int,
    slope: float,
    offsets: np.ndarray,
    powers: np.ndarray,
    sizes: np.ndarray,
    gains: np.ndarray,
    eps: float,
) -> np.ndarray:
    """Fit the weights that turn a message's grid values into its density c at one Gauss point.

    The values lie at ``offsets`` in log V. The fit is by least squares over the test functions that
    ``_test_powers`` describes, with a penalty on weights that would amplify rounding. Powers and
    densities are relative to those of V^slope, so the weights add up to about 1.
    """
    shifts, rest = powers - slope, order - slope
    log_densities = special.gammaln(rest) - special.loggamma(rest - shifts) - shifts * np.log(rest)
    real = special.gammaln(rest) - special.gammaln(rest - shifts.real) - shifts.real * np.log(rest)
    # Errors count relative to each density, unless that is far below the message itself.
    log_weights = np.log(sizes) - np.maximum(real, -3.0)
    values = np.exp(shifts[:, None] * offsets + log_weights[:, None])
    wanted = gains * np.exp(log_densities + log_weights)
    rounding = np.diag(50 * eps * np.abs(values).max(axis=0))
    matrix = np.vstack([values.real, values.imag, rounding])
    target = np.r_[wanted.real, wanted.imag, np.zeros(len(offsets))]
    norms = np.linalg.norm(matrix, axis=0)
    return np.linalg.lstsq(matrix / norms, target, rcond=1e-17)[0] / norms


def lowest_kernels(rule: Rule) -> tuple[float, float]:
    """Return the x below which the kernels hold a negligible fraction of a row's mass.

    There are two answers, which ``ranges`` combines: one for a frailty of exactly 1, and one for a
    gamma frailty of unit rate. Given V, the fraction is at most the Poisson probability of
    ``order - num_cells`` or more events at the rate x V.
    """
    events = rule.order - rule.num_cells

    def excess(x: float) -> float:
        """Return how far the fraction below x exceeds the tolerance, for the gamma frailty."""
        return stats.nbinom.sf(events - 1, rule.num_cells + 1, 1 / (1 + x)) - _NEGLIGIBLE

    return special.gammaincinv(events, _NEGLIGIBLE), optimize.brentq(excess, 0.0, 10.0)
