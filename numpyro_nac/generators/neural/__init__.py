"""Generators that are small neural networks, built so that any weights give a valid tree.

``neural_family`` turns a vector of weights into a generator, and ``networks`` computes each
network's values, series and inverse.
"""
