"""Do steps 5 to 7 of docs/algorithm.md by one arithmetic circuit, which compiles quickly.

The mathematics is that of ``contraction`` and ``bell``. Those modules give each stack of nodes its
own array operations, which XLA must compile. Here all the products are entries in tables that one
loop works through, so the program is the same for any tree, but costs more for each row of a large
table. ``likelihood/design.py`` chooses between the two.

That is worth a second implementation because of deep and ragged trees. For 70 columns in 35 Clayton
nodes, value and gradient compile in 7 CPU seconds (180 fused loops) with the circuit, and in 50
(2,324 loops) with stacks, while a row takes 66 µs against 48. For 100 rows of 8 Frank columns the
circuit both compiles faster, 8 s against 11, and runs twice as fast (JAX 0.12.2).

In this module a *link* is any one function in the chain that makes up an edge, and psi is the
root's last link. Each link hands the circuit its own numbers (an exponent, or the coefficients of a
series), its gain, and its *step ratio*, which is 1 / (step * rate). A *wire* is one value in the
circuit, named by an integer, and a polynomial is an array of wires.
"""

import functools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.kernel import bell
from numpyro_nac.kernel.circuit import Circuit, Function
from numpyro_nac.kernel.layout import Outline, pick
from numpyro_nac.kernel.schedule import ONE, ZERO
from numpyro_nac.kernel.series import (
    PowerSeries,
    Series,
    Slopes,
    factorial_scale,
    log_combined_rate,
)
from numpyro_nac.kernel.shapes import NodeValues, RootValues, RowValues
from numpyro_nac.numerics.logspace import capped_exp, materialize


class Batch(NamedTuple):
    """Nodes whose slopes were expanded together, in arrays of shape (nodes, rows)."""

    nodes: np.ndarray
    degree: int
    """The largest number of leaves that one of the nodes has at or below it."""
    slopes: Slopes


_LinkValues = Annotated[Array, "links rows"]
# For each batch: its nodes, and for each link the length of its series, or 0 for a power.
_Layout = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


class _TreeCircuit(NamedTuple):
    """A tree's finished circuit, with the index tables that say how its links are connected."""

    function: Function
    """Its readings are each link's scale, and then each link's beta[0], which is 0 exactly when a
    leaf below the link is observed.
    """
    above: np.ndarray
    """For each link, the next one towards psi, which is link 0."""
    descent: np.ndarray
    """The links other than psi, in an order in which each follows the one above it."""
    entry: np.ndarray
    """For each node, the first link that its sum of t goes through."""


def count_terms(outline: Outline, are_powers: bool) -> int:
    """Estimate how many products the circuit needs for one row's value, without building it.

    ``are_powers`` says that every edge's slopes are power laws, which are cheaper to cross.
    """
    # Siblings take degree^2 / 2 in all. An edge takes 4 for each entry of a triangular Bell table,
    # or else a triangular correlation for each order.
    sizes = outline.sizes[1:].astype(float)
    return int(outline.sizes[0] ** 2 / 2 + np.sum(2 * sizes**2 if are_powers else sizes**3 / 6))


