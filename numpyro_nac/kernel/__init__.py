"""The arithmetic of series and polynomials behind the likelihood.

This folder is plain JAX: it knows no copula family and does not use NumPyro. docs/algorithm.md has
the glossary and numbers the steps. Start with ``contraction``, which has steps 5 to 7 for a whole
tree, and ``bell``, which has step 6 for one edge.

- ``shapes`` names the arrays' axes, ``layout`` groups the nodes into stacks, and ``row_blocks``
  cuts the rows into blocks.
- ``polynomial``, ``series`` and ``composition`` multiply, divide and compose polynomials and Taylor
  series. ``taylor`` finds the series of a user's formula.
- ``tree_circuit``, ``circuit`` and ``schedule`` do the work of ``contraction`` in a program that
  compiles faster and runs slower.
- ``quadrature`` serves roots with over 1,000 columns. ``transfer`` and ``variable_loop`` serve rows
  with many two-sided cells.
"""
