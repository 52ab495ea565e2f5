"""The log density and the tail probabilities of a continuous margin, accurate at both ends.

NumPyro's ``cdf`` rounds to 0 or 1 far into a tail, just where a copula is most sensitive. So this
module has its own formulas for NumPyro's families, and carries them through transforms, mixtures
and truncations. A user's class is evaluated by its own methods.

The private functions call the margin ``m``. In all of them, ``survival`` asks for the level of P(X
> x) in place of P(X <= x), and *log odds* means log(CDF / survival function).
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax, nn
from jax.core import Tracer
from jax.scipy.special import erf
from jax.typing import ArrayLike
from numpyro.distributions.transforms import PowerTransform

from numpyro_nac.margins import inspection, special, student
from numpyro_nac.margins.classes import is_custom, is_numpyro_transform, own_tails
from numpyro_nac.margins.hazard_protocol import has_hazards
from numpyro_nac.margins.inspection import MIXTURES, TRUNCATIONS
from numpyro_nac.numerics.logspace import Level, log1mexp, log_exprel, log_softplus, softplus

_LOG_2 = math.log(2)
# A value together with its log odds, or None for an end that is not truncated.
_Point = tuple[Array, Array] | None
_OfMargin = Callable[[dist.Distribution, Array], Array]


def tail_level(margin: dist.Distribution, value: ArrayLike, *, survival: bool) -> Level:
    """Return P(X > value) if ``survival``, and P(X <= value) otherwise, as a ``Level``.

    The values must be strictly inside the support. A margin that offers only a ``cdf`` gives NaN
    where that is within 4e-10 of 0 or 1 (7e-5 in float32), since its tails may then be mostly
    rounding error.
    """
    x = jnp.asarray(value, jnp.result_type(float))
    shape = jnp.broadcast_shapes(x.shape, margin.batch_shape)
    return Level(*(jnp.broadcast_to(field, shape) for field in _level(margin, x, survival)))


def log_density(margin: dist.Distribution, value: ArrayLike) -> Array:
    """Return the margin's log density, for values strictly inside the support."""
    x = jnp.asarray(value, jnp.result_type(float))
    return jnp.broadcast_to(_density(margin, x), jnp.broadcast_shapes(x.shape, margin.batch_shape))


def _level(m: dist.Distribution, x: Array, survival: bool) -> Level:
    """Compute ``tail_level`` before broadcasting, by the most accurate route that the margin has.

    A hazard or the user's own tail methods come first. A wrapper is computed from the distributions
    inside it, and anything else goes to ``_family_level``.
    """
    if has_hazards(m):
        level = Level.from_loglog(m.log_hazards(x)[1])
        return level if survival else level.complement()
    own = own_tails(m)
    if "log_survival" in own and "log_cdf" in own:
        upper, lower = m.log_survival(x), m.log_cdf(x)
        return _from_tail(jnp.where(upper < lower, upper, lower), upper < lower, survival)
    for method, is_upper in (("log_survival", True), ("log_cdf", False)):
        if method in own:
            convert = Level.from_log if is_upper == survival else Level.from_log_complement
            return convert(getattr(m, method)(x))
    if "cdf" in own:
        return _from_cdf(m.cdf(x), survival)
    if is_custom(m, "log_prob"):
        # This raises, since no inherited formula can be trusted.
        inspection.check_margin(m, "a margin")
    if isinstance(m, dist.ExpandedDistribution):
        return _level(m.base_dist, x, survival)
    if isinstance(m, dist.TransformedDistribution):
        return _transformed_level(m, x, survival)
    if isinstance(m, MIXTURES):
        log_weights, odds = _log_weights(m), _each_component(_log_odds_anywhere, m, x)
        below, above = (nn.logsumexp(log_weights - softplus(s * odds), -1) for s in (-1, 1))
        return _from_log_odds(below - above, survival)
    if isinstance(m, TRUNCATIONS):
        low, high, point = (*_truncation_points(m), _locate(m.base_dist, x))
        odds = _log_mass(m.base_dist, low, point) - _log_mass(m.base_dist, point, high)
        return _from_log_odds(odds, survival)
    return _family_level(m, x, survival)


