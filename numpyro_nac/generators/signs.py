"""A numerical test that generators make a copula, for cases that no known condition covers.

The derivatives of the root's psi must alternate in sign, up to the number of columns. So must those
of each edge h = parent.psi^-1 o child.psi, up to the number of columns below it. In a series in t -
x, that means that no coefficient is negative. The test looks for a negative coefficient on a grid
of u, taking care not to mistake rounding error for one.

The test is compiled into the likelihood, so it is kept small. Every node is inverted once on the
same grid, and an edge's series follows from the series of psi at its two ends. A fault is reported
as a *code*, a positive number that says where it was found.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_nac.generators import custom as formula
from numpyro_nac.generators import edges
from numpyro_nac.generators.base import Generator
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.jax_utils.concrete import evaluate_now, is_concrete
from numpyro_nac.jax_utils.eager import eager_jit
from numpyro_nac.kernel import series
from numpyro_nac.kernel.composition import compose, solve_inner
from numpyro_nac.kernel.layout import pick
from numpyro_nac.kernel.polynomial import pad, times
from numpyro_nac.kernel.row_blocks import map_rows_with_aux
from numpyro_nac.kernel.series import Series
from numpyro_nac.numerics.logspace import Level, materialize
from numpyro_nac.numerics.rounding import NOISE_IN_EPS
from numpyro_nac.tree import Tree, sizes

# The grid is in log(-log u). It runs from u = 1 - 1e-6 to 1e-12, and is densest in the middle.
_LEVELS = np.r_[
    -13.8, -11, -8.5, -6.5, -5, -4, -3.2, -2.6, np.linspace(-2.1, 2.1, 15), 2.5, 2.9, 3.3
]
# No value of u leads to a t at which a faulty formula rises above 1 or falls below 0. So a few more
# points take the t of u = 0.98 or of u = 0.002, and multiply it by these factors.
_FACTORS = np.r_[np.ones(len(_LEVELS)), 1 / 16, 1 / 2, 1.5, 2.5, 4]
_GRID = np.r_[_LEVELS, -4, -4, 1.8, 1.8, 1.8]
# A negative coefficient counts only if it is found this many times, with different rounding.
_REPEATS = 4
# Series up to this order are so cheap that they are all expanded together.
_SHORT = 16

_Terms = Annotated[Array, "order grid nodes rows"]
_Points = Annotated[Array, "grid nodes rows"]


class _Test(NamedTuple):
    """A set of nodes of one group, whose derivatives are inspected as one array."""

    nodes: np.ndarray
    parents: np.ndarray | None
    """The nodes' parents if their edges are inspected, or None if their own psi is."""
    order: int
    """The order to which psi is expanded, which may be more than these nodes need."""
    exponentiates: bool = False
    """Whether exp(-h) is inspected in place of h; see ``edges.has_integer_frailty``."""


class WrongSign(NamedTuple):
    """Where the test found a node's first derivative of the wrong sign."""

    is_on_edge: bool
    """Whether the derivative is of the edge from the node's parent, and not of its own psi."""
    order: int
    u: float | None
    """The level at which it was found, or None for one of the extra points that have no level."""


def tested_nodes(tree: Tree, generators: NodeGenerators) -> set[int]:
    """Return the nodes that need this test, because no known condition proves them valid."""
    return {int(node) for test in _plan(tree, generators, False) for node in test.nodes}


def find_wrong_signs(
    tree: Tree, generators: NodeGenerators, is_strict: bool = False
) -> Annotated[Array, "*batch nodes"]:
    """Run the test, and return a code for each node and batch element: 0 if all signs are right.

    ``decode`` interprets any other code. With ``is_strict``, an edge's own derivatives must
    alternate even where those of exp(-h) would be enough to make a copula, as sampling requires.
    """
    cells = math.prod(generators.batch_shape) * len(_GRID) * tree.dim
    held = generators if is_concrete(generators) else lax.stop_gradient(generators)
    return evaluate_now(lambda given: _find(tree, given, is_strict, cells=cells), held)


def decode(code: float) -> WrongSign:
    """Convert a nonzero code from ``find_wrong_signs`` to the order and place of the fault."""
    rest, point = divmod(round(1 / code) - 1, len(_GRID))
    order, is_on_edge = divmod(rest, 2)
    u = float(np.exp(-np.exp(_GRID[point]))) if _FACTORS[point] == 1 else None
    return WrongSign(bool(is_on_edge), order, u)


