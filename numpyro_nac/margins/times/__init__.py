"""Margins for times to an event: flexible baseline hazards, proportional hazards and cure.

Throughout, h is the hazard, S the survival function, and H = -log S the cumulative hazard. The
public classes are in ``baselines``, ``proportional`` and ``cure``. Each defines its hazard, and
``time_margin`` derives NumPyro's methods from that.
"""

from numpyro_nac.margins.times.baselines import PiecewiseExponential, SplineHazard
from numpyro_nac.margins.times.cure import Cure
from numpyro_nac.margins.times.proportional import ProportionalHazards

__all__ = ["Cure", "PiecewiseExponential", "ProportionalHazards", "SplineHazard"]
