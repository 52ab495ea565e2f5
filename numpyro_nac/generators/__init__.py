"""Generators, and the copula that a tree of them defines."""
