"""The generators of all the nodes of a tree, stored so that like nodes are computed together.

A user gives either one batched generator or a generator for each node. ``NodeGenerators`` converts
both to *groups*: sets of nodes of one family, whose parameters are stacked into one generator.
"""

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
"""What a user may pass: one generator for the tree, or one for each node, in order or by name."""

_Result = TypeVar("_Result")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NodeGenerators:
    """A tree's generators, as one batched generator for each group of nodes.

    The last batch axis of a group's generator runs over its nodes in pre-order. The likelihood
    works on a copy from ``by_node``, which has the nodes on the first axis instead.
    """

    groups: tuple[Generator, ...]
    group_of: tuple[int, ...] = field(metadata={"static": True})
    """For each node, the index of its group in ``groups``."""

    @classmethod
    def from_argument(cls, generator: GeneratorArgument, tree: Tree) -> NodeGenerators:
        """Check the user's ``generator`` argument against the tree, and arrange it in groups."""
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
        # A neural generator gets a group for each depth, so that a shallow node does not compute
        # the networks that only deeper nodes have.
        levels = depths(tree)
        groups: list[Any] = [
            combined.select(np.flatnonzero(levels == level)) for level in range(levels.max() + 1)
        ]
        return cls(
            tuple(g.at_depth(level) for level, g in enumerate(groups)), tuple(levels.tolist())
        )

    @classmethod
    def _from_each(cls, generators: list[Generator], tree: Tree) -> NodeGenerators:
        """Build the groups from a list that has one generator for each node.

        Nodes join one group if they have the same class, static attributes and lengths of vector
        parameters. All the nodes' batch shapes are broadcast together.
        """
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
            """Stack one parameter of a group's nodes, on a new last batch axis."""
            return array_module(parameters).stack(parameters, axis=len(shape))

        groups = [
            jax.tree.map(stack, *(g.broadcast_to(shape) for g in m)) for m in members.values()
        ]
        return cls(tuple(groups), tuple(list(members).index(kind) for kind in kinds))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch shape without the axis of nodes, such as ``(rows,)`` for parameters by row."""
        return np.broadcast_shapes(*(group.batch_shape[:-1] for group in self.groups))

    @property
    def are_exact(self) -> bool:
        """Whether every group has closed forms in logs, so that none is a user's formula."""
        return all(group.is_exact for group in self.groups)

    @property
    def are_independent(self) -> bool:
        """Whether every node has the independence generator."""
        return all(group.is_independence for group in self.groups)

    @property
    def use_relative_t(self) -> bool:
        """Whether the likelihood measures each node's t relative to its own value.

        That takes a single group, of a family that has ``uses_relative_t``.
        """
        return len(self.groups) == 1 and self.groups[0].uses_relative_t

    @property
    def have_one_formula(self) -> bool:
        """Whether the same code computes every edge, so that one loop can run over the nodes.

        That holds for a single group, and for neural groups, which differ only in their depth.
        """
        return len(self.groups) == 1 or isinstance(self.groups[0], NeuralGenerator)

    @property
    def are_noisy(self) -> bool:
        """Whether these generators are the copy that ``with_noise`` returns."""
        return self.groups[0].is_noisy

    def with_noise(self) -> NodeGenerators:
        """Return a copy that adds noise wherever digits may cancel, to estimate rounding error.

        The copy's parameters carry no derivatives.
        """
        groups = tuple(group.with_noise() for group in jax.lax.stop_gradient(self.groups))
        return NodeGenerators(groups, self.group_of)

    def locate(self, nodes: np.ndarray) -> tuple[Generator, np.ndarray]:
        """Return the generator of the group that holds these nodes, and their positions in it."""
        group = self.group_of[nodes[0]]
        return self.groups[group], np.searchsorted(self.members(group), nodes)

    def members(self, group: int) -> np.ndarray:
        """Return the indices of a group's nodes, in increasing order."""
        return np.flatnonzero(np.equal(self.group_of, group))

    def select(self, nodes: np.ndarray) -> Generator:
        """Return a generator whose last batch axis runs over these nodes, all of one group."""
        generator, positions = self.locate(nodes)
        return generator.map_parameters(
            lambda x, dim: array_module(x).take(keep_concrete(x), positions, axis=-1 - dim)
        )

    def as_rows(self, shape: tuple[int, ...]) -> NodeGenerators:
        """Flatten the batch axes of ``shape`` to one axis of rows, for evaluation in blocks.

        That axis has length 1 for a parameter that is the same in every row.
        """
        groups = (g.map_parameters(lambda x, dim: as_rows(x, shape, dim + 1)) for g in self.groups)
        return NodeGenerators(tuple(groups), self.group_of)

    def by_node(self) -> NodeGenerators:
        """Reorder a block's parameters from (nodes, *event, rows) to (nodes, rows, *event).

        The result has the layout that ``pick`` and ``as_one_group`` expect.
        """
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 1), self)

    def pick(self, nodes: np.ndarray) -> Generator:
        """Return these nodes' generator, as ``select`` does, from the layout of ``by_node``."""
        generator, positions = self.locate(nodes)
        return materialize(jax.tree.map(lambda x: pick(x, positions), generator))

    def as_one_group(self) -> NodeGenerators:
        """Merge the groups into one, in node order, so that a loop can index it by node.

        This needs ``have_one_formula``, and parameters in the layout of ``by_node``.
        """
        order = np.argsort(np.argsort(self.group_of, kind="stable"))
        parameters = zip(*map(jax.tree.leaves, self.groups), strict=True)
        joined = [pick(jnp.concatenate(parts), order) for parts in parameters]
        group = jax.tree.unflatten(jax.tree.structure(self.groups[-1]), joined)
        return NodeGenerators((group,), (0,) * len(order))

    def measure_nodes(self, measure: Callable[[Generator], Array]) -> Array:
        """Apply a measure, such as Kendall's tau, to every node. The nodes are on the last axis."""
        parts = [
            jnp.broadcast_to(measure(group), (*self.batch_shape, len(self.members(index))))
            for index, group in enumerate(self.groups)
        ]
        order = np.argsort(np.argsort(self.group_of, kind="stable"))
        return jnp.concatenate(parts, axis=-1)[..., order]

    def by_column_pair(self, tree: Tree, measure: Callable[[Generator], Array]) -> Array:
        """Return the matrix of a measure of dependence between every two columns.

        Two columns are coupled by the generator of the lowest node that holds both, so the measure
        is taken there. The diagonal is 1.
        """
        matrix = self.measure_nodes(measure)[..., common_nodes(tree)]
        return jnp.where(np.eye(tree.dim, dtype=bool), 1.0, matrix)

    def map_columns(
        self, tree: Tree, function: Callable[..., _Result], *arrays: CellValues
    ) -> _Result:
        """Call ``function(generator, *arrays)`` with each column under its own node's generator.

        The arrays and the results have the columns on their last axis. The function is called once
        for each group.
        """
        nodes = np.array(tree.column_nodes)
        return map_groups(
            np.take(self.group_of, nodes),
            lambda columns, *parts: function(self.select(nodes[columns]), *parts),
            *arrays,
        )

    def pairs(self, tree: Tree) -> list[tuple[Generator, Generator]]:
        """Return each distinct (parent, child) pair of groups that an edge of the tree joins."""
        found = {(self.group_of[p], self.group_of[n]) for n, p in enumerate(tree.parents) if n}
        return [(self.groups[parent], self.groups[child]) for parent, child in sorted(found)]

    def edges(self, tree: Tree) -> Iterator[tuple[np.ndarray, Generator, Generator]]:
        """Yield the tree's edges, batched by the pair of groups that they join.

        Each item is the child nodes, their parents' generator and their own generator. The last
        batch axis of both generators runs over those edges.
        """
        children: dict[tuple[int, int], list[int]] = {}
        for node, parent in enumerate(tree.parents[1:], start=1):
            children.setdefault((self.group_of[parent], self.group_of[node]), []).append(node)
        for nodes in map(np.array, children.values()):
            yield nodes, self.select(np.take(tree.parents, nodes)), self.select(nodes)


def row_labels(generator: GeneratorArgument, tree: Tree) -> dict[str, Labels]:
    """Collect the row labels of any parameters that the user gave as labelled tables.

    The result is keyed by a description of each parameter, so that the caller can check the labels
    against the data's. Labels on the axis of nodes are checked here, and must be in the tree's
    order.
    """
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
    """Raise a helpful ``TypeError`` unless the argument is a generator with its parameters."""
    if isinstance(generator, type) and issubclass(generator, Generator):
        call = f"{generator.__name__}({', '.join(generator.arg_constraints)})"
        raise TypeError(f"{label} is the class {generator.__name__}. Give it parameters: {call}.")
    if isinstance(generator, NeuralFamily):
        raise TypeError(f"{label} is a NeuralFamily. Give it weights: family(weights).")
    if not isinstance(generator, Generator):
        raise TypeError(f"{label} is {generator!r:.80}. Pass a generator, such as Clayton(theta).")
