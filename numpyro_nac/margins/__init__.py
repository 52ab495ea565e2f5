"""The margins, which are the columns' own distributions, evaluated accurately in both tails.

The likelihood needs each cell's CDF or survival function in logs, far into either tail and with
gradients, which NumPyro does not offer. Start with ``columns``, which holds a margin for each
column and is what the rest of the package uses. It calls ``atoms`` for one margin, which in turn
calls ``tails`` and ``quantiles`` for a continuous margin and ``discrete`` for a discrete one.
``times`` has the public margins for survival analysis.
"""
