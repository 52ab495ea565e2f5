"""The check of a fit's margins: the data's Kaplan-Meier curves over their predictive bands."""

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
from numpyro_nac.plots import canvas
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
    """Check the margins, by drawing each column's Kaplan-Meier curve over its predictive band.

    The band holds, at each time, 95% of the curves of tables that are simulated from the fit and
    censored as the data were. A curve that leaves its band for long suggests a wrong margin. With a
    ``window`` of ``(start, end)``, a left-censored cell counts as an event at the start, in the
    curve and in the band alike.

    Args:
        fit: A result of ``fit_nuts``, ``fit_svi`` or ``fit_mle``, an ``MCMC`` that has run,
            ``(svi, result)``, or ``(model, draws)``.
        *model_args: The model's positional arguments. A fit that remembers its call needs none,
            unless you want the plot for other rows.
        columns: The column or columns to draw. By default all are drawn, or the four that fit worst
            if there are more than eight.
        window: How a complete row would have been censored. By default each row's end of follow-up
            is read from the data, and does not depend on the row's events. Otherwise pass
            ``TerminalEvent``, ``GapTimes`` or ``Visits``; a function ``(complete, end)`` that gives
            each cell's end of follow-up from the row's; or known limits ``(start, end)``. Pass
            ``"independent"`` to keep the default even if the data look like competing risks.
        pool: True to pool the columns that hang from one node and have the same ``survival``, or a
            mapping from names to lists of columns to pool. Each pool gets one curve.
        weights: What the model's ``handlers.scale`` means: ``"counts"`` of repeated rows, or
            ``"sampling"`` weights. By default, fractional weights are sampling weights, and integer
            weights get a band for each meaning.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        site: The name of the observed site, if the model has several.
        num_samples: The number of tables to simulate, which must be at least 40.
        rng_key: The key for whatever is random. By default it is fixed.
        **model_kwargs: The model's keyword arguments.

    Returns:
        The axes.

    Raises:
        ImportError: If matplotlib is not installed.
        ValueError: If the data look like competing risks or gap times and no ``window`` is given,
            or if they contradict the one that is. Also if a chosen column is unknown or has no
            data, or if ``num_samples`` is too small.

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
        >>> ax = nac.plots.kaplan_meier(fit, num_samples=40)
        >>> ax.get_legend_handles_labels()[1]
        ['treated', 'untreated']
        >>> plt.close(ax.figure)
    """
    canvas.require_matplotlib(ax)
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

    ax = canvas.axes(ax)
    colours = [canvas.colour(len(ax.lines) + i) for i in range(len(shown))]
    for index, colour in zip(shown, colours, strict=True):
        grid, name = grids[index], str(chosen[index][0])
        ax.fill_between(grid, low[index], high[index], step="post", color=colour, alpha=0.25, lw=0)
        ax.step(grid, observed[index], where="post", color=colour, linewidth=1.2, label=name)
    for other in others:
        for index, colour in zip(shown, colours, strict=True):
            band = other.times[index], other.band.low[index], other.band.high[index]
            ax.fill_between(*band, step="post", edgecolor=colour, **canvas.OUTLINE)
    what = "share with no event on record" if check.has_left_censored else "survival"
    ax.set_xlabel(canvas.value_label(fitted.components))
    notes = canvas.IMPUTED * check.has_imputed + canvas.weights_note(views)
    ax.set_ylabel(f"{what}, with 95% predictive band{notes}")
    canvas.legend(ax, title)
    return ax


def _choose(
    columns: Sequence[Column] | Column | None,
    groups: list[tuple[Column, list[int]]],
    names: tuple[Column, ...],
    has_data: np.ndarray,
) -> list[tuple[Column, list[int]]]:
    """Return the groups of columns to draw, given the user's ``columns`` argument.

    A name may be a group's, or a column's, which stands for the group that it is pooled in. By
    default the result is every group that has data. ``names`` lists the tree's columns, and
    ``has_data`` marks those that are not entirely missing.
    """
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
