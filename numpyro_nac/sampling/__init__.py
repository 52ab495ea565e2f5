"""Draw rows from a nested copula, freely or given what is known of their cells.

``rows`` is the entry point, and chooses among three samplers: ``descent`` with ``arrivals``,
``radii``, and ``inversion`` with ``two_sided``. Each returns log t for every cell, where
t = psi^-1(u) under the generator of the cell's own node. ``pathwise`` gives the draws their
derivatives, and ``from_uniforms`` inverts the Rosenblatt transform.
"""
