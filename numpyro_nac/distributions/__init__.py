"""The distributions, priors and transforms with which a user writes a model."""
