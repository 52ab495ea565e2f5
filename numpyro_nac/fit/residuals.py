"""How far a fit's Rosenblatt residuals are from independent uniforms."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from numpyro_nac.distribution import NestedArchimedean, parts_of, rosenblatt_at
from numpyro_nac.fit.intervals import LEVEL
from numpyro_nac.fit.joints import FittedJoint, refuse_nan
from numpyro_nac.likelihood import copies

# A residual that has rounded to 0 or 1 would have an infinite normal score. This makes it about 7.
_MARGIN = 1e-12


class ResidualCheck(NamedTuple):
    """Empirical processes sqrt(n) (F(r) - r), whose largest size is Kolmogorov's statistic."""

    by_column: dict[str, np.ndarray]
    whole_rows: np.ndarray
    """Of each row's sum of normal scores, which shows residuals that depend on each other."""
    bound: float
    """On all the processes at once, by Bonferroni's inequality."""


def check_residuals(fitted: FittedJoint, levels: np.ndarray) -> ResidualCheck:
    """The processes at r in ``levels``. A censored cell's residual is uniform on its range."""
    is_known = ~fitted.mask("missing")
    # Each column's residual is a ratio of two likelihoods, at up to two ends.
    ranges = fitted.each(lambda d, x, _: residual_ranges(d, x), passes=4 * fitted.tree.dim)
    low, high = map(fitted.rows, np.divide(sum(ranges), fitted.num_draws))
    filled = low + (high - low) * fitted.rng.random(low.shape)
    refuse_nan(filled[is_known], "A residual")

    def process(values: np.ndarray) -> np.ndarray:
        share = np.searchsorted(np.sort(values), levels, side="right") / len(values)
        return np.sqrt(len(values)) * (share - levels)

    scores = np.where(is_known, scipy.special.ndtri(np.clip(filled, _MARGIN, 1 - _MARGIN)), 0.0)
    counts = is_known.sum(axis=1)
    together = scipy.special.ndtr(scores.sum(axis=1)[counts > 0] / np.sqrt(counts[counts > 0]))
    by_column = {
        str(name): process(filled[is_known[:, column], column])
        for column, name in enumerate(fitted.tree.columns)
        if is_known[:, column].any()
    }
    bound = scipy.stats.kstwobign.isf((1 - LEVEL) / (len(by_column) + 1))
    return ResidualCheck(by_column, process(together), bound)


def residual_ranges(joint: NestedArchimedean, value: Array) -> Array:
    """The least and the most that each cell's residual can be, on a first axis."""
    return jnp.moveaxis(copies.for_each(joint, _ends, value), -1, 0)


def _ends(joint: NestedArchimedean, value: Array) -> Array:
    censoring = parts_of(joint).censoring
    if censoring.upper is None:
        at_value = at_upper = joint.rosenblatt(value)
    else:
        # The earlier columns keep their intervals, while the column itself moves to its upper end.
        upper = censoring.cells(value).upper
        is_open = upper == np.inf
        ends = jnp.stack(jnp.broadcast_arrays(value, jnp.where(is_open, value, upper)))
        at_value, at_upper = lax.map(partial(rosenblatt_at, joint, value), ends)
        at_upper = jnp.where(is_open, 1, at_upper)
    low = jnp.where(censoring.mask("left_censored"), 0.0, at_value)
    return jnp.stack([low, jnp.where(censoring.mask("right_censored"), 1.0, at_upper)], axis=-1)
