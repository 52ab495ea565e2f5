"""The steps of ``arrivals`` for neural generators, whose networks are sums of simple units.

The root's frailty is a mixture of gammas, so each row picks one of them. An edge is a sum of
Bernstein functions, so its child's frailty is a sum of independent ones, whose arrivals are
superposed. As in docs/algorithm.md, a network acts on w = t^alpha.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from numpyro_nac.generators.links import Shifted
from numpyro_nac.generators.neural.networks import Network
from numpyro_nac.numerics.logspace import log_add, log_exprel, materialize, softplus


def pick_component(key: Array, root: Network, shape: tuple[int, ...]) -> Shifted:
    """Draw one unit of the root's mixture for each element of ``shape``, and return it as a link.

    The link is that unit's hazard in w, which is the hazard of a gamma frailty.
    """
    unit = _choose(root.mix, jax.random.uniform(key, shape))
    is_chosen = _one_hot(unit, len(root.mix))
    shapes, log_scale = (jnp.where(is_chosen, x, 0.0).sum(0) for x in (-root.a, root.log_scales))
    return Shifted(jnp.log(shapes), log_scale=log_scale)


def waiting_times(
    key: Array,
    parent_gaps: Annotated[Array, "arrivals nodes rows"],
    edge: Network,
    noise: Annotated[Array, "arrivals units nodes rows"],
) -> Annotated[Array, "arrivals nodes rows"]:
    """Map the parent's waiting times across a neural edge to the child's, in w. All are in logs.

    Each step is a race from the current time T. A new cluster comes when h(T + wait) - h(T) is the
    parent's gap, and belongs to a unit in proportion to the units' slopes there. A unit's old
    clusters stay silent with probability (1 + wait / (scale + T))^-rate, where rate = N - K a
    counts its N arrivals in K clusters. ``noise`` holds the logs of standard exponentials.
    """
    width = noise.shape[1]

    def advance(state: tuple[Array, Array], step: tuple[Array, ...]) -> tuple[tuple, Array]:
        """Run one race, and credit the arrival to the unit that wins it."""
        (log_time, rates), (parent_gap, log_e, uniform) = state, step
        # Waits are in units of 1 + T, which keeps the scales in range however large T is.
        ahead, log_slope = _seen_from(edge, log_time)
        by_new = ahead.search(parent_gap - log_slope)
        log_growth = log_e - jnp.log(jnp.where(rates > 0, rates, 1.0))
        by_units = ahead.log_scales + log_growth + log_exprel(materialize(jnp.exp(log_growth)))
        by_units = materialize(jnp.where(rates > 0, by_units, jnp.inf))
        by_old = by_units.min(axis=0)
        is_new = by_new <= by_old
        unit = jnp.where(is_new, _choose(ahead.unit_slopes(by_new), uniform), by_units.argmin(0))
        rates += jnp.where(_one_hot(unit, width), jnp.where(is_new, edge.b, 1.0), 0.0)
        log_wait = materialize(jnp.minimum(by_new, by_old) + softplus(log_time))
        return (log_add(log_time, log_wait), rates), log_wait

    start = jnp.full_like(parent_gaps[0], -jnp.inf), jnp.zeros_like(noise[0])
    uniforms = jax.random.uniform(key, parent_gaps.shape)
    return lax.scan(advance, start, (parent_gaps, noise, uniforms))[1]


def _seen_from(edge: Network, log_time: Array) -> tuple[Network, Array]:
    """Shift an edge's origin to the time T, so that the next waiting time can be solved for.

    It returns the network of x -> h(T + x (1 + T)) - h(T), divided by its slope at x = 0, and the
    log of that slope.
    """
    x = log_time - edge.log_scales
    # log((scale + T) / (1 + T)), in which a large log T cancels before it can round anything.
    log_scales = materialize(
        jnp.where(
            log_time > 0,
            softplus(-x) - softplus(-log_time),
            edge.log_scales + softplus(x) - softplus(log_time),
        )
    )
    log_slopes = materialize(
        jnp.log(edge.mix) + edge.log_scales + edge.a * softplus(x) - log_scales
    )
    mix, log_slope = materialize((nn.softmax(log_slopes, axis=0), nn.logsumexp(log_slopes, axis=0)))
    weights = materialize(mix * jnp.exp(log_scales) / edge.a)
    return edge._replace(mix=mix, log_scales=log_scales, weights=weights), log_slope


def _choose(weights: Array, uniform: Array) -> Array:
    """Turn uniform draws into indices of the first axis, in proportion to ``weights``."""
    totals = jnp.cumsum(weights, axis=0)
    return jnp.sum(totals[:-1] <= uniform * totals[-1], axis=0)


def _one_hot(unit: Array, width: int) -> Array:
    """Return a mask, on a new first axis of length ``width``, that is true at the chosen unit."""
    return nn.one_hot(unit, width, dtype=bool, axis=0)
