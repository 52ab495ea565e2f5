"""Helpers that give all the figures the same axes, colours, labels and legends.

matplotlib is optional, so it is imported only inside the functions that use it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_nac.distributions.nested import NestedArchimedean

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.legend import Legend

GREY = "0.55"
IMPUTED = "\n(left-censored, interval and latent cells drawn from the fit)"
# The style of a band for sampling weights, when it is drawn beside the band for counts.
OUTLINE: dict[str, Any] = {"facecolor": "none", "linestyle": "--", "linewidth": 0.8}


def require_matplotlib(ax: object) -> None:
    """Raise an error if matplotlib is not installed, or if ``ax`` is neither an Axes nor None.

    Each plot calls this first, so that it fails before its slow computation.
    """
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise ImportError(
            "Drawing a plot needs matplotlib, which is not installed. Run `pip install "
            "matplotlib`, or install numpyro_nac with its `plots` extra."
        ) from error
    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(f"ax is of type {type(ax).__name__}. Pass one matplotlib Axes, or None.")


def axes(ax: Axes | None, width: float = 7.5, height: float = 4.4) -> Axes:
    """Return the user's axes, or those of a new figure of this size in inches if ``ax`` is None."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def colour(index: int) -> tuple[float, float, float, float]:
    """Return the colour of the curve with this number: the usual ten, then their paler partners."""
    from matplotlib import colormaps

    return colormaps["tab20"](2 * (index % 10) + index // 10 % 2)


def legend(ax: Axes, title: str | None = None) -> Legend:
    """Add a legend to the axes, and return it. A long one goes outside, to spare the data."""
    style: dict[str, Any] = {}
    if len(ax.get_legend_handles_labels()[0]) > 5:
        style = {"loc": "upper left", "bbox_to_anchor": (1.0, 1.0), "frameon": False}
    return ax.legend(title=title, fontsize="small", title_fontsize="small", **style)


def weights_note(kinds: Collection[str]) -> str:
    """Return a line for an axis label, which says what the bands take the row weights to mean.

    ``kinds`` holds the meanings for which bands were drawn. For counts alone the line is empty.
    """
    if len(kinds) > 1:
        return "\n(solid for counts, dashed for sampling weights)"
    return "\n(for sampling weights)" if "sampling" in kinds else ""


def node_labels(components: Sequence[NestedArchimedean]) -> list[str]:
    """Return a label for each node: its name, after its component's number in a mixture."""
    if len(components) == 1:
        return list(components[0].tree.node_names)
    return [f"{i}: {name}" for i, one in enumerate(components) for name in one.tree.node_names]


def value_label(components: Sequence[NestedArchimedean]) -> str:
    """Return the data axis's label: "time" if all columns have ``survival``, else "value"."""
    return "time" if all(np.all(one.survival) for one in components) else "value"
