"""From a row's cells to its log-likelihood. docs/algorithm.md follows one row through it."""
