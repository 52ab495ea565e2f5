"""Polynomial arithmetic behind the likelihood. Plain JAX: it knows no family and no NumPyro.

Arrays keep the degree on their first axis, like nodes stacked in the middle, and rows last.
"""
