"""The margins that ``Regression`` knows by name: their distributions, knots and default priors.

A baseline is an outcome's distribution when every column of the design is at its mean. Its default
priors are centred on crude summaries of that outcome, so they follow any change of its unit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy import special

from numpyro_nac.margins.times import PiecewiseExponential, ProportionalHazards, SplineHazard
from numpyro_nac.regression.parameter_sites import Parameter

_HAZARD, _TIME = "log hazard ratios", "log time ratios"
MEANINGS = {
    **dict.fromkeys(("spline", "piecewise", "weibull", "exponential"), _HAZARD),
    **dict.fromkeys(("lognormal", "loglogistic"), _TIME),
    **dict.fromkeys(("normal", "student"), "differences in the mean"),
    **dict.fromkeys(("bernoulli", "ordinal"), "log odds ratios"),
    **dict.fromkeys(("poisson", "negative_binomial"), "log rate ratios"),
}
"""What the coefficients are, under each margin."""
DISCRETE = ("bernoulli", "ordinal", "poisson", "negative_binomial")
WEAK = 2.5
"""The standard deviation of a weak prior on a log hazard, a log odds or a standardised mean."""

_MOST_WEIGHTS, _MOST_PIECES, _EVENTS_A_PARAMETER = 7, 5, 5


def is_time(margin: str) -> bool:
    """Return whether the margin of this name is for times."""
    return MEANINGS[margin] in (_HAZARD, _TIME)


class Bounds(NamedTuple):
    """What is known of some cells. Each lies in (lower, upper], or equals both if they are equal.

    An open end is infinite, and so is the entry of a cell that has none.
    """

    lower: np.ndarray
    upper: np.ndarray
    entry: np.ndarray

    @classmethod
    def of(cls, value: np.ndarray, masks: Mapping[str, np.ndarray]) -> Bounds:
        """Return the bounds of values and masks, with NaN in the missing cells."""
        lower = np.where(masks.get("left_censored", False), -np.inf, value)
        upper = np.where(masks.get("interval_censored", False), masks.get("upper", 0.0), value)
        upper = np.where(masks.get("right_censored", False), np.inf, upper)
        return cls(lower, upper, np.broadcast_to(masks.get("entry", -np.inf), value.shape))


@dataclass(frozen=True)
class Baseline:
    """The fixed part of an outcome's margin.

    Attributes:
        margin: The margin's name.
        points: A spline's knots, a piecewise hazard's breaks, the time up to which a Weibull's
            rate is the mean hazard, or an ordinal outcome's values. Otherwise it is empty.
        degree: A spline's degree.
        unit: The size of a moderate change in the linear predictor.
    """

    margin: str
    points: np.ndarray = field(default_factory=lambda: np.zeros(0))
    degree: int = 0
    unit: float = 1.0

    def is_like(self, other: Baseline) -> bool:
        """Return whether one vectorised distribution can serve both outcomes."""
        shapes = ((x.margin, x.points.shape, x.degree) for x in (self, other))
        return len(set(shapes)) == 1

    def distribution(self, site: Callable[[str], Array], predictor: Array) -> dist.Distribution:
        """Return the margin, given each parameter by its name and the linear predictor."""
        match self.margin:
            case "spline":
                spline = SplineHazard(self.points, site("weights"), self.degree)
                return ProportionalHazards(spline, predictor)
            case "piecewise":
                pieces = PiecewiseExponential(self.points, site("rates"))
                return ProportionalHazards(pieces, predictor)
            case "weibull":
                # H(t) = rate t0 (t / t0)^shape. With a scale in place of this rate, the likelihood
                # would lie along a curved ridge whenever events are rare.
                t0, shape = self.points[..., 0], site("shape")
                scale = t0 * jnp.exp(-(jnp.log(site("rate") * t0) + predictor) / shape)
                return dist.Weibull(scale, shape)
            case "exponential":
                return dist.Exponential(site("rate") * jnp.exp(predictor))
            case "ordinal":
                return dist.OrderedLogistic(predictor, site("cutpoints"))
        location = site("intercept") + predictor
        match self.margin:
            case "lognormal":
                return dist.LogNormal(location, site("sigma"))
            case "loglogistic":
                logs = dist.Logistic(location, site("sigma"))
                return dist.TransformedDistribution(logs, dist.transforms.ExpTransform())
            case "normal":
                return dist.Normal(location, site("sigma"))
            case "student":
                return dist.StudentT(site("df"), location, site("sigma"))
            case "bernoulli":
                return dist.Bernoulli(logits=location)
            case "poisson":
                return dist.Poisson(jnp.exp(location))
        return dist.NegativeBinomial2(jnp.exp(location), site("concentration"))

    def coded(self, values: np.ndarray) -> np.ndarray:
        """Return values as the distribution takes them, which numbers ordinal ones from 0.

        A bound between two categories gets the lower one's number, which leaves X > bound the same
        event. Infinite and blank values stay as they are.
        """
        if self.margin != "ordinal":
            return values
        positions = np.searchsorted(self.points, values, side="right") - 1.0
        return np.where(np.isfinite(values), positions, values)


def unsuitable(margin: str, cells: Bounds) -> tuple[np.ndarray, str]:
    """Return a mask of the cells that a margin cannot have, and what it needs, in words."""
    lower, upper = cells.lower, cells.upper
    if is_time(margin):
        return (upper <= 0) | ((lower < 0) & (lower > -np.inf)), "positive times"
    if margin not in DISCRETE:
        return np.zeros(lower.shape, bool), "numbers"
    is_exact = lower == upper
    is_fraction = is_exact & (lower != np.round(lower))
    if margin == "ordinal":
        return is_fraction, "whole numbers or ordered categories"
    if margin == "bernoulli":
        is_above = np.where(is_exact, lower > 1, lower >= 1)
        return is_fraction | (upper < 0) | is_above, "0 and 1, or booleans"
    return is_fraction | (upper < 0), "counts, which are whole numbers from 0"


def choose_baseline(margin: str, cells: Bounds, label: str) -> tuple[Baseline, list[Parameter]]:
    """Choose an outcome's baseline and the default priors of its parameters.

    Args:
        margin: The margin's name.
        cells: The outcome's cells that are not missing, as vectors.
        label: What a message calls the outcome.

    Raises:
        ValueError: If the outcome has no events or does not vary, so that nothing can be estimated.
    """
    if not np.isfinite(cells.upper).any():
        raise ValueError(
            f"{label} has no events, so its distribution cannot be estimated. Check the event "
            "codes, or leave that outcome out."
        )
    if is_time(margin):
        return _for_times(margin, cells)
    ends = np.where(np.isfinite(cells[:2]), cells[:2], np.nan)
    values = np.nanmean(ends, axis=0)
    if margin in DISCRETE:  # the least value that each cell may have, if it has a lower bound
        values = np.where(cells.lower < cells.upper, np.floor(ends[0]) + 1, ends[0])
        values = np.where(np.isnan(values), np.floor(ends[1]), values)
    if np.ptp(values) == 0:
        raise ValueError(
            f"{label} is always {values[0]:g}, so it has no events and no variation to model. "
            "Leave that outcome out."
        )
    mean = values.mean()
    match margin:
        case "normal" | "student":
            unit = float(values.std())
            own = [_real("intercept", mean, unit), _positive("sigma", unit, 1.5)]
            if margin == "student":
                own.append(Parameter("df", "gamma", np.array(np.log(10.0))))
            return Baseline(margin, unit=unit), own
        case "bernoulli":
            return Baseline(margin), [_real("intercept", special.logit(mean))]
        case "ordinal":
            levels, counts = np.unique(values, return_counts=True)
            cuts = special.logit(np.cumsum(counts)[:-1] / len(values))
            centre = np.r_[cuts[0], np.log(np.diff(cuts))]
            scale = np.r_[WEAK, np.ones(len(cuts) - 1)]
            return Baseline(margin, levels), [Parameter("cutpoints", "cutpoints", centre, scale)]
    own = [_real("intercept", np.log(mean))]
    if margin == "negative_binomial":
        own.append(_positive("concentration", 2.0, 2.0))
    return Baseline(margin), own


def _for_times(margin: str, cells: Bounds) -> tuple[Baseline, list[Parameter]]:
    """Return ``choose_baseline``'s result for a time. An interval counts as its midpoint."""
    entry, has_event = np.maximum(cells.entry, 0), np.isfinite(cells.upper)
    lower = np.maximum(cells.lower, entry)
    times = np.where(has_event, (lower + cells.upper) / 2, lower)
    events = times[has_event]
    rate = len(events) / np.sum(times - entry)
    match margin:
        case "exponential":
            return Baseline(margin), [_positive("rate", rate, WEAK)]
        case "weibull":
            typical = np.exp(np.log(events).mean(keepdims=True))
            own = [_positive("rate", rate, WEAK), _positive("shape", 1.0, 1.0)]
            return Baseline(margin, typical), own
        case "lognormal" | "loglogistic":
            centre = np.log(entry.mean() + 1 / rate)
            return Baseline(margin), [_real("intercept", centre), _positive("sigma", 1.0, 1.5)]

    # Intervals tell the cumulative hazard only at their ends, so there can be no more parameters.
    ends = np.unique(np.concatenate([lower, cells.upper[has_event]]))
    ends = ends[ends > entry.min()]
    most = _MOST_WEIGHTS if margin == "spline" else _MOST_PIECES
    size = min(most, 1 + len(events) // _EVENTS_A_PARAMETER, len(ends))
    degree = min(3, size - 1) if margin == "spline" else 0
    inner = np.unique(np.quantile(events, np.linspace(0, 1, size - degree + 1)[1:-1]))
    inner = inner[inner < events.max()]
    if margin == "piecewise":
        centre = np.full(len(inner) + 1, np.log(rate))
        return Baseline(margin, inner), [Parameter("rates", "walk", centre)]
    knots = np.r_[0.0, inner, ends[-1]]
    padded = np.pad(knots, degree, "edge")
    constant_hazard = rate * (padded[degree + 1 :] - padded[: -degree - 1]) / (degree + 1)
    return Baseline(margin, knots, degree), [Parameter("weights", "walk", np.log(constant_hazard))]


def _real(name: str, typical: float, unit: float = 1.0) -> Parameter:
    """Return a parameter with a weak normal prior around a typical value."""
    return Parameter(name, "normal", np.array(typical), WEAK * unit, unit)


def _positive(name: str, typical: float, log_scale: float) -> Parameter:
    """Return a parameter with a log-normal prior around a typical value."""
    return Parameter(name, "lognormal", np.array(np.log(typical)), log_scale)
