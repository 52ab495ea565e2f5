"""The edge h between any two generators, from their hazards L = -log psi: L_parent o h = L_child.

The same equation in psi would divide by a series that falls as e^-t, and lose a bit with every
order. The hazards are concave and nearly linear there, so dividing by them is stable.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators import custom as formula
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.protocol import Expansion
from numpyro_nac.kernel.composition import compose, solve_inner
from numpyro_nac.kernel.polynomial import pad, times
from numpyro_nac.kernel.series import Series
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.numerics.rounding import add_noise


def expand_general_edge(parent: Generator, child: Generator, log_t: Array, order: int) -> Expansion:
    """h at t, with its slope to the given order."""
    log_hazard = child.expand_hazard(log_t, 0)[0]
    log_h, _ = parent.invert_level(
        Level.from_loglog(add_noise(log_hazard) if child.is_noisy else log_hazard)
    )
    if not _are_one_formula(parent, child):
        outer, composite = _hazard_slope(parent, log_h, order), _hazard_slope(child, log_t, order)
        return log_h, (solve_inner(outer, composite),)
    # Both ends go through the formula together, so that it is compiled once.
    both = _hazard_slope(_stack(parent, child, log_t.shape), jnp.stack([log_h, log_t]), order)
    slope = solve_inner(*(Series(both[0][end], both[1][end], both[2][:, end]) for end in (0, 1)))
    return log_h, (_across_small_gaps(parent, child, log_t, log_h, slope) if order else slope,)


def _stack(parent: Generator, child: Generator, shape: tuple[int, ...]) -> Generator:
    ends = (generator.broadcast_to(shape) for generator in (parent, child))
    return jax.tree.map(lambda *parameters: jnp.stack(parameters), *ends)


def _hazard_slope(generator: Generator, log_t: Array, order: int) -> Series:
    _, slopes = generator.expand_hazard(log_t, order)
    if not slopes:  # independence
        return Series(jnp.zeros_like(log_t), log_t, pad(jnp.ones_like(log_t)[None], 0, order))
    log_slope, log_step, terms = compose(slopes, order)
    if generator.is_noisy:
        return Series(add_noise(log_slope), log_step, pad(add_noise(terms[1:]), 1, 0, 1.0))
    return Series(log_slope, log_step, terms)


def _are_one_formula(parent: Generator, child: Generator) -> bool:
    """Whether both are the same formula, and differ only in their parameters' values."""
    ends: list[object] = [
        (jax.tree.structure(g), *map(np.shape, jax.tree.leaves(g))) for g in (parent, child)
    ]
    return not child.is_exact and ends[0] == ends[1]


def _across_small_gaps(
    parent: Generator, child: Generator, log_t: Array, log_h: Array, slope: Series
) -> Series:
    """``slope``, found anew where the parameters are so near that the subtraction leaves noise.

    The higher terms of h are of the size of the gap, and yet they can outweigh all the rest.
    """
    eps, order = float(jnp.finfo(log_t.dtype).eps), len(slope.coefficients) - 1
    # At eps^(1/3), the subtraction's error eps / gap equals the expansion's, gap^2. Below eps^0.6
    # the subtraction has under half its digits, so the expansion is taken without a check.
    is_near, is_nearest = (_are_within(parent, child, eps**power) for power in (1 / 3, 0.6))

    def by_expansion() -> Series:
        def narrow(above: Array, below: Array) -> Array:
            is_kept = jnp.expand_dims(is_near, range(is_near.ndim, above.ndim))
            return jnp.where(is_kept, below - above, 0.0)

        gap = jax.tree.map(narrow, parent, child)
        middle = jax.tree.map(lambda below, width: below - width / 2, child, gap)
        shift, terms = formula.expand_small_gap(middle, gap, log_t, slope.log_step, order)
        # Near an end of its range, a parameter may act faster than its size suggests. So both ways
        # must agree on h / t, to a little under the largest gap^2, which is eps^(2/3).
        miss = shift * jnp.exp(slope.log_step - log_t) - jnp.expm1(log_h - log_t)
        is_used = is_nearest | is_near & (jnp.abs(miss) < eps**0.7)
        return Series(
            jnp.where(is_used, jnp.log(terms[0]), slope.log_value),
            slope.log_step,
            jnp.where(is_used, times(1 / terms[0], terms), slope.coefficients),
        )

    return lax.cond(is_near.any(), by_expansion, lambda: slope)


def _are_within(parent: Generator, child: Generator, tolerance: float) -> Array:
    is_within = jnp.ones(child.batch_shape, bool)
    for name, constraint in child.arg_constraints.items():
        above, below = getattr(parent, name), getattr(child, name)
        is_close = jnp.abs(below - above) <= tolerance * jnp.abs(below)
        is_within &= is_close.all(axis=tuple(range(-constraint.event_dim, 0)))
    return is_within
