"""Discrete margins: counts and ordered categories.

``reading`` converts a NumPyro distribution to one of the ``laws``, which compute its probabilities.
"""
