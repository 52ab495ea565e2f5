"""Names and labels for the axes of a model's sites.

An axis gets the tree's labels only where the model says what it runs over. Its length is never
taken as evidence, because two coefficients and two outcomes look alike.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist

from numpyro_nac.distributions.transforms import Nested, NestingTransform
from numpyro_nac.inference.model.entrywise import Place, entrywise_pairs
from numpyro_nac.inference.model.replay import Site, components_at, layers
from numpyro_nac.inference.reading.stored import variable_names
from numpyro_nac.tree import Tree

NODE, OUTCOME, PARAMETER = "node", "outcome", "parameter"
# Any other word may change the meaning of a plate's name, as in "lymph_node" or "design_column".
_PLATE_NAMES = {
    kind: re.compile(rf"(.*[/.])?((tree|copula)[_ ])?({words})s?([_ ](plate|axis|dim))?", re.I)
    for kind, words in [(NODE, "node"), (OUTCOME, "outcome|column|margin")]
}
_RESERVED = ("chain", "draw", "sample")


class Axis(NamedTuple):
    """One axis of a site.

    Attributes:
        name: What the axis is called.
        kind: "node", "outcome" or "parameter", if the model says that the axis runs over those.
        labels: The label of each position, if the axis has a kind.
    """

    name: str
    kind: str | None = None
    labels: Sequence[Any] | None = None


class Axes:
    """Works out the names and labels of the sites' axes, for ArviZ and for the tables of fits.

    Args:
        sites: The sites to name, from a trace of the model.
        shapes: The shape of each one's value.
        tree: The source of the labels, or None to use the model's own tree.
        coords: The user's labels by axis name, as given to ``to_arviz``.
        dims: The user's axis names by site, as given to ``to_arviz``.
        run_model: Traces the model again, to see what its deterministic sites are computed from.

    Attributes:
        names: By site, a variable name that netCDF accepts.
        dims: By site, the names of its axes.
        coords: By axis name, its labels.
    """

    def __init__(
        self,
        sites: Mapping[str, Site],
        shapes: Mapping[str, tuple[int, ...]],
        tree: Tree | None,
        coords: Mapping[str, Any],
        dims: Mapping[str, Sequence[str]],
        run_model: Callable[[], Mapping[str, Site]],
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
            # The components share their columns, but not their nodes.
            self._labels = {OUTCOME: mixed[0][0].tree.columns}

        given = {self._site_named(name): axes for name, axes in dims.items()}
        found = {
            name: self._given(name, given[name], shapes[name])
            if name in given
            else self._declared(name, _source(name, sites), shapes[name])
            for name in sites
        }
        inherited = self._inherited(found, sites, shapes, run_model)
        for name, axes in found.items():
            self.dims[name] = []
            for position, size in enumerate(shapes[name]):
                axis = inherited.get((name, position), axes[position])
                self.dims[name].append(self._claim(axis.name, axis.labels, size, self.dims[name]))

    def unshare(self, name: str) -> None:
        """Give a site axes that no other site uses, with the same labels as before."""
        self.dims[name] = [
            self._claim(f"{self.names[name]}_{axis}", list(labels), len(labels), self.coords)
            for axis, labels in [(axis, self.coords[axis]) for axis in self.dims[name]]
        ]

    def _inherited(
        self,
        found: Mapping[str, list[Axis]],
        sites: Mapping[str, Site],
        shapes: Mapping[str, tuple[int, ...]],
        run_model: Callable[[], Mapping[str, Site]],
    ) -> dict[Place, Axis]:
        """Find the unnamed axes of deterministic sites that can take the labels of another site.

        An axis takes them if its entry i is computed from entry i of a labelled axis alone, as tau
        is from theta. ``found`` has the axes that are known so far. The result maps each such
        (site, position) to its new axis.
        """
        labelled, unnamed = {}, []
        for name, axes in found.items():
            for position, axis in enumerate(axes):
                # In a site with several axes, one of length 1 is padding and would follow anything.
                is_padding = shapes[name][position] == 1 and len(axes) > 1
                is_derived = sites[name]["type"] == "deterministic"
                if axis.name in self._given_coords:
                    labelled[name, position] = axis
                elif axis.kind:
                    labelled[name, position] = axis._replace(name=axis.kind)
                elif is_derived and axis == self._plain(name, position) and not is_padding:
                    unnamed.append((name, position))
        candidates = [
            (result, source)
            for result in unnamed
            for source in labelled
            if shapes[result[0]][result[1]] == shapes[source[0]][source[1]]
            and source[0] != result[0]
            and not sites[source[0]].get("is_observed")
        ]
        followed: dict[Place, dict[str, Axis]] = {}
        for result, source in entrywise_pairs(run_model, sites, candidates):
            followed.setdefault(result, {})[labelled[source].name] = labelled[source]
        return {place: axes.popitem()[1] for place, axes in followed.items() if len(axes) == 1}

    def _kinds(self, size: int) -> list[str]:
        """Return the kinds of axis, among the tree's nodes and outcomes, that have this length."""
        return [kind for kind, labels in self._labels.items() if len(labels) == size]

    def _plain(self, name: str, index: int) -> Axis:
        """Return the default axis for a position in a site, which has no labels."""
        return Axis(f"{self.names[name]}_dim_{index}")

    def _of_plate(self, plate: str, size: int) -> Axis:
        """Return a plate's axis, with the tree's labels if its name and its size call for them."""
        for kind in self._kinds(size):
            if _PLATE_NAMES[kind].fullmatch(plate):
                return Axis(plate, kind, self._labels[kind])
        return Axis(plate)

    def _declared(self, name: str, site: Site, shape: tuple[int, ...]) -> list[Axis]:
        """Return a site's axes as its plates and its own distribution describe them."""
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
        return [axes.get(i - len(shape)) or self._plain(name, i) for i in range(len(shape))]

    def _site_named(self, given: str) -> str:
        """Return the site to which a key of the user's ``dims`` refers, or raise a ValueError."""
        for name, variable in self.names.items():
            if given in (name, variable):
                return name
        raise ValueError(
            f"dims has an entry for {given!r}, which is not a site of the model. Use one of "
            f"{', '.join(map(repr, self.names))}."
        )

    def _given(self, name: str, axes: Sequence[str], shape: tuple[int, ...]) -> list[Axis]:
        """Check the axis names that the user's ``dims`` gives a site, and return those axes."""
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
        """Record an axis and its labels in ``coords``, and return the name that it gets.

        That is the ``wanted`` name, with underscores added while it is reserved, is a variable's,
        is among those ``taken``, or belongs to an axis with other labels.
        """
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
    """Say whether two arrays of labels are equal."""
    return np.array_equal(first.astype(str), second.astype(str))  # as text, NaN equals NaN


