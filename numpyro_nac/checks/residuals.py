"""Check how far a fit's Rosenblatt residuals are from independent uniform variables.

A cell's residual is its conditional CDF, given the columns before it. Under the true model these
are independent and uniform. A censored or discrete cell fixes only a range for its residual, so we
draw the residual uniformly from that range.

The residuals are summarised by their *empirical process* sqrt(n) (F(r) - r), where F is their
empirical CDF. Its largest absolute value is the Kolmogorov-Smirnov statistic.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from numpyro_nac.checks.dependent_censoring import hidden_by_censoring, terminal_columns
from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.joint_distribution import JointDistribution, rosenblatt_at
from numpyro_nac.distributions.mixture import components_of
from numpyro_nac.distributions.nested import cells_of, parts_of
from numpyro_nac.inference.draw_intervals import LEVEL
from numpyro_nac.inference.reading.joints import FittedJoint, refuse_nan
from numpyro_nac.tree import Column

# A residual that has rounded to 0 or 1 would have an infinite normal score. This makes it about 7.
_MARGIN = 1e-12
_BRIDGES = 4000  # simulated for the bound under sampling weights, which is then good to about 1%


class ResidualCheck(NamedTuple):
    """The empirical processes of a fit's residuals, and a bound that a true model keeps within.

    Under sampling weights, F is weighted, and n is Kish's effective size, (sum w)^2 / sum w^2.
    """

    by_column: dict[str, np.ndarray]
    """The process of each column, or of each pooled group of columns, by name."""
    row_sums: np.ndarray
    """The process of the rows' sums of normal scores, which reveals dependence between residuals.
    """
    bound: float
    """A 95% bound on the absolute value of all the processes together, by Bonferroni's inequality.
    """


def check_residuals(
    fitted: FittedJoint, groups: Sequence[tuple[Column, list[int]]], levels: np.ndarray
) -> ResidualCheck:
    """Return the empirical processes of the fit's residuals, evaluated at each r in ``levels``.

    ``groups`` names the sets of columns whose residuals are pooled. The ends of each residual's
    range are averaged over the fit's draws. This raises a ValueError if the censoring is of a kind
    under which even a true model's residuals are not uniform.
    """
    is_known = ~fitted.mask("missing")
    _refuse_later_terminal_event(fitted)
    is_summed = is_known | _later_gaps(fitted)
    # A row's own latent values follow its data, so averaging over their draws would pull its
    # residuals towards the middle. One draw does not.
    count = 1 if fitted.has_row_latents else fitted.num_draws
    # Each column's residual is a ratio of two likelihoods, at up to two ends.
    ranges = fitted.each(lambda d, x, _: residual_ranges(d, x), count, passes=4 * fitted.tree.dim)
    low, high = map(fitted.rows, np.divide(sum(ranges), count))
    uniform = fitted.rng.random(low.shape)
    filled = np.where(is_known, low + (high - low) * uniform, uniform)
    refuse_nan(filled[is_known], "A residual")

    scores = np.where(is_summed, scipy.special.ndtri(np.clip(filled, _MARGIN, 1 - _MARGIN)), 0.0)
    counts = is_summed.sum(axis=1)
    together = scipy.special.ndtr(scores.sum(axis=1)[counts > 0] / np.sqrt(counts[counts > 0]))
    weights = np.ones(len(filled)) if fitted.weights is None else fitted.weights
    by_column = {
        str(name): (filled[:, group][cells], weights[np.nonzero(cells)[0]])
        for name, group in groups
        if (cells := is_known[:, group]).any()
    }
    samples = [*by_column.values(), (together, weights[counts > 0])]
    *curves, row_sums = (_process(*sample, levels) for sample in samples)
    bound = scipy.stats.kstwobign.isf((1 - LEVEL) / len(samples))
    if fitted.weights is not None:
        largest = [_simulate_largest(*sample, levels, fitted.rng) for sample in samples]
        bound = max(bound, np.quantile(np.max(largest, axis=0), LEVEL))
    return ResidualCheck(dict(zip(by_column, curves, strict=True)), row_sums, bound)


def scale_of_counts(fitted: FittedJoint) -> float:
    """Return how many times larger a process is if the weights are counts, not sampling weights.

    A plot uses this to draw the bounds for both meanings around one set of curves. The factor is
    sqrt(sum w^2 / sum w). It is the largest over the columns, since one bound must serve them all.
    """
    weights, is_known = np.asarray(fitted.model_weights), ~fitted.mask("missing")
    sums, squares = weights @ is_known, weights**2 @ is_known
    return float(np.sqrt(np.max(squares[sums > 0] / sums[sums > 0])))


def _sum_by_level(residuals: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return a weighted histogram of the residuals, whose bins end at each of the sorted levels."""
    return np.bincount(np.searchsorted(levels, residuals), weights, len(levels))[: len(levels)]


