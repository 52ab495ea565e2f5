"""Levels, densities, quantiles and probabilities of one margin, which may have point masses.

These functions take any margin, and choose between the continuous and the discrete code. The copula
sees a point mass, or *atom*, as a range. A discrete margin's value k is the range (k - 1, k]. The
mass that a ``Cure`` puts at inf is the range (``largest_time()``, inf], which holds no other float.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import Distribution

from numpyro_nac.margins import inspection, quantiles, tails
from numpyro_nac.margins.discrete import reading
from numpyro_nac.margins.discrete.laws import Law, loglog_of
from numpyro_nac.margins.discrete.reading import is_discrete, law_of
from numpyro_nac.margins.hazard_protocol import has_hazards
from numpyro_nac.margins.inherited import nan_if_stale
from numpyro_nac.margins.inspection import End
from numpyro_nac.margins.sides import complement_unless
from numpyro_nac.margins.times import cured
from numpyro_nac.numerics.logspace import Level


def largest_time() -> np.floating:
    """Return the largest finite float, which is the lower end of a cured cell's range."""
    return np.finfo(jnp.result_type(float)).max


def bounds(margin: Distribution) -> tuple[End, End]:
    """Return the ends of the range low < X <= high that holds all of the margin's probability."""
    if not is_discrete(margin):
        return inspection.support_bounds(margin)
    least, most = reading.ends(margin)
    return least - 1, most


def is_valid(margin: Distribution) -> Array:
    """Return, for each member of the margin's batch, whether its parameters are in range."""
    return (reading.is_valid if is_discrete(margin) else inspection.has_valid_parameters)(margin)


def loglog_level(margin: Distribution, x: Array, survival: bool) -> Array:
    """Return log(-log u) at x, where u is P(X > x) if ``survival``, and P(X <= x) otherwise."""
    if is_discrete(margin):
        pair = law_of(margin).tails(jnp.floor(x))
        return _broadcast_to_batch(margin, loglog_of(pair[::-1] if survival else pair))
    level = tails.tail_level(margin, _replace_cure_bound(margin, x), survival=survival).loglog
    return _restore_cure_level(margin, x, level, survival)


def log_density(margin: Distribution, x: Array) -> Array:
    """Return the log density at x. It is 0 for a discrete margin, whose cells count as ranges."""
    if is_discrete(margin):
        return _broadcast_to_batch(margin, jnp.zeros_like(x))
    return tails.log_density(margin, _replace_cure_bound(margin, x))


def level_and_density(margin: Distribution, x: Array, survival: bool) -> tuple[Array, Array]:
    """Return ``loglog_level`` and ``log_density`` together.

    For a margin that is defined by its hazard, both come from one evaluation of it, which is then
    also differentiated only once.
    """
    if not has_hazards(margin):
        return loglog_level(margin, x, survival), log_density(margin, x)
    log_hazard, log_cumulative = (
        _broadcast_to_batch(margin, log)
        for log in margin.log_hazards(_replace_cure_bound(margin, x))
    )
    level = Level.from_loglog(log_cumulative)
    loglog = (level if survival else level.complement()).loglog
    return _restore_cure_level(margin, x, loglog, survival), log_hazard - jnp.exp(log_cumulative)


def quantile(margin: Distribution, loglog_u: Array, survival: bool) -> Array:
    """Invert ``loglog_level``: return the smallest x whose CDF reaches that of the given level.

    The result is an integer-valued float for a discrete margin, and inf for a level among the
    cured.
    """
    if is_discrete(margin):
        level = Level.from_loglog(_broadcast_to_batch(margin, loglog_u))
        log_odds = level.log - level.log_complement
        return _least_reaching(law_of(margin), -log_odds if survival else log_odds)
    x = quantiles.quantile(margin, loglog_u, survival=survival)
    if (share := cured.cured_level(margin)) is not None:
        x = jnp.where(
            (complement_unless(loglog_u, survival) >= share.loglog) | (x >= largest_time()),
            jnp.inf,
            x,
        )
    return nan_if_stale(margin, x)


