"""Describe how a fitted model's copulas depend on its parameters, for the likelihood-ratio test.

The description is read from the generators that the model builds, and not from its priors, so it
holds for any parameterisation. Two terms are used throughout:

- A *class* is a set of nodes whose generators are equal by construction, as those of one depth are
  under ``tied="depth"``. Nodes that are merely estimated to be equal are in different classes.
- A *step* is the gap between a class's parameters and its parent class's, or independence if it has
  no dependent parent. A null hypothesis of independence, or of "child equals parent", sets steps to
  zero. A step cannot be negative, unless it is that of a pair which allows negative dependence.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_nac.distributions.nested import NestedArchimedean, parts_of
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.neural.neural_family import NeuralGenerator
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.tree import Tree

INDEPENDENT = -1
"""The class of every node whose generator is independence."""

Step: TypeAlias = np.ndarray | Literal["two-sided", "never zero", "by row"]
"""The gradients of a step's one-sided parts, as rows; or the reason why it has none to give."""

# Rows of the data that stand for all, when each row has its own parameters.
_MOST_ROWS, _MOST_ROWS_PROBED = 200, 4
# Distances along a line of unconstrained numbers, fine enough for a parameter that is one itself.
_DISTANCES = np.r_[np.geomspace(0.01, 1, 10), 2:25, 40, 80, 160]
_DISTANCES = np.r_[-_DISTANCES[::-1], 0, _DISTANCES]
_NEAR_ZERO = 1e-3  # for a tau or a step at one of those distances


class CopulaOutline(TypedDict):
    """What the test knows of one copula.

    Attributes:
        tree: Its tree.
        survival: For each column, whether the copula couples its survival function.
        classes: Each node's class.
        families: By class, the family's name and its number of parameters.
        has_constants: Whether the model fixes some parameter of a dependent node.
        steps: By (parent class, class), the step between them.
    """

    tree: Tree
    survival: list[bool]
    classes: list[int]
    families: dict[int, tuple[str, int]]
    has_constants: bool
    steps: dict[tuple[int, int], Step]


class Skeleton(NamedTuple):
    """What is needed of a copula besides its parameters. Unlike the copula, it holds no data."""

    tree: Tree
    survival: list[bool]
    generators: list[Generator]
    """For each node, a generator of its family."""

    @classmethod
    def of(cls, joint: NestedArchimedean) -> Skeleton:
        nodes = parts_of(joint).generators
        blanks = [jax.tree.map(lambda _: 0.0, group) for group in nodes.groups]
        survival = np.broadcast_to(joint.survival, joint.tree.dim).tolist()
        return cls(joint.tree, survival, [blanks[group] for group in nodes.group_of])


def has_scalar_parameters(joint: NestedArchimedean) -> bool:
    """Whether a copula can be outlined: each of its families has a few scalar parameters."""
    return not any(
        isinstance(group, NeuralGenerator)
        or any(c.event_dim for c in group.arg_constraints.values())
        for group in parts_of(joint).generators.groups
    )


def node_parameters(joint: NestedArchimedean) -> jax.Array:
    """Return a copula's parameters as (rows, nodes, parameters), padded with zeros."""
    nodes = parts_of(joint).generators
    width = max(1, *(len(group.arg_constraints) for group in nodes.groups))
    table = jnp.zeros((*nodes.batch_shape, joint.tree.num_nodes, width))
    for position, group in enumerate(nodes.groups):
        for column, name in enumerate(group.arg_constraints):
            table = table.at[..., nodes.members(position), column].set(getattr(group, name))
    return table.reshape(-1, *table.shape[-2:])


def typical_rows(parameters: np.ndarray) -> np.ndarray:
    """Return the positions of a few rows whose parameters differ, from ``node_parameters``."""
    rows = np.unique(parameters.reshape(len(parameters), -1), axis=0, return_index=True)[1]
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).astype(int)]


def outline_copula(
    skeleton: Skeleton, slopes: np.ndarray, parameters_at: Callable[[np.ndarray], np.ndarray]
) -> CopulaOutline:
    """Return the outline of one copula at the estimates.

    Args:
        skeleton: The copula's tree and families.
        slopes: The parameters' derivatives, as (rows, nodes, parameters, unconstrained numbers).
        parameters_at: Gives the parameters after a move of those numbers from the estimates.
    """
    tree, estimates = skeleton.tree, parameters_at(np.zeros(slopes.shape[-1]))
    seen: dict[tuple[type, bytes], int] = {}
    # A class is known by its first node.
    classes = [
        seen.setdefault((type(g), estimates[:, node].tobytes() + slopes[:, node].tobytes()), node)
        for node, g in enumerate(skeleton.generators)
    ]
    is_pair, families, has_constants = tree.dim == 2 and tree.num_nodes == 1, {}, False
    for node in seen.values():
        generator = skeleton.generators[node]
        is_free = slopes[:, node, : len(generator.arg_constraints)].any(axis=(0, -1))
        if generator.is_independence:
            continue
        if not is_free.any():  # such as Gumbel(1.0)
            fixed = np.resize(estimates[:, node], (len(_DISTANCES), estimates.shape[-1]))
            if (np.abs(_taus(generator, fixed, is_pair, cells=0)[0]) < 1e-6).all():
                continue
        families[node] = type(generator).__name__, len(generator.arg_constraints)
        has_constants |= not is_free.all()
    classes = [node if node in families else INDEPENDENT for node in classes]
    above = [INDEPENDENT, *(classes[parent] for parent in tree.parents[1:])]
    steps = {
        (parent, node): _read_step(skeleton, parent, node, slopes, parameters_at)
        for parent, node in dict.fromkeys(zip(above, classes, strict=True))
        if node not in (parent, INDEPENDENT)
    }
    return CopulaOutline(
        tree=tree,
        survival=skeleton.survival,
        classes=classes,
        families=families,
        has_constants=bool(has_constants),
        steps=steps,
    )


