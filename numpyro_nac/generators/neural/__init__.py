"""Generators that are neural networks, and that nest validly for any weights."""
