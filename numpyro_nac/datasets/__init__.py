"""Two right-censored cohorts from R's survival package, for examples and tests.

The data are under the LGPL, version 2 or later: see NOTICE beside them.
"""

from numpyro_nac.datasets.cohorts import SurvivalData, nafld, retinopathy

__all__ = ["SurvivalData", "nafld", "retinopathy"]
