"""Draws by inverting one conditional distribution after another, for any generator and any row."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.censoring.boxes import Boxes
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.shapes import CellValues
from numpyro_nac.likelihood.copula import leaf_arguments, log_argument_derivative
from numpyro_nac.numerics.logspace import log_add
from numpyro_nac.numerics.solve import Search, halley_slope
from numpyro_nac.sampling.arrivals import log_exponentials
from numpyro_nac.sampling.two_sided import draw_two_sided, first_pending, of_cell
from numpyro_nac.tree import Tree


def draw(
    key: Array,
    tree: Tree,
    generators: NodeGenerators,
    boxes: Boxes,
    most: int,
) -> CellValues:
    """log t for every cell, given boxes that have at most ``most`` two-sided cells a row."""
    noise = log_exponentials(key, boxes.log_t.shape)
    if most:  # these go first, so that the others need no corners
        boxes = draw_two_sided(tree, generators, boxes, noise, most)
    return _draw_one_sided(tree, generators, boxes, noise)


class _Progress(NamedTuple):
    """Of each row through its one-sided cells."""

    log_t: Array
    observed: Array
    is_new: Array
    """Whether the row has just come to its first pending cell."""
    whole: Array
    """The row's log mass with that cell at its bound."""
    log_rate: Array
    """The log of the cell's hazard rate there; not finite if it has none."""
    search: Search
    """For the cell's log distance from its bound."""


@jax.jit
def _draw_one_sided(
    tree: Tree, generators: NodeGenerators, boxes: Boxes, noise: CellValues
) -> CellValues:
    """Each row goes at its own pace, so that one long search does not hold up the others."""
    eps, nodes = float(jnp.finfo(noise.dtype).eps), jnp.array(tree.column_nodes)
    marginal_draws, _ = leaf_arguments(tree, generators, noise)

    def advance(progress: _Progress) -> _Progress:
        log_t, observed, is_new, whole, log_rate, search = progress
        cell = first_pending(~observed)
        log_e, bound = of_cell(noise, cell), of_cell(log_t, cell)

        def moved_by(distance: Array) -> Array:
            return jnp.where(cell, log_add(bound, distance)[:, None], log_t)

        distance = jnp.where(is_new, -jnp.inf, search.x)
        beyond, density = log_argument_derivative(
            tree, generators, moved_by(distance), jnp.stack([observed, observed | cell])
        )
        is_sibling = nodes == of_cell(nodes, cell)[:, None]
        is_empty = ~(is_sibling & (log_t > -jnp.inf)).any(axis=-1)  # its rate may be infinite
        whole = jnp.where(is_new, beyond, whole)
        log_rate = jnp.where(is_new, jnp.where(is_empty, jnp.nan, density - beyond), log_rate)

        # The log of the conditional hazard up to that distance must be log E.
        log_hazard = jnp.log(jnp.maximum(whole - beyond, 0.0))
        # The hazard is a difference of two log masses, so it has their rounding, with a margin.
        rounding = 32 * eps * (1 + jnp.abs(whole))
        is_close = jnp.abs(whole - beyond - jnp.exp(log_e)) < rounding
        value = jnp.where(is_close, 0.0, log_hazard - log_e)
        slope = jnp.exp(distance + density - beyond - log_hazard)
        # Between logs this large the slope is noise, and a steep one would pass for convergence.
        slope = jnp.where(eps * jnp.abs(beyond) < 0.01, slope, jnp.nan)
        slope = _halley_gamma_slope(value, slope, density - beyond - log_rate)
        # A Newton step of eps^0.4 leaves about eps^0.8, and a miss of eps^0.6 counts as 0. Both
        # stop short of full precision, which a difference of log masses does not have.
        last_newton = jnp.where(jnp.abs(value) <= eps**0.4, eps**0.4, -1.0)
        search, is_done = search.advance(value, slope, eps**0.6, last_newton)

        # A new search starts as if the hazard kept its rate. With no rate, it starts from a
        # marginal draw, or from a distance that a far bound does not swallow.
        fallback = jnp.maximum(jnp.nan_to_num(of_cell(marginal_draws, cell)), bound - 5)
        begun = Search.begin(jnp.where(jnp.isfinite(log_rate), log_e - log_rate, fallback))
        search = jax.tree.map(partial(jnp.where, is_new), begun, search)

        # The row is impossible, or its log mass is so large that any distance would seem close.
        is_lost = ~(rounding < 0.1)
        is_done = is_lost | is_done & ~is_new
        found = moved_by(jnp.where(is_lost, jnp.nan, search.x))
        is_drawn = cell & is_done[:, None]
        log_t = jnp.where(is_drawn, found, log_t)
        return _Progress(log_t, observed | is_drawn, is_done, whole, log_rate, search)

    zeros = jnp.zeros_like(noise[:, 0])
    first = _Progress(boxes.log_t, boxes.observed, zeros == 0, zeros, zeros, Search.begin(zeros))
    return lax.while_loop(lambda progress: ~progress.observed.all(), advance, first).log_t


def _halley_gamma_slope(value: Array, slope: Array, log_decay: Array) -> Array:
    """The slope that makes Newton's step Halley's, were the cell's frailty a gamma variable.

    Then the hazard is k log(1 + y), its rate has decayed by 1 / (1 + y), and its log has the second
    derivative slope * (decay - slope) in the log distance. A rate that has grown has no frailty.
    """
    corrected = halley_slope(value, slope, jnp.exp(log_decay) - slope)
    return jnp.where(log_decay <= 0, corrected, slope)
