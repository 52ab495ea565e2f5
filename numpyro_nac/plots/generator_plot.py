"""The plot of a fitted generator's shape, in a form that does not depend on the scale of t."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from numpyro_nac.checks.dependence import node_lambdas
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.inference.reading.reader import Fit
from numpyro_nac.plots import canvas
from numpyro_nac.tree import suggest_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 51))) / 2  # closer at the ends, where the tails show
_MOST_NAMED = 20
_BOTTOM = -0.385  # just below independence, whose least is -1/e


@takes_fit
def generator(
    fit: Fit,
    /,
    *model_args: Any,
    node: str | None = None,
    label: str | None = None,
    ax: Axes | None = None,
    site: str | None = None,
    num_samples: int = 200,
    rng_key: Array | None = None,
    **model_kwargs: Any,
) -> Axes:
    """Draw the shape of each node's fitted generator, with a 95% posterior band.

    Use it to see where in the distribution the dependence lies, or to compare families by drawing
    several fits on one ``ax``.

    The generators psi(t) and psi(ct) give the same copula, so psi itself cannot be compared between
    fits. The plot shows lambda(u) = t psi'(t) at psi(t) = u, which does not depend on c. It is u
    log u under independence, and 0 under perfect dependence. If the generator varies by row, the
    curve is the mean over the rows.

    Args:
        fit: A result of ``fit_nuts``, ``fit_svi`` or ``fit_mle``, an ``MCMC`` that has run,
            ``(svi, result)``, or ``(model, draws)``.
        *model_args: The model's positional arguments. A fit that remembers its call needs none,
            unless you want the plot for other rows.
        node: The name of one node to draw. By default all are drawn. In a mixture, the node is
            drawn for each component that has it.
        label: A name for this fit in the legend.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        site: The name of the observed site, if the model has several.
        num_samples: The most posterior draws to use, evenly spaced over the chains.
        rng_key: The key for whatever is random. By default it is fixed.
        **model_kwargs: The model's keyword arguments.

    Returns:
        The axes.

    Raises:
        ImportError: If matplotlib is not installed.
        ValueError: If the tree has no node of that name.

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
        >>> ax = nac.plots.generator(fit, label="Clayton")
        >>> ax.get_legend_handles_labels()[1]
        ['independence', 'Clayton']
        >>> plt.close(ax.figure)
    """
    canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key, "joint")
    names = [name for one in fitted.components for name in one.tree.node_names]
    if node is not None and node not in names:
        raise ValueError(f"The tree has no node named {node!r}. {suggest_name(node, names)}")
    mean, (low, high) = node_lambdas(fitted, _LEVELS)

    ax = canvas.axes(ax)
    if not any(line.get_label() == "independence" for line in ax.lines):
        independence = _LEVELS * np.log(np.where(_LEVELS > 0, _LEVELS, 1.0))
        ax.plot(_LEVELS, independence, "--", color=canvas.GREY, label="independence")
    labels = canvas.node_labels(fitted.components)
    shown = [index for index, name in enumerate(names) if node in (None, name)]
    for index in shown:
        name, colour = labels[index], canvas.colour(len(ax.lines) - 1)
        text = name if label is None else label if len(shown) == 1 else f"{label}: {name}"
        if len(shown) > _MOST_NAMED and index:
            text, colour = "other nodes" if index == 1 else "_" + text, canvas.colour(11)
        ax.plot(_LEVELS, mean[:, index], color=colour, label=text)
        if fitted.num_draws > 1:
            band = low[:, index], high[:, index]
            ax.fill_between(_LEVELS, *band, color=colour, alpha=0.2, linewidth=0)
    sides = {bool(side) for one in fitted.components for side in np.atleast_1d(one.survival)}
    ends = ("large", "small") if True in sides else ("small", "large")
    ax.set_xlabel(f"u  (0: {ends[0]} values, 1: {ends[1]} values)")
    if len(sides) > 1:
        ax.set_xlabel("u  (0: large values where survival is true, and small ones elsewhere)")
    ax.set(ylabel="λ(u)  (higher is more dependent)", xlim=(0, 1), ylim=(_BOTTOM, 0))
    if (deepest := low.min()) < _BOTTOM:  # negative dependence
        ax.set_ylim(bottom=1.05 * deepest)
    canvas.legend(ax)
    return ax
