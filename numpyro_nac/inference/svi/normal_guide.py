"""The default guide: a normal distribution with full covariance, on the unconstrained scale.

It starts as the normal approximation at the mode, and is fitted in rounds of growing length. Each
round works in the coordinates that whiten the guide so far, so one learning rate suits any model.
In those coordinates the log posterior is a standard normal's plus a remainder. The ELBO treats the
standard normal exactly, so only the remainder adds noise, and it vanishes for a normal posterior.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import TraceMeanField_ELBO

from numpyro_nac.inference.density import as_key, new_seeds
from numpyro_nac.inference.fitting import Fitting
from numpyro_nac.inference.laplace import find_laplace, is_usable
from numpyro_nac.inference.mode import Loss, descend
from numpyro_nac.inference.svi.importance import Approximation, count_weights
from numpyro_nac.inference.svi.minibatches import BatchedPotential
from numpyro_nac.inference.svi.rounds import change_between, round_lengths
from numpyro_nac.jax_utils.eager import jit_for

MOST_STEPS = 20_000
_PARTICLES = 4  # draws from the guide in each step
_FIRST_ROUND = 32
_FIRST_RATE, _LAST_RATE = 0.08, 0.01
_LARGEST_SLOPE = 30.0  # A rare draw past the steep side of a posterior would stall Adam for long.
_ROWS_A_PARAMETER = 50  # in the subset of the rows on which the mode is found first


def fit_normal_guide(fitting: Fitting, num_samples: int, max_steps: int) -> Approximation:
    """Fit the default guide, draw from it, and weight some further draws by the true posterior."""
    density, workers, rng = fitting.density, fitting.workers, fitting.rng
    potential = BatchedPotential(density, workers)
    loss = potential.on_rows(np.arange(potential.num_rows))
    optimiser = _Optimiser(fitting, potential)
    workers.announce("Finding the mode")
    centre, factor = _first_guide(fitting, potential, loss)

    workers.announce("Fitting the guide", "steps")
    rate, change = _FIRST_RATE, math.inf
    for index, length in enumerate(round_lengths(_FIRST_ROUND, max_steps)):
        new_centre, new_factor = optimiser.run(centre, factor, loss(centre)[1], length, rate)
        sds = np.linalg.norm(factor, axis=1), np.linalg.norm(new_factor, axis=1)
        change = change_between(centre, sds[0], new_centre, sds[1]).max()
        if length < _FIRST_ROUND:
            change = math.inf  # So few steps could not have moved the guide far.
        # If the first round confirms the curvature, that is the more precise of the two estimates.
        centre, factor = new_centre, (factor if index == 0 and change < 1 else new_factor)
        if change < 1:
            break
        rate = _FIRST_RATE if change > 10 else max(rate / 1.5, _LAST_RATE)

    noise = rng.standard_normal((count_weights(density.cells), len(centre)))
    points = centre + noise @ factor.T
    workers.announce("Checking the guide", "draws", len(points))

    def potential_at(point: np.ndarray) -> float:
        workers.advance()
        return loss(point)[0]

    log_weights = np.sum(noise**2, axis=1) / 2 - workers.map(potential_at, points)
    lost = points[~np.isfinite(log_weights)]
    fault = fitting.fault_at(lost[0]) if len(lost) else None
    draws = density.sites_at(centre + rng.standard_normal((num_samples, len(centre))) @ factor.T)
    return Approximation(draws, {}, change < 1, log_weights, points, fault)


def _first_guide(
    fitting: Fitting, potential: BatchedPotential, loss: Loss
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the factor of the normal approximation at the posterior's mode.

    If the mass is not near a mode, they are those of a narrow normal distribution at the start.
    """
    density, workers = fitting.density, fitting.workers
    factor = np.diag(density.spread)
    size = max(potential.batch_size, _ROWS_A_PARAMETER * len(factor))
    start = point = fitting.finite_start(loss)
    if 4 * size < potential.num_rows:
        subset = potential.on_rows(fitting.rng.choice(potential.num_rows, size, replace=False))
        first = find_laplace(subset, start, factor, workers)
        if first.is_mode and loss(first.centre)[0] < math.inf:
            point, _ = descend(loss, first.centre, first.factor.T, 50, 1e-2)
            factor = first.factor
    laplace = find_laplace(loss, point, factor, workers)
    if is_usable(laplace, loss, density.prior_points, fitting.rng):
        return laplace.centre, laplace.factor
    return start, np.diag(density.spread) / 5


