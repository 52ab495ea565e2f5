"""The root of a very wide Clayton tree, as an integral over its gamma frailty.

Beyond about 1,000 leaves, the product of the children's polynomials outgrows the floats. Each
factor can still be evaluated, and in sqrt(V) every term V^k of the product weighs a bell of
width 1/2. So the trapezoid rule in sqrt(V) converges geometrically, on O(sqrt(degree)) points.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.kernel.polynomial import degrees
from numpyro_nac.numerics.logspace import log_softplus

_SPACING = 0.2
# In sqrt(V), how far the grid runs past the outermost bells; and in log sqrt(V), how far towards 0.
_MARGIN, _DEPTH = 7.0, 20.0


def log_gamma_mean(
    polynomials: list[Array], count: Array, shape: Array, log_unit: Array, degree: int
) -> Array:
    """log E[z^(count - 1) prod p(z)], for z = V / unit and V ~ Gamma(shape >= 1).

    The polynomials are (terms, nodes, rows), and the other arrays and the result are (1, rows).
    """
    fixed = lax.stop_gradient(shape)
    offsets = np.arange(-_DEPTH - _MARGIN, math.sqrt(degree) + _MARGIN + 1, _SPACING)
    x = jnp.sqrt(fixed) - 1 + offsets[:, None]
    log_v = 2 * log_softplus(x)
    # Relative to the mode, so that a large shape does not cancel.
    log_ratio = log_v - jnp.log(fixed)
    log_weights = shape * log_ratio - fixed * jnp.expm1(log_ratio) - log_v / 2 - jax.nn.softplus(-x)

    log_z = log_v - log_unit
    log_terms = log_weights + (count - 1) * log_z
    for terms in polynomials:
        powers = jnp.exp(degrees(len(terms), log_z) * log_z)
        values = jnp.einsum("kpr,knr->rpn", powers, terms, precision="highest")
        is_positive = ~(values <= jnp.finfo(values.dtype).tiny)
        logs = jnp.where(is_positive, jnp.log(jnp.where(is_positive, values, 1.0)), -jnp.inf)
        log_terms += logs.sum(axis=-1).T
    return (jax.nn.logsumexp(log_terms, axis=0) - jax.nn.logsumexp(log_weights, axis=0))[None]
