"""Cells that hold a point mass: a whole number, or a cure's inf. To the copula they are ranges."""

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
    """All that the row says. A cure's cell that is right-censored at inf is cured."""
    cells = as_ranges(censoring.cells(value), margins)
    if not margins.have_cure.any():
        return cells
    is_cured = margins.have_cure & (cells.lower == np.inf)
    return cells._replace(lower=where(is_cured, largest_time(), cells.lower))


def as_ranges(cells: Cells, margins: Margins) -> Cells:
    """The same, with each observed point mass as its range, and discrete bounds rounded down."""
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
    """The margins' own probabilities of the two-sided cells, where levels may not resolve them."""

    log_mass: Array
    error: Array
    is_known: Array
    is_empty: Array


def masses_and_far_level(
    log_mass: Array, error: Array, is_bounded: Mask, near: Array, far: Array
) -> tuple[Masses, Array]:
    """The far bound's log(-log u), from the near one's and the mass if that is the smaller part.

    Then the two levels share their errors, which cancel in the cell's width. ``is_bounded`` marks
    the cells with both ends inside the support.
    """
    is_known = (error < most_error(error.dtype) / 100) & is_bounded
    is_empty = (far == -jnp.inf) | (is_known & (log_mass == -jnp.inf))
    is_known &= ~is_empty
    log_mass = jnp.where(is_known, log_mass, 0.0)
    log_share = log_mass + jnp.exp(jnp.where(is_known, near, 0.0))
    is_small = is_known & (log_share < -np.log(2))
    step = Level.from_log_complement(jnp.where(is_small, log_share, -1.0)).loglog
    far = jnp.where(is_small, log_add(near, step), far)
    return Masses(log_mass, jnp.where(is_known, error, 0.0), is_known, is_empty), far
