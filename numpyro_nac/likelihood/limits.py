"""Refuse trees and rows that are larger than the likelihood is known to handle.

Beyond these sizes a result could overflow, lose its accuracy, or take far too long. docs/limits.md
explains the limits to users.
"""

from numpyro_nac.generators.base import MAX_GROUP_COLUMNS
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.jax_utils.concrete import is_double
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.tree import Tree, depths, sizes

# These limits were found by experiment. The limit on a root's columns is declared by its family.
_MOST_IN_A_WIDE_TREE_GROUP = 150
_MOST_IN_FLOAT32 = 100
MOST_DEPTH = 50
MOST_COLUMNS = 20_000  # the most that any family takes as the root
# The most two-sided cells for a sum over corners. This limits cost and not accuracy: such a row has
# 2^14 = 16,384 corners.
MOST_FOR_CORNERS = 14
# In a tree of up to this many columns, a row may have any number of two-sided cells, because it can
# be integrated over the frailties.
MOST_COLUMNS_FOR_FRAILTIES = 300


def refuse_many_two_sided(tree: Tree, count: int) -> None:
    """Raise a ValueError if no method can take a row of ``count`` two-sided cells in this tree."""
    if count > MOST_FOR_CORNERS and tree.dim > MOST_COLUMNS_FOR_FRAILTIES:
        raise ValueError(
            f"A row has {count} two-sided cells. In a tree of more than "
            f"{MOST_COLUMNS_FOR_FRAILTIES} columns the limit is {MOST_FOR_CORNERS} such cells. "
            "Flip survival, or sample the times in those cells: see "
            "'Latent times' in docs/censoring.md."
        )


def most_in_a_group(dim: int) -> int:
    """Return how many columns a node below the root may hold, in a tree of ``dim`` columns."""
    return MAX_GROUP_COLUMNS if dim <= MOST_DEGREE else _MOST_IN_A_WIDE_TREE_GROUP


def refuse_large_tree(tree: Tree, generators: NodeGenerators) -> None:
    """Raise a ValueError if the tree has too many columns, too large a group, or too many levels.

    The limit on the columns depends on the root's family, and on whether JAX is using float64.
    """
    root = type(generators.groups[generators.group_of[0]])
    most = root.most_columns_as_root
    if not is_double() and tree.dim > _MOST_IN_FLOAT32:
        raise ValueError(
            f"The tree has {tree.dim} columns, and the limit in float32 is {_MOST_IN_FLOAT32}. "
            "Call numpyro.enable_x64() at the start of your program."
        )
    if tree.dim > most:
        raise ValueError(
            f"The tree has {tree.dim} columns, and the limit under a {root.__name__} root is "
            f"{most}. Model fewer together, or see docs/limits.md for a root that takes more."
        )
    most = most_in_a_group(tree.dim)
    for name, size in zip(tree.node_names[1:], sizes(tree)[1:], strict=True):
        if size > most:
            raise ValueError(
                f"Node {name!r} holds {size} columns, and the limit below the root is {most}. "
                "Split it into sibling groups."
            )
    if (depth := depths(tree).max()) > MOST_DEPTH:
        raise ValueError(
            f"The tree is {depth} edges deep, and the limit is {MOST_DEPTH}. "
            "Merge nodes whose parameters would be alike."
        )
