"""Finding the priors that a reparameteriser has turned into terms of the likelihood."""

from __future__ import annotations

import inspect
import traceback

from numpyro import handlers

from numpyro_nac.inference.model.replay import Site
from numpyro_nac.inference.model.sites import is_term


class HiddenPriors:
    """Watch one run of a model for priors that would be mistaken for part of its likelihood.

    A reparameteriser replaces a latent site with new sites. Some, such as ``CircularReparam`` and
    ``NeuTraReparam``, keep the prior's density in a factor or an observed site. In the finished
    trace that looks like any other term, so only the call stack can tell where it came from.
    """

    def __init__(self) -> None:
        self._replacements: list[tuple[Site, Site]] = []

    def watch(self, site: Site) -> None:
        """Note the latent sites, if any, that are being reparameterised while this site is made."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is handlers.reparam.process_message.__code__:
                call = inspect.getargvalues(frame)
                original = call.locals[call.args[1]]
                if original["value"] is None:
                    self._replacements.append((original, site))

    def refuse(self) -> None:
        """After the run, raise a ValueError if a latent site has left a term in the likelihood."""
        for original, new in self._replacements:
            for term in filter(is_term, (new, original)):
                raise ValueError(
                    f"The reparameteriser of site {original['name']!r} turns its prior into the "
                    f"observed site or factor {term['name']!r}, which fit_mle would maximise as "
                    "part of the likelihood. Pass the model without handlers.reparam: maximum "
                    "likelihood does not depend on the parameterisation."
                )
