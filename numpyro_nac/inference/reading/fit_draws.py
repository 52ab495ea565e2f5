"""The draws of any kind of fit in one form, from which the model can be run again at each draw."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_nac.inference.model.replay import (
    Arrays,
    Program,
    Site,
    model_key,
    value_shape,
)
from numpyro_nac.inference.model.scans import scan_step
from numpyro_nac.inference.model.sites import is_imputed, stand_in

Kind: TypeAlias = Literal["mcmc", "svi", "mle", "draws"]


@dataclass(frozen=True)
class FitDraws:
    """A fit's draws, and the model with the arguments at which to evaluate them.

    Attributes:
        kind: "mcmc" for an MCMC or a ``Posterior``, whose deterministic sites are stored with the
            draws. "svi" for draws from the guide of NumPyro's SVI, "mle" for a point estimate,
            which is a single draw, and "draws" for those that the user supplied.
        model: The model, with its arguments and the values of its ``param`` sites.
        draws: Arrays by site, with the draws on one leading axis, chain after chain.
        shape: The number of chains, and the number of draws in each.
        stats: The sampler's statistics, in that shape.
        redrawn: Latent sites that have no usable draws, and are drawn from their priors.
        unused: Latent sites that have no usable draws, and for which any value will do.
        unchecked_fit: The original fit, if it does not record its call and the model's arguments
            have yet to be checked against it.
    """

    kind: Kind
    model: Program
    draws: Arrays
    shape: tuple[int, int]
    stats: Arrays = field(default_factory=dict)
    redrawn: frozenset[str] = frozenset()
    unused: frozenset[str] = frozenset()
    unchecked_fit: object = None

    def __len__(self) -> int:
        return self.shape[0] * self.shape[1]

    def draw(self, index: int) -> Arrays:
        """Return each site's value at one draw."""
        return {name: values[index] for name, values in self.draws.items()}

    def thinned(self, most: int) -> FitDraws:
        """Return at most this many draws, evenly spaced over all the chains, as one chain."""
        kept = np.linspace(0, len(self) - 1, min(len(self), most)).round().astype(int)
        draws = {name: values[kept] for name, values in self.draws.items()}
        return replace(self, draws=draws, shape=(1, len(kept)), stats={})

    def key_at(self, key: jax.Array, position: ArrayLike) -> jax.Array | int:
        """Return the key with which to run the model at the draw in this position.

        For maximum likelihood it is the seed 0, under which ``fit_mle`` maximised the likelihood.
        """
        return 0 if self.kind == "mle" else model_key(key, position)

    def trace(
        self,
        draw: Arrays,
        key: jax.Array | int = 0,
        *,
        check_shapes: bool = False,
        needs_every_latent: bool = True,
    ) -> dict[str, Site]:
        """Run the model at one draw, on all rows, and return its sites.

        Args:
            draw: The values of the latent sites.
            key: The key for the model's random numbers, and for the sites that are redrawn.
            check_shapes: Whether to raise a ValueError for a value of the wrong shape.
            needs_every_latent: Whether a latent site that the draw lacks is a ValueError. If not,
                it takes an arbitrary value in its support.
        """

        def latent(site: Site) -> jax.Array | None:
            """Return a latent site's value at this draw, or None to draw it from its prior."""
            name = site["name"]
            if name in self.redrawn:
                return None
            if name in self.unused or (name not in draw and not needs_every_latent):
                return stand_in(site)
            if (check_shapes or name not in draw) and (fault := self._fault(site, draw)):
                raise ValueError(fault)
            return jnp.asarray(draw[name]) if name in draw else stand_in(site)

        return self._program(draw).trace(latent, key)

    def survey(self) -> tuple[dict[str, Site], dict[str, str]]:
        """Run the model at the first draw, and find the latent sites that have no usable draws.

        Such a site takes an arbitrary value, so that the caller can decide whether it matters.

        Returns:
            The model's sites, and an error message for each of those sites.
        """
        draw, faults = self.draw(0), {}

        def latent(site: Site) -> jax.Array:
            """Return a latent site's value, and record its fault if the draw has no usable one."""
            if fault := self._fault(site, draw):
                faults[site["name"]] = fault
            elif site["name"] in draw:
                return jnp.asarray(draw[site["name"]])
            return stand_in(site)

        try:
            return self._program(draw).trace(latent), faults
        except Exception as error:
            if faults:  # the likely cause
                raise ValueError(next(iter(faults.values()))) from error
            raise

    def _program(self, draw: Arrays) -> Program:
        """Return the model, in which a ``param`` with no fitted value is taken from the draw."""
        return replace(self.model, params={**draw, **self.model.params})

    def _fault(self, site: Site, draw: Arrays) -> str | None:
        """Return why a draw has no usable value for a latent site, or None if there is no fault."""
        name = site["name"]
        if name in draw:
            return describe_wrong_shape(site, np.shape(draw[name]))
        if self.kind == "mle" and is_imputed(site):
            return None  # fit_mle leaves out what obs_mask adds, if nothing uses it
        return (
            f"Site {name!r} is not observed, and the fit has no draws of it. If it is data, "
            "pass the arguments that the model was fitted with. If an MCMC summed it out or "
            "did not collect it, to_arviz needs log_likelihood=False."
        )


def describe_wrong_shape(site: Site, found: tuple[int, ...]) -> str | None:
    """Return an error message if a draw of this shape does not fit the site, and else None."""
    shape = value_shape(site)
    if step := scan_step(site):
        shape = (step.length, *shape)
    if found == shape:
        return None
    return (
        f"A draw of site {site['name']!r} has the shape {found}, but the model needs {shape}. "
        "Draws go on one leading axis, and a site with a value for each row needs the rows "
        "that it was fitted with."
    )