def distinct_directions(gradients: np.ndarray) -> np.ndarray | None:
    """Return the distinct directions of these rows; None if they are linearly dependent."""
    kept = np.zeros((0, gradients.shape[-1]))
    for gradient in gradients[gradients.any(axis=1)]:
        unit = gradient / np.linalg.norm(gradient)
        if not (np.linalg.norm(kept - unit, axis=1) < 1e-5).any():
            kept = np.vstack([kept, unit])
    return kept if not len(kept) or np.linalg.matrix_rank(kept, 1e-6) == len(kept) else None


def _read_step(
    skeleton: Skeleton,
    parent: int,
    node: int,
    slopes: np.ndarray,
    parameters_at: Callable[[np.ndarray], np.ndarray],
) -> Step:
    """Return the step from a parent class to a class. The arguments are as in ``outline_copula``.

    The unconstrained numbers are moved along a line, to see whether the step reaches zero, as it
    must if the null model is nested in this one, and whether it goes on past zero.
    """
    generator, tree = skeleton.generators[node], skeleton.tree
    estimates = parameters_at(np.zeros(slopes.shape[-1]))
    if parent == INDEPENDENT:
        signs = np.ones(estimates.shape[-1])
        signs[: len(generator.arg_constraints)] = _orientation(generator)
        gradients = signs[:, None] * slopes[:, node]
    elif type(generator) is type(skeleton.generators[parent]):
        signs = np.where((estimates[:, node] < estimates[:, parent]).any(axis=0), -1.0, 1.0)
        gradients = signs[:, None] * (slopes[:, node] - slopes[:, parent])
    else:
        return "never zero"
    are_two_sided = []
    for row in np.unique(np.linspace(0, len(gradients) - 1, _MOST_ROWS_PROBED).astype(int)):
        direction = np.sign(np.sign(gradients[row]).sum(axis=0))
        line = np.array([parameters_at(distance * direction)[row] for distance in _DISTANCES])
        if parent == INDEPENDENT:
            side = _side_of_independence(generator, line[:, node], tree)
        else:
            gaps = signs * (line[:, node] - line[:, parent])
            side = 1 if (gaps < _NEAR_ZERO).all(axis=1).any() else None
        if side is None:
            return "never zero"
        are_two_sided.append(side == 0)
    if all(are_two_sided):
        return "two-sided"
    directions = distinct_directions((side or 1) * gradients.reshape(-1, gradients.shape[-1]))
    return "by row" if directions is None or any(are_two_sided) else directions


def _orientation(generator: Generator) -> list[float]:
    """Return, for each parameter, -1 if it is declared to fall as dependence grows, and else 1."""
    order: Mapping[str, str] = generator.nesting_order
    return [-1.0 if order.get(name) == "decreasing" else 1.0 for name in generator.arg_constraints]


def _side_of_independence(generator: Generator, line: np.ndarray, tree: Tree) -> int | None:
    """Say where independence lies among a family's parameters at each of ``_DISTANCES``.

    Returns:
        1 if it is a boundary and the valid parameters lie at greater distances, or -1 if they lie
        at lesser ones; 0 if there are valid parameters on both sides; None if it is not reached.
    """
    is_pair = tree.dim == 2 and tree.num_nodes == 1
    taus, is_valid = map(np.asarray, _taus(generator, line, is_pair, cells=0))
    is_valid = is_valid & np.isfinite(taus)
    # Where the parameters have all but reached an end of their range, a formula's tau is noise.
    is_clear = ~np.any(
        [np.isclose(line, end, 0, 1e-6).all(axis=1) for end in line[[0, -1]]], axis=0
    )

    def has_both_signs(values: np.ndarray) -> bool:
        return bool((values > _NEAR_ZERO).any() and (values < -_NEAR_ZERO).any())

    if tree.dim == 2 and has_both_signs(taus[is_valid & is_clear]):
        return 0
    if not is_valid.any() or not (has_both_signs(taus) or (np.abs(taus) < _NEAR_ZERO).any()):
        return None
    strength, distances = np.abs(taus[is_valid]), _DISTANCES[is_valid]
    return 1 if distances[strength.argmax()] >= distances[strength.argmin()] else -1


@eager_jit(2)
def _taus(generator: Generator, parameters: jax.Array, is_pair: bool) -> tuple[jax.Array, ...]:
    """Return a family's Kendall's tau at each row of ``parameters``, and whether that is valid."""
    members = copy.copy(generator)
    for column, name in enumerate(generator.arg_constraints):
        setattr(members, name, parameters[:, column])
    is_valid = jnp.ones(len(parameters), bool)
    for holds, _ in members.requirements(is_pair):
        is_valid &= holds
    return members.kendall_tau(), is_valid
