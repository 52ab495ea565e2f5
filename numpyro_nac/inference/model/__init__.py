"""Running a user's NumPyro model, and finding out what its sites and arguments are.

A *site* is one named statement of a model, such as ``numpyro.sample``, and NumPyro records it as a
dict. A *trace* is the dict of all the sites in one run, by name. The modules here run a model at
given parameter values, and read its likelihood, weights, masks and axes from the trace. All the
ways of fitting, and of reading a fit, are built on them.
"""
