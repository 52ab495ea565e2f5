"""The plot of one row's predicted survival curves, given what has happened to it so far."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.checks.windows import positions
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.inference.reading.reader import Fit
from numpyro_nac.jax_utils.concrete import as_float_array
from numpyro_nac.plots import canvas
from numpyro_nac.prediction.patient_curves import on_one_scale, patient_bands, patient_times
from numpyro_nac.tree import Column

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STEPS = 101


@takes_fit
def patient(
    fit: Fit,
    /,
    *model_args: Any,
    row: int | None = None,
    columns: Sequence[Column] | Column | None = None,
    times: ArrayLike | None = None,
    label: str | None = None,
    ax: Axes | None = None,
    site: str | None = None,
    num_samples: int = 200,
    rng_key: Array | None = None,
    **model_kwargs: Any,
) -> Axes:
    """Draw one patient's predicted survival curves, given that patient's history.

    The model's arguments hold the history: the row's values, masks and covariates. Give an event
    that has not happened yet as right-censored at the present time. Events that have happened are
    marked by vertical lines.

    Each curve is the posterior mean of ``conditional_survival``, with a pointwise 95% band. For a
    result of ``fit_mle``, it is the curve at the estimates, and the band comes from draws around
    them.

    Args:
        fit: A result of ``fit_nuts``, ``fit_svi`` or ``fit_mle``, an ``MCMC`` that has run,
            ``(svi, result)``, or ``(model, draws)``.
        *model_args: The model's positional arguments for this patient. To draw one of the fitted
            rows of a fit that remembers its call, pass only ``row``.
        row: The position of the row to draw, if the arguments have several. It is quicker to pass
            arguments with just the one row.
        columns: The column or columns to draw. By default, those whose value is not known exactly.
        times: Two or more times at which to evaluate the curves. By default they span most of the
            margins' mass, which may reach past the data.
        label: A name for this patient in the legend, to compare several on one ``ax``.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        site: The name of the observed site, if the model has several.
        num_samples: The most posterior draws to use, evenly spaced over the chains.
        rng_key: The key for whatever is random. By default it is fixed.
        **model_kwargs: The model's keyword arguments.

    Returns:
        The axes.

    Raises:
        ImportError: If matplotlib is not installed.
        ValueError: If ``row`` is needed and left out, or names no row with a history. Also if there
            is no curve to draw, or if ``times`` is not a list of finite numbers.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import numpyro_nac as nac
        >>> eyes = nac.datasets.retinopathy()
        >>> pair = nac.Tree(eyes.columns, columns=eyes.columns)
        >>> def model(time, event):
        ...     clayton = nac.Clayton(numpyro.sample("theta", dist.Exponential(1.0)))
        ...     margins = [dist.Weibull(180.0, 0.8), dist.Weibull(70.0, 0.8)]
        ...     joint = nac.NestedArchimedean(
        ...         pair, clayton, margins, survival=True, right_censored=~event
        ...     )
        ...     numpyro.sample("time", joint, obs=time)
        >>> fit = model, {"theta": [0.8, 0.9, 1.0]}  # or a result of nac.fit_nuts
        >>> time = np.array([[12.0, 10.0]])  # the untreated eye failed at month 10
        >>> event = np.array([[False, True]])
        >>> ax = nac.plots.patient(fit, time, event, times=[12, 24, 36, 48])
        >>> ax.get_legend_handles_labels()[1]
        ['treated']
        >>> plt.close(ax.figure)
    """
    canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key, "patient")
    index, names = _find_row(fitted, row), fitted.tree.columns
    masks = ("right_censored", "left_censored", "interval_censored", "missing")
    is_open = np.any([fitted.mask(name)[index] for name in masks], axis=0)
    is_open |= fitted.latent_cells[index]
    chosen = np.flatnonzero(is_open).tolist()
    if columns is not None:
        is_one = isinstance(columns, str | int | np.integer)
        chosen = positions([columns] if is_one else list(columns), names)  # type: ignore[list-item,arg-type]
    if not chosen:
        raise ValueError(
            "There is no curve to draw: columns is empty, or every cell of this row is observed. "
            "Mark the events that have not happened yet as right-censored at the present."
        )
    grid = patient_times(fitted, index, chosen, _STEPS) if times is None else _read_times(times)
    mean, band = patient_bands(fitted, index, chosen, grid)

    ax = canvas.axes(ax)
    prefix = "" if label is None else f"{label}: "
    for i, column in enumerate(chosen):
        colour = canvas.colour(len(ax.lines))
        ax.plot(grid, mean[i], color=colour, label=f"{prefix}{names[column]}")
        if band is not None:
            ax.fill_between(grid, band.low[i], band.high[i], color=colour, alpha=0.2, linewidth=0)
    value, what = fitted.data()[index], canvas.value_label(fitted.components)
    is_marked = ~is_open & on_one_scale(fitted, chosen) & (value >= grid[0]) & (value <= grid[-1])
    for column in np.flatnonzero(is_marked).tolist():
        ax.vlines(value[column], 0, 1, color=canvas.GREY, linestyle=":", linewidth=1)
        style: dict[str, Any] = {"rotation": 90, "fontsize": "small", "color": canvas.GREY}
        ax.text(value[column], 0.02, f"{prefix}{names[column]}", ha="right", **style)
    note = "" if band is None else ", with 95% band"
    ax.set(xlabel=what, ylabel=f"survival, given the history{note}", ylim=(0, 1.02))
    canvas.legend(ax)
    return ax


def _find_row(fitted: FittedJoint, row: int | None) -> int:
    """Check the user's ``row``, and return its position among the rows that are not masked."""
    count = int(np.prod(fitted.row_shape))
    if row is None and count > 1:
        raise ValueError(f"These arguments have {count} rows. Pass one patient's, or name a row.")
    row = 0 if row is None else row
    if not isinstance(row, Integral) or not -count <= row < count:
        raise ValueError(f"row is {row!r}. Pass a position from 0 to {count - 1}.")
    if row % count not in fitted.positions:
        raise ValueError(f"Row {row} is masked, so it has no history.")
    return int(np.searchsorted(fitted.positions, row % count))


def _read_times(times: ArrayLike) -> np.ndarray:
    """Return the user's ``times`` as a sorted array, if they are two or more finite numbers."""
    grid = np.asarray(as_float_array(times, "times"), float)
    if grid.ndim != 1 or len(grid) < 2 or not np.isfinite(grid).all():
        raise ValueError("times must be two or more finite numbers, as in np.linspace(0, 10, 101).")
    return np.sort(grid)
