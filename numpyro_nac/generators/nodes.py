"""A tree's generators, held as one array of parameters for each family."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.arrays.labels import Labels, refuse_misaligned
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.neural.neural_family import NeuralFamily, NeuralGenerator
from numpyro_nac.jax_utils.concrete import array_module, keep_concrete
from numpyro_nac.kernel.layout import map_groups, pick
from numpyro_nac.kernel.row_blocks import as_rows
from numpyro_nac.kernel.shapes import CellValues
from numpyro_nac.numerics.logspace import materialize
from numpyro_nac.tree import Tree, common_nodes, depths, one_each

GeneratorArgument = Generator | Sequence[Generator] | Mapping[str, Generator]
"""One generator for the whole tree, or one for each node, in order or by name."""

_Result = TypeVar("_Result")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NodeGenerators:
    """Each group is one generator, whose last batch axis runs over its nodes in pre-order."""

    groups: tuple[Generator, ...]
    group_of: tuple[int, ...] = field(metadata={"static": True})
    """Each node's group."""

    @classmethod
    def from_argument(cls, generator: GeneratorArgument, tree: Tree) -> NodeGenerators:
        """From one generator, or from a sequence or mapping with one for each node."""
        if isinstance(generator, Sequence | Mapping) and not isinstance(generator, str):
            return cls._from_each(one_each(generator, tree.node_names, "generator", "node"), tree)
        _require_generator(generator, "generator")
        shape = generator.batch_shape
        if shape and shape[-1] not in (1, tree.num_nodes):
            raise ValueError(
                f"{type(generator).__name__}'s parameters have the batch shape {shape}, but its "
                f"last axis must run over the tree's {tree.num_nodes} node(s). Give a value for "
                "each node; for one value a row, add that axis, as in theta[:, None]."
            )
        combined = cls(
            (generator.broadcast_to((*shape[:-1], tree.num_nodes)),), (0,) * tree.num_nodes
        )
        if not isinstance(generator, NeuralGenerator):
            return combined
        if not generator.is_for(tree):
            raise ValueError("This neural generator is for another tree. Use NeuralFamily(tree).")
        # A group for each depth, so that no node pays for the edges that it does not have.
        levels = depths(tree)
        groups: list[Any] = [
            combined.select(np.flatnonzero(levels == level)) for level in range(levels.max() + 1)
        ]
        return cls(
            tuple(g.at_depth(level) for level, g in enumerate(groups)), tuple(levels.tolist())
        )

    @classmethod
    def _from_each(cls, generators: list[Generator], tree: Tree) -> NodeGenerators:
        members: dict[tuple, list[Generator]] = {}
        kinds = []
        for name, generator in zip(tree.node_names, generators, strict=True):
            _require_generator(generator, f"The generator of node {name!r}")
            if isinstance(generator, NeuralGenerator):
                raise ValueError(
                    f"The generator of node {name!r} is neural, and so belongs to a whole tree. "
                    "Pass family(weights) by itself, not in a list or a mapping."
                )
            events = generator.map_parameters(
                lambda x, dim: np.shape(x)[np.ndim(x) - dim :]
            ).tree_flatten()[0]
            kinds.append((jax.tree.structure(generator), *events))
            members.setdefault(kinds[-1], []).append(generator)
        shapes = {n: g.batch_shape for n, g in zip(tree.node_names, generators, strict=True)}
        try:
            shape = np.broadcast_shapes(*set(shapes.values()))
        except ValueError:
            raise ValueError(
                f"The nodes' generators have the batch shapes {shapes}. "
                "Make them broadcast together."
            ) from None

        def stack(*parameters: Array) -> Array:
            return array_module(parameters).stack(parameters, axis=len(shape))

        groups = [
            jax.tree.map(stack, *(g.broadcast_to(shape) for g in m)) for m in members.values()
        ]
        return cls(tuple(groups), tuple(list(members).index(kind) for kind in kinds))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes before the nodes'."""
        return np.broadcast_shapes(*(group.batch_shape[:-1] for group in self.groups))

    @property
    def are_exact(self) -> bool:
        """Whether every group is written out in logs, and none is a formula."""
        return all(group.is_exact for group in self.groups)

    @property
    def are_independent(self) -> bool:
        """Whether every node has the independence generator."""
        return all(group.is_independence for group in self.groups)

    @property
    def use_relative_t(self) -> bool:
        """Whether each node's variable is taken as t over its own value."""
        return len(self.groups) == 1 and self.groups[0].uses_relative_t

    @property
    def have_one_formula(self) -> bool:
        """Whether one formula gives every edge. Neural groups differ only in their depth."""
        return len(self.groups) == 1 or isinstance(self.groups[0], NeuralGenerator)

    @property
    def are_noisy(self) -> bool:
        return self.groups[0].is_noisy

    def with_noise(self) -> NodeGenerators:
        """The same as constants, but with noise added wherever they may cancel."""
        groups = tuple(group.with_noise() for group in jax.lax.stop_gradient(self.groups))
        return NodeGenerators(groups, self.group_of)

    def locate(self, nodes: np.ndarray) -> tuple[Generator, np.ndarray]:
        """The group that these nodes share, and their positions in it."""
        group = self.group_of[nodes[0]]
        return self.groups[group], np.searchsorted(self.members(group), nodes)

    def members(self, group: int) -> np.ndarray:
        """The group's nodes, in order."""
        return np.flatnonzero(np.equal(self.group_of, group))

    def select(self, nodes: np.ndarray) -> Generator:
        """One generator for these nodes of one group."""
        generator, positions = self.locate(nodes)
        return generator.map_parameters(
            lambda x, dim: array_module(x).take(keep_concrete(x), positions, axis=-1 - dim)
        )

    def as_rows(self, shape: tuple[int, ...]) -> NodeGenerators:
        """With one batch axis for all of ``shape``, of length 1 where nothing varies."""
        groups = (g.map_parameters(lambda x, dim: as_rows(x, shape, dim + 1)) for g in self.groups)
        return NodeGenerators(tuple(groups), self.group_of)

    def by_node(self) -> NodeGenerators:
        """From a block's (nodes, *event, rows) to (nodes, rows, *event), for ``pick``."""
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 1), self)

    def pick(self, nodes: np.ndarray) -> Generator:
        """``select`` for parameters that have the nodes on their first axis."""
        generator, positions = self.locate(nodes)
        return materialize(jax.tree.map(lambda x: pick(x, positions), generator))

    def as_one_group(self) -> NodeGenerators:
        """Groups that are alike as one, for parameters that have the nodes on their first axis."""
        order = np.argsort(np.argsort(self.group_of, kind="stable"))
        parameters = zip(*map(jax.tree.leaves, self.groups), strict=True)
        joined = [pick(jnp.concatenate(parts), order) for parts in parameters]
        group = jax.tree.unflatten(jax.tree.structure(self.groups[-1]), joined)
        return NodeGenerators((group,), (0,) * len(order))

    def measure_nodes(self, measure: Callable[[Generator], Array]) -> Array:
        """A measure of each node's generator, on the last axis."""
        parts = [
            jnp.broadcast_to(measure(group), (*self.batch_shape, len(self.members(index))))
            for index, group in enumerate(self.groups)
        ]
        order = np.argsort(np.argsort(self.group_of, kind="stable"))
        return jnp.concatenate(parts, axis=-1)[..., order]

    def by_column_pair(self, tree: Tree, measure: Callable[[Generator], Array]) -> Array:
        """A measure of each pair's lowest common node, as a matrix with ones on its diagonal."""
        matrix = self.measure_nodes(measure)[..., common_nodes(tree)]
        return jnp.where(np.eye(tree.dim, dtype=bool), 1.0, matrix)

    def map_columns(
        self, tree: Tree, function: Callable[..., _Result], *arrays: CellValues
    ) -> _Result:
        """``function(generator, *arrays)``, with each column under its own node's generator."""
        nodes = np.array(tree.column_nodes)
        return map_groups(
            np.take(self.group_of, nodes),
            lambda columns, *parts: function(self.select(nodes[columns]), *parts),
            *arrays,
        )

    def pairs(self, tree: Tree) -> list[tuple[Generator, Generator]]:
        """The groups that meet as parent and child."""
        found = {(self.group_of[p], self.group_of[n]) for n, p in enumerate(tree.parents) if n}
        return [(self.groups[parent], self.groups[child]) for parent, child in sorted(found)]

    def edges(self, tree: Tree) -> Iterator[tuple[np.ndarray, Generator, Generator]]:
        """For each pair of groups that meets: the child nodes, their parents' generator, theirs."""
        children: dict[tuple[int, int], list[int]] = {}
        for node, parent in enumerate(tree.parents[1:], start=1):
            children.setdefault((self.group_of[parent], self.group_of[node]), []).append(node)
        for nodes in map(np.array, children.values()):
            yield nodes, self.select(np.take(tree.parents, nodes)), self.select(nodes)


