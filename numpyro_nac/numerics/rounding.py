"""Estimate rounding error by computing a result twice: as usual, and with added noise.

In the *noisy* run each operation gets a small relative error, as in stochastic arithmetic. The
*drift* is the difference between the two results.

An error bound that is carried from step to step would grow exponentially along a series'
recurrence, whether or not the error does. Noise goes through the same recurrence as the rounding
errors themselves, so it grows only as they do.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The noise is up to this many times eps, so that the drift is far larger than the true error.
NOISE_IN_EPS = 64
# Knuth's multiplicative hash: 2^32 over the golden ratio.
_SCRAMBLE = np.uint32(2654435761)


def add_noise(x: Array, keep_short: bool = False) -> Array:
    """Return ``x`` with a relative error of between a half and all of ``NOISE_IN_EPS`` * eps.

    The error is a hash of the number's own last bits, so like rounding it is reproducible and needs
    no random key. ``keep_short`` leaves alone numbers such as 1 and 0.5, whose last bits are all
    zero.
    """
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), f"uint{info.bits}").astype(np.uint32)
    unit = lax.bitcast_convert_type((bits + 1) * _SCRAMBLE, np.int32).astype(x.dtype) / 2.0**31
    # Noise that happened to be near 0 would hide a step's error, so it stays in [1/2, 1].
    noise = (unit + jnp.where(unit < 0, -1.0, 1.0)) * (NOISE_IN_EPS * float(info.eps) / 2)
    if keep_short:
        noise = jnp.where(bits % 2 ** (info.nmant // 2) == 0, 0.0, noise)
    return x * (1 + noise)


def most_drift(like: Array) -> float:
    """Return the largest drift at which a result in logs is still trusted: 5e-7 in float64.

    ``like`` gives the dtype. The true error is about ``NOISE_IN_EPS`` times smaller, so such a
    result keeps half of its digits. The exponent is a choice of tolerance, and is not derived.
    """
    return float(jnp.finfo(like.dtype).eps) ** 0.4


def error_from_drift(drift: Array) -> Array:
    """Estimate a result's rounding error from its drift, with a safety factor of 8."""
    return lax.stop_gradient(jnp.abs(drift)) * (8 / NOISE_IN_EPS)
