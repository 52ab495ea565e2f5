"""Archimedean generators, and the edges that join them into a tree.

Read ``protocol`` first: it lists what the likelihood asks of any generator. ``base`` answers those
requests from a user's formula, with the help of ``custom``. The built-in ``families`` and the
``neural`` networks answer them in closed form, on the base classes in ``family``, ``links`` and
``geometric``. ``nodes`` holds the generators of a whole tree, ``edges`` computes the function
between a child and its parent, and ``nesting`` decides whether the tree is a valid copula.
"""
