"""Figures of a fitted model. Drawing one needs matplotlib; importing this does not.

Each is called as ``plot(fit, *model_args, ax=None, **model_kwargs)``, and returns its axes. The
tree, the data and the masks are read from the model's observed ``NestedArchimedean`` or
``Mixture``. The numbers that they draw are computed in ``numpyro_nac.fit``.

Args:
    fit: An ``MCMC`` that has run, ``(svi, result)``, a result of ``fit_mle``, or ``(model, draws)``
        with ArviZ data or with the draws by site name, on one leading axis.
    *model_args: The model's arguments: those that it was fitted with, or other rows. A result of
        ``fit_mle`` remembers its own, so it needs none.
    ax: The matplotlib axes to draw on; by default, those of a new figure.
    site: The name of the observed site, if the model has several.
    num_samples: How many posterior draws to use.
    rng_key: The key for whatever is random; a fixed one by default.
    **model_kwargs: The model's keyword arguments.
"""

from numpyro_nac.plots.generator_plot import generator
from numpyro_nac.plots.kaplan_meier_plot import kaplan_meier
from numpyro_nac.plots.landmark_tau_plot import landmark_tau
from numpyro_nac.plots.patient_plot import patient
from numpyro_nac.plots.residuals_plot import residuals
from numpyro_nac.plots.tau_plot import tau
from numpyro_nac.plots.tree_plot import tree

__all__ = ["generator", "kaplan_meier", "landmark_tau", "patient", "residuals", "tau", "tree"]