def _model(slope: jax.Array) -> None:
    """Stand for the whitened posterior near one draw, given the gradient of its remainder there."""
    standard = dist.MultivariateNormal(jnp.zeros_like(slope), scale_tril=jnp.eye(len(slope)))
    numpyro.factor("remainder", -slope @ numpyro.sample("z", standard))


def _guide(slope: jax.Array) -> jax.Array:
    """Draw from the guide in whitened coordinates."""
    scale_tril = _lower_triangle(numpyro.param("scale"), jnp)
    return numpyro.sample("z", dist.MultivariateNormal(numpyro.param("loc"), scale_tril=scale_tril))


def _lower_triangle(scale: Any, xp: Any) -> Any:
    """Turn a free matrix into a Cholesky factor, with NumPy or with JAX. Zeros give the identity.

    Adam moves every entry about equally far, so the many below the diagonal are scaled down.
    """
    return xp.tril(scale, -1) / math.sqrt(len(scale)) + xp.diag(xp.exp(xp.diag(scale)))


class _Optimiser:
    """Runs Adam on the ELBO.

    The likelihood's gradient is computed outside the ELBO's program, between drawing the particles
    and updating the guide. So the likelihood is compiled only once, and threads can divide the
    particles among them.
    """

    def __init__(self, fitting: Fitting, potential: BatchedPotential) -> None:
        self._fitting, self._potential = fitting, potential
        size = len(fitting.density.guess)
        self._zeros = {"loc": np.zeros(size), "scale": np.zeros((size, size))}

        def adam(rate: Any) -> Any:
            return numpyro.optim.ClippedAdam(rate, b1=0.8, b2=0.98, clip_norm=_LARGEST_SLOPE)

        def draw(params: dict[str, jax.Array], seeds: jax.Array) -> jax.Array:
            guide = handlers.substitute(_guide, params)
            return jax.vmap(lambda seed: handlers.seed(guide, as_key(seed))(None))(seeds)

        def update(state: Any, rate: jax.Array, seeds: jax.Array, slopes: jax.Array) -> Any:
            def negative_elbo(params: dict[str, jax.Array]) -> jax.Array:
                def of_particle(seed: jax.Array, slope: jax.Array) -> jax.Array:
                    guide = handlers.seed(_guide, as_key(seed))  # so it repeats the same draw
                    return TraceMeanField_ELBO().loss(as_key(seed), params, _model, guide, slope)

                return jax.vmap(of_particle)(seeds, slopes).mean()

            state = adam(rate).update(jax.grad(negative_elbo)(adam(rate).get_params(state)), state)
            return state, adam(rate).get_params(state)

        self._first_state = jit_for(0, adam(1.0).init)(self._zeros)
        self._draw, self._update = jit_for(size**2 * 100, draw), jit_for(size**2 * 100, update)

    def run(
        self, centre: np.ndarray, factor: np.ndarray, gradient: np.ndarray, length: int, rate: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run one round from this guide, and return its mean centre and factor over the last half.

        ``gradient`` is the full potential's at ``centre``.
        """
        workers, rng = self._fitting.workers, self._fitting.rng
        rngs, state, params = rng.spawn(_PARTICLES), self._first_state, self._zeros
        mean = {name: np.zeros_like(x) for name, x in params.items()}

        def remainder_slope(task: tuple[np.ndarray, np.random.Generator]) -> np.ndarray:
            z, own_rng = task
            point = centre + factor @ z
            found = self._potential.gradient_estimate(point, centre, gradient, own_rng)
            # A particle with no density teaches nothing. The final check reports any such region.
            return found @ factor - z if np.isfinite(found).all() else np.zeros_like(z)

        for step in range(length):
            seeds = new_seeds(rng, _PARTICLES)
            particles = np.asarray(self._draw(params, seeds))
            slopes = np.array(workers.map(remainder_slope, zip(particles, rngs, strict=True)))
            state, params = self._update(state, np.float64(rate), seeds, slopes)
            params = jax.device_get(params)
            if step >= length // 2:
                for name, value in params.items():
                    mean[name] += value / (length - length // 2)
            workers.advance()
        return centre + factor @ mean["loc"], factor @ _lower_triangle(mean["scale"], np)
