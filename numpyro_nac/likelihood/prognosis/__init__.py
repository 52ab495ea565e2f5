"""Predict one column of a row, given all that the row says.

Every prediction is built from ratios of two likelihoods: that of the row with a further event
added, over that of the row as it stands. A survival probability is one such ratio, and is computed
here. A quantile needs a search over such ratios (``conditional_quantile.py``). A cumulative
incidence and a restricted mean need an integral of them (``incidence.py`` and
``restricted_mean.py``, both through ``adaptive_integral.py``).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.censoring.masks import Cells
from numpyro_nac.jax_utils.concrete import AnyArray, array_module
from numpyro_nac.likelihood.joint import Joint, log_mass


def survival_given_cells(
    joint: Joint,
    cells: Cells,
    column: int,
    times: AnyArray,
    shape: tuple[int, ...],
    most: int | None,
) -> Array:
    """Return P(X[column] > t | cells) for each of ``times``, shaped ``(*shape, len(times))``.

    It is the row's likelihood with the cell's lower bound raised to t, over the likelihood as it
    stands, and it is NaN in a row that is impossible. ``shape`` is the shape of the rows, and
    ``most`` bounds a row's two-sided cells, as for ``log_mass``.
    """
    dim, xp = joint.tree.dim, array_module(cells, times)
    lower, upper = (xp.broadcast_to(end, (*shape, dim)) for end in cells[:2])
    times = xp.moveaxis(xp.broadcast_to(times, (*shape, times.shape[-1])), -1, 0)
    start, stop = lower[..., column], upper[..., column]
    is_within = (times > start) & (times < stop)
    raised = xp.concatenate([start[None], xp.where(is_within, times, start)])
    lower = xp.where(np.arange(dim) == column, raised[..., None], lower)
    if not np.broadcast_to(joint.survival, dim)[column]:  # the new bound makes the cell two-sided
        most = min((most or 0) + 1, dim)
    masses = log_mass(joint, Cells(lower, upper, cells.observed), most)
    ratio = jnp.exp(jnp.where(masses[1:] > masses[0], 0.0, masses[1:] - masses[0]))
    result = jnp.where(is_within, ratio, times < stop)
    return jnp.moveaxis(
        jnp.where(jnp.isfinite(masses[0]) & (times == times), result, jnp.nan), 0, -1
    )
