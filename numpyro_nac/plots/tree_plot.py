"""The plot of a fitted tree, with the Kendall's tau of each node."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from numpyro_nac.checks.dependence import mean_weights, node_taus
from numpyro_nac.distributions.nested import NestedArchimedean
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.inference.reading.reader import Fit
from numpyro_nac.plots import canvas
from numpyro_nac.tree import outline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LINE_LENGTH = 40


@takes_fit
def tree(
    fit: Fit,
    /,
    *model_args: Any,
    ax: Axes | None = None,
    site: str | None = None,
    num_samples: int = 1000,
    rng_key: Array | None = None,
    **model_kwargs: Any,
) -> Axes:
    """Draw the fitted tree, with each node's Kendall's tau and its 95% posterior interval.

    Each node has one line of the figure, with its name on the left and its own columns on the
    right. Its point lies at its tau, and is joined to its parent's. A mixture has a tree for each
    component, labelled with its mean weight.

    If tau varies by row, the point and the interval are for its mean over the rows, and a pale bar
    holds 95% of the rows' own posterior means. Rows count by the weights that the model gives them.

    Args:
        fit: A result of ``fit_nuts``, ``fit_svi`` or ``fit_mle``, an ``MCMC`` that has run,
            ``(svi, result)``, or ``(model, draws)``.
        *model_args: The model's positional arguments. A fit that remembers its call needs none,
            unless you want the plot for other rows.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        site: The name of the observed site, if the model has several.
        num_samples: The most posterior draws to use, evenly spaced over the chains.
        rng_key: The key for whatever is random. By default it is fixed.
        **model_kwargs: The model's keyword arguments.

    Returns:
        The axes.

    Raises:
        ImportError: If matplotlib is not installed.
        ValueError: If the generators are out of range, or do not nest, at one of the draws.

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
        >>> ax = nac.plots.tree(fit)
        >>> ax.texts[0].get_text()  # Clayton's tau is theta / (theta + 2)
        '0.31'
        >>> plt.close(ax.figure)
    """
    canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key, "joint")
    components, (mean, of_draws, of_rows) = fitted.components, node_taus(fitted)
    nodes, names = np.arange(len(mean)), canvas.node_labels(components)
    roots = np.cumsum([0, *(one.tree.num_nodes for one in components[:-1])])
    if len(components) > 1:
        for root, weight in zip(roots, mean_weights(fitted), strict=True):
            names[root] += f" (weight {weight:.2f})"

    ax = canvas.axes(ax, 8.5, 1.1 + 0.36 * len(nodes))
    edges = [
        (root + child, root + parent)
        for root, one in zip(roots, components, strict=True)
        for child, parent in enumerate(one.tree.parents[1:], start=1)
    ]
    for node, parent in edges:
        ax.plot(mean[[parent, parent, node]], [parent, node, node], color="0.75", linewidth=1)
    label, colour = "Kendall's tau", canvas.colour(0)
    if of_draws is not None:
        ax.hlines(nodes, *of_draws, color=colour, linewidth=2.5, zorder=3, label="95% interval")
        label += ", with 95% interval"
    if of_rows is not None:
        ax.hlines(nodes, *of_rows, color=colour, linewidth=9, alpha=0.2, label="95% of rows")
        label += "\n(mean over rows; pale bar: 95% of rows)"
    is_marked = len({bool(x) for one in components for x in np.atleast_1d(one.survival)}) > 1
    if is_marked:
        label += "\n(* survival=True; two columns of which just one has it get minus this tau)"
    ax.plot(mean, nodes, "o", color=colour, markersize=5, zorder=4, label="tau")
    for node, x in enumerate(mean):
        style: dict[str, Any] = {"textcoords": "offset points", "fontsize": "small"}
        ax.annotate(f"{x:.2f}", (x, node), (3, 4), **style)

    left, right = min(ax.dataLim.x0, 0.0), max(ax.dataLim.x1, 0.0)
    room = 0.12 * max(right - left, 0.1)
    ax.set(xlabel=label, xlim=(left and left - room, right + room), ylim=(len(nodes) - 0.5, -0.7))
    ax.set_yticks(nodes, names)
    leaves = ax.secondary_yaxis("right")
    leaves.set_ticks(nodes, [text for one in components for text in _column_labels(one, is_marked)])
    leaves.tick_params(length=0, labelsize="small")
    return ax


def _column_labels(joint: NestedArchimedean, is_marked: bool) -> list[str]:
    """Return a label for each node that lists the columns which hang directly from it.

    If ``is_marked``, the columns that have ``survival=True`` get a star.
    """
    sides = np.broadcast_to(joint.survival, joint.tree.dim) & is_marked
    marks = dict(zip(joint.tree.columns, np.where(sides, "*", ""), strict=True))
    return [_abbreviate([f"{c}{marks[c]}" for c in columns]) for *_, columns in outline(joint.tree)]


def _abbreviate(columns: list[str]) -> str:
    """Join as many of the columns' names as fit on two lines, and end with a count of the rest."""
    names = columns[:_LINE_LENGTH]
    while True:
        rest = len(columns) - len(names)
        lines = textwrap.wrap(
            ", ".join(names) + (f" and {rest} more" if rest else ""), _LINE_LENGTH
        )
        if len(lines) <= 2 or len(names) == 1:
            return "\n".join(lines)
        names.pop()
