"""Hide from a computation which of its inputs differ between the devices of a ``shard_map``.

Inside a user's ``shard_map``, JAX types each array by the mesh axes along which it *varies*, and
requires a loop's carry or a custom derivative to keep its type. The package's loops start from
constants, which vary along no axis, so every one of them would need casts. Instead, the inputs are
declared invariant on the way in, and the result is declared varying again on the way out. That is
sound because each device computes its own rows, with no communication.

JAX has no public cast from varying to invariant, so the primitive ``_retype`` misstates the type.
This module is the only place that does so. If a release of JAX breaks it,
tests/jax_utils/test_shard_map_types.py fails. Calls outside ``shard_map``, or with its
``check_vma=False``, never bind the primitive.
"""

from collections.abc import Callable, Iterable, Sequence

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def varying_axes(array: Array) -> frozenset[str]:
    """Return the axes of the enclosing ``shard_map`` along which JAX says that an array varies."""
    return jax.typeof(array).manual_axis_type.varying


def call_as_invariant(function: Callable[..., Array], arrays: Sequence[Array]) -> Array:
    """Return ``function(*arrays)``, traced as if the arrays were the same on every device.

    The result is typed as varying wherever an input does. The function may close over values that
    all devices share, and their gradients are summed over the devices. A gradient costs one more
    evaluation of the function. Closing over a varying value raises NotImplementedError.
    """
    axes = frozenset().union(*map(varying_axes, arrays))

    def checked(*own: Array) -> Array:
        """Call the function, and refuse a varying value that reached it through a closure."""
        result = function(*own)
        if varying_axes(result):
            raise NotImplementedError(
                "Inside shard_map, a generator or a margin closes over a value that differs "
                "between devices. Make it a parameter, or pass check_vma=False to shard_map."
            )
        return result

    def forget(values: Iterable[Array]) -> list[Array]:
        return [_retype.bind(x, varying=frozenset()) for x in values]

    @jax.jit
    def run(*own: Array) -> Array:
        """Call the function on retyped arrays, with those that it closes over made explicit."""
        converted, shared = jax.closure_convert(checked, *forget(own))
        # Without the checkpoint, a value that is saved for the gradient would leave shard_map under
        # its false type, as if all devices had the same one.
        retyped = jax.checkpoint(lambda *x: _retype.bind(converted(*forget(x)), varying=axes))
        # It is this cast whose transpose sums a shared parameter's gradient over the devices.
        return retyped(
            *(lax.pcast(x, tuple(axes - varying_axes(x)), to="varying") for x in (*own, *shared))
        )

    return run(*arrays)


# The identity function, except that its result is said to vary along the axes ``varying``.
_retype = Primitive("nac_retype")
_retype.def_abstract_eval(
    lambda x, *, varying: x.update(manual_axis_type=jax.sharding.ManualAxisType(varying=varying))
)
ad.deflinear2(
    _retype, lambda change, x, **_: [_retype.bind(change, varying=x.aval.manual_axis_type.varying)]
)
batching.defvectorized(_retype)
mlir.register_lowering(_retype, lambda _, x, **__: [x])
