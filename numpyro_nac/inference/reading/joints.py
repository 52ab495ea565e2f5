"""A fit's observed joint distribution and its data, at each draw that ``read_fit`` finds.

The plots and the checks all work through ``FittedJoint``. It hides which kind of fit they were
given, and how the model lays out and masks its rows.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.censoring.masks import Censoring
from numpyro_nac.distributions import stacked as copies
from numpyro_nac.distributions.joint_distribution import JointDistribution, read_value, sample_table
from numpyro_nac.distributions.mixture import components_of
from numpyro_nac.distributions.nested import NestedArchimedean, parts_of
from numpyro_nac.generators import nesting
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.inference.mle import MLEFit, normal_draws
from numpyro_nac.inference.model.notices import warn
from numpyro_nac.inference.model.replay import Arrays, Site, count_cells, is_latent, layers
from numpyro_nac.inference.model.sites import has_data
from numpyro_nac.inference.model.weights import weight
from numpyro_nac.inference.reading import latents
from numpyro_nac.inference.reading.fit_draws import FitDraws
from numpyro_nac.inference.reading.reader import Fit, read_fit
from numpyro_nac.jax_utils.eager import jit_for


class FittedJoint:
    """The ``NestedArchimedean`` or ``Mixture`` that a fitted model observes, with its data.

    The methods return tables shaped (rows, columns). Their rows are the *kept rows*: those of the
    data, flattened onto one axis, without the masked ones.

    Args:
        fit: Any fit that ``read_fit`` takes.
        args: The positional arguments that the user has given for the model.
        kwargs: The keywords that the user has given for the model.
        site: The site's name, which is needed only if the model observes several.
        num_samples: The most draws to keep.
        rng_key: The key for whatever is random.
        needs: What the caller will use. With "joint", the data play no part. With "tables", the
            rows may be new ones, so a latent site with a value for each row may be drawn from its
            prior. With "data", it may not. "patient" is like "data", but it also keeps the rows in
            which every cell is missing.

    Attributes:
        joint: The site's distribution at the first draw.
        components: That distribution alone, or the components of a mixture.
        tree: The first component's tree, whose columns all the components have.
        has_one_tree: Whether all components have that tree.
        row_shape: The data's shape without the columns' axis.
        positions: The index of each kept row among all the data's rows. After ``repeat_rows``, an
            index is listed once for each copy.
        weights: The rows' sampling weights after ``weight_rows``, and otherwise None.
        censoring: The site's masks and bounds, which broadcast to the data's shape.
        num_draws: How many draws there are: 1 for a point estimate.
        rng: The source of the random numbers that NumPy draws.
    """

    def __init__(
        self,
        fit: Fit | FitDraws,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        site: str | None,
        num_samples: int,
        rng_key: Array | None,
        needs: Literal["joint", "tables", "data", "patient"] = "tables",
    ) -> None:
        self._fit, self._num_samples = fit, num_samples
        key = jax.random.key(0) if rng_key is None else rng_key
        guide_key, self._key, numpy_key = jax.random.split(key, 3)
        self.rng = np.random.default_rng(np.asarray(jax.random.bits(numpy_key, (4,))))
        posterior = read_fit(fit, args, kwargs, num_samples, guide_key, caller="the plot")
        self._posterior, self._trace, self._name = latents.resolve_latents(
            posterior.thinned(num_samples),
            site,
            needs_value=needs != "joint",
            can_redraw=needs == "tables",
        )
        self.num_draws, self._cells = len(self._posterior), count_cells(self._trace)
        self.joint, self._value = joint_and_value(self._trace[self._name])
        self.components = components_of(self.joint)
        self.tree, self.censoring = self.components[0].tree, _censoring(self.joint)
        self.has_one_tree = all(one.tree == self.tree for one in self.components)
        is_kept = has_data(self._trace[self._name])
        if needs == "patient":
            is_kept = is_kept | np.atleast_1d(self.censoring.mask("missing")).all(axis=-1)
        self.row_shape, self._is_kept = is_kept.shape, is_kept.ravel()
        self.positions = np.flatnonzero(self._is_kept)
        self.weights: np.ndarray | None = None
        self._copy_numbers = np.zeros_like(self.positions)
        if not self._is_kept.any():
            raise ValueError(f"Site {self._name!r} has no row with data, so there is no plot.")

    @cached_property
    def model_weights(self) -> np.ndarray | None:
        """The weight that ``handlers.scale`` gives each kept row, or None if it gives none."""
        if self._trace[self._name]["scale"] is None:
            return None

        def read(site: Site) -> np.ndarray:
            """Return the kept rows' weights at one draw."""
            # The rows under to_event share one weight, and the last new axis is the columns'.
            weights = np.asarray(weight(site), float)
            weights = weights.reshape(weights.shape + (1,) * site["fn"].event_dim)
            return np.broadcast_to(weights, (*self.row_shape, 1)).ravel()[self._is_kept]

        first = read(self._trace[self._name])
        later = (read(trace[self._name]) for trace in latents.later_traces(self._posterior))
        if not all(np.array_equal(first, other) for other in later):
            raise ValueError(
                f"The weights of site {self._name!r} change from draw to draw, so the data have no "
                "one weighted summary. Pass (model, draws) with a model whose weights are fixed."
            )
        if not first.any():
            raise ValueError(f"Every row of site {self._name!r} has the weight 0.")
        return first

    def repeat_rows(self, counts: np.ndarray) -> FittedJoint:
        """Return a view of the fit in which each row appears as many times as its count."""
        other = self._select(np.repeat(self.positions, counts))
        first_copies = np.repeat(np.cumsum(counts) - counts, counts)
        other._copy_numbers = np.arange(len(first_copies)) - first_copies
        return other

    def weight_rows(self, weights: np.ndarray) -> FittedJoint:
        """Return a view of the fit whose rows have these sampling weights.

        Rows with the weight 0 are dropped, and the other weights are scaled to a mean of 1.
        """
        other, positive = self._select(self.positions[weights > 0]), weights[weights > 0]
        other.weights = positive / positive.mean() if np.ptp(positive) else None
        return other

    def _select(self, positions: np.ndarray) -> FittedJoint:
        """Return a shallow copy whose kept rows are the data's rows at these positions."""
        other = copy.copy(self)
        other.positions, other._copy_numbers = positions, np.zeros_like(positions)
        vars(other).pop("latent_cells", None)  # it was cached for the old rows
        return other

    def around_maximum(self) -> FittedJoint | None:
        """Return a view of a maximum-likelihood fit with draws from its sampling distribution.

        The first draw is the estimate itself. The result is None for any other kind of fit. It is
        also None, with a warning, if this fit has no distribution to draw from.
        """
        if not isinstance(self._fit, MLEFit):
            return None
        posterior, model = self._posterior, self._posterior.model
        try:
            drawn = normal_draws(self._fit, model.args, model.kwargs, self._num_samples, self._key)
        except ValueError as error:
            warn(f"There is no band. {error}")
            return None
        other = copy.copy(self)
        other.num_draws = self._num_samples + 1
        other._posterior = replace(
            posterior,
            model=replace(model, params={}),  # or its param sites would stay at the estimate
            draws={name: np.concatenate([x, drawn[name]]) for name, x in posterior.draws.items()},
            shape=(1, other.num_draws),
        )
        return other

    def rows(self, cells: ArrayLike, width: int | None = None) -> np.ndarray:
        """Return the kept rows of an array that broadcasts to the data's shape.

        The last axis runs over the tree's columns, unless ``width`` gives it another length.
        """
        width = self.tree.dim if width is None else width
        return np.broadcast_to(cells, (*self.row_shape, width)).reshape(-1, width)[self.positions]

    def as_data(self, rows: np.ndarray, filler: float) -> np.ndarray:
        """Lay the kept rows out in the data's shape again, with ``filler`` in the masked rows."""
        (table,) = self.as_copies(rows, filler)
        return table

    def as_copies(self, rows: np.ndarray, filler: float) -> np.ndarray:
        """Lay the kept rows out in the data's shape, after a first axis for a row's copies.

        After ``repeat_rows``, table k holds copy k of each row. ``filler`` goes in the rows that
        are masked or have fewer copies.
        """
        shape = self._copy_numbers.max() + 1, len(self._is_kept), rows.shape[-1]
        full = np.full(shape, filler)
        full[self._copy_numbers, self.positions] = rows
        return full.reshape(len(full), *self.row_shape, -1)

    def from_copies(self, tables: np.ndarray) -> np.ndarray:
        """Return the kept rows from tables that are laid out as ``as_copies`` lays them out."""
        flat = tables.reshape(len(tables), len(self._is_kept), -1)
        return flat[self._copy_numbers, self.positions]

    def mean_over_rows(self, by_node: Array) -> Array:
        """Return the weighted mean over the kept rows of an array whose last axis is the nodes'."""
        if by_node.ndim == 1:
            return by_node
        return jnp.average(self.node_rows(by_node), axis=0, weights=self.weights)

    def node_rows(self, by_node: Array) -> Array:
        """Broadcast an array with the nodes on its last axis to the shape (kept rows, nodes)."""
        full = jnp.broadcast_to(by_node, (*self.row_shape, by_node.shape[-1]))
        return full.reshape(-1, by_node.shape[-1])[self.positions]

    def data(self) -> np.ndarray:
        """Return the kept rows' observed values. Those in ``latent_cells`` are the first draw's."""
        value = self.rows(self._value)
        if np.isnan(value[~self.mask("missing")]).any():
            raise ValueError(
                f"Site {self._name!r} observes NaN in a cell that is not marked missing. Pass "
                "missing=np.isnan(value) to its NestedArchimedean."
            )
        return value

    @cached_property
    def latent_cells(self) -> np.ndarray:
        """A mask of the cells whose value changes from draw to draw, as a latent time does.

        Raises:
            ValueError: If the masks or the bounds of the censoring change too.
        """
        moves = self.rows(False)
        for trace in latents.later_traces(self._posterior):
            joint, value = joint_and_value(trace[self._name])
            moves = moves | self.rows(latents.differs(self._value, value)) & ~self.mask("missing")
            changes = jax.tree.map(latents.differs, self.censoring, _censoring(joint))
            is_bound = (self.mask(f"{side}_censored") for side in ("left", "right", "interval"))
            if any(np.any(x) for x in (*jax.tree.leaves(changes), *(moves & m for m in is_bound))):
                raise ValueError(
                    f"The masks or the bounds of site {self._name!r} change from draw to draw, so "
                    "there is no telling how its data were censored. Pass (model, draws) with a "
                    "model that observes the cells as they were recorded."
                )
        if moves.any():
            latents.refuse_other_rows(self._trace)
        return moves

    @property
    def has_row_latents(self) -> bool:
        """Whether the model has latent cells, or a latent site with a value for each row."""
        return bool(self.latent_cells.any()) or latents.has_row_latents(self._trace, self._name)

    def mask(self, name: str) -> np.ndarray:
        """Return one of the censoring masks, such as "right_censored", for the kept rows."""
        return self.rows(self.censoring.mask(name))

    def tables(self, count: int, margins_only: bool = False) -> Iterator[np.ndarray]:
        """Simulate ``count`` uncensored tables with the data's covariates, from each draw in turn.

        With ``margins_only``, the columns are independent and any ``entry`` is ignored.
        """

        def simulate(joint: JointDistribution, _: Array, key: Array) -> Array:
            key = jax.random.fold_in(key, 1)  # not the key that filled the data in
            return sample_table(joint, key, self.row_shape, margins_only)

        return (refuse_nan(x, "A simulated row") for x in self.draw_rows(simulate, count))

    def draw_rows(
        self, function: Callable[[JointDistribution, Array, Array], Array], count: int
    ) -> Iterator[np.ndarray]:
        """Yield the kept rows of the random table that ``function`` gives at each draw.

        The arguments are as for ``each``. Every copy of a repeated row gets its own random numbers.
        """
        if not self._copy_numbers.any():
            return map(self.rows, self.each(function, count))
        num_copies = int(self._copy_numbers.max()) + 1
        return map(self.from_copies, self.each(function, count, num_copies=num_copies))

    def each(
        self,
        function: Callable[[JointDistribution, Array, Array], Array],
        count: int | None = None,
        passes: float = math.inf,
        num_copies: int | None = None,
    ) -> Iterator[np.ndarray]:
        """Compile a function of the joint distribution, and yield its result at each draw.

        Args:
            function: Is called with the joint at one draw, the observed values and a key.
            count: How many results to yield; by default one for each draw. Fewer are spread evenly
                over the chains, and more go through the draws again with new keys.
            passes: How many evaluations of the likelihood one call costs, if that is known. It
                decides whether optimising the compiled program is worth the time.
            num_copies: If given, each result has a first axis of this many calls, whose random
                numbers are independent.

        Raises:
            ValueError: If the generators at some draw do not make a copula.
        """
        count = self.num_draws if count is None else count
        sites = self._trace.items()
        inputs = {name for name, site in sites if is_latent(site) or site["type"] == "param"}

        def call(draw: Arrays, index: ArrayLike) -> tuple[Array, Array]:
            """Return whether one draw gives a copula, and the function's result at that draw."""
            key = self._posterior.key_at(self._key, index)
            joint, value = joint_and_value(self._posterior.trace(draw, key)[self._name])
            if not self._is_kept.all():  # a masked row may hold anything, such as NaN
                filler = copies.for_each(joint, lambda one, x: one.support.feasible_like(x), value)
                value = jnp.where(self._is_kept.reshape(*self.row_shape, 1), value, filler)
            each = [nesting.is_valid(c.tree, generators_by_row(c)) for c in components_of(joint)]
            is_valid = jnp.stack([jnp.all(x) for x in each]).all()
            return is_valid, function(joint, value, jax.random.fold_in(self._key, index))

        @partial(jit_for, count * passes * self._cells)
        def run(draw: Arrays, index: int) -> tuple[Array, Array]:
            """Make one call, or one for each copy."""
            if num_copies is None:
                return call(draw, index)
            indices = index * num_copies + jnp.arange(num_copies)
            are_valid, results = jax.vmap(partial(call, draw))(indices)
            return are_valid.all(), results

        for index in range(count):
            draw = self._posterior.draw(index * max(self.num_draws // count, 1) % self.num_draws)
            is_valid, result = jax.device_get(
                run({n: draw[n] for n in inputs & draw.keys()}, index)
            )
            if not is_valid:
                raise ValueError(
                    "At one of the fit's draws, the generators are out of range or do not nest, "
                    "so they are not a copula. Give their parameters a nesting_prior."
                )
            yield result


def generators_by_row(joint: NestedArchimedean) -> NodeGenerators:
    """Return a copula's generators, shaped to broadcast over its rows even after ``scan``."""
    generators = parts_of(joint).generators
    groups = (
        g.map_parameters(lambda x, dim: copies.by_row(joint, x, dim + 1)) for g in generators.groups
    )
    return replace(generators, groups=tuple(groups))


def refuse_nan(values: np.ndarray, what: str) -> np.ndarray:
    """Return the values, or raise a FloatingPointError about ``what`` they are if any is NaN."""
    if np.isnan(values).any():
        raise FloatingPointError(
            f"{what} could not be computed at one of the fit's draws: a row is impossible under "
            "it, or a probability has lost its digits. docs/limits.md has the causes and remedies."
        )
    return values


def joint_and_value(site: Site) -> tuple[JointDistribution, Array]:
    """Return the copula at a site, without NumPyro's wrappers, and its value as a plain array."""
    *_, joint = layers(site["fn"])
    return read_value(joint, site["value"])


def _censoring(joint: JointDistribution) -> Censoring:
    """Return a joint's masks and bounds, in shapes that broadcast over its rows."""
    return jax.tree.map(partial(copies.by_row, joint), parts_of(components_of(joint)[0]).censoring)
