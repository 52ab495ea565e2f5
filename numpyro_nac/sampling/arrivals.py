"""Exact draws from the frailty construction, in loops of fixed length.

Given its node's frailty V, a leaf has t = E / V for a standard exponential E: a waiting time in a
Poisson process of rate V. The frailties themselves need rejection or unbounded sums, so they are
integrated out, and each edge maps its parent's arrivals to its own.

Each arrival of the parent founds a cluster of the child's arrivals. So the child's next arrival is
the earlier of a new cluster's and an old one's. For a link that raises its base to the power a,
let there be N arrivals so far in K clusters. The chance that the old clusters have no arrival while
the base grows by the factor y is y^-(N - K a).
"""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators import edges
from numpyro_nac.generators.geometric import GeometricFamily
from numpyro_nac.generators.links import ChainFamily, Link
from numpyro_nac.generators.neural import NeuralGenerator
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.layout import Outline, Stack, plan
from numpyro_nac.kernel.rows import in_blocks
from numpyro_nac.kernel.shapes import LeafValues, NodeValues
from numpyro_nac.numerics.logspace import Level, log1mexp, log_add, log_exprel, log_softplus
from numpyro_nac.sampling import mixtures
from numpyro_nac.tree import Tree, sizes

_Stream = Annotated[Array, "arrivals nodes rows"]


def can_draw(tree: Tree, generators: NodeGenerators) -> bool:
    """Whether the tree has one of the two constructions below."""
    root = generators.groups[generators.group_of[0]]
    if tree.dim <= 2 and getattr(root, "pair_range", None):
        return False  # negative dependence has no frailty
    if isinstance(root, NeuralGenerator):
        return True
    if isinstance(root, GeometricFamily):
        return len(generators.groups) == 1
    return isinstance(root, ChainFamily) and all(
        edges.links(parent, child) is not None for _, parent, child in generators.edges(tree)
    )


