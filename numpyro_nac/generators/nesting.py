"""Decide whether the generators on a tree make a valid copula, and explain any fault.

There are three kinds of fault. A *structural* fault is a choice of families that no parameters
could mend. A *parameter* fault breaks a known range or nesting condition. A *sign* fault is a
derivative of the wrong sign, which ``signs`` looks for where no condition is known.

The same rules are offered in three forms: a report for the user, exceptions for concrete
parameters, and boolean masks for traced ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.generators import edges, signs
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.nodes import GeneratorArgument, NodeGenerators
from numpyro_nac.jax_utils.concrete import (
    Mask,
    evaluate_now,
    first_index,
    is_concrete,
    keep_concrete,
)
from numpyro_nac.tree import Tree, require_tree, sizes


class NodeCheck(NamedTuple):
    """The verdict on one node's generator and, below the root, on the edge from its parent.

    Attributes:
        node: The node's name.
        parent: The name of its parent, or None for the root.
        valid: Whether the node and its edge are valid.
        reason: The fault, or how validity was established.
    """

    node: str
    parent: str | None
    valid: bool
    reason: str

    def __str__(self) -> str:
        edge = self.node if self.parent is None else f"{self.parent} -> {self.node}"
        return f"{edge}: {'valid' if self.valid else 'NOT valid'}. {self.reason}"


@dataclass(frozen=True, repr=False)
class NestingReport:
    """The result of ``check_nesting``. It is true if every node is valid.

    Printing it shows a line for each node, and iterating over it gives each ``NodeCheck``.

    Attributes:
        checks: A ``NodeCheck`` for each node, in the order of ``tree.node_names``.
    """

    checks: tuple[NodeCheck, ...]

    @property
    def valid(self) -> bool:
        """Whether every node is valid."""
        return all(check.valid for check in self.checks)

    def __bool__(self) -> bool:
        return self.valid

    def __iter__(self) -> Iterator[NodeCheck]:
        return iter(self.checks)

    def __repr__(self) -> str:
        return "\n".join(map(str, self.checks))


def check_nesting(tree: Tree, generator: GeneratorArgument) -> NestingReport:
    """Report whether generators make a valid copula on a tree, with a verdict for each node.

    ``NestedArchimedean`` applies the same rules, but raises an error at the first fault. Known
    pairs of families are judged by conditions on their parameters. For any other pair, the signs of
    the edge's derivatives are tested on a grid, up to the order that the tree needs.

    Args:
        tree: The tree that groups the columns.
        generator: One generator for the whole tree, or one for each node, as a sequence in node
            order or a mapping by node name. A batch of parameters, such as posterior draws, is
            valid only if all its members are.

    Returns:
        A report that is true if every node is valid. It prints a line for each node, and iterates
        over tuples ``(node, parent, valid, reason)``.

    Raises:
        TypeError: If an argument is of the wrong kind, or the parameters are being traced, as they
            are under ``jit`` or ``grad``.
        ValueError: If the generators do not match the tree's nodes.

    Example:
        >>> import numpyro_nac as nac
        >>> tree = nac.Tree([0, {"pair": [1, 2]}])
        >>> nac.check_nesting(tree, [nac.AMH(0.5), nac.Clayton(2.0)])
        root: valid. Its parameters are in range.
        root -> pair: valid. It meets the known conditions.
        >>> bool(nac.check_nesting(tree, nac.Clayton([2.0, 1.0])))
        False
    """
    require_tree(tree)
    generators = NodeGenerators.from_argument(generator, tree)
    if not is_concrete(generators):
        raise TypeError("check_nesting needs the parameters' values. Call it outside jit and grad.")
    faults: dict[int, str] = {}
    for find in (_structural_faults, _parameter_faults):
        faults = dict(find(tree, generators)) | faults
    reasons = ["Its parameters are in range."] + ["It meets the known conditions."] * tree.num_nodes
    if tree.dim <= min(group.most_valid_columns for group in generators.groups):
        faults = dict(_sign_faults(tree, generators)) | faults
    for node in signs.tested_nodes(tree, generators):
        reasons[node] = f"Its derivatives have the right signs up to order {sizes(tree)[node]}."
    names = [*tree.node_names, None]
    return NestingReport(
        tuple(
            NodeCheck(name, names[parent], node not in faults, faults.get(node, reasons[node]))
            for node, (name, parent) in enumerate(zip(tree.node_names, tree.parents, strict=True))
        )
    )


def is_valid(tree: Tree, generators: NodeGenerators) -> Array:
    """Return, for each batch element, whether the parameters make a copula. They may be traced."""
    return meets_conditions(tree, generators, passes_sign_test(tree, generators))


def meets_conditions(tree: Tree, generators: NodeGenerators, passes: Mask) -> Array:
    """Compute ``is_valid`` for a caller that already has ``passes``, from ``passes_sign_test``.

    A caller outside ``jit`` that compiles this into a larger program should run the test of signs
    first, by itself. That test then reuses the program that validated the distribution, and is not
    compiled again.
    """
    valid = jnp.broadcast_to(passes, generators.batch_shape)
    for *_, holds, _ in _requirements(tree, generators):
        valid &= jnp.all(holds, axis=-1)
    return valid


def passes_sign_test(tree: Tree, generators: NodeGenerators) -> Mask:
    """Return, for each batch element, whether the numerical test of signs finds no fault.

    The result is simply true if known conditions cover every node, so that nothing needs the test.
    """
    if not signs.tested_nodes(tree, generators):
        return np.True_
    return (keep_concrete(signs.find_wrong_signs(tree, generators)) == 0).all(axis=-1)


def has_right_signs(tree: Tree, generators: NodeGenerators) -> Array:
    """Return, for each batch element, whether a valid tree can also be sampled.

    The samplers use the terms of each edge's series as weights, so none may be negative. Under a
    root whose frailty is an integer, a tree can be a valid copula without meeting that condition.
    """
    if not any(edges.has_integer_frailty(*pair) for pair in generators.pairs(tree)):
        return jnp.ones(generators.batch_shape, bool)
    return jnp.all(signs.find_wrong_signs(tree, generators, is_strict=True) == 0, axis=-1)


def refuse_invalid_families(tree: Tree, generators: NodeGenerators) -> None:
    """Raise a ``ValueError`` if no parameters could make these families valid on this tree."""
    for _, fault in _structural_faults(tree, generators):
        raise ValueError(fault)


def refuse_invalid(tree: Tree, generators: NodeGenerators) -> None:
    """Raise a ``ValueError`` for the first fault in concrete parameters. Skip traced ones."""
    if is_concrete(generators):
        for find in (_parameter_faults, _sign_faults):
            for _, fault in find(tree, generators):
                raise ValueError(fault)


_Faults = Iterator[tuple[int, str]]
"""The faults of one kind, each as a node's index and a message for the user."""


