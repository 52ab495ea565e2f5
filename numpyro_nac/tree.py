"""The tree that groups a copula's columns into nested nodes, and helpers that read it.

A *node* has one generator, and a *leaf* is a column that hangs from a node. Nodes are numbered in
pre-order: the root is 0, and each node comes before its children. A *spec* is the nested lists and
dicts in which a user writes a tree.
"""

from __future__ import annotations

import difflib
import reprlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

import jax
import numpy as np

from numpyro_nac.arrays.containers import is_null

Column = int | str
T = TypeVar("T")

# This depth is far past that of any tree that can be fitted. It ends the walk of a spec that
# contains itself.
_MOST_LEVELS = 1000


@jax.tree_util.register_static
@dataclass(frozen=True, init=False, repr=False)
class Tree:
    """The grouping of a copula's columns into nested nodes.

    Columns in one node depend on each other through that node's generator, and columns in different
    nodes through that of the lowest node that holds both. Nodes are numbered in pre-order, with the
    root first, and a generator's parameters follow that order. A tree is immutable, hashable and
    static under `jit`.

    Args:
        spec: The nested groups. A list is a node. Its items are leaves (a column's index or
            name), lists (unnamed child nodes) or dicts (one named child node for each key). A
            dict at the top is a root with those children.
        columns: The data's column names, in order. It is needed if the leaves are names.
            Columns that `spec` does not mention hang from the root.

    Attributes:
        columns: The column names, or `(0, 1, ...)` if there are none.
        node_names: The name of each node, in pre-order. The first is `"root"`, and an unnamed
            node at position `i` is `"node<i>"`.
        parents: The position of each node's parent; -1 for the root.

    Raises:
        TypeError: If `spec` is not a list or a dict, if `columns` is a string or has no order,
            or if a leaf or a column is neither an int nor a str.
        ValueError: If a leaf is repeated or is not a column, a node is empty, two nodes or two
            columns have one name, or `spec` is over 1,000 levels deep. Without `columns`, also
            if a leaf is a name or the indices have a gap.

    Example:
        >>> import numpyro_nac as nac
        >>> tree = nac.Tree({"eyes": ["left", "right"]}, columns=["kidney", "left", "right"])
        >>> tree
        root: kidney
        └── eyes: left, right
        >>> tree.dim, tree.num_nodes, tree.column_nodes
        (3, 2, (0, 1, 1))
    """

    columns: tuple[Column, ...]
    node_names: tuple[str, ...]
    parents: tuple[int, ...]
    _column_nodes: tuple[int, ...]

    def __init__(self, spec: Any, columns: Iterable[Column] | None = None) -> None:
        if not _is_node(spec):
            raise TypeError(
                "spec must be a list or a dict, such as [[0, 1], [2, 3]], but it is "
                f"{reprlib.repr(spec)}."
            )
        names, parents, leaves = _walk(spec, root_may_be_empty=columns is not None)
        labels = _numbered_columns(leaves) if columns is None else _named_columns(columns)
        object.__setattr__(self, "columns", labels)
        object.__setattr__(self, "node_names", tuple(names))
        object.__setattr__(self, "parents", tuple(parents))
        object.__setattr__(self, "_column_nodes", _place(leaves, labels, names))

    @classmethod
    def from_groups(cls, labels: Mapping[Any, Any] | Sequence[Any]) -> Tree:
        """Build a tree of two levels from the group that each column belongs to.

        Args:
            labels: A mapping from each column to its group, or a list of each column's group.
                Named columns keep the mapping's order, and numbered ones are sorted. A column
                whose group is `None` or NaN hangs from the root.

        Returns:
            A tree whose root has one child for each group, in order of first appearance.

        Raises:
            TypeError: If `labels` is a set or cannot be iterated over, a column is neither an
                int nor a str, or a group is not hashable.
            ValueError: If `labels` is empty, a column is repeated, or a group's name is taken,
                as `"root"` is.

        Example:
            >>> import numpyro_nac as nac
            >>> nac.Tree.from_groups({"AAPL": "tech", "XOM": "energy", "MSFT": "tech"})
            root
            ├── tech: AAPL, MSFT
            └── energy: XOM
        """
        if not is_ordered(labels):
            raise TypeError(
                f"labels is {reprlib.repr(labels)}. Pass a mapping from column to group, or a list "
                "of each column's group."
            )
        given = labels.items() if hasattr(labels, "items") else enumerate(labels)
        pairs = [(_as_column(column, "labels"), group) for column, group in given]
        columns = [column for column, _ in pairs]
        if all(isinstance(column, int) for column in columns):
            columns.sort()
        groups: dict[Hashable, list[Column]] = {}
        for column, group in pairs:
            if group is np.ma.masked:
                continue
            if not is_hashable(group):
                raise TypeError(
                    f"The group of column {column!r} is {reprlib.repr(group)}. Give each column "
                    "one name or number; for more levels, pass a nested spec to Tree."
                )
            if not is_null(group):
                groups.setdefault(group, []).append(column)
        return cls(groups, columns)

    @property
    def column_nodes(self) -> tuple[int, ...]:
        """The position of the node that each column hangs from."""
        return self._column_nodes

    @property
    def dim(self) -> int:
        """The number of columns."""
        return len(self.columns)

    @property
    def num_nodes(self) -> int:
        """The number of nodes, the root included."""
        return len(self.parents)

    def __repr__(self) -> str:
        return "\n".join(
            f"{branch}{name}: {', '.join(map(str, leaves))}" if leaves else branch + name
            for branch, name, leaves in outline(self)
        )


