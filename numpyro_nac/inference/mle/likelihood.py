"""A NumPyro model's log-likelihood, as a function of one unconstrained vector.

The *loss* is minus the log-likelihood. A *filler* is a latent value that NumPyro's ``obs_mask``
adds for a cell. Fillers that the likelihood does not use are no parameters, so they are dropped
from the vector. The compiled programs still take the *full vector*, which includes them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_nac.inference.mle.compiled import CompiledLikelihood, StoredProgram, finite_or_inf
from numpyro_nac.inference.mle.free_parameters import (
    Bounds,
    first_guess,
    trace_free,
    trace_parameters,
)
from numpyro_nac.inference.mle.row_terms import terms_by_row
from numpyro_nac.inference.model.bad_start import explain_bad_start
from numpyro_nac.inference.model.replay import Arrays, Program, Site, count_cells
from numpyro_nac.inference.model.sites import is_derived, is_imputed, is_term, stand_in
from numpyro_nac.jax_utils.eager import jit_for

# Up to this many observed numbers, compiling takes longer than the search itself. So the Hessian's
# program, which also gives the gradient, is the only one that is compiled.
_FEW_CELLS = 50_000
# How many points near the start to try for a finite loss, each half as far away as the last.
_TRIES = 20
# About how often a search evaluates the likelihood.
_RUNS, _RUNS_A_PARAMETER = 200, 30

_Array = TypeVar("_Array", np.ndarray, jax.Array)


class _Curvature(NamedTuple):
    """The results of one Hessian-vector product.

    Attributes:
        loss_and_gradient: The loss and its gradient at the point.
        product: The Hessian times the step.
        scores: By site, each row's derivative along the step, which the product needs anyway.
    """

    loss_and_gradient: tuple[jax.Array, jax.Array]
    product: jax.Array
    scores: dict[str, jax.Array]


class Likelihood:
    """Evaluates a model's log-likelihood, its derivatives and its sites at any vector ``x``.

    The likelihood is that of the observed sites and the factors. The latent and ``param`` sites are
    the parameters. Each is reached by the bijection onto its support, so every vector is valid.

    Args:
        model: The user's model.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        init_values: The user's starting values, by site.

    Attributes:
        guess: A first guess at the vector.
        slices: Each parameter's place in the vector.
        sites: The model's trace at the guess.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        init_values: Mapping[str, Any],
    ) -> None:
        self._program = Program(model, args, kwargs, {})
        self._guesses = first_guess(self._program, init_values)
        # Not ravel_pytree, which would sort the sites by name, and not tell where each one lies.
        ends = np.cumsum([guess.size for guess in self._guesses.values()], dtype=int)
        self._places = {
            name: slice(end - guess.size, end)
            for (name, guess), end in zip(self._guesses.items(), ends, strict=True)
        }
        self.guess = np.concatenate([np.zeros(0), *map(np.ravel, self._guesses.values())])
        self.slices, self._is_used = dict(self._places), np.ones(len(self.guess), bool)
        self._moves = jax.jit(lambda x, step: jax.jvp(self._values, (x,), (step,), has_aux=True))
        # Outside jit, so that the model's distributions check their data.
        try:
            self.sites = self.trace_with(self.values(self.guess))
        except ValueError:
            # Any coefficient but 0 may overflow a margin's parameter if its covariate is large.
            # A fault of the data is raised again here.
            for name in self._places.keys() - init_values.keys():
                self.guess[self._places[name]] = 0.0
            try:
                self.sites = self.trace_with(self.values(self.guess))
            except ValueError as error:
                raise ValueError(self.explain_start(self.guess)) from error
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

        def loss(x: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            terms = self.terms(x)
            return -sum(map(jnp.sum, terms.values()), jnp.zeros(())), terms

        def curvature(x: jax.Array, step: jax.Array) -> _Curvature:
            """Differentiate the loss's gradient along a step, in forward mode."""
            found, slopes = jax.jvp(jax.value_and_grad(loss, has_aux=True), (x,), (step,))
            return _Curvature((found[0][0], found[1]), slopes[1], slopes[0][1])

        self._gradient = jax.jit(jax.value_and_grad(lambda x: loss(x)[0]))
        work = count_cells(self.sites) * (_RUNS + _RUNS_A_PARAMETER * len(self.guess))
        self._curvature: Any = jit_for(work, curvature)
        self._scored_at: np.ndarray | None = None
        self._scores: Arrays = {}
        cells = sum(np.size(site["value"]) for site in self.sites.values() if is_term(site))
        self._is_small = 0 < cells <= _FEW_CELLS

    def explain_start(self, x: np.ndarray) -> str:
        """Return the message for a start at which the log-likelihood or its gradient fails."""
        found = self.values(x)
        # A discrete value that obs_mask adds has been made a float, so it is left to be filled in.
        values = {name: found[name] for name in self.slices if not name.endswith("_unobserved")}
        program = replace(self._program, in_data_order=True)
        cause = explain_bad_start(program, values, with_priors=False)
        return f"The search for a maximum cannot start. {cause}"

    def terms(self, x: np.ndarray | jax.Array) -> dict[str, jax.Array]:
        """Return the log-likelihood by row of each observed site and factor, at a full vector."""
        sites = self._trace_at(x)
        return {name: terms_by_row(site) for name, site in sites.items() if is_term(site)}

    def loss_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient; or inf and zeros, if either is not finite."""
        full = self._all(x)
        loss, gradient = (
            self._curvature(full, 0 * full)[0] if self._is_small else self._gradient(full)
        )
        return finite_or_inf(float(loss), np.asarray(gradient)[self._is_used])

    @cached_property
    def compiled(self) -> CompiledLikelihood:
        """Return the programs that the search has already compiled, for the fit to keep."""
        full = self._all(self.guess)
        loss, inputs = (
            (self._curvature, (full, full)) if self._is_small else (self._gradient, (full,))
        )
        return CompiledLikelihood(
            loss_program=StoredProgram(loss.lower(*inputs).compile(), *inputs),
            loss_takes_step=self._is_small,
            values_program=StoredProgram(self._moves.lower(full, full).compile(), full, full),
            is_used=self._is_used,
        )

    def hessian_along(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return D H D', the loss's Hessian H along the directions that are the rows of D.

        It is computed from products with those directions. Multiplying out H would lose the digits
        of a direction with little curvature.
        """
        products = [self._curvature(self._all(x), self._all(step)).product for step in directions]
        found = np.array(products)[:, self._is_used] @ directions.T
        return (found + found.T) / 2

    def hessian(self, x: np.ndarray) -> np.ndarray:
        """Return the loss's exact Hessian, computed one column at a time to save memory.

        The rows' gradients come out of the same computation, and are kept for ``scores``.
        """
        self._scored_at, columns = x, np.zeros((len(x), len(x)))
        for index, step in enumerate(np.eye(len(x))):
            found = self._curvature(self._all(x), self._all(step))
            columns[index] = np.asarray(found.product)[self._is_used]
            for name, by_row in found.scores.items():
                if name not in self._scores:
                    self._scores[name] = np.empty((len(x), *by_row.shape))
                self._scores[name][index] = by_row
        return (columns + columns.T) / 2

    def scores(self, x: np.ndarray) -> Arrays:
        """Return each row's log-likelihood gradient, by site, shaped (coordinates, *rows)."""
        if self._scored_at is not x:
            self.hessian(x)
        return self._scores

    def values(self, x: np.ndarray) -> Arrays:
        """Return the values of the parameters and of the deterministic sites, by name."""
        return self.values_and_slopes(x, 0 * x)[0]

    def values_and_slopes(self, x: np.ndarray, step: np.ndarray) -> tuple[Arrays, Arrays]:
        """Return the parameters and deterministic sites, and their derivatives along ``step``."""
        return jax.tree.map(np.array, self._moves(self._all(x), self._all(step))[:2])

    def ranges(self, x: np.ndarray) -> Arrays:
        """Return the lower and upper bound of each parameter's entries, shaped (entries, 2).

        A bound that moves with another parameter is reported as infinite.
        """
        nearby = x + np.random.default_rng(0).uniform(0.05, 0.1, len(x))
        here, there = (self._moves(self._all(at), self._all(0 * at))[2] for at in (x, nearby))
        return {
            name: np.where(np.equal(ends, there[name]), ends, [-np.inf, np.inf]).reshape(-1, 2)
            for name, ends in jax.device_get(here).items()
        }

    def traced_values(self, names: list[str], count: int) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that gives these sites' entries at each of ``count`` vectors.

        The model is traced now, while its data are as they were fitted. It is compiled only if the
        function is called.
        """

        def entries(x: jax.Array) -> jax.Array:
            full = jnp.zeros(len(self._is_used)).at[np.flatnonzero(self._is_used)].set(x)
            sites = self._trace_at(full)
            return jnp.concatenate([jnp.asarray(sites[n]["value"], float).ravel() for n in names])

        points = jax.ShapeDtypeStruct((count, len(self.guess)), float)
        # Lowering copies the arrays that the model reads, which a trace would only refer to.
        return partial(_run, jax.jit(lambda points: jax.lax.map(entries, points)).lower(points))

    def lower_slopes(self, read: Callable[[dict[str, Site]], Any]) -> jax.stages.Lowered:
        """Trace a program that gives ``read(sites)`` at a vector, and its slopes along a step."""

        def read_at(x: jax.Array) -> Any:
            full = jnp.zeros(len(self._is_used)).at[np.flatnonzero(self._is_used)].set(x)
            return read(self._trace_at(full))

        program: Any = jit_for(0, lambda x, step: jax.jvp(read_at, (x,), (step,)))
        return program.lower(self.guess, self.guess)

    def free_by_site(self, x: np.ndarray) -> Arrays:
        """Split vectors, which lie on the last axis, into each parameter's unconstrained array."""
        return {name: self._own(self._all(x), name) for name in self.slices}

    def trace_with(self, values: Arrays) -> dict[str, Site]:
        """Run the model with its parameters at these constrained values, and return its sites."""

        def value(site: Site) -> jax.Array:
            """Return a parameter's value, or an arbitrary one for a filler that has none."""
            is_integer = is_imputed(site) and site["fn"].support.is_discrete
            if is_integer or (is_imputed(site) and site["name"] not in values):
                return stand_in(site)
            return jnp.asarray(values[site["name"]])

        return trace_parameters(self._program, value)

    def drop_idle_fillers(self, x: np.ndarray) -> np.ndarray:
        """Take the fillers out of this object's vector from now on, and return ``x`` without them.

        ``obs_mask`` adds a filler for every cell, observed or not.

        Raises:
            ValueError: If the likelihood uses a filler, since maximising over it would bias the
                fit.
        """
        imputed = [name for name in self.slices if is_imputed(self.sites[name])]
        if not imputed:
            return x
        # At a start with zeros in it, a coefficient of zero would hide a value that is used.
        rng = np.random.default_rng(0)
        nearby = (x + rng.uniform(-0.1, 0.1, len(x)) / 2**attempt for attempt in range(_TRIES))
        point = next((near for near in nearby if self.loss_and_gradient(near)[0] < math.inf), x)
        loss, gradient = self.loss_and_gradient(point)
        is_used = self._is_used.copy()
        for name in imputed:
            place, moved = self._places[name], point.copy()
            is_used[place], moved[place] = False, 1.0
            if gradient[place].any() or (
                self.sites[name]["fn"].support.is_discrete
                and self.loss_and_gradient(moved)[0] != loss
            ):
                raise ValueError(
                    f"The likelihood uses the values of site {name!r}, which obs_mask adds for the "
                    "cells without data. Maximising over them would bias the other estimates. "
                    "Integrate or sum them out, drop those rows, or use NUTS."
                )
        self._is_used, self.guess = is_used, self.guess[is_used]
        starts = np.append(0, np.cumsum(is_used))
        self.slices = {
            name: slice(starts[place.start], starts[place.stop])
            for name, place in self._places.items()
            if name not in imputed
        }
        return x[is_used]

    def find_fillers(self, x: np.ndarray) -> Arrays:
        """Return, by site, a mask of the entries that depend on a filler and so mean nothing."""
        moved = np.where(self._is_used, self._all(x), 1.0)
        here, there = self.values(x), self._moves(moved, 0 * moved)[0]
        return {name: np.abs(value - np.asarray(there[name])) > 0 for name, value in here.items()}

    def _all(self, x: np.ndarray) -> np.ndarray:
        """Return the full vector for each vector on the last axis, with 0 for the fillers."""
        full = np.zeros((*x.shape[:-1], len(self._is_used)))
        full[..., self._is_used] = x
        return full

    def _values(self, x: jax.Array) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """Return the sites' values at a full vector, and the parameters' bounds."""
        sites = self._trace_at(x, with_bounds=True)
        values = {
            name: jnp.asarray(site["value"], float)
            for name, site in sites.items()
            if name in self._places or is_derived(site)
        }
        noted = {name: sites[name].get("intermediates") for name in self._places}
        return values, {name: x.ends for name, x in noted.items() if isinstance(x, Bounds)}

    def _trace_at(self, x: np.ndarray | jax.Array, with_bounds: bool = False) -> dict[str, Site]:
        """Run the model at a full vector, and return its sites."""
        by_site = {name: self._own(jnp.asarray(x), name) for name in self._places}
        return trace_free(self._program, by_site, with_bounds)

    def _own(self, full: _Array, name: str) -> _Array:
        """Return one parameter's part of a full vector, in that parameter's unconstrained shape."""
        return full[..., self._places[name]].reshape(full.shape[:-1] + self._guesses[name].shape)


def _run(lowered: jax.stages.Lowered, points: np.ndarray) -> np.ndarray:
    """Compile a lowered program, and run it on these points in float64."""
    with jax.enable_x64(True):  # as when it was traced
        return np.asarray(lowered.compile()(points))