def _labels(tree: Tree) -> dict[str, Sequence[Any]]:
    """Return a tree's labels for each kind of axis."""
    return {NODE: tree.node_names, OUTCOME: tree.columns}


def _source(name: str, sites: Mapping[str, Site]) -> Site:
    """Return the site whose distribution describes the axes of the named one.

    That is the site itself, except for the deterministic site that ``obs_mask`` fills in, which has
    the axes of the copula that is observed.
    """
    observed = sites.get(f"{name}_observed")
    is_filled = sites[name]["type"] == "deterministic" and observed and _own_axes(observed)
    return sites[f"{name}_observed" if is_filled else name]


def _own_axes(site: Site) -> tuple[Tree, dict[str, Sequence[Any]]] | None:
    """Return the tree that a site's distribution refers to, and the labels of its event's axes.

    This applies to a copula and to parameters that nest. Any other site gives None.
    """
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
    """Return how many of the last axes of a site's variable are its event's. A factor has none."""
    return 0 if site["fn"].event_shape == (0,) else site["fn"].event_dim


def _plate_positions(site: Site, shape: tuple[int, ...]) -> dict[int, str]:
    """Map the axes of a site, counted from the end, to the names of the plates that they run over.

    The result is empty unless the plates fit the shape in exactly one way.
    """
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
