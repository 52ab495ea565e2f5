"""Margins for times: flexible baseline hazards, proportional hazards and cure fractions."""

from numpyro_nac.margins.times.baselines import PiecewiseExponential, SplineHazard
from numpyro_nac.margins.times.cure import Cure
from numpyro_nac.margins.times.proportional import ProportionalHazards

__all__ = ["Cure", "PiecewiseExponential", "ProportionalHazards", "SplineHazard"]
