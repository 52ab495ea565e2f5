"""Describe the values that have positive probability as ranges, which a copula can work with.

A continuous value has a density, but two kinds of value have a point mass. One is a whole number k
under a discrete margin, which is the range (k - 1, k]. The other is the infinite time of a subject
who is cured under a ``Cure`` margin, which is the range above the largest float.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.censoring.boxes import most_error
from numpyro_nac.censoring.masks import Cells, Censoring
from numpyro_nac.jax_utils.concrete import AnyArray, Mask, array_module, where
from numpyro_nac.margins.atoms import largest_time
from numpyro_nac.margins.columns import Margins
from numpyro_nac.numerics.logspace import Level, log_add


def row_cells(censoring: Censoring, value: AnyArray, margins: Margins) -> Cells:
    """Return the bounds of each cell of the data, with every point mass written as a range.

    Under a ``Cure`` margin, a cell that is right-censored at inf counts as cured, just as one that
    is observed at inf does.
    """
    cells = as_ranges(censoring.cells(value), margins)
    if not margins.have_cure.any():
        return cells
    is_cured = margins.have_cure & (cells.lower == np.inf)
    return cells._replace(lower=where(is_cured, largest_time(), cells.lower))


def as_ranges(cells: Cells, margins: Margins) -> Cells:
    """Return the cells with each observed point mass replaced by the range that it stands for.

    Those cells no longer count as observed. The bounds of a censored cell in a discrete column are
    rounded down to whole numbers. Applying the function a second time changes nothing.
    """
    lower, upper, observed = cells
    if (is_discrete := margins.are_discrete).any():
        floor = array_module(cells).floor
        lower = where(is_discrete, floor(lower) - where(observed, 1.0, 0.0), lower)
        upper, observed = where(is_discrete, floor(upper), upper), observed & ~is_discrete
    if margins.have_cure.any():
        is_cured = margins.have_cure & observed & (lower == np.inf)
        lower, observed = where(is_cured, largest_time(), lower), observed & ~is_cured
    return Cells(lower, upper, observed)


class Masses(NamedTuple):
    """The probability of each two-sided cell under its own margin.

    A tiny probability, such as that of a rare count, is lost in the difference of the cell's two
    levels. The margin can often give it directly.

    Attributes:
        log_mass: The log of the probability, or 0 where it is not known.
        error: The estimated error of ``log_mass``, or 0 where it is not known.
        is_known: Whether the margin gave a positive probability that is accurate enough to use.
        is_empty: Whether the cell has the probability 0.
    """

    log_mass: Array
    error: Array
    is_known: Array
    is_empty: Array


def masses_and_far_level(
    log_mass: Array, error: Array, is_bounded: Mask, near: Array, far: Array
) -> tuple[Masses, Array]:
    """Recompute the far level of each narrow two-sided cell from the cell's own probability.

    If the cell holds less than half of the near level u, the far level is taken as u - mass. The
    two levels then have the same error, which cancels in the cell's width.

    Args:
        log_mass: The log of each cell's probability under its margin.
        error: The estimated error of that log.
        is_bounded: Whether both ends of the cell lie inside the margin's support.
        near: log(-log u) at the near bound.
        far: log(-log u) at the far bound, as the margin gave it.

    Returns:
        The probabilities that can be trusted, and the improved ``far``.
    """
    is_known = (error < most_error(error.dtype) / 100) & is_bounded
    is_empty = (far == -jnp.inf) | (is_known & (log_mass == -jnp.inf))
    is_known &= ~is_empty
    log_mass = jnp.where(is_known, log_mass, 0.0)
    log_fraction = log_mass + jnp.exp(jnp.where(is_known, near, 0.0))
    is_small = is_known & (log_fraction < -np.log(2))
    step = Level.from_log_complement(jnp.where(is_small, log_fraction, -1.0)).loglog
    far = jnp.where(is_small, log_add(near, step), far)
    return Masses(log_mass, jnp.where(is_known, error, 0.0), is_known, is_empty), far
