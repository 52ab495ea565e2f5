"""A model's potential and its gradient, on a minibatch or on all rows, from one compiled program.

On a minibatch of B rows out of N, NumPyro gives the potential as the prior's term plus N / B times
the rows' terms. The mean of that over batches which cover every row once is the full potential.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_nac.inference.density import PosteriorDensity
from numpyro_nac.inference.mode import Loss
from numpyro_nac.inference.workers import Workers
from numpyro_nac.jax_utils.eager import jit_for

_USUAL_GRADIENTS = 500  # on all rows, in a whole fit; this decides how hard XLA should optimise
_BATCHES_A_TASK = 8


class BatchedPotential:
    """The compiled potential of a model that has at most one plate that subsamples.

    Attributes:
        num_rows: The size of that plate, or 1 if there is none.
        batch_size: Its ``subsample_size``, or 1 if there is none.
    """

    def __init__(self, density: PosteriorDensity, workers: Workers) -> None:
        self._arrays, self._workers = density.sharded.arrays, workers
        self.num_rows, self.batch_size = next(iter(density.minibatch_plates.values()), (1, 1))

        def evaluate(point: jax.Array, rows: jax.Array, arrays: list[jax.Array]) -> jax.Array:
            batch = rows if density.minibatch_plates else None
            found = jax.value_and_grad(density.potential)(point, arrays, batch)
            return density.sharded.replicated(jnp.hstack(found))

        program = jit_for(density.cells * _USUAL_GRADIENTS, evaluate)
        example = density.guess, np.arange(self.batch_size), self._arrays
        try:
            self._program = workers.compile(program, *example)
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                "The model indexes a NumPy array by its minibatch, which only JAX can do. Inside "
                "the plate, slice the data with numpyro.subsample(data, event_dim=...)."
            ) from error

    def on_rows(self, rows: np.ndarray) -> Loss:
        """Return the potential and its gradient as these rows estimate them; exactly, if all do."""
        # The last batch is filled up with the first row, and a batch of that row alone takes its
        # part out again.
        extra = -len(rows) % self.batch_size
        batches = np.r_[rows, np.full(extra, rows[0])].reshape(-1, self.batch_size)
        filler = np.full(self.batch_size, rows[0])
        tasks = np.array_split(batches, math.ceil(len(batches) / _BATCHES_A_TASK))

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            sums = self._workers.map(
                lambda own: np.sum([self._run(point, x) for x in own], 0), tasks
            )
            total = np.sum(sums, axis=0)
            if extra:
                total -= extra / self.batch_size * self._run(point, filler)
            total *= self.batch_size / len(rows)
            return (total[0], total[1:]) if np.isfinite(total).all() else (math.inf, 0 * point)

        return loss

    def gradient_estimate(
        self,
        point: np.ndarray,
        anchor: np.ndarray,
        anchor_gradient: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return an unbiased estimate of the full gradient at a point, from one random minibatch.

        The batch gives only the change in the gradient from a nearby ``anchor``, whose full
        gradient is known. That change is far less noisy than the batch's gradient itself.
        """
        rows = rng.choice(self.num_rows, self.batch_size, replace=False)
        gradient = self._run(point, rows)[1:]
        if self.batch_size == self.num_rows:
            return gradient
        return gradient - self._run(anchor, rows)[1:] + anchor_gradient

    def _run(self, point: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return one batch's potential followed by its gradient; all NaN if it is not finite."""
        self._workers.advance(0)
        found = np.array(self._program(point, rows, self._arrays))
        return found if np.isfinite(found[0]) else np.full_like(found, np.nan)
