"""Each pair's Kendall's tau in the data, against that in tables simulated from the fit."""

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
from numpyro_nac.plots import canvas as _canvas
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
    """Draw each pair's ``empirical_tau`` against its posterior predictive mean and 95% interval.

    Censoring and covariates move the empirical tau away from the copula's. So "fitted" is the same
    statistic, of ``num_samples`` tables that are simulated from the fit and censored as the data.

    Args:
        window: How a complete row would have been censored, as in ``kaplan_meier``. By default
            the end of follow-up is read from the right-censored cells, or else drawn.
        pool: As in ``kaplan_meier``. There is one point for the pairs within each group, and one
            for those between each two.
        weights: What the model's weights mean, as in ``kaplan_meier``.

    The other arguments are in ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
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

    ax = _canvas.axes(ax, height=4.8)
    ax.axline((0, 0), slope=1, color=_canvas.GREY, linestyle="--", linewidth=1)
    nodes, is_sparse = common_nodes(fitted.tree)[first, second], len(mean) <= _MOST_BARS
    nodes = nodes * fitted.has_one_tree
    for node in np.unique(nodes):
        x, y, low, high = (values[nodes == node] for values in (mean, observed, *check.band))
        colour, name = _canvas.colour(node), fitted.tree.node_names[node]
        name = name if fitted.has_one_tree else "pairs"
        name = name if len(np.unique(nodes)) <= _MOST_NAMED_NODES else "_" + name
        if is_sparse:
            ax.hlines(y, low, high, color=colour, linewidth=1, alpha=0.6)
        ax.plot(x, y, "o", color=colour, markersize=4.5 if is_sparse else 1.5, label=name)
    outside = f"{num_outside:,} of {len(mean):,}"
    for other in others:
        outside += f"; dashed, {np.count_nonzero(other.misfit()):,}"
        if is_sparse:
            ax.hlines(other.observed, *other.band, color=_canvas.GREY, linestyle="--", lw=0.8)

    worst, names = np.argsort(-misfit), {i: name for name, group in groups for i in group}
    for i, marker in zip(worst[:num_outside], _WORST_MARKERS, strict=False):
        pair = f"{names[first[i]]} with {names[second[i]]}"
        ax.plot(mean[i], observed[i], marker, color="k", fillstyle="none", markersize=9, label=pair)
    if len(mean) > 1 and ax.get_legend_handles_labels()[0]:
        legend = _canvas.legend(
            ax, "pairs, by the node that joins them" if fitted.has_one_tree else None
        )
        for handle in filter(None, legend.legend_handles):
            handle.set(markersize=6)
    low, high = min(ax.dataLim.min), max(ax.dataLim.max)
    limits = low - 0.06 * (high - low + 0.1), high + 0.06 * (high - low + 0.1)
    ax.set(xlim=limits, ylim=limits, ylabel="observed tau" + _canvas.IMPUTED * has_imputed)
    ax.set_xlabel(
        f"fitted tau, from {num_samples} simulated tables\n"
        f"(pairs outside their 95% interval: {outside}){_canvas.weights_note(views)}"
    )
    return ax
