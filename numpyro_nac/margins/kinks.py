"""Find the points at which a margin's density jumps or bends.

A quadrature rule converges quickly only where its integrand is smooth, so an integral over a
column is split at these points. They are the breaks of a piecewise hazard and the knots of a
spline. A point that is not listed costs an adaptive rule time, and not accuracy.
"""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_nac.margins.columns import Margins
from numpyro_nac.margins.inspection import components
from numpyro_nac.margins.times.baselines import PiecewiseExponential, SplineHazard


def column_kinks(margins: Margins, column: int, row_shape: tuple[int, ...], dim: int) -> Array:
    """Return the kinks of one column's margin, shaped ``(kinks, *row_shape)``, in no order."""
    if margins.are_uniform:
        return jnp.zeros((0, *row_shape))
    if margins.each:
        return _kinks(margins.each[column], row_shape)
    return _kinks(margins.joint, (*row_shape, dim))[..., column]


def _kinks(margin: dist.Distribution, shape: tuple[int, ...]) -> Array:
    """Return the kinks of a margin and of those that it is built on, shaped ``(kinks, *shape)``."""
    if isinstance(margin, PiecewiseExponential | SplineHazard):
        points = margin.knots[..., 1:] if isinstance(margin, SplineHazard) else margin.breaks
        points = jnp.broadcast_to(jnp.asarray(points, float), (*shape, points.shape[-1]))
        return jnp.moveaxis(points, -1, 0)
    if isinstance(margin, dist.MixtureSameFamily):
        points = _kinks(margin.component_distribution, (*shape, margin.mixture_size))
        return jnp.concatenate(jnp.unstack(points, axis=-1))
    inner = (_kinks(part, shape) for part in components(margin))
    points = jnp.concatenate([jnp.zeros((0, *shape)), *inner])
    if isinstance(margin, dist.TransformedDistribution) and len(points):
        for transform in margin.transforms:
            points = transform(points)
    return points
