"""The check of a fit's family: how Kendall's tau changes among the rows that outlast a time."""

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
from numpyro_nac.plots import canvas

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
    """Check the family, by drawing how Kendall's tau changes over time, with predictive bands.

    Any family can be fitted to one overall tau, but families differ in when the dependence acts. So
    the plot takes four landmark times, by which 0%, 15%, 30% and 45% of each column's events have
    happened. At each, it computes tau among the rows that are past the landmark in both columns of
    a pair. With ``survival=True``, Clayton's tau stays level and Gumbel's falls.

    Each node has one curve, from all the pairs that it joins, and a 95% band from tables that are
    simulated from the fit. If there are more than four nodes, the four that fit worst are drawn.

    Args:
        fit: A result of ``fit_nuts``, ``fit_svi`` or ``fit_mle``, an ``MCMC`` that has run,
            ``(svi, result)``, or ``(model, draws)``.
        *model_args: The model's positional arguments. A fit that remembers its call needs none,
            unless you want the plot for other rows.
        window: How a complete row would have been censored. By default each row's end of follow-up
            is read from the data, and does not depend on the row's events. Otherwise pass
            ``TerminalEvent``, ``GapTimes`` or ``Visits``; a function ``(complete, end)`` that gives
            each cell's end of follow-up from the row's; or known limits ``(start, end)``. Pass
            ``"independent"`` to keep the default even if the data look like competing risks.
        weights: What the model's ``handlers.scale`` means: ``"counts"`` of repeated rows, or
            ``"sampling"`` weights. By default, fractional weights are sampling weights, and integer
            weights get a band for each meaning.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        site: The name of the observed site, if the model has several.
        num_samples: The number of tables to simulate, which must be at least 5.
        rng_key: The key for whatever is random. By default it is fixed.
        **model_kwargs: The model's keyword arguments.

    Returns:
        The axes.

    Raises:
        ImportError: If matplotlib is not installed.
        ValueError: If the data look like competing risks or gap times and no ``window`` is given,
            or if they contradict the one that is. Also if no pair of columns has a tau, or if
            ``num_samples`` is too small.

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
        >>> ax = nac.plots.landmark_tau(fit, num_samples=5)
        >>> ax.lines[0].get_xdata().tolist()
        [0.0, 0.15, 0.3, 0.45]
        >>> plt.close(ax.figure)
    """
    canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key)
    views = interpret_weights(fitted, weights)
    check, *others = (check_landmarks(view, window, num_samples) for view in views.values())
    names, observed, mean, half_width, has_imputed = check
    if np.isnan(observed).all():
        raise ValueError(NO_TAU)
    misfit = np.nan_to_num(np.abs(observed - mean) / (half_width + 1e-12)).max(axis=1)
    shown = np.sort(np.argsort(-misfit)[:_MOST_SHOWN])

    ax = canvas.axes(ax)
    colours = [canvas.colour(len(ax.lines) + i) for i in range(len(shown))]
    low, high = check.band
    for i, colour in zip(shown, colours, strict=True):
        ax.fill_between(LANDMARKS, low[i], high[i], color=colour, alpha=0.25, linewidth=0)
        ax.plot(LANDMARKS, observed[i], "o-", color=colour, markersize=4, label=names[i])
    for low, high in (other.band for other in others):
        for i, colour in zip(shown, colours, strict=True):
            ax.fill_between(LANDMARKS, low[i], high[i], edgecolor=colour, **canvas.OUTLINE)
    notes = canvas.IMPUTED * has_imputed + canvas.weights_note(views)
    ax.set_xlabel("landmark, as the share of each column's events up to it")
    ax.set_ylabel(f"tau past the landmark, with 95% predictive band{notes}")
    is_cut = len(shown) < len(names)
    canvas.legend(ax, f"the worst {len(shown)} of {len(names)}" if is_cut else None)
    return ax
