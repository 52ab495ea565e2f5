"""The series of the edge h between any two generators, for pairs that have no closed form.

With the hazards L = -log psi, the edge solves L_parent(h(t)) = L_child(t), and its series follows
term by term. The same equation in psi would divide by a series that falls as e^-t, and lose a bit
with every order. The hazards are concave and nearly linear there, so dividing by them is stable.

The *gap* of an edge within one family is the child's parameters minus the parent's. When the gap is
small, h is nearly the identity and needs a method of its own.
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
    """Return log h(t) and the series of h' up to x^order, from the two generators' hazards."""
    log_hazard = child.expand_hazard(log_t, 0)[0]
    log_h, _ = parent.invert_level(
        Level.from_loglog(add_noise(log_hazard) if child.is_noisy else log_hazard)
    )
    if not _are_one_formula(parent, child):
        outer, composite = _hazard_slope(parent, log_h, order), _hazard_slope(child, log_t, order)
        return log_h, (solve_inner(outer, composite),)
    # Parent and child go through the formula as one batch, so that it is compiled only once.
    both = _hazard_slope(_stack(parent, child, log_t.shape), jnp.stack([log_h, log_t]), order)
    slope = solve_inner(*(Series(both[0][end], both[1][end], both[2][:, end]) for end in (0, 1)))
    return log_h, (_across_small_gaps(parent, child, log_t, log_h, slope) if order else slope,)


def _stack(parent: Generator, child: Generator, shape: tuple[int, ...]) -> Generator:
    """Join a parent and a child of one family into one generator, along a new first axis."""
    ends = (generator.broadcast_to(shape) for generator in (parent, child))
    return jax.tree.map(lambda *parameters: jnp.stack(parameters), *ends)


def _hazard_slope(generator: Generator, log_t: Array, order: int) -> Series:
    """Return the derivative of a generator's hazard as a single series in t - x.

    If the generator is a noisy copy, noise is added to the terms. It shows how far their rounding
    would move the solution for h.
    """
    _, slopes = generator.expand_hazard(log_t, order)
    # Under independence the hazard is t itself, whose derivative is 1.
    if not slopes:
        return Series(jnp.zeros_like(log_t), log_t, pad(jnp.ones_like(log_t)[None], 0, order))
    log_slope, log_step, terms = compose(slopes, order)
    if generator.is_noisy:
        return Series(add_noise(log_slope), log_step, pad(add_noise(terms[1:]), 1, 0, 1.0))
    return Series(log_slope, log_step, terms)


def _are_one_formula(parent: Generator, child: Generator) -> bool:
    """Return whether both are the same user's formula, and differ only in parameter values."""
    ends: list[object] = [
        (jax.tree.structure(g), *map(np.shape, jax.tree.leaves(g))) for g in (parent, child)
    ]
    return not child.is_exact and ends[0] == ends[1]


def _across_small_gaps(
    parent: Generator, child: Generator, log_t: Array, log_h: Array, slope: Series
) -> Series:
    """Correct the series of h' where the child's parameters are nearly equal to the parent's.

    ``slope`` was found by subtracting the terms of two nearly equal hazards. The higher terms of h
    are only of the size of the gap, so rounding swamps them, and yet they can dominate the
    likelihood. Where the gap is small, this returns terms from an expansion in the gap instead.
    Elsewhere it returns ``slope`` as it is.
    """
    eps, order = float(jnp.finfo(log_t.dtype).eps), len(slope.coefficients) - 1
    # The subtraction has a relative error of eps / gap, and the expansion one of gap^2. They are
    # equal at a gap of eps^(1/3). Below eps^0.6 the subtraction has under half its digits, so the
    # expansion is then used without a check against it.
    is_near, is_nearest = (_are_within(parent, child, eps**power) for power in (1 / 3, 0.6))

    def by_expansion() -> Series:
        """Return ``slope`` with the expansion in the gap substituted wherever it is better."""

        def narrow(above: Array, below: Array) -> Array:
            """Return one parameter's gap where the edge's gap is small, and 0 elsewhere."""
            is_kept = jnp.expand_dims(is_near, range(is_near.ndim, above.ndim))
            return jnp.where(is_kept, below - above, 0.0)

        gap = jax.tree.map(narrow, parent, child)
        middle = jax.tree.map(lambda below, width: below - width / 2, child, gap)
        shift, terms = formula.expand_small_gap(middle, gap, log_t, slope.log_step, order)
        # Near an end of its range, a small change in a parameter may have a large effect. So the
        # two methods must agree on h / t, to a little under the largest gap^2, which is eps^(2/3).
        miss = shift * jnp.exp(slope.log_step - log_t) - jnp.expm1(log_h - log_t)
        is_used = is_nearest | is_near & (jnp.abs(miss) < eps**0.7)
        return Series(
            jnp.where(is_used, jnp.log(terms[0]), slope.log_value),
            slope.log_step,
            jnp.where(is_used, times(1 / terms[0], terms), slope.coefficients),
        )

    return lax.cond(is_near.any(), by_expansion, lambda: slope)


def _are_within(parent: Generator, child: Generator, tolerance: float) -> Array:
    """Return, for each edge, whether all parameters agree to this relative tolerance."""
    is_within = jnp.ones(child.batch_shape, bool)
    for name, constraint in child.arg_constraints.items():
        above, below = getattr(parent, name), getattr(child, name)
        is_close = jnp.abs(below - above) <= tolerance * jnp.abs(below)
        is_within &= is_close.all(axis=tuple(range(-constraint.event_dim, 0)))
    return is_within