def require_tree(tree: object) -> None:
    """Raise a TypeError if a user's ``tree`` argument is not a ``Tree``."""
    if not isinstance(tree, Tree):
        raise TypeError(f"tree is {tree!r:.80}. Pass a Tree, such as Tree([[0, 1], [2, 3]]).")


def depths(tree: Tree) -> np.ndarray:
    """Return each node's depth, which is the number of edges between it and the root."""
    found = [0]
    for parent in tree.parents[1:]:
        found.append(found[parent] + 1)
    return np.array(found)


def sizes(tree: Tree) -> np.ndarray:
    """Return the number of columns at or below each node."""
    found = np.bincount(tree.column_nodes, minlength=tree.num_nodes)
    for node in range(tree.num_nodes - 1, 0, -1):
        found[tree.parents[node]] += found[node]
    return found


def common_nodes(tree: Tree) -> np.ndarray:
    """Return a matrix with, for each pair of columns, the lowest node that holds both."""
    first, second = np.meshgrid(tree.column_nodes, tree.column_nodes)
    while (first != second).any():  # in pre-order, the later of two nodes is never the ancestor
        first, second = np.minimum(first, second), np.maximum(first, second)
        second = np.where(first == second, second, np.take(tree.parents, second))
    return first


def outline(tree: Tree) -> Iterator[tuple[str, str, list[Column]]]:
    """Yield what is needed to print each node on a line, in pre-order.

    That is the branch characters that lead to the node, its name, and its own leaves.
    """
    last_child = {parent: node for node, parent in enumerate(tree.parents)}
    leaves: list[list[Column]] = [[] for _ in tree.parents]
    for column, node in zip(tree.columns, tree.column_nodes, strict=True):
        leaves[node].append(column)
    indents = [""]
    yield "", tree.node_names[0], leaves[0]
    for node, parent in enumerate(tree.parents[1:], start=1):
        is_last = last_child[parent] == node
        indents.append(indents[parent] + ("    " if is_last else "│   "))
        yield indents[parent] + ("└── " if is_last else "├── "), tree.node_names[node], leaves[node]


def one_each(
    given: Sequence[T] | Mapping[Any, T], names: Sequence[Column], argument: str, kind: str
) -> list[T]:
    """Return the objects that a user gave for the nodes or columns, as a list in the tree's order.

    ``given`` is a sequence in that order, or a mapping from ``names``. A missing, extra or unknown
    entry raises a ValueError. Its message calls the input ``argument``, and each name a ``kind``,
    such as "node".
    """
    if not isinstance(given, Mapping):
        if len(given) != len(names):
            raise ValueError(
                f"{argument} has {len(given)} entries, but the tree has {len(names)} {kind}s. "
                f"Give one for each, in the order {_shorten(names)}."
            )
        return list(given)
    known = set(names)
    for name in given:
        if name not in known:
            raise ValueError(
                f"{argument} has an entry for {name!r}, which is not a {kind} of the tree. "
                f"{suggest_name(name, names)}"
            )
    absent = [name for name in names if name not in given]
    if absent:
        raise ValueError(f"{argument} has no entry for {kind} {_shorten(absent)}. Add one.")
    return [given[name] for name in names]


def is_ordered(items: Any) -> bool:
    """Return whether ``items`` can be iterated over in an order that the user chose."""
    return np.iterable(items) and not isinstance(items, set | frozenset)


def is_hashable(item: object) -> bool:
    """Return whether ``item`` can be a dict's key."""
    try:
        hash(item)  # Hashable is also true of a tuple that holds a list
    except (TypeError, ValueError):
        return False
    return True


def _is_node(item: Any) -> bool:
    """Return whether an item of a spec is a container, and so a node, and not a leaf."""
    if isinstance(item, Sequence | Mapping):
        return not isinstance(item, str | bytes)
    return hasattr(item, "__array__") and np.ndim(item) > 0 and np.iterable(item)


def _as_column(item: object, where: str) -> Column:
    """Return a column's label as a plain int or str, or raise a TypeError that names ``where``."""
    if isinstance(item, str):
        return str(item)
    if isinstance(item, Integral) and not isinstance(item, bool | np.timedelta64):
        return int(item)
    raise TypeError(
        f"{where} holds {reprlib.repr(item)}. Use a column's index (an int) or its name (a str)."
    )


