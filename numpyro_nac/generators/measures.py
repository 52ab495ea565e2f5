"""Kendall's tau and tail dependence by numerical methods, for families with no closed form."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_nac.generators.batching import GeneratorBatch
from numpyro_nac.kernel.composition import compose
from numpyro_nac.numerics.logspace import Level

# The grid for Kendall's tau, in log(-log u). The integrand is smooth in that variable and at most
# about (u log u)^2, which is 2e-16 and 3e-12 at the grid's ends. The spacing is empirical.
_SPACING = 0.08
_LOGLOG_GRID = np.arange(-18.0, 2.8, _SPACING)


def _along_new_axis(points: ArrayLike, generator: GeneratorBatch) -> Array:
    """Put grid points on a first axis, so that they broadcast against the generator's batch."""
    return jnp.asarray(points).reshape(-1, *(1,) * len(generator.batch_shape))


@jax.jit
def kendall_tau(generator: GeneratorBatch) -> Array:
    """Return Kendall's tau for each member of the generator's batch, by quadrature.

    Tau is 1 - 4 times the integral of t / |dt/du| over u, which is taken by the trapezoid rule in
    log(-log u). Points at which a user's formula fails are left out, and the result is NaN if they
    could matter.
    """

    def terms(generator: GeneratorBatch, level: Level) -> Array:
        """Return each grid point's contribution to the integral."""
        log_t, log_slope = generator.invert_level(level)
        return _SPACING * jnp.exp(log_t - log_slope + level.loglog + level.log)

    level = Level.from_loglog(_along_new_axis(_LOGLOG_GRID, generator))
    if generator.is_exact:
        return 1 - 4 * terms(generator, level).sum(axis=0)
    # A formula may fail at the ends, where the integrand is at most about -u log u.
    works = jnp.isfinite(terms(lax.stop_gradient(generator), level))
    lost = jnp.where(works, 0.0, _SPACING * jnp.exp(2 * (level.loglog + level.log))).sum(axis=0)
    safe = Level.from_loglog(jnp.where(works, level.loglog, -1.0))
    tau = 1 - 4 * jnp.where(works, terms(generator, safe), 0.0).sum(axis=0)
    # With this bound, the points that were left out move tau by at most about 4e-5.
    return jnp.where(lost < 1e-5, tau, jnp.nan)


@jax.jit
def tail_dependence(generator: GeneratorBatch) -> tuple[Array, Array]:
    """Estimate the lower and upper tail dependence coefficients, from psi' far into each tail.

    With r(t) = 2 psi'(2t) / psi'(t), the lower coefficient is the limit of r at infinity, and the
    upper one is the limit of 2 - r at 0. Each is read at the most distant point of a grid at which
    r is still finite.
    """
    info = jnp.finfo(jnp.result_type(float))
    # The grid covers nine tenths of the range of exponents, which leaves the formula room for its
    # own arithmetic.
    log_t = np.log(info.max) * np.linspace(-0.9, 0.9, 541)
    log_t = _along_new_axis(np.stack([log_t, log_t + np.log(2)], axis=1), generator)
    log_slope = compose(generator.expand_root(log_t, 0)[1], 0).log_value
    ratios = 2 * jnp.exp(log_slope[1::2] - log_slope[::2])
    works = jnp.isfinite(ratios)
    first, last = jnp.argmax(works, axis=0), len(works) - 1 - jnp.argmax(works[::-1], axis=0)
    near, far = jnp.take_along_axis(ratios, jnp.stack([first, last]), axis=0)
    return jnp.clip(far, 0, 1), jnp.clip(2 - near, 0, 1)
