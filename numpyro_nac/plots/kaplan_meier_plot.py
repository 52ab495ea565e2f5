"""Each column's Kaplan-Meier curve, over the band of those of tables simulated from the fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from numpyro_nac.checks.censored_tables import Pool, column_groups
from numpyro_nac.checks.predictive_checks import check_survival
from numpyro_nac.checks.weighted_rows import interpret_weights
from numpyro_nac.checks.windows import Window
from numpyro_nac.inference.model.weights import WeightKind
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.inference.reading.reader import Fit
from numpyro_nac.plots import canvas as _canvas
from numpyro_nac.tree import Column, suggest_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SHOWN = 8
_WORST_SHOWN = 4


@takes_fit
def kaplan_meier(
    fit: Fit,
    /,
    *model_args: Any,
    columns: Sequence[Column] | Column | None = None,
    window: Window | None = None,
    pool: Pool = False,
    weights: WeightKind | None = None,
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
        window: How a complete row would have been censored: ``TerminalEvent``, ``GapTimes``,
            ``Visits``, or a function ``(complete, end)`` that gives each cell's end of follow-up
            from the row's. Or ``(start, end)``, the ends of each cell's follow-up; a cell that is
            left-censored then counts as an event at the start, in data and band alike. Or
            ``"independent"``, if no event ends the follow-up of another, however the data look.
        pool: True for one curve for the columns of each node, or groups of columns by name.
        weights: What the model's ``handlers.scale`` means: ``"counts"`` of repeated rows, or
            ``"sampling"`` weights. By default, fractional weights are sampling weights, and whole
            ones get a band for each meaning.

    The other arguments are in ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key)
    groups = column_groups(pool, fitted.components)
    chosen = _choose(columns, groups, fitted.tree.columns, ~fitted.mask("missing").min(axis=0))
    views, members = interpret_weights(fitted, weights), [group for _, group in chosen]
    check, *others = (check_survival(view, members, window, num_samples) for view in views.values())
    grids, observed, (low, high) = check.times, check.observed, check.band
    shown, title = np.arange(len(chosen)), None
    if columns is None and len(chosen) > _MOST_SHOWN:
        shown = np.argsort(-check.misfit())[:_WORST_SHOWN]
        title = f"the worst {_WORST_SHOWN} of {len(chosen)} columns"

    ax = _canvas.axes(ax)
    colours = [_canvas.colour(len(ax.lines) + i) for i in range(len(shown))]
    for index, colour in zip(shown, colours, strict=True):
        grid, name = grids[index], str(chosen[index][0])
        ax.fill_between(grid, low[index], high[index], step="post", color=colour, alpha=0.25, lw=0)
        ax.step(grid, observed[index], where="post", color=colour, linewidth=1.2, label=name)
    for other in others:
        for index, colour in zip(shown, colours, strict=True):
            band = other.times[index], other.band.low[index], other.band.high[index]
            ax.fill_between(*band, step="post", edgecolor=colour, **_canvas.OUTLINE)
    what = "share with no event on record" if check.has_left_censored else "survival"
    ax.set_xlabel(_canvas.value_label(fitted.components))
    notes = _canvas.IMPUTED * check.has_imputed + _canvas.weights_note(views)
    ax.set_ylabel(f"{what}, with 95% predictive band{notes}")
    _canvas.legend(ax, title)
    return ax


def _choose(
    columns: Sequence[Column] | Column | None,
    groups: list[tuple[Column, list[int]]],
    names: tuple[Column, ...],
    has_data: np.ndarray,
) -> list[tuple[Column, list[int]]]:
    """The groups to draw. A column stands for the group that it is pooled in."""
    if columns is None:
        return [group for group in groups if has_data[group[1]].any()]
    wanted = [columns] if isinstance(columns, str | int | np.integer) else list(columns)
    if not wanted:
        raise ValueError("columns is empty. Name some of the tree's columns, or pass None.")
    by_name = {names[column]: group for group in groups for column in group[1]}
    by_name |= {group[0]: group for group in groups}
    chosen = []
    for name in wanted:
        if name not in by_name:
            raise ValueError(f"The tree has no column named {name!r}. {suggest_name(name, names)}")
        if not has_data[by_name[name][1]].any():
            raise ValueError(f"Every cell of column {name!r} is missing, so it has no curve.")
        if by_name[name] not in chosen:
            chosen.append(by_name[name])
    return chosen
