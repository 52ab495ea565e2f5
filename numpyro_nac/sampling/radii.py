"""Exact draws for any generator, with one search for each node.

The t of n exchangeable columns are a radius R times a uniform point of the simplex. R exceeds x
with the probability p_0 + ... + p_(n-1), where p_k = [z^k] psi(x - x z): the inverse Williamson
transform. The R package copula gives the same formula under ``pacR``.

The root's radius is shared out as if all columns were its own. A child's n columns get the total
G, which is a Gamma(n) variable over the parent's frailty V. The mean of (1 - h(t) / G)_+^(n - 1)
is then exp(-V h(t)), the child's generator given V. So that power serves as the child's psi.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators import edges
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel import series
from numpyro_nac.kernel.composition import compose
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.kernel.layout import Outline, Segments, Stack, plan
from numpyro_nac.kernel.polynomial import degrees, pad
from numpyro_nac.kernel.row_blocks import in_blocks
from numpyro_nac.kernel.series import Slopes
from numpyro_nac.kernel.shapes import LeafValues, NodeValues
from numpyro_nac.numerics.rounding import most_drift
from numpyro_nac.numerics.solve import find_zero
from numpyro_nac.sampling.arrivals import log_exponentials
from numpyro_nac.tree import Tree


def can_draw(tree: Tree) -> bool:
    """A pair gains nothing over inversion, and a wider root's series is out of range."""
    return 2 < tree.dim <= MOST_DEGREE


