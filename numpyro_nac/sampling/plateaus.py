"""Redraw cells whose bounds span several values, but are too close in u to tell them apart.

An example is an interval far out on the plateau of a cure model, or among the small counts of a
zero-inflated margin with a large mean. The copula's density is constant across such a cell, so the
margin alone can place the draw.
"""

import jax.numpy as jnp
from jax import Array, lax

from numpyro_nac.censoring.boxes import Boxes
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.inspection import interior_point
from numpyro_nac.sampling.arrivals import log_exponentials


@eager_jit()
def redraw(
    margins: Margins, key: Array, boxes: Boxes, ends: tuple[Array, Array], draws: Array
) -> Array:
    """Return ``draws``, with each cell that is too narrow in t drawn again from its margin alone.

    ``ends`` has the cells' lower and upper bounds on the data's scale. The new draw comes from
    bisection on the margin's own mass between them.
    """
    info, (lower, upper) = jnp.finfo(draws.dtype), ends
    # At this relative width, the error of ignoring the copula meets that of rounding in t.
    is_flat = boxes.two_sided & (boxes.log_width - boxes.log_t < jnp.log(info.eps) / 2)
    is_flat &= jnp.isfinite(upper - lower) & (upper - lower > margins.are_discrete)
    inside = interior_point(*margins.bounds())
    start, stop = (jnp.where(is_flat, end, inside) + jnp.zeros_like(draws) for end in ends)
    log_mass, error = margins.log_mass(start, stop, True)
    is_flat &= error < info.eps**0.5
    target = log_mass - jnp.exp(log_exponentials(key, draws.shape))

    def halve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Keep the half of each bracket in which the margin's mass reaches the target."""
        low, high, steps = state
        middle = low / 2 + high / 2
        found, error = margins.log_mass(start, middle, True)
        is_empty = (error == jnp.inf) | (margins.are_discrete & (middle < start + 1))
        is_past = ~is_empty & (found >= target)
        return jnp.where(is_past, low, middle), jnp.where(is_past, middle, high), steps + 1

    first = start, stop, jnp.zeros((), int)
    found = lax.while_loop(lambda s: is_flat.any() & (s[2] < info.bits), halve, first)[1]
    return jnp.where(is_flat, jnp.where(margins.are_discrete, jnp.floor(found), found), draws)
