"""Nested Archimedean copulas for NumPyro, with exact censored likelihoods."""

from numpyro_nac.tree import Tree

__all__ = ["Tree"]
