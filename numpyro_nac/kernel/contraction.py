"""Differentiate the nested CDF once in each observed leaf.

Each node carries a polynomial in -d/dt: an observed leaf gives the factor z, siblings multiply, an
edge maps the child's polynomial into its parent's variable, and the root applies the result to psi.

The root's rate makes its first and last derivatives equal, and by log-convexity the others are then
at most that and at least about exp(-dim / e) of it. Every other polynomial is scaled to sum to one.
So whatever underflows is too small to matter, at any distance into the tails.
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nac.kernel import bell
from numpyro_nac.kernel.layout import Stack, pick
from numpyro_nac.kernel.polynomial import convolve, correlate, degrees, pad, resize
from numpyro_nac.kernel.quadrature import log_gamma_mean
from numpyro_nac.kernel.series import (
    PowerSeries,
    Series,
    Slopes,
    as_series,
    factorial_scale,
    log_growth,
    running_product,
)
from numpyro_nac.kernel.shapes import (
    Batched,
    Coefficients,
    NodeValues,
    Polynomials,
    RootValues,
    RowValues,
)
from numpyro_nac.numerics.logspace import materialize

# Up to this degree, the root's polynomial fits in float64: exp(-degree / e) is 1e-160 here.
MOST_DEGREE = 1000
# More siblings than this are first multiplied in pairs, which bounds the program's length.
_MOST_FACTORS = 12


class Node(NamedTuple):
    """What a block of rows says about one stack."""

    stack: Stack
    count: Annotated[Any, "nodes rows"]
    """How many of the node's own leaves are observed; None if it has none."""
    slopes: Slopes
    """Of the chain of functions that makes up the edge to the parent, or psi at the root."""
    children: tuple["Node", ...]

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


def log_mixed_derivative(
    root: Node, log_psi: RootValues, shared: bool
) -> tuple[RowValues, RowValues]:
    """log |d^k psi(t) / dt_1 ... dt_k| over the observed leaves, and whether its sign is wrong.

    ``shared`` says that all rows have the same parameters.
    """
    order = root.stack.degree - 1
    # The counts decide, since a polynomial that has overflowed would pass for an unobserved one.
    is_observed = jnp.concatenate([n.count for n in root.walk() if n.stack.most_leaves]).any(axis=0)
    if root.stack.degree > MOST_DEGREE:
        result = jnp.where(is_observed, _log_wide_derivative(root, shared), log_psi)
        return result[0], jnp.zeros(log_psi.shape[1:], bool)
    moments, log_rate, log_slope = root_moments(root.slopes[-1], order)
    if len(root.slopes) == 1:
        factors, log_scale = _factors(root, log_rate, shared)
    else:
        alpha, log_scale = _cross(root._replace(slopes=root.slopes[:-1]), log_rate, shared)
        factors = [alpha]
    # sum_k beta[k] moments[k], one factor of beta at a time, so that their product is never formed.
    moments = resize(moments, sum(len(factor) - 1 for factor in factors) + 1)
    for factor in sorted(factors, key=len, reverse=True):
        moments = correlate(factor, moments)
    is_zero = moments[0] == 0
    log_sum = jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1.0, jnp.abs(moments[0]))))
    result = jnp.where(is_observed, log_slope - log_rate + log_sum + log_scale, log_psi)
    return result[0], (is_observed & (moments[0] < 0))[0]


def root_moments(slope: Series | PowerSeries, order: int) -> tuple[Coefficients, Batched, Batched]:
    """|psi^(k)| / (|psi'| rate^(k - 1)) for k from 1, and 0 before; log rate; and log |psi'|.

    These are the E[V^k exp(-V t)] of the frailty V, scaled.
    """
    series = as_series(slope, order)
    growth = log_growth(series)
    growth = jnp.where(jnp.isneginf(growth), 0.0, growth)
    weights = running_product((degrees(order, growth) + 1) * materialize(jnp.exp(-growth)))
    return pad(series.coefficients * weights, 1, 0), growth - series.log_step, series.log_value


