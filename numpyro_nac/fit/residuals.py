"""How far a fit's Rosenblatt residuals are from independent uniforms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from numpyro_nac.distribution import cells_of, parts_of
from numpyro_nac.fit.any_joint import AnyJoint, components_of, rosenblatt_at
from numpyro_nac.fit.follow_up import terminal_columns
from numpyro_nac.fit.intervals import LEVEL
from numpyro_nac.fit.joints import FittedJoint, refuse_nan
from numpyro_nac.fit.notices import warn
from numpyro_nac.fit.tables import Table
from numpyro_nac.likelihood import copies
from numpyro_nac.tree import Column

# A residual that has rounded to 0 or 1 would have an infinite normal score. This makes it about 7.
_MARGIN = 1e-12
_MANY_ROWS = 7  # if chance would give this many, it gives none about once in 1,000 times


class ResidualCheck(NamedTuple):
    """Empirical processes sqrt(n) (F(r) - r), whose largest size is Kolmogorov's statistic."""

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
    _warn_of_later_terminal_event(fitted)
    is_summed = is_known | _later_gaps(fitted)
    # A row's own latent values follow its data, so their mean would pull its residuals inward.
    count = 1 if fitted.has_row_latents else fitted.num_draws
    # Each column's residual is a ratio of two likelihoods, at up to two ends.
    ranges = fitted.each(lambda d, x, _: residual_ranges(d, x), count, passes=4 * fitted.tree.dim)
    low, high = map(fitted.rows, np.divide(sum(ranges), count))
    uniform = fitted.rng.random(low.shape)
    filled = np.where(is_known, low + (high - low) * uniform, uniform)
    refuse_nan(filled[is_known], "A residual")

    def process(values: np.ndarray) -> np.ndarray:
        share = np.searchsorted(np.sort(values), levels, side="right") / len(values)
        return np.sqrt(len(values)) * (share - levels)

    scores = np.where(is_summed, scipy.special.ndtri(np.clip(filled, _MARGIN, 1 - _MARGIN)), 0.0)
    counts = is_summed.sum(axis=1)
    together = scipy.special.ndtr(scores.sum(axis=1)[counts > 0] / np.sqrt(counts[counts > 0]))
    by_column = {
        str(name): process(filled[:, group][is_known[:, group]])
        for name, group in groups
        if is_known[:, group].any()
    }
    bound = scipy.stats.kstwobign.isf((1 - LEVEL) / (len(by_column) + 1))
    return ResidualCheck(by_column, process(together), bound)


def _later_gaps(fitted: FittedJoint) -> np.ndarray:
    """The columns that are missing whenever a certain other one is censored, as later gaps are.

    A row's count of cells then depends on its residuals, so the sum over just those is not normal.
    """
    right, is_known = fitted.mask("right_censored"), ~fitted.mask("missing")
    by_chance = np.outer(right.sum(axis=0), is_known.mean(axis=0))
    hides = (right.T.astype(float) @ is_known == 0) & (by_chance > _MANY_ROWS)
    if len(backwards := np.argwhere(np.tril(hides))):
        first, second = (fitted.tree.columns[i] for i in backwards[0])
        warn(
            f"{second!r} is missing whenever {first!r} is censored, as a later gap time is, so "
            "its residuals are not uniform under a true model. Put the tree's columns in the order "
            "of the gaps, or use plots.kaplan_meier and plots.tau with window=nac.GapTimes(...)."
        )
    return hides.any(axis=0)


def _warn_of_later_terminal_event(fitted: FittedJoint) -> None:
    """A censored residual is uniform on its range only if no later column did the censoring."""
    table = Table(fitted.data(), *map(fitted.mask, Table._fields[1:]))
    is_event = ~(np.any(table[1:], axis=0) | fitted.mask("interval_censored"))
    if later := [fitted.tree.columns[i] for i in terminal_columns(table, is_event) if i]:
        warn(
            f"Events in {later[0]!r} censor columns before it, whose residuals are then not "
            "uniform under a true model. Make it the tree's first column, or use "
            "plots.kaplan_meier and plots.tau with window=nac.TerminalEvent(...)."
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
