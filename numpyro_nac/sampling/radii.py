"""Draw exactly from a tree of any generators, with one numerical search for each node.

The t of n exchangeable columns are a *radius* R times a uniform point of the simplex. R exceeds x
with the probability p_0 + ... + p_(n-1), where p_k = [z^k] psi(x - x z). This is the inverse
Williamson transform, and the R package copula gives the same formula under ``pacR``.

The root's radius is divided up as if all the columns were its own. A child's n columns then get a
*total* G, which is a Gamma(n) variable over the parent's frailty V. The mean of
(1 - h(t) / G)_+^(n - 1) is exp(-V h(t)), the child's generator given V. So that power serves as the
child's psi, from which its own radius is drawn.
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
    """Return whether to sample this tree by its radii, which depends only on its number of columns.

    A pair gains nothing over inversion, and the series of a root past ``MOST_DEGREE`` is out of
    range.
    """
    return 2 < tree.dim <= MOST_DEGREE


@partial(jax.jit, static_argnums=3)
def draw(key: Array, tree: Tree, generators: NodeGenerators, num_rows: int) -> Array:
    """Draw log t for every cell, as (rows, columns). A draw that has lost its digits is NaN.

    ``generators`` has one batch axis, of length 1 or ``num_rows``.
    """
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
    """Return log t for one block of rows, as (columns, rows), by drawing radii from the root down.

    ``for_columns`` and ``for_nodes`` are the logs of standard exponentials. A node's gives its
    radius. A column's gives its place in every simplex above it, which is valid because ratios of
    gamma variables are independent of their totals.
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


class _RadiusLaw(NamedTuple):
    """The distribution of a node's radius R, evaluated at one x."""

    survival: Array
    """The probability that R exceeds x."""
    density: Array
    """The density of log R, which is n p_n."""
    overshoot: Array
    """log(h(x) / G). The radius has its largest value, and a point mass, where this is 0."""
    elasticity: Array
    """The derivative of ``overshoot`` in log x."""


def _root_law(size: int, generator: Generator, log_x: Array) -> _RadiusLaw:
    """Evaluate at x the distribution of the radius of a root with ``size`` columns."""
    log_psi, slopes = generator.expand_root(log_x, size - 1)
    terms = jnp.where(log_psi == -jnp.inf, 0.0, _terms(slopes, log_x, size, 0.0))
    survival, never = jnp.exp(log_psi) + terms[:-1].sum(axis=0), jnp.full_like(log_x, -jnp.inf)
    return _RadiusLaw(survival, size * terms[-1], never, jnp.ones_like(log_x))


def _child_law(
    sizes: np.ndarray, log_total: NodeValues, parent: Generator, child: Generator, log_x: NodeValues
) -> _RadiusLaw:
    """Evaluate at x the distribution of child nodes' radii, given the totals G from their parents.

    ``sizes`` has each child's number of columns.
    """
    degree, size = int(sizes.max()), sizes[:, None].astype(log_x.dtype)
    log_h, slopes = edges.expand_edge(parent, child, log_x, degree - 1)
    # Past the radius' largest value, h stands in for G, which keeps the survival function
    # continuous.
    k, log_unit = degrees(degree + 1, log_x), jnp.maximum(log_h, log_total)
    terms = _terms(slopes, log_x, degree, log_unit)
    base = jnp.concatenate([-jnp.expm1(log_h - log_unit)[None], terms])
    chances = _power(jnp.where(k <= size, base, 0.0), sizes[:, None] - 1)
    survival, last = (jnp.where(chosen, chances, 0.0).sum(0) for chosen in (k < size, k == size))
    return _RadiusLaw(
        survival, size * last, log_h - log_total, terms[0] * jnp.exp(log_unit - log_h)
    )


def _terms(slopes: Slopes, log_x: Array, size: int, log_unit: Array | float) -> Array:
    """Return x^k |f^(k)(x)| / (k! unit) for k from 1 to ``size``, given the slopes that compose f.

    For f = psi and a unit of 1, these are the probabilities p_k.
    """
    log_slope, log_step, coefficients = compose(slopes, size - 1)
    k = degrees(size, log_x)
    log_scales = log_slope + log_x - log_unit + k * (log_x - log_step)
    return jnp.sign(coefficients) * jnp.exp(jnp.log(jnp.abs(coefficients)) + log_scales) / (k + 1)


def _power(base: Array, exponents: np.ndarray) -> Array:
    """Raise each node's series to that node's integer exponent, by repeated squaring.

    The coefficients are probabilities, so they need no scaling.
    """
    one = pad(jnp.ones_like(base[:1]), 0, len(base) - 1)

    def square(power: Array, is_odd: Array) -> tuple[Array, None]:
        return series.multiply(series.multiply(power, power), jnp.where(is_odd, base, one)), None

    places = np.arange(int(exponents.max()).bit_length())[::-1].reshape(-1, 1, 1)
    return lax.scan(square, one, (exponents >> places) % 2 == 1)[0]


def _search(
    law: Callable[..., _RadiusLaw],
    generators: list[Generator],
    log_e: NodeValues,
    start: NodeValues,
) -> NodeValues:
    """Draw a log radius by inversion: find the x at which its cumulative hazard is exp(log_e).

    ``law(*generators, log_x)`` evaluates the radius' distribution. If the radius reaches its
    largest value first, that is the draw. The result is NaN if rounding error may have moved it.
    """
    eps, drift, e = float(jnp.finfo(start.dtype).eps), most_drift(start), jnp.exp(log_e)

    def value_and_slope(log_x: Array) -> tuple[Array, Array]:
        """Return an increasing function of log x that is 0 at the draw, and its slope."""
        survival, density, overshoot, elasticity = law(*generators, log_x)
        hazard = -jnp.log(jnp.clip(survival, 0.0, 1.0))
        # The survival is a sum of probabilities, so a small hazard is known only to some eps.
        miss = jnp.where(jnp.abs(hazard - e) < 32 * eps, 0.0, jnp.log(hazard) - log_e)
        ends_first = overshoot > miss
        slope = jnp.where(ends_first, elasticity, density / (survival * hazard))
        return jnp.maximum(miss, overshoot), slope

    log_x = find_zero(value_and_slope, start)

    # A run with added noise must put the draw in the same place, to within the tolerated drift in x
    # or in the hazard.
    step = drift * jnp.maximum(jnp.abs(log_x), 1.0)
    noisy = [generator.with_noise() for generator in generators]
    found = lax.map(lambda x: law(*noisy, x), jnp.stack([log_x - step, log_x + step]))
    before, after = jnp.maximum(-jnp.log(jnp.maximum(found.survival, 0.0)) - e, found.overshoot)
    return jnp.where((before < drift) & (after > -drift), log_x, jnp.nan)
