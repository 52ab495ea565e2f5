"""Fit any guide by NumPyro's ``SVI``, with a learning rate that falls until it has settled."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIState

from numpyro_nac.inference.density import as_key, log_joint, new_seeds, stack_results
from numpyro_nac.inference.fitting import Fitting
from numpyro_nac.inference.model.bad_start import explain_bad_start
from numpyro_nac.inference.model.replay import Arrays, OneKey, Site, is_latent
from numpyro_nac.inference.svi.importance import Approximation, count_weights
from numpyro_nac.inference.svi.rounds import change_between, round_lengths
from numpyro_nac.jax_utils.eager import jit_for

MOST_STEPS = 100_000
_FIRST_ROUND, _FIRST_RATE = 500, 0.05
_DRAWS_TO_COMPARE = 200
# The learning rates of a round add up to about 17, which is how far Adam moves a parameter whose
# gradient keeps its sign. One that moves by more than this is therefore still on its way.
_LARGEST_MOVE = 0.5
_LOG_WEIGHT = "log weight"


def fit_given_guide(
    fitting: Fitting, guide: Callable[..., Any], num_samples: int, max_steps: int
) -> Approximation:
    """Fit a guide, draw from it, and weight some further draws by the true posterior."""
    density, workers, rng = fitting.density, fitting.workers, fitting.rng
    arrays, draw = density.sharded.arrays, jit_for(0, _drawing(fitting, guide, with_weight=False))
    params, has_settled = _optimise(fitting, guide, draw, max_steps)

    count = count_weights(density.cells)
    seeds = new_seeds(rng, count)
    weigh = jit_for(count * density.cells, _drawing(fitting, guide, with_weight=True))
    weigh = workers.compile(weigh, seeds[0], params, arrays)
    workers.announce("Checking the guide", "draws", count)

    def log_weight(seed: np.ndarray) -> float:
        workers.advance()
        return float(weigh(seed, params, arrays)[_LOG_WEIGHT])

    log_weights = np.array(workers.map(log_weight, seeds))
    lost = seeds[~np.isfinite(log_weights)]
    fault = _fault(fitting, draw, lost[0], params) if len(lost) else None
    weighted = stack_results(draw, seeds, params, arrays)
    rows = np.concatenate([weighted[name].reshape(count, -1) for name in density.slices], axis=1)
    draws = stack_results(draw, new_seeds(rng, num_samples), params, arrays)
    draws = {name: draws[name] for name in density.stored_sites}
    return Approximation(draws, params, has_settled, log_weights, rows, fault)


def _optimise(
    fitting: Fitting, guide: Callable[..., Any], draw: Callable[..., Any], max_steps: int
) -> tuple[Arrays, bool]:
    """Return the fitted parameters of the guide and of the model, and whether they settled."""
    density, workers, sharded = fitting.density, fitting.workers, fitting.density.sharded
    # Adam's short memory of squared gradients lets it forget the huge ones of a distant start.
    adam = numpyro.optim.Adam(lambda step: _FIRST_RATE / (1 + step / _FIRST_ROUND), b2=0.99)
    svi = SVI(OneKey(density.program.fn), guide, adam, Trace_ELBO())
    workers.announce("Starting the guide")
    try:
        key = as_key(new_seeds(fitting.rng))
        state = svi.init(key, *density.program.args, **density.program.kwargs)
    except RuntimeError as error:  # An automatic guide found no finite density.
        raise ValueError(f"The guide has no start. {fitting.fault_at(density.guess)}") from error

    @jax.jit
    def update(state: SVIState, total: Any, arrays: list[jax.Array]) -> tuple[SVIState, Any, Any]:
        program = sharded.put_into(density.program, arrays)
        state, loss = svi.stable_update(state, *program.args, **program.kwargs)
        return state, jax.tree.map(jnp.add, total, adam.get_params(state.optim_state)), loss

    seeds = new_seeds(fitting.rng, _DRAWS_TO_COMPARE)

    def moments(free: Any) -> tuple[Arrays, dict[str, tuple[np.ndarray, np.ndarray]]]:
        params = jax.device_get({**svi.constrain_fn(free), **(state.mutable_state or {})})
        drawn = stack_results(draw, seeds, params, sharded.arrays)
        latent = {name: drawn[name] for name in density.slices if drawn[name].size}
        return params, {name: (x.mean(axis=0), x.std(axis=0)) for name, x in latent.items()}

    zeros = jax.tree.map(lambda x: np.zeros(x.shape), adam.get_params(state.optim_state))
    free = adam.get_params(state.optim_state)
    params, before = moments(free)
    _refuse_point_guide(before)
    workers.announce("Compiling, and fitting the guide", "steps")
    for length in round_lengths(_FIRST_ROUND, max_steps):
        total, has_moved = zeros, False
        for index in range(length):
            total = zeros if index == length // 2 else total
            state, total, loss = update(state, total, sharded.arrays)
            has_moved |= math.isfinite(loss)
            workers.advance()
        if not has_moved:
            fault = _fault(fitting, draw, seeds[0], params)
            raise ValueError(f"No draw from the guide has a finite posterior density. {fault}")
        kept = length - length // 2
        earlier, free = free, jax.tree.map(lambda x, kept=kept: np.asarray(x) / kept, total)
        moves = jax.tree.leaves(jax.tree.map(np.subtract, free, earlier))
        has_arrived = all(np.all(np.abs(move) < _LARGEST_MOVE) for move in moves)
        params, after = moments(free)
        # Among thousands of entries, one for each row, a few will always be noisy.
        changes = [np.nanquantile(change_between(*before[n], *after[n]), 0.95) for n in after]
        if has_arrived and max(changes) < 1 and length >= _FIRST_ROUND:
            return params, True
        before = after
    return params, False


def _drawing(fitting: Fitting, guide: Callable[..., Any], with_weight: bool) -> Callable[..., Any]:
    """Return a function that gives one draw's sites on all rows, or else its log weight."""
    density = fitting.density

    def draw(seed: jax.Array, params: Mapping[str, Any], arrays: list[jax.Array]) -> Any:
        model = replace(density.sharded.put_into(density.program, arrays), params=params)
        guided = replace(model, fn=guide, has_one_key=False).trace(lambda site: None, as_key(seed))

        def from_guide(site: Site) -> jax.Array | None:
            if site["name"] not in density.slices:
                return None
            if site["name"] not in guided or not is_latent(guided[site["name"]]):
                raise ValueError(f"The guide does not sample the latent site {site['name']!r}.")
            return guided[site["name"]]["value"]

        sites = model.trace(from_guide)
        if with_weight:
            found = {_LOG_WEIGHT: log_joint(sites) - log_joint(guided)}
        else:
            found = {name: jnp.asarray(sites[name]["value"]) for name in density.stored_sites}
        return density.sharded.replicated(found)

    return draw


def _fault(fitting: Fitting, draw: Callable[..., Any], seed: np.ndarray, params: Arrays) -> str:
    """Say which cell or parameter keeps the density from being finite at one draw of the guide."""
    density = fitting.density
    sites = jax.device_get(draw(seed, params, density.sharded.arrays))
    values = {name: sites[name] for name in density.slices}
    return explain_bad_start(replace(density.program, params=params), values)


def _refuse_point_guide(moments: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> None:
    """Raise an error if the guide has no spread in some site, given each one's mean and sd."""
    for name, (mean, sd) in moments.items():
        if np.all(sd <= 1e-12 * np.abs(mean)):
            raise ValueError(
                f"The guide gives site {name!r} the same value at every draw, as AutoDelta and "
                "AutoLaplaceApproximation do, so it is no posterior. Leave guide out, or pass one "
                "with a spread, such as AutoNormal."
            )