def row_labels(generator: GeneratorArgument, tree: Tree) -> dict[str, Labels]:
    """The labels of the parameters' rows. Labels of nodes must be in the tree's order."""
    if isinstance(generator, Generator):
        by_node, by_row, members = "columns", "rows", {"": generator}
    else:  # a node's own parameter has the rows on its last axis
        each = one_each(generator, tree.node_names, "generator", "node")
        by_node, by_row = "", "columns"
        members = {f" at {n!r}": g for n, g in zip(tree.node_names, each, strict=True)}
    found = {}
    for place, member in members.items():
        for name, labels in member.parameter_labels.items():
            nodes = {"nodes": labels.get(by_node, ())}
            refuse_misaligned({name: nodes, "the tree": {"nodes": tree.node_names}})
            if by_row in labels:
                found[name + place] = {"rows": labels[by_row]}
    return found


def _require_generator(generator: object, label: str) -> None:
    if isinstance(generator, type) and issubclass(generator, Generator):
        call = f"{generator.__name__}({', '.join(generator.arg_constraints)})"
        raise TypeError(f"{label} is the class {generator.__name__}. Give it parameters: {call}.")
    if isinstance(generator, NeuralFamily):
        raise TypeError(f"{label} is a NeuralFamily. Give it weights: family(weights).")
    if not isinstance(generator, Generator):
        raise TypeError(f"{label} is {generator!r:.80}. Pass a generator, such as Clayton(theta).")
