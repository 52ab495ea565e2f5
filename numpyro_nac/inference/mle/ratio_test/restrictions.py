"""Find what a null model's copulas hold fixed that an alternative model's leave free.

``copula_outline`` defines a *class* of nodes and the *step* between two classes. The null is nested
in the alternative if each of the alternative's classes corresponds to one of the null's. A step is
restricted to zero if the classes at both its ends correspond to the same one.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numpyro_nac.inference.mle.ratio_test.copula_outline import INDEPENDENT, CopulaOutline, Step
from numpyro_nac.inference.mle.ratio_test.fit_outline import Outline
from numpyro_nac.tree import Tree, depths, sizes

NOT_NESTED = "The null model is not nested in the alternative: {}. Compare them by AIC instead."
_OTHER_ROWS = (
    "The two fits are to different rows, so their likelihoods cannot be compared. Both must have "
    "the same values in the same order and units, with the same censoring, entry times, masks and "
    "weights. If a covariate is blank in some rows, leave those rows out of both."
)


class Restrictions(NamedTuple):
    """What the null model does to the alternative's copulas.

    Attributes:
        steps: The one-sided steps that it sets to zero.
        other_family: The names of a null's family, and of the family of several parameters that
            stands in its place in the alternative. The first may be a limit of the second.
    """

    steps: list[Step]
    other_family: tuple[str, str] | None


def find_restrictions(null: Outline, alternative: Outline) -> Restrictions:
    """Compare two outlines, and raise if their rows differ or their copulas are not nested."""
    depth_map = _match_rows(null, alternative)
    steps: list[Step] = []
    other_family = None
    if null["copulas"] is None or alternative["copulas"] is None:
        return Restrictions(steps, other_family)
    for simple, full in zip(_by_digest(null), _by_digest(alternative), strict=True):
        if max(len(simple), 1) != max(len(full), 1):
            raise ValueError(
                "The models have different numbers of mixture components. A component without "
                "weight has parameters that mean nothing, so the statistic has no chi-square "
                "limit. Simulate from the null fit instead, or compare them by BIC."
            )
        if not full and simple and simple[0]["families"]:
            raise ValueError(NOT_NESTED.format("only the null has a copula"))
        for position, copula in enumerate(full):
            inner = simple[position] if simple else None
            targets = _null_classes(inner, copula, depth_map)
            if inner:
                other_family = _compare_families(inner, copula, targets, depth_map) or other_family
            steps += [x for (a, b), x in copula["steps"].items() if targets[a] == targets[b]]
    if any(isinstance(step, str) and step == "never zero" for step in steps):
        cause = "it has independence, or a child equal to its parent, where the alternative cannot"
        raise ValueError(NOT_NESTED.format(cause))
    is_two_sided = [isinstance(step, str) and step == "two-sided" for step in steps]
    return Restrictions(
        [x for x, no in zip(steps, is_two_sided, strict=True) if not no], other_family
    )


def _by_digest(outline: Outline) -> list[list[CopulaOutline]]:
    """Return each site's copulas, in an order that depends only on the sites' data."""
    pairs = zip(outline["rows"], outline["copulas"] or (), strict=True)
    return [copulas for _, copulas in sorted(pairs, key=lambda pair: pair[0]["in_order"])]


def _match_rows(null: Outline, alternative: Outline) -> list[int | None] | None:
    """Raise unless both fits saw the same data.

    Returns:
        None if the data were also laid out alike. If they are one table whose clusters were padded
        to different trees, then for each of the alternative's depths, the null's depth that groups
        the same cells or the least more; None where no depth of the null groups them.
    """
    first, second = null["rows"], alternative["rows"]
    if sorted(x["in_order"] for x in first) == sorted(x["in_order"] for x in second):
        return None
    if len(first) == len(second) == 1 and first[0]["cells"] == second[0]["cells"]:
        inner, outer = first[0]["groups"], second[0]["groups"]
        if 0 < len(inner) < len(outer) and set(inner) <= set(outer):
            found: list[int | None] = [None]
            for digest in outer:
                found.append(inner.index(digest) if digest in inner else found[-1])
            return found[1:]
    raise ValueError(_OTHER_ROWS)


def _null_classes(
    null: CopulaOutline | None, alternative: CopulaOutline, depth_map: list[int | None] | None
) -> dict[int, int]:
    """Return the null's class for each of the alternative's. A null of None is independence."""
    tree, classes = alternative["tree"], alternative["classes"]
    if null is None or not null["families"]:
        by_node = [INDEPENDENT] * tree.num_nodes
    elif depth_map is None:
        by_node = _classes_by_columns(null, tree)
    else:
        by_depth = set(zip(depths(null["tree"]).tolist(), null["classes"], strict=True))
        if len(by_depth) > len(dict(by_depth)):
            raise ValueError(
                "The two fits pad their clusters to different trees, so the test can match the "
                "nodes only by depth. Fit the null with tied='depth'."
            )
        by_node = [dict(by_depth).get(depth_map[depth], INDEPENDENT) for depth in depths(tree)]
    # No two columns meet at a node with a single child, so such a node says nothing of its class.
    has_pairs = np.bincount([*tree.column_nodes, *tree.parents[1:]]) > 1
    targets = {INDEPENDENT: INDEPENDENT}
    for node in np.flatnonzero(has_pairs):
        if targets.setdefault(classes[node], by_node[node]) != by_node[node]:
            name = tree.node_names[node]
            cause = f"the alternative fixes or ties node {name!r}, and the null does not"
            raise ValueError(NOT_NESTED.format(cause))
    return dict(zip(classes, by_node, strict=True)) | targets


def _classes_by_columns(null: CopulaOutline, tree: Tree) -> list[int]:
    """Return the null's class for each node of a tree of the same columns, which has its groups."""
    own, classes = null["tree"], null["classes"]
    counts, counts_in_tree = sizes(own), sizes(tree)[_enclosing(own, tree)]
    for node, parent in enumerate(own.parents[1:], start=1):
        if classes[node] != classes[parent] and 1 < counts[node] < counts_in_tree[node]:
            cause = f"the alternative's tree lacks its group {own.node_names[node]!r}"
            raise ValueError(NOT_NESTED.format(cause))
    return [classes[node] for node in _enclosing(tree, own)]


