"""Run a model again on all of its rows, with its latent sites held at given values.

``Program`` does the running. The functions after it read one site of the resulting trace: which
copula it holds, which of its rows are masked, and how much work it takes.
"""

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
    """A model or a guide, together with all that is needed to run it again.

    Attributes:
        fn: The model or the guide.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        params: The fitted values of its ``param`` and ``mutable`` sites. A site that is not listed
            keeps its initial value.
        has_one_key: Whether ``numpyro.prng_key()`` always gives the same key, as it does during an
            MCMC.
        in_data_order: Whether the values for a site in a reversed ``scan`` are in the order in
            which ``scan`` stacks them, which is that of the data. Otherwise they are in the order
            in which the steps run.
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
        """Run the model once, with no subsampling, and return its sites by name.

        Args:
            latent: Is called with each latent site. It returns the site's value, or None to draw
                one from the site's distribution.
            key: The key or the seed for whatever is drawn.
        """

        def value(site: Site) -> Any:
            """Return the value to substitute at a site, or None to leave it to the model."""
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
    """A handler that answers each ``numpyro.prng_key()`` with one key, as NumPyro's MCMC does."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


class KeyWatch(Messenger):
    """A handler that sets ``was_asked`` if the model calls ``numpyro.prng_key()``."""

    was_asked = False

    def process_message(self, msg: Site) -> None:
        self.was_asked |= msg["type"] == "prng_key"


def value_shape(site: Site) -> tuple[int, ...]:
    """Return the shape of a sample site's value. Inside ``scan``, that is its shape at one step."""
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def model_key(key: jax.Array, position: ArrayLike) -> jax.Array:
    """Return the key with which to run the model at the draw that has this position.

    It differs from all the keys that a guide gets by splitting ``key``, so the model's random
    numbers are independent of the draws.
    """
    return jax.random.fold_in(jax.random.fold_in(key, 2**31 - 1), position)


def is_latent(site: Site) -> bool:
    """Say whether a site is a ``numpyro.sample`` with no observed value."""
    return site["type"] == "sample" and not site["is_observed"]


def layers(fn: dist.Distribution) -> Iterator[dist.Distribution]:
    """Yield a distribution, then each one that it wraps by ``expand``, ``mask`` or ``to_event``.

    The last is the innermost distribution, which is the one that the user constructed.
    """
    yield fn
    if isinstance(fn, dist.ExpandedDistribution | dist.MaskedDistribution | dist.Independent):
        yield from layers(fn.base_dist)


def components_at(site: Site) -> tuple[NestedArchimedean, ...]:
    """Return the copulas at a site: its ``NestedArchimedean``, or its ``Mixture``'s components.

    The result is empty for any other site.
    """
    *_, joint = layers(site.get("fn"))
    return components_of(joint) if isinstance(joint, NestedArchimedean | Mixture) else ()


def is_joint(site: Site) -> bool:
    """Say whether a site's distribution is a ``NestedArchimedean`` or a ``Mixture``."""
    return bool(components_at(site))


def wrapped_censoring(fn: dist.Distribution) -> list[Censoring]:
    """Return the censoring of each copula inside one of NumPyro's mixtures or transforms."""
    *_, base = layers(fn)
    if isinstance(base, NestedArchimedean | Mixture):
        return []
    parts = jax.tree.leaves(base, is_leaf=lambda part: isinstance(part, NestedArchimedean))
    return [parts_of(part).censoring for part in parts if isinstance(part, NestedArchimedean)]


def unmasked(fn: dist.Distribution, value: Any) -> np.ndarray:
    """Return a mask of the rows that count in the likelihood when ``fn`` observes ``value``.

    A row is left out if a NumPyro mask hides it, or if it is a copula's row in which every cell is
    missing. The result runs over the innermost distribution's batch, so it includes any axes that
    ``to_event`` has made part of the event.
    """
    *_, base = layers(fn)
    if isinstance(fn, dist.Independent):
        return unmasked(fn.base_dist, value)
    if fn is not base:
        inner, hidden = unmasked(fn.base_dist, value), fn.event_dim - base.event_dim
        return np.asarray(own_mask(fn)).reshape(fn.batch_shape + (1,) * hidden) & inner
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
    """Estimate the work in one run of a model, so that ``jit_for`` can choose how to compile it.

    Each number in a site's value counts as one cell, and a copula's cells count by their cost.
    """
    total = 0.0
    for site in trace.values():
        size: float = sum(map(np.size, jax.tree.leaves(site.get("value"))))
        if joints := components_at(site):
            size = max(size, math.prod(site["fn"].shape())) * sum(map(_cost_of_a_cell, joints))
        total += size
    return total


def _cost_of_a_cell(joint: NestedArchimedean) -> float:
    """Return roughly how many times as much work a cell of this copula takes as a plain number.

    Each two-sided cell doubles the work, until there are so many that the row is integrated
    instead. The series of a row cost in proportion to dim^2.
    """
    return 2.0 ** min(parts_of(joint).most_two_sided, 9) * max(1, joint.tree.dim / 16)


def map_draws(
    fn: Callable[[Arrays, jax.Array], dict[str, jax.Array]], draws: Arrays, count: int, cells: float
) -> Arrays:
    """Evaluate a function at each posterior draw, and stack its results as NumPy arrays.

    The function is compiled once. It runs on one chunk of draws at a time, to bound the memory.

    Args:
        fn: Takes one draw and its position, and returns arrays by name.
        draws: Arrays by site, with the draws on their first axis.
        count: The number of draws.
        cells: The work in one call, from ``count_cells``.
    """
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
    """Return the site with a NumPyro mask over the entries that an observed masked array hides.

    NumPyro itself would ignore the array's mask. A copula's site keeps its masked array, because
    the copula treats those cells as missing.
    """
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


def own_mask(fn: dist.Distribution) -> jax.Array | np.ndarray:
    """Return the mask that this one layer of a distribution applies: all true if it has none."""
    if not isinstance(fn, dist.MaskedDistribution):
        return np.ones(fn.batch_shape, bool)
    # The mask is private, so lay it over a log density of 1 and see what shows through.
    zeros = jnp.zeros(fn.shape())
    probe = copy.copy(fn)
    probe.base_dist = dist.Delta(zeros, log_density=1.0, event_dim=fn.event_dim)
    return probe.log_prob(zeros) != 0


def _all_rows(plate: Site) -> jax.Array:
    """Turn off a plate's subsampling, and return the indices of all of its rows."""
    size = plate["args"][0]
    plate["args"] = (size, None)  # or the plate warns that it got more rows than it asked for
    with jax.ensure_compile_time_eval():  # concrete, so that it can index NumPy data
        return jax.device_put(np.arange(size))
