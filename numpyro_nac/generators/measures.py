"""Kendall's tau and tail dependence by numerical means, for any generator."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import biject_to

from numpyro_nac.kernel.composition import compose
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.numerics.solve import solve_increasing

if TYPE_CHECKING:  # base imports this module
    from numpyro_nac.generators.base import Generator

# The integrand is smooth in log(-log u) and at most about (u log u)^2, which is 2e-16 and 3e-12 at
# the grid's ends. The spacing is empirical.
_SPACING = 0.08
_LOGLOG_GRID = np.arange(-18.0, 2.8, _SPACING)


def _along_new_axis(points: ArrayLike, generator: Generator) -> Array:
    return jnp.asarray(points).reshape(-1, *(1,) * len(generator.batch_shape))


@jax.jit
def kendall_tau(generator: Generator) -> Array:
    """1 - 4 times the integral of t / |dt/du| over u, by the trapezoid rule in log(-log u)."""

    def terms(generator: Generator, level: Level) -> Array:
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
    # So the failed points move tau by at most about 4e-5.
    return jnp.where(lost < 1e-5, tau, jnp.nan)


@partial(jax.jit, static_argnums=0)
def parameter_from_tau(family: type[Generator], tau: Array) -> Array:
    """The one parameter at which the family has this tau; NaN if there is none."""
    (constraint,) = family.arg_constraints.values()

    def tau_at(x: Array) -> Array:
        return family(biject_to(constraint)(x), validate_args=False).kendall_tau()

    first, second = tau_at(jnp.array([0.5, 1.0]))
    sign = jnp.sign(second - first)
    x = solve_increasing(lambda x: sign * (tau_at(x) - tau), jnp.full_like(tau, 0.5))
    is_found = jnp.abs(tau_at(x) - tau) < jnp.finfo(tau.dtype).eps ** 0.5
    return jnp.where(is_found, biject_to(constraint)(x), jnp.nan)


@jax.jit
def tail_dependence(generator: Generator) -> tuple[Array, Array]:
    """The limits of r = 2 psi'(2t) / psi'(t): r at infinity, and 2 - r at 0.

    Each is read at the most distant t where the formula still has its range.
    """
    info = jnp.finfo(jnp.result_type(float))
    # Nine tenths of the exponent's range, which leaves the formula room for its own arithmetic.
    log_t = np.log(info.max) * np.linspace(-0.9, 0.9, 541)
    log_t = _along_new_axis(np.stack([log_t, log_t + np.log(2)], axis=1), generator)
    log_slope = compose(generator.expand_root(log_t, 0)[1], 0).log_value
    ratios = 2 * jnp.exp(log_slope[1::2] - log_slope[::2])
    works = jnp.isfinite(ratios)
    first, last = jnp.argmax(works, axis=0), len(works) - 1 - jnp.argmax(works[::-1], axis=0)
    near, far = jnp.take_along_axis(ratios, jnp.stack([first, last]), axis=0)
    return jnp.clip(far, 0, 1), jnp.clip(2 - near, 0, 1)
