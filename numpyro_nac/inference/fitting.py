"""What ``fit_nuts`` and ``fit_svi`` both do before and after their own work."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_nac.inference.density import PosteriorDensity
from numpyro_nac.inference.diagnostics import mixing_problems
from numpyro_nac.inference.mode import Loss, find_start
from numpyro_nac.inference.model.argument_arrays import gather_shards, widen_floats
from numpyro_nac.inference.model.bad_start import explain_bad_start
from numpyro_nac.inference.model.call import remember_call
from numpyro_nac.inference.model.line_labels import entry_labels, shown_sites
from numpyro_nac.inference.model.replay import Arrays, Program, Site, is_latent
from numpyro_nac.inference.model.sharded_arguments import ShardedArguments
from numpyro_nac.inference.model.sites import is_imputed
from numpyro_nac.inference.model.weights import with_readable_weights
from numpyro_nac.inference.posterior import Posterior, as_lines
from numpyro_nac.inference.workers import Workers, start_workers


class Fitting(NamedTuple):
    """What a fit in progress works with.

    Attributes:
        density: The model's posterior density.
        workers: The threads and the progress bar.
        rng: The source of all random numbers, seeded by the user's key.
        init_values: The user's starting values.
    """

    density: PosteriorDensity
    workers: Workers
    rng: np.random.Generator
    init_values: Mapping[str, Any]

    def finite_start(self, loss: Loss) -> np.ndarray:
        """Return a point with a finite density, or raise an error that says why there is none."""
        density = self.density
        places = [at for name, at in density.slices.items() if name not in self.init_values]
        start = find_start(loss, density.guess, places)
        if loss(start)[0] == math.inf:
            raise ValueError(f"No start has a finite posterior density. {self.fault_at(start)}")
        return start

    def fault_at(self, point: np.ndarray) -> str:
        """Say which cell or parameter keeps the density at this point from being finite."""
        values = {name: x[0] for name, x in self.density.sites_at(point[None]).items()}
        return explain_bad_start(self.density.program, values)


@contextlib.contextmanager
def start_fitting(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    init_values: Mapping[str, Any] | None,
    rng_key: jax.Array | None,
    most_threads: int,
    progress_bar: bool,
) -> Iterator[Fitting]:
    """Check the arguments that both functions take, and enclose the fit in float64."""
    if not callable(model):
        raise TypeError(f"model is {model!r:.80}. Pass the model's function, then its arguments.")
    if not isinstance(init_values, Mapping | None):
        raise TypeError(f"init_values is {init_values!r:.80}. Pass a dict of values by site name.")
    if not (rng_key is None or isinstance(rng_key, jax.Array)):
        raise TypeError(f"rng_key is {rng_key!r:.80}. Pass a key, such as jax.random.key(1).")
    bits = [0, 0] if rng_key is None else np.asarray(jax.random.key_data(rng_key))
    rng = np.random.default_rng(bits)
    with contextlib.ExitStack() as contexts:
        contexts.enter_context(jax.enable_x64(True))
        args, kwargs = widen_floats(with_readable_weights(model, args, kwargs))
        sharded = ShardedArguments(args, kwargs)
        if sharded.mesh is not None:
            contexts.enter_context(jax.set_mesh(sharded.mesh))
            most_threads = 1  # Every device must see the same programs in the same order.
        workers = contexts.enter_context(start_workers(most_threads, progress_bar))
        contexts.enter_context(np.errstate(all="ignore"))  # A probe that overflows is rejected.
        workers.announce("Reading the model")
        program = Program(model, args, kwargs, {}, has_one_key=True, in_data_order=True)
        density = PosteriorDensity(program, sharded, init_values or {}, rng)
        yield Fitting(density, workers, rng, init_values or {})


def require_count(name: str, value: object, least: int) -> None:
    """Raise an error unless this argument is a whole number, and at least ``least``."""
    if isinstance(value, bool) or not (isinstance(value, Integral) and int(value) >= least):
        raise ValueError(f"{name} is {value!r:.80}. Pass a whole number, from {least}.")


def assemble_posterior(
    program: Program,
    method: Literal["nuts", "svi"],
    draws: Arrays,
    sample_stats: Arrays,
    problems: list[str],
) -> Posterior:
    """Label the draws, which are shaped (chains, draws, ...), and return the finished fit.

    For NUTS, any problem with the mixing of the chains is added to ``problems``.
    """
    first = {name: x[0, 0] for name, x in draws.items()}
    args, kwargs = gather_shards((program.args, dict(program.kwargs)))
    program = replace(program, args=args, kwargs=kwargs)

    def run_model() -> dict[str, Site]:
        return program.trace(lambda site: jnp.asarray(first[site["name"]]))

    sites = run_model()
    latent = {n: x for n, x in first.items() if is_latent(sites[n]) and not is_imputed(sites[n])}
    derived = {n: x for n, x in first.items() if not is_latent(sites[n])}
    labels = entry_labels(run_model, shown_sites(latent, derived) or list(first))
    if method == "nuts":
        every_label = [label for own in labels.values() for label in own]
        problems = [*mixing_problems(as_lines(draws, labels), every_label), *problems]
    params = {n: site["value"] for n, site in sites.items() if site["type"] in ("param", "mutable")}
    return Posterior(
        draws=draws,
        sample_stats=sample_stats,
        converged=not problems,
        problems=tuple(problems),
        model=program.fn,
        method=method,
        params=jax.device_get(params),
        _labels=labels,
        _call=remember_call(program.fn, program.args, program.kwargs, sites),
    )


def warn_of_problems(fit: Posterior) -> Posterior:
    """Repeat each of a fit's problems as a warning at the user's call, and return the fit."""
    for message in fit.problems:
        warnings.warn(message, stacklevel=4)
    return fit
