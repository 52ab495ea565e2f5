"""The quantiles of a continuous margin, accurate far into both tails.

Sampling uses these in place of the margin's own ``icdf``, whose argument cannot come nearer to 1
than rounding allows.
"""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import logit
from jax.typing import ArrayLike

from numpyro_nac.margins import inspection
from numpyro_nac.margins.classes import is_custom, own_tails
from numpyro_nac.margins.hazard_protocol import has_hazards
from numpyro_nac.margins.tails import tail_level
from numpyro_nac.numerics.logspace import Level, log_softplus
from numpyro_nac.numerics.solve import divide_by_slope, find_zero


def quantile(margin: dist.Distribution, loglog_u: Array, *, survival: bool) -> Array:
    """Return the x at which ``tail_level`` has this log(-log u), strictly inside the support."""
    level = Level.from_loglog(loglog_u)
    above, below = (level, level.complement()) if survival else (level.complement(), level)
    return strictly_inside(_quantile(margin, above, below), *inspection.support_bounds(margin))


def strictly_inside(x: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """Move a value that was rounded onto an end of the support to the nearest float inside."""
    low, high = lax.stop_gradient((jnp.asarray(low, x.dtype), jnp.asarray(high, x.dtype)))
    tiny = jnp.finfo(x.dtype).tiny  # XLA flushes anything smaller to 0
    first = jnp.maximum(jnp.nextafter(low, high), low + tiny)
    return jnp.clip(x, first, jnp.minimum(jnp.nextafter(high, low), high - tiny))


def _quantile(m: dist.Distribution, above: Level, below: Level) -> Array:
    """Return the x that has P(X > x) = ``above`` and P(X <= x) = ``below``.

    It comes from a closed form where the margin has one, and from a search otherwise. The two
    levels are complements, and both are passed so that each formula can use the one that it needs.
    """
    if has_hazards(m):
        return m.time_at(above.loglog)
    if is_custom(m, "log_prob", "cdf", "log_cdf", "log_survival"):
        return _search(m, below.log - above.log)
    match m:
        case dist.ExpandedDistribution():
            return _quantile(m.base_dist, above, below)
        case dist.TransformedDistribution():
            is_rising = inspection.direction(m.transforms) > 0
            sides = (
                Level(*(jnp.where(is_rising, *pair) for pair in zip(one, other, strict=True)))
                for one, other in ((above, below), (below, above))
            )
            x = _quantile(m.base_dist, *sides)
            for step in m.transforms:
                x = step(x)
            return x
        case dist.Weibull():
            return jnp.exp(jnp.log(m.scale) + above.loglog / m.concentration)
        case dist.Exponential():
            return jnp.exp(above.loglog - jnp.log(m.rate))
        case dist.Gompertz():
            return jnp.exp(log_softplus(above.loglog - jnp.log(m.concentration)) - jnp.log(m.rate))
        case dist.Logistic():
            return m.loc + m.scale * (below.log - above.log)
    return _search(m, below.log - above.log)


def _search(margin: dist.Distribution, log_odds: Array) -> Array:
    """Find the x at which log(CDF / survival) equals ``log_odds``, by Newton's method.

    The search runs in a coordinate z that maps the real line onto the support, exponentially
    towards each end. The log odds of a light tail then grow exponentially in z, and arcsinh makes
    them nearly linear again, so any tail takes only a few steps. The result has implicit
    derivatives.
    """
    low, high = (jnp.asarray(end, log_odds.dtype) for end in inspection.support_bounds(margin))
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    start, stop = jnp.where(has_low, low, 0.0), jnp.where(has_high, high, 0.0)
    is_standard = not is_custom(margin, "log_prob") and {"loc", "scale"} <= vars(margin).keys()
    loc, scale = (margin.loc, margin.scale) if is_standard else (0.0, 1.0)
    eps = float(jnp.finfo(log_odds.dtype).eps)
    huge = float(jnp.finfo(log_odds.dtype).max) * eps  # leaves a margin's formulas room to scale it

    def value_at(z: Array) -> Array:
        """Map the search's coordinate z to a point of the support."""
        span = stop - start
        between = jnp.where(z < 0, start + span * lax.logistic(z), stop - span * lax.logistic(-z))
        choices = [between, start + jnp.exp(z), stop - jnp.exp(-z)]
        return jnp.select(
            [has_low & has_high, has_low, has_high], choices, loc + scale * jnp.sinh(z)
        )

    def excess(z: Array) -> Array:
        """Return the arcsinh of the log odds at z, minus its target. It increases with z."""
        x = value_at(z)
        below = tail_level(margin, x, survival=False)
        # A log CDF below -e^40 is far past any draw, so only its sign matters.
        found = jnp.where(
            below.loglog > 40, -jnp.inf, jnp.arcsinh(below.log - below.log_complement)
        )
        # Where a user's cdf has too few digits for a likelihood, they are still enough for a draw.
        if "cdf" in own_tails(margin):
            from_cdf = jnp.arcsinh(logit(jnp.clip(margin.cdf(x), 0.0, 1.0)))
            found = jnp.where(jnp.isnan(found), from_cdf, found)
        is_outside = [x <= jnp.maximum(low, -huge), x >= jnp.minimum(high, huge)]
        return jnp.select(is_outside, [-jnp.inf, jnp.inf], found - jnp.arcsinh(log_odds))

    zero = jnp.zeros(jnp.broadcast_shapes(log_odds.shape, margin.batch_shape), log_odds.dtype)
    root = find_zero(
        lambda z: lax.stop_gradient(jax.jvp(excess, (z,), (zero + 1,))),
        zero,
        unit=eps,
        noise=64 * eps,  # an empirical allowance for the rounding in a margin's tail
    )
    # A root that has rounded onto an end has no slope to divide by, and stays at that end.
    x = lax.stop_gradient(value_at(root))
    is_inside = (x > low + jnp.finfo(x.dtype).tiny / eps) & (x < high) & (jnp.abs(x) < huge / 2)

    def miss(z: Array) -> Array:
        """Return the equation to differentiate: ``excess``, or just z for a root at an end."""
        return jnp.where(is_inside, excess(jnp.where(is_inside, z, 0.0)), z)

    return value_at(lax.custom_root(miss, root, lambda _, z: z, divide_by_slope))
