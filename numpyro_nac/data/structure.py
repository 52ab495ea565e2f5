"""Learn a tree from Kendall's tau between each pair of columns.

The columns are clustered into a binary tree, and then nodes that are not clearly more dependent
than their parents are merged away.

The evidence on a pair of columns is kept as a *tally*, shaped (2, batches). It counts the
concordant and the discordant partners of the rows in each batch, divided by the number of rows that
are seen in both columns. Adding tallies pools their taus, as in the Mantel-Haenszel estimator, and
leaving out one batch at a time gives a jackknife standard error.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from jax.typing import ArrayLike
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from scipy.special import comb, ndtri

from numpyro_nac.data.concordance import Order, count_earlier, read_orders
from numpyro_nac.tree import Column, Tree

# A tau counts as known from this much information. Complete columns reach it with 21 rows, and
# heavily censored ones with about 10 events.
_LEAST_INFORMATION = 10.0
# Past this many rows times pairs, the jackknife leaves out a batch of rows at a time.
_MOST_STORED, _FEWEST_BATCHES = 2**23, 100
# Censoring is uneven if one column can order this many times as many pairs of rows as another.
_UNEVEN = 1.1  # empirical


def suggest_tree(
    value: ArrayLike,
    *,
    columns: Iterable[Column] | None = None,
    right_censored: ArrayLike | None = None,
    left_censored: ArrayLike | None = None,
    interval_censored: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    missing: ArrayLike | None = None,
    alpha: float = 0.01,
    min_gap: float = 0.02,
) -> Tree:
    """Propose a ``Tree`` whose groups are the columns that depend on each other most.

    Columns are clustered by average linkage on ``empirical_tau``. A node is then merged into its
    parent unless its tau is clearly higher. The same data always give the same tree.

    It warns of columns that it cannot place, which hang from the root, of negative dependence, and
    of censoring so uneven that the bias of ``empirical_tau`` may itself have formed groups.

    Args:
        value: The data, shaped ``(rows, dim)``.
        columns: The columns' names. By default they are a data frame's own, or else positions.
        right_censored: True where X > value.
        left_censored: True where X <= value.
        interval_censored: True where value < X <= upper.
        upper: The upper ends of the intervals.
        missing: True where nothing is known of the cell.
        alpha: Approximately the largest probability of keeping a group that is only noise. A lower
            value gives a flatter tree.
        min_gap: The least by which a group's tau must exceed its parent's. A higher value gives a
            flatter tree.

    Returns:
        A tree of all the columns, whose groups are named ``node1``, ``node2`` and so on.

    Raises:
        ValueError: If ``alpha`` or ``min_gap`` is out of range, or the masks do not fit the data.

    Example:
        >>> import numpy as np
        >>> import numpyro_nac as nac
        >>> rng = np.random.default_rng(0)
        >>> value = rng.normal(size=(500, 5)) + rng.normal(size=(500, 2))[:, [0, 1, 0, 1, 1]]
        >>> nac.suggest_tree(value, columns=["a", "b", "c", "d", "e"])
        root
        ├── node1: a, c
        └── node2: b, d, e
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha is {alpha!r}. Pass a probability between 0 and 1, such as 0.01.")
    if not 0 <= min_gap < 1:
        raise ValueError(f"min_gap is {min_gap!r}. Pass a difference in tau, from 0 to below 1.")
    flat, orders = read_orders(
        value,
        columns,
        right_censored=right_censored,
        left_censored=left_censored,
        interval_censored=interval_censored,
        upper=upper,
        missing=missing,
    )
    if flat.dim == 1:
        return flat
    tallies = _tally_pairs(orders)
    placed = np.flatnonzero(squareform(_is_known(tallies)).any(axis=1))
    _warn_of_unplaced(flat, placed)
    _warn_of_negative(flat, tallies)
    if not placed.size:
        return flat
    root = _collapse(_cluster(tallies, placed), alpha, min_gap)
    if root.children:
        _warn_of_uneven_censoring({flat.columns[column]: orders[column][0] for column in placed})
    return Tree(root.spec(flat.columns), flat.columns)


