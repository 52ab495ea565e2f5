"""Write a message as terms that can cross an edge.

By Taylor's theorem at the far corner, for a message m with fewer than K cells,

    m(V) = exp(-V width) (its series to degree K - 1) + integral of c(x) V^K exp(-V x) dx,

where c is positive, and x runs from 0 to the width. The integral becomes a sum of kernels
V^K exp(-V x), whose weights are fitted on the grid by least squares, in relative terms. The
likelihood is a positive mixture of the m(V), so its relative error is at most that of the fit.

If V has a heavy tail and no cell is observed, m tends to 1 and no grid is long enough. Then the
integral up to the least width w is P(Poisson(V w) >= K), which is two more terms.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.kernel import transfer
from numpyro_nac.kernel.polynomial import pad
from numpyro_nac.kernel.transfer import ABSENT, GridValues, Terms, TermValues
from numpyro_nac.likelihood.frailties.messages import Message
from numpyro_nac.likelihood.frailties.scales import Resolution, Scales, gamma_quantile
from numpyro_nac.numerics.logspace import once

# The places of the terms that are at the box's two corners.
NEAR, FAR = -1, -3
# A row is given up at this error in its log, since then even the error is in doubt.
MOST_ERROR = 4.0


def as_terms(message: Message, scales: Scales, resolution: Resolution, doubt: Array) -> Terms:
    """``doubt`` is 0. A result's derivative in it is the effect of this step's error."""
    order, grid = resolution.order, scales.grid(resolution)
    ones, log_size = jnp.ones_like(grid[:, :1]), lax.stop_gradient(message.log_size)
    series = Terms(
        ones,
        message.log_scale[:, None],
        message.width[:, None],
        scales.log_unit(order)[:, None],
        pad(message.series, 0, 1)[..., None],
    )
    value, top = transfer.evaluate(series, grid)
    rest = message.value * jnp.exp(message.log_size - log_size) - value * _exp(top - log_size)
    is_saturated = scales.is_saturated[:, None]
    least = jnp.where(is_saturated, scales.least_width[:, None], 0.0)
    rest -= _exp(_log_poisson_tail(order, grid * least) - log_size)

    offsets = _offsets(lax.stop_gradient(message), grid, least, order)
    logs = (order * jnp.log(grid) - log_size)[:, None] - offsets[..., None] * grid[:, None]
    peaks = logs.max(axis=-1)
    # Across a gap, the kernels miss more than the fit can show.
    gaps = jnp.maximum(scales.coarseness(resolution) / 2.5, 1.0)
    gaps = jnp.where(grid * scales.width[:, None] > order, gaps, 1.0)
    # Where the series underflows, the message is e^-600 of what it is higher up. It is not fitted.
    is_fitted = jnp.abs(value) > 1e-6
    shapes = once(jnp.where(is_fitted[:, None], jnp.exp(logs - peaks[..., None]), 0.0))
    weights = _fit(shapes, jnp.where(is_fitted, rest, 0.0), gaps * doubt)
    kernels = Terms(
        jnp.where(message.width[:, None] > 0, weights, 0.0),
        -peaks,
        offsets,
        jnp.zeros_like(peaks),
        pad(jnp.ones_like(peaks)[None], order, 0),
    )
    parts = kernels, series, *_poisson_tail(is_saturated, least, order, doubt)
    return Terms(*(jnp.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))


def _offsets(message: Message, grid: GridValues, least: Array, order: int) -> TermValues:
    """The x whose kernels touch the message at every other point, eased into (least, width)."""
    # The message's slope in log V, from the points on either side.
    logs = jnp.pad(jnp.stack([message.log_size, jnp.log(grid)]), ((0, 0), (0, 0), (1, 0)), "edge")
    rise, run = logs[..., 2::2] - logs[..., :-2:2]
    grid, span = grid[:, ::2], jnp.maximum(message.width[:, None] - least, 0.0)
    x = jnp.hypot((order - jnp.clip(rise / run, 0, order - 1)) / grid, least) - least
    smaller, larger = jnp.minimum(x, span), jnp.maximum(x, span)
    eased = smaller * (1 + (smaller / larger) ** 4) ** -0.25
    # The message at the grid's top also draws on smaller x. The shapes here are empirical.
    return least + eased * (1 - 0.8 * grid**2)


def _fit(kernels: Array, target: GridValues, doubt: GridValues) -> TermValues:
    """Least squares for kernels of (rows, terms, points), whose values are at most 1."""
    count = kernels.shape[1]
    # Kernels may be nearly alike. The ridge is the least that keeps the factorisation safe.
    ridge = 8 * count * jnp.finfo(kernels.dtype).eps
    gram = jnp.einsum("rip,rjp->rij", kernels, kernels, precision="highest")
    factor = _inverse_cholesky(gram + np.eye(count, dtype=gram.dtype) * ridge * (gram + 1))

    def solve(values: GridValues) -> TermValues:
        moments = once(jnp.sum(kernels * values[:, None], axis=-1))
        return jnp.sum(
            factor * once(jnp.sum(factor * moments[:, None], axis=-1))[..., None], axis=1
        )

    fixed = lax.stop_gradient(target)
    misses = jnp.abs(once(fixed - jnp.sum(kernels * solve(fixed)[..., None], axis=1)))
    # The fit has one weight for two points, so it misses more between them than on them.
    misses = 2 * jnp.maximum(misses, jnp.pad(misses[:, 1:], ((0, 0), (0, 1))))
    return solve(once(target + misses * doubt))


def _inverse_cholesky(gram: Array) -> Array:
    """T with T L = 1, where L L' is ``gram``. The rows are on the first axis.

    Solving L T = 1 instead would cost the fit half its digits, so it takes two loops. JAX's
    batched LAPACK calls wait on XLA's own threads, and two at once can hang on two cores.
    """
    gram = once(jnp.moveaxis(gram, 0, -1))
    count, places = len(gram), jnp.arange(len(gram))[:, None]

    # Both loops keep a matrix by its columns, so each step sums over the first axis.
    def factorise(j: Array, columns: Array) -> Array:
        rest = once(gram[j] - jnp.sum(columns * columns[:, j, None], axis=0))
        return columns.at[j].set(jnp.where(places >= j, rest * lax.rsqrt(rest[j]), 0.0))

    def invert(step: Array, columns: Array) -> Array:
        j = count - 1 - step
        rest = once((places == j) - jnp.sum(columns * factor[j, :, None], axis=0))
        return columns.at[j].set(rest / factor[j, j])

    factor = lax.fori_loop(0, count, factorise, jnp.zeros_like(gram))
    return lax.fori_loop(0, count, invert, jnp.zeros_like(gram)).T


def _poisson_tail(is_saturated: Array, least: Array, order: int, doubt: Array) -> list[Terms]:
    """1 - exp(-V least) (the series of exp(V least) to degree order - 1)."""
    ones, log_size = jnp.ones_like(least), jnp.where(is_saturated, 0.0, ABSENT).astype(least.dtype)
    unit = 1 / (1 + least / order)
    series = pad(transfer.exponential_series(least * unit, order), 0, 1)
    # The difference is lifted clear of its rounding. If that is half of a mass, it is given up.
    lift = 64 * order * jnp.finfo(least.dtype).eps * (1 + 2 * MOST_ERROR * doubt)
    return [
        Terms(-ones, log_size, least, jnp.log(unit), series),
        Terms(ones + lift, log_size, 0 * ones, 0 * ones, pad(ones[None], 0, order)),
    ]


def _log_poisson_tail(count: int, mean: Array) -> Array:
    """log P(Poisson(mean) >= count), for a mean of up to ``gamma_quantile(count)``."""
    last = math.ceil(gamma_quantile(count) + 9 * math.sqrt(gamma_quantile(count)) + 10)
    ratios = np.cumprod(np.append(1.0, count / np.arange(count + 1, last))).astype(mean.dtype)
    total = transfer.horner(jnp.asarray(ratios), mean / count)
    return count * jnp.log(mean) - mean - math.lgamma(count + 1) + jnp.log(total)


def _exp(x: Array) -> Array:
    """For a factor of a value that may have underflowed to 0."""
    return jnp.exp(jnp.minimum(x, 0.95 * transfer.log_range(x)))
