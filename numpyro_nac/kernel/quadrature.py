"""Evaluate the root of a very wide Clayton tree as an integral over its gamma frailty V.

Beyond about 1,000 leaves, the product of the children's polynomials outgrows the floats, but each
factor can still be evaluated at a given V. As a function of sqrt(V), every term V^k e^-V is close
to a Gaussian of standard deviation 1/2. So the trapezoid rule in sqrt(V) converges geometrically,
and needs only O(sqrt(degree)) points.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nac.kernel.polynomial import degrees
from numpyro_nac.kernel.shapes import Polynomials, RootValues
from numpyro_nac.numerics.logspace import log_softplus

# On such a Gaussian the rule's error is about exp(-2 pi^2 (0.5 / spacing)^2), far below rounding.
_SPACING = 0.2
# The grid runs 14 standard deviations past the outermost peaks. Near 0 it is evenly spaced in the
# log, and for a small shape it passes V = e^-40, below which the mass is less than eps.
_MARGIN, _DEPTH = 7.0, 20.0


def log_gamma_mean(
    polynomials: list[Polynomials],
    count: RootValues,
    shape: RootValues,
    log_unit: RootValues,
    degree: int,
) -> RootValues:
    """Return each row's log mean of a product of polynomials in a gamma variable V.

    The result is log E[z^(count - 1) prod p(z)], where z = V / unit and V has the given shape,
    which must be at least 1. The product runs over every node of every array in ``polynomials``.
    ``degree`` bounds its degree, and sets the length of the grid.
    """
    fixed = lax.stop_gradient(shape)
    offsets = np.arange(-_DEPTH - _MARGIN, math.sqrt(degree) + _MARGIN + 1, _SPACING)
    x = jnp.sqrt(fixed) - 1 + offsets[:, None]
    log_v = 2 * log_softplus(x)
    # The gamma density times dV/dx, for sqrt(V) = softplus(x), up to a constant. V is taken
    # relative to its mean, so that a large shape does not cancel.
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