def _family_level(m: dist.Distribution, x: Array, survival: bool) -> Level:
    """Compute the level for one of NumPyro's basic families, or from ``cdf`` for any other."""

    def upper(level: Level) -> Level:
        """Convert the level of the survival function to the side that was asked for."""
        return level if survival else level.complement()

    def lower(level: Level) -> Level:
        """Convert the level of the CDF to the side that was asked for."""
        return level.complement() if survival else level

    def symmetric(log_tail: Callable[[Array], Array]) -> Level:
        """Return the level of a symmetric location-scale family, given its standard log tail."""
        z = (x - m.loc) / m.scale
        # jnp.abs is avoided, since its derivative at 0 need not agree with the side that is chosen.
        return _from_tail(log_tail(jnp.where(z > 0, z, -z)), z > 0, survival)

    match m:
        case dist.Weibull():
            return upper(Level.from_loglog(_weibull_log_hazard(m, x)))
        case dist.Exponential():
            return upper(Level(-m.rate * x, jnp.log(m.rate) + jnp.log(x)))
        case dist.Gompertz():
            log_growth = jnp.log(m.rate) + jnp.log(x) + log_exprel(m.rate * x)
            return upper(Level.from_loglog(jnp.log(m.concentration) + log_growth))
        case dist.Kumaraswamy():
            loglog = jnp.log(m.concentration0) + _kumaraswamy_base(m, x).loglog
            return upper(Level.from_loglog(loglog))
        case dist.Gumbel():
            return lower(Level.from_loglog((m.loc - x) / m.scale))
        case dist.Dagum():
            loglog = log_softplus(m.sharpness * (jnp.log(m.scale) - jnp.log(x)))
            return lower(Level.from_loglog(jnp.log(m.concentration) + loglog))
        case dist.Logistic():
            return _from_log_odds((x - m.loc) / m.scale, survival)
        case dist.Normal():
            return symmetric(special.normal_log_tail)
        case dist.StudentT():
            return symmetric(lambda z: student.log_tail(m.df, z))
        case dist.Cauchy():
            return symmetric(special.cauchy_log_tail)
        case dist.Laplace():
            return symmetric(lambda z: -z - _LOG_2)
        case dist.SoftLaplace():
            return symmetric(special.secant_log_tail)
        case dist.HalfCauchy():
            z = jnp.log(x) - jnp.log(m.scale)
            return _from_tail(special.secant_log_tail(jnp.where(z > 0, z, -z)), z > 0, survival)
        case dist.HalfNormal():
            return _half_normal_level(x / m.scale, survival)
        case dist.Levy():
            return _half_normal_level(jnp.sqrt(m.scale) * lax.rsqrt(x - m.loc), not survival)
        case dist.Uniform():
            is_upper = m.high - x < x - m.low
            tail = jnp.where(is_upper, m.high - x, x - m.low) / (m.high - m.low)
            return _from_probability(tail, is_upper, survival)
        case dist.Gamma():
            log_tail, is_upper = special.gamma_log_tail(m.concentration, m.rate, x)
            return _from_tail(log_tail, is_upper, survival)
        case dist.Beta():
            log_tail, is_upper = special.beta_log_tail(m.concentration1, m.concentration0, x)
            return _from_tail(log_tail, is_upper, survival)
        case dist.DoublyTruncatedPowerLaw():
            odds = _log_power_mass(m, m.low, x) - _log_power_mass(m, x, m.high)
            return _from_log_odds(odds, survival)
    return _from_cdf(m.cdf(x), survival)


def _density(m: dist.Distribution, x: Array) -> Array:
    """Compute ``log_density`` before broadcasting.

    This replaces NumPyro's ``log_prob`` for the families where that overflows or loses digits, and
    looks inside wrappers to reach them.
    """
    if has_hazards(m):
        log_hazard, log_cumulative = m.log_hazards(x)
        return log_hazard - jnp.exp(log_cumulative)
    if is_custom(m, "log_prob") or isinstance(m, dist.FoldedDistribution):
        return m.log_prob(x)
    if isinstance(m, MIXTURES):
        return nn.logsumexp(_log_weights(m) + _each_component(_density_anywhere, m, x), -1)
    if isinstance(m, TRUNCATIONS):
        return _density(m.base_dist, x) - _log_mass(m.base_dist, *_truncation_points(m))
    match m:
        case dist.ExpandedDistribution():
            return _density(m.base_dist, x)
        case dist.TransformedDistribution():
            total = jnp.zeros_like(x)
            for step in reversed(inspection.elementary_steps(m.transforms)):
                y, x = x, step.inv(x)
                if is_numpyro_transform(step, PowerTransform):  # NumPyro's y / x overflows
                    total += jnp.log(x) - jnp.log(y) - jnp.log(jnp.abs(step.exponent))
                else:
                    total -= step.log_abs_det_jacobian(x, y)
            return total + _density(m.base_dist, x)
        case dist.Weibull():
            log_hazard = _weibull_log_hazard(m, x)
            return jnp.log(m.concentration) - jnp.log(x) + log_hazard - jnp.exp(log_hazard)
        case dist.Gamma():
            return special.gamma_log_kernel(m.concentration, m.rate, x) - jnp.log(x)
        case dist.Beta():
            log_kernel = special.beta_log_kernel(m.concentration1, m.concentration0, x)
            return log_kernel - jnp.log(x) - jnp.log1p(-x)
        case dist.Kumaraswamy():
            a, b = m.concentration1, m.concentration0
            return jnp.log(a * b) + (a - 1) * jnp.log(x) + (b - 1) * _kumaraswamy_base(m, x).log
        case dist.StudentT():
            return student.log_density(m.df, (x - m.loc) / m.scale) - jnp.log(m.scale)
        case dist.Cauchy():
            return -special.log1p_square((x - m.loc) / m.scale) - jnp.log(math.pi * m.scale)
        case dist.HalfCauchy():
            return -special.log1p_square(x / m.scale) - jnp.log(math.pi / 2 * m.scale)
        case dist.Levy():
            gap = x - m.loc
            return (jnp.log(m.scale / (2 * math.pi)) - m.scale / gap - 3 * jnp.log(gap)) / 2
        case dist.DoublyTruncatedPowerLaw():
            return m.alpha * jnp.log(x) - _log_power_mass(m, m.low, m.high)
    return m.log_prob(x)


