"""What an axis runs over, judged by what moves in the model when one of its entries does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_nac.arrays.concrete import as_float_array
from numpyro_nac.arrays.eager import jit_for
from numpyro_nac.distribution import NestedArchimedean, parts_of
from numpyro_nac.fit.replay import Arrays, Site, components_at, layers
from numpyro_nac.generators.base import Generator
from numpyro_nac.likelihood import copies
from numpyro_nac.margins.inspection import interior_point
from numpyro_nac.mixture import Mixture
from numpyro_nac.tree import Tree

# A site, and one of its axes.
Place = tuple[str, int]

_COLUMNS, _NODES, _WEIGHTS = (" columns", -1), (" nodes", -1), (" weights", -1)
_MOST_ENTRIES = 8  # each costs one run of the model
_STEP = 1e-3  # relative: it shows in float32, and keeps the response about linear
# Two entries single out their own columns if they move those this much more than each other's.
# Effects that are centred on three columns give 4, and coefficients that all columns share 1.
_CLEARLY = 3.0


class Probe(NamedTuple):
    """A model's trace as a function of its parameters, and values for them."""

    trace_at: Callable[[Arrays], Mapping[str, Site]]
    point: Arrays
    cells: float
    """The work in one trace."""

    def can_move(self, place: Place) -> bool:
        return place[0] in self.point and jnp.issubdtype(self.point[place[0]].dtype, jnp.floating)


class Influence:
    """Nudges parameters, and watches these deterministic sites and, if asked, the tree's copulas.

    Each answer is None where the model does not say. The likelihood is never evaluated.
    """

    def __init__(
        self, probe: Probe, tree: Tree, derived: Sequence[Place], watch_copulas: bool
    ) -> None:
        def watch(point: Arrays) -> dict[Place, list[jax.Array]]:
            sites = probe.trace_at(point)
            found = {place: [jnp.asarray(sites[place[0]]["value"], float)] for place in derived}
            for site in sites.values() if watch_copulas else ():
                for joint in (own for own in components_at(site) if own.tree == tree):
                    found.setdefault(_COLUMNS, []).extend(_by_column(joint, site["value"]))
                    by_node = parts_of(joint).generators.measure_nodes(_total)
                    found.setdefault(_NODES, []).append(by_node)
                *_, whole = layers(site.get("fn"))
                if isinstance(whole, Mixture):
                    found.setdefault(_WEIGHTS, []).append(jnp.sum(whole.weights**2)[None])
            return found

        # Traced, a nudge out of a parameter's support raises nothing.
        self._watch = jit_for(probe.cells * _MOST_ENTRIES * len(probe.point), watch)
        self._point = probe.point
        self._found: dict[Place, tuple[np.ndarray, dict[Place, np.ndarray]]] = {}

    def is_of_columns(self, place: Place) -> bool | None:
        entries, moves = self._moves(place)
        if _COLUMNS not in moves:
            return False if _NODES in moves or _WEIGHTS in moves else None
        return _singles_out(moves[_COLUMNS], entries)

    def is_of_nodes(self, place: Place) -> bool | None:
        entries, moves = self._moves(place)
        if _NODES in moves:
            return _singles_out(moves[_NODES], entries)
        if _COLUMNS not in moves:
            return False if _WEIGHTS in moves else None
        # An effect of each node on its own columns' margins moves other columns for each entry.
        return None if len(np.unique(moves[_COLUMNS] > 0, axis=0)) > 1 else False

    def follows(self, place: Place, source: Place) -> bool | None:
        """If each entry of ``source`` moves just one of ``place``, whether that is its own."""
        entries, moves = self._moves(source)
        if place not in moves or (np.count_nonzero(moves[place], axis=1) != 1).any():
            return None
        moved = moves[place].argmax(axis=1)
        return bool((moved == entries).all()) if len(set(moved)) == len(moved) else None

    @functools.cached_property
    def _before(self) -> dict[Place, list[np.ndarray]]:
        return jax.device_get(self._watch(self._point))

    def _moves(self, place: Place) -> tuple[np.ndarray, dict[Place, np.ndarray]]:
        """Some entries, and for whatever they move, by how much: shaped (entries, its size)."""
        if place not in self._found:
            size = self._point[place[0]].shape[place[1]]
            entries = np.linspace(0, size - 1, min(size, _MOST_ENTRIES)).round().astype(int)
            each = [self._nudge(place, entry) for entry in entries]
            moves = {key: np.array([found[key] for found in each]) for key in self._before}
            self._found[place] = entries, {key: x for key, x in moves.items() if x.any()}
        return self._found[place]

    def _nudge(self, place: Place, entry: int) -> dict[Place, np.ndarray]:
        name, axis = place
        value = np.array(self._point[name])
        part = np.moveaxis(value, axis, 0)[entry : entry + 1]
        part += _STEP * (np.abs(part) + _STEP)
        after = jax.device_get(self._watch({**self._point, name: value}))
        return {
            key: np.sum([_change(*pair, key[1]) for pair in zip(old, after[key], strict=True)], 0)
            for key, old in self._before.items()
        }


def _by_column(joint: NestedArchimedean, value: ArrayLike) -> list[jax.Array]:
    """The cells, and numbers that depend on their margins' parameters."""

    # Unlike the density, this moves alike in all cells that share an effect, whatever they hold.
    def level(one: NestedArchimedean, x: jax.Array) -> jax.Array:
        margins = parts_of(one).margins
        low, high = margins.bounds()
        x = jnp.where((x > low) & (x < high), x, interior_point(low, high))
        return margins.loglog_level(x, one.survival)

    cells = jnp.asarray(as_float_array(value, "value"), float)
    return [cells, copies.for_each(joint, level, cells)]


def _total(generator: Generator) -> jax.Array:
    """A number for each node that depends on all its parameters."""
    by_node = generator.map_parameters(lambda x, dim: jnp.sum(x, axis=range(-dim, 0)))
    return sum(jax.tree.leaves(by_node), jnp.zeros(()))


def _change(before: np.ndarray, after: np.ndarray, axis: int) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        change = np.moveaxis(np.abs(after - before), axis, 0)
    return np.where(np.isfinite(change), change, 0.0).sum(axis=tuple(range(1, change.ndim)))


def _singles_out(moves: np.ndarray, entries: np.ndarray) -> bool | None:
    """Whether each entry that moves anything has more to do with its own position than others."""
    is_used = moves.any(axis=1)
    among = moves[is_used][:, entries[is_used]]
    own = np.diag(among)
    if not own.all():
        return False
    if len(own) == 1:
        return True if np.count_nonzero(moves) == 1 else None
    # In this ratio the entries' units cancel, and so do the positions'.
    return bool((np.outer(own, own) > _CLEARLY * among * among.T).any())
