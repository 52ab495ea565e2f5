"""Invert the Rosenblatt transform: turn rows of uniform numbers into rows of data.

The transform gives each cell a *residual*, its conditional CDF given the cells before it. So the
inverse finds the columns in order, each by a search that evaluates that same residual. A cell's
``floor`` is its entry time, and ``most`` bounds a row's number of two-sided cells.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logit
from jax.typing import ArrayLike

from numpyro_nac.censoring.masks import Cells
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.likelihood.censored_joint import CensoredJoint
from numpyro_nac.likelihood.intervals import counts
from numpyro_nac.likelihood.joint import Joint
from numpyro_nac.likelihood.rosenblatt import is_survival_column, log_natural_tail
from numpyro_nac.margins.atoms import largest_time
from numpyro_nac.numerics.logspace import log1mexp, log_softplus
from numpyro_nac.numerics.solve import Search, divide_by_slope


def inverse_rosenblatt(censored: CensoredJoint, u: Array) -> Array:
    """Return the rows whose residuals are ``u``, given the entry times; NaN if there are none."""
    joint, shape = censored.joint, censored.row_shape(u)
    most = censored.most_in_rosenblatt(counts.most_two_sided(joint, np.False_) or None)
    return _solve_columns(
        joint, u, censored.floor, shape, most, can_flatten=joint.margins.can_flatten
    )


@eager_jit(3, 4)
def _solve_columns(
    joint: Joint, u: Array, floor: ArrayLike, shape: tuple[int, ...], most: int | None
) -> Array:
    """Return the rows whose residuals are ``u``, by one loop that solves for each column in order.

    A row with any u outside [0, 1] is NaN.
    """
    dim = joint.tree.dim
    u, floor = (jnp.broadcast_to(jnp.asarray(x, float), (*shape, dim)) for x in (u, floor))
    is_sound = ((u >= 0) & (u <= 1)).all(axis=-1, keepdims=True)
    u = jnp.where(is_sound, u, 0.5)

    def fill(row: Array, index: Array) -> tuple[Array, None]:
        found = _Column(joint, row, floor, most, index).solve(u[..., index])
        return jnp.where(np.arange(dim) == index, found[..., None], row), None

    rows, _ = lax.scan(fill, jnp.zeros_like(u), jnp.arange(dim))
    return jnp.where(is_sound, rows, jnp.nan)


class _Progress(NamedTuple):
    """The state of the search for one column's value, for each row."""

    search: Search
    """It runs over a discrete column's own values, or over a continuous one's marginal log odds."""
    last: Array
    last_miss: Array
    """The function's value at ``last``, the point before, from which a secant is drawn."""
    is_done: Array


