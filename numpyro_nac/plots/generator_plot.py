"""A generator's shape, in a form that does not depend on the scale of its argument."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from numpyro_nac.checks.dependence import node_lambdas
from numpyro_nac.inference.reading.entry_points import takes_fit
from numpyro_nac.inference.reading.joints import FittedJoint
from numpyro_nac.inference.reading.reader import Fit
from numpyro_nac.plots import canvas as _canvas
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
    """Draw lambda(u) = t psi'(t) at psi(t) = u, with a 95% band; its mean, if it varies by row.

    psi(t) and psi(ct) are the same copula, so two psi cannot be compared; two lambda can.
    Independence is u log u, and perfect dependence is 0. Draw on one ``ax`` to compare fits.

    Args:
        node: The name of the one node to draw; by default, all are drawn. Of a mixture, it is
            drawn for each component that has it.
        label: A name for this fit in the legend.

    The other arguments are in ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
    fitted = FittedJoint(fit, model_args, model_kwargs, site, num_samples, rng_key, "joint")
    names = [name for one in fitted.components for name in one.tree.node_names]
    if node is not None and node not in names:
        raise ValueError(f"The tree has no node named {node!r}. {suggest_name(node, names)}")
    mean, (low, high) = node_lambdas(fitted, _LEVELS)

    ax = _canvas.axes(ax)
    if not any(line.get_label() == "independence" for line in ax.lines):
        independence = _LEVELS * np.log(np.where(_LEVELS > 0, _LEVELS, 1.0))
        ax.plot(_LEVELS, independence, "--", color=_canvas.GREY, label="independence")
    labels = _canvas.node_labels(fitted.components)
    shown = [index for index, name in enumerate(names) if node in (None, name)]
    for index in shown:
        name, colour = labels[index], _canvas.colour(len(ax.lines) - 1)
        text = name if label is None else label if len(shown) == 1 else f"{label}: {name}"
        if len(shown) > _MOST_NAMED and index:
            text, colour = "other nodes" if index == 1 else "_" + text, _canvas.colour(11)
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
    _canvas.legend(ax)
    return ax