def _process(residuals: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the weighted empirical process sqrt(n) (F(r) - r) of residuals, at each level r."""
    below = _sum_by_level(residuals, weights, levels).cumsum()
    return (below - levels * weights.sum()) / np.linalg.norm(weights)


def _simulate_largest(
    residuals: np.ndarray, weights: np.ndarray, levels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Simulate the largest absolute value of a weighted process, by a multiplier bootstrap.

    A quantile of the returned draws is a bound for the process. Kolmogorov's bound is too narrow if
    the heavy weights go with certain residuals. The process is then near W(r) - r W(1), where W has
    independent normal steps, each with the variance of the squared weights that fall in it.
    """
    variances = _sum_by_level(residuals, weights**2, levels) / np.sum(weights**2)
    walks = rng.normal(0, np.sqrt(variances), (_BRIDGES, len(levels))).cumsum(axis=1)
    return np.abs(walks - levels * walks[:, -1:]).max(axis=1)


def _later_gaps(fitted: FittedJoint) -> np.ndarray:
    """Mark the columns that are missing whenever an earlier one is censored, as later gaps are.

    The number of cells in a row then depends on its residuals, so a sum of normal scores over just
    those cells would not be normal. The caller fills these columns with random residuals instead.
    This raises a ValueError if such a column comes before the one that hides it.
    """
    hides = hidden_by_censoring(fitted)
    if len(backwards := np.argwhere(np.tril(hides))):
        first, second = (fitted.tree.columns[i] for i in backwards[0])
        raise ValueError(
            f"{second!r} is missing whenever {first!r} is censored, as a later gap time is, so "
            "its residuals are not uniform under a true model. Put the tree's columns in the order "
            "of the gaps, or use plots.kaplan_meier and plots.tau with window=nac.GapTimes(...)."
        )
    return hides.max(axis=0)


def _refuse_later_terminal_event(fitted: FittedJoint) -> None:
    """Raise a ValueError if events in one column, such as death, seem to censor an earlier column.

    A censored cell's residual is uniform on its range only if no later column did the censoring.
    """
    is_censored = fitted.mask("right_censored").max(axis=0)
    if later := [fitted.tree.columns[i] for i in terminal_columns(fitted) if is_censored[:i].any()]:
        raise ValueError(
            f"Events in {later[0]!r} censor columns before it, whose residuals are then not "
            "uniform under a true model. Use plots.kaplan_meier and plots.tau with "
            "window=nac.TerminalEvent(...), or if it is the only such column, make it the tree's "
            "first."
        )


def residual_ranges(joint: JointDistribution, value: Array) -> Array:
    """Return the lower and the upper end of each cell's residual, stacked on a new first axis.

    The two are equal for an observed value of a continuous margin.
    """
    return jnp.moveaxis(copies.for_each(joint, _ends, value), -1, 0)


def _ends(joint: JointDistribution, value: Array) -> Array:
    """Return both ends of each cell's residual on a last axis, for one unstacked distribution."""
    first = components_of(joint)[0]
    _, margins, censoring, _ = parts_of(first)
    is_left, is_right = censoring.mask("left_censored"), censoring.mask("right_censored")
    if censoring.upper is None and not np.any(margins.are_discrete | margins.have_cure):
        at_lower = at_upper = joint.rosenblatt(value)
    else:
        # The earlier columns keep what is known of them, while the column itself goes to each end.
        lower, upper, _ = cells_of(first, value)
        is_left, is_right = is_left | (lower == -np.inf), is_right | (upper == np.inf)
        ends = jnp.where(is_left, upper, lower), jnp.where(is_right, lower, upper)
        at = jnp.stack(jnp.broadcast_arrays(*(jnp.where(is_left & is_right, 0.0, x) for x in ends)))
        at_lower, at_upper = lax.map(partial(rosenblatt_at, joint, value), at)
    return jnp.stack([jnp.where(is_left, 0.0, at_lower), jnp.where(is_right, 1.0, at_upper)], -1)
