"""Kendall's tau among the rows that outlast a landmark, which tells one family from another."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from numpyro_nac.fit.joints import FittedJoint
from numpyro_nac.fit.predictive_checks import LANDMARKS, check_landmarks
from numpyro_nac.fit.reader import Fit
from numpyro_nac.fit.windows import Window
from numpyro_nac.plots import _canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SHOWN = 4


def landmark_tau(
    fit: Fit,
    /,
    *model_args: Any,
    window: Window | None = None,
    ax: Axes | None = None,
    site: str | None = None,
    num_samples: int = 20,
    rng_key: Array | None = None,
    **model_kwargs: Any,
) -> Axes:
    """Draw tau among the rows that outlast a landmark in both columns, over 95% predictive bands.

    Any family can be fitted to one tau, but they differ in how it changes: with ``survival``,
    Clayton's stays level and Gumbel's falls. There is a curve for each node, from all the pairs
    that it joins; of more than four, those that fit worst are drawn.

    Args:
        window: How a complete row would have been censored, as in ``kaplan_meier``.

    The other arguments are in ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key, window=window)
    names, observed, mean, half_width, has_imputed = check_landmarks(fitted, window, num_samples)
    misfit = np.nan_to_num(np.abs(observed - mean) / (half_width + 1e-12)).max(axis=1)
    shown = np.sort(np.argsort(-misfit)[:_MOST_SHOWN])

    ax = _canvas.axes(ax)
    for i in shown:
        colour, band = _canvas.colour(len(ax.lines)), (mean - half_width, mean + half_width)
        ax.fill_between(LANDMARKS, band[0][i], band[1][i], color=colour, alpha=0.25, linewidth=0)
        ax.plot(LANDMARKS, observed[i], "o-", color=colour, markersize=4, label=names[i])
    ax.set_xlabel("landmark, as the share of each column's events up to it")
    ax.set_ylabel("tau past the landmark, with 95% predictive band" + _canvas.IMPUTED * has_imputed)
    is_cut = len(shown) < len(names)
    _canvas.legend(ax, f"the worst {len(shown)} of {len(names)}" if is_cut else None)
    return ax
