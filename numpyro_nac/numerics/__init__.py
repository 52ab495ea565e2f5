"""Functions in logs, root finding and rounding error. Nothing here knows of copulas."""