@partial(jax.jit, static_argnums=3)
def draw(key: Array, tree: Tree, generators: NodeGenerators, num_rows: int) -> Array:
    """log t, as (rows, columns). ``generators`` has one batch axis."""
    leaves, structure = jax.tree.flatten(generators)

    def block(rows: Array, *parameters: Array) -> Array:
        keys = (jax.random.fold_in(jax.random.fold_in(key, rows[0]), i) for i in range(2**31))
        own = jax.tree.unflatten(structure, parameters).by_node()
        return _Block(tree, own, keys, len(rows)).draw().T

    # A block has about 2^14 cells.
    return in_blocks(block, 2**14 // tree.dim + 1, (jnp.arange(num_rows), *leaves))


class _Block:
    """The draws for one block of rows. Streams of arrivals are in logs."""

    def __init__(
        self, tree: Tree, generators: NodeGenerators, keys: Iterator[Array], size: int
    ) -> None:
        self.tree, self.generators, self.keys, self.size = tree, generators, keys, size
        self.is_discrete = isinstance(generators.groups[0], GeometricFamily)
        # A node's stream is dealt out: one arrival to each leaf, and a run to each child.
        self.starts: list[list[int]] = [[] for _ in tree.parents]
        used = [0] * tree.num_nodes
        items = [(node, 1) for node in tree.column_nodes] + list(
            zip(tree.parents[1:], sizes(tree)[1:], strict=True)
        )
        for node, length in items:
            self.starts[node].append(used[node])
            used[node] += length
        taken = [iter(starts) for starts in self.starts]
        offsets = np.array([next(taken[node]) for node, _ in items])
        self.column_offsets, self.node_offsets = (
            offsets[: tree.dim],
            np.append(0, offsets[tree.dim :]),
        )

    def draw(self) -> Array:
        root = plan(Outline.of(self.tree.parents, self.tree.column_nodes), self.generators.group_of)
        source = self._log_exponentials(root)
        if self.is_discrete:  # above the root is a single individual
            source = source.at[1:].set(jnp.inf)
        columns, values = zip(*self._descend(root, None, source), strict=True)
        return jnp.concatenate(values)[np.argsort(np.concatenate(columns))]

    def _descend(
        self, stack: Stack, parent: Any, source: _Stream
    ) -> Iterator[tuple[np.ndarray, LeafValues]]:
        """The columns at or below a stack, and their log t, given the parents' arrivals."""
        generator: Any  # of one of the kinds that can_draw accepts
        generator, stream = self.generators.pick(stack.nodes), source
        if self.is_discrete:
            restarts = np.array([np.isin(range(stack.degree), self.starts[n]) for n in stack.nodes])
            stream = _first_arrivals(source, parent, generator, self._log_exponentials(stack))
            stream = _restart(stream, restarts.T[..., None], self._log_exponentials(stack))
        elif isinstance(generator, NeuralGenerator):
            stream = self._through_network(stack, generator, parent is None, source)
        else:
            links = generator.hazard_links() if parent is None else edges.links(parent, generator)
            for link in reversed(links or []):
                stream = _waiting_times(stream, link, self._log_exponentials(stack))
        columns, owners = np.nonzero(np.equal.outer(self.tree.column_nodes, stack.nodes))
        yield columns, stream[self.column_offsets[columns], owners]
        for child in stack.children:
            run = np.minimum(np.arange(child.degree)[:, None], child.sizes - 1)
            owners = child.siblings.owners
            run_of_child = stream[self.node_offsets[child.nodes] + run, owners]
            yield from self._descend(child, self.generators.pick(stack.nodes[owners]), run_of_child)

    def _through_network(
        self, stack: Stack, generator: NeuralGenerator, is_root: bool, source: _Stream
    ) -> _Stream:
        """Through the node's own network, and then its power w = t^alpha."""
        network, key = generator.networks()[-1], next(self.keys)
        if is_root:
            link = mixtures.pick_component(key, network, source.shape[1:])
            stream = _waiting_times(source, link, self._log_exponentials(stack))
        else:
            shape = (stack.degree, len(network.mix), *source.shape[1:])
            noise = log_exponentials(next(self.keys), shape)
            stream = mixtures.waiting_times(key, source, network, noise)
        return _waiting_times(stream, network.power, self._log_exponentials(stack))

    def _log_exponentials(self, stack: Stack) -> _Stream:
        return log_exponentials(next(self.keys), (stack.degree, len(stack.nodes), self.size))


def log_exponentials(key: Array, shape: tuple[int, ...]) -> Array:
    """Logs of standard exponential draws, which are never 0."""
    draws = jax.random.exponential(key, shape)
    return jnp.log(jnp.maximum(draws, jnp.finfo(draws.dtype).eps / 2))


def _waiting_times(parent_gaps: _Stream, link: Link, noise: _Stream) -> _Stream:
    """Waiting times at the child's frailty, from those at the parent's.

    Those are memoryless, so one that loses to an old cluster is dropped.
    """
    first, _ = link.invert(parent_gaps[0])
    log_slope, log_base, b = link.expand(first)[1]
    a = 0.0 if link.a is None else link.a

    def advance(state: tuple[Array, ...], step: tuple[Array, ...]) -> tuple[tuple, Array]:
        (log_base, log_size, clusters), (arrivals, parent_gap, log_e) = state, step
        # These are logs of the growth in log y, by a new cluster and by an old one.
        by_new = parent_gap - log_size
        if link.a is not None:
            by_new = log_softplus(by_new + jnp.log(a)) - jnp.log(a)
        by_old = log_e - jnp.log(arrivals - clusters + clusters * b)
        log_growth = jnp.minimum(by_new, by_old)
        growth = jnp.exp(log_growth)
        state = log_base + growth, log_size + a * growth, clusters + (by_new <= by_old)
        return state, log_base + log_growth + log_exprel(growth)

    steps = jnp.arange(1, len(noise), dtype=noise.dtype), parent_gaps[1:], noise[1:]
    _, rest = lax.scan(advance, (log_base, log_slope + log_base, jnp.ones_like(first)), steps)
    return jnp.concatenate([first[None], rest])


def _first_arrivals(
    parent_times: _Stream, parent: GeometricFamily | None, child: GeometricFamily, noise: _Stream
) -> _Stream:
    """When each of a whole-number frailty's individuals first arrives; inf after the last.

    Each of the parent's individuals has a cluster of offspring, and arrives with the first of them.
    """
    is_finite = parent_times < jnp.inf
    loglog_u = jnp.where(is_finite, parent_times, 0.0)
    if parent is not None:
        loglog_u = parent.loglog_psi(loglog_u)
    births = jnp.where(is_finite, child.invert_level(Level.from_loglog(loglog_u))[0], jnp.inf)
    log_z, log_complement, b = child.offspring_law(parent)

    def advance(state: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[tuple, Array]:
        (time, clusters), (arrivals, log_e) = state, step
        decayed = Level.from_loglog(time)
        log_base = log_add(log_complement, log_z + decayed.log_complement)
        log_growth = log_e - jnp.log(arrivals - clusters + clusters * b)
        # The base y = 1 - z e^-t grows by this fraction of what it has left, or never gets there.
        log_fraction = log_base - log_z - decayed.log + log_growth + log_exprel(jnp.exp(log_growth))
        wait = jnp.where(log_fraction < 0, Level.from_log_complement(log_fraction).loglog, jnp.inf)
        by_old, by_new = log_add(time, wait), _at(births, clusters)
        time = jnp.minimum(by_old, by_new)
        return (time, clusters + (by_new <= by_old)), time

    steps = jnp.arange(1, len(noise), dtype=noise.dtype), noise[1:]
    _, rest = lax.scan(advance, (births[0], jnp.ones(births[0].shape, np.int32)), steps)
    return jnp.concatenate([births[:1], rest])


def _restart(times: _Stream, restarts: np.ndarray, noise: _Stream) -> _Stream:
    """First arrivals of the same individuals in independent runs, each timed from its own start."""

    def advance(state: tuple[Array, ...], step: tuple[Array, Array]) -> tuple[tuple, Array]:
        (clock, elapsed, met, awaited), (is_start, log_e) = state, step
        elapsed, awaited = jnp.where(is_start, -jnp.inf, elapsed), jnp.where(is_start, met, awaited)
        upcoming = _at(times, met)
        by_new = upcoming + log1mexp(jnp.minimum(clock - upcoming, -jnp.finfo(clock.dtype).eps))
        by_met = log_e - jnp.log(awaited.astype(log_e.dtype))
        wait = jnp.minimum(by_new, by_met)
        is_new, is_met = by_new < by_met, (by_met <= by_new) & (wait < jnp.inf)
        clock = jnp.select([is_new, is_met], [upcoming, log_add(clock, wait)], clock)
        elapsed = log_add(elapsed, wait)
        return (clock, elapsed, met + is_new, awaited - is_met), elapsed

    never, none = jnp.full_like(times[0], -jnp.inf), jnp.zeros(times[0].shape, np.int32)
    return lax.scan(advance, (never, never, none, none), (jnp.asarray(restarts), noise))[1]


def _at(stream: _Stream, position: NodeValues) -> NodeValues:
    return jnp.take_along_axis(stream, position[None], axis=0, mode="clip")[0]
