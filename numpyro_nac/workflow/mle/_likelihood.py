"""A NumPyro model's log-likelihood, as a function of one vector of free numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.infer import init_to_feasible, init_to_median

from numpyro_nac.concrete import as_float_array
from numpyro_nac.workflow._replay import Program, Site, is_latent, layers, unmasked
from numpyro_nac.workflow._sites import is_term, observed_sites, row_shape

_PRIOR_DRAWS = 201
# Up to this many observed numbers, compiling takes longer than the whole search.
_FEW_CELLS = 50_000


class Likelihood:
    """The observed sites and factors of a model. Its latent and ``param`` sites are parameters.

    Each is reached by the bijection onto its support, so any vector is valid. ``slices`` has each
    one's place in the vector, and ``sites`` the model's trace at the vector ``guess``.
    """

    def __init__(
        self, model: Any, args: tuple, kwargs: Mapping[str, Any], init_values: Mapping[str, Any]
    ) -> None:
        self._model, self._args, self._kwargs = model, args, kwargs
        self._guesses: dict[str, np.ndarray] = {}
        self.sites = self._trace(lambda site: self._first_value(site, init_values))
        if unknown := [name for name in init_values if name not in self._guesses]:
            derived = [name for name, site in self.sites.items() if site["type"] == "deterministic"]
            if unknown := [name for name in unknown if name not in derived]:
                raise ValueError(
                    f"init_values has an entry for {unknown[0]!r}, which is not a parameter of the "
                    f"model. Its parameters are {', '.join(map(repr, self._guesses))}."
                )
        if not any(map(is_term, self.sites.values())):
            raise ValueError(
                "The model has no observed site and no factor, so it has no likelihood. Pass "
                "fit_mle the data, and check that they reach obs= in numpyro.sample."
            )
        ends = np.cumsum([guess.size for guess in self._guesses.values()], dtype=int)
        self.slices = {
            name: slice(end - guess.size, end)
            for (name, guess), end in zip(self._guesses.items(), ends, strict=True)
        }
        self.guess = np.concatenate([np.zeros(0), *map(np.ravel, self._guesses.values())])

        gradient = jax.value_and_grad(self.loss)
        self._gradient = jax.jit(gradient)
        self._curvature = jax.jit(lambda x, step: jax.jvp(gradient, (x,), (step,)))
        self._moves = jax.jit(lambda x, step: jax.jvp(self._values, (x,), (step,)))
        cells = sum(np.size(site["value"]) for site in self.sites.values() if is_term(site))
        self._is_small = 0 < cells <= _FEW_CELLS

    def loss(self, x: Any) -> jax.Array:
        """Minus the log-likelihood."""
        return -sum(self.terms(x).values(), jnp.zeros(()))

    def terms(self, x: Any) -> dict[str, jax.Array]:
        """The log-likelihood of each observed site and factor."""
        return {
            name: jnp.sum(_weight(site) * site["fn"].log_prob(site["value"]))
            for name, site in self._trace_at(x).items()
            if is_term(site)
        }

    def loss_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss is inf, with a zero gradient, wherever either cannot be computed."""
        loss, gradient = self._curvature(x, 0 * x)[0] if self._is_small else self._gradient(x)
        if math.isfinite(loss) and np.isfinite(gradient).all():
            return float(loss), np.asarray(gradient)
        return math.inf, np.zeros_like(x)

    def hessian(self, x: np.ndarray) -> np.ndarray:
        """The loss's exact Hessian, a column at a time, so that it needs no more memory."""
        columns = np.array([self._curvature(x, step)[1][1] for step in np.eye(len(x))])
        return (columns + columns.T).reshape(len(x), len(x)) / 2

    def values_and_slopes(self, x: np.ndarray, step: np.ndarray) -> Any:
        """The parameters and deterministic sites by name, and their derivatives along ``step``."""
        return jax.tree.map(np.array, self._moves(x, step))

    def count_rows(self) -> float:
        """The unmasked rows, each by its weight. Sites in the same plates share their rows."""
        weights: dict[Any, np.ndarray] = {}
        for name in observed_sites(self.sites, warn=False):
            site = self.sites[name]
            own = np.broadcast_to(unmasked(site["fn"]), row_shape(site)) * np.asarray(_weight(site))
            plates = frozenset(frame.name for frame in site["cond_indep_stack"])
            rows = (plates or name, own.shape)
            weights[rows] = np.maximum(weights.get(rows, 0.0), own)
        return float(sum(map(np.sum, weights.values()))) if weights else math.nan

    def _values(self, x: Any) -> dict[str, jax.Array]:
        return {
            name: jnp.asarray(site["value"], float)
            for name, site in self._trace_at(x).items()
            if name in self.slices
            or (site["type"] == "deterministic" and jax.tree_util.all_leaves([site["value"]]))
        }

    def _trace_at(self, x: Any) -> dict[str, Site]:
        def value(site: Site) -> Any:
            free = jnp.asarray(x)[self.slices[site["name"]]]
            return biject_to(_support(site))(free.reshape(self._guesses[site["name"]].shape))

        return self._trace(value)

    def _trace(self, value: Callable[[Site], Any]) -> dict[str, Site]:
        def of_latent(site: Site) -> Any:
            is_constant = any(isinstance(fn, dist.Delta) for fn in layers(site["fn"]))
            return None if is_constant else value(site)

        def of_param(site: Site) -> Any:
            return value(site) if site["type"] == "param" and site["value"] is None else None

        model = handlers.substitute(self._model, substitute_fn=of_param)
        return Program(model, self._args, self._kwargs, {}).trace(of_latent)

    def _first_value(self, site: Site, init_values: Mapping[str, Any]) -> Any:
        name, support = site["name"], _support(site)
        if support.is_discrete:
            raise ValueError(
                f"Site {name!r} is discrete and not observed, so it has no gradient. If it is "
                "data, pass it to obs=. Otherwise sum it out, as dist.MixtureSameFamily does."
            )
        transform, value = biject_to(support), _default_value(site)
        if name in init_values:
            given = as_float_array(init_values[name], f"init_values[{name!r}]")
            try:
                value = jnp.asarray(np.broadcast_to(given, value.shape), float)
            except ValueError:
                raise ValueError(
                    f"init_values[{name!r}] has the shape {given.shape}, but that site has the "
                    f"shape {value.shape}."
                ) from None
        free = np.asarray(transform.inv(value), float)
        if name in init_values and not (np.isfinite(free).all() and np.all(support(value))):
            raise ValueError(
                f"init_values[{name!r}] is not strictly inside that site's support, {support}. "
                "Move it off the boundary; under a nesting prior, a child must exceed its parent."
            )
        self._guesses[name] = np.where(np.isfinite(free), free, 0.0)
        return transform(jnp.asarray(self._guesses[name]))


def _default_value(site: Site) -> jax.Array:
    """The prior's median, or the initial value of a ``param``."""
    if is_latent(site):
        try:
            return jnp.asarray(init_to_median(site, _PRIOR_DRAWS), float)
        except (NotImplementedError, ValueError):  # a prior that cannot be sampled
            return init_to_feasible(site)
    value = site["args"][0]
    if not jax.tree_util.all_leaves([value]) or callable(value):
        raise TypeError(
            f"The initial value of param {site['name']!r} is not an array. fit_mle needs one "
            "array for each parameter."
        )
    return jnp.asarray(value, float)


def _support(site: Site) -> constraints.Constraint:
    if site["type"] == "param":
        return site["kwargs"].get("constraint", constraints.real)
    return site["fn"].support


def _weight(site: Site) -> Any:
    return 1.0 if site["scale"] is None else site["scale"]