@partial(jax.jit, static_argnums=3)
def draw(key: Array, tree: Tree, generators: NodeGenerators, num_rows: int) -> Array:
    """log t, as (rows, columns); NaN where digits were lost. ``generators`` has one batch axis."""
    root = plan(Outline.of(tree.parents, tree.column_nodes), generators.group_of)

    def block(noise: Array, own: NodeGenerators) -> Array:
        return _draw_block(tree, root, own.by_node(), *jnp.split(noise, [tree.dim])).T

    entries = sum(len(stack.nodes) * (stack.degree + 1) ** 2 for stack in root.walk())
    noise = log_exponentials(key, (num_rows, tree.dim + tree.num_nodes))
    # A block's series products have at most about 2^21 entries, which bounds its memory.
    return in_blocks(block, int(np.clip(2**21 // entries, 1, 128)), (noise, generators))


def _draw_block(
    tree: Tree,
    root: Stack,
    generators: NodeGenerators,
    for_columns: LeafValues,
    for_nodes: NodeValues,
) -> LeafValues:
    """The noise is log E, with the rows last.

    One E a column serves every simplex above it, since ratios of gammas are independent of totals.
    """
    parents, owners = np.array(tree.parents), np.array(tree.column_nodes)
    _, *stacks = root.walk()
    totals = Segments(owners, tree.num_nodes).sum(jnp.exp(for_columns))
    for stack in reversed(stacks):
        totals = totals.at[parents[stack.nodes]].add(totals[stack.nodes])
    log_totals = jnp.log(totals)

    at_root = partial(_root_law, tree.dim)
    log_radius = _search(at_root, [generators.pick(root.nodes)], for_nodes[:1], 0 * for_nodes[:1])
    log_scales = jnp.broadcast_to(log_radius - log_totals[:1], totals.shape)  # R over the total
    for stack in stacks:
        nodes, above = stack.nodes, parents[stack.nodes]
        log_total, ends = log_scales[above] + log_totals[nodes], [above, nodes]
        law = partial(_child_law, stack.sizes, log_total)
        log_radius = _search(law, list(map(generators.pick, ends)), for_nodes[nodes], log_total)
        log_scales = log_scales.at[nodes].set(log_radius - log_totals[nodes])
    return log_scales[owners] + for_columns


class _Law(NamedTuple):
    """Of a radius, at one x."""

    survival: Array
    density: Array
    """In log x. It is n p_n."""
    overshoot: Array
    """log(h(x) / G). The radius ends, with an atom, where this is 0."""
    elasticity: Array
    """The overshoot's slope in log x."""


def _root_law(size: int, generator: Generator, log_x: Array) -> _Law:
    log_psi, slopes = generator.expand_root(log_x, size - 1)
    terms = jnp.where(log_psi == -jnp.inf, 0.0, _terms(slopes, log_x, size, 0.0))
    survival, never = jnp.exp(log_psi) + terms[:-1].sum(axis=0), jnp.full_like(log_x, -jnp.inf)
    return _Law(survival, size * terms[-1], never, jnp.ones_like(log_x))


def _child_law(
    sizes: np.ndarray, log_total: NodeValues, parent: Generator, child: Generator, log_x: NodeValues
) -> _Law:
    degree, size = int(sizes.max()), sizes[:, None].astype(log_x.dtype)
    log_h, slopes = edges.expand_edge(parent, child, log_x, degree - 1)
    # Past the end h stands in for G, which keeps the survival continuous.
    k, log_unit = degrees(degree + 1, log_x), jnp.maximum(log_h, log_total)
    terms = _terms(slopes, log_x, degree, log_unit)
    base = jnp.concatenate([-jnp.expm1(log_h - log_unit)[None], terms])
    chances = _power(jnp.where(k <= size, base, 0.0), sizes[:, None] - 1)
    survival, last = (jnp.where(chosen, chances, 0.0).sum(0) for chosen in (k < size, k == size))
    return _Law(survival, size * last, log_h - log_total, terms[0] * jnp.exp(log_unit - log_h))


def _terms(slopes: Slopes, log_x: Array, size: int, log_unit: Array | float) -> Array:
    """x^k |f^(k)(x)| / k! over the unit, for k from 1 to ``size``."""
    log_slope, log_step, coefficients = compose(slopes, size - 1)
    k = degrees(size, log_x)
    log_scales = log_slope + log_x - log_unit + k * (log_x - log_step)
    return jnp.sign(coefficients) * jnp.exp(jnp.log(jnp.abs(coefficients)) + log_scales) / (k + 1)


def _power(base: Array, exponents: np.ndarray) -> Array:
    """A series to whole powers, by repeated squaring. Its terms are probabilities."""
    one = pad(jnp.ones_like(base[:1]), 0, len(base) - 1)

    def square(power: Array, is_odd: Array) -> tuple[Array, None]:
        return series.multiply(series.multiply(power, power), jnp.where(is_odd, base, one)), None

    places = np.arange(int(exponents.max()).bit_length())[::-1].reshape(-1, 1, 1)
    return lax.scan(square, one, (exponents >> places) % 2 == 1)[0]


def _search(
    law: Callable[..., _Law], generators: list[Generator], log_e: NodeValues, start: NodeValues
) -> NodeValues:
    """The log x at which the radius has the cumulative hazard E, or else ends."""
    eps, drift, e = float(jnp.finfo(start.dtype).eps), most_drift(start), jnp.exp(log_e)

    def value_and_slope(log_x: Array) -> tuple[Array, Array]:
        survival, density, overshoot, elasticity = law(*generators, log_x)
        hazard = -jnp.log(jnp.clip(survival, 0.0, 1.0))
        # The survival is a sum of probabilities, so a small hazard is known only to some eps.
        miss = jnp.where(jnp.abs(hazard - e) < 32 * eps, 0.0, jnp.log(hazard) - log_e)
        ends_first = overshoot > miss
        slope = jnp.where(ends_first, elasticity, density / (survival * hazard))
        return jnp.maximum(miss, overshoot), slope

    log_x = find_zero(value_and_slope, start)

    # A roughened run must put the draw in the same place, to within a drift in x or in the hazard.
    step = drift * jnp.maximum(jnp.abs(log_x), 1.0)
    rough = [generator.with_noise() for generator in generators]
    found = lax.map(lambda x: law(*rough, x), jnp.stack([log_x - step, log_x + step]))
    before, after = jnp.maximum(-jnp.log(jnp.maximum(found.survival, 0.0)) - e, found.overshoot)
    return jnp.where((before < drift) & (after > -drift), log_x, jnp.nan)
