"""Helpers for working with JAX's tracing, compiling and device meshes."""
