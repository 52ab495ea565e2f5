"""Run a distribution's method on arrays whose types say how they are spread over a device mesh.

JAX has two such types: the shardings of *explicit* mesh axes, which ``jax.make_mesh`` gives, and
the axes along which a value varies inside ``shard_map``. Under either, every loop and gather in the
package would have to declare its own. So they are taken off the arguments at the boundary, and put
back on the result. ``shard_map_types`` does that for the second kind.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from numpyro_nac.jax_utils.concrete import is_concrete
from numpyro_nac.jax_utils.shard_map_types import call_as_invariant, varying_axes


def call(function: Callable[..., Array], row_dims: int, *arguments: Any) -> Array:
    """Return ``function(*arguments)``, however the arguments are spread over devices.

    The arguments may be distributions or pytrees. The result has the data's rows on its first
    ``row_dims`` axes, and under an explicit mesh those are split as the arguments' rows are.
    """
    return _with_auto_axes(lambda *own: _without_varying_axes(function, own), row_dims, arguments)


def _with_auto_axes(function: Callable[..., Array], row_dims: int, arguments: tuple) -> Array:
    """Return ``function(*arguments)``, computed with the mesh's explicit axes made automatic.

    XLA then chooses every intermediate sharding, and only the result gets an explicit one. If no
    explicit mesh is active, concrete arrays that carry one are converted to NumPy.
    """
    arrays, mesh = _find(arguments, lambda x: True), jax.sharding.get_abstract_mesh()
    typed = [x for x in arrays if jax.typeof(x).sharding.mesh.explicit_axes]
    if mesh.empty and not is_concrete(typed):
        mesh = jax.typeof(typed[0]).sharding.mesh
    if not mesh.explicit_axes:
        return function(*_replace(arguments, typed, list(map(np.asarray, typed))))
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(auto):
        # What is concrete must stay so under jit, to be checked and counted.
        untyped = [np.asarray(x) if is_concrete(x) else _untyped(x) for x in arrays]
        run: Callable[..., Array] = partial(function, *_replace(arguments, arrays, untyped))
        hidden: list[Array] = []
        if not is_concrete(arrays):  # a user's formula may close over more
            run, hidden = jax.closure_convert(run)
        result = run(*map(_untyped, hidden))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.reshard(result, NamedSharding(mesh, _row_spec(arrays, result.shape[:row_dims])))


def _untyped(array: Array) -> Array:
    """Drop the explicit sharding from an array's type, while the mesh's axes are automatic.

    On such axes an empty spec asks for nothing, so no data move.
    """
    return jax.reshard(array, PartitionSpec())


def _row_spec(arrays: list[Array], rows: tuple[int, ...]) -> PartitionSpec:
    """Choose a sharding for a result's leading axes, whose lengths are ``rows``.

    Each is split as an axis of the same length is in one of the input ``arrays``. A wrong match
    could move data, but changes no value.
    """
    spec: list[Any] = [None] * len(rows)
    used: set[str] = set()
    for typed in map(jax.typeof, arrays):
        for size, part in zip(typed.shape, typed.sharding.spec, strict=False):
            names = {part} if isinstance(part, str) else set(part or ())
            free = [i for i, length in enumerate(rows) if length == size and spec[i] is None]
            if names and free and not names & used:
                spec[free[-1]], used = part, used | names
    return PartitionSpec(*spec)


def _without_varying_axes(function: Callable[..., Array], arguments: tuple) -> Array:
    """Return ``function(*arguments)``, hiding from it which arrays vary inside ``shard_map``."""
    is_inside = bool(jax.sharding.get_abstract_mesh().manual_axes)
    arrays = _find(arguments, lambda x: bool(varying_axes(x))) if is_inside else []
    if not arrays:
        return function(*arguments)
    return call_as_invariant(lambda *own: function(*_replace(arguments, arrays, list(own))), arrays)


def _find(tree: object, is_wanted: Callable[[Array], bool]) -> list[Array]:
    """Return the distinct JAX arrays inside a pytree or distribution that satisfy ``is_wanted``."""
    found: dict[int, Array] = {}
    _map_arrays(lambda x: found.setdefault(id(x), x) if is_wanted(x) else x, tree)
    return list(found.values())


def _replace(tree: Any, old: list[Array], new: list[Any]) -> Any:
    """Return a pytree or distribution with the arrays in ``old`` replaced by those in ``new``."""
    by_id = dict(zip(map(id, old), new, strict=True))
    return _map_arrays(lambda x: by_id.get(id(x), x), tree) if old else tree


def _map_arrays(function: Callable[[Array], Any], tree: Any, outer: tuple[int, ...] = ()) -> Any:
    """Apply ``function`` to every JAX array inside a pytree or a NumPyro object, and rebuild it.

    ``jax.tree.map`` would lose the attributes that a user's margin has not declared, so such
    objects are copied attribute by attribute. Parts that do not change are kept as the same
    objects. ``outer`` has the ids of the enclosing objects, to stop at a cycle.
    """
    if isinstance(tree, Array):
        return function(tree)
    if id(tree) in outer or isinstance(tree, str | int | float | np.ndarray):
        return tree
    is_object = isinstance(tree, Distribution | Transform | Constraint)
    named = vars(tree) if is_object else tree if type(tree) is dict else None
    if named is None:
        parts, structure = jax.tree.flatten(tree, is_leaf=lambda part: part is not tree)
    else:
        parts = list(named.values())
    mapped = [_map_arrays(function, part, (*outer, id(tree))) for part in parts]
    if all(new is old for new, old in zip(mapped, parts, strict=True)):
        return tree
    if named is None:
        return jax.tree.unflatten(structure, mapped)
    changed = copy.copy(tree)
    (vars(changed) if is_object else changed).update(zip(named, mapped, strict=True))
    return changed
