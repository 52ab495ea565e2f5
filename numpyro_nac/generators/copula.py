"""The nested copula and its mixed derivatives: leaves, then edges, then the root."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.contraction import Node, log_mixed_derivative
from numpyro_nac.kernel.layout import Segments, Stack, pick, plan
from numpyro_nac.kernel.rows import as_rows, map_rows
from numpyro_nac.logspace import Level
from numpyro_nac.tree import Tree


def log_copula_derivative(
    tree: Tree, generators: NodeGenerators, loglog_u: Array, observed: Array
) -> Array:
    """The log of the copula at u, differentiated once in each observed cell.

    Cells come as log(-log u), so -inf leaves a cell out. Leading axes broadcast.
    """
    return _log_derivative(tree, generators, loglog_u, observed, are_levels=True)


def log_argument_derivative(
    tree: Tree, generators: NodeGenerators, log_t: Array, observed: Array
) -> Array:
    """The same for cells given as log t, and differentiated in -t, where t = psi^-1(u)."""
    return _log_derivative(tree, generators, log_t, observed, are_levels=False)


def leaf_arguments(tree: Tree, generators: NodeGenerators, loglog_u: Array) -> tuple[Array, Array]:
    """log t and log |dt/du| of each cell. A cell that is left out has t = 0."""
    present = loglog_u != -jnp.inf
    log_t, log_slope = generators.map_columns(
        tree,
        lambda generator, cells: generator._invert(Level.from_loglog(cells)),
        jnp.where(present, loglog_u, 0.0),
    )
    return jnp.where(present, log_t, -jnp.inf), log_slope


@partial(jax.jit, static_argnames="are_levels")
def _log_derivative(
    tree: Tree, generators: NodeGenerators, cells: Array, observed: Array, are_levels: bool
) -> Array:
    shape = jnp.broadcast_shapes(generators.batch_shape, cells.shape[:-1], observed.shape[:-1])
    if math.prod(shape) == 0:
        return jnp.zeros(shape, cells.dtype)
    root = plan(tree.parents, tree._column_nodes, generators.group_of)
    return map_rows(
        partial(_block, root, math.prod(generators.batch_shape) == 1, are_levels),
        _block_size(root),
        jax.tree.map(lambda x: x.astype(cells.dtype), generators.as_rows(shape)),
        as_rows(cells, shape),
        as_rows(observed, shape),
    ).reshape(shape)


def _block_size(root: Stack) -> int:
    """Enough rows to fill vector loops, and few enough that the edges' tables stay small."""
    table_entries = sum(len(s.nodes) * (s.degree + 1) ** 2 for s in root.walk() if s is not root)
    return int(np.clip(2**21 // (table_entries + 50 * root.degree), 1, 256))


def _block(
    root: Stack,
    shared: bool,
    are_levels: bool,
    generators: NodeGenerators,
    cells: Array,
    observed: Array,
) -> Array:
    def generator_at(nodes: np.ndarray) -> Generator:
        generator, positions = generators.locate(nodes)
        return jax.tree.map(lambda x: jnp.moveaxis(pick(x, positions), -1, 1), generator)

    def climb(stack: Stack, parent_nodes: np.ndarray | None) -> tuple[Array, Node, Array]:
        """The stack's log h (log psi at the root), its node, and its leaves' log |dt/du|."""
        generator = generator_at(stack.nodes)
        count = jnp.zeros((len(stack.nodes), cells.shape[-1]), cells.dtype)
        terms, owners, children, log_jacobian = [], [], [], count[0]
        if len(stack.columns):
            own, seen = pick(cells, stack.columns), pick(observed, stack.columns)
            count = stack.leaves.sum(seen.astype(cells.dtype))
            if are_levels:
                own, log_jacobian = generator._sum_leaves(stack.leaves, own, seen, count)
            terms.append(own)
            owners.append(np.arange(len(own)) if are_levels else stack.leaves.owners)
        for child in stack.children:
            log_h, node, child_jacobian = climb(child, stack.nodes[child.siblings.owners])
            terms.append(log_h)
            owners.append(child.siblings.owners)
            children.append(node)
            log_jacobian += child_jacobian

        log_t = Segments(np.concatenate(owners), len(stack.nodes)).log_sum(jnp.concatenate(terms))
        is_empty = log_t == -jnp.inf
        log_t, order = jnp.where(is_empty, 0.0, log_t), stack.degree - 1
        if parent_nodes is None:
            log_value, slope = generator._expand_root(log_t, order)
            log_value = jnp.where(is_empty, 0.0, log_value)
        else:
            log_value, slope = generator._expand_edge(generator_at(parent_nodes), log_t, order)
            log_value = jnp.where(is_empty, -jnp.inf, log_value)
        return log_value, Node(stack, count, slope, tuple(children)), log_jacobian

    log_psi, node, log_jacobian = climb(root, None)
    return log_mixed_derivative(node, log_psi, shared) + log_jacobian