def _enclosing(tree: Tree, other: Tree) -> list[int]:
    """Return, for each node of ``tree``, the lowest node of ``other`` that has all its columns."""
    found = [-1] * tree.num_nodes

    def add(node: int, held: int) -> None:
        lowest = held if found[node] < 0 else found[node]
        while lowest != held:  # in pre-order, the later of two nodes is never the ancestor
            lowest, held = min(lowest, held), other.parents[max(lowest, held)]
        found[node] = lowest

    for node, held in zip(tree.column_nodes, other.column_nodes, strict=True):
        add(node, held)
    for node in range(tree.num_nodes - 1, 0, -1):
        add(tree.parents[node], found[node])
    return found


def _compare_families(
    null: CopulaOutline,
    alternative: CopulaOutline,
    targets: dict[int, int],
    depth_map: list[int | None] | None,
) -> tuple[str, str] | None:
    """Raise if matching classes differ in kind, and else return ``Restrictions.other_family``."""
    sides: list[object] = [
        x["survival"] if depth_map is None else {*x["survival"]} for x in (null, alternative)
    ]
    if null["families"] and sides[0] != sides[1]:
        raise ValueError(NOT_NESTED.format("their copulas differ in survival"))
    other_family = None
    for own, (family, count) in alternative["families"].items():
        if targets[own] != INDEPENDENT and (name := null["families"][targets[own]][0]) != family:
            if count == 1:
                raise ValueError(NOT_NESTED.format(f"it has {name} in place of {family}"))
            other_family = name, family
    return other_family
