"""Warnings that point at the user's line, however deep in the package they arise."""

import inspect
import warnings


def warn(message: str) -> None:
    """Issue a ``UserWarning`` that is attributed to the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("numpyro_nac."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
