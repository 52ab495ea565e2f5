"""Whether a tree's generators make a copula."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.concrete import first_index, is_concrete
from numpyro_nac.generators.base import Generator, Requirement
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.tree import Tree


class _Check(NamedTuple):
    nodes: np.ndarray
    generator: Generator
    parent: Generator | None
    requirement: Requirement


def is_valid(tree: Tree, generators: NodeGenerators) -> Array:
    """For each batch element, whether all parameters are in range and all edges nest."""
    valid = jnp.ones(generators.batch_shape, bool)
    for check in _checks(tree, generators):
        valid &= jnp.all(check.requirement.holds, axis=-1)
    return valid


def refuse_mixed_families(tree: Tree, generators: NodeGenerators) -> None:
    for nodes, parent, child in generators.edges(tree):
        if type(parent) is not type(child):
            raise ValueError(
                f"Node {tree.node_names[nodes[0]]!r} is {type(child).__name__} under a "
                f"{type(parent).__name__} parent, which is not known to be a valid nesting. "
                "Use one family for all nodes."
            )


def refuse_invalid(tree: Tree, generators: NodeGenerators) -> None:
    """Raise for the first fault in parameters that are not being traced."""
    if not is_concrete(generators):
        return
    with jax.ensure_compile_time_eval():
        checks = list(_checks(tree, generators))
    for nodes, generator, parent, (name, holds, text) in checks:
        if (index := first_index(~np.asarray(holds))) is None:
            continue
        node = nodes[index[-1]]
        row = f" in row {', '.join(map(str, index[:-1]))}" if index[:-1] else ""
        found = (
            f"Node {tree.node_names[node]!r} has {type(generator).__name__}'s {name} = "
            f"{np.asarray(getattr(generator, name))[index]}{row}"
        )
        if parent is None:
            raise ValueError(f"{found}. It must be {text}.")
        raise ValueError(
            f"{found}, and its parent {tree.node_names[tree.parents[node]]!r} has "
            f"{np.asarray(getattr(parent, name))[index]}. To nest validly, a child's {name} must "
            f"be {text}. nesting_prior and NestingTransform give only such parameters."
        )


def _checks(tree: Tree, generators: NodeGenerators) -> Iterator[_Check]:
    is_pair = tree.dim <= 2 and tree.num_nodes == 1
    for group, generator in enumerate(generators.groups):
        for requirement in generator._requirements(is_pair):
            yield _Check(generators.members(group), generator, None, requirement)
    for nodes, parent, child in generators.edges(tree):
        for requirement in child._nesting_requirements(parent):
            yield _Check(nodes, child, parent, requirement)
