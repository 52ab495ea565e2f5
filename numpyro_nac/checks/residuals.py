"""How far a fit's Rosenblatt residuals are from independent uniforms."""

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
from numpyro_nac.distributions.any_joint import AnyJoint, components_of, rosenblatt_at
from numpyro_nac.distributions.nested import cells_of, parts_of
from numpyro_nac.inference.draw_intervals import LEVEL
from numpyro_nac.inference.reading.joints import FittedJoint, refuse_nan
from numpyro_nac.tree import Column

# A residual that has rounded to 0 or 1 would have an infinite normal score. This makes it about 7.
_MARGIN = 1e-12
_BRIDGES = 4000  # simulated for the bound under sampling weights, which is then good to about 1%


class ResidualCheck(NamedTuple):
    """Empirical processes sqrt(n) (F(r) - r), whose largest size is Kolmogorov's statistic.

    Under sampling weights, F is weighted, and n is Kish's effective size, (sum w)^2 / sum w^2.
    """

    by_column: dict[str, np.ndarray]
    whole_rows: np.ndarray
    """Of each row's sum of normal scores, which shows residuals that depend on each other."""
    bound: float
    """On all the processes at once, by Bonferroni's inequality."""


def check_residuals(
    fitted: FittedJoint, groups: Sequence[tuple[Column, list[int]]], levels: np.ndarray
) -> ResidualCheck:
    """The processes at r in ``levels``. A censored cell's residual is uniform on its range."""
    is_known = ~fitted.mask("missing")
    _refuse_later_terminal_event(fitted)
    is_summed = is_known | _later_gaps(fitted)
    # A row's own latent values follow its data, so their mean would pull its residuals inward.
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
    *curves, whole_rows = (_process(*sample, levels) for sample in samples)
    bound = scipy.stats.kstwobign.isf((1 - LEVEL) / len(samples))
    if fitted.weights is not None:
        largest = [_simulate_largest(*sample, levels, fitted.rng) for sample in samples]
        bound = max(bound, np.quantile(np.max(largest, axis=0), LEVEL))
    return ResidualCheck(dict(zip(by_column, curves, strict=True)), whole_rows, bound)


def scale_of_counts(fitted: FittedJoint) -> float:
    """Return how many times larger a process is if the weights are counts than if they are not.

    The factor is sqrt(sum w^2 / sum w). It is the largest over the columns, since one bound must
    serve them all.
    """
    weights, is_known = np.asarray(fitted.model_weights), ~fitted.mask("missing")
    sums, squares = weights @ is_known, weights**2 @ is_known
    return float(np.sqrt(np.max(squares[sums > 0] / sums[sums > 0])))


def _sum_by_level(residuals: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """For each level, sum the weights of the residuals that it is the first to reach."""
    return np.bincount(np.searchsorted(levels, residuals), weights, len(levels))[: len(levels)]


def _process(residuals: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    below = _sum_by_level(residuals, weights, levels).cumsum()
    return (below - levels * weights.sum()) / np.linalg.norm(weights)


def _simulate_largest(
    residuals: np.ndarray, weights: np.ndarray, levels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw the largest size of a weighted process, by a multiplier bootstrap.

    Kolmogorov's bound is too narrow if the heavy weights go with certain residuals. The process is
    then near W(r) - r W(1), where W has independent normal steps, each with the variance of the
    squared weights that fall in it.
    """
    variances = _sum_by_level(residuals, weights**2, levels) / np.sum(weights**2)
    walks = rng.normal(0, np.sqrt(variances), (_BRIDGES, len(levels))).cumsum(axis=1)
    return np.abs(walks - levels * walks[:, -1:]).max(axis=1)


def _later_gaps(fitted: FittedJoint) -> np.ndarray:
    """The columns that are missing whenever a certain other one is censored, as later gaps are.

    A row's count of cells then depends on its residuals, so the sum over just those is not normal.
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
    """A censored residual is uniform on its range only if no later column did the censoring."""
    is_censored = fitted.mask("right_censored").max(axis=0)
    if later := [fitted.tree.columns[i] for i in terminal_columns(fitted) if is_censored[:i].any()]:
        raise ValueError(
            f"Events in {later[0]!r} censor columns before it, whose residuals are then not "
            "uniform under a true model. Use plots.kaplan_meier and plots.tau with "
            "window=nac.TerminalEvent(...), or if it is the only such column, make it the tree's "
            "first."
        )


def residual_ranges(joint: AnyJoint, value: Array) -> Array:
    """The least and the most that each cell's residual can be, on a first axis."""
    return jnp.moveaxis(copies.for_each(joint, _ends, value), -1, 0)


def _ends(joint: AnyJoint, value: Array) -> Array:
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
