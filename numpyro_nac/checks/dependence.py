"""The dependence that a fit finds at each node: Kendall's tau, and the generator's shape.

A mixture's nodes are those of each component in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.any_joint import AnyJoint, components_of
from numpyro_nac.generators.base import Generator
from numpyro_nac.inference.draw_intervals import Interval, central_interval
from numpyro_nac.inference.reading.joints import FittedJoint, generators_by_row, refuse_nan
from numpyro_nac.numerics.logspace import Level


class NodeTaus(NamedTuple):
    mean: np.ndarray
    """Over draws and rows."""
    of_draws: Interval | None
    """For the mean over the rows. A point estimate has none."""
    of_rows: Interval | None
    """Of the rows' own posterior means, if they differ."""


def node_taus(fitted: FittedJoint) -> NodeTaus:
    """Summarise each node's Kendall's tau over the draws, and over the rows by their weights."""
    fitted = _with_weights(fitted)

    def taus(joint: AnyJoint, *_: Array) -> Array:
        tau = _measure_nodes(joint, lambda generator: generator.kendall_tau())
        return tau[None] if tau.ndim == 1 else fitted.node_rows(tau)

    draws, by_row = [], np.zeros(())
    for tau in fitted.each(taus):
        weights = fitted.weights if len(tau) > 1 else None
        draws.append(np.average(refuse_nan(tau, "Kendall's tau"), axis=0, weights=weights))
        by_row = by_row + tau / fitted.num_draws
    return NodeTaus(
        np.mean(draws, axis=0),
        central_interval(np.array(draws)) if fitted.num_draws > 1 else None,
        central_interval(by_row, fitted.weights) if np.ptp(by_row, axis=0).any() else None,
    )


def node_lambdas(fitted: FittedJoint, levels: np.ndarray) -> tuple[np.ndarray, Interval]:
    """The posterior mean and interval of lambda(u) = t psi'(t) at psi(t) = u, as (levels, nodes).

    For a pair, u - lambda(u) is Kendall's function, P(C(U, V) <= u). ``levels`` must begin at 0
    and end at 1, where lambda is taken as 0.
    """
    fitted = _with_weights(fitted)

    def lambdas(joint: AnyJoint, *_: Array) -> Array:
        def at(u: Array) -> Array:
            return fitted.mean_over_rows(_measure_nodes(joint, lambda g: _lambda(g, u)))

        return jnp.pad(lax.map(at, levels[1:-1]), ((1, 1), (0, 0)))

    draws = refuse_nan(np.array(list(fitted.each(lambdas))), "The generator")
    return draws.mean(axis=0), central_interval(draws)


def mean_weights(fitted: FittedJoint) -> np.ndarray:
    """Of a mixture's components, over draws and rows."""
    fitted = _with_weights(fitted)

    def weights(joint: AnyJoint, *_: Array) -> Array:
        return fitted.mean_over_rows(copies.by_row(joint, jnp.asarray(joint.weights)))

    return np.mean(list(fitted.each(weights, passes=0)), axis=0)


def _with_weights(fitted: FittedJoint) -> FittedJoint:
    """A mean over the rows is the same whether the weights are counts or sampling weights."""
    return fitted if fitted.model_weights is None else fitted.weight_rows(fitted.model_weights)


def _measure_nodes(joint: AnyJoint, measure: Callable[[Generator], Array]) -> Array:
    each = [generators_by_row(one).measure_nodes(measure) for one in components_of(joint)]
    rows = np.broadcast_shapes(*(x.shape[:-1] for x in each))
    return jnp.concatenate([jnp.broadcast_to(x, (*rows, x.shape[-1])) for x in each], axis=-1)


def _lambda(generator: Generator, u: Array) -> Array:
    log_u = jnp.broadcast_to(jnp.log(u), generator.batch_shape)
    log_t, log_slope = generator.invert_level(Level.from_log(log_u))  # the slope is |dt/du|
    return -jnp.exp(log_t - log_slope)
