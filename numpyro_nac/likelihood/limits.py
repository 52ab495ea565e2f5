"""The sizes up to which the likelihood is known to keep its range and its digits."""

from numpyro_nac.generators.base import MAX_GROUP_COLUMNS
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.jax_utils.concrete import is_double
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.tree import Tree, depths, sizes

# These are empirical. A root's own limit is declared by its family.
_MOST_IN_A_WIDE_TREE_GROUP = 150
_MOST_IN_FLOAT32 = 100
MOST_DEPTH = 50
MOST_COLUMNS = 20_000  # the most that any family takes as the root
# A limit on cost, not on accuracy: such a row has 2^14 = 16,384 corners.
MOST_FOR_CORNERS = 14
# More two-sided cells are integrated over the frailties, in a tree of up to this many columns.
MOST_COLUMNS_FOR_FRAILTIES = 300


def refuse_many_two_sided(tree: Tree, count: int) -> None:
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
