"""Standard errors on each site's own scale, and the reasons why some have none.

At a maximum the gradient is zero, so carrying the free scale's inverse Hessian through the
bijection gives just the inverse Hessian of the parameters' own scale.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from numpyro_nac.fit.mle._likelihood import Likelihood
from numpyro_nac.fit.mle._search import Maximum
from numpyro_nac.fit.replay import Arrays

# An entry has no standard error if a direction without one moves it by this share of what is left.
_NOTICEABLE = 1e-3
_MOST_NAMED = 6

_UNFINISHED = (
    "The search stopped short of a maximum, so these are not the estimates and have no standard "
    "errors. Raise max_steps or pass other init_values. The likelihood may also be unbounded, have "
    "a kink, or be -inf in part of the priors' supports, as it is when they do not enforce nesting."
)
_PROBLEMS = {
    "boundary": (
        "The maximum is on the boundary of the support for {}, where standard errors do not apply. "
        "The others hold it there, and AIC and BIC still count it. A node on its boundary equals "
        "its parent, or is at the end of its family's range."
    ),
    "infinite": (
        "The likelihood keeps rising towards an infinite value of {}, so there is no finite "
        "estimate or standard error. Look for a group with no events, or use a prior and NUTS."
    ),
    "flat": (
        "The Hessian is singular: the data do not determine {}, so other values fit as well or "
        "better, and there is no standard error. AIC and BIC still count every parameter. Look for "
        "redundant parameters, a group with no events, or a site that only enters a prior."
    ),
}


def standard_errors(
    likelihood: Likelihood, maximum: Maximum, values: Arrays, labels: Mapping[str, list[str]]
) -> tuple[Arrays, list[str], bool]:
    """The errors of parameters and deterministic sites, the problems, and whether it converged."""
    x = maximum.x
    if not maximum.is_reached:
        return {name: np.full(v.shape, np.nan) for name, v in values.items()}, [_UNFINISHED], False

    def slopes(direction: np.ndarray, point: np.ndarray = x) -> Arrays:
        found = likelihood.values_and_slopes(point, direction)[1]
        return {name: np.abs(found[name]).ravel() for name in values}

    errors: Arrays = {name: np.zeros(value.size) for name, value in values.items()}
    for direction in maximum.curved:
        errors = {name: np.hypot(errors[name], slope) for name, slope in slopes(direction).items()}

    lacking = {
        kind: {name: np.zeros(value.size, bool) for name, value in values.items()}
        for kind in _PROBLEMS
    }

    def mark(kind: str, moves: Arrays) -> None:
        for name, move in moves.items():
            lacking[kind][name] |= move > _NOTICEABLE * errors[name]

    for direction in maximum.flat:
        mark("flat", slopes(direction))
    for index in maximum.at_edge:
        site = next(name for name, place in likelihood.slices.items() if index < place.stop)
        outward = np.copysign(np.arange(len(x)) == index, x[index])
        here, further = slopes(outward), slopes(outward, x + outward)
        # Near a finite end, each step on the free scale moves the value less than the last did.
        kind = "boundary" if further[site].max() <= 0.9 * here[site].max() else "infinite"
        mark(kind, here)
        # A child that equals its parent moves with it, but is on the boundary all the same.
        lacking[kind][site][np.argmax(here[site] > 0)] = True

    problems = {}
    for kind, masks in lacking.items():
        for name, mask in masks.items():
            errors[name][mask] = np.nan
        names = [labels[name][i] for name in likelihood.slices for i in np.flatnonzero(masks[name])]
        if names or (kind == "flat" and len(maximum.flat)):
            problems[kind] = _PROBLEMS[kind].format(_listed(names))
    errors = {name: error.reshape(values[name].shape) for name, error in errors.items()}
    return errors, list(problems.values()), problems.keys() <= {"boundary"}


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more or "some parameters"
