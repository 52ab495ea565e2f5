"""The likelihood-ratio test of two fits, with a null hypothesis that may lie on a boundary.

``hypothesis_test`` is the test, and ``chi_bar`` gives its null distribution. A stored fit has
neither its model nor its data, so each fit keeps an *outline* with all that the test needs to know:
see ``fit_outline``, whose parts come from ``row_digests``, ``copula_outline`` and
``boundary_fits``. ``restrictions`` compares two outlines' copulas.
"""
