"""Draw a row one cell at a time, by inverting each cell's distribution given those before it.

This works for any generator and any censoring, so all conditional draws use it. A cell is *pending*
until it is observed or drawn. A *one-sided* cell is known only to have a t beyond some bound, which
is 0 if nothing is known. ``two_sided`` draws the cells that have two bounds.
"""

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
    most_two_sided: int,
) -> CellValues:
    """Return log t for every cell, with each one that is not observed drawn within its bounds.

    No row of ``boxes`` may have more than ``most_two_sided`` two-sided cells.
    """
    noise = log_exponentials(key, boxes.log_t.shape)
    if most_two_sided:  # these go first, so that the others need no corners
        boxes = draw_two_sided(tree, generators, boxes, noise, most_two_sided)
    return _draw_one_sided(tree, generators, boxes, noise)


class _Progress(NamedTuple):
    """The state of the loop that draws one-sided cells, for each row."""

    log_t: Array
    observed: Array
    is_new: Array
    """Whether the row has just come to its first pending cell."""
    log_mass: Array
    """The row's log mass with the pending cell at its bound."""
    log_rate: Array
    """The log of that cell's hazard rate at its bound; not finite if it has none."""
    search: Search
    """The search for the log of that cell's distance from its bound."""


@jax.jit
def _draw_one_sided(
    tree: Tree, generators: NodeGenerators, boxes: Boxes, noise: CellValues
) -> CellValues:
    """Return log t for every cell, drawing the pending ones in rows that have no two-sided cell.

    Each is placed where its conditional cumulative hazard equals exp(noise). Every row moves on to
    its next cell as soon as its own search ends, so that one long search does not hold up the
    others.
    """
    eps, nodes = float(jnp.finfo(noise.dtype).eps), jnp.array(tree.column_nodes)
    marginal_draws, _ = leaf_arguments(tree, generators, noise)

    def advance(progress: _Progress) -> _Progress:
        """Evaluate the likelihood, and use it to begin, continue or finish each row's search."""
        log_t, observed, is_new, log_mass, log_rate, search = progress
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
        log_mass = jnp.where(is_new, beyond, log_mass)
        log_rate = jnp.where(is_new, jnp.where(is_empty, jnp.nan, density - beyond), log_rate)

        # The log of the conditional hazard up to that distance must be log E.
        log_hazard = jnp.log(jnp.maximum(log_mass - beyond, 0.0))
        # The hazard is a difference of two log masses, so it has their rounding, with a margin.
        rounding = 32 * eps * (1 + jnp.abs(log_mass))
        is_close = jnp.abs(log_mass - beyond - jnp.exp(log_e)) < rounding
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
        return _Progress(log_t, observed | is_drawn, is_done, log_mass, log_rate, search)

    zeros = jnp.zeros_like(noise[:, 0])
    first = _Progress(boxes.log_t, boxes.observed, zeros == 0, zeros, zeros, Search.begin(zeros))
    return lax.while_loop(lambda progress: ~progress.observed.all(), advance, first).log_t


def _halley_gamma_slope(value: Array, slope: Array, log_decay: Array) -> Array:
    """Adjust a Newton slope so that the step is Halley's, as if the cell's frailty were gamma.

    That gives a curvature without another derivative of the likelihood. Under a gamma frailty the
    cumulative hazard is k log(1 + y), its rate has decayed by 1 / (1 + y), and its log has the
    second derivative slope * (decay - slope) in the log distance. No frailty gives a rate that has
    grown, so then the slope is left as it is.
    """
    corrected = halley_slope(value, slope, jnp.exp(log_decay) - slope)
    return jnp.where(log_decay <= 0, corrected, slope)
