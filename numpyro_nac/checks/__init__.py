"""Comparing a fit with its data, by simulated tables and by residuals."""
