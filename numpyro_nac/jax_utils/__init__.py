"""Helpers for JAX's tracing, compiling and device meshes. Nothing here knows of copulas."""
