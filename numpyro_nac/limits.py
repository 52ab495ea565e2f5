"""The sizes up to which the likelihood is known to keep its digits."""

import jax

from numpyro_nac.tree import Tree, sizes

# By whether JAX computes in float64.
MOST_COLUMNS = {True: 1000, False: 120}
MOST_IN_A_GROUP = {True: 300, False: 60}


def refuse_large_tree(tree: Tree) -> None:
    is_double = bool(jax.config.jax_enable_x64)
    hint = "" if is_double else " in float32; call numpyro.enable_x64() for more"
    if tree.dim > MOST_COLUMNS[is_double]:
        raise ValueError(
            f"The tree has {tree.dim} columns, and the limit is {MOST_COLUMNS[is_double]}{hint}. "
            "Model fewer columns together."
        )
    for node, size in enumerate(sizes(tree)):
        if node and size > MOST_IN_A_GROUP[is_double]:
            raise ValueError(
                f"Node {tree.node_names[node]!r} holds {size} columns, and the limit below "
                f"the root is {MOST_IN_A_GROUP[is_double]}{hint}. Split it into sibling groups."
            )
