"""Censored tables, and the statistics by which the checks compare them.

The same code computes a statistic of the real data and of each simulated table. The statistics are
the Kaplan-Meier curve and Kendall's tau. Either may be *pooled*, which means that several columns,
or several pairs of columns, are counted together as one sample.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np

from numpyro_nac.checks.windows import positions
from numpyro_nac.data.concordance import Order, count_earlier, read_orders
from numpyro_nac.distributions.nested import NestedArchimedean
from numpyro_nac.tree import Column

Pool: TypeAlias = bool | Mapping[str, Sequence[Column]] | None


class Table(NamedTuple):
    """A real or simulated table with its masks, as NumPy arrays of shape (rows, columns).

    A cell's value is exact unless one of the masks is set there.
    """

    value: np.ndarray
    right_censored: np.ndarray
    left_censored: np.ndarray
    missing: np.ndarray

    def finite(self) -> Table:
        """Return the table with each cured cell right-censored at the last time, in place of inf.

        The last time is the largest finite value in the table, so a cured cell still comes after
        every event.
        """
        is_cured = (self.value == np.inf) & ~self.missing
        if not is_cured.any():
            return self
        last = self.value[np.isfinite(self.value) & ~self.missing].max(initial=0.0)
        value = np.where(is_cured, last, self.value)
        return self._replace(value=value, right_censored=self.right_censored | is_cured)


def product_limit(
    time: np.ndarray,
    is_event: np.ndarray,
    entry: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the Kaplan-Meier estimate of a survival function.

    SciPy's ``ecdf`` would do this, but it has neither weights nor delayed entry.

    Args:
        time: Each subject's time of event or of right-censoring.
        is_event: Whether that time is an event.
        entry: The time after which each subject is at risk, if entry is delayed.
        weights: Each subject's weight. The events and the numbers at risk are then sums of weights.

    Returns:
        The distinct event times, and the estimates. The second array is one longer than the first:
        it starts with 1, and then has the estimate just after each event time.
    """
    weights = np.ones(len(time)) if weights is None else weights
    times, index = np.unique(time[is_event], return_inverse=True)
    events = np.bincount(index, weights[is_event], len(times))

    def weight_from(start: np.ndarray) -> np.ndarray:
        """For each event time, the weight of the rows whose ``start`` is that time or later."""
        times_reached = np.searchsorted(times, start, side="right")
        return np.bincount(times_reached, weights, len(times) + 1)[:0:-1].cumsum()[::-1]

    at_risk = weight_from(time) - (0.0 if entry is None else weight_from(entry))
    return times, np.append(1.0, np.cumprod(1 - events / np.maximum(at_risk, events)))


def pooled_taus(table: Table, pools: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return Kendall's tau of a censored table, for each pool of pairs of columns.

    As in ``empirical_tau``, two rows count only if censoring leaves their order certain in both
    columns. The concordant and discordant counts are summed over a pool before their ratio is
    taken, and a pool with no such rows gives NaN.

    ``pools`` gives the number of each pair's pool, for the pairs in the order of
    ``np.triu_indices``. With ``weights``, two rows count as the product of their weights.
    """
    value, *masks = table
    _, orders = read_orders(value, None, **dict(zip(Table._fields[1:], masks, strict=True)))

    def count(first: Order, second: Order) -> float:
        """Count, or weigh, the pairs of rows in which one is surely earlier in both orders."""
        if weights is None:
            return count_earlier(first, second).sum()
        return _weigh_ordered_pairs(first, second, weights)

    counts = [
        [count(rising, way) for way in second] for (rising, _), second in combinations(orders, 2)
    ]
    agree, disagree = (np.bincount(pools, x) for x in np.transpose(counts))
    with np.errstate(invalid="ignore"):
        return (agree - disagree) / (agree + disagree)


def _weigh_ordered_pairs(first: Order, second: Order, weights: np.ndarray) -> float:
    """Sum w[a] w[b] over the pairs of rows in which a is surely before b in both orders.

    This is the weighted count of concordant pairs for Kendall's tau, in n log n steps.

    Each row is listed twice, as an a and as a b, and the list is sorted by the first order. One
    rank in the second order is below another if it has the 0 at the highest bit where they differ.
    So for each bit, we group the list by the higher bits, and give each b that has a 1 the weight
    of the earlier a's in its group that have a 0.
    """
    order = np.argsort(np.concatenate([2 * first.end + 1, 2 * first.start]))
    ranks = np.concatenate([second.end, second.start])[order]
    is_a, weights = order < len(weights), np.tile(weights, 2)[order]
    total = 0.0
    for bit in reversed(range(int(ranks.max()).bit_length())):
        has_one = ranks & (1 << bit) > 0
        before = np.append(0.0, np.cumsum(weights * (is_a & ~has_one))[:-1])
        starts_group = np.diff(ranks >> (bit + 1), prepend=-1) != 0
        before_group = np.maximum.accumulate(before * starts_group)
        total += np.sum(weights * (~is_a & has_one) * (before - before_group))
        order = np.argsort(has_one, kind="stable")
        ranks, is_a, weights = ranks[order], is_a[order], weights[order]
    return total


def column_groups(
    pool: Pool, components: Sequence[NestedArchimedean]
) -> list[tuple[Column, list[int]]]:
    """Read a plot's ``pool`` argument, and return the groups of columns to draw together.

    A mapping names the groups. True groups the columns in which the copula is symmetric, in every
    one of a mixture's ``components``. Any column that is left over is a group by itself.

    Returns:
        A list of (name, positions of the columns), in column order, that has each column once.
    """
    if not isinstance(pool, bool | np.bool_ | Mapping | None):
        raise TypeError(f"pool is {pool!r:.80}. Pass True, False or a dict of lists of columns.")
    tree = components[0].tree
    groups: list[tuple[Column, list[int]]] = []
    if isinstance(pool, Mapping):
        for name, members in pool.items():
            if isinstance(members, str) or not np.iterable(members) or not list(members):
                raise ValueError(f"pool[{name!r}] is {members!r}. Pass a list of columns.")
            groups.append((name, positions(list(members), tree.columns)))
    elif pool:
        # The copula is symmetric in the columns of one node that have the same ``survival``.
        kinds = [(c.tree.column_nodes, np.broadcast_to(c.survival, tree.dim)) for c in components]
        keys = [tuple(x[i] for kind in kinds for x in kind) for i in range(tree.dim)]
        for key in dict.fromkeys(keys):
            alike = [i for i, other in enumerate(keys) if other == key]
            if len(alike) > 1:
                groups.append((_describe([tree.columns[i] for i in alike], tree.dim), alike))
    taken = [column for _, group in groups for column in group]
    if len(set(taken)) < len(taken):
        raise ValueError("pool names a column twice. Put each in at most one group.")
    groups += [(name, [i]) for i, name in enumerate(tree.columns) if i not in taken]
    return sorted(groups, key=lambda group: min(group[1]))


def _describe(columns: list[Column], dim: int) -> str:
    """Return a short label for a group of two or more of the ``dim`` columns."""
    if len(columns) == dim:
        return "all columns"
    first, second, *rest = columns
    return f"{first} + {len(rest) + 1} more" if rest else f"{first} + {second}"
