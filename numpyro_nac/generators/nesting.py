"""Whether a tree's generators make a copula."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.arrays.concrete import first_index, is_concrete, now
from numpyro_nac.generators import edges
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.nodes import GeneratorArgument, NodeGenerators
from numpyro_nac.kernel.composition import compose
from numpyro_nac.kernel.series import restep
from numpyro_nac.numerics.logspace import Level
from numpyro_nac.tree import Tree, require_tree, sizes

# log(-log u) at which derivatives' signs are tested: u from 1e-12 to 1 - 1e-5.
_GRID = np.linspace(-11.5, 3.3, 75)


class NodeCheck(NamedTuple):
    """The verdict on a node's generator and, below the root, on the edge from its parent."""

    node: str
    parent: str | None
    valid: bool
    reason: str

    def __str__(self) -> str:
        edge = self.node if self.parent is None else f"{self.parent} -> {self.node}"
        return f"{edge}: {'valid' if self.valid else 'NOT valid'}. {self.reason}"


@dataclass(frozen=True, repr=False)
class NestingReport:
    """A ``NodeCheck`` for each node, in order. It is true if all of them are valid."""

    checks: tuple[NodeCheck, ...]

    @property
    def valid(self) -> bool:
        return all(check.valid for check in self.checks)

    def __bool__(self) -> bool:
        return self.valid

    def __iter__(self) -> Iterator[NodeCheck]:
        return iter(self.checks)

    def __repr__(self) -> str:
        return "\n".join(map(str, self.checks))


def check_nesting(tree: Tree, generator: GeneratorArgument) -> NestingReport:
    """Say for each edge whether it is valid, or where it fails.

    Known pairs of families are judged by their conditions. For any other, the signs of the edge's
    derivatives are tested on a grid, up to the order that the tree needs. A batch of parameters,
    such as posterior draws, is valid only if all its members are.

    >>> from numpyro_nac import AMH, Clayton, Tree
    >>> check_nesting(Tree([0, {"pair": [1, 2]}]), [AMH(0.5), Clayton(2.0)])
    root: valid. Its parameters are in range.
    root -> pair: valid. It meets the known conditions.
    """
    require_tree(tree)
    generators = NodeGenerators.from_argument(generator, tree)
    if not is_concrete(generators):
        raise TypeError("check_nesting needs the parameters' values. Call it outside jit and grad.")
    faults: dict[int, str] = {}
    for find in (_structural_faults, _parameter_faults, _root_faults, _edge_faults):
        faults = dict(find(tree, generators)) | faults
    reasons = ["Its parameters are in range."] + ["It meets the known conditions."] * tree.num_nodes
    for nodes, parent, child in generators.edges(tree):
        for node in [] if edges.has_closed_form(parent, child) else nodes:
            reasons[node] = f"Its derivatives have the right signs up to order {sizes(tree)[node]}."
    names = [*tree.node_names, None]
    return NestingReport(
        tuple(
            NodeCheck(name, names[parent], node not in faults, faults.get(node, reasons[node]))
            for node, (name, parent) in enumerate(zip(tree.node_names, tree.parents, strict=True))
        )
    )


def is_valid(tree: Tree, generators: NodeGenerators) -> Array:
    """For each batch element, whether the parameters meet every known condition."""
    valid = jnp.ones(generators.batch_shape, bool)
    for *_, holds, _ in _requirements(tree, generators):
        valid &= jnp.all(holds, axis=-1)
    return valid


def has_right_signs(tree: Tree, generators: NodeGenerators) -> Array:
    """For each batch element, whether what no condition covers passes the test on the grid."""
    valid = jnp.ones(generators.batch_shape, bool)
    for nodes, parent, child in _unproven(tree, lax.stop_gradient(generators)):
        is_wrong = _has_wrong_sign(parent, child, tuple(sizes(tree)[nodes].tolist()))
        valid &= ~is_wrong.any(axis=(0, 1, -1))
    return valid


def refuse_invalid_families(tree: Tree, generators: NodeGenerators) -> None:
    """Raise if no parameters could make this tree valid."""
    for _, fault in _structural_faults(tree, generators):
        raise ValueError(fault)


def refuse_invalid(tree: Tree, generators: NodeGenerators) -> None:
    """Raise for the first fault in parameters that are not being traced."""
    if is_concrete(generators):
        for find in (_parameter_faults, _root_faults):
            for _, fault in find(tree, generators):
                raise ValueError(fault)


_Faults = Iterator[tuple[int, str]]


