"""Choose between a small program and a fast one, from the tree and the number of rows.

Both give the same numbers. Stacks of like nodes run fastest, but each stack adds seconds of
compiling. A circuit compiles in the same time for any tree, and costs more for each row.
"""

from typing import NamedTuple

import numpy as np

from numpyro_nac.generators import edges
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.layout import Outline, Stack, plan
from numpyro_nac.kernel.tree_circuit import count_terms
from numpyro_nac.tree import Tree

# These four are empirical, from timings on a CPU.
# Blocks of under about 4,000 cells were much slower, and larger ones than this slightly so.
_CELLS_A_BLOCK = 5500
# A circuit's tables are built in Python, which takes about a second at this many products.
_MOST_TERMS = 300_000
# One stack's compiling is won back within a fit once a circuit has this many products in all rows.
_TERMS_A_STACK = 200_000
# A circuit's step takes as long for fewer rows than this.
_LEAST_ROWS = 32


class Design(NamedTuple):
    """How one tree's likelihood is to be computed."""

    outline: Outline
    root: Stack
    loops_over_nodes: bool
    """Whether one loop over the nodes finds their t, and not a pass for each stack."""
    uses_circuit: bool
    """Whether the polynomials go through a circuit, and not stack by stack."""
    block_size: int


def choose(tree: Tree, generators: NodeGenerators, num_rows: int) -> Design:
    outline = Outline.of(tree.parents, tree.column_nodes)
    root = plan(outline, generators.group_of)
    _, *stacks = root.walk()
    are_powers = all(edges.links(*pair) is not None for pair in generators.pairs(tree))
    terms = count_terms(outline, are_powers)
    uses_circuit = prefers_circuit(terms, num_rows, len(stacks))
    # Enough rows to fill vector loops, and few enough to stay in the cache and in memory.
    rows = int(np.clip(_CELLS_A_BLOCK // root.degree, 64, 256))
    # A row's Bell tables and root polynomial. A block holds at most about 2^21 such numbers.
    entries = sum(len(s.nodes) * (s.degree + 1) ** 2 for s in stacks) + root.degree**2 // 8
    block_size = int(np.clip(2**21 // (1 + (terms // 4 if uses_circuit else entries)), 1, rows))
    by_node_loop = uses_circuit and len(stacks) > 1 and generators.have_one_formula
    return Design(outline, root, by_node_loop, uses_circuit, block_size)


def prefers_circuit(terms: int, num_rows: int, num_stacks: int) -> bool:
    """More stacks also run slower, since each pads its nodes, so they count twice over."""
    work = max(num_rows, _LEAST_ROWS) * terms
    return terms <= _MOST_TERMS and work <= _TERMS_A_STACK * num_stacks**2
