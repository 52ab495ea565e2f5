"""Sum a function over a number of steps that is known only when the program runs.

JAX cannot differentiate such a loop in reverse mode, because it does not know how many steps to
store. A plain sum needs to store none: its derivative is the sum of its steps' derivatives, and so
is its transpose. The primitive in this module states those two rules, so the loop can be
differentiated to any order and in either mode, and it pays only for the steps that it takes.
``jax.custom_jvp`` would not do, because JAX drops such a rule after one derivative inside ``scan``.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# A stand-in for log 0. It is finite, so that differences of it are finite too.
ABSENT = -1e30

_Step = Callable[..., list[Array]]
"""A function of a step's number and of some arrays, which returns a list of arrays."""


class Scaled(NamedTuple):
    """The number ``value * exp(log_scale)``, which may be far outside the range of a float.

    The scale has no derivative. The value may be 0 or negative, and still have a derivative.
    """

    value: Array
    log_scale: Array

    def plus(self, other: "Scaled") -> "Scaled":
        """Return the sum of the two numbers, on the larger of their scales."""
        larger = jnp.maximum(self.log_scale, other.log_scale)
        first, second = (x.value * jnp.exp(x.log_scale - larger) for x in (self, other))
        return Scaled(first + second, larger)


def sum_of_steps(function: Callable[[Array], Sequence[Scaled]], count: Array) -> list[Scaled]:
    """Add up each of the results of ``function(step)``, for every step below ``count``.

    The function may close over traced arrays. It must return zeros for a step past ``count``,
    because under ``vmap`` all copies of the loop run for as long as the longest one. Each scale
    must have as many axes as its value, so that the two still broadcast once ``vmap`` adds one.
    """
    traced = jax.make_jaxpr(lambda step: list(function(step)))(count)

    def run(step: Array, *arrays: Array) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, arrays, step)

    arrays = list(map(jnp.asarray, traced.consts))
    totals = _sum.bind(count, *arrays, forward=jax.jit(run), backward=None, num_fixed=len(arrays))
    return _in_pairs(totals)


def _in_pairs(arrays: Sequence[Array]) -> list[Scaled]:
    """Regroup a flat list of value, log scale, value, log scale, ... as ``Scaled`` numbers."""
    return list(map(Scaled, arrays[::2], arrays[1::2]))


def _derivative_of_sum(
    function: _Step, count: Array, arrays: Sequence[Array], tangents: dict[int, Array]
) -> list[Array]:
    """Return the tangent of the sum of ``function(step, *arrays)`` over ``count`` steps.

    ``tangents`` maps the position of each array that varies to its tangent. The result is itself a
    sum over steps, bound with its transpose so that reverse mode works.
    """
    positions, number = list(tangents), len(arrays)

    def of_moving(step: Array, inputs: Sequence[Array]) -> tuple[_Step, list[Array]]:
        """Return one step as a function of the arrays that vary, and those arrays' values."""

        def run(*moved: Array) -> list[Array]:
            replaced = dict(zip(positions, moved, strict=True))
            return function(step, *(replaced.get(i, x) for i, x in enumerate(inputs[:number])))

        return run, [inputs[position] for position in positions]

    def forward(step: Array, *inputs: Array) -> list[Array]:
        return jax.jvp(*of_moving(step, inputs), list(inputs[number:]))[1]

    def backward(step: Array, *inputs: Array) -> list[Array]:
        run, point = of_moving(step, inputs)
        return list(jax.vjp(run, *point)[1](list(inputs[number:])))

    rules = {"forward": jax.jit(forward), "backward": jax.jit(backward), "num_fixed": number}
    return _sum.bind(count, *arrays, *tangents.values(), **rules)


# The sum of forward(step, *arrays) over the steps. If ``backward`` is None, its results are the two
# parts of some ``Scaled`` numbers. Otherwise it is a derivative: it is linear in the arrays that
# follow the first ``num_fixed``, and backward(step, *fixed, *cotangents) is its transpose in those.
_sum = Primitive("nac_sum_of_steps")
_sum.multiple_results = True