def _tally_pairs(orders: list[tuple[Order, Order]]) -> np.ndarray:
    """Return the tally of every pair of columns, in the order of SciPy's condensed matrices.

    ``orders`` has each column's ascending and descending order of the rows.
    """
    count, rows = len(orders) * (len(orders) - 1) // 2, len(orders[0][0].start)
    batches = min(rows, max(_MOST_STORED // count, _FEWEST_BATCHES))
    # A fixed shuffle, so that the batches are alike even if the rows are sorted or periodic.
    batch = np.random.default_rng(0).permutation(rows) % batches
    is_seen = [_is_seen(rising) for rising, _ in orders]
    tallies = np.zeros((count, 2, batches))
    for tally, (i, j) in zip(tallies, combinations(range(len(orders)), 2), strict=True):
        (up, down), (other_up, other_down) = orders[i], orders[j]
        agree = count_earlier(up, other_up) + count_earlier(down, other_down)
        disagree = count_earlier(up, other_down) + count_earlier(down, other_up)
        tally[:] = np.bincount(batch, agree), np.bincount(batch, disagree)
        tally /= max(int(np.count_nonzero(is_seen[i] & is_seen[j])), 1)
    return tallies


def _is_seen(order: Order) -> np.ndarray:
    """Mark the rows that a column can put before or after at least one other row."""
    return (order.start > 0) | (order.end < order.start.max())


def _is_known(tally: np.ndarray) -> np.ndarray:
    """Whether a tally has enough ordered pairs of rows to estimate a tau from.

    Its information is half of its sum, and one more row moves tau by up to about 1 / information.
    """
    return tally.sum(axis=(-2, -1)) / 2 >= _LEAST_INFORMATION


def _tau(tally: np.ndarray) -> tuple[float, np.ndarray]:
    """Return a tally's tau, and the change in that tau when each batch of rows is left out.

    The squares of those changes sum to the jackknife variance of tau.
    """
    net, total = tally[0] - tally[1], tally[0] + tally[1]
    tau = net.sum() / total.sum()
    # Each pair of rows is in the tally twice, once for each row, hence the half.
    return tau, (tau * total - net) / np.maximum(total.sum() / 2 - total, 1.0)


def _standard_error(moves: np.ndarray) -> float:
    """Return the jackknife standard error, given the change from leaving out each batch."""
    return np.sqrt(moves @ moves + np.finfo(float).eps)  # a tau of 1 or -1 does not move


@dataclass(eq=False)
class _Node:
    """A group in the tree that is being learned.

    Attributes:
        leaves: The positions of the columns that hang directly from it.
        children: The groups directly below it.
        tally: The sum of the tallies of the pairs of columns whose lowest common node it is.
    """

    leaves: list[int]
    children: list[_Node]
    tally: np.ndarray

    @property
    def size(self) -> int:
        """The number of leaves and groups directly below this node."""
        return len(self.leaves) + len(self.children)

    def absorb(self, child: _Node) -> None:
        """Merge a child into this node, which takes over its leaves, children and tally."""
        self.children.remove(child)
        self.children += child.children
        self.leaves += child.leaves
        self.tally += child.tally

    def first_leaf(self) -> int:
        """Return the lowest position of any column in this group, by which siblings are sorted."""
        return min(self.leaves + [child.first_leaf() for child in self.children])

    def spec(self, columns: tuple[Column, ...]) -> list[Column | list]:
        """Return this group as the nested lists of column names that ``Tree`` takes."""
        children = sorted(self.children, key=_Node.first_leaf)
        return [columns[leaf] for leaf in self.leaves] + [child.spec(columns) for child in children]


def _cluster(tallies: np.ndarray, placed: np.ndarray) -> list[_Node]:
    """Cluster columns by average linkage on tau, and return the binary tree's nodes, root last.

    ``placed`` has the positions of the columns that have a known tau with at least one other.
    """
    index = squareform(np.arange(len(tallies)))[np.ix_(placed, placed)]
    known = squareform([_tau(tally)[0] if _is_known(tally) else np.nan for tally in tallies])
    tau = known[np.ix_(placed, placed)]
    links = np.nan_to_num(tau)
    for i, j in np.argwhere(np.isnan(tau)):
        # In any tree, two columns are at least as close as the weaker of their links to a third.
        tau[i, j] = np.minimum(links[i], links[j]).max()
    members = [[position] for position in range(len(placed))]
    nodes: list[_Node] = []
    for sides in linkage(1 - squareform(tau), "average")[:, :2].astype(int):
        first, second = (members[side] for side in sides)
        members.append(first + second)
        leaves = [placed[side] for side in sides if side < len(placed)]
        children = [nodes[side - len(placed)] for side in sides if side >= len(placed)]
        nodes.append(_Node(leaves, children, tallies[index[np.ix_(first, second)]].sum((0, 1))))
    return nodes


def _collapse(nodes: list[_Node], alpha: float, min_gap: float) -> _Node:
    """Merge away the groups that the data do not support, and return the root.

    The node that is least distinct from its parent is merged into it, until all that remain pass
    the test at level ``alpha`` and exceed their parents' tau by ``min_gap``.
    """
    while len(nodes) > 1:
        edges = [(parent, child) for parent in nodes for child in parent.children]
        scores = np.array([_separation(*edge, min_gap) for edge in edges])
        # Clustering chose each group as the best of all those of its size among its siblings.
        # So the level is divided among all those and the edges, by Bonferroni's rule. Below 1/2 the
        # threshold is positive, and a gap under min_gap always fails.
        choices = comb(
            [parent.size + child.size - 1 for parent, child in edges],
            [child.size for _, child in edges],
        )
        needed = -ndtri(np.clip(alpha / len(edges) / choices, np.finfo(float).tiny, 0.49))
        failing = np.flatnonzero(scores < needed)
        if not failing.size:
            break
        parent, child = edges[failing[scores[failing].argmin()]]
        parent.absorb(child)
        nodes.remove(child)
    return nodes[-1]


def _separation(parent: _Node, child: _Node, min_gap: float) -> float:
    """Return the number of standard errors by which a child's tau exceeds its parent's.

    The result is not positive if the gap is at most ``min_gap``, or if the child's tau is unknown.
    """
    if not _is_known(child.tally):
        return -np.inf
    tau, moves = _tau(child.tally)
    # Groups that were never seen together stay apart, and no node has a tau below zero.
    base, base_moves = _tau(parent.tally) if _is_known(parent.tally) else (0.0, np.zeros(1))
    base = max(base, 0.0)
    if tau - base <= min_gap:
        return tau - base - min_gap
    # Compare on Fisher's scale, since otherwise a tau that is high by luck would also seem precise.
    tau = min(tau, np.nextafter(1.0, 0.0))
    moves = moves / (1 - tau**2) - base_moves / (1 - base**2)
    return (np.arctanh(tau) - np.arctanh(base)) / _standard_error(moves)


def _warn_of_unplaced(flat: Tree, placed: np.ndarray) -> None:
    """Warn of the columns that are not in ``placed``, because none of their taus is known."""
    if names := [name for column, name in enumerate(flat.columns) if column not in placed]:
        warnings.warn(
            f"The data say too little to place the columns {names}, so they hang from the root. "
            "Each is constant, or has too few events or too few rows in common with any other.",
            stacklevel=3,
        )


def _warn_of_negative(flat: Tree, tallies: np.ndarray) -> None:
    """Warn if some pair of columns has a clearly negative tau, which no nested tree can model."""
    # By Bonferroni's rule, independent columns set this off about once in 10,000 tables at most.
    negative, needed = {}, ndtri(1e-4 / len(tallies))
    for names, tally in zip(combinations(flat.columns, 2), tallies, strict=True):
        if _is_known(tally):
            tau, moves = _tau(tally)
            if tau < needed * _standard_error(moves):
                negative[names] = tau
    if negative:
        (first, second), tau = min(negative.items(), key=lambda item: item[1])
        others = f", as do {len(negative) - 1} more pairs" if len(negative) > 1 else ""
        warnings.warn(
            f"Columns {first!r} and {second!r} depend negatively (tau = {tau:.2f}){others}. Only a "
            "flat pair can model that, so the tree treats it as independence. If a column runs "
            "the other way, negate it.",
            stacklevel=3,
        )


def _warn_of_uneven_censoring(orders: dict[Column, Order]) -> None:
    """Warn if some column can order a much smaller fraction of the pairs of rows than another.

    Censoring biases ``empirical_tau``, so the most censored columns may then look like a group.
    """
    orderable = {
        name: count_earlier(order, order).sum() / comb(_is_seen(order).sum(), 2)
        for name, order in orders.items()
    }
    # About two standard errors, as a factor, of a fraction that rests on this many rows.
    margin = {name: np.exp(2 / np.sqrt(len(order.predecessors))) for name, order in orders.items()}
    best = max(orderable, key=lambda name: orderable[name] / margin[name])
    worst = min(orderable, key=lambda name: orderable[name] * margin[name])
    if orderable[best] / margin[best] > _UNEVEN * orderable[worst] * margin[worst]:
        warnings.warn(
            f"Censoring or ties are uneven: {orderable[best]:.0%} of pairs of rows can be "
            f"ordered in column {best!r}, but {orderable[worst]:.0%} in {worst!r}. Unless the "
            "copula is close to Clayton, that alone can form groups, so compare this tree's fit "
            "with a simpler one's.",
            stacklevel=3,
        )
