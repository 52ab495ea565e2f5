"""What surrounds a fit: getting data in and results out."""

from numpyro_nac.workflow._arviz import to_arviz
from numpyro_nac.workflow.sharding import shard_rows

__all__ = ["shard_rows", "to_arviz"]
