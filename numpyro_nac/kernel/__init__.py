"""Polynomial arithmetic behind the likelihood. Plain JAX: it knows no family and no NumPyro.

Start with ``contraction``, which has the whole recursion, and ``bell``, which has one edge of it.
``shapes`` names the arrays' axes, and docs/algorithm.md has the glossary.
"""
