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
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.primitives import Messenger

from numpyro_nac.arrays.containers import masked_cells
from numpyro_nac.censoring.masks import Censoring
from numpyro_nac.distributions.mixture import Mixture, components_of
from numpyro_nac.distributions.nested import NestedArchimedean, parts_of
from numpyro_nac.distributions.stacked import by_row
from numpyro_nac.inference.model.scans import IntoScan, scan_step
from numpyro_nac.jax_utils.concrete import as_float_array
from numpyro_nac.jax_utils.eager import jit_for

Site = dict[str, Any]
Arrays = dict[str, np.ndarray]

_DRAWS_A_CHUNK = 64  # bounds the device's memory, which holds a result for each row and draw


@dataclass(frozen=True)
class Program:
    """A model or a guide, with its arguments and the fitted values of its ``param`` sites.

    With ``has_one_key``, ``numpyro.prng_key()`` gives what it gave during an MCMC: always the same.
    With ``in_data_order``, a reversed ``scan`` takes its values as it stacks them, last one first.
    """

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    params: Mapping[str, Any]
    has_one_key: bool = False
    in_data_order: bool = False

    def trace(
        self, latent: Callable[[Site], jax.Array | None], key: jax.Array | int = 0
    ) -> dict[str, Site]:
        """Run once without subsampling. ``latent`` gives a latent site's value, or None to draw."""

        def value(site: Site) -> Any:
            if site["type"] == "plate":
                return _all_rows(site)
            if site["type"] in ("param", "mutable"):
                return self.params.get(site["name"])
            found = latent(site) if is_latent(site) and site["value"] is None else None
            if self.in_data_order and found is not None and (step := scan_step(site)):
                is_series = jnp.shape(found) == (step.length, *value_shape(site))
                return found[step.position] if is_series else found
            return found

        # Plates get no key, so one that is out of reach raises rather than draw a minibatch.
        fn = IntoScan(OneKey(self.fn) if self.has_one_key else self.fn, _all_rows)
        seeded = handlers.seed(fn, key, hide_types=["plate"])
        sites = handlers.trace(handlers.substitute(seeded, substitute_fn=value))
        found = sites.get_trace(*self.args, **self.kwargs)
        return {name: _with_mask_of_data(site) for name, site in found.items()}


class OneKey(Messenger):
    """Answer ``numpyro.prng_key()`` as NumPyro's samplers do."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


class KeyWatch(Messenger):
    """Notes whether the model calls ``numpyro.prng_key()``."""

    was_asked = False

    def process_message(self, msg: Site) -> None:
        self.was_asked |= msg["type"] == "prng_key"


def value_shape(site: Site) -> tuple[int, ...]:
    """The shape of a sample site's value; inside ``scan``, at one step."""
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def model_key(key: jax.Array, position: ArrayLike) -> jax.Array:
    """The model's key at one draw. It is none of those that a guide gets by splitting ``key``."""
    return jax.random.fold_in(jax.random.fold_in(key, 2**31 - 1), position)


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def layers(fn: dist.Distribution) -> Iterator[dist.Distribution]:
    """A distribution, then whatever it wraps by ``expand``, ``mask`` or ``to_event``."""
    yield fn
    if isinstance(fn, dist.ExpandedDistribution | dist.MaskedDistribution | dist.Independent):
        yield from layers(fn.base_dist)


def components_at(site: Site) -> tuple[NestedArchimedean, ...]:
    """A site's ``NestedArchimedean``, or its ``Mixture``'s components; else nothing."""
    *_, joint = layers(site.get("fn"))
    return components_of(joint) if isinstance(joint, NestedArchimedean | Mixture) else ()


def is_joint(site: Site) -> bool:
    return bool(components_at(site))


def wrapped_censoring(fn: dist.Distribution) -> list[Censoring]:
    """Return the censoring of each copula inside one of NumPyro's mixtures or transforms."""
    *_, base = layers(fn)
    if isinstance(base, NestedArchimedean | Mixture):
        return []
    parts = jax.tree.leaves(base, is_leaf=lambda part: isinstance(part, NestedArchimedean))
    return [parts_of(part).censoring for part in parts if isinstance(part, NestedArchimedean)]


