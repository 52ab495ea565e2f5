"""What surrounds a fit: getting data in and results out."""

from numpyro_nac.workflow._arviz import to_arviz
from numpyro_nac.workflow.concordance import empirical_tau
from numpyro_nac.workflow.frames import from_frame
from numpyro_nac.workflow.mle import fit_mle
from numpyro_nac.workflow.pseudo import pseudo_observations
from numpyro_nac.workflow.sharding import shard_rows
from numpyro_nac.workflow.structure import suggest_tree

__all__ = [
    "empirical_tau",
    "fit_mle",
    "from_frame",
    "pseudo_observations",
    "shard_rows",
    "suggest_tree",
    "to_arviz",
]
