"""Names and labels for the axes of a model's sites."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist

from numpyro_nac.fit.influence import Influence, Place, Probe
from numpyro_nac.fit.replay import Site, components_at, layers, scan_step
from numpyro_nac.fit.stored import variable_names
from numpyro_nac.transforms import Nested, NestingTransform
from numpyro_nac.tree import Tree

NODE, OUTCOME, PARAMETER = "node", "outcome", "parameter"
_PLATE_WORDS = {NODE: ("node",), OUTCOME: ("outcome", "column", "margin")}
_OTHER_WORDS = ("covariate", "predictor", "regressor", "coef", "feature", "knot", "basis")
_RESERVED = ("chain", "draw", "sample")


class Axis(NamedTuple):
    name: str
    kind: str | None = None
    """What it runs over, if that is known."""
    labels: Sequence[Any] | None = None
    guess: str | Place | None = None
    """If only its size says so: its plate, whose sites stand or fall together, or its place."""


class Axes:
    """Every site's variable name (``names``), its axes (``dims``) and their labels (``coords``).

    Args:
        sites: The sites to name, from a trace of the model.
        shapes: The shape of each one's value.
        observed: Those that are data.
        tree, coords, dims: As given to ``to_arviz``.
        probe: The model, to check a guess against.
    """

    def __init__(
        self,
        sites: Mapping[str, Site],
        shapes: Mapping[str, tuple[int, ...]],
        observed: Collection[str],
        tree: Tree | None,
        coords: Mapping[str, Any],
        dims: Mapping[str, Sequence[str]],
        probe: Probe,
    ) -> None:
        self.names = variable_names(sites)
        self.coords: dict[str, np.ndarray] = {}
        self.dims: dict[str, list[str]] = {}
        self._given_coords = coords
        trees = {own[0] for site in sites.values() if (own := _own_axes(site))}
        mixed = [joints for site in sites.values() if len(joints := components_at(site)) > 1]
        trees |= {joint.tree for joints in mixed for joint in joints}
        if tree is None and len(trees) == 1:
            (tree,) = trees
        self._labels = {} if tree is None else _labels(tree)
        if tree is None and mixed and len({own.columns for own in trees}) == 1:
            tree = mixed[0][0].tree  # the components share their columns, but not their nodes
            self._labels = {OUTCOME: tree.columns}
        rows = {
            name: shapes[name][: len(shapes[name]) - _event_dim(sites[name])] for name in observed
        }
        self._plates = self._label_plates(sites, observed)
        # An axis as long as the rows, or as some other plate, may well run over those.
        self._other_sizes = {size for (_, size), kind in self._plates.items() if kind is None}
        self._other_sizes |= {shape[0] for shape in rows.values() if shape}

        given = {self._site_named(name): axes for name, axes in dims.items()}
        found = {
            name: self._given(name, given[name], shapes[name])
            if name in given
            else self._infer(name, _source(name, sites), shapes[name], name in observed)
            for name in sites
        }
        if tree is not None:
            found = self._review(found, sites, shapes, tree, probe)
        self._guessed: dict[str, str] = {}
        for name, axes in found.items():
            self.dims[name] = []
            for axis, size in zip(axes, shapes[name], strict=True):
                self.dims[name].append(self._claim(axis.name, axis.labels, size, self.dims[name]))
                if axis.guess and not {axis.name, self.dims[name][-1]} & coords.keys():
                    self._guessed[name] = "nodes" if axis.kind == NODE else "columns"

    def note(self, shown: Collection[str], advice: str) -> str | None:
        """What to tell the user of the labels that rest on size alone."""
        listed = ", ".join(
            f"{n!r} (the tree's {x})" for n, x in self._guessed.items() if n in shown
        )
        if not listed:
            return None
        return (
            f"These sites' labels are a guess from their size alone, and may be wrong: {listed}. "
            f"{advice} each a plate that says what it runs over, such as 'node', 'outcome' or "
            "'covariate'."
        )

    def _review(
        self,
        found: dict[str, list[Axis]],
        sites: Mapping[str, Site],
        shapes: Mapping[str, tuple[int, ...]],
        tree: Tree,
        probe: Probe,
    ) -> dict[str, list[Axis]]:
        """Drop the guesses that the model contradicts, and settle those that it implies."""
        axes = {(name, i): axis for name, own in found.items() for i, axis in enumerate(own)}
        sizes = {(name, i): shapes[name][i] for name, i in axes}
        groups: dict[str | Place, list[Place]] = {}
        for place, axis in axes.items():
            if axis.guess:
                groups.setdefault(axis.guess, []).append(place)
        guessed = [place for places in groups.values() for place in places]
        derived = [place for place in guessed if sites[place[0]]["type"] == "deterministic"]
        influence = Influence(probe, tree, derived, any(map(probe.can_move, guessed)))

        dropped: set[Place] = set()
        settled: set[Place] = set()
        undecided = []
        for guess, places in groups.items():
            is_of = (
                influence.is_of_nodes if axes[places[0]].kind == NODE else influence.is_of_columns
            )
            votes = {is_of(place) for place in places if probe.can_move(place)}
            if True not in votes and (False in votes or _names_another_thing(guess)):
                dropped.update(places)
            elif True not in votes:
                undecided.append(places)
        # A deterministic site that follows a latent one entry by entry runs over the same things.
        for places in undecided:
            for place in (place for place in places if place in derived):
                for source, axis in axes.items():
                    if not (axis.kind and sizes[source] == sizes[place] and probe.can_move(source)):
                        continue
                    is_alike = axis.kind == axes[place].kind and source not in dropped
                    in_order = influence.follows(place, source)
                    if in_order and is_alike and not axis.guess:
                        settled.update(places)
                    elif in_order is not None and in_order != is_alike:
                        dropped.update(places)

        def revise(place: Place, axis: Axis) -> Axis:
            if place in dropped and place not in settled:
                return Axis(axis.name) if isinstance(axis.guess, str) else self._plain(*place)
            return axis._replace(guess=None) if place in settled - dropped else axis

        return {n: [revise((n, i), axis) for i, axis in enumerate(own)] for n, own in found.items()}

    def _label_plates(
        self, sites: Mapping[str, Site], observed: Collection[str]
    ) -> dict[tuple[str, int], str | None]:
        """For each plate, by name and size: NODE, OUTCOME, or None if it may be neither."""
        plates = {plate for site in sites.values() for plate in _plates(site)}
        rows = {plate for name in observed for plate in _plates(sites[name])}
        named = {
            (name, size): kind
            for name, size in plates
            for kind in self._kinds(size)
            if _is_named(name, kind)
        }
        kinds: dict[tuple[str, int], str | None] = {}
        for plate in plates - named.keys():
            fits = self._kinds(plate[1])
            is_clear = len(fits) == 1 and fits[0] not in named.values() and plate not in rows
            kinds[plate] = fits[0] if is_clear else None
        return {**kinds, **named}

    def _kinds(self, size: int) -> list[str]:
        return [kind for kind, labels in self._labels.items() if len(labels) == size]

    def _plain(self, name: str, index: int) -> Axis:
        return Axis(f"{self.names[name]}_dim_{index}")

    def _of_plate(self, plate: str, size: int) -> Axis:
        if (kind := self._plates.get((plate, size))) is None:
            return Axis(plate)
        is_sure = _is_named(plate, kind) and not _names_another_thing(plate)
        return Axis(plate, kind, self._labels[kind], None if is_sure else plate)

    def _infer(self, name: str, site: Site, shape: tuple[int, ...], is_data: bool) -> list[Axis]:
        axes = {
            position: self._of_plate(plate, shape[position])
            for position, plate in _plate_positions(site, shape).items()
        }
        if own := _own_axes(site):
            _, events = own
            if shape[-len(events) :] == tuple(map(len, events.values())):
                for position, (kind, labels) in enumerate(events.items(), -len(events)):
                    if self._plain(name, len(shape) + position).name not in self._given_coords:
                        axes[position] = Axis(kind, kind, labels)
        elif shape and -1 not in axes and not ((is_data or scan_step(site)) and len(shape) == 1):
            fits = self._kinds(shape[-1])
            is_padding = shape[-1] == 1 and len(shape) > 1
            if len(fits) == 1 and shape[-1] not in self._other_sizes and not is_padding:
                axes[-1] = Axis(fits[0], fits[0], self._labels[fits[0]], (name, len(shape) - 1))
        return [axes.get(i - len(shape)) or self._plain(name, i) for i in range(len(shape))]

    def _site_named(self, given: str) -> str:
        for name, variable in self.names.items():
            if given in (name, variable):
                return name
        raise ValueError(
            f"dims has an entry for {given!r}, which is not a site of the model. Use one of "
            f"{', '.join(map(repr, self.names))}."
        )

    def _given(self, name: str, axes: Sequence[str], shape: tuple[int, ...]) -> list[Axis]:
        if isinstance(axes, str) or len(axes) != len(shape):
            raise ValueError(
                f"dims[{name!r}] is {axes!r}, but that site has shape {shape}. Give a list with "
                "one name for each axis, leaving out chain and draw."
            )
        return [
            Axis(axis, axis, self._labels[axis])
            if axis in self._kinds(size)
            else self._of_plate(axis, size)
            for axis, size in zip(axes, shape, strict=True)
        ]

    def _claim(
        self, wanted: str, labels: Sequence[Any] | None, size: int, taken: Collection[str]
    ) -> str:
        """Register an axis, with underscores after its name until that means nothing else."""
        name = wanted.replace("/", ".")
        labels = self._given_coords.get(wanted, range(size) if labels is None else labels)
        while True:
            values = np.asarray(self._given_coords.get(name, labels))
            if values.shape != (size,):
                raise ValueError(
                    f"coords[{wanted!r}] has shape {values.shape}, but that axis has length "
                    f"{size}. Give one label for each position."
                )
            is_free = name not in (*_RESERVED, *self.names.values(), *taken)
            if is_free and _same(self.coords.setdefault(name, values), values):
                return name
            name += "_"


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first.astype(str), second.astype(str))  # as text, NaN equals NaN


def _labels(tree: Tree) -> dict[str, Sequence[Any]]:
    return {NODE: tree.node_names, OUTCOME: tree.columns}


def _source(name: str, sites: Mapping[str, Site]) -> Site:
    """The site itself; but the one that ``obs_mask`` fills in has the axes of its copula."""
    observed = sites.get(f"{name}_observed")
    is_filled = sites[name]["type"] == "deterministic" and observed and _own_axes(observed)
    return sites[f"{name}_observed" if is_filled else name]


def _is_named(plate: str, kind: str) -> bool:
    return any(word in plate.lower() for word in _PLATE_WORDS[kind])


def _names_another_thing(plate: str | Place) -> bool:
    return isinstance(plate, str) and any(word in plate.lower() for word in _OTHER_WORDS)


def _own_axes(site: Site) -> tuple[Tree, dict[str, Sequence[Any]]] | None:
    """The tree of a copula or of parameters that nest, and the labels of its event's axes."""
    if joints := components_at(site):
        return joints[0].tree, {OUTCOME: joints[0].tree.columns}
    *_, fn = layers(site.get("fn"))
    nested = None
    if isinstance(fn, dist.TransformedDistribution):
        nested = fn.transforms[-1]
    elif isinstance(getattr(fn, "tree", None), Tree):
        nested = fn.support
        if not isinstance(nested, Nested):  # a user's own prior on the nodes
            return fn.tree, {NODE: fn.tree.node_names}
    elif site["type"] == "param":
        nested = site["kwargs"].get("constraint")
    if not isinstance(nested, Nested | NestingTransform):
        return None
    events: dict[str, Sequence[Any]] = {NODE: nested.tree.node_names}
    if len(nested.coordinates) > 1:
        events[PARAMETER] = [coordinate.name for coordinate in nested.coordinates]
    return nested.tree, events


def _event_dim(site: Site) -> int:
    """How many axes of a site's variable are its event's. A factor's variable has none."""
    return 0 if site["fn"].event_shape == (0,) else site["fn"].event_dim


def _plates(site: Site) -> list[tuple[str, int]]:
    return [(frame.name, frame.size) for frame in site["cond_indep_stack"]]


def _plate_positions(site: Site, shape: tuple[int, ...]) -> dict[int, str]:
    """The plate that each axis, counted from the end, runs over."""
    frames = [frame for frame in site["cond_indep_stack"] if frame.dim is not None]
    # A deterministic site does not say how many event axes it has, so try each number.
    offsets = [_event_dim(site)] if site["type"] == "sample" else range(len(shape))
    fits = [
        {frame.dim - offset: frame.name for frame in frames}
        for offset in offsets
        if all(
            offset - frame.dim <= len(shape) and shape[frame.dim - offset] == frame.size
            for frame in frames
        )
    ]
    return fits[0] if len(fits) == 1 else {}
