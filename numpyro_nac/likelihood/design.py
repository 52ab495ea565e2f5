"""Choose how to compute a tree's likelihood: by a program that runs fast or one that compiles fast.

Both designs give the same numbers. *Stacks* give each set of similar nodes array operations of its
own. They run fastest, but each stack adds seconds of compiling. A *circuit* lists every product in
a table, which one loop works through. It compiles in the same time for any tree, but costs more for
each row.
"""

from typing import NamedTuple

import numpy as np

from numpyro_nac.generators import edges
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.layout import Outline, Stack, plan
from numpyro_nac.kernel.tree_circuit import count_terms
from numpyro_nac.tree import Tree

# The four constants here come from timings on a CPU. This one is the target size of a block of
# rows. Blocks of under about 4,000 cells were much slower, and larger ones slightly slower.
_CELLS_A_BLOCK = 5500
# A circuit's tables are built in Python, which takes about a second at this many products.
_MOST_TERMS = 300_000
# A stack repays its compiling within one fit if a circuit would have this many products, summed
# over the rows.
_TERMS_A_STACK = 200_000
# A step of a circuit gets no faster with fewer rows than this.
_LEAST_ROWS = 32


class Design(NamedTuple):
    """The plan for computing one tree's likelihood on a given number of rows."""

    outline: Outline
    """The shape of the tree."""
    root: Stack
    """The root's stack, from which the other stacks hang."""
    loops_over_nodes: bool
    """Whether the upward pass is one loop over the nodes, and not a step for each stack."""
    uses_circuit: bool
    """Whether the polynomials go through a circuit, and not stack by stack."""
    block_size: int
    """The number of rows that are computed together."""


def choose(tree: Tree, generators: NodeGenerators, num_rows: int) -> Design:
    """Return the design and the block size that suit this tree, its families and this many rows."""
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
    loops_over_nodes = uses_circuit and len(stacks) > 1 and generators.have_one_formula
    return Design(outline, root, loops_over_nodes, uses_circuit, block_size)


def prefers_circuit(terms: int, num_rows: int, num_stacks: int) -> bool:
    """Return whether a circuit of ``terms`` products a row should finish a fit before stacks would.

    ``num_stacks`` counts the stacks below the root. It enters squared, because more stacks not only
    take longer to compile but also run slower, since each pads its nodes to one size.
    """
    work = max(num_rows, _LEAST_ROWS) * terms
    return terms <= _MOST_TERMS and work <= _TERMS_A_STACK * num_stacks**2
