"""The weights that ``handlers.scale`` gives to the rows of a model's data."""

import math
from collections.abc import Hashable, Mapping

import jax
import numpy as np

from numpyro_nac.fit.replay import Site, layers
from numpyro_nac.fit.sites import has_data, observed_sites


def weight(site: Site) -> jax.Array | float:
    """What ``handlers.scale`` multiplies the site's log density by."""
    return 1.0 if site["scale"] is None else site["scale"]


def count_rows(trace: Mapping[str, Site]) -> float:
    """The unmasked rows, each by its weight. Sites in the same plates share their rows."""
    weights: dict[Hashable, np.ndarray] = {}
    for name in observed_sites(trace, warn=False):
        site = trace[name]
        own = _row_weights(site)
        plates = frozenset(frame.name for frame in site["cond_indep_stack"])
        rows = (plates or name, own.shape)
        weights[rows] = np.maximum(weights.get(rows, 0.0), own)
    return float(sum(map(np.sum, weights.values()))) if weights else math.nan


def _row_weights(site: Site) -> np.ndarray:
    """``to_event`` sums rows, but they stay rows. Only scalars that it groups become one."""
    *_, base = layers(site["fn"])
    hidden = site["fn"].event_dim - base.event_dim
    scale = np.asarray(weight(site))
    weights = has_data(site) * scale.reshape(scale.shape + (1,) * hidden)
    if base.event_dim:
        return weights
    return weights.max(axis=tuple(range(max(weights.ndim - hidden, 1), weights.ndim)), initial=0)
