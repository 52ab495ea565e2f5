"""Check that a user's inherited tail methods still match a ``log_prob`` that was overridden.

A subclass that overrides ``log_prob`` but inherits ``log_survival``, ``log_cdf`` or ``cdf`` may
have changed the distribution, or may only have rewritten its density. In the first case the
inherited method is *stale*, and would give a wrong likelihood. The two cases are told apart by
comparing the method's derivative with the density.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from numpyro_nac.jax_utils.concrete import is_concrete
from numpyro_nac.margins import inspection
from numpyro_nac.margins.classes import inherited_tails, owner, parts

# The comparison uses _ZOOMS grids of _POINTS points each. Both numbers are empirical.
_POINTS, _ZOOMS = 16, 6
# The first grid runs from -40 to 40 in z, which on a half-line is from 4e-18 to 2e17.
_LARGEST_Z = 40.0


def refuse_stale_tails(margin: Distribution, label: str) -> None:
    """Raise a ``ValueError`` if a part of the margin inherits a tail that is stale.

    Nothing can be raised if the parameters are traced; ``nan_if_stale`` covers that case.
    """
    for part, name, holds in _check_inherited_tails(margin):
        if is_concrete(holds) and not holds:
            source = getattr(owner(type(part), name), "__name__", "")
            raise ValueError(
                f"{type(part).__name__} cannot be {label}: it overrides log_prob but inherits a "
                f"{name} whose slope is not that density; give it a log_survival, log_cdf or cdf "
                "method of its own, or, if that one still holds, restate it in the class: "
                f"{name} = {source}.{name}."
            )


def nan_if_stale(margin: Distribution, result: Array) -> Array:
    """Return ``result``, or NaN if the margin has a stale tail that was not refused earlier."""
    for _, _, holds in _check_inherited_tails(margin):
        result = jnp.where(holds, result, jnp.nan)
    return result


def _check_inherited_tails(margin: Distribution) -> list[tuple[Distribution, str, Array]]:
    """List each inherited tail method in a margin, as (part, name, whether it matches)."""
    with jax.ensure_compile_time_eval():
        return [
            (p, name, _matches_density(p, name))
            for p in parts(margin)
            for name in inherited_tails(p)
        ]


def _matches_density(margin: Distribution, name: str) -> Array:
    """Return whether the derivative of the named tail method equals the margin's density.

    The two are compared on a sequence of grids that close in on the bulk of the distribution. The
    result is one boolean for the whole batch.
    """

    def log_tail(x: Array) -> Array:
        """Return the log of the probability that the method gives."""
        return jnp.log(margin.cdf(x)) if name == "cdf" else getattr(margin, name)(x)

    eps = float(jnp.finfo(jnp.result_type(float)).eps)
    # Only tail probabilities between these limits are compared. Nearer to 0 or 1, a plainly written
    # tail has too few digits to judge by. At the limits its relative error is eps^0.55, well below
    # the gap of eps^0.4 (5e-7) that counts as a mismatch.
    least, most = np.log(eps**0.45), -(eps**0.45)
    # The points are offset, to miss the round numbers at which a piecewise density has its kinks.
    fractions = ((np.arange(_POINTS) + 0.382) / _POINTS).reshape(
        -1, *(1,) * len(margin.batch_shape)
    )
    start, stop = (jnp.full(margin.batch_shape, end) for end in (-_LARGEST_Z, _LARGEST_Z))
    is_seen, is_mismatch, is_all_nan = jnp.array(False), jnp.array(False), jnp.array(True)
    for _ in range(_ZOOMS):
        z = start + fractions * (stop - start)
        x, is_inside = _value_at(margin, z)
        tail, pullback = jax.vjp(log_tail, x)
        # The density is the tail times the slope of its log, so this is 0 if they match.
        gap = jnp.log(jnp.abs(pullback(jnp.ones_like(tail))[0])) + tail - margin.log_prob(x)
        has_digits = (tail > least) & (tail < most)
        is_seen |= has_digits.any(0)
        is_mismatch |= (has_digits & ~(jnp.abs(gap) < eps**0.4)).any(0)
        is_all_nan &= jnp.isnan(tail).all(0)
        # The next grid spans the tail probabilities from about 1% to 99%.
        is_small, is_large = is_inside & (tail < -5), is_inside & (tail > -0.01)
        before, after = (is_large, is_small) if name == "log_survival" else (is_small, is_large)
        start, stop = jnp.where(before, z, start).max(0), jnp.where(after, z, stop).min(0)
    # Invalid parameters pass here. They are reported as such elsewhere, and only for their own
    # rows.
    return ((is_seen & ~is_mismatch) | is_all_nan | ~inspection.has_valid_parameters(margin)).all()


def _value_at(margin: Distribution, z: Array) -> tuple[Array, Array]:
    """Map a real number z to a point of the margin's support, by an increasing function.

    The second result says whether the point is strictly inside. One that has rounded onto an end is
    replaced with an interior point.
    """
    low, high = map(jnp.asarray, jax.lax.stop_gradient(inspection.support_bounds(margin)))
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    choices = [low + (high - low) * jax.nn.sigmoid(z), low + jnp.exp(z), high - jnp.exp(-z)]
    x = jnp.select([has_low & has_high, has_low, has_high], choices, jnp.sinh(z))
    is_inside = (x > low) & (x < high)
    return jnp.where(is_inside, x, inspection.interior_point(low, high)), is_inside