def _log_wide_derivative(root: Node, shared: bool) -> RootValues:
    """The log derivative, for a root whose -psi' is a power: the transform of a gamma law."""
    ((log_slope, log_step, shape),) = root.slopes
    log_unit = jnp.log(lax.stop_gradient(shape) + factorial_scale(root.stack.degree))
    log_rate = log_unit - log_step
    count = root.count if root.stack.most_leaves else jnp.zeros_like(log_rate)
    polynomials, log_scale = [], (count - 1) * log_rate
    for child in root.children:
        alpha, child_scale = _cross(child, child.stack.siblings.spread(log_rate), shared)
        polynomials.append(alpha)
        log_scale += child_scale
    log_mean = log_gamma_mean(polynomials, count, shape, log_unit, root.stack.degree)
    return log_slope + log_mean + log_scale


def _factors(node: Node, log_rate: NodeValues, shared: bool) -> tuple[list[Polynomials], RowValues]:
    """The polynomials whose product is the node's, and each row's log of what was taken out."""
    factors, log_scale = [], jnp.zeros_like(log_rate[0])
    if node.stack.most_leaves:
        factors.append(bell.monomial(node.count, node.stack.most_leaves))
        log_scale = jnp.sum(node.count * log_rate, axis=0)
    for child in node.children:
        alpha, child_scale = _cross(child, child.stack.siblings.spread(log_rate), shared)
        factors += _by_parent(alpha, child.stack)
        log_scale += child_scale
    return factors, log_scale


def _cross(node: Node, parent_log_rate: NodeValues, shared: bool) -> tuple[Polynomials, RowValues]:
    """The node's alpha, scaled to sum to one, and each row's log of what was taken out."""
    degree, log_rates = node.stack.degree, [parent_log_rate]
    for slope in reversed(node.slopes):
        log_rates.insert(0, bell.child_log_rate(slope, log_rates[0], degree))
    (beta, *others), log_scale = _factors(node, log_rates[0], shared)
    for factor in others:
        beta = convolve(beta, factor)[: degree + 1]
    beta = resize(beta, degree + 1)
    has_observed = beta[0] == 0  # each observed leaf gives a factor z
    for link, slope in enumerate(node.slopes):
        log_rate = log_rates[link]
        log_gain = log_rates[link + 1] + slope.log_value - log_rate
        if isinstance(slope, Series):
            beta = bell.cross_series(beta, slope, log_gain, log_rate, node.stack.sizes)
        elif link or node.children:
            beta = bell.cross_power(beta, slope, log_gain, log_rate, shared)
        else:
            beta = bell.cross_power_monomial(node.count, degree, slope, log_gain, log_rate, shared)
        size = jnp.abs(lax.stop_gradient(beta))
        total = correlate(size, jnp.ones_like(size))[0]
        log_scale += jnp.sum(jnp.where(has_observed, log_gain, 0.0) + jnp.log(total), axis=0)
        beta *= 1 / total
    return beta, log_scale


def _by_parent(alpha: Polynomials, stack: Stack) -> list[Polynomials]:
    """A few polynomials for each parent, whose product is that of its children in ``stack``."""
    slots = stack.siblings.table()
    siblings, sizes = _pick_or_one(alpha, slots), np.append(stack.sizes, 0)[slots]
    while len(sizes) > _MOST_FACTORS:
        half = -(-len(sizes) // 2)
        partners = np.arange(half, 2 * half)
        partners[partners == len(sizes)] = -1
        siblings = convolve(siblings[:, :half], _pick_or_one(siblings, partners))
        sizes = sizes[:half] + np.vstack([sizes, 0 * sizes[0]])[partners]
        siblings = siblings[: sizes.max() + 1]
    return [
        f[: size + 1]
        for f, size in zip(jnp.unstack(siblings, axis=1), sizes.max(axis=1), strict=True)
    ]


def _pick_or_one(polynomials: Coefficients, index: np.ndarray) -> Coefficients:
    """Pick along the second axis, with the polynomial 1 where the index is -1."""
    if (index < 0).any():
        one = pad(jnp.ones_like(polynomials[:1, :1]), 0, len(polynomials) - 1)
        polynomials = jnp.concatenate([polynomials, one], axis=1)
    return pick(polynomials, index % polynomials.shape[1], axis=1)
