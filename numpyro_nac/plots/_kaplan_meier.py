"""Each column's Kaplan-Meier curve, over the band of those of tables simulated from the fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.fit import replicates
from numpyro_nac.fit.fitted import Fitted
from numpyro_nac.fit.follow_up import Table, Watch, product_limit
from numpyro_nac.plots import _canvas
from numpyro_nac.tree import Column, suggest_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SHOWN = 8
_WORST_SHOWN = 4
_STEPS = 200


def kaplan_meier(
    fit: Any,
    /,
    *model_args: Any,
    columns: Sequence[Column] | Column | None = None,
    window: tuple[ArrayLike, ArrayLike] | None = None,
    ax: Axes | None = None,
    site: str | None = None,
    num_samples: int = 200,
    rng_key: Array | None = None,
    **model_kwargs: Any,
) -> Axes:
    """Draw Kaplan-Meier curves over pointwise 95% posterior predictive bands.

    A band holds the curves of ``num_samples`` tables, simulated from the fit and censored as the
    data.

    Args:
        columns: Which to draw. By default all, or of more than eight, the four that fit worst.
        window: ``(start, end)``, between which each cell was watched, if that is known. A cell
            that is left-censored then counts as an event at the start, in data and band alike.

    The other arguments are in ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
    fitted = Fitted(
        fit, model_args, model_kwargs, site, num_samples, rng_key, columns=columns, window=window
    )
    replicates.require_several(num_samples, 40)
    watch, names = Watch(fitted, window), fitted.tree.columns
    is_known = ~watch.observed.missing
    chosen = _positions(columns, names, np.asarray(is_known.any(axis=0)))
    grids = [_grid(watch, column) for column in chosen]

    def statistic(table: Table) -> np.ndarray:
        curves = []
        for column, grid in zip(chosen, grids, strict=True):
            cells = is_known[:, column], column
            entry = None if watch.entry is None else watch.entry[cells]
            times, survival = product_limit(table.value[cells], ~table.right_censored[cells], entry)
            curves.append(survival[np.searchsorted(times, grid, side="right")])
        return np.array(curves)

    observed = replicates.of_data(fitted, watch, statistic)
    simulated = replicates.of_replicates(fitted, watch, statistic, num_samples, is_by_column=True)
    low, high = _canvas.interval(simulated)
    shown, title = np.arange(len(chosen)), None
    if columns is None and len(chosen) > _MOST_SHOWN:
        width = (high - low + 1e-12).mean(axis=1)
        misfit = np.abs(observed - (low + high) / 2).mean(axis=1) / width
        shown = np.argsort(-misfit)[:_WORST_SHOWN]
        title = f"the worst {_WORST_SHOWN} of {len(chosen)} columns"

    ax = _canvas.axes(ax)
    for index in shown:
        grid, colour, name = grids[index], _canvas.colour(len(ax.lines)), str(names[chosen[index]])
        ax.fill_between(grid, low[index], high[index], step="post", color=colour, alpha=0.25, lw=0)
        ax.step(grid, observed[index], where="post", color=colour, linewidth=1.2, label=name)
    what = "share with no event on record" if watch.observed.left_censored.any() else "survival"
    ax.set_xlabel("time" if fitted.joint.survival else "value")
    ax.set_ylabel(f"{what}, with 95% predictive band" + replicates.note(watch))
    _canvas.legend(ax, title)
    return ax


def _positions(columns: Any, names: tuple[Column, ...], has_data: np.ndarray) -> list[int]:
    if columns is None:
        return np.flatnonzero(has_data).tolist()
    wanted = [columns] if isinstance(columns, str | int | np.integer) else list(columns)
    if not wanted:
        raise ValueError("columns is empty. Name some of the tree's columns, or pass None.")
    for name in wanted:
        if name not in names:
            raise ValueError(f"The tree has no column named {name!r}. {suggest_name(name, names)}")
        if not has_data[names.index(name)]:
            raise ValueError(f"Every cell of column {name!r} is missing, so it has no curve.")
    return [names.index(name) for name in wanted]


def _grid(watch: Watch, column: int) -> np.ndarray:
    """Even steps over the column's range, and its events: all, or ``_STEPS`` of their quantiles."""
    value, right, _, missing = (cells[:, column] for cells in watch.observed)
    is_finite = ~missing & np.isfinite(value)
    first, last = value[is_finite].min(), value[is_finite].max()
    events = np.sort(value[is_finite & ~right])
    events = events if len(events) else np.array([last])
    picks = np.linspace(0, len(events) - 1, _STEPS).round().astype(int)
    # Begin just before the first value, where the curve is 1; or at 0, if that is near.
    start = 0.0 if 0 < first < 0.1 * last else np.nextafter(first, -np.inf)
    return np.sort(np.append(np.linspace(start, last, _STEPS), events[picks]))
