"""Rosenblatt residuals against the uniform distribution."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from numpyro_nac.fit.joints import FittedJoint
from numpyro_nac.fit.keywords import UNSET, Unset, offer
from numpyro_nac.fit.reader import Fit, model_of
from numpyro_nac.fit.residuals import check_residuals
from numpyro_nac.fit.tables import POOL_KINDS, Pool, column_groups
from numpyro_nac.plots import _canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS = np.linspace(0, 1, 201)
_MOST_NAMED = 8


def residuals(
    fit: Fit,
    /,
    *model_args: Any,
    pool: Pool | Unset = UNSET,
    ax: Axes | None = None,
    site: str | None = None,
    num_samples: int = 10,
    rng_key: Array | None = None,
    **model_kwargs: Any,
) -> Axes:
    """Draw how far each column's Rosenblatt residuals are from uniform, with a 95% band.

    Residuals can be uniform and still depend on each other, so a black curve does the same for each
    row's sum of normal scores. A censored cell's residual is drawn from the range that it may have.
    ``pool`` is as in ``kaplan_meier``, and the other arguments are in ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
    pooled = offer(model_of(fit), model_args, model_kwargs, "pool", pool, POOL_KINDS)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key, "data")
    curves, whole_rows, bound = check_residuals(
        fitted, column_groups(pooled, fitted.components), _LEVELS
    )
    worst = sorted(curves, key=lambda name: -np.abs(curves[name]).max())
    named = list(curves) if len(curves) <= _MOST_NAMED else worst[:5]

    ax = _canvas.axes(ax)
    ax.axhspan(-bound, bound, color="0.92", zorder=0, label="95% band for all curves")
    for name, curve in curves.items():
        if name not in named:
            ax.plot(_LEVELS, curve, color="0.7", linewidth=0.5, label="_" + name)
    for index, name in enumerate(named):
        ax.plot(_LEVELS, curves[name], color=_canvas.colour(index), linewidth=1.1, label=name)
    ax.plot(_LEVELS, whole_rows, color="black", linewidth=2, label="whole rows")
    ax.set(xlabel="Rosenblatt residual, r", ylabel="√n (share of residuals ≤ r, less r)")
    ax.set_xlim(0, 1)
    is_cut = len(named) < len(curves)
    _canvas.legend(ax, f"the worst {len(named)} of {len(curves)} columns" if is_cut else None)
    return ax
