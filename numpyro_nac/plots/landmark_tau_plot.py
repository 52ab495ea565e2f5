"""Kendall's tau among the rows that outlast a landmark, which tells one family from another."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from numpyro_nac.checks.predictive_checks import LANDMARKS, NO_TAU, check_landmarks
from numpyro_nac.checks.weighted_rows import interpret_weights
from numpyro_nac.checks.windows import Window
from numpyro_nac.inference.model.weights import WeightKind
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.inference.reading.reader import Fit
from numpyro_nac.plots import canvas as _canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SHOWN = 4


@takes_fit
def landmark_tau(
    fit: Fit,
    /,
    *model_args: Any,
    window: Window | None = None,
    weights: WeightKind | None = None,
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
        weights: What the model's weights mean, as in ``kaplan_meier``.

    The other arguments are in ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key)
    views = interpret_weights(fitted, weights)
    check, *others = (check_landmarks(view, window, num_samples) for view in views.values())
    names, observed, mean, half_width, has_imputed = check
    if np.isnan(observed).all():
        raise ValueError(NO_TAU)
    misfit = np.nan_to_num(np.abs(observed - mean) / (half_width + 1e-12)).max(axis=1)
    shown = np.sort(np.argsort(-misfit)[:_MOST_SHOWN])

    ax = _canvas.axes(ax)
    colours = [_canvas.colour(len(ax.lines) + i) for i in range(len(shown))]
    low, high = check.band
    for i, colour in zip(shown, colours, strict=True):
        ax.fill_between(LANDMARKS, low[i], high[i], color=colour, alpha=0.25, linewidth=0)
        ax.plot(LANDMARKS, observed[i], "o-", color=colour, markersize=4, label=names[i])
    for low, high in (other.band for other in others):
        for i, colour in zip(shown, colours, strict=True):
            ax.fill_between(LANDMARKS, low[i], high[i], edgecolor=colour, **_canvas.OUTLINE)
    notes = _canvas.IMPUTED * has_imputed + _canvas.weights_note(views)
    ax.set_xlabel("landmark, as the share of each column's events up to it")
    ax.set_ylabel(f"tau past the landmark, with 95% predictive band{notes}")
    is_cut = len(shown) < len(names)
    _canvas.legend(ax, f"the worst {len(shown)} of {len(names)}" if is_cut else None)
    return ax
