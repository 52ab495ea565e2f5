"""Fitting a model by maximum likelihood, NUTS or SVI, and reading and storing the fits."""
