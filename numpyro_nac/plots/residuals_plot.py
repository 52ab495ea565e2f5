"""Rosenblatt residuals against the uniform distribution."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from numpyro_nac.checks.censored_tables import Pool, column_groups
from numpyro_nac.checks.residuals import check_residuals, scale_of_counts
from numpyro_nac.checks.weighted_rows import interpret_weights
from numpyro_nac.inference.model.weights import WeightKind
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.inference.reading.reader import Fit
from numpyro_nac.plots import canvas as _canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS = np.linspace(0, 1, 201)
_MOST_NAMED = 8


@takes_fit
def residuals(
    fit: Fit,
    /,
    *model_args: Any,
    pool: Pool = False,
    weights: WeightKind | None = None,
    ax: Axes | None = None,
    site: str | None = None,
    num_samples: int = 10,
    rng_key: Array | None = None,
    **model_kwargs: Any,
) -> Axes:
    """Draw how far each column's Rosenblatt residuals are from uniform, with a 95% band.

    Residuals can be uniform and still depend on each other, so a black curve does the same for each
    row's sum of normal scores. A censored cell's residual is drawn from the range that it may have.
    ``pool`` and ``weights`` are as in ``kaplan_meier``, and the other arguments are in
    ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key, "data")
    views, groups = interpret_weights(fitted, weights), column_groups(pool, fitted.components)
    check, *others = (check_residuals(view, groups, _LEVELS) for view in views.values())
    curves, row_sums, bound = check
    worst = sorted(curves, key=lambda name: -np.abs(curves[name]).max())
    named = list(curves) if len(curves) <= _MOST_NAMED else worst[:5]

    ax = _canvas.axes(ax)
    ax.axhspan(-bound, bound, color="0.92", zorder=0, label="95% band for all curves")
    for other in others:
        wider = other.bound * scale_of_counts(fitted)
        ax.hlines([-wider, wider], 0, 1, color=_canvas.GREY, linestyle="--", linewidth=0.8)
    for name, curve in curves.items():
        if name not in named:
            ax.plot(_LEVELS, curve, color="0.7", linewidth=0.5, label="_" + name)
    for index, name in enumerate(named):
        ax.plot(_LEVELS, curves[name], color=_canvas.colour(index), linewidth=1.1, label=name)
    ax.plot(_LEVELS, row_sums, color="black", linewidth=2, label="whole rows")
    ax.set_xlabel("Rosenblatt residual, r")
    ax.set_ylabel("√n (share of residuals ≤ r, less r)" + _canvas.weights_note(views))
    ax.set_xlim(0, 1)
    is_cut = len(named) < len(curves)
    _canvas.legend(ax, f"the worst {len(named)} of {len(curves)} columns" if is_cut else None)
    return ax
