"""The check of a fit's Rosenblatt residuals against independent uniform variables."""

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
from numpyro_nac.plots import canvas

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
    """Check the fit, by drawing how far its Rosenblatt residuals are from uniform.

    A cell's residual is its fitted CDF given the columns before it. Under the true model the
    residuals are independent and uniform. Each coloured curve is sqrt(n) (F(r) - r), where F is the
    empirical CDF of one column's residuals. Residuals can be uniform and still depend on each
    other, so a black curve does the same for each row's sum of normal scores. Under the true model,
    all the curves stay inside the grey band with a probability of about 95%.

    A censored or discrete cell fixes only a range for its residual, which is drawn uniformly from
    that range. This pulls the curves inward, so staying inside the band is weak evidence.

    Args:
        fit: A result of ``fit_nuts``, ``fit_svi`` or ``fit_mle``, an ``MCMC`` that has run,
            ``(svi, result)``, or ``(model, draws)``.
        *model_args: The model's positional arguments. A fit that remembers its call needs none,
            unless you want the plot for other rows.
        pool: True to pool the columns that hang from one node and have the same ``survival``, or a
            mapping from names to lists of columns to pool. Each pool gets one curve.
        weights: What the model's ``handlers.scale`` means: ``"counts"`` of repeated rows, or
            ``"sampling"`` weights. By default, fractional weights are sampling weights, and integer
            weights get a band for each meaning.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        site: The name of the observed site, if the model has several.
        num_samples: The most posterior draws over which to average the residuals.
        rng_key: The key for whatever is random. By default it is fixed.
        **model_kwargs: The model's keyword arguments.

    Returns:
        The axes.

    Raises:
        ImportError: If matplotlib is not installed.
        ValueError: If a column seems to censor one that comes before it in the tree, as with
            competing risks, or gap times that are out of order.
        FloatingPointError: If a residual cannot be computed at one of the draws.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> eyes = nac.datasets.retinopathy()
        >>> pair = nac.Tree(eyes.columns, columns=eyes.columns)
        >>> def model():
        ...     clayton = nac.Clayton(numpyro.sample("theta", dist.Exponential(1.0)))
        ...     margins = [dist.Weibull(180.0, 0.8), dist.Weibull(70.0, 0.8)]
        ...     joint = nac.NestedArchimedean(
        ...         pair, clayton, margins, survival=True, right_censored=~eyes.event
        ...     )
        ...     numpyro.sample("time", joint, obs=eyes.time)
        >>> fit = model, {"theta": [0.8, 0.9, 1.0]}  # or a result of nac.fit_nuts
        >>> ax = nac.plots.residuals(fit)
        >>> ax.get_legend_handles_labels()[1]
        ['95% band for all curves', 'treated', 'untreated', 'whole rows']
        >>> plt.close(ax.figure)
    """
    canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key, "data")
    views, groups = interpret_weights(fitted, weights), column_groups(pool, fitted.components)
    check, *others = (check_residuals(view, groups, _LEVELS) for view in views.values())
    curves, row_sums, bound = check
    worst = sorted(curves, key=lambda name: -np.abs(curves[name]).max())
    named = list(curves) if len(curves) <= _MOST_NAMED else worst[:5]

    ax = canvas.axes(ax)
    ax.axhspan(-bound, bound, color="0.92", zorder=0, label="95% band for all curves")
    for other in others:
        wider = other.bound * scale_of_counts(fitted)
        ax.hlines([-wider, wider], 0, 1, color=canvas.GREY, linestyle="--", linewidth=0.8)
    for name, curve in curves.items():
        if name not in named:
            ax.plot(_LEVELS, curve, color="0.7", linewidth=0.5, label="_" + name)
    for index, name in enumerate(named):
        ax.plot(_LEVELS, curves[name], color=canvas.colour(index), linewidth=1.1, label=name)
    ax.plot(_LEVELS, row_sums, color="black", linewidth=2, label="whole rows")
    ax.set_xlabel("Rosenblatt residual, r")
    ax.set_ylabel("√n (share of residuals ≤ r, less r)" + canvas.weights_note(views))
    ax.set_xlim(0, 1)
    is_cut = len(named) < len(curves)
    canvas.legend(ax, f"the worst {len(named)} of {len(curves)} columns" if is_cut else None)
    return ax
