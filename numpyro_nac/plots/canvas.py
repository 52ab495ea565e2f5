"""What the figures share: axes, colours, names and legends."""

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
    """Fail before any work is done."""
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
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def colour(index: int) -> tuple[float, float, float, float]:
    """The usual ten colours, then their paler partners."""
    from matplotlib import colormaps

    return colormaps["tab20"](2 * (index % 10) + index // 10 % 2)


def legend(ax: Axes, title: str | None = None) -> Legend:
    """Inside the axes if it is short, and beside them if it would cover the data."""
    style: dict[str, Any] = {}
    if len(ax.get_legend_handles_labels()[0]) > 5:
        style = {"loc": "upper left", "bbox_to_anchor": (1.0, 1.0), "frameon": False}
    return ax.legend(title=title, fontsize="small", title_fontsize="small", **style)


def weights_note(kinds: Collection[str]) -> str:
    """Return a line for an axis's label, which says what the bands take the weights to be."""
    if len(kinds) > 1:
        return "\n(solid for counts, dashed for sampling weights)"
    return "\n(for sampling weights)" if "sampling" in kinds else ""


def node_labels(components: Sequence[NestedArchimedean]) -> list[str]:
    """The nodes' names; in a mixture, those of each component in turn, after its index."""
    if len(components) == 1:
        return list(components[0].tree.node_names)
    return [f"{i}: {name}" for i, one in enumerate(components) for name in one.tree.node_names]


def value_label(components: Sequence[NestedArchimedean]) -> str:
    return "time" if all(np.all(one.survival) for one in components) else "value"
