"""Run a method on arrays whose types say how they are spread over a mesh.

JAX has two such types: the shardings of explicit axes, which ``jax.make_mesh`` gives, and the axes
along which a value varies inside ``shard_map``. Under either, every loop and gather would have to
declare its own. So they are taken off at the boundary, and put back on the result.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType, ManualAxisType, NamedSharding, PartitionSpec
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from numpyro_nac.jax_utils.concrete import is_concrete


def call(function: Callable[..., Array], row_dims: int, *arguments: Any) -> Array:
    """``function(*arguments)``, whose result has the rows on its first ``row_dims`` axes."""
    return _with_auto_axes(lambda *own: _as_if_invariant(function, own), row_dims, arguments)


def _with_auto_axes(function: Callable[..., Array], row_dims: int, arguments: tuple) -> Array:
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
        return jax.reshard(result, NamedSharding(mesh, _like(arrays, result.shape[:row_dims])))


def _untyped(array: Array) -> Array:
    """On automatic axes an empty spec asks for nothing, so no data move."""
    return jax.reshard(array, PartitionSpec())


def _like(arrays: list[Array], rows: tuple[int, ...]) -> PartitionSpec:
    """Split the rows' axes as the arrays' axes of the same length are. It changes no value."""
    spec: list[Any] = [None] * len(rows)
    used: set[str] = set()
    for typed in map(jax.typeof, arrays):
        for size, part in zip(typed.shape, typed.sharding.spec, strict=False):
            names = {part} if isinstance(part, str) else set(part or ())
            free = [i for i, length in enumerate(rows) if length == size and spec[i] is None]
            if names and free and not names & used:
                spec[free[-1]], used = part, used | names
    return PartitionSpec(*spec)


def _as_if_invariant(function: Callable[..., Array], arguments: tuple) -> Array:
    """Inside ``shard_map``, each device computes its own part with no communication."""
    is_inside = bool(jax.sharding.get_abstract_mesh().manual_axes)
    arrays = _find(arguments, lambda x: bool(_varying(x))) if is_inside else []
    if not arrays:
        return function(*arguments)
    axes = frozenset().union(*map(_varying, arrays))

    def of_arrays(*own: Array) -> Array:
        result = function(*_replace(arguments, arrays, list(own)))
        if _varying(result):
            raise NotImplementedError(
                "Inside shard_map, a generator or a margin closes over a value that differs "
                "between devices. Make it a parameter, or pass check_vma=False to shard_map."
            )
        return result

    def forget(values: Iterable[Array]) -> list[Array]:
        return [_retype.bind(x, varying=frozenset()) for x in values]

    @jax.jit
    def run(*own: Array) -> Array:
        converted, shared = jax.closure_convert(of_arrays, *forget(own))
        # A residual would leave shard_map under its false type, as if all devices had the same.
        untyped = jax.checkpoint(lambda *x: _retype.bind(converted(*forget(x)), varying=axes))
        # It is this cast whose transpose sums a shared parameter's gradient over the devices.
        return untyped(
            *(lax.pcast(x, tuple(axes - _varying(x)), to="varying") for x in (*own, *shared))
        )

    return run(*arrays)


def _varying(array: Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


# The identity, with another set of axes along which its result is said to vary.
_retype = Primitive("retype")
_retype.def_abstract_eval(
    lambda x, *, varying: x.update(manual_axis_type=ManualAxisType(varying=varying))
)
ad.deflinear2(
    _retype, lambda change, x, **_: [_retype.bind(change, varying=x.aval.manual_axis_type.varying)]
)
batching.defvectorized(_retype)
mlir.register_lowering(_retype, lambda _, x, **__: [x])


def _find(tree: object, is_wanted: Callable[[Array], bool]) -> list[Array]:
    found: dict[int, Array] = {}
    _map_arrays(lambda x: found.setdefault(id(x), x) if is_wanted(x) else x, tree)
    return list(found.values())


def _replace(tree: Any, old: list[Array], new: list[Any]) -> Any:
    by_id = dict(zip(map(id, old), new, strict=True))
    return _map_arrays(lambda x: by_id.get(id(x), x), tree) if old else tree


def _map_arrays(function: Callable[[Array], Any], tree: Any, outer: tuple[int, ...] = ()) -> Any:
    """Like ``jax.tree.map``, which a user's margin may not survive. What is unchanged is kept."""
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
