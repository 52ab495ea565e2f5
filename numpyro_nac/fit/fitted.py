"""Any kind of fit, read as a ``NestedArchimedean`` and its data at each draw."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import MCMC, SVI

from numpyro_nac.arrays.eager import jit_for
from numpyro_nac.distribution import NestedArchimedean
from numpyro_nac.fit import fits
from numpyro_nac.fit.replay import (
    Arrays,
    Program,
    Site,
    by_row,
    count_cells,
    layers,
    model_key,
    scan_step,
    value_shape,
)
from numpyro_nac.fit.sites import has_data, is_imputed, stand_in
from numpyro_nac.generators import nesting
from numpyro_nac.generators.nodes import NodeGenerators
from numpyro_nac.likelihood import copies
from numpyro_nac.likelihood.censoring import Censoring
from numpyro_nac.tree import Tree


class Fitted:
    """A model's observed site. Arrays come back with one axis of rows, less the masked ones.

    Attributes:
        joint: The site's distribution at the first draw, for its tree.
        censoring: Its masks and bounds, which broadcast to the data's shape.
        num_draws: How many draws there are: 1 for a point estimate.
        rng: For the random numbers that NumPy draws.
    """

    joint: NestedArchimedean
    censoring: Censoring
    tree: Tree
    row_shape: tuple[int, ...]
    num_draws: int
    rng: np.random.Generator
    _program: Program
    _draws: Arrays
    _key: Array
    _is_mle: bool
    _name: str
    _value: Any
    _is_kept: np.ndarray
    _cells: float

    def __init__(
        self,
        fit: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        site: str | None,
        num_samples: int,
        rng_key: Array | None,
        **options: Any,
    ) -> None:
        if not isinstance(num_samples, Integral) or num_samples < 1:
            raise ValueError(f"num_samples is {num_samples!r}. Pass a positive integer.")
        key = jax.random.key(0) if rng_key is None else rng_key
        guide_key, self._key, numpy_key = jax.random.split(key, 3)
        self.rng = np.random.default_rng(np.asarray(jax.random.bits(numpy_key, (4,))))
        self._program, draws, self._is_mle = _read(fit, args, kwargs, num_samples, guide_key)
        _check_arguments(self._program, {"site": site, "rng_key": rng_key, **options})
        total = min(map(len, draws.values()), default=1)
        self.num_draws = min(total, num_samples)
        kept = np.linspace(0, total - 1, self.num_draws).round().astype(int)
        self._draws = {name: values[kept] for name, values in draws.items()}

        trace = self._trace(self._draw(0))
        self._name, self._cells = _find_site(trace, site), count_cells(trace)
        self.joint, self._value = _joint_and_value(trace[self._name])
        self.tree = self.joint.tree
        self.censoring = jax.tree.map(partial(by_row, self.joint), self.joint._censoring)
        is_kept = has_data(trace[self._name])
        self.row_shape, self._is_kept = is_kept.shape, is_kept.ravel()
        if not self._is_kept.any():
            raise ValueError(f"Site {self._name!r} has no row with data, so there is no plot.")

    def rows(self, cells: Any) -> np.ndarray:
        """Anything that broadcasts to the data's shape, as (rows, dim)."""
        full = np.broadcast_to(cells, (*self.row_shape, self.tree.dim))
        return full.reshape(-1, self.tree.dim)[self._is_kept]

    def mean_over_rows(self, by_node: Array) -> Array:
        """The mean of an array whose last axis runs over the nodes, and any others over rows."""
        if by_node.ndim == 1:
            return by_node
        return jnp.mean(self.node_rows(by_node), axis=0)

    def node_rows(self, by_node: Array) -> Array:
        full = jnp.broadcast_to(by_node, (*self.row_shape, self.tree.num_nodes))
        return full.reshape(-1, self.tree.num_nodes)[np.flatnonzero(self._is_kept)]

    def data(self) -> np.ndarray:
        """The observed values, which must be data and not a function of the parameters."""
        _, last = _joint_and_value(self._trace(self._draw(self.num_draws - 1))[self._name])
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
        function: Callable[[NestedArchimedean, Array, Array], Any],
        count: int | None = None,
        passes: float = math.inf,
    ) -> Iterator[Any]:
        """``function(joint, value, key)`` at each draw, going round again until ``count``.

        ``passes`` is how many likelihoods of the data one call is worth, if that is known.
        """
        count = self.num_draws if count is None else count

        @partial(jit_for, count * passes * self._cells)
        def run(draw: Arrays, index: int) -> Any:
            key = 0 if self._is_mle else model_key(self._key, index)  # fit_mle keeps to one
            joint, value = _joint_and_value(self._trace(draw, key)[self._name])
            if not self._is_kept.all():  # a masked row may hold anything, such as NaN
                filler = copies.for_each(joint, lambda one, x: one.support.feasible_like(x), value)
                value = jnp.where(self._is_kept.reshape(*self.row_shape, 1), value, filler)
            is_valid = nesting.is_valid(joint.tree, generators_by_row(joint)).all()
            return is_valid, function(joint, value, jax.random.fold_in(self._key, index))

        for index in range(count):
            is_valid, result = jax.device_get(run(self._draw(index % self.num_draws), index))
            if not is_valid:
                raise ValueError(
                    "At one of the fit's draws, the generators are out of range or do not nest, "
                    "so they are not a copula. Give their parameters a nesting_prior."
                )
            yield result

    def _draw(self, index: int) -> Arrays:
        return {name: values[index] for name, values in self._draws.items()}

    def _trace(self, draw: Arrays, key: Any = 0) -> dict[str, Site]:
        def latent(site: Site) -> Array:
            name, shape = site["name"], value_shape(site)
            if step := scan_step(site):
                shape = (step.length, *shape)
            if self._is_mle and is_imputed(site) and name not in draw:
                return stand_in(site)  # fit_mle leaves it out if nothing uses it
            if name not in draw:
                raise ValueError(
                    f"Site {name!r} is not observed, and the fit has no draws of it. If it is "
                    "data, pass the plot the arguments that the model was fitted with."
                )
            if np.shape(draw[name]) != shape:
                raise ValueError(
                    f"A draw of site {name!r} has the shape {np.shape(draw[name])}, but the model "
                    f"needs {shape}. Draws go on one leading axis, and a site with a value for "
                    "each row needs the rows that it was fitted with."
                )
            return jnp.asarray(draw[name])

        return self._program.trace(latent, key)