def _structural_faults(tree: Tree, generators: NodeGenerators) -> _Faults:
    """Yield the nodes whose family cannot stand at its place in the tree, with a message for each.

    A family may be valid only for a pair, may not nest at all, or may never nest under its
    parent's.
    """
    for node, group in enumerate(generators.group_of):
        generator = generators.groups[group]
        found = f"Node {tree.node_names[node]!r} is {type(generator).__name__}"
        if tree.dim > generator.most_valid_columns:
            found += f", which is valid only for a pair, not {tree.dim} columns"
            yield node, f"{found}. Use another family."
        elif tree.num_nodes > 1 and not generator.can_nest:
            yield node, f"{found}, which does not nest. Use a flat tree, or another family."
        elif node:
            parent = generators.groups[generators.group_of[tree.parents[node]]]
            if reason := edges.why_never_valid(parent, generator):
                above = tree.node_names[tree.parents[node]]
                yield node, f"{found}, under {above!r}: {reason}. Use one family for both."


def _requirements(
    tree: Tree, generators: NodeGenerators
) -> list[tuple[np.ndarray, Generator, Generator | None, Array | np.ndarray, str]]:
    """Evaluate all the known conditions on the tree's parameters: ranges, and rules for edges.

    Each item is ``(nodes, generator, parent, holds, text)``. ``parent`` is None for a condition on
    a generator's own range, and the last axis of ``holds`` runs over ``nodes``.
    """
    is_pair = tree.dim <= 2 and tree.num_nodes == 1
    found: list[Any] = []
    for group, generator in enumerate(generators.groups):
        found += [
            (generators.members(group), generator, None, *r)
            for r in generator.requirements(is_pair)
        ]
    for nodes, parent, child in generators.edges(tree):
        found += [(nodes, child, parent, *r) for r in edges.requirements(parent, child)]
    # A generator without parameters has one verdict for all its nodes.
    return [(n, g, p, holds & np.ones(len(n), bool), text) for n, g, p, holds, text in found]


