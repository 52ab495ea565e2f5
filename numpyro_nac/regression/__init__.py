"""A NumPyro model from a table and a formula, and the coefficients and predictions of its fits.

``regression_model`` has the public class. It reads the table once, into two parts: the rows, and a
``Specification`` that says everything else about the model and holds no rows. The second part is
all that ``coefficients`` and ``predict`` need, so it is what a saved fit keeps.
"""