def _codes(num_orders: int, is_on_edge: bool) -> Annotated[np.ndarray, "order grid 1 1"]:
    """Return the code that would report a fault in each coefficient, at each point of the grid.

    Lower orders get larger codes, so that a maximum picks out the first fault.
    """
    orders, points = np.indices((num_orders, len(_GRID), 1, 1))[:2]
    return 1 / (1 + points + len(_GRID) * (2 * orders + is_on_edge))


def _plan(tree: Tree, generators: NodeGenerators, is_strict: bool) -> list[_Test]:
    """List the tests that a tree needs, which depend on its families and not on their parameters.

    A node's psi is tested if its family is a user's, except for a closed-form family below the
    root. An edge is tested unless it is proven valid.
    """
    kinds: dict[tuple[int, int | None, bool], list[int]] = {}
    for node, above in enumerate(tree.parents):
        group = generators.group_of[node]
        child = generators.groups[group]
        if not edges.is_built_in(child) and not (node and child.is_exact):
            kinds.setdefault((group, None, False), []).append(node)
        parent = generators.groups[generators.group_of[above]]
        if node and not edges.is_proven(parent, child):
            exponentiates = (
                above == 0 and not is_strict and edges.has_integer_frailty(parent, child)
            )
            kinds.setdefault((group, generators.group_of[above], exponentiates), []).append(node)

    # Each distinct order is compiled separately, but a series costs at least the square of its
    # order. So nodes are expanded to a common order, unless some need a far lower one.
    degrees, orders, shared = sizes(tree), np.zeros(tree.num_nodes, int), None
    for node in sorted({n for nodes in kinds.values() for n in nodes}, key=lambda n: -degrees[n]):
        if shared is None or shared > max(_SHORT, 3 * degrees[node]):
            shared = degrees[node]
        orders[node] = shared

    tests = []
    for (_, parent_group, exponentiates), members in kinds.items():
        for order in np.unique(orders[members]).tolist():
            nodes = np.array([node for node in members if orders[node] == order])
            parents = None if parent_group is None else np.take(tree.parents, nodes)
            tests.append(_Test(nodes, parents, order, exponentiates))
    return tests


