"""Split the likelihood into its rows, as the sandwich covariance needs.

The rows are those that ``count_rows`` counts. A row's *score* is the gradient of its
log-likelihood.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_nac.inference.model.replay import Arrays, Site
from numpyro_nac.inference.model.sites import is_factor, is_term, observed_sites, row_shape
from numpyro_nac.inference.model.weights import row_weights, weight
from numpyro_nac.jax_utils.concrete import AnyArray

_ROWS_A_BLOCK = 4096  # so that the scores are never all copied at once


class NoRowsError(ValueError):
    """The likelihood is not a sum over rows, so there is no sandwich. The message says why."""


def terms_by_row(site: Site) -> jax.Array:
    """Return the weighted log-likelihood of each row of an observed site or a factor."""
    inner, hidden = _unsummed(site["fn"])
    terms = _scale(site, hidden) * inner.log_prob(site["value"])
    if not hidden:
        return terms
    shape = row_shape(site) + site["fn"].event_shape[:hidden]
    terms = jnp.broadcast_to(terms, np.broadcast_shapes(terms.shape, shape))
    # Scalars under to_event make one row together, but the first axis always runs over rows.
    return terms if inner.event_dim else terms.sum(range(max(terms.ndim - hidden, 1), terms.ndim))


def weights_in_use(sites: Mapping[str, Site]) -> np.ndarray:
    """Return the weight of every term of the likelihood that is not masked, as one vector."""
    each = (row_weights(site).ravel() for site in sites.values() if is_term(site))
    weights = np.concatenate(list(each))
    return weights[weights > 0]


def score_products(
    sites: Mapping[str, Site], scores: Arrays, directions: np.ndarray, are_counts: bool
) -> np.ndarray:
    """Return the middle of the sandwich along ``directions``, from each row's weighted score w s.

    If the weights count repeated rows, that is the sum of w s s'. If they are sampling weights, it
    is the sum of (w s)(w s)'. A site's scores have the shape (parameters, *rows).
    """
    rows: dict[tuple[Hashable, tuple[int, ...]], list[str]] = {}
    observed = observed_sites(sites)
    for name in [*observed, *(name for name in scores if name not in observed)]:
        plates = frozenset(frame.name for frame in sites[name]["cond_indep_stack"])
        key = (plates or name, scores[name].shape[1:])
        if name in observed or key in rows:
            rows.setdefault(key, []).append(name)
        elif scores[name].any():
            raise NoRowsError(
                f"The sandwich needs each row's likelihood, but factor {name!r} does not say which "
                "rows it belongs to. Give it a term for each row, inside the rows' plate."
            )
    factors = [name for name in observed if is_factor(sites[name])]
    if len(factors) > 1 and not all(sites[name]["cond_indep_stack"] for name in factors):
        raise NoRowsError(
            f"The sandwich needs each row's likelihood, but the factors {factors} do not say "
            "whether they share their rows. Put each inside its rows' plate."
        )
    if sum(math.prod(shape) for _, shape in rows) < 2:
        raise NoRowsError(
            "The sandwich is estimated from how the rows differ, and this likelihood has only one. "
            "Observe the rows in a plate, and not as a single event."
        )
    products, is_moved = np.zeros((len(directions),) * 2), directions.any(axis=0)
    for (_, shape), names in rows.items():
        repeats = _repeats([sites[name] for name in names] if are_counts else [], shape).ravel()
        for start in range(0, len(repeats), _ROWS_A_BLOCK):
            block = slice(start, start + _ROWS_A_BLOCK)
            parts = [scores[name].reshape(is_moved.size, -1)[is_moved, block] for name in names]
            # Projected before squaring, so that nearly collinear parameters keep their digits.
            projected = directions[:, is_moved] @ np.sum(parts, axis=0)
            products += (projected / repeats[block]) @ projected.T
    return products


def _repeats(sites: list[Site], shape: tuple[int, ...]) -> np.ndarray:
    """Return how many identical rows each row stands for, when the sites' weights are counts.

    The sites describe the same rows, which have this shape. With no sites, every row counts once.
    """
    repeats = np.zeros(shape)
    for site in sites:
        inner, hidden = _unsummed(site["fn"])
        repeats = np.maximum(repeats, _scale(site, hidden if inner.event_dim else 0))
    return np.where(repeats > 0, repeats, 1.0)


def _unsummed(fn: dist.Distribution) -> tuple[dist.Distribution, int]:
    """Return the distribution that ``to_event`` wraps, and how many of its axes that would sum.

    If there is no ``to_event``, the result is the distribution itself and 0.
    """
    inner = fn
    while type(inner) in (dist.Independent, dist.ExpandedDistribution):
        inner = inner.base_dist
    hidden = fn.event_dim - inner.event_dim
    return (inner if hidden else fn), hidden


def _scale(site: Site, hidden: int) -> AnyArray | float:
    """Return a site's weights, with ``hidden`` new last axes for those that ``to_event`` sums."""
    scale = weight(site)
    return jnp.expand_dims(scale, range(-hidden, 0)) if hidden and np.ndim(scale) else scale
