"""Levels, quantiles and masses of any one margin, which may have point masses.

A discrete margin's point k is the cell (k - 1, k]. A cure's point at inf is the cell
(``largest_time()``, inf], which holds no other float.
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
    """The largest float."""
    return np.finfo(jnp.result_type(float)).max


def bounds(margin: Distribution) -> tuple[End, End]:
    """The ends of the range, low < X <= high, in which the margin has mass."""
    if not is_discrete(margin):
        return inspection.support_bounds(margin)
    least, most = reading.ends(margin)
    return least - 1, most


def is_valid(margin: Distribution) -> Array:
    return (reading.is_valid if is_discrete(margin) else inspection.has_valid_parameters)(margin)


def loglog_level(margin: Distribution, x: Array, survival: bool) -> Array:
    """log(-log u), for u = P(X > x) if ``survival`` and P(X <= x) if not."""
    if is_discrete(margin):
        pair = law_of(margin).tails(jnp.floor(x))
        return _broadcast_to_batch(margin, loglog_of(pair[::-1] if survival else pair))
    level = tails.tail_level(margin, _replace_cure_bound(margin, x), survival=survival).loglog
    return _restore_cure_level(margin, x, level, survival)


def log_density(margin: Distribution, x: Array) -> Array:
    """It is 0 for a discrete margin, whose cells are all ranges."""
    if is_discrete(margin):
        return _broadcast_to_batch(margin, jnp.zeros_like(x))
    return tails.log_density(margin, _replace_cure_bound(margin, x))


def level_and_density(margin: Distribution, x: Array, survival: bool) -> tuple[Array, Array]:
    """``loglog_level`` and ``log_density``. A hazard that they share is differentiated once."""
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
    """The least x whose CDF reaches that of this level."""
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
    """log P(start < X <= stop) and its relative error, which is inf if it is not known.

    The ends are inside the support. Without ``has_ranges`` only single points' masses are found.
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
    return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, margin.batch_shape))


def _replace_cure_bound(margin: Distribution, x: Array) -> Array:
    """``x``, with a harmless time in place of the bound on a cure's point mass."""
    if not cured.has_cure(margin):
        return x
    inside = lax.stop_gradient(inspection.interior_point(*inspection.support_bounds(margin)))
    return jnp.where(x >= largest_time(), inside, x)


def _restore_cure_level(margin: Distribution, x: Array, level: Array, survival: bool) -> Array:
    """The level, with the cured share's where ``_replace_cure_bound`` has replaced ``x``."""
    if (share := cured.cured_level(margin)) is not None:
        level = jnp.where(x >= largest_time(), complement_unless(share.loglog, survival), level)
    return nan_if_stale(margin, level)


def _least_reaching(law: Law, log_odds: Array) -> Array:
    """The least k at which the CDF has these log odds, by doubling and then bisection."""

    def middle(low: Array, high: Array) -> Array:
        start, stop = (jnp.where(jnp.isinf(end), 0.0, end) for end in (low, high))
        outward = jnp.where(jnp.isinf(high), start + jnp.abs(start) + 4, stop - jnp.abs(stop) - 4)
        return jnp.where(jnp.isinf(high - low), outward, jnp.floor(start / 2 + stop / 2))

    def is_open(ends: tuple[Array, Array]) -> Array:
        return (ends[0] < middle(*ends)) & (middle(*ends) < ends[1])

    def narrow(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        k = middle(*ends)
        below, above = law.tails(k)
        excess = lax.stop_gradient(below - above - log_odds)
        low, high = jnp.where(excess < 0, k, ends[0]), jnp.where(excess >= 0, k, ends[1])
        high = jnp.where(jnp.isnan(excess), jnp.nan, high)
        return jnp.where(is_open(ends), low, ends[0]), jnp.where(is_open(ends), high, ends[1])

    least, most = (jnp.zeros_like(log_odds) + lax.stop_gradient(end) for end in law.ends)
    found = lax.while_loop(lambda ends: is_open(ends).any(), narrow, (least - 1, most))[1]
    return jnp.where(jnp.isnan(log_odds) | jnp.isinf(found), jnp.nan, found)
