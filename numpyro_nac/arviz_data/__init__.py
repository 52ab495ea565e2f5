"""Converting a fit to the data structure that ArviZ diagnoses."""