def log_mixed_derivative(
    outline: Outline, batches: Sequence[Batch], counts: NodeValues, log_psi: RootValues
) -> tuple[RowValues, RowValues]:
    """Return each row's log |d^k psi(t) / dt_1 ... dt_k|, and whether its sign is wrong.

    The results are those of ``contraction.log_mixed_derivative``. ``counts`` has each node's number
    of observed leaves, and the root's batch must come first in ``batches``.
    """
    layout = tuple(
        (tuple(b.nodes.tolist()), tuple(_length(s) for s in b.slopes[::-1])) for b in batches
    )
    built, shape = _build(outline, layout), counts.shape[1:]
    (psi, _), *edges = links = [(s, b.degree) for b in batches for s in b.slopes[::-1]]
    slopes = [slope for slope, _ in links]

    log_values = jnp.concatenate([slope.log_value for slope in slopes])
    log_steps = jnp.concatenate([slope.log_step for slope in slopes])
    own_rates = [bell.root_log_rate(psi, links[0][1]), *(bell.log_curvature(*e) for e in edges)]
    log_rates = _descend(built, *lax.stop_gradient((log_values, jnp.concatenate(own_rates))))
    is_edge = (np.arange(len(log_rates)) > 0)[:, None]
    log_gains = jnp.where(is_edge, pick(log_rates, built.above), 0.0) + log_values - log_rates

    numbers = [s.exponent if isinstance(s, PowerSeries) else s.coefficients[1:] for s in slopes]
    variables = [capped_exp(jnp.concatenate([log_gains, -log_steps - log_rates]))]
    variables += [array.reshape(array.size // counts[0].size, *shape) for array in numbers]
    owners, powers = np.array(
        [(n, k) for n, m in enumerate(outline.leaves) if m for k in range(m + 1)]
    ).T
    monomials = (pick(counts, owners) == powers[:, None]).astype(counts.dtype)
    log_sum, wires = built.function(jnp.concatenate(variables), monomials)

    result, scales, constant_terms = jnp.split(lax.stop_gradient(wires), [1, len(log_rates) + 1])
    log_scale = jnp.where(constant_terms == 0, log_gains, 0.0) - jnp.log(scales)
    log_scale = jnp.concatenate([log_scale, counts * pick(log_rates, built.entry)]).sum(axis=0)
    is_observed = counts.any(axis=0)
    return jnp.where(is_observed, log_sum + log_scale, log_psi[0]), is_observed & (result[0] < 0)


def _length(slope: Series | PowerSeries) -> int:
    """Return the number of coefficients in a slope's series, or 0 to mark a power law."""
    return len(slope.coefficients) if isinstance(slope, Series) else 0


def _descend(
    built: _TreeCircuit, log_values: _LinkValues, log_curvatures: _LinkValues
) -> _LinkValues:
    """Choose each link's log rate, working from the root down.

    A link's rate combines that of the link above, times this link's slope, with its own curvature,
    as in ``bell.child_log_rate``. The first entry of ``log_curvatures`` is the root's rate.
    """

    def advance(rates: Array, step: Array) -> tuple[Array, None]:
        link, above = step
        rate = log_combined_rate(rates[above] + log_values[link], rates[link])
        return lax.dynamic_update_index_in_dim(rates, materialize(rate), link, 0), None

    if not built.above.any():
        others = log_combined_rate(log_curvatures[:1] + log_values[1:], log_curvatures[1:])
        return jnp.concatenate([log_curvatures[:1], others])
    steps = np.stack([built.descent, built.above[built.descent]], axis=1).astype(np.uint32)
    return lax.scan(advance, log_curvatures, jnp.asarray(steps))[0]


@functools.lru_cache(maxsize=16)  # a fit traces its likelihood several times
def _build(outline: Outline, layout: _Layout) -> _TreeCircuit:
    """Build the circuit for a tree's shape and the lengths of its slopes' series. It runs in NumPy.

    The links are numbered batch by batch, from the outer end of each chain. The circuit's variables
    are all the gains, then all the step ratios, then each link's own numbers. Its constants are the
    coefficients of z^count for each node that has leaves.
    """
    num_links = sum(len(nodes) * len(lengths) for nodes, lengths in layout)
    chains: list[list[tuple[int, np.ndarray, bool]]] = [[] for _ in outline.parents]
    link, num_variables = 0, 2 * num_links
    for nodes, lengths in layout:
        for length in lengths:
            count = length - 1 if length else 1
            positions = num_variables + np.arange(count * len(nodes)).reshape(count, len(nodes))
            for index, node in enumerate(nodes):
                chains[node].append((link + index, positions[:, index], not length))
            link, num_variables = link + len(nodes), num_variables + positions.size

    above, entry, descent = np.zeros(num_links, int), np.zeros(len(chains), int), []
    for node, chain in enumerate(chains):
        entry[node] = entry[max(outline.parents[node], 0)]
        for link, *_ in chain:
            above[link], entry[node] = entry[node], link
            descent.append(link)

    widths = [count + 1 if count else 0 for count in outline.leaves]
    circuit = Circuit(num_variables, sum(widths))
    gains, step_ratios = circuit.variables[: 2 * num_links].reshape(2, -1)
    factors = [[own] if len(own) else [] for own in np.split(circuit.constants, np.cumsum(widths))]
    scales, constant_terms = np.full(num_links, ONE), np.zeros(num_links, int)
    for node in reversed(range(len(chains))):
        beta = _product(circuit, factors[node])
        for link, positions, is_power in reversed(chains[node]):
            own, constant_terms[link] = circuit.variables[positions], beta[0]
            if not link:
                (result,) = circuit.add(
                    0,
                    1.0,
                    beta[1:],
                    _moments(circuit, own, is_power, step_ratios[0], len(beta) - 1),
                )
                break
            cross = _cross_power if is_power else _cross_series
            alpha = np.append(beta[0], cross(circuit, beta, own, gains[link], step_ratios[link]))
            scales[link] = circuit.scale_of(alpha)
            beta = circuit.multiply(alpha, scales[link])
        factors[outline.parents[node]].append(beta)
    function = Function(circuit, result, np.append(scales, constant_terms))
    return _TreeCircuit(function, above, np.array(descent[1:], int), entry)


def _product(circuit: Circuit, factors: list[np.ndarray]) -> np.ndarray:
    """Add gates that multiply several polynomials, and return the wires of their product.

    The shortest are multiplied first, so that many gates are independent and fit in one step of the
    loop.
    """
    while len(factors) > 1:
        first, second, *others = sorted(factors, key=len)
        factors = [*others, circuit.convolve(first, second)]
    return factors[0]


def _moments(
    circuit: Circuit, own: np.ndarray, is_power: bool, step_ratio: int, count: int
) -> np.ndarray:
    """Add gates for psi's first ``count`` derivatives, and return their wires.

    Derivative k is divided by |psi'| rate^(k - 1). ``own`` has the wire of the slope's exponent if
    ``is_power``, and otherwise those of its coefficients after the first.
    """
    if not is_power:
        return circuit.multiply(
            np.append(ONE, own)[:count], circuit.running_product(step_ratio, np.arange(1, count))
        )
    moments, factors = [ONE], np.append(circuit.multiply(own, step_ratio), step_ratio)
    for k in range(count - 1):  # the rising factorial of the exponent
        moments.append(circuit.add(0, [1, k], moments[-1], factors)[0])
    return np.array(moments)


def _cross_power(
    circuit: Circuit, beta: np.ndarray, exponent: np.ndarray, gain: int, step_ratio: int
) -> np.ndarray:
    """Add gates that take beta across a link whose slope is a power, and return alpha[1:].

    They follow the recurrence of the Bell table in ``bell``, with the gain and the step ratio
    included:

        s[j + 1, k] = gain s[j, k - 1] + (j - k + exponent k) step_ratio s[j, k]
    """
    degree = len(beta) - 1
    table, factors = (
        np.full((degree + 1, degree + 1), ZERO),
        [gain, step_ratio, *circuit.multiply(exponent, step_ratio)],
    )
    table[1, 1] = ONE
    for j in range(1, degree):
        k = np.arange(1, j + 2)
        weights, entries = [np.ones_like(k), j - k, k], table[j, [k - 1, k, k]]
        table[j + 1, k] = circuit.add(k - 1, weights, entries, np.array(factors)[:, None])
    return circuit.add(np.arange(degree), 1.0, beta[:, None], table[:, 1:])


def _cross_series(
    circuit: Circuit, beta: np.ndarray, coefficients: np.ndarray, gain: int, step_ratio: int
) -> np.ndarray:
    """Add gates that take beta across a link whose slope is any series, and return alpha[1:].

    They follow the power projection in ``bell``: each residue is a correlation of the one before,
    and alpha[k] is the constant term of residue k.
    """
    degree = len(beta) - 1
    unit, k = factorial_scale(degree), np.arange(1, degree + 1)
    powers = circuit.running_product(step_ratio, np.full(degree - 1, unit))
    increments = circuit.multiply(np.append(ONE, coefficients)[:degree], powers, 1 / k)
    residue = circuit.correlate(increments, beta[1:], unit * np.cumprod(k / unit))
    alpha, increments = [residue[0]], circuit.multiply(increments, gain)
    for order in range(2, degree + 1):
        residue = circuit.correlate(increments, residue[1:], unit / order)
        alpha.append(residue[0])
    return np.array(alpha)
