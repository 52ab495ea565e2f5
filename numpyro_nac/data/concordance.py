"""Kendall's tau between columns whose cells may be censored or missing.

A censored cell is a range of values, so a column orders only those pairs of rows whose ranges do
not overlap. ``Order`` holds that partial order. Tau comes from counting the pairs of rows that two
columns order alike (concordant) and oppositely (discordant).
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from numpyro_nac.censoring.masks import Cells, find_cell
from numpyro_nac.data.cells import read_array
from numpyro_nac.tree import Column, Tree

# Storing a bit for every pair of rows is faster than counting in n log n, up to these numbers of
# bits in one order and in all orders. Both are empirical. 5,000 rows also keep counts in uint16.
_MOST_BITS, _MOST_BITS_IN_ALL = 5000**2, 2**30


def empirical_tau(
    value: ArrayLike,
    *,
    right_censored: ArrayLike | None = None,
    left_censored: ArrayLike | None = None,
    interval_censored: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    missing: ArrayLike | None = None,
) -> np.ndarray:
    """Estimate Kendall's tau for each pair of columns, from the rows whose order is certain.

    It is (concordant - discordant) / (concordant + discordant), Oakes's renormalised estimator. Two
    rows count only if what is known puts them in order in both columns, so ties do not count.

    Without censoring and ties, this is the usual tau, and cells missing completely at random add no
    bias. **Under censoring it is the tau of the part that can be seen.** That is the copula's tau
    for independent columns, and for a Clayton copula censored on its natural side (right if
    ``survival``, and left if not). Otherwise it is too high if dependence is strongest where cells
    are observed (Gumbel and Joe, censored on that side), and too low if it is strongest where they
    are censored. Wide intervals and heavy ties push it away from zero.

    Args:
        value: The data, shaped ``(rows, dim)``.
        right_censored: True where X > value.
        left_censored: True where X <= value.
        interval_censored: True where value < X <= upper.
        upper: The upper ends of the intervals.
        missing: True where nothing is known of the cell.

    Returns:
        A symmetric ``(dim, dim)`` matrix with ones on the diagonal. It is NaN for two columns in
        which no two rows can be ordered.

    Raises:
        ValueError: If the masks do not fit the data or contradict each other, an interval is empty,
            or a NaN is not marked missing.

    Example:
        >>> import numpy as np
        >>> import numpyro_nac as nac
        >>> time = np.array([[1.0, 2.0], [2.0, 1.0], [3.0, 4.0], [4.0, 3.0]])
        >>> float(nac.empirical_tau(time, right_censored=time > 2.5)[0, 1])
        0.6
    """
    tree, orders = read_orders(
        value,
        None,
        right_censored=right_censored,
        left_censored=left_censored,
        interval_censored=interval_censored,
        upper=upper,
        missing=missing,
    )
    tau = np.eye(tree.dim)
    for i, j in combinations(range(tree.dim), 2):
        (rising, _), (other, falling) = orders[i], orders[j]
        agree, disagree = (count_earlier(rising, way).sum() for way in (other, falling))
        total = agree + disagree
        tau[i, j] = tau[j, i] = (agree - disagree) / total if total else np.nan
    return tau


class Order(NamedTuple):
    """The partial order that one column puts on the rows.

    Row a is surely before row b if ``end[a] < start[b]``. Both are ranks, and not values.
    """

    start: np.ndarray
    end: np.ndarray
    predecessors: np.ndarray
    """The rows that are surely before some other row, sorted by ``end``."""
    earlier: np.ndarray | None = None
    """For small tables: a column of bits for each row, which mark the rows before it."""

    @classmethod
    def of(cls, lower: np.ndarray, upper: np.ndarray, is_lower_open: np.ndarray) -> Order:
        """Return the order of cells that lie between ``lower`` and ``upper``.

        ``is_lower_open`` marks the cells that cannot equal their lower bound. Such a cell comes
        after one that ends exactly there.
        """
        ends, end = np.unique(upper, return_inverse=True)
        start = np.where(
            is_lower_open, ends.searchsorted(lower, "right"), ends.searchsorted(lower, "left")
        )
        predecessors = np.argsort(end)[: np.count_nonzero(end < start.max())]
        return cls(start.astype(np.int32), end.astype(np.int32), predecessors.astype(np.int32))

    def with_bits(self) -> Order:
        """Return this order with ``earlier`` filled in, to count fast in a small table."""
        end = np.pad(self.end, (0, -len(self.end) % 64), constant_values=self.start.max())
        bits = np.packbits(end < self.start[:, None], axis=1).view(np.uint64)
        return self._replace(earlier=np.ascontiguousarray(bits.T))


def read_orders(
    value: ArrayLike, columns: Iterable[Column] | None, **masks: ArrayLike | None
) -> tuple[Tree, list[tuple[Order, Order]]]:
    """Check a user's data and masks, and return the order that each column puts on the rows.

    Returns:
        A flat tree that names the columns, and for each column its ascending and descending order.
    """
    tree, cells = _read_cells(value, columns, masks)
    orders = []
    for lower, upper, observed in zip(*(array.T for array in cells), strict=True):
        # An interval excludes its lower end, so it comes after a cell that ends exactly there.
        rising = Order.of(lower, upper, ~observed)
        orders.append((rising, Order.of(-rising.end, -rising.start, np.zeros_like(observed))))
    if len(cells.lower) ** 2 <= min(_MOST_BITS, _MOST_BITS_IN_ALL // (2 * tree.dim)):
        orders = [(rising.with_bits(), falling.with_bits()) for rising, falling in orders]
    return tree, orders


def count_earlier(first: Order, second: Order) -> np.ndarray:
    """Count, for each row, the rows that are surely before it in both orders.

    With two columns' ascending orders, the counts sum to the number of concordant pairs. With one
    ascending and one descending order, they sum to the number of discordant pairs.
    """
    if first.earlier is not None and second.earlier is not None:
        counts = np.bitwise_count(first.earlier & second.earlier).sum(axis=0, dtype=np.uint16)
        return counts.astype(np.int64)
    predecessors = first.predecessors[second.end[first.predecessors] < second.start.max()]
    rows = np.flatnonzero((first.start > 0) & (second.start > 0))
    stops = np.bincount(first.end[predecessors] + 1, minlength=len(first.end) + 1).cumsum()
    counts = np.zeros(len(first.end), np.int64)
    counts[rows] = _count_below(
        second.end[predecessors], stops[first.start[rows]], second.start[rows]
    )
    return counts


def _count_below(values: np.ndarray, stops: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Count how many of ``values[:stop]`` are below ``limit``, for each stop and limit.

    It takes n log n steps for all the queries together, by a wavelet matrix. Bit by bit from the
    top, values with a 0 move in front of those with a 1, and each query follows the span of values
    that match its limit so far.
    """
    spans = np.stack([np.zeros_like(stops), stops]).astype(np.int32)
    counts = np.zeros(len(stops), np.int32)
    zeros_before = np.zeros(len(values) + 1, np.int32)
    for bit in reversed(range(int(limits.max(initial=0)).bit_length())):
        is_zero = values & (1 << bit) == 0
        np.cumsum(is_zero, dtype=np.int32, out=zeros_before[1:])
        zeros, is_one = zeros_before.take(spans), (limits >> bit) & 1
        counts += is_one * (zeros[1] - zeros[0])
        spans = zeros + is_one * (zeros_before[-1] + spans - 2 * zeros)
        values = np.concatenate([values.compress(is_zero), values.compress(~is_zero)])
    return counts


def _read_cells(
    table: ArrayLike, columns: Iterable[Column] | None, masks: dict[str, ArrayLike | None]
) -> tuple[Tree, Cells]:
    """Return a flat tree of the columns and each cell's bounds. Raise if an interval is empty."""
    tree, value, censoring = read_array(table, columns, masks)
    cells = Cells(*np.broadcast_arrays(*censoring.cells(value)))
    is_empty = ~cells.observed & ~(cells.lower < cells.upper)
    if cell := find_cell(tree, is_empty, cells.lower, cells.upper):
        raise ValueError(
            "The interval in {cell} is ({}, {}], which is empty. Correct its bounds, or mark the "
            "cell missing.".format(*cell.values, cell=cell)
        )
    return tree, cells
