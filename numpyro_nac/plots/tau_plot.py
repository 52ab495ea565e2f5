"""The check of a fit's dependence: each pair's Kendall's tau, in the data and from the fit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from numpyro_nac.checks.censored_tables import Pool, column_groups
from numpyro_nac.checks.predictive_checks import NO_TAU, check_taus
from numpyro_nac.checks.weighted_rows import interpret_weights
from numpyro_nac.checks.windows import Window
from numpyro_nac.inference.model.notices import warn
from numpyro_nac.inference.model.weights import WeightKind
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.inference.reading.reader import Fit
from numpyro_nac.plots import canvas
from numpyro_nac.tree import common_nodes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BARS = 100
_MOST_NAMED_NODES = 20
_WORST_MARKERS = "sD^"


@takes_fit
def tau(
    fit: Fit,
    /,
    *model_args: Any,
    window: Window | None = None,
    pool: Pool = False,
    weights: WeightKind | None = None,
    ax: Axes | None = None,
    site: str | None = None,
    num_samples: int = 20,
    rng_key: Array | None = None,
    **model_kwargs: Any,
) -> Axes:
    """Check the dependence, by drawing each pair's observed Kendall's tau against the fitted one.

    Under a good fit the points lie near the diagonal. Each has a 95% predictive interval, and the
    three pairs that are furthest from the diagonal among those outside their intervals are named.

    Censoring and covariates move the data's ``empirical_tau`` away from the copula's tau, even
    under the true model. So the fitted value here is the mean of that same statistic, over tables
    that are simulated from the fit and censored as the data were. It is not the tau that
    ``plots.tree`` shows.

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
        pool: True to pool the columns that hang from one node and have the same ``survival``, or a
            mapping from names to lists of columns to pool. There is then one point for the pairs
            within each pool, and one for the pairs between each two.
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
        >>> ax = nac.plots.tau(fit, num_samples=5)
        >>> ax.get_xlabel().splitlines()[0]
        'fitted tau, from 5 simulated tables'
        >>> plt.close(ax.figure)
    """
    canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key)
    groups = column_groups(pool, fitted.components)
    views, members = interpret_weights(fitted, weights), [group for _, group in groups]
    check, *others = (check_taus(view, members, window, num_samples) for view in views.values())
    first, second, observed, mean, _, has_imputed, num_left_out = check
    if not len(mean):
        raise ValueError(NO_TAU)
    if num_left_out:
        warn(
            f"{num_left_out} of {num_left_out + len(mean)} pairs of columns are left out, because "
            "no two of their rows can be put in order, in the data or in most simulated tables."
        )
    misfit = check.misfit()
    num_outside = np.count_nonzero(misfit)

    ax = canvas.axes(ax, height=4.8)
    ax.axline((0, 0), slope=1, color=canvas.GREY, linestyle="--", linewidth=1)
    nodes, is_sparse = common_nodes(fitted.tree)[first, second], len(mean) <= _MOST_BARS
    nodes = nodes * fitted.has_one_tree
    for node in np.unique(nodes):
        x, y, low, high = (values[nodes == node] for values in (mean, observed, *check.band))
        colour, name = canvas.colour(node), fitted.tree.node_names[node]
        name = name if fitted.has_one_tree else "pairs"
        name = name if len(np.unique(nodes)) <= _MOST_NAMED_NODES else "_" + name
        if is_sparse:
            ax.hlines(y, low, high, color=colour, linewidth=1, alpha=0.6)
        ax.plot(x, y, "o", color=colour, markersize=4.5 if is_sparse else 1.5, label=name)
    outside = f"{num_outside:,} of {len(mean):,}"
    for other in others:
        outside += f"; dashed, {np.count_nonzero(other.misfit()):,}"
        if is_sparse:
            ax.hlines(other.observed, *other.band, color=canvas.GREY, linestyle="--", lw=0.8)

    worst, names = np.argsort(-misfit), {i: name for name, group in groups for i in group}
    for i, marker in zip(worst[:num_outside], _WORST_MARKERS, strict=False):
        pair = f"{names[first[i]]} with {names[second[i]]}"
        ax.plot(mean[i], observed[i], marker, color="k", fillstyle="none", markersize=9, label=pair)
    if len(mean) > 1 and ax.get_legend_handles_labels()[0]:
        legend = canvas.legend(
            ax, "pairs, by the node that joins them" if fitted.has_one_tree else None
        )
        for handle in filter(None, legend.legend_handles):
            handle.set(markersize=6)
    low, high = min(ax.dataLim.min), max(ax.dataLim.max)
    limits = low - 0.06 * (high - low + 0.1), high + 0.06 * (high - low + 0.1)
    ax.set(xlim=limits, ylim=limits, ylabel="observed tau" + canvas.IMPUTED * has_imputed)
    ax.set_xlabel(
        f"fitted tau, from {num_samples} simulated tables\n"
        f"(pairs outside their 95% interval: {outside}){canvas.weights_note(views)}"
    )
    return ax