def _structural_faults(tree: Tree, generators: NodeGenerators) -> _Faults:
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
            if reason := edges.never_valid(parent, generator):
                above = tree.node_names[tree.parents[node]]
                yield node, f"{found}, under {above!r}: {reason}. Use one family for both."


def _requirements(
    tree: Tree, generators: NodeGenerators
) -> list[tuple[np.ndarray, Generator, Generator | None, Array | np.ndarray, str]]:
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
    for nodes, generator, parent, holds, text in now(_requirements, tree, generators):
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


def _root_faults(tree: Tree, generators: NodeGenerators) -> _Faults:
    for nodes, parent, root in _unproven(tree, generators):
        for node, where in _wrong_signs(tree, nodes, None, root) if parent is None else ():
            fault = (
                f"{type(root).__name__} is not valid for {tree.dim} columns: the derivative of psi "
                f"{where}. Use other parameters, another family or fewer columns."
            )
            yield node, fault


def _edge_faults(tree: Tree, generators: NodeGenerators) -> _Faults:
    for nodes, parent, child in _unproven(tree, generators):
        for node, where in () if parent is None else _wrong_signs(tree, nodes, parent, child):
            yield node, f"The derivative of the edge {where}, so the density can be negative."


def _unproven(
    tree: Tree, generators: NodeGenerators
) -> Iterator[tuple[np.ndarray, Generator | None, Generator]]:
    """A root that is a formula, and the edges for which no condition is known."""
    nodes = np.zeros(1, int)
    if not generators.groups[generators.group_of[0]].is_exact:
        yield nodes, None, generators.select(nodes)
    for nodes, parent, child in generators.edges(tree):
        if not edges.has_closed_form(parent, child):
            yield nodes, parent, child


def _failures(nodes: np.ndarray, fails: Any) -> Iterator[tuple[int, tuple[int, ...], str]]:
    """Each failing node, with its first failing index in the batch, and words for its row."""
    for position in np.flatnonzero(fails.reshape(-1, len(nodes)).any(axis=0)):
        rows = first_index(fails[..., position]) or ()
        words = f" in row {', '.join(map(str, rows))}" if rows else ""
        yield int(nodes[position]), (*rows, int(position)), words


def _wrong_signs(
    tree: Tree, nodes: np.ndarray, parent: Generator | None, child: Generator
) -> _Faults:
    is_wrong = np.asarray(now(_has_wrong_sign, parent, child, tuple(sizes(tree)[nodes].tolist())))
    for node, index, row in _failures(nodes, is_wrong.any(axis=(0, 1))):
        order, point = first_index(np.moveaxis(is_wrong, (0, 1), (-2, -1))[index]) or (0, 0)
        u = np.exp(-np.exp(_GRID[point]))
        yield node, f"of order {order + 1} has the wrong sign at u = {u:.6g}{row}"


@partial(jax.jit, static_argnums=2)
def _has_wrong_sign(
    parent: Generator | None, child: Generator, degrees: tuple[int, ...]
) -> Annotated[Array, "order grid *batch nodes"]:
    """Where a derivative of the edge, or of psi if there is no parent, has the wrong sign.

    Rounding must not count. So a negative term has to pass sqrt(eps) of the same term of psi, and
    repeat to 1% at three points. Those are eps^0.75 apart: enough to round differently, and too
    little to move a true value. All three tolerances are empirical.
    """
    batch = jnp.broadcast_shapes((len(degrees),), *(g.batch_shape for g in (parent, child) if g))
    eps, degree = float(jnp.finfo(jnp.result_type(float)).eps), max(degrees)
    is_needed = np.arange(degree).reshape(-1, *(1,) * len(batch)) < degrees

    def at(loglog_u: Array) -> Array:
        near = loglog_u + np.arange(3).reshape(-1, *(1,) * len(batch)) * eps**0.75
        log_t, _ = child.invert_level(Level.from_loglog(jnp.broadcast_to(near, (3, *batch))))
        terms = compose(child.expand_root(log_t, degree - 1)[1], degree - 1)
        noise = eps**0.5 * jnp.abs(terms.coefficients[:, 0])
        if parent is not None:
            own = terms
            terms = compose(edges.expand_edge(parent, child, log_t, degree - 1)[1], degree - 1)
            noise = eps**0.5 * jnp.abs(restep(own, terms.log_step)[:, 0])
        found = terms.coefficients
        is_steady = jnp.ptp(found, axis=1) < 1e-2 * jnp.abs(found[:, 0])
        return is_needed & is_steady & (found[:, 0] < -noise)

    return jnp.moveaxis(lax.map(at, jnp.asarray(_GRID)), 0, 1)
