"""Each pair's Kendall's tau in the data, against that in tables simulated from the fit."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.data.concordance import empirical_tau
from numpyro_nac.fit import replicates
from numpyro_nac.fit.fitted import Fitted
from numpyro_nac.fit.follow_up import Table, Watch
from numpyro_nac.plots import _canvas
from numpyro_nac.tree import common_nodes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BARS = 100
_MOST_NAMED_NODES = 20
_WORST_MARKERS = "sD^"


def tau(
    fit: Any,
    /,
    *model_args: Any,
    window: tuple[ArrayLike, ArrayLike] | None = None,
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
        window: ``(start, end)``, between which each cell was watched, if that is known. By default
            the end of follow-up is read from the right-censored cells, or else drawn.

    The other arguments are in ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
    fitted = Fitted(fit, model_args, model_kwargs, site, num_samples, rng_key, window=window)
    replicates.require_several(num_samples, 5)
    watch, pairs = Watch(fitted, window), np.triu_indices(fitted.tree.dim, 1)

    def statistic(table: Table) -> np.ndarray:
        return empirical_tau(**table._asdict())[pairs]

    observed = replicates.of_data(fitted, watch, statistic)
    simulated = replicates.of_replicates(fitted, watch, statistic, num_samples)
    counts = np.isfinite(simulated).sum(axis=0)
    is_shown = np.isfinite(observed) & (counts > num_samples / 2)
    if not is_shown.any():
        raise ValueError("No two columns have rows that can be put in order, so there is no tau.")
    if not is_shown.all():
        warnings.warn(
            f"{np.sum(~is_shown)} of {len(is_shown)} pairs of columns are left out, because no "
            "two of their rows can be put in order, in the data or in most simulated tables.",
            stacklevel=2,
        )
    observed, simulated, counts = observed[is_shown], simulated[:, is_shown], counts[is_shown]
    first, second = (columns[is_shown] for columns in pairs)
    mean = np.nanmean(simulated, axis=0)
    # A normal prediction interval, since quantiles would need hundreds of tables.
    reach = scipy.stats.t.ppf((1 + _canvas.LEVEL) / 2, counts - 1) * np.sqrt(1 + 1 / counts)
    reach *= np.nanstd(simulated, axis=0, ddof=1)
    is_outside = np.abs(observed - mean) > reach

    ax = _canvas.axes(ax, height=4.8)
    ax.axline((0, 0), slope=1, color=_canvas.GREY, linestyle="--", linewidth=1)
    nodes, is_sparse = common_nodes(fitted.tree)[first, second], len(mean) <= _MOST_BARS
    for node in np.unique(nodes):
        x, y, half = (values[nodes == node] for values in (mean, observed, reach))
        colour, name = _canvas.colour(node), fitted.tree.node_names[node]
        name = name if len(np.unique(nodes)) <= _MOST_NAMED_NODES else "_" + name
        if is_sparse:
            ax.hlines(y, x - half, x + half, color=colour, linewidth=1, alpha=0.6)
        ax.plot(x, y, "o", color=colour, markersize=4.5 if is_sparse else 1.5, label=name)

    worst, names = np.argsort(-np.abs(observed - mean) * is_outside), fitted.tree.columns
    for i, marker in zip(worst[: is_outside.sum()], _WORST_MARKERS, strict=False):
        pair = f"{names[first[i]]} with {names[second[i]]}"
        ax.plot(mean[i], observed[i], marker, color="k", fillstyle="none", markersize=9, label=pair)
    if len(mean) > 1 and ax.get_legend_handles_labels()[0]:
        for handle in _canvas.legend(ax, "pairs, by the node that joins them").legend_handles:
            handle.set(markersize=6)
    low, high = min(ax.dataLim.min), max(ax.dataLim.max)
    limits = low - 0.06 * (high - low + 0.1), high + 0.06 * (high - low + 0.1)
    ax.set(xlim=limits, ylim=limits, ylabel="observed tau" + replicates.note(watch))
    ax.set_xlabel(
        f"fitted tau, from {num_samples} simulated tables\n"
        f"(pairs outside their 95% interval: {is_outside.sum():,} of {len(mean):,})"
    )
    return ax
