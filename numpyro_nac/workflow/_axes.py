"""Names and labels for the axes of a model's sites."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from numpyro_nac.distribution import NestedArchimedean
from numpyro_nac.tree import Tree
from numpyro_nac.workflow._replay import Site, layers

NODE, OUTCOME = "node", "outcome"
_PLATE_WORDS = {NODE: ("node",), OUTCOME: ("outcome", "column", "margin")}
_RESERVED = ("chain", "draw", "sample")

# A name for an axis, and its labels if it has any.
Axis = tuple[str, Sequence[Any] | None]


class Axes:
    """Every site's variable name (``names``), its axes (``dims``) and their labels (``coords``).

    Args:
        sites: The sites to name, from a trace of the model.
        shapes: The shape of each one's value.
        observed: Those that are data.
        tree, coords, dims: As given to ``to_arviz``.
    """

    def __init__(
        self,
        sites: Mapping[str, Site],
        shapes: Mapping[str, tuple[int, ...]],
        observed: Collection[str],
        tree: Tree | None,
        coords: Mapping[str, Any],
        dims: Mapping[str, Sequence[str]],
    ) -> None:
        self.names = _variable_names(sites)
        self.coords: dict[str, np.ndarray] = {}
        self.dims: dict[str, list[str]] = {}
        self._given_coords = coords
        trees = {own[0] for site in sites.values() if (own := _own_tree(site))}
        if tree is None and len(trees) == 1:
            (tree,) = trees
        self._labels = {} if tree is None else _labels(tree)
        rows = {
            name: shapes[name][: len(shapes[name]) - _event_dim(sites[name])] for name in observed
        }
        self._plates = self._label_plates(sites, observed)
        # An axis as long as the rows, or as some other plate, may well run over those.
        self._other_sizes = {size for (_, size), kind in self._plates.items() if kind is None}
        self._other_sizes |= {shape[0] for shape in rows.values() if shape}

        given = {self._site_named(name): axes for name, axes in dims.items()}
        for name, site in sites.items():
            shape = shapes[name]
            axes = self._infer(name, site, shape, name in observed)
            if name in given:
                axes = self._given(name, given[name], shape)
            self.dims[name] = []
            for (axis, labels), size in zip(axes, shape, strict=True):
                self.dims[name].append(self._claim(axis, labels, size, self.dims[name]))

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
            if any(word in name.lower() for word in _PLATE_WORDS[kind])
        }
        kinds: dict[tuple[str, int], str | None] = {}
        for plate in plates - named.keys():
            fits = self._kinds(plate[1])
            is_clear = len(fits) == 1 and fits[0] not in named.values() and plate not in rows
            kinds[plate] = fits[0] if is_clear else None
        return {**kinds, **named}

    def _kinds(self, size: int) -> list[str]:
        return [kind for kind, labels in self._labels.items() if len(labels) == size]

    def _infer(self, name: str, site: Site, shape: tuple[int, ...], is_data: bool) -> list[Axis]:
        axes: dict[int, Axis] = {}
        for position, plate in _plate_positions(site, shape).items():
            kind = self._plates[plate, shape[position]]
            axes[position] = (plate, self._labels[kind] if kind else None)
        if own := _own_tree(site):
            tree, kind = own
            if shape[-1:] == (len(_labels(tree)[kind]),):
                axes[-1] = (kind, _labels(tree)[kind])
        elif shape and -1 not in axes and not (is_data and len(shape) == 1):
            fits = self._kinds(shape[-1])
            is_padding = shape[-1] == 1 and len(shape) > 1
            if len(fits) == 1 and shape[-1] not in self._other_sizes and not is_padding:
                axes[-1] = (fits[0], self._labels[fits[0]])
        return [
            axes.get(index - len(shape), (f"{self.names[name]}_dim_{index}", None))
            for index in range(len(shape))
        ]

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
        result: list[Axis] = []
        for axis, size in zip(axes, shape, strict=True):
            kind = self._plates.get((axis, size)) or (axis if axis in self._kinds(size) else None)
            result.append((axis, self._labels[kind] if kind else None))
        return result

    def _claim(self, wanted: str, labels: Any, size: int, taken: Collection[str]) -> str:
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


def _variable_names(sites: Collection[str]) -> dict[str, str]:
    """Names that netCDF and xarray accept."""
    names: dict[str, str] = {}
    for site in sites:
        name = site.replace("/", ".")
        while name in ("chain", "draw", *names.values()) or (name != site and name in sites):
            name += "_"
        names[site] = name
    return names


def _labels(tree: Tree) -> dict[str, Sequence[Any]]:
    return {NODE: tree.node_names, OUTCOME: tree.columns}


def _own_tree(site: Site) -> tuple[Tree, str] | None:
    """The tree of a copula or of a nesting prior, and what its event axis runs over."""
    *_, fn = layers(site.get("fn"))
    tree = getattr(fn, "tree", None)
    if not isinstance(tree, Tree):
        return None
    return tree, OUTCOME if isinstance(fn, NestedArchimedean) else NODE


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
