"""A generator's shape, in a form that does not depend on the scale of its argument."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.fit.fitted import Fitted, generators_by_row, refuse_nan
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.plots import _canvas
from numpyro_nac.tree import suggest_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 51))) / 2  # closer at the ends, where the tails show
_MOST_NAMED = 20


def generator(
    fit: Any,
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
        node: The name of the one node to draw; by default, all are drawn.
        label: A name for this fit in the legend.

    The other arguments are in ``help(nac.plots)``.
    """
    _canvas.require_matplotlib(ax)
    fitted = Fitted(
        fit, model_args, model_kwargs, site, num_samples, rng_key, node=node, label=label
    )
    names = fitted.tree.node_names
    if node is not None and node not in names:
        raise ValueError(f"The tree has no node named {node!r}. {suggest_name(node, names)}")

    def shapes(joint: Any, *_: Any) -> Array:
        generators = generators_by_row(joint)

        def at(u: Array) -> Array:
            return fitted.mean_over_rows(generators.measure_nodes(lambda g: _lambda(g, u)))

        return jnp.pad(lax.map(at, _LEVELS[1:-1]), ((1, 1), (0, 0)))

    draws = refuse_nan(np.array(list(fitted.each(shapes))), "The generator")
    mean, (low, high) = draws.mean(axis=0), _canvas.interval(draws)

    ax = _canvas.axes(ax)
    if not any(line.get_label() == "independence" for line in ax.lines):
        independence = _LEVELS * np.log(np.where(_LEVELS > 0, _LEVELS, 1.0))
        ax.plot(_LEVELS, independence, "--", color=_canvas.GREY, label="independence")
    shown = names if node is None else (node,)
    for name in shown:
        index, colour = names.index(name), _canvas.colour(len(ax.lines) - 1)
        text = name if label is None else label if len(shown) == 1 else f"{label}: {name}"
        if len(shown) > _MOST_NAMED and index:
            text, colour = "other nodes" if index == 1 else "_" + text, _canvas.colour(11)
        ax.plot(_LEVELS, mean[:, index], color=colour, label=text)
        if fitted.num_draws > 1:
            band = low[:, index], high[:, index]
            ax.fill_between(_LEVELS, *band, color=colour, alpha=0.2, linewidth=0)
    ends = ("large", "small") if fitted.joint.survival else ("small", "large")
    ax.set_xlabel(f"u  (0: {ends[0]} values, 1: {ends[1]} values)")
    ax.set(ylabel="λ(u)  (higher is more dependent)", xlim=(0, 1), ylim=(-0.385, 0))
    if (deepest := low.min()) < -0.385:  # negative dependence
        ax.set_ylim(bottom=1.05 * deepest)
    _canvas.legend(ax)
    return ax


def _lambda(generator: Any, u: Array) -> Array:
    log_u = jnp.broadcast_to(jnp.log(u), generator.batch_shape)
    log_t, log_slope = generator.invert_level(Level.from_log(log_u))
    return -jnp.exp(log_t - log_slope)
