"""The cured share of any margin, however deeply a ``Cure`` is wrapped inside it.

A margin with a cure has a point mass at inf. Its survival function S levels off to a *plateau* at
that height, where a difference of two values of S has no digits left. So this module also computes
the probability of a range from the distribution beneath the cure. H = -log S is the cumulative
hazard.
"""

import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax, nn

from numpyro_nac.jax_utils.concrete import is_concrete
from numpyro_nac.margins.classes import parts
from numpyro_nac.margins.hazard_protocol import HazardMargin
from numpyro_nac.margins.inspection import MIXTURES, direction, interior_point, support_bounds
from numpyro_nac.margins.tails import tail_level
from numpyro_nac.numerics.logspace import Level, log1mexp


def has_cure(margin: dist.Distribution) -> bool:
    """Return whether there is a ``Cure`` anywhere in the margin, even one with a share of 0."""
    return any(isinstance(part, HazardMargin) and part.adds_cure for part in parts(margin))


def cured_level(margin: dist.Distribution) -> Level | None:
    """Return P(X = inf) as a ``Level``, or None if the margin has no cure.

    For a share of 0, the level's fields are (-inf, inf). This raises a ``ValueError`` if the cure
    is inside a wrapper that moves the point mass, or whose effect on it is not known.
    """
    if not has_cure(margin):
        return None
    if isinstance(margin, HazardMargin):
        return margin.cured_level()
    if isinstance(margin, MIXTURES):
        return _mixed_level(margin)
    if isinstance(margin, dist.TransformedDistribution):
        sign, high = direction(margin.transforms), support_bounds(margin)[1]
        if any(is_concrete(x) and np.any(x) for x in (sign < 0, high < np.inf)):
            raise ValueError(
                "A transform of Cure must rise, and take inf to inf, or the cured would become a "
                "point mass at a finite value. Transform its base instead."
            )
    if isinstance(margin, dist.ExpandedDistribution | dist.TransformedDistribution):
        return cured_level(margin.base_dist)
    raise ValueError(
        f"{type(margin).__name__} holds a Cure, so its mass at inf is not known. Put Cure on the "
        "outside: Cure(your_margin, share)."
    )


def level_unless_zero(is_zero: Array, log_share: Array, log_rest: Array) -> Level:
    """Build the ``Level`` of a cured share from log(share) and log(1 - share).

    Where ``is_zero``, the two logs are ignored and the level is exactly 0, with no NaN in its
    derivative.
    """
    level = Level.from_both(jnp.where(is_zero, -1.0, log_share), jnp.where(is_zero, -1.0, log_rest))
    return Level(jnp.where(is_zero, -jnp.inf, level.log), jnp.where(is_zero, jnp.inf, level.loglog))


def _mixed_level(mixture: dist.Distribution) -> Level:
    """Return the cured share of a NumPyro mixture, the weighted mean of its components' shares."""
    if isinstance(mixture, dist.MixtureSameFamily):
        log_shares = _log_share(mixture.component_distribution)
    else:
        each = map(_log_share, mixture.component_distributions)
        log_shares = jnp.stack(jnp.broadcast_arrays(*each), -1)
    weights = mixture.mixing_distribution.probs
    share = (weights * jnp.exp(log_shares)).sum(-1)
    rest = (weights * -jnp.expm1(log_shares)).sum(-1)
    return level_unless_zero(share == 0, jnp.log(jnp.where(share == 0, 1.0, share)), jnp.log(rest))


def _log_share(margin: dist.Distribution) -> Array:
    """Return the log of a margin's cured share, which is -inf if it has no cure."""
    level = cured_level(margin)
    return jnp.full((), -jnp.inf) if level is None else level.log


def log_mass_between(margin: dist.Distribution, start: Array, stop: Array) -> tuple[Array, Array]:
    """Return log P(start < X <= stop) for finite ends, and that probability's relative error.

    On a cure's plateau both ends have nearly the same S. So this unwraps the margin down to the
    distribution beneath the cure, and takes the difference there.
    """
    if not has_cure(margin):
        return _log_difference(margin, start, stop)
    if isinstance(margin, HazardMargin):
        return margin.log_mass_between(start, stop)
    if isinstance(margin, MIXTURES):
        if isinstance(margin, dist.MixtureSameFamily):
            ends = start[..., None], stop[..., None]
            logs, errors = log_mass_between(margin.component_distribution, *ends)
        else:
            each = [log_mass_between(part, start, stop) for part in margin.component_distributions]
            logs, errors = (
                jnp.stack(jnp.broadcast_arrays(*x), -1) for x in zip(*each, strict=True)
            )
        logs += nn.log_softmax(margin.mixing_distribution.logits)
        return nn.logsumexp(logs, -1), lax.stop_gradient(errors.max(-1))
    for step in reversed(getattr(margin, "transforms", [])):
        start, stop = step.inv(start), step.inv(stop)
    return log_mass_between(margin.base_dist, start, stop)


def log_largest(x: Array) -> float:
    """Return a cap on logs, such that a few of their exponentials sum without overflow.

    ``x`` is used only for its precision.
    """
    return math.log(jnp.finfo(x.dtype).max) - 4


def finite_log_cumulative(margin: dist.Distribution, time: Array) -> Array:
    """Return log H at any time, even outside the support, and always as a finite number.

    Where S is 0 or 1, the result is a constant so large or so small that it gives the same S.
    """
    low, high = support_bounds(margin)
    inside = lax.stop_gradient(interior_point(low, high))
    safe = jnp.where((time <= low) | (time >= high), inside, time)
    found = tail_level(margin, safe, survival=True).loglog
    top = log_largest(found)
    return jnp.where(
        time <= low, -math.exp(top), jnp.where((time >= high) | (found > top), top, found)
    )


def log_mass_from(log_cumulative: Array, log_increment: Array) -> Array:
    """Return log(S(a) - S(b)), given log H(a) and log(H(b) - H(a))."""
    capped = jnp.minimum(log_increment, log_largest(log_increment))
    return Level.from_loglog(capped).log_complement - jnp.exp(log_cumulative)


def _log_difference(margin: dist.Distribution, start: Array, stop: Array) -> tuple[Array, Array]:
    """Return log(S(start) - S(stop)) and its relative error, for a margin that has no cure."""
    first, last = (finite_log_cumulative(margin, end) for end in (start, stop))
    top = log_largest(first)
    is_empty, is_ordered = (first >= top) | (last <= -math.exp(top)), first < last
    log_ratio = jnp.where(is_ordered, first - last, -1.0)
    log_mass = log_mass_from(first, last + log1mexp(log_ratio))
    noise = jnp.finfo(first.dtype).eps * (1 + jnp.abs(last))
    error = jnp.where(is_ordered, noise / -jnp.expm1(log_ratio), jnp.inf)
    return jnp.where(is_empty, -jnp.inf, log_mass), lax.stop_gradient(jnp.where(is_empty, 0, error))
