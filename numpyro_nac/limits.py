"""The sizes up to which the likelihood is known to keep its range and its digits."""

from numpyro_nac.concrete import is_double
from numpyro_nac.generators.amh import AMH
from numpyro_nac.generators.clayton import Clayton
from numpyro_nac.generators.frank import Frank
from numpyro_nac.generators.gumbel import Gumbel, Independence, InverseGaussian, Nelsen13
from numpyro_nac.generators.joe import Joe
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.contraction import MOST_DEGREE
from numpyro_nac.tree import Tree, depths, sizes

_MOST_COLUMNS: dict[type, int] = dict.fromkeys(
    (AMH, Frank, Gumbel, Independence, InverseGaussian, Joe, Nelsen13), MOST_DEGREE
)
_MOST_COLUMNS[Clayton] = 20_000
# Other roots cross an edge of their own, so they have the limit of a group.
_MOST_IN_A_GROUP, _MOST_IN_A_WIDE_TREE_GROUP = 300, 150
_MOST_IN_FLOAT32 = 100
_MOST_DEPTH = 50


def refuse_large_tree(tree: Tree, generators: NodeGenerators) -> None:
    root = type(generators.groups[generators.group_of[0]])
    most = _MOST_COLUMNS.get(root, _MOST_IN_A_GROUP)
    if not is_double() and tree.dim > _MOST_IN_FLOAT32:
        raise ValueError(
            f"The tree has {tree.dim} columns, and the limit in float32 is {_MOST_IN_FLOAT32}. "
            "Call numpyro.enable_x64() at the start of your program."
        )
    if tree.dim > most:
        raise ValueError(
            f"The tree has {tree.dim} columns, and the limit under a {root.__name__} root is "
            f"{most}. Model fewer together; a Clayton root takes {_MOST_COLUMNS[Clayton]}."
        )
    most = _MOST_IN_A_GROUP if tree.dim <= MOST_DEGREE else _MOST_IN_A_WIDE_TREE_GROUP
    for name, size in zip(tree.node_names[1:], sizes(tree)[1:], strict=True):
        if size > most:
            raise ValueError(
                f"Node {name!r} holds {size} columns, and the limit below the root is {most}. "
                "Split it into sibling groups."
            )
    if (depth := depths(tree).max()) > _MOST_DEPTH:
        raise ValueError(
            f"The tree is {depth} edges deep, and the limit is {_MOST_DEPTH}, since each level "
            "adds to the compile time. Merge nodes whose parameters would be alike."
        )
