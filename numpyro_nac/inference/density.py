"""A NumPyro model's posterior density, as a function of one vector of unconstrained numbers.

Such a vector is called a point. Each latent site takes a slice of it, and maps that slice onto its
support. The potential at a point is minus the log posterior density, with the Jacobians of those
maps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from numpyro_nac.inference.mle.supports import onto_support
from numpyro_nac.inference.model.replay import (
    Arrays,
    Program,
    Site,
    count_cells,
    is_latent,
    layers,
    own_mask,
    value_shape,
)
from numpyro_nac.inference.model.scans import scan_step
from numpyro_nac.inference.model.sharded_arguments import ShardedArguments
from numpyro_nac.inference.model.sites import is_derived, is_imputed, stand_in
from numpyro_nac.inference.model.weights import weight
from numpyro_nac.jax_utils.concrete import as_float_array
from numpyro_nac.jax_utils.eager import jit_for

_PRIOR_DRAWS = 101


class _Note(NamedTuple):
    """An array kept in a site's "intermediates", which is the only way for it to leave ``scan``."""

    array: jax.Array


class PosteriorDensity:
    """The posterior density of a model on all its rows, and the way from points back to sites.

    Attributes:
        program: The model with its arguments.
        sharded: The arguments that compiled programs must take as inputs.
        slices: Where each latent site lies in a point.
        prior_points: Points drawn from the prior, with the user's ``init_values`` held fixed.
        guess: The median of those points.
        spread: Roughly the prior's standard deviation of each coordinate, but at most 1.
        cells: The work in one run of the model, as ``count_cells`` measures it.
        stored_sites: The names of the latent and deterministic sites, in the model's order.
        has_params: Whether the model has ``param`` or ``mutable`` sites.
        local_sites: The latent sites that have a value for each row of a plate that subsamples.
        minibatch_plates: The full size and the batch size of each plate that subsamples.
    """

    def __init__(
        self,
        program: Program,
        sharded: ShardedArguments,
        init_values: Mapping[str, Any],
        rng: np.random.Generator,
    ) -> None:
        self.program, self.sharded = program, sharded
        self.minibatch_plates: dict[str, tuple[int, int]] = {}
        drawn = self._draw_from_prior(init_values, rng)
        self._shapes = {name: x.shape[1:] for name, x in drawn.items()}
        ends = np.cumsum([0, *map(math.prod, self._shapes.values())])
        self.slices = {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(drawn)}
        points = np.concatenate([x.reshape(_PRIOR_DRAWS, -1) for x in drawn.values()], axis=1)
        self.prior_points = np.where(np.isfinite(points), points, 0.0)
        low, self.guess, high = np.quantile(self.prior_points, [0.16, 0.5, 0.84], axis=0)
        self.spread = np.where(high > low, np.minimum((high - low) / 2, 1.0), 1.0)

    def potential(
        self, point: jax.Array, arrays: list[jax.Array], rows: jax.Array | None = None
    ) -> jax.Array:
        """Return minus the log posterior density at a point, up to a constant.

        Args:
            point: The unconstrained numbers.
            arrays: The traced ``sharded.arrays``.
            rows: The indices of a minibatch for the model's subsampling plate. By default the
                potential is that of all rows.
        """
        program = self.sharded.put_into(self.program, arrays)
        if rows is not None:
            (plate,) = self.minibatch_plates
            model = handlers.substitute(
                program.fn, substitute_fn=lambda site: rows if _is_plate(site, plate) else None
            )
            # Hidden from ``Program.trace``, which would give the plate all its rows.
            program = replace(program, fn=handlers.block(model, lambda x: _is_plate(x, plate)))
        sites = self._trace(program, point)
        total = log_joint(sites)
        for name in self.slices:
            total += sites[name]["intermediates"].array.sum()
        return -total

    def sites_at(self, points: np.ndarray) -> Arrays:
        """Return the latent and deterministic sites at each point, on a first axis."""

        def values(point: jax.Array, arrays: list[jax.Array]) -> dict[str, jax.Array]:
            sites = self._trace(self.sharded.put_into(self.program, arrays), point)
            found = {name: jnp.asarray(sites[name]["value"]) for name in self.stored_sites}
            return self.sharded.replicated(found)

        found = stack_results(jit_for(0, values), points, self.sharded.arrays)
        return {name: found[name] for name in self.stored_sites}

    def _trace(self, program: Program, point: Any) -> dict[str, Site]:
        """Run the model at a point. Each latent site notes the log of its Jacobian."""

        def value(site: Site) -> jax.Array | None:
            if _is_constant(site):
                return None
            free = point[self.slices[site["name"]]].reshape(self._shapes[site["name"]])
            if step := scan_step(site):  # A step's support may depend on the steps before it.
                free = free[step.position]
            transform = onto_support(site)
            found = transform(free)
            jacobian = transform.log_abs_det_jacobian(free, found)
            if is_imputed(site):
                # obs_mask also adds a value for each cell that has data. Nothing uses it, and it
                # has no prior, so it gets a standard normal density to keep it from wandering off.
                rows = len(site["fn"].batch_shape)
                squares = jnp.sum(free**2, axis=range(rows, free.ndim))
                jacobian = jnp.sum(jacobian, axis=range(rows, jacobian.ndim))
                for layer in layers(site["fn"]):
                    if len(layer.event_shape) == len(site["fn"].event_shape):
                        jacobian = jnp.where(own_mask(layer), jacobian, -squares / 2)
            site["intermediates"] = _Note(jacobian)
            return found

        return program.trace(value)

    def _draw_from_prior(self, init_values: Mapping[str, Any], rng: np.random.Generator) -> Arrays:
        """Return each latent site's unconstrained numbers in many draws from the prior.

        The likelihood is dead code in this program, so it compiles quickly.
        """

        def note_plate(site: Site) -> None:
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                self.minibatch_plates[site["name"]] = site["args"]

        def draw(seed: jax.Array, arrays: list[jax.Array]) -> dict[str, jax.Array]:
            program = self.sharded.put_into(self.program, arrays)
            model = handlers.substitute(program.fn, substitute_fn=note_plate)
            sites = replace(program, fn=model).trace(
                lambda site: _first_value(site, init_values), as_key(seed)
            )
            self._describe(sites)
            notes = {name: site.get("intermediates") for name, site in sites.items()}
            found = {name: x.array for name, x in notes.items() if isinstance(x, _Note)}
            return self.sharded.replicated(found)

        drawn = stack_results(jit_for(0, draw), new_seeds(rng, _PRIOR_DRAWS), self.sharded.arrays)
        drawn = {name: drawn[name] for name in self.stored_sites if name in drawn}
        if not drawn:
            raise ValueError(
                "The model has no latent site, so there is no posterior to find. Give its "
                "parameters priors with numpyro.sample, or use fit_mle."
            )
        for name in init_values:
            if name not in self.stored_sites:
                raise ValueError(
                    f"init_values has an entry for {name!r}, which is not a latent site of the "
                    f"model. Its latent sites are {', '.join(map(repr, drawn))}."
                )
            if name in drawn and not np.isfinite(drawn[name]).all(axis=None):
                raise ValueError(
                    f"init_values[{name!r}] is not strictly inside that site's support. Move it "
                    "off the boundary; under a nesting prior, a child must exceed its parent."
                )
        return drawn

    def _describe(self, sites: Mapping[str, Site]) -> None:
        """Record what a trace of the model says about its sites, without keeping its tracers."""
        self.cells = count_cells(sites)
        self.stored_sites = [n for n, site in sites.items() if is_latent(site) or is_derived(site)]
        self.has_params = any(site["type"] in ("param", "mutable") for site in sites.values())
        self.local_sites = [
            name
            for name, site in sites.items()
            if is_latent(site)
            and any(frame.name in self.minibatch_plates for frame in site["cond_indep_stack"])
        ]


