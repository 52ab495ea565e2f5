"""Compute the checks of a fit against its data, which ``plots`` draws and ``to_arviz`` exports.

A *predictive check* simulates tables from the fit, censors them as the data were censored, and
compares a statistic of those tables with the same statistic of the data.

- ``predictive_checks`` has the checks, ``replicates`` runs the simulations, and ``censored_tables``
  computes the statistics.
- ``follow_up`` censors the simulated rows, by the rule that the user states with ``windows``.
  ``dependent_censoring`` notices when such a rule is needed and was not given.
- ``residuals`` checks the Rosenblatt residuals, which needs no simulated tables.
- ``dependence`` summarises the fitted generators, and ``weighted_rows`` interprets row weights.
"""