def _run(
    count: Array, *arrays: Array, forward: _Step, backward: _Step | None, num_fixed: int
) -> list[Array]:
    """Implement the primitive: loop over the steps, and add up the results of ``forward``.

    The results are added as ``Scaled`` numbers if ``backward`` is None, and as plain arrays if not.
    """

    def add_step(step: Array, totals: list[Array]) -> list[Array]:
        terms = forward(step, *arrays)
        if backward:
            return list(map(jnp.add, totals, terms))
        return jax.tree.leaves(list(map(Scaled.plus, _in_pairs(totals), _in_pairs(terms))))

    nothing = [
        jnp.full(x.shape, ABSENT if index % 2 and not backward else 0, x.dtype)
        for index, x in enumerate(jax.eval_shape(forward, count, *arrays))
    ]
    return lax.fori_loop(jnp.zeros_like(count), count, add_step, nothing)


def _result_types(*types: Any, forward: _Step, **_: Any) -> list[Any]:
    """Return the shapes and dtypes of the primitive's results, which are those of one step's."""
    return list(jax.make_jaxpr(forward)(*types).out_avals)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Any], **rules: Any
) -> tuple[list[Array], list[Array]]:
    """Return the sums and their tangents; this is the primitive's rule for forward mode.

    For ``Scaled`` sums, each step's tangent is put on the scale of the finished sum, so that the
    tangents add as plain numbers.
    """
    (count, *arrays), forward = primals, rules["forward"]
    totals = _sum.bind(*primals, **rules)
    moving = {i: x for i, x in enumerate(tangents[1:]) if not isinstance(x, ad.Zero)}
    if rules["backward"]:
        return totals, _derivative_of_sum(forward, count, arrays, moving)

    def on_final_scales(step: Array, *inputs: Array) -> list[Array]:
        terms, scales = _in_pairs(forward(step, *inputs[:number])), inputs[number:]
        return [x.value * jnp.exp(x.log_scale - y) for x, y in zip(terms, scales, strict=True)]

    scales, number = lax.stop_gradient(totals[1::2]), len(arrays)
    changes = _derivative_of_sum(on_final_scales, count, [*arrays, *scales], moving)
    return totals, [y for x, s in zip(changes, scales, strict=True) for y in (x, jnp.zeros_like(s))]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, forward: _Step, backward: _Step, num_fixed: int
) -> list[Array | None]:
    """Transpose a derivative's sum over steps, by swapping ``forward`` and ``backward``."""
    fixed, linear = operands[: 1 + num_fixed], operands[1 + num_fixed :]
    rules = {"forward": backward, "backward": forward, "num_fixed": num_fixed}
    found = _sum.bind(*fixed, *map(ad.instantiate_zeros, cotangents), **rules)
    wanted = (x if ad.is_undefined_primal(y) else None for x, y in zip(found, linear, strict=True))
    return [*(None for _ in fixed), *wanted]


def _batch(
    axis: Any,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    forward: _Step,
    backward: _Step | None,
    num_fixed: int,
) -> tuple[list[Array], list[int | None]]:
    """Apply the primitive under ``vmap``, as one loop that runs to the largest count."""
    if all(place is None for place in axes):
        rules = {"forward": forward, "backward": backward, "num_fixed": num_fixed}
        results = _sum.bind(*operands, **rules)
        return results, [None] * len(results)
    (count, *arrays), size = operands, axis.size
    linear = [
        jnp.broadcast_to(x, (size, *x.shape)) if place is None else jnp.moveaxis(x, place, 0)
        for x, place in zip(arrays[num_fixed:], axes[1 + num_fixed :], strict=True)
    ]

    def batched(function: _Step) -> _Step:
        def run(step: Array, *inputs: Array) -> list[Array]:
            places = (*axes[1 : 1 + num_fixed], *(0 for _ in inputs[num_fixed:]))
            return jax.vmap(partial(function, step), places, axis_size=size)(*inputs)

        return jax.jit(run)

    rules = {"forward": batched(forward), "backward": backward and batched(backward)}
    results = _sum.bind(count.max(), *arrays[:num_fixed], *linear, **rules, num_fixed=num_fixed)
    return results, [0] * len(results)


_sum.def_impl(_run)
_sum.def_abstract_eval(_result_types)
ad.primitive_jvps[_sum] = _differentiate
ad.primitive_transposes[_sum] = _transpose
batching.fancy_primitive_batchers[_sum] = _batch
mlir.register_lowering(_sum, mlir.lower_fun(_run, multiple_results=True))
