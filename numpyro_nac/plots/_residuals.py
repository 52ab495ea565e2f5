"""Rosenblatt residuals against the uniform distribution."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from numpyro_nac.distribution import NestedArchimedean
from numpyro_nac.fit.fitted import Fitted, refuse_nan
from numpyro_nac.likelihood import copies
from numpyro_nac.plots import _canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS = np.linspace(0, 1, 201)
_MOST_NAMED = 8


def residuals(
    fit: Any,
    /,
    *model_args: Any,
    ax: Axes | None = None,
    site: str | None = None,
    num_samples: int = 10,
    rng_key: Array | None = None,
    **model_kwargs: Any,
) -> Axes:
    """Draw how far each column's Rosenblatt residuals are from uniform, with a 95% band.

    Residuals can be uniform and still depend on each other, so a black curve does the same for each
    row's sum of normal scores. A censored cell's residual is drawn from the range that it may have.
    The arguments are in ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
    fitted = Fitted(fit, model_args, model_kwargs, site, num_samples, rng_key)
    is_known = ~fitted.mask("missing")
    ranges = fitted.each(_ranges, passes=4 * fitted.tree.dim)
    low, high = map(fitted.rows, np.divide(sum(ranges), fitted.num_draws))
    filled = low + (high - low) * fitted.rng.random(low.shape)
    refuse_nan(filled[is_known], "A residual")

    scores = np.where(is_known, scipy.special.ndtri(np.clip(filled, 1e-12, 1 - 1e-12)), 0.0)
    counts = is_known.sum(axis=1)
    together = scipy.special.ndtr(scores.sum(axis=1)[counts > 0] / np.sqrt(counts[counts > 0]))
    curves = {
        str(name): _departure(filled[is_known[:, column], column])
        for column, name in enumerate(fitted.tree.columns)
        if is_known[:, column].any()
    }
    worst = sorted(curves, key=lambda name: -np.abs(curves[name]).max())
    named = list(curves) if len(curves) <= _MOST_NAMED else worst[:5]

    ax = _canvas.axes(ax)
    bound = scipy.stats.kstwobign.isf((1 - _canvas.LEVEL) / (len(curves) + 1))
    ax.axhspan(-bound, bound, color="0.92", zorder=0, label="95% band for all curves")
    for name, curve in curves.items():
        if name not in named:
            ax.plot(_LEVELS, curve, color="0.7", linewidth=0.5, label="_" + name)
    for index, name in enumerate(named):
        ax.plot(_LEVELS, curves[name], color=_canvas.colour(index), linewidth=1.1, label=name)
    ax.plot(_LEVELS, _departure(together), color="black", linewidth=2, label="whole rows")
    ax.set(xlabel="Rosenblatt residual, r", ylabel="√n (share of residuals ≤ r, less r)")
    ax.set_xlim(0, 1)
    is_cut = len(named) < len(curves)
    _canvas.legend(ax, f"the worst {len(named)} of {len(curves)} columns" if is_cut else None)
    return ax


def _ranges(joint: NestedArchimedean, value: Array, _: Array) -> Array:
    """The least and the most that each cell's residual can be."""
    return jnp.moveaxis(copies.for_each(joint, _ends, value), -1, 0)


def _ends(joint: NestedArchimedean, value: Array) -> Array:
    censoring = joint._censoring
    if censoring.upper is None:
        at_value = at_upper = joint.rosenblatt(value)
    else:
        # The earlier columns keep their intervals, while the column itself moves to its upper end.
        upper = censoring.cells(value).upper
        is_open = upper == np.inf
        ends = jnp.stack(jnp.broadcast_arrays(value, jnp.where(is_open, value, upper)))
        at_value, at_upper = lax.map(partial(joint._rosenblatt, value), ends)
        at_upper = jnp.where(is_open, 1, at_upper)
    low = jnp.where(censoring.mask("left_censored"), 0.0, at_value)
    return jnp.stack([low, jnp.where(censoring.mask("right_censored"), 1.0, at_upper)], axis=-1)


def _departure(values: np.ndarray) -> np.ndarray:
    """The empirical process, whose largest size is Kolmogorov's statistic."""
    share = np.searchsorted(np.sort(values), _LEVELS, side="right") / len(values)
    return np.sqrt(len(values)) * (share - _LEVELS)
