"""Draws from the copula. They come as log t, each under its own node's generator."""