def _walk(
    spec: Any, root_may_be_empty: bool
) -> tuple[list[str], list[int], list[tuple[Column, int]]]:
    """Parse a spec into its nodes' names and parents in pre-order, and its (leaf, node) pairs.

    An empty node, a repeated node name or endless nesting raises a ValueError.
    """
    names: list[str] = []
    parents: list[int] = []
    leaves: list[tuple[Column, int]] = []

    def visit(content: Any, name: str | None, parent: int) -> Iterator[Iterator]:
        """Record one node and its leaves, and yield the visit of each child for the caller to run.

        Recursive calls would overflow Python's stack on a deep tree.
        """
        node = len(names)
        names.append(f"node{node}" if name is None else name)
        parents.append(parent)
        leaves_before = len(leaves)
        is_single = isinstance(content, Mapping) or not _is_node(content)
        for item in [content] if is_single else content:
            if isinstance(item, Mapping):
                for key, child in item.items():
                    yield visit(child, str(key), node)
            elif _is_node(item):
                yield visit(item, None, node)
            else:
                leaves.append((_as_column(item, f"Node {names[node]!r}"), node))
        if len(leaves) == leaves_before and not (node == 0 and root_may_be_empty):
            raise ValueError(f"Node {names[node]!r} is empty. Give it a leaf, or remove it.")

    path = [visit(spec, "root", -1)]
    while path:
        if len(path) > _MOST_LEVELS:
            raise ValueError(
                f"spec is nested more than {_MOST_LEVELS:,} levels deep, or contains itself. Put "
                "sibling groups side by side, as in [[0, 1], [2, 3], [4, 5]]."
            )
        if (child := next(path[-1], None)) is None:
            path.pop()
        else:
            path.append(child)
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(
                f"{count} nodes are named {name!r}. Give each its own name "
                "('root', and 'node<i>' for an unnamed node i, are taken)."
            )
    return names, parents, leaves


def _numbered_columns(leaves: list[tuple[Column, int]]) -> tuple[Column, ...]:
    """Return the labels 0, 1, ... for a tree that was given no ``columns``.

    It raises a ValueError if a leaf is a name, or if the leaves' indices have a gap.
    """
    indices = set()
    for leaf, _ in leaves:
        if isinstance(leaf, str):
            raise ValueError(
                f"Leaf {leaf!r} is a name, so the tree needs the data's column order. "
                "Pass columns=[...]."
            )
        indices.add(leaf)
    dim = max(*indices, 0) + 1
    gap = next((index for index in range(dim) if index not in indices), None)
    if gap is not None and max(indices) >= 0:
        raise ValueError(
            f"The leaves go up to {dim - 1}, but leaf {gap} is absent. Number the columns from 0 "
            f"without gaps, or pass columns=range({dim}) to hang the others from the root."
        )
    return tuple(range(dim))


def _named_columns(columns: Iterable[Column]) -> tuple[Column, ...]:
    """Check a user's ``columns`` argument, and return it as a tuple of distinct labels."""
    if isinstance(columns, str | bytes) or not is_ordered(columns):
        raise TypeError(
            f"columns is {reprlib.repr(columns)}. Pass a list of the names in the data's order."
        )
    labels = tuple(_as_column(column, "columns") for column in columns)
    if not labels:
        raise ValueError("columns is empty. List the data's column names.")
    for label, count in Counter(labels).items():
        if count > 1:
            raise ValueError(f"columns lists {label!r} {count} times. Give each its own name.")
    return labels


def _place(
    leaves: list[tuple[Column, int]], columns: tuple[Column, ...], names: list[str]
) -> tuple[int, ...]:
    """Return the node that each column hangs from, which is the root if no leaf mentions it.

    A leaf that is repeated, or that is not a column, raises a ValueError.
    """
    positions = {column: index for index, column in enumerate(columns)}
    if all(isinstance(column, str) for column in columns):
        # Where columns are themselves numbers, a number means the column of that name.
        positions |= {index: index for index in range(len(columns))}
    nodes: dict[int, int] = {}
    for leaf, node in leaves:
        if leaf not in positions:
            raise ValueError(
                f"Leaf {leaf!r} of node {names[node]!r} is not a column. "
                f"{suggest_name(leaf, columns)}"
            )
        index = positions[leaf]
        if index in nodes:
            raise ValueError(
                f"Leaf {columns[index]!r} is repeated, in nodes {names[nodes[index]]!r} and "
                f"{names[node]!r}. List each column once."
            )
        nodes[index] = node
    return tuple(nodes.get(index, 0) for index in range(len(columns)))


def suggest_name(name: object, names: Sequence[Column]) -> str:
    """Return a hint for an error about an unknown name: the closest match, or else the choices."""
    close = difflib.get_close_matches(str(name), [n for n in names if isinstance(n, str)], n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Use one of {_shorten(names)}."


def _shorten(names: Sequence[Column], limit: int = 12) -> str:
    """Format the first ``limit`` names for an error message, with "..." if there are more."""
    return ", ".join(map(repr, names[:limit])) + (", ..." if len(names) > limit else "")
