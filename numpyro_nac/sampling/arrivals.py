"""Draw exactly from the frailty construction, without drawing the frailties.

Given its node's frailty V, a leaf has t = E / V for a standard exponential E: a waiting time in a
Poisson process of rate V. Drawing V itself would need rejection or unbounded sums. So the frailties
are integrated out, and each edge maps its parent's *stream* of waiting times to the child's, in a
loop of fixed length. ``descent`` passes the streams down a tree.

Each arrival of the parent founds a cluster of the child's arrivals. So the child's next arrival is
the earlier of a new cluster's and an old one's. For a link that raises its base to the power a, let
there be N arrivals so far in K clusters. The chance that the old clusters have no arrival while the
base grows by the factor y is y^-(N - K a).

Frank, Joe and AMH have integer frailties, which count *individuals* that each arrive at rate 1.
Their streams hold the times at which distinct individuals first arrive.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators import edges
from numpyro_nac.generators.geometric import GeometricFamily
from numpyro_nac.generators.links import ChainFamily, Link
from numpyro_nac.generators.neural.neural_family import NeuralGenerator
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.kernel.shapes import NodeValues
from numpyro_nac.numerics.logspace import Level, log1mexp, log_add, log_exprel, log_softplus
from numpyro_nac.sampling import neural_arrivals as mixtures
from numpyro_nac.tree import Tree

Stream = Annotated[Array, "arrivals nodes rows"]
"""The logs of each node's waiting times. A node has one for each column at or below it."""
Restarts = Annotated[Array | np.ndarray, "arrivals nodes"]
"""A mask of the positions in a stream at which the run of a leaf or of a child starts."""


def can_draw(tree: Tree, generators: NodeGenerators) -> bool:
    """Return whether this module can sample the tree.

    It can if the generators are neural, if the root's hazard and every edge are chains of links, or
    if all nodes are of one family among Frank, Joe and AMH.
    """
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


def through_edge(
    keys: Iterator[Array], parent: Any, child: Any, source: Stream, restarts: Restarts
) -> Stream:
    """Return the stream of the ``child`` nodes, given ``source``, their part of their parents'.

    The generators must be of a kind that ``can_draw`` accepts. For the root, ``parent`` is None and
    ``source`` holds the logs of standard exponentials. Only integer frailties use ``restarts``.
    """

    def noise() -> Stream:
        return log_exponentials(next(keys), source.shape)

    if isinstance(child, GeometricFamily):
        if parent is None:  # above the root is a single individual
            source = source.at[1:].set(jnp.inf)
        return _restart(_first_arrivals(source, parent, child, noise()), restarts, noise())
    stream = source
    if not isinstance(child, NeuralGenerator):
        links = child.hazard_links() if parent is None else edges.links(parent, child)
    elif parent is None:
        network = child.networks()[-1]
        links = [network.power, mixtures.pick_component(next(keys), network, source.shape[1:])]
    else:
        network = child.networks()[-1]
        by_unit = log_exponentials(next(keys), (len(source), len(network.mix), *source.shape[1:]))
        stream = mixtures.waiting_times(next(keys), source, network, by_unit)
        links = [network.power]
    for link in reversed(links or []):
        stream = _waiting_times(stream, link, noise())
    return stream


def log_exponentials(key: Array, shape: tuple[int, ...]) -> Array:
    """Return the logs of standard exponential draws. They are never -inf."""
    draws = jax.random.exponential(key, shape)
    return jnp.log(jnp.maximum(draws, jnp.finfo(draws.dtype).eps / 2))


def _waiting_times(parent_gaps: Stream, link: Link, noise: Stream) -> Stream:
    """Map a stream of waiting times through one link, from the outer frailty to the inner one.

    Each wait is a race between a new cluster, which comes after the parent's next gap, and the old
    clusters, whose wait comes from ``noise``. The parent's gaps are memoryless, so one that loses
    the race is dropped. All times are in logs.
    """
    first, _ = link.invert(parent_gaps[0])
    log_slope, log_base, b = link.expand(first)[1]
    a = 0.0 if link.a is None else link.a

    def advance(state: tuple[Array, ...], step: tuple[Array, ...]) -> tuple[tuple, Array]:
        """Draw one more waiting time, and update the link's base and the number of clusters."""
        (log_base, log_size, clusters), (arrivals, parent_gap, log_e) = state, step
        # ``by_new`` and ``by_old`` are the logs of the growth in log y until the next arrival of a
        # new cluster, and of an old one.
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
    parent_times: Stream, parent: GeometricFamily | None, child: GeometricFamily, noise: Stream
) -> Stream:
    """Return the log times at which the individuals of a child's integer frailty first arrive.

    ``parent_times`` has the same for the parent. Each of its individuals has a cluster of
    offspring, and arrives with the first of them. Once all the individuals have arrived, the times
    are inf.
    """
    is_finite = parent_times < jnp.inf
    loglog_u = jnp.where(is_finite, parent_times, 0.0)
    if parent is not None:
        loglog_u = parent.loglog_psi(loglog_u)
    births = jnp.where(is_finite, child.invert_level(Level.from_loglog(loglog_u))[0], jnp.inf)
    log_z, log_complement, b = child.offspring_law(parent)

    def advance(state: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[tuple, Array]:
        """Find the next first arrival, which is the earlier of a new cluster's and an old one's."""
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


def _restart(times: Stream, restarts: Restarts, noise: Stream) -> Stream:
    """Give each leaf and child of a node its own independent run of first arrivals.

    All the runs have the same individuals, since they have the same frailty. ``times`` has the
    first arrivals in a single run, which say when an individual that no run has met comes next. A
    new run begins wherever ``restarts`` is true, and its log times count from that start.
    """

    def advance(state: tuple[Array, ...], step: tuple[Array, Array]) -> tuple[tuple, Array]:
        """Draw a run's next arrival: a new individual, or one that only earlier runs have met."""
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
    steps = jnp.asarray(restarts)[..., None], noise
    return lax.scan(advance, (never, never, none, none), steps)[1]


def _at(stream: Stream, position: NodeValues) -> NodeValues:
    """Return one entry of a stream for each node and row, at that node's and row's ``position``."""
    return jnp.take_along_axis(stream, position[None], axis=0, mode="clip")[0]
