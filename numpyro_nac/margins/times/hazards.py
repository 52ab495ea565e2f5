"""The hazard h and the cumulative hazard H of any continuous margin, and their inverses.

``ProportionalHazards`` and ``Cure`` use these to treat their base alike, whether it is one of
NumPyro's distributions, a user's, or another margin for times.
"""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from numpyro_nac.margins.classes import TAIL_METHODS, is_custom
from numpyro_nac.margins.hazard_protocol import has_hazards
from numpyro_nac.margins.inspection import interior_point, support_bounds
from numpyro_nac.margins.quantiles import quantile
from numpyro_nac.margins.tails import log_density, tail_level
from numpyro_nac.margins.times.cured import cured_level
from numpyro_nac.numerics.logspace import Level


def log_hazards(margin: dist.Distribution, time: Array) -> tuple[Array, Array]:
    """Return log h and log H, for times strictly inside the support."""
    if has_hazards(margin):
        return margin.log_hazards(time)
    if isinstance(margin, dist.ExpandedDistribution):
        return log_hazards(margin.base_dist, time)
    level = tail_level(margin, time, survival=True)
    # The general formula, log h = log f + H, has an error of eps * H. In these three families H
    # grows quickly, so they get closed forms.
    if not is_custom(margin, "log_prob", *TAIL_METHODS):
        match margin:
            case dist.Weibull():
                return jnp.log(margin.concentration) - jnp.log(time) + level.loglog, level.loglog
            case dist.Exponential():
                return jnp.log(margin.rate), level.loglog
            case dist.Gompertz():
                log_scale = jnp.log(margin.concentration) + jnp.log(margin.rate)
                return log_scale + margin.rate * time, level.loglog
    return log_density(margin, time) - level.log, level.loglog


def time_at(margin: dist.Distribution, log_cumulative: Array) -> Array:
    """Return the time at which log H reaches this finite value, or inf if it never does."""
    if has_hazards(margin):
        return margin.time_at(log_cumulative)
    if isinstance(margin, dist.ExpandedDistribution):
        return time_at(margin.base_dist, log_cumulative)
    cured = cured_level(margin)
    if cured is None:
        return _invert(margin, log_cumulative)
    is_cured = log_cumulative >= cured.loglog
    time = _invert(margin, jnp.where(is_cured, cured.loglog - 1, log_cumulative))
    return jnp.where(is_cured, jnp.inf, time)


def _invert(margin: dist.Distribution, log_cumulative: Array) -> Array:
    """Return the time at which log H has this value, for a margin that is not given by its hazard.

    The quantile may come from a search, so its derivatives are found implicitly.
    """
    shape = jnp.broadcast_shapes(log_cumulative.shape, margin.batch_shape)
    target = jnp.broadcast_to(log_cumulative, shape)
    return lax.custom_root(
        lambda time: tail_level(margin, time, survival=True).loglog - target,
        jnp.ones_like(target),
        lambda _, __: quantile(margin, target, survival=True).astype(target.dtype),
        lambda linear, y: y / linear(jnp.ones_like(y)),
    )


def inside_support(margin: dist.Distribution, time: Array) -> tuple[Array, Array, Array]:
    """Replace each time that is not strictly inside the support with one that is.

    The other two results are masks of the replaced times: those at or below the lower end, and
    those at or above the upper end.
    """
    low, high = support_bounds(margin)
    is_below, is_above = time <= low, time >= high
    inside = lax.stop_gradient(interior_point(low, high))
    return jnp.where(is_below | is_above, inside, time), is_below, is_above


def inverse_cdf(margin: dist.Distribution, q: Array) -> Array:
    """Return the quantile at the probability q: an end of the support at 0 or 1, and NaN beyond."""
    low, high = support_bounds(margin)
    is_inside = (q > 0) & (q < 1)
    level = Level.from_log(jnp.log1p(-jnp.where(is_inside, q, 0.5)))
    time = time_at(margin, level.loglog)
    return jnp.where(is_inside, time, jnp.where(q == 0, low, jnp.where(q == 1, high, jnp.nan)))
