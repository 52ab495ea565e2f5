"""One transition of NumPyro's NUTS kernel, compiled once for the whole fit.

Compiling the likelihood is most of a small fit's wait. So this one program serves every chain, the
warm-up, and even the search for the mode. Python calls it once for each draw, which lets Ctrl-C
through, and avoids the memory that JAX leaks inside a long compiled loop.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from numpyro_nac.inference.density import PosteriorDensity, as_key, new_seeds
from numpyro_nac.inference.laplace import MOST_DENSE_PARAMETERS
from numpyro_nac.inference.workers import Workers
from numpyro_nac.jax_utils.eager import jit_for

# A trajectory has at most 2^depth - 1 steps. While the metric is still poor, a long one would cost
# more than it teaches.
_SHORT_DEPTH, _FULL_DEPTH = 6, 10
_USUAL_STEPS = 7  # in a trajectory; the total work decides how hard XLA should optimise
_NO_DENSITY = 1e300  # a potential from which the kernel accepts any point that it can compute


class State(NamedTuple):
    """A chain's point, with the potential and its gradient there."""

    point: np.ndarray
    potential: float
    gradient: np.ndarray


class Statistics(NamedTuple):
    """What one transition reports, under ArviZ's names."""

    acceptance_rate: float
    diverging: float
    n_steps: float
    energy: float


class MassMatrix(NamedTuple):
    """A metric in the two forms that NumPyro's kernel reads, kept on the device."""

    inverse: jax.Array
    root: jax.Array


class Transition:
    """The compiled NUTS kernel of one model. Any thread may call it.

    Attributes:
        is_dense: Whether its metric is a full matrix, or else a diagonal.
    """

    def __init__(self, density: PosteriorDensity, num_draws: int, workers: Workers) -> None:
        size = len(density.guess)
        self.is_dense = size <= MOST_DENSE_PARAMETERS
        self._sharded = density.sharded
        zeros = self._sharded.on_device(np.zeros((size, size) if self.is_dense else size))
        self._immobile = MassMatrix(zeros, zeros)

        def step(
            numbers: jax.Array, seed: jax.Array, mass: MassMatrix, arrays: list[jax.Array]
        ) -> jax.Array:
            point, gradient, (potential, step_size, is_full_depth) = jnp.split(
                numbers, [size, 2 * size]
            )
            start, advance = hmc(lambda point: density.potential(point, arrays))
            state = start(
                ParamInfo(point, potential, gradient),
                num_warmup=1,  # The kernel takes its first depth in step 0, and its second after.
                max_tree_depth=(_SHORT_DEPTH, _FULL_DEPTH),
                adapt_step_size=False,
                adapt_mass_matrix=False,
                dense_mass=self.is_dense,
                rng_key=as_key(seed),
            )
            tuning = state.adapt_state._replace(
                step_size=step_size, inverse_mass_matrix=mass.inverse, mass_matrix_sqrt=mass.root
            )
            end = advance(
                state._replace(
                    i=is_full_depth.astype(int), adapt_state=tuning, rng_key=as_key(seed)
                )
            )
            reported = end.accept_prob, end.diverging, end.num_steps, end.energy
            results = jnp.hstack([end.z, end.z_grad, end.potential_energy, *reported])
            return self._sharded.replicated(results)

        example = np.zeros(2 * size + 3), np.zeros(2, np.uint32), self._immobile
        program = jit_for(density.cells * num_draws * _USUAL_STEPS, step)
        self._program = workers.compile(program, *example, self._sharded.arrays)
        self._workers = workers

    def mass_matrix(self, factor: np.ndarray) -> MassMatrix:
        """Prepare a metric for the kernel, from a square root of its inverse mass matrix."""
        if self.is_dense:
            forms = factor @ factor.T, np.linalg.inv(factor).T
        else:
            forms = factor**2, 1 / factor
        return MassMatrix(*map(self._sharded.on_device, forms))

    def __call__(
        self,
        state: State,
        step_size: float,
        mass: MassMatrix,
        rng: np.random.Generator,
        is_full_depth: bool = True,
    ) -> tuple[State, Statistics]:
        """Return the chain's next state, and the statistics of the trajectory that led there."""
        return self._run(state, step_size, is_full_depth, new_seeds(rng), mass)

    def loss(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the potential and its gradient, or inf and zeros if either is not finite.

        A particle of infinite mass does not move. So the kernel evaluates this same point once,
        finds that the trajectory has ended, and accepts the point with its true potential.
        """
        claimed = State(point, _NO_DENSITY, np.zeros_like(point))
        found, _ = self._run(claimed, 1.0, False, np.zeros(2, np.uint32), self._immobile)
        if abs(found.potential) < _NO_DENSITY and np.isfinite(found.gradient).all():
            return found.potential, found.gradient
        return math.inf, claimed.gradient

    def _run(
        self,
        state: State,
        step_size: float,
        is_full_depth: bool,
        seed: np.ndarray,
        mass: MassMatrix,
    ) -> tuple[State, Statistics]:
        # Each array that crosses to the device costs time, so the numbers travel as one vector.
        scalars, size = (state.potential, step_size, is_full_depth), len(state.point)
        numbers = np.concatenate([state.point, state.gradient, scalars])
        results = np.array(self._program(numbers, seed, mass, self._sharded.arrays))
        potential, *reported = results[2 * size :].tolist()
        self._workers.advance()
        return State(results[:size], potential, results[size : 2 * size]), Statistics(*reported)
