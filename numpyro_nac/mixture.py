"""Mixtures."""

Mixture = NotImplemented
