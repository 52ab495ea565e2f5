"""Standard errors on each site's own scale, and the reasons why some estimates have none.

They come from the delta method. At a maximum the gradient is zero, so carrying the inverse Hessian
of the unconstrained coordinates through the bijection gives exactly the inverse Hessian on the
parameters' own scale.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from numpyro_nac.inference.mle.likelihood import Likelihood
from numpyro_nac.inference.mle.search import Maximum
from numpyro_nac.inference.model.replay import Arrays

# An entry has no standard error if a step along a direction without one moves it by more than this
# fraction of its error along the other directions.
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
        "The others hold it there, and AIC and BIC still count it. If it is a copula's parameter, "
        "that node equals its parent, or is at the end of its family's range."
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


class Verdict(NamedTuple):
    """A fit's standard errors under the observed information, and whether to trust the fit.

    Attributes:
        errors: By parameter and deterministic site, the standard errors, or NaN for none.
        slopes: For each site in the table, its entries' derivatives along the maximum's curved
            directions, shaped (entries, directions).
        problems: A message for each kind of estimate that has no standard error.
        converged: Whether this is a strict local maximum, which may lie on a boundary.
    """

    errors: Arrays
    slopes: Arrays
    problems: list[str]
    converged: bool


def standard_errors(
    likelihood: Likelihood,
    maximum: Maximum,
    values: Arrays,
    labels: Mapping[str, list[str]],
    shown: list[str],
) -> Verdict:
    """Find every site's standard errors at the maximum, and explain any that do not exist.

    An entry has none if it lies on a boundary, runs off to infinity, or is not determined by the
    data. No entry has one if the search did not finish.

    Args:
        likelihood: The model's likelihood.
        maximum: Where the search ended.
        values: The parameters and the deterministic sites there.
        labels: The label of each entry of those sites, for the messages.
        shown: The sites that appear in the table.
    """
    x = maximum.x
    if not maximum.is_reached:
        unknown = {name: np.full(value.shape, np.nan) for name, value in values.items()}
        no_slopes = {name: np.zeros((values[name].size, 0)) for name in shown}
        return Verdict(unknown, no_slopes, [_UNFINISHED], False)

    def slopes(direction: np.ndarray, point: np.ndarray = x) -> Arrays:
        """Return the size of each entry's derivative along a direction."""
        found = likelihood.values_and_slopes(point, direction)[1]
        return {name: np.abs(found[name]).ravel() for name in values}

    errors: Arrays = {name: np.zeros(value.size) for name, value in values.items()}
    kept = {name: np.zeros((values[name].size, len(maximum.curved))) for name in shown}
    for index, direction in enumerate(maximum.curved):
        found = likelihood.values_and_slopes(x, direction)[1]
        errors = {name: np.hypot(error, found[name].ravel()) for name, error in errors.items()}
        for name in shown:
            kept[name][:, index] = found[name].ravel()

    lacking = {
        kind: {name: np.zeros(value.size, bool) for name, value in values.items()}
        for kind in _PROBLEMS
    }

    def mark(kind: str, moves: Arrays) -> None:
        """Record this kind of problem for each entry that moves noticeably."""
        for name, move in moves.items():
            lacking[kind][name] |= move > _NOTICEABLE * errors[name]

    for direction in maximum.flat:
        mark("flat", slopes(direction))
    for index in maximum.at_edge:
        site = next(name for name, place in likelihood.slices.items() if index < place.stop)
        outward = np.copysign(np.arange(len(x)) == index, x[index])
        here, further = slopes(outward), slopes(outward, x + outward)
        # Near a finite end, each unconstrained step moves the value less than the last did.
        kind = "boundary" if further[site].max() <= 0.9 * here[site].max() else "infinite"
        mark(kind, here)
        # A child that equals its parent moves with it, but is on the boundary all the same.
        # So are the nodes that are tied to it, which have the very same value.
        is_moved, entries = here[site] > 0, values[site].ravel()
        is_tied = is_moved & (entries == entries[np.argmax(is_moved)])
        lacking[kind][site][is_tied] = lacking[kind][site][np.argmax(is_moved)] = True

    problems = {}
    for kind, masks in lacking.items():
        for name, mask in masks.items():
            errors[name][mask] = np.nan
        names = [labels[name][i] for name in likelihood.slices for i in np.flatnonzero(masks[name])]
        if names or (kind == "flat" and len(maximum.flat)):
            problems[kind] = _PROBLEMS[kind].format(_listed(names))
    errors = {name: error.reshape(values[name].shape) for name, error in errors.items()}
    return Verdict(errors, kept, list(problems.values()), problems.keys() <= {"boundary"})


def sandwich_errors(
    likelihood: Likelihood, maximum: Maximum, errors: Arrays, sandwich: np.ndarray
) -> Arrays:
    """Return the sandwich's standard error for every entry that has one in ``errors``."""
    found = {name: 0 * error for name, error in errors.items()}  # which keeps each NaN
    for direction in sandwich.T @ maximum.curved[: len(sandwich)]:
        slopes = likelihood.values_and_slopes(maximum.x, direction)[1]
        found = {name: total + slopes[name] ** 2 for name, total in found.items()}
    return {name: np.asarray(np.sqrt(total)) for name, total in found.items()}


def _listed(names: list[str]) -> str:
    """Return the first few labels and a count of the rest, for a message."""
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more or "some parameters"
