"""Figures that show a fitted model, and check it against its data.

Three plots show what was fitted:

- ``tree`` draws each node's Kendall's tau.
- ``generator`` draws the shape of each node's generator.
- ``patient`` draws one row's survival curves, given its history.

Four compare the fit with the data:

- ``kaplan_meier`` checks the margins.
- ``tau`` checks the strength of dependence in each pair of columns.
- ``landmark_tau`` checks the family.
- ``residuals`` checks the Rosenblatt residuals against independent uniforms.

Each is called as ``plot(fit)``, and returns its matplotlib axes. It reads the tree, the data and
the masks from the model's observed ``NestedArchimedean`` or ``Mixture``. A fit that does not
remember its call, such as an ``MCMC``, must be followed by the model's arguments. Drawing needs
matplotlib, but importing this package does not. docs/plots.md explains how to read the figures.
"""

from numpyro_nac.plots.generator_plot import generator
from numpyro_nac.plots.kaplan_meier_plot import kaplan_meier
from numpyro_nac.plots.landmark_tau_plot import landmark_tau
from numpyro_nac.plots.patient_plot import patient
from numpyro_nac.plots.residuals_plot import residuals
from numpyro_nac.plots.tau_plot import tau
from numpyro_nac.plots.tree_plot import tree

__all__ = ["generator", "kaplan_meier", "landmark_tau", "patient", "residuals", "tau", "tree"]
