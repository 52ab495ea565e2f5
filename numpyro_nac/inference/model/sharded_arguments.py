"""Pass a model's sharded data to compiled programs as inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from numpyro_nac.inference.model.argument_arrays import map_arrays
from numpyro_nac.inference.model.replay import Program


class ShardedArguments:
    """A model's arguments, with the arrays that lie on a device mesh set apart from the others.

    A compiled program must take those arrays as inputs, because other processes may hold parts of
    them. All other data are built into the program, where the distributions can check them.

    Attributes:
        arrays: The arrays that lie on a mesh.
        mesh: Their mesh, or None if there are none.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._given, found = (args, dict(kwargs)), list[Any]()
        map_arrays(found.append, self._given)  # type: ignore[arg-type]
        self.arrays = list(filter(_is_on_mesh, found))
        self.mesh = self.arrays[0].sharding.mesh if self.arrays else None

    def put_into(self, program: Program, arrays: list[jax.Array]) -> Program:
        """Return the program with these traced arrays in place of the sharded ones."""
        traced = iter(arrays)
        args, kwargs = map_arrays(lambda x: next(traced) if _is_on_mesh(x) else x, self._given)
        return replace(program, args=args, kwargs=kwargs)

    def on_device(self, array: np.ndarray) -> jax.Array:
        """Copy an input to every device now, so that it is not copied at each call of a program."""
        if self.mesh is None:
            return jax.device_put(array)
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        return jax.make_array_from_callback(array.shape, everywhere, array.__getitem__)

    def replicated(self, results: Any) -> Any:
        """Give every device a copy of a program's results, so that each process can read them."""
        if self.mesh is None:
            return results
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        if self.mesh.explicit_axes:
            return jax.reshard(results, everywhere)
        return jax.lax.with_sharding_constraint(results, everywhere)


def _is_on_mesh(array: object) -> bool:
    return isinstance(array, jax.Array) and isinstance(array.sharding, NamedSharding)