def _parameter_faults(tree: Tree, generators: NodeGenerators) -> _Faults:
    """Yield each node whose concrete parameters break a known condition, with a message."""
    for nodes, generator, parent, holds, text in evaluate_now(_requirements, tree, generators):
        for node, index, row in _failures(nodes, ~np.asarray(holds)):
            found = f"Node {tree.node_names[node]!r} has {generator.member(index)}{row}"
            if parent is None:
                yield node, f"{found}, but {text}."
                continue
            above = tree.node_names[tree.parents[node]]
            found += f", and its parent {above!r} has {parent.member(index)}"
            hint = (
                " nesting_prior gives only valid ones." if type(parent) is type(generator) else ""
            )
            yield node, f"{found}. To nest validly, {text}.{hint}"


def _sign_faults(tree: Tree, generators: NodeGenerators) -> _Faults:
    """Yield the nodes that fail the numerical test of signs, with a message for each.

    The wrong sign is in a derivative either of the node's psi or of the edge from its parent.
    """
    if not signs.tested_nodes(tree, generators):
        return
    codes = np.asarray(signs.find_wrong_signs(tree, generators))

    def describe(node: int, rows: tuple[int, ...]) -> Generator:
        """Return one node's generator at one batch index, to print in the message."""
        generator = generators.select(np.array([node]))
        return generator.broadcast_to((*generators.batch_shape, 1)).member((*rows, 0))

    for node, index, row in _failures(np.arange(tree.num_nodes), codes > 0):
        is_on_edge, order, u = signs.decode(float(codes[index]))
        generator, above = describe(node, index[:-1]), tree.parents[node]
        found = f"Node {tree.node_names[node]!r} has {generator}{row}"
        sign = f"of order {order} has the wrong sign" + (f" at u = {u:.6g}" if u else "")
        if is_on_edge:
            fault = (
                f"The derivative of the edge {sign}, so these generators do not nest. {found}, and "
                f"its parent {tree.node_names[above]!r} has {describe(above, index[:-1])}. Make "
                "the child's dependence stronger or the parent's weaker, or use other families. "
                "If a fit starts here, give it starting values that nest."
            )
        else:
            cause = f"the derivative of psi {sign}" if order else "psi falls below 0"
            fault = (
                f"{type(generator).__name__} is not valid for {sizes(tree)[node]} columns: "
                f"{cause}. {found}. Use other parameters, another family or fewer columns."
            )
        yield node, fault


def _failures(nodes: np.ndarray, fails: Any) -> Iterator[tuple[int, tuple[int, ...], str]]:
    """Locate the first failure of each failing node, in a mask whose last axis runs over ``nodes``.

    Each item is the node, the index of that failure in the mask, and a phrase such as " in row 3"
    for a message. The phrase is empty if there are no rows.
    """
    for position in np.flatnonzero(fails.reshape(-1, len(nodes)).any(axis=0)):
        rows = first_index(fails[..., position]) or ()
        words = f" in row {', '.join(map(str, rows))}" if rows else ""
        yield int(nodes[position]), (*rows, int(position)), words