class _Column(NamedTuple):
    """The distribution of the column at ``position``, given the values before it in ``row``."""

    joint: Joint
    row: Array
    floor: Array
    most: int | None
    position: Array

    @property
    def is_discrete(self) -> Array:
        """Whether this column's margin is discrete."""
        return jnp.broadcast_to(self.joint.margins.are_discrete, self.row.shape[-1])[self.position]

    def log_tail(self, x: Array) -> tuple[Array, Array]:
        """Return the column's conditional log tail at x, and the log mass of what is given.

        The tail is P(X > x) for a ``survival`` column, and P(X <= x) for any other.
        """
        at = jnp.where(x == jnp.inf, largest_time(), x)[..., None]
        known = Cells(self.row, self.row, np.True_), at, self.floor
        return log_natural_tail(self.joint, known, x.shape, self.most, self.position)

    def marginal_quantile(self, log_odds: Array) -> Array:
        """Return the value at which this column's marginal CDF has these log odds."""
        levels = jnp.broadcast_to(log_softplus(log_odds)[..., None], self.row.shape)
        return self.joint.margins.quantile(levels, True)[..., self.position]

    def solve(self, u: Array) -> Array:
        """Return the least x at which the conditional CDF reaches u.

        Its derivative comes from the implicit function theorem, and is 0 at a point mass.
        """
        # 0 and 1 have no quantile inside a continuous support, so they take the nearest level that
        # both ends can hold.
        half = jnp.finfo(u.dtype).eps / 2
        inner = jnp.where(u == 0, half, jnp.where(u == 1, 1 - half, u))
        target = jnp.where(
            is_survival_column(self.joint, self.position), jnp.log1p(-inner), jnp.log(inner)
        )
        found = self._search(*lax.stop_gradient((u, inner, target)))
        if self.joint.margins.are_discrete.all():
            return found
        is_atom = self.is_discrete | ~jnp.isfinite(found)

        def miss(x: Array) -> Array:
            return jnp.where(is_atom, x, self.log_tail(jnp.where(is_atom, found, x))[0] - target)

        x = lax.custom_root(miss, jnp.where(is_atom, 0.0, found), lambda _, x: x, divide_by_slope)
        return jnp.where(is_atom, found, x)

    def _search(self, u: Array, inner: Array, target: Array) -> Array:
        """Find the least x at which the conditional CDF reaches u, with no derivative.

        ``inner`` is u moved off 0 and 1, and ``target`` is the ``log_tail`` that it stands for. A
        continuous column takes secant steps in log odds. A discrete one is bisected until one value
        is left.
        """
        eps, is_discrete = float(jnp.finfo(u.dtype).eps), self.is_discrete
        turned, log_odds = is_survival_column(self.joint, self.position), logit(inner)

        def advance(progress: _Progress) -> _Progress:
            """Evaluate the residual at each row's current point, and take one step."""
            search, last, last_miss, was_done = progress
            z = search.x
            x = jnp.where(is_discrete, jnp.floor(z), lax.stop_gradient(self.marginal_quantile(z)))
            log_tail, given = lax.stop_gradient(self.log_tail(x))
            log_tail = jnp.minimum(log_tail, 0.0)
            size = jnp.abs(given) + jnp.abs(jnp.where(log_tail == -jnp.inf, 0.0, log_tail))

            odds = jnp.where(turned, -1.0, 1.0) * (log_tail - log1mexp(log_tail))
            miss = jnp.arcsinh(odds - log_odds)
            miss = jnp.where(jnp.abs(log_tail - target) < 8 * eps * size, 0.0, miss)
            # A residual of ``rosenblatt`` lies exactly on a step, so rounding must not pass it.
            slack = log_tail + jnp.where(turned, -1.0, 1.0) * size * eps ** (2 / 3)
            residual = jnp.where(turned, -jnp.expm1(slack), jnp.exp(slack))
            step = jnp.where((odds > -jnp.inf) & (residual >= u * (1 - 2 * eps)), 1.0, -1.0)
            miss = jnp.where(is_discrete & ~jnp.isnan(miss), step, miss)

            slope = jnp.where(search.steps == 0, 1.0, (miss - last_miss) / (z - last))
            slope = jnp.where(is_discrete, jnp.nan, slope)
            # A secant's step of eps^(2/3) leaves about eps.
            last_step = jnp.where(jnp.abs(miss) < eps**0.5, eps ** (2 / 3), -1.0)
            moved, is_done = search.advance(miss, slope, 0.0, last_step)

            is_isolated = is_discrete & (jnp.floor(moved.high) - jnp.floor(moved.low) <= 1)
            is_cured = (x == jnp.inf) & (miss <= 0)
            is_lost = ~jnp.isfinite(given) | is_isolated & (moved.is_low_nan | moved.is_high_nan)
            cases = [was_done | is_cured, is_lost, is_isolated]
            moved = moved._replace(x=jnp.select(cases, [z, jnp.nan, moved.high], moved.x))
            return _Progress(moved, z, miss, is_done | was_done | is_cured | is_lost | is_isolated)

        start = log_odds
        if self.joint.margins.are_discrete.any():
            start = jnp.where(is_discrete, lax.stop_gradient(self.marginal_quantile(start)), start)
        search = Search.begin(start)._replace(last_good=start)
        first = _Progress(search, start, start, jnp.zeros(u.shape, bool))
        z = lax.while_loop(lambda p: ~p.is_done.all(), advance, first).search.x
        lowest = jnp.nextafter(lax.stop_gradient(self.floor[..., self.position]), jnp.inf)
        x = jnp.maximum(lax.stop_gradient(self.marginal_quantile(z)), lowest)
        return jnp.where(is_discrete, jnp.floor(z), x)