def generators_by_row(joint: NestedArchimedean) -> NodeGenerators:
    """The generators, so that they broadcast over the rows even if ``scan`` stacked them."""
    generators = joint._generators
    groups = (g.map_parameters(lambda x, dim: by_row(joint, x, dim + 1)) for g in generators.groups)
    return replace(generators, groups=tuple(groups))


def refuse_nan(values: np.ndarray, what: str) -> np.ndarray:
    if np.isnan(values).any():
        raise FloatingPointError(
            f"{what} could not be computed at one of the fit's draws: a row is impossible under "
            "it, or a probability has lost its digits. docs/limits.md has the causes and mends."
        )
    return values


def _read(
    fit: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], count: int, key: Array
) -> tuple[Program, Arrays, bool]:
    """The model, the draws, and whether they come from ``fit_mle``."""
    first, second = fit if type(fit) in (tuple, list) and len(fit) == 2 else (None, None)
    if isinstance(fit, MCMC):
        fits.model_of(fit)  # raises unless it has run
        posterior = fits.read_mcmc(fit, args, kwargs)
        return posterior.model, posterior.draws, False
    if isinstance(first, SVI) and hasattr(second, "losses"):
        kwargs = {**first.static_kwargs, **kwargs}
        _check_arguments(Program(first.model, args, kwargs, {}), {})
        posterior = fits.read_svi(first, second, args, kwargs, count, key)
        return posterior.model, posterior.draws, False
    if callable(first) and isinstance(second, Mapping):
        draws = {name: np.atleast_1d(values) for name, values in second.items()}
        if len(lengths := {len(values) for values in draws.values()}) > 1 or 0 in lengths:
            raise ValueError(
                f"The sites have {sorted(lengths)} draws. Give each the same number, at least "
                "one, on a leading axis."
            )
        return Program(first, args, kwargs, {}), draws, False
    if callable(getattr(fit, "model", None)) and isinstance(getattr(fit, "params", None), Mapping):
        point = {name: np.asarray(value)[None] for name, value in fit.params.items()}
        return Program(fit.model, args, kwargs, fit.params, in_data_order=True), point, True
    raise TypeError(
        f"fit is of type {type(fit).__name__}. Pass an MCMC that has run, the pair (svi, result), "
        "a result of fit_mle, or the pair (model, draws); then the model's arguments."
    )


def _check_arguments(program: Program, own: Mapping[str, Any]) -> None:
    signature = inspect.signature(program.fn)
    try:
        bound = signature.bind_partial(*program.args, **program.kwargs).arguments
        shared = [n for n in signature.parameters if own.get(n) is not None and n not in bound]
        if not shared:
            signature.bind(*program.args, **program.kwargs)
    except TypeError as error:
        raise TypeError(
            f"The model cannot be called with these arguments: {error}. After the fit, pass the "
            "plot the arguments that the model was fitted with."
        ) from None
    if shared:
        raise TypeError(
            f"Both the plot and the model have an argument named {shared[0]!r}. Pass the model's "
            "by position, or rename it."
        )


def _joint_and_value(site: Site) -> tuple[Any, Any]:
    *_, joint = layers(site["fn"])
    return joint._read(site["value"])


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
