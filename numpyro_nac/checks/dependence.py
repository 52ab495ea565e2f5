"""Summarise the dependence that a fit finds at each node: Kendall's tau and the generator's shape.

These summaries are what ``plots.tree`` and ``plots.generator`` draw. For a mixture, the nodes of
all the components are listed together, one component after another.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.joint_distribution import JointDistribution
from numpyro_nac.distributions.mixture import components_of
from numpyro_nac.generators.base import Generator
from numpyro_nac.inference.draw_intervals import Interval, central_interval
from numpyro_nac.inference.reading.joints import FittedJoint, generators_by_row, refuse_nan
from numpyro_nac.numerics.logspace import Level


class NodeTaus(NamedTuple):
    """Kendall's tau at each node of a fitted tree, with two kinds of interval."""

    mean: np.ndarray
    """The mean over the draws and the rows."""
    of_draws: Interval | None
    """The posterior interval of the mean over the rows, or None for a point estimate."""
    of_rows: Interval | None
    """The interval that holds most rows' own posterior means, or None if all rows have the same."""


def node_taus(fitted: FittedJoint) -> NodeTaus:
    """Summarise each node's Kendall's tau over the draws, and over the rows by their weights."""
    fitted = _with_weights(fitted)

    def taus(joint: JointDistribution, *_: Array) -> Array:
        """Return one draw's taus as (rows, nodes), with a single row if they do not vary."""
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
    """Return the posterior mean and interval of each node's lambda function, as (levels, nodes).

    The function is lambda(u) = t psi'(t), at the t where psi(t) = u. It shows a generator's shape
    whatever the scale of t, and for a pair, u - lambda(u) is Kendall's function P(C(U, V) <= u). It
    is averaged over the rows. ``levels`` must begin at 0 and end at 1, where lambda is taken as 0.
    """
    fitted = _with_weights(fitted)

    def lambdas(joint: JointDistribution, *_: Array) -> Array:
        """Return one draw's lambda functions, averaged over the rows, as (levels, nodes)."""

        def at(u: Array) -> Array:
            return fitted.mean_over_rows(_measure_nodes(joint, lambda g: _lambda(g, u)))

        return jnp.pad(lax.map(at, levels[1:-1]), ((1, 1), (0, 0)))

    draws = refuse_nan(np.array(list(fitted.each(lambdas))), "The generator")
    return draws.mean(axis=0), central_interval(draws)


def mean_weights(fitted: FittedJoint) -> np.ndarray:
    """Return the weight of each of a mixture's components, averaged over the draws and the rows."""
    fitted = _with_weights(fitted)

    def weights(joint: JointDistribution, *_: Array) -> Array:
        return fitted.mean_over_rows(copies.by_row(joint, jnp.asarray(joint.weights)))

    return np.mean(list(fitted.each(weights, passes=0)), axis=0)


def _with_weights(fitted: FittedJoint) -> FittedJoint:
    """Return the fit with the model's row weights applied, if it has any, for means over the rows.

    Such a mean is the same whether the weights are counts or sampling weights, so the user need not
    say which they are.
    """
    return fitted if fitted.model_weights is None else fitted.weight_rows(fitted.model_weights)


def _measure_nodes(joint: JointDistribution, measure: Callable[[Generator], Array]) -> Array:
    """Apply ``measure`` to the generator of every node, and return the results on a last axis."""
    each = [generators_by_row(one).measure_nodes(measure) for one in components_of(joint)]
    rows = np.broadcast_shapes(*(x.shape[:-1] for x in each))
    return jnp.concatenate([jnp.broadcast_to(x, (*rows, x.shape[-1])) for x in each], axis=-1)


def _lambda(generator: Generator, u: Array) -> Array:
    """Return a generator's lambda(u) = t psi'(t), which is -t / |dt/du| at t = psi^-1(u)."""
    log_u = jnp.broadcast_to(jnp.log(u), generator.batch_shape)
    log_t, log_slope = generator.invert_level(Level.from_log(log_u))  # the slope is |dt/du|
    return -jnp.exp(log_t - log_slope)
