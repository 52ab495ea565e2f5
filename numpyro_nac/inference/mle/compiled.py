"""The compiled likelihood that a fit keeps, so that it can be profiled later."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable


class StoredProgram:
    """A compiled program that is kept as bytes, and loaded only while it is in use.

    A loaded program takes hundreds of the process's memory maps. A simulation study that kept a few
    hundred fits with their programs loaded would run out of those, and crash.

    Args:
        program: The compiled program.
        *example: Inputs with which to check that the stored copy runs.
    """

    def __init__(self, program: jax.stages.Compiled, *example: np.ndarray) -> None:
        self._loaded: jax.stages.Compiled | None = None
        self._devices = program.runtime_executable().local_devices()  # type: ignore[union-attr]
        try:
            self._stored: Any = serialize_executable.serialize(program)
            jax.block_until_ready(self(*example))
        except Exception:
            # JAX cannot store a program that calls back into Python. One that came from its disk
            # cache is stored incompletely, which only a run reveals. Those programs stay loaded.
            self._stored, self._loaded = None, program
        self.unload()

    def __call__(self, *args: np.ndarray) -> Any:
        """Run the program in float64, loading it first if need be."""
        if self._loaded is None:
            content, in_tree, out_tree = self._stored
            self._loaded = serialize_executable.deserialize_and_load(
                content, in_tree, out_tree, self._devices[0].client, self._devices
            )
        with jax.enable_x64(True):  # as when it was compiled
            return self._loaded(*args)

    def unload(self) -> None:
        """Release the loaded program, unless it could not be stored."""
        if self._stored:
            self._loaded = None


@dataclass(frozen=True)
class CompiledLikelihood:
    """The programs that the search compiled, without the Python model that they came from.

    They have their own copy of the data, so the user may change or free the model's arguments. The
    methods take the unconstrained vector of the parameters.

    Attributes:
        loss_program: Gives minus the log-likelihood and its gradient.
        loss_takes_step: Whether that is the Hessian's program, which gives those as its first
            result and also takes a step.
        values_program: Gives the sites' values and their derivatives along a step.
        is_used: Which entries of the programs' input are parameters. The others are the values that
            ``obs_mask`` adds.
    """

    loss_program: StoredProgram
    loss_takes_step: bool
    values_program: StoredProgram
    is_used: np.ndarray

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Enclose a computation that evaluates the likelihood, and unload the programs after it."""
        try:
            with np.errstate(all="ignore"):  # a probe may overflow, and is then rejected
                yield
        finally:
            self.loss_program.unload()
            self.values_program.unload()

    def loss_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Return minus the log-likelihood and its gradient; or inf and zeros if not finite."""
        full, program = self._padded(x), self.loss_program
        loss, gradient = program(full, 0 * full)[0] if self.loss_takes_step else program(full)
        return finite_or_inf(float(loss), np.asarray(gradient)[self.is_used])

    def values_and_slopes(
        self, names: list[str], x: np.ndarray, step: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return these sites' entries as one vector, and their derivatives along ``step``."""
        found = self.values_program(self._padded(x), self._padded(step))[:2]
        values, slopes = (np.concatenate([np.asarray(y[n]).ravel() for n in names]) for y in found)
        return values, slopes

    def _padded(self, x: np.ndarray) -> np.ndarray:
        """Return the programs' input for a vector of parameters, with 0 in the unused entries."""
        full = np.zeros(len(self.is_used))
        full[self.is_used] = x
        return full


def finite_or_inf(loss: float, gradient: np.ndarray) -> tuple[float, np.ndarray]:
    """Return a loss and its gradient; or inf and zeros, which a search rejects, if not finite."""
    if math.isfinite(loss) and np.isfinite(gradient).all():
        return loss, gradient
    return math.inf, np.zeros_like(gradient)
