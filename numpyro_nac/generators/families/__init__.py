"""The built-in families. Each has one file, which holds all its formulas, ranges and limits."""

from numpyro_nac.generators.families.acnet import ACNet
from numpyro_nac.generators.families.amh import AMH
from numpyro_nac.generators.families.bb1 import BB1
from numpyro_nac.generators.families.clayton import Clayton
from numpyro_nac.generators.families.frank import Frank
from numpyro_nac.generators.families.gumbel import Gumbel
from numpyro_nac.generators.families.independence import Independence
from numpyro_nac.generators.families.inverse_gaussian import InverseGaussian
from numpyro_nac.generators.families.joe import Joe
from numpyro_nac.generators.families.nelsen9 import Nelsen9
from numpyro_nac.generators.families.nelsen12 import Nelsen12
from numpyro_nac.generators.families.nelsen13 import Nelsen13
from numpyro_nac.generators.families.nelsen17 import Nelsen17

__all__ = [
    "AMH",
    "BB1",
    "ACNet",
    "Clayton",
    "Frank",
    "Gumbel",
    "Independence",
    "InverseGaussian",
    "Joe",
    "Nelsen9",
    "Nelsen12",
    "Nelsen13",
    "Nelsen17",
]
