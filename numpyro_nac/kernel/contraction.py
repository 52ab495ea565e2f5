"""Differentiate the nested CDF once in each observed leaf: steps 5 to 7 of docs/algorithm.md.

Each node carries a polynomial in z = -d/dt. An observed leaf gives the factor z, and the factors of
siblings multiply to the node's beta. The node's edge maps beta to alpha, which is one of its
parent's factors. The root applies its beta to psi. Nodes are handled a stack at a time;
``tree_circuit`` does the same mathematics by a circuit.

Scaling keeps the numbers in range. The root's rate makes its first and last derivatives equal, and
by log-convexity the others are then at most that, and at least about exp(-dim / e) of it. Every
other polynomial is scaled to sum to one. So whatever underflows is too small to matter, at any
distance into the tails.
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
    """The inputs of the contraction for one stack of nodes and one block of rows."""

    stack: Stack
    count: Annotated[Any, "nodes rows"]
    """How many of each node's own leaves are observed; None if the nodes have no leaves."""
    slopes: Slopes
    """The slopes of the functions that compose the edge to the parent, or psi at the root."""
    children: tuple["Node", ...]

    def walk(self) -> Iterator["Node"]:
        """Yield this stack's inputs and then those of every stack below it."""
        yield self
        for child in self.children:
            yield from child.walk()


def log_mixed_derivative(
    root: Node, log_psi: RootValues, shared: bool
) -> tuple[RowValues, RowValues]:
    """Return each row's log |d^k psi(t) / dt_1 ... dt_k|, over its k observed leaves.

    The second result marks the rows whose derivative has the wrong sign, which means that the model
    is invalid. A row with no observed leaf gets ``log_psi``. ``shared`` promises that all rows have
    the same parameters.
    """
    order = root.stack.degree - 1
    # This is read from the counts, because a polynomial that has overflowed would look like that of
    # a row with nothing observed.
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
    # Find sum_k beta[k] moments[k] one factor of beta at a time, so that the factors' product is
    # never formed.
    moments = resize(moments, sum(len(factor) - 1 for factor in factors) + 1)
    for factor in sorted(factors, key=len, reverse=True):
        moments = correlate(factor, moments)
    is_zero = moments[0] == 0
    log_sum = jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1.0, jnp.abs(moments[0]))))
    result = jnp.where(is_observed, log_slope - log_rate + log_sum + log_scale, log_psi)
    return result[0], (is_observed & (moments[0] < 0))[0]


def root_moments(slope: Series | PowerSeries, order: int) -> tuple[Coefficients, Batched, Batched]:
    """Return the scaled derivatives of the root's psi, to which the root's polynomial is applied.

    The three results are the array of |psi^(k)| / (|psi'| rate^(k - 1)) for k up to order + 1, with
    0 at k = 0; the log of the root's rate; and log |psi'|. The derivatives are called moments
    because |psi^(k)| is E[V^k exp(-V t)] for the frailty V.
    """
    series = as_series(slope, order)
    growth = log_growth(series)
    growth = jnp.where(jnp.isneginf(growth), 0.0, growth)
    weights = running_product((degrees(order, growth) + 1) * materialize(jnp.exp(-growth)))
    return pad(series.coefficients * weights, 1, 0), growth - series.log_step, series.log_value


def _log_wide_derivative(root: Node, shared: bool) -> RootValues:
    """Return the log mixed derivative for a root with more than ``MOST_DEGREE`` columns.

    Its polynomial would not fit in floats, so the children's polynomials are integrated over the
    root's frailty instead. That needs -psi' to be a power law, as Clayton's is, which makes it the
    Laplace transform of a gamma distribution.
    """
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
    """Return the polynomials whose product is each node's beta: its leaves' and its children's.

    They are scaled to stay in range, and the second result is each row's log of the scale that was
    divided out. ``log_rate`` is the nodes' own rate.
    """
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
    """Return the alpha that each node of a stack hands to its parent, from everything below it.

    The node's factors are multiplied, and carried across each function of its edge in turn. Alpha
    is scaled to sum to one, and the second result is each row's log of all the scales that were
    divided out, here and below.
    """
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
    """Regroup a stack's alphas as a short list of factors, each with one polynomial a parent.

    For each parent, the factors' product is that of its children in ``stack``. A parent with fewer
    children gets the polynomial 1, and many siblings are first multiplied in pairs.
    """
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
    """Select nodes' polynomials by a fixed index, in which -1 selects the constant polynomial 1."""
    if (index < 0).any():
        one = pad(jnp.ones_like(polynomials[:1, :1]), 0, len(polynomials) - 1)
        polynomials = jnp.concatenate([polynomials, one], axis=1)
    return pick(polynomials, index % polynomials.shape[1], axis=1)