def _weibull_log_hazard(m: dist.Weibull, x: Array) -> Array:
    """Return the log of a Weibull distribution's cumulative hazard at x."""
    return m.concentration * (jnp.log(x) - jnp.log(m.scale))


def _kumaraswamy_base(m: dist.Kumaraswamy, x: Array) -> Level:
    """Return 1 - x^a as a level. Kumaraswamy's survival function is its b-th power."""
    return Level.from_log_complement(m.concentration1 * jnp.log(x))


def _log_power_mass(m: dist.DoublyTruncatedPowerLaw, start: Array, stop: Array) -> Array:
    """Return the log of the integral of x^alpha from ``start`` to ``stop``, for a power law.

    ``start`` may be 0, and ``stop`` may be inf. NumPyro's own formula has wrong derivatives in the
    ends.
    """
    power, has_start, has_stop = 1.0 + m.alpha, start > 0, stop < jnp.inf
    start = jnp.where(has_start, start, 1.0)
    stop = jnp.where(has_stop, stop, 2 * start)
    span = jnp.where(has_start, jnp.log1p((stop - start) / start), 1.0)
    to_infinity = power * jnp.log(start) - jnp.log(jnp.where(has_stop, 1.0, -power))
    from_zero = -jnp.log(jnp.where(has_start, 1.0, power))
    rest = jnp.where(has_start, jnp.log(span) + log_exprel(-power * span), from_zero)
    return jnp.where(has_stop, power * jnp.log(stop) + rest, to_infinity)


def _half_normal_level(z: Array, survival: bool) -> Level:
    """Return the level of a standard half-normal distribution at z."""
    is_upper = z > 0.7  # near the median, 0.674, so that the smaller tail is the one computed
    below = jnp.log(erf(jnp.where(is_upper, 0.7, z) / math.sqrt(2)))
    log_tail = jnp.where(is_upper, _LOG_2 + special.normal_log_tail(z), below)
    return _from_tail(log_tail, is_upper, survival)


def _from_tail(log_tail: Array, is_upper: Array, survival: bool) -> Level:
    """Return the level, given the log probability of whichever tail is not close to 1.

    ``is_upper`` says, for each element, whether that tail is the survival function.
    """
    is_wanted = is_upper == survival
    other = Level.from_log_complement(log_tail)
    loglog = jnp.where(is_wanted, jnp.log(-log_tail), other.loglog)
    return Level(jnp.where(is_wanted, log_tail, other.log), loglog)


def _from_probability(tail: Array, is_upper: Array, survival: bool) -> Level:
    """Return the level, given the probability of the smaller tail and whether it is the upper."""
    return Level.from_log(jnp.where(is_upper == survival, jnp.log(tail), jnp.log1p(-tail)))


def _from_log_odds(odds: Array, survival: bool) -> Level:
    """Return the level, given the log odds log(CDF / survival function)."""
    against = odds if survival else -odds
    return Level(-softplus(against), log_softplus(against))


def _from_cdf(cdf: Array, survival: bool) -> Level:
    """Return the level from a plain CDF, or NaN where it is too near 0 or 1 to have its digits."""
    is_upper = cdf > 0.5
    tail = jnp.where(is_upper, 1 - cdf, cdf)
    # The lower tail is no safer than the upper, since many a CDF is written as 1 - exp(-H). With an
    # absolute error of eps, a tail of eps^0.6 (4e-10) has a relative error of eps^0.4 (5e-7).
    has_digits = tail > float(jnp.finfo(tail.dtype).eps) ** 0.6
    level = _from_probability(jnp.where(has_digits, tail, 0.5), is_upper, survival)
    return Level(*(jnp.where(has_digits, field, jnp.nan) for field in level))


def _log_odds(m: dist.Distribution, x: Array) -> Array:
    """Return log(CDF / survival function) at x, one number that keeps the digits of both tails."""
    level = _level(m, x, True)
    return level.log_complement - level.log


