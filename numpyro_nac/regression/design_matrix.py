"""The covariates of every cell, the check that they are not collinear, and their natural scales.

A design is a dict from the name of a column of the design matrix to its value in every cell, shaped
(ids, outcomes). It is NaN in a cell that has no row, or whose outcome's formula lacks that column.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg

from numpyro_nac.data.frames.table import listed
from numpyro_nac.regression.variables import Records

Design = dict[str, np.ndarray]

# A column is collinear if less than this fraction of its spread is its own, as in R's lm.
_COLLINEAR = 1e-7
_RARE_LEVEL = "For a factor, look for a rare or misspelled level that has no data there."


def add_to_design(
    design: Design, columns: Sequence[str], matrix: np.ndarray, records: Records
) -> None:
    """Put one formula's matrix, which has a row for each record, into the cells of a design."""
    for name, by_record in zip(columns, matrix.T, strict=True):
        cells = np.append(by_record, np.nan)[records.index]
        design[name] = np.where(records.index >= 0, cells, design.get(name, np.nan))


def by_id(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one of each id's values in a column of a design, and whether the id has others."""
    highest, lowest = np.fmax.reduce(cells, axis=1), np.fmin.reduce(cells, axis=1)
    return highest, highest > lowest


class Predictors(NamedTuple):
    """A centred design, packed so that the linear predictor is cheap to compute.

    Attributes:
        per_id: The columns that all of an id's cells have in common, as (ids, columns).
        per_cell: The other columns, as (columns, ids, outcomes).
        is_per_id: Which of the two holds each column of the design.
    """

    per_id: np.ndarray
    per_cell: np.ndarray
    is_per_id: tuple[bool, ...]

    @classmethod
    def pack(
        cls, design: Design, centres: Mapping[str, np.ndarray], shape: tuple[int, ...]
    ) -> Predictors:
        """Centre the columns named in ``centres``, in that order. A cell with no value gets 0."""
        per_id, per_cell, is_per_id = [], [], []
        for name, centre in centres.items():
            cells = design[name] - centre
            common, varies = by_id(cells)
            is_per_id.append(not varies.any())
            if is_per_id[-1]:
                per_id.append(np.nan_to_num(common))
            else:
                per_cell.append(np.nan_to_num(cells))
        by_row = np.reshape(per_id, (len(per_id), shape[0])).T
        return cls(by_row, np.reshape(per_cell, (len(per_cell), *shape)), tuple(is_per_id))

    def times(self, coefficients: Sequence[Array]) -> Array:
        """Return the linear predictor, given a vector over the outcomes for each column.

        A vector of length 1 serves all outcomes, and the result may have only one column then.
        """
        total = jnp.zeros((len(self.per_id), 1))
        pairs = list(zip(coefficients, self.is_per_id, strict=True))
        if common := [vector for vector, is_common in pairs if is_common]:
            total = self.per_id @ jnp.stack(jnp.broadcast_arrays(*common))
        if others := [vector for vector, is_common in pairs if not is_common]:
            total += (self.per_cell * jnp.stack(jnp.broadcast_arrays(*others))[:, None]).sum(0)
        return total


class Spread(NamedTuple):
    """Two measures of how far a column of the design varies, in its own unit.

    Attributes:
        overall: Its standard deviation, or the gap between its values if it has only two.
        own: The same, reduced to the part that the other columns do not explain. In
            ``year * treatment``, the coefficient of treatment is its effect in the year 0, and may
            be huge. A prior that is scaled by this measure is weak for such a coefficient too.
    """

    overall: float
    own: float


def measure_spreads(
    groups: Sequence[tuple[str, Design]], shared: Sequence[str]
) -> list[dict[str, Spread]]:
    """Return each column's spread in each group of cells, or raise if columns are collinear.

    Args:
        groups: For each set of cells that has its own baseline, a phrase for messages, such as
            " for 'death'", and each of its columns as a vector.
        shared: The columns that have one coefficient for all groups.
    """
    spreads, centred_parts, residual_parts = [], [], []
    for where, columns in groups:
        size = len(next(iter(columns.values()), ()))
        own = [name for name in columns if name not in shared]
        matrix = _centred([columns[name] for name in own], size)
        spreads.append(_spreads(own, matrix, matrix, where))
        common = _centred([columns.get(name, np.zeros(size)) for name in shared], size)
        basis = np.linalg.qr(matrix)[0]
        centred_parts.append(common)
        residual_parts.append(common - basis @ (basis.T @ common))
    pooled = _spreads(shared, np.vstack(centred_parts), np.vstack(residual_parts), "")

    def with_gap(spread: Spread, values: np.ndarray) -> Spread:
        """Use the gap for an indicator, so that a rare level does not get a wider prior."""
        distinct = np.unique(values)
        gap = distinct[1] - distinct[0] if len(distinct) == 2 else spread.overall
        return Spread(float(gap), float(spread.own * gap / spread.overall))

    for name, spread in pooled.items():
        pooled[name] = with_gap(spread, np.concatenate([x[name] for _, x in groups if name in x]))
    return [
        {name: with_gap(spread, columns[name]) for name, spread in found.items()} | pooled
        for found, (_, columns) in zip(spreads, groups, strict=True)
    ]


def _centred(columns: Sequence[np.ndarray], size: int) -> np.ndarray:
    """Return the columns less their means, as a matrix. What is only rounding becomes 0."""
    matrix = np.reshape(columns, (len(columns), size)).T
    if not matrix.size:
        return matrix
    varies = np.ptp(matrix, axis=0) > 1e-13 * np.abs(matrix).max(axis=0)
    return np.where(varies, matrix - matrix.mean(axis=0), 0.0)


def _spreads(
    names: Sequence[str], centred: np.ndarray, residuals: np.ndarray, where: str
) -> dict[str, Spread]:
    """Measure some columns, given also what is left of them once other columns are removed."""
    if not names:
        return {}
    lengths = np.linalg.norm(centred, axis=0)
    for name in [name for name, length in zip(names, lengths, strict=True) if not length]:
        raise ValueError(
            f"The term {name!r} has the same value in every row{where}, so it is collinear with "
            "the baseline. Leave it out there, or share the baseline with shared=True. "
            f"{_RARE_LEVEL}"
        )
    triangle = np.zeros((len(names), len(names)))
    triangle[: len(residuals)] = np.linalg.qr(residuals / lengths, mode="r")
    for index in np.flatnonzero(np.abs(np.diag(triangle)) < _COLLINEAR)[:1]:
        weights = np.linalg.solve(triangle[:index, :index], triangle[:index, index])
        others = [name for name, x in zip(names, weights, strict=False) if abs(x) > 1e-5]
        raise ValueError(
            f"The term {names[index]!r} is collinear with {listed(others) or 'the unshared terms'}"
            f"{where}, so the data cannot tell their coefficients apart. Leave one of them out. "
            f"{_RARE_LEVEL}"
        )
    # The rows of the inverse have the lengths 1 / sqrt(1 - R²), for each column on the others.
    inflation = np.linalg.norm(linalg.solve_triangular(triangle, np.eye(len(names))), axis=1)
    deviations = lengths / np.sqrt(len(centred))
    pairs = zip(deviations, deviations / inflation, strict=True)
    return {name: Spread(*pair) for name, pair in zip(names, pairs, strict=True)}