def unmasked(fn: dist.Distribution, value: Any) -> np.ndarray:
    """True for each member of the innermost distribution's batch that has a term in the likelihood.

    That batch has the axes under ``to_event`` too.
    """
    *_, base = layers(fn)
    if isinstance(fn, dist.Independent):
        return unmasked(fn.base_dist, value)
    if fn is not base:
        inner, hidden = unmasked(fn.base_dist, value), fn.event_dim - base.event_dim
        return _own_mask(fn).reshape(fn.batch_shape + (1,) * hidden) & inner
    has_term = np.ones(fn.batch_shape, bool)
    if isinstance(fn, NestedArchimedean | Mixture):
        missing = by_row(fn, parts_of(components_of(fn)[0]).censoring.mask("missing"))
        if np.ma.is_masked(value):
            missing = missing | value.mask
        return has_term & ~np.atleast_1d(missing).all(axis=-1)
    if any(np.atleast_1d(c.mask("missing")).all(axis=-1).any() for c in wrapped_censoring(fn)):
        raise ValueError(
            f"A copula inside NumPyro's {type(fn).__name__} has a row in which every cell is "
            "missing, and that row would be counted as an observation. Use nac.Mixture, or drop "
            "such rows."
        )
    return has_term


def count_cells(trace: Mapping[str, Site]) -> float:
    """The work in one run of a model: its sites' numbers, and a copula's by what each one costs."""
    total = 0.0
    for site in trace.values():
        size: float = sum(map(np.size, jax.tree.leaves(site.get("value"))))
        if joints := components_at(site):
            size = max(size, math.prod(site["fn"].shape())) * sum(map(_cost_of_a_cell, joints))
        total += size
    return total


def _cost_of_a_cell(joint: NestedArchimedean) -> float:
    """Each two-sided cell doubles the work until the row is integrated, and series cost dim^2."""
    return 2.0 ** min(parts_of(joint).most_two_sided, 9) * max(1, joint.tree.dim / 16)


def map_draws(
    fn: Callable[[Arrays, jax.Array], dict[str, jax.Array]], draws: Arrays, count: int, cells: float
) -> Arrays:
    """``fn(draw, position)`` for each draw, compiled once, with one chunk at a time on device."""
    size = math.ceil(count / math.ceil(count / _DRAWS_A_CHUNK))
    run = jit_for(count * cells, lambda *chunk: jax.lax.map(lambda x: fn(*x), chunk))
    results: Arrays = {}
    for start in range(0, count, size):
        positions = np.minimum(np.arange(start, start + size), count - 1)
        chunk = run({name: values[positions] for name, values in draws.items()}, positions)
        for name, values in chunk.items():
            if name not in results:
                results[name] = np.empty((count, *values.shape[1:]), values.dtype)
            results[name][positions] = values
    return results


def _with_mask_of_data(site: Site) -> Site:
    """Leave out what an observed masked array hides. A copula does that by itself, cell by cell."""
    value = site["value"]
    if site["type"] != "sample":
        return site
    if isinstance(value, list | tuple) and (hidden := masked_cells(value)).any():
        value = np.ma.array(as_float_array(value, "value"), mask=hidden)
    if is_joint(site) or not np.ma.isMA(value):
        return site if value is site["value"] else {**site, "value": value}
    events = tuple(range(-site["fn"].event_dim, 0))
    is_masked = np.ma.getmaskarray(value)
    if (is_masked.any(events) != is_masked.all(events)).any():
        raise ValueError(
            f"Site {site['name']!r} observes a masked array that hides only part of an event. "
            "Observe its cells one by one, without to_event, or mask whole rows."
        )
    return {**site, "fn": site["fn"].mask(~np.asarray(is_masked.any(events))), "value": value.data}


def _own_mask(fn: dist.Distribution) -> np.ndarray:
    if not isinstance(fn, dist.MaskedDistribution):
        return np.ones(fn.batch_shape, bool)
    # The mask is private, so lay it over a log density of 1 and see what shows through.
    zeros = jnp.zeros(fn.shape())
    probe = copy.copy(fn)
    probe.base_dist = dist.Delta(zeros, log_density=1.0, event_dim=fn.event_dim)
    return np.asarray(probe.log_prob(zeros)) != 0


def _all_rows(plate: Site) -> jax.Array:
    size = plate["args"][0]
    plate["args"] = (size, None)  # or the plate warns that it got more rows than it asked for
    with jax.ensure_compile_time_eval():  # concrete, so that it can index NumPy data
        return jax.device_put(np.arange(size))
