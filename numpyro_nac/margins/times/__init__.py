"""Margins for times."""

Cure = PiecewiseExponential = ProportionalHazards = SplineHazard = NotImplemented