def _transformed_level(m: dist.TransformedDistribution, x: Array, survival: bool) -> Level:
    """Return the level of a monotone transform of a distribution, from that of its base.

    A decreasing transform swaps the two tails. Its direction may be traced, or vary over the batch.
    """
    sign = inspection.direction(m.transforms)
    for step in reversed(m.transforms):
        x = step.inv(x)
    if not isinstance(sign, Tracer) and (np.all(sign > 0) or np.all(sign < 0)):
        return _level(m.base_dist, x, survival == np.all(sign > 0).item())
    return _from_log_odds(sign * _log_odds(m.base_dist, x), survival)


def _anywhere(
    function: _OfMargin, m: dist.Distribution, x: Array, below: float, above: float
) -> Array:
    """Extend ``function(m, x)`` outside the support, with the constants ``below`` and ``above``.

    A mixture's component or a truncated base needs this, since x may lie outside its own support.
    """
    low, high = inspection.support_bounds(m)
    inside = lax.stop_gradient(inspection.interior_point(low, high))
    result = function(m, jnp.where((x <= low) | (x >= high), inside, x))
    return jnp.where(x <= low, below, jnp.where(x >= high, above, result))


def _log_odds_anywhere(m: dist.Distribution, x: Array) -> Array:
    """Return the log odds at any x: -inf below the support, and inf above it."""
    return _anywhere(_log_odds, m, x, -math.inf, math.inf)


def _density_anywhere(m: dist.Distribution, x: Array) -> Array:
    """Return the log density at any x, which is -inf outside the support."""
    return _anywhere(_density, m, x, -math.inf, -math.inf)


def _log_weights(mixture: dist.Distribution) -> Array:
    """Return the logs of a mixture's weights, with finite gradients even where a weight is 0.

    A weight of 0 is common when a component only pads a column that has fewer of them.
    """
    mixing = mixture.mixing_distribution
    if isinstance(mixing, dist.CategoricalProbs):
        is_used = mixing.probs > 0
        logits = jnp.where(is_used, jnp.log(jnp.where(is_used, mixing.probs, 1.0)), -jnp.inf)
        return nn.log_softmax(logits)
    return nn.log_softmax(mixing.logits)


def _each_component(function: _OfMargin, mixture: dist.Distribution, x: Array) -> Array:
    """Evaluate ``function(component, x)`` for each component of a mixture, along a last axis."""
    if isinstance(mixture, dist.MixtureSameFamily):
        return function(mixture.component_distribution, x[..., None])
    results = [function(part, x) for part in mixture.component_distributions]
    return jnp.stack(jnp.broadcast_arrays(*results), -1)


def _locate(m: dist.Distribution, x: ArrayLike) -> _Point:
    """Pair a value with its log odds under the distribution, as ``_log_mass`` takes its ends."""
    x = jnp.asarray(x, jnp.result_type(float))
    return x, _log_odds_anywhere(m, x)


def _truncation_points(m: dist.Distribution) -> list[_Point]:
    """Return a truncated distribution's two ends, as points of its base. An absent end is None."""
    return [
        _locate(m.base_dist, getattr(m, end)) if hasattr(m, end) else None
        for end in ("low", "high")
    ]


def _log_mass(m: dist.Distribution, start: _Point, stop: _Point) -> Array:
    """Return log P(a < X <= b) between two points from ``_locate``, to normalise a truncation.

    It is computed as F(b) S(a) (1 - odds(a) / odds(b)), which does not cancel in either tail. An
    end of None is unbounded.
    """
    outer = sum(-softplus(sign * end[1]) for sign, end in ((1, start), (-1, stop)) if end)
    if start is None or stop is None:
        return jnp.asarray(outer)
    (a, odds_a), (b, odds_b) = start, stop
    # If the two odds are close, their ratio has few digits left. Simpson's rule is then exact to
    # rounding, provided that the density is nearly flat. Both thresholds are empirical.
    is_close = odds_b - odds_a < 1e-3
    inside = lax.stop_gradient(inspection.interior_point(*inspection.support_bounds(m)))
    left, right = jnp.where(is_close, a, inside), jnp.where(is_close, b, inside)
    first, middle, last = _density(m, jnp.stack([left, (left + right) / 2, right]))
    is_close &= jnp.abs(first - last) < 0.01
    mean = (jnp.exp(first - middle) + 4 + jnp.exp(last - middle)) / 6
    simpson = middle + jnp.log(mean * jnp.where(is_close, right - left, 1.0))
    # At an end of the support the odds are infinite, and their ratio is 0 with no derivative.
    is_open = jnp.isinf(odds_a - odds_b)
    rest = log1mexp(jnp.where(is_close | is_open, -1.0, odds_a - odds_b))
    return jnp.where(is_close, simpson, outer + jnp.where(is_open, 0.0, rest))
