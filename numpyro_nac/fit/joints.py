"""A fit's observed ``NestedArchimedean`` and its data, at each draw that ``read_fit`` finds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_nac.arrays.eager import jit_for
from numpyro_nac.distribution import NestedArchimedean, parts_of, read_value
from numpyro_nac.fit.reader import Fit, read_fit
from numpyro_nac.fit.replay import Arrays, Site, count_cells, layers
from numpyro_nac.fit.sites import has_data
from numpyro_nac.generators import nesting
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.likelihood import copies


class FittedJoint:
    """A model's observed site. Arrays come back with one axis of rows, less the masked ones.

    Args:
        fit, args, kwargs, options: As for ``read_fit``.
        site: The site's name, which is needed only if the model observes several.
        num_samples: The most draws to keep.
        rng_key: The key for whatever is random.

    Attributes:
        tree, survival: Those of the site's distribution.
        row_shape: The data's shape, less the columns' axis.
        censoring: Its masks and bounds, which broadcast to the data's shape.
        num_draws: How many draws there are: 1 for a point estimate.
        rng: For the random numbers that NumPy draws.
    """

    def __init__(
        self,
        fit: Fit,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        site: str | None,
        num_samples: int,
        rng_key: Array | None,
        **options: object,
    ) -> None:
        key = jax.random.key(0) if rng_key is None else rng_key
        guide_key, self._key, numpy_key = jax.random.split(key, 3)
        self.rng = np.random.default_rng(np.asarray(jax.random.bits(numpy_key, (4,))))
        options |= {"site": site, "rng_key": rng_key}
        posterior = read_fit(
            fit, args, kwargs, num_samples, guide_key, caller="the plot", options=options
        )
        self._posterior = posterior.thinned(num_samples)
        self.num_draws = len(self._posterior)

        trace = self._posterior.trace(self._posterior.draw(0), check_shapes=True)
        self._name, self._cells = _find_site(trace, site), count_cells(trace)
        joint, self._value = _joint_and_value(trace[self._name])
        self.tree, self.survival = joint.tree, joint.survival
        self.censoring = jax.tree.map(partial(copies.by_row, joint), parts_of(joint).censoring)
        is_kept = has_data(trace[self._name])
        self.row_shape, self._is_kept = is_kept.shape, is_kept.ravel()
        if not self._is_kept.any():
            raise ValueError(f"Site {self._name!r} has no row with data, so there is no plot.")

    def rows(self, cells: ArrayLike) -> np.ndarray:
        """Anything that broadcasts to the data's shape, as (rows, dim)."""
        full = np.broadcast_to(cells, (*self.row_shape, self.tree.dim))
        return full.reshape(-1, self.tree.dim)[self._is_kept]

    def mean_over_rows(self, by_node: Array) -> Array:
        """The mean of an array whose last axis runs over the nodes, and any others over rows."""
        if by_node.ndim == 1:
            return by_node
        return jnp.mean(self.node_rows(by_node), axis=0)

    def node_rows(self, by_node: Array) -> Array:
        """Such an array as (rows, nodes)."""
        full = jnp.broadcast_to(by_node, (*self.row_shape, self.tree.num_nodes))
        return full.reshape(-1, self.tree.num_nodes)[np.flatnonzero(self._is_kept)]

    def data(self) -> np.ndarray:
        """The observed values, which must be data and not a function of the parameters."""
        _, last = self._at(self._posterior.draw(-1))
        if not np.array_equal(self._value, last, equal_nan=True):
            raise ValueError(
                f"The values observed at site {self._name!r} change from draw to draw, as latent "
                "times do, so they are not data to check the model against. Pass (model, draws) "
                "with a model that observes the censored cells themselves."
            )
        value = self.rows(self._value)
        if np.isnan(value[~self.mask("missing")]).any():
            raise ValueError(
                f"Site {self._name!r} observes NaN in a cell that is not marked missing. Pass "
                "missing=np.isnan(value) to its NestedArchimedean."
            )
        return value

    def mask(self, name: str) -> np.ndarray:
        return self.rows(self.censoring.mask(name))

    def each(
        self,
        function: Callable[[NestedArchimedean, Array, Array], Array],
        count: int | None = None,
        passes: float = math.inf,
    ) -> Iterator[np.ndarray]:
        """``function(joint, value, key)`` at each draw, going round again until ``count``.

        ``passes`` is how many likelihoods of the data one call is worth, if that is known.
        """
        count = self.num_draws if count is None else count

        @partial(jit_for, count * passes * self._cells)
        def run(draw: Arrays, index: int) -> tuple[Array, Array]:
            joint, value = self._at(draw, self._posterior.key_at(self._key, index))
            if not self._is_kept.all():  # a masked row may hold anything, such as NaN
                filler = copies.for_each(joint, lambda one, x: one.support.feasible_like(x), value)
                value = jnp.where(self._is_kept.reshape(*self.row_shape, 1), value, filler)
            is_valid = nesting.is_valid(joint.tree, generators_by_row(joint)).all()
            return is_valid, function(joint, value, jax.random.fold_in(self._key, index))

        for index in range(count):
            draw = self._posterior.draw(index % self.num_draws)
            is_valid, result = jax.device_get(run(draw, index))
            if not is_valid:
                raise ValueError(
                    "At one of the fit's draws, the generators are out of range or do not nest, "
                    "so they are not a copula. Give their parameters a nesting_prior."
                )
            yield result

    def _at(self, draw: Arrays, key: Array | int = 0) -> tuple[NestedArchimedean, Array]:
        return _joint_and_value(self._posterior.trace(draw, key)[self._name])


def generators_by_row(joint: NestedArchimedean) -> NodeGenerators:
    """The generators, so that they broadcast over the rows even if ``scan`` stacked them."""
    generators = parts_of(joint).generators
    groups = (
        g.map_parameters(lambda x, dim: copies.by_row(joint, x, dim + 1)) for g in generators.groups
    )
    return replace(generators, groups=tuple(groups))


def refuse_nan(values: np.ndarray, what: str) -> np.ndarray:
    if np.isnan(values).any():
        raise FloatingPointError(
            f"{what} could not be computed at one of the fit's draws: a row is impossible under "
            "it, or a probability has lost its digits. docs/limits.md has the causes and remedies."
        )
    return values


def _joint_and_value(site: Site) -> tuple[NestedArchimedean, Array]:
    *_, joint = layers(site["fn"])
    return read_value(joint, site["value"])


def _find_site(trace: Mapping[str, Site], name: str | None) -> str:
    found = [
        site["name"]
        for site in trace.values()
        if site["type"] == "sample"
        and site["is_observed"]
        and isinstance(list(layers(site["fn"]))[-1], NestedArchimedean)
    ]
    if not found:
        raise ValueError(
            "The model observes no NestedArchimedean, so there is nothing to plot. It needs a "
            "site such as numpyro.sample('time', joint, obs=time)."
        )
    if name in found or (name is None and len(found) == 1):
        return name or found[0]
    raise ValueError(
        f"site is {name!r}, but the model's observed NestedArchimedean sites are {found}. "
        f"Name one, as in site={found[0]!r}."
    )
