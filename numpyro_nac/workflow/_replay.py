"""Running a model again on all its rows, with its latent sites held at posterior draws."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from numpyro_nac.distribution import NestedArchimedean

Site = dict[str, Any]
Arrays = dict[str, np.ndarray]

_DRAWS_A_CHUNK = 64


@dataclass(frozen=True)
class Program:
    """A model or a guide, with its arguments and the fitted values of its ``param`` sites."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    params: Mapping[str, Any]

    def trace(self, latent: Callable[[Site], Any], key: Any = 0) -> dict[str, Site]:
        """Run once without subsampling. ``latent`` gives a latent site's value, or None to draw."""

        def value(site: Site) -> Any:
            if site["type"] == "plate":
                return _all_rows(site)
            if site["type"] in ("param", "mutable"):
                return self.params.get(site["name"])
            return latent(site) if is_latent(site) and site["value"] is None else None

        # Plates get no key, so one that is out of reach raises rather than draw a minibatch.
        seeded = handlers.seed(self.fn, key, hide_types=["plate"])
        sites = handlers.trace(handlers.substitute(seeded, substitute_fn=value))
        return sites.get_trace(*self.args, **self.kwargs)


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def layers(fn: Any) -> Iterator[Any]:
    """A distribution, then whatever it wraps by ``expand``, ``mask`` or ``to_event``."""
    yield fn
    if isinstance(fn, dist.ExpandedDistribution | dist.MaskedDistribution | dist.Independent):
        yield from layers(fn.base_dist)


def unmasked(fn: Any) -> np.ndarray:
    """True for each member of the batch that has a term in the likelihood."""
    if isinstance(fn, dist.Independent):
        return np.asarray(
            unmasked(fn.base_dist).any(axis=tuple(range(-fn.reinterpreted_batch_ndims, 0)))
        )
    if isinstance(fn, dist.ExpandedDistribution):
        return np.broadcast_to(unmasked(fn.base_dist), fn.batch_shape)
    if isinstance(fn, dist.MaskedDistribution):
        # The mask is private, so lay it over a log density of 1 and see what shows through.
        zeros = jnp.zeros(fn.shape())
        probe = copy.copy(fn)
        probe.base_dist = dist.Delta(zeros, log_density=1.0, event_dim=fn.event_dim)
        return (np.asarray(probe.log_prob(zeros)) != 0) & unmasked(fn.base_dist)
    if isinstance(fn, NestedArchimedean):
        missing = np.asarray(fn._censoring.mask("missing"))
        if missing.ndim and missing.shape[:-1] == fn.batch_shape:
            return np.asarray(~missing.all(axis=-1))
    return np.ones(fn.batch_shape, bool)


def map_draws(fn: Callable[[Arrays], dict[str, Any]], draws: Arrays, count: int) -> Arrays:
    """Apply ``fn`` to each draw in turn, compiled once, holding one chunk at a time on device."""
    size = math.ceil(count / math.ceil(count / _DRAWS_A_CHUNK))
    # The positions ride along so that a model with no latent site still has an axis to map.
    run = jax.jit(lambda chunk, positions: jax.lax.map(lambda x: fn(x[0]), (chunk, positions)))
    results: Arrays = {}
    for start in range(0, count, size):
        positions = np.minimum(np.arange(start, start + size), count - 1)
        chunk = run({name: values[positions] for name, values in draws.items()}, positions)
        for name, values in chunk.items():
            if name not in results:
                results[name] = np.empty((count, *values.shape[1:]), values.dtype)
            results[name][positions] = values
    return results


def _all_rows(plate: Site) -> jax.Array:
    size = plate["args"][0]
    plate["args"] = (size, None)  # or the plate warns that it got more rows than it asked for
    with jax.ensure_compile_time_eval():  # concrete, so that it can index NumPy data
        return jnp.arange(size)
