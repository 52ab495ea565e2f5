"""What surrounds a fit: getting data in and results out."""

from numpyro_nac.workflow._arviz import to_arviz

__all__ = ["to_arviz"]