def log_mass(
    margin: Distribution, start: Array, stop: Array, has_ranges: bool
) -> tuple[Array, Array]:
    """Return log P(start < X <= stop) from the margin's own formulas, and its relative error.

    The likelihood uses this for a range whose two levels may be too close to subtract. Only
    discrete margins and those with a cure have such formulas; wherever there is none, the error is
    inf. The ends must be inside the support. If ``has_ranges`` is false, only the masses of single
    values are computed.
    """
    result, error = jnp.zeros_like(start), jnp.full_like(start, jnp.inf)
    if is_discrete(margin):
        law, start, stop = law_of(margin), jnp.floor(start), jnp.floor(stop)
        least, most = law.ends
        if has_ranges:
            result, error = law.log_mass(start, stop)
        is_point = stop - start == 1
        result = jnp.where(is_point, law.log_pmf(jnp.clip(stop, least, most)), result)
        error = jnp.where(is_point, 0.0, error)
    elif has_ranges and cured.has_cure(margin):
        is_range = (start < stop) & (stop < largest_time())
        ends = (_replace_cure_bound(margin, jnp.where(is_range, x, jnp.inf)) for x in (start, stop))
        result, error = cured.log_mass_between(margin, *ends)
        error = jnp.where(is_range, error, jnp.inf)
    result, error = jnp.broadcast_arrays(_broadcast_to_batch(margin, result), error)
    return result, error


def _broadcast_to_batch(margin: Distribution, x: Array) -> Array:
    """Broadcast an array so that it has all of the margin's batch axes."""
    return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, margin.batch_shape))


def _replace_cure_bound(margin: Distribution, x: Array) -> Array:
    """Replace ``largest_time()`` and inf with an ordinary time, if the margin has a cure.

    The margin's formulas would overflow there. ``_restore_cure_level`` puts the right level back.
    """
    if not cured.has_cure(margin):
        return x
    inside = lax.stop_gradient(inspection.interior_point(*inspection.support_bounds(margin)))
    return jnp.where(x >= largest_time(), inside, x)


def _restore_cure_level(margin: Distribution, x: Array, level: Array, survival: bool) -> Array:
    """Put the cured share's level into the cells whose time ``_replace_cure_bound`` replaced.

    The result is also NaN if the margin inherits a tail method that does not match its density.
    """
    if (share := cured.cured_level(margin)) is not None:
        level = jnp.where(x >= largest_time(), complement_unless(share.loglog, survival), level)
    return nan_if_stale(margin, level)


def _least_reaching(law: Law, log_odds: Array) -> Array:
    """Find a discrete quantile: the smallest k at which the CDF's log odds reach ``log_odds``.

    The search doubles outwards until it has a finite bracket, and then bisects. It gives NaN if it
    finds no finite k.
    """

    def middle(low: Array, high: Array) -> Array:
        """Return the next k to try: the midpoint, or a step outwards if an end is infinite."""
        start, stop = (jnp.where(jnp.isinf(end), 0.0, end) for end in (low, high))
        outward = jnp.where(jnp.isinf(high), start + jnp.abs(start) + 4, stop - jnp.abs(stop) - 4)
        return jnp.where(jnp.isinf(high - low), outward, jnp.floor(start / 2 + stop / 2))

    def is_open(ends: tuple[Array, Array]) -> Array:
        """Return where the bracket can still be narrowed."""
        return (ends[0] < middle(*ends)) & (middle(*ends) < ends[1])

    def narrow(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        """Try the next k, and move one end of each open bracket to it."""
        k = middle(*ends)
        below, above = law.tails(k)
        excess = lax.stop_gradient(below - above - log_odds)
        low, high = jnp.where(excess < 0, k, ends[0]), jnp.where(excess >= 0, k, ends[1])
        high = jnp.where(jnp.isnan(excess), jnp.nan, high)
        return jnp.where(is_open(ends), low, ends[0]), jnp.where(is_open(ends), high, ends[1])

    least, most = (jnp.zeros_like(log_odds) + lax.stop_gradient(end) for end in law.ends)
    found = lax.while_loop(lambda ends: is_open(ends).any(), narrow, (least - 1, most))[1]
    return jnp.where(jnp.isnan(log_odds) | jnp.isinf(found), jnp.nan, found)
