"""Compute the log-likelihood of rows of data. docs/algorithm.md follows one row through the steps.

A call of ``log_prob`` passes through these modules, in this order:

- ``censored_joint`` turns values and masks into bounds, and corrects for delayed entry.
- ``joint`` sends the bounds through the margins.
- ``intervals`` takes over if a row has two-sided cells.
- ``copula`` differentiates the copula in the observed cells, using ``upward_pass`` and the kernel.

``rosenblatt`` and ``prognosis`` find conditional probabilities as ratios of such likelihoods.
``limits`` and ``recurrent`` refuse trees and data for which the result would be wrong.
"""