def stack_results(program: Callable[..., Any], inputs: np.ndarray, *shared: Any) -> Arrays:
    """Call a compiled program on each row of ``inputs``, and stack the dicts that it returns."""
    stacked: Arrays = {}
    for index, row in enumerate(inputs):
        for name, value in program(row, *shared).items():
            if name not in stacked:
                stacked[name] = np.empty((len(inputs), *value.shape), value.dtype)
            stacked[name][index] = value
    return stacked


def log_joint(sites: Mapping[str, Site]) -> jax.Array:
    """Return the sum of the weighted log densities of a trace's latent and observed sites."""
    terms = (
        jnp.sum(weight(site) * site["fn"].log_prob(site["value"]))
        for site in sites.values()
        if site["type"] == "sample"
    )
    return sum(terms, jnp.zeros(()))


def new_seeds(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Return the bits of new JAX keys, on a last axis. Splitting keys would need compiling."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def as_key(seed: Any) -> jax.Array:
    """Turn one result of ``new_seeds`` into a key."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def _first_value(site: Site, init_values: Mapping[str, Any]) -> jax.Array | None:
    """Return the user's value of a latent site, or a draw, and note its unconstrained numbers."""
    name, prior = site["name"], site["fn"]
    if _is_constant(site):
        return None
    if prior.support.is_discrete:
        raise ValueError(
            f"Site {name!r} is discrete and not observed, so it has no gradient. If it is data, "
            "pass it to obs=. Otherwise sum it out, as dist.MixtureSameFamily does."
        )
    transform, key = onto_support(site), site["kwargs"]["rng_key"]
    if name in init_values:
        value = given_value(site, init_values[name], value_shape(site))
        free = transform.inv(value)
        free = jnp.where(jnp.allclose(transform(free), value), free, jnp.nan)
    else:
        try:
            free = transform.inv(prior.sample(key, site["kwargs"]["sample_shape"]))
        except NotImplementedError:  # An improper prior starts as all sites do in NumPyro.
            shape = transform.inverse_shape(stand_in(site).shape)
            free = jax.random.uniform(key, shape, minval=-2, maxval=2)
    site["intermediates"] = _Note(jnp.asarray(free, float))
    return transform(jnp.where(jnp.isfinite(free), free, 0.0))


def given_value(site: Site, given: Any, shape: tuple[int, ...]) -> jax.Array:
    """Return a site's entry of ``init_values`` in this shape; inside ``scan``, for one step."""
    described, step = f"init_values[{site['name']!r}]", scan_step(site)
    given, shape = as_float_array(given, described), (step.length, *shape) if step else shape
    try:
        value = jnp.broadcast_to(jnp.asarray(given, float), shape)
    except ValueError:
        raise ValueError(
            f"{described} has the shape {given.shape}, but that site has the shape {shape}."
        ) from None
    return value[step.position] if step else value


def _is_constant(site: Site) -> bool:
    return any(isinstance(fn, dist.Delta) for fn in layers(site["fn"]))


def _is_plate(site: Site, name: str) -> bool:
    return site["type"] == "plate" and site["name"] == name
