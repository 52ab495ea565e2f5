"""Predictions from a fit, for rows that it has not seen."""