@eager_jit(2)
@partial(jax.jit, static_argnums=2)  # under jit, this has it traced once for all its callers
def _find(tree: Tree, generators: NodeGenerators, is_strict: bool) -> Array:
    """Compute the codes of ``find_wrong_signs`` as one compiled program, in blocks of rows."""
    shape, tests = generators.batch_shape, _plan(tree, generators, is_strict)
    if 0 in shape:
        return jnp.zeros((*shape, tree.num_nodes))
    # A block holds about 2^18 numbers, counting the table of powers that each edge needs.
    entries = len(_GRID) * sum(len(test.nodes) * test.order**2 for test in tests)
    rows = jax.tree.map(lambda x: x.astype(float), generators.as_rows(shape))
    block = partial(_find_in_block, tree, tests)
    # The zero stands in for the rows if the generators have no parameters.
    _, codes = map_rows_with_aux(block, int(np.clip(2**18 // entries, 1, 64)), rows, jnp.zeros(1))
    return codes.reshape(*shape, tree.num_nodes)


def _find_in_block(
    tree: Tree, tests: list[_Test], generators: NodeGenerators, zeros: Array
) -> tuple[Array, Annotated[Array, "rows nodes"]]:
    """Run the tests on one block of rows, and return each row's code for each node.

    ``map_rows_with_notes`` expects a value and notes. The value is ``zeros``, unchanged, and the
    codes are the notes.
    """
    eps = float(jnp.finfo(zeros.dtype).eps)
    # In float32, the first few levels are too near u = 1 for a formula to resolve.
    grid = np.maximum(_GRID, 0.4 * np.log(eps)).astype(zeros.dtype)[:, None, None]
    find = partial(_negative_terms, tree, tests, generators.by_node())
    is_precise = generators.are_exact and _keeps_digits(max(t.order for t in tests), zeros)
    found = find(grid + zeros) if is_precise else _confirm_negative_terms(find, grid + zeros)

    codes = jnp.broadcast_to(zeros, (tree.num_nodes, len(zeros)))
    for test, terms in zip(tests, found, strict=True):
        own = jnp.where(terms < 0, _codes(len(terms), test.parents is not None), 0.0).max((0, 1))
        positions = np.searchsorted(test.nodes, np.arange(tree.num_nodes)) % len(test.nodes)
        is_tested = np.isin(np.arange(tree.num_nodes), test.nodes)[:, None]
        codes = jnp.maximum(codes, jnp.where(is_tested, pick(own, positions), 0.0))
    return zeros, codes.T


def _confirm_negative_terms(find: Callable[[Array], list[_Terms]], loglog_u: Array) -> list[_Terms]:
    """Run ``find`` on several nearby grids, and keep the negative coefficients that agree on all.

    A true coefficient is the same on each grid, and rounding error is not. The grids are far enough
    apart to round differently, and too near to change a true value; both exponents are empirical.
    Valid parameters seldom have a negative coefficient to confirm, and then take a single pass.
    """
    eps, find = float(jnp.finfo(loglog_u.dtype).eps), jax.jit(find)  # so that it is traced once

    def repeat(state: tuple[Array, list[_Terms]]) -> tuple[Array, list[_Terms]]:
        """Evaluate the next grid, and set to 0 each coefficient that has changed."""
        count, before = state
        return count + 1, [
            jnp.where((count == 0) | (jnp.abs(new - old) < -old * eps**0.2), new, 0.0)
            for new, old in zip(find(loglog_u + count * eps**0.45), before, strict=True)
        ]

    def is_undecided(state: tuple[Array, list[_Terms]]) -> Array:
        """Return whether another pass is needed: the first, or one to confirm a negative term."""
        count, found = state
        return (count == 0) | (count < _REPEATS) & (sum(terms.sum() for terms in found) < 0)

    zero = jnp.zeros_like(loglog_u[0, 0, 0])
    start = [jnp.broadcast_to(zero, terms.shape) for terms in jax.eval_shape(find, loglog_u)]
    return lax.while_loop(is_undecided, repeat, (zero, start))[1]


class _Psi(NamedTuple):
    """The series of psi(t - step * x) at each point of the grid, for some nodes."""

    terms: _Terms
    """The coefficients, divided by the size of the coefficient of x, which is step * abs(psi')."""
    log_slope: _Points
    """The log of abs(psi')."""
    log_step: _Points
    is_on_level: _Points
    """Whether psi(t) equals the grid's u. It does not where a formula has run out of digits."""

    def slope(self, order: int) -> Series:
        """Return the series of -psi', using the derivatives of psi up to this order."""
        return Series(self.log_slope, self.log_step, series.derivative(self.terms[: order + 1]))


def _negative_terms(
    tree: Tree, tests: list[_Test], generators: NodeGenerators, loglog_u: Array
) -> list[_Terms]:
    """Return, for each test, the coefficients that are too negative to be rounding error.

    Each is divided by its tolerance, which is set by the size of psi's own terms, so a fault is a
    value below -1. All other entries are 0.
    """
    eps, found = float(jnp.finfo(loglog_u.dtype).eps), []
    expanded = _expand_ends(tests, generators, loglog_u)
    for test, (own, *above) in zip(tests, expanded, strict=True):
        degrees = sizes(tree)[test.nodes]
        order = int(degrees.max())
        terms = own.terms[: order + 1]
        orders, before = np.arange(order + 1).reshape(-1, 1, 1, 1), pad(jnp.abs(terms[:-1]), 1, 0)
        # A recurrence can carry the rounding of the first terms into all the later, smaller ones,
        # so the size has a floor.
        size = jnp.maximum(jnp.abs(terms), before) + eps**0.25
        if above:
            terms, error, is_sound = _edge_terms(above[0], own, order, test.exponentiates)
            is_known = own.is_on_level & above[0].is_on_level & is_sound
            size = jnp.where(is_known, size + error / eps**0.5, jnp.inf)
        else:
            # Where psi is off its level and may have lost digits, a negative term counts only if it
            # is large even beside psi(0) = 1.
            size += jnp.where(own.is_on_level, 0.0, jnp.exp(-own.log_slope - own.log_step))
            # Only the last derivative may vanish where psi does not. An earlier one must have a
            # jump further on, as it has in max(1 - t, 0)^2, so a zero there counts as negative.
            is_zero = (jnp.abs(terms) < 16 * eps * before) & (before > eps**0.25) & (orders > 1)
            terms = jnp.where(is_zero & own.is_on_level & (orders < degrees[:, None]), -size, terms)
        ratio = terms / (size * eps**0.5)
        found.append(jnp.where((orders <= degrees[:, None]) & (ratio < -1), ratio, 0.0))
    return found


def _edge_terms(
    parent: _Psi, child: _Psi, order: int, exponentiates: bool
) -> tuple[_Terms, _Terms | float, _Terms | bool]:
    """Return an edge's coefficients for the test of signs, from the series of psi at its two ends.

    The series is that of h(t) - h(t - step * x), or of its exponential if ``exponentiates``, scaled
    so that it starts 0 + x. The other two results are a bound on each term's rounding error, and
    whether that bound can be trusted.
    """
    slope = child.slope(order)
    log_slope, log_step, terms = solve_inner(parent.slope(order), slope)
    # Solving for h divides by psi's slope, which spreads each term's rounding over the later ones.
    sizes = jnp.abs(slope.coefficients)
    spread = series.multiply(sizes, sizes)
    if exponentiates:  # the slope of e^g is g' e^g
        growth = series.exp_of_integral(times(jnp.exp(log_slope + log_step), terms[:-1]))
        terms, spread = series.multiply(terms, growth), series.multiply(spread, jnp.abs(growth))
    if _keeps_digits(order, terms):
        return series.integral(terms), 0.0, True
    error = NOISE_IN_EPS * jnp.finfo(terms.dtype).eps * spread
    # Once the error nears the size of psi's own term it no longer grows linearly, and so it may
    # exceed its bound.
    return series.integral(terms), series.integral(error), pad(error < sizes / 100, 1, 0)


def _keeps_digits(order: int, like: Array) -> bool:
    """Return whether an edge of this order is sure to have less rounding error than sqrt(eps).

    That is the test's tolerance, so such an edge needs no bound on its error. The error grows by at
    most a factor of 3 with each order, as it does when psi is an exponential.
    """
    return 3.0**order * NOISE_IN_EPS < float(jnp.finfo(like.dtype).eps) ** -0.5


def _expand_ends(
    tests: list[_Test], generators: NodeGenerators, loglog_u: Array
) -> list[list[_Psi]]:
    """Expand psi on the grid for every test: at its nodes, and then at their parents if it has any.

    Each group is inverted once, and expanded once for each order, however many tests use it.
    """
    ends = [[nodes for nodes in (t.nodes, t.parents) if nodes is not None] for t in tests]
    needed: dict[int, dict[int, set[int]]] = {}
    for test, both in zip(tests, ends, strict=True):
        for nodes in both:
            by_order = needed.setdefault(generators.group_of[nodes[0]], {})
            by_order.setdefault(test.order, set()).update(nodes.tolist())

    expanded = {}
    for group, by_order in needed.items():
        members = np.array(sorted(set().union(*by_order.values())))
        levels = jnp.broadcast_to(loglog_u, (len(_GRID), len(members), loglog_u.shape[-1]))
        log_t = _invert(generators.pick(members), levels)
        for order, chosen in by_order.items():
            nodes = np.array(sorted(chosen))
            at = _take(log_t, members, nodes)
            expanded[group, order] = nodes, _expand(generators.pick(nodes), at, loglog_u, order)

    def read(nodes: np.ndarray, order: int) -> _Psi:
        """Look up the series that was computed for these nodes at this order."""
        members, psi = expanded[generators.group_of[nodes[0]], order]
        return _Psi(*(_take(array, members, nodes) for array in psi))

    return [[read(nodes, t.order) for nodes in both] for t, both in zip(tests, ends, strict=True)]


def _take(array: Array, members: np.ndarray, nodes: np.ndarray) -> Array:
    """Select the entries of ``nodes`` from an array of shape (..., members, rows)."""
    return jnp.moveaxis(pick(jnp.moveaxis(array, -2, 0), np.searchsorted(members, nodes)), 0, -2)


def _invert(generator: Generator, loglog_u: Array) -> Array:
    """Return log t at each point of the grid. For a user's formula, ``_FACTORS`` is applied too."""
    if generator.is_exact:
        return materialize(generator.invert_level(Level.from_loglog(loglog_u))[0])
    log_factors = np.log(_FACTORS).astype(loglog_u.dtype)[:, None, None]
    return formula.invert_unchecked(generator, loglog_u) + log_factors


def _expand(generator: Generator, log_t: Array, loglog_u: Array, order: int) -> _Psi:
    """Return the series of a generator's psi at the grid's values of t, up to this order.

    For a user's formula, this also checks at which points psi(t) really is the grid's u.
    """
    is_level = jnp.broadcast_to((_FACTORS == 1)[:, None, None], log_t.shape)
    if generator.is_exact:
        _, slopes = generator.expand_root(log_t, order - 1)
        log_slope, log_step, terms = compose(slopes, order - 1)
        return _Psi(series.integral(terms), *jnp.broadcast_arrays(log_slope, log_step, is_level))
    # On a step of t the terms of a valid psi add up to psi(0) = 1, so that none can overflow.
    terms = formula.psi_terms(generator, log_t, log_t, order)
    miss, unit = jnp.abs(jnp.log(terms[0]) + jnp.exp(loglog_u)), jnp.abs(terms[1])
    is_level &= miss < jnp.finfo(miss.dtype).eps ** 0.7
    return _Psi(terms / unit, jnp.log(unit) - log_t, log_t, is_level)
