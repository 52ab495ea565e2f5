"""The survival curves of one row of a fit's data, as ``plots.patient`` draws them.

``row`` counts among the rows that ``fitted`` has kept, and ``columns`` holds column positions.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.distributions.joint_distribution import JointDistribution
from numpyro_nac.distributions.nested import parts_of
from numpyro_nac.inference.draw_intervals import Interval, central_interval
from numpyro_nac.inference.reading.joints import (
    FittedJoint,
    refuse_nan,
)


def patient_bands(
    fitted: FittedJoint, row: int, columns: Sequence[int], times: np.ndarray
) -> tuple[np.ndarray, Interval | None]:
    """Return a row's survival curves, shaped ``(columns, times)``, and their pointwise band.

    The curves are the mean over the draws, and the band is None if there is only one draw. For a
    maximum-likelihood fit they are the curves at the estimates, and the band comes from draws
    around those.
    """
    around = fitted.around_maximum()
    curves = _curves(around or fitted, row, columns, times)
    centre, draws = (curves[0], curves[1:]) if around else (curves.mean(axis=0), curves)
    return centre, central_interval(draws) if len(draws) > 1 else None


def _curves(fitted: FittedJoint, row: int, columns: Sequence[int], times: np.ndarray) -> np.ndarray:
    """Compute P(X > t) given all that the row says, shaped ``(draws, columns, times)``."""
    names, position = fitted.tree.columns, fitted.positions[row]

    def curves(joint: JointDistribution, value: Array, _: Array) -> Array:
        each = (joint.conditional_survival(value, names[column], times) for column in columns)
        full = (jnp.broadcast_to(x, (*fitted.row_shape, len(times))) for x in each)
        return jnp.stack([x.reshape(-1, len(times))[position] for x in full])

    found = np.array(list(fitted.each(curves, passes=len(columns) * len(times))))
    return refuse_nan(found, "This patient's survival")


def patient_times(fitted: FittedJoint, row: int, columns: Sequence[int], count: int) -> np.ndarray:
    """Choose ``count`` evenly spaced times for a row's curves, when the user has given none.

    They run from 0, or below it for signed values, to twice the row's last known time or to the
    80th percentile of its margins' finite draws, whichever is later.
    """
    draws = np.array([table[row, columns] for table in fitted.tables(200, margins_only=True)])
    known = fitted.data()[row][~fitted.mask("missing")[row] & on_one_scale(fitted, columns)]
    draws, known = draws[np.isfinite(draws)], known[np.isfinite(known)]
    if not draws.size:
        raise ValueError("Nearly every row is cured, so the curves have no scale. Pass times.")
    low, high = np.quantile(draws, [0.005, 0.8])
    return np.linspace(min(low, 0.0), max(high, 2 * known.max(initial=0.0)), count)


def on_one_scale(fitted: FittedJoint, columns: Sequence[int]) -> np.ndarray:
    """Mark the columns whose values can be drawn on the same axis as those of ``columns``.

    There are three kinds of column: discrete ones, those that may be negative, and the rest, which
    are taken to be times. A column is marked if one of ``columns`` is of its kind.
    """
    margins = parts_of(fitted.components[0]).margins
    low = np.atleast_1d(margins.bounds()[0])
    is_signed = (low < 0).reshape(-1, low.shape[-1]).any(axis=0)
    kinds = np.broadcast_to(np.where(margins.are_discrete, 2, is_signed), fitted.tree.dim)
    return np.isin(kinds, kinds[list(columns)])
