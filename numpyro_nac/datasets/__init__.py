"""Two censored cohorts from R's survival package (LGPL >= 2; see NOTICE beside the data)."""

from numpyro_nac.datasets.cohorts import SurvivalData, nafld, retinopathy

__all__ = ["SurvivalData", "nafld", "retinopathy"]
